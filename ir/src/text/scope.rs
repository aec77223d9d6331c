//! Gives expressions their values, building the nodes that they need.
//!
//! Invariant: `/` rounds down only where a size is wanted. Elsewhere `1 / 3` is a third.

use rustc_hash::FxHashMap;

use super::{Argument, Diagnostic, Form, Name, SourceSpan, Syntax};
use crate::registry::{AttributeKind, Datum, Function, Item, Language};
use crate::{Builder, DType, Dim, Expr, Type};

/// The names that expressions can use. A tensor and a size may share a name.
pub struct Scope<'g> {
    g: &'g Builder,
    /// The tensors.
    pub tensors: FxHashMap<String, Expr<'g>>,
    /// The symbolic sizes, and anything else that is known while building.
    pub data: FxHashMap<String, Datum>,
    /// The name for a weight that an expression makes.
    pub label: String,
    /// Whose functions can be called.
    pub language: Language,
}

#[derive(Clone, Copy, PartialEq)]
enum Wanted {
    Size,
    Anything,
}

impl<'g> Scope<'g> {
    /// No names yet.
    pub fn new(g: &'g Builder) -> Scope<'g> {
        Scope {
            g,
            tensors: FxHashMap::default(),
            data: FxHashMap::default(),
            label: String::new(),
            language: Language::Programs,
        }
    }

    /// The value of any expression.
    pub fn item(&self, syntax: &Syntax) -> Result<Item<'g>, Diagnostic> {
        self.evaluate(syntax, Wanted::Anything)
    }

    /// An expression as a tensor. A literal takes `dtype`, or else its natural one.
    pub fn tensor(&self, syntax: &Syntax, dtype: Option<DType>) -> Result<Expr<'g>, Diagnostic> {
        match self.item(syntax)? {
            Item::Tensor(tensor) => Ok(tensor),
            Item::Datum(datum) => {
                let tensor = datum.to_expr(self.g, dtype.unwrap_or(datum.natural_dtype()), &self.label);
                self.built(tensor.map_err(|cause| syntax.span.error(cause))?, syntax.span)
            }
        }
    }

    /// `result`, unless the builder has met a mistake, which is then blamed on `span`.
    pub fn built<T>(&self, result: T, span: SourceSpan) -> Result<T, Diagnostic> {
        self.g.take_error().map_or(Ok(result), |error| Err(span.error(error.cause())))
    }

    /// An expression as an attribute of this kind.
    pub fn attribute(&self, syntax: &Syntax, kind: AttributeKind) -> Result<Datum, Diagnostic> {
        use AttributeKind as Kind;
        let item = match (kind, syntax.as_name()) {
            (Kind::Name, Some(name))
                if !matches!(self.data.get(name), Some(Datum::Name(_) | Datum::Absent)) =>
            {
                return Ok(Datum::Name(name.into()));
            }
            (Kind::DType, Some(name))
                if !matches!(self.data.get(name), Some(Datum::DType(_) | Datum::Absent)) =>
            {
                return dtype_named(name, syntax.span).map(Datum::DType);
            }
            (Kind::Real | Kind::Elements, _) => self.item(syntax)?,
            _ => self.evaluate(syntax, Wanted::Size)?,
        };
        let found = match item {
            Item::Datum(datum) if kind.admits(&datum) || datum == Datum::Absent => return Ok(datum),
            Item::Datum(datum) => format!("`{datum}`"),
            Item::Tensor(_) => "a tensor".into(),
        };
        let error = syntax.span.error(format!("expected {}, but found {found}", kind.description()));
        Err(match kind {
            Kind::Axes => {
                error.with_help("put axes in brackets; `maximum` and `minimum` compare two operands")
            }
            _ => error,
        })
    }

    /// An expression as a size.
    pub fn size(&self, syntax: &Syntax) -> Result<Dim, Diagnostic> {
        self.attribute(syntax, AttributeKind::Size)?
            .as_size()
            .ok_or_else(|| syntax.span.error("expected a size"))
    }

    /// An expression as a type.
    pub fn ty(&self, syntax: &Syntax) -> Result<Type, Diagnostic> {
        match self.attribute(syntax, AttributeKind::Type)? {
            Datum::Type(ty) => Ok(ty),
            _ => Err(syntax.span.error("expected a type")),
        }
    }

    fn evaluate(&self, syntax: &Syntax, wanted: Wanted) -> Result<Item<'g>, Diagnostic> {
        Ok(Item::Datum(match &syntax.form {
            Form::Integer(value) => Datum::Integer(*value),
            Form::Float(value) => (*value).into(),
            Form::Bool(value) => Datum::Bool(*value),
            Form::Name(name) => return self.look_up(name, syntax.span, wanted),
            Form::Call(name, arguments) => return self.call(name, arguments, wanted),
            Form::Index(base, items) => self.index(base, items)?,
            Form::List(items) => {
                Datum::List(items.iter().map(|item| self.datum(item, wanted)).collect::<Result<_, _>>()?)
            }
        }))
    }

    fn datum(&self, syntax: &Syntax, wanted: Wanted) -> Result<Datum, Diagnostic> {
        match self.evaluate(syntax, wanted)? {
            Item::Datum(datum) => Ok(datum),
            Item::Tensor(_) => {
                Err(syntax.span.error("a tensor cannot stand here: its value is known only at run time"))
            }
        }
    }

    fn look_up(&self, name: &str, span: SourceSpan, wanted: Wanted) -> Result<Item<'g>, Diagnostic> {
        let tensor = || self.tensors.get(name).map(|&tensor| Item::Tensor(tensor));
        let datum = || self.data.get(name).cloned().map(Item::Datum);
        let found = if wanted == Wanted::Size { datum().or_else(tensor) } else { tensor().or_else(datum) };
        let found = found.or_else(|| DType::from_name(name).map(|dtype| Item::Datum(Datum::DType(dtype))));
        found.ok_or_else(|| {
            span.unknown("name", name, self.tensors.keys().chain(self.data.keys()).map(String::as_str))
        })
    }

    fn index(&self, base: &Syntax, items: &[Syntax]) -> Result<Datum, Diagnostic> {
        let indexed = match base.as_name() {
            Some(name) if DType::from_name(name).is_some() => Datum::DType(dtype_named(name, base.span)?),
            Some(name) if self.tensors.contains_key(name) => {
                return Err(base.span.error("a tensor takes no brackets").with_help("use `slice` or `take`"));
            }
            Some(name) if !self.data.contains_key(name) => Datum::DType(dtype_named(name, base.span)?),
            _ => self.datum(base, Wanted::Size)?,
        };
        let sizes = items.iter().map(|item| self.size(item)).collect::<Result<Vec<Dim>, _>>()?;
        match (indexed, &sizes[..]) {
            (Datum::DType(dtype), _) => match sizes.iter().position(|size| size.range().1 < 0) {
                Some(axis) => Err(items[axis].span.error("a size cannot be negative")),
                None => Ok(Datum::Type(Type::new(dtype, sizes))),
            },
            (Datum::List(list), [at]) => {
                let from_front = at.as_const().map(|at| if at < 0 { at + list.len() as i64 } else { at });
                let item = from_front.and_then(|at| list.get(usize::try_from(at).ok()?)).cloned();
                item.ok_or_else(|| items[0].span.error(format!("a list of {} has no item {at}", list.len())))
            }
            _ => Err(base.span.error("brackets follow a dtype, or pick one item of a list")),
        }
    }

    fn call(&self, name: &Name, arguments: &[Argument], wanted: Wanted) -> Result<Item<'g>, Diagnostic> {
        if let Some(item) = self.built_in(name, arguments, wanted)? {
            return Ok(item);
        }
        if let Some(definition) = self.g.definitions().get(&name.text) {
            let arguments = definition.sort(name, arguments)?;
            let items =
                arguments.into_iter().map(|argument| self.item(argument)).collect::<Result<_, _>>()?;
            return definition.build(self.g, items).map_err(|cause| name.span.error(cause));
        }
        let function = Function::find(name, self.language)?;
        let sorted = function.sort(name, arguments)?;
        let operands = sorted
            .operands
            .iter()
            .map(|operand| self.evaluate(operand, wanted))
            .collect::<Result<Vec<_>, _>>()?;
        if let Some(folded) = fold(name, &operands, wanted)? {
            return Ok(Item::Datum(folded));
        }
        let mut attributes = Vec::with_capacity(sorted.attributes.len());
        for (given, attribute) in sorted.attributes.iter().zip(&function.attributes) {
            attributes.push(given.map_or(Ok(Datum::Absent), |given| self.attribute(given, attribute.kind))?);
        }
        let built = function.build(self.g, &operands, &attributes, &self.label);
        built.map(Item::Tensor).map_err(|cause| name.span.error(cause))
    }

    /// The calls that are not in the registry: conversions such as `f32(2)`, questions about a tensor's
    /// type, and `min` and `max` of sizes.
    fn built_in(
        &self,
        name: &Name,
        arguments: &[Argument],
        wanted: Wanted,
    ) -> Result<Option<Item<'g>>, Diagnostic> {
        let tensor = |argument: &Argument| self.tensor(&argument.value, None);
        let datum = match (name.text.as_str(), arguments) {
            _ if arguments.iter().any(|argument| argument.name.is_some()) => return Ok(None),
            ("shape", [x]) => Datum::list(tensor(x)?.shape()),
            ("rank", [x]) => tensor(x)?.rank().into(),
            ("dtype", [x]) => Datum::DType(tensor(x)?.dtype()),
            ("dim", [x, axis]) => {
                let at = self.attribute(&axis.value, AttributeKind::Axis)?.as_integer().unwrap_or(0);
                self.built(tensor(x)?.dim(at as isize), axis.value.span)?.into()
            }
            ("min", [a, b]) if wanted == Wanted::Size => {
                self.size(&a.value)?.minimum(self.size(&b.value)?).into()
            }
            ("max", [a, b]) if wanted == Wanted::Size => {
                self.size(&a.value)?.maximum(self.size(&b.value)?).into()
            }
            (function, [x]) => {
                let Some(dtype) = DType::from_name(function) else { return Ok(None) };
                let converted = self.tensor(&x.value, Some(dtype))?.cast(dtype);
                return self.built(Some(Item::Tensor(converted)), name.span);
            }
            _ => return Ok(None),
        };
        Ok(Some(Item::Datum(datum)))
    }
}

fn dtype_named(name: &str, span: SourceSpan) -> Result<DType, Diagnostic> {
    let names = || DType::ALL.iter().map(|dtype| dtype.name());
    let help = || format!("the dtypes are {}", names().collect::<Vec<_>>().join(", "));
    DType::from_name(name).ok_or_else(|| span.unknown("dtype", name, []).with_help(help()))
}

/// Works out a call whose operands are all numbers or sizes.
fn fold(name: &Name, operands: &[Item<'_>], wanted: Wanted) -> Result<Option<Datum>, Diagnostic> {
    let datum = |item: &Item<'_>| if let Item::Datum(datum) = item { Some(datum.clone()) } else { None };
    let Some(data) = operands.iter().map(datum).collect::<Option<Vec<Datum>>>() else { return Ok(None) };
    let divides = wanted != Wanted::Size && matches!(name.text.as_str(), "div" | "rem");
    if divides
        && data.iter().any(|datum| matches!(datum, Datum::Size(_)))
        && data.iter().all(|datum| datum.as_size().is_some())
    {
        let help = "write `size(a / b)` to round down, or `f32(a) / b` not to";
        return Err(name.span.error("a division of sizes is ambiguous here").with_help(help));
    }
    match Datum::fold_sizes(&name.text, &data).filter(|_| !divides) {
        Some(Datum::Size(size)) if !size.is_valid() => {
            Err(name.span.error("this size overflows, or divides by 0"))
        }
        folded => Ok(folded.or_else(|| Datum::fold_reals(&name.text, &data))),
    }
}
