//! Turns the items of `match` into patterns.

use tensmith_ir::registry::{Arity, AttributeKind, Function, Item, Language, Movement, Spelling};
use tensmith_ir::text::{Argument, Diagnostic, Form, Name, SourceSpan, Syntax};
use tensmith_ir::{Builder, DType};

use super::structure::bound_by;
use crate::members::as_each;
use crate::replace::empty_scope;
use crate::rule::neutral_operand;
use crate::{AttributePattern, Part, Pattern, Variable, VariableKind};

/// The most parts in one rule's patterns, counting a named one wherever it is used. Matching recurses on them.
const MAX_PARTS: usize = 256;

#[derive(Default)]
pub(super) struct Resolver {
    pub variables: Vec<Variable>,
    /// The items so far, each with whether a later one uses it.
    items: Vec<(Pattern, bool)>,
    parts: usize,
    /// The call whose one operand is `each(..)`.
    pub repeats_operands: Option<SourceSpan>,
}

impl Resolver {
    /// The items that no later item uses.
    pub fn roots(&mut self, items: &[Argument]) -> Result<Vec<Pattern>, Diagnostic> {
        for Argument { name, value } in items {
            let mut pattern = self.pattern(value)?;
            if !is_computed(&pattern) {
                return Err(value.span.error("an item of `match` must call a function"));
            }
            if let Some(name) = name {
                if self.variables.iter().any(|variable| variable.name == name.text) {
                    let error = name.span.error(format!("`{}` is bound already", name.text));
                    return Err(error.with_help("name a part before the items that use it"));
                }
                let variable = self.variable(&name.text, VariableKind::Interior, name.span)?;
                pattern = Pattern { span: pattern.span, part: Part::Named(variable, Box::new(pattern)) };
            }
            self.items.push((pattern, false));
        }
        Ok(self.items.drain(..).filter(|(_, is_used)| !is_used).map(|(pattern, _)| pattern).collect())
    }

    fn variable(&mut self, name: &str, kind: VariableKind, span: SourceSpan) -> Result<usize, Diagnostic> {
        if name == "pi" || DType::from_name(name).is_some() {
            return Err(span
                .error(format!("`{name}` cannot name a variable"))
                .with_help("choose another name"));
        }
        let Some(known) = self.variables.iter().position(|variable| variable.name == name) else {
            self.variables.push(Variable { name: name.into(), kind });
            return Ok(self.variables.len() - 1);
        };
        let is_tensor = |kind| matches!(kind, VariableKind::Tensor | VariableKind::Interior);
        if is_tensor(kind) == is_tensor(self.variables[known].kind) {
            return Ok(known);
        }
        let error = span.error(format!("`{name}` names both a tensor and a number or an attribute"));
        Err(error.with_help(format!("a tensor that holds one number is matched by `const({name})`")))
    }

    fn count(&mut self, parts: usize, span: SourceSpan) -> Result<(), Diagnostic> {
        self.parts += parts;
        if self.parts <= MAX_PARTS {
            return Ok(());
        }
        Err(span
            .error(format!("the pattern has more parts than the limit of {MAX_PARTS}"))
            .with_help("split it into rules that compose"))
    }

    fn pattern(&mut self, syntax: &Syntax) -> Result<Pattern, Diagnostic> {
        self.count(1, syntax.span)?;
        let part = match &syntax.form {
            _ if is_closed(syntax) => match empty_scope(&Builder::new()).item(syntax)? {
                Item::Datum(datum) if datum.to_scalar(DType::F64).is_ok() => Part::Literal(datum),
                _ => return Err(syntax.span.error("a literal in a pattern must be one number")),
            },
            Form::Name(name) if name == "_" => Part::Any,
            Form::Name(name) => {
                let variable = self.variable(name, VariableKind::Tensor, syntax.span)?;
                let names_it = |item: &&mut (Pattern, bool)| matches!(item.0.part, Part::Named(named, _) if named == variable);
                let Some((item, is_used)) = self.items.iter_mut().find(names_it) else {
                    return Ok(Pattern { part: Part::Tensor(variable), span: syntax.span });
                };
                *is_used = true;
                let item = item.clone();
                self.count(size(&item), syntax.span)?;
                item.part
            }
            Form::Call(name, arguments) => self.call(name, arguments, syntax.span)?,
            _ => return Err(syntax.span.error("expected a name, a number or a call")),
        };
        Ok(Pattern { part, span: syntax.span })
    }

    fn call(&mut self, name: &Name, arguments: &[Argument], span: SourceSpan) -> Result<Part, Diagnostic> {
        match name.text.as_str() {
            "const" => return self.only_name(name, arguments, VariableKind::Number).map(Part::Number),
            "either" => return self.either(name, arguments),
            "optional" => {
                let cause =
                    "only the mask of `attention`, and the right operand of `+` or `*`, can be optional";
                return Err(name.span.error(cause));
            }
            "each" => {
                return Err(name.span.error("`each` can be the one operand of one `concat` in a pattern"));
            }
            "shape" | "rank" | "dim" | "dtype" => return Err(unmatchable(name)),
            _ => {}
        }
        let function = Function::find(name, Language::Rules)?;
        if function.fit.is_none() && function.spelling.is_none() {
            return Err(unmatchable(name));
        }
        let sorted = function.sort(name, arguments)?;
        let mut operands = Vec::with_capacity(sorted.operands.len());
        for (position, operand) in sorted.operands.iter().enumerate() {
            let may_lack = (function.arity == Arity::LastOptional || neutral_operand(function).is_some())
                && position + 1 == function.operands.len();
            let may_repeat = function.arity == Arity::LastRepeats && sorted.operands.len() == 1;
            operands.push(match &operand.form {
                _ if let Some((_, member)) =
                    as_each(operand).filter(|_| may_repeat && self.repeats_operands.is_none()) =>
                {
                    self.repeats_operands = Some(span);
                    self.pattern(member)?
                }
                Form::Call(inner, arguments) if inner.text == "optional" && may_lack => Pattern {
                    part: Part::Optional(self.only_name(inner, arguments, VariableKind::Tensor)?),
                    span: operand.span,
                },
                _ => self.pattern(operand)?,
            });
        }
        let mut attributes = Vec::with_capacity(sorted.attributes.len());
        for (given, attribute) in sorted.attributes.iter().zip(&function.attributes) {
            attributes.push(match given {
                Some(given) if attribute.name == "keep" && given.form == Form::Bool(false) => {
                    return Err(given
                        .span
                        .error("a reduction keeps its axes")
                        .with_help("match `reshape` of it"));
                }
                Some(given) => self.attribute(given, attribute.kind)?,
                None if attribute.default.is_some() => AttributePattern::Default,
                None => AttributePattern::Any,
            });
        }
        let spelled = |name: &str, operands| {
            let other = Function::named(name, Language::Programs).expect("a spelling names a function");
            Part::Call(other, operands, Vec::new())
        };
        match (function.spelling, &operands[..]) {
            (Some(Spelling::Swapped(other)), [a, b]) => Ok(spelled(other, vec![b.clone(), a.clone()])),
            (
                Some(Spelling::Doubled(other)),
                [x @ Pattern { part: Part::Tensor(_) | Part::Named(..), .. }],
            ) => {
                self.count(size(x), x.span)?;
                Ok(spelled(other, vec![x.clone(), x.clone()]))
            }
            (Some(Spelling::Doubled(_)), [x]) => {
                let error = x.span.error(format!("`{}` takes a name here", function.name));
                Err(error.with_help("name this part in an earlier item"))
            }
            (_, [x]) if function.movement() == Some(Movement::Repeat) && !matches!(x.part, Part::Any) => {
                let error = x.span.error("what `repeat` repeats need not be a value of the program");
                Err(error.with_help("write `_`, name the whole, and `slice` it in the replacement"))
            }
            _ => Ok(Part::Call(function, operands, attributes)),
        }
    }

    fn only_name(
        &mut self,
        call: &Name,
        arguments: &[Argument],
        kind: VariableKind,
    ) -> Result<usize, Diagnostic> {
        match arguments {
            [Argument { name: None, value: Syntax { form: Form::Name(name), span } }] if name != "_" => {
                self.variable(name, kind, *span)
            }
            _ => Err(call.span.error(format!("`{}` takes one name", call.text))),
        }
    }

    fn either(&mut self, name: &Name, arguments: &[Argument]) -> Result<Part, Diagnostic> {
        if arguments.len() < 2 || arguments.iter().any(|argument| argument.name.is_some()) {
            return Err(name.span.error("`either` takes two or more patterns"));
        }
        let alternatives: Vec<Pattern> =
            arguments.iter().map(|x| self.pattern(&x.value)).collect::<Result<_, _>>()?;
        let all: Vec<usize> = alternatives.iter().flat_map(bound_by).collect();
        for alternative in &alternatives {
            let bound = bound_by(alternative);
            if let Some(&missing) = all.iter().find(|variable| !bound.contains(variable)) {
                let error = alternative
                    .span
                    .error(format!("this alternative does not bind `{}`", self.variables[missing].name));
                return Err(error.with_help("every alternative must bind the same names"));
            }
        }
        Ok(Part::Either(alternatives))
    }

    fn attribute(&mut self, syntax: &Syntax, kind: AttributeKind) -> Result<AttributePattern, Diagnostic> {
        let item = match kind {
            AttributeKind::Axes => Some(AttributeKind::Axis),
            AttributeKind::Counts => Some(AttributeKind::Count),
            AttributeKind::Sizes => Some(AttributeKind::Size),
            _ => None,
        };
        // Where a name is wanted, that of an op stands for itself, and any other is a variable.
        let is_op = |name: &str| Function::named(name, Language::Programs).is_some_and(|x| !x.is_expansion);
        let is_word = |name: &str| kind == AttributeKind::Name && is_op(name);
        Ok(match (&syntax.form, item) {
            (Form::Name(name), _) if name == "_" => AttributePattern::Any,
            (Form::Name(name), _) if !is_closed(syntax) && !is_word(name) => {
                AttributePattern::Variable(self.variable(name, VariableKind::Attribute(kind), syntax.span)?)
            }
            (Form::List(items), Some(item)) => AttributePattern::List(
                items.iter().map(|x| self.attribute(x, item)).collect::<Result<_, _>>()?,
            ),
            _ if is_closed(syntax) || syntax.as_name().is_some() => {
                AttributePattern::Literal(empty_scope(&Builder::new()).attribute(syntax, kind)?)
            }
            _ => {
                return Err(syntax
                    .span
                    .error("a pattern cannot compute with its names")
                    .with_help("bind a name here, and test it in `when`"));
            }
        })
    }
}

/// Checks that `operand` matches one value once its names are bound. The body of an op reads it several times,
/// and each copy must match the same.
pub(super) fn check_repeatable(operand: &Syntax) -> Result<(), Diagnostic> {
    let is_open = match &operand.form {
        Form::Name(name) => name == "_",
        Form::Call(name, _) if name.text == "either" => true,
        Form::Call(name, arguments) if let Some(function) = Function::named(&name.text, Language::Rules) => {
            let given = function.sort(name, arguments)?.attributes;
            given
                .iter()
                .zip(&function.attributes)
                .any(|(given, known)| given.is_none() && known.default.is_none())
        }
        _ => false,
    };
    if is_open {
        let error =
            operand.span.error("the op reads this operand more than once, so it must match one value");
        return Err(error.with_help("use a name, or name this part in an earlier item"));
    }
    operand.children().into_iter().try_for_each(check_repeatable)
}

fn unmatchable(name: &Name) -> Diagnostic {
    let error = name.span.error(format!("`{}` cannot stand in a pattern", name.text));
    error.with_help("`tensmith explain --emit ir` shows the ops that a program is made of")
}

/// Whether an expression is made of literals alone.
fn is_closed(syntax: &Syntax) -> bool {
    match &syntax.form {
        Form::Name(name) => name == "pi" || DType::from_name(name).is_some(),
        Form::Call(name, _) if matches!(name.text.as_str(), "iota" | "size" | "either" | "const") => false,
        _ => syntax.children().into_iter().all(is_closed),
    }
}

fn is_computed(pattern: &Pattern) -> bool {
    match &pattern.part {
        _ if let Some((rest, ..)) = pattern.as_optional_step() => is_computed(rest),
        Part::Call(..) => true,
        Part::Named(..) | Part::Either(_) => pattern.children().iter().all(is_computed),
        _ => false,
    }
}

fn size(pattern: &Pattern) -> usize {
    1 + pattern.children().iter().map(size).sum::<usize>()
}
