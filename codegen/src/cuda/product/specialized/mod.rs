//! Prices the main loops of `specialized.cuh` and `relayed.cuh`, which are for half floats on Hopper.

mod function;

use std::fmt;

use tensmith_ir::Dim;
use tensmith_schedule::Kernel;

use super::operands::Axis;
use super::problem::{Estimate, Guards, L2_BYTES_PER_CYCLE, LAUNCH_CYCLES, Problem};
use super::relayed::{HEAD_BYTES, Rounding};
use super::tma::{self, LARGEST_SIZE, Source};
use super::{Offer, ProductMethod, results};

/// The terms of a step, which fill the 128 bytes of TMA's widest swizzle.
const STEP_DEPTH: usize = 64;
/// The rows of one `wgmma`, and the lines of a box whose lines are adjacent.
const BLOCK_LINES: usize = 64;
const ELEMENT_BYTES: usize = 2;
/// Shared memory for the barriers, and room to align.
const SPARE_BYTES: usize = 512 + 1024;
/// The smallest tile has room for this many.
const MOST_STAGES: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Consumers {
    Cooperative,
    PingPong,
    /// Cooperative ones that leave the epilogue to a third warpgroup.
    Relayed,
}

impl Consumers {
    /// The block's, with the producer's.
    fn warpgroups(self) -> usize {
        if self == Consumers::Relayed { 4 } else { 3 }
    }

    /// The shared memory beside the stages.
    fn other_bytes(self, rows: usize, columns: usize) -> usize {
        match self {
            Consumers::Relayed => rows * (columns + 8) * ELEMENT_BYTES + HEAD_BYTES + SPARE_BYTES,
            _ => 2 * BLOCK_LINES * BLOCK_LINES * size_of::<f32>() + SPARE_BYTES,
        }
    }
}

/// Rows and columns. A consumer has registers for 128 by 128 sums beside an epilogue, so only cooperative
/// ones can have the largest tiles, which load the least.
const TILES: [(usize, usize, Consumers); 15] = [
    (128, 256, Consumers::Relayed),
    (256, 128, Consumers::Relayed),
    (128, 256, Consumers::Cooperative),
    (256, 128, Consumers::Cooperative),
    (128, 192, Consumers::Cooperative),
    (128, 128, Consumers::Cooperative),
    (128, 64, Consumers::Cooperative),
    (128, 192, Consumers::PingPong),
    (128, 128, Consumers::PingPong),
    // For convolutions with few outputs.
    (256, 64, Consumers::PingPong),
    (128, 64, Consumers::PingPong),
    (256, 32, Consumers::PingPong),
    (256, 16, Consumers::PingPong),
    // For small products.
    (64, 128, Consumers::PingPong),
    (64, 64, Consumers::PingPong),
];

/// From a block's start to its first `wgmma`.
const START_CYCLES: f64 = 3000.0;
/// What a consumer waits for in each chunk of 64 by 64 sums: two barriers, and the epilogue's loads.
const CHUNK_CYCLES: f64 = 350.0;
/// The time of one instruction of the epilogue, with one warp on each scheduler.
const EPILOGUE_CYCLES_PER_OP: f64 = 1.2;
/// A consumer with more sums than this spills registers, if its epilogue loads anything.
const ROOMY_SUMS: f64 = 128.0 * 128.0;
const SPILLING_SLOWDOWN: f64 = 1.6;
/// What relaying consumers take to round and put down 4,096 sums.
const RELAY_CYCLES: f64 = 100.0;
/// An epilogue slows the main loop that it runs under by this share of its own time, since they compete for registers.
const PING_PONG_SHARE: f64 = 0.2;
const RELAYED_SHARE: f64 = 0.15;
/// A finisher has no barriers to wait at, and takes about this share of what a busy consumer does.
const FINISHER_SHARE: f64 = 0.5;
/// What a multiprocessor can take in from L2 while most others are idle.
const MOST_BYTES_PER_CYCLE: f64 = 60.0;
/// Relayed blocks keep up with their tensor cores without multicast, which takes this.
const RELAYED_BYTES_PER_CYCLE: f64 = 54.0;
/// TMA takes about this long for a row of a box, however short.
const BOX_ROW_CYCLES: f64 = 1.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cuda) struct Specialized {
    rows: usize,
    columns: usize,
    consumers: Consumers,
    /// The operand that the two blocks of a cluster have in common.
    multicast: Option<usize>,
    /// The terms in a box. A convolution's boxes end where its channels do.
    box_depth: usize,
    stages: usize,
    /// Whether each operand is first copied to a layout that TMA can read.
    packs: [bool; 2],
    parts: usize,
    /// Where the copies start in the scratch memory, in elements. The partial sums come before.
    packs_at: Dim,
    multiprocessors: usize,
}

/// How both operands get to TMA.
struct Feed {
    guards: Guards,
    packs: [bool; 2],
    packed_len: Dim,
    packing_cycles: f64,
    box_depth: usize,
    /// The number of terms, with those that pad the boxes.
    depth: f64,
}

pub(super) fn offers(problem: &Problem<'_>, estimate: &Estimate, epilogue: Option<&Kernel>) -> Vec<Offer> {
    let mut offers = Vec::new();
    let Some(feed) = Feed::of(problem, estimate) else { return offers };
    let steps = (feed.depth / STEP_DEPTH as f64).ceil();
    let can_relay = epilogue.is_some_and(|epilogue| Rounding::of(problem, epilogue).is_some());
    for (rows, columns, consumers) in TILES {
        let stage_bytes = (rows + columns) * STEP_DEPTH * ELEMENT_BYTES;
        let room = estimate.backend.shared_bytes() - consumers.other_bytes(rows, columns);
        let stages = (room / stage_bytes).min(MOST_STAGES);
        let tiles = estimate.tiles(rows, columns);
        for split in results::splits(problem, estimate, tiles, estimate.multiprocessors(), steps) {
            for multicast in [None, Some(0), Some(1)] {
                // With its few stages, a relayed block gains nothing by waiting for another.
                if consumers == Consumers::Relayed && !(can_relay && split.parts == 1 && multicast.is_none())
                {
                    continue;
                }
                let method = Specialized {
                    rows,
                    columns,
                    consumers,
                    multicast,
                    box_depth: feed.box_depth,
                    stages,
                    packs: feed.packs,
                    parts: split.parts,
                    packs_at: split.scratch_bytes.floor_div(ELEMENT_BYTES),
                    multiprocessors: estimate.backend.multiprocessors as usize,
                };
                if method.has_whole_boxes(problem) {
                    let cycles = estimate.with_memory(method.cycles(estimate, steps));
                    offers.push(Offer {
                        method: ProductMethod::Specialized(method),
                        guards: feed.guards.clone(),
                        cycles: feed.packing_cycles + cycles + split.cycles,
                        scratch_bytes: split.scratch_bytes + feed.packed_len * ELEMENT_BYTES,
                    });
                }
            }
        }
    }
    offers
}

impl Feed {
    fn of(problem: &Problem<'_>, estimate: &Estimate) -> Option<Feed> {
        if !estimate.backend.is_hopper() || !problem.dtype.is_half() {
            return None;
        }
        let mut feed = Feed {
            guards: Guards::default(),
            packs: [false; 2],
            packed_len: Dim::ZERO,
            packing_cycles: 0.0,
            box_depth: STEP_DEPTH,
            depth: estimate.k,
        };
        feed.guards.at_most(1, problem.k)?;
        feed.guards.at_most(problem.m, LARGEST_SIZE)?;
        feed.guards.at_most(problem.tiles(BLOCK_LINES, BLOCK_LINES), LARGEST_SIZE)?;
        if let Some(windows) = problem.windows {
            let axes = Axis::all(problem, windows);
            tma::im2col(&axes)?;
            axes.iter().try_for_each(|axis| feed.guards.at_most(1, axis.size))?;
            let channels = problem.product.right.size_from_end(1).as_const()? as usize;
            // TMA pads the last box of a tap with zeros, but in a group it would reach the next group's channels.
            let fits = |depth: &usize| windows.groups == 1 || channels.is_multiple_of(*depth);
            let time = |&depth: &usize| channels.div_ceil(depth) * (depth + STEP_DEPTH / 2);
            feed.box_depth = [64, 32, 16].into_iter().filter(fits).min_by_key(time)?;
            feed.depth *= channels.next_multiple_of(feed.box_depth) as f64 / channels as f64;
        }
        for position in [0, 1] {
            let source = Source::of(problem, position)?;
            source.guard_sizes(&mut feed.guards)?;
            let mut in_place = feed.guards.clone();
            if source.guard_layout(&mut in_place).is_some() {
                feed.guards = in_place;
            } else {
                feed.packs[position] = true;
                feed.packed_len = feed.packed_len + source.packed_len();
                // It reads and writes, and one of the two in short accesses.
                feed.packing_cycles +=
                    LAUNCH_CYCLES + estimate.traffic_cycles(2.5 * estimate.operand_bytes[position]);
            }
        }
        Some(feed)
    }
}

/// Whether an operand's lines are adjacent in memory, and not its terms.
fn is_by_term(problem: &Problem<'_>, position: usize) -> bool {
    problem.matrices(position).is_some_and(|matrices| matrices.is_column_major)
}

impl Specialized {
    /// The lines of an operand that one block fetches.
    fn fetched_lines(&self, position: usize) -> usize {
        [self.rows, self.columns][position] / if self.multicast == Some(position) { 2 } else { 1 }
    }

    fn has_whole_boxes(&self, problem: &Problem<'_>) -> bool {
        let is_whole = |position: usize| {
            !is_by_term(problem, position) || self.fetched_lines(position).is_multiple_of(BLOCK_LINES)
        };
        let halves_patches = problem.windows.is_some() && self.multicast == Some(0);
        is_whole(0) && is_whole(1) && !halves_patches
    }

    fn cluster_blocks(&self) -> usize {
        if self.multicast.is_some() { 2 } else { 1 }
    }

    /// The rows and columns of a cluster's tiles together.
    fn cluster_tile(&self) -> (usize, usize) {
        match self.multicast {
            None => (self.rows, self.columns),
            Some(0) => (self.rows, 2 * self.columns),
            Some(_) => (2 * self.rows, self.columns),
        }
    }

    fn cycles(&self, estimate: &Estimate, steps: f64) -> f64 {
        // A narrow `wgmma` waits for shared memory, which gives 128 bytes in a cycle.
        let wgmma = (self.columns / 2).max((BLOCK_LINES + self.columns) / 4 + 8);
        let multiplying = (self.rows / BLOCK_LINES * STEP_DEPTH / 16 * wgmma) as f64;
        let lines = self.fetched_lines(0) + self.fetched_lines(1);
        let blocks = estimate.tiles(self.rows, self.columns) * self.parts as f64;
        let share_of_l2 = match self.consumers {
            Consumers::Relayed => RELAYED_BYTES_PER_CYCLE,
            _ => L2_BYTES_PER_CYCLE * (self.multiprocessors as f64 / blocks).max(1.0),
        };
        let from_l2 = (lines * STEP_DEPTH * ELEMENT_BYTES) as f64 / share_of_l2.min(MOST_BYTES_PER_CYCLE);
        let fetching = from_l2.max((lines * STEP_DEPTH / self.box_depth) as f64 * BOX_ROW_CYCLES);
        // Loads that are hidden still draw power, and large products are limited by that.
        let step = multiplying.max(fetching) + fetching / 10.0;
        let main_loop = (steps / self.parts as f64).ceil() * step;

        let sums = (self.rows * self.columns) as f64;
        let epilogue =
            sums / 128.0 * estimate.epilogue_ops * EPILOGUE_CYCLES_PER_OP + sums / 4096.0 * CHUNK_CYCLES;
        let spills =
            self.consumers == Consumers::PingPong && sums > ROOMY_SUMS && estimate.epilogue_bytes > 0;
        let epilogue = if spills { SPILLING_SLOWDOWN * epilogue } else { epilogue };
        let (rows, columns) = self.cluster_tile();
        let clusters = (self.multiprocessors / self.cluster_blocks()) as f64;
        let tiles = (estimate.tiles(rows, columns) * self.parts as f64 / clusters).ceil();
        let busy = match self.consumers {
            Consumers::Cooperative => tiles * (main_loop + 0.7 * epilogue),
            Consumers::Relayed => {
                let relay = sums / 4096.0 * RELAY_CYCLES;
                let overlapped = (main_loop + RELAYED_SHARE * epilogue).max(FINISHER_SHARE * epilogue);
                main_loop + (tiles - 1.0) * overlapped + 0.7 * epilogue + tiles * relay
            }
            Consumers::PingPong => {
                let overlapped = main_loop + PING_PONG_SHARE * epilogue;
                (main_loop + (tiles - 1.0) * overlapped + epilogue)
                    .max((tiles / 2.0).ceil() * (main_loop + epilogue))
            }
        };
        START_CYCLES * if self.multicast.is_some() { 1.4 } else { 1.0 } + busy
    }
}

impl fmt::Display for Specialized {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let consumers = match self.consumers {
            Consumers::Cooperative => "cooperative",
            Consumers::PingPong => "ping-pong",
            Consumers::Relayed => "relayed",
        };
        write!(f, "wgmma {}x{} {consumers}", self.rows, self.columns)?;
        if let Some(position) = self.multicast {
            write!(f, " multicast {}", ["left", "right"][position])?;
        }
        if self.parts > 1 {
            write!(f, " split-K {}", self.parts)?;
        }
        match self.packs {
            [false, false] => Ok(()),
            [true, false] => f.write_str(" after a copy of the left operand"),
            [false, true] => f.write_str(" after a copy of the right operand"),
            [true, true] => f.write_str(" after copies of both operands"),
        }
    }
}
