//! The packed form of codes, scales and zero points: `[band][word][column]`, in words of 32 bits.
//!
//! A band is as wide as the tile of one row, so that decoding reads each of the three in order.
//! Columns past the matrix's last are zero.

use tensmith_ir::DType;

use crate::library::convert::Convert;
use crate::library::operands::{Matrix, Shared};
use crate::library::simd::Machine;
use crate::library::{Library, LibraryError};
use crate::pool::Pages;

/// The vectors across a band.
pub(super) const BAND_VECTORS: usize = 4;

/// The same number of words for each column of a matrix, laid out for the [`Library`] that packed them.
pub struct Bands {
    pages: Pages,
    machine: Machine,
    cols: usize,
    pub(super) words: usize,
}

impl Machine {
    pub(super) fn band_cols(self) -> usize {
        BAND_VECTORS * self.lanes()
    }
}

impl Library {
    /// Packs `words` elements for each of `cols` columns, which `source` holds one column after another.
    /// Half floats are widened, and bytes are taken four to a word.
    ///
    /// # Panics
    /// If `source` has another length, or a dtype other than these and `f32`.
    pub fn pack_bands(
        &self,
        source: &[u8],
        dtype: DType,
        cols: usize,
        words: usize,
    ) -> Result<Bands, LibraryError> {
        // Copying an `f32` changes none of its bits.
        let dtype = if dtype == DType::U8 { DType::F32 } else { dtype };
        assert_eq!(source.len(), cols * words * dtype.size_bytes(), "the size of {cols} columns");
        let (machine, width) = (self.machine, self.machine.band_cols());
        let bands = cols.div_ceil(width);
        let mut pages = self.pages_for_weights(bands * words * width * size_of::<f32>())?;
        let packed = Shared(pages.as_mut_ptr().cast::<f32>());
        let source = Matrix::row_major(source.as_ptr(), dtype, words).transposed();
        self.pool.for_each(bands, 0, |band, _| {
            let convert = Convert {
                from: source.at(0, band * width),
                rows: words,
                cols: width.min(cols - band * width),
                to: packed.at(band * words * width),
                to_stride: width as isize,
            };
            // SAFETY: the source has these columns, and the band is this task's own.
            unsafe { machine.run(&convert) }
        });
        Ok(Bands { pages, machine, cols, words })
    }
}

impl Bands {
    /// The first word of a column.
    #[inline(always)]
    pub(super) fn column(&self, col: usize) -> *const f32 {
        let width = self.machine.band_cols();
        self.pages.as_ptr().cast::<f32>().wrapping_add(col / width * self.words * width + col % width)
    }

    pub(super) fn check(&self, library: &Library, cols: usize, words: usize) {
        assert_eq!((self.machine, self.cols, self.words), (library.machine, cols, words), "packed bands");
    }
}
