//! What becomes of a tile's sums: the epilogue in the vectors that suit its stores, or, if the depth is split,
//! partial sums that a second launch adds up.

use tensmith_ir::{DType, Dim};
use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::Store;

use super::Job;
use super::problem::{Estimate, LAUNCH_CYCLES, Problem};
use crate::cuda::fragment::{self, Along};
use crate::cuda::signature::{Grid, Signature};
use crate::cuda::{ALIGNMENT_BYTES, Call, div_ceil};

/// More would take too many registers in `f32`.
const MOST_LANES: usize = 8;
const JOIN_THREADS: usize = 128;
/// The numbers of parts that are tried.
const SPLITS: [usize; 12] = [2, 3, 4, 6, 8, 12, 16, 22, 32, 64, 128, 256];
/// A part with fewer steps than this would spend its time on starting and on its sums.
const FEWEST_PART_STEPS: f64 = 4.0;

/// A way to cut the depth (split-K).
pub(super) struct Split {
    pub parts: usize,
    /// The time that the partial sums add.
    pub cycles: f64,
    pub scratch_bytes: Dim,
}

/// The ways to cut `steps` of the depth that may pay, if the GPU has `places` for only `tiles` tiles.
pub(super) fn splits(
    problem: &Problem<'_>,
    estimate: &Estimate,
    tiles: f64,
    places: f64,
    steps: f64,
) -> Vec<Split> {
    let mut splits = vec![Split { parts: 1, cycles: 0.0, scratch_bytes: Dim::ZERO }];
    // Otherwise the scratch memory would have no bound.
    let Some(sums) = (problem.batch * estimate.most_rows * part_pitch(problem)).as_const() else {
        return splits;
    };
    let may_pay = |parts: &usize| {
        let parts = *parts as f64;
        !problem.is_grouped() && tiles * parts <= 2.0 * places && steps >= FEWEST_PART_STEPS * parts
    };
    splits.extend(SPLITS.into_iter().filter(may_pay).map(|parts| {
        let bytes = parts as f64 * estimate.batch * estimate.m * estimate.n * size_of::<f32>() as f64;
        let scratch_bytes = Dim::from(sums) * parts * size_of::<f32>();
        Split { parts, cycles: LAUNCH_CYCLES + estimate.traffic_cycles(bytes), scratch_bytes }
    }));
    splits
}

fn part_pitch(problem: &Problem<'_>) -> Dim {
    div_ceil(problem.n, MOST_LANES) * MOST_LANES
}

impl Job<'_> {
    /// Declares the `epilogue` of a tiled main loop.
    pub fn declare_tile_epilogue(&self, signature: &mut Signature, parts: usize) -> Option<String> {
        if parts > 1 {
            return self.declare_parts(signature, "epilogue");
        }
        let columns = self.epilogue.parallel.len() - 1;
        let is_adjacent = |axis: usize| {
            self.epilogue.stores.iter().any(|store| store.address.affine.strides[axis] == Dim::ONE)
        };
        // A vector may not reach into the next product, or past the end of a loop over rows.
        let (along, lanes) = if columns > 0 && !is_adjacent(columns) && is_adjacent(columns - 1) {
            (
                Along::Rows,
                lanes(self.epilogue, columns - 1, &[self.problem.m, self.epilogue.parallel[columns - 1]]),
            )
        } else {
            (
                Along::Columns,
                lanes(self.epilogue, columns, self.problem.is_grouped().then_some(self.problem.n).as_slice()),
            )
        };
        Some(self.declare_epilogue(signature, along, lanes))
    }

    pub fn declare_epilogue(&self, signature: &mut Signature, along: Along, lanes: usize) -> String {
        let own = fragment::epilogue(signature, self.epilogue, self.launch, along, lanes);
        let Some((buffer, offset)) = self.row_factors else { return own };
        let factors = format!("{} + {}", signature.buffer(buffer, DType::F32, false), signature.size(offset));
        let own = own.replace("const epilogue{", "const unscaled{");
        format!("{own}  const Rescaled<Epilogue> epilogue{{unscaled, {factors}}};\n")
    }

    /// The launch that adds up the parts, if there are several.
    pub fn join(&self, parts: usize) -> Option<Call> {
        if parts == 1 {
            return None;
        }
        // Short vectors, since there are few results to share out.
        let lanes = lanes(self.epilogue, self.epilogue.parallel.len() - 1, &[]).min(4);
        let mut signature = Signature::default();
        let mut body = self.problem.declare(&mut signature, parts);
        body += &self.declare_parts(&mut signature, "parts")?;
        body += &self.declare_epilogue(&mut signature, Along::Columns, lanes);
        body += "  join_parts(problem, parts, epilogue);\n";
        let vectors = self.problem.batch * self.problem.m * div_ceil(self.problem.n, lanes);
        Some(signature.call("tiles.cuh", &body, Grid::new(div_ceil(vectors, JOIN_THREADS), JOIN_THREADS)))
    }

    /// The partial sums lie at the start of the scratch memory.
    fn declare_parts(&self, signature: &mut Signature, name: &str) -> Option<String> {
        let data = signature.buffer(self.contraction.scratch?, DType::F32, true);
        Some(format!(
            "  const PartialSums {name}{{{data}, {}}};\n",
            signature.size(part_pitch(&self.problem))
        ))
    }
}

/// The longest vector along a loop of an epilogue that divides each of `multiples`, and that no store is
/// known to misalign. With shorter vectors, a warp's accesses are still adjacent.
pub(super) fn lanes(epilogue: &Kernel, axis: usize, multiples: &[Dim]) -> usize {
    let suits = |store: &Store, lanes: usize| {
        let affine = &store.address.affine;
        let others = affine.strides.iter().enumerate().filter(|&(other, _)| other != axis);
        let mut steps = others.map(|(_, stride)| stride).chain([&affine.offset]);
        let is_misaligned = steps.any(|step| step.as_const().is_some_and(|step| step % lanes as i64 != 0));
        affine.strides[axis] != Dim::ONE || !is_misaligned
    };
    let sizes = epilogue.stores.iter().map(|store| epilogue.buffers[store.address.buffer].size_bytes());
    let mut lanes = (ALIGNMENT_BYTES as usize / sizes.min().unwrap_or(1)).min(MOST_LANES);
    let fits = |lanes: usize| {
        multiples.iter().all(|size| size.exact_div(lanes).is_some())
            && epilogue.stores.iter().all(|store| suits(store, lanes))
    };
    while lanes > 1 && !fits(lanes) {
        lanes /= 2;
    }
    lanes
}
