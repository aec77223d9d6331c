//! Evaluates a replacement for the members of a match, with `each`, `sum_each` and `sum_before`.
//!
//! Invariant: what does not differ between members is built once, so the work grows as their number.

use rustc_hash::FxHashMap;
use tensmith_ir::Builder;
use tensmith_ir::registry::{Datum, Item};
use tensmith_ir::text::{Argument, Diagnostic, Form, Name, OVER_MEMBERS, Scope, Syntax};

use crate::Rule;

/// One scope for each member. A rule without `each` has one member.
pub(crate) struct Members<'g> {
    g: &'g Builder,
    pub scopes: Vec<Scope<'g>>,
    /// The names whose values differ between members.
    own: Vec<String>,
    /// For each call over the members, by where it starts: the values, or the running sums from none to all.
    ranged: FxHashMap<usize, Vec<Item<'g>>>,
}

impl<'g> Members<'g> {
    pub fn new(g: &'g Builder, rule: &Rule, scopes: Vec<Scope<'g>>) -> Members<'g> {
        let own = rule.variables.iter().enumerate().filter(|&(variable, _)| rule.is_own(variable));
        Members { g, scopes, own: own.map(|(_, x)| x.name.clone()).collect(), ranged: FxHashMap::default() }
    }

    /// Gives `name` the value of `syntax` in every scope.
    pub fn define(&mut self, name: &str, syntax: &Syntax) -> Result<(), Diagnostic> {
        let differs = self.differs(syntax);
        let first = self.item(0, syntax)?;
        for member in 0..self.scopes.len() {
            let item = if differs && member > 0 { self.item(member, syntax)? } else { first.clone() };
            insert(&mut self.scopes[member], name.to_owned(), item);
        }
        self.own.extend(differs.then(|| name.to_owned()));
        Ok(())
    }

    /// `syntax` with each call over the members replaced by names, which get their values in the member's scope.
    pub fn resolved(&mut self, member: usize, syntax: &Syntax) -> Result<Syntax, Diagnostic> {
        let form = match &syntax.form {
            Form::Call(name, arguments) if OVER_MEMBERS.contains(&&*name.text) => {
                let position = match &*name.text {
                    "sum_before" => member,
                    "sum_each" => self.scopes.len(),
                    _ => {
                        return Err(name
                            .span
                            .error("`each` stands for several operands, as those of `concat`"));
                    }
                };
                return self.named(member, name, &arguments[0].value, position);
            }
            Form::Call(name, arguments) => {
                let mut spread = Vec::with_capacity(arguments.len());
                for Argument { name, value } in arguments {
                    let Some((each, operand)) = as_each(value).filter(|_| name.is_none()) else {
                        spread.push(Argument { name: name.clone(), value: self.resolved(member, value)? });
                        continue;
                    };
                    for position in 0..self.scopes.len() {
                        spread.push(Argument {
                            name: None,
                            value: self.named(member, each, operand, position)?,
                        });
                    }
                }
                Form::Call(name.clone(), spread)
            }
            Form::List(items) => {
                Form::List(items.iter().map(|item| self.resolved(member, item)).collect::<Result<_, _>>()?)
            }
            other => other.clone(),
        };
        Ok(Syntax { form, span: syntax.span })
    }

    fn item(&mut self, member: usize, syntax: &Syntax) -> Result<Item<'g>, Diagnostic> {
        let resolved = self.resolved(member, syntax)?;
        self.scopes[member].item(&resolved)
    }

    /// Whether the value of `syntax` depends on the member.
    pub fn differs(&self, syntax: &Syntax) -> bool {
        match &syntax.form {
            Form::Name(name) => self.own.contains(name),
            Form::Call(name, _) if OVER_MEMBERS.contains(&&*name.text) => name.text == "sum_before",
            _ => syntax.children().into_iter().any(|child| self.differs(child)),
        }
    }

    /// A name in the member's scope for one of the values of `call(operand)`.
    fn named(
        &mut self,
        member: usize,
        call: &Name,
        operand: &Syntax,
        position: usize,
    ) -> Result<Syntax, Diagnostic> {
        if !self.ranged.contains_key(&call.span.start) {
            let items = (0..self.scopes.len()).map(|other| self.item(other, operand));
            let items = items.collect::<Result<Vec<_>, _>>()?;
            let values = if call.text == "each" { items } else { self.running_sums(call, items)? };
            self.ranged.insert(call.span.start, values);
        }
        // No name in a rule's text has a line break.
        let name = format!("{}\n{position}", call.span.start);
        insert(&mut self.scopes[member], name.clone(), self.ranged[&call.span.start][position].clone());
        Ok(Syntax { form: Form::Name(name), span: operand.span })
    }

    fn running_sums(&self, call: &Name, terms: Vec<Item<'g>>) -> Result<Vec<Item<'g>>, Diagnostic> {
        let mistake = |cause: &str| call.span.error(format!("`{}` cannot add these: {cause}", call.text));
        let mut sums = vec![Item::Datum(Datum::Integer(0))];
        for term in terms {
            sums.push(match (&sums[1..].last(), term) {
                (None, first) => first,
                (Some(Item::Tensor(sum)), Item::Tensor(term)) => Item::Tensor(*sum + term),
                (Some(Item::Datum(sum)), Item::Datum(term)) => {
                    let sum = Datum::fold_sizes("add", &[sum.clone(), term]);
                    Item::Datum(sum.ok_or_else(|| mistake("they are neither sizes nor tensors"))?)
                }
                _ => return Err(mistake("only some are tensors")),
            });
        }
        self.g.take_error().map_or(Ok(sums), |error| Err(mistake(error.cause())))
    }
}

/// The name and the operand of `each(operand)`.
pub(crate) fn as_each(syntax: &Syntax) -> Option<(&Name, &Syntax)> {
    match &syntax.form {
        Form::Call(name, arguments) if name.text == "each" && arguments.len() == 1 => {
            Some((name, &arguments[0].value))
        }
        _ => None,
    }
}

fn insert<'g>(scope: &mut Scope<'g>, name: String, item: Item<'g>) {
    match item {
        Item::Tensor(tensor) => _ = scope.tensors.insert(name, tensor),
        Item::Datum(datum) => _ = scope.data.insert(name, datum),
    }
}
