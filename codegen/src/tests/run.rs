//! Calls a compiled kernel on memory that ends, or starts, at a page that may not be touched.

use std::ops::Range;

use tensmith_ir::{DType, Scalar};

use super::{Case, Memory, size};
use crate::{CompiledKernel, FailedCheck, KernelArgs};

/// A multiple of the page size of every host.
const GUARD_BYTES: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Split {
    /// One call, on memory with a guard just after it.
    Whole,
    /// Uneven boxes, last first, on memory with a guard just before it.
    Pieces,
}

struct Guarded {
    _mapping: region::Allocation,
    first: *mut u8,
}

impl Guarded {
    fn new(bytes: &[u8], split: Split) -> Guarded {
        let usable = bytes.len().next_multiple_of(GUARD_BYTES);
        let mut mapping = region::alloc(usable + 2 * GUARD_BYTES, region::Protection::NONE).unwrap();
        // SAFETY: the mapping is new, and the part that is opened and written lies inside it.
        unsafe {
            let open = mapping.as_mut_ptr::<u8>().add(GUARD_BYTES);
            if usable > 0 {
                region::protect(open, usable, region::Protection::READ_WRITE).unwrap();
            }
            let first = open.add(if split == Split::Whole { usable - bytes.len() } else { 0 });
            first.copy_from(bytes.as_ptr(), bytes.len());
            Guarded { _mapping: mapping, first }
        }
    }

    fn of(elements: &[Scalar], split: Split) -> Guarded {
        let mut bytes = Vec::new();
        for (at, element) in elements.iter().enumerate() {
            // Any byte but 0 is true.
            let bits =
                if element.dtype() == DType::Bool { element.bits() << (at % 8) } else { element.bits() };
            bytes.extend_from_slice(&bits.to_le_bytes()[..element.dtype().size_bytes()]);
        }
        Guarded::new(&bytes, split)
    }

    /// The elements, of which there were `count` at the start.
    fn read(&self, dtype: DType, count: usize) -> Vec<Scalar> {
        // SAFETY: `new` was given that many bytes.
        let bytes = unsafe { std::slice::from_raw_parts(self.first, count * dtype.size_bytes()) };
        let element = |bytes: &[u8]| {
            Scalar::from_bits(dtype, bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte)))
        };
        bytes.chunks(dtype.size_bytes()).map(element).collect()
    }
}

fn cut(length: usize, split: Split) -> Vec<Range<usize>> {
    let mut ends =
        if split == Split::Whole { vec![0, length] } else { vec![0, 1, length / 3, length / 3 + 5, length] };
    ends.sort_unstable();
    ends.windows(2).rev().map(|pair| pair[0].min(length)..pair[1].min(length)).collect()
}

pub(super) fn run(code: &CompiledKernel, case: &Case, split: Split) -> Result<Memory, FailedCheck> {
    let sizes: Vec<i64> = case.kernel.size_arguments().into_iter().map(size).collect();
    let memory: Vec<Guarded> = case.memory.iter().map(|elements| Guarded::of(elements, split)).collect();
    let buffers: Vec<*mut u8> = memory.iter().map(|buffer| buffer.first).collect();
    let (tile, scratch) =
        (Guarded::of(&case.tile, split), Guarded::new(&vec![0xff; code.scratch_bytes(&sizes)], split));
    let tile_size = case.tile.first().map_or(0, |element| element.dtype().size_bytes());
    let (&columns, outer) = case.kernel.parallel.split_last().unwrap();
    let (rows, columns) =
        (outer.iter().map(|&extent| size(extent) as usize).product(), size(columns) as usize);
    for rows in cut(rows, split) {
        for cols in cut(columns, split) {
            let args = KernelArgs {
                buffers: buffers.as_ptr(),
                sizes: sizes.as_ptr(),
                row_start: rows.start,
                row_end: rows.end,
                col_start: cols.start,
                col_end: cols.end,
                tile: tile.first.wrapping_add((rows.start * columns + cols.start) * tile_size),
                tile_row_stride: columns,
                scratch: scratch.first,
            };
            // SAFETY: the box is inside the loops, and `Case::buffer` sized each buffer for its address.
            unsafe { code.call(&args) }?;
        }
    }
    Ok(memory
        .iter()
        .zip(&case.kernel.buffers)
        .zip(&case.memory)
        .map(|((buffer, &dtype), was)| buffer.read(dtype, was.len()))
        .collect())
}
