//! The one step that does matmul, convolution and attention: a main loop of multiply-adds, with loads
//! before it and a generated kernel after it.
//!
//! Invariant: the result is a matrix. Its columns are the last axis of [`Product::result_shape`], and its
//! rows are the other axes, flattened in row-major order. The epilogue runs once for each element.

use tensmith_ir::{DType, Dim, Layer, NanRows, Real, Slide, View};

use crate::backend::Choice;
use crate::kernel::{Address, InstrKind};
use crate::{BufferId, Encoding, Kernel, Launch, Operand, Scaling};

/// Sums of products, and what is done with them.
#[derive(Clone, Debug)]
pub struct Contraction {
    /// What is summed.
    pub product: Product,
    /// Gets each sum, unrounded, as its [`InstrKind::Tile`], and does all the stores. It may overwrite a
    /// buffer that it loads element for element, but none that the product reads.
    pub epilogue: Launch,
    /// The first whose guards hold is used. The last has none.
    pub methods: Vec<Choice>,
    /// Others that the device may time, and use instead. There are some only if the step has one method, and
    /// the schedule no size that varies.
    pub rivals: Vec<Choice>,
    /// Bytes for the method's own use during the step, if it asked for any. They start out unspecified.
    pub scratch: Option<BufferId>,
}

/// The main loop of a contraction. In both operands, the last axis is the one that is summed over.
#[derive(Clone, Debug)]
pub struct Product {
    /// How the other axes pair up.
    pub kind: Kind,
    /// The operand that the result's rows come from.
    pub left: Load,
    /// The operand that its columns come from; in attention, the keys.
    pub right: Load,
    /// The dtype of the sums: `f32`, `f64`, or `i32` for integers, which wrap.
    pub accumulator: DType,
    /// Whether `f32` operands may be rounded to TF32, whatever the numerics.
    pub allows_tf32: bool,
}

/// The kinds of product. Operands have the same `batch..` axes, of which there may be none.
#[derive(Clone, Debug)]
pub enum Kind {
    /// `left[batch.., m, k]` and `right[batch.., n, k]` give `[batch.., m, n]`.
    Matmul,
    /// `left[n, spatial.., c]` and `right[o, taps.., c / groups]` give `[n, spatial.., o]`.
    Convolution(Windows),
    /// `left[batch.., queries, d]`, `right[batch.., keys, d]` and the values give `[batch.., queries, e]`.
    Attention(Box<Attention>),
}

/// Which elements of its input each row of a convolution reads. Outside the input they are 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Windows {
    /// One for each spatial axis.
    pub slides: Vec<Slide>,
    /// The number of independent groups of channels.
    pub groups: usize,
    /// Whether a tap outside the input has no term at all, as in a transposed convolution. Only a weight that
    /// is not finite can tell. A GPU does the outputs of such a weight a second time, so there the epilogue
    /// overwrites nothing that it loads.
    pub skips_padding: bool,
}

/// A softmax over the keys, and a second product with its weights.
///
/// Heads that share their keys and values have a stride of 0 in those.
#[derive(Clone, Debug)]
pub struct Attention {
    /// `[batch.., keys, e]`.
    pub values: Load,
    /// The factor on the first product.
    pub scale: Real,
    /// Maps the scaled product, its [`InstrKind::Tile`], to the score: its last value, an `f32`. Its loops
    /// are exactly `[batch.., queries, keys]`. It has no stores, and cannot fault.
    pub score: Option<Launch>,
    /// The first key that a query sees. A key that it does not see has a score of minus infinity,
    /// whatever `score` says, and need not be read.
    pub first_key: KeyBound,
    /// One past the last key that it sees. It may be at or before the first.
    pub end_key: KeyBound,
    /// The weights of a query whose softmax is NaN, as when it sees no key.
    pub nan_rows: NanRows,
    /// What becomes of the scores. A back end that knows only the softmax has no method for the others.
    pub weighting: Weighting,
    /// A factor on each weight. Only [`Weighting::Exponential`] has one.
    pub gate: Option<Gate>,
}

/// What attention makes of its scores. All but the softmax are for its gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weighting {
    /// The weights are the softmax of each query's scores.
    Softmax,
    /// They are the exponentials of the scores, which are not divided by their sum.
    Exponential,
    /// The values have one feature, and do not count. Each result is the logarithm of the sum of those exponentials, without overflow.
    LogTotal,
}

/// A second product of something for each query with something for each key, less an offset.
#[derive(Clone, Debug)]
pub struct Gate {
    /// `[batch.., queries, g]`.
    pub queries: Load,
    /// `[batch.., keys, g]`.
    pub keys: Load,
    /// An `f32` for each of `[batch.., queries, keys]`.
    pub offsets: Operand,
}

/// One end of the keys that each query sees. It may lie outside the keys.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyBound {
    /// The end of all the keys.
    Open,
    /// The query's index plus this.
    Diagonal(Dim),
    /// An `i32` for each of `[batch.., queries]`.
    Stored(Operand),
}

/// An operand of a product, as it lies in memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Load {
    /// Where it is.
    pub buffer: BufferId,
    /// In elements of the buffer, which for blocks and codes are bytes. An axis of size 1 has stride 0.
    pub layout: Layer,
    /// How those elements give its values.
    pub encoding: Encoding,
    /// What codes and scaled bytes are multiplied by. Other encodings have none.
    pub scaling: Option<Box<Scaling>>,
    /// Whether it is the same in every run, so that a back end may lay it out once in its own way.
    pub is_constant: bool,
}

impl Load {
    /// The shape of its values, which differs from the layout's for blocks and codes.
    pub fn shape(&self) -> Vec<Dim> {
        let mut shape = self.layout.shape.clone();
        if let Some(last) = shape.last_mut() {
            *last = self.encoding.values_in(*last);
        }
        shape
    }

    /// The size of the axis `back` places from the end of [`Load::shape`]; 1 is the last.
    pub fn size_from_end(&self, back: usize) -> Dim {
        self.shape()[self.layout.shape.len() - back]
    }

    /// Whether one matrix serves the whole batch.
    pub fn is_one_matrix(&self) -> bool {
        self.layout.strides.iter().rev().skip(2).all(|&stride| stride == Dim::ZERO)
    }

    /// The stored elements.
    pub fn operand(&self) -> Operand {
        Operand { buffer: self.buffer, layout: self.layout.clone() }
    }
}

impl Product {
    /// The name in reports.
    pub fn name(&self) -> &'static str {
        match self.kind {
            Kind::Matmul => "matmul",
            Kind::Convolution(_) => "conv",
            Kind::Attention(_) => "attention",
        }
    }

    /// The parts of attention, if it is that.
    pub fn attention(&self) -> Option<&Attention> {
        match &self.kind {
            Kind::Attention(attention) => Some(attention),
            _ => None,
        }
    }

    /// The left operand, the right one, and attention's values and gate.
    pub fn loads(&self) -> impl Iterator<Item = &Load> {
        let values = self.attention().map(|attention| &attention.values);
        let gate = self.gate().into_iter().flat_map(|gate| [&gate.queries, &gate.keys]);
        [&self.left, &self.right].into_iter().chain(values).chain(gate)
    }

    /// Attention's gate, if there is one.
    pub fn gate(&self) -> Option<&Gate> {
        self.attention()?.gate.as_ref()
    }

    /// Every strided tensor that the main loop reads, apart from what a score kernel loads.
    pub fn operands(&self) -> Vec<Operand> {
        let bounds = self.attention().into_iter().flat_map(Attention::stored_bounds).cloned();
        self.loads()
            .map(Load::operand)
            .chain(bounds)
            .chain(self.gate().map(|gate| gate.offsets.clone()))
            .chain(self.parameters().cloned())
            .collect()
    }

    /// The scales and zero points of the loads.
    pub fn parameters(&self) -> impl Iterator<Item = &Operand> {
        self.loads().filter_map(|load| load.scaling.as_deref()).flat_map(Scaling::parameters)
    }

    /// The shape of the result.
    pub fn result_shape(&self) -> Vec<Dim> {
        let mut shape = self.left.layout.shape.clone();
        let last = shape.len() - 1;
        shape[last] = match &self.kind {
            Kind::Matmul => self.right.size_from_end(2),
            Kind::Attention(attention) => attention.values.size_from_end(1),
            Kind::Convolution(windows) => {
                let filter = &self.right.layout.shape;
                for (axis, slide) in (1..).zip(&windows.slides) {
                    shape[axis] = slide.count(shape[axis], filter[axis]);
                }
                filter[0]
            }
        };
        shape
    }

    /// The number of terms in each sum; in attention, of the first product.
    pub fn depth(&self) -> Dim {
        match self.kind {
            Kind::Convolution(_) => Dim::product(&self.right.shape()[1..]),
            _ => self.left.size_from_end(1),
        }
    }

    /// How many scores attention computes. Only bounds that are diagonals are counted as saving any.
    pub fn score_count(&self) -> Dim {
        let Some(attention) = self.attention() else { return Dim::ZERO };
        let rows = &self.left.layout.shape[..self.left.layout.shape.len() - 1];
        let queries = self.left.size_from_end(2);
        let keys = self.right.size_from_end(2);
        // What the query in the middle sees.
        let middle = (queries - 1).floor_div(2);
        let bound = |bound: &KeyBound, open: Dim| match bound {
            KeyBound::Diagonal(offset) => (middle + *offset).maximum(0).minimum(keys),
            _ => open,
        };
        let seen = bound(&attention.end_key, keys) - bound(&attention.first_key, Dim::ZERO);
        Dim::product(rows) * seen.maximum(0)
    }

    /// The multiply-adds that the definition asks for.
    pub fn multiply_adds(&self) -> Dim {
        match self.attention() {
            Some(attention) => {
                let gate_depth = self.gate().map_or(Dim::ZERO, |gate| gate.keys.size_from_end(1));
                self.score_count() * (self.depth() + gate_depth + attention.values.size_from_end(1))
            }
            None => Dim::product(&self.result_shape()) * self.depth(),
        }
    }

    /// An access of `epilogue` as a layout of the result's shape, if it is one.
    pub fn layout_of(&self, epilogue: &Kernel, address: &Address) -> Option<Layer> {
        if address.indirect.is_some() {
            return None;
        }
        let by_loops =
            View::strided(epilogue.parallel.clone(), address.affine.strides.clone(), address.affine.offset);
        by_loops.then(&View::contiguous(&self.result_shape())).as_strided().cloned()
    }
}

impl Attention {
    /// The bounds that are read from memory.
    pub fn stored_bounds(&self) -> impl Iterator<Item = &Operand> {
        [&self.first_key, &self.end_key].into_iter().filter_map(|bound| match bound {
            KeyBound::Stored(operand) => Some(operand),
            _ => None,
        })
    }
}

impl Contraction {
    /// Where the sums go, if `epilogue`, this step's, does nothing but store them as they are.
    pub fn plain_store(&self, epilogue: &Kernel) -> Option<Operand> {
        let ([only], [store]) = (&epilogue.body[..], &epilogue.stores[..]) else { return None };
        if only.kind != InstrKind::Tile || store.combine.is_some() {
            return None;
        }
        let layout = self.product.layout_of(epilogue, &store.address)?;
        Some(Operand { buffer: self.epilogue.buffers[store.address.buffer], layout })
    }

    /// The kernel on attention's scores.
    pub fn score(&self) -> Option<&Launch> {
        self.product.attention()?.score.as_ref()
    }

    /// The buffers that the main loop reads, with repeats.
    pub fn product_buffers(&self) -> Vec<BufferId> {
        let scored = self.score().into_iter().flat_map(|score| score.buffers.iter().copied());
        self.product.operands().into_iter().map(|operand| operand.buffer).chain(scored).collect()
    }

    /// Every place where a buffer is named.
    pub(crate) fn buffers_mut(&mut self) -> Vec<&mut BufferId> {
        let Product { kind, left, right, .. } = &mut self.product;
        let mut buffers = vec![&mut left.buffer, &mut right.buffer];
        for scaling in [&mut left.scaling, &mut right.scaling].into_iter().flatten() {
            buffers.extend(scaling.parameters_mut().map(|parameter| &mut parameter.buffer));
        }
        if let Kind::Attention(attention) = kind {
            let Attention { values, score, first_key, end_key, gate, .. } = &mut **attention;
            if let Some(Gate { queries, keys, offsets }) = gate {
                buffers.extend([&mut queries.buffer, &mut keys.buffer, &mut offsets.buffer]);
            }
            buffers.push(&mut values.buffer);
            buffers.extend(score.iter_mut().flat_map(|score| &mut score.buffers));
            for bound in [first_key, end_key] {
                if let KeyBound::Stored(operand) = bound {
                    buffers.push(&mut operand.buffer);
                }
            }
        }
        buffers.extend(&mut self.epilogue.buffers);
        buffers.extend(&mut self.scratch);
        buffers
    }
}
