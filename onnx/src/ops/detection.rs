//! The ops of object detectors, which work on boxes.

use tensmith_ir::ReducedDim::Drop;
use tensmith_ir::{DType, Dim, Expr, Op, Symbol};

use super::{Row, one};
use crate::import::{Node, Result};

pub const OPS: &[Row] = &[one("NonMaxSuppression", 10, non_max_suppression), one("RoiAlign", 10, roi_align)];

fn non_max_suppression<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let scores = n.input(1).cast(DType::F32);
    let [batch, _, count] = n.shape(scores)?;
    let [a, b] = n.input(0).cast(DType::F32).coerce(&[batch, count, 4.into()]).chunks(2);
    let corners =
        if n.flag("center_point_box") { [a - b / 2, a + b / 2] } else { [a.minimum(b), a.maximum(b)] };
    let real = |position: usize| n.optional(position).map(|given| given.item().cast(DType::F32));
    let overlap_limit = real(3).unwrap_or(scores.scalar_like(0.0));
    let candidates = real(4).map_or(scores.eq(scores), |least| scores.gt(least));

    // Exporters spell "all" as the largest integer, so the candidates bound the room for picks too.
    let fullest = candidates.cast(DType::I32).sum(&[2], Drop).max(&[0, 1], Drop).cast(DType::I64);
    let asked = n.optional(2).map_or(n.g.size(0), Expr::item);
    let most = n.g.bind_dim("picks", asked.minimum(fullest).maximum(0), 0..=Symbol::LARGEST);
    let picks =
        n.g.apply(Op::Suppress { most }, &[n.g.concat(2, &corners), scores, candidates, overlap_limit]);

    let places = picks.ge(0).nonzero().transpose(0, 1);
    Ok(n.g.concat(1, &[places.slice(1, 0, 2), picks.gather_nd(places, 0).unsqueeze(1)]))
}

fn roi_align<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, regions) = (n.input(0), n.input(1).widen());
    let ([batch, channels, height, width], [count, _]) = (n.shape(x)?, n.shape(regions)?);
    n.choice("mode", &[("avg", ())]);
    let modes = [("half_pixel", true), ("output_half_pixel", false)];
    let is_centred = n.opset >= 16 && n.choice("coordinate_transformation_mode", &modes);
    let regions = regions * n.float_or("spatial_scale", 1.0) - if is_centred { 0.5 } else { 0.0 };
    let ratio = n.count("sampling_ratio").unwrap_or(0);

    let taps = |column: usize, bins: Dim, size: Dim| -> Result<Taps<'g>> {
        let [start, end] = [column, column + 2].map(|column| regions.slice(1, column, 1).unsqueeze(2));
        let bin = if is_centred { end - start } else { (end - start).maximum(1) } / bins;
        let used = if ratio > 0 { regions.scalar_like(ratio as f64) } else { bin.ceil() };
        let most = n.late_size(used.flatten().max(&[0], Drop).maximum(1).cast(DType::I64))?;
        let index = n.g.iota(bins).unsqueeze(1).cast(bin.dtype());
        // Each sample has two taps: the pixel before it, and the one after.
        let tap = n.g.iota(most * 2);
        let sample = (tap >> 1).cast(bin.dtype());
        let is_after = (tap & 1).eq(1);
        let place = start + index * bin + (sample + 0.5) * bin / used.maximum(1);
        let counts = sample.lt(used) & place.ge(-1) & place.le(size);
        let place = place.clamp(0, size - 1);
        let past = place - place.floor();
        let pixels = (place.floor().cast(DType::I64) + (tap & 1)).clamp(0, size - 1);
        Ok(Taps { pixels, weights: is_after.select(past, 1.0 - past) / used, counts })
    };
    let bins = |name: &str| Dim::from(n.count(name).unwrap_or(1));
    let rows = taps(1, bins("output_height"), height)?;
    let columns = taps(0, bins("output_width"), width)?;

    // The axes are the regions, the bins down and across, the taps down and across, and the channels.
    let down = |rows: Expr<'g>| rows.unsqueeze(2).unsqueeze(4);
    let across = |columns: Expr<'g>| columns.unsqueeze(1).unsqueeze(3);
    let tops = (n.g.iota(batch) * height).take(0, n.input(2).coerce(&[count])).aligned_with(rows.pixels, 0);
    let pixels = down((tops + rows.pixels) * width) + across(columns.pixels);
    let images = in_memory(x.move_axis(1, -1)).reshape([batch * height * width, channels]);
    let terms = images.take(0, pixels).widen() * (down(rows.weights) * across(columns.weights)).unsqueeze(-1);
    // Samples that do not count may lie outside the region, where a NaN is none of its business.
    let counts = (down(rows.counts) & across(columns.counts)).unsqueeze(-1);
    Ok(in_memory(counts.select(terms, 0).sum(&[3, 4], Drop).cast(x.dtype())).move_axis(-1, 1))
}

/// What the bins of each region read along one axis, as `[regions, bins, taps]`.
struct Taps<'g> {
    pixels: Expr<'g>,
    weights: Expr<'g>,
    counts: Expr<'g>,
}

/// `x` stored in row-major order, as a flat concat is, so that its last axis fills the lanes of a kernel.
fn in_memory(x: Expr<'_>) -> Expr<'_> {
    x.flatten().apply(Op::Concat { axis: 0 }).reshape(x.shape())
}
