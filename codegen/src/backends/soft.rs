//! The soft GPU: the rates of a large GPU, and a library whose products take no epilogue.

use tensmith_ir::DType;
use tensmith_schedule::cost::picoseconds;
use tensmith_schedule::{Backend, Candidate, Costs, Kind, Need, Product, Query};

use super::cpu::{CpuBackend, SOFTMAX_LANE_OPS};

const COSTS: Costs =
    Costs { launch_ns: 2000, bytes_per_ns: 3000, lane_ops_per_ns: 25_000, rows_to_fill: 512 };
const F32_MULTIPLY_ADDS_PER_NS: u64 = 25_000;
/// What tensor cores gain on half floats.
const HALF_SPEEDUP: u64 = 14;

#[derive(Debug)]
pub(super) struct SoftBackend;

impl Backend for SoftBackend {
    fn costs(&self) -> Costs {
        COSTS
    }

    fn fuses_epilogue(&self, kind: &Kind) -> bool {
        // No library has attention, so that is a kernel of our own on any GPU.
        matches!(kind, Kind::Attention(_))
    }

    fn layout_for(&self, product: &Product, position: usize) -> Need {
        CpuBackend::default().layout_for(product, position)
    }

    fn layout_for_scores(&self) -> Need {
        Need::Nothing
    }

    fn candidates(&self, query: &Query<'_>) -> Vec<Candidate> {
        let product = query.product;
        let is_in_library =
            product.accumulator == DType::F32 && !matches!(product.kind, Kind::Convolution(_));
        if !is_in_library || !CpuBackend::takes(product) {
            return Vec::new();
        }
        let speedup = if product.left.encoding.stored_dtype().is_half() { HALF_SPEEDUP } else { 1 };
        let products = picoseconds(query.count(product.multiply_adds()), F32_MULTIPLY_ADDS_PER_NS * speedup);
        let softmax =
            picoseconds(query.count(product.score_count()) * SOFTMAX_LANE_OPS, COSTS.lane_ops_per_ns);
        vec![Candidate::new("library", products + softmax)]
    }
}
