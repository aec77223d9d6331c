//! Collects a function's parameters while its body is being written, and so keeps the two in step.

use tensmith_ir::{DType, Dim};
use tensmith_schedule::{BufferId, Encoding, Load};

use super::{Call, Function, SizeNames, TensorMap};

/// The parameters so far. Each method gives the C expression for what it was asked to pass.
#[derive(Default)]
pub(super) struct Signature {
    tensor_maps: Vec<TensorMap>,
    buffers: Vec<BufferId>,
    /// For each buffer, its dtype and whether it is written.
    pointers: Vec<(DType, bool)>,
    sizes: SizeNames,
    has_checks: bool,
    fetched_early: Option<BufferId>,
}

/// How a function is launched.
pub(super) struct Grid {
    pub blocks: Dim,
    pub block_threads: usize,
    pub shared_bytes: usize,
    /// The blocks in a cluster. More than one needs Hopper.
    pub cluster_blocks: usize,
    /// How many blocks must fit on a multiprocessor, which limits their registers. 0 leaves that open.
    pub resident_blocks: usize,
}

impl Grid {
    /// Blocks with no dynamic shared memory, in no clusters.
    pub fn new(blocks: Dim, block_threads: usize) -> Grid {
        Grid { blocks, block_threads, shared_bytes: 0, cluster_blocks: 1, resident_blocks: 0 }
    }
}

impl Signature {
    /// A pointer to the start of a buffer.
    pub fn buffer(&mut self, buffer: BufferId, dtype: DType, is_written: bool) -> String {
        self.buffers.push(buffer);
        self.pointers.push((dtype, is_written));
        format!("b{}", self.buffers.len() - 1)
    }

    /// A pointer to an operand's first element. Its type has the name of the encoding.
    pub fn operand(&mut self, load: &Load) -> String {
        let mut pointer = self.buffer(load.buffer, load.encoding.stored_dtype(), false);
        if let Encoding::Blocks(format) = load.encoding {
            pointer = format!("(const {}*){pointer}", format.name());
        }
        match load.layout.offset {
            Dim::ZERO => pointer,
            offset => format!("{pointer} + {}", self.size(offset)),
        }
    }

    /// A `const TensorMap`, for TMA.
    pub fn tensor_map(&mut self, map: TensorMap) -> String {
        self.tensor_maps.push(map);
        format!("map{}", self.tensor_maps.len() - 1)
    }

    /// A literal, or an `i64`.
    pub fn size(&mut self, dim: Dim) -> String {
        self.sizes.add(dim);
        self.sizes.of(dim)
    }

    /// Several sizes, with commas between them.
    pub fn sizes(&mut self, dims: &[Dim]) -> String {
        let sizes: Vec<String> = dims.iter().map(|&dim| self.size(dim)).collect();
        sizes.join(", ")
    }

    /// `offset + Σ counter · stride`, without the terms that are zero.
    pub fn sum(&mut self, offset: Dim, terms: impl IntoIterator<Item = (String, Dim)>) -> String {
        let terms: Vec<(String, Dim)> = terms.into_iter().collect();
        terms.iter().for_each(|&(_, stride)| self.sizes.add(stride));
        self.sizes.add(offset);
        self.sizes.sum(offset, terms)
    }

    /// The two arguments that `checked` reports a bad index with.
    pub fn fault(&mut self) -> &'static str {
        self.has_checks = true;
        "fault, step"
    }

    /// Whether no launch that may still be running writes `buffer`, so that it can be read without waiting.
    pub fn is_ready(&mut self, buffer: BufferId) -> &'static str {
        self.fetched_early = Some(buffer);
        "is_ready"
    }

    /// The call of a function with these parameters. `body` is whole lines, and must itself
    /// `follow_last_launch()` before it touches a buffer that is not ready.
    pub fn call(self, header: &'static str, body: &str, grid: Grid) -> Call {
        let maps = 0..self.tensor_maps.len();
        let mut parameters: Vec<String> =
            maps.map(|position| format!("const __grid_constant__ TensorMap map{position}")).collect();
        parameters.extend(self.sizes.parameters(self.pointers.into_iter()));
        parameters.extend(self.fetched_early.map(|_| "i64 is_ready".into()));
        parameters.extend(self.has_checks.then(|| "Fault* fault, i64 step".into()));
        let function = Function {
            header,
            text: format!("({}) {{\n{body}}}\n", parameters.join(", ")),
            block_threads: grid.block_threads as u32,
            shared_bytes: grid.shared_bytes as u32,
            cluster_blocks: grid.cluster_blocks as u32,
            resident_blocks: grid.resident_blocks as u32,
            has_checks: self.has_checks,
            is_early: false,
        };
        Call {
            function,
            tensor_maps: self.tensor_maps,
            buffers: self.buffers,
            sizes: self.sizes.0,
            fetched_early: self.fetched_early,
            blocks: grid.blocks,
        }
    }
}
