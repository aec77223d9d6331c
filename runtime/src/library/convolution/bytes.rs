//! Convolution of bytes as an [integer matmul](crate::library::integer) for each group.

use std::ops::Range;

use tensmith_ir::DType;

use super::FilterSource;
use super::direct::{Piece, for_each_piece, packed_shape, place_of};
use super::window::Window;
use crate::library::gemm::{Gemm, Lhs, Weights};
use crate::library::integer::Shifts;
use crate::library::operands::{Destination, Matrix};
use crate::library::simd::Machine;
use crate::library::strip::Format;
use crate::library::subnormals::Lifts;
use crate::library::weights::PackedWeights;
use crate::library::words::Words;
use crate::library::{Library, LibraryError};

/// # Safety
/// Every element of `source` is readable.
pub(super) unsafe fn pack(
    library: &Library,
    window: &Window,
    source: FilterSource,
) -> Result<PackedWeights, LibraryError> {
    // SAFETY: the caller vouches for the source.
    library.pack_bytes(source.first_tap.dtype, packed_shape(window), |format| unsafe {
        panel_filler(library.machine, window, source, format)
    })
}

/// # Safety
/// As for [`Library::convolution`].
pub(super) unsafe fn run_packed(
    library: &Library,
    window: &Window,
    x: Matrix,
    weights: &PackedWeights,
    out: Destination<'_>,
) {
    // SAFETY: the caller's promise is passed on.
    unsafe { run(library, window, x, Weights::Packed(weights), weights.dtype, out) }
}

/// # Safety
/// As for [`Library::convolution`].
pub(super) unsafe fn run_strided(
    library: &Library,
    window: &Window,
    x: Matrix,
    source: FilterSource,
    out: Destination<'_>,
) {
    let format = library.machine.byte_format();
    // SAFETY: the caller's promise is passed on.
    unsafe {
        let fill = panel_filler(library.machine, window, source, format);
        let b = Weights::Gathered { format, granule: 1, fill: &fill };
        run(library, window, x, b, source.first_tap.dtype, out);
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
    let [_, depth, filters] = packed_shape(window);
    let channels = window.channels / window.groups;
    let lane_bytes = format.lane_bytes();
    let step_bytes = machine.panel_cols() * lane_bytes;
    // Panels hold signed bytes.
    let flip = if source.first_tap.dtype == DType::U8 { 0x80 } else { 0 };
    move |group, steps, cols, to| {
        // SAFETY: the caller of this closure has room for the steps.
        let to = unsafe { std::slice::from_raw_parts_mut(to, steps.len() * step_bytes) };
        to.fill(0);
        let first_term = steps.start * lane_bytes;
        let end_term = depth.min(steps.end * lane_bytes);
        let mut term = first_term;
        while term < end_term {
            let channel = term % channels;
            let count = (channels - channel).min(end_term - term);
            let tap = window.tap_of(source, term / channels).at(channel, group * filters + cols.start);
            for row in 0..count {
                let place = term + row - first_term;
                let lanes = &mut to[place / lane_bytes * step_bytes + place % lane_bytes..];
                let from = tap.data.wrapping_offset(row as isize * tap.row_stride);
                for col in 0..cols.len() {
                    // SAFETY: this is one of the tap's weights.
                    lanes[col * lane_bytes] = unsafe { *from.offset(col as isize * tap.col_stride) } ^ flip;
                }
            }
            term += count;
        }
    }
}

unsafe fn run(
    library: &Library,
    window: &Window,
    x: Matrix,
    b: Weights<'_>,
    b_dtype: DType,
    out: Destination<'_>,
) {
    let read = |channel: isize, rows: Range<usize>, to: Words| {
        // SAFETY: only taps inside the input are read, and `gemm` has room for the rows that it asks for.
        for_each_piece(window, x.offset(channel), rows, |piece| unsafe {
            match piece {
                Piece::Zeros { rows } => to.clear(rows),
                Piece::Taps { from, rows, cols } => to.copy(from, rows, cols),
            }
        });
    };
    let [batches, k, n] = packed_shape(window);
    let gemm = Gemm {
        batches,
        m: window.rows(),
        k,
        n,
        a: Lhs::Strided(x),
        b,
        out,
        place: &|group| place_of(window, group, out),
        shifts: Shifts::default(),
        lifts: Lifts::default(),
    };
    // SAFETY: these are the elements that the caller vouches for.
    unsafe { library.gathered_integer_gemm(gemm, &read, [x.dtype, b_dtype]) }
}
