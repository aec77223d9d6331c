//! What an expression stands for: a tensor, or something that is known while the program is built.

use std::fmt;
use std::sync::Arc;

use crate::dim::write_name;
use crate::{
    BinaryOp, Builder, DType, Dim, Expr, PointwiseRun, Real, Scalar, Tensor, Type, UnaryOp, View, Window,
    interpret,
};

/// The value of an expression.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Item<'g> {
    Tensor(Expr<'g>),
    Datum(Datum),
}

/// An attribute's value, or a literal that has no dtype yet. Most are made with `into`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Datum {
    Integer(i128),
    Float(Real),
    Bool(bool),
    /// A size that depends on symbols. A constant one is an `Integer`.
    Size(Dim),
    DType(DType),
    Type(Type),
    Name(String),
    List(Vec<Datum>),
    /// An index map, which only a rule's pattern can bind.
    View(View),
    /// The windows of a reduction, which only a pattern can bind.
    Window(Arc<Window>),
    /// Pointwise ops, which only a pattern can bind.
    Run(Arc<PointwiseRun>),
    /// An attribute that was left out, for the function to work out.
    Absent,
}

impl From<Dim> for Datum {
    fn from(dim: Dim) -> Datum {
        dim.as_const().map_or(Datum::Size(dim), |value| Datum::Integer(value.into()))
    }
}

impl From<usize> for Datum {
    fn from(value: usize) -> Datum {
        Datum::Integer(value as i128)
    }
}

impl From<f64> for Datum {
    fn from(value: f64) -> Datum {
        Datum::Float(value.into())
    }
}

impl From<Real> for Datum {
    fn from(value: Real) -> Datum {
        Datum::Float(value)
    }
}

impl From<bool> for Datum {
    fn from(value: bool) -> Datum {
        Datum::Bool(value)
    }
}

impl From<DType> for Datum {
    fn from(dtype: DType) -> Datum {
        Datum::DType(dtype)
    }
}

impl From<Window> for Datum {
    fn from(window: Window) -> Datum {
        Datum::Window(Arc::new(window))
    }
}

impl From<PointwiseRun> for Datum {
    fn from(run: PointwiseRun) -> Datum {
        Datum::Run(Arc::new(run))
    }
}

impl From<&str> for Datum {
    fn from(name: &str) -> Datum {
        Datum::Name(name.into())
    }
}

impl<T: Into<Datum>> From<Option<T>> for Datum {
    fn from(value: Option<T>) -> Datum {
        value.map_or(Datum::Absent, Into::into)
    }
}

/// The shortest spelling that converts back to the same element.
impl From<Scalar> for Datum {
    fn from(element: Scalar) -> Datum {
        match element.as_int() {
            Some(value) if element.dtype() == DType::Bool => Datum::Bool(value != 0),
            Some(value) => Datum::Integer(value),
            None => {
                let short = element.to_string().parse().ok();
                short
                    .filter(|&short| Scalar::from_f64(element.dtype(), short) == element)
                    .unwrap_or(element.to_f64())
                    .into()
            }
        }
    }
}

impl Datum {
    /// A list of `items`.
    pub fn list(items: impl IntoIterator<Item = impl Into<Datum>>) -> Datum {
        Datum::List(items.into_iter().map(Into::into).collect())
    }
}

/// What the parsers and the registry ask of a value.
#[doc(hidden)]
impl Datum {
    /// An integer that fits 64 bits.
    pub fn as_integer(&self) -> Option<i64> {
        if let Datum::Integer(value) = *self { value.try_into().ok() } else { None }
    }

    /// An integer or a symbolic size.
    pub fn as_size(&self) -> Option<Dim> {
        if let Datum::Size(dim) = *self { Some(dim) } else { self.as_integer().map(Dim::from) }
    }

    /// An integer or a float.
    pub fn as_real(&self) -> Option<f64> {
        match *self {
            Datum::Integer(value) => Some(value as f64),
            Datum::Float(value) => Some(value.get()),
            _ => None,
        }
    }

    /// The items of a list.
    pub fn as_list(&self) -> Option<&[Datum]> {
        if let Datum::List(items) = self { Some(items) } else { None }
    }

    /// The dtype that this takes when no tensor stands beside it.
    pub fn natural_dtype(&self) -> DType {
        match self {
            Datum::Integer(_) | Datum::Size(_) => DType::I64,
            Datum::Bool(_) => DType::Bool,
            Datum::List(items) => items.iter().map(Datum::natural_dtype).min().unwrap_or(DType::F32),
            _ => DType::F32,
        }
    }

    /// A number as an element of `dtype`. Floats round, and anything else must be exact.
    pub fn to_scalar(&self, dtype: DType) -> Result<Scalar, String> {
        let (element, is_exact) = match *self {
            Datum::Bool(value) => (Scalar::from_int(dtype, value.into()), true),
            Datum::Integer(value) => {
                (Scalar::from_int(dtype, value), Scalar::from_int(dtype, value).as_int() == Some(value))
            }
            Datum::Float(value) => (
                Scalar::from_f64(dtype, value.get()),
                Scalar::from_f64(dtype, value.get()).to_f64() == value.get(),
            ),
            _ => return Err(format!("expected a tensor or a number, but found `{self}`")),
        };
        if is_exact || dtype.is_float() {
            return Ok(element);
        }
        Err(format!("{self} is not a value of {dtype}\nhelp: cast the other operand first"))
    }

    /// A number, or nested lists of numbers, as a tensor.
    pub fn to_tensor(&self, dtype: DType) -> Result<Tensor, String> {
        let (mut shape, mut level) = (Vec::new(), vec![self]);
        while let Some(first) = level.first().and_then(|first| first.as_list()) {
            let rows = level.iter().map(|row| row.as_list().filter(|row| row.len() == first.len()));
            let rows = rows.collect::<Option<Vec<_>>>().ok_or("the rows of this literal differ in length")?;
            shape.push(first.len());
            level = rows.into_iter().flatten().collect();
        }
        let elements = level.iter().map(|number| number.to_scalar(dtype)).collect::<Result<Vec<_>, _>>()?;
        Tensor::from_fn(dtype, &shape, |position| elements[position]).map_err(|error| error.to_string())
    }

    /// A literal or a size as a value of `dtype`. A large literal becomes a weight named `name`.
    pub fn to_expr<'g>(&self, g: &'g Builder, dtype: DType, name: &str) -> Result<Expr<'g>, String> {
        match self {
            Datum::Size(size) => Ok(g.size_as(*size, dtype)),
            _ => Ok(g.weight(name, self.to_tensor(dtype)?)),
        }
    }

    /// Arithmetic on sizes, in which `/` rounds down. `None` if this is not such arithmetic.
    pub fn fold_sizes(function: &str, arguments: &[Datum]) -> Option<Datum> {
        let sizes: Vec<Dim> = arguments.iter().map(Datum::as_size).collect::<Option<_>>()?;
        Some(Datum::from(match (function, &sizes[..]) {
            ("neg", &[a]) => -a,
            ("add", &[a, b]) => a + b,
            ("sub", &[a, b]) => a - b,
            ("mul", &[a, b]) => a * b,
            ("div", &[a, b]) => a.floor_div(b),
            ("rem", &[a, b]) => a.modulo(b),
            ("min" | "minimum", &[a, b]) => a.minimum(b),
            ("max" | "maximum", &[a, b]) => a.maximum(b),
            _ => return None,
        }))
    }

    /// A pointwise function of numbers, in `f64`. `None` if this is not one.
    pub fn fold_reals(function: &str, arguments: &[Datum]) -> Option<Datum> {
        let real = |datum: &Datum| Some(Scalar::from_f64(DType::F64, datum.as_real()?));
        let result = match arguments {
            [x] => interpret::unary(
                UnaryOp::from_name(function).filter(|op| op.domain().contains(DType::F64))?,
                real(x)?,
            ),
            [a, b] => {
                let op = BinaryOp::from_name(function).filter(|op| op.domain().contains(DType::F64))?;
                interpret::binary(op, real(a)?, real(b)?)
            }
            _ => return None,
        };
        Some(result.to_f64().into())
    }
}

impl fmt::Display for Datum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Datum::Integer(value) => value.fmt(f),
            Datum::Float(value) => value.fmt(f),
            Datum::Bool(value) => value.fmt(f),
            Datum::Size(size) => size.fmt(f),
            Datum::DType(dtype) => dtype.fmt(f),
            Datum::Type(ty) => ty.fmt(f),
            Datum::Name(name) => write_name(f, name),
            Datum::List(items) => {
                write!(f, "[{}]", items.iter().map(Datum::to_string).collect::<Vec<_>>().join(", "))
            }
            Datum::View(view) => view.fmt(f),
            Datum::Window(window) => window.fmt(f),
            Datum::Run(run) => run.fmt(f),
            Datum::Absent => f.write_str("_"),
        }
    }
}
