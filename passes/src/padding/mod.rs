//! Drops padding: where a mask hides tokens from attention and the outputs ignore them, row-wise ops run on the
//! other tokens alone.
//!
//! The pass finds the tokens (`tokens`), proves which values are needed only at some of them (`demand`), has each
//! run choose those from its masks (`kept`), and packs their rows (`pack`).
//!
//! Invariant: for every value of the masks the outputs stay the same, but for the NaNs of hidden tokens.

mod demand;
mod extremes;
mod flow;
mod gap;
mod guards;
mod kept;
mod masks;
mod pack;
mod rows;
mod tokens;

use tensmith_ir::{Bindings, BuildError, Builder, Graph, Op};
use tensmith_patterns::DROP_PADDING;

use self::demand::{Demand, Outputs};
use self::gap::NARROW_GAP;
use self::guards::{Judge, is_among};
use self::kept::{Kept, any_of};
use self::masks::Masks;
use self::pack::Packer;
use self::rows::Frame;
use self::tokens::{Masked, Tokens};
use crate::rewrite::{Application, Outcome, Refused, RewriteOptions, Trace};

/// The name of the size that counts the dropped tokens of a batch.
const PADDING: &str = "padding";

/// [`Graph::typical_sizes`], with no padding unless that is given. So costs and memory are those of a full batch.
pub fn typical_sizes(graph: &Graph, given: &[(String, i64)]) -> Bindings {
    let bound = graph.nodes().flat_map(|(_, node)| node.op.binds());
    let padding = bound.filter(|symbol| symbol.name().starts_with(PADDING));
    let none: Vec<(String, i64)> = padding.map(|symbol| (symbol.name().into(), 0)).collect();
    graph.typical_sizes(&[given, &none].concat())
}

/// The graph with 0 in each output's rows for tokens that are hidden from attention, so that those need not be
/// computed. There is none if no output has such rows.
pub fn zero_padded_outputs(graph: &Graph) -> Result<Option<Graph>, BuildError> {
    let g = Builder::from_graph(graph.clone());
    let tokens = Tokens::find(&Masks::new(graph, &g));
    if graph.outputs.iter().all(|output| tokens.rows[output.value.0].is_empty()) {
        return Ok(None);
    }
    for ((name, mut result), output) in g.take_outputs().into_iter().zip(&graph.outputs) {
        g.set_origins(graph[output.value].origins.clone());
        for &rows in &tokens.rows[output.value.0] {
            let masks = tokens.masks_of(rows.batch).into_iter();
            let seen = masks.map(|(_, mask)| !Masked { gap: NARROW_GAP, ..mask }.hidden_keys());
            if let Some((seen, frame)) = any_of(seen).zip(Frame::new(&result.shape(), rows)) {
                result = frame.spread(seen).select(result, 0);
            }
        }
        g.output(&name, result);
    }
    g.finish().map(Some)
}

/// The graph with its padding dropped, if it has any that can be. `trace` is told as of a rule.
pub(crate) fn drop_padding(graph: &Graph, options: &RewriteOptions, trace: &mut Trace) -> Option<Graph> {
    let is_attention = |op: &Op| matches!(op, Op::Softmax { .. } | Op::Attention(_));
    let is_past_limit = !options.has_room_after(trace.applications.len());
    if is_past_limit || is_among(&options.disabled) || !graph.nodes().any(|(_, node)| is_attention(&node.op))
    {
        return None;
    }
    let g = Builder::from_graph(graph.clone());
    let masks = Masks::new(graph, &g);
    let mut tokens = Tokens::find(&masks);
    // Such a mask would have every layer keep every token. Without it, only its own layer's keys are all kept.
    tokens.masked.retain(|_, mask| !mask.is_too_weak());
    if tokens.batches.is_empty() {
        return None;
    }
    let sizes = graph.typical_sizes(&options.typical_sizes);
    let demand = Demand::of(&masks, &tokens, &sizes, Outputs::Whole);
    let packed = pack::choose(&masks, &tokens, &demand);
    let judge = Judge { masks: &masks, tokens: &tokens, sizes: &sizes, options };

    let mut kept = Vec::new();
    let mut applications = Vec::new();
    for (batch, &(found_in, _)) in tokens.batches.iter().enumerate() {
        let mut nodes = graph[found_in].origins.clone();
        match judge.admit(batch, &packed) {
            Ok(layers) => {
                nodes.merge(&layers);
                applications.push(Application { rule: DROP_PADDING.into(), nodes, outcome: Outcome::Kept });
                kept.push(Some(Kept::new(&masks, &tokens, &demand, batch)));
            }
            Err((guard, reason)) => {
                let node = nodes.first().into();
                trace.refusals.push(Refused { rule: DROP_PADDING.into(), node, guard: guard.into(), reason });
                kept.push(None);
            }
        }
    }
    if applications.is_empty() {
        return None;
    }
    let packer = Packer { masks: &masks, tokens: &tokens, demand: &demand, kept, built: Vec::new() };
    match packer.run(&packed) {
        Ok(rebuilt) => {
            trace.applications.extend(applications);
            Some(rebuilt)
        }
        Err(error) => {
            trace
                .warnings
                .push(format!("`{DROP_PADDING}` gave a graph that is not valid, and is left out: {error}"));
            None
        }
    }
}
