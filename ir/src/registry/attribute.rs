//! The attributes of a function: their kinds and their defaults.

use super::Datum;
use crate::{Dim, MAX_RANK, Type};

/// One attribute of a function.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Attribute {
    pub name: &'static str,
    pub kind: AttributeKind,
    /// `None` if it must be given, and `Absent` if the function works it out.
    pub default: Option<Datum>,
    /// The names that it may be, if it is one of a few.
    pub choices: Vec<&'static str>,
}

impl Attribute {
    /// What a function makes of this attribute if it is `Absent`, given its first operand.
    pub fn worked_out(&self, first: &Type) -> Datum {
        let on_spatial_axes = |value: usize| Datum::list(vec![value; first.rank().saturating_sub(2)]);
        match self.kind {
            AttributeKind::DType => first.dtype.into(),
            AttributeKind::Axes => Datum::list(0..first.rank()),
            AttributeKind::Counts => on_spatial_axes(1),
            AttributeKind::Sizes => on_spatial_axes(0),
            AttributeKind::Real => {
                let features = first.shape.last().and_then(|size| size.as_const());
                features.map(|features| 1.0 / (features as f64).sqrt()).into()
            }
            _ => Datum::Absent,
        }
    }

    /// Whether a call that leaves this attribute out gives it `value`.
    pub fn is_default(&self, value: &Datum, first: &Type) -> bool {
        match &self.default {
            Some(Datum::Absent) => *value == self.worked_out(first),
            Some(Datum::Integer(axis @ ..0)) => *value == Datum::Integer(axis + first.rank() as i128),
            default => default.as_ref() == Some(value),
        }
    }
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
    Window,
    /// A run of pointwise ops.
    Run,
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
            Self::Window => matches!(datum, Datum::Window(_)),
            Self::Run => matches!(datum, Datum::Run(_)),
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
            Self::Window => "windows that the pattern binds with `pool`",
            Self::Run => "a run of ops that the pattern binds with `pointwise`",
            Self::Elements => "a list of numbers",
        }
    }
}
