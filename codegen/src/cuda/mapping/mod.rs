//! Decides how a kernel's loops are laid over threads.
//!
//! One loop is *spread*, the one along which most bytes are contiguous. A *team* of adjacent threads lies along
//! it, and each holds several of its points in *lanes*, as `chunks` vectors of adjacent points. Several teams,
//! the *sharers*, may take turns at the points of the other serial loops. A *row* is a point of the other parallel loops.
//!
//! Invariant: a kernel whose stores must happen in order gets one thread and one lane a row.

mod choice;
pub mod joining;
mod traffic;

use tensmith_ir::Dim;
use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::{Address, Affine, InstrKind};

pub(super) use self::traffic::extent_of;
use self::traffic::{VECTOR_BYTES, other_steps};

#[derive(Clone, Copy, Debug)]
pub(super) struct Mapping {
    /// A position in [`Kernel::extents`].
    pub spread: usize,
    pub vector: usize,
    pub chunks: usize,
    pub team: usize,
    pub sharers: usize,
    pub block_threads: usize,
    /// Whether the team's lanes hold a whole row at once, so that there is no loop.
    pub is_resident: bool,
    /// Another loop, along which some large access is contiguous. The teams of a block take adjacent points
    /// of it, and such an access passes through shared memory.
    pub across: Option<usize>,
}

impl Mapping {
    /// Each thread by itself, with one vector.
    pub fn of_vectors(spread: usize, vector: usize) -> Mapping {
        Mapping {
            spread,
            vector,
            chunks: 1,
            team: 1,
            sharers: 1,
            block_threads: choice::BLOCK_THREADS,
            is_resident: false,
            across: None,
        }
    }

    /// The points of the spread loop that a team holds at a time.
    pub fn width(&self) -> usize {
        self.vector * self.chunks * self.team
    }

    pub fn block_teams(&self) -> usize {
        self.block_threads / self.team
    }

    pub fn spreads_a_row(&self, kernel: &Kernel) -> bool {
        self.spread >= kernel.parallel.len()
    }

    /// Whether all threads of a block meet at barriers although it has several rows, or a row has several
    /// teams, so that none may return early.
    pub fn works_in_blocks(&self, kernel: &Kernel) -> bool {
        self.across.is_some() || (self.sharers > 1 && !self.spreads_a_row(kernel))
    }

    /// Whether every vector at `affine` starts at a multiple of its size.
    pub fn is_aligned(&self, affine: &Affine) -> bool {
        other_steps(affine, self.spread).all(|step| step.exact_div(self.vector).is_some())
    }

    /// If `address` passes through shared memory, how many teams make one aligned access to it.
    pub fn transposed_run(&self, kernel: &Kernel, address: &Address) -> Option<usize> {
        let across =
            self.across.filter(|&across| traffic::is_transposed(kernel, address, self.spread, across))?;
        let in_a_row = if across < kernel.parallel.len() { self.block_teams() } else { self.sharers };
        let counts = [extent_of(kernel, across), in_a_row.into()];
        let is_whole = |run: usize| {
            let mut multiples = other_steps(&address.affine, across).chain(counts);
            address.affine.strides[across] == Dim::ONE
                && multiples.all(|count| count.exact_div(run).is_some())
        };
        let mut run = VECTOR_BYTES / kernel.buffers[address.buffer].size_bytes();
        while run > 1 && !is_whole(run) {
            run /= 2;
        }
        Some(run)
    }
}

pub(super) fn scans(kernel: &Kernel) -> bool {
    kernel.body.iter().any(|instr| matches!(instr.kind, InstrKind::Scan(..)))
}
