//! The standard's attention ops, and the core that they share with those of `com.microsoft`.

use tensmith_ir::ReducedDim::Drop;
use tensmith_ir::builder::expand::{AttentionStages, Iteration, NanRows, RopePairs, Trips};
use tensmith_ir::{AttentionSpec, DType, Dim, Expr};

use super::control::{nth, tensors};
use super::{Row, many, one};
use crate::import::{Item, Node, Result};

pub const OPS: &[Row] = &[
    many("Attention", 23, attention),
    one("ai.onnx.preview.FlexAttention", 1, flex_attention),
    many("LinearAttention", 27, linear_attention),
    one("RotaryEmbedding", 23, rotary_embedding),
];

/// Attention on `[batch, heads, positions, features]`, with what hides keys from queries.
pub struct Attend<'g> {
    pub q: Expr<'g>,
    pub k: Expr<'g>,
    pub v: Expr<'g>,
    pub scale: f64,
    /// Scores are squashed into this range, unless it is 0.
    pub softcap: f64,
    /// What is added to the scores.
    pub bias: Option<Expr<'g>>,
    /// The position of the first query among the keys: one, or one for each example.
    pub offset: Expr<'g>,
    /// How far before and after its own position a query sees.
    pub reach: [Option<i64>; 2],
}

impl<'g> Attend<'g> {
    /// Every query sees every key. A `scale` that is missing or 0 is `1 / √features`.
    pub fn new(n: &Node<'_, 'g>, q: Expr<'g>, k: Expr<'g>, v: Expr<'g>) -> Result<Self> {
        let scale = scale(n, n.shape::<4>(q)?[3])?;
        n.divisible(q.dim(1), k.dim(1))?;
        Ok(Attend { q, k, v, scale, softcap: 0.0, bias: None, offset: n.g.size(0), reach: [None; 2] })
    }

    pub fn add_bias(&mut self, bias: Expr<'g>) {
        self.bias = Some(self.bias.map_or(bias, |earlier| earlier + bias));
    }

    pub fn result(mut self, n: &Node<'_, 'g>) -> Expr<'g> {
        if self.softcap > 0.0 {
            let [.., weights] = self.stages(n);
            return AttentionStages::PLAIN.result(weights, self.v);
        }
        let is_aligned = n.known_size(self.offset) == Some(self.k.dim(2) - self.q.dim(2));
        let causal = is_aligned && self.reach[1].take_if(|after| *after == 0).is_some();
        let mask = self.mask(n);
        self.q.attention(
            self.k,
            self.v,
            mask,
            AttentionSpec::new(self.scale).causal(causal).zero_nan_rows(mask.is_some()),
        )
    }

    fn mask(&self, n: &Node<'_, 'g>) -> Option<Expr<'g>> {
        let ahead = n.g.iota(self.k.dim(2)) - self.q.positions(2) - self.offset.aligned_with(self.q, 0);
        let limits =
            [self.reach[0].map(|before| ahead.ge(-before)), self.reach[1].map(|after| ahead.le(after))];
        let seen = limits.into_iter().flatten().reduce(|a, b| a & b);
        let hidden = seen.map(|seen| seen.additive_mask(self.q.dtype(), f64::NEG_INFINITY));
        self.bias.into_iter().chain(hidden).reduce(|a, b| a + b)
    }

    /// The scores, then after the cap, after the mask, and after the softmax; all of them wide.
    fn stages(&self, n: &Node<'_, 'g>) -> [Expr<'g>; 4] {
        let scores = AttentionStages::PLAIN.scores(self.q, self.k, self.scale);
        let capped = if self.softcap > 0.0 { (scores / self.softcap).tanh() * self.softcap } else { scores };
        let masked = self.mask(n).map_or(capped, |mask| capped + mask.widen());
        [scores, capped, masked, AttentionStages::PLAIN.weights(masked, NanRows::ZeroIfHidden)]
    }
}

fn scale(n: &Node<'_, '_>, features: Dim) -> Result<f64> {
    n.float("scale")
        .filter(|&scale| scale != 0.0)
        .map_or_else(|| Ok((n.fixed(features)? as f64).sqrt().recip()), Ok)
}

/// New keys or values after those of the past.
pub fn appended<'g>(past: Option<Expr<'g>>, new: Expr<'g>) -> Expr<'g> {
    past.map_or(new, |past| new.builder().concat(2, &[like_new(past, new), new]))
}

/// A cache with the sizes of the new keys or values, but for its length. Models often leave the size of a head open.
pub fn like_new<'g>(past: Expr<'g>, new: Expr<'g>) -> Expr<'g> {
    match (&past.shape()[..], &new.shape()[..]) {
        (&[batch, heads, length, _], &[.., features]) if features.as_const().is_some() => {
            past.coerce(&[batch, heads, length, features])
        }
        _ => past,
    }
}

fn attention<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    // The softmax is always computed in `f32` or wider.
    n.ignore(&["softmax_precision"]);
    let headed = |position: usize, name: &str| match (n.input(position), n.count(name)) {
        (x, Some(heads)) if x.rank() == 3 => x.split_heads(heads),
        (x, _) => x,
    };
    let (q, past) = (headed(0, "q_num_heads"), n.optional(4));
    let (k, v) =
        (appended(past, headed(1, "kv_num_heads")), appended(n.optional(5), headed(2, "kv_num_heads")));
    let window = |name: &str| n.int(name).filter(|&size| size >= 0);
    let reach =
        [window("left_window_size"), n.flag("is_causal").then_some(0).or(window("right_window_size"))];
    let offset = n.g.size(past.map_or(Dim::ZERO, |past| past.dim(2)));
    let mut attend =
        Attend { softcap: n.float_or("softcap", 0.0), offset, reach, ..Attend::new(n, q, k, v)? };
    if let Some(mask) = n.optional(3) {
        let bias = if mask.dtype() == DType::Bool {
            mask.additive_mask(q.dtype(), f64::NEG_INFINITY)
        } else {
            mask.cast(q.dtype())
        };
        // From opset 24 a mask may be short, and hides the keys that it does not reach.
        let may_be_short = n.opset > 23 || mask.dim(-1).as_const().is_some_and(|size| size > 1);
        let missing = if may_be_short { k.dim(2) - mask.dim(-1) } else { Dim::ZERO };
        attend.add_bias(bias.pad_axis(-1, 0, missing, bias.scalar_like(f64::NEG_INFINITY)));
    }
    if let Some(lengths) = n.optional(6) {
        attend.offset = lengths - q.dim(2);
        attend.add_bias(
            n.g.iota(k.dim(2)).lt(lengths.aligned_with(q, 0)).additive_mask(q.dtype(), f64::NEG_INFINITY),
        );
    }
    let mode = n.count("qk_matmul_output_mode").unwrap_or(0);
    ensure!(n, mode < 4, "its qk_matmul_output_mode must be 0 to 3");
    let scores = n.wants(3).then(|| attend.stages(n)[mode].cast(q.dtype()));
    let y = attend.result(n);
    Ok([if n.input(0).rank() == 3 { y.merge_heads() } else { y }, k, v].into_iter().chain(scores).collect())
}

fn flex_attention<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let attend = Attend::new(n, n.input(0), n.input(1), n.input(2))?;
    let precision = n.dtype("softmax_precision");
    let of_scores = n.graph("score_mod");
    let of_weights = n.graph("prob_mod");
    if of_scores.is_none() && of_weights.is_none() {
        return Ok(attend.result(n));
    }
    let modified = |graph: Option<_>, x: Expr<'g>| match graph {
        Some(graph) => nth(n, &tensors(n, &n.scope.inline(graph, vec![Item::Tensor(x)])?)?, 0),
        None => Ok(x),
    };
    let stages = AttentionStages::PLAIN;
    let scores = stages.scores(attend.q, attend.k, attend.scale);
    let scores = modified(of_scores, scores.cast(precision.unwrap_or(scores.dtype())))?;
    let weights = modified(of_weights, stages.weights(scores, NanRows::Keep))?;
    Ok(stages.result(weights, attend.v))
}

fn linear_attention<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    n.ignore(&["chunk_size"]);
    let rules = [
        ("gated_delta", (true, true)),
        ("linear", (false, false)),
        ("gated", (true, false)),
        ("delta", (false, true)),
    ];
    let ((decays, corrects), [batch, steps, _]) = (n.choice("update_rule", &rules), n.shape(n.input(0))?);
    let (q_heads, k_heads) = (
        Dim::from(n.required("q_num_heads", Node::count)?),
        Dim::from(n.required("kv_num_heads", Node::count)?),
    );
    let heads = n.count("v_num_heads").filter(|&heads| heads > 0).map_or(k_heads, Dim::from);
    let headed = |position: usize, given: Dim| n.input(position).cast(DType::F32).split_heads(given);
    let [q, k] = [(0, q_heads), (1, k_heads)]
        .map(|(position, given)| headed(position, given).repeat_each(1, heads.floor_div(k_heads)));
    let (v, past, scale) = (headed(2, heads), n.optional(3), scale(n, k.dim(3))?);
    let decay = if decays { headed(4, heads).exp() } else { v };
    let beta = if corrects { headed(5, n.input(5).dim(2)) } else { v };
    let initial = past.map_or(v.scalar_like(0.0), |past| past.cast(DType::F32)).broadcast([
        batch,
        heads,
        k.dim(3),
        v.dim(3),
    ]);
    let keeps_states = n.wants(2);

    let results = n.g.repeat(
        Trips::Exactly(steps),
        &[initial],
        &[q, k, v, decay, beta],
        &|step, carried, captured| {
            let [q, k, v, decay, beta] = [0, 1, 2, 3, 4].map(|at| captured[at].take(2, step));
            let state = if decays { carried[0] * decay.unsqueeze(3) } else { carried[0] };
            let v = if corrects { beta * (v - (state * k.unsqueeze(3)).sum(&[2], Drop)) } else { v };
            let state = state + k.unsqueeze(3) * v.unsqueeze(2);
            let output =
                (q.unflatten(1, &[heads, q.dim(1).floor_div(heads)]).matmul(state) * scale).flatten_from(1);
            Result::Ok(Iteration {
                stacked: [output].into_iter().chain(keeps_states.then_some(state)).collect(),
                ..Iteration::carrying(vec![state])
            })
        },
    )?;
    let state_dtype = past.unwrap_or(n.input(0)).dtype();
    let y = nth(n, &results, 1)?.transpose(0, 1).cast(n.input(0).dtype());
    let states = results.get(2).map(|states| states.transpose(0, 1).cast(state_dtype));
    Ok([y, results[0].cast(state_dtype)].into_iter().chain(states).collect())
}

fn rotary_embedding<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let [cos, sin] =
        [1, 2].map(|at| n.optional(3).map_or(n.input(at), |positions| n.input(at).take(0, positions)));
    rotated(n, n.input(0), cos, sin)
}

pub fn rope_pairs(n: &Node<'_, '_>, attribute: &str) -> RopePairs {
    if n.flag(attribute) { RopePairs::Neighbours } else { RopePairs::Halves }
}

/// A rotary embedding by tables of `[batch, positions, pairs]`, on heads that may be merged.
pub fn rotated<'g>(n: &Node<'_, 'g>, x: Expr<'g>, cos: Expr<'g>, sin: Expr<'g>) -> Result<Expr<'g>> {
    let stated = |name: &str| n.count(name).filter(|&count| count > 0).map(Dim::from);
    let heads = stated("num_heads").unwrap_or(x.dim(-1).floor_div(cos.dim(-1) * 2));
    let headed = if x.rank() == 3 { x.split_heads(heads) } else { x };
    let pairs = stated("rotary_embedding_dim").unwrap_or(n.shape::<4>(headed)?[3]).floor_div(2);
    let [cos, sin] = [cos, sin].map(|table| table.slice(-1, 0, pairs).unsqueeze(1));
    let y = headed.rope(cos, sin, rope_pairs(n, "interleaved"));
    Ok(if x.rank() == 3 { y.merge_heads() } else { y })
}
