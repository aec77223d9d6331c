//! Just enough of ggml to make graphs of `f32` and `i32`. Its numbers for ops and types are its own.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use tensmith::Options;

use crate::Error;
use crate::abi::{self, BACKEND_BUFFER_USAGE_COMPUTE, BACKEND_BUFFER_USAGE_WEIGHTS};
use crate::backend::{Backend, Outcome};
use crate::graph::Graph;
use crate::host::Host;
use crate::report::Report;
use crate::tensor::Tensor;

const NAMES: &[&CStr] = &[
    c"NONE",
    c"VIEW",
    c"ADD",
    c"CONT",
    c"FLASH_ATTN_EXT",
    c"MUL_MAT",
    c"RELU",
    c"RMS_NORM",
    c"ROPE",
    c"SET_ROWS",
    c"SSM_SCAN",
    c"ELU",
    c"GELU_QUICK",
    c"HARDSIGMOID",
    c"HARDSWISH",
    c"LEAKY_RELU",
    c"SOFTPLUS",
    c"f32",
    c"i32",
    c"iq2_xxs",
];

fn number(name: &str) -> c_int {
    NAMES.iter().position(|known| known.to_bytes() == name.as_bytes()).unwrap() as c_int
}

unsafe extern "C" fn op_desc(tensor: *const abi::Tensor) -> *const c_char {
    // SAFETY: the plugin passes one of the tensors below.
    type_name(unsafe { (*tensor).op })
}

extern "C" fn type_name(number: c_int) -> *const c_char {
    NAMES[number as usize].as_ptr()
}

/// A buffer is nothing but its usage.
fn buffer(usage: c_int) -> *mut c_void {
    std::ptr::without_provenance_mut(usage as usize + 1)
}

extern "C" fn buffer_usage(buffer: *mut c_void) -> c_int {
    buffer.addr() as c_int - 1
}

extern "C" fn buffer_is_host(_: *mut c_void) -> bool {
    true
}

static HOST: Host = Host { version: "mock", api: 2, op_desc, type_name, buffer_usage, buffer_is_host };

/// A tensor that is never freed. Shapes are outermost first.
#[derive(Clone, Copy)]
pub struct Node(*mut abi::Tensor);

impl Node {
    fn new(op: &str, shape: &[usize], sources: &[Node]) -> Node {
        let ne: [usize; 4] = std::array::from_fn(|axis| shape.iter().rev().nth(axis).copied().unwrap_or(1));
        Node(Box::into_raw(Box::new(abi::Tensor {
            r#type: number("f32"),
            buffer: buffer(BACKEND_BUFFER_USAGE_COMPUTE),
            ne: ne.map(|size| size as i64),
            nb: std::array::from_fn(|axis| 4 * ne[..axis].iter().product::<usize>()),
            op: number(op),
            op_params: [0; abi::MAX_PARAMS],
            flags: abi::TENSOR_FLAG_COMPUTE,
            src: std::array::from_fn(|position| sources.get(position).map_or(null(), |source| source.0)),
            view_src: null(),
            view_offs: 0,
            data: vec![f32::NAN; ne.iter().product()].leak().as_mut_ptr().cast(),
            name: [0; 64],
            extra: null_mut(),
            padding: [0; 8],
        })))
    }

    pub fn input(shape: &[usize], element: impl Fn(usize) -> f32) -> Node {
        Node::new("NONE", shape, &[]).filled(element)
    }

    pub fn weight(shape: &[usize], element: impl Fn(usize) -> f32) -> Node {
        Node::input(shape, element).with(|raw| raw.buffer = buffer(BACKEND_BUFFER_USAGE_WEIGHTS))
    }

    pub fn cache(shape: &[usize]) -> Node {
        Node::input(shape, |_| 9.0).with(|raw| raw.buffer = buffer(abi::BACKEND_BUFFER_USAGE_ANY))
    }

    pub fn indices(values: &[u32]) -> Node {
        Node::input(&[values.len()], |position| f32::from_bits(values[position])).typed("i32")
    }

    /// An op whose result has the shape of its first source.
    pub fn op(name: &str, sources: &[Node]) -> Node {
        Node::new(name, &sources[0].tensor().shape(), sources)
    }

    pub fn times(self, weights: Node) -> Node {
        Node::new("MUL_MAT", &[self.tensor().shape()[2], weights.tensor().shape()[2]], &[weights, self])
    }

    /// The offset and the strides count elements, and the strides are innermost first.
    pub fn view(self, shape: &[usize], offset: usize, strides: [usize; 4]) -> Node {
        Node::new("VIEW", shape, &[self])
            .inside(self, offset)
            .with(|raw| raw.nb = strides.map(|stride| 4 * stride))
    }

    pub fn set_rows(self, rows: Node, indices: Node) -> Node {
        Node::new("SET_ROWS", &self.tensor().shape(), &[rows, indices, self]).inside(self, 0)
    }

    fn inside(self, root: Node, offset: usize) -> Node {
        self.with(|raw| (raw.view_src, raw.data) = (root.0, root.data().wrapping_add(offset).cast()))
    }

    /// Takes the memory of a tensor that is dead by now, as ggml's allocator would give it.
    pub fn recycling(self, dead: Node) -> Node {
        self.with(|raw| raw.data = dead.data().cast())
    }

    pub fn typed(self, name: &str) -> Node {
        self.with(|raw| raw.r#type = number(name))
    }

    pub fn with(self, change: impl FnOnce(&mut abi::Tensor)) -> Node {
        // SAFETY: the tensor lives, and no test keeps a reference to one.
        change(unsafe { &mut *self.0 });
        self
    }

    pub fn filled(self, element: impl Fn(usize) -> f32) -> Node {
        // SAFETY: a tensor that is not a view has all of its elements.
        (0..self.len()).for_each(|position| unsafe { self.data().add(position).write(element(position)) });
        self
    }

    pub fn values(self) -> Vec<f32> {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts(self.data(), self.len()) }.to_vec()
    }

    pub fn tensor(self) -> Tensor<'static> {
        // SAFETY: the tensor lives, and no test changes one while it holds the result.
        unsafe { Tensor::new(self.0, &HOST) }.unwrap()
    }

    fn data(self) -> *mut f32 {
        self.tensor().layout().unwrap().data.cast()
    }

    fn len(self) -> usize {
        self.tensor().shape().iter().product()
    }
}

/// A back end, with its report.
pub struct Client {
    pub backend: Backend<'static>,
    pub report: &'static Report,
}

impl Client {
    pub fn new() -> Client {
        let report = Box::leak(Box::new(Report::new(true)));
        Client { backend: Backend::new(Options::new().threads(1), report), report }
    }

    pub fn compute(&mut self, nodes: &[Node]) -> Result<Outcome, Error> {
        self.compute_first(nodes.len(), nodes)
    }

    /// Computes a part of a graph, whose uses have been counted as a whole.
    pub fn compute_first(&mut self, count: usize, nodes: &[Node]) -> Result<Outcome, Error> {
        let uses = |node: &Node| {
            let sources =
                nodes.iter().flat_map(|user| (0..abi::MAX_SRC).filter_map(|at| user.tensor().source(at)));
            sources.filter(|source| source.id() == node.0.addr()).count() as i32
        };
        let use_counts: Vec<i32> = nodes.iter().map(uses).collect();
        let pointers: Vec<*const abi::Tensor> = nodes.iter().map(|node| node.0.cast_const()).collect();
        // In a full table, probing finds a key wherever it is.
        let used = vec![u32::MAX; nodes.len()];
        let raw = abi::Graph {
            size: 0,
            n_nodes: count as c_int,
            n_leafs: 0,
            nodes: pointers.as_ptr(),
            grads: null(),
            grad_accs: null(),
            leafs: null(),
            use_counts: use_counts.as_ptr(),
            visited_hash_set: abi::HashSet {
                size: nodes.len(),
                used: used.as_ptr(),
                keys: pointers.as_ptr(),
            },
            order: 0,
            uid: 0,
        };
        // SAFETY: the graph and its tensors belong to this test.
        self.backend.compute(&unsafe { Graph::new(&raw, &HOST) })
    }

    /// How many programs have been compiled, and how many runs made.
    pub fn programs_and_runs(&self) -> (u64, u64) {
        self.report.counts().map(|counts| (counts.programs, counts.runs)).unwrap()
    }
}
