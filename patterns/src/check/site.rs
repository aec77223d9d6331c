//! Tests rules where they fire in a real model: at its sizes, on its weights and on the values of one run.
//!
//! The optimizer records each firing as two small programs, one for what was matched and one for its replacement. Their
//! inputs are values of the model, so a rule that fires only on the results of others is tested too.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use egg::Id;
use rustc_hash::FxHashMap;
use tensmith_ir::interpret::{self, InterpretError, Values};
use tensmith_ir::{Bindings, Case, Graph, Input, Node, Op, Origins, Output, Tensor, Value, distinct};

use super::coverage::Coverage;
use super::judge::{Finding, Standard};
use super::on_every_core;
use super::report::{Counterexample, Flaw, RuleCheck};
use crate::{Binding, Failure, Form, Forms, Match, Rule, Source, VariableKind};

/// The deepest chain of rewritten values that is followed back to the model's own.
const MOST_DEPTH: usize = 512;

/// The places where some rules fired.
#[derive(Clone, Default)]
pub struct Sites {
    /// The graph that was rewritten last, which is the model's own: its regions come first.
    host: Graph,
    sites: Vec<Site>,
}

#[derive(Clone)]
struct Site {
    rule: Arc<str>,
    /// The user's node at the root of the match.
    node: Arc<str>,
    /// `None` if what was matched cannot be traced to the model.
    fragment: Option<Fragment>,
}

#[derive(Clone)]
struct Fragment {
    before: Graph,
    after: Result<Graph, String>,
    /// The value of the host that each input stands for. `None` inside an `if` or a `loop`.
    cuts: Option<Vec<Value>>,
}

impl Sites {
    /// Begins on a graph. The earlier ones were its regions.
    pub fn enter(&mut self, graph: &Graph) {
        self.host = graph.clone();
        self.sites.iter_mut().flat_map(|site| &mut site.fragment).for_each(|fragment| fragment.cuts = None);
    }

    /// Notes that the guards of `rule` have admitted a match at `node`, with this replacement.
    pub fn record(
        &mut self,
        rule: &Rule,
        node: Arc<str>,
        (forms, found): (&Forms<'_>, &Match),
        patch: &Result<Graph, Failure>,
    ) {
        let patch = match patch {
            Ok(patch) => Ok(patch),
            Err(Failure::IllTyped(error)) => Err(error.to_string()),
            Err(_) => return,
        };
        let fragment = Cutter::new(rule, forms, found).fragment(patch);
        self.sites.push(Site { rule: rule.name.clone(), node, fragment });
    }

    /// Runs the model on `inputs` as far as is needed, and holds each of `rules` to its class at each of its places.
    /// Inside an `if` or a `loop` the values are seeded random ones.
    pub fn check(&self, rules: &[Arc<Rule>], inputs: &[Tensor]) -> Result<Vec<RuleCheck>, InterpretError> {
        let fragments = self.sites.iter().flat_map(|site| &site.fragment);
        let needed = distinct(fragments.flat_map(|x| x.cuts.iter().flatten().copied()).collect());
        let mut host = self.host.clone();
        host.outputs = needed.iter().map(|&value| Output { name: format!("%{}", value.0), value }).collect();
        host.updates.iter_mut().for_each(|(state, next)| *next = *state);
        let run = interpret::run(&host.compacted(), inputs)?;
        let values: FxHashMap<Value, Tensor> = needed.into_iter().zip(run.outputs).collect();

        // Only a rule's first failure is reported, and a failure is slow to confirm, so its later places are skipped.
        let first_failures: Vec<AtomicUsize> = rules.iter().map(|_| AtomicUsize::new(usize::MAX)).collect();
        let numbered: Vec<(usize, &Site)> = self.sites.iter().enumerate().collect();
        let results = on_every_core(&numbered, |&(number, site)| {
            let (rule, first_failure) =
                rules.iter().zip(&first_failures).find(|(rule, _)| rule.name == site.rule)?;
            if first_failure.load(Ordering::Relaxed) < number {
                return None;
            }
            let result = site.test(rule, &values, &run.sizes)?;
            if result.is_err() {
                first_failure.fetch_min(number, Ordering::Relaxed);
            }
            Some(result)
        });
        let report = |rule: &Arc<Rule>| {
            let own = || self.sites.iter().zip(&results).filter(|(site, _)| site.rule == rule.name);
            let mut coverage = Coverage::default();
            let mut flaw = None;
            for result in own().flat_map(|(_, result)| result) {
                match result {
                    Ok(case) => {
                        coverage.programs += 1;
                        coverage.add_program(&case.graph, &Bindings::new());
                        coverage.add_inputs(&case.inputs);
                    }
                    Err(example) => {
                        flaw = Some(Flaw::Wrong(example.clone()));
                        break;
                    }
                }
            }
            let check = RuleCheck::new(rule, coverage, flaw.map_or(Ok(Vec::new()), Err));
            RuleCheck { places: Some(own().count()), ..check }
        };
        Ok(rules.iter().map(report).collect())
    }
}

impl fmt::Debug for Sites {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.sites.iter().map(|site| (&site.rule, &site.node))).finish()
    }
}

impl Site {
    /// The case on which the rule was right, or how it was wrong. `None` if nothing could be compared.
    fn test(
        &self,
        rule: &Rule,
        values: &FxHashMap<Value, Tensor>,
        sizes: &Bindings,
    ) -> Option<Result<Case, Counterexample>> {
        let Fragment { before, after, cuts } = self.fragment.as_ref()?;
        let known: Vec<(String, i64)> =
            sizes.iter().map(|(symbol, size)| (symbol.name().into(), size)).collect();
        let fixed = |graph: &Graph| {
            let sizes = graph.typical_sizes(&known);
            graph.with_dims(&|symbol| sizes.get(symbol).map(Into::into))
        };
        let graph = fixed(before).ok()?;
        let inputs = match cuts {
            Some(cuts) => cuts.iter().map(|cut| values[cut].clone()).collect(),
            None => interpret::sample_inputs(&graph, &Bindings::new(), 0, Values::Plain).ok()?,
        };
        let case = Case { graph, inputs };
        let wrong = |rewritten: Option<String>, symptom: String| {
            let place = format!("at `{}`", self.node);
            Some(Err(Counterexample { place, program: case.to_string(), rewritten, symptom }))
        };
        let after = match after.clone().and_then(|after| fixed(&after).map_err(|error| error.to_string())) {
            Ok(after) => after,
            Err(error) => return wrong(None, error),
        };
        let is_operand = |node: &Node| matches!(node.op, Op::Input(_) | Op::Constant(_));
        let operands: Vec<Value> =
            case.graph.nodes().filter(|(_, node)| is_operand(node)).map(|x| x.0).collect();
        let standard = Standard { numerics: rule.numerics, bound: rule.bound, operands: Some(&operands) };
        match standard.judge(&case.graph, &after, &case.inputs) {
            Finding::Nothing => None,
            Finding::Agree => Some(Ok(case)),
            Finding::Differ(symptom) => wrong(Some(after.to_string()), symptom),
        }
    }
}

/// Copies a match out of the e-graph.
struct Cutter<'a> {
    forms: &'a Forms<'a>,
    found: &'a Match,
    /// The classes that the pattern's plain names stand for.
    leaves: Vec<Id>,
    graph: Graph,
    cuts: Vec<Value>,
    classes: FxHashMap<Id, Value>,
    copies: FxHashMap<Value, Value>,
    /// The forms whose operands are being copied.
    open: Vec<&'a Form>,
}

impl<'a> Cutter<'a> {
    fn new(rule: &Rule, forms: &'a Forms<'a>, found: &'a Match) -> Cutter<'a> {
        let names = rule.variables.iter().enumerate().filter(|(_, name)| name.kind == VariableKind::Tensor);
        let leaves = names.filter_map(|(variable, _)| match found.binding(variable) {
            Binding::Value(class) => Some(forms.find(*class)),
            _ => None,
        });
        Cutter {
            forms,
            found,
            leaves: leaves.collect(),
            graph: Graph::default(),
            cuts: Vec::new(),
            classes: FxHashMap::default(),
            copies: FxHashMap::default(),
            open: Vec::new(),
        }
    }

    fn fragment(mut self, patch: Result<&Graph, String>) -> Option<Fragment> {
        let found = self.found;
        let roots: Vec<Value> =
            found.roots().iter().map(|(root, form)| self.form(*root, form)).collect::<Option<_>>()?;
        let bound: Vec<Value> = found.tensors().map(|class| self.class(class)).collect::<Option<_>>()?;
        let ending_at = |mut graph: Graph, results: Vec<Value>| {
            let name = |at: usize| if roots.len() == 1 { "result".into() } else { format!("result{at}") };
            graph.outputs =
                results.into_iter().enumerate().map(|(at, value)| Output { name: name(at), value }).collect();
            graph.compacted()
        };
        let after = patch.map(|patch| {
            let (mut graph, mut bound) = (self.graph.clone(), bound.into_iter());
            let mut added: Vec<Value> = Vec::with_capacity(patch.len());
            for (_, node) in patch.nodes() {
                let operands = node.operands.iter().map(|operand| added[operand.0]).collect();
                added.push(match node.op {
                    Op::Input(_) => bound.next().expect("a tensor for each input of a replacement"),
                    _ => graph.push_typed(Node { operands, ..node.clone() }),
                });
            }
            ending_at(graph, patch.outputs.iter().map(|output| added[output.value.0]).collect())
        });
        Some(Fragment { before: ending_at(self.graph, roots.clone()), after, cuts: Some(self.cuts) })
    }

    /// A class as the pattern matched it, or else as the model computes it, or else as a rule first did.
    fn class(&mut self, class: Id) -> Option<Value> {
        let (forms, class) = (self.forms, self.forms.find(class));
        if let Some(&value) = self.classes.get(&class) {
            return Some(value);
        }
        let candidates = || forms.of(class).iter().filter(|form| !self.open.contains(form));
        let matched =
            candidates().find(|form| !self.leaves.contains(&class) && self.found.forms().contains(form));
        let age = |form: &&Form| if let Source::Application(number) = form.source { number } else { 0 };
        let value = match (matched, forms.values(class).first()) {
            (Some(form), _) => self.form(class, form)?,
            (None, Some(&given)) => self.given(given),
            (None, None) => self.form(class, candidates().min_by_key(age)?)?,
        };
        self.classes.insert(class, value);
        Some(value)
    }

    fn form(&mut self, class: Id, form: &'a Form) -> Option<Value> {
        if self.open.len() > MOST_DEPTH {
            return None;
        }
        self.open.push(form);
        let operands = form.operands().iter().map(|&operand| self.class(operand)).collect::<Option<_>>()?;
        self.open.pop();
        let (op, ty) = (self.forms.op(form).clone(), self.forms.ty(class).clone());
        Some(self.graph.push_typed(Node { op, operands, ty, origins: Origins::default() }))
    }

    /// A value of the model: an input, unless it is a literal, a weight or a view.
    fn given(&mut self, value: Value) -> Value {
        if let Some(&copy) = self.copies.get(&value) {
            return copy;
        }
        let mut node = self.forms.graph()[value].clone();
        if matches!(node.op, Op::Scalar(_) | Op::Constant(_) | Op::Iota(_) | Op::Size(_) | Op::View(_)) {
            node.operands = node.operands.iter().map(|&operand| self.given(operand)).collect();
        } else {
            let own = if let Op::Input(input) = &node.op { &input.name } else { node.origins.first() };
            let is_taken = self.graph.signature().any(|input| input.name == own);
            let name = if is_taken { format!("{own}_{}", value.0) } else { own.to_owned() };
            node.op = Op::Input(Arc::new(Input { name, ty: node.ty.clone(), strides: None }));
            node.operands.clear();
            self.cuts.push(value);
        }
        let copy = self.graph.push_typed(node);
        self.copies.insert(value, copy);
        copy
    }
}
