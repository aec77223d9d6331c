//! Decides how a kernel's loops are laid over threads.
//!
//! One loop is *spread*: a thread holds several of its points in *lanes*, as `chunks` vectors of
//! adjacent points. If it is a serial loop, a *team* of threads shares each row.
//! Invariant: a kernel whose stores must happen in order gets one thread and one lane a row.

use tensmith_ir::{DType, Dim};
use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::{Address, Affine, Analysis, InstrKind};

pub(super) const ACROSS_THREADS: usize = 16;
const BLOCK_THREADS: usize = 256;
const WARP_THREADS: usize = 32;
const VECTOR_BYTES: usize = 16;
/// Rows of up to this many vectors are read once, and kept in registers.
const RESIDENT_VECTORS: usize = 4096;
/// Each takes up to 8 KiB of the 48 KiB of shared memory that a function may declare.
const MAX_INTERLEAVED_TOTALS: usize = 6;
/// With this many rows, a thread for each keeps the GPU busy.
const MANY_ROWS: usize = 1 << 14;
/// This many threads, each with a few loads in flight, keep the memory busy.
const MANY_THREADS: usize = 1 << 17;
/// The points that a thread of a scan takes at a time: enough to pay for its exchanges with the others.
const SCANNED_POINTS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(super) struct Mapping {
    /// A position in [`Kernel::extents`].
    pub spread: usize,
    pub vector: usize,
    pub chunks: usize,
    pub team: usize,
    /// Whether the team's lanes hold a whole row at once, so that there is no loop.
    pub is_resident: bool,
    /// Another parallel loop along which some operand is contiguous. Neighbouring threads take
    /// [`ACROSS_THREADS`] of its points, so that a transpose or a sum of columns reads whole sectors.
    pub across: Option<usize>,
}

impl Mapping {
    pub fn of(kernel: &Kernel, facts: &Analysis<'_>) -> Mapping {
        let (rank, extents) = (kernel.parallel.len(), kernel.extents().collect::<Vec<_>>());
        let single =
            |spread| Mapping { spread, vector: 1, chunks: 1, team: 1, is_resident: false, across: None };
        if kernel.serial.is_empty() {
            let is_transposed = |axis: usize, strides: &[Dim]| {
                strides[axis] == Dim::ONE && ![Dim::ZERO, Dim::ONE].contains(&strides[rank - 1])
            };
            let across = (0..rank - 1).rfind(|&axis| {
                typical(extents[axis]) >= ACROSS_THREADS
                    && accesses(kernel).any(|(address, _)| is_transposed(axis, &address.affine.strides))
            });
            return Mapping {
                across,
                vector: vector_lanes(kernel, rank - 1, extents[rank - 1]),
                is_resident: true,
                ..single(rank - 1)
            };
        }
        let serial = rank..extents.len();
        let is_adjacent = |axis: usize| {
            accesses(kernel).any(|(address, _)| [Dim::ONE, -Dim::ONE].contains(&address.affine.strides[axis]))
        };
        let spread = serial.clone().max_by_key(|&axis| {
            (is_adjacent(axis) && typical(extents[axis]) >= WARP_THREADS, typical(extents[axis]))
        });
        let spread = spread.unwrap_or(rank);
        let rows = kernel
            .parallel
            .iter()
            .map(|extent| extent.as_const().unwrap_or(1).max(1) as usize)
            .fold(1, usize::saturating_mul);
        let is_short = typical(extents[spread]) < 16;
        if runs_in_order(kernel, facts) || is_short || (!is_adjacent(spread) && rows >= MANY_ROWS) {
            return single(extents.len() - 1);
        }
        if scans(kernel) {
            return Mapping::of_scan(kernel, rows);
        }
        let totals = facts.reductions().concat().len();
        let is_wide = is_adjacent(rank - 1) && typical(extents[rank - 1]) >= ACROSS_THREADS;
        if !is_adjacent(spread) && is_wide && totals <= MAX_INTERLEAVED_TOTALS {
            let team = (typical(extents[spread]) / 4).next_power_of_two().min(1024 / ACROSS_THREADS);
            return Mapping { team, across: Some(rank - 1), ..single(spread) };
        }

        let vector = vector_lanes(kernel, spread, extents[spread]);
        let Some(vectors) = extents[spread].as_const().map(|extent| (extent as usize).div_ceil(vector))
        else {
            let has_few_rows = rows < 32 && kernel.parallel.iter().all(|extent| extent.as_const().is_some());
            return Mapping {
                vector,
                team: if has_few_rows { 1024 } else { 4 * WARP_THREADS },
                ..single(spread)
            };
        };
        let is_resident = serial.len() == 1 && vectors <= RESIDENT_VECTORS;
        // A few vectors for each thread keep enough loads in flight while other blocks reduce.
        let team = match vectors {
            _ if !is_resident => {
                vectors.next_power_of_two().min(if rows < 256 { 1024 } else { BLOCK_THREADS })
            }
            ..=128 => vectors.next_power_of_two().min(WARP_THREADS),
            _ => vectors.div_ceil(4).next_power_of_two(),
        };
        Mapping {
            spread,
            vector,
            chunks: if is_resident { vectors.div_ceil(team) } else { 1 },
            team,
            is_resident,
            across: None,
        }
    }

    /// The team goes along its row in steps. It is a warp, unless there are too few `rows` for that.
    fn of_scan(kernel: &Kernel, rows: usize) -> Mapping {
        let extent = kernel.serial[0];
        let spread = kernel.parallel.len();
        let vector = vector_lanes(kernel, spread, extent);
        let chunks = (SCANNED_POINTS / vector).max(1);
        let to_cover = extent.as_const().map_or(usize::MAX, |_| typical(extent).div_ceil(vector * chunks));
        let has_known_rows = kernel.parallel.iter().all(|extent| extent.as_const().is_some());
        let largest = if has_known_rows { 1024 } else { BLOCK_THREADS };
        let team =
            (MANY_THREADS / rows).clamp(WARP_THREADS, largest).min(to_cover).next_power_of_two().max(2);
        Mapping { spread, vector, chunks, team, is_resident: false, across: None }
    }

    /// A team larger than a warp meets at barriers, so it has its block to itself.
    pub fn block_threads(&self) -> usize {
        match self.team {
            1 => BLOCK_THREADS,
            team if self.across.is_some() => team * ACROSS_THREADS,
            ..=WARP_THREADS => BLOCK_THREADS / 2,
            team => team,
        }
    }

    /// Whether every vector at `affine` starts at a multiple of its size.
    pub fn is_aligned(&self, affine: &Affine) -> bool {
        let others = affine
            .strides
            .iter()
            .enumerate()
            .filter(|&(axis, _)| axis != self.spread)
            .map(|(_, stride)| stride);
        others.chain([&affine.offset]).all(|dim| dim.exact_div(self.vector).is_some())
    }
}

fn typical(extent: Dim) -> usize {
    extent.as_const().map_or(512, |extent| extent.max(0) as usize)
}

pub(super) fn accesses(kernel: &Kernel) -> impl Iterator<Item = (&Address, DType)> {
    let loads = kernel.body.iter().filter_map(|instr| match &instr.kind {
        InstrKind::Load(address) => Some(address),
        _ => None,
    });
    loads
        .chain(kernel.stores.iter().map(|store| &store.address))
        .map(|address| (address, kernel.buffers[address.buffer]))
}

/// Enough lanes for full accesses to the narrowest dtype that is contiguous along `axis`.
pub(super) fn vector_lanes(kernel: &Kernel, axis: usize, extent: Dim) -> usize {
    let sizes = || {
        accesses(kernel)
            .filter(|(address, _)| address.affine.strides[axis] == Dim::ONE)
            .map(|(_, dtype)| dtype.size_bytes())
    };
    match sizes().min().zip(sizes().max()) {
        Some((narrowest, widest)) if typical(extent) >= 4 => {
            (VECTOR_BYTES / narrowest).min(2 * VECTOR_BYTES / widest).min(1 << typical(extent).ilog2())
        }
        _ => 1,
    }
}

pub(super) fn scans(kernel: &Kernel) -> bool {
    kernel.body.iter().any(|instr| matches!(instr.kind, InstrKind::Scan(..)))
}

/// Whether the kernel stores more than once to one place, or scans along several loops.
fn runs_in_order(kernel: &Kernel, facts: &Analysis<'_>) -> bool {
    let serial = kernel.parallel.len()..kernel.parallel.len() + kernel.serial.len();
    let overwrites = kernel.stores.iter().filter(|store| facts.repeats(store)).any(|store| {
        let is_lost = |axis: usize| {
            facts.varies(store.value).contains(axis) && !store.address.affine.loops().contains(axis)
        };
        store.combine.is_some() || store.address.indirect.is_some() || serial.clone().any(is_lost)
    });
    overwrites || (scans(kernel) && kernel.serial.len() > 1)
}
