//! The guards that every rule can use.

use std::sync::Arc;

use tensmith_ir::{Answer, DeviceKind, Dim, GpuKind, Op, Refusal, Scalar, Trend, View};

use super::Parameter::{self, Attribute, Number, Value};
use super::moderate::is_moderate;
use super::{Arguments, Facts, Guard, classes};

pub(super) type Verdict = Result<(), Refusal>;
type Row = (&'static str, &'static [Parameter], fn(&Arguments<'_>) -> Verdict, &'static str);

#[rustfmt::skip]
const GUARDS: &[Row] = &[
    ("on_cpu", &[], |a| device(a, "the CPU", !a.on_gpu()), "The device is the CPU."),
    ("on_gpu", &[], |a| device(a, "a GPU", a.on_gpu()), "The device is a GPU, real or soft."),
    ("on_xpu", &[], |a| device(a, "an XPU", on_xpu(a)), "The device is a GPU of the `xpu` kind."),
    ("is_float", &[Value], |a| dtype(a, "a float", |x| x.is_float()), "Its dtype is a float of any width."),
    ("is_half", &[Value], |a| dtype(a, "f16 or bf16", |x| x.is_half()), "Its dtype is `f16` or `bf16`."),
    ("is_integer", &[Value], |a| dtype(a, "an integer", |x| x.is_integer()), "Its dtype is an integer, signed or not."),
    ("fits_in", &[Value, Value], fits_in, "Every value of the first's dtype is a value of the second's."),
    ("is_constant", &[Value], is_constant, "It depends on weights and literals alone, so work on it is done once."),
    ("is_moderate", &[Value], is_moderate, "It is a weight, or a small constant, and each element is 0 or between 2⁻⁶³ and 2³² in size. This reads it, so put it last."),
    ("is_quantized", &[Value], is_quantized, "It is expanded from blocks or integers, so a weight that is made from it would be larger."),
    ("is_contiguous", &[Value], is_contiguous, "Its elements lie in row-major order, with no gaps."),
    ("is_broadcast", &[Value], is_broadcast, "Some axis repeats one element: its stride is 0."),
    ("varies_only_along", &[Value, Number], varies_only_along, "It repeats along every axis but this one."),
    ("repeats_along", &[Value, Number], repeats_along_one, "It repeats along this axis."),
    ("has_elements", &[Value], has_elements, "No axis is empty."),
    ("is_same_matrix", &[Value, Value], is_same_matrix, "The first is, in its last two axes, the whole of a matrix of the second's size, or of its transpose."),
    ("is_one_matrix", &[Value], is_one_matrix, "It repeats along every axis but the last two."),
    ("counts_along", &[Value, Number], counts_along, "Each element is its own index along this axis, whose size is not fixed at 1."),
    ("bias_like", &[Value], bias_like, "It is an input or a weight, or has a lower rank, or is broadcast or expanded."),
    ("users_pointwise", &[Value], users_pointwise, "Every user is pointwise, looking through views. An output is not."),
    ("used_once", &[Value], used_once, "One node reads it, or it is only an output. A view is a node here."),
    ("is_stored", &[Value], is_stored, "It is in memory anyway: an input, or a value with several users."),
    ("ends_half_product", &[Value], classes::ends_half_product, "`ends_product` holds, and the product's operands are half floats."),
    ("ends_product", &[Value], classes::ends_product, "It is a product or a convolution, perhaps scaled, shifted, summed, cast or viewed, and no value on that way has two users."),
    ("discards", &[Value, Value], discards, "The first may have fewer elements than the second, and repeats none."),
    ("shorter_from_left", &[Value, Value, Value], |a| is_shorter(a, 0), "`(a @ b) @ c` may take less arithmetic than `a @ (b @ c)`."),
    ("shorter_from_right", &[Value, Value, Value], |a| is_shorter(a, 1), "`a @ (b @ c)` may take less arithmetic than `(a @ b) @ c`."),
    ("may_unfuse_half", &[Value], may_unfuse_half, "This bias is not half precision, or `--unfuse-half` is given, or the device is an XPU and the bias was just narrowed by a cast."),
    ("is_finite", &[Number], is_finite, "The number is neither infinite nor NaN."),
    ("is_normal", &[Number, Value], is_normal, "The number keeps its full precision in the tensor's float dtype: it is not 0, subnormal, infinite or NaN there."),
    ("is_power_of_two", &[Number], is_power_of_two, "The number, or its negation, is 2 to a whole power."),
    ("is_increasing", &[Attribute], |a| classes::has_trend(a, Trend::Increasing), "The op or the run never falls, and gives NaN for NaN alone."),
    ("is_decreasing", &[Attribute], |a| classes::has_trend(a, Trend::Decreasing), "The op or the run never rises, and gives NaN for NaN alone."),
    ("is_linear", &[Attribute], classes::is_linear, "The op is `sum`, `mean`, `add`, `sub` or `neg`, or the run only scales by numbers and casts to floats other than `f16`."),
    ("is_extreme", &[Attribute], classes::is_extreme, "The op picks the greatest or the least."),
    ("is_idempotent", &[Attribute], classes::is_idempotent, "Of copies of one number, the op gives that number."),
    ("has_terms", &[Attribute], classes::has_terms, "The windows of a `pool` are not empty."),
    ("is_uniform", &[Value, Attribute], classes::is_uniform, "It repeats within each of these windows."),
    ("sees_past_padding", &[Attribute, Value, Attribute], classes::sees_past_padding, "Each of these windows, over the tensor with this padding before it, holds some of the tensor."),
];

pub(crate) fn builtin() -> Vec<Guard> {
    GUARDS
        .iter()
        .map(|&(name, parameters, test, about)| Guard::new(name, parameters, about, Arc::new(test)))
        .collect()
}

macro_rules! require {
    ($holds:expr, $($reason:tt)*) => {
        if $holds { Ok(()) } else { Err(Refusal::new(format!($($reason)*))) }
    };
}
pub(super) use require;

fn device(arguments: &Arguments<'_>, wanted: &str, holds: bool) -> Verdict {
    require!(holds, "the device is {}, not {wanted}", arguments.device())
}

fn on_xpu(arguments: &Arguments<'_>) -> bool {
    arguments.setting.kind == DeviceKind::Gpu(GpuKind::Xpu)
}

fn dtype(arguments: &Arguments<'_>, wanted: &str, test: fn(tensmith_ir::DType) -> bool) -> Verdict {
    let x = arguments.value(0)?;
    require!(test(x.dtype()), "`{}` is {}, not {wanted}", x.name(), x.dtype())
}

fn fits_in(arguments: &Arguments<'_>) -> Verdict {
    let (x, wider) = (arguments.value(0)?, arguments.value(1)?);
    require!(x.dtype().fits_in(wider.dtype()), "{} does not hold every value of {}", wider.dtype(), x.dtype())
}

fn is_constant(arguments: &Arguments<'_>) -> Verdict {
    let x = arguments.value(0)?;
    require!(x.is_constant(), "`{}` depends on an input", x.name())
}

fn is_quantized(arguments: &Arguments<'_>) -> Verdict {
    /// A view, a scale, a zero point and a cast.
    const LONGEST_EXPANSION: usize = 5;
    fn is_expanded(x: Facts<'_>, depth: usize) -> bool {
        let form = x.forms.oldest(x.class);
        let mut operands = form.operands().iter().map(|&class| Facts { class, ..x });
        match x.forms.op(form) {
            Op::Dequantize(_) => true,
            Op::Cast(_) if operands.clone().all(|operand| operand.dtype().is_integer()) => true,
            Op::View(_) | Op::Cast(_) | Op::Binary(_) => {
                depth > 0 && operands.any(|x| is_expanded(x, depth - 1))
            }
            _ => false,
        }
    }
    let x = arguments.value(0)?;
    require!(is_expanded(x, LONGEST_EXPANSION), "`{}` is not quantized", x.name())
}

fn is_contiguous(arguments: &Arguments<'_>) -> Verdict {
    let x = arguments.value(0)?;
    require!(x.layout().is_contiguous(), "`{}` is laid out as {}", x.name(), x.layout())
}

fn is_broadcast(arguments: &Arguments<'_>) -> Verdict {
    let x = arguments.value(0)?;
    require!(x.layout().repeats(), "no axis of `{}` repeats", x.name())
}

fn varies_only_along(arguments: &Arguments<'_>) -> Verdict {
    let (x, axis) = (arguments.value(0)?, arguments.number(1)?);
    let axis = if axis < 0.0 { axis + x.shape().len() as f64 } else { axis };
    repeats_along(x, (0..x.shape().len()).filter(|&other| other as f64 != axis))
}

fn repeats_along_one(arguments: &Arguments<'_>) -> Verdict {
    let (x, axis) = (arguments.value(0)?, arguments.number(1)?);
    let rank = x.shape().len() as f64;
    let axis = if axis < 0.0 { axis + rank } else { axis };
    require!((0.0..rank).contains(&axis), "`{}` has no such axis", x.name())?;
    repeats_along(x, [axis as usize].into_iter())
}

fn has_elements(arguments: &Arguments<'_>) -> Verdict {
    let x = arguments.value(0)?;
    let holds = x.shape().iter().all(|&size| x.forms.assumptions.reaches(size, 1));
    if holds { Ok(()) } else { Err(arguments.unknown(format!("`{}` may be empty", x.name()))) }
}

fn is_same_matrix(arguments: &Arguments<'_>) -> Verdict {
    let (x, matrix) = (arguments.value(0)?, arguments.value(1)?);
    let is_whole = || {
        let layer = x.strides().map(|_| x.layout().top().clone())?;
        let size = matrix.shape().last_chunk::<2>()?;
        let plain = View::contiguous(size).top().strides.clone();
        let strides = layer.strides.last_chunk::<2>()?;
        let is_aligned = *strides == plain[..] || *strides == [plain[1], plain[0]];
        let is_one = Dim::product(x.source().shape()) == Dim::product(size);
        Some(is_one && is_aligned && layer.offset == Dim::ZERO && layer.shape.ends_with(size))
    };
    require!(is_whole() == Some(true), "`{}` is not the whole of one such matrix", x.name())
}

fn is_stored(arguments: &Arguments<'_>) -> Verdict {
    let x = arguments.value(0)?;
    let source = x.source();
    if source.ops().any(|(op, _)| matches!(op, Op::Input(_))) {
        return Ok(());
    }
    let users = source.users().ok_or_else(|| unknown_users(arguments, x))?;
    require!(users.windows(2).any(|pair| pair[0] != pair[1]), "`{}` has one user", x.name())
}

fn is_one_matrix(arguments: &Arguments<'_>) -> Verdict {
    let x = arguments.value(0)?;
    repeats_along(x, 0..x.shape().len().saturating_sub(2))
}

/// Passes if the element at index 0 of each of `axes` can stand for the whole axis. It must then
/// exist even when the axis is empty, as it does in the source of a broadcast.
fn repeats_along(x: Facts<'_>, mut axes: impl Iterator<Item = usize>) -> Verdict {
    let own = x.forms.as_view(x.class).and_then(|(_, view)| view.as_strided());
    let (layout, is_empty) = (x.layout(), x.shape().contains(&Dim::ZERO));
    let has_elements = || x.source().shape().iter().all(|&size| x.forms.assumptions.reaches(size, 1));
    axes.try_for_each(|axis| {
        let is_broadcast = || own.is_some_and(|layer| layer.strides[axis] == Dim::ZERO) && has_elements();
        let repeats = layout.top().strides[axis] == Dim::ZERO && x.shape()[axis].at_least(1).is_yes();
        require!(!is_empty && (repeats || is_broadcast()), "`{}` may vary along axis {axis}", x.name())
    })
}

fn counts_along(arguments: &Arguments<'_>) -> Verdict {
    let (x, axis) = (arguments.value(0)?, arguments.number(1)?);
    let axis = if axis < 0.0 { axis + x.shape().len() as f64 } else { axis };
    // An axis of one element may be broadcast further on, and would then count nothing.
    let is_single = x.shape().get(axis as usize) == Some(&Dim::ONE);
    require!(!is_single, "`{}` has one element along axis {axis}", x.name())?;
    let unit = |other: usize| if other as f64 == axis { Dim::ONE } else { Dim::ZERO };
    let counting = View::strided(x.shape().to_vec(), (0..x.shape().len()).map(unit).collect(), Dim::ZERO);
    let is_exact = |len: Dim| {
        let most =
            x.dtype().significand_bits().map_or(Scalar::greatest(x.dtype()).as_int(), |bits| Some(1 << bits));
        most.is_some_and(|most| len.range().1 - 1 <= most)
    };
    let is_iota = x.source().ops().any(|(op, operands)| match op {
        Op::Cast(_) => x
            .forms
            .of(operands[0])
            .iter()
            .any(|form| matches!(*x.forms.op(form), Op::Iota(len) if is_exact(len))),
        _ => matches!(op, Op::Iota(_)),
    });
    require!(is_iota && x.layout() == counting, "`{}` is not the index along axis {axis}", x.name())
}

fn bias_like(arguments: &Arguments<'_>) -> Verdict {
    let bias = arguments.value(0)?;
    let source = bias.source();
    let is_given = bias.is_constant() || source.ops().any(|(op, _)| matches!(op, Op::Input(_)));
    let is_smaller = source.shape().len() < bias.shape().len() || bias.layout().repeats();
    require!(
        is_given || is_smaller,
        "`{}` is computed at its full size, {}",
        bias.name(),
        bias.forms.ty(bias.class)
    )
}

fn unknown_users(arguments: &Arguments<'_>, x: Facts<'_>) -> Refusal {
    arguments.unknown(format!("a rewrite made `{}`, so its users are not known", x.name()))
}

fn users_pointwise(arguments: &Arguments<'_>) -> Verdict {
    let x = arguments.value(0)?;
    match x.users().ok_or_else(|| unknown_users(arguments, x))?.into_iter().find(|user| !user.is_pointwise())
    {
        None => Ok(()),
        Some(user) if user.op() == "output" => {
            Err(Refusal::new(format!("`{}` is an output of the graph", x.name())))
        }
        Some(user) => Err(Refusal::new(format!(
            "`{}` feeds {} `{}`, which is not pointwise",
            x.name(),
            user.op(),
            user.node()
        ))),
    }
}

fn used_once(arguments: &Arguments<'_>) -> Verdict {
    let x = arguments.value(0)?;
    let values = x.forms.values(x.class);
    let users = values.iter().flat_map(|&value| x.forms.users(value));
    let mut users =
        users.map(|user| user.map(|user| x.forms.class_of(user))).filter(|&user| user != Some(x.class));
    let first = users.next().ok_or_else(|| unknown_users(arguments, x))?;
    require!(users.all(|user| user == first), "`{}` has more than one user", x.name())
}

fn discards(arguments: &Arguments<'_>) -> Verdict {
    let (part, whole) = (arguments.value(0)?, arguments.value(1)?);
    let count = |x: Facts<'_>| x.forms.ty(x.class).element_count();
    let repeats = part.forms.as_view(part.class).is_some_and(|(_, view)| view.repeats());
    let may_be_fewer =
        count(part) != count(whole) && !repeats && count(part).at_most(count(whole)) != Answer::No;
    require!(may_be_fewer, "`{}` has as many elements as `{}`, or repeats some", part.name(), whole.name())
}

/// A chain has too many orders to add them all, so only a step that may gain is taken. `first` is the
/// position of the product that would be done first.
fn is_shorter(arguments: &Arguments<'_>, first: usize) -> Verdict {
    let rows_and_columns = |position: usize| match arguments.value(position)?.shape() {
        [leading @ .., columns] => Ok((Dim::product(leading), *columns)),
        [] => Err(Refusal::new("a factor is not a matrix")),
    };
    let ((a_rows, k), (b_rows, l), (_, n)) =
        (rows_and_columns(0)?, rows_and_columns(1)?, rows_and_columns(2)?);
    let multiplies = [a_rows * l * (k + n), (b_rows * l + a_rows * k) * n];
    let (own, other) = (multiplies[first], multiplies[1 - first]);
    require!(!other.at_most(own).is_yes(), "that order takes {own} multiplications, and the other {other}")
}

fn may_unfuse_half(arguments: &Arguments<'_>) -> Verdict {
    let bias = arguments.value(0)?;
    let narrows = |(op, operands): (&Op, &[_])| matches!(op, Op::Cast(to) if bias.forms.ty(operands[0]).dtype.is_float() && bias.forms.ty(operands[0]).dtype.size_bytes() > to.size_bytes());
    let is_exempt = arguments.setting.unfuse_half || (on_xpu(arguments) && bias.source().ops().any(narrows));
    require!(
        !bias.dtype().is_half() || is_exempt,
        "`{}` is {}, and unfusing would round twice; --unfuse-half allows it",
        bias.name(),
        bias.dtype()
    )
}

fn is_finite(arguments: &Arguments<'_>) -> Verdict {
    let number = arguments.number(0)?;
    require!(number.is_finite(), "`{}` is {number}", arguments.given[0].0)
}

fn is_normal(arguments: &Arguments<'_>) -> Verdict {
    let (number, dtype) = (arguments.number(0)?, arguments.value(1)?.dtype());
    let bits = dtype.significand_bits().ok_or_else(|| Refusal::new(format!("{dtype} is not a float")))?;
    let least = Scalar::from_bits(dtype, 1 << (bits - 1)).to_f64();
    let fits = number.abs() >= least && Scalar::from_f64(dtype, number).to_f64().is_finite();
    require!(fits, "`{}` is {number:?}, which is not a normal {dtype}", arguments.given[0].0)
}

fn is_power_of_two(arguments: &Arguments<'_>) -> Verdict {
    let number = arguments.number(0)?;
    let has_no_fraction = number.to_bits().trailing_zeros() >= f64::MANTISSA_DIGITS - 1;
    require!(
        number.is_normal() && has_no_fraction,
        "`{}` is {number:?}, not a power of two",
        arguments.given[0].0
    )
}
