//! The ops of object detectors, which work on boxes.

use tensmith_ir::ReducedDim::Drop;
use tensmith_ir::builder::expand::{Edge, Filter};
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

    // The samples along one axis, as `[regions, bins, samples]`: where they are, and their weights.
    let samples = |column: usize, bins: Dim, size: Dim| -> Result<(Expr<'g>, Expr<'g>)> {
        let [start, end] = [column, column + 2].map(|column| regions.slice(1, column, 1).unsqueeze(2));
        let bin = if is_centred { end - start } else { (end - start).maximum(1) } / bins;
        let used = if ratio > 0 { regions.scalar_like(ratio as f64) } else { bin.ceil() };
        let most = n.late_size(used.flatten().max(&[0], Drop).maximum(1).cast(DType::I64))?;
        let (index, sample) =
            (n.g.iota(bins).unsqueeze(1).cast(bin.dtype()), n.g.iota(most).cast(bin.dtype()));
        let place = start + index * bin + (sample + 0.5) * bin / used.maximum(1);
        let counts = sample.lt(used) & place.ge(-1) & place.le(size);
        Ok((place.clamp(0, size - 1), counts.select(1.0 / used, 0)))
    };
    let bins = |name: &str| Dim::from(n.count(name).unwrap_or(1));
    let (rows, row_weights) = samples(1, bins("output_height"), height)?;
    let (columns, column_weights) = samples(0, bins("output_width"), width)?;

    // The images lie one below the other, so that no region needs a copy of its own. Each has its last
    // row twice, or a sample on that row would read the next image.
    let pitch = height + 1;
    let images = x.transpose(0, 1).take(2, n.g.iota(pitch).minimum(height - 1));
    let images = images.reshape([Dim::ONE, channels, batch * pitch, width]);
    let tops = (n.g.iota(batch) * pitch).take(0, n.input(2)).cast(rows.dtype()).aligned_with(rows, 0);
    let grid = [count, rows.dim(1), columns.dim(1), rows.dim(2), columns.dim(2)];
    let down = |rows: Expr<'g>| rows.unsqueeze(2).unsqueeze(4).broadcast(grid);
    let across = |columns: Expr<'g>| columns.unsqueeze(1).unsqueeze(3).broadcast(grid);
    let points = [down(rows + tops), across(columns)].map(|places| places.flatten().unsqueeze(0));
    let values = images.sample(&points, Filter::Linear, Edge::Repeat).squeeze(0).unflatten(1, &grid).widen();
    let weights = down(row_weights) * across(column_weights);
    // Samples that do not count may lie outside the region, where a NaN is none of its business.
    Ok(weights.ne(0).select(values * weights, 0).sum(&[4, 5], Drop).transpose(0, 1).cast(x.dtype()))
}
