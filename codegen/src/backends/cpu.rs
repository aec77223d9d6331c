//! The host's processor: which of the library's main loops suit a product, and what each costs.
//!
//! Invariant: the answers do not depend on the width of the host's vectors.

use std::fmt;

use tensmith_ir::{DType, Dim, Numerics};
use tensmith_schedule::cost::{HUGE, picoseconds};
use tensmith_schedule::{
    Backend, Candidate, Costs, Encoding, Kind, Levels, Load, Need, Product, Query, Scaling, Weighting,
    Windows,
};

const COSTS: Costs = Costs { launch_ns: 500, bytes_per_ns: 40, lane_ops_per_ns: 80, rows_to_fill: 32 };
const MULTIPLY_ADDS_PER_NS: u64 = 80;
/// The instructions that the running softmax takes for each score.
pub(super) const SOFTMAX_LANE_OPS: u64 = 14;

/// Attention's blocks have a query in each lane, so this many would leave most lanes idle.
const FEW_QUERIES: i64 = 6;
/// A block of attention holds all the features of its queries, which must stay in the cache.
const MOST_ATTENTION_FEATURES: i64 = 1024;
/// The depthwise method puts channels in lanes, and needs enough to fill the narrowest vector.
const FEWEST_DEPTHWISE_CHANNELS: i64 = 4;
/// Winograd's transforms do so too, with the widest.
const FEWEST_WINOGRAD_CHANNELS: i64 = 16;
const MOST_SPATIAL_AXES: usize = 3;
/// Shorter sums do not pay for rounding their left operand.
const FEWEST_BF16_TERMS: i64 = 32;

/// The host's processor, for planning.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuBackend {
    /// Whether it multiplies pairs of `bf16` faster than `f32`.
    pub has_fast_bf16: bool,
}

/// A main loop of the CPU library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CpuMethod {
    /// The microkernel, on panels of the right operand. A convolution gathers its patches block by block.
    Panels,
    /// The same, with both operands rounded to `bf16`.
    Bf16Panels,
    /// A matmul by codes, which are expanded in registers for a few rows, and otherwise block by block.
    ExpandedCodes,
    /// A matmul of scaled bytes by codes, in integers.
    IntegerCodes,
    /// A convolution with one filter for each channel, and channels in lanes.
    Depthwise,
    /// Winograd's method for filters of 3 by 3.
    Winograd {
        /// The side of the square of outputs that it makes at once.
        tile: usize,
    },
    /// Attention on blocks of queries and keys.
    Blockwise,
    /// Attention on one query at a time, with the keys read where they lie.
    ByQuery,
}

impl Backend for CpuBackend {
    fn costs(&self) -> Costs {
        COSTS
    }

    fn fuses_epilogue(&self, _: &Kind) -> bool {
        true
    }

    fn layout_for(&self, product: &Product, position: usize) -> Need {
        match (&product.kind, position) {
            (Kind::Attention(_), _) => Need::Rows,
            (Kind::Convolution(_), 0) => Need::RowMajor,
            (Kind::Matmul, 0) if product.left.scaling.is_some() => Need::RowMajor,
            (Kind::Matmul, 1) if product.right.scaling.is_some() => Need::RowMajor,
            (Kind::Matmul, 1) if is_in_blocks(&product.right) => Need::RowMajor,
            _ => Need::Strided,
        }
    }

    fn layout_for_scores(&self) -> Need {
        Need::Columns
    }

    fn candidates(&self, query: &Query<'_>) -> Vec<Candidate> {
        let product = query.product;
        if product.right.scaling.is_some() {
            return by_codes(query).into_iter().collect();
        }
        if !CpuBackend::takes(product) {
            return Vec::new();
        }
        let multiply_adds = query.count(product.multiply_adds());
        let direct = picoseconds(multiply_adds, MULTIPLY_ADDS_PER_NS);
        let mut candidates = Vec::new();
        match &product.kind {
            Kind::Attention(_) => {
                let softmax = query.count(product.score_count()) * SOFTMAX_LANE_OPS;
                let time = direct + picoseconds(softmax, COSTS.lane_ops_per_ns);
                let queries = product.left.size_from_end(2);
                return vec![
                    Candidate::new(CpuMethod::ByQuery, time).when_at_most(queries, FEW_QUERIES),
                    Candidate::new(CpuMethod::Blockwise, time),
                ];
            }
            Kind::Convolution(windows) if is_depthwise(product, windows) => {
                return vec![Candidate::new(CpuMethod::Depthwise, direct)];
            }
            Kind::Convolution(windows) => {
                let best = winograd(query, windows);
                // Where it pays at all, it also beats `bf16` on a machine that has both.
                if best.is_some() {
                    candidates.extend(best);
                    candidates.push(Candidate::new(CpuMethod::Panels, direct));
                    return candidates;
                }
            }
            Kind::Matmul => {}
        }
        candidates.push(Candidate::new(CpuMethod::Panels, direct + rereading(query)));
        if self.may_round_to_bf16(query) {
            candidates.push(Candidate::new(CpuMethod::Bf16Panels, direct / 2 + rereading(query)));
        }
        candidates
    }
}

impl CpuBackend {
    /// Whether the library has a main loop for this product.
    pub(super) fn takes(product: &Product) -> bool {
        let is_byte = |load: &Load| matches!(load.encoding, Encoding::Plain(DType::I8 | DType::U8));
        if product.accumulator == DType::I32 {
            return matches!(product.kind, Kind::Matmul) && product.loads().all(is_byte);
        }
        let are_floats = product.loads().all(|load| load.encoding.widens_to_f32());
        if product.accumulator != DType::F32 || !are_floats || is_in_blocks(&product.left) {
            return false;
        }
        match &product.kind {
            Kind::Matmul => !is_in_blocks(&product.right) || product.right.is_one_matrix(),
            Kind::Convolution(windows) => {
                windows.slides.len() <= MOST_SPATIAL_AXES && !is_in_blocks(&product.right)
            }
            Kind::Attention(attention) if attention.weighting != Weighting::Softmax => false,
            Kind::Attention(_) => product.loads().all(|load| {
                let is_readable = !is_in_blocks(load) || load.encoding == Encoding::Blocks(ATTENTION_BLOCKS);
                is_readable && !load.size_from_end(1).at_least(MOST_ATTENTION_FEATURES + 1).is_yes()
            }),
        }
    }

    fn may_round_to_bf16(&self, query: &Query<'_>) -> bool {
        let product = query.product;
        self.has_fast_bf16
            && query.numerics >= Numerics::Approximate
            && product.accumulator == DType::F32
            && !is_in_blocks(&product.right)
            && is_packed_once(&product.right)
            && product.depth().at_least(FEWEST_BF16_TERMS).is_yes()
    }
}

/// The method for a product whose right operand has a scaling.
fn by_codes(query: &Query<'_>) -> Option<Candidate> {
    /// What products of bytes gain on AVX2 without VNNI, which is the least.
    const INTEGER_SPEEDUP: u64 = 2;

    let Product { kind: Kind::Matmul, left, right, accumulator: DType::F32, .. } = query.product else {
        return None;
    };
    let (Encoding::Codes { .. }, Some(scaling)) = (right.encoding, &right.scaling) else { return None };
    let direct = picoseconds(query.count(query.product.multiply_adds()), MULTIPLY_ADDS_PER_NS);
    match left.encoding {
        Encoding::Plain(dtype) if dtype.widened() == DType::F32 => {
            Some(Candidate::new(CpuMethod::ExpandedCodes, direct + rereading(query)))
        }
        Encoding::ScaledBytes
            if !matches!(scaling.levels, Levels::Table(_))
                && scaling.group.is_multiple_of(Scaling::BYTES_GROUP) =>
        {
            Some(Candidate::new(CpuMethod::IntegerCodes, direct / INTEGER_SPEEDUP))
        }
        _ => None,
    }
}

/// The one format of blocks in which attention reads keys and values.
const ATTENTION_BLOCKS: tensmith_ir::BlockFormat = tensmith_ir::BlockFormat::Q8_0;

fn is_in_blocks(load: &Load) -> bool {
    matches!(load.encoding, Encoding::Blocks(_))
}

/// Whether the runtime will lay an operand out before the first run.
fn is_packed_once(load: &Load) -> bool {
    let layout = &load.layout;
    let mut moving = layout.shape.iter().zip(&layout.strides).filter(|(_, stride)| **stride != Dim::ZERO);
    load.is_constant
        && layout.offset.as_const().is_some()
        && moving.all(|(size, stride)| size.as_const().is_some() && stride.as_const().is_some())
}

fn is_depthwise(product: &Product, windows: &Windows) -> bool {
    let groups = Dim::from(windows.groups);
    product.left.size_from_end(1) == groups
        && product.right.layout.shape[0] == groups
        && groups.at_least(FEWEST_DEPTHWISE_CHANNELS).is_yes()
}

/// The time to read a shared right operand again, for each matrix on the left but the first.
fn rereading(query: &Query<'_>) -> u64 {
    let Product { kind: Kind::Matmul, left, right, .. } = query.product else { return 0 };
    let [batch @ .., _, _] = &left.layout.shape[..] else { return 0 };
    if !right.is_one_matrix() {
        return 0;
    }
    let elements = query.count(Dim::product(&right.layout.shape[batch.len()..]));
    let bytes = elements * right.encoding.stored_dtype().size_bytes() as u64;
    let again = query.count(Dim::product(batch)).saturating_sub(1);
    picoseconds(bytes.saturating_mul(again), COSTS.bytes_per_ns)
}

/// Winograd's method with its best tile, if that beats the direct one.
fn winograd(query: &Query<'_>, windows: &Windows) -> Option<Candidate> {
    /// Reading a weight from memory takes as long as this many multiply-adds.
    const READ: u64 = 11;
    /// So does transforming one point of one channel.
    const TRANSFORM: u64 = 24;
    /// The products of transformed tiles are shorter than a direct one, and this much slower for it.
    const SHORT_PRODUCTS: f64 = 1.1;
    const TAPS: i64 = 3;

    let product = query.product;
    let [images, height, width, out_channels] = product.result_shape()[..] else { return None };
    let channels = product.left.size_from_end(1);
    let is_plain = windows.groups == 1
        && windows.slides.iter().all(|slide| slide.stride == 1 && slide.dilation == 1)
        && product.right.layout.shape[1..3] == [Dim::from(TAPS); 2];
    let is_allowed = query.numerics >= Numerics::Reassociate && is_packed_once(&product.right);
    if !is_plain || !is_allowed || !channels.at_least(FEWEST_WINOGRAD_CHANNELS).is_yes() {
        return None;
    }

    let [images, height, width, channels, out_channels] =
        [images, height, width, channels, out_channels].map(|size| query.count(size) as f64);
    let one_point = |rows: f64| rows.max(READ as f64) * channels * out_channels;
    let multiply_adds = |tile: usize| {
        let tiles = images * (height / tile as f64).ceil() * (width / tile as f64).ceil();
        let points = (tile + TAPS as usize - 1).pow(2) as f64;
        points * (SHORT_PRODUCTS * one_point(tiles) + TRANSFORM as f64 * tiles * (channels + out_channels))
    };
    let tile = if multiply_adds(4) < multiply_adds(2) { 4 } else { 2 };
    let share = multiply_adds(tile) / ((TAPS * TAPS) as f64 * one_point(images * height * width));
    let direct = query.count(product.multiply_adds()).min(HUGE);
    let time = picoseconds((direct as f64 * share) as u64, MULTIPLY_ADDS_PER_NS);
    (share < 1.0).then(|| Candidate::new(CpuMethod::Winograd { tile }, time))
}

impl fmt::Display for CpuMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            CpuMethod::Panels => f.write_str("panels"),
            CpuMethod::Bf16Panels => f.write_str("bf16 panels"),
            CpuMethod::ExpandedCodes => f.write_str("expanded codes"),
            CpuMethod::IntegerCodes => f.write_str("integer codes"),
            CpuMethod::Depthwise => f.write_str("depthwise"),
            CpuMethod::Winograd { tile } => write!(f, "winograd {tile}x{tile}"),
            CpuMethod::Blockwise => f.write_str("blocks of queries"),
            CpuMethod::ByQuery => f.write_str("single queries"),
        }
    }
}
