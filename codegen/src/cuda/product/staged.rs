//! Prices and writes the main loop of `staged.cuh`, which any GPU has.

use std::fmt;

use tensmith_ir::DType;

use super::operands::{self, Fetch};
use super::problem::{Estimate, Guards, L2_BYTES_PER_CYCLE, Problem};
use super::{Job, Offer, ProductMethod, results};
use crate::cuda::Call;
use crate::cuda::signature::{Grid, Signature};

const THREADS: usize = 128;
const WARPS: usize = THREADS / 32;

/// A block's share of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Tile {
    rows: usize,
    columns: usize,
    /// How many of the warps lie under each other.
    warps_down: usize,
    /// The depth of a step. Small tiles take long steps, to have as much in flight.
    depth_bytes: usize,
}

/// It does the most for each load, but leaves no registers for FFMA's operands or for gathering.
const LARGEST: Tile = Tile { rows: 128, columns: 128, warps_down: 2, depth_bytes: 64 };
const TILES: [Tile; 7] = [
    LARGEST,
    // For large products that cannot have that, and then for convolutions with few outputs.
    Tile { rows: 128, columns: 64, warps_down: 4, depth_bytes: 64 },
    Tile { rows: 128, columns: 32, warps_down: 4, depth_bytes: 64 },
    Tile { rows: 128, columns: 16, warps_down: 4, depth_bytes: 64 },
    // For small products, which need many tiles to fill the GPU.
    Tile { rows: 64, columns: 64, warps_down: 2, depth_bytes: 128 },
    Tile { rows: 32, columns: 32, warps_down: 2, depth_bytes: 128 },
    // For a few rows, where all that counts is to stream the right operand.
    Tile { rows: 16, columns: 64, warps_down: 1, depth_bytes: 128 },
];

/// Three stages in flight cover the latency of memory, and four of the largest fit on any GPU.
const COPY_STAGES: usize = 4;
/// Gathering holds one step in registers, so more stages would not help it.
const GATHER_STAGES: usize = 2;

/// What a multiprocessor does in a cycle.
const HALF_MULTIPLY_ADDS: f64 = 1100.0;
const TF32_MULTIPLY_ADDS: f64 = 400.0;
const FFMA_MULTIPLY_ADDS: f64 = 90.0;
const SHARED_BYTES_READ: f64 = 100.0;
const GATHERED_ELEMENTS: f64 = 10.0;
const EPILOGUE_OPS: f64 = 90.0;
/// The time that working out addresses takes, for a block and for each of its steps.
const BLOCK_CYCLES: f64 = 300.0;
const STEP_CYCLES: f64 = 50.0;
/// What a step waits for its barrier and its first operands, if no other block fills that time.
const LONE_STEP_CYCLES: f64 = 280.0;
/// The time from asking for memory to having it, and from a block's start to its first load.
const LATENCY_CYCLES: f64 = 900.0;
/// Registers allow about this many blocks on a multiprocessor.
const MOST_RESIDENT_BLOCKS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Units {
    TensorCores,
    Tf32,
    Ffma,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cuda) struct Staged {
    units: Units,
    tile: Tile,
    fetches: [Fetch; 2],
    parts: usize,
}

pub(super) fn offers(problem: &Problem<'_>, estimate: &Estimate, allows_tf32: bool) -> Vec<Offer> {
    let units = match problem.dtype {
        DType::F32 if allows_tf32 => Units::Tf32,
        DType::F32 => Units::Ffma,
        _ => Units::TensorCores,
    };
    let gather = |position: usize| Fetch::gather(problem, position);
    let mut guards = Guards::default();
    let copies =
        [0, 1].map(|position| Fetch::copy(problem, position, &mut guards).unwrap_or(gather(position)));
    let mut ways = vec![(copies, guards)];
    if !ways[0].1.0.is_empty() {
        let certain = [0, 1].map(|position| {
            let mut guards = Guards::default();
            Fetch::copy(problem, position, &mut guards)
                .filter(|_| guards.0.is_empty())
                .unwrap_or(gather(position))
        });
        ways.push((certain, Guards::default()));
    }

    let mut offers = Vec::new();
    for (fetches, guards) in ways {
        let spares_registers = units != Units::Ffma && !fetches.iter().any(|fetch| fetch.gathers());
        for tile in TILES.into_iter().filter(|&tile| tile != LARGEST || spares_registers) {
            let whole = Staged { units, tile, fetches, parts: 1 };
            let tiles = estimate.tiles(tile.rows, tile.columns);
            let places = whole.resident_blocks(problem.dtype, estimate) * estimate.multiprocessors();
            let steps = estimate.k / whole.depth(problem.dtype) as f64;
            for split in results::splits(problem, estimate, tiles, places, steps) {
                let method = Staged { parts: split.parts, ..whole };
                offers.push(Offer {
                    method: ProductMethod::Staged(method),
                    guards: guards.clone(),
                    cycles: estimate.with_memory(method.cycles(problem.dtype, estimate)) + split.cycles,
                    scratch_bytes: split.scratch_bytes,
                });
            }
        }
    }
    offers
}

impl Staged {
    fn depth(&self, dtype: DType) -> usize {
        self.tile.depth_bytes / dtype.size_bytes()
    }

    fn stages(&self) -> usize {
        if self.fetches.iter().any(|fetch| fetch.gathers()) { GATHER_STAGES } else { COPY_STAGES }
    }

    /// Each operand's lines in a tile, with how they are fetched.
    fn panels(&self) -> impl Iterator<Item = (usize, Fetch)> {
        [self.tile.rows, self.tile.columns].into_iter().zip(self.fetches)
    }

    /// As `Panel` and `Exchange` lay it out. The function asserts that this is enough.
    fn shared_bytes(&self, dtype: DType) -> usize {
        let panel_bytes = |(lines, fetch): (usize, Fetch)| match fetch {
            Fetch::CopyLines => (lines + 8) * self.tile.depth_bytes,
            _ => lines * (self.depth(dtype) * dtype.size_bytes() + 16),
        };
        let stage_bytes: usize = self.panels().map(panel_bytes).sum();
        (self.stages() * stage_bytes).max(self.tile.rows * self.tile.columns * size_of::<f32>())
    }

    fn resident_blocks(&self, dtype: DType, estimate: &Estimate) -> f64 {
        (estimate.backend.shared_bytes() / self.shared_bytes(dtype)).clamp(1, MOST_RESIDENT_BLOCKS) as f64
    }

    fn cycles(&self, dtype: DType, estimate: &Estimate) -> f64 {
        let Tile { rows, columns, warps_down, depth_bytes } = self.tile;
        let depth = self.depth(dtype);
        let rate = match self.units {
            Units::TensorCores => HALF_MULTIPLY_ADDS,
            Units::Tf32 => TF32_MULTIPLY_ADDS,
            Units::Ffma => FFMA_MULTIPLY_ADDS,
        };
        let multiplying = (rows * columns * depth) as f64 / rate;
        let lines_read = rows * (WARPS / warps_down) + columns * warps_down;
        let reading = (lines_read * depth_bytes) as f64 / SHARED_BYTES_READ;
        let copying = ((rows + columns) * depth_bytes) as f64 / L2_BYTES_PER_CYCLE;
        let gathered: usize =
            self.panels().filter(|(_, fetch)| fetch.gathers()).map(|(lines, _)| lines).sum();
        let step = (multiplying + reading / 2.0).max(copying) + (gathered * depth) as f64 / GATHERED_ELEMENTS;

        let steps = (estimate.k / (depth * self.parts) as f64).ceil();
        let epilogue = (rows * columns) as f64 * estimate.epilogue_ops / EPILOGUE_OPS;
        let blocks = (estimate.tiles(rows, columns) * self.parts as f64 / estimate.multiprocessors()).ceil();
        let busy = blocks * (BLOCK_CYCLES + steps * (STEP_CYCLES + step) + epilogue);
        // A block that is alone waits for each step's loads, and nothing fills the gaps in its own work.
        let lone_step = (1.3 * step + LONE_STEP_CYCLES).max(LATENCY_CYCLES / (self.stages() - 1) as f64);
        let alone = 2.0 * LATENCY_CYCLES + steps * lone_step;
        let waves = (blocks / self.resident_blocks(dtype, estimate)).ceil();
        (busy + 2.0 * LATENCY_CYCLES).max(waves * (alone + 2.0 * epilogue))
    }

    pub(super) fn calls(&self, job: &Job<'_>) -> Option<Vec<Call>> {
        let Tile { rows, columns, warps_down, .. } = self.tile;
        let dtype = job.problem.dtype;
        let shared_bytes = self.shared_bytes(dtype);
        let units = if self.units == Units::Ffma { "Ffma" } else { "TensorCores" };
        let [left, right] = self.fetches.map(Fetch::name);

        let mut signature = Signature::default();
        let mut body = job.problem.declare(&mut signature, self.parts);
        body += &operands::declare(&mut signature, &job.problem)?;
        body += &job.declare_tile_epilogue(&mut signature, self.parts)?;
        let is_right_ready = signature.is_ready(job.problem.load(1).buffer);
        body += &format!(
            "  multiply_in_stages<{units}, {dtype}, {rows}, {columns}, {}, {warps_down}, {}, {left}, {right}, \
             {shared_bytes}>(problem, left, right, epilogue, {is_right_ready});\n",
            self.depth(dtype),
            self.stages(),
        );
        let grid = Grid { shared_bytes, ..Grid::new(job.problem.tiles(rows, columns) * self.parts, THREADS) };
        Some([signature.call("staged.cuh", &body, grid)].into_iter().chain(job.join(self.parts)).collect())
    }
}

impl fmt::Display for Staged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = match self.units {
            Units::TensorCores => "mma.sync",
            Units::Tf32 => "mma.sync TF32",
            Units::Ffma => "FFMA",
        };
        write!(f, "{units} {}x{}", self.tile.rows, self.tile.columns)?;
        if self.fetches.iter().any(|fetch| fetch.gathers()) {
            f.write_str(" gathering")?;
        }
        if self.parts > 1 {
            write!(f, " split-K {}", self.parts)?;
        }
        Ok(())
    }
}
