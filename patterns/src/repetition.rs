//! Rules for any number of siblings or operands.
//!
//! Such a rule is written for one *member*. Its `each` line names what differs from member to member, and the
//! rest is shared. Siblings are matched one at a time, and then grouped by what they share.

use std::collections::hash_map::Entry;

use egg::Id;
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};
use tensmith_ir::Arrange;
use tensmith_ir::text::SourceSpan;

use crate::{AttributePattern, Binding, Forms, Match, Part, Pattern, Rule};

/// What repeats in a rule.
#[derive(Clone, Debug)]
pub(crate) struct Repetition {
    /// For each variable, whether every member has its own.
    pub is_own: Vec<bool>,
    /// The call whose operands the members are. Without one, they are sibling roots.
    pub operands_of: Option<SourceSpan>,
}

/// How often one family is offered as it grows. Other rules can add a member in every round.
const MOST_OFFERS: usize = 4;

/// The siblings that have matched a rule so far, by what they share.
#[derive(Default)]
pub struct Siblings(IndexMap<Vec<Binding>, Family, FxBuildHasher>);

#[derive(Default)]
struct Family {
    members: Vec<Match>,
    /// Where the member with each root is.
    positions: FxHashMap<Id, usize>,
    has_grown: bool,
    offers: usize,
}

impl Siblings {
    /// Adds the match of one member. Merged values would be merged again without end, so only those of the
    /// program count.
    pub fn add(&mut self, rule: &Rule, forms: &Forms<'_>, member: Match) {
        let root = forms.find(member.roots()[0].0);
        if forms.values(root).is_empty() {
            return;
        }
        let shared = (0..rule.variables.len()).filter(|&variable| !rule.is_own(variable));
        let mut key: Vec<Binding> = shared.map(|variable| member.binding(variable).clone()).collect();
        key.extend(rule.agreements(forms, &member));
        let family = self.0.entry(key).or_default();
        if let Entry::Vacant(entry) = family.positions.entry(root) {
            entry.insert(family.members.len());
            family.members.push(member);
            family.has_grown = true;
        }
    }

    /// One match for each family of two or more that has grown since the last call, in the program's order.
    pub fn take_grown(&mut self, forms: &Forms<'_>) -> Vec<Match> {
        let mut matches = Vec::new();
        for family in self.0.values_mut() {
            if std::mem::take(&mut family.has_grown)
                && family.members.len() > 1
                && family.offers < MOST_OFFERS
            {
                family.offers += 1;
                let mut members = family.members.clone();
                members.arrange_by_key(|member| forms.values(member.roots()[0].0).first().copied());
                matches.push(Match::of_siblings(members));
            }
        }
        matches
    }
}

impl Rule {
    /// Whether it replaces several values together.
    pub fn merges_siblings(&self) -> bool {
        self.roots.len() > 1 || self.repeats_root()
    }

    /// Whether a search finds one member, for [`Siblings`] to group.
    pub fn repeats_root(&self) -> bool {
        self.repetition.as_ref().is_some_and(|repetition| repetition.operands_of.is_none())
    }

    /// What searches found, with siblings grouped.
    pub fn grouped(&self, forms: &Forms<'_>, matches: Vec<Match>) -> Vec<Match> {
        if !self.repeats_root() {
            return matches;
        }
        let mut siblings = Siblings::default();
        matches.into_iter().for_each(|member| siblings.add(self, forms, member));
        siblings.take_grown(forms)
    }

    pub(crate) fn is_own(&self, variable: usize) -> bool {
        self.repetition.as_ref().is_some_and(|repetition| repetition.is_own[variable])
    }

    /// The rule with its patterns written out for `count` members, to make programs from. There is none if
    /// nothing repeats.
    pub(crate) fn unrolled(&self, count: usize) -> Option<Rule> {
        let repetition = self.repetition.as_ref()?;
        let mut variables = self.variables.clone();
        let mut copies = Vec::new();
        for member in 0..count {
            let mut renamed: Vec<usize> = (0..self.variables.len()).collect();
            for (variable, own) in self.variables.iter().enumerate() {
                if member > 0 && repetition.is_own[variable] {
                    renamed[variable] = variables.len();
                    variables.push(own.clone());
                }
            }
            copies.push(Copy { renamed, shift: member * self.source.len() });
        }
        let roots = match repetition.operands_of {
            None => copies.iter().map(|copy| copy.of(&self.roots[0])).collect(),
            Some(call) => self.roots.iter().map(|root| with_operands(root, call, &copies)).collect(),
        };
        // Choices are keyed by the place in the text, so each member gets a text of its own.
        Some(Rule {
            variables,
            roots,
            repetition: None,
            source: self.source.repeat(count).into(),
            ..self.clone()
        })
    }
}

/// How a pattern changes for one member.
struct Copy {
    renamed: Vec<usize>,
    shift: usize,
}

impl Copy {
    fn of(&self, pattern: &Pattern) -> Pattern {
        let all = |patterns: &[Pattern]| patterns.iter().map(|inner| self.of(inner)).collect();
        let part = match &pattern.part {
            Part::Tensor(variable) => Part::Tensor(self.renamed[*variable]),
            Part::Number(variable) => Part::Number(self.renamed[*variable]),
            Part::Optional(variable) => Part::Optional(self.renamed[*variable]),
            Part::Named(variable, inner) => Part::Named(self.renamed[*variable], Box::new(self.of(inner))),
            Part::Either(alternatives) => Part::Either(all(alternatives)),
            Part::Call(function, operands, attributes) => {
                Part::Call(function, all(operands), attributes.iter().map(|x| self.attribute(x)).collect())
            }
            Part::Any | Part::Literal(_) => pattern.part.clone(),
        };
        let SourceSpan { start, end, .. } = pattern.span;
        Pattern {
            part,
            span: SourceSpan { start: start + self.shift, end: end + self.shift, ..pattern.span },
        }
    }

    fn attribute(&self, attribute: &AttributePattern) -> AttributePattern {
        match attribute {
            AttributePattern::Variable(variable) => AttributePattern::Variable(self.renamed[*variable]),
            AttributePattern::List(items) => {
                AttributePattern::List(items.iter().map(|x| self.attribute(x)).collect())
            }
            _ => attribute.clone(),
        }
    }
}

/// `pattern` with one operand for each of `copies` in the call at `call`.
fn with_operands(pattern: &Pattern, call: SourceSpan, copies: &[Copy]) -> Pattern {
    let all =
        |patterns: &[Pattern]| patterns.iter().map(|inner| with_operands(inner, call, copies)).collect();
    let part = match &pattern.part {
        Part::Call(function, operands, attributes) if pattern.span == call => Part::Call(
            function,
            copies.iter().map(|copy| copy.of(&operands[0])).collect(),
            attributes.clone(),
        ),
        Part::Call(function, operands, attributes) => Part::Call(function, all(operands), attributes.clone()),
        Part::Named(variable, inner) => Part::Named(*variable, Box::new(with_operands(inner, call, copies))),
        Part::Either(alternatives) => Part::Either(all(alternatives)),
        other => other.clone(),
    };
    Pattern { part, span: pattern.span }
}
