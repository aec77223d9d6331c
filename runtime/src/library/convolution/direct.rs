//! Convolution as a matmul for each group, of depth `taps * channels / groups`.
//!
//! A task gathers the windows of its own few pixels into its scratch, where they stay in cache.

use std::ops::Range;

use super::FilterSource;
use super::window::Window;
use crate::library::convert::Convert;
use crate::library::gemm::{Gemm, Lhs, Place, Weights};
use crate::library::integer::Shifts;
use crate::library::operands::{Destination, Matrix};
use crate::library::simd::Machine;
use crate::library::strip::Format;
use crate::library::subnormals::Lifts;
use crate::library::weights::{PackedWeights, pack_panel};
use crate::library::{Library, LibraryError, Precision};

pub(super) unsafe fn pack(
    library: &Library,
    window: &Window,
    source: FilterSource,
    precision: Precision,
) -> Result<PackedWeights, LibraryError> {
    // SAFETY: the caller vouches for the source.
    library.pack_floats(source.first_tap.dtype, packed_shape(window), precision, |format| unsafe {
        panel_filler(library.machine, window, source, format)
    })
}

/// The same layout, widened to f32 and never lifted.
pub(super) unsafe fn pack_wide(
    library: &Library,
    window: &Window,
    source: FilterSource,
) -> Result<PackedWeights, LibraryError> {
    // SAFETY: the caller vouches for the source.
    let fill = unsafe { panel_filler(library.machine, window, source, Format::F32) };
    library.pack_with(Format::F32, source.first_tap.dtype, packed_shape(window), &fill)
}

pub(super) fn packed_shape(window: &Window) -> [usize; 3] {
    let Window { groups, channels, out_channels, .. } = *window;
    [groups, window.taps() * channels / groups, out_channels / groups]
}

pub(super) unsafe fn run_packed(
    library: &Library,
    window: &Window,
    x: Matrix,
    weights: &PackedWeights,
    out: Destination<'_>,
) {
    // SAFETY: the caller's promise is passed on.
    unsafe { run(library, window, x, Weights::Packed(weights), weights.is_lifted, out) }
}

pub(super) unsafe fn run_strided(
    library: &Library,
    window: &Window,
    x: Matrix,
    source: FilterSource,
    out: Destination<'_>,
) {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        let fill = panel_filler(library.machine, window, source, Format::F32);
        let b = Weights::Gathered { format: Format::F32, granule: 1, fill: &fill };
        run(library, window, x, b, window.filter_looks_tiny(library.machine, source), out);
    }
}

/// # Safety
/// The source is readable whenever the result is called.
unsafe fn panel_filler(
    machine: Machine,
    window: &Window,
    source: FilterSource,
    format: Format,
) -> impl Fn(usize, Range<usize>, Range<usize>, *mut u8) + Sync {
    let (channels, out_channels) = (window.channels / window.groups, window.out_channels / window.groups);
    move |group, depth, cols, to| {
        let mut step = depth.start;
        while step < depth.end {
            let (tap, channel) = (step / channels, step % channels);
            let from = window.tap_of(source, tap).at(channel, group * out_channels + cols.start);
            let steps = (channels - channel).min(depth.end - step);
            let to = to.wrapping_add((step - depth.start) * machine.panel_cols() * format.lane_bytes());
            // SAFETY: these steps are within one tap of the source, and within the panel.
            unsafe { pack_panel(machine, format, from, steps, cols.len(), to) };
            step += steps;
        }
    }
}

unsafe fn run(
    library: &Library,
    window: &Window,
    x: Matrix,
    b: Weights<'_>,
    lifts_b: bool,
    out: Destination<'_>,
) {
    let (channels, n) = (window.channels / window.groups, window.out_channels / window.groups);
    let pointwise = window
        .axes
        .iter()
        .all(|axis| (axis.taps, axis.stride, axis.pad_before) == (1, 1, 0) && axis.input == axis.output);
    let gather = |channel: isize, rows: Range<usize>, to: *mut f32, stride: usize| {
        // SAFETY: `gemm` asks for rows that exist, and has room for them.
        unsafe { gather(library.machine, window, x.offset(channel), rows, to, stride) }
    };
    let place = |group: usize| place_of(window, group, out);
    let a = if pointwise { Lhs::Strided(x) } else { Lhs::Gathered(&gather) };
    let (batches, m, k) = (window.groups, window.rows(), window.taps() * channels);
    // SAFETY: these are the elements that the caller vouches for.
    unsafe {
        let lifts = Lifts { a: window.input_looks_tiny(library.machine, x), b: lifts_b };
        library.float_gemm(&Gemm {
            batches,
            m,
            k,
            n,
            a,
            b,
            out,
            place: &place,
            shifts: Shifts::default(),
            lifts,
        })
    }
}

/// Where the product for one group has its operands.
pub(super) fn place_of(window: &Window, group: usize, out: Destination<'_>) -> Place {
    let col_stride = if let Destination::Memory { col_stride, .. } = out { col_stride } else { 0 };
    let first_col = group * (window.out_channels / window.groups);
    Place {
        a: (group * (window.channels / window.groups)) as isize,
        b: group as isize,
        out: first_col as isize * col_stride,
        first_row: 0,
        first_col,
    }
}

/// Writes the windows of the pixels `rows`, for the group whose first channel is column 0 of `x`.
pub(super) unsafe fn gather(
    machine: Machine,
    window: &Window,
    x: Matrix,
    rows: Range<usize>,
    to: *mut f32,
    stride: usize,
) {
    // SAFETY: only taps inside the input are read, and each goes to its own place in its row.
    for_each_piece(window, x, rows, |piece| unsafe {
        match piece {
            Piece::Zeros { rows } => to.add(rows.start * stride).write_bytes(0, rows.len() * stride),
            Piece::Taps { from, rows, cols } => machine.run(&Convert {
                from,
                rows: rows.len(),
                cols: cols.len(),
                to: to.add(rows.start * stride + cols.start),
                to_stride: stride as isize,
            }),
        }
    });
}

/// A part of the matrix that has a row for each window. Rows count from the first that is gathered.
pub(super) enum Piece {
    /// Whole rows that meet the padding. The pieces that follow overwrite the rest of them.
    Zeros {
        rows: Range<usize>,
    },
    Taps {
        from: Matrix,
        rows: Range<usize>,
        cols: Range<usize>,
    },
}

/// Cuts the windows of the pixels `rows` into pieces that each lie in `x` as a matrix.
#[inline]
pub(super) fn for_each_piece(window: &Window, x: Matrix, rows: Range<usize>, mut write: impl FnMut(Piece)) {
    let ([_, height, width], steps) = (window.axes, window.tap_steps());
    let channels = window.channels / window.groups;
    let mut first_row = 0;
    for (pixels, patch) in window.runs(rows) {
        let rows = first_row..first_row + pixels;
        let [planes, lines, cols] = patch.inside.clone();
        // Neighbouring taps are often neighbours in memory too, and are then copied as one.
        let merged = if window.groups == 1 && width.dilation == 1 { cols.len().max(1) } else { 1 };
        if patch.taps_inside() < window.taps() {
            write(Piece::Zeros { rows: rows.clone() });
        }
        for plane in planes {
            for line in lines.clone() {
                for col in cols.clone().step_by(merged) {
                    let pixel = patch.origin
                        + plane as isize * steps[0]
                        + line as isize * steps[1]
                        + col as isize * steps[2];
                    let from = Matrix {
                        row_stride: x.row_stride * width.stride as isize,
                        ..x.offset(pixel * x.row_stride)
                    };
                    let first_col = ((plane * height.taps + line) * width.taps + col) * channels;
                    let cols = first_col..first_col + merged * channels;
                    write(Piece::Taps { from, rows: rows.clone(), cols });
                }
            }
        }
        first_row = rows.end;
    }
}
