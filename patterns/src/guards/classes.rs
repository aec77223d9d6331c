//! Guards on the class of an op or of a run of ops, and on the windows of a reduction.

use egg::Id;
use tensmith_ir::registry::Datum;
use tensmith_ir::{BinaryOp, DType, Dim, Op, PointwiseRun, ReduceOp, Refusal, Trend, UnaryOp, Window};

use super::builtin::{Verdict, require};
use super::{Arguments, Facts};

/// How many values are looked at on the way from a sum to the product that it moves ahead of.
const LONGEST_WAY: usize = 64;

/// The first argument as a function of one element, if it is a run or the name of such a function.
fn function(arguments: &Arguments<'_>) -> Result<Option<PointwiseRun>, Refusal> {
    Ok(match arguments.attribute(0)? {
        Datum::Run(run) => Some(PointwiseRun::clone(run)),
        Datum::Name(name) => UnaryOp::from_name(name).map(|op| PointwiseRun::unary(op, DType::F32)),
        _ => None,
    })
}

fn is_one_of(arguments: &Arguments<'_>, names: &[&str]) -> Result<bool, Refusal> {
    Ok(matches!(arguments.attribute(0)?, Datum::Name(name) if names.contains(&name.as_str())))
}

pub(super) fn has_trend(arguments: &Arguments<'_>, trend: Trend) -> Verdict {
    let holds = function(arguments)?.is_some_and(|run| run.trend() == Some(trend));
    let word = if trend == Trend::Increasing { "rise" } else { "fall" };
    require!(holds, "`{}` is not known only to {word}", arguments.attribute(0)?)
}

pub(super) fn is_linear(arguments: &Arguments<'_>) -> Verdict {
    let holds = is_one_of(arguments, &["sum", "mean", "add", "sub"])?
        || function(arguments)?.is_some_and(|run| run.is_linear());
    require!(holds, "`{}` is not linear", arguments.attribute(0)?)
}

pub(super) fn is_extreme(arguments: &Arguments<'_>) -> Verdict {
    let holds = is_one_of(arguments, &["max", "min", "maximum", "minimum"])?;
    require!(holds, "`{}` picks neither the greatest nor the least", arguments.attribute(0)?)
}

pub(super) fn is_idempotent(arguments: &Arguments<'_>) -> Verdict {
    let holds = is_one_of(arguments, &["mean", "max", "min", "maximum", "minimum", "and", "or"])?;
    require!(holds, "`{}` of copies of a number is not that number", arguments.attribute(0)?)
}

fn window<'a>(arguments: &Arguments<'a>, position: usize) -> Result<&'a Window, Refusal> {
    match arguments.attribute(position)? {
        Datum::Window(window) => Ok(window),
        other => Err(Refusal::new(format!("`{other}` is not the window of a `pool`"))),
    }
}

pub(super) fn has_terms(arguments: &Arguments<'_>) -> Verdict {
    let window = window(arguments, 0)?;
    let is_filled = window.axes.iter().all(|axis| arguments.forms.assumptions.reaches(axis.taps, 1));
    if is_filled { Ok(()) } else { Err(arguments.unknown(format!("the {window} may be empty"))) }
}

pub(super) fn is_uniform(arguments: &Arguments<'_>) -> Verdict {
    let (x, window) = (arguments.value(0)?, window(arguments, 1)?);
    let layout = x.layout();
    let mut axes = window.axes.iter().zip(&layout.top().strides);
    let repeats = axes.all(|(axis, &stride)| axis.taps == Dim::ONE || stride == Dim::ZERO);
    require!(x.shape() == window.source && repeats, "`{}` may vary within the {window}", x.name())
}

/// The arguments are the windows over a padded tensor, that tensor without its padding, and the padding before it.
pub(super) fn sees_past_padding(arguments: &Arguments<'_>) -> Verdict {
    let (window, x) = (window(arguments, 0)?, arguments.value(1)?);
    let before = arguments.attribute(2)?.as_list().unwrap_or_default();
    let is_positive = |size: Dim| arguments.forms.assumptions.reaches(size, 1);
    let sees = |axis: usize| {
        let (along, size, before) = (window.axes[axis], *x.shape().get(axis)?, before.get(axis)?.as_size()?);
        let last_start = along.start + (along.count - 1) * along.stride;
        let overlaps =
            is_positive(along.start + along.taps - before) && is_positive(before + size - last_start);
        Some(size == window.source[axis] || (along.dilation == Dim::ONE && is_positive(size) && overlaps))
    };
    let holds = (0..window.axes.len()).all(|axis| sees(axis) == Some(true));
    require!(holds, "one of the {window} may hold nothing of `{}`", x.name())
}

pub(super) fn ends_product(arguments: &Arguments<'_>) -> Verdict {
    let x = arguments.value(0)?;
    let holds = leads_to_product(x, |_| true, &mut 0, &mut Vec::new());
    require!(holds, "`{}` is no scaled or shifted product that nothing else reads", x.name())
}

pub(super) fn ends_half_product(arguments: &Arguments<'_>) -> Verdict {
    let x = arguments.value(0)?;
    let holds = leads_to_product(x, DType::is_half, &mut 0, &mut Vec::new());
    require!(holds, "`{}` is no scaled or shifted product of half floats that nothing else reads", x.name())
}

fn leads_to_product(x: Facts<'_>, takes: fn(DType) -> bool, visits: &mut usize, seen: &mut Vec<Id>) -> bool {
    *visits += 1;
    let is_shared = x.users().is_some_and(|users| users.windows(2).any(|pair| pair[0] != pair[1]));
    if is_shared || x.is_constant() || *visits > LONGEST_WAY || seen.contains(&x.class) {
        return false;
    }
    seen.push(x.class);
    x.ops().any(|(op, operands)| {
        let is_linear = match op {
            Op::MatMul { .. } | Op::Conv(_) | Op::ConvTransposed(_) => {
                return takes(Facts { class: operands[0], ..x }.dtype());
            }
            Op::View(view) => !view.repeats(),
            Op::Binary(op) => matches!(op, BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul | BinaryOp::Div),
            Op::Cast(_) | Op::Mean { .. } | Op::Reduce { op: ReduceOp::Sum, .. } => true,
            _ => false,
        };
        is_linear && operands.iter().any(|&class| leads_to_product(Facts { class, ..x }, takes, visits, seen))
    })
}
