//! Quantized storage: runs of small integers that share one scale.

use crate::Dim;

/// A layout of quantized values, as ggml stores them. Each block is a little-endian `f16` scale,
/// followed by the integers of [`BlockFormat::VALUES`] values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum BlockFormat {
    /// 32 signed bytes `q`; a value is `scale · q`.
    Q8_0,
    /// 16 bytes, with values 0 to 15 in their low halves and 16 to 31 in their high halves; a value
    /// is `scale · (q - 8)`.
    Q4_0,
}

impl BlockFormat {
    /// Every format.
    pub const ALL: &[BlockFormat] = &[BlockFormat::Q8_0, BlockFormat::Q4_0];
    /// The number of values in a block.
    pub const VALUES: usize = 32;

    /// The name in the text form.
    pub fn name(self) -> &'static str {
        ["q8_0", "q4_0"][self as usize]
    }

    /// The bits of each value's integer.
    pub const fn bits(self) -> usize {
        [8, 4][self as usize]
    }

    /// The size of a block.
    pub const fn block_bytes(self) -> usize {
        2 + BlockFormat::VALUES * self.bits() / 8
    }

    /// The bytes that a row of `values` takes, if that is a whole number of blocks.
    pub fn row_bytes(self, values: Dim) -> Option<Dim> {
        Some(values.exact_div(BlockFormat::VALUES)? * self.block_bytes())
    }
}
