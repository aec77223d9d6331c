//! Offers each product to the back end, and writes those that it refuses in terms of the next simpler one:
//! convolution and biased products become matmul, and matmul becomes a sum of products.

use std::sync::Arc;

use tensmith_ir::{Bindings, ConvSpec, DType, Dim, Expr, Op, ReduceOp, Slide};
use tensmith_schedule::{Encoding, Kind, Need, Query, Scaling};

use super::layouts::likely_layout;
use super::{Decomposer, under_view};
use crate::contraction::{Attention, Sources};

/// A copy of the input for each channel of a group is worth making for this many.
const DEEPEST_REPEATED: i64 = 4;
/// A longer row of an image is worth a product of its own.
const SHORT_ROW_PIXELS: i64 = 96;

impl<'g> Decomposer<'g, '_> {
    /// `op` whole, if it is a product that the back end takes so.
    pub(super) fn contraction(&self, op: &Op, operands: &[Expr<'g>], out: DType) -> Option<Expr<'g>> {
        let (sources, attention) = match (op, operands) {
            (Op::MatMul { .. }, &[a, b]) if self.are_many_and_tiny(a, b) => return None,
            (Op::MatMul { .. }, &[a, b]) => {
                let pair = [a, b.transpose(-1, -2)];
                let sources =
                    self.accepted_as_codes(op, out, pair).or_else(|| self.accepted(op, out, &pair, None));
                (sources?, self.attention_sources(op, a, b))
            }
            (Op::Conv(_), _) => (self.accepted(op, out, operands, None)?, None),
            // Where there are epilogues, a bias is an addition like any other.
            (Op::AddMm { beta, .. } | Op::BAddBmm { beta, .. }, &[bias, a, b])
                if !self.fuses_epilogue(&Kind::Matmul) =>
            {
                let mut sources = self.accepted(op, out, &[a, b.transpose(-1, -2)], None)?;
                if beta.get() != 0.0 {
                    sources.also_read(bias.value()?, Need::Strided);
                }
                (sources, None)
            }
            _ => return None,
        };
        let result = self.g.apply(op.clone(), operands);
        let value = result.value()?;
        let mut notes = self.notes.borrow_mut();
        // An equal node may have been built before, ahead of what these sources name.
        if !notes.sources.contains_key(&value) {
            if attention.is_some() {
                notes.unfused.push((value, sources.clone()));
            }
            notes.sources.insert(value, attention.unwrap_or(sources));
        }
        Some(result)
    }

    /// Whether each of a GPU's tiles would hold little more than one short sum, in a large batch of products.
    fn are_many_and_tiny(&self, a: Expr<'g>, b: Expr<'g>) -> bool {
        const MANY_PRODUCTS: i64 = 1024;
        const TINY_MATRIX: i64 = 16;

        let is_tiny = |x: Expr<'g>| (x.dim(-2) * x.dim(-1)).at_most(TINY_MATRIX).is_yes();
        let varies = |x: Expr<'g>| x.rank() > 2 && !under_view(x).1.repeats();
        let products = self.count(Dim::product(&a.shape()[..a.rank() - 2]));
        self.target.is_gpu() && products >= MANY_PRODUCTS && varies(b) && (is_tiny(a) || is_tiny(b))
    }

    /// The operands in the narrowest encodings for which the back end has a method.
    pub(super) fn accepted(
        &self,
        op: &Op,
        out: DType,
        operands: &[Expr<'g>],
        attention: Option<Attention>,
    ) -> Option<Sources> {
        let plain: Vec<_> = operands.iter().map(|&x| (x, Encoding::Plain(x.dtype()))).collect();
        let narrow = operands.iter().zip(&plain).map(|(&x, &plain)| self.narrow_storage(x).unwrap_or(plain));
        let narrow: Vec<_> = narrow.collect();
        let mut tried = Vec::new();
        // All that can be narrow, then all but the left one, and then none.
        for first_narrow in [0, 1, operands.len()] {
            let loads = plain[..first_narrow].iter().chain(&narrow[first_narrow..]);
            let loads: Vec<_> =
                loads.map(|(x, encoding)| Some((x.value()?, *encoding))).collect::<Option<_>>()?;
            if tried.contains(&loads) {
                continue;
            }
            tried.push(loads.clone());
            if let Some(sources) = self.offered(op, out, Sources::new(loads, attention.clone())) {
                return Some(sources);
            }
        }
        None
    }

    /// The operands of a matmul by weights that are codes, if the back end has a method for that.
    fn accepted_as_codes(&self, op: &Op, out: DType, [a, b]: [Expr<'g>; 2]) -> Option<Sources> {
        // A product of two constants runs once, before any weights are packed.
        let weights = (!self.is_constant(a)).then(|| self.coded_weights(b))??;
        let with_left = |left: Expr<'g>, encoding: Encoding, scaling: Option<&Scaling<Expr<'g>>>| {
            let loads = vec![(left.value()?, encoding), (weights.codes.value()?, weights.encoding)];
            let mut sources = Sources::new(loads, None);
            for (position, scaling) in [scaling, Some(&weights.scaling)].into_iter().enumerate() {
                let Some(scaling) = scaling else { continue };
                let scaling = scaling.try_map(|parameter| parameter.value())?;
                scaling.parameters().for_each(|&parameter| sources.also_read(parameter, Need::RowMajor));
                sources.scalings[position] = Some(scaling);
            }
            self.offered(op, out, sources)
        };
        let bytes = self.scaled_bytes(a);
        let as_integers =
            bytes.and_then(|bytes| with_left(bytes.codes, bytes.encoding, Some(&bytes.scaling)));
        as_integers.or_else(|| with_left(a, Encoding::Plain(a.dtype()), None))
    }

    /// `sources` with the back end's needs, if it has a method for them.
    fn offered(&self, op: &Op, out: DType, mut sources: Sources) -> Option<Sources> {
        let product = self.g.inspect(|graph| sources.plain_product(graph, op, out));
        let query =
            Query { product: &product, epilogue: None, numerics: self.numerics, typical: &Bindings::new() };
        let backend = &self.target.backend;
        if backend.candidates(&query).is_empty() {
            return None;
        }
        for position in 0..sources.loads.len() {
            sources.needs[position] = backend.layout_for(&product, position);
        }
        sources.takes_epilogue = self.fuses_epilogue(&product.kind);
        Some(sources)
    }

    /// A product in terms of simpler ops, before it is rounded.
    pub(super) fn product_in_parts(&self, op: &Op, operands: &[Expr<'g>]) -> Option<Expr<'g>> {
        Some(match (op, operands) {
            (Op::MatMul { out }, &[a, b]) => {
                let wide = if a.dtype() == DType::F64 { DType::F64 } else { out.widened() };
                let terms = a.cast(wide).unsqueeze(-2) * b.cast(wide).transpose(-1, -2).unsqueeze(-3);
                self.reduce(ReduceOp::Sum, terms, &[a.rank()]).squeeze(-1)
            }
            (Op::AddMm { alpha, beta } | Op::BAddBmm { alpha, beta }, &[bias, a, b]) => {
                let wide = a.dtype().widened();
                let scaled = |x: Expr<'g>, factor: f64| if factor == 1.0 { x } else { x * factor };
                let product = scaled(self.apply(Op::MatMul { out: wide }, &[a, b]), alpha.get());
                // Widening or scaling a constant bias after its broadcast would store it at full size.
                let bias = self.without_repeats(&[bias], &bias.shape()).map_or(bias, |narrowed| narrowed[0]);
                // With beta 0 the bias is not read, so its NaNs cannot appear.
                if beta.get() == 0.0 { product } else { product + scaled(bias.cast(wide), beta.get()) }
            }
            (Op::Conv(spec), &[x, weights]) => self.convolution(x, weights, spec),
            _ => return None,
        })
    }

    /// Whether a convolution only mixes the channels of an input that has each in a plane of its own. On the CPU
    /// the result then has planes too, so it must be smaller than the input, in case it has to be transposed.
    pub(super) fn reads_planes(&self, operands: &[Expr<'g>], spec: &ConvSpec) -> bool {
        let (x, weights) = (operands[0], operands[1]);
        let taps = &weights.shape()[1..=spec.slides.len()];
        let is_dense = |slide: &Slide| slide.stride == 1 && slide.pad == Slide::DENSE.pad;
        let only_mixes =
            spec.groups == 1 && Dim::product(taps) == Dim::ONE && spec.slides.iter().all(is_dense);
        let narrows = spec.out == DType::F32 && (weights.dim(0) * 2).at_most(weights.dim(-1)).is_yes();
        if !(self.target.is_gpu() || narrows)
            || !only_mixes
            || !matches!(under_view(x).0.definition(), Some((Op::Input(_), _)))
        {
            return false;
        }
        let layout = likely_layout(as_matrices(x));
        layout.as_strided().is_some_and(|layer| layer.strides[1] == Dim::ONE && layer.strides[2] != Dim::ONE)
    }

    /// Such a convolution as a product for each image, which reads the planes where they are.
    pub(super) fn by_planes(&self, operands: &[Expr<'g>], spec: &ConvSpec) -> Expr<'g> {
        let (x, weights) = (operands[0], operands[1]);
        let (filters, channels) = (weights.dim(0), weights.dim(-1));
        let mixing = weights.reshape([filters, channels]).transpose(0, 1);
        let mut shape = x.shape();
        shape[x.rank() - 1] = filters;
        let product = Op::MatMul { out: spec.out };
        if self.target.is_gpu() {
            return self
                .apply(product, &[as_matrices(x), mixing.broadcast([x.dim(0), channels, filters])])
                .reshape(shape);
        }
        // An epilogue that moves the image's rows apart, as a transposed convolution's does, then divides no index.
        let pixels = if x.dim(-2).at_most(SHORT_ROW_PIXELS).is_yes() { as_matrices(x) } else { x };
        let mixing = mixing.broadcast([&pixels.shape()[..pixels.rank() - 2], &[channels, filters]].concat());
        self.apply(product, &[mixing, pixels].map(|x| x.transpose(-1, -2))).transpose(-1, -2).reshape(shape)
    }

    /// On the CPU, a convolution with a few channels in each group as one that has a channel for each filter.
    /// A group's channels then lie along a new first spatial axis, all of which each window covers.
    fn as_depthwise(&self, x: Expr<'g>, weights: Expr<'g>, spec: &ConvSpec) -> Option<Expr<'g>> {
        let filters = usize::try_from(weights.dim(0).as_const()?).ok()?;
        let depth = weights.dim(-1).as_const()?;
        let is_narrow = spec.groups > 1 && (2..=DEEPEST_REPEATED).contains(&depth) && spec.slides.len() <= 2;
        if self.target.is_gpu() || !(is_narrow || (depth == 1 && filters > spec.groups)) {
            return None;
        }
        let repeated = x.unflatten(-1, &[spec.groups.into(), depth.into()]).move_axis(-1, 1);
        let repeated = repeated.repeat_each(-1, filters / spec.groups);
        let mut depthwise = ConvSpec { groups: filters, ..spec.clone() };
        if depth == 1 {
            return Some(self.apply(Op::Conv(Arc::new(depthwise)), &[repeated.squeeze(1), weights]));
        }
        depthwise.slides.insert(0, Slide::DENSE);
        let weights = weights.move_axis(-1, 1).unsqueeze(-1);
        Some(self.apply(Op::Conv(Arc::new(depthwise)), &[repeated, weights]).squeeze(1))
    }

    fn convolution(&self, x: Expr<'g>, weights: Expr<'g>, spec: &ConvSpec) -> Expr<'g> {
        let (groups, filters, depth) = (Dim::from(spec.groups), weights.dim(0), weights.dim(-1));
        if let Some(sums) = self.as_depthwise(x, weights, spec) {
            return sums;
        }
        let none = [(Dim::ZERO, Dim::ZERO)];
        let widths: Vec<(Dim, Dim)> =
            none.into_iter().chain(spec.slides.iter().map(|slide| slide.pad)).chain(none).collect();
        let mut patches = x.pad(&widths, 0.0);
        for (axis, slide) in (1..).zip(&spec.slides) {
            // Taps go in front of the channels, as they are in the weights.
            patches =
                patches.windows(axis, weights.dim(axis), slide.stride, slide.dilation).transpose(-1, -2);
        }
        let positions = patches.shape()[..=spec.slides.len()].to_vec();
        // Products of one column each would need a copy of every patch.
        if filters == Dim::ONE && groups == Dim::ONE && !self.target.is_gpu() {
            let wide = spec.out.widened();
            let terms = patches.cast(wide) * weights.squeeze(0).cast(wide);
            let summed: Vec<usize> = (positions.len()..terms.rank()).collect();
            return self
                .reduce(ReduceOp::Sum, terms, &summed)
                .reshape(positions.into_iter().chain([filters]));
        }
        if depth == Dim::ONE && filters == groups {
            let (wide, rank) = (spec.out.widened(), positions.len());
            let taps: Vec<usize> = (rank..rank + spec.slides.len()).collect();
            let terms = patches.cast(wide) * weights.squeeze(-1).move_axis(0, -1).cast(wide);
            return self.reduce(ReduceOp::Sum, terms, &taps).reshape(positions.into_iter().chain([filters]));
        }
        let (rows, taps) = (Dim::product(&positions), Dim::product(&weights.shape()[1..=spec.slides.len()]));
        let a = patches.reshape([rows, taps, groups, depth]).move_axis(2, 0).reshape([
            groups,
            rows,
            taps * depth,
        ]);
        let b = weights.reshape([groups, filters.floor_div(groups), taps * depth]).transpose(1, 2);
        self.apply(Op::MatMul { out: spec.out }, &[a, b])
            .transpose(0, 1)
            .reshape(positions.into_iter().chain([filters]))
    }
}

/// Images `[n, spatial.., channels]` as `[n, pixels, channels]`.
fn as_matrices(x: Expr<'_>) -> Expr<'_> {
    x.reshape([x.dim(0), Dim::product(&x.shape()[1..x.rank() - 1]), x.dim(-1)])
}
