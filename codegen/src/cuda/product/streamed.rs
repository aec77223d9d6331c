//! Prices and writes the main loop of `streamed.cuh`.

use std::fmt;

use tensmith_ir::{DType, Numerics};
use tensmith_schedule::{Encoding, Product};

use super::pieces::{self, PIECE_TERMS};
use super::problem::{Estimate, Guards, Problem};
use super::{Job, Offer, ProductMethod, operands};
use crate::cuda::fragment::Along;
use crate::cuda::signature::{Grid, Signature};
use crate::cuda::{ALIGNMENT_BYTES, Call, div_ceil};

const WARPS: usize = 8;
/// The rows that a warp takes at once, if there is not just one.
const SEVERAL_ROWS: usize = 4;
/// With more rows than this, tensor cores or tiles do better than to read the columns again and again.
const MOST_ROWS: f64 = 16.0;
/// A warp has registers for this many sums beside its rows.
const MOST_SUMS: usize = 16;
/// It has them for fewer columns of blocks, whose terms it expands.
const MOST_EXPANDED_COLUMNS: usize = MOST_SUMS / SEVERAL_ROWS;
/// Five blocks of this size fit on a multiprocessor of Hopper. A single column may be larger.
const BLOCK_BYTES: usize = 32 << 10;
/// The shared memory in which the warps' totals meet, and a barrier after it.
const TOTALS_BYTES: usize = WARPS * MOST_SUMS * size_of::<f32>() + size_of::<u64>();

/// For the integer products of `integers.cuh`: a thread's share of a column, and what that share of a row takes.
const PAIR_TERMS: usize = 64;
const ROUNDED_PAIR_BYTES: usize = 144;
/// A longer row would crowd the columns out of shared memory.
const MOST_ROUNDED_TERMS: usize = 1 << 15;
/// Each block rounds the row anew, so these blocks are larger.
const ROUNDED_BLOCK_BYTES: usize = 72 << 10;

/// The instructions that a multiprocessor issues in a cycle.
const ISSUED_PER_CYCLE: f64 = 3.5;
/// What a warp takes to load a piece of one row, counted in instructions.
const ROW_PIECE_OPS: f64 = 24.0;
/// What it takes to round one, to load a rounded pair, and to multiply that by one column.
const ROUNDING_OPS: f64 = 120.0;
const ROW_PAIR_OPS: f64 = 20.0;
const PAIR_OPS: f64 = 75.0;
/// What it takes to start and to end, and for each sum that it adds up across its threads.
const WARP_OPS: f64 = 100.0;
const TOTAL_OPS: f64 = 4.0;
/// From a block's start until its columns have come.
const LATENCY_CYCLES: f64 = 1500.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cuda) struct Streamed {
    /// A warp's share of the result.
    rows: usize,
    columns: usize,
    /// How many warps share out the depth of the same columns.
    warps_deep: usize,
    /// The depth, if rows are rounded for integer products, and otherwise 0.
    rounded_terms: usize,
}

pub(super) fn offer(problem: &Problem<'_>, estimate: &Estimate, numerics: Numerics) -> Option<Offer> {
    let mut guards = Guards::default();
    let depth = pieces::depth(problem, &mut guards).filter(|_| estimate.m <= MOST_ROWS)?;
    let line_bytes = pieces::line_bytes(problem)?;
    let is_quantized = matches!(problem.load(1).encoding, Encoding::Blocks(_));
    let fits = |method: &Streamed| {
        let bytes = method.block_columns() * line_bytes;
        let room = estimate.backend.shared_bytes() - method.scratch_bytes();
        let (most_bytes, most_columns) = match method.rounded_terms {
            0 if is_quantized => (BLOCK_BYTES, MOST_EXPANDED_COLUMNS),
            0 => (BLOCK_BYTES, MOST_SUMS / method.rows),
            _ => (ROUNDED_BLOCK_BYTES, MOST_SUMS),
        };
        let is_small = bytes <= most_bytes || method.block_columns() == 1;
        let is_aligned = bytes.is_multiple_of(ALIGNMENT_BYTES as usize);
        bytes <= room && is_small && is_aligned && method.columns <= most_columns
    };

    let rows = if estimate.m > 1.0 { SEVERAL_ROWS } else { 1 };
    let may_round = is_quantized
        && numerics >= Numerics::Approximate
        && depth.is_multiple_of(PAIR_TERMS)
        && depth <= MOST_ROUNDED_TERMS;
    let mut shapes = Vec::new();
    for (rows, rounded_terms) in [(rows, 0)].into_iter().chain(may_round.then_some((1, depth))) {
        for columns in [1, 2, 4, 8] {
            shapes.extend([1, 2, 4, 8].map(|warps_deep| Streamed {
                rows,
                columns,
                warps_deep,
                rounded_terms,
            }));
        }
    }
    let priced = shapes.into_iter().filter(fits).map(|method| (method, method.cycles(problem, estimate)));
    let (method, cycles) = priced.min_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(Offer {
        method: ProductMethod::Streamed(method),
        guards,
        cycles: estimate.with_memory(cycles),
        scratch_bytes: 0.into(),
    })
}

/// Whether no launch can still be writing them. Where both operands are constant, the one before may be.
pub(super) fn has_ready_weights(product: &Product) -> bool {
    product.right.is_constant && !product.left.is_constant
}

impl Streamed {
    fn block_columns(&self) -> usize {
        self.columns * WARPS / self.warps_deep
    }

    /// This limits a thread's registers.
    fn resident_blocks(&self) -> usize {
        match (self.rows, self.rounded_terms) {
            (1, 0) => 5,
            (1, _) => 4,
            _ => 3,
        }
    }

    /// The shared memory beside the columns.
    fn scratch_bytes(&self) -> usize {
        self.rounded_terms / PAIR_TERMS * ROUNDED_PAIR_BYTES + TOTALS_BYTES
    }

    fn cycles(&self, problem: &Problem<'_>, estimate: &Estimate) -> f64 {
        let expanding = match problem.load(1).encoding {
            Encoding::Plain(DType::F32) => 4.0,
            Encoding::Plain(_) => 9.0,
            _ => 22.0,
        };
        let (rows, columns) = (self.rows as f64, self.columns as f64);
        let (step, step_terms) = match self.rounded_terms {
            0 => (rows * ROW_PIECE_OPS + columns * (expanding + rows * PIECE_TERMS as f64), PIECE_TERMS),
            _ => (ROW_PAIR_OPS + columns * PAIR_OPS, PAIR_TERMS),
        };
        let steps = (estimate.k / (32 * self.warps_deep * step_terms) as f64).ceil();
        let rounding =
            self.rounded_terms.div_ceil(32 * WARPS * PIECE_TERMS) as f64 * (ROW_PIECE_OPS + ROUNDING_OPS);
        let pass = WARP_OPS + rounding + steps * step + rows * columns * TOTAL_OPS + estimate.epilogue_ops;
        let block = (estimate.m / rows).ceil() * pass * WARPS as f64 / ISSUED_PER_CYCLE;

        let blocks = (estimate.n / self.block_columns() as f64 / estimate.multiprocessors()).ceil();
        let waves = (blocks / self.resident_blocks() as f64).ceil();
        // A block that is alone has too few warps to issue in every cycle.
        let alone = block * if self.rounded_terms == 0 { 2.0 } else { 1.5 };
        (LATENCY_CYCLES + blocks * block).max(waves * (LATENCY_CYCLES + alone))
    }

    pub(super) fn call(&self, job: &Job<'_>) -> Option<Call> {
        let (problem, Streamed { rows, columns, warps_deep, rounded_terms }) = (&job.problem, *self);
        let line_bytes = pieces::line_bytes(problem)?;
        let is_constant = has_ready_weights(problem.product);

        let mut signature = Signature::default();
        let mut body = problem.declare(&mut signature, 1);
        body += &operands::declare(&mut signature, problem)?;
        body += &job.declare_epilogue(&mut signature, Along::Columns, 1);
        body += &format!(
            "  multiply_streamed<{rows}, {columns}, {warps_deep}, {line_bytes}, {rounded_terms}, {is_constant}>(\
             problem, left, right, epilogue);\n"
        );
        let grid = Grid {
            shared_bytes: self.block_columns() * line_bytes + self.scratch_bytes(),
            resident_blocks: self.resident_blocks(),
            ..Grid::new(div_ceil(problem.n, self.block_columns()) * problem.m.minimum(1), 32 * WARPS)
        };
        let mut call = signature.call("streamed.cuh", &body, grid);
        if is_constant {
            call.function.let_next_start_early();
        }
        Some(call)
    }
}

impl fmt::Display for Streamed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let arithmetic = if self.rounded_terms > 0 { " in integers" } else { "" };
        write!(f, "streaming {}x{}{arithmetic}", self.rows, self.block_columns())
    }
}
