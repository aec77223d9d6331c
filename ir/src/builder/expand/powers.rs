//! Powers of any two dtypes.
//!
//! Invariant: a whole power of an integer is a product of integers, so it is exact and wraps.

use crate::{DType, Expr, Op, Scalar};

impl<'g> Expr<'g> {
    /// `self` to the power of `exponent`, in the dtype of `self`.
    #[track_caller]
    pub fn power(self, exponent: Expr<'g>) -> Expr<'g> {
        let _call = self.builder.enter();
        let dtype = self.dtype();
        let literal = exponent.repeated_literal();
        let keeps_its_value = |to: DType| literal.is_some_and(|x| x.cast(to).cast(x.dtype()) == x);
        if dtype.is_integer() && exponent.dtype().is_integer() {
            self.integer_power(exponent)
        } else if dtype.is_integer() && keeps_its_value(DType::U32) {
            self.integer_power(exponent.converted(DType::U32))
        } else if dtype == exponent.dtype() {
            self.pow(exponent)
        } else if dtype.is_float() && (keeps_its_value(dtype.widened()) || fits_f32(exponent.dtype())) {
            self.widely(|x| x.pow(exponent.converted(x.dtype())))
        } else {
            self.cast(DType::F64).pow(exponent.cast(DType::F64)).cast(dtype)
        }
    }

    /// The power of two integers, whose dtypes may differ.
    #[track_caller]
    pub(in crate::builder) fn integer_power(self, exponent: Expr<'g>) -> Expr<'g> {
        let Some(shape) = self.builder.broadcast_shapes(&[self.shape(), exponent.shape()]) else {
            return self.fail(format!("pow: {} and {} do not broadcast", self.ty(), exponent.ty()));
        };
        match exponent.repeated_literal().and_then(Scalar::as_int) {
            Some(known @ 0..) => self.repeated_product(known).broadcast(shape),
            Some(known) => self.has_reciprocal().select(self.repeated_product(known & 1), 0).broadcast(shape),
            None => self.product_by_bits(exponent),
        }
    }

    /// The product of `count` copies, by squaring.
    #[track_caller]
    fn repeated_product(self, count: i128) -> Expr<'g> {
        match count {
            0 => self.scalar_like(1.0),
            1 => self,
            _ => {
                let root = self.repeated_product(count / 2);
                if count % 2 == 1 { root * root * self } else { root * root }
            }
        }
    }

    /// Multiplies the repeated squares that the bits of `exponent` choose.
    #[track_caller]
    fn product_by_bits(self, exponent: Expr<'g>) -> Expr<'g> {
        let width = |x: Expr<'g>| 8 * x.dtype().size_bytes() as i64;
        let mut power = self.scalar_like(1.0);
        let mut square = self;
        for bit in 0..width(self).min(width(exponent)) {
            power = ((exponent >> bit) & 1).ne(0).select(power * square, power);
            square = square * square;
        }
        if width(exponent) > width(self) {
            // By now the square has wrapped to 0 or to 1, so all the higher bits count as one.
            power = (exponent >> width(self)).ne(0).select(power * square, power);
        }
        if exponent.dtype().is_unsigned() {
            return power;
        }
        (exponent.ge(0) | self.has_reciprocal()).select(power, 0)
    }

    /// Which integers are 1 or -1.
    #[track_caller]
    fn has_reciprocal(self) -> Expr<'g> {
        self.abs().eq(1)
    }

    /// The number that every element is, if this is a literal or a view of one.
    fn repeated_literal(self) -> Option<Scalar> {
        match self.definition()? {
            (Op::Scalar(number), _) => Some(number),
            (Op::View(_), operands) => operands[0].repeated_literal(),
            _ => None,
        }
    }

    /// A cast that leaves a view of a literal as one.
    fn converted(self, dtype: DType) -> Expr<'g> {
        match self.repeated_literal() {
            Some(number) => self.builder.literal(number.cast(dtype)).broadcast(self.shape()),
            None => self.cast(dtype),
        }
    }
}

/// Whether `f32` holds every value of `dtype`. A rounded exponent could turn from odd to even.
fn fits_f32(dtype: DType) -> bool {
    dtype == DType::F32 || dtype.size_bytes() <= 2
}
