//! Matmul and convolution: the main loops that there are, and the choice among them.
//!
//! Invariant: the staged main loop takes any product that is offered at all, at any size and alignment.
//! So the last method needs no guard.

mod direct;
mod few_rows;
mod halved;
mod operands;
mod pieces;
mod problem;
mod relayed;
mod results;
mod sliding;
mod specialized;
mod staged;
mod streamed;
mod tma;
mod unpadded;

use std::fmt;

use tensmith_ir::{Dim, Numerics};
use tensmith_schedule::cost::HUGE;
use tensmith_schedule::{
    AtMost, BufferId, Candidate, Choice, Contraction, Encoding, Kernel, Kind, Launch, Need, Product, Query,
    Schedule,
};

use self::direct::Direct;
use self::halved::Halved;
pub(super) use self::problem::Guards;
use self::problem::{Estimate, Problem};
use self::sliding::Sliding;
use self::specialized::Specialized;
use self::staged::Staged;
use self::streamed::Streamed;
use super::library::LibraryCall;
use super::{CudaBackend, Routine};

/// If the number of rows is symbolic, each of these ranges gets the method that suits the count beside it.
/// They stand for decoding one text and a few, for one request, for a batch of them, and for a batch of images.
const ROW_RANGES: [RowRange; 5] = [
    RowRange { above: 0, up_to: Some(1), usual: 1 },
    RowRange { above: 1, up_to: Some(16), usual: 4 },
    RowRange { above: 16, up_to: Some(512), usual: 128 },
    RowRange { above: 512, up_to: Some(8192), usual: 2048 },
    RowRange { above: 8192, up_to: None, usual: 65_536 },
];
/// Each method takes time to compile, so a range shares that of the next unless it is this much slower.
const TOLERATED_LOSS: f64 = 1.25;
/// With this many channels in a group, a convolution reads its input best with the channels adjacent.
const MANY_CHANNELS: i64 = 16;
/// cuBLASLt has more tile shapes than we do, and so takes about this share of our best time.
const LIBRARY_SHARE: f64 = 0.9;
/// A product this short gains more by starting under the launch before it, and by running beside its siblings.
const SHORT_CYCLES: f64 = 10_000.0;
/// An H100 under load.
const PICOSECONDS_PER_CYCLE: f64 = 570.0;

struct RowRange {
    above: i64,
    up_to: Option<i64>,
    usual: i64,
}

/// How a matmul or a convolution is done.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ProductMethod {
    Library,
    Staged(Staged),
    Specialized(Specialized),
    Halved(Halved),
    Streamed(Streamed),
    FewRows,
    Direct(Direct),
    Sliding(Sliding),
}

/// A method that can do a product.
#[derive(Clone, Debug)]
struct Offer {
    method: ProductMethod,
    /// What it needs of symbolic sizes.
    guards: Guards,
    cycles: f64,
    scratch_bytes: Dim,
}

/// A step, as the writer of a main loop sees it.
struct Job<'a> {
    problem: Problem<'a>,
    contraction: &'a Contraction,
    epilogue: &'a Kernel,
    launch: &'a Launch,
    /// Where there is an `f32` for each row, that its sums are multiplied by before the epilogue.
    row_factors: Option<(BufferId, Dim)>,
}

pub(super) fn layout_for(product: &Product, position: usize) -> Need {
    match (&product.kind, position) {
        (Kind::Convolution(_), 0) if product.right.size_from_end(1).at_least(MANY_CHANNELS).is_yes() => {
            Need::Rows
        }
        (Kind::Convolution(_), 0) => Need::Strided,
        (Kind::Convolution(_), _) => Need::RowMajor,
        (_, 1) if matches!(product.right.encoding, Encoding::Blocks(_)) => Need::RowMajor,
        _ => Need::Matrices,
    }
}

pub(super) fn candidates(backend: &CudaBackend, query: &Query<'_>) -> Vec<Candidate> {
    let Some(problem) = Problem::of(query.product) else { return Vec::new() };
    let typical = Estimate::new(backend, query, &problem);
    let candidate = |offer: &Offer, most_rows: Option<i64>| {
        // The optimizer adds the pass over memory itself.
        let cycles = (offer.cycles - typical.memory_cycles()).clamp(0.0, HUGE as f64);
        let mut candidate = Candidate::new(offer.method, (cycles * PICOSECONDS_PER_CYCLE) as u64);
        candidate.choice.guards.extend(most_rows.map(|limit| AtMost(problem.m, limit.into())));
        candidate.choice.guards.extend(&offer.guards.0);
        candidate.scratch_bytes = offer.scratch_bytes;
        candidate
    };

    // From the most rows to the fewest, which is the reverse of the order in which guards are tried.
    let mut candidates: Vec<Candidate> = Vec::new();
    let mut next_method = None;
    for (most_rows, estimate) in ranges(&problem, typical).into_iter().rev() {
        let offers = offers(&problem, query, &estimate);
        let best = cheapest(offers.iter());
        if candidates.is_empty() && !best.guards.0.is_empty() {
            candidates
                .push(candidate(cheapest(offers.iter().filter(|offer| offer.guards.0.is_empty())), None));
        }
        // Streaming compiles quickly, and the estimates miss how much of it passes under earlier launches.
        let tolerated = if let ProductMethod::Streamed(_) = best.method { 1.0 } else { TOLERATED_LOSS };
        let will_do =
            |offer: &&Offer| Some(offer.method) == next_method && offer.cycles <= tolerated * best.cycles;
        match (offers.iter().find(will_do), candidates.last_mut()) {
            (Some(shared), Some(next)) if estimate.m == typical.m => {
                next.picoseconds = candidate(shared, None).picoseconds;
            }
            (Some(_), _) => {}
            (None, _) => {
                candidates.push(candidate(best, most_rows));
                next_method = Some(best.method);
            }
        }
    }
    candidates.reverse();
    candidates
}

/// Every method on offer at the typical sizes.
pub(super) fn alternatives(backend: &CudaBackend, query: &Query<'_>) -> Vec<Candidate> {
    let Some(problem) = Problem::of(query.product) else { return Vec::new() };
    let candidate = |offer: Offer| {
        let cycles = offer.cycles.min(HUGE as f64);
        let mut candidate = Candidate::new(offer.method, (cycles * PICOSECONDS_PER_CYCLE) as u64);
        candidate.choice.guards = offer.guards.0;
        Candidate { scratch_bytes: offer.scratch_bytes, ..candidate }
    };
    offers(&problem, query, &Estimate::new(backend, query, &problem)).into_iter().map(candidate).collect()
}

/// The ranges that the number of rows may lie in, each with its limit and the sizes to price it at.
/// The last has no limit.
fn ranges(problem: &Problem<'_>, typical: Estimate) -> Vec<(Option<i64>, Estimate)> {
    if problem.m.as_const().is_some() {
        return vec![(None, typical)];
    }
    // An empty product launches nothing, so it needs no method of its own.
    let fewest_rows = problem.m.substitute(&|symbol| Some(symbol.least().max(1).into()));
    let mut ranges = Vec::new();
    for RowRange { above, up_to, usual } in ROW_RANGES {
        if up_to.is_some_and(|limit| !fewest_rows.at_most(limit).is_yes()) {
            continue;
        }
        let is_typical = typical.m > above as f64 && up_to.is_none_or(|limit| typical.m <= limit as f64);
        let m = if is_typical { typical.m } else { usual as f64 };
        let estimate = typical.with_rows(m, up_to.map_or(problem.m, Dim::from));
        let limit = up_to.filter(|&limit| !problem.m.at_most(limit).is_yes());
        ranges.push((limit, estimate));
        if limit.is_none() {
            break;
        }
    }
    ranges
}

fn offers(problem: &Problem<'_>, query: &Query<'_>, estimate: &Estimate) -> Vec<Offer> {
    let allows_tf32 = query.product.allows_tf32 || query.numerics >= Numerics::Approximate;
    let mut offers = staged::offers(problem, estimate, allows_tf32);
    offers.extend(specialized::offers(problem, estimate, query.epilogue));
    let streamed = streamed::offer(problem, estimate, query.numerics);
    if streamed.as_ref().is_none_or(|offer| !offer.guards.0.is_empty()) {
        offers.extend(few_rows::offer(problem, estimate));
    }
    offers.extend(direct::offer(problem, estimate, query.epilogue));
    offers.extend(sliding::offer(problem, estimate));
    if let Some(guards) = LibraryCall::guards(query) {
        let own = cheapest(offers.iter()).cycles;
        let is_short = own < SHORT_CYCLES && estimate.backend.is_hopper();
        let cycles = own * if is_short { 1.0 / LIBRARY_SHARE } else { LIBRARY_SHARE };
        offers.push(Offer { method: ProductMethod::Library, guards, cycles, scratch_bytes: Dim::ZERO });
    }
    // The library has nothing like these.
    offers.extend(streamed);
    if query.numerics >= Numerics::Approximate {
        offers.extend(halved::offers(problem, estimate));
    }
    offers
}

fn cheapest<'a>(offers: impl Iterator<Item = &'a Offer>) -> &'a Offer {
    offers.min_by(|a, b| a.cycles.total_cmp(&b.cycles)).expect("the staged main loop is always on offer")
}

/// Whether one of its methods asks for the weights before it waits for the launch before.
pub(super) fn may_stream_early(contraction: &Contraction) -> bool {
    let is_streamed = |choice: &Choice| matches!(choice.method.downcast(), Some(ProductMethod::Streamed(_)));
    contraction.methods.iter().any(is_streamed) && streamed::has_ready_weights(&contraction.product)
}

/// What `method` launches, unless it cannot do the step.
pub(super) fn routine(
    schedule: &Schedule,
    contraction: &Contraction,
    method: &ProductMethod,
) -> Option<Routine> {
    let launch = &contraction.epilogue;
    let epilogue = &schedule.kernels[launch.kernel.0];
    let problem = Problem::of(&contraction.product)?;
    let job = Job { problem, contraction, epilogue, launch, row_factors: None };
    let mut calls = match method {
        ProductMethod::Library => {
            return Some(Routine::Library(Box::new(LibraryCall::of(schedule, contraction)?)));
        }
        ProductMethod::Staged(method) => method.calls(&job)?,
        ProductMethod::Specialized(method) => method.calls(&job)?,
        ProductMethod::Halved(method) => method.calls(&job)?,
        ProductMethod::Streamed(method) => vec![method.call(&job)?],
        ProductMethod::FewRows => vec![few_rows::call(&job)?],
        ProductMethod::Direct(method) => vec![method.call(&job)?],
        ProductMethod::Sliding(method) => vec![method.call(&job)?],
    };
    if job.problem.windows.is_some_and(|windows| windows.skips_padding) {
        calls.push(unpadded::call(&job)?);
    }
    Some(Routine::Calls(calls))
}

impl fmt::Display for ProductMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            ProductMethod::Library => f.write_str("cuBLASLt"),
            ProductMethod::Staged(method) => method.fmt(f),
            ProductMethod::Specialized(method) => method.fmt(f),
            ProductMethod::Halved(method) => method.fmt(f),
            ProductMethod::Streamed(method) => method.fmt(f),
            ProductMethod::FewRows => f.write_str("few rows"),
            ProductMethod::Direct(method) => method.fmt(f),
            ProductMethod::Sliding(method) => method.fmt(f),
        }
    }
}
