//! Writes types, constants and operations on single elements as C expressions.

use tensmith_ir::{BinaryOp, CompareOp, DType, Scalar, UnaryOp};

/// `elements.cuh` names each type as the IR does. A `bool` is a byte, 0 or 1 once it is loaded.
pub(super) fn type_name(dtype: DType) -> &'static str {
    if dtype == DType::Bool { "u8" } else { dtype.name() }
}

pub(super) fn integer(value: i64) -> String {
    if value == i64::MIN { "(-1 - 9223372036854775807)".into() } else { value.to_string() }
}

pub(super) fn constant(value: Scalar) -> String {
    let (name, bits) = (type_name(value.dtype()), value.bits());
    match (value.dtype(), value.as_int()) {
        (DType::U64, _) => format!("{bits}ull"),
        (_, Some(whole)) => format!("{name}({})", integer(whole as i64)),
        (DType::F32, _) if value.to_f64().is_finite() => format!("{:?}f", value.to_f64() as f32),
        (DType::F64, _) if value.to_f64().is_finite() => format!("{:?}", value.to_f64()),
        (dtype, _) => format!("bitcast<{name}>(u{}({bits:#x}))", 8 * dtype.size_bytes()),
    }
}

pub(super) fn unary(op: UnaryOp, dtype: DType, x: &str) -> String {
    let name = type_name(dtype);
    match op {
        UnaryOp::Neg if dtype.is_float() => format!("-{x}"),
        UnaryOp::Neg => format!("{name}(0 - wrapping({x}))"),
        UnaryOp::Abs if dtype.is_float() => format!("fabs({x})"),
        UnaryOp::Abs => format!("pick({x} < 0, {name}(0 - wrapping({x})), {x})"),
        UnaryOp::Not if dtype == DType::Bool => format!("u8(!{x})"),
        UnaryOp::Not => format!("{name}(~{x})"),
        UnaryOp::Round => format!("rint({x})"),
        UnaryOp::Rsqrt => format!("1 / sqrt({x})"),
        // C or `elements.cuh` has a function of the same name.
        _ => format!("{}({x})", op.name()),
    }
}

pub(super) fn binary(op: BinaryOp, dtype: DType, a: &str, b: &str) -> String {
    let name = type_name(dtype);
    let arithmetic = |sign: char| {
        if dtype.is_float() {
            format!("{a} {sign} {b}")
        } else {
            format!("{name}(wrapping({a}) {sign} wrapping({b}))")
        }
    };
    match op {
        BinaryOp::Add => arithmetic('+'),
        BinaryOp::Sub => arithmetic('-'),
        BinaryOp::Mul => arithmetic('*'),
        BinaryOp::Div if dtype.is_float() => arithmetic('/'),
        BinaryOp::Div => format!("quotient({a}, {b})"),
        BinaryOp::Rem if dtype.is_float() => format!("fmod({a}, {b})"),
        BinaryOp::And => format!("{name}({a} & {b})"),
        BinaryOp::Or => format!("{name}({a} | {b})"),
        BinaryOp::Xor => format!("{name}({a} ^ {b})"),
        _ => format!("{}({a}, {b})", op.name()),
    }
}

pub(super) fn compare(op: CompareOp, a: &str, b: &str) -> String {
    let sign = match op {
        CompareOp::Eq => "==",
        CompareOp::Ne => "!=",
        CompareOp::Lt => "<",
        CompareOp::Le => "<=",
    };
    format!("{a} {sign} {b}")
}

pub(super) fn select(dtype: DType, condition: &str, a: &str, b: &str) -> String {
    if dtype.is_float() { format!("{condition} ? {a} : {b}") } else { format!("pick({condition}, {a}, {b})") }
}

pub(super) fn cast(from: DType, to: DType, x: &str) -> String {
    match (to, to.integer_range()) {
        _ if from == to => x.into(),
        _ if from.is_half() => cast(DType::F32, to, &format!("widen({x})")),
        _ if to.is_half() => format!("narrow<{to}>({})", cast(from, DType::F32, x)),
        (DType::Bool, _) => format!("{x} != 0"),
        (_, Some(_)) if from.is_float() => {
            format!("saturate({x}, {}, {})", constant(Scalar::least(to)), constant(Scalar::greatest(to)))
        }
        _ => format!("{to}({x})"),
    }
}
