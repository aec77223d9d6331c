//! A rule's `when` as a formula, and what the search has to make of it: pass it, pass it by one arm, or fail one item.

use std::sync::Arc;

use tensmith_ir::registry::Datum;

use super::choices::{Choices, Topic};
use crate::{Clause, Condition, Part, Pattern, Rule};

/// What one guard or comparison said of a match.
#[derive(Clone)]
pub(crate) struct Testimony {
    /// `None` if it cannot tell.
    pub holds: Option<bool>,
    /// The two sides of a comparison.
    pub sides: Option<[Datum; 2]>,
}

/// A condition with every `not` pushed inward.
#[derive(Clone)]
enum Formula {
    Atom(Want),
    All(Vec<Formula>),
    Any(Vec<(Arc<str>, Formula)>),
}

/// A guard or a comparison, by its position, and what it has to say.
#[derive(Clone, Copy)]
pub(super) struct Want {
    pub atom: usize,
    pub holds: bool,
}

/// What a program must be like.
#[derive(Clone)]
pub(super) struct Goal {
    formula: Formula,
    /// The alternative of an `either` that it must be built from.
    pub alternative: Option<(Topic, usize)>,
}

/// One side of an `or`, or one alternative of an `either`.
pub(super) struct Arm {
    pub text: Arc<str>,
    pub goal: Goal,
    /// The same, with the other sides failing.
    pub alone: Goal,
}

/// The conditions of one rule.
pub(super) struct Conditions<'r> {
    rule: &'r Rule,
    /// Every guard and comparison.
    pub atoms: Vec<&'r Clause>,
    /// For each item of `when`, that it holds and that it fails.
    items: Vec<[Formula; 2]>,
}

impl<'r> Conditions<'r> {
    pub fn new(rule: &'r Rule) -> Conditions<'r> {
        let mut conditions = Conditions { rule, atoms: Vec::new(), items: Vec::new() };
        for clause in &rule.guards {
            let item = [true, false].map(|holds| conditions.formula(clause, holds));
            conditions.items.push(item);
        }
        conditions
    }

    fn formula(&mut self, clause: &'r Clause, holds: bool) -> Formula {
        match (&clause.condition, holds) {
            (Condition::Not(inner), _) => self.formula(inner, !holds),
            (Condition::And(pair), true) | (Condition::Or(pair), false) => {
                Formula::All(pair.iter().map(|inner| self.formula(inner, holds)).collect())
            }
            (Condition::Or(pair), true) | (Condition::And(pair), false) => {
                let mut sides = Vec::new();
                for inner in pair.iter() {
                    let text =
                        if holds { inner.text.clone() } else { format!("not ({})", inner.text).into() };
                    match self.formula(inner, holds) {
                        Formula::Any(nested) => sides.extend(nested),
                        side => sides.push((text, side)),
                    }
                }
                Formula::Any(sides)
            }
            _ => {
                let known = self.atoms.iter().position(|&atom| std::ptr::eq(atom, clause));
                let atom = known.unwrap_or(self.atoms.len());
                self.atoms.extend(known.is_none().then_some(clause));
                Formula::Atom(Want { atom, holds })
            }
        }
    }

    /// That the rule fires.
    pub fn firing(&self) -> Goal {
        self.firing_with(Vec::new())
    }

    fn firing_with(&self, mut formulas: Vec<Formula>) -> Goal {
        formulas.extend(self.items.iter().map(|[holds, _]| holds.clone()));
        Goal { formula: Formula::All(formulas), alternative: None }
    }

    /// That this item of `when` alone stands in the way.
    pub fn refusal(&self, item: usize) -> Goal {
        let formulas = self.items.iter().enumerate().map(|(at, pair)| pair[usize::from(at == item)].clone());
        Goal { formula: Formula::All(formulas.collect()), alternative: None }
    }

    pub fn arms(&self) -> Vec<Arm> {
        let mut arms = Vec::new();
        self.items.iter().for_each(|[holds, _]| self.add_sides(holds, &[], &mut arms));
        self.rule.roots.iter().for_each(|root| self.add_alternatives(root, &mut arms));
        arms
    }

    /// `path` is the sides that `formula` lies within.
    fn add_sides(&self, formula: &Formula, path: &[Formula], arms: &mut Vec<Arm>) {
        match formula {
            Formula::Atom(_) => {}
            Formula::All(parts) => parts.iter().for_each(|part| self.add_sides(part, path, arms)),
            Formula::Any(sides) => {
                for (position, (text, side)) in sides.iter().enumerate() {
                    let path = [path, std::slice::from_ref(side)].concat();
                    let others = sides.iter().enumerate().filter(|&(other, _)| other != position);
                    let alone = others.map(|(_, (_, other))| other.negated()).chain(path.clone()).collect();
                    let (goal, alone) = (self.firing_with(path.clone()), self.firing_with(alone));
                    arms.push(Arm { text: text.clone(), goal, alone });
                    self.add_sides(side, &path, arms);
                }
            }
        }
    }

    fn add_alternatives(&self, pattern: &Pattern, arms: &mut Vec<Arm>) {
        if let Part::Either(alternatives) = &pattern.part {
            for (option, inner) in alternatives.iter().enumerate() {
                let alternative = Some((Topic::new(pattern.span, "either"), option));
                if arms.iter().all(|arm| arm.goal.alternative != alternative) {
                    let words: Vec<&str> = self.rule.spelling(inner.span).split_whitespace().collect();
                    let goal = Goal { alternative, ..self.firing() };
                    arms.push(Arm { text: words.join(" ").into(), alone: goal.clone(), goal });
                }
            }
        }
        pattern.children().iter().for_each(|child| self.add_alternatives(child, arms));
    }
}

impl Formula {
    fn negated(&self) -> Formula {
        match self {
            Formula::Atom(want) => Formula::Atom(Want { holds: !want.holds, ..*want }),
            Formula::All(parts) => {
                Formula::Any(parts.iter().map(|part| ("".into(), part.negated())).collect())
            }
            Formula::Any(sides) => Formula::All(sides.iter().map(|(_, side)| side.negated()).collect()),
        }
    }

    /// The fewest atoms that have to change.
    fn distance(&self, testimonies: &[Testimony]) -> usize {
        match self {
            Formula::Atom(want) => usize::from(testimonies[want.atom].holds != Some(want.holds)),
            Formula::All(parts) => parts.iter().map(|part| part.distance(testimonies)).sum(),
            Formula::Any(sides) => {
                sides.iter().map(|(_, side)| side.distance(testimonies)).min().unwrap_or(0)
            }
        }
    }

    fn unmet(&self, testimonies: &[Testimony]) -> Vec<Want> {
        match self {
            _ if self.distance(testimonies) == 0 => Vec::new(),
            Formula::Atom(want) => vec![*want],
            Formula::All(parts) => parts.iter().flat_map(|part| part.unmet(testimonies)).collect(),
            Formula::Any(sides) => sides.iter().flat_map(|(_, side)| side.unmet(testimonies)).collect(),
        }
    }
}

impl Goal {
    /// How many things have to change for a match to meet it.
    pub fn distance(&self, testimonies: &[Testimony], choices: &Choices) -> usize {
        let is_other = self.alternative.is_some_and(|(topic, option)| choices.option(topic) != Some(option));
        self.formula.distance(testimonies) + usize::from(is_other)
    }

    /// The atoms whose change would bring a match nearer.
    pub fn unmet(&self, testimonies: &[Testimony]) -> Vec<Want> {
        self.formula.unmet(testimonies)
    }
}
