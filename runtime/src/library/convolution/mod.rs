//! Convolution over one to three spatial axes, with channels last.
//!
//! The result is a matrix: a row for each output pixel of each image, and a column for each output
//! channel. The caller names one of three methods.

mod byte_winograd;
mod byte_winograd_transforms;
mod bytes;
mod depthwise;
mod depthwise_line;
mod direct;
mod unpadded;
mod window;
mod winograd;
mod winograd_outliers;
mod winograd_transforms;

use tensmith_ir::DType;

use super::integer::is_byte;
use super::operands::{Destination, Matrix};
use super::strip::Format;
use super::weights::{PackedWeights, Precision};
use super::{Library, LibraryError};
use window::Window;

/// One convolution call, on f32, f16 or bf16 operands, summed in f32, or on bytes, summed in (wrapping) i32.
#[derive(Clone, Copy)]
pub struct Convolution<'a> {
    /// The sizes.
    pub shape: ConvShape<'a>,
    /// The contiguous input `[images, spatial.., channels]`.
    pub x: *const u8,
    /// The input's dtype.
    pub x_dtype: DType,
    /// The weights.
    pub filter: Filter<'a>,
    /// Where the result `[images * output pixels, out_channels]` goes.
    pub out: Destination<'a>,
}

// SAFETY: only an `unsafe` call reads through `x`, and it requires that nobody writes there.
unsafe impl Sync for Convolution<'_> {}

/// The sizes of a convolution.
#[derive(Clone, Copy, Debug)]
pub struct ConvShape<'a> {
    /// The batch size.
    pub images: usize,
    /// The spatial axes, outermost first: at most three.
    pub axes: &'a [ConvAxis],
    /// The input's channels, of all groups together.
    pub channels: usize,
    /// The output's channels, of all groups together.
    pub out_channels: usize,
    /// The number of groups; it divides both numbers of channels.
    pub groups: usize,
}

/// One spatial axis. Tap `t` of output `i` reads input `i * stride + t * dilation - pad_before`, or
/// zero where there is no such input; so the padding at the end follows from `output`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConvAxis {
    /// The input's size.
    pub input: usize,
    /// The output's size.
    pub output: usize,
    /// The filter's size.
    pub taps: usize,
    /// At least 1.
    pub stride: usize,
    /// At least 1.
    pub dilation: usize,
    /// Zeros before the first input.
    pub pad_before: usize,
}

/// The weights of a [`Convolution`].
#[derive(Clone, Copy)]
pub enum Filter<'a> {
    /// Weights that [`Library::pack_filter`] has laid out.
    Packed(&'a PackedFilter),
    /// Weights that are laid out anew, block by block, during the call.
    Strided(FilterSource, ConvMethod),
}

/// A way to do a convolution.
///
/// Where a weight is not finite, the last two would not give the NaNs that the definition does, so such
/// a filter is done directly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConvMethod {
    /// As a product of patches by weights. Only packed weights can be rounded.
    Direct(Precision),
    /// For floats, with one filter a channel, and at least four channels.
    Depthwise,
    /// For packed filters in one group, of 3 by 3 with no stride or dilation on the last two axes. Its error is a few times larger.
    /// On bytes it needs two axes and 32 channels, and is exact: weights that are too large for that get a smaller
    /// tile, or the direct method.
    Winograd {
        /// The side of the square of outputs that it makes at once: 2 or 4.
        tile: usize,
    },
}

/// Weights `[out_channels, taps.., channels / groups]` in memory.
#[derive(Clone, Copy, Debug)]
pub struct FilterSource {
    /// The first tap: a row for each output channel, and a column for each input channel of its group.
    pub first_tap: Matrix,
    /// Elements from one tap to the next along each spatial axis. Those past the last axis are ignored.
    pub tap_strides: [isize; 3],
}

/// A filter, laid out for the instruction set of the [`Library`] that packed it.
pub struct PackedFilter {
    method: Method,
    /// Everything in the shape that the layout depends on.
    key: FilterKey,
}

type FilterKey = ([usize; 3], [[usize; 3]; 3]);

enum Method {
    Direct(PackedWeights),
    Depthwise(depthwise::Filter),
    Winograd(Box<winograd::Filter>),
    Bytes(PackedWeights),
    ByteWinograd(byte_winograd::Filter),
}

impl Library {
    /// Packs a filter, in parallel. The result serves any images, inputs and outputs.
    ///
    /// # Safety
    /// Every element of `source` is readable. It need not be aligned.
    pub unsafe fn pack_filter(
        &self,
        shape: &ConvShape<'_>,
        source: FilterSource,
        method: ConvMethod,
    ) -> Result<PackedFilter, LibraryError> {
        let are_bytes = is_byte(source.first_tap.dtype);
        if !are_bytes {
            // Every method takes the same floats.
            Format::of(source.first_tap.dtype)?;
        }
        let window = Window::new(shape);
        // SAFETY: the caller's promise is passed on.
        let method = unsafe {
            match method {
                ConvMethod::Winograd { tile } if are_bytes => {
                    match byte_winograd::exact_tile(&window, source, tile) {
                        Some(tile) => Method::ByteWinograd(byte_winograd::pack(self, &window, source, tile)?),
                        None => Method::Bytes(bytes::pack(self, &window, source)?),
                    }
                }
                _ if are_bytes => Method::Bytes(bytes::pack(self, &window, source)?),
                ConvMethod::Depthwise if depthwise::has_finite_weights(self.machine, &window, source) => {
                    Method::Depthwise(depthwise::pack(self, &window, source)?)
                }
                ConvMethod::Winograd { tile } => winograd::pack(self, &window, source, tile)?,
                ConvMethod::Direct(precision) => {
                    Method::Direct(direct::pack(self, &window, source, precision)?)
                }
                ConvMethod::Depthwise => {
                    Method::Direct(direct::pack(self, &window, source, Precision::Full)?)
                }
            }
        };
        Ok(PackedFilter { method, key: window.filter_key() })
    }

    /// Runs a convolution on the pool. It allocates nothing.
    ///
    /// # Safety
    /// Every element that the operands describe is readable, and nothing writes to it during the
    /// call. A destination in memory is aligned and writable, and its elements are all distinct.
    ///
    /// # Panics
    /// If a dtype is not supported, the shape breaks its own rules, or a packed filter is for another.
    pub unsafe fn convolution(&self, call: &Convolution<'_>) {
        let window = Window::new(&call.shape);
        if window.rows() == 0 || window.out_channels == 0 {
            return;
        }
        let x = Matrix::row_major(call.x, call.x_dtype, window.channels);
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match call.filter {
                Filter::Strided(source, _) if is_byte(x.dtype) => {
                    bytes::run_strided(self, &window, x, source, call.out)
                }
                Filter::Strided(source, ConvMethod::Depthwise)
                    if depthwise::has_finite_weights(self.machine, &window, source) =>
                {
                    depthwise::run(self, &window, x, depthwise::Taps::Strided(source), call.out);
                }
                Filter::Strided(source, _) => direct::run_strided(self, &window, x, source, call.out),
                Filter::Packed(PackedFilter { method, key }) => {
                    assert_eq!(*key, window.filter_key(), "the filter was packed for another convolution");
                    match method {
                        Method::Direct(weights) => direct::run_packed(self, &window, x, weights, call.out),
                        Method::Depthwise(filter) => {
                            depthwise::run(self, &window, x, depthwise::Taps::Packed(filter), call.out)
                        }
                        Method::Winograd(filter) => winograd::run(self, &window, x, filter, call.out),
                        Method::Bytes(weights) => bytes::run_packed(self, &window, x, weights, call.out),
                        Method::ByteWinograd(filter) => {
                            byte_winograd::run(self, &window, x, filter, call.out)
                        }
                    }
                }
            }
        }
    }
}

impl PackedFilter {
    /// The memory that the packed form takes.
    pub fn size_bytes(&self) -> usize {
        match &self.method {
            Method::Direct(weights) | Method::Bytes(weights) => weights.size_bytes(),
            Method::ByteWinograd(filter) => filter.weights.size_bytes(),
            Method::Depthwise(filter) => filter.pages.len(),
            Method::Winograd(filter) => filter.weights.size_bytes() + filter.taps.size_bytes(),
        }
    }

    /// The name of the method that was chosen.
    pub fn method(&self) -> &'static str {
        match &self.method {
            Method::Direct(_) | Method::Bytes(_) => "direct",
            Method::ByteWinograd(filter) if filter.tile == 2 => "winograd 2x2",
            Method::Depthwise(_) => "depthwise",
            Method::Winograd(filter) if filter.tile == 2 => "winograd 2x2",
            Method::Winograd(_) | Method::ByteWinograd(_) => "winograd 4x4",
        }
    }
}

impl std::fmt::Debug for PackedFilter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "PackedFilter({}, {} bytes)", self.method(), self.size_bytes())
    }
}
