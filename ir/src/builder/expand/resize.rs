//! Resizing, one axis at a time, as a gather of neighbours and their weighted sum.
//!
//! Coordinates are computed in `f64`, from sizes alone, so that ties round as they do on paper.

use super::{Edge, Filter};
use crate::ReducedDim::{Drop, Keep};
use crate::{DType, Dim, Expr, IntoExpr};

/// Where in the input an output pixel lies. The names are ONNX's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Coordinates {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    TfHalfPixelForNn,
    AlignCorners,
    Asymmetric,
    /// Corners align with those of the axis's `region`, and pixels outside the input get this value.
    CropAndResize(f64),
}

/// Which pixel `Filter::Nearest` takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Nearest {
    TiesDown,
    TiesUp,
    Floor,
    Ceil,
}

/// How to resize.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct ResizeSpec {
    pub filter: Filter,
    pub coordinates: Coordinates,
    pub nearest: Nearest,
    /// Whether shrinking widens the filter. It needs each axis's `scale`.
    pub antialias: bool,
    /// `Zero` gives pixels beyond the ends no weight, and scales the others up.
    pub edge: Edge,
}

/// One axis to resize.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct ResizeAxis {
    pub axis: isize,
    pub size: Dim,
    /// Output pixels for each input pixel, if that is given rather than the ratio of the sizes.
    pub scale: Option<f64>,
    /// For `CropAndResize`: where the output starts and ends, from 0 to 1.
    pub region: (f64, f64),
}

#[doc(hidden)]
impl<'g> Expr<'g> {
    /// Resizes each of `axes`. Integers are rounded to nearest.
    pub fn resize(self, axes: &[ResizeAxis], spec: ResizeSpec) -> Expr<'g> {
        let work = match spec.filter {
            Filter::Nearest => self,
            _ if self.dtype().is_float() => self.widen(),
            _ => self.cast(DType::F32),
        };
        let resized = axes.iter().fold(work, |x, &axis| x.resize_axis(axis, spec));
        if resized.dtype().is_float() && !self.dtype().is_float() { resized.round() } else { resized }
            .cast(self.dtype())
    }

    fn resize_axis(self, to: ResizeAxis, spec: ResizeSpec) -> Expr<'g> {
        let Some(axis) = self.axis(to.axis).map(|axis| axis as isize) else { return self.placeholder() };
        let from = self.dim(axis);
        let factor = to.size.exact_div(from).and_then(Dim::as_const);
        let factor = factor.filter(|&factor| to.scale.is_none_or(|scale| scale == factor as f64));
        let repeats = match spec.coordinates {
            Coordinates::Asymmetric | Coordinates::TfHalfPixelForNn => spec.nearest == Nearest::Floor,
            Coordinates::AlignCorners | Coordinates::CropAndResize(_) => false,
            _ => matches!(spec.nearest, Nearest::TiesDown | Nearest::TiesUp),
        };
        match factor {
            Some(1) if to.region == (0.0, 1.0) => return self,
            Some(factor) if repeats && spec.filter == Filter::Nearest => {
                return self.repeat_each(axis, factor);
            }
            _ => {}
        }
        let source = self.source_coordinates(from, to, spec.coordinates);
        let resized = if spec.filter == Filter::Nearest {
            let pixel = match spec.nearest {
                Nearest::TiesDown => (source - 0.5).ceil(),
                Nearest::TiesUp => (source + 0.5).floor(),
                Nearest::Floor => source.floor(),
                Nearest::Ceil => source.ceil(),
            };
            self.take(axis, Edge::Repeat.fold(pixel.cast(DType::I64), from))
        } else {
            self.filtered(
                axis,
                source,
                to.scale.filter(|_| spec.antialias).map_or(1.0, |scale| scale.min(1.0)),
                spec,
            )
        };
        let Coordinates::CropAndResize(beyond) = spec.coordinates else { return resized };
        let inside = (source.ge(0) & source.le(from - 1)).aligned_with(resized, axis);
        inside.select(resized, self.builder.scalar(self.dtype(), beyond))
    }

    fn source_coordinates(self, from: Dim, to: ResizeAxis, coordinates: Coordinates) -> Expr<'g> {
        let pixel = self.builder.iota(to.size).cast(DType::F64);
        let unscaled = |x: Expr<'g>| to.scale.map_or_else(|| x * from / to.size, |scale| x / scale);
        let (centred, is_alone) = (unscaled(pixel + 0.5) - 0.5, self.builder.size(to.size).le(1));
        let (start, end) = to.region;
        match coordinates {
            Coordinates::HalfPixel => centred,
            Coordinates::HalfPixelSymmetric => centred - (unscaled(to.size.into_expr(pixel)) - from) / 2,
            Coordinates::PytorchHalfPixel => (!is_alone).select(centred, 0),
            Coordinates::TfHalfPixelForNn => unscaled(pixel + 0.5),
            Coordinates::Asymmetric => unscaled(pixel),
            Coordinates::AlignCorners => pixel * (from - 1) / (to.size - 1).maximum(1),
            Coordinates::CropAndResize(_) => {
                let last = (from - 1).into_expr(pixel);
                (!is_alone).select(pixel * (end - start) * last / (to.size - 1), last * (end - start) / 2)
                    + last * start
            }
        }
    }

    /// The filter around each coordinate of `source`, stretched by `1 / narrowing`.
    fn filtered(self, axis: isize, source: Expr<'g>, narrowing: f64, spec: ResizeSpec) -> Expr<'g> {
        let (from, reach) = (self.dim(axis), (spec.filter.radius() as f64 / narrowing).ceil() as i64);
        let offsets = (self.builder.iota(Dim::from(reach) * 2) - (Dim::from(reach) - 1)).unsqueeze(1);
        let pixels = source.floor().cast(DType::I64) + offsets;
        let mut weights = spec.filter.weight((pixels.cast(DType::F64) - source) * narrowing);
        if spec.edge == Edge::Zero {
            weights = (pixels.ge(0) & pixels.lt(from)).select(weights, 0);
        }
        if spec.edge == Edge::Zero || narrowing < 1.0 {
            weights = weights / weights.sum(&[0], Keep).maximum(f64::MIN_POSITIVE);
        }
        let later = vec![Dim::ONE; self.rank().saturating_sub(axis as usize + 1)];
        let weights = weights.cast(self.dtype()).reshape([weights.shape(), later].concat());
        let pixels = spec.edge.fold(pixels, from);
        // Such filters are filled up with taps of no weight, which must not bring in a NaN.
        let has_idle_taps = spec.edge == Edge::Zero || narrowing < 1.0;
        let weighted = |pixels: Expr<'g>, weights: Expr<'g>| {
            let terms = self.take(axis, pixels) * weights;
            if has_idle_taps { weights.ne(0).select(terms, 0) } else { terms }
        };
        if reach > 2 {
            return weighted(pixels, weights).sum(&[axis], Drop);
        }
        // A few taps are a pointwise sum, which fuses with what follows.
        let terms = (0..2 * reach).map(|tap| weighted(pixels.at(0, tap), weights.at(0, tap)));
        terms.reduce(|sum, term| sum + term).unwrap_or(self)
    }
}
