//! The functions that generated code calls, one element at a time, in place of expanding them.
//!
//! Invariant: each takes and gives `f64`, and is named as the operation is in the text form.

use std::f64::consts::FRAC_1_SQRT_2;

use super::{Op, Ty, Un, Val};

/// Calls the function `name` on floats of any one width.
pub(super) fn call<'p>(name: &'static str, arguments: &[Val<'p>]) -> Val<'p> {
    call_if(arguments[0].program.constant(Ty::I32, u64::MAX), name, arguments, arguments[0])
}

/// The function's value where `mask` is set, and `otherwise` elsewhere.
pub(super) fn call_if<'p>(
    mask: Val<'p>,
    name: &'static str,
    arguments: &[Val<'p>],
    otherwise: Val<'p>,
) -> Val<'p> {
    let mut operands = vec![mask];
    operands.extend([&otherwise].into_iter().chain(arguments).map(|x| x.convert(Un::Resize, Ty::F64)));
    mask.program.node(Op::CallIf(name), Ty::F64, &operands).convert(Un::Resize, otherwise.ty())
}

macro_rules! functions {
    ($($name:ident($($argument:ident),*) = $value:expr;)*) => {
        /// Where the function of this name is.
        pub(crate) fn address(name: &str) -> Option<usize> {
            $(extern "C" fn $name($($argument: f64),*) -> f64 { $value })*
            match name {
                $(stringify!($name) => Some(($name as *const u8).expose_provenance()),)*
                _ => None,
            }
        }
    };
}

functions! {
    sin(x) = libm::sin(x);
    cos(x) = libm::cos(x);
    tan(x) = libm::tan(x);
    asin(x) = libm::asin(x);
    acos(x) = libm::acos(x);
    atan(x) = libm::atan(x);
    sinh(x) = libm::sinh(x);
    cosh(x) = libm::cosh(x);
    asinh(x) = libm::asinh(x);
    acosh(x) = if x < 1.0 { f64::NAN } else { libm::acosh(x) };
    atanh(x) = libm::atanh(x);
    erf(x) = libm::erf(x);
    gelu(x) = x * (0.5 * libm::erfc(-x * FRAC_1_SQRT_2));
    pow(x, y) = libm::pow(x, y);
    rem(x, y) = libm::fmod(x, y);
    atan2(y, x) = libm::atan2(y, x);
}
