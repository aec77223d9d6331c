//! What each device can run: conformance against the interpreter, timings, and the support table.
//!
//! ```
//! use tensmith::Device;
//! use tensmith::ops::{OpCase, Verdict};
//!
//! for case in OpCase::all().iter().filter(|case| case.op() == "softmax") {
//!     assert_eq!(case.test(&Device::cpu())?, Verdict::Supported, "{case}");
//! }
//! # Ok::<(), tensmith::Error>(())
//! ```
//!
//! Invariant: a case runs as it is written, on the device itself: no rule applies and no op falls back.

mod cases;
mod guarded;
mod support;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub use cases::OpCase;
use guarded::{GUARD_BYTES, Guarded};
pub use support::Support;
use tensmith_ir::interpret::{self, Reference, Tolerance, Values, compare_tensors};
use tensmith_ir::{Arrange, Bindings, Graph, Symbol, Tensor, TensorMut, TensorRef};
pub use tensmith_onnx::{SupportedOp as OnnxOp, supported_ops as onnx_ops};
use tensmith_runtime::{Executable, Limits};
use tensmith_schedule::Schedule;

use crate::device::Purpose;
use crate::plan::Planner;
use crate::program::{load_planned, open_devices};
use crate::{Device, Error, ErrorKind, Options, Result, compile, explain};

/// How a device does on one case.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It takes the case, and if it was tested, gives the right answer.
    Supported,
    /// It does not claim to run the case, for this reason.
    Unsupported(String),
    /// It claims to, and this went wrong.
    Failed(String),
}

impl OpCase {
    /// Whether `device` claims the case. Nothing runs, so the hardware need not be there.
    pub fn claim(&self, device: &Device) -> Result<Verdict> {
        match explain(self.graph(), &options(device)) {
            Ok(_) => Ok(Verdict::Supported),
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(refusal(&error)),
            Err(error) => Err(error),
        }
    }

    /// Runs the case at several sizes, on plain and on special values, with guard bytes around each
    /// buffer. It is an error only if the device cannot be opened.
    pub fn test(&self, device: &Device) -> Result<Verdict> {
        self.test_altered(device, &|_| {})
    }

    /// [Tests](OpCase::test) all of `cases`, `threads` at a time. `report` hears of each as it ends.
    pub fn test_all(
        cases: &[OpCase],
        device: &Device,
        threads: usize,
        report: impl Fn(&OpCase, &Verdict) + Sync,
    ) -> Result<Vec<Verdict>> {
        let next = AtomicUsize::new(0);
        let work = || {
            let positions =
                std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&at| at < cases.len());
            let test = |at: usize| cases[at].test(device).inspect(|verdict| report(&cases[at], verdict));
            positions.map(|at| Ok((at, test(at)?))).collect::<Result<Vec<_>>>()
        };
        let mut verdicts = std::thread::scope(|scope| {
            let workers: Vec<_> = (1..threads.min(cases.len())).map(|_| scope.spawn(work)).collect();
            let own = work();
            let others = workers
                .into_iter()
                .map(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            others.chain([own]).collect::<Result<Vec<_>>>().map(|shares| shares.concat())
        })?;
        verdicts.arrange_by_key(|&(at, _)| at);
        Ok(verdicts.into_iter().map(|(_, verdict)| verdict).collect())
    }

    /// The median time of a run of all the case's outputs with `m` = 256 and `n` = 1024, copies to and
    /// from the device included.
    pub fn time(&self, device: &Device) -> Result<Duration> {
        const RUNS: usize = 9;
        let [m, n] = cases::TIMED_SIZES.map(|size| size as usize);
        let graph = self.graph();
        let is_sized = !graph.symbols().is_empty();
        let options =
            if is_sized { options(device).typical_dim("m", m).typical_dim("n", n) } else { options(device) };
        let program = compile(graph, &options)?;
        let tensors = program.sample_inputs(1)?;
        let inputs = tensors.as_inputs();
        let mut outputs = program.run(&inputs)?;
        let mut times = Vec::with_capacity(RUNS);
        for _ in 0..RUNS {
            let (mut places, start) = (outputs.as_outputs(), Instant::now());
            program.run_into(&inputs, &mut places)?;
            times.push(start.elapsed());
        }
        times.arrange();
        Ok(times[RUNS / 2])
    }

    /// The tests of this module plant faults through `alter`.
    fn test_altered(&self, device: &Device, alter: &dyn Fn(&mut Schedule)) -> Result<Verdict> {
        let graph = self.graph();
        let planner = Planner::new(graph.clone().into(), &options(device), Purpose::Explain)?;
        let devices = open_devices(&planner, &planner.options.threads.start()?)?;
        let attempt = || -> Result<Verdict> {
            let (mut schedule, mut memory, _) = planner.schedule(&graph, &graph)?;
            alter(&mut schedule);
            memory.add_guards(&schedule, GUARD_BYTES);
            let executable = load_planned(Arc::new(schedule), memory, &devices, &Limits::default())?;
            let sizes = self.sizes();
            let trials =
                sizes.iter().map(|&sizes| (sizes, Values::Plain)).chain([(sizes[0], Values::Special)]);
            for ([m, n], values) in trials {
                let mut sizes = Bindings::new();
                sizes.bind(Symbol::new("m"), m)?;
                sizes.bind(Symbol::new("n"), n)?;
                if let Err(fault) = self.trial(&graph, &executable, &sizes, values) {
                    let sizes =
                        if graph.symbols().is_empty() { String::new() } else { format!(" at {sizes}") };
                    let values = if values == Values::Plain { "plain" } else { "special" };
                    return Ok(failure(&format!("{values} values{sizes}: {fault}")));
                }
            }
            Ok(Verdict::Supported)
        };
        Ok(match catch_unwind(AssertUnwindSafe(attempt)) {
            Ok(Ok(verdict)) => verdict,
            Ok(Err(error)) if error.kind() == ErrorKind::Unsupported => refusal(&error),
            Ok(Err(error)) => failure(&error.to_string()),
            Err(_) => failure("the compiler panicked"),
        })
    }

    fn trial(
        &self,
        graph: &Graph,
        executable: &Executable,
        sizes: &Bindings,
        values: Values,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let tensors = interpret::sample_inputs(graph, sizes, 1, values)?;
        let mut reference = Reference::new(graph, &tensors)?;
        let outputs = run_guarded(graph, executable, &tensors, reference.expected(), sizes)?;
        if let Some((output, comparison)) = reference.first_wrong(&outputs, 0.0) {
            return Err(format!(
                "`{}`: {comparison}",
                self.expression(output).unwrap_or(&graph.outputs[output].name)
            )
            .into());
        }
        let defined = self.defined_result(&tensors[0]).filter(|_| values == Values::Plain);
        match defined.map(|defined| compare_tensors(&outputs[0], &defined, Tolerance::Relative(1e-6))) {
            Some(comparison) if !comparison.agrees() => {
                Err(format!("by its definition, {comparison}").into())
            }
            _ => Ok(()),
        }
    }
}

fn options(device: &Device) -> Options {
    Options::new().device(device.clone()).strict_device().min_batch(0).no_rewrite()
}

fn refusal(error: &Error) -> Verdict {
    Verdict::Unsupported(error.to_string().lines().next().unwrap_or_default().into())
}

/// A fault in one line, however long the log of a device's compiler is.
fn failure(fault: &str) -> Verdict {
    const SHOWN: usize = 600;
    Verdict::Failed(fault.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(SHOWN).collect())
}

/// Runs on copies of `tensors`, into places that are shaped like `expected`.
fn run_guarded(
    graph: &Graph,
    executable: &Executable,
    tensors: &[Tensor],
    expected: &[Tensor],
    sizes: &Bindings,
) -> Result<Vec<Tensor>> {
    let strayed = |what: String| Error::new(ErrorKind::Device, what);
    let mut stored = Vec::new();
    for (input, tensor) in graph.signature().zip(tensors) {
        let memory = interpret::lay_out(input, tensor, sizes).map_err(|fault| strayed(fault.to_string()))?;
        let strides = sizes.eval_shape(&input.layout().top().strides)?;
        stored.push((&input.name, tensor, strides, Guarded::holding(memory.bytes())?, memory));
    }
    let mut inputs = Vec::new();
    for (name, tensor, strides, guarded, _) in &stored {
        inputs.push((
            name.as_str(),
            TensorRef::strided(tensor.dtype(), tensor.shape(), strides, guarded.bytes())?,
        ));
    }
    let mut written =
        expected.iter().map(|like| Guarded::new(like.bytes().len())).collect::<Result<Vec<_>>>()?;
    let mut places = Vec::new();
    for ((output, like), guarded) in graph.outputs.iter().zip(expected).zip(&mut written) {
        places.push((
            output.name.as_str(),
            TensorMut::from_bytes(like.dtype(), like.shape(), guarded.bytes_mut())?,
        ));
    }
    executable.run(&inputs, &mut places, &Default::default())?;

    if let Some((name, ..)) =
        stored.iter().find(|(.., guarded, memory)| !guarded.is_intact() || guarded.bytes() != memory.bytes())
    {
        return Err(strayed(format!("it wrote in or beside the input `{name}`")));
    }
    if let Some(position) = written.iter().position(|guarded| !guarded.is_intact()) {
        return Err(strayed(format!("it wrote beside the output `{}`", graph.outputs[position].name)));
    }
    expected
        .iter()
        .zip(&written)
        .map(|(like, guarded)| Ok(Tensor::from_bytes(like.dtype(), like.shape(), guarded.bytes())?))
        .collect()
}

#[cfg(test)]
mod tests;
