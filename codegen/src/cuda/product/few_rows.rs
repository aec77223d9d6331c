//! Prices and writes the main loop of `few_rows.cuh`, for `f32` by weights in a narrower encoding.

use tensmith_ir::{DType, Dim};
use tensmith_schedule::Encoding;

use super::operands::{self, Fetch};
use super::problem::{Estimate, Guards, Problem};
use super::{Job, Offer, ProductMethod};
use crate::cuda::fragment::Along;
use crate::cuda::signature::{Grid, Signature};
use crate::cuda::{Call, div_ceil};

/// A block's share of the result. Each of its four warps has a quarter of the columns.
const ROWS: usize = 8;
const COLUMNS: usize = 16;
const THREADS: usize = 128;
/// The terms that a warp takes at once.
const STEP_DEPTH: f64 = 128.0;

/// The instructions that expand one weight.
const EXPANDING_OPS: f64 = 5.0;
const OPS_PER_CYCLE: f64 = 90.0;
/// The least time of a step, with two in flight.
const STEP_LATENCY_CYCLES: f64 = 400.0;

pub(super) fn offer(problem: &Problem<'_>, estimate: &Estimate) -> Option<Offer> {
    let wide = Encoding::Plain(DType::F32);
    let is_narrow = problem.product.left.encoding == wide && problem.product.right.encoding != wide;
    if !is_narrow || problem.windows.is_some() || problem.batch != Dim::ONE {
        return None;
    }
    let blocks = (estimate.tiles(ROWS, COLUMNS) / estimate.multiprocessors()).ceil();
    let weight_ops = EXPANDING_OPS + 2.0 * estimate.m.min(ROWS as f64);
    let busy = blocks * COLUMNS as f64 * estimate.k * weight_ops / OPS_PER_CYCLE;
    let cycles = estimate.with_memory(busy.max(estimate.k / STEP_DEPTH * STEP_LATENCY_CYCLES));
    Some(Offer {
        method: ProductMethod::FewRows,
        guards: Guards::default(),
        cycles,
        scratch_bytes: Dim::ZERO,
    })
}

pub(super) fn call(job: &Job<'_>) -> Option<Call> {
    let problem = &job.problem;
    let mut guards = Guards::default();
    let is_aligned = Fetch::copy(problem, 0, &mut guards) == Some(Fetch::CopyTerms) && guards.0.is_empty();

    let mut signature = Signature::default();
    let mut body = problem.declare(&mut signature, 1);
    body += &operands::declare(&mut signature, problem)?;
    body += &job.declare_epilogue(&mut signature, Along::Columns, 1);
    body += &format!("  multiply_few_rows<{is_aligned}>(problem, left, right, epilogue);\n");
    let blocks = div_ceil(problem.m, ROWS) * div_ceil(problem.n, COLUMNS);
    Some(signature.call("few_rows.cuh", &body, Grid::new(blocks, THREADS)))
}
