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

fn packed_shape(window: &Window) -> [usize; 3] {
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
    let col_stride = if let Destination::Memory { col_stride, .. } = out { col_stride } else { 0 };
    let place = |group: usize| Place {
        a: (group * channels) as isize,
        b: group as isize,
        out: (group * n) as isize * col_stride,
        first_row: 0,
        first_col: group * n,
    };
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

/// Writes the windows of the pixels `rows`, for the group whose first channel is column 0 of `x`.
pub(super) unsafe fn gather(
    machine: Machine,
    window: &Window,
    x: Matrix,
    rows: Range<usize>,
    mut to: *mut f32,
    stride: usize,
) {
    let ([_, height, width], steps) = (window.axes, window.tap_steps());
    let channels = window.channels / window.groups;
    for (pixels, patch) in window.runs(rows) {
        let [planes, lines, cols] = patch.inside.clone();
        // Neighbouring taps are often neighbours in memory too, and are then copied as one.
        let merged = if window.groups == 1 && width.dilation == 1 { cols.len().max(1) } else { 1 };
        // SAFETY: only taps inside the input are read, and each goes to its own place in its row.
        unsafe {
            if patch.taps_inside() < window.taps() {
                to.write_bytes(0, pixels * stride);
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
                        let to = to.add(((plane * height.taps + line) * width.taps + col) * channels);
                        machine.run(&Convert {
                            from,
                            rows: pixels,
                            cols: merged * channels,
                            to,
                            to_stride: stride as isize,
                        });
                    }
                }
            }
            to = to.add(pixels * stride);
        }
    }
}
