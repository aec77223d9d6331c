//! Applies rules to the e-graph until none adds anything, or a limit is hit.
//!
//! Invariant: a round finds all of its matches, and tests their guards, before it changes anything.
//! Rules go in order of name, a user's first, and no limit is a clock, so the result depends on neither the order of
//! the rule files nor the machine.

use std::rc::Rc;
use std::sync::Arc;

use egg::Id;
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use tensmith_ir::{Arrange, Dim, Graph, Op, Origins, Refusal, distinct};
use tensmith_patterns::guards::Setting;
use tensmith_patterns::{
    Assumptions, Binding, FOLD_CONSTANTS, Failure, Form, Forms, Match, Matcher, Miss, Rule, RuleSet,
    Siblings, Signature, Source,
};

use super::{NearMiss, Refused, RewriteOptions, Trace, fold};

/// A rule that feeds on its own results advances one step in a round.
const ROUNDS: usize = 32;
/// A round that gives one of the program's values its first rewrite does not count, up to this many in all.
const MOST_ROUNDS: usize = 256;
/// How often one rule may fire: this many times for each node of the graph, and a fixed allowance.
const APPLICATIONS_PER_NODE: usize = 4;
const APPLICATIONS_FOR_ANY_GRAPH: usize = 1024;

/// One application, as the extractor and the trace need it.
pub(super) struct Logged {
    pub rule: Arc<str>,
    pub is_forced: bool,
    pub nodes: Origins,
    /// The name of each matched op that can fail a run, with the user's nodes for that op alone.
    pub fallible: Vec<(&'static str, Origins)>,
    /// Each class that was replaced, with its form that matched.
    pub roots: Vec<(Id, Form)>,
    /// The form of each replacement, unless it is a value that was there.
    pub results: Vec<Option<Form>>,
    /// The applications that made the forms which it matched.
    pub builds_on: Vec<usize>,
}

/// How one rule is faring.
struct Progress<'a> {
    rule: &'a Rule,
    applications: usize,
    is_stopped: bool,
    has_matched: bool,
    closest: Option<(Miss<'a>, Form)>,
    siblings: Siblings,
}

struct Saturation<'a, 'g> {
    forms: &'a mut Forms<'g>,
    options: &'a RewriteOptions,
    trace: &'a mut Trace,
    rules: Vec<Progress<'a>>,
    /// The rules whose root can match an op, by the op's number.
    by_op: FxHashMap<u32, Vec<usize>>,
    log: Vec<Logged>,
    /// The matches that were admitted, so that none is built twice.
    admitted: FxHashSet<(usize, Vec<Binding>)>,
    patches: FxHashMap<(usize, Signature), Rc<Result<Graph, Failure>>>,
    /// For each rule and node of the user's, the first refusal, or `None` once the rule has fired there.
    refusals: IndexMap<(usize, Arc<str>), Option<GuardRefusal>, FxBuildHasher>,
}

type GuardRefusal = (Arc<str>, Refusal);

/// Saturates `forms` and gives the applications. Refusals, near misses and warnings go to `trace`.
pub(super) fn saturate(
    forms: &mut Forms<'_>,
    rules: &RuleSet,
    options: &RewriteOptions,
    trace: &mut Trace,
) -> Vec<Logged> {
    if !options.watched.is_empty() {
        trace.sites.enter(forms.graph());
    }
    let enabled = rules.rules().iter().filter(|rule| !options.disables(rule));
    let mut rules: Vec<_> = enabled
        .map(|rule| Progress {
            rule,
            applications: 0,
            is_stopped: false,
            has_matched: false,
            closest: None,
            siblings: Siblings::default(),
        })
        .collect();
    // Where two rules give the same, the user's gets the credit.
    rules.arrange_by_key(|progress| (progress.rule.is_built_in, &progress.rule.name));
    forms.assumptions = Assumptions::allowing(options.nonempty.iter().copied());
    let mut saturation = Saturation {
        forms,
        options,
        trace,
        rules,
        by_op: FxHashMap::default(),
        log: Vec::new(),
        admitted: FxHashSet::default(),
        patches: FxHashMap::default(),
        refusals: IndexMap::default(),
    };
    saturation.run();
    saturation.finish()
}

/// The user's nodes that a form stands for. An op that can fail a run keeps its own, for the error to name.
pub(super) fn origins<'a>(forms: &'a Forms<'_>, log: &'a [Logged], form: &Form) -> &'a Origins {
    match form.source {
        Source::Given(value) => &forms.graph()[value].origins,
        Source::Application(number) => {
            let own = log[number].fallible.iter().find(|(op, _)| *op == forms.op(form).name());
            own.map_or(&log[number].nodes, |(_, nodes)| nodes)
        }
    }
}

fn can_fail(forms: &Forms<'_>, form: &Form) -> bool {
    match forms.op(form) {
        Op::Gather { .. } | Op::Scatter { .. } => true,
        Op::Binary(op) => op.refuses_zero(forms.ty(form.operands()[0]).dtype),
        _ => false,
    }
}

impl<'a> Saturation<'a, '_> {
    fn run(&mut self) {
        let depth = self.rules.iter().map(|progress| progress.rule.depth()).max().unwrap_or(0).max(1);
        let mut fired_last = Vec::new();
        let mut rewritten = FxHashSet::default();
        let mut counted = 0;
        for _ in 0..MOST_ROUNDS {
            let (changes, before) = (self.forms.take_changes(depth), self.log.len());
            // Folding goes first, so that rules see the constants in this round and not the parts.
            if !self.options.disabled.iter().any(|name| name == FOLD_CONSTANTS) {
                changes
                    .iter()
                    .filter(|(_, distance)| *distance <= 1)
                    .for_each(|&(class, _)| self.fold(class));
            }
            if self.log.len() > before {
                self.forms.rebuild();
            }
            fired_last.clear();
            for (rule, found) in self.search(&changes) {
                if self.apply(rule, &found) && fired_last.last() != Some(&rule) {
                    fired_last.push(rule);
                }
            }
            if self.log.len() == before {
                return;
            }
            self.forms.rebuild();
            let known = rewritten.len();
            let roots = self.log[before..].iter().flat_map(|logged| &logged.roots);
            rewritten.extend(roots.filter_map(|(root, _)| self.forms.values(*root).first().copied()));
            counted += usize::from(rewritten.len() == known);
            if counted == ROUNDS {
                break;
            }
        }
        for rule in fired_last {
            self.stop(rule, &format!("was still adding forms after {ROUNDS} rounds or more"));
        }
    }

    fn has_room(&self) -> bool {
        self.options.has_room_after(self.trace.applications.len() + self.log.len())
    }

    fn fold(&mut self, class: Id) {
        if let Some((form, patch)) = fold::folded(self.forms, class).filter(|_| self.has_room()) {
            let found = Match::of_form(class, form);
            self.replace(FOLD_CONSTANTS.into(), false, &found, &patch);
        }
    }

    /// The matches that their guards admit, in order of rule.
    fn search(&mut self, changes: &[(Id, usize)]) -> Vec<(usize, Match)> {
        let (forms, options) = (&*self.forms, self.options);
        let setting = Setting {
            device: &options.target.name,
            kind: options.target.kind,
            unfuse_half: options.unfuse_half,
        };
        let mut matcher = Matcher::new(forms);
        let (mut admitted, mut overwhelmed) = (Vec::new(), Vec::new());
        for &(class, distance) in changes {
            let class = forms.find(class);
            // An empty tensor has no work to save. All are equal, so rules would match their own results.
            if forms.ty(class).shape.contains(&Dim::ZERO) {
                continue;
            }
            for form in forms.of(class) {
                let candidates = self.by_op.entry(form.op_number()).or_insert_with(|| {
                    (0..self.rules.len())
                        .filter(|&rule| self.rules[rule].rule.may_match(forms.op(form)))
                        .collect()
                });
                for &number in candidates.iter() {
                    let progress = &mut self.rules[number];
                    let rule = progress.rule;
                    if progress.is_stopped || distance > rule.depth() {
                        continue;
                    }
                    // Until there is a near miss to tell of, even a search that must fail is made.
                    if (progress.has_matched || progress.closest.is_some())
                        && !matcher.may_pass_root(rule, form)
                    {
                        continue;
                    }
                    let search = matcher.search(rule, class, form);
                    progress.has_matched |= !search.matches.is_empty();
                    if let Some(miss) = search.miss.filter(|miss| {
                        progress.closest.as_ref().is_none_or(|(best, _)| miss.matched > best.matched)
                    }) {
                        progress.closest = Some((miss, form.clone()));
                    }
                    if search.was_cut_short {
                        progress.is_stopped = true;
                        overwhelmed.push(number);
                    }
                    for found in search.matches {
                        let key = (number, found.key(rule, forms));
                        if self.admitted.contains(&key) {
                            continue;
                        }
                        match admit(rule, forms, &found, setting, options) {
                            Ok(()) => {
                                self.admitted.insert(key);
                                if rule.repeats_root() {
                                    progress.siblings.add(rule, forms, found);
                                } else {
                                    admitted.push((number, found));
                                }
                            }
                            Err(refusal) => {
                                let node = first_name(origins(forms, &self.log, form));
                                self.refusals.entry((number, node)).or_insert(Some(refusal));
                            }
                        }
                    }
                }
            }
        }
        for (number, progress) in self.rules.iter_mut().enumerate() {
            // Each member has passed by itself, which leaves the conditions on them all.
            let families = progress.siblings.take_grown(forms).into_iter();
            let families =
                families.filter(|found| admit(progress.rule, forms, found, setting, options).is_ok());
            admitted.extend(families.map(|found| (number, found)));
        }
        for rule in overwhelmed {
            self.rules[rule].is_stopped = false;
            self.stop(rule, "found too many ways to match one node");
        }
        admitted.arrange_by_key(|(rule, _)| *rule);
        admitted
    }

    /// Adds the replacement of one match, and tells whether that changed anything.
    fn apply(&mut self, number: usize, found: &Match) -> bool {
        let limit = APPLICATIONS_PER_NODE * self.forms.graph().len() + APPLICATIONS_FOR_ANY_GRAPH;
        if self.rules[number].applications >= limit {
            self.stop(number, &format!("fired {limit} times, the limit for a graph of this size"));
        }
        if self.rules[number].is_stopped || !self.has_room() {
            return false;
        }
        let rule = self.rules[number].rule;
        let node = first_name(origins(self.forms, &self.log, &found.roots()[0].1));
        let patch = self.patches.entry((number, found.signature(self.forms)));
        let patch = patch.or_insert_with(|| Rc::new(rule.replacement(self.forms, found))).clone();
        if self.options.watched.iter().any(|name| *name == *rule.name) {
            self.trace.sites.record(rule, node.clone(), (self.forms, found), &patch);
        }
        match &*patch {
            Ok(patch) => {
                self.refusals.insert((number, node), None);
                let is_new = self.replace(rule.name.clone(), self.options.forces(rule), found, patch);
                self.rules[number].applications += usize::from(is_new);
                return is_new;
            }
            Err(Failure::Refused(refusal)) => {
                self.refusals.entry((number, node)).or_insert(Some(("rewrite".into(), refusal.clone())));
            }
            Err(Failure::IllTyped(error)) => {
                let heading = format!("the replacement of rule `{}` is ill-typed", rule.name);
                if !self.trace.warnings.iter().any(|warning| warning.starts_with(&heading)) {
                    self.trace
                        .warnings
                        .push(format!("{heading} at node `{node}`, so it was not used there\n{error}"));
                }
            }
        }
        false
    }

    fn replace(&mut self, rule: Arc<str>, is_forced: bool, found: &Match, patch: &Graph) -> bool {
        let added = self.forms.graft(patch, found, Source::Application(self.log.len()));
        let mut is_new = false;
        for ((root, _), (class, _)) in found.roots().iter().zip(&added) {
            is_new |= self.forms.union(*root, *class);
        }
        // Without a union every form of the patch was there already, so none names this application.
        if is_new {
            let (mut nodes, mut builds_on) = (Origins::default(), Vec::new());
            let mut fallible = Vec::new();
            for (position, form) in found.forms().iter().enumerate() {
                if can_fail(self.forms, form) {
                    fallible.push((self.forms.op(form).name(), origins(self.forms, &self.log, form).clone()));
                }
                // A view is often shared with other parts of the model, and named after them.
                if position == 0 || !matches!(self.forms.op(form), Op::View(_)) {
                    nodes.merge(origins(self.forms, &self.log, form));
                }
                if let Source::Application(earlier) = form.source {
                    builds_on.push(earlier);
                }
            }
            let results = added.into_iter().map(|(_, form)| form).collect();
            self.log.push(Logged {
                rule,
                is_forced,
                nodes,
                fallible,
                roots: found.roots().to_vec(),
                results,
                builds_on,
            });
        }
        is_new
    }

    fn stop(&mut self, rule: usize, cause: &str) {
        let progress = &mut self.rules[rule];
        if !std::mem::replace(&mut progress.is_stopped, true) {
            self.trace.warnings.push(format!(
                "rule `{}` {cause}, and was stopped; the program is right, but may not be the fastest\n\
                 help: if the rule matches its own replacement, add a guard that refuses it",
                progress.rule.name
            ));
        }
    }

    fn finish(self) -> Vec<Logged> {
        let assumed = &mut self.trace.assumed_nonempty;
        *assumed = distinct([&assumed[..], &self.forms.assumptions.made()].concat());
        for ((rule, node), refusal) in self.refusals {
            if let Some((guard, reason)) = refusal {
                let rule = self.rules[rule].rule.name.clone();
                self.trace.refusals.push(Refused { rule, node, guard, reason: reason.to_string() });
            }
        }
        for progress in self.rules.iter().filter(|progress| !progress.has_matched) {
            if let Some((miss, root)) = &progress.closest {
                self.trace.near_misses.push(NearMiss {
                    rule: progress.rule.name.clone(),
                    node: first_name(origins(self.forms, &self.log, root)),
                    matched: miss.matched,
                    reason: miss.describe(self.forms),
                });
            }
        }
        self.log
    }
}

/// Tests the guards, and then the class: a user who is told of the class can act on it.
fn admit(
    rule: &Rule,
    forms: &Forms<'_>,
    found: &Match,
    setting: Setting<'_>,
    options: &RewriteOptions,
) -> Result<(), (Arc<str>, Refusal)> {
    rule.admit(forms, found, setting, &[])
        .map_err(|(guard, refusal)| (rule.guards[guard].text.clone(), refusal))?;
    if options.allows(rule) {
        return Ok(());
    }
    Err((
        "numerics".into(),
        Refusal::new(format!("the rule is `{}`, and the numerics are `{}`", rule.numerics, options.numerics)),
    ))
}

fn first_name(origins: &Origins) -> Arc<str> {
    origins.names().first().cloned().unwrap_or_else(|| origins.first().into())
}
