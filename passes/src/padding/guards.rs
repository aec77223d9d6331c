//! Decides whether a batch's padding is dropped, and says why not.

use tensmith_ir::{Bindings, Numerics, Origins, Value};
use tensmith_patterns::DROP_PADDING;

use super::demand::{Demand, Outputs};
use super::flow::as_projection;
use super::masks::Masks;
use super::pack;
use super::rows::Rows;
use super::tokens::Tokens;
use crate::rewrite::RewriteOptions;

/// With fewer multiply-adds for each token, moving the rows about costs more than a little of what it can save.
const FEWEST_MULTIPLY_ADDS: i64 = 1 << 16;

pub(super) struct Judge<'g, 'a> {
    pub masks: &'a Masks<'g>,
    pub tokens: &'a Tokens<'g>,
    pub sizes: &'a Bindings,
    pub options: &'a RewriteOptions,
}

/// The linear layers on the tokens of one batch.
#[derive(Default)]
struct Layers<'g> {
    /// The multiply-adds for each token of those that can be packed, and of the others.
    packed_work: i64,
    other_work: i64,
    packed_nodes: Origins,
    last_other: Option<&'g str>,
}

impl<'g> Judge<'g, '_> {
    /// The linear layers that will be packed, or else the guard that refuses and its reason.
    pub fn admit(&self, batch: usize, packed: &[Option<Rows>]) -> Result<Origins, (&'static str, String)> {
        let options = self.options;
        let is_forced = is_among(&options.forced);
        if options.numerics < Numerics::Reassociate && !is_among(&options.allowed) {
            return Err((
                "numerics",
                format!("its class is reassociate, and {} is in force", options.numerics),
            ));
        }
        if options.target.is_gpu() && !is_forced {
            return Err((
                "on_cpu",
                "a GPU would stand idle while the host learns the number of tokens".into(),
            ));
        }
        let layers = self.layers(batch, packed);
        let work = layers.packed_work;
        if work == 0 || (work <= layers.other_work && !is_forced) {
            return Err(("padding_is_ignored", self.why_padding_is_needed(batch, layers)));
        }
        if work < FEWEST_MULTIPLY_ADDS && !is_forced {
            return Err((
                "pays",
                format!("a token takes only {work} multiply-adds, too few to pay for packing"),
            ));
        }
        Ok(layers.packed_nodes)
    }

    fn why_padding_is_needed(&self, batch: usize, mut layers: Layers<'g>) -> String {
        let mut outputs = self.masks.graph.outputs.iter();
        if let Some(output) = outputs.find(|output| self.rows_of(output.value, batch).is_some()) {
            let demand = Demand::of(self.masks, self.tokens, self.sizes, Outputs::WithoutPadding);
            layers = self.layers(batch, &pack::choose(self.masks, self.tokens, &demand));
            if layers.packed_work > layers.other_work {
                return format!(
                    "the output `{}` has rows for the padded tokens; --zero-padding gives them up, \
                     and the work on them",
                    output.name
                );
            }
        }
        match layers.last_other {
            Some(node) => format!("the padded rows of `{node}` may reach an output"),
            None => "no linear layer has a row for each token".into(),
        }
    }

    fn layers(&self, batch: usize, packed: &[Option<Rows>]) -> Layers<'g> {
        let graph = self.masks.graph;
        let mut layers = Layers::default();
        for (value, node) in graph.nodes() {
            let Some(([_, matrix], rows)) = as_projection(graph, node).zip(self.rows_of(value, batch)) else {
                continue;
            };
            let results = node.ty.element_count().floor_div(rows.count());
            let work = self.sizes.eval(results * graph[matrix].ty.shape[0]).unwrap_or(0);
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

    fn rows_of(&self, value: Value, batch: usize) -> Option<Rows> {
        self.tokens.rows[value.0].iter().copied().find(|rows| rows.batch == batch)
    }
}

/// Whether a list of rules in the options names this pass.
pub(super) fn is_among(names: &[String]) -> bool {
    names.iter().any(|name| name == DROP_PADDING)
}
