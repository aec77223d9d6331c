//! The layouts that a BLAS takes: matrices with adjacent rows or columns, one stride apart.
//!
//! Invariant: a row-major layout is always among them, so a copy can make any operand fit.

use crate::{Dim, Layer};

/// The last two axes of a layout as matrices, and the others as one batch of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrices {
    /// From one matrix to the next. It is 0 if they are all the same.
    pub stride: Dim,
    /// From one row to the next, or from one column to the next if they are column-major.
    pub pitch: Dim,
    /// Whether the elements of a column are adjacent.
    pub is_column_major: bool,
}

impl Layer {
    /// The layout as a factor of a product, if that is how it lies for every value of its dims.
    pub fn as_factor(&self) -> Option<Matrices> {
        self.as_matrices(false, false).or_else(|| self.as_matrices(true, false))
    }

    /// The layout as what is added to a product: row-major, but with a pitch of 0 if one row repeats.
    pub fn as_addend(&self) -> Option<Matrices> {
        self.as_matrices(false, true)
    }

    fn as_matrices(&self, is_column_major: bool, may_repeat: bool) -> Option<Matrices> {
        if self.shape.contains(&Dim::ZERO) {
            return Some(Matrices { stride: Dim::ZERO, pitch: Dim::ZERO, is_column_major });
        }
        let rows = self.shape.len().checked_sub(2)?;
        let (outer, inner) = if is_column_major { (rows + 1, rows) } else { (rows, rows + 1) };
        let is_at_least =
            |dim: Dim, least: Dim| dim == least || (dim - least).is_nonnegative_unless_empty(&self.shape);

        let (lines, length) = (self.shape[outer], self.shape[inner]);
        let pitch = if lines == Dim::ONE && !may_repeat { length } else { self.strides[outer] };
        let is_adjacent = length == Dim::ONE || self.strides[inner] == Dim::ONE;
        let lies_apart = is_at_least(pitch, length) || (may_repeat && pitch == Dim::ZERO);

        let mut batch = (0..rows).rev().filter(|&axis| self.shape[axis] != Dim::ONE).peekable();
        let stride = batch.peek().map_or(Dim::ZERO, |&axis| self.strides[axis]);
        batch.try_fold(stride, |next, axis| (self.strides[axis] == next).then(|| next * self.shape[axis]))?;
        let goes_forward = stride == lines * length || is_at_least(stride, Dim::ZERO);
        (is_adjacent && lies_apart && goes_forward).then_some(Matrices { stride, pitch, is_column_major })
    }
}

#[test]
fn a_blas_takes_what_has_one_unit_stride_and_one_batch_stride() {
    let layer = |shape: &[i64], strides: &[i64]| {
        let [shape, strides] = [shape, strides].map(|dims| dims.iter().map(|&dim| Dim::from(dim)).collect());
        Layer { shape, strides, offset: Dim::ZERO }
    };
    let matrices = |stride: i64, pitch: i64, is_column_major| {
        Some(Matrices { stride: stride.into(), pitch: pitch.into(), is_column_major })
    };
    assert_eq!(layer(&[2, 3, 4, 5], &[60, 20, 5, 1]).as_factor(), matrices(20, 5, false));
    assert_eq!(layer(&[2, 4, 5], &[0, 1, 9]).as_factor(), matrices(0, 9, true));
    assert_eq!(layer(&[1, 5], &[0, 3]).as_factor(), matrices(0, 3, true));
    assert_eq!(layer(&[2, 4, 5], &[5, 0, 1]).as_addend(), matrices(5, 0, false));
    for strides in [[60, 5, 15, 1], [60, 20, 0, 1], [60, 20, 4, 1], [120, 40, 10, 2], [-60, -20, 5, 1]] {
        assert_eq!(layer(&[2, 3, 4, 5], &strides).as_factor(), None, "{strides:?}");
    }
    assert_eq!(layer(&[4, 5], &[1, 0]).as_addend(), None);
}
