//! Prices and writes the main loop of `direct.cuh`, for convolutions with small groups.

use std::fmt;

use tensmith_ir::Dim;
use tensmith_schedule::Kernel;

use super::operands;
use super::problem::{Estimate, Guards, Problem};
use super::{Job, Offer, ProductMethod};
use crate::cuda::fragment::Along;
use crate::cuda::signature::{Grid, Signature};
use crate::cuda::{ALIGNMENT_BYTES, Call, div_ceil};

pub(super) const THREADS: usize = 128;
/// With more outputs in a group, the narrowest tile wastes little.
const MOST_GROUP_OUTPUTS: i64 = 8;
/// With channels adjacent, this many threads side by side read whole cache lines.
const MOST_ACROSS: usize = 16;
/// Filters up to 5 by 5 or 3 by 3 by 3 are unrolled, so that their taps' offsets are constants.
const MOST_UNROLLED_TERMS: i64 = 27;
const CHUNK_TERMS: i64 = 64;

/// The instructions that a load takes, with its address and its bounds.
pub(super) const LOAD_OPS: f64 = 6.0;
pub(super) const OPS_PER_CYCLE: f64 = 90.0;
pub(super) const START_CYCLES: f64 = 2500.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cuda) struct Direct {
    /// The outputs and the windows of one thread.
    lanes: usize,
    rows: usize,
    /// The threads that lie along the outputs.
    across: usize,
    /// Whether each lane is a group of its own.
    spans_groups: bool,
}

pub(super) fn offer(problem: &Problem<'_>, estimate: &Estimate, epilogue: Option<&Kernel>) -> Option<Offer> {
    let groups = problem.windows?.groups;
    let group_outputs =
        problem.n.as_const().filter(|outputs| (1..=MOST_GROUP_OUTPUTS).contains(outputs))? as usize;
    let input = &problem.product.left;
    let (&channel_stride, other_strides) = input.layout.strides.split_last()?;
    let is_channels_last = channel_stride == Dim::ONE;
    let stores_channels_last = epilogue.is_some_and(|epilogue| {
        epilogue.stores.iter().any(|store| store.address.affine.strides.last() == Some(&Dim::ONE))
    });
    let spans_groups = (is_channels_last || stores_channels_last)
        && group_outputs == 1
        && problem.product.right.size_from_end(1) == Dim::ONE;

    let mut multiples = vec![Dim::from(if spans_groups { groups } else { group_outputs })];
    if spans_groups && is_channels_last {
        multiples.extend(other_strides.iter().chain([&input.layout.offset]));
    }
    let mut lanes = ALIGNMENT_BYTES as usize / input.encoding.stored_dtype().size_bytes();
    while !multiples.iter().all(|size| size.exact_div(lanes).is_some()) && lanes > 1 {
        lanes /= 2;
    }
    let vectors = groups * group_outputs / lanes;
    let across = match (is_channels_last, spans_groups) {
        (true, _) => vectors.next_power_of_two().min(MOST_ACROSS),
        // Two vectors make a whole sector of the result.
        (false, true) => vectors.min(2),
        (false, false) => 1,
    };
    // More windows share the filters better, but a small convolution needs the threads.
    let threads = |rows: usize| estimate.m * vectors.next_multiple_of(across) as f64 / rows as f64;
    let fills = |rows: &usize| threads(*rows) >= 2.0 * THREADS as f64 * estimate.multiprocessors();
    let rows = [8, 4, 2].into_iter().filter(|rows| rows * lanes <= 32).find(fills).unwrap_or(1);

    let term_ops = LOAD_OPS + lanes as f64 * if spans_groups { 2.0 } else { 1.0 };
    let ops = threads(1) * (estimate.k * term_ops + lanes as f64 * estimate.epilogue_ops);
    let alone = rows as f64 * estimate.k * term_ops * 4.0;
    let cycles = START_CYCLES + alone.max(ops / (OPS_PER_CYCLE * estimate.multiprocessors()));
    Some(Offer {
        method: ProductMethod::Direct(Direct { lanes, rows, across, spans_groups }),
        guards: Guards::default(),
        cycles: estimate.with_memory(cycles),
        scratch_bytes: Dim::ZERO,
    })
}

impl Direct {
    pub(super) fn call(&self, job: &Job<'_>) -> Option<Call> {
        let Direct { lanes, rows, across, spans_groups } = *self;
        let problem = &job.problem;
        let (terms, unrolled) = match problem.k.as_const() {
            Some(terms @ 1..=MOST_UNROLLED_TERMS) => (terms, terms),
            _ => (CHUNK_TERMS, 2),
        };
        let mut signature = Signature::default();
        let mut body = problem.declare(&mut signature, 1);
        body += &operands::declare(&mut signature, problem)?;
        body += &job.declare_epilogue(&mut signature, Along::Columns, lanes);
        body += &format!(
            "  convolve_directly<{across}, {rows}, {spans_groups}, {terms}, {unrolled}>(problem, left, right, epilogue);\n"
        );
        let blocks = div_ceil(problem.m, THREADS / across * rows)
            * div_ceil(problem.batch * problem.n, across * lanes);
        Some(signature.call("direct.cuh", &body, Grid::new(blocks, THREADS)))
    }
}

impl fmt::Display for Direct {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "direct {}x{}", THREADS / self.across * self.rows, self.across * self.lanes)
    }
}
