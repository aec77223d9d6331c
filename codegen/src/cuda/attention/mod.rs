//! Attention that never holds the scores: which main loop suits it, and what each costs.
//!
//! `function.rs` writes the function of a method. Of the headers, `warps.cuh`, `split.cuh` and
//! `warpgroups.cuh` are the main loops, and the others are what those share.

mod function;
mod method;

pub(super) use function::call;
use method::{Arithmetic, AttentionMethod, BAND_ROWS, Folding, MainLoop};
use tensmith_ir::{BlockFormat, DType, Dim, Numerics};
use tensmith_schedule::cost::picoseconds;
use tensmith_schedule::{Candidate, Encoding, KeyBound, Load, Need, Product, Query, Weighting};

use super::{CudaBackend, div_ceil};

/// A thread keeps a 32nd of a band's sums, and has no registers for more features than this.
const MOST_FEATURES: usize = 256;
/// Up to this many features leave registers for twice the scores: two bands, or a tile of 128 keys.
const FEW_FEATURES: usize = 128;
/// Sharing out the keys pays from this many on, if the rows alone leave most of the GPU idle.
const MANY_KEYS: i64 = 1024;

/// The main loops copy whole lines of features.
pub(super) fn layout_for(_: &Product, _: usize) -> Need {
    Need::Rows
}

/// The methods, if the features are a constant number that fits.
pub(super) fn candidates(backend: &CudaBackend, query: &Query<'_>) -> Vec<Candidate> {
    let product = query.product;
    let (Some(arithmetic), Some(folding)) = (arithmetic(query), Folding::of(product)) else {
        return Vec::new();
    };
    let weighting = product.attention().map_or(Weighting::Softmax, |attention| attention.weighting);
    // A gate's products take registers too.
    let most_features = if product.gate().is_some() { FEW_FEATURES } else { MOST_FEATURES };
    let is_too_wide = folding.depth.max(folding.width).max(folding.gate_depth) > most_features;
    if is_too_wide || (backend.is_imitated && weighting != Weighting::Softmax) {
        return Vec::new();
    }
    let method = |main_loop| AttentionMethod { main_loop, arithmetic };
    let fits = |method: &AttentionMethod| method.shared_bytes(&folding) <= backend.shared_bytes();
    let priced = |method: AttentionMethod| Candidate::new(method, time(backend, query, &folding, method));

    let plainest = method(MainLoop::Warps { bands: 1 });
    if !fits(&plainest) {
        return Vec::new();
    }
    let mut general = vec![plainest];
    if let (Arithmetic::Halves(_), None) = (arithmetic, product.gate()) {
        // What a score kernel loads takes the registers that a larger tile would.
        let has_room =
            folding.width <= FEW_FEATURES && product.attention().is_some_and(|all| all.score.is_none());
        if has_room {
            general.push(method(MainLoop::Warps { bands: 2 }));
        }
        if backend.is_hopper() {
            let is_wide = has_room || folding.width <= FEW_FEATURES / 2;
            let tile_keys = if is_wide && folding.depth <= FEW_FEATURES { 128 } else { 64 };
            let blocks = backend.multiprocessors;
            let in_pairs = pairs_tiles(backend, query, &folding);
            general.push(method(MainLoop::Warpgroups { tile_keys, blocks, in_pairs }));
        }
    }
    let mut candidates: Vec<Candidate> = general.into_iter().filter(fits).map(priced).collect();

    let split = method(MainLoop::Splits { multiprocessors: backend.multiprocessors });
    if fits(&split) && weighting == Weighting::Softmax {
        let few_rows = Candidate { scratch_bytes: split.scratch_bytes(&folding), ..priced(split) };
        let bands = folding.heads * div_ceil(folding.rows, BAND_ROWS);
        let few_bands = few_rows.clone().when_at_most(bands, i64::from(backend.multiprocessors));
        candidates.push(few_rows.when_at_most(folding.rows, Dim::from(BAND_ROWS)));
        // So few keys are shared out within a block, which takes no second launch.
        let few_keys = method::FEWEST_SPLIT_TILES * split.tile_keys() - 1;
        candidates.push(few_bands.clone().when_at_most(folding.keys, Dim::from(few_keys)));
        candidates.push(few_bands.when_at_most(MANY_KEYS, folding.keys));
    }
    candidates
}

/// How the products are formed, if the operands are of encodings that can be read.
fn arithmetic(query: &Query<'_>) -> Option<Arithmetic> {
    let product = query.product;
    let Encoding::Plain(dtype) = product.left.encoding else { return None };
    let is_readable = |load: &Load| match load.encoding {
        Encoding::Plain(_) => load.encoding.widens_to_f32(),
        Encoding::Blocks(format) => format == BlockFormat::Q8_0,
        Encoding::Codes { .. } | Encoding::ScaledBytes => false,
    };
    if product.accumulator != DType::F32 || !product.loads().all(is_readable) {
        return None;
    }
    let is_uniform = product.loads().all(|load| load.encoding == product.left.encoding);
    Some(match query.numerics {
        Numerics::Exact => Arithmetic::Plain,
        _ if dtype.is_half() && is_uniform => Arithmetic::Halves(dtype),
        _ => Arithmetic::SplitTf32,
    })
}

/// Whether the tiles of rows differ in their work, and are enough for each block to take them in twos.
fn pairs_tiles(backend: &CudaBackend, query: &Query<'_>, folding: &Folding) -> bool {
    let is_bounded = |bound: &KeyBound| *bound != KeyBound::Open;
    let is_uneven =
        query.product.attention().is_some_and(|all| is_bounded(&all.first_key) || is_bounded(&all.end_key));
    let tiles = query.count(folding.heads * div_ceil(folding.rows, method::WARPGROUPS_ROWS));
    is_uneven && tiles > u64::from(backend.multiprocessors)
}

/// The time of the multiprocessor that has the most blocks. Tiles count as whole, whatever part is used.
fn time(backend: &CudaBackend, query: &Query<'_>, folding: &Folding, method: AttentionMethod) -> u64 {
    let heads = query.count(folding.heads);
    let rows = query.count(folding.rows);
    let splits = query.count(method.splits(folding)).max(1);
    let blocks = heads.saturating_mul(rows.div_ceil(method.block_rows() as u64)).saturating_mul(splits);
    let rounds = blocks.div_ceil(backend.multiprocessors.into());

    let keys_per_row = query.count(query.product.score_count()) / heads.saturating_mul(rows).max(1);
    let block_keys = keys_per_row.div_ceil(splits).next_multiple_of(method.tile_keys() as u64);
    let per_key = method.block_rows() * (folding.depth + folding.gate_depth + folding.width);
    let products = picoseconds(block_keys.saturating_mul(per_key as u64), method.multiply_adds_per_ns());
    rounds.saturating_mul(products + method.block_overhead_ns() * 1000).min(tensmith_schedule::cost::HUGE)
}
