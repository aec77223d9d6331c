//! Runs a segment's program on ggml's memory.
//!
//! ggml's allocator gives a result the memory of operands that are dead by then, as if nodes ran one by
//! one. A fused program keeps no such order.
//!
//! Invariant: a program writes straight to memory only where that overlaps nothing else of the segment.
//! Every other result goes through scratch memory, and is copied afterwards in the order of the nodes.

use std::ops::Range;
use std::slice;

use tensmith::{DType, Program, RunOptions, TensorMut, TensorRef};

use crate::Error;
use crate::recipe::{input_name, output_name};
use crate::segment::{Segment, Write};
use crate::tensor::Layout;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct CacheLine([u8; 64]);

/// # Safety
/// The segment's tensors are allocated, and nobody else uses them during the call.
pub unsafe fn run(
    program: &Program,
    segment: &Segment<'_>,
    scratch: &mut Vec<CacheLine>,
) -> Result<(), Error> {
    let bytes = |output: usize| {
        let (shape, format) = segment.outputs[output];
        shape.iter().product::<usize>() * format.dtype().size_bytes()
    };
    let (direct, deferred): (Vec<_>, Vec<_>) =
        segment.writes.iter().partition(|write| is_direct(write, segment));
    let staged = || deferred.iter().flat_map(|write| [Some(write.data), write.rows]).flatten();
    let lines = |output: usize| bytes(output).div_ceil(size_of::<CacheLine>());
    scratch.resize(scratch.len().max(staged().map(lines).sum()), CacheLine([0; 64]));
    let (mut places, mut next) =
        (vec![std::ptr::null_mut::<u8>(); segment.outputs.len()], scratch.as_mut_ptr());
    direct.iter().for_each(|write| places[write.data] = write.place.data);
    for output in staged() {
        (places[output], next) = (next.cast(), next.wrapping_add(lines(output)));
    }

    let input_names: Vec<String> = segment.inputs.iter().map(|&(value, _)| input_name(value)).collect();
    let output_names: Vec<String> = (0..places.len()).map(output_name).collect();
    let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
    for ((_, input), name) in segment.inputs.iter().zip(&input_names) {
        // SAFETY: the span is within a tensor, and no output below overlaps it.
        let memory = unsafe { slice::from_raw_parts(input.data, input.span().len()) };
        inputs.push((
            name.as_str(),
            TensorRef::strided(input.format.dtype(), &input.shape, &input.strides, memory)?,
        ));
    }
    for (output, ((shape, format), name)) in segment.outputs.iter().zip(&output_names).enumerate() {
        // SAFETY: the place is a dense tensor of this size that overlaps no other, or scratch memory.
        let memory = unsafe { slice::from_raw_parts_mut(places[output], bytes(output)) };
        outputs.push((name.as_str(), TensorMut::from_bytes(format.dtype(), shape, memory)?));
    }
    let options =
        segment.symbols.iter().fold(RunOptions::new(), |options, (name, size)| options.dim(name, *size));
    program.run_with(&inputs, &mut outputs, &options)?;

    for write in deferred {
        let [outer, middle, inner, _] = segment.outputs[write.data].0;
        let mut from = places[write.data].cast_const();
        for (i, j) in (0..outer).flat_map(|i| (0..middle).map(move |j| (i, j))) {
            let indices = write.rows.map(|output| {
                let ([_, first, second, _], format) = segment.outputs[output];
                (places[output], format.dtype(), (i % first * second + j % second) * inner)
            });
            for k in 0..inner {
                // SAFETY: the indices are an aligned output, with `inner` of them for each matrix.
                let row =
                    indices.map_or(k as i64, |(data, dtype, first)| unsafe { index(data, dtype, first + k) });
                let rows = write.place.shape[2];
                if !(0..rows as i64).contains(&row) {
                    return Err(Error::RowOutOfRange { node: write.node.name(), index: row, rows });
                }
                // SAFETY: the row is in the tensor, and `from` steps through as many rows of scratch memory.
                from = unsafe { store_row(from, &write.place, [i, j, row as usize]) };
            }
        }
    }
    Ok(())
}

fn is_direct(write: &Write<'_>, segment: &Segment<'_>) -> bool {
    let span = write.place.span();
    let overlaps = |other: Range<usize>| other.start < span.end && span.start < other.end;
    let others = segment.writes.iter().filter(|other| other.data != write.data).map(|other| &other.place);
    let mut used = segment.inputs.iter().map(|(_, input)| input).chain(&segment.weights).chain(others);
    write.rows.is_none() && write.place.is_dense() && !used.any(|layout| overlaps(layout.span()))
}

/// # Safety
/// `indices` has an element of `dtype` at `position`.
unsafe fn index(indices: *const u8, dtype: DType, position: usize) -> i64 {
    // SAFETY: the caller vouches for it.
    unsafe {
        match dtype {
            DType::I32 => indices.cast::<i32>().add(position).read().into(),
            _ => indices.cast::<i64>().add(position).read(),
        }
    }
}

/// Copies a dense row into `place`, and returns the end of its source.
///
/// # Safety
/// `from` has a row's bytes, apart from `place`, in which `at` is a row.
unsafe fn store_row(from: *const u8, place: &Layout, at: [usize; 3]) -> *const u8 {
    let (unit, [first, second, third, step]) = (place.element_bytes(), place.strides);
    let len = place.shape[3];
    // SAFETY: the caller vouches for both rows.
    unsafe {
        let to = place.data.add((at[0] * first + at[1] * second + at[2] * third) * unit);
        match (step, unit) {
            (1, _) => to.copy_from_nonoverlapping(from, len * unit),
            // A transposed cache has a row for each half float, too little to pay for a call.
            (_, 2) => {
                (0..len).for_each(|at| to.add(at * step * 2).copy_from_nonoverlapping(from.add(at * 2), 2))
            }
            _ => (0..len)
                .for_each(|at| to.add(at * step * unit).copy_from_nonoverlapping(from.add(at * unit), unit)),
        }
        from.add(len * unit)
    }
}
