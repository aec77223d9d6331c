//! Runs a generated kernel: by itself, cut into boxes for the pool, or on a block of a contraction's sums.

use std::ops::Range;
use std::sync::OnceLock;

use tensmith_codegen::{CompiledKernel, FailedCheck, KernelArgs};
use tensmith_ir::DType;
use tensmith_schedule::kernel::{Address, InstrKind};
use tensmith_schedule::{BufferId, Kernel};

use super::planes::PlanarStore;
use crate::device::{Frame, SizeId, Sizes};
use crate::library::{Block, Destination, Matrix};
use crate::pool::Pool;

/// About two microseconds of a kernel's work, which is what it costs to bring in another thread.
const WORK_PER_TASK: u64 = 1 << 16;
/// More tasks than threads let a fast thread help a slow one.
const TASKS_PER_THREAD: usize = 4;

/// A kernel with the places of its arguments.
pub(super) struct KernelCall {
    /// A position in the module.
    pub kernel: usize,
    pub buffers: Vec<BufferId>,
    /// The bytes to add to the address of each buffer, if any.
    pub shifts: Vec<i64>,
    sizes: Vec<SizeId>,
    parallel: Vec<SizeId>,
    target: Option<FirstStore>,
    planar: Option<PlanarStore>,
}

/// The first store of an epilogue, where it is a matrix with the rows and columns of the library's result.
struct FirstStore {
    buffer: BufferId,
    dtype: DType,
    /// The offset, and the strides of rows and of columns.
    layout: [SizeId; 3],
}

impl FirstStore {
    fn of(kernel: &Kernel, buffers: &[BufferId], sizes: &mut Sizes) -> Option<FirstStore> {
        let Address { buffer, affine, indirect: None } = &kernel.stores.first()?.address else { return None };
        let &[.., row_stride, col_stride] = &affine.strides[..] else { return None };
        // A score kernel stores to the library's tile, which is none of the step's buffers.
        let target = *buffers.get(*buffer)?;
        let is_flat = (2..kernel.parallel.len())
            .all(|axis| affine.strides[axis - 2] == affine.strides[axis - 1] * kernel.parallel[axis - 1]);
        (kernel.is_epilogue() && is_flat).then(|| FirstStore {
            buffer: target,
            dtype: kernel.buffers[*buffer],
            layout: [affine.offset, row_stride, col_stride].map(|dim| sizes.id(dim)),
        })
    }

    fn matrix(&self, frame: Frame<'_>) -> Matrix {
        let [offset, row_stride, col_stride] = self.layout.map(|size| frame.stride(size));
        let start = frame.buffers[self.buffer.0].host_pointer();
        let data = start.wrapping_offset(offset * self.dtype.size_bytes() as isize);
        Matrix { data, dtype: self.dtype, row_stride, col_stride }
    }
}

/// The kernel with the offset of each buffer's first access taken out, and those offsets in bytes. The pieces of a
/// wide concat or of an unrolled loop then share their code.
pub(super) fn without_offsets(kernel: &Kernel) -> (Kernel, Vec<i64>) {
    let mut kernel = kernel.clone();
    let mut offsets: Vec<Option<i64>> = vec![None; kernel.buffers.len()];
    let loads = kernel.body.iter_mut().filter_map(|instr| match &mut instr.kind {
        InstrKind::Load(address) => Some(address),
        _ => None,
    });
    for Address { buffer, affine, .. } in
        loads.chain(kernel.stores.iter_mut().map(|store| &mut store.address))
    {
        affine.offset =
            affine.offset - *offsets[*buffer].get_or_insert(affine.offset.as_const().unwrap_or(0));
    }
    let in_bytes =
        |(offset, dtype): (Option<i64>, &DType)| offset.unwrap_or(0).wrapping_mul(dtype.size_bytes() as i64);
    let shifts = offsets.into_iter().zip(&kernel.buffers).map(in_bytes).collect();
    (kernel, shifts)
}

/// Room for the arguments of one call, kept from one launch to the next.
#[derive(Default)]
pub(super) struct Arguments {
    /// Host addresses.
    buffers: Vec<usize>,
    sizes: Vec<i64>,
}

impl KernelCall {
    pub fn new(position: usize, kernel: &Kernel, buffers: Vec<BufferId>, sizes: &mut Sizes) -> KernelCall {
        KernelCall {
            kernel: position,
            target: FirstStore::of(kernel, &buffers, sizes),
            planar: PlanarStore::of(kernel, &buffers, sizes),
            buffers,
            shifts: Vec::new(),
            sizes: sizes.ids(&kernel.size_arguments()),
            parallel: sizes.ids(&kernel.parallel),
        }
    }

    /// The kernel with the arguments of this frame.
    pub fn bind<'a>(
        &self,
        code: &'a CompiledKernel,
        frame: Frame<'_>,
        arguments: &'a mut Arguments,
    ) -> Bound<'a> {
        arguments.buffers.clear();
        arguments.buffers.extend(self.buffers.iter().map(|buffer| frame.buffers[buffer.0].address as usize));
        for (address, &shift) in arguments.buffers.iter_mut().zip(&self.shifts) {
            *address = address.wrapping_add(shift as usize);
        }
        arguments.sizes.clear();
        arguments.sizes.extend(self.sizes.iter().map(|size| frame.sizes[size.0]));
        Bound { code, arguments, fault: OnceLock::new() }
    }

    /// Runs every point.
    ///
    /// # Safety
    /// As for [`crate::device::Code::launch`].
    pub unsafe fn run(
        &self,
        code: &CompiledKernel,
        frame: Frame<'_>,
        arguments: &mut Arguments,
        pool: &Pool,
    ) -> Result<(), FailedCheck> {
        let (cols, outer) = self.parallel.split_last().expect("a kernel has a parallel loop");
        let (rows, cols) =
            (outer.iter().fold(1, |rows, &size| frame.count(size).saturating_mul(rows)), frame.count(*cols));
        if rows == 0 || cols == 0 {
            return Ok(());
        }
        let bound = self.bind(code, frame, arguments);
        let work =
            code.work_per_point(&bound.arguments.sizes).saturating_mul(rows.saturating_mul(cols) as u64);
        let threads = pool.threads();
        let tasks = match usize::try_from(work / WORK_PER_TASK).unwrap_or(usize::MAX) {
            _ if threads == 1 => 1,
            worth if worth < threads => worth.max(1),
            worth => (worth / threads).min(TASKS_PER_THREAD) * threads,
        };
        if tasks == 1 && code.scratch_bytes(&bound.arguments.sizes) == 0 {
            // SAFETY: the box is the whole nest, whose memory the caller vouches for.
            unsafe { bound.call(0..rows, 0..cols, (std::ptr::null(), 0), &mut []) };
            return bound.result();
        }
        let grain = code.grain();
        let (row_grains, col_grains) = (rows.div_ceil(grain.rows), cols.div_ceil(grain.cols));
        // Whole rows are best, unless they are too few to come out even.
        let row_parts = if row_grains >= 4 * tasks || row_grains % tasks == 0 || col_grains < tasks {
            tasks.min(row_grains)
        } else {
            1
        };
        let col_parts = (tasks / row_parts).min(col_grains);
        pool.for_each(row_parts * col_parts, code.scratch_bytes(&bound.arguments.sizes), |task, scratch| {
            let rows = part(rows, grain.rows, row_parts, task / col_parts);
            let cols = part(cols, grain.cols, col_parts, task % col_parts);
            // SAFETY: the boxes lie inside the nest and do not overlap.
            unsafe { bound.call(rows, cols, (std::ptr::null(), 0), scratch) };
        });
        bound.result()
    }

    /// Calls `library` with a destination that hands each block to this kernel.
    ///
    /// # Safety
    /// As for [`KernelCall::run`], and the library's result has the kernel's rows and columns.
    pub unsafe fn run_after(
        &self,
        code: &CompiledKernel,
        frame: Frame<'_>,
        arguments: &mut Arguments,
        library: impl FnOnce(Destination<'_>),
    ) -> Result<(), FailedCheck> {
        let bound = self.bind(code, frame, arguments);
        let planes = self.planar.as_ref().and_then(|store| store.planes(frame));
        let run = |block: &Block, scratch: &mut [u8]| {
            planes.iter().for_each(|planes| planes.prefetch_after(block));
            // SAFETY: the library gives each point of its result once, with a tile that covers the block.
            unsafe {
                bound.call(
                    block.rows.clone(),
                    block.cols.clone(),
                    (block.tile, block.tile_row_stride),
                    scratch,
                )
            }
        };
        library(Destination::Epilogue {
            scratch_bytes: code.scratch_bytes(&bound.arguments.sizes),
            target: self.target.as_ref().map(|target| target.matrix(frame)),
            run: &run,
        });
        bound.result()
    }
}

/// The `index`th of `parts` nearly equal pieces of `0..total`, cut at multiples of `grain`.
fn part(total: usize, grain: usize, parts: usize, index: usize) -> Range<usize> {
    let border = |index: usize| (total.div_ceil(grain) * index / parts * grain).min(total);
    border(index)..border(index + 1)
}

/// A block of a tile of `f32` that a kernel overwrites.
pub(super) struct TileBox {
    /// Along the kernel's last loop but one.
    pub rows: Range<usize>,
    /// How many of the kernel's rows come before row 0 of that loop.
    pub rows_before: usize,
    pub cols: Range<usize>,
    /// The element in the first of those rows and columns.
    pub first: *mut f32,
    pub row_stride: usize,
}

pub(super) struct Bound<'a> {
    code: &'a CompiledKernel,
    arguments: &'a Arguments,
    fault: OnceLock<FailedCheck>,
}

impl Bound<'_> {
    /// The scratch that [`Bound::call_in_place`] needs.
    pub fn in_place_scratch_bytes(&self) -> usize {
        self.addresses_bytes() + self.code.scratch_bytes(&self.arguments.sizes)
    }

    /// The room for the addresses of the buffers and of the tile, in whole cache lines.
    fn addresses_bytes(&self) -> usize {
        ((self.arguments.buffers.len() + 1) * size_of::<usize>()).next_multiple_of(64)
    }

    /// Runs a kernel whose last buffer, which is not among those bound, is its tile.
    ///
    /// # Safety
    /// As for [`CompiledKernel::call`]. The kernel stores with the block's row stride, and cannot fault.
    /// `scratch` is aligned for addresses.
    pub unsafe fn call_in_place(&self, block: &TileBox, scratch: &mut [u8]) {
        let TileBox { rows, rows_before, cols, first, row_stride } = block;
        let (addresses, scratch) = scratch.split_at_mut(self.addresses_bytes());
        let addresses: &mut [usize] = bytemuck::cast_slice_mut(addresses);
        let count = self.arguments.buffers.len();
        addresses[..count].copy_from_slice(&self.arguments.buffers);
        // Where row 0 and column 0 would be. Only the block's elements are reached from it.
        addresses[count] = first.wrapping_sub(rows.start * row_stride + cols.start).expose_provenance();
        let args = KernelArgs {
            buffers: addresses.as_ptr().cast(),
            sizes: self.arguments.sizes.as_ptr(),
            row_start: rows_before + rows.start,
            row_end: rows_before + rows.end,
            col_start: cols.start,
            col_end: cols.end,
            tile: first.cast(),
            tile_row_stride: *row_stride,
            scratch: scratch.as_mut_ptr(),
        };
        // SAFETY: the buffers and sizes are in the kernel's order; the caller vouches for the rest.
        let outcome = unsafe { self.code.call(&args) };
        debug_assert!(outcome.is_ok(), "a kernel on scores has no checks");
    }

    /// # Safety
    /// As for [`CompiledKernel::call`].
    unsafe fn call(
        &self,
        rows: Range<usize>,
        cols: Range<usize>,
        (tile, tile_row_stride): (*const u8, usize),
        scratch: &mut [u8],
    ) {
        let args = KernelArgs {
            buffers: self.arguments.buffers.as_ptr().cast(),
            sizes: self.arguments.sizes.as_ptr(),
            row_start: rows.start,
            row_end: rows.end,
            col_start: cols.start,
            col_end: cols.end,
            tile,
            tile_row_stride,
            scratch: scratch.as_mut_ptr(),
        };
        // SAFETY: `bind` listed the buffers and sizes in the kernel's order; the caller vouches for the rest.
        if let Err(fault) = unsafe { self.code.call(&args) } {
            self.fault.get_or_init(|| fault);
        }
    }

    fn result(self) -> Result<(), FailedCheck> {
        self.fault.into_inner().map_or(Ok(()), Err)
    }
}
