//! Tests rules with no test written: makes programs that match, and runs both sides in the interpreter.
//!
//! Programs that get further (built, matched, admitted by more guards) are varied to get further still,
//! so a rule with narrow guards is reached too.
//!
//! Invariant: the search is seeded, and counts attempts and not time, so a rule's report never changes.

mod calls;
mod choices;
mod inputs;
mod instance;
mod judge;
mod leeway;
mod palette;
mod range;
mod rebuild;
mod report;
mod structure;
mod views;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use choices::{Choices, Chooser, Topic};
use inputs::Trial;
use judge::Standard;
pub use judge::difference;
pub use leeway::Leeway;
use palette::Palette;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use report::{Counterexample, Flaw};
pub use report::{GuardRole, RuleCheck};
use tensmith_ir::interpret::{Values, sample_inputs};
use tensmith_ir::random_program::Case;
use tensmith_ir::{Bindings, Graph, Tensor};

use crate::guards::Setting;
use crate::replace::spliced;
use crate::{Failure, Forms, Matcher, Rule};

/// The devices that guards can tell apart.
const DEVICES: [Setting<'static>; 3] = [Setting::CPU, Setting::SOFT, Setting::SOFT_XPU];
/// Attempts to make one program in which a rule fires, before it is taken never to.
const PATIENCE: usize = 10_000;

/// Attempts for each program that is asked for.
const ATTEMPTS_PER_PROGRAM: usize = 10;

/// Checks each rule on up to `programs` programs in which it fires, using every core.
pub fn check(rules: &[Arc<Rule>], programs: usize) -> Vec<RuleCheck> {
    let (next, checks) = (AtomicUsize::new(0), vec![OnceLock::new(); rules.len()]);
    let work = || {
        while let Some((rule, slot)) = rules.iter().zip(&checks).nth(next.fetch_add(1, Ordering::Relaxed)) {
            slot.get_or_init(|| Checker::new(rule).check(programs));
        }
    };
    std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        (0..cores.min(rules.len())).for_each(|_| drop(scope.spawn(work)));
    });
    checks.into_iter().filter_map(OnceLock::into_inner).collect()
}

/// A seeded program in the shape of the rule's pattern, if this seed gives one. The guards may refuse it.
pub fn program_like(rule: &Rule, seed: u64) -> Option<(Graph, Bindings)> {
    let none = Choices::default();
    instance::program(rule, &Palette::new(rule), &mut Chooser::new(&none, Some(seed))).ok()
}

enum Finding {
    Nothing,
    Agree,
    Differ(Vec<Tensor>, String),
}

struct Checker<'a> {
    rule: &'a Rule,
    palette: Palette,
}

/// How far an attempt got. Later is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    Built { calls: usize },
    Unmatched,
    Matched { passed: usize },
    Fired,
}

/// The search for what one guard is there for.
#[derive(Clone, Default)]
struct Inquiry {
    protects: bool,
    /// How many programs the rule got right although this guard alone refused them.
    agreements: usize,
    /// The last of those.
    last: Choices,
}

impl Inquiry {
    fn role(&self) -> GuardRole {
        match self {
            Inquiry { protects: true, .. } => GuardRole::Protects,
            Inquiry { agreements: 0, .. } => GuardRole::Untested,
            _ => GuardRole::Policy,
        }
    }
}

/// One program, and what the rule does with it.
struct Attempt {
    choices: Choices,
    progress: Progress,
    /// Why it got no further.
    obstacle: String,
    program: Option<(Graph, Bindings, usize)>,
    /// Each rewritten graph or typing error, with the one guard that stands in its way, if one does.
    rewrites: Vec<(Option<usize>, Result<Graph, String>)>,
}

impl<'a> Checker<'a> {
    fn new(rule: &'a Rule) -> Checker<'a> {
        Checker { rule, palette: Palette::new(rule) }
    }

    fn check(&self, wanted: usize) -> RuleCheck {
        let rule = self.rule;
        let mut report = RuleCheck {
            rule: rule.name.clone(),
            numerics: rule.numerics,
            programs: 0,
            guards: Vec::new(),
            flaw: None,
        };
        let mut inquiries = vec![Inquiry::default(); rule.guards.len()];
        let is_open = |inquiry: &Inquiry| !inquiry.protects && inquiry.agreements < wanted;
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let (mut best, mut obstacle, mut parents) =
            (Progress::Built { calls: 0 }, String::new(), vec![Choices::default()]);
        let (mut attempts, mut limit) = (0, PATIENCE);
        while attempts < limit && report.programs < wanted {
            attempts += 1;
            // Recent parents are varied, so that the search wanders away from the first that it found.
            let recent = &parents[parents.len().saturating_sub(8)..];
            let parent = match inquiries.choose(&mut random).filter(|x| x.agreements > 0 && is_open(x)) {
                Some(inquiry) if random.random_ratio(1, 4) => Some(&inquiry.last),
                _ => recent.choose(&mut random).filter(|_| random.random_ratio(4, 5)),
            };
            let attempt = self.attempt(
                &parent.map_or_else(Choices::default, |parent| parent.loosened(&mut random)),
                Some(random.random()),
            );
            let (mut is_compared, seeds) = (false, attempts as u64..attempts as u64 + 1);
            for (guard, rewrite) in &attempt.rewrites {
                if guard.is_some_and(|guard| !is_open(&inquiries[guard])) {
                    continue;
                }
                match (guard, self.finding(&attempt, rewrite, seeds.clone())) {
                    (_, Finding::Nothing) => {}
                    (None, Finding::Agree) => is_compared = true,
                    (None, Finding::Differ(..)) => {
                        return RuleCheck {
                            flaw: Some(Flaw::Wrong(self.shrunk(&attempt, seeds.start))),
                            ..report
                        };
                    }
                    (Some(guard), Finding::Agree) => {
                        inquiries[*guard].agreements += 1;
                        inquiries[*guard].last = attempt.choices.clone();
                    }
                    (Some(guard), Finding::Differ(..)) => inquiries[*guard].protects = true,
                }
            }
            if is_compared && report.programs == 0 {
                limit = wanted.saturating_mul(ATTEMPTS_PER_PROGRAM).saturating_add(attempts);
            }
            report.programs += usize::from(is_compared);
            if attempt.progress > best {
                parents.clear();
            }
            if attempt.progress >= best {
                (best, obstacle) = (attempt.progress, attempt.obstacle);
                parents.push(attempt.choices);
            }
        }
        if report.programs == 0 {
            return RuleCheck {
                flaw: Some(Flaw::NeverFires(format!("the closest of {attempts} attempts: {obstacle}"))),
                ..report
            };
        }
        let roles = rule.guards.iter().zip(&inquiries).map(|(clause, x)| (clause.text.clone(), x.role()));
        RuleCheck { guards: roles.collect(), ..report }
    }

    fn attempt(&self, earlier: &Choices, seed: Option<u64>) -> Attempt {
        let (rule, mut choose) = (self.rule, Chooser::new(earlier, seed));
        let program = instance::program(rule, &self.palette, &mut choose);
        let target = choose.below(Topic::general("device"), DEVICES.len());
        let setting =
            Setting { unfuse_half: choose.rarely(Topic::general("unfuse half"), 3), ..DEVICES[target] };
        let (progress, obstacle) = match program {
            Ok(_) => (
                Progress::Unmatched,
                "the builder simplifies the pattern into something that it does not match",
            ),
            Err(calls) => {
                (Progress::Built { calls }, "no operands were found that fit the functions of the pattern")
            }
        };
        let mut attempt = Attempt {
            choices: choose.made,
            progress,
            obstacle: obstacle.into(),
            program: None,
            rewrites: Vec::new(),
        };
        if let Ok((graph, sizes)) = program {
            self.rewrite(&graph, setting, &mut attempt);
            attempt.program = Some((graph, sizes, target));
        }
        attempt
    }

    fn rewrite(&self, graph: &Graph, setting: Setting<'_>, attempt: &mut Attempt) {
        /// Commutative operands and axes of size 1 give one program many matches that are all alike.
        const MATCHES: usize = 4;
        let (rule, forms) = (self.rule, Forms::new(graph));
        let (mut matcher, mut matches) = (Matcher::new(&forms), Vec::new());
        for class in forms.classes().into_iter().rev() {
            for form in forms.of(class).iter().filter(|form| rule.may_match(forms.op(form))) {
                matches.extend(matcher.search(rule, class, form).matches);
            }
        }
        for found in matches.iter().take(MATCHES) {
            let (mut refusing, mut obstacle) =
                (Vec::new(), "no inputs were found that the program accepts".to_owned());
            while let Err((guard, refusal)) = rule.admit(&forms, found, setting, &refusing) {
                obstacle = format!("`{}` refused, because {refusal}", rule.guards[guard].text);
                refusing.push(guard);
            }
            let rewrite = match (refusing.len() <= 1).then(|| rule.replacement(&forms, found)) {
                Some(Ok(patch)) => spliced(&forms, found, &patch).map(Ok),
                Some(Err(Failure::IllTyped(error))) => Some(Err(error.to_string())),
                Some(Err(Failure::Refused(refusal))) if refusing.is_empty() => {
                    obstacle = refusal.to_string();
                    None
                }
                _ => None,
            };
            let fired = refusing.is_empty() && rewrite.is_some();
            let progress = if fired {
                Progress::Fired
            } else {
                Progress::Matched { passed: rule.guards.len() - refusing.len() }
            };
            if progress > attempt.progress {
                (attempt.progress, attempt.obstacle) = (progress, obstacle);
            }
            attempt.rewrites.extend(rewrite.map(|rewrite| (refusing.first().copied(), rewrite)));
        }
    }

    fn finding(
        &self,
        attempt: &Attempt,
        rewrite: &Result<Graph, String>,
        seeds: std::ops::Range<u64>,
    ) -> Finding {
        let Some((graph, sizes, _)) = &attempt.program else { return Finding::Nothing };
        match rewrite
            .as_ref()
            .map_err(String::clone)
            .and_then(|after| after.verify().map(|()| after).map_err(|error| error.to_string()))
        {
            Ok(after) => {
                let operands: Vec<_> =
                    graph.nodes().filter(|x| x.1.operands.is_empty()).map(|x| x.0).collect();
                let (numerics, bound) = (self.rule.numerics, self.rule.bound);
                let standard = Standard { numerics, bound, operands: Some(&operands) };
                let mut finding = Finding::Nothing;
                for seed in seeds {
                    let rare = Trial::ALL[3 + seed as usize % 3];
                    for trial in [Trial::Plain, Trial::Special, Trial::Edges, rare] {
                        let Some(inputs) = trial.inputs(graph, sizes, numerics, seed) else { continue };
                        match standard.judge(graph, after, &inputs) {
                            judge::Finding::Differ(symptom) => return Finding::Differ(inputs, symptom),
                            judge::Finding::Agree => finding = Finding::Agree,
                            judge::Finding::Nothing => {}
                        }
                    }
                }
                finding
            }
            Err(error) => Finding::Differ(
                sample_inputs(graph, sizes, seeds.start, Values::Plain).unwrap_or_default(),
                error,
            ),
        }
    }

    /// The simplest program near this one that the rule also gets wrong, with the plainest inputs.
    fn shrunk(&self, first: &Attempt, seed: u64) -> Counterexample {
        /// A smaller tensor is less likely to hold the value that matters, so more inputs are tried.
        const SEEDS: u64 = 64;
        let failure = |attempt: &Attempt| {
            let mut admitted = attempt.rewrites.iter().filter(|(guard, _)| guard.is_none());
            admitted.find_map(|(_, rewrite)| match self.finding(attempt, rewrite, seed..seed + SEEDS) {
                Finding::Differ(inputs, symptom) => Some((
                    attempt.choices.clone(),
                    attempt.program.clone()?,
                    rewrite.clone().ok(),
                    inputs,
                    symptom,
                )),
                _ => None,
            })
        };
        let (mut smallest, mut has_changed) = (failure(first).expect("the same seed fails again"), true);
        while std::mem::take(&mut has_changed) {
            for topic in smallest.0.topics() {
                if let Some(smaller) =
                    smallest.0.simpler(topic).iter().find_map(|choices| failure(&self.attempt(choices, None)))
                {
                    (smallest, has_changed) = (smaller, true);
                }
            }
        }
        let (_, (graph, _, target), after, inputs, mut symptom) = smallest;
        let after = after.filter(|after| after.verify().is_ok());
        let symptom_of =
            |case: &Case| difference(self.rule.numerics, self.rule.bound, case, after.as_ref()?).flatten();
        let case = Case { graph, inputs }
            .with_plainer_inputs(&mut |case| after.is_none() || symptom_of(case).is_some());
        symptom = symptom_of(&case).unwrap_or(symptom);
        let (device, rewritten) = (DEVICES[target].device.to_owned(), after.as_ref().map(Graph::to_string));
        Counterexample { device, program: case.to_string(), rewritten, symptom }
    }
}

#[cfg(test)]
mod tests;
