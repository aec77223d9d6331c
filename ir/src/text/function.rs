//! What a function of the text form is, and how a call's arguments are matched to it.
//!
//! Invariant: a function's `build` sees the right number of operands, and attributes of their kinds.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::{Argument, Datum, Diagnostic, Item, Name, Syntax, table};
use crate::fork::Lazy;
use crate::{Builder, DType, Dim, Expr, MAX_RANK};

/// A function that programs and rules can call.
pub struct Function {
    /// Its name.
    pub name: &'static str,
    /// The names of its tensor operands, which come first.
    pub operands: &'static [&'static str],
    /// How many times the last operand is given.
    pub arity: Arity,
    /// Its attributes, which are given by name, or in order after a fixed number of operands.
    pub attributes: Vec<Attribute>,
    pub(super) build: Box<Build>,
}

pub(super) type Build = dyn for<'g> Fn(&Call<'_, 'g>) -> Expr<'g> + Send + Sync;

/// How many times a function's last operand is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Arity {
    Fixed,
    LastOptional,
    LastRepeats,
}

/// One attribute of a function.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Attribute {
    pub name: &'static str,
    pub kind: AttributeKind,
    /// `None` if it must be given.
    pub default: Option<Datum>,
}

/// What an attribute's value must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum AttributeKind {
    /// An axis, counted from the back if negative.
    Axis,
    Axes,
    Integer,
    /// An integer above 0.
    Count,
    Counts,
    Size,
    Sizes,
    Real,
    Flag,
    DType,
    Type,
    Name,
    /// Numbers in nested lists.
    Elements,
    View,
}

impl AttributeKind {
    /// Whether `datum` is of this kind.
    pub fn admits(self, datum: &Datum) -> bool {
        let all = |kind: AttributeKind| {
            datum
                .as_list()
                .is_some_and(|items| items.len() <= MAX_RANK && items.iter().all(|item| kind.admits(item)))
        };
        match self {
            Self::Axis | Self::Integer => datum.as_integer().is_some(),
            Self::Count => datum.as_integer().is_some_and(i64::is_positive),
            Self::Size => datum.as_size().is_some_and(Dim::is_valid),
            Self::Axes => all(Self::Axis),
            Self::Counts => all(Self::Count),
            Self::Sizes => all(Self::Size),
            Self::Real => datum.as_real().is_some(),
            Self::Flag => matches!(datum, Datum::Bool(_)),
            Self::DType => matches!(datum, Datum::DType(_)),
            Self::Type => matches!(datum, Datum::Type(_)),
            Self::Name => matches!(datum, Datum::Name(_)),
            Self::View => matches!(datum, Datum::View(_)),
            Self::Elements => datum.as_list().is_some(),
        }
    }

    /// The kind in words, for errors.
    pub fn description(self) -> &'static str {
        match self {
            Self::Axis => "an axis",
            Self::Axes => "a list of axes",
            Self::Integer => "an integer",
            Self::Count => "a positive integer",
            Self::Counts => "a list of positive integers, one for each axis",
            Self::Size => "a size",
            Self::Sizes => "a list of sizes, one for each axis",
            Self::Real => "a number",
            Self::Flag => "`true` or `false`",
            Self::DType => "a dtype",
            Self::Type => "a type such as `f32[2, 3]`",
            Self::Name => "a name",
            Self::View => "a view that the pattern binds",
            Self::Elements => "a list of numbers",
        }
    }
}

/// A call's arguments, sorted.
pub struct Arguments<'a> {
    /// The tensor operands.
    pub operands: Vec<&'a Syntax>,
    /// One entry for each of [`Function::attributes`], empty where the default applies.
    pub attributes: Vec<Option<&'a Syntax>>,
}

static FUNCTIONS: Lazy<IndexMap<&'static str, Function, FxBuildHasher>> =
    Lazy::new(|| table::functions().into_iter().map(|function| (function.name, function)).collect());

impl Function {
    /// A function beyond the table's, for [`Scope::functions`](super::Scope::functions).
    pub fn new(
        name: &'static str,
        operands: &'static [&'static str],
        attributes: &[Attribute],
        build: for<'g> fn(&[Expr<'g>], &[&Datum]) -> Expr<'g>,
    ) -> Function {
        let build: Box<Build> = Box::new(move |call| build(call.x, call.attributes));
        Function { name, operands, arity: Arity::Fixed, attributes: attributes.to_vec(), build }
    }

    /// Every function.
    pub fn all() -> impl Iterator<Item = &'static Function> {
        FUNCTIONS.values()
    }

    /// The function with this name.
    pub fn named(name: &str) -> Option<&'static Function> {
        FUNCTIONS.get(name)
    }

    /// The function that a call names, or an error with the nearest name.
    pub fn find(name: &Name) -> Result<&'static Function, Diagnostic> {
        Function::find_among(name, &[])
    }

    /// As [`Function::find`], with `more` functions beside the table's.
    pub fn find_among(name: &Name, more: &'static [Function]) -> Result<&'static Function, Diagnostic> {
        let found = Function::named(&name.text).or_else(|| more.iter().find(|x| x.name == name.text));
        found.ok_or_else(|| {
            name.span.unknown("function", &name.text, Function::all().chain(more).map(|x| x.name))
        })
    }

    /// How it is called, such as `softmax(x, axis = -1)`.
    pub fn signature(&self) -> String {
        let mut parts: Vec<String> = self.operands.iter().map(|&operand| operand.into()).collect();
        if let Some(last) = parts.last_mut() {
            last.push_str(["", "?", ".."][self.arity as usize]);
        }
        parts.extend(self.attributes.iter().map(|attribute| match &attribute.default {
            Some(Datum::Absent) => format!("{}?", attribute.name),
            Some(default) => format!("{} = {default}", attribute.name),
            None => attribute.name.into(),
        }));
        format!("{}({})", self.name, parts.join(", "))
    }

    /// Sorts the arguments of a call at `name`. It does not ask for attributes that are missing.
    pub fn sort<'a>(&self, name: &Name, arguments: &'a [Argument]) -> Result<Arguments<'a>, Diagnostic> {
        let usage = |error: Diagnostic| error.with_help(format!("call it as `{}`", self.signature()));
        let mut sorted = Arguments { operands: Vec::new(), attributes: vec![None; self.attributes.len()] };
        for (position, Argument { name, value }) in arguments.iter().enumerate() {
            let slot = match (name, position.checked_sub(self.operands.len()), self.arity) {
                (Some(name), ..) => {
                    self.attributes.iter().position(|known| known.name == name.text).ok_or_else(|| {
                        let error = name.span.unknown(
                            "attribute",
                            &name.text,
                            self.attributes.iter().map(|known| known.name),
                        );
                        if error.help.is_some() { error } else { usage(error) }
                    })?
                }
                (None, None, _) | (None, _, Arity::LastRepeats) => {
                    sorted.operands.push(value);
                    continue;
                }
                (None, Some(slot), Arity::Fixed) if slot < self.attributes.len() => slot,
                _ => {
                    return Err(usage(
                        value.span.error(format!("`{}` has no place for this argument", self.name)),
                    ));
                }
            };
            if sorted.attributes[slot].replace(value).is_some() {
                return Err(value.span.error(format!("`{}` is given twice", self.attributes[slot].name)));
            }
        }
        match self.missing_operand(sorted.operands.len()) {
            Some(missing) => {
                Err(usage(name.span.error(format!("`{}` needs its operand `{missing}`", self.name))))
            }
            None => Ok(sorted),
        }
    }

    fn missing_operand(&self, given: usize) -> Option<&'static str> {
        self.operands[..self.operands.len() - usize::from(self.arity == Arity::LastOptional)]
            .get(given)
            .copied()
    }

    /// The dtype of an operand that does not follow its neighbours: a condition or an index.
    pub fn own_dtype(&self, operand: usize) -> Option<DType> {
        match *self.operands.get(operand)? {
            "condition" => Some(DType::Bool),
            "indices" | "count" => Some(DType::I64),
            _ => None,
        }
    }

    /// Builds a call. Literals take the dtype of the tensors beside them, and operands broadcast.
    /// There is one entry in `attributes` for each of the function's; `Absent` asks for the default.
    /// `label` names a weight that the call makes.
    pub fn build<'g>(
        &self,
        g: &'g Builder,
        operands: &[Item<'g>],
        attributes: &[Datum],
        label: &str,
    ) -> Result<Expr<'g>, String> {
        let usage = |problem: String| format!("{problem}\nhelp: call it as `{}`", self.signature());
        let operands = match operands {
            [given @ .., Item::Datum(Datum::Absent)] if self.arity == Arity::LastOptional => given,
            _ => operands,
        };
        if let Some(missing) = self.missing_operand(operands.len()) {
            return Err(usage(format!("`{}` needs its operand `{missing}`", self.name)));
        }
        let mut checked = Vec::with_capacity(attributes.len());
        for (position, Attribute { name, kind, default }) in self.attributes.iter().enumerate() {
            checked.push(match attributes.get(position).filter(|&given| *given != Datum::Absent) {
                Some(given) if kind.admits(given) => given,
                Some(given) => {
                    return Err(usage(format!("`{name}` must be {}, not `{given}`", kind.description())));
                }
                None => default.as_ref().ok_or_else(|| usage(format!("`{}` needs `{name}`", self.name)))?,
            });
        }
        let peers =
            || operands.iter().enumerate().filter(|&(position, _)| self.own_dtype(position).is_none());
        // A tensor outranks every literal, and a float literal outranks an integer.
        let rank = |(_, item): (usize, &Item<'g>)| match item {
            Item::Tensor(tensor) => (false, tensor.dtype()),
            Item::Datum(datum) => (true, datum.natural_dtype()),
        };
        let shared = peers().map(rank).min().map_or(DType::F32, |(_, dtype)| dtype);
        let tensor = |(position, item): (usize, &Item<'g>)| match item {
            Item::Tensor(tensor) => Ok(*tensor),
            Item::Datum(datum) => datum.to_expr(g, self.own_dtype(position).unwrap_or(shared), label),
        };
        let x = operands.iter().enumerate().map(tensor).collect::<Result<Vec<_>, String>>()?;
        let result = (self.build)(&Call { g, x: &x, attributes: &checked, label });
        g.take_error().map_or(Ok(result), |error| Err(error.cause().into()))
    }
}

/// What a function's `build` works from. Attributes are read by position.
pub(super) struct Call<'a, 'g> {
    pub g: &'g Builder,
    pub x: &'a [Expr<'g>],
    pub attributes: &'a [&'a Datum],
    pub label: &'a str,
}

impl Call<'_, '_> {
    const CHECKED: &'static str = "the attribute has the kind that the table declares";

    pub fn is_given(&self, at: usize) -> bool {
        *self.attributes[at] != Datum::Absent
    }

    pub fn integer(&self, at: usize) -> isize {
        self.attributes[at].as_integer().expect(Self::CHECKED) as isize
    }

    pub fn count(&self, at: usize) -> usize {
        self.integer(at).unsigned_abs()
    }

    pub fn size(&self, at: usize) -> Dim {
        self.attributes[at].as_size().expect(Self::CHECKED)
    }

    pub fn real(&self, at: usize) -> f64 {
        self.attributes[at].as_real().expect(Self::CHECKED)
    }

    pub fn flag(&self, at: usize) -> bool {
        *self.attributes[at] == Datum::Bool(true)
    }

    /// The dtype given, or else that of the first operand.
    pub fn dtype(&self, at: usize) -> DType {
        if let Datum::DType(dtype) = self.attributes[at] { *dtype } else { self.x[0].dtype() }
    }

    pub fn name(&self, at: usize) -> Option<&str> {
        if let Datum::Name(name) = self.attributes[at] { Some(name) } else { None }
    }

    pub fn integers(&self, at: usize) -> Vec<isize> {
        self.sizes(at).into_iter().filter_map(Dim::as_const).map(|value| value as isize).collect()
    }

    /// Empty if the attribute is absent.
    pub fn sizes(&self, at: usize) -> Vec<Dim> {
        self.attributes[at].as_list().unwrap_or(&[]).iter().filter_map(Datum::as_size).collect()
    }
}
