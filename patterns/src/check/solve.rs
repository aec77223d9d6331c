//! Searches for a program that meets a goal.
//!
//! Programs that get further (built, matched, nearer to what the guards ask) are varied to get further still. Where a
//! comparison stands in the way, the numbers that the program was made with are set from its two sides.

use rand::Rng;
use rand::seq::{IndexedRandom, IteratorRandom};
use tensmith_ir::registry::Datum;
use tensmith_ir::text::{Form, SourceSpan, Syntax};

use super::attempt::{Attempt, Maker, Progress, SMALL_WORK};
use super::choices::{Choices, Number, Quantity, Topic};
use super::goals::{Goal, Want};
use super::palette::literal;
use super::random::Random;
use crate::{Clause, Condition, Part, Pattern};

/// How many times a program that misses its goal is mended before it is given up.
const MENDS: usize = 3;

/// What stays as it is while a program is made smaller.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Keep {
    Nothing,
    /// All but its numbers: the dtypes, the ranks and the guises.
    Kinds,
    /// Those, and this number.
    Number(Topic),
}

impl Maker<'_> {
    /// The attempt that gets nearest to `goal`, in at most `patience` of them, starting from `start`.
    pub fn reach(&self, goal: &Goal, start: &Choices, patience: usize, random: &mut Random) -> Attempt {
        let mut best = self.aimed(goal, start, random);
        let limit = self.attempts.get() + patience;
        while self.attempts.get() < limit && best.progress(goal) < Progress::TooLarge {
            let choices = match random.random_range(0..8) {
                0 => Choices::default(),
                1..=3 => best.choices.loosened(random),
                _ => self.mended(goal, &best, random),
            };
            let attempt = self.mended_attempt(goal, &choices, best.progress(goal), random);
            // One that is as good is taken too, so that the search wanders.
            if attempt.progress(goal) >= best.progress(goal) {
                best = attempt;
            }
        }
        if best.progress(goal) >= Progress::TooLarge {
            self.squeezed(goal, best, SMALL_WORK, Keep::Nothing)
        } else {
            best
        }
    }

    /// The attempt at `choices`. If that matches but falls short of `wanted`, a few tries are made to mend it.
    pub fn mended_attempt(
        &self,
        goal: &Goal,
        choices: &Choices,
        wanted: Progress,
        random: &mut Random,
    ) -> Attempt {
        let mut attempt = self.aimed(goal, choices, random);
        for _ in 0..MENDS {
            let progress = attempt.progress(goal);
            if progress >= wanted || !matches!(progress, Progress::Matched { .. }) {
                break;
            }
            let next = self.aimed(goal, &self.mended(goal, &attempt, random), random);
            if next.progress(goal) >= progress {
                attempt = next;
            }
        }
        attempt
    }

    fn aimed(&self, goal: &Goal, choices: &Choices, random: &mut Random) -> Attempt {
        match goal.alternative {
            Some((topic, option)) => self.attempt(&choices.with_option(topic, option), Some(random.random())),
            None => self.attempt(choices, Some(random.random())),
        }
    }

    /// A program near `attempt` that meets `goal` too, with no more than `work` if there is one.
    pub fn squeezed(&self, goal: &Goal, mut attempt: Attempt, work: u64, keep: Keep) -> Attempt {
        // Most guards let every axis be short, which then takes one step.
        if attempt.work() > work {
            let is_long =
                |x: &Number| x.quantity == Quantity::Size && x.value > 2.0 && keep != Keep::Number(x.topic);
            let long = attempt.choices.numbers().filter(is_long);
            let short = self
                .attempt(&long.fold(attempt.choices.clone(), |all, x| all.with_number(x.topic, 2.0)), None);
            if short.progress(goal) >= Progress::TooLarge {
                attempt = short;
            }
        }
        // An axis of one element hides many mistakes, so it is the last resort.
        let floors = if keep == Keep::Nothing { &[2.0][..] } else { &[2.0, 1.0] };
        for &least in floors {
            let mut has_changed = true;
            while std::mem::take(&mut has_changed) {
                for topic in attempt.choices.topics() {
                    let candidates = match attempt.choices.number(topic) {
                        _ if attempt.work() <= work => return attempt,
                        _ if keep == Keep::Number(topic) => continue,
                        Some(number) => attempt.choices.lesser(number, least, &self.palette.thresholds),
                        None if keep == Keep::Nothing => attempt.choices.simpler(topic),
                        None => continue,
                    };
                    let is_kept = |choices: &&Choices| match keep {
                        Keep::Number(kept) => choices.number(kept) == attempt.choices.number(kept),
                        _ => true,
                    };
                    let is_better = |other: &Attempt| {
                        other.progress(goal) >= Progress::TooLarge && other.work() <= attempt.work()
                    };
                    let mut others =
                        candidates.iter().filter(is_kept).map(|choices| self.attempt(choices, None));
                    if let Some(better) = others.find(is_better) {
                        has_changed |= better.work() < attempt.work();
                        attempt = better;
                    }
                }
            }
        }
        attempt
    }

    /// Choices like those of `attempt`, with a change that aims at one of the conditions that it does not meet.
    fn mended(&self, goal: &Goal, attempt: &Attempt, random: &mut Random) -> Choices {
        let choices = &attempt.choices;
        let Some((found, _)) = attempt.nearest(goal) else { return choices.loosened(random) };
        let Some(&want) = goal.unmet(&found.testimonies).choose(random) else {
            return choices.loosened(random);
        };
        let atom = self.conditions.atoms[want.atom];
        let solved = match (&atom.condition, &found.testimonies[want.atom].sides) {
            (Condition::Compare(relation, ..), Some(sides)) if random.random_ratio(7, 8) => {
                let modulus = arguments(atom).into_iter().find_map(modulus);
                solved(choices, (&relation.text, modulus), want, sides, random)
            }
            (Condition::Guard(guard, _), _) if takes_number(guard) && random.random_ratio(1, 2) => {
                self.with_notable_number(choices, random)
            }
            _ => None,
        };
        solved.unwrap_or_else(|| self.redrawn(atom, choices, random))
    }

    /// Nothing is known of what a guard in Rust asks of a number, so one is set to where the answer may turn.
    fn with_notable_number(&self, choices: &Choices, random: &mut Random) -> Option<Choices> {
        let number = choices.numbers().choose(random)?;
        Some(choices.with_number(number.topic, *self.palette.notable(number.quantity).choose(random)?))
    }

    /// Forgets some choices about the tensors that `atom` names, or about the whole program.
    fn redrawn(&self, atom: &Clause, choices: &Choices, random: &mut Random) -> Choices {
        let mut places = Vec::new();
        self.rule.roots.iter().for_each(|root| self.add_places(root, atom, &mut places));
        let is_general = places.is_empty() || random.random_ratio(1, 3);
        let is_related = |topic: &Topic| match is_general {
            true => topic.is_general(),
            false => places.iter().any(|&place| topic.is_about(place)),
        };
        let count = random.random_range(1..=3);
        let related = choices.topics().into_iter().filter(is_related).choose_multiple(random, count);
        if related.is_empty() { choices.loosened(random) } else { choices.without(related) }
    }

    /// The places in `pattern` of the tensors that `atom` names, and of the calls that take them.
    fn add_places(&self, pattern: &Pattern, atom: &Clause, places: &mut Vec<SourceSpan>) {
        let is_named = |pattern: &Pattern| match pattern.part {
            Part::Tensor(variable) | Part::Named(variable, _) | Part::Number(variable) => {
                arguments(atom).into_iter().any(|x| mentions(x, &self.rule.variables[variable].name))
            }
            _ => false,
        };
        if is_named(pattern) || pattern.children().iter().any(is_named) {
            places.push(pattern.span);
        }
        pattern.children().iter().for_each(|child| self.add_places(child, atom, places));
    }
}

/// The expressions in a guard or a comparison.
pub(super) fn arguments(atom: &Clause) -> Vec<&Syntax> {
    match &atom.condition {
        Condition::Guard(_, arguments) => arguments.iter().collect(),
        Condition::Compare(_, left, right) => vec![left, right],
        _ => Vec::new(),
    }
}

fn mentions(syntax: &Syntax, name: &str) -> bool {
    syntax.as_name() == Some(name) || syntax.children().into_iter().any(|child| mentions(child, name))
}

/// The divisor of the first remainder in an expression, if that is a literal.
fn modulus(syntax: &Syntax) -> Option<f64> {
    match (&syntax.form, &syntax.children()[..]) {
        (Form::Call(name, _), [_, divisor]) if name.text == "rem" => literal(divisor),
        (_, children) => children.iter().find_map(|child| modulus(child)),
    }
}

fn takes_number(guard: &crate::guards::Guard) -> bool {
    guard.parameters().contains(&crate::guards::Parameter::Number)
}

/// Choices in which one side of a comparison has moved to where the other wants it, if it moves with the number
/// that was changed: as that number itself, as a sum with it, as a multiple or a power of it, or as its remainder.
fn solved(
    choices: &Choices,
    (relation, modulus): (&str, Option<f64>),
    want: Want,
    sides: &[Datum; 2],
    random: &mut Random,
) -> Option<Choices> {
    let [left, right] = differing_numbers(sides)?;
    let moves_left = random.random_ratio(3, 4);
    let (own, other) = if moves_left { (left, right) } else { (right, left) };
    let (is_equality, is_strict) =
        (matches!(relation, "eq" | "ne"), matches!(relation, "lt" | "gt") == want.holds);
    let rises = (matches!(relation, "gt" | "ge") == want.holds) == moves_left;

    let equal = choices.numbers().filter(|number| number.value == own).choose(random);
    let number: Number =
        equal.filter(|_| random.random_ratio(3, 4)).or_else(|| choices.numbers().choose(random))?;
    let target = match is_equality {
        true if (relation == "eq") == want.holds => other,
        true => other + 1.0,
        false if !is_strict && random.random_ratio(1, 2) => other,
        false => beyond(other, rises, number.quantity, random),
    };
    let ratio = target / own;
    let value = match random.random_range(0..8) {
        1.. if let Some(modulus) = modulus => number.value + (target - own).rem_euclid(modulus),
        _ if number.value == own || number.value.is_nan() => target,
        0..=2 if ratio.is_finite() => number.value * ratio,
        3 if ratio.is_finite() && ratio > 0.0 => number.value * ratio.sqrt(),
        4 => number.value - (target - own),
        _ => number.value + (target - own),
    };
    Some(match random.random_ratio(1, 6) {
        true => choices.with_equal_numbers(number, value),
        false => choices.with_number(number.topic, value),
    })
}

/// The two numbers, or for two lists the first pair of items that differ.
fn differing_numbers([left, right]: &[Datum; 2]) -> Option<[f64; 2]> {
    let (left, right) = match left.as_list().zip(right.as_list()) {
        Some((left, right)) => left.iter().zip(right).find(|(left, right)| left != right)?,
        None => (left, right),
    };
    Some([left.as_real()?, right.as_real()?])
}

/// A value above `limit` if it `rises`, and otherwise below it: just so, or well so.
fn beyond(limit: f64, rises: bool, quantity: Quantity, random: &mut Random) -> f64 {
    let size = limit.abs();
    let steps = match quantity {
        Quantity::Real if limit == 0.0 => [1.0, 0.25, 1e-3, 1e-6],
        Quantity::Real => [size / 64.0, size / 2.0, size * 0.9, size * 9.0],
        _ => [1.0, 1.0, random.random_range(2..=17).into(), (size * random.random::<f64>()).ceil().max(1.0)],
    };
    let step = steps[random.random_range(0..steps.len())];
    if rises { limit + step } else { limit - step }
}
