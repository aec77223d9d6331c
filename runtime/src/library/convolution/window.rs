//! Which inputs each output of a convolution reads. Fewer than three axes are padded in front.

use std::ops::Range;

use super::{ConvAxis, ConvShape, FilterKey, FilterSource};
use crate::library::operands::Matrix;
use crate::library::simd::Machine;
use crate::library::subnormals::{Sample, TINY};

const UNIT: ConvAxis = ConvAxis { input: 1, output: 1, taps: 1, stride: 1, dilation: 1, pad_before: 0 };

pub(super) struct Window {
    pub images: usize,
    pub axes: [ConvAxis; 3],
    pub channels: usize,
    pub out_channels: usize,
    pub groups: usize,
    pub rank: usize,
}

/// The place of one output pixel's window in the input.
pub(super) struct Patch {
    /// The input pixel under the first tap, counted through all images. It may not exist.
    pub origin: isize,
    /// Along each axis, the taps that fall on the input rather than on padding.
    pub inside: [Range<usize>; 3],
}

impl Window {
    pub(super) fn new(shape: &ConvShape<'_>) -> Window {
        let ConvShape { images, channels, out_channels, groups, .. } = *shape;
        let (rank, mut axes) = (shape.axes.len(), [UNIT; 3]);
        let divides = groups > 0 && channels.is_multiple_of(groups) && out_channels.is_multiple_of(groups);
        let advances = shape.axes.iter().all(|axis| axis.stride > 0 && axis.dilation > 0);
        assert!(rank <= 3 && divides && advances, "not a convolution: {shape:?}");
        axes[3 - rank..].copy_from_slice(shape.axes);
        Window { images, axes, channels, out_channels, groups, rank }
    }

    pub(super) fn filter_key(&self) -> FilterKey {
        let axes = self.axes.map(|axis| [axis.taps, axis.stride, axis.dilation]);
        ([self.channels, self.out_channels, self.groups], axes)
    }

    /// The output pixels of all images.
    pub(super) fn rows(&self) -> usize {
        self.images * self.axes.iter().map(|axis| axis.output).product::<usize>()
    }

    pub(super) fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.taps).product()
    }

    /// Whether a sample of the input has a tiny element.
    ///
    /// # Safety
    /// The input is readable.
    pub(super) unsafe fn input_looks_tiny(&self, machine: Machine, x: Matrix) -> bool {
        let len = self.axes.iter().fold(self.images * self.channels, |len, axis| len * axis.input);
        // Pixels of few channels are taken several to a row.
        let cols = self.channels.max(Sample::RUN).min(len).max(1);
        let sample = Sample { multiply_adds: self.multiply_adds(), matrices: 1, rows: len / cols, cols };
        // SAFETY: the input is contiguous, and has at least these elements.
        unsafe { sample.finds_under(machine, TINY, |_| Matrix::row_major(x.data, x.dtype, cols)) }
    }

    /// Whether a sample of the filter has a tiny element.
    ///
    /// # Safety
    /// The filter is readable.
    pub(super) unsafe fn filter_looks_tiny(&self, machine: Machine, source: FilterSource) -> bool {
        let sample = Sample {
            multiply_adds: self.multiply_adds(),
            matrices: self.taps(),
            rows: self.channels / self.groups,
            cols: self.out_channels,
        };
        // SAFETY: each tap has this shape.
        unsafe { sample.finds_under(machine, TINY, |tap| self.tap_of(source, tap)) }
    }

    fn multiply_adds(&self) -> usize {
        let depth = self.taps() * self.channels / self.groups;
        self.rows().saturating_mul(depth).saturating_mul(self.out_channels)
    }

    /// Input pixels from one tap to the next, along each axis.
    pub(super) fn tap_steps(&self) -> [isize; 3] {
        let [z, y, x] = self.axes;
        [z.dilation * y.input * x.input, y.dilation * x.input, x.dilation].map(|step| step as isize)
    }

    /// One tap of the filter, counted in row-major order: `[channels / groups, out_channels]`.
    pub(super) fn tap_of(&self, source: FilterSource, mut tap: usize) -> Matrix {
        let mut offset = 0;
        for (axis, stride) in self.axes.iter().rev().zip(source.tap_strides[..self.rank].iter().rev()) {
            offset += (tap % axis.taps) as isize * stride;
            tap /= axis.taps;
        }
        source.first_tap.offset(offset).transposed()
    }

    /// An output pixel's position along the last axis, and its patch.
    pub(super) fn patch(&self, row: usize) -> (usize, Patch) {
        let [z, y, x] = self.axes;
        let (line, col) = (row / x.output, row % x.output);
        let (plane, image) = (line / y.output, line / y.output / z.output);
        let mut origin = image as isize;
        let inside = [(z, plane % z.output), (y, line % y.output), (x, col)].map(|(axis, at)| {
            origin = origin * axis.input as isize + axis.start(at);
            axis.inside(at)
        });
        (col, Patch { origin, inside })
    }

    /// Cuts `rows` into runs of pixels along the last axis whose windows meet the padding in the same
    /// way. Gives each run's length and its first patch; each next one is a stride further on.
    pub(super) fn runs(&self, rows: Range<usize>) -> impl Iterator<Item = (usize, Patch)> {
        let mut row = rows.start;
        std::iter::from_fn(move || {
            if row == rows.end {
                return None;
            }
            let (x, (col, patch)) = (self.axes[2], self.patch(row));
            let slack =
                x.input as isize - 1 - x.start(col) - (x.taps.saturating_sub(1) * x.dilation) as isize;
            let alike = if x.start(col) >= 0 && slack >= 0 { slack as usize / x.stride + 1 } else { 1 };
            let len = alike.min(x.output - col).min(rows.end - row);
            row += len;
            Some((len, patch))
        })
    }
}

impl ConvAxis {
    /// The input under the first tap of an output.
    #[inline(always)]
    pub(super) fn start(&self, output: usize) -> isize {
        (output * self.stride) as isize - self.pad_before as isize
    }

    fn inside(&self, output: usize) -> Range<usize> {
        let taps_below = |input: isize| {
            let distance = (input - self.start(output)).max(0) as usize;
            if self.dilation == 1 { distance } else { distance.div_ceil(self.dilation) }.min(self.taps)
        };
        taps_below(0)..taps_below(self.input as isize)
    }
}

impl Patch {
    /// How many taps fall on the input.
    pub(super) fn taps_inside(&self) -> usize {
        self.inside.iter().map(Range::len).product()
    }
}
