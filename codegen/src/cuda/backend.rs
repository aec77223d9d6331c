//! An NVIDIA GPU as planning sees it: its rates, and who offers the methods for each kind of product.

use tensmith_ir::{DType, Dim};
use tensmith_schedule::{Backend, Candidate, Costs, Kind, Need, Product, Query};

use super::{attention, product, sort};

/// The multiprocessors of an H100, which the rates are estimates for. Other GPUs are priced in proportion.
const H100_MULTIPROCESSORS: u32 = 132;
const H100_COSTS: Costs =
    Costs { launch_ns: 2000, bytes_per_ns: 3000, lane_ops_per_ns: 25_000, rows_to_fill: 512 };

/// An NVIDIA GPU, for planning. The default is an H100.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CudaBackend {
    /// The compute capability, such as 90 for 9.0. The least is 80.
    pub capability: u32,
    /// How many streaming multiprocessors it has.
    pub multiprocessors: u32,
    /// Whether the host will run the schedule, and so attention must have a softmax.
    pub is_imitated: bool,
}

impl Default for CudaBackend {
    fn default() -> CudaBackend {
        CudaBackend { capability: 90, multiprocessors: H100_MULTIPROCESSORS, is_imitated: false }
    }
}

impl CudaBackend {
    /// Whether it has `wgmma`, which later GPUs lack again.
    pub fn is_hopper(&self) -> bool {
        self.capability == 90
    }

    /// The most dynamic shared memory that a block can have.
    pub(super) fn shared_bytes(&self) -> usize {
        match self.capability {
            80 | 87 => 163 << 10,
            90..=110 => 227 << 10,
            _ => 99 << 10,
        }
    }
}

impl Backend for CudaBackend {
    fn costs(&self) -> Costs {
        let scaled =
            |rate: u64| (rate * u64::from(self.multiprocessors)).div_ceil(H100_MULTIPROCESSORS.into());
        Costs {
            bytes_per_ns: scaled(H100_COSTS.bytes_per_ns),
            lane_ops_per_ns: scaled(H100_COSTS.lane_ops_per_ns),
            ..H100_COSTS
        }
    }

    fn fuses_epilogue(&self, _: &Kind) -> bool {
        true
    }

    fn layout_for(&self, product: &Product, position: usize) -> Need {
        match product.kind {
            Kind::Attention(_) => attention::layout_for(product, position),
            _ => product::layout_for(product, position),
        }
    }

    fn layout_for_scores(&self) -> Need {
        Need::Nothing
    }

    fn candidates(&self, query: &Query<'_>) -> Vec<Candidate> {
        match query.product.kind {
            Kind::Attention(_) => attention::candidates(self, query),
            _ => product::candidates(self, query),
        }
    }

    fn alternatives(&self, query: &Query<'_>) -> Vec<Candidate> {
        match query.product.kind {
            Kind::Attention(_) => attention::candidates(self, query),
            _ => product::alternatives(self, query),
        }
    }

    fn sort_scratch_bytes(&self, shape: &[Dim], dtype: DType) -> Dim {
        sort::scratch_bytes(shape, dtype)
    }
}
