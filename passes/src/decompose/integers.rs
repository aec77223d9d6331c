//! What an expression shows of its small integers: their range, and the bytes that they were unpacked from.

use tensmith_ir::{BinaryOp, DType, Dim, Expr, Op, View};

use super::under_view;

/// How many ops deep a range is looked for, which is more than unpacking and widening take.
const DEEPEST: usize = 12;

/// The least and the greatest value that some integers may have.
#[derive(Clone, Copy)]
pub(super) struct Range {
    pub low: i128,
    pub high: i128,
}

impl Range {
    /// Whether `dtype` holds each of them.
    pub fn fits(self, dtype: DType) -> bool {
        let exact = dtype.significand_bits().map(|bits| (-1 << bits, 1 << bits));
        let held = if dtype.is_integer() { dtype.integer_range() } else { exact };
        held.is_some_and(|(low, high)| low <= self.low && self.high <= high)
    }

    pub fn minus(self, other: Range) -> Range {
        Range { low: self.low - other.high, high: self.high - other.low }
    }
}

/// The range of `x`, if it is of integers.
pub(super) fn range(x: Expr<'_>) -> Option<Range> {
    range_within(x, DEEPEST)
}

fn range_within(x: Expr<'_>, depth: usize) -> Option<Range> {
    let dtype = Some(x.dtype()).filter(|dtype| dtype.is_integer())?;
    let (low, high) = dtype.integer_range()?;
    let narrower = || {
        let (op, operands) = under_view(x).0.definition()?;
        let deeper = depth.checked_sub(1)?;
        let of = |position: usize| range_within(operands[position], deeper);
        match op {
            Op::Scalar(value) => value.as_int().map(|value| Range { low: value, high: value }),
            Op::Cast(_) => of(0),
            Op::Binary(BinaryOp::Sub) => Some(of(0)?.minus(of(1)?)),
            Op::Binary(BinaryOp::And) => {
                let masks = [of(0)?, of(1)?].into_iter().filter(|mask| mask.low >= 0);
                Some(Range { low: 0, high: masks.map(|mask| mask.high).min()? })
            }
            Op::Binary(BinaryOp::Shr) => {
                let bits = splat(operands[1])
                    .filter(|&bits| bits >= 0.0 && bits < 8.0 * dtype.size_bytes() as f64)?;
                of(0).map(|whole| Range { low: whole.low >> bits as u32, high: whole.high >> bits as u32 })
            }
            Op::Concat { .. } if operands.len() <= u8::BITS as usize => {
                let pieces: Vec<Range> = (0..operands.len()).map(of).collect::<Option<_>>()?;
                pieces.into_iter().reduce(|a, b| Range { low: a.low.min(b.low), high: a.high.max(b.high) })
            }
            _ => None,
        }
    };
    Some(narrower().filter(|range| range.fits(dtype)).unwrap_or(Range { low, high }))
}

/// The literal that each element of `x` is.
pub(super) fn splat(x: Expr<'_>) -> Option<f64> {
    match under_view(x).0.definition()? {
        (Op::Scalar(value), _) => Some(value.to_f64()),
        _ => None,
    }
}

/// The matrix `codes - lowest` in fields of `bits` bits along its rows, with the first of a byte lowest.
pub(super) fn packed(codes: Expr<'_>, lowest: i128, bits: usize) -> Expr<'_> {
    if lowest == 0
        && let Some(bytes) = unpacked_from(codes, bits)
    {
        return bytes;
    }
    let fields = if lowest == 0 { codes } else { codes.cast(DType::I32) - lowest as i64 }.cast(DType::U8);
    let per_byte = 8 / bits;
    let fields = fields.unflatten(1, &[codes.dim(1).floor_div(per_byte), per_byte.into()]);
    (1..per_byte).fold(fields.at(2, 0), |byte, field| byte | (fields.at(2, field) << (field * bits) as i64))
}

/// The bytes, if `codes` is [`Expr::unpack_bits`] of them.
fn unpacked_from(codes: Expr<'_>, bits: usize) -> Option<Expr<'_>> {
    let per_byte = 8 / bits;
    let (masked, view) = under_view(codes);
    let (Op::Binary(BinaryOp::And), operands) = masked.definition()? else { return None };
    let (Op::Binary(BinaryOp::Shr), shifted) = operands[0].definition()? else { return None };
    let by_fields = [codes.dim(0), codes.dim(1).floor_div(per_byte), per_byte.into()];
    let by_fields = view.then(&View::contiguous(&by_fields));
    let [bytes, shifts] = [0, 1].map(|position| shifted[position].view(by_fields.clone()));

    let (list, spread) = under_view(shifts);
    let is_unpacking = codes.dtype() == DType::U8
        && splat(operands[1]) == Some(f64::from((1 << bits) - 1))
        && under_view(bytes).1.top().strides[2] == Dim::ZERO
        && spread == View::broadcast(&[per_byte.into()], by_fields.shape())
        && counts_by(list, bits);
    is_unpacking.then(|| bytes.at(2, 0))
}

/// Whether `list` is `0, step, 2 * step, ...` up to a byte's bits.
fn counts_by(list: Expr<'_>, step: usize) -> bool {
    match list.definition() {
        Some((Op::Constant(constant), _)) => {
            constant.tensor().len() == 8 / step
                && constant.tensor().iter().map(|shift| shift.bits()).eq((0..8).step_by(step))
        }
        _ => list.value() == (list.builder().iota(8 / step) * step as i64).cast(DType::U8).value(),
    }
}
