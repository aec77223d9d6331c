//! Single numbers, compared by their bits, so that `0.0` and `-0.0` are never merged.

use std::fmt;

use half::{bf16, f16};

use crate::DType;

/// One element of any dtype.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Scalar {
    dtype: DType,
    bits: u64,
}

impl Scalar {
    /// The element whose memory image is the low bytes of `bits`.
    pub fn from_bits(dtype: DType, bits: u64) -> Scalar {
        let bits = bits & (u64::MAX >> (64 - 8 * dtype.size_bytes()));
        Scalar { dtype, bits: if dtype == DType::Bool { u64::from(bits != 0) } else { bits } }
    }

    /// Converts as `cast` does: floats round to nearest even; integers truncate toward zero and
    /// saturate, with NaN giving 0; `bool` is `value != 0`. The half types round by way of `f32`.
    pub fn from_f64(dtype: DType, value: f64) -> Scalar {
        let bits = match (dtype, dtype.integer_range()) {
            (DType::Bool, _) => u64::from(value != 0.0),
            (_, Some((low, high))) => (value as i128).clamp(low, high) as u64,
            (DType::F16, _) => f16::from_f32(value as f32).to_bits().into(),
            (DType::BF16, _) => bf16::from_f32(value as f32).to_bits().into(),
            (DType::F32, _) => (value as f32).to_bits().into(),
            _ => value.to_bits(),
        };
        Scalar::from_bits(dtype, bits)
    }

    /// Converts as `cast` does: integers wrap, floats round to nearest even, `bool` is `value != 0`.
    pub fn from_int(dtype: DType, value: i128) -> Scalar {
        match dtype {
            DType::Bool => Scalar::from_bits(dtype, u64::from(value != 0)),
            DType::F64 => Scalar::from_f64(dtype, value as f64),
            _ if dtype.is_float() => Scalar::from_f64(dtype, f64::from(value as f32)),
            _ => Scalar::from_bits(dtype, value as u64),
        }
    }

    /// The least value: minus infinity for floats.
    pub fn least(dtype: DType) -> Scalar {
        let integer = dtype.integer_range().map(|(low, _)| Scalar::from_int(dtype, low));
        integer.unwrap_or_else(|| Scalar::from_f64(dtype, f64::NEG_INFINITY))
    }

    /// The greatest value: infinity for floats.
    pub fn greatest(dtype: DType) -> Scalar {
        let integer = dtype.integer_range().map(|(_, high)| Scalar::from_int(dtype, high));
        integer.unwrap_or_else(|| Scalar::from_f64(dtype, f64::INFINITY))
    }

    /// The least finite value.
    pub fn least_finite(dtype: DType) -> Scalar {
        // In every IEEE format the pattern below an infinity's is the finite value next to it.
        Scalar::from_bits(dtype, Scalar::least(dtype).bits - u64::from(dtype.is_float()))
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The memory image, zero-extended.
    pub fn bits(self) -> u64 {
        self.bits
    }

    /// The value of an integer or `bool`.
    pub fn as_int(self) -> Option<i128> {
        let unused = 64 - 8 * self.dtype.size_bytes();
        match self.dtype {
            dtype if dtype.is_float() => None,
            dtype if dtype.is_signed() => Some((((self.bits << unused) as i64) >> unused).into()),
            _ => Some(self.bits.into()),
        }
    }

    /// The value, exact for everything but integers beyond 2⁵³.
    pub fn to_f64(self) -> f64 {
        match (self.dtype, self.as_int()) {
            (_, Some(integer)) => integer as f64,
            (DType::F16, _) => f16::from_bits(self.bits as u16).into(),
            (DType::BF16, _) => bf16::from_bits(self.bits as u16).into(),
            (DType::F32, _) => f32::from_bits(self.bits as u32).into(),
            _ => f64::from_bits(self.bits),
        }
    }

    /// The result of the `cast` op.
    pub fn cast(self, dtype: DType) -> Scalar {
        match self.as_int() {
            Some(integer) => Scalar::from_int(dtype, integer),
            None => Scalar::from_f64(dtype, self.to_f64()),
        }
    }
}

/// The shortest digits that read back as the same value; `inf`, `-inf` and `nan` otherwise.
impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.dtype, self.as_int(), self.to_f64()) {
            (DType::Bool, ..) => write!(f, "{}", self.bits != 0),
            (_, Some(integer), _) => write!(f, "{integer}"),
            (.., value) if value.is_nan() => f.write_str("nan"),
            (DType::F64, _, value) => write!(f, "{value:?}"),
            (.., value) => write!(f, "{:?}", value as f32),
        }
    }
}

impl fmt::Debug for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({self})", self.dtype)
    }
}

/// A real-valued attribute of an op, such as `alpha` or `epsilon`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Real(u64);

impl Real {
    /// Exactly 1.
    pub const ONE: Real = Real(1f64.to_bits());

    /// The value.
    pub fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}

impl From<f64> for Real {
    fn from(value: f64) -> Real {
        Real(value.to_bits())
    }
}

impl fmt::Display for Real {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Scalar::from_bits(DType::F64, self.0).fmt(f)
    }
}

impl fmt::Debug for Real {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
