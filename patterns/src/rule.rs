//! A rule after its names have been resolved.
//!
//! Invariant: a pattern reads as the expression that builds what it matches, so giving its variables
//! values and calling its functions makes a program in which it matches.

use std::fmt;
use std::sync::Arc;

use tensmith_ir::Numerics;
use tensmith_ir::registry::{AttributeKind, Datum, Function};
use tensmith_ir::text::{Diagnostic, Form, Name, SourceSpan, Syntax, TextError};

use crate::Clause;
use crate::repetition::Repetition;

/// A pattern, the conditions under which it may be replaced, and the replacement.
#[derive(Clone)]
#[non_exhaustive]
pub struct Rule {
    /// The name, unique in its set.
    pub name: Arc<str>,
    /// The stem of the file that it came from.
    pub family: Arc<str>,
    /// Whether it is of the library, and not a user's.
    pub is_built_in: bool,
    /// What it does to the numbers.
    pub numerics: Numerics,
    /// For an `approximate` rule, the error that it may add.
    pub bound: Option<f64>,
    /// The comment above it.
    pub reason: String,
    /// What the pattern binds. Patterns refer to these by position.
    pub variables: Vec<Variable>,
    /// One pattern for each value that is replaced. Each later one shares a tensor with an earlier one.
    pub roots: Vec<Pattern>,
    /// The items of `when`, all of which must hold.
    pub guards: Vec<Clause>,
    /// The `let` lines, in order.
    pub lets: Vec<(Name, Syntax)>,
    /// One expression for each root.
    pub replacements: Vec<Syntax>,
    /// For each root after the first, a tensor that an earlier root binds, and how deep it lies in this one.
    pub(crate) joins: Vec<(usize, usize)>,
    pub(crate) repetition: Option<Repetition>,
    pub(crate) depth: usize,
    pub(crate) file: Arc<str>,
    pub(crate) source: Arc<str>,
}

/// A name that a pattern binds.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Variable {
    pub name: String,
    pub kind: VariableKind,
}

/// What a variable stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VariableKind {
    /// Any tensor.
    Tensor,
    /// The result of a part of the pattern.
    Interior,
    /// The number in `const(c)`.
    Number,
    /// An attribute, or an item of one.
    Attribute(AttributeKind),
}

/// A part of a pattern, and its place in the rule's text.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Pattern {
    pub part: Part,
    pub span: SourceSpan,
}

/// The kinds of pattern.
#[derive(Clone)]
pub enum Part {
    /// `_`: any tensor.
    Any,
    /// A name: any tensor, the same wherever the name stands.
    Tensor(usize),
    /// A literal: a tensor whose elements all equal it, once it is rounded to their dtype.
    Literal(Datum),
    /// `const(c)`: a tensor whose elements all equal one number.
    Number(usize),
    /// A name that an earlier item of `match` gave to a pattern.
    Named(usize, Box<Pattern>),
    /// `either(a, b, ..)`. The alternatives bind the same variables.
    Either(Vec<Pattern>),
    /// `optional(x)`, in the place of a mask, a term or a factor that may be missing.
    Optional(usize),
    /// A function with its operands, and one pattern for each of its attributes.
    Call(&'static Function, Vec<Pattern>, Vec<AttributePattern>),
}

/// What an attribute must be.
#[derive(Clone, Debug)]
pub enum AttributePattern {
    /// `_`, or left out although it has no default.
    Any,
    /// Left out: its default.
    Default,
    /// A name.
    Variable(usize),
    /// A value. A negative axis counts from the back.
    Literal(Datum),
    /// A list with one pattern for each item.
    List(Vec<AttributePattern>),
}

impl Rule {
    /// Whether `name` is that of the rule or of its family.
    pub fn answers_to(&self, name: &str) -> bool {
        *self.name == *name || *self.family == *name
    }

    /// How many ops, views aside, lie between a root and the deepest variable.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// Whether its patterns or its replacements call `function`.
    pub fn mentions(&self, function: &str) -> bool {
        fn matches(pattern: &Pattern, name: &str) -> bool {
            matches!(pattern.part, Part::Call(function, ..) if function.name == name)
                || pattern.children().iter().any(|inner| matches(inner, name))
        }
        fn calls(syntax: &Syntax, name: &str) -> bool {
            matches!(&syntax.form, Form::Call(function, _) if function.text == name)
                || syntax.children().into_iter().any(|inner| calls(inner, name))
        }
        let mut built = self.replacements.iter().chain(self.lets.iter().map(|(_, value)| value));
        self.roots.iter().any(|root| matches(root, function)) || built.any(|syntax| calls(syntax, function))
    }

    /// The rule's own words at `span`.
    pub fn spelling(&self, span: SourceSpan) -> &str {
        &self.source[span.start..span.end]
    }

    /// Shows a mistake in the rule's text, with the line and a caret.
    pub fn locate(&self, mistake: Diagnostic) -> TextError {
        mistake.locate(&self.file, &self.source)
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rule {}: {}", self.name, self.numerics)
    }
}

impl Pattern {
    /// For `rest + optional(b)` or `rest * optional(s)`: the rest, the variable, and the number that changes nothing.
    pub fn as_optional_step(&self) -> Option<(&Pattern, usize, Datum)> {
        let Part::Call(function, operands, _) = &self.part else { return None };
        let [rest, Pattern { part: Part::Optional(variable), .. }] = &operands[..] else { return None };
        Some((rest, *variable, neutral_operand(function)?))
    }

    /// The patterns directly inside this one.
    pub fn children(&self) -> &[Pattern] {
        match &self.part {
            Part::Named(_, inner) => std::slice::from_ref(inner),
            Part::Either(parts) | Part::Call(_, parts, _) => parts,
            _ => &[],
        }
    }
}

/// The right operand with which `function` gives its left one, if that operand may be left out of a pattern.
pub(crate) fn neutral_operand(function: &Function) -> Option<Datum> {
    match function.name {
        "add" => Some((-0.0).into()),
        "mul" => Some(Datum::Integer(1)),
        _ => None,
    }
}
