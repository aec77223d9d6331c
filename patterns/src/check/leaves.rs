//! Makes the tensors that a pattern's names stand for, in each of the guises that guards tell apart.

use tensmith_ir::interpret::{Values, sample_tensor};
use tensmith_ir::{Bindings, DType, Dim, Expr, Scalar, Tensor, Type, contiguous_strides};

use super::choices::Topic;
use super::inputs::scaled;
use super::instance::Instance;
use crate::Pattern;

#[derive(Clone, Copy)]
enum Guise {
    Input,
    Weight,
    /// An input of another float dtype, cast.
    Cast,
    Transposed,
    /// An input with a stride of 0.
    Repeating,
    Splat,
    Index,
    /// A `bool` input, cast.
    Mask,
    /// A weight that is an identity matrix, or a batch of them.
    Identity,
}

/// Each as often as it is drawn.
const GUISES: [Guise; 20] = {
    use Guise::*;
    [
        Input, Input, Input, Input, Input, Input, Input, Weight, Weight, Weight, Weight, Weight, Cast, Cast,
        Transposed, Repeating, Splat, Index, Mask, Identity,
    ]
};
/// The factors on a weight's elements. `f16` holds them all.
const WEIGHT_SCALES: [f64; 8] = [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 300.0, 1e-3];
/// The most elements of a weight.
const MOST_ELEMENTS: usize = 1 << 24;
/// A weight repeats after this many elements, a prime, so that a search can make large ones quickly.
const PERIOD: usize = 509;

impl<'g> Instance<'_, '_, 'g> {
    /// A tensor of this type, unless it is an index: that is `i64`.
    pub fn leaf(&mut self, pattern: &Pattern, name: &str, wanted: &Type) -> Option<Expr<'g>> {
        let topic = |topic| Topic::new(pattern.span, topic);
        if let Some(&(_, axis)) = self.palette.indices.iter().find(|(index, _)| index == name)
            && !self.choose.rarely(topic("no index"), 8)
        {
            return self.index(topic("counted"), axis, &wanted.shape);
        }
        let (g, dtype) = (self.g, wanted.dtype);
        let palette = self.palette;
        let line = palette.lines.iter().find(|(line, _)| line == name).and_then(|&(_, axis)| axis);
        let is_weight = palette.weights.iter().any(|weight| weight == name);
        let name = g.unique_name(name);
        if palette.wants_products && wanted.rank() >= 2 && self.choose.rarely(topic("product"), 3) {
            return Some(self.product(&name, wanted));
        }
        // A rule may have many such guards, which chance alone would never meet together.
        let shape = match line {
            Some(axis) if !self.choose.rarely(topic("no line"), 8) => line_of(&wanted.shape, axis),
            _ if self.choose.rarely(topic("broadcast"), 3) => self.narrowed(topic("narrow"), &wanted.shape),
            _ => wanted.shape.clone(),
        };
        let guise = match is_weight && self.choose.rarely(topic("weight"), 2) {
            true => Guise::Weight,
            false => self.choose.pick(topic("guise"), &GUISES),
        };
        let count = |sizes: &[usize]| sizes.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        let fixed = Bindings::new().eval_shape(&shape).ok().filter(|sizes| count(sizes) <= MOST_ELEMENTS);
        let source = match (guise, fixed.as_deref()) {
            (Guise::Weight, Some(sizes)) => {
                let scale = self.choose.pick(topic("scale"), &WEIGHT_SCALES);
                g.weight(&name, weight(dtype, sizes, pattern.span.start as u64, scale)?)
            }
            (Guise::Identity, Some(sizes @ &[.., rows, columns]))
                if rows == columns && count(sizes) <= PERIOD =>
            {
                let element =
                    |at: usize| Scalar::from_int(dtype, (at / columns % rows == at % columns).into());
                g.weight(&name, Tensor::from_fn(dtype, sizes, element).ok()?)
            }
            (Guise::Cast, _) => {
                g.input(&name, if dtype == DType::F32 { DType::F64 } else { DType::F32 }, &shape).cast(dtype)
            }
            (Guise::Transposed, _) => {
                let reversed: Vec<usize> = (0..shape.len()).rev().collect();
                g.input(&name, dtype, shape.iter().rev()).permute(&reversed)
            }
            (Guise::Repeating, _) if !shape.is_empty() => {
                let mut strides = contiguous_strides(&shape);
                strides[0] = Dim::ZERO;
                g.strided_input(&name, dtype, &shape, &strides)
            }
            (Guise::Splat, _) => g.scalar(dtype, self.number(topic("splat"), &[])),
            (Guise::Index, _) if !shape.is_empty() => self.index(topic("counted"), None, &shape)?.cast(dtype),
            (Guise::Mask, _) => g.input(&name, DType::Bool, &shape).cast(dtype),
            _ => g.input(&name, dtype, &shape),
        };
        Some(source.broadcast(&wanted.shape))
    }

    /// A product of two inputs, whose type is `wanted`.
    fn product(&self, name: &str, wanted: &Type) -> Expr<'g> {
        const DEPTH: usize = 2;
        let g = self.g;
        let mut shape = wanted.shape.clone();
        let columns = std::mem::replace(&mut shape[wanted.rank() - 1], DEPTH.into());
        let is_widened = self.palette.wants_half_products && wanted.dtype == DType::F32;
        let dtype = if is_widened { DType::BF16 } else { wanted.dtype };
        let left = g.input(name, dtype, shape);
        left.matmul_to(g.input(&g.unique_name(name), dtype, [DEPTH.into(), columns]), wanted.dtype)
    }

    /// A tensor whose elements are their own index along `axis`, or along any one.
    fn index(&mut self, topic: Topic, axis: Option<f64>, shape: &[Dim]) -> Option<Expr<'g>> {
        let rank = shape.len();
        let axis = match axis {
            Some(axis) if axis < 0.0 => rank.checked_sub(-axis as usize)?,
            Some(axis) => axis as usize,
            None => self.choose.below(topic, rank),
        };
        let aligned = (axis..rank).map(|at| if at == axis { shape[at] } else { Dim::ONE });
        Some(self.g.iota(*shape.get(axis)?).reshape(aligned).broadcast(shape))
    }
}

/// `shape` with size 1 on every axis but this one, which counts from the back if it is negative.
fn line_of(shape: &[Dim], axis: f64) -> Vec<Dim> {
    let axis = if axis < 0.0 { axis + shape.len() as f64 } else { axis };
    shape.iter().enumerate().map(|(at, &size)| if at as f64 == axis { size } else { Dim::ONE }).collect()
}

fn weight(dtype: DType, shape: &[usize], seed: u64, scale: f64) -> Option<Tensor> {
    let count: usize = shape.iter().product();
    let mut period = sample_tensor(dtype, &[count.min(PERIOD)], seed, Values::Plain).ok()?;
    if scale != 1.0 {
        period = scaled(&period, scale);
    }
    let bytes = period.bytes().repeat(count.div_ceil(PERIOD));
    Tensor::from_bytes(dtype, shape, &bytes[..count * dtype.size_bytes()]).ok()
}
