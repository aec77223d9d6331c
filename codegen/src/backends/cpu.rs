//! The host's processor: which of the library's main loops suit a product, and what each costs.
//!
//! Invariant: the answers do not depend on the width of the host's vectors.

mod bytes;

use std::fmt;

use tensmith_ir::{DType, Dim, Numerics};
use tensmith_schedule::cost::{HUGE, picoseconds};
use tensmith_schedule::{
    Backend, Candidate, Costs, Encoding, Kind, Levels, Load, Need, Product, Query, Scaling, Weighting,
    Windows,
};

const COSTS: Costs = Costs { launch_ns: 500, bytes_per_ns: 40, lane_ops_per_ns: 80, rows_to_fill: 32 };
const MULTIPLY_ADDS_PER_NS: u64 = 80;
/// What products of bytes gain on AVX2 without VNNI, which is the least.
const INTEGER_SPEEDUP: u64 = 2;
/// The instructions that the running softmax takes for each score.
pub(super) const SOFTMAX_LANE_OPS: u64 = 14;

/// Attention's blocks have a query in each lane, so this many would leave most lanes idle.
const FEW_QUERIES: i64 = 6;
/// A block of attention holds all the features of its queries, which must stay in the cache.
const MOST_ATTENTION_FEATURES: i64 = 1024;
/// The depthwise method puts channels in lanes, and needs enough to fill the narrowest vector.
const FEWEST_DEPTHWISE_CHANNELS: i64 = 4;
/// Winograd's transforms do so too, and do not pay with fewer.
const FEWEST_WINOGRAD_CHANNELS: i64 = 8;
/// Products with this few terms and columns leave most of the microkernel idle.
const NARROW: i64 = 4;
/// It takes this many rows for that to matter.
const MANY_ROWS: i64 = 1024;
/// A sum of this many terms fills the vectors of a generated kernel.
const FEWEST_SUMMED_TERMS: i64 = 64;
/// With this many rows, a filter that varies is laid out once for a run, and not by each task.
const FEWEST_ROWS_TO_PACK: u64 = 2048;
/// The columns of the widest panel.
const WIDEST_PANEL: i64 = 32;
/// In `f64`, a generated kernel is as fast if an operand has this few rows.
const MOST_THIN_DOUBLE_ROWS: i64 = 2;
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
    /// Winograd's method for filters of 3 by 3 on the last two axes. On bytes it is exact.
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
        if let (Kind::Convolution(windows), DType::I32) = (&product.kind, product.accumulator) {
            return bytes::convolution(query, windows);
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
            Kind::Convolution(windows) if leaves_lanes_idle(product, windows) => return Vec::new(),
            Kind::Convolution(windows) => {
                // Where it pays at all, it also beats `bf16` on a machine that has both.
                if let Some(best) = winograd(query, windows) {
                    return vec![best, Candidate::new(CpuMethod::Panels, direct)];
                }
                if is_packed_each_run(&product.right) && rows(query) >= FEWEST_ROWS_TO_PACK {
                    let scratch_bytes = packed_bytes(product, windows, product.depth());
                    return vec![Candidate { scratch_bytes, ..Candidate::new(CpuMethod::Panels, direct) }];
                }
            }
            Kind::Matmul if product.accumulator == DType::F64 => {
                let is_thin = |load: &Load| load.size_from_end(2).at_most(MOST_THIN_DOUBLE_ROWS).is_yes();
                let is_worth_it = !product.loads().any(is_thin);
                return Vec::from_iter(is_worth_it.then(|| Candidate::new(CpuMethod::Panels, 2 * direct)));
            }
            Kind::Matmul if product.accumulator == DType::I32 => {
                return vec![Candidate::new(CpuMethod::Panels, direct / INTEGER_SPEEDUP + rereading(query))];
            }
            Kind::Matmul if is_long_and_narrow(product) => return Vec::new(),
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
    pub fn takes(product: &Product) -> bool {
        let is_byte = |load: &Load| matches!(load.encoding, Encoding::Plain(DType::I8 | DType::U8));
        if product.accumulator == DType::I32 {
            let has_main_loop = match &product.kind {
                Kind::Matmul => true,
                Kind::Convolution(windows) => windows.slides.len() <= MOST_SPATIAL_AXES,
                Kind::Attention(_) => false,
            };
            return has_main_loop && product.loads().all(is_byte);
        }
        if product.accumulator == DType::F64 {
            let is_double = |load: &Load| load.encoding == Encoding::Plain(DType::F64);
            return matches!(product.kind, Kind::Matmul) && product.loads().all(is_double);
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

/// Whether a convolution has so few filters for each group that another form is faster: a generated kernel, with
/// pixels or terms in its lanes, or a depthwise convolution of repeated channels.
fn leaves_lanes_idle(product: &Product, windows: &Windows) -> bool {
    let filters = product.right.layout.shape[0];
    let has_one_channel = product.right.size_from_end(1) == Dim::ONE;
    let has_few_filters = filters.at_most(FEWEST_DEPTHWISE_CHANNELS - 1).is_yes();
    let has_long_sums = product.depth().at_least(FEWEST_SUMMED_TERMS).is_yes();
    let is_narrow = |size: Dim| size.as_const().is_some_and(|size| (1..=NARROW).contains(&size));
    let has_narrow_groups = windows.groups as i64 >= FEWEST_DEPTHWISE_CHANNELS
        && windows.slides.len() < MOST_SPATIAL_AXES
        && [product.right.size_from_end(1), filters.floor_div(windows.groups)].into_iter().all(is_narrow);
    has_narrow_groups
        || (has_one_channel && (windows.groups > 1 || has_few_filters))
        || (filters == Dim::ONE && has_long_sums)
}

/// Whether a matmul is like a transform of points, which a generated kernel does with a point in each lane.
fn is_long_and_narrow(product: &Product) -> bool {
    let is_narrow = |back: usize| product.right.size_from_end(back).at_most(NARROW).is_yes();
    product.accumulator == DType::F32
        && is_narrow(1)
        && is_narrow(2)
        && product.left.size_from_end(2).at_least(MANY_ROWS).is_yes()
}

/// Whether a filter varies, and yet has a size for which scratch memory can be planned.
fn is_packed_each_run(load: &Load) -> bool {
    !load.is_constant && load.layout.shape.iter().all(|size| size.as_const().is_some())
}

/// Room for `steps` steps of all of a filter's panels, on any processor.
fn packed_bytes(product: &Product, windows: &Windows, steps: Dim) -> Dim {
    let columns =
        product.right.layout.shape[0].floor_div(windows.groups).ceil_div(WIDEST_PANEL) * WIDEST_PANEL;
    steps * columns * windows.groups * DType::F32.size_bytes()
}

fn rows(query: &Query<'_>) -> u64 {
    let shape = query.product.result_shape();
    query.count(Dim::product(&shape[..shape.len() - 1]))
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
    /// Transforming one point of a weight takes as long as this many multiply-adds.
    const PACK: f64 = 48.0;
    const TAPS: i64 = 3;

    // The planes under a filter of three axes count as so many more channels.
    let product = query.product;
    let [ref outer @ .., height, width, out_channels] = product.result_shape()[..] else { return None };
    let [_, ref planes @ .., lines, columns, channels] = product.right.layout.shape[..] else { return None };
    let is_plain = windows.groups == 1
        && windows.slides[planes.len()..].iter().all(|slide| slide.stride == 1 && slide.dilation == 1)
        && [lines, columns] == [Dim::from(TAPS); 2];
    let depth = channels * Dim::product(planes);
    let varies = is_packed_each_run(&product.right);
    let is_allowed = query.numerics >= Numerics::Reassociate && (varies || is_packed_once(&product.right));
    let has_channels = channels.at_least(FEWEST_WINOGRAD_CHANNELS).is_yes() && depth.at_least(1).is_yes();
    if !is_plain || !is_allowed || !has_channels {
        return None;
    }

    let [images, height, width, channels, out_channels] =
        [Dim::product(outer), height, width, depth, out_channels].map(|size| query.count(size) as f64);
    let one_point = |rows: f64| rows.max(READ as f64) * channels * out_channels;
    let packing = if varies { PACK * channels * out_channels } else { 0.0 };
    let points = |tile: usize| (tile + TAPS as usize - 1).pow(2);
    let multiply_adds = |tile: usize| {
        let tiles = images * (height / tile as f64).ceil() * (width / tile as f64).ceil();
        let transforms = TRANSFORM as f64 * tiles * (channels + out_channels);
        points(tile) as f64 * (SHORT_PRODUCTS * one_point(tiles) + transforms + packing)
    };
    let tile = if multiply_adds(4) < multiply_adds(2) { 4 } else { 2 };
    let share = multiply_adds(tile) / ((TAPS * TAPS) as f64 * one_point(images * height * width));
    let direct = query.count(product.multiply_adds()).min(HUGE);
    let time = picoseconds((direct as f64 * share) as u64, MULTIPLY_ADDS_PER_NS);
    // The filter is kept as it is given too.
    let steps = if varies { depth * points(tile) + product.depth() } else { Dim::ZERO };
    let scratch_bytes = packed_bytes(product, windows, steps);
    (share < 1.0).then(|| Candidate { scratch_bytes, ..Candidate::new(CpuMethod::Winograd { tile }, time) })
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
