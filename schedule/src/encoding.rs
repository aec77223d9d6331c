//! How the values of a product's operand are stored.

use tensmith_ir::{BlockFormat, DType, Dim};

use crate::Operand;

/// How the stored elements of a [`crate::Load`] give values of the accumulator's dtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    /// One element each.
    Plain(DType),
    /// The last axis is a run of whole blocks, and its bytes are adjacent.
    Blocks(BlockFormat),
    /// Unsigned integers with a [`Scaling`]: one constant matrix, with the first code of a byte in its lowest bits.
    Codes {
        /// 2, 4 or 8.
        bits: usize,
    },
    /// `i8` with a [`Scaling`] that has [`Scaling::BYTES_GROUP`], scales of `f32`, and no zero point.
    ScaledBytes,
}

/// What turns integers into values: each one's level times its group's scale. The integers and the parameters are
/// all row-major, and a parameter is a float for each group. `T` is where one is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scaling<T = Operand> {
    /// How many adjacent integers share a scale. It divides a row.
    pub group: usize,
    /// The scales.
    pub scales: T,
    /// What the integers stand for.
    pub levels: Levels<T>,
}

/// What an integer stands for, before its scale.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Levels<T = Operand> {
    /// Itself, less this.
    Zero(i32),
    /// Itself, less the zero point of its group.
    Zeros(T),
    /// The `f32` that has the bits of its entry, for codes of 4 bits.
    Table([u32; 16]),
}

impl Encoding {
    /// The dtype of the buffer.
    pub fn stored_dtype(self) -> DType {
        match self {
            Encoding::Plain(dtype) => dtype,
            Encoding::Blocks(_) | Encoding::Codes { .. } => DType::U8,
            Encoding::ScaledBytes => DType::I8,
        }
    }

    /// The name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Encoding::Plain(dtype) => dtype.name(),
            Encoding::Blocks(format) => format.name(),
            Encoding::Codes { bits: 2 } => "scaled u2",
            Encoding::Codes { bits: 4 } => "scaled u4",
            Encoding::Codes { .. } => "scaled u8",
            Encoding::ScaledBytes => "scaled i8",
        }
    }

    /// Whether the stored elements, by themselves, give floats that `f32` holds.
    pub fn widens_to_f32(self) -> bool {
        match self {
            Encoding::Plain(dtype) => dtype.widened() == DType::F32,
            Encoding::Blocks(_) => true,
            Encoding::Codes { .. } | Encoding::ScaledBytes => false,
        }
    }

    /// The values in a row of so many stored elements.
    pub fn values_in(self, stored: Dim) -> Dim {
        match self {
            Encoding::Plain(_) | Encoding::ScaledBytes => stored,
            Encoding::Blocks(format) => stored.floor_div(format.block_bytes()) * BlockFormat::VALUES,
            Encoding::Codes { bits } => stored * (8 / bits),
        }
    }
}

impl Scaling {
    /// Every group is a multiple of this.
    pub const LEAST_GROUP: usize = 16;
    /// The group of [`Encoding::ScaledBytes`].
    pub const BYTES_GROUP: usize = BlockFormat::VALUES;
}

impl<T> Scaling<T> {
    /// The scales, and the zero points if they are stored.
    pub fn parameters(&self) -> impl Iterator<Item = &T> {
        let zeros = if let Levels::Zeros(zeros) = &self.levels { Some(zeros) } else { None };
        [&self.scales].into_iter().chain(zeros)
    }

    pub(crate) fn parameters_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let zeros = if let Levels::Zeros(zeros) = &mut self.levels { Some(zeros) } else { None };
        [&mut self.scales].into_iter().chain(zeros)
    }

    /// The same, with each parameter where `locate` says, if it does.
    pub fn try_map<U>(&self, mut locate: impl FnMut(&T) -> Option<U>) -> Option<Scaling<U>> {
        let scales = locate(&self.scales)?;
        let levels = match &self.levels {
            Levels::Zero(zero) => Levels::Zero(*zero),
            Levels::Zeros(zeros) => Levels::Zeros(locate(zeros)?),
            Levels::Table(table) => Levels::Table(*table),
        };
        Some(Scaling { group: self.group, scales, levels })
    }
}
