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
mod kept;
mod masks;
mod pack;
mod rows;
mod tokens;

use tensmith_ir::{Bindings, BuildError, Builder, Graph, Numerics, Op, Origins, Value};
use tensmith_patterns::DROP_PADDING;

use self::demand::Demand;
use self::gap::NARROW_GAP;
use self::kept::{Kept, any_of};
use self::masks::Masks;
use self::pack::Packer;
use self::rows::{Frame, Rows};
use self::tokens::{Masked, Tokens};
use crate::rewrite::{Application, Outcome, Refused, RewriteOptions, Trace};

/// The name of the size that counts the dropped tokens of a batch.
const PADDING: &str = "padding";
/// With fewer multiply-adds for each token, moving the rows about costs more than a little of what it can save.
const FEWEST_MULTIPLY_ADDS: i64 = 1 << 16;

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
    let has_attention =
        graph.nodes().any(|(_, node)| matches!(node.op, Op::Softmax { .. } | Op::Attention(_)));
    let is_past_limit = options.application_limit.is_some_and(|limit| trace.applications.len() >= limit);
    if !has_attention || is_past_limit || is_among(&options.disabled) {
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
    let demand = Demand::of(&masks, &tokens, &sizes);
    let packed = pack::choose(&masks, &tokens, &demand);

    let mut kept = Vec::new();
    let mut applications = Vec::new();
    for (batch, &(found_in, _)) in tokens.batches.iter().enumerate() {
        let layers = Layers::of(graph, &tokens, &packed, batch, &sizes);
        if let Some((guard, reason)) = layers.refusal(options) {
            let node = graph[found_in].origins.first().into();
            trace.refusals.push(Refused { rule: DROP_PADDING.into(), node, guard: guard.into(), reason });
            kept.push(None);
            continue;
        }
        kept.push(Some(Kept::new(&masks, &tokens, &demand, batch)));
        let mut nodes = graph[found_in].origins.clone();
        nodes.merge(&layers.packed_nodes);
        applications.push(Application { rule: DROP_PADDING.into(), nodes, outcome: Outcome::Kept });
    }
    if applications.is_empty() {
        return None;
    }
    match (Packer { masks: &masks, tokens: &tokens, demand: &demand, kept, built: Vec::new() }).run(&packed) {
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

fn is_among(names: &[String]) -> bool {
    names.iter().any(|name| name == DROP_PADDING)
}

/// The linear layers on the tokens of one batch.
#[derive(Default)]
struct Layers<'a> {
    /// The multiply-adds for each token of those that can be packed, and of the others.
    packed_work: i64,
    other_work: i64,
    packed_nodes: Origins,
    last_other: Option<&'a str>,
    /// An output with a row for each token.
    padded_output: Option<&'a str>,
}

impl<'a> Layers<'a> {
    fn of(
        graph: &'a Graph,
        tokens: &Tokens<'_>,
        packed: &[Option<Rows>],
        batch: usize,
        sizes: &Bindings,
    ) -> Self {
        let rows_of = |value: Value| tokens.rows[value.0].iter().find(|rows| rows.batch == batch);
        let padded_output = graph.outputs.iter().find(|output| rows_of(output.value).is_some());
        let mut layers =
            Layers { padded_output: padded_output.map(|output| &*output.name), ..Layers::default() };
        for (value, node) in graph.nodes() {
            let Some(([left, _], rows)) = flow::as_projection(graph, node).zip(rows_of(value)) else {
                continue;
            };
            let depth = graph[left].ty.shape[node.ty.rank() - 1];
            let work = sizes.eval(node.ty.element_count().floor_div(rows.count()) * depth).unwrap_or(0);
            if packed[value.0].is_some() {
                layers.packed_work = layers.packed_work.saturating_add(work);
                layers.packed_nodes.merge(&node.origins);
            } else {
                layers.other_work = layers.other_work.saturating_add(work);
                layers.last_other = Some(node.origins.first());
            }
        }
        layers
    }

    /// The guard that keeps this batch as it is, and its reason.
    fn refusal(&self, options: &RewriteOptions) -> Option<(&'static str, String)> {
        let is_forced = is_among(&options.forced);
        if options.numerics < Numerics::Reassociate && !is_among(&options.allowed) {
            return Some((
                "numerics",
                format!("its class is reassociate, and {} is in force", options.numerics),
            ));
        }
        if options.target.is_gpu() && !is_forced {
            return Some((
                "on_cpu",
                "a GPU would stand idle while the host learns the number of tokens".into(),
            ));
        }
        if self.packed_work == 0 || (self.packed_work <= self.other_work && !is_forced) {
            let reason = match (self.padded_output, self.last_other) {
                (Some(output), _) => format!(
                    "the output `{output}` has rows for the padded tokens; --zero-padding gives them up, \
                     and the work on them"
                ),
                (None, Some(node)) => format!("the padded rows of `{node}` may reach an output"),
                (None, None) => "no linear layer has a row for each token".into(),
            };
            return Some(("padding_is_ignored", reason));
        }
        (self.packed_work < FEWEST_MULTIPLY_ADDS && !is_forced).then(|| {
            (
                "pays",
                format!("a token takes only {} multiply-adds, so packing would cost more", self.packed_work),
            )
        })
    }
}
