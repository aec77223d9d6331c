//! Hands attention to the library, with the generated kernel for its scores.

use tensmith_codegen::Module;
use tensmith_codegen::backends::cpu::CpuMethod;
use tensmith_ir::{DType, Dim};
use tensmith_schedule::kernel::{Address, Affine, InstrKind, Reg, Store};
use tensmith_schedule::{self as schedule, Kernel, Product};

use super::kernel::{Arguments, KernelCall, TileBox};
use super::{Translator, matrix};
use crate::device::frame::Strided;
use crate::device::{Frame, SizeId};
use crate::library::{Attention, BatchAxis, Destination, KeyBound, Library, Matrix, NanRows, Scorer, Scores};

pub(super) struct AttentionStep {
    q: Strided,
    k: Strided,
    v: Strided,
    /// The number of features in a query and in a value. A row of blocks has another number of elements.
    features: [SizeId; 2],
    bounds: [Bound; 2],
    score: Option<KernelCall>,
    scale: f32,
    nan_rows: NanRows,
    is_by_query: bool,
}

enum Bound {
    Open,
    Diagonal(SizeId),
    Stored(Strided),
}

impl AttentionStep {
    pub fn new(
        product: &Product,
        attention: &schedule::Attention,
        method: CpuMethod,
        translator: &mut Translator<'_>,
    ) -> AttentionStep {
        let is_by_query = method == CpuMethod::ByQuery;
        let score = attention.score.as_ref().map(|launch| {
            let kernel = &translator.schedule.kernels[launch.kernel.0];
            let kernel = match is_by_query {
                true => storing_in_place(kernel.clone(), 0),
                false => storing_in_place(transposed(kernel), translator.library.score_row_stride()),
            };
            translator.kernel(&kernel, launch.buffers.clone())
        });
        let Translator { schedule, sizes, .. } = translator;
        let bounds = [&attention.first_key, &attention.end_key].map(|bound| match bound {
            schedule::KeyBound::Open => Bound::Open,
            schedule::KeyBound::Diagonal(offset) => Bound::Diagonal(sizes.id(*offset)),
            schedule::KeyBound::Stored(operand) => Bound::Stored(Strided::new(operand, schedule, sizes)),
        });
        let [q, k, v] = [&product.left, &product.right, &attention.values]
            .map(|load| Strided::new(&load.operand(), schedule, sizes));
        AttentionStep {
            q,
            k,
            v,
            features: [&product.left, &attention.values].map(|load| sizes.id(load.size_from_end(1))),
            bounds,
            score,
            scale: attention.scale.get() as f32,
            nan_rows: attention.nan_rows,
            is_by_query,
        }
    }

    /// `memory` is the operand behind `out`, unless that is an epilogue.
    ///
    /// # Safety
    /// As for [`crate::device::Code::launch`].
    pub unsafe fn run(
        &self,
        library: &Library,
        module: &Module,
        frame: Frame<'_>,
        (batch, arguments): (&mut Vec<BatchAxis<6>>, &mut Arguments),
        memory: Option<&Strided>,
        out: Destination<'_>,
    ) {
        let AttentionStep { q, k, v, .. } = self;
        let [first_keys, end_keys] = self.bounds.each_ref().map(Bound::stored);
        batch.clear();
        batch.extend((0..q.shape.len() - 2).map(|axis| {
            let stride = |operand: Option<&Strided>| operand.map_or(0, |x| frame.stride(x.strides[axis]));
            let strides = [Some(q), Some(k), Some(v), first_keys, end_keys, memory].map(stride);
            BatchAxis { size: frame.count(q.shape[axis]), strides }
        }));
        let [lq, _] = q.last_sizes(frame);
        let [lk, _] = k.last_sizes(frame);
        let [d, dv] = self.features.map(|size| frame.count(size));
        // The last stride is 1 wherever it matters, though a single column has 0 in the schedule.
        let [q, k, v] = [q, k, v].map(|operand| Matrix { col_stride: 1, ..matrix(operand, frame) });
        let [first_key, end_key] = self.bounds.each_ref().map(|bound| bound.in_frame(frame));

        let kernel =
            self.score.as_ref().map(|call| call.bind(&module.kernels()[call.kernel], frame, arguments));
        let row_stride = if self.is_by_query { 0 } else { library.score_row_stride() };
        let run = |scores: &Scores, scratch: &mut [u8]| {
            let Scores { head, queries, keys, first } = scores.clone();
            let (rows, all_rows, cols) =
                if self.is_by_query { (queries, lq, keys) } else { (keys, lk, queries) };
            let scores = TileBox { rows, rows_before: head * all_rows, cols, first, row_stride };
            // SAFETY: the library names scores of the step, which it holds in the layout of this method.
            kernel.iter().for_each(|kernel| unsafe { kernel.call_in_place(&scores, scratch) });
        };
        let score = kernel
            .as_ref()
            .map(|kernel| Scorer { scratch_bytes: kernel.in_place_scratch_bytes(), run: &run });
        let AttentionStep { scale, nan_rows, .. } = *self;
        let call =
            Attention { batch, lq, lk, d, dv, q, k, v, scale, score, first_key, end_key, nan_rows, out };
        // SAFETY: these are the step's operands, which the caller vouches for.
        unsafe {
            if self.is_by_query { library.attend_by_query(&call) } else { library.attend_in_blocks(&call) }
        }
    }
}

impl Bound {
    fn stored(&self) -> Option<&Strided> {
        if let Bound::Stored(operand) = self { Some(operand) } else { None }
    }

    fn in_frame(&self, frame: Frame<'_>) -> KeyBound {
        match self {
            Bound::Open => KeyBound::Open,
            Bound::Diagonal(offset) => KeyBound::Diagonal(frame.stride(*offset)),
            Bound::Stored(operand) => {
                let [stride] = operand.last_strides(frame);
                KeyBound::Stored { first: operand.start(frame).host_pointer().cast(), stride }
            }
        }
    }
}

/// A score kernel with its last two loops exchanged, so that the queries are in the lanes.
fn transposed(kernel: &Kernel) -> Kernel {
    let mut kernel = kernel.clone();
    let last = kernel.parallel.len() - 1;
    kernel.parallel.swap(last - 1, last);
    for instr in &mut kernel.body {
        if let InstrKind::Index(affine) | InstrKind::Load(Address { affine, .. }) = &mut instr.kind {
            affine.strides.swap(last - 1, last);
        }
    }
    kernel
}

/// A score kernel that stores its result to one more buffer, which stands for its own tile.
fn storing_in_place(mut kernel: Kernel, row_stride: usize) -> Kernel {
    let mut strides = vec![Dim::ZERO; kernel.parallel.len() - 2];
    strides.extend([Dim::from(row_stride), Dim::ONE]);
    let affine = Affine { strides, offset: Dim::ZERO };
    let address = Address { buffer: kernel.buffers.len(), affine, indirect: None };
    kernel.buffers.push(DType::F32);
    kernel.stores.push(Store { address, value: Reg(kernel.body.len() - 1), combine: None, is_sorted: false });
    kernel
}
