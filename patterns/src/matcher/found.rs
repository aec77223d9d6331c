//! What a search gives: the ways in which a pattern matches, or where it broke off.

use egg::Id;
use tensmith_ir::registry::Datum;
use tensmith_ir::text::SourceSpan;
use tensmith_ir::{Arrange, Op};

use crate::rule::VariableKind;
use crate::{Form, Forms, Rule};

/// What a variable stands for in a match.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Binding {
    /// A tensor.
    Value(Id),
    /// An attribute or a number. An optional mask that is not there is [`Datum::Absent`].
    Datum(Datum),
    /// An optional term or factor that is not there: the number that changes nothing, in the type of this class.
    Neutral(Id, Datum),
}

/// One way in which a pattern matches.
#[derive(Clone, Debug)]
pub struct Match {
    pub(super) roots: Vec<(Id, Form)>,
    pub(super) bindings: Vec<Binding>,
    /// The bindings of each member after the first, in a rule with `each`.
    pub(super) others: Vec<Vec<Binding>>,
    pub(super) forms: Vec<Form>,
}

/// All that a replacement depends on.
#[derive(PartialEq, Eq, Hash)]
pub struct Signature(Vec<u32>, Vec<Option<Datum>>);

/// Where a pattern broke off.
pub struct Miss<'a> {
    /// How many of its calls had matched.
    pub matched: usize,
    pub(super) rule: &'a Rule,
    pub(super) wanted: SourceSpan,
    pub(super) found: Id,
    pub(super) attribute: Option<(&'static str, Datum)>,
}

impl Match {
    /// A match of one form, for a replacement that no pattern describes.
    pub fn of_form(class: Id, form: Form) -> Match {
        Match {
            roots: vec![(class, form.clone())],
            bindings: Vec::new(),
            others: Vec::new(),
            forms: vec![form],
        }
    }

    /// One match of all the `members`, of which there is at least one.
    pub(crate) fn of_siblings(mut members: Vec<Match>) -> Match {
        let mut all = members.remove(0);
        for member in members {
            all.roots.extend(member.roots);
            all.forms.extend(member.forms);
            all.others.push(member.bindings);
        }
        all
    }

    /// The classes to replace, each with its form that matched.
    pub fn roots(&self) -> &[(Id, Form)] {
        &self.roots
    }

    /// Every form that a call of the pattern matched, the first root's first.
    pub fn forms(&self) -> &[Form] {
        &self.forms
    }

    /// What the variable at this position stands for, in the first member.
    pub fn binding(&self, variable: usize) -> &Binding {
        &self.bindings[variable]
    }

    /// The bindings of each member. A rule without `each` has one.
    pub(crate) fn members(&self) -> impl Iterator<Item = &[Binding]> {
        [&self.bindings].into_iter().chain(&self.others).map(Vec::as_slice)
    }

    /// The tensors among the bindings, in order.
    pub fn tensors(&self) -> impl Iterator<Item = Id> {
        self.members()
            .flatten()
            .filter_map(|x| if let Binding::Value(class) = x { Some(*class) } else { None })
    }

    /// The types of the roots and the tensors, and the other bindings. The layers of a model repeat them.
    pub fn signature(&self, forms: &Forms<'_>) -> Signature {
        let mut types: Vec<u32> = self.roots.iter().map(|&(root, _)| forms.type_number(root)).collect();
        let mut data = Vec::new();
        for binding in self.members().flatten() {
            let (class, datum) = match binding {
                Binding::Value(class) => (Some(class), None),
                Binding::Datum(datum) => (None, Some(datum)),
                Binding::Neutral(class, number) => (Some(class), Some(number)),
            };
            types.extend(class.map(|&class| forms.type_number(class)));
            data.push(datum.cloned());
        }
        Signature(types, data)
    }

    /// What matches of one rule share if one of them is enough: the root and the bindings, or the set of roots
    /// where there are several.
    pub fn key(&self, rule: &Rule, forms: &Forms<'_>) -> Vec<Binding> {
        let mut classes: Vec<Id> = self.roots.iter().map(|&(root, _)| root).collect();
        classes.arrange();
        let mut rest = Vec::new();
        if classes.len() == 1 && self.bindings.iter().any(|binding| matches!(binding, Binding::Neutral(..))) {
            // A term can fill any of several optional places, or be folded into a weight. Each way leaves the
            // same work, so only the operands that vary count.
            for (variable, binding) in rule.variables.iter().zip(&self.bindings) {
                if let (VariableKind::Tensor, Binding::Value(class)) = (variable.kind, binding) {
                    classes.extend((!forms.is_constant(*class)).then_some(*class));
                }
            }
            classes[1..].arrange();
            let runs = self.bindings.iter().filter(|x| matches!(x, Binding::Datum(Datum::Run(_))));
            rest.extend(runs.cloned());
        } else if classes.len() == 1 {
            rest.clone_from(&self.bindings);
        }
        classes.into_iter().map(Binding::Value).chain(rest).collect()
    }
}

impl Miss<'_> {
    /// What the pattern wanted, and what was there.
    pub fn describe(&self, forms: &Forms<'_>) -> String {
        let wanted = self.rule.spelling(self.wanted).split_whitespace().collect::<Vec<_>>().join(" ");
        let given = forms.values(self.found).first().map(|&value| &forms.graph()[value]);
        let op = given.map_or(forms.op(&forms.of(self.found)[0]), |node| &node.op);
        let place = match (op, given) {
            (Op::Input(input), _) => format!(" `{}`", input.name),
            (_, Some(node)) => format!(" `{}`", node.origins.first()),
            _ => String::new(),
        };
        match (&self.attribute, forms.splat(self.found)) {
            (Some((name, value)), _) => format!(
                "wanted `{wanted}`, but `{name}` is {value} at{}",
                if place.is_empty() { " that node" } else { &place }
            ),
            (_, Some(number)) => format!("wanted `{wanted}`, but found the number {number}"),
            _ => format!("wanted `{wanted}`, but found {}{place}", op.name()),
        }
    }
}
