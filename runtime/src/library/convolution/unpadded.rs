//! A convolution whose taps meet nothing outside the input, as those of a transposed one do.
//!
//! That differs from padding with zeros only where a weight is not finite. Such a weight leaves no finite sum
//! in its column, so one row of a block tells whether the block has to be summed again.

use std::ops::Range;
use std::sync::OnceLock;

use tensmith_ir::DType;

use super::window::Window;
use super::{ConvShape, Convolution, Filter, FilterSource};
use crate::library::Library;
use crate::library::convert::Convert;
use crate::library::operands::{Block, Destination, Matrix, Shared};
use crate::library::subnormals::count;

impl Library {
    /// Whether every weight is finite.
    ///
    /// # Safety
    /// Every element of `source` is readable.
    pub unsafe fn is_filter_finite(&self, shape: &ConvShape<'_>, source: FilterSource) -> bool {
        let window = Window::new(shape);
        let depth = window.channels / window.groups;
        (0..window.taps()).all(|tap| {
            let weights = window.tap_of(source, tap).transposed();
            // SAFETY: each tap has a row of `depth` weights for each output channel.
            (0..window.out_channels).all(|filter| unsafe {
                count(self.machine, weights.at(filter, 0), depth, |weight| !weight.is_finite()) == 0
            })
        })
    }

    /// [`Library::convolution`], without the terms of the padding. A packed filter must be finite.
    ///
    /// # Safety
    /// As for [`Library::convolution`].
    pub unsafe fn convolution_without_padding(&self, call: &Convolution<'_>) {
        let window = Window::new(&call.shape);
        let source = match call.filter {
            Filter::Strided(source, _) if window.rows() > 0 && window.out_channels > 0 => source,
            // SAFETY: the caller's promise is passed on.
            _ => return unsafe { self.convolution(call) },
        };
        let x = Matrix::row_major(call.x, call.x_dtype, window.channels);
        let sums = Sums { library: self, window: &window, x, source };
        let is_filter_finite = OnceLock::new();
        // SAFETY: the caller vouches for the operands and the destination, and a block has a first row.
        unsafe {
            let is_spoiled = |first_row: Matrix, cols: usize| {
                count(self.machine, first_row, cols, |sum| !sum.is_finite()) > 0
                    && !is_filter_finite.get_or_init(|| self.is_filter_finite(&call.shape, source))
            };
            match call.out {
                Destination::Memory { data, row_stride, col_stride } => {
                    self.convolution(call);
                    let out = Matrix { data, dtype: DType::F32, row_stride, col_stride };
                    if is_spoiled(out, window.out_channels) {
                        sums.store(out);
                    }
                }
                Destination::Epilogue { scratch_bytes, target, run } => {
                    let checked = |block: &Block, scratch: &mut [u8]| {
                        let width = block.cols.len();
                        if !is_spoiled(Matrix::row_major(block.tile, DType::F32, width), width) {
                            return run(block, scratch);
                        }
                        let rows = block.rows.clone();
                        let tile: Vec<f32> = rows.flat_map(|row| sums.row(row, block.cols.clone())).collect();
                        let tile = tile.as_ptr().cast();
                        run(&Block { tile, tile_row_stride: width, ..block.clone() }, scratch);
                    };
                    let out = Destination::Epilogue { scratch_bytes, target, run: &checked };
                    self.convolution(&Convolution { out, ..*call });
                }
            }
        }
    }
}

/// The sums as they are defined.
struct Sums<'a> {
    library: &'a Library,
    window: &'a Window,
    x: Matrix,
    source: FilterSource,
}

impl Sums<'_> {
    /// # Safety
    /// The operands are readable, and `out` is the writable result.
    unsafe fn store(&self, out: Matrix) {
        let first = Shared(out.data.cast_mut().cast::<f32>());
        self.library.pool.for_each(self.window.rows(), 0, |row, _| {
            // SAFETY: each task writes a row of its own.
            unsafe {
                for (col, sum) in (0..).zip(self.row(row, 0..self.window.out_channels)) {
                    first.at(0).offset(row as isize * out.row_stride + col * out.col_stride).write(sum);
                }
            }
        });
    }

    /// # Safety
    /// The operands are readable, and the result has this row and these columns.
    unsafe fn row(&self, row: usize, cols: Range<usize>) -> Vec<f32> {
        let Window { axes: [_, height, width], channels, out_channels, groups, .. } = *self.window;
        let depth = channels / groups;
        let steps = self.window.tap_steps();
        let (_, patch) = self.window.patch(row);
        let [planes, lines, across] = patch.inside;
        let mut sums = vec![0.0; cols.len()];
        let mut inputs = vec![0.0; channels];
        let mut weights = vec![0.0; depth];
        for plane in planes {
            for (line, col) in lines.clone().flat_map(|line| across.clone().map(move |col| (line, col))) {
                let pixel = patch.origin
                    + plane as isize * steps[0]
                    + line as isize * steps[1]
                    + col as isize * steps[2];
                let tap = self.window.tap_of(self.source, (plane * height.taps + line) * width.taps + col);
                // SAFETY: the tap is inside the input.
                unsafe { self.read(self.x.at(pixel as usize, 0), &mut inputs) };
                for (sum, filter) in sums.iter_mut().zip(cols.clone()) {
                    // SAFETY: the filter exists, and has `depth` weights in each tap.
                    unsafe { self.read(tap.transposed().at(filter, 0), &mut weights) };
                    let group = &inputs[filter / (out_channels / groups) * depth..];
                    *sum += group.iter().zip(&weights).map(|(input, weight)| input * weight).sum::<f32>();
                }
            }
        }
        sums
    }

    /// # Safety
    /// The first row of `from` has as many readable elements as `to`.
    unsafe fn read(&self, from: Matrix, to: &mut [f32]) {
        let convert = Convert { from, rows: 1, cols: to.len(), to: to.as_mut_ptr(), to_stride: 0 };
        // SAFETY: the caller vouches for the source, and `to` has room.
        unsafe { self.library.machine.run(&convert) }
    }
}
