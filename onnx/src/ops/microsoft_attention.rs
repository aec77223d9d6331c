//! The attention ops that ONNX Runtime's optimisers and model builders write.

use tensmith_ir::{DType, Dim, Expr};

use super::attention::{Attend, appended, like_new, rope_pairs, rotated};
use super::microsoft::plus;
use super::shapes::pieces;
use super::{Row, many, one};
use crate::import::{Node, Result};

pub const OPS: &[Row] = &[
    many("com.microsoft.Attention", 1, attention),
    many("com.microsoft.GroupQueryAttention", 1, group_query_attention),
    many("com.microsoft.MultiHeadAttention", 1, multi_head_attention),
    one("com.microsoft.RotaryEmbedding", 1, rotary_embedding),
];

/// Refuses a variant that one of these attributes turns on.
pub fn refuse_flags(n: &Node<'_, '_>, names: &[&str]) -> Result<()> {
    let set = names.iter().find(|name| n.int(name).is_some_and(|value| value > 0));
    set.map_or(Ok(()), |name| Err(n.error(format!("`{name}` is supported only when it is off"))))
}

fn attention<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let projected = plus(n.input(0).matmul(n.input(1)), n.optional(2));
    attend_projected(n, projected, n.optional(3), n.optional(4), n.optional(5))
}

/// Self-attention on queries, keys and values that lie side by side.
pub fn attend_projected<'g>(
    n: &Node<'_, 'g>,
    projected: Expr<'g>,
    mask: Option<Expr<'g>>,
    past: Option<Expr<'g>>,
    bias: Option<Expr<'g>>,
) -> Result<Vec<Expr<'g>>> {
    refuse_flags(n, &["do_rotary", "past_present_share_buffer"])?;
    // It matters only with `do_rotary`.
    n.ignore(&["rotary_embedding_dim"]);
    let heads = n.required("num_heads", Node::count)?;
    let [q, k, v] = match n.counts("qkv_hidden_sizes").as_deref() {
        Some(&[q, k, v]) => parts(n, projected, [q, k, v].map(Dim::from))?,
        _ => projected.chunks(2),
    }
    .map(|x| x.split_heads(heads));
    let [k, v] = [(0, k), (1, v)].map(|(half, new)| appended(past.map(|past| past.at(0, half)), new));
    let mut results = vec![masked(n, Attend::new(n, q, k, v)?, k.dim(2) - q.dim(2), mask, bias)];
    results.extend(n.wants(1).then(|| n.g.concat(0, &[k.unsqueeze(0), v.unsqueeze(0)])));
    Ok(results)
}

fn parts<'g>(n: &Node<'_, 'g>, packed: Expr<'g>, sizes: [Dim; 3]) -> Result<[Expr<'g>; 3]> {
    let pieces = pieces(n, packed, -1, &sizes)?;
    Ok([0, 1, 2].map(|at| pieces[at]))
}

fn multi_head_attention<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let heads = n.required("num_heads", Node::count)?;
    let unpacked = |packed: Expr<'g>, part: usize| packed.at(3, part).flatten_from(2);
    let mut qkv = match (n.input(0), n.optional(1)) {
        (packed, None) => [0, 1, 2].map(|part| unpacked(packed, part)),
        (q, Some(packed)) if packed.rank() == 5 => [q, unpacked(packed, 0), unpacked(packed, 1)],
        (q, Some(k)) => [q, k, n.input(2)],
    };
    // Keys and values that come in heads have had their bias.
    let width = qkv[0].dim(2);
    for (part, x) in qkv.iter_mut().enumerate().filter(|(_, x)| x.rank() == 3) {
        *x = n.optional(3).map_or(*x, |bias| *x + bias.slice(0, width * part, x.dim(2))).split_heads(heads);
    }
    let (k, v) = (appended(n.optional(6), qkv[1]), appended(n.optional(7), qkv[2]));
    let past_len = k.dim(2) - qkv[1].dim(2);
    Ok(vec![masked(n, Attend::new(n, qkv[0], k, v)?, past_len, n.optional(4), n.optional(5)), k, v])
}

/// The result, under a padding mask in any of its forms, and a bias.
fn masked<'g>(
    n: &Node<'_, 'g>,
    mut attend: Attend<'g>,
    past_len: Dim,
    mask: Option<Expr<'g>>,
    bias: Option<Expr<'g>>,
) -> Expr<'g> {
    let (q, keys, hidden) = (attend.q, n.g.iota(attend.k.dim(2)), n.float_or("mask_filter_value", -10000.0));
    if let Some(mask) = mask.map(|mask| mask.cast(DType::I64)) {
        let seen = match mask.rank() {
            1 if mask.dim(0) == q.dim(0) * 2 => {
                let [ends, starts] = mask.chunks(0).map(|bounds| bounds.aligned_with(q, 0));
                keys.lt(ends) & keys.ge(starts)
            }
            1 => keys.lt(mask.aligned_with(q, 0)),
            2 => mask.gt(0).unsqueeze(1).unsqueeze(1),
            _ => mask.gt(0).unsqueeze(1),
        };
        attend.add_bias(seen.additive_mask(q.dtype(), hidden));
    }
    bias.into_iter().for_each(|bias| attend.add_bias(bias));
    attend.offset = n.g.size(past_len);
    if n.flag("unidirectional") {
        if past_len + q.dim(2) == attend.k.dim(2) {
            attend.reach[1] = Some(0);
        } else {
            // ONNX Runtime hides nothing from the last query, even if there are more new keys than queries.
            let queries = q.positions(2);
            let seen = keys.le(queries + past_len) | queries.eq(q.dim(2) - 1);
            attend.add_bias(seen.additive_mask(q.dtype(), f64::NEG_INFINITY));
        }
    }
    attend.result(n).merge_heads()
}

fn group_query_attention<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    refuse_flags(n, &["smooth_softmax", "qk_output", "sliding_window_cache"])?;
    n.choice("k_quant_type", &[("NONE", ())]);
    n.choice("v_quant_type", &[("NONE", ())]);
    // These matter only to a quantized cache and to the weights of norms, which are refused.
    n.ignore(&["kv_cache_bit_width", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"]);
    let (heads, groups) = (n.required("num_heads", Node::count)?, n.required("kv_num_heads", Node::count)?);
    let features = n.input(0).dim(2).floor_div(heads + 2 * groups);
    let [q, k, v] = match n.optional(1) {
        Some(k) => [n.input(0), k, n.input(2)],
        None => parts(n, n.input(0), [heads, groups, groups].map(|count| features * count))?,
    };
    let (mut q, mut k, v) = (q.split_heads(heads), k.split_heads(groups), v.split_heads(groups));

    // Each example's new tokens end at its own length. A first prompt is padded on the right instead.
    let lengths = n.input(5).cast(DType::I64).flatten() + 1;
    let offset = (lengths - q.dim(2)).maximum(0);
    let places = offset.unsqueeze(1) + n.g.iota(q.dim(2));
    let (tables, positions, pairs) = (
        [7, 8].map(|at| n.optional(at)),
        n.optional(9).unwrap_or(places),
        rope_pairs(n, "rotary_interleaved"),
    );
    if n.flag("do_rotary") {
        let [cos, sin] =
            [0, 1].map(|at| tables[at].unwrap_or_else(|| n.input(7 + at)).take(0, positions).unsqueeze(1));
        (q, k) = (q.rope(cos, sin, pairs), k.rope(cos, sin, pairs));
    }
    let total = n.late_size(n.input(6))?;
    let [k, v] = [(3, k), (4, v)].map(|(at, new)| {
        let past = n.optional(at).map_or_else(|| new.slice(2, 0, 0), |past| like_new(past, new));
        // A weight of 0 would not hide a NaN in a slot that an example does not use. No run leaves one there.
        let is_filled = past.positions(2).lt(offset.aligned_with(past, 0));
        let past = if n.is_carried(at) { past } else { is_filled.select(past, 0) };
        let is_used = new.positions(2).lt(lengths.aligned_with(new, 0));
        let new = (is_used | new.abs().lt(f64::INFINITY)).select(new, 0);
        let room = past.pad_axis(2, 0, past.dim(2).maximum(total) - past.dim(2), new.scalar_like(0.0));
        room.scatter(2, places.unsqueeze(1).unsqueeze(3).broadcast(new.shape()), new)
    });
    let window = n.int("local_window_size").filter(|&size| size >= 0);
    let is_causal = n.int("causal") != Some(0);
    ensure!(n, is_causal || window.is_none(), "a local_window_size needs causal attention");
    let reach = [window.map(|size| size - 1), is_causal.then_some(0)];
    let [seen_k, seen_v] = [k, v].map(|cache| cache.slice(2, 0, total));
    let mut attend = Attend {
        softcap: n.float_or("softcap", 0.0),
        bias: n.optional(10),
        offset,
        reach,
        ..Attend::new(n, q, seen_k, seen_v)?
    };
    if n.known_size(lengths) != Some(total) {
        let is_used = n.g.iota(total).lt(lengths.aligned_with(q, 0));
        attend.add_bias(is_used.additive_mask(q.dtype(), f64::NEG_INFINITY));
    }
    Ok(vec![attend.result(n).merge_heads(), k, v])
}

fn rotary_embedding<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    refuse_flags(n, &["is_packed_batching"])?;
    ensure!(n, n.float_or("scale", 1.0) == 1.0, "a scale other than 1 is not supported");
    let (x, given) = (n.input(0), n.input(1));
    // One number is the position of the first token.
    let positions = if given.rank() < 2 { (n.g.iota(x.dim(-2)) + given.item()).unsqueeze(0) } else { given };
    rotated(n, x, n.input(2).take(0, positions), n.input(3).take(0, positions))
}
