//! The ways to do attention, with the sizes of their tiles and the memory that those take.
//!
//! Invariant: the sizes here are the ones that the headers work out from the same template arguments.

use std::fmt;

use tensmith_ir::{DType, Dim};
use tensmith_schedule::{Load, Product};

use crate::cuda::div_ceil;

/// The rows of one `mma.sync`.
pub(super) const BAND_ROWS: usize = 16;
/// The warps of a block, one for each tensor core of a multiprocessor.
pub(super) const WARPS: usize = 4;
/// Two warpgroups of 64 rows. With fewer, the cache could not supply the keys fast enough.
pub(super) const WARPGROUPS_ROWS: usize = 128;
/// Blocks that share out keys wait on memory, which takes about this many on each multiprocessor to hide.
const SPLIT_BLOCKS_PER_MULTIPROCESSOR: usize = 3;
/// With fewer tiles of keys, merging costs more than splitting saves.
pub(super) const FEWEST_SPLIT_TILES: usize = 4;
/// Splits are added so many at a time, since a decoder's graph is recorded anew whenever its grids change.
const SPLITS_STEP: usize = 8;
/// The unit of copying, and the padding that keeps a tile's lines in different banks.
pub(super) const CHUNK_BYTES: usize = 16;

/// A method of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct AttentionMethod {
    pub main_loop: MainLoop,
    pub arithmetic: Arithmetic,
}

/// How the rows and keys are laid over threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum MainLoop {
    /// Each warp has this many bands of rows. With two, a key read from shared memory is used twice.
    Warps { bands: usize },
    /// A block has one band, and the keys are shared out among its warps and among blocks.
    Splits { multiprocessors: u32 },
    /// Hopper's `wgmma`, in at most `blocks` persistent blocks.
    Warpgroups { tile_keys: usize, blocks: u32, in_pairs: bool },
}

/// How the products are formed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arithmetic {
    /// On tensor cores in this dtype, to which the weights are rounded.
    Halves(DType),
    /// On tensor cores, with each `f32` as two TF32 numbers.
    SplitTf32,
    /// By multiply-adds in `f32`.
    Plain,
}

/// Attention as `heads` matrices of keys, each with `rows` queries.
#[derive(Clone, Copy, Debug)]
pub(super) struct Folding {
    /// The batch axes from this one on have the same keys and values, and are folded into the rows.
    pub first_shared_axis: usize,
    pub heads: Dim,
    pub rows: Dim,
    pub keys: Dim,
    /// The features of a key.
    pub depth: usize,
    /// The features of a value.
    pub width: usize,
    /// Those of a gate's operands, or 0 if there is none.
    pub gate_depth: usize,
}

impl Folding {
    /// The folding of attention whose numbers of features are constants.
    pub fn of(product: &Product) -> Option<Folding> {
        let values = &product.attention()?.values;
        let (_, shape) = product.left.layout.shape.split_last()?;
        let gate_keys = product.gate().map(|gate| &gate.keys);
        let features = |load: &Load| usize::try_from(load.size_from_end(1).as_const()?).ok();
        let moves = |axis: &usize| {
            [&product.right, values]
                .into_iter()
                .chain(gate_keys)
                .any(|load| load.layout.strides[*axis] != Dim::ZERO)
        };
        let first_shared_axis = (0..shape.len() - 1).rfind(moves).map_or(0, |axis| axis + 1);
        Some(Folding {
            first_shared_axis,
            heads: Dim::product(&shape[..first_shared_axis]),
            rows: Dim::product(&shape[first_shared_axis..]),
            keys: product.right.size_from_end(2),
            depth: usize::try_from(product.depth().as_const()?).ok()?,
            width: features(values)?,
            gate_depth: gate_keys.map_or(Some(0), |keys| features(keys).filter(|&depth| depth > 0))?,
        })
    }
}

impl AttentionMethod {
    /// The rows that a block has at a time.
    pub fn block_rows(self) -> usize {
        match self.main_loop {
            MainLoop::Warps { bands } => WARPS * bands * BAND_ROWS,
            MainLoop::Splits { .. } => BAND_ROWS,
            MainLoop::Warpgroups { .. } => WARPGROUPS_ROWS,
        }
    }

    /// The keys that a block has at a time. Tiles of `f32` have half as many, for the same bytes.
    pub fn tile_keys(self) -> usize {
        match (self.main_loop, self.arithmetic) {
            (MainLoop::Warpgroups { tile_keys, .. }, _) => tile_keys,
            (_, Arithmetic::Halves(_)) => 64,
            _ => 32,
        }
    }

    /// The adjacent keys whose scores one thread has: a quarter of its warp's, up to one vector of half floats.
    pub fn scored_run(self) -> usize {
        let sharers = if let MainLoop::Splits { .. } = self.main_loop { WARPS } else { 1 };
        (self.tile_keys() / sharers / 4).min(CHUNK_BYTES / 2)
    }

    /// The blocks among which a row's keys are shared out.
    pub fn splits(self, folding: &Folding) -> Dim {
        let MainLoop::Splits { multiprocessors } = self.main_loop else { return Dim::ONE };
        let bands = (folding.heads * div_ceil(folding.rows, BAND_ROWS)).maximum(1);
        let places = Dim::from(multiprocessors as usize * SPLIT_BLOCKS_PER_MULTIPROCESSOR);
        let one_for_each_tile = div_ceil(folding.keys, SPLITS_STEP * self.tile_keys()) * SPLITS_STEP;
        let none_if_few = folding.keys.floor_div(FEWEST_SPLIT_TILES * self.tile_keys()) * places;
        places.floor_div(bands).minimum(one_for_each_tile).minimum(none_if_few).maximum(1)
    }

    /// The rows whose splits a second launch merges.
    pub fn merged_rows(self, folding: &Folding) -> Dim {
        folding.heads * folding.rows * (self.splits(folding) - 1).minimum(1)
    }

    /// Room for each split's part of each row.
    pub fn scratch_bytes(self, folding: &Folding) -> Dim {
        self.merged_rows(folding) * self.splits(folding) * part_bytes(folding)
    }

    /// The dynamic shared memory of a block.
    pub fn shared_bytes(self, folding: &Folding) -> usize {
        let element_bytes = if let Arithmetic::Halves(_) = self.arithmetic { 2 } else { 4 };
        let tiles = |line_bytes: &dyn Fn(usize) -> usize, stages: usize| {
            let per_query = line_bytes(folding.depth)
                + if folding.gate_depth > 0 { line_bytes(folding.gate_depth) } else { 0 };
            let per_key = per_query + line_bytes(folding.width);
            self.block_rows() * per_query + stages * self.tile_keys() * per_key
        };
        let padded_line = |features| padded(features, 16) * element_bytes + CHUNK_BYTES;
        match self.main_loop {
            MainLoop::Warps { .. } => tiles(&padded_line, 1),
            MainLoop::Splits { .. } => tiles(&padded_line, 1).max(BAND_ROWS * WARPS * part_bytes(folding)),
            MainLoop::Warpgroups { .. } => {
                /// For aligning the tiles to their swizzle, and for the barriers.
                const SPARE_BYTES: usize = 1024 + 128;
                tiles(&|features| padded(features, 64) * element_bytes, 2) + SPARE_BYTES
            }
        }
    }

    /// The rate of one of an H100's multiprocessors, softmax included.
    pub fn multiply_adds_per_ns(self) -> u64 {
        match (self.main_loop, self.arithmetic) {
            (MainLoop::Warpgroups { .. }, _) => 2200,
            (MainLoop::Warps { bands: 2 }, _) => 1200,
            (_, Arithmetic::Halves(_)) => 1000,
            (_, Arithmetic::SplitTf32) => 200,
            (_, Arithmetic::Plain) => 60,
        }
    }

    /// The part of a block's first loads and last stores that other work does not hide.
    pub fn block_overhead_ns(self) -> u64 {
        if let MainLoop::Warpgroups { .. } = self.main_loop { 1500 } else { 400 }
    }
}

/// The size of the headers' `Part`: a row's sums, and its softmax in a chunk of its own.
fn part_bytes(folding: &Folding) -> usize {
    padded(folding.width, 16) * size_of::<f32>() + CHUNK_BYTES
}

fn padded(features: usize, multiple: usize) -> usize {
    features.max(1).next_multiple_of(multiple)
}

impl fmt::Display for AttentionMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let instruction = match (self.main_loop, self.arithmetic) {
            (MainLoop::Warpgroups { .. }, _) => "wgmma",
            (_, Arithmetic::Halves(_)) => "mma.sync",
            (_, Arithmetic::SplitTf32) => "3xTF32",
            (_, Arithmetic::Plain) => "fma",
        };
        write!(f, "{instruction} {}x{}", self.block_rows(), self.tile_keys())?;
        if let MainLoop::Splits { .. } = self.main_loop {
            f.write_str(", split over keys")?;
        }
        Ok(())
    }
}
