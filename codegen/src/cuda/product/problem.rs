//! A matmul or a convolution as a batch of matrix products, with the figures that its methods are priced by.

use tensmith_ir::{Answer, DType, Dim};
use tensmith_schedule::cost::{binary_lane_ops, unary_lane_ops};
use tensmith_schedule::kernel::InstrKind;
use tensmith_schedule::{AtMost, Encoding, Kernel, Kind, Load, Matrices, Product, Query, Windows};

use crate::cuda::signature::Signature;
use crate::cuda::{ALIGNMENT_BYTES, CudaBackend, div_ceil};

/// What each multiprocessor gets in a cycle when all of them read, from memory and from L2.
const MEMORY_BYTES_PER_CYCLE: f64 = 12.0;
pub(super) const L2_BYTES_PER_CYCLE: f64 = 40.0;
/// What one more launch in a step costs.
pub(super) const LAUNCH_CYCLES: f64 = 3500.0;
/// The instructions for each element that any epilogue takes, to get its sum and store it.
const LEAST_EPILOGUE_OPS: u64 = 4;

/// `batch` products of `[m, k]` by `[k, n]`. A convolution has one for each group, and a row for each window.
pub(super) struct Problem<'a> {
    pub product: &'a Product,
    pub windows: Option<&'a Windows>,
    pub batch: Dim,
    pub m: Dim,
    pub n: Dim,
    pub k: Dim,
    /// The left operand's. If that is `f32`, the right one may be in a narrower encoding.
    pub dtype: DType,
}

impl<'a> Problem<'a> {
    /// `product`, if the main loops take it.
    pub fn of(product: &'a Product) -> Option<Problem<'a>> {
        let Encoding::Plain(dtype) = product.left.encoding else { return None };
        if product.accumulator != DType::F32 || !product.loads().all(|load| load.encoding.widens_to_f32()) {
            return None;
        }
        // To widen the left operand beforehand costs far less than to gather it for every tile.
        if dtype != DType::F32 && product.right.encoding != product.left.encoding {
            return None;
        }
        let shape = product.result_shape();
        let (&columns, rows) = shape.split_last()?;
        let k = product.depth();
        match &product.kind {
            Kind::Matmul => {
                let (&m, batch) = rows.split_last()?;
                Some(Problem { product, windows: None, batch: Dim::product(batch), m, n: columns, k, dtype })
            }
            Kind::Convolution(windows) => {
                let is_plain = matches!(product.right.encoding, Encoding::Plain(_));
                (is_plain && !windows.slides.is_empty()).then(|| Problem {
                    product,
                    windows: Some(windows),
                    batch: windows.groups.into(),
                    m: Dim::product(rows),
                    n: columns.floor_div(windows.groups),
                    k,
                    dtype,
                })
            }
            Kind::Attention(_) => None,
        }
    }

    /// Whether the results of the batch lie side by side.
    pub fn is_grouped(&self) -> bool {
        self.windows.is_some_and(|windows| windows.groups > 1)
    }

    /// An operand as the batch of `[lines, k]` that it is. A convolution's input is none.
    pub fn matrices(&self, position: usize) -> Option<Matrices> {
        match (self.windows, position) {
            (None, _) => Matrices::of(&self.load(position).layout),
            (Some(_), 0) => None,
            (Some(_), _) => Some(Matrices { stride: self.n * self.k, pitch: self.k, is_column_major: false }),
        }
    }

    pub fn load(&self, position: usize) -> &'a Load {
        if position == 0 { &self.product.left } else { &self.product.right }
    }

    /// The number of tiles of this shape.
    pub fn tiles(&self, rows: usize, columns: usize) -> Dim {
        self.batch * div_ceil(self.m, rows) * div_ceil(self.n, columns)
    }

    /// Declares `problem`.
    pub fn declare(&self, signature: &mut Signature, splits: usize) -> String {
        self.declare_padded(signature, splits, self.k)
    }

    /// The same for a main loop that pads the depth with zeros.
    pub fn declare_padded(&self, signature: &mut Signature, splits: usize, depth: Dim) -> String {
        let sizes = signature.sizes(&[self.batch, self.m, self.n, depth]);
        format!(
            "  using namespace products;\n  const Problem problem{{{sizes}, {}, {splits}}};\n",
            self.is_grouped()
        )
    }
}

/// Conditions on sizes that can neither be proved nor refuted yet. Adding one fails if it can be refuted.
#[derive(Clone, Debug, Default)]
pub(in crate::cuda) struct Guards(pub Vec<AtMost>);

impl Guards {
    pub fn at_most(&mut self, size: impl Into<Dim>, limit: impl Into<Dim>) -> Option<()> {
        let guard = AtMost(size.into(), limit.into());
        let answer = guard.0.at_most(guard.1);
        if answer == Answer::Unknown && !self.0.contains(&guard) {
            self.0.push(guard);
        }
        (answer != Answer::No).then_some(())
    }

    /// That each of these counts of elements is a whole number of the widest accesses.
    pub fn aligned(&mut self, counts: impl IntoIterator<Item = Dim>, dtype: DType) -> Option<()> {
        let elements = ALIGNMENT_BYTES as usize / dtype.size_bytes();
        let mut doubtful = counts.into_iter().filter(|count| count.exact_div(elements).is_none());
        doubtful.try_for_each(|count| self.at_most(count.modulo(elements), 0))
    }
}

/// A problem at the sizes that it is priced for, on one GPU. Times are in cycles.
#[derive(Clone, Copy)]
pub(super) struct Estimate {
    pub backend: CudaBackend,
    pub batch: f64,
    pub m: f64,
    pub n: f64,
    pub k: f64,
    /// A bound on the real `m`.
    pub most_rows: Dim,
    /// The instructions that the epilogue takes for each element.
    pub epilogue_ops: f64,
    /// The bytes that it loads for each element.
    pub epilogue_bytes: usize,
    /// The size of each operand.
    pub operand_bytes: [f64; 2],
    result_bytes: f64,
}

impl Estimate {
    pub fn new(backend: &CudaBackend, query: &Query<'_>, problem: &Problem<'_>) -> Estimate {
        let count = |size: Dim| query.count(size).max(1) as f64;
        let bytes = |load: &Load| {
            let axes = load.layout.shape.iter().zip(&load.layout.strides);
            let stored: f64 =
                axes.filter(|(_, stride)| **stride != Dim::ZERO).map(|(&size, _)| count(size)).product();
            stored * load.encoding.stored_dtype().size_bytes() as f64
        };
        let [batch, m, n, k] = [problem.batch, problem.m, problem.n, problem.k].map(count);
        Estimate {
            backend: *backend,
            batch,
            m,
            n,
            k,
            most_rows: problem.m,
            epilogue_ops: (LEAST_EPILOGUE_OPS + query.epilogue.map_or(0, lane_ops)) as f64,
            epilogue_bytes: query.epilogue.map_or(0, loaded_bytes),
            operand_bytes: [bytes(&problem.product.left), bytes(&problem.product.right)],
            result_bytes: batch * m * n * problem.dtype.size_bytes() as f64,
        }
    }

    /// The same problem with another number of rows.
    pub fn with_rows(&self, m: f64, most_rows: Dim) -> Estimate {
        let growth = m / self.m;
        let [left, right] = self.operand_bytes;
        let result_bytes = self.result_bytes * growth;
        Estimate { m, most_rows, operand_bytes: [left * growth, right], result_bytes, ..*self }
    }

    pub fn multiprocessors(&self) -> f64 {
        self.backend.multiprocessors.into()
    }

    pub fn tiles(&self, rows: usize, columns: usize) -> f64 {
        self.batch * (self.m / rows as f64).ceil() * (self.n / columns as f64).ceil()
    }

    /// The time to move this much through memory.
    pub fn traffic_cycles(&self, bytes: f64) -> f64 {
        bytes / (MEMORY_BYTES_PER_CYCLE * self.multiprocessors())
    }

    /// The time of one pass over the operands and the result.
    pub fn memory_cycles(&self) -> f64 {
        self.traffic_cycles(self.operand_bytes.iter().sum::<f64>() + self.result_bytes)
    }

    /// The time of a kernel that would take `cycles` if memory were no limit. The two never overlap perfectly,
    /// which also ranks the kernels that memory limits.
    pub fn with_memory(&self, cycles: f64) -> f64 {
        const UNHIDDEN: f64 = 0.2;
        cycles.max(self.memory_cycles()) + UNHIDDEN * cycles.min(self.memory_cycles())
    }
}

fn loaded_bytes(kernel: &Kernel) -> usize {
    kernel.loads().map(|address| kernel.buffers[address.buffer].size_bytes()).sum()
}

fn lane_ops(kernel: &Kernel) -> u64 {
    let ops = kernel.body.iter().map(|instr| match instr.kind {
        InstrKind::Const(_) | InstrKind::Tile => 0,
        InstrKind::Unary(op, _) => unary_lane_ops(op),
        InstrKind::Binary(op, ..) => binary_lane_ops(op),
        _ => 1,
    });
    ops.sum()
}
