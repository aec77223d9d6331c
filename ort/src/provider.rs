//! The provider of one session: it claims nodes, and turns each partition of them into a kernel.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, c_char};
use std::io::Write;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use tensmith::{Model, Program};

use crate::Result;
use crate::abi::{
    API_VERSION, OrtEp, OrtEpGraphSupportInfo, OrtGraph, OrtNode, OrtNodeComputeInfo, OrtNodeFusionOptions,
    OrtRunOptions, OrtStatusPtr,
};
use crate::api::{Logger, catch, items, release};
use crate::blueprint::{Draft, Input};
use crate::claim::{Claim, claim};
use crate::factory::Host;
use crate::graph::{Graph, Node};
use crate::hidden;
use crate::kernel::Kernel;
use crate::report::{LeftNode, Report};
use crate::settings::Settings;
use crate::value::{Size, Value};
use crate::weights::Store;

pub const NAME: &CStr = c"TensmithExecutionProvider";
/// How ONNX's inference of shapes names the sizes that it cannot work out.
const INVENTED_NAME_PREFIX: &str = "unk__";

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What the kernels of a session share.
pub struct Session {
    pub host: Host,
    logger: Logger,
    settings: Settings,
    report: Arc<Mutex<Report>>,
    reported: Once,
}

#[repr(C)]
pub struct Provider {
    table: OrtEp,
    session: Arc<Session>,
    weights: Mutex<Store>,
    /// The inputs of the model, if its main graph is the one that is being partitioned.
    model_inputs: Mutex<HashSet<String>>,
}

impl Provider {
    pub fn new(host: Host, logger: Logger, settings: Settings) -> Provider {
        let report = settings.link.as_ref().map(|link| link.shared_report()).unwrap_or_default();
        let session = Arc::new(Session { host, logger, settings, report, reported: Once::new() });
        Provider { table: TABLE, session, weights: Mutex::default(), model_inputs: Mutex::default() }
    }

    /// The partitions to take. Whatever goes wrong here, ONNX Runtime can still run the graph.
    fn partitions<'g>(&self, graph: Graph<'g>) -> Vec<Vec<Node<'g>>> {
        let claimed = catch(|| {
            let claim = if self.session.settings.replaces_initializers {
                Claim::nothing(graph, "the session has shared initializers, which a provider is not shown")?
            } else {
                claim(graph, self.session.host.captures)?
            };
            self.note_left(graph, claim.left)?;
            let inputs = if graph.is_nested()? { Vec::new() } else { graph.inputs()? };
            *lock(&self.model_inputs) =
                inputs.into_iter().map(|x| Ok(x.name()?.into())).collect::<Result<_>>()?;
            Ok(claim.partitions)
        });
        claimed.unwrap_or_else(|error| {
            let note = format!("a whole graph stays with ONNX Runtime: {error}");
            self.session.logger.warn(&note);
            lock(&self.session.report).notes.push(note);
            Vec::new()
        })
    }

    /// A graph is offered again after its functions have been inlined, and its nodes have providers by then.
    fn note_left(&self, graph: Graph<'_>, left: Vec<(Node<'_>, String)>) -> Result<()> {
        let key = graph.outputs()?.into_iter().map(Value::name).collect::<Result<Vec<_>>>()?.join(" ");
        let mut report = lock(&self.session.report);
        let earlier = report.left.remove(&key).unwrap_or_default();
        let mut earlier: HashMap<String, String> =
            earlier.into_iter().map(|node| (node.name, node.reason)).collect();
        let mut nodes = Vec::new();
        for (node, reason) in left {
            let (name, provider) = (node.label()?, node.provider()?);
            if provider.as_bytes() != NAME.to_bytes() {
                let reason = earlier.remove(name).filter(|_| !provider.is_empty()).unwrap_or(reason);
                nodes.push(LeftNode { name: name.into(), op: node.full_op()?, reason });
            }
        }
        report.left.insert(key, nodes);
        Ok(())
    }

    /// `fused` is the node that stands for `partition` in ONNX Runtime's graph.
    fn kernel(&self, partition: Graph<'_>, fused: Node<'_>) -> Result<Kernel> {
        let mut draft = Draft::new(partition)?;
        let nodes = partition.nodes()?;
        nodes.iter().try_for_each(|&node| draft.add_node(node))?;
        for output in fused.outputs()?.into_iter().flatten() {
            draft.add_output(output.name()?);
        }
        let path = partition.model_path().ok();
        let folder = path.as_deref().and_then(Path::parent);
        let folder = folder.filter(|_| !self.session.settings.moves_external_data);
        let weights = lock(&self.weights).keep(&draft.weights, folder, self.session.logger)?;
        let mut inputs = draft.inputs.clone();
        inputs.iter_mut().for_each(|input| self.mark_unknown_sizes(input));
        lock(&self.session.report).partitions.push(nodes.len());
        Kernel::new(self.session.clone(), draft.finish(weights), inputs, fused)
    }

    /// A size that the model's author left open is a symbol, even with no name. One that inference has lost
    /// is often a constant, and is left for runs to tell.
    fn mark_unknown_sizes(&self, input: &mut Input) {
        let is_model_input = lock(&self.model_inputs).contains(&input.name);
        for (axis, size) in input.ty.shape.iter_mut().flatten().enumerate() {
            match size {
                Size::Unknown if is_model_input => *size = Size::Named(format!("{}_{axis}", input.name)),
                Size::Named(name) if !is_model_input && name.starts_with(INVENTED_NAME_PREFIX) => {
                    *size = Size::Unknown
                }
                _ => {}
            }
        }
    }
}

impl Session {
    pub fn compile(&self, model: impl FnOnce() -> tensmith::Result<Model>) -> Result<Program> {
        let compiled = catch(|| {
            let model = model()?;
            Ok(tensmith::compile(&model, &self.settings.options_for(&model))?)
        });
        let program = compiled.inspect_err(|error| lock(&self.report).failure = Some(error.to_string()))?;
        lock(&self.report).compilations += 1;
        self.pass_on_notes(&program);
        Ok(program)
    }

    pub fn pass_on_notes(&self, program: &Program) {
        for note in program.notes() {
            let mut report = lock(&self.report);
            if !report.notes.contains(&note) {
                self.logger.warn(&note);
                report.notes.push(note);
            }
        }
    }

    /// The provider is not told when partitioning is over, so the first kernel to load calls this, and each
    /// run.
    pub fn report_once(&self) {
        self.reported.call_once(|| {
            let report = lock(&self.report).to_string();
            self.logger.info(&report);
            if self.settings.prints_report {
                // `eprintln!` would panic if standard error were closed.
                let _ = writeln!(std::io::stderr(), "{report}");
            }
        });
    }
}

const TABLE: OrtEp = OrtEp {
    ort_version_supported: API_VERSION,
    GetName: name,
    GetCapability: capability,
    Compile: compile,
    ReleaseNodeComputeInfos: release_kernels,
    GetPreferredDataLayout: [None; _],
    OnRunStart: start_run,
    OnRunEnd: end_run,
    CreateAllocator: [None; _],
};

extern "C" fn name(_: *const OrtEp) -> *const c_char {
    NAME.as_ptr()
}

unsafe extern "C" fn capability(
    provider: *mut OrtEp,
    graph: *const OrtGraph,
    support: *mut OrtEpGraphSupportInfo,
) -> OrtStatusPtr {
    let fusion =
        OrtNodeFusionOptions { ort_version_supported: API_VERSION, drop_constant_initializers: true };
    // SAFETY: the provider is one of ours, and the graph and `support` are valid for this call.
    unsafe {
        let provider = &*provider.cast::<Provider>();
        let api = provider.session.host.api;
        api.guard(|| {
            for partition in provider.partitions(Graph::new(api, graph)) {
                let nodes: Vec<_> = partition.into_iter().map(Node::raw).collect();
                let table = &*api.GetEpApi();
                api.check(table.EpGraphSupportInfo_AddNodesToFuse(
                    support,
                    nodes.as_ptr(),
                    nodes.len(),
                    &fusion,
                ))?;
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn compile(
    provider: *mut OrtEp,
    partitions: *mut *const OrtGraph,
    fused_nodes: *mut *const OrtNode,
    count: usize,
    kernels: *mut *mut OrtNodeComputeInfo,
    _context_nodes: *mut *mut OrtNode,
) -> OrtStatusPtr {
    // SAFETY: the provider is one of ours, and each list has `count` items that are valid for this call.
    unsafe {
        let provider = &*provider.cast::<Provider>();
        let api = provider.session.host.api;
        api.guard(|| {
            let pairs = items(partitions, count).iter().zip(items(fused_nodes, count));
            for (position, (&partition, &fused)) in pairs.enumerate() {
                let kernel = provider.kernel(Graph::new(api, partition), Node::new(api, fused))?;
                kernels.add(position).write(Box::into_raw(Box::new(kernel)).cast());
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn release_kernels(_: *mut OrtEp, kernels: *mut *mut OrtNodeComputeInfo, count: usize) {
    // SAFETY: `compile` made each of them, and their session has ended.
    unsafe {
        for &kernel in items(kernels, count).iter().filter(|kernel| !kernel.is_null()) {
            release(Box::from_raw(kernel.cast::<Kernel>()));
        }
    }
}

unsafe extern "C" fn start_run(provider: *mut OrtEp, options: *const OrtRunOptions) -> OrtStatusPtr {
    // SAFETY: the provider is one of ours, and the options are valid until ONNX Runtime calls `end_run`.
    let session = unsafe {
        let session = &(*provider.cast::<Provider>()).session;
        session.host.offsets.start_run(options);
        session
    };
    session.host.api.guard(|| {
        session.report_once();
        Ok(())
    })
}

extern "C" fn end_run(_: *mut OrtEp, _: *const OrtRunOptions, _: bool) -> OrtStatusPtr {
    hidden::end_run();
    null_mut()
}
