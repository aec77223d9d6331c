//! The units that costs are counted in, and the one table of what each pointwise op takes.
//!
//! Invariant: costs are integers that depend on nothing but their arguments. They rank the ways to do
//! one job; they do not predict a clock.

use tensmith_ir::{BinaryOp, Bindings, Dim, UnaryOp};

/// Counts are capped here, so that sums of costs cannot overflow.
pub const HUGE: u64 = 1 << 46;
/// The value assumed of a size that is bound inside a region, and so has no typical one from outside.
const UNKNOWN_SIZE: i64 = 64;

/// A device's rates, as round figures. They are fixed, so that code is the same on every host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Costs {
    /// The fixed cost of one step.
    pub launch_ns: u64,
    /// Memory traffic.
    pub bytes_per_ns: u64,
    /// Simple instructions on single elements in generated kernels.
    pub lane_ops_per_ns: u64,
    /// How many independent rows a reduction needs, to keep the whole device busy.
    pub rows_to_fill: i64,
}

/// The time that `amount` takes at a rate.
pub fn picoseconds(amount: u64, per_ns: u64) -> u64 {
    amount.min(HUGE).saturating_mul(1000).div_ceil(per_ns.max(1))
}

/// The value of `size` at the `typical` sizes, between 0 and [`HUGE`].
pub fn typical_count(size: Dim, typical: &Bindings) -> u64 {
    let guess = || size.substitute(&|symbol| Some(typical.get(symbol).unwrap_or(UNKNOWN_SIZE).into()));
    let count = typical.eval(size).ok().or_else(|| guess().as_const());
    count.map_or(HUGE, |count| (count.max(0) as u64).min(HUGE))
}

/// About how many simple instructions a function of one operand takes.
pub fn unary_lane_ops(op: UnaryOp) -> u64 {
    use UnaryOp::*;
    match op {
        Neg | Abs | Not | Floor | Ceil | Trunc | Round | Relu => 1,
        Sqrt => 6,
        Rsqrt | Exp => 12,
        Erf | Tanh | Sigmoid | Silu | Gelu | GeluTanh => 18,
        Expm1 | Log | Log1p | Sin | Cos => 24,
        Atan | Asin | Acos | Sinh | Cosh | Asinh | Acosh | Atanh => 36,
        _ => LIBRARY_CALL,
    }
}

/// The same for two operands.
pub fn binary_lane_ops(op: BinaryOp) -> u64 {
    match op {
        BinaryOp::Div => 6,
        BinaryOp::Pow => 60,
        BinaryOp::Atan2 | BinaryOp::Rem => LIBRARY_CALL,
        _ => 1,
    }
}

/// A function that is called for one element at a time.
const LIBRARY_CALL: u64 = 120;
