//! The layouts that a step can ask its operands to have.
//!
//! Invariant: a row-major layout is always among them, so a copy can make any operand fit.

use tensmith_ir::{Dim, Layer, View};

/// What a step needs of a layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Any view will do.
    Nothing,
    /// Each axis has one stride.
    Strided,
    /// It is [`Matrices::of`] something.
    Matrices,
    /// The last axis has stride 1.
    Rows,
    /// The axis before the last has stride 1 or 0. This alone is only ever a wish.
    Columns,
    /// The elements are in order, with no gaps.
    RowMajor,
    /// Row-major, and alone in its buffer.
    Whole,
}

impl Need {
    /// Whether `layout` will do, as far as the layout alone can show.
    pub fn is_met_by(self, layout: &View) -> bool {
        match (self, layout.as_strided()) {
            (Need::Nothing, _) | (Need::Strided, Some(_)) => true,
            (Need::Matrices, Some(layer)) => Matrices::of(layer).is_some(),
            (Need::Rows, Some(layer)) => {
                layer.strides.last() == Some(&Dim::ONE)
                    || layer.shape.last() == Some(&Dim::ONE)
                    || layout.is_contiguous()
            }
            (Need::Columns, Some(layer)) => {
                let [.., down, _] = layer.strides[..] else { return true };
                down == Dim::ONE || down == Dim::ZERO
            }
            _ => layout.is_contiguous(),
        }
    }
}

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

impl Matrices {
    /// `layer` as an operand that a BLAS or TMA takes, if that is how it lies for every value of its dims.
    pub fn of(layer: &Layer) -> Option<Matrices> {
        Matrices::along(layer, false, false).or_else(|| Matrices::along(layer, true, false))
    }

    /// `layer` as what a BLAS adds to a product: row-major, but with a pitch of 0 if one row repeats.
    pub fn of_addend(layer: &Layer) -> Option<Matrices> {
        Matrices::along(layer, false, true)
    }

    fn along(layer: &Layer, is_column_major: bool, may_repeat: bool) -> Option<Matrices> {
        if layer.shape.contains(&Dim::ZERO) {
            return Some(Matrices { stride: Dim::ZERO, pitch: Dim::ZERO, is_column_major });
        }
        let rows = layer.shape.len().checked_sub(2)?;
        let (outer, inner) = if is_column_major { (rows + 1, rows) } else { (rows, rows + 1) };
        let is_at_least =
            |dim: Dim, least: Dim| dim == least || (dim - least).is_nonnegative_unless_empty(&layer.shape);

        let (lines, length) = (layer.shape[outer], layer.shape[inner]);
        let pitch = if lines == Dim::ONE && !may_repeat { length } else { layer.strides[outer] };
        let is_adjacent = length == Dim::ONE || layer.strides[inner] == Dim::ONE;
        let lies_apart = is_at_least(pitch, length) || (may_repeat && pitch == Dim::ZERO);

        let mut batch = (0..rows).rev().filter(|&axis| layer.shape[axis] != Dim::ONE).peekable();
        let stride = batch.peek().map_or(Dim::ZERO, |&axis| layer.strides[axis]);
        batch
            .try_fold(stride, |next, axis| (layer.strides[axis] == next).then(|| next * layer.shape[axis]))?;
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
    assert_eq!(Matrices::of(&layer(&[2, 3, 4, 5], &[60, 20, 5, 1])), matrices(20, 5, false));
    assert_eq!(Matrices::of(&layer(&[2, 4, 5], &[0, 1, 9])), matrices(0, 9, true));
    assert_eq!(Matrices::of(&layer(&[1, 5], &[0, 3])), matrices(0, 3, true));
    assert_eq!(Matrices::of_addend(&layer(&[2, 4, 5], &[5, 0, 1])), matrices(5, 0, false));
    for strides in [[60, 5, 15, 1], [60, 20, 0, 1], [60, 20, 4, 1], [120, 40, 10, 2], [-60, -20, 5, 1]] {
        assert_eq!(Matrices::of(&layer(&[2, 3, 4, 5], &strides)), None, "{strides:?}");
    }
    assert_eq!(Matrices::of_addend(&layer(&[4, 5], &[1, 0])), None);
}
