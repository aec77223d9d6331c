//! The element types.

use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DType {
    F32,
    F64,
    F16,
    BF16,
    /// One byte. Zero is false; anything else reads as true, and true is written as 1.
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
}

impl DType {
    /// Every element type.
    pub const ALL: &[DType] = {
        use DType::*;
        &[F32, F64, F16, BF16, Bool, I8, I16, I32, I64, U8, U16, U32, U64]
    };

    /// The name in the text form, such as `bf16`.
    pub fn name(self) -> &'static str {
        ["f32", "f64", "f16", "bf16", "bool", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"]
            [self as usize]
    }

    /// The type with this [name](Self::name).
    pub fn from_name(name: &str) -> Option<DType> {
        Self::ALL.iter().copied().find(|dtype| dtype.name() == name)
    }

    /// The size of one element.
    pub const fn size_bytes(self) -> usize {
        match self {
            Self::Bool | Self::I8 | Self::U8 => 1,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// Whether this is a floating-point type of any width.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }

    /// Whether this is `f16` or `bf16`.
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Whether this is a signed integer type.
    pub fn is_signed(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// Whether this is an unsigned integer type. `bool` is not.
    pub fn is_unsigned(self) -> bool {
        matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// Whether this is an integer type. `bool` is not.
    pub fn is_integer(self) -> bool {
        self.is_signed() || self.is_unsigned()
    }

    /// The type that arithmetic is done in: `f32` for the half types, otherwise the type itself.
    pub fn widened(self) -> DType {
        if self.is_half() { Self::F32 } else { self }
    }

    /// The least and greatest value of an integer type or `bool`.
    pub fn integer_range(self) -> Option<(i128, i128)> {
        let bits = 8 * self.size_bytes() as u32;
        match self {
            Self::Bool => Some((0, 1)),
            _ if self.is_signed() => Some((-(1 << (bits - 1)), (1 << (bits - 1)) - 1)),
            _ if self.is_unsigned() => Some((0, (1 << bits) - 1)),
            _ => None,
        }
    }

    /// The bits of precision of a float type, the implicit one included.
    pub fn significand_bits(self) -> Option<u32> {
        match self {
            Self::BF16 => Some(8),
            Self::F16 => Some(11),
            Self::F32 => Some(24),
            Self::F64 => Some(53),
            _ => None,
        }
    }

    /// Whether every value of this type is a value of `wider`.
    pub fn fits_in(self, wider: DType) -> bool {
        match (self.integer_range(), wider.integer_range(), wider.significand_bits()) {
            (Some((low, high)), Some((least, most)), _) => least <= low && high <= most,
            (Some((low, high)), None, Some(bits)) => high.max(-low) <= 1 << bits,
            (None, None, _) => self == wider || self.size_bytes() < wider.size_bytes(),
            _ => false,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
