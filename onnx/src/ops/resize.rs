//! Resizing and sampling of images.

use tensmith_ir::builder::expand::{Coordinates, Edge, Filter, Nearest, ResizeAxis, ResizeSpec};
use tensmith_ir::{DType, Dim, Expr};

use super::shapes::listed_axes;
use super::{Row, one};
use crate::ImportError;
use crate::import::{Node, Result, Sign, short_fraction};

pub const OPS: &[Row] = &[
    one("AffineGrid", 20, affine_grid),
    one("GridSample", 16, grid_sample),
    one("Resize", 10, |n| if n.opset < 11 { upsample(n) } else { resize(n) }),
    one("Upsample", 7, upsample),
];

fn filter(n: &Node<'_, '_>, default: Filter) -> Filter {
    let (linear, cubic) = (Filter::Linear, Filter::Cubic(n.float_or("cubic_coeff_a", -0.75)));
    let modes = [
        ("nearest", Filter::Nearest),
        ("linear", linear),
        ("bilinear", linear),
        ("cubic", cubic),
        ("bicubic", cubic),
    ];
    n.string("mode").map_or(default, |_| n.choice("mode", &modes))
}

/// The size `⌊size · scale⌋`, with the product rounded to `f32` as exporters expect.
fn scaled<'g>(n: &Node<'_, 'g>, x: Expr<'g>, axis: usize, scale: f64) -> Result<ResizeAxis> {
    ensure!(n, scale > 0.0, "its scale {scale} must be positive");
    let (axis, from) = (axis as isize, x.dim(axis as isize));
    let size = match short_fraction(scale) {
        Some((top, bottom)) => (from * top).floor_div(bottom),
        None => n.late_size((n.g.size(from).cast(DType::F32) * scale).cast(DType::I64))?,
    };
    Ok(ResizeAxis { axis, size, scale: Some(scale), ratio: None, region: (0.0, 1.0) })
}

fn upsample<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, scales) = (n.input(0), n.floats("scales").map_or_else(|| n.reals(n.input(1)), Ok)?);
    ensure!(n, scales.len() == x.rank(), "it needs a scale for each axis of {}", x.ty());
    let spec = ResizeSpec {
        filter: filter(n, Filter::Nearest),
        coordinates: Coordinates::Asymmetric,
        nearest: Nearest::CeilIfShrinking,
        antialias: false,
        edge: Edge::Repeat,
    };
    let targets = scales.into_iter().enumerate().map(|(axis, scale)| scaled(n, x, axis, scale));
    Ok(x.resize(&targets.collect::<Result<Vec<_>>>()?, spec))
}

fn resize<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, spec) = (n.input(0), resize_spec(n));
    let [region, scales, sizes] =
        [1, 2, 3].map(|at| n.optional(at).filter(|list| list.ty().element_count() != Dim::ZERO));
    let listed = super::shapes::axes(n, 4)?;
    let count = listed.as_ref().map_or(x.rank(), Vec::len);
    let axes = listed_axes(n, x, listed, count)?;
    let policies =
        [("stretch", None), ("not_larger", Some(Pick::Least)), ("not_smaller", Some(Pick::Greatest))];
    let policy = n.choice("keep_aspect_ratio_policy", &policies);
    let list = sizes.or(scales).ok_or_else(|| n.error("it needs scales or sizes"))?;
    ensure!(n, n.fixed(list.ty().element_count())? == count, "it needs {count} scales or sizes");

    let mut targets: Vec<ResizeAxis> = if sizes.is_some() {
        let target = |(&axis, size): (&usize, Dim)| ResizeAxis {
            axis: axis as isize,
            size,
            scale: None,
            ratio: None,
            region: (0.0, 1.0),
        };
        axes.iter().zip(n.sizes(list, Sign::Unsigned)?).map(target).collect()
    } else {
        axes.iter()
            .zip(n.reals(list)?)
            .map(|(&axis, scale)| scaled(n, x, axis, scale))
            .collect::<Result<_>>()?
    };
    if sizes.is_some() && (spec.antialias || policy.is_some()) {
        targets = match with_scales(n, x, targets.clone(), policy) {
            Ok(stated) => stated,
            Err(needs @ ImportError::NeedsInputs { .. }) => return Err(needs),
            Err(_) => with_ratios(n, x, targets, policy)?,
        };
    }
    if let (Some(region), Coordinates::CropAndResize(_)) = (region, spec.coordinates) {
        let ends = n.reals(region)?;
        ensure!(n, ends.len() == 2 * count, "its region needs {} entries", 2 * count);
        targets.iter_mut().enumerate().for_each(|(at, target)| target.region = (ends[at], ends[count + at]));
    }
    Ok(x.resize(&targets, spec))
}

/// Which axis's scale serves all of them.
#[derive(Clone, Copy, PartialEq)]
enum Pick {
    Least,
    Greatest,
}

/// Works out the scales from the sizes, in `f32` as ONNX Runtime does. With a policy, one scale is picked for every axis.
fn with_scales<'g>(
    n: &Node<'_, 'g>,
    x: Expr<'g>,
    mut targets: Vec<ResizeAxis>,
    policy: Option<Pick>,
) -> Result<Vec<ResizeAxis>> {
    for target in &mut targets {
        let is_kept = target.size == x.dim(target.axis);
        target.scale = Some(if is_kept {
            1.0
        } else {
            f64::from(n.fixed(target.size)? as f32 / n.fixed(x.dim(target.axis))? as f32)
        });
    }
    let scales = targets.iter().filter_map(|target| target.scale);
    if let Some(common) =
        policy.and_then(|pick| scales.reduce(if pick == Pick::Least { f64::min } else { f64::max }))
    {
        for target in &mut targets {
            target.size = ((common as f32 * n.fixed(x.dim(target.axis))? as f32).round() as i64).into();
            target.scale = Some(common);
        }
    }
    Ok(targets)
}

/// The same, for sizes that are bound during the run.
fn with_ratios<'g>(
    n: &Node<'_, 'g>,
    x: Expr<'g>,
    mut targets: Vec<ResizeAxis>,
    policy: Option<Pick>,
) -> Result<Vec<ResizeAxis>> {
    for target in &mut targets {
        target.ratio = Some((target.size, x.dim(target.axis)));
    }
    let Some(pick) = policy else { return Ok(targets) };
    let scale = |[new, old]: [Expr<'g>; 2]| new.cast(DType::F32) / old.cast(DType::F32);
    let ratios = targets.iter().map(|target| [target.size, x.dim(target.axis)].map(|size| n.g.size(size)));
    let common = ratios.reduce(|a, b| {
        let takes_first = if pick == Pick::Least { scale(a).le(scale(b)) } else { scale(b).le(scale(a)) };
        [0, 1].map(|part| takes_first.select(a[part], b[part]))
    });
    let Some(common) = common else { return Ok(targets) };
    let ratio = (n.late_size(common[0])?, n.late_size(common[1])?);
    for target in &mut targets {
        let size = scale(common) * n.g.size(x.dim(target.axis)).cast(DType::F32);
        target.size = n.late_size((size.cast(DType::F64) + 0.5).floor().cast(DType::I64))?;
        target.ratio = Some(ratio);
    }
    Ok(targets)
}

fn resize_spec(n: &Node<'_, '_>) -> ResizeSpec {
    let coordinates = [
        ("half_pixel", Coordinates::HalfPixel),
        ("half_pixel_symmetric", Coordinates::HalfPixelSymmetric),
        ("pytorch_half_pixel", Coordinates::PytorchHalfPixel),
        ("tf_half_pixel_for_nn", Coordinates::TfHalfPixelForNn),
        ("align_corners", Coordinates::AlignCorners),
        ("asymmetric", Coordinates::Asymmetric),
        ("tf_crop_and_resize", Coordinates::CropAndResize(n.float_or("extrapolation_value", 0.0))),
    ];
    let nearest = [
        ("round_prefer_floor", Nearest::TiesDown),
        ("round_prefer_ceil", Nearest::TiesUp),
        ("floor", Nearest::Floor),
        ("ceil", Nearest::Ceil),
    ];
    ResizeSpec {
        filter: filter(n, Filter::Nearest),
        coordinates: n.choice("coordinate_transformation_mode", &coordinates),
        nearest: n.choice("nearest_mode", &nearest),
        antialias: n.flag("antialias"),
        edge: if n.flag("exclude_outside") { Edge::Zero } else { Edge::Repeat },
    }
}

fn grid_sample<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (ends, reflection) = if n.flag("align_corners") {
        (Coordinates::AlignCorners, Edge::Reflect)
    } else {
        (Coordinates::HalfPixel, Edge::Mirror)
    };
    let edge = n.choice(
        "padding_mode",
        &[("zeros", Edge::Zero), ("border", Edge::Repeat), ("reflection", reflection)],
    );
    let (x, grid) = (n.input(0), n.input(1));
    let grid = grid.unflatten(-1, &[x.rank().saturating_sub(2).into()]);
    Ok(x.grid_sample(grid, filter(n, Filter::Linear), edge, ends))
}

fn affine_grid<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (theta, sizes) = (n.input(0), n.sizes(n.input(1), Sign::Unsigned)?);
    let (batch, spatial) = (theta.dim(0), sizes.get(2..).unwrap_or(&[]));
    let rank = Dim::from(spatial.len());
    let theta = theta.coerce(&[batch, rank, rank + 1]);
    let ones = n.g.scalar(DType::F64, 1.0).broadcast([spatial, &[Dim::ONE]].concat());
    let coordinate = |axis: isize| {
        let (pixel, size) = (ones.positions(axis).cast(DType::F64) * 2, ones.dim(axis));
        let unit = if n.flag("align_corners") { pixel / (size - 1).maximum(1) } else { (pixel + 1) / size };
        (unit - 1).broadcast(ones.shape())
    };
    let columns: Vec<Expr<'g>> = (0..spatial.len() as isize).rev().map(coordinate).chain([ones]).collect();
    let points = n.g.concat(-1, &columns).reshape([Dim::product(spatial), rank + 1]).cast(theta.dtype());
    Ok(points.matmul(theta.transpose(1, 2)).reshape([&[batch], spatial, &[rank]].concat()))
}
