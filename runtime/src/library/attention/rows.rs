//! The forms that a row can have in memory: floats, or for keys and values also blocks in Q8_0.

use std::marker::PhantomData;

use half::f16;
use tensmith_ir::{BlockFormat, DType};

use crate::library::convert::Convert;
use crate::library::operands::Matrix;
use crate::library::simd::{Element, Machine, Routine, Simd};

/// A way to read the columns of a row as f32. The row must have them.
pub(super) trait Row {
    /// The size of a row of `cols`.
    fn bytes(cols: usize) -> usize;
    /// A vector of columns, starting at a multiple of the vector's width.
    unsafe fn load<S: Simd>(row: *const u8, col: usize) -> S::Vector;
    unsafe fn get(row: *const u8, col: usize) -> f32;
}

pub(super) struct Floats<E>(PhantomData<E>);

impl<E: Element> Row for Floats<E> {
    fn bytes(cols: usize) -> usize {
        cols * size_of::<E>()
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(row: *const u8, col: usize) -> S::Vector {
        // SAFETY: the row has these columns.
        unsafe { E::load::<S>(row.cast::<E>().add(col)) }
    }

    #[inline(always)]
    unsafe fn get(row: *const u8, col: usize) -> f32 {
        // SAFETY: the row has this column.
        unsafe { row.cast::<E>().add(col).read_unaligned().widen() }
    }
}

pub(super) struct Blocks;

impl Blocks {
    /// The scale of a column's block, and the column's integer.
    #[inline(always)]
    unsafe fn locate(row: *const u8, col: usize) -> (f16, *const i8) {
        // SAFETY: the row has the whole block of this column.
        unsafe {
            let block = row.add(col / BlockFormat::VALUES * const { BlockFormat::Q8_0.block_bytes() });
            (block.cast::<f16>().read_unaligned(), block.add(2 + col % BlockFormat::VALUES).cast())
        }
    }
}

impl Row for Blocks {
    fn bytes(cols: usize) -> usize {
        cols / BlockFormat::VALUES * const { BlockFormat::Q8_0.block_bytes() }
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(row: *const u8, col: usize) -> S::Vector {
        // SAFETY: every vector's width divides the size of a block, so the columns are in one block.
        unsafe {
            let (scale, integers) = Blocks::locate(row, col);
            S::mul(S::load_i8(integers), S::load_f16([scale; BlockFormat::VALUES].as_ptr()))
        }
    }

    #[inline(always)]
    unsafe fn get(row: *const u8, col: usize) -> f32 {
        // SAFETY: the row has this column.
        unsafe {
            let (scale, integer) = Blocks::locate(row, col);
            scale.to_f32() * f32::from(*integer)
        }
    }
}

/// Evaluates `$body` with `$row` naming the [`Row`] of keys or values of a dtype.
macro_rules! with_row {
    ($dtype:expr, $row:ident => $body:expr) => {
        if $dtype == tensmith_ir::DType::U8 {
            type $row = super::rows::Blocks;
            $body
        } else {
            with_element!($dtype, Float => {
                type $row = super::rows::Floats<Float>;
                $body
            })
        }
    };
}
pub(super) use with_row;

/// Writes rows of keys or values as f32, with no gaps.
///
/// # Safety
/// `from` has these rows and columns, and `to` has room for them.
pub(super) unsafe fn widen(machine: Machine, from: Matrix, [rows, cols]: [usize; 2], to: *mut f32) {
    let convert = Convert { from, rows, cols, to, to_stride: cols as isize };
    // SAFETY: this is the caller's promise.
    unsafe { if from.dtype == DType::U8 { machine.run(&Expand(convert)) } else { machine.run(&convert) } }
}

struct Expand(Convert);

impl Routine for Expand {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let Convert { from, rows, cols, to, .. } = self.0;
        for row in 0..rows {
            for vector in 0..cols / S::LANES {
                let col = vector * S::LANES;
                // SAFETY: `cols` is a whole number of blocks, and so of vectors.
                unsafe { S::store(to.add(row * cols + col), Blocks::load::<S>(from.at(row, 0).data, col)) }
            }
        }
    }
}
