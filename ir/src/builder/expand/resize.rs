//! Resizing, one axis at a time, as a gather of neighbours and their weighted sum.
//!
//! Coordinates are computed in `f32`, step by step as ONNX Runtime computes them. A scale such as 0.2 is not
//! exact, so with more digits, or in another order, a coordinate falls on the other side of a pixel's edge.

use super::{Edge, Filter};
use crate::ReducedDim::{Drop, Keep};
use crate::{DType, Dim, Expr, IntoExpr};

/// A coordinate this near to halfway between two pixels counts as a tie.
const TIE_WIDTH: f64 = 1e-6;

/// Where in the input an output pixel lies. The names are ONNX's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coordinates {
    /// The rims of both images align. This is PyTorch's `align_corners=False`.
    HalfPixel,
    /// As `HalfPixel`, but the centres align where a scale gives no whole size.
    HalfPixelSymmetric,
    /// As `HalfPixel`, but an output of one pixel lies on the first.
    PytorchHalfPixel,
    /// Pixel `i` lies at `(i + 0.5) / scale`.
    TfHalfPixelForNn,
    /// The centres of the outer pixels align.
    AlignCorners,
    /// Pixel `i` lies at `i / scale`.
    Asymmetric,
    /// Corners align with those of the axis's `region`, and pixels outside the input get this value.
    CropAndResize(f64),
}

/// Which pixel `Filter::Nearest` takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nearest {
    /// The nearest, or the earlier of two.
    TiesDown,
    /// The nearest, or the later of two.
    TiesUp,
    /// The one at or before the coordinate.
    Floor,
    /// The one at or after the coordinate.
    Ceil,
    /// `Ceil` on an axis whose `scale` is less than 1, and `Floor` on any other.
    CeilIfShrinking,
}

/// How to resize.
#[derive(Clone, Copy, Debug)]
pub struct ResizeSpec {
    /// How neighbouring pixels are weighted.
    pub filter: Filter,
    /// Where each output pixel lies.
    pub coordinates: Coordinates,
    /// Which pixel `Filter::Nearest` takes.
    pub nearest: Nearest,
    /// Whether shrinking widens the filter. It needs each axis's `scale` or `ratio`. An axis that keeps its
    /// size is then left as it is, as in ONNX Runtime and PyTorch.
    pub antialias: bool,
    /// `Zero` gives pixels beyond the ends no weight, and scales the others up.
    pub edge: Edge,
}

impl ResizeSpec {
    /// With this filter, `HalfPixel` coordinates, edges that repeat and no antialiasing, as ONNX's `Resize` has.
    pub fn new(filter: Filter) -> ResizeSpec {
        ResizeSpec {
            filter,
            coordinates: Coordinates::HalfPixel,
            nearest: Nearest::TiesDown,
            antialias: false,
            edge: Edge::Repeat,
        }
    }
}

/// One axis to resize.
#[derive(Clone, Copy, Debug)]
pub struct ResizeAxis {
    /// Which axis.
    pub axis: isize,
    /// Its new size.
    pub size: Dim,
    /// Output pixels for each input pixel, if that is given rather than the ratio of the sizes.
    pub scale: Option<f64>,
    /// In place of `scale`, a new and an old size whose quotient it is.
    pub ratio: Option<(Dim, Dim)>,
    /// For `CropAndResize`: where the output starts and ends, from 0 to 1.
    pub region: (f64, f64),
}

impl ResizeAxis {
    /// The whole of `axis`, resized to `size`.
    pub fn new(axis: isize, size: impl Into<Dim>) -> ResizeAxis {
        ResizeAxis { axis, size: size.into(), scale: None, ratio: None, region: (0.0, 1.0) }
    }
}

impl<'g> Expr<'g> {
    /// Resizes each of `axes`. Integers are rounded to nearest.
    #[track_caller]
    pub fn resize(self, axes: &[ResizeAxis], spec: ResizeSpec) -> Expr<'g> {
        let _call = self.builder.enter();
        let work = match spec.filter {
            Filter::Nearest => self,
            _ if self.dtype().is_float() => self.widen(),
            _ => self.cast(DType::F32),
        };
        let keeps_shape = self.keeps_shape(axes);
        let resized = axes.iter().fold(work, |x, &axis| x.resize_axis(axis, spec, keeps_shape));
        if resized.dtype().is_float() && !self.dtype().is_float() { resized.round() } else { resized }
            .cast(self.dtype())
    }

    /// Whether no size changes, if the scales leave that possible. The input is then the result, although a
    /// scale such as 1.2 would shift its pixels.
    fn keeps_shape(self, axes: &[ResizeAxis]) -> Option<Expr<'g>> {
        let may_keep =
            |to: &ResizeAxis| to.ratio.is_some() || to.scale.is_some_and(|scale| (0.5..2.0).contains(&scale));
        let keeps = |to: &ResizeAxis| self.builder.size(to.size).eq(self.dim(to.axis));
        axes.iter().all(may_keep).then(|| axes.iter().map(keeps).reduce(|all, next| all & next))?
    }

    fn resize_axis(self, to: ResizeAxis, spec: ResizeSpec, keeps_shape: Option<Expr<'g>>) -> Expr<'g> {
        let nearest = match spec.nearest {
            Nearest::CeilIfShrinking if to.scale.is_some_and(|scale| scale < 1.0) => Nearest::Ceil,
            Nearest::CeilIfShrinking => Nearest::Floor,
            stated => stated,
        };
        let Some(axis) = self.axis(to.axis).map(|axis| axis as isize) else { return self.placeholder() };
        let from = self.dim(axis);
        let factor = to.size.exact_div(from).and_then(Dim::as_const);
        let factor = factor
            .filter(|&factor| to.ratio.is_none() && to.scale.is_none_or(|scale| scale == factor as f64));
        let repeats = match spec.coordinates {
            Coordinates::Asymmetric | Coordinates::TfHalfPixelForNn => nearest == Nearest::Floor,
            Coordinates::AlignCorners | Coordinates::CropAndResize(_) => false,
            _ => matches!(nearest, Nearest::TiesDown | Nearest::TiesUp),
        };
        match factor {
            Some(1) if to.region == (0.0, 1.0) => return self,
            Some(factor) if repeats && spec.filter == Filter::Nearest => {
                return self.repeat_each(axis, factor);
            }
            _ => {}
        }
        let is_precise = self.dtype() == DType::F64 && spec.filter != Filter::Nearest;
        let pixel = self.builder.iota(to.size).cast(if is_precise { DType::F64 } else { DType::F32 });
        let mut source = source_coordinates(pixel, from, to, spec.coordinates);
        let has_scale = to.scale.is_some() || to.ratio.is_some();
        let is_kept = match spec.coordinates {
            Coordinates::CropAndResize(_) => None,
            _ if has_scale && !(spec.antialias && spec.filter != Filter::Nearest) => keeps_shape,
            _ => Some(self.builder.size(to.size).eq(from)),
        };
        source = is_kept.map_or(source, |is_kept| is_kept.select(pixel, source));
        let resized = if spec.filter == Filter::Nearest {
            let past_halfway = source - source.floor() - 0.5;
            let picked = match nearest {
                Nearest::TiesDown => past_halfway.gt(TIE_WIDTH).select(source.ceil(), source.floor()),
                Nearest::TiesUp => past_halfway.ge(-TIE_WIDTH).select(source.ceil(), source.floor()),
                Nearest::Ceil => source.ceil(),
                Nearest::Floor | Nearest::CeilIfShrinking => source.floor(),
            };
            self.take(axis, Edge::Repeat.fold(picked.cast(DType::I64), from))
        } else {
            let source = source.cast(DType::F64);
            self.filtered(axis, source, Stretch::of(to, spec, source, is_kept), spec)
        };
        let Coordinates::CropAndResize(beyond) = spec.coordinates else { return resized };
        let inside = (source.ge(0) & source.le(from - 1)).aligned_with(resized, axis);
        inside.select(resized, self.builder.scalar(self.dtype(), beyond))
    }

    /// The filter around each coordinate of `source`.
    fn filtered(
        self,
        axis: isize,
        source: Expr<'g>,
        stretch: Option<Stretch<'g>>,
        spec: ResizeSpec,
    ) -> Expr<'g> {
        let from = self.dim(axis);
        let reach = stretch.map_or(Dim::from(spec.filter.radius()), |stretch| stretch.reach);
        let offsets = (self.builder.iota(reach * 2) - (reach - 1)).unsqueeze(1);
        let pixels = source.floor().cast(DType::I64) + offsets;
        let distances = pixels.cast(DType::F64) - source;
        let mut weights =
            spec.filter.weight(stretch.map_or(distances, |stretch| distances * stretch.narrowing));
        if spec.edge == Edge::Zero {
            weights = (pixels.ge(0) & pixels.lt(from)).select(weights, 0);
        }
        if spec.edge == Edge::Zero || stretch.is_some() {
            weights = weights / weights.sum(&[0], Keep).maximum(f64::MIN_POSITIVE);
        }
        let later = vec![Dim::ONE; self.rank().saturating_sub(axis as usize + 1)];
        let weights = weights.cast(self.dtype()).reshape([weights.shape(), later].concat());
        let pixels = spec.edge.fold(pixels, from);
        // Such filters are filled up with taps of no weight, which must not bring in a NaN.
        let has_idle_taps = spec.edge == Edge::Zero || spec.antialias;
        let weighted = |pixels: Expr<'g>, weights: Expr<'g>| {
            let terms = self.take(axis, pixels) * weights;
            if has_idle_taps { weights.ne(0).select(terms, 0) } else { terms }
        };
        let Some(reach) = reach.as_const().filter(|&reach| reach <= 2) else {
            return weighted(pixels, weights).sum(&[axis], Drop);
        };
        // A few taps are a pointwise sum, which fuses with what follows.
        let terms = (0..2 * reach).map(|tap| weighted(pixels.at(0, tap), weights.at(0, tap)));
        terms.reduce(|sum, term| sum + term).unwrap_or(self)
    }
}

/// How antialiasing widens a filter.
#[derive(Clone, Copy)]
struct Stretch<'g> {
    /// The factor on each distance, at most 1.
    narrowing: Expr<'g>,
    /// The most pixels that the filter takes on each side.
    reach: Dim,
}

impl<'g> Stretch<'g> {
    fn of(
        to: ResizeAxis,
        spec: ResizeSpec,
        source: Expr<'g>,
        is_kept: Option<Expr<'g>>,
    ) -> Option<Stretch<'g>> {
        let radius = Dim::from(spec.filter.radius());
        let (narrowing, reach) = match (to.scale, to.ratio) {
            _ if !spec.antialias => return None,
            (Some(scale), _) if scale < 1.0 => {
                (source.scalar_like(scale), Dim::from((spec.filter.radius() as f64 / scale).ceil() as i64))
            }
            (None, Some((new, old))) => {
                let scale = new.into_expr(source) / old.into_expr(source);
                (scale.minimum(1), (radius * old).ceil_div(new.maximum(1)).maximum(radius))
            }
            _ => return None,
        };
        Some(Stretch {
            narrowing: is_kept.map_or(narrowing, |is_kept| (!is_kept).select(narrowing, 1)),
            reach,
        })
    }
}

/// Where each `pixel` of the output lies on an axis of `from` pixels.
fn source_coordinates<'g>(pixel: Expr<'g>, from: Dim, to: ResizeAxis, coordinates: Coordinates) -> Expr<'g> {
    let old_len = from.into_expr(pixel);
    let new_len = to.size.into_expr(pixel);
    let (new, old) = to.ratio.unwrap_or((to.size, from));
    let scale = to
        .scale
        .map_or_else(|| new.into_expr(pixel) / old.into_expr(pixel), |scale| pixel.scalar_like(scale));
    let centred = (pixel + 0.5) / scale - 0.5;
    match coordinates {
        Coordinates::HalfPixel => centred,
        Coordinates::HalfPixelSymmetric => {
            let offset = old_len / 2 * (1.0 - new_len / (scale * old_len));
            let [offset, pixel_wide, scale] = [offset, pixel, scale].map(|x| x.cast(DType::F64));
            (offset + (pixel_wide + 0.5) / scale - 0.5).cast(pixel.dtype())
        }
        Coordinates::PytorchHalfPixel => new_len.gt(1).select(centred, 0),
        Coordinates::TfHalfPixelForNn => (pixel + 0.5) / scale,
        Coordinates::Asymmetric => pixel / scale,
        Coordinates::AlignCorners => pixel * (old_len - 1) / (new_len - 1).maximum(1),
        Coordinates::CropAndResize(_) => {
            let (start, end) = to.region;
            let last = old_len - 1;
            let spread = last * start + pixel * (end - start) * last / (new_len - 1);
            new_len.gt(1).select(spread, last * (start + end) / 2)
        }
    }
}
