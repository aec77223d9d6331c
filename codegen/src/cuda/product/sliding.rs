//! Prices and writes the main loop of `sliding.cuh`, for depthwise convolutions with their channels last.

use std::fmt;

use tensmith_ir::Dim;

use super::direct::{LOAD_OPS, OPS_PER_CYCLE, START_CYCLES, THREADS};
use super::operands::{self, Axis};
use super::problem::{Estimate, Guards, Problem};
use super::{Job, Offer, ProductMethod};
use crate::cuda::fragment::Along;
use crate::cuda::signature::{Grid, Signature};
use crate::cuda::{ALIGNMENT_BYTES, Call, div_ceil};

/// The threads that lie along the channels.
const ACROSS: usize = 8;
/// A block's filters stay in shared memory.
const MOST_TERMS: i64 = 169;
/// A thread keeps one line of a filter in registers, and this many sums.
const MOST_LINE_TAPS: i64 = 13;
const MOST_SUMS: usize = 32;
const MOST_WINDOWS: usize = 8;
/// With longer lines, the registers allow only half a vector.
const SHORT_LINE_TAPS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cuda) struct Sliding {
    /// The channels and the adjacent windows of one thread.
    lanes: usize,
    windows: usize,
}

pub(super) fn offer(problem: &Problem<'_>, estimate: &Estimate) -> Option<Offer> {
    let windows = problem.windows?;
    let input = &problem.product.left;
    let (&Dim::ONE, other_strides) = input.layout.strides.split_last()? else { return None };
    let line = *Axis::all(problem, windows).last()?;
    let taps = line.taps.as_const().filter(|taps| (2..=MOST_LINE_TAPS).contains(taps))? as usize;
    let terms = problem.k.as_const().filter(|terms| (1..=MOST_TERMS).contains(terms))? as usize;
    let is_depthwise = problem.n == Dim::ONE && problem.product.right.size_from_end(1) == Dim::ONE;
    if !is_depthwise || line.slide.dilation > 1 || line.slide.stride >= taps {
        return None;
    }

    let widest = ALIGNMENT_BYTES as usize / input.encoding.stored_dtype().size_bytes();
    let multiples = || other_strides.iter().copied().chain([input.layout.offset, problem.batch]);
    let fits = |lanes: &usize| *lanes <= widest && multiples().all(|size| size.exact_div(*lanes).is_some());
    let lanes = [8, 4, 2].into_iter().skip(usize::from(taps > SHORT_LINE_TAPS)).find(fits)?;

    let in_a_line = line.movement()[0].as_const().map_or(estimate.m.sqrt(), |count| count.max(1) as f64);
    let cycles = |windows: usize| {
        let vectors = ((estimate.batch / lanes as f64) / ACROSS as f64).ceil() * ACROSS as f64;
        let threads = vectors * estimate.m / in_a_line * (in_a_line / windows as f64).ceil();
        let loads = ((windows - 1) * line.slide.stride + taps) as f64;
        let line_ops = loads * (LOAD_OPS / 2.0 + lanes as f64) + (taps * (windows * lanes + 1)) as f64;
        let ops = (terms / taps) as f64 * line_ops + (windows * lanes) as f64 * estimate.epilogue_ops;
        START_CYCLES + (4.0 * ops).max(threads * ops / (OPS_PER_CYCLE * estimate.multiprocessors()))
    };
    let choices = (1..=MOST_WINDOWS.min(MOST_SUMS / lanes)).map(|windows| (windows, cycles(windows)));
    let (windows, cycles) = choices.min_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(Offer {
        method: ProductMethod::Sliding(Sliding { lanes, windows }),
        guards: Guards::default(),
        cycles: estimate.with_memory(cycles),
        scratch_bytes: Dim::ZERO,
    })
}

impl Sliding {
    pub(super) fn call(&self, job: &Job<'_>) -> Option<Call> {
        let Sliding { lanes, windows } = *self;
        let problem = &job.problem;
        let axes = Axis::all(problem, problem.windows?);
        let (line, outer) = axes.split_last()?;
        let mut signature = Signature::default();
        let mut body = problem.declare(&mut signature, 1);
        body += &operands::declare(&mut signature, problem)?;
        body += &job.declare_epilogue(&mut signature, Along::Columns, lanes);
        body += &format!(
            "  convolve_sliding<{ACROSS}, {windows}, {}, {}, {}, {}>(problem, left, right, epilogue);\n",
            outer.len(),
            line.taps,
            line.slide.stride,
            problem.k
        );
        let images = problem.product.left.layout.shape[0];
        let lines = outer.iter().fold(images, |lines, axis| lines * axis.movement()[0]);
        let strips = lines * div_ceil(line.movement()[0], windows);
        let blocks = div_ceil(strips, THREADS / ACROSS) * div_ceil(problem.batch, ACROSS * lanes);
        Some(signature.call("sliding.cuh", &body, Grid::new(blocks, THREADS)))
    }
}

impl fmt::Display for Sliding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sliding {}x{}", THREADS / ACROSS * self.windows, ACROSS * self.lanes)
    }
}
