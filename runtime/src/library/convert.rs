//! Copies a strided float matrix into rows of f32, transposing in registers where that helps.

use super::operands::Matrix;
use super::simd::{Element, Routine, SQUARE, Simd, with_element};

/// `to[rows, cols] = from[rows, cols]`, widened.
pub(super) struct Convert {
    pub from: Matrix,
    pub rows: usize,
    pub cols: usize,
    pub to: *mut f32,
    pub to_stride: isize,
}

impl Routine for Convert {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: `dtype` says what the matrix holds.
        unsafe { with_element!(self.from.dtype, E => self.copy::<S, E>()) }
    }
}

impl Convert {
    #[inline(always)]
    unsafe fn copy<S: Simd, E: Element>(&self) {
        let Convert { from: Matrix { data, row_stride, col_stride, .. }, rows, cols, to, to_stride } = *self;
        let from = data.cast::<E>();
        // SAFETY: every access is within `rows` and `cols`. A last vector or square that would stick
        // out is moved back, and overlaps the one before.
        unsafe {
            if col_stride == 1 && cols >= S::LANES {
                for row in 0..rows as isize {
                    let (from, to) = (from.offset(row * row_stride), to.offset(row * to_stride));
                    let mut col = 0;
                    while col < cols {
                        let at = col.min(cols - S::LANES);
                        S::store(to.add(at), E::load::<S>(from.add(at)));
                        col += S::LANES;
                    }
                }
            } else if col_stride == 1 && cols >= 8 {
                self.copy_short_rows::<E, 8>();
            } else if col_stride == 1 && cols >= 4 {
                self.copy_short_rows::<E, 4>();
            } else if col_stride == 0 && cols >= S::LANES {
                for row in 0..rows as isize {
                    let value = S::splat(from.offset(row * row_stride).read_unaligned().widen());
                    for vector in 0..cols.div_ceil(S::LANES) {
                        S::store(
                            to.offset(row * to_stride).add((vector * S::LANES).min(cols - S::LANES)),
                            value,
                        );
                    }
                }
            } else if row_stride == 1 && rows >= SQUARE && cols >= SQUARE {
                // The inner loop runs along the lines of the side whose lines lie further apart.
                let along_source = col_stride.abs() > to_stride.abs();
                let (outer_len, inner_len) = if along_source { (cols, rows) } else { (rows, cols) };
                for outer in 0..outer_len.div_ceil(SQUARE) {
                    let outer = (outer * SQUARE).min(outer_len - SQUARE) as isize;
                    for inner in 0..inner_len.div_ceil(SQUARE) {
                        let inner = (inner * SQUARE).min(inner_len - SQUARE) as isize;
                        let (row, col) = if along_source { (inner, outer) } else { (outer, inner) };
                        let (from, to) =
                            (from.offset(row + col * col_stride), to.offset(row * to_stride + col));
                        S::transpose(from, col_stride, to, to_stride);
                    }
                }
            } else {
                for row in 0..rows as isize {
                    for col in 0..cols as isize {
                        let value = from.offset(row * row_stride + col * col_stride).read_unaligned();
                        *to.offset(row * to_stride + col) = value.widen();
                    }
                }
            }
        }
    }

    /// Copies rows of `PIECE` to twice as many adjacent columns, each as two pieces that may overlap.
    #[inline(always)]
    unsafe fn copy_short_rows<E: Element, const PIECE: usize>(&self) {
        let Convert { from: Matrix { data, row_stride, .. }, rows, cols, to, to_stride } = *self;
        for row in 0..rows as isize {
            for col in [0, cols - PIECE] {
                // SAFETY: both pieces are within the row.
                unsafe {
                    let from = data.cast::<E>().offset(row * row_stride).add(col);
                    let (piece, mut wide) = (from.cast::<[E; PIECE]>().read_unaligned(), [0.0; PIECE]);
                    for (wide, element) in wide.iter_mut().zip(piece) {
                        *wide = element.widen();
                    }
                    to.offset(row * to_stride).add(col).cast::<[f32; PIECE]>().write_unaligned(wide);
                }
            }
        }
    }
}
