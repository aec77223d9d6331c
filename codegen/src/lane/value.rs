//! Handles on nodes, with operators, so that lane programs read like the formulas that they compute.
//!
//! A plain number as an operand takes the type of the other one. Only integer arithmetic is simplified.

use std::ops;

use super::{Bin, Cmp, Id, MultiplyAdd, Op, Program, Shift, Ty, Un};

/// A node of a program.
#[derive(Clone, Copy)]
pub(crate) struct Val<'p> {
    pub program: &'p Program,
    pub id: Id,
}

/// A value, or a number that becomes a constant.
pub(crate) trait Operand<'p> {
    fn like(self, other: Val<'p>) -> Val<'p>;
}

impl<'p> Operand<'p> for Val<'p> {
    fn like(self, _: Val<'p>) -> Val<'p> {
        self
    }
}

impl<'p> Operand<'p> for f64 {
    fn like(self, other: Val<'p>) -> Val<'p> {
        let bits = if other.ty() == Ty::F32 { (self as f32).to_bits().into() } else { self.to_bits() };
        other.program.constant(other.ty(), bits)
    }
}

impl<'p> Operand<'p> for i64 {
    fn like(self, other: Val<'p>) -> Val<'p> {
        other.program.constant(other.ty(), self as u64)
    }
}

impl<'p> Val<'p> {
    pub fn ty(self) -> Ty {
        self.program.nodes()[self.id].ty
    }

    pub fn per_lane(self) -> bool {
        self.program.nodes()[self.id].per_lane
    }

    /// The bits of a constant, with the sign extended.
    pub fn as_const(self) -> Option<i64> {
        let Op::Const(bits) = self.program.nodes()[self.id].op else { return None };
        Some(if self.ty().bytes() == 4 { (bits as i32).into() } else { bits as i64 })
    }

    /// The value of a float constant.
    pub fn as_float(self) -> Option<f64> {
        let bits = self.as_const()?;
        Some(if self.ty() == Ty::F32 {
            f32::from_bits(bits as u32).into()
        } else {
            f64::from_bits(bits as u64)
        })
    }

    /// A constant of this value's type.
    pub fn of(self, number: impl Operand<'p>) -> Val<'p> {
        number.like(self)
    }

    pub fn un(self, op: Un) -> Val<'p> {
        self.convert(op, self.ty())
    }

    pub fn convert(self, op: Un, ty: Ty) -> Val<'p> {
        let inner = self.program.nodes()[self.id].clone();
        match (op, inner.op) {
            (Un::Bitcast | Un::Resize, _) if ty == inner.ty => self,
            (Un::Bitcast, Op::Const(bits)) => self.program.constant(ty, bits),
            (Un::Bitcast, Op::Un(Un::Bitcast)) => Val { id: inner.args[0], ..self },
            _ => self.program.node(Op::Un(op), ty, &[self]),
        }
    }

    /// The same bits as an integer.
    pub fn bits(self) -> Val<'p> {
        self.convert(Un::Bitcast, if self.ty().bytes() == 4 { Ty::I32 } else { Ty::I64 })
    }

    /// The same bits as a float.
    pub fn float(self) -> Val<'p> {
        self.convert(Un::Bitcast, if self.ty().bytes() == 4 { Ty::F32 } else { Ty::F64 })
    }

    pub fn bin(self, op: Bin, other: impl Operand<'p>) -> Val<'p> {
        let other = other.like(self);
        match (op, self.as_const(), other.as_const()) {
            _ if self.ty().is_float() => {}
            (Bin::Add, Some(a), Some(b)) => return self.of(a.wrapping_add(b)),
            (Bin::Sub, Some(a), Some(b)) => return self.of(a.wrapping_sub(b)),
            (Bin::Mul, Some(a), Some(b)) => return self.of(a.wrapping_mul(b)),
            (Bin::DivUnsigned, Some(a @ 0..), Some(b @ 1..)) => return self.of(a / b),
            (Bin::And, Some(a), Some(b)) => return self.of(a & b),
            (Bin::Max, Some(a), Some(b)) => return self.of(a.max(b)),
            (Bin::Xor, Some(a), Some(b)) => return self.of(a ^ b),
            (Bin::Min, Some(a), Some(b)) => return self.of(a.min(b)),
            (Bin::Add, Some(0), _) | (Bin::Mul, Some(1), _) | (Bin::Mul, _, Some(0)) => return other,
            (Bin::Add | Bin::Sub, _, Some(0)) | (Bin::Mul, Some(0), _) => return self,
            (Bin::Mul | Bin::Div | Bin::DivUnsigned, _, Some(1)) => return self,
            _ => {}
        }
        self.program.node(Op::Bin(op), self.ty(), &[self, other])
    }

    pub fn shift(self, shift: Shift, count: u8) -> Val<'p> {
        if count == 0 { self } else { self.un(Un::Shift(shift, count)) }
    }

    /// The value, or `bound` if that is greater. NaN passes.
    pub fn at_least(self, bound: impl Operand<'p>) -> Val<'p> {
        bound.like(self).bin(Bin::Max, self)
    }

    /// The value, or `bound` if that is less. NaN passes.
    pub fn at_most(self, bound: impl Operand<'p>) -> Val<'p> {
        bound.like(self).bin(Bin::Min, self)
    }

    pub fn cmp(self, op: Cmp, other: impl Operand<'p>) -> Val<'p> {
        self.program.node(Op::Cmp(op), Ty::I32, &[self, other.like(self)])
    }

    pub fn eq(self, other: impl Operand<'p>) -> Val<'p> {
        self.cmp(Cmp::Eq, other)
    }

    pub fn lt(self, other: impl Operand<'p>) -> Val<'p> {
        self.cmp(Cmp::Lt, other)
    }

    pub fn gt(self, other: impl Operand<'p>) -> Val<'p> {
        other.like(self).lt(self)
    }

    pub fn is_nan(self) -> Val<'p> {
        self.cmp(Cmp::Unordered, self)
    }

    /// `then` where this mask is set, and `otherwise` elsewhere.
    pub fn select(self, then: impl Operand<'p>, otherwise: Val<'p>) -> Val<'p> {
        self.program.node(Op::Select, otherwise.ty(), &[self, then.like(otherwise), otherwise])
    }

    /// An integer of this value's width with only the top bit set.
    pub fn sign_bit(self) -> Val<'p> {
        self.bits().of(i64::MIN >> (64 - 8 * self.ty().bytes()))
    }

    /// The magnitude of a float.
    pub fn abs(self) -> Val<'p> {
        (self.bits() & !self.sign_bit()).float()
    }

    /// A float whose sign is flipped where the integer `sign` has its top bit, its only one, set.
    pub fn flip_sign(self, sign: Val<'p>) -> Val<'p> {
        (self.bits() ^ sign).float()
    }

    /// `self · factor + addend`, rounded once or twice. Only math functions may use it.
    pub fn mul_add(self, factor: impl Operand<'p>, addend: impl Operand<'p>) -> Val<'p> {
        let (factor, addend) = (factor.like(self), addend.like(self));
        match self.program.multiply_add {
            MultiplyAdd::Fused => self.program.node(Op::Fma, self.ty(), &[self, factor, addend]),
            MultiplyAdd::Separate => self * factor + addend,
        }
    }

    /// `self - a · b`, rounded once or twice.
    pub fn sub_product(self, a: Val<'p>, b: impl Operand<'p>) -> Val<'p> {
        let b = b.like(self);
        match self.program.multiply_add {
            MultiplyAdd::Fused => self.program.node(Op::Fnma, self.ty(), &[a, b, self]),
            MultiplyAdd::Separate => self - a * b,
        }
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident,)*) => {$(
        impl<'p, T: Operand<'p>> ops::$name<T> for Val<'p> {
            type Output = Val<'p>;
            fn $method(self, other: T) -> Val<'p> {
                self.bin(Bin::$op, other)
            }
        }
    )*};
}

operators! { Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, }

impl<'p> ops::Shl<u8> for Val<'p> {
    type Output = Val<'p>;
    fn shl(self, count: u8) -> Val<'p> {
        self.shift(Shift::Left, count)
    }
}

/// Fills with zeros.
impl<'p> ops::Shr<u8> for Val<'p> {
    type Output = Val<'p>;
    fn shr(self, count: u8) -> Val<'p> {
        self.shift(Shift::RightUnsigned, count)
    }
}

impl<'p> ops::Not for Val<'p> {
    type Output = Val<'p>;
    fn not(self) -> Val<'p> {
        self ^ -1
    }
}

impl<'p> ops::Neg for Val<'p> {
    type Output = Val<'p>;
    fn neg(self) -> Val<'p> {
        if self.ty().is_float() { self.flip_sign(self.sign_bit()) } else { self.of(0) - self }
    }
}
