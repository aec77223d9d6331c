//! Ops that users define, as `op name(parameters) { statements  return expression }`.
//!
//! A call in a program is built as the body. One in a rule is replaced by the body as the rule is read, so it
//! matches whatever computes that, from any front end.
//!
//! Invariant: a body is one expression of its parameters and built-in functions, within [`MAX_PARTS`] and
//! [`MAX_DEPTH`]. So no op calls itself, and none grows without bound.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{
    Argument, Diagnostic, Form, MAX_DEPTH, Name, OVER_MEMBERS, Parser, Scope, SourceSpan, Syntax, check_names,
};
use crate::registry::{Function, Item, Language};
use crate::{Builder, DType};

/// The most names, numbers and calls in a body, counting a named value wherever it is used.
const MAX_PARTS: usize = 4096;

/// What programs and rules call, besides the functions of the registry.
const SPECIAL_FORMS: [&str; 9] =
    ["shape", "rank", "dtype", "dim", "if", "loop", "const", "either", "optional"];

/// Functions of which two equal calls are not one value.
const DECLARING: [&str; 2] = ["weight", "bind_dim"];

/// Vets an argument that a body reads more than once.
type RepeatCheck<'f> = &'f dyn Fn(&Syntax) -> Result<(), Diagnostic>;

/// The ops that have been defined, by name. Cloning is cheap.
#[derive(Clone, Debug, Default)]
pub struct Definitions(Option<Arc<FxHashMap<String, Arc<Definition>>>>);

/// One op.
#[derive(Debug)]
pub struct Definition {
    name: String,
    parameters: Vec<String>,
    body: Syntax,
}

impl Definitions {
    /// The op with this name.
    pub fn get(&self, name: &str) -> Option<&Definition> {
        self.0.as_ref()?.get(name).map(Arc::as_ref)
    }

    /// The names of the ops.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(|ops| ops.keys()).map(String::as_str)
    }

    /// Reads one definition. Its body may call the earlier ones.
    pub fn read(&mut self, parser: &mut Parser<'_>) -> Result<(), Diagnostic> {
        parser.expect("op").map_err(|error| error.with_help("an op starts like `op twice(x) {`"))?;
        let name = parser.name()?;
        if is_built_in(&name.text) {
            let error = name.span.error(format!("there is already a function named `{}`", name.text));
            return Err(error.with_help("choose another name"));
        }
        let parameters = read_parameters(parser)?;
        let body = self.read_body(parser, &parameters)?;
        let definition = Definition { name: name.text.clone(), parameters, body };
        // Several files of rules may each begin with the ops that they need.
        if self.get(&name.text).is_some_and(|earlier| !earlier.is_same_as(&definition)) {
            let error = name.span.error(format!("`{}` is already defined otherwise", name.text));
            return Err(error.with_help("choose another name"));
        }
        Arc::make_mut(self.0.get_or_insert_default()).insert(name.text, Arc::new(definition));
        Ok(())
    }

    fn read_body(&self, parser: &mut Parser<'_>, parameters: &[String]) -> Result<Syntax, Diagnostic> {
        parser.expect("{")?;
        let mut bound = parameters.to_vec();
        let mut values: FxHashMap<String, Syntax> = FxHashMap::default();
        loop {
            let target = if parser.eat("return")? { None } else { Some(read_target(parser)?) };
            let mut value = parser.expression()?;
            parser.eat(";")?;
            self.inline(&mut value, &|_| Ok(()))?;
            check_names(&value, &bound, Language::Programs)?;
            check_declares_nothing(&value)?;
            let value = substituted(&value, &|name| values.get(name), value.span)?;
            let Some(target) = target else {
                parser.expect("}").map_err(|error| error.with_help("an op has one result"))?;
                return Ok(value);
            };
            if bound.len() >= MAX_PARTS {
                return Err(too_large(target.span));
            }
            bound.push(target.text.clone());
            values.insert(target.text, value);
        }
    }

    /// Replaces each call of an op in `syntax` by its body, all of whose parts then have the call's place.
    pub fn inline(&self, syntax: &mut Syntax, check_repeated: RepeatCheck<'_>) -> Result<(), Diagnostic> {
        if self.0.is_some() { self.inline_at(syntax, 0, check_repeated) } else { Ok(()) }
    }

    fn inline_at(
        &self,
        syntax: &mut Syntax,
        depth: usize,
        check_repeated: RepeatCheck<'_>,
    ) -> Result<(), Diagnostic> {
        for child in syntax.children_mut() {
            self.inline_at(child, depth + 1, check_repeated)?;
        }
        let Form::Call(name, arguments) = &syntax.form else { return Ok(()) };
        let Some(definition) = self.get(&name.text) else { return Ok(()) };
        let arguments = definition.sort(name, arguments)?;
        for (parameter, argument) in definition.parameters.iter().zip(&arguments) {
            if count_uses(&definition.body, parameter) > 1 {
                check_repeated(argument)?;
            }
        }
        let argument = |name: &str| Some(arguments[definition.position(name)?]);
        let inlined = substituted(&definition.body, &argument, syntax.span)?;
        if depth + height(&inlined) > MAX_DEPTH {
            return Err(too_large(syntax.span));
        }
        *syntax = inlined;
        Ok(())
    }
}

impl Definition {
    fn position(&self, parameter: &str) -> Option<usize> {
        self.parameters.iter().position(|known| known == parameter)
    }

    fn usage(&self) -> String {
        format!("call it as `{}({})`", self.name, self.parameters.join(", "))
    }

    fn is_same_as(&self, other: &Definition) -> bool {
        let unplaced = |op: &Definition| substituted(&op.body, &|_| None, SourceSpan::default());
        self.parameters == other.parameters && unplaced(self) == unplaced(other)
    }

    /// The argument for each parameter, of a call at `name`.
    pub(super) fn sort<'a>(
        &self,
        name: &Name,
        arguments: &'a [Argument],
    ) -> Result<Vec<&'a Syntax>, Diagnostic> {
        let mut sorted = vec![None; self.parameters.len()];
        for (position, Argument { name, value }) in arguments.iter().enumerate() {
            let position = name.as_ref().map_or(Some(position), |name| self.position(&name.text));
            match position.and_then(|position| sorted.get_mut(position)) {
                Some(slot @ None) => *slot = Some(value),
                _ => {
                    let error = value.span.error(format!("`{}` has no place for this argument", self.name));
                    return Err(error.with_help(self.usage()));
                }
            }
        }
        let missing = |parameter| {
            name.span.error(format!("`{}` needs `{parameter}`", self.name)).with_help(self.usage())
        };
        sorted
            .into_iter()
            .zip(&self.parameters)
            .map(|(given, parameter)| given.ok_or_else(|| missing(parameter)))
            .collect()
    }

    /// Builds the body, with an argument for each parameter.
    pub(crate) fn build<'g>(&self, g: &'g Builder, arguments: Vec<Item<'g>>) -> Result<Item<'g>, String> {
        if arguments.len() != self.parameters.len() {
            return Err(format!(
                "`{}` cannot take {} arguments\nhelp: {}",
                self.name,
                arguments.len(),
                self.usage()
            ));
        }
        let mut scope = Scope::new(g);
        scope.data.insert("pi".into(), std::f64::consts::PI.into());
        for (parameter, argument) in self.parameters.iter().cloned().zip(arguments) {
            match argument {
                Item::Tensor(tensor) => _ = scope.tensors.insert(parameter, tensor),
                Item::Datum(datum) => _ = scope.data.insert(parameter, datum),
            }
        }
        g.within_op(&self.name, || scope.item(&self.body)).map_err(|mistake| {
            let help = mistake.help.map(|help| format!("\nhelp: {help}"));
            format!("in `{}`: {}{}", self.name, mistake.message, help.unwrap_or_default())
        })
    }
}

fn is_built_in(name: &str) -> bool {
    Function::named(name, Language::Rules).is_some()
        || DType::from_name(name).is_some()
        || SPECIAL_FORMS.contains(&name)
        || OVER_MEMBERS.contains(&name)
}

fn read_parameters(parser: &mut Parser<'_>) -> Result<Vec<String>, Diagnostic> {
    parser.expect("(")?;
    let mut parameters = Vec::new();
    for name in parser.separated(")", &mut read_variable)? {
        if parameters.len() >= MAX_PARTS {
            return Err(too_large(name.span));
        }
        if parameters.contains(&name.text) {
            return Err(name.span.error(format!("there is already a parameter named `{}`", name.text)));
        }
        parameters.push(name.text);
    }
    Ok(parameters)
}

fn read_target(parser: &mut Parser<'_>) -> Result<Name, Diagnostic> {
    if parser.at("}") {
        return Err(parser.expected("`return`"));
    }
    let target = read_variable(parser)?;
    parser.expect("=")?;
    Ok(target)
}

fn read_variable(parser: &mut Parser<'_>) -> Result<Name, Diagnostic> {
    let name = parser.name()?;
    if name.text == "pi" || DType::from_name(&name.text).is_some() {
        return Err(name
            .span
            .error(format!("`{}` cannot name a value", name.text))
            .with_help("choose another name"));
    }
    if parser.at(":") {
        return Err(parser
            .span()
            .error("the values of an op have no types")
            .with_help("each call gives them theirs"));
    }
    Ok(name)
}

fn check_declares_nothing(syntax: &Syntax) -> Result<(), Diagnostic> {
    match &syntax.form {
        Form::Call(name, _) if DECLARING.contains(&name.text.as_str()) => Err(name
            .span
            .error(format!("an op cannot call `{}`", name.text))
            .with_help("pass the value as an operand")),
        _ => syntax.children().into_iter().try_for_each(check_declares_nothing),
    }
}

fn count_uses(syntax: &Syntax, name: &str) -> usize {
    let below: usize = syntax.children().into_iter().map(|child| count_uses(child, name)).sum();
    below + usize::from(syntax.as_name() == Some(name))
}

fn height(syntax: &Syntax) -> usize {
    1 + syntax.children().into_iter().map(height).max().unwrap_or(0)
}

fn count_parts(syntax: &Syntax) -> usize {
    1 + syntax.children().into_iter().map(count_parts).sum::<usize>()
}

fn too_large(span: SourceSpan) -> Diagnostic {
    let limits =
        format!("written out, this op is over the limit of {MAX_PARTS} parts, or of {MAX_DEPTH} levels");
    span.error(limits).with_help("split it into ops that the program calls one after the other")
}

/// `syntax` at the place `span`, with each name that has a value replaced by it. Those keep their places.
fn substituted<'a>(
    syntax: &Syntax,
    value_of: &dyn Fn(&str) -> Option<&'a Syntax>,
    span: SourceSpan,
) -> Result<Syntax, Diagnostic> {
    let mut result = syntax.clone();
    let mut parts = 0;
    let mut pending = vec![&mut result];
    while let Some(part) = pending.pop() {
        let value = part.as_name().and_then(value_of);
        parts += value.map_or(1, count_parts);
        if parts > MAX_PARTS {
            return Err(too_large(span));
        }
        if let Some(value) = value {
            *part = value.clone();
            continue;
        }
        part.span = SourceSpan { part: parts, ..span };
        if let Form::Call(function, arguments) = &mut part.form {
            function.span = span;
            arguments.iter_mut().flat_map(|argument| &mut argument.name).for_each(|name| name.span = span);
        }
        pending.extend(part.children_mut());
    }
    if height(&result) > MAX_DEPTH { Err(too_large(span)) } else { Ok(result) }
}
