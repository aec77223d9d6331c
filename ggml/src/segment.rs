//! Cuts a ggml graph into segments that are pure functions of memory.
//!
//! ggml's nodes read and write memory, and tensmith's make values. A node that writes the whole of a
//! tensor gives it a new value. One that writes a part, such as new rows of a cache, is applied after
//! the run, and the first node to read that tensor again starts the next segment.
//!
//! Invariant: a segment reads all of its inputs as they were before any of its writes.

use std::collections::HashMap;

use crate::graph::Graph;
use crate::recipe::{Recipe, Source, Value};
use crate::sizes::{Shape, Sizes};
use crate::tensor::{Format, Layout, Tensor};
use crate::views::{self, Part};
use crate::{Error, abi, ops};

/// What ties a [`Recipe`] to the memory and the sizes of one run.
#[derive(Default)]
pub struct Segment<'a> {
    /// What each value of the recipe stands for.
    pub tensors: Vec<Tensor<'a>>,
    /// The nodes that it computes.
    pub nodes: Vec<Tensor<'a>>,
    /// Each with its position among the values.
    pub inputs: Vec<(usize, Layout)>,
    pub weights: Vec<Layout>,
    /// The shape and format of each output.
    pub outputs: Vec<([usize; 4], Format)>,
    /// In the order of the nodes.
    pub writes: Vec<Write<'a>>,
    pub symbols: Vec<(String, usize)>,
}

pub struct Write<'a> {
    pub node: Tensor<'a>,
    pub place: Layout,
    /// A position among the outputs; in a draft, among the values.
    pub data: usize,
    /// Likewise, the row of `place` to which each row of `data` goes.
    pub rows: Option<usize>,
}

/// The longest segment that starts at the node `start`, and the position of the node after it.
pub fn cut<'a>(graph: &Graph<'a>, start: usize) -> Result<(Recipe, Segment<'a>, usize), Error> {
    let (mut draft, mut end) = (Draft::default(), start);
    for &node in &graph.nodes[start..] {
        let is_work = node.has_flag(abi::TENSOR_FLAG_COMPUTE) && !node.is_passive() && !node.is_empty();
        if is_work && !draft.add(node)? {
            break;
        }
        end += 1;
    }
    let Draft { values, sizes, mut segment, .. } = draft;
    let temporaries = graph.temporaries(start..end);
    segment.writes.retain(|write| !temporaries.contains(&write.node.root().id()));
    let mut outputs = Vec::new();
    for value in
        segment.writes.iter_mut().flat_map(|write| [Some(&mut write.data), write.rows.as_mut()]).flatten()
    {
        segment.outputs.push((values[*value].shape.map(|size| sizes.value(size)), values[*value].format));
        outputs.push(std::mem::replace(value, outputs.len()));
    }
    segment.symbols = sizes.symbols();
    Ok((Recipe { values, outputs, sizes: sizes.solve() }, segment, end))
}

#[derive(Default)]
struct Draft<'a> {
    values: Vec<Value>,
    sizes: Sizes,
    segment: Segment<'a>,
    /// By [id](Tensor::id), the tensors that have been read from memory.
    loaded: HashMap<usize, usize>,
    /// By id, the roots that have been written.
    written: HashMap<usize, Written>,
}

#[derive(Clone, Copy)]
enum Written {
    Whole { value: usize, layout: Layout },
    InPart,
}

/// How a node gets an operand.
enum Read {
    Memory(Layout),
    Value(usize),
    View(usize, Vec<Part>),
}

impl<'a> Draft<'a> {
    /// Adds a node, unless it must wait until the segment's writes are in memory.
    fn add(&mut self, node: Tensor<'a>) -> Result<bool, Error> {
        let unclaimed = |refusal| Error::Unclaimed { node: node.name(), op: node.op(), refusal };
        let (op, place) = (ops::admit(node).map_err(unclaimed)?, layout(node)?);
        let mut reads = Vec::new();
        for source in op.operands(node) {
            reads.push(match source {
                Some(source) => match self.plan_read(source, layout(source)?) {
                    Some(read) => Some((source, read)),
                    None => return Ok(false),
                },
                None => None,
            });
        }
        let mut operands = Vec::new();
        for (position, read) in reads.into_iter().enumerate() {
            let is_factor = op.name == "MUL_MAT" && position == 0;
            operands.push(read.map(|(source, read)| self.read(source, read, is_factor)));
        }

        // The value of a node that sets rows is those rows.
        let rows = operands.get(1).copied().flatten().filter(|_| op.name == "SET_ROWS");
        let shape = self.shape(rows.and(node.source(0)).unwrap_or(node));
        let shapes: Vec<Option<Shape>> =
            operands.iter().map(|operand| operand.map(|value| self.values[value].shape)).collect();
        (op.relate)(&mut self.sizes, &ops::Shapes(&shapes), shape);
        let source = Source::Op { name: op.name, params: ops::Params(node.params()), operands };
        let value = self.push(node, Value { format: place.format, shape, source });

        let root = node.root();
        let is_whole = |whole: Layout| whole.span() == place.span() && whole.is_dense() && place.is_dense();
        if rows.is_none() && root.layout().is_some_and(is_whole) {
            if self.written.insert(root.id(), Written::Whole { value, layout: place }).is_some() {
                self.segment.writes.retain(|write| write.node.root().id() != root.id());
            }
        } else {
            self.written.insert(root.id(), Written::InPart);
        }
        self.segment.writes.push(Write { node, place, data: value, rows });
        self.segment.nodes.push(node);
        Ok(true)
    }

    fn plan_read(&self, source: Tensor<'a>, view: Layout) -> Option<Read> {
        match self.written.get(&source.root().id()) {
            None => Some(Read::Memory(view)),
            Some(Written::InPart) => None,
            Some(&Written::Whole { value, .. }) if self.segment.tensors[value].id() == source.id() => {
                Some(Read::Value(value))
            }
            Some(Written::Whole { value, layout }) => Some(Read::View(*value, views::locate(&view, layout)?)),
        }
    }

    fn read(&mut self, source: Tensor<'a>, read: Read, is_factor: bool) -> usize {
        match read {
            Read::Value(value) => value,
            Read::View(of, parts) => self.view(source, of, &parts),
            Read::Memory(layout) => self.loaded.get(&source.id()).copied().unwrap_or_else(|| {
                let value = self.load(source, layout, is_factor);
                self.loaded.insert(source.id(), value);
                value
            }),
        }
    }

    fn load(&mut self, tensor: Tensor<'a>, layout: Layout, is_factor: bool) -> usize {
        let shape = self.shape(tensor);
        if let Format::Blocks(_) = layout.format {
            self.sizes.fix(&shape[3..]);
        }
        // Only packing gains from a constant. Any other weight is read afresh, and cannot be stale.
        let is_weight = tensor.has_usage(abi::BACKEND_BUFFER_USAGE_WEIGHTS)
            && !tensor.root().has_flag(abi::TENSOR_FLAG_PARAM);
        let source = if is_factor && is_weight && layout.is_dense() && layout.shape[..2] == [1, 1] {
            self.sizes.fix(&shape);
            self.segment.weights.push(layout);
            Source::Weight
        } else {
            // A view of a cache is dense just when the cache is full, which must not change the recipe.
            let is_dense = layout.is_dense() && !matches!(tensor.op(), "VIEW" | "PERMUTE" | "TRANSPOSE");
            self.segment.inputs.push((self.values.len(), layout));
            Source::Input {
                strides: (!is_dense).then(|| layout.strides.map(|stride| self.sizes.add(stride))),
            }
        };
        self.push(tensor, Value { format: layout.format, shape, source })
    }

    fn view(&mut self, tensor: Tensor<'a>, of: usize, parts: &[Part]) -> usize {
        let (shape, Value { format, shape: whole, .. }) = (self.shape(tensor), &self.values[of]);
        let symbolic = |&Part { extent, start, axis }: &Part| {
            let extent = match axis.map(|axis| shape[axis]) {
                Some(len) if self.sizes.value(len) == extent => len,
                len => {
                    self.sizes.fix(len.as_slice());
                    self.sizes.add(extent)
                }
            };
            Part { extent, start, axis }
        };
        let parts: Vec<_> = parts.iter().map(symbolic).collect();
        self.sizes.reshape(whole, &parts.iter().map(|part| part.extent).collect::<Vec<_>>());
        self.push(tensor, Value { format: *format, shape, source: Source::View { of, parts } })
    }

    fn shape(&mut self, tensor: Tensor<'_>) -> Shape {
        tensor.shape().map(|size| self.sizes.add(size))
    }

    fn push(&mut self, tensor: Tensor<'a>, value: Value) -> usize {
        self.segment.tensors.push(tensor);
        self.values.push(value);
        self.values.len() - 1
    }
}

/// The layout of a tensor that [`ops::admit`] has seen.
fn layout(tensor: Tensor<'_>) -> Result<Layout, Error> {
    tensor.layout().filter(|_| tensor.is_on_host()).ok_or_else(|| Error::Unallocated(tensor.name()))
}
