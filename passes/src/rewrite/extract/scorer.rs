//! The costs that extraction goes by: of a graph or a window by the real fusion planner, and of a form by itself.
//!
//! Invariant: forms and windows of one structure, as layers repeat it, are costed once.

use rustc_hash::FxHashMap;
use tensmith_ir::{Bindings, Graph, Op};

use super::selection::{Alternative, Class, Pick, Selection};
use super::window::{self, Window};
use crate::cost;
use crate::rewrite::RewriteOptions;

/// Each node costs this much, so that of two forms that run alike the smaller is chosen.
const NODE_PICOSECONDS: u64 = 100;
/// A node that computes counts as this many.
const NODES_PER_COMPUTATION: u64 = 4;

/// Guesses at the cost of a form that do not look at what surrounds it.
#[derive(Clone, Copy)]
pub(super) enum Guess {
    /// All that can be is fused away.
    Fused,
    /// It moves its operands and its result through memory, but shares a launch if it can.
    Streamed,
    /// It is a step of its own.
    Alone,
}

#[derive(Clone, Copy)]
struct FormCost {
    fused: u64,
    streamed: u64,
    alone: u64,
    /// Whether each run computes it. It does not compute sources, views, or work on constants.
    runs: bool,
}

pub(super) struct Scorer<'a> {
    options: &'a RewriteOptions,
    sizes: &'a Bindings,
    /// For each class and alternative.
    forms: Vec<Vec<FormCost>>,
    windows: FxHashMap<Vec<u32>, u64>,
}

impl<'a> Scorer<'a> {
    pub fn new(selection: &Selection<'_>, options: &'a RewriteOptions, sizes: &'a Bindings) -> Scorer<'a> {
        let mut scorer = Scorer { options, sizes, forms: Vec::new(), windows: FxHashMap::default() };
        let mut known = FxHashMap::<Vec<u32>, FormCost>::default();
        let type_number = |&class: &usize| selection.chosen(class).form.type_number();
        for class in &selection.classes {
            let costs = class.alternatives.iter().map(|alternative| {
                let operands = alternative.operands();
                if !computes(alternative.op, operands.len()) {
                    return FormCost {
                        fused: NODE_PICOSECONDS,
                        streamed: NODE_PICOSECONDS,
                        alone: NODE_PICOSECONDS,
                        runs: false,
                    };
                }
                let runs = !class.is_constant || operands.iter().any(|&x| !selection.classes[x].is_constant);
                let mut key = vec![alternative.form.op_number(), u32::from(runs)];
                key.extend(operands.iter().map(type_number));
                *known.entry(key).or_insert_with(|| scorer.of_form(selection, class, alternative, runs))
            });
            let costs = costs.collect();
            scorer.forms.push(costs);
        }
        scorer
    }

    fn of_form(
        &self,
        selection: &Selection<'_>,
        class: &Class<'_>,
        form: &Alternative<'_>,
        runs: bool,
    ) -> FormCost {
        let target = &self.options.target;
        let operands: Vec<_> = form.operands().iter().map(|&operand| selection.classes[operand].ty).collect();
        let charged = |time: u64| {
            let share = if runs { time } else { cost::of_preparing(time, target) };
            share.saturating_add(NODES_PER_COMPUTATION * NODE_PICOSECONDS)
        };
        let fused = cost::floor(form.op, &operands, class.ty, target, self.sizes);
        let alone = cost::of_op(form.op, &operands, class.ty, target, self.sizes);
        let streamed = alone.saturating_sub(1000 * target.backend.costs().launch_ns).max(fused);
        FormCost { fused: charged(fused), streamed: charged(streamed), alone: charged(alone), runs }
    }

    pub fn guess(&self, (class, alternative): Pick, guess: Guess) -> u64 {
        let costs = self.forms[class][alternative];
        match guess {
            Guess::Fused => costs.fused,
            Guess::Streamed => costs.streamed,
            Guess::Alone => costs.alone,
        }
    }

    /// The work of a form that each run computes which no fusion can remove.
    pub fn floor(&self, pick: Pick) -> u64 {
        self.guess(pick, Guess::Fused) - NODES_PER_COMPUTATION * NODE_PICOSECONDS
    }

    pub fn runs(&self, (class, alternative): Pick) -> bool {
        self.forms[class][alternative].runs
    }

    /// The cost of preparing and holding a form that no run computes, or 0 if it makes no weight.
    pub fn as_new_weight(&self, selection: &Selection<'_>, pick @ (class, alternative): Pick) -> u64 {
        let class = &selection.classes[class];
        let form = &class.alternatives[alternative];
        if !computes(form.op, form.operands().len()) || !cost::is_weight(class.ty) {
            return 0;
        }
        self.guess(pick, Guess::Alone).saturating_add(cost::of_holding(class.ty, &self.options.target))
    }

    /// The cost of the classes of `window` that are live.
    pub fn of_window(&mut self, selection: &Selection<'_>, window: &Window) -> u64 {
        let entries = window::ordered(selection, window);
        let key = window::structure(selection, &entries);
        if let Some(&cost) = self.windows.get(&key) {
            return cost;
        }
        let cost = self.of_graph(&window::graph(selection, &entries));
        self.windows.insert(key, cost);
        cost
    }

    /// The planner's estimate, with a charge for each node.
    pub fn of_graph(&self, graph: &Graph) -> u64 {
        let nodes = graph
            .nodes()
            .map(|(_, node)| if computes(&node.op, node.operands.len()) { NODES_PER_COMPUTATION } else { 1 });
        let planned = cost::estimate(graph, &self.options.target, self.sizes, self.options.freedoms());
        planned.saturating_add(nodes.sum::<u64>() * NODE_PICOSECONDS)
    }
}

fn computes(op: &Op, operands: usize) -> bool {
    operands > 0 && !matches!(op, Op::View(_))
}
