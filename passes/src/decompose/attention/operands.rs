//! Lines the operands of both products up with the scores, whatever views lie between them.

use tensmith_ir::{Dim, Expr, Layer, View};

use super::spine::Spine;
use super::{as_scaled, is_scale, under_view};

/// No model needs its batch split into more axes than this.
const MOST_BATCH_AXES: usize = 8;

/// The operands of one attention step.
pub(super) struct Operands<'g> {
    /// `[batch.., queries, keys]`.
    pub domain: Vec<Dim>,
    pub queries: Expr<'g>,
    pub keys: Expr<'g>,
    pub values: Expr<'g>,
}

impl<'g> Operands<'g> {
    /// The operands, if each score is the product of one row for its query with one row for its key.
    pub fn of(spine: &Spine<'g>, values: Expr<'g>) -> Option<Operands<'g>> {
        let (product, view) = under_view(spine.product);
        let (_, both) = product.definition()?;
        let (left, right) = (both[0], both[1].transpose(-1, -2));
        let depth = left.dim(-1);
        if depth == Dim::ZERO || values.dim(-1) == Dim::ZERO {
            return None;
        }

        // Each term of the product is a point of `[batch.., queries, keys, depth]`.
        let terms: Vec<Dim> = product.shape().into_iter().chain([depth]).collect();
        let by_term = with_inner_axis(&view, depth);
        let spread = |operand: Expr<'g>, missing: usize| {
            let mut shape = operand.shape();
            shape.insert(shape.len() - missing, Dim::ONE);
            View::broadcast(&shape, &terms).then(&by_term)
        };
        let mut views = [spread(left, 1), spread(right, 2)];
        let mut batch = view.shape()[..view.shape().len() - 2].to_vec();
        let values = values.broadcast([&batch[..], &[values.dim(-2), values.dim(-1)]].concat());
        split_batch(&mut batch, &mut views);

        let (query_axis, key_axis) = (batch.len(), batch.len() + 1);
        let rows = |operand: Expr<'g>, view: &View, dropped: usize| {
            Some(operand.view(without_axis(view.as_strided()?, dropped)?))
        };
        let straight = || Some([rows(left, &views[0], key_axis)?, rows(right, &views[1], query_axis)?]);
        let transposed = || Some([rows(right, &views[1], key_axis)?, rows(left, &views[0], query_axis)?]);
        let [queries, keys] = straight().or_else(transposed)?;

        // Heads that share their keys are a view that is strided only once the heads are split into groups.
        let with_batch = |x: Expr<'g>, batch: &[Dim]| x.reshape([batch, &[x.dim(-2), x.dim(-1)]].concat());
        let all = [queries, keys, with_batch(values, &batch)];
        split_batch(&mut batch, &mut all.map(|x| under_view(x).1));
        let [queries, keys, values] = all.map(|x| with_batch(x, &batch));
        let domain = [&batch[..], &[queries.dim(-2), keys.dim(-2)]].concat();
        Some(Operands { domain, queries, keys, values })
    }

    /// Takes constant factors off the queries and keys, which then need no pass of their own, and gives
    /// `scale` times them.
    pub fn take_scales(&mut self, mut scale: f64) -> f64 {
        for operand in [&mut self.queries, &mut self.keys] {
            while let Some((inner, factor)) = as_scaled(*operand).filter(|(_, by)| is_scale(scale * by)) {
                *operand = inner;
                scale *= factor;
            }
        }
        scale
    }
}

/// The same view of a source whose every element is a run of `len`.
fn with_inner_axis(view: &View, len: Dim) -> View {
    let mut layers = view.layers().iter().map(|layer| {
        let shape = layer.shape.iter().copied().chain([len]).collect();
        let strides = layer.strides.iter().map(|&stride| stride * len).chain([Dim::ONE]).collect();
        View::strided(shape, strides, layer.offset * len)
    });
    let lowest = layers.next().expect("a view has a layer");
    layers.fold(lowest, |below, above| below.then(&above))
}

/// The layer without an axis, if that axis does not move it.
fn without_axis(layer: &Layer, axis: usize) -> Option<View> {
    let Layer { mut shape, mut strides, offset } = layer.clone();
    shape.remove(axis);
    (strides.remove(axis) == Dim::ZERO).then(|| View::strided(shape, strides, offset))
}

/// Splits axes of the batch, with which the shape of each view starts, while that makes a view simpler.
fn split_batch(batch: &mut Vec<Dim>, views: &mut [View]) {
    while batch.len() < MOST_BATCH_AXES {
        let rank = batch.len();
        let wanted = views.iter().filter_map(View::axis_to_split).find(|&(axis, _)| axis < rank);
        let Some((axis, inner)) = wanted else { return };
        let Some(outer) = batch[axis].exact_div(inner) else { return };
        batch.splice(axis..=axis, [outer, inner]);
        for view in views.iter_mut() {
            let shape = [&batch[..], &view.shape()[rank..]].concat();
            *view = view.then(&View::contiguous(&shape));
        }
    }
}
