//! Takes a product of `f32` and narrower weights to the tensor cores, under approximate numerics. The launches of
//! `halved.cuh` first round the operands into scratch memory, and a main loop for half floats then reads those.
//!
//! Weights in `f16` are read in place, and the left operand is scaled row by row to fit that dtype.
//! All others become `bf16`, which has the range of `f32`.

use std::fmt;

use tensmith_ir::{DType, Dim, View};
use tensmith_schedule::{BufferId, Encoding, Load, Product};

use super::problem::{Estimate, Guards, LAUNCH_CYCLES, Problem};
use super::specialized::{self, Specialized};
use super::staged::{self, Staged};
use super::{Job, Offer, ProductMethod, operands, pieces};
use crate::cuda::signature::{Grid, Signature};
use crate::cuda::{Call, div_ceil};

const THREADS: usize = 128;
const HALF_BYTES: usize = 2;
/// Each part of the scratch memory starts at a multiple of a cache line.
const PART_ALIGNMENT_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cuda) struct Halved {
    main_loop: MainLoop,
    /// The scratch memory that the main loop takes. The rounded operands come after it.
    main_loop_bytes: Dim,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum MainLoop {
    Staged(Staged),
    Specialized(Specialized),
}

/// What lies where in the scratch memory, in bytes.
struct Scratch {
    dtype: DType,
    /// Each operand, unless it is read in place.
    operands: [Option<Dim>; 2],
    /// An `f32` for each row, if rows are scaled.
    factors: Option<Dim>,
    end: Dim,
}

impl Scratch {
    fn new(problem: &Problem<'_>, start: Dim) -> Scratch {
        let weights = problem.product.right.encoding;
        let dtype = if weights == Encoding::Plain(DType::F16) { DType::F16 } else { DType::BF16 };
        let mut end = start;
        let mut place = |bytes: Dim| {
            let at = div_ceil(end, PART_ALIGNMENT_BYTES) * PART_ALIGNMENT_BYTES;
            end = at + bytes;
            at
        };
        let right = (weights != Encoding::Plain(dtype)).then(|| place(problem.n * problem.k * HALF_BYTES));
        let left = Some(place(problem.m * problem.k * HALF_BYTES));
        let factors = (dtype == DType::F16).then(|| place(problem.m * size_of::<f32>()));
        Scratch { dtype, operands: [left, right], factors, end }
    }

    /// The product of the rounded operands.
    fn product(&self, problem: &Problem<'_>, buffer: BufferId) -> Product {
        let [left, right] = [0, 1].map(|position| {
            let load = problem.load(position);
            let Some(at) = self.operands[position] else { return load.clone() };
            let mut layout = View::contiguous(&load.shape()).top().clone();
            layout.offset = at.floor_div(HALF_BYTES);
            Load { buffer, layout, encoding: Encoding::Plain(self.dtype), scaling: None, is_constant: false }
        });
        Product { left, right, ..problem.product.clone() }
    }
}

pub(super) fn offers(problem: &Problem<'_>, estimate: &Estimate) -> Vec<Offer> {
    let mut guards = Guards::default();
    let is_narrow =
        problem.dtype == DType::F32 && problem.product.right.encoding != Encoding::Plain(DType::F32);
    if !is_narrow || pieces::depth(problem, &mut guards).is_none() {
        return Vec::new();
    }
    let scratch = Scratch::new(problem, Dim::ZERO);
    // Prices do not depend on which buffer it is.
    let product = scratch.product(problem, problem.product.left.buffer);
    let Some(halves) = Problem::of(&product) else { return Vec::new() };
    let mut halved = *estimate;
    halved.operand_bytes = [estimate.m, estimate.n].map(|lines| lines * estimate.k * HALF_BYTES as f64);
    let rounding = |position: usize| {
        let bytes = estimate.operand_bytes[position] + halved.operand_bytes[position];
        scratch.operands[position].map_or(0.0, |_| LAUNCH_CYCLES + estimate.traffic_cycles(bytes))
    };

    let wrap = |offer: Offer| {
        let main_loop = match offer.method {
            ProductMethod::Staged(method) => MainLoop::Staged(method),
            ProductMethod::Specialized(method) => MainLoop::Specialized(method),
            _ => return None,
        };
        let mut guards = guards.clone();
        offer.guards.0.iter().try_for_each(|guard| guards.at_most(guard.0, guard.1))?;
        Some(Offer {
            method: ProductMethod::Halved(Halved { main_loop, main_loop_bytes: offer.scratch_bytes }),
            guards,
            cycles: rounding(0) + rounding(1) + offer.cycles,
            scratch_bytes: Scratch::new(problem, offer.scratch_bytes).end,
        })
    };
    let main_loops = staged::offers(&halves, &halved, false)
        .into_iter()
        .chain(specialized::offers(&halves, &halved, None));
    main_loops.filter_map(wrap).collect()
}

impl Halved {
    pub(super) fn calls(&self, job: &Job<'_>) -> Option<Vec<Call>> {
        let (buffer, scratch) = (job.contraction.scratch?, Scratch::new(&job.problem, self.main_loop_bytes));
        let factors = scratch.factors.map(|at| (buffer, at.floor_div(size_of::<f32>())));
        let product = scratch.product(&job.problem, buffer);
        let halves = Job { problem: Problem::of(&product)?, row_factors: factors, ..*job };

        let mut calls = Vec::new();
        if scratch.operands[1].is_some() {
            calls.push(rounding(&job.problem, 1, &product.right, None)?);
        }
        calls.push(rounding(&job.problem, 0, &product.left, factors)?);
        calls.extend(match self.main_loop {
            MainLoop::Staged(method) => method.calls(&halves)?,
            MainLoop::Specialized(method) => method.calls(&halves)?,
        });
        Some(calls)
    }
}

/// The launch that rounds one operand into `to`.
fn rounding(
    problem: &Problem<'_>,
    position: usize,
    to: &Load,
    factors: Option<(BufferId, Dim)>,
) -> Option<Call> {
    let mut signature = Signature::default();
    let mut body = "  using namespace products;\n".to_string();
    body += &operands::matrices(&mut signature, problem, position, "from")?;
    let depth = signature.size(problem.k);
    let mut place = |buffer: BufferId, dtype: DType, offset: Dim| {
        format!("{} + {}", signature.buffer(buffer, dtype, true), signature.size(offset))
    };
    let halves = place(to.buffer, to.encoding.stored_dtype(), to.layout.offset);
    let factors = factors.map_or("nullptr".into(), |(buffer, offset)| place(buffer, DType::F32, offset));
    body += &format!("  halve_line(from, {depth}, {halves}, {factors});\n");
    Some(signature.call("halved.cuh", &body, Grid::new([problem.m, problem.n][position], THREADS)))
}

impl fmt::Display for Halved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.main_loop {
            MainLoop::Staged(method) => write!(f, "{method} in half floats"),
            MainLoop::Specialized(method) => write!(f, "{method} in half floats"),
        }
    }
}
