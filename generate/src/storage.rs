//! The forms in which weights, keys and values are held.

use std::str::FromStr;

use tensmith::{BlockFormat, DType, Dim, Expr};

use crate::gguf::Format;

/// How the matrices are held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WeightFormat {
    /// With nothing lost. Half floats stay half where the device can widen them as it loads them.
    #[default]
    F32,
    /// 16 bits a weight.
    F16,
    /// 8.5 bits a weight, in [`BlockFormat::Q8_0`].
    Q8,
    /// 4.5 bits a weight, in [`BlockFormat::Q4_0`]. The output matrix, which suffers most, is as for `Q8`.
    Q4,
}

/// How keys and values are held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheFormat {
    /// With nothing lost.
    #[default]
    F32,
    /// 16 bits a value.
    F16,
    /// 8.5 bits a value, in [`BlockFormat::Q8_0`].
    Q8,
}

impl FromStr for WeightFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<WeightFormat, &'static str> {
        match name {
            "f32" => Ok(WeightFormat::F32),
            "f16" => Ok(WeightFormat::F16),
            "q8" => Ok(WeightFormat::Q8),
            "q4" => Ok(WeightFormat::Q4),
            _ => Err("use f32, f16, q8 or q4"),
        }
    }
}

impl FromStr for CacheFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<CacheFormat, &'static str> {
        match name {
            "f32" => Ok(CacheFormat::F32),
            "f16" => Ok(CacheFormat::F16),
            "q8" => Ok(CacheFormat::Q8),
            _ => Err("use f32, f16 or q8"),
        }
    }
}

/// A way to hold rows of numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Storage {
    AsGiven,
    Half,
    Blocks(BlockFormat),
}

impl From<WeightFormat> for Storage {
    fn from(format: WeightFormat) -> Storage {
        match format {
            WeightFormat::F32 => Storage::AsGiven,
            WeightFormat::F16 => Storage::Half,
            WeightFormat::Q8 => Storage::Blocks(BlockFormat::Q8_0),
            WeightFormat::Q4 => Storage::Blocks(BlockFormat::Q4_0),
        }
    }
}

impl From<CacheFormat> for Storage {
    fn from(format: CacheFormat) -> Storage {
        match format {
            CacheFormat::F32 => Storage::AsGiven,
            CacheFormat::F16 => Storage::Half,
            CacheFormat::Q8 => Storage::Blocks(BlockFormat::Q8_0),
        }
    }
}

impl Storage {
    /// The length to which a row is padded.
    pub fn padded(self, length: usize) -> usize {
        if let Storage::Blocks(_) = self { length.next_multiple_of(BlockFormat::VALUES) } else { length }
    }

    /// `rows` with zeros up to that length, which change no product.
    pub fn pad(self, rows: Expr<'_>) -> Expr<'_> {
        let length = rows.dim(-1).as_const().unwrap_or(0) as usize;
        let mut widths = vec![(Dim::ZERO, Dim::ZERO); rows.rank().saturating_sub(1)];
        widths.push((Dim::ZERO, (self.padded(length) - length).into()));
        rows.pad(&widths, 0.0)
    }

    /// How to hold rows that a file has in `format`, if this is what was asked for.
    pub fn for_file(self, format: Option<Format>) -> Storage {
        match (self, format.and_then(Format::native)) {
            (Storage::AsGiven, Some(blocks)) => Storage::Blocks(blocks),
            _ => self,
        }
    }

    /// Whether rows in `format` are held so already.
    pub fn keeps(self, format: Option<Format>) -> bool {
        format.and_then(Format::native).is_some_and(|blocks| self == Storage::Blocks(blocks))
    }

    /// Stores rows that are floats, or bytes in `format`.
    pub fn store_from(self, rows: Expr<'_>, format: Option<Format>) -> Expr<'_> {
        match format {
            _ if self.keeps(format) => rows,
            Some(format) => self.store(format.expand(rows)),
            None => self.store(rows),
        }
    }

    pub fn store(self, rows: Expr<'_>) -> Expr<'_> {
        match self {
            Storage::AsGiven => rows,
            Storage::Half => rows.cast(DType::F16),
            Storage::Blocks(format) => self.pad(rows).quantize(format),
        }
    }

    /// The stored rows as `f32`, still padded.
    pub fn expand(self, stored: Expr<'_>) -> Expr<'_> {
        if let Storage::Blocks(format) = self { stored.dequantize(format) } else { stored.cast(DType::F32) }
    }
}
