//! The operations of the tensor IR, and what each one means.
//!
//! Nothing broadcasts or promotes: operands that pair up have the same dtype and the same dims.
//! Each op rounds its result to its dtype; a composite computes wide and rounds once.

use std::sync::Arc;

use crate::{
    BinaryOp, BlockFormat, CompareOp, Constant, DType, Dim, Real, ReduceOp, Region, Scalar, Symbol, Type,
    UnaryOp, View,
};

/// An operation with its attributes. The comments give the operands in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Op {
    /// A tensor that the caller passes.
    Input(Arc<Input>),
    /// A literal of rank 0.
    Scalar(Scalar),
    /// A small literal or a weight.
    Constant(Constant),
    /// `0, 1, 2, ...` as `i64`, of this length.
    Iota(Dim),
    /// The value of a dim, as `i64` of rank 0.
    Size(Dim),

    Unary(UnaryOp),
    Binary(BinaryOp),
    Compare(CompareOp),
    /// `(condition, if_true, if_false)`.
    Select,
    /// Converts each element as [`Scalar::cast`] does.
    Cast(DType),
    /// Reads each element's bits as another dtype of the same size. Neither is `bool`.
    Bitcast(DType),
    View(View),
    /// Expands the `u8` blocks along the last axis to the `f32` values that they hold, which is exact.
    Dequantize(BlockFormat),

    /// Combines along `axes`, which are sorted and stay in the result with size 1.
    Reduce {
        op: ReduceOp,
        axes: Vec<usize>,
    },
    /// The running combination along `axis`, each element included.
    Scan {
        op: ReduceOp,
        axis: usize,
    },
    /// The `i64` indices that sort along `axis`. The sort is stable, NaN is greatest, and the zeros tie.
    ArgSort {
        axis: usize,
        order: SortOrder,
    },
    /// `(boxes[b, n, 4], scores[b, c, n], candidates[b, c, n], limit[])`: non-maximum suppression, in `f32`. Each row
    /// takes its candidates in the order of a descending `ArgSort`, and picks those whose intersection over union
    /// with no earlier pick is above `limit`. A box is its low corner and then its high one. The result is the
    /// `i64[b, c, most]` positions of the first picks, and then -1.
    Suppress {
        most: Dim,
    },
    /// `(a[.., m, k], b[.., k, n])` with the same leading dims, or with one `b[k, n]` for them all.
    /// Floats accumulate in `f32` or wider and round once to `out`. Integers may differ in dtype:
    /// they are cast to `out`, in which the arithmetic wraps.
    MatMul {
        out: DType,
    },
    /// `(x[n, spatial.., c], w[o, taps.., c / groups])` gives `[n, spatial.., o]`: channels are last.
    /// Padding is zero. The dtypes are as for `MatMul`.
    Conv(Arc<ConvSpec>),
    /// `(data, indices)`: `out[.., i, ..] = data[.., indices[.., i, ..], ..]`. The two agree on every
    /// other axis. Indices are integers; a negative one counts from the end, and one out of range is an error.
    Gather {
        axis: usize,
    },
    /// `(data, indices, updates)`: a copy of `data` in which each update, in order along `axis`,
    /// replaces or is combined with the element that `Gather` would read.
    Scatter {
        axis: usize,
        combine: Option<ReduceOp>,
    },
    /// Joins one or more operands along `axis`.
    Concat {
        axis: usize,
    },
    /// `(x, fill)`: adds `(before, after)` elements on each axis. `fill` has rank 0; no width is negative.
    Pad {
        widths: Vec<(Dim, Dim)>,
    },
    /// `(base, patch)`: `base` with `patch` written over it, from `start` along `axis`.
    Update {
        axis: usize,
        start: Dim,
    },

    /// `(value)`: gives a symbol the value of an `i64` of rank 0, and passes that value on.
    /// Every node whose dims mention the symbol comes after this one.
    BindDim(Symbol),
    /// `(condition, captured..)`: runs one region on the captured values. Read its outputs with `Result`.
    If(Arc<Branches>),
    /// `(trip_count, condition, carried.., captured..)`. Read its results with `Result`.
    Loop(Arc<LoopSpec>),
    /// `(if_or_loop)`: one of the operand's results.
    Result {
        index: usize,
        ty: Type,
    },

    /// `(bias, a, b)`: `beta · bias + alpha · (a @ b)` for one matrix `b`. The bias has the result's
    /// shape, and is not read at all if `beta` is 0.
    AddMm {
        alpha: Real,
        beta: Real,
    },
    /// As `AddMm`, with a matrix of `b` for each one of `a`.
    BAddBmm {
        alpha: Real,
        beta: Real,
    },
    /// The sum along `axes` over the number of its terms. The axes stay, with size 1.
    Mean {
        axes: Vec<usize>,
    },
    /// `e / sum(e)` where `e = exp(x - max(x))`.
    Softmax {
        axis: usize,
    },
    /// `d - log(sum(exp(d)))` where `d = x - max(x)`.
    LogSoftmax {
        axis: usize,
    },
    /// `d / sqrt(mean(d²) + epsilon)` where `d = x - mean(x)`. Gain and shift are separate ops.
    LayerNorm {
        axis: usize,
        epsilon: Real,
    },
    /// `x / sqrt(mean(x²) + epsilon)`.
    RmsNorm {
        axis: usize,
        epsilon: Real,
    },
    /// `(x[n, spatial.., c], w[c, o / groups, taps..])` gives `[n, spatial.., o]`: tap `t` carries pixel `i` to
    /// `i · stride + t · dilation`, and a slide's `pad` is cut off the result, or extends it with zeros if negative.
    ConvTransposed(Arc<ConvSpec>),
    /// `(q[.., h, lq, d], k[.., g, lk, d], v[.., g, lk, e])` and optionally `mask[.., h, lq, lk]`:
    /// `softmax(scale · q @ kᵀ + mask) @ v`. Each of the `g` heads serves `h / g` consecutive ones of `q`.
    /// The scores are rounded to the widened dtype, so a huge finite mask swallows them as it does unfused.
    /// [`AttentionSpec`] has the variants.
    Attention(AttentionSpec),
}

/// The declaration of a graph input.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Input {
    /// The name that a run gives it by.
    pub name: String,
    /// Its dtype and shape.
    pub ty: Type,
    /// Its strides in elements, none negative, if it is not row-major.
    pub strides: Option<Vec<Dim>>,
}

impl Input {
    /// Where each element lies in the caller's memory.
    pub fn layout(&self) -> View {
        match &self.strides {
            Some(strides) => View::strided(self.ty.shape.clone(), strides.clone(), Dim::ZERO),
            None => View::contiguous(&self.ty.shape),
        }
    }
}

/// The direction of a sort.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum SortOrder {
    Ascending,
    Descending,
}

/// How a convolution moves over one spatial axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Slide {
    /// The step between windows.
    pub stride: usize,
    /// The step between the taps of a window.
    pub dilation: usize,
    /// Zeros before and after the input; neither is negative.
    pub pad: (Dim, Dim),
}

impl Slide {
    /// Stride 1, no dilation, no padding.
    pub const DENSE: Slide = Slide { stride: 1, dilation: 1, pad: (Dim::ZERO, Dim::ZERO) };

    /// This stride, with no dilation, and `pad` zeros at each end.
    pub fn new(stride: usize, pad: impl Into<Dim>) -> Slide {
        let pad = pad.into();
        Slide { stride, dilation: 1, pad: (pad, pad) }
    }

    /// The size of a transposed convolution of `size` pixels, before its padding is cut off.
    pub fn spread(self, size: Dim, taps: Dim) -> Dim {
        (size - 1) * self.stride + (taps - 1) * self.dilation + 1
    }

    /// How many windows of `taps` fit in an input of `size`.
    pub fn count(self, size: Dim, taps: Dim) -> Dim {
        (size + self.pad.0 + self.pad.1 - (taps - 1) * self.dilation - 1).floor_div(self.stride) + 1
    }
}

/// The attributes of a convolution, or of a transposed one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConvSpec {
    /// One for each spatial axis.
    pub slides: Vec<Slide>,
    /// The number of independent groups of channels.
    pub groups: usize,
    /// The dtype of the result.
    pub out: DType,
}

impl ConvSpec {
    /// One slide for each spatial axis, one group, and a result of the dtype `out`.
    pub fn new(slides: impl Into<Vec<Slide>>, out: DType) -> ConvSpec {
        ConvSpec { slides: slides.into(), groups: 1, out }
    }

    /// Sets [`groups`](field@Self::groups).
    pub fn groups(self, groups: usize) -> ConvSpec {
        ConvSpec { groups, ..self }
    }

    /// Whether any slide may have padding.
    pub fn is_padded(&self) -> bool {
        self.slides.iter().any(|slide| slide.pad != Slide::DENSE.pad)
    }
}

/// The attributes of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct AttentionSpec {
    /// The factor on the scores, before the mask is added.
    pub scale: Real,
    /// Whether query `i` sees only the keys up to `i + lk - lq`. Compiled code may still weight a
    /// hidden value by 0, which gives NaN if that value is not finite.
    pub causal: bool,
    /// Whether a row whose softmax is NaN, such as a fully masked one, gets weights of 0.
    pub zero_nan_rows: bool,
    /// Whether a mask that is not 0 takes the place of the score, instead of being added to it.
    pub mask_fills: bool,
}

impl AttentionSpec {
    /// Attention with this factor on the scores, and every other attribute off.
    pub fn new(scale: f64) -> AttentionSpec {
        AttentionSpec { scale: scale.into(), causal: false, zero_nan_rows: false, mask_fills: false }
    }

    /// Sets [`causal`](field@Self::causal).
    pub fn causal(self, causal: bool) -> AttentionSpec {
        AttentionSpec { causal, ..self }
    }

    /// Sets [`zero_nan_rows`](field@Self::zero_nan_rows).
    pub fn zero_nan_rows(self, zero_nan_rows: bool) -> AttentionSpec {
        AttentionSpec { zero_nan_rows, ..self }
    }

    /// Sets [`mask_fills`](field@Self::mask_fills).
    pub fn mask_fills(self, mask_fills: bool) -> AttentionSpec {
        AttentionSpec { mask_fills, ..self }
    }
}

/// The attributes of [`Op::If`]. Both regions take every captured value, and see the outer dims.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Branches {
    /// Runs if the condition holds.
    pub then: Region,
    /// Runs if it does not.
    pub otherwise: Region,
    /// The types of the results. They may use the symbols in `binds`, each as a whole axis.
    pub results: Vec<Type>,
    /// Sizes that are known only after the branch has run, and are read off its outputs.
    pub binds: Vec<Symbol>,
}

/// The attributes of [`Op::Loop`], which runs while the condition holds, `trip_count` times at most.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LoopSpec {
    /// Maps `(iteration: i64, carried.., captured..)` to `(condition: bool, carried.., stacked..)`.
    /// It sees the outer dims. Its own are bound from its inputs on each iteration, so a carried
    /// value may change size.
    pub body: Region,
    /// The number of carried values.
    pub carried: usize,
    /// The last carried values, then the stacked outputs with the iterations along a new first axis.
    pub results: Vec<Type>,
    /// As in [`Branches::binds`]. After no iteration, the unknown sizes of stacked outputs are 0.
    pub binds: Vec<Symbol>,
}

impl Op {
    /// The name in the text form, in reports and in the table of supported ops.
    pub fn name(&self) -> &'static str {
        match self {
            Op::Input(_) => "input",
            Op::Scalar(_) => "scalar",
            Op::Constant(_) => "constant",
            Op::Iota(_) => "iota",
            Op::Size(_) => "size",
            Op::Unary(op) => op.name(),
            Op::Binary(op) => op.name(),
            Op::Compare(op) => op.name(),
            Op::Select => "select",
            Op::Cast(_) => "cast",
            Op::Bitcast(_) => "bitcast",
            Op::View(_) => "view",
            Op::Dequantize(_) => "dequantize",
            Op::Reduce { op, .. } => op.name(),
            Op::Scan { op, .. } => ["cumsum", "cumprod", "cummax", "cummin"][*op as usize],
            Op::ArgSort { .. } => "argsort",
            Op::Suppress { .. } => "suppress",
            Op::MatMul { .. } => "matmul",
            Op::Conv(_) => "conv",
            Op::ConvTransposed(_) => "conv_transposed",
            Op::Gather { .. } => "gather",
            Op::Scatter { .. } => "scatter",
            Op::Concat { .. } => "concat",
            Op::Pad { .. } => "pad",
            Op::Update { .. } => "update",
            Op::BindDim(_) => "bind_dim",
            Op::If(_) => "if",
            Op::Loop(_) => "loop",
            Op::Result { .. } => "result",
            Op::AddMm { .. } => "addmm",
            Op::BAddBmm { .. } => "baddbmm",
            Op::Mean { .. } => "mean",
            Op::Softmax { .. } => "softmax",
            Op::LogSoftmax { .. } => "log_softmax",
            Op::LayerNorm { .. } => "layer_norm",
            Op::RmsNorm { .. } => "rms_norm",
            Op::Attention(_) => "attention",
        }
    }

    /// Whether each element of the result depends only on the same element of each operand.
    pub fn is_pointwise(&self) -> bool {
        matches!(
            self,
            Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast(_) | Op::Bitcast(_)
        )
    }

    /// Whether the op's two operands can be swapped.
    pub fn is_commutative(&self) -> bool {
        matches!(self, Op::Binary(op) if op.is_commutative())
            || matches!(self, Op::Compare(CompareOp::Eq | CompareOp::Ne))
    }

    /// The symbols that get their values when this op runs.
    pub fn binds(&self) -> &[Symbol] {
        match self {
            Op::BindDim(symbol) => std::slice::from_ref(symbol),
            Op::If(branches) => &branches.binds,
            Op::Loop(spec) => &spec.binds,
            _ => &[],
        }
    }

    /// The types that [`Op::Result`] can pick from this op.
    pub fn results(&self) -> &[Type] {
        match self {
            Op::If(branches) => &branches.results,
            Op::Loop(spec) => &spec.results,
            _ => &[],
        }
    }

    /// The graphs nested in this op.
    pub fn regions(&self) -> Vec<&Region> {
        match self {
            Op::If(branches) => vec![&branches.then, &branches.otherwise],
            Op::Loop(spec) => vec![&spec.body],
            _ => Vec::new(),
        }
    }

    /// [`Op::regions`], to be changed. Other ops that share them keep theirs.
    pub fn regions_mut(&mut self) -> Vec<&mut Region> {
        match self {
            Op::If(branches) => {
                let branches = Arc::make_mut(branches);
                vec![&mut branches.then, &mut branches.otherwise]
            }
            Op::Loop(spec) => vec![&mut Arc::make_mut(spec).body],
            _ => Vec::new(),
        }
    }

    /// Every symbol in the attributes and in nested graphs, with repeats.
    pub fn symbols(&self) -> Vec<Symbol> {
        let mut symbols = Vec::new();
        self.for_each_dim(&mut |dim| symbols.extend_from_slice(dim.symbols()));
        for region in self.regions() {
            symbols.extend_from_slice(region.symbols());
        }
        symbols
    }

    /// Whether there are any [`Op::symbols`].
    pub fn has_symbols(&self) -> bool {
        let mut found = self.regions().iter().any(|region| !region.symbols().is_empty());
        self.for_each_dim(&mut |dim| found |= !dim.symbols().is_empty());
        found
    }

    /// Visits the dims in the attributes, but not those in nested graphs.
    fn for_each_dim(&self, visit: &mut dyn FnMut(Dim)) {
        let mut visit_all = |dims: &[Dim]| dims.iter().for_each(|&dim| visit(dim));
        match self {
            Op::Input(input) => {
                visit_all(&input.ty.shape);
                visit_all(input.strides.as_deref().unwrap_or_default());
            }
            Op::Iota(dim) | Op::Size(dim) | Op::Update { start: dim, .. } | Op::Suppress { most: dim } => {
                visit_all(&[*dim]);
            }
            Op::View(view) => view.dims().for_each(visit),
            Op::Conv(spec) | Op::ConvTransposed(spec) => {
                spec.slides.iter().for_each(|slide| visit_all(&[slide.pad.0, slide.pad.1]));
            }
            Op::Pad { widths } => widths.iter().for_each(|&(before, after)| visit_all(&[before, after])),
            Op::Result { ty, .. } => visit_all(&ty.shape),
            _ => self.results().iter().for_each(|ty| visit_all(&ty.shape)),
        }
    }
}
