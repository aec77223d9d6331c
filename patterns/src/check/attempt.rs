//! Makes one program from a set of choices, and applies the rule to it.

use std::cell::Cell;
use std::cmp::Reverse;

use tensmith_ir::{Bindings, Graph, Node, Op, Type, Value};

use super::choices::{Choices, Chooser, Topic};
use super::goals::{Conditions, Goal, Testimony};
use super::instance;
use super::palette::Palette;
use crate::guards::Setting;
use crate::replace::spliced;
use crate::{Binding, Failure, Forms, Match, Matcher, Rule, VariableKind};

/// The devices that guards can tell apart.
const DEVICES: [Setting<'static>; 3] = [Setting::CPU, Setting::SOFT, Setting::SOFT_XPU];
/// The most [work] of a program that costs next to nothing to run.
pub(super) const SMALL_WORK: u64 = 1500;
/// The most work of any program that is run: both sides of a product of matrices of 1,024 rows.
pub(super) const MOST_WORK: u64 = 160 << 20;
/// The multiplications of a product that take the interpreter as long as one element of any other op.
const PRODUCTS_PER_ELEMENT: u64 = 16;

/// A rule, and what its programs are made from.
pub(super) struct Maker<'r> {
    pub rule: &'r Rule,
    pub palette: Palette,
    pub conditions: Conditions<'r>,
    /// How many attempts have been made.
    pub attempts: Cell<usize>,
    /// The item of `when` that is being left out, to see what it is there for.
    pub questioned: Option<usize>,
}

/// One program, and what the rule does with it.
pub(super) struct Attempt {
    pub choices: Choices,
    /// Or how many calls were built before one did not fit.
    pub program: Result<Program, usize>,
    pub matches: Vec<Application>,
}

pub(super) struct Program {
    pub graph: Graph,
    pub sizes: Bindings,
    pub device: &'static str,
    /// Of the program and the costliest of its rewrites.
    pub work: u64,
    /// Whether some value has no elements, so that it may show nothing.
    pub is_empty: bool,
}

/// The rule at one match.
pub(super) struct Application {
    /// What each of [`Conditions::atoms`] said.
    pub testimonies: Vec<Testimony>,
    /// Why the rule does not fire, if it does not.
    pub obstacle: Option<String>,
    /// The rewritten graph or the typing error, if it fires.
    pub rewrite: Option<Result<Graph, String>>,
    /// The values that the pattern's names stand for.
    pub operands: Vec<Value>,
}

/// How near an attempt is to a goal. Later is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Progress {
    Built {
        calls: usize,
    },
    Unmatched,
    Matched {
        distance: Reverse<usize>,
        has_elements: bool,
    },
    /// It meets the goal, with a value that has no elements.
    Empty,
    TooLarge,
    Reached,
}

impl<'r> Maker<'r> {
    pub fn new(rule: &'r Rule) -> Maker<'r> {
        Maker {
            rule,
            palette: Palette::new(rule),
            conditions: Conditions::new(rule),
            attempts: Cell::new(0),
            questioned: None,
        }
    }

    /// Follows `earlier`, and draws the other choices from `seed`. Without one they are the simplest.
    pub fn attempt(&self, earlier: &Choices, seed: Option<u64>) -> Attempt {
        self.attempts.update(|attempts| attempts + 1);
        let mut choose = Chooser::new(earlier, seed);
        let built = instance::program(self.rule, &self.palette, &mut choose);
        let device = choose.pick(Topic::general("device"), &DEVICES);
        let setting = Setting { unfuse_half: choose.rarely(Topic::general("unfuse half"), 3), ..device };
        let (graph, sizes) = match built {
            Ok(built) => built,
            Err(calls) => return Attempt { choices: choose.made, program: Err(calls), matches: Vec::new() },
        };
        let matches = self.applications(&graph, setting);
        let rewrites = matches.iter().filter_map(|found| found.rewrite.as_ref()?.as_ref().ok());
        let work = work(&graph, &sizes).saturating_add(rewrites.map(|x| work(x, &sizes)).max().unwrap_or(0));
        let is_empty = graph.nodes().any(|(_, node)| elements(&node.ty, &sizes) == 0);
        let program = Program { graph, sizes, device: device.device, work, is_empty };
        Attempt { choices: choose.made, program: Ok(program), matches }
    }

    fn applications(&self, graph: &Graph, setting: Setting<'_>) -> Vec<Application> {
        /// Commutative operands and axes of size 1 give one program many matches that are all alike.
        const MATCHES: usize = 4;
        let forms = Forms::new(graph);
        let mut matcher = Matcher::new(&forms);
        let mut matches = Vec::new();
        for class in forms.classes().into_iter().rev() {
            for form in forms.of(class).iter().filter(|form| self.rule.may_match(forms.op(form))) {
                matches.extend(matcher.search(self.rule, class, form).matches);
            }
        }
        let matches = self.rule.grouped(&forms, matches);
        matches.iter().take(MATCHES).map(|found| self.application(&forms, found, setting)).collect()
    }

    fn application(&self, forms: &Forms<'_>, found: &Match, setting: Setting<'_>) -> Application {
        let rule = self.rule;
        let testimonies = rule.examine(forms, found, setting, &self.conditions.atoms);
        let refusal = rule.admit(forms, found, setting, self.questioned.as_slice()).err();
        let mut obstacle = refusal
            .map(|(guard, refusal)| format!("`{}` refused, because {refusal}", rule.guards[guard].text));
        let rewrite = match obstacle.is_none().then(|| rule.replacement(forms, found)) {
            Some(Ok(patch)) => spliced(forms, found, &patch).map(Ok),
            Some(Err(Failure::IllTyped(error))) => Some(Err(error.to_string())),
            Some(Err(Failure::Refused(refusal))) => {
                obstacle = Some(refusal.to_string());
                None
            }
            None => None,
        };
        let names = rule.variables.iter().enumerate().filter(|(_, name)| name.kind == VariableKind::Tensor);
        let operands = names.filter_map(|(variable, _)| match found.binding(variable) {
            Binding::Value(class) => forms.values(*class).first().copied(),
            _ => None,
        });
        Application { testimonies, obstacle, rewrite, operands: operands.collect() }
    }
}

impl Attempt {
    pub fn work(&self) -> u64 {
        self.program.as_ref().map_or(u64::MAX, |program| program.work)
    }

    /// The match that is nearest to `goal`, and how many things would have to change there.
    pub fn nearest(&self, goal: &Goal) -> Option<(&Application, usize)> {
        let distances = self.matches.iter().map(|found| {
            let is_stopped = found.rewrite.is_none();
            (found, goal.distance(&found.testimonies, &self.choices).max(is_stopped.into()))
        });
        distances.min_by_key(|&(_, distance)| distance)
    }

    pub fn progress(&self, goal: &Goal) -> Progress {
        match (&self.program, self.nearest(goal)) {
            (Err(calls), _) => Progress::Built { calls: *calls },
            (_, None) => Progress::Unmatched,
            (Ok(Program { work: ..=MOST_WORK, is_empty: true, .. }), Some((_, 0))) => Progress::Empty,
            (Ok(Program { work: ..=MOST_WORK, .. }), Some((_, 0))) => Progress::Reached,
            (Ok(Program { is_empty: false, .. }), Some((_, 0))) => Progress::TooLarge,
            (Ok(program), Some((_, distance))) => {
                Progress::Matched { distance: Reverse(distance), has_elements: !program.is_empty }
            }
        }
    }

    /// Why it shows nothing of the rule.
    pub fn obstacle(&self, goal: &Goal) -> String {
        let refusal = self.nearest(goal).and_then(|(found, _)| found.obstacle.as_deref());
        let cause = match self.progress(goal) {
            Progress::Built { .. } => "no operands were found that fit the functions of the pattern",
            Progress::Unmatched => "the builder simplifies the pattern into something that it does not match",
            Progress::Matched { .. } => refusal.unwrap_or("the rule fired only in other ways"),
            Progress::TooLarge => "the program is too large for the interpreter",
            Progress::Empty | Progress::Reached => "no inputs were found that the program accepts",
        };
        cause.into()
    }
}

fn elements(ty: &Type, sizes: &Bindings) -> u64 {
    sizes.eval(ty.element_count()).map_or(u64::MAX, i64::unsigned_abs)
}

/// The number of terms in each element of a product or a reduction.
pub(super) fn terms(graph: &Graph, node: &Node, sizes: &Bindings) -> Option<u64> {
    let operand = |position: usize| &graph[node.operands[position]].ty;
    let size = |dim| sizes.eval(dim).ok().map(i64::unsigned_abs);
    match node.op {
        Op::MatMul { .. } => size(*operand(0).shape.last()?),
        Op::AddMm { .. } | Op::BAddBmm { .. } => size(*operand(1).shape.last()?),
        Op::Conv(_) => elements(operand(1), sizes).checked_div(size(operand(1).shape[0])?),
        Op::ConvTransposed(_) => elements(operand(1), sizes).checked_div(size(operand(1).shape[1])?),
        Op::Attention(_) => size(*operand(1).shape.iter().nth_back(1)?),
        Op::Reduce { .. } | Op::Mean { .. } => {
            elements(operand(0), sizes).checked_div(elements(&node.ty, sizes))
        }
        Op::Scan { axis, .. } | Op::ArgSort { axis, .. } => size(node.ty.shape[axis]),
        Op::Softmax { axis } | Op::LogSoftmax { axis } => size(node.ty.shape[axis]),
        Op::LayerNorm { axis, .. } | Op::RmsNorm { axis, .. } => size(node.ty.shape[axis]),
        _ => None,
    }
}

/// About how many elements the interpreter handles in one run.
fn work(graph: &Graph, sizes: &Bindings) -> u64 {
    let of_node = |node: &Node| {
        // The other axes of an empty tensor are still walked.
        let lengths = node.ty.shape.iter().map(|&size| sizes.eval(size).map_or(u64::MAX, i64::unsigned_abs));
        let own = lengths.fold(1u64, |count, length| count.saturating_mul(length.max(1)));
        let products = match node.op {
            Op::MatMul { .. }
            | Op::AddMm { .. }
            | Op::BAddBmm { .. }
            | Op::Conv(_)
            | Op::ConvTransposed(_) => own,
            Op::Attention(_) => {
                let queries = elements(&graph[node.operands[0]].ty, sizes);
                own.saturating_add(queries).saturating_mul(PRODUCTS_PER_ELEMENT / 2)
            }
            _ => 0,
        };
        own.saturating_add(
            products.saturating_mul(terms(graph, node, sizes).unwrap_or(0)) / PRODUCTS_PER_ELEMENT,
        )
    };
    graph.nodes().map(|(_, node)| of_node(node)).fold(0, u64::saturating_add)
}
