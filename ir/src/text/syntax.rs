//! Expressions as they were written, which programs and rules share.
//!
//! Invariant: an operator is a call of the function that it stands for, so `a + b` is `add(a, b)`.

use super::SourceSpan;

/// An expression and its place.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Syntax {
    pub form: Form,
    pub span: SourceSpan,
}

/// The kinds of expression.
#[derive(Clone, Debug, PartialEq)]
pub enum Form {
    /// An integer, with its minus sign if it has one.
    Integer(i128),
    /// A float, `inf` or `nan`, with its minus sign if it has one.
    Float(f64),
    /// `true` or `false`.
    Bool(bool),
    /// A name, bare or quoted.
    Name(String),
    /// `[a, b, c]`.
    List(Vec<Syntax>),
    /// `function(arguments)`, or an operator.
    Call(Name, Vec<Argument>),
    /// `base[a, b]`: a type such as `f32[2, n]`, or an item of a list.
    Index(Box<Syntax>, Vec<Syntax>),
}

/// A name and its place.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Name {
    pub text: String,
    pub span: SourceSpan,
}

/// `value`, or `name = value`.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Argument {
    pub name: Option<Name>,
    pub value: Syntax,
}

impl Syntax {
    /// The name, if the expression is nothing but one.
    pub fn as_name(&self) -> Option<&str> {
        if let Form::Name(name) = &self.form { Some(name) } else { None }
    }

    /// The expressions directly inside this one.
    pub fn children(&self) -> Vec<&Syntax> {
        match &self.form {
            Form::List(items) => items.iter().collect(),
            Form::Call(_, arguments) => arguments.iter().map(|argument| &argument.value).collect(),
            Form::Index(base, items) => [&**base].into_iter().chain(items).collect(),
            _ => Vec::new(),
        }
    }

    pub(super) fn children_mut(&mut self) -> Vec<&mut Syntax> {
        match &mut self.form {
            Form::List(items) => items.iter_mut().collect(),
            Form::Call(_, arguments) => arguments.iter_mut().map(|argument| &mut argument.value).collect(),
            Form::Index(base, items) => [&mut **base].into_iter().chain(items).collect(),
            _ => Vec::new(),
        }
    }
}

/// An infix operator's spelling, function and binding power. All group to the left.
pub(super) const INFIX: &[(&str, &str, u8)] = &[
    ("or", "or", 1),
    ("and", "and", 2),
    ("==", "eq", 4),
    ("!=", "ne", 4),
    ("<", "lt", 4),
    ("<=", "le", 4),
    (">", "gt", 4),
    (">=", "ge", 4),
    ("|", "or", 5),
    ("^", "xor", 6),
    ("&", "and", 7),
    ("<<", "shl", 8),
    (">>", "shr", 8),
    ("+", "add", 9),
    ("-", "sub", 9),
    ("*", "mul", 10),
    ("/", "div", 10),
    ("%", "rem", 10),
    ("@", "matmul", 10),
];

/// The same for prefix operators.
pub(super) const PREFIX: &[(&str, &str, u8)] = &[("not", "not", 3), ("!", "not", 11), ("-", "neg", 11)];
