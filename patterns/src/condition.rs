//! The `when` of a rule: guards and comparisons, joined by `and`, `or` and `not`.
//!
//! Invariant: a condition is true, false or unknown, and `not` of unknown is unknown. Only true admits.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;

use tensmith_ir::registry::{Datum, Item};
use tensmith_ir::text::{Diagnostic, Form, Name, Scope, SourceSpan, Syntax};
use tensmith_ir::{Answer, Builder, Refusal};

use crate::check::Testimony;
use crate::guards::{Arguments, Guard, Parameter, Setting};
use crate::parse::check_names;
use crate::{Binding, Forms, Match, Rule, Variable, VariableKind};

/// One item of `when`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Clause {
    /// As the rule spells it.
    pub text: Arc<str>,
    /// What it tests.
    pub condition: Condition,
    span: SourceSpan,
    over: Over,
}

/// How a condition ranges over the members of a match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Over {
    Every,
    /// `any(condition)`.
    Any,
    /// `same(value)`, whose condition compares the value with itself.
    Same,
}

/// The kinds of condition.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Condition {
    Guard(Guard, Vec<Syntax>),
    /// The name is `eq`, `ne`, `lt`, `le`, `gt` or `ge`.
    Compare(Name, Syntax, Syntax),
    /// A flag that the pattern bound.
    Flag(usize),
    And(Box<[Clause; 2]>),
    Or(Box<[Clause; 2]>),
    Not(Box<Clause>),
}

impl Clause {
    pub(crate) fn resolve(
        syntax: &Syntax,
        source: &str,
        variables: &[Variable],
        guards: &[Guard],
    ) -> Result<Clause, Diagnostic> {
        let inner = |syntax: &Syntax| match Clause::resolve(syntax, source, variables, guards)? {
            clause @ Clause { over: Over::Every, .. } => Ok(clause),
            _ => Err(syntax.span.error("`any` and `same` must be whole items of `when`")),
        };
        let names: Vec<String> = variables.iter().map(|variable| variable.name.clone()).collect();
        let position = |name: &str| names.iter().position(|known| known == name);
        let is_tensor = |syntax: &Syntax| {
            let variable = syntax.as_name().and_then(position);
            variable
                .is_some_and(|at| matches!(variables[at].kind, VariableKind::Tensor | VariableKind::Interior))
        };
        let datum = |syntax: &Syntax| {
            let help = "match it as `const(c)`, or ask for its `dtype`, `rank`, `shape` or `dim`";
            check_names(syntax, &names)?;
            if is_tensor(syntax) {
                Err(syntax.span.error("a tensor's value is not known here").with_help(help))
            } else {
                Ok(syntax.clone())
            }
        };
        let name = match &syntax.form {
            Form::Name(name) => Name { text: name.clone(), span: syntax.span },
            Form::Call(name, arguments) if arguments.iter().all(|argument| argument.name.is_none()) => {
                name.clone()
            }
            _ => return Err(syntax.span.error("expected a guard or a comparison")),
        };
        let is_flag = |&at: &usize| {
            variables[at].kind == VariableKind::Attribute(tensmith_ir::registry::AttributeKind::Flag)
        };
        let is_guard = guards.iter().any(|guard| guard.name() == name.text);
        let mut over = Over::Every;
        let condition = match (name.text.as_str(), &syntax.children()[..]) {
            ("any", [a]) if !is_guard => {
                over = Over::Any;
                inner(a)?.condition
            }
            ("same", [a]) if !is_guard => {
                over = Over::Same;
                Condition::Compare(Name { text: "eq".into(), ..name }, datum(a)?, datum(a)?)
            }
            ("and", [a, b]) => Condition::And(Box::new([inner(a)?, inner(b)?])),
            ("or", [a, b]) => Condition::Or(Box::new([inner(a)?, inner(b)?])),
            ("not", [a]) => Condition::Not(Box::new(inner(a)?)),
            ("eq" | "ne" | "lt" | "le" | "gt" | "ge", [a, b]) => {
                Condition::Compare(name, datum(a)?, datum(b)?)
            }
            (flag, []) if let Some(variable) = position(flag).filter(is_flag) => Condition::Flag(variable),
            (_, arguments) => {
                let unknown = || name.span.unknown("guard", &name.text, guards.iter().map(Guard::name));
                let guard = guards.iter().find(|guard| guard.name() == name.text).ok_or_else(unknown)?;
                if arguments.len() != guard.parameters().len() {
                    let error = syntax.span.error(format!("wrong number of arguments for `{}`", name.text));
                    return Err(error.with_help(format!("call it as `{}`", guard.signature())));
                }
                let argument = |(&argument, parameter): (&&Syntax, &Parameter)| match parameter {
                    Parameter::Number | Parameter::Attribute => datum(argument),
                    Parameter::Value if is_tensor(argument) => Ok(argument.clone()),
                    Parameter::Value => {
                        check_names(argument, &names)?;
                        Err(argument.span.error("expected the name of a tensor that the pattern binds"))
                    }
                };
                Condition::Guard(
                    guard.clone(),
                    arguments.iter().zip(guard.parameters()).map(argument).collect::<Result<_, _>>()?,
                )
            }
        };
        let words: Vec<&str> = source[syntax.span.start..syntax.span.end].split_whitespace().collect();
        Ok(Clause { text: words.join(" ").into(), condition, span: syntax.span, over })
    }

    /// Its place in the rule's text.
    pub fn span(&self) -> SourceSpan {
        self.span
    }
}

enum Verdict {
    Holds,
    Fails(Refusal),
    Unknown(Refusal),
}

struct Judge<'a> {
    rule: &'a Rule,
    forms: &'a Forms<'a>,
    bindings: &'a [Binding],
    setting: Setting<'a>,
    g: &'a Builder,
    /// Made only when an argument is more than a name or a literal.
    scope: OnceCell<Scope<'a>>,
}

impl Rule {
    /// Tests the guards on a match, except those at the positions in `dropped`. The error is the
    /// position of the first that refuses, with its reason.
    pub fn admit(
        &self,
        forms: &Forms<'_>,
        found: &Match,
        setting: Setting<'_>,
        dropped: &[usize],
    ) -> Result<(), (usize, Refusal)> {
        let g = Builder::new();
        let judge = |bindings| Judge { rule: self, forms, bindings, setting, g: &g, scope: OnceCell::new() };
        let judges: Vec<Judge<'_>> = found.members().map(judge).collect();
        let mut kept = self.guards.iter().enumerate().filter(|(position, _)| !dropped.contains(position));
        forms.assumptions.tentatively(|| {
            kept.try_for_each(|(position, clause)| {
                let mut verdicts = judges.iter().map(|judge| match judge.verdict(clause) {
                    Verdict::Holds => Ok(()),
                    Verdict::Fails(refusal) | Verdict::Unknown(refusal) => Err(refusal),
                });
                let verdict = match (clause.over, &clause.condition) {
                    // One sibling is judged before the others are known.
                    (Over::Any, _) if self.repeats_root() && judges.len() == 1 => Ok(()),
                    (Over::Any, _) => verdicts.reduce(Result::or).unwrap_or(Ok(())),
                    (Over::Same, Condition::Compare(_, value, _)) => agree(&judges, value),
                    _ => verdicts.try_for_each(|verdict| verdict),
                };
                verdict.map_err(|refusal| (position, refusal))
            })
        })
    }

    /// What each of `clauses` says of a match, for the checker to steer by.
    pub(crate) fn examine(
        &self,
        forms: &Forms<'_>,
        found: &Match,
        setting: Setting<'_>,
        clauses: &[&Clause],
    ) -> Vec<Testimony> {
        let bindings = found.members().next().unwrap_or_default();
        let judge =
            Judge { rule: self, forms, bindings, setting, g: &Builder::new(), scope: OnceCell::new() };
        let datum = |syntax: &Syntax| {
            if let Ok(Binding::Datum(datum)) = judge.binding(syntax) { Some(datum) } else { None }
        };
        let testimony = |clause: &&Clause| {
            let holds = match judge.verdict(clause) {
                Verdict::Holds => Some(true),
                Verdict::Fails(_) => Some(false),
                Verdict::Unknown(_) => None,
            };
            let Condition::Compare(_, a, b) = &clause.condition else {
                return Testimony { holds, sides: None };
            };
            Testimony { holds, sides: datum(a).zip(datum(b)).map(Into::into) }
        };
        clauses.iter().map(testimony).collect()
    }

    /// The values that a member must share with its siblings, by the `same` items of `when`.
    pub(crate) fn agreements(&self, forms: &Forms<'_>, member: &Match) -> Vec<Binding> {
        let g = Builder::new();
        let bindings = member.members().next().unwrap_or_default();
        let judge =
            Judge { rule: self, forms, bindings, setting: Setting::CPU, g: &g, scope: OnceCell::new() };
        let value = |clause: &Clause| match (clause.over, &clause.condition) {
            (Over::Same, Condition::Compare(_, value, _)) => judge.binding(value).ok(),
            _ => None,
        };
        self.guards.iter().filter_map(value).collect()
    }
}

fn agree(judges: &[Judge<'_>], value: &Syntax) -> Result<(), Refusal> {
    let first = judges[0].binding(value)?;
    for judge in &judges[1..] {
        if judge.binding(value)? != first {
            return Err(Refusal::new(format!("`{}` differs", judge.rule.spelling(value.span))));
        }
    }
    Ok(())
}

impl Judge<'_> {
    fn verdict(&self, clause: &Clause) -> Verdict {
        use Verdict::{Fails, Holds, Unknown};
        match &clause.condition {
            Condition::Guard(guard, arguments) => self.guard(guard, arguments).unwrap_or_else(Unknown),
            Condition::Compare(relation, a, b) => self.compare(&relation.text, a, b).unwrap_or_else(Unknown),
            Condition::Flag(variable) => match &self.bindings[*variable] {
                Binding::Datum(Datum::Bool(true)) => Holds,
                _ => Fails(Refusal::new(format!("`{}` is false", clause.text))),
            },
            Condition::And(pair) => match self.verdict(&pair[0]) {
                Fails(refusal) => Fails(refusal),
                first => match (first, self.verdict(&pair[1])) {
                    (Unknown(refusal), Holds) => Unknown(refusal),
                    (_, second) => second,
                },
            },
            Condition::Or(pair) => match self.verdict(&pair[0]) {
                Holds => Holds,
                first => match (first, self.verdict(&pair[1])) {
                    (Holds, _) | (_, Holds) => Holds,
                    (Fails(a), Fails(b)) => Fails(Refusal::new(format!("{a}, and {b}"))),
                    (Fails(a) | Unknown(a), Fails(b) | Unknown(b)) => {
                        Unknown(Refusal::new(format!("{a}, and {b}")))
                    }
                },
            },
            Condition::Not(inner) => match self.verdict(inner) {
                Holds => Fails(Refusal::new(format!("`{}` holds", inner.text))),
                Fails(_) => Holds,
                Unknown(refusal) => Unknown(refusal),
            },
        }
    }

    fn guard(&self, guard: &Guard, arguments: &[Syntax]) -> Result<Verdict, Refusal> {
        let given =
            arguments.iter().map(|syntax| Ok((self.rule.spelling(syntax.span), self.binding(syntax)?)));
        let given: Vec<(&str, Binding)> = given.collect::<Result<_, Refusal>>()?;
        // A term that is not there stands in no rule's way.
        if given.iter().any(|(_, binding)| matches!(binding, Binding::Neutral(..))) {
            return Ok(Verdict::Holds);
        }
        let arguments = Arguments {
            setting: self.setting,
            forms: self.forms,
            given: &given,
            is_unknown: Cell::new(false),
        };
        match (guard.test)(&arguments) {
            Ok(()) => Ok(Verdict::Holds),
            Err(refusal) if arguments.is_unknown.get() => Err(refusal),
            Err(refusal) => Ok(Verdict::Fails(refusal)),
        }
    }

    fn compare(&self, relation: &str, left: &Syntax, right: &Syntax) -> Result<Verdict, Refusal> {
        let (Binding::Datum(a), Binding::Datum(b)) = (self.binding(left)?, self.binding(right)?) else {
            return Err(Refusal::new("a tensor's value is not known here"));
        };
        let answer = self.forms.assumptions.answer(|narrow| {
            let narrowed = |datum: &Datum| {
                if let Datum::Size(size) = datum { narrow(*size).into() } else { datum.clone() }
            };
            let (a, b) = (narrowed(&a), narrowed(&b));
            match relation {
                "eq" => equals(&a, &b),
                "ne" => negated(equals(&a, &b)),
                "lt" => less(&a, &b),
                "le" => at_most(&a, &b),
                "gt" => less(&b, &a),
                _ => at_most(&b, &a),
            }
        });
        let seen = || {
            let sides = [(left, &a), (right, &b)]
                .into_iter()
                .filter(|(side, _)| !matches!(side.form, Form::Integer(_) | Form::Float(_)));
            sides
                .map(|(side, value)| format!("`{}` is {value}", self.rule.spelling(side.span)))
                .collect::<Vec<_>>()
                .join(" and ")
        };
        match answer {
            Answer::Yes => Ok(Verdict::Holds),
            Answer::No => Ok(Verdict::Fails(Refusal::new(seen()))),
            Answer::Unknown => Err(Refusal::new(format!("{}, which does not settle it", seen()))),
        }
    }

    /// Answers the commonest questions, such as `rank(x)`, without the cost of a scope.
    fn type_query(&self, syntax: &Syntax) -> Option<Datum> {
        let Form::Call(name, arguments) = &syntax.form else { return None };
        let (tensor, rest) =
            arguments.split_first().filter(|_| arguments.iter().all(|x| x.name.is_none()))?;
        let variable = self.rule.variables.iter().position(|x| Some(&*x.name) == tensor.value.as_name())?;
        let Binding::Value(class) = self.bindings[variable] else { return None };
        let ty = self.forms.ty(class);
        match (name.text.as_str(), rest) {
            ("rank", []) => Some(ty.rank().into()),
            ("dtype", []) => Some(Datum::DType(ty.dtype)),
            ("shape", []) => Some(Datum::list(ty.shape.iter().copied())),
            _ => None,
        }
    }

    fn binding(&self, syntax: &Syntax) -> Result<Binding, Refusal> {
        let variable =
            syntax.as_name().and_then(|name| self.rule.variables.iter().position(|known| known.name == name));
        match (variable, &syntax.form) {
            (Some(variable), _) => Ok(self.bindings[variable].clone()),
            (_, Form::Integer(value)) => Ok(Binding::Datum(Datum::Integer(*value))),
            _ if let Some(datum) = self.type_query(syntax) => Ok(Binding::Datum(datum)),
            _ => {
                match self
                    .scope
                    .get_or_init(|| self.rule.scope(self.g, self.forms, self.bindings))
                    .item(syntax)
                {
                    Ok(Item::Datum(datum)) => Ok(Binding::Datum(datum)),
                    Ok(Item::Tensor(_)) => {
                        Err(Refusal::new(format!("`{}` is a tensor", self.rule.spelling(syntax.span))))
                    }
                    Err(mistake) => Err(Refusal::new(format!(
                        "`{}` has no value: {}",
                        self.rule.spelling(syntax.span),
                        mistake.message
                    ))),
                }
            }
        }
    }
}

fn known(holds: bool) -> Answer {
    if holds { Answer::Yes } else { Answer::No }
}

fn negated(answer: Answer) -> Answer {
    if answer == Answer::Unknown { answer } else { known(answer == Answer::No) }
}

/// Floats compare as IEEE 754 has it.
pub(crate) fn equals(a: &Datum, b: &Datum) -> Answer {
    match (a, b) {
        (Datum::List(a), Datum::List(b)) if a.len() == b.len() => {
            let answers: Vec<Answer> = a.iter().zip(b).map(|(a, b)| equals(a, b)).collect();
            [Answer::No, Answer::Unknown]
                .into_iter()
                .find(|answer| answers.contains(answer))
                .unwrap_or(Answer::Yes)
        }
        (Datum::Float(_), Datum::Float(_) | Datum::Integer(_)) | (Datum::Integer(_), Datum::Float(_)) => {
            known(a.as_real() == b.as_real())
        }
        (Datum::Size(_), _) | (_, Datum::Size(_)) => {
            a.as_size().zip(b.as_size()).map_or(Answer::Unknown, |(a, b)| a.equals(b))
        }
        _ => known(a == b),
    }
}

fn at_most(a: &Datum, b: &Datum) -> Answer {
    let of_reals = || a.as_real().zip(b.as_real()).map_or(Answer::Unknown, |(a, b)| known(a <= b));
    a.as_size().zip(b.as_size()).map_or_else(of_reals, |(a, b)| a.at_most(b))
}

fn less(a: &Datum, b: &Datum) -> Answer {
    if at_most(a, b) == Answer::No { Answer::No } else { negated(at_most(b, a)) }
}
