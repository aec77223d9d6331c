//! Hands a matmul step to the library, with packed weights if its right operand is constant.

use std::sync::Arc;

use tensmith_codegen::backends::cpu::CpuMethod;
use tensmith_ir::{BlockFormat, DType, Dim};
use tensmith_schedule::{Encoding, Load, Product};

use super::packing::{Form, Packed, Packer};
use super::{Translator, matrix, precision};
use crate::device::Frame;
use crate::device::frame::Strided;
use crate::library::{BatchAxis, Destination, Library, LibraryError, Matmul, Rhs};

pub(super) struct MatMulStep {
    a: Strided,
    /// With a row for each column of the result.
    b: Strided,
    /// If those rows are runs of blocks, their format.
    blocks: Option<BlockFormat>,
    method: CpuMethod,
    /// With the stride of each batch axis, in matrices.
    packed: Option<(Arc<Packed>, Vec<isize>)>,
}

impl MatMulStep {
    pub fn new(product: &Product, method: CpuMethod, translator: &mut Translator<'_>) -> MatMulStep {
        let [a, b] = [&product.left, &product.right]
            .map(|load| Strided::new(&load.operand(), translator.schedule, translator.sizes));
        let blocks = match product.right.encoding {
            Encoding::Blocks(format) => Some(format),
            _ => None,
        };
        MatMulStep { a, b, blocks, method, packed: None }
    }

    /// All the blocks of a quantized `b`, which adjoin.
    ///
    /// # Safety
    /// `frame` has the buffer of `b`, and its sizes.
    unsafe fn block_bytes<'a>(&self, frame: Frame<'_>) -> &'a [u8] {
        let [rows, row_bytes] = self.b.last_sizes(frame);
        // SAFETY: the caller's promise.
        unsafe { self.b.start(frame).part(0, (rows * row_bytes) as u64).host_bytes() }
    }

    /// Packs the right operand, and tells whether it could.
    ///
    /// # Safety
    /// As for [`crate::device::Code::adopt`].
    pub unsafe fn pack(&mut self, right: &Load, packer: &Packer<'_>) -> Result<bool, LibraryError> {
        if self.b.dtype == DType::F64 {
            return Ok(false);
        }
        let frame = packer.frame;
        let batch_rank = self.b.shape.len() - 2;
        // Axes along which `b` repeats are left out, so their sizes need not be constant.
        let mut distinct = right.operand();
        let mut batch = Vec::new();
        let mut strides = vec![0; batch_rank];
        let mut matrices = 1usize;
        for axis in (0..batch_rank).rev() {
            if right.layout.strides[axis] == Dim::ZERO {
                distinct.layout.shape.remove(axis);
                distinct.layout.strides.remove(axis);
            } else {
                let size = frame.count(self.b.shape[axis]);
                batch.insert(0, BatchAxis { size, strides: [frame.stride(self.b.strides[axis])] });
                strides[axis] = matrices as isize;
                matrices = matrices.saturating_mul(size);
            }
        }
        let [n, stored_depth] = self.b.last_sizes(frame);
        let precision = precision(self.method);
        // SAFETY: this runs only if the layout is constant, so the frame has its sizes; the caller vouches
        // for the buffer.
        let pack = || unsafe {
            let Some(format) = self.blocks else {
                return packer.library.pack(
                    matrix(&self.b, frame).transposed(),
                    &batch,
                    stored_depth,
                    n,
                    precision,
                );
            };
            let depth = stored_depth / format.block_bytes() * BlockFormat::VALUES;
            packer.library.pack_quantized(self.block_bytes(frame), format, depth, n)
        };
        let details = vec![self.blocks.map_or(0, BlockFormat::bits), precision as usize];
        let packed = packer.pack(distinct, details, || pack().map(Form::Matrices).map(Some))?;
        self.packed = packed.map(|packed| (packed, strides));
        Ok(self.packed.is_some())
    }

    /// `memory` is the operand behind `out`, unless that is an epilogue.
    ///
    /// # Safety
    /// As for [`crate::device::Code::launch`].
    pub unsafe fn run(
        &self,
        library: &Library,
        frame: Frame<'_>,
        batch: &mut Vec<BatchAxis<3>>,
        memory: Option<&Strided>,
        out: Destination<'_>,
    ) {
        let MatMulStep { a, b, blocks, packed, .. } = self;
        batch.clear();
        batch.extend((0..a.shape.len() - 2).map(|axis| {
            let stride = |operand: &Strided| frame.stride(operand.strides[axis]);
            let b_stride = packed.as_ref().map_or_else(|| stride(b), |(_, strides)| strides[axis]);
            BatchAxis {
                size: frame.count(a.shape[axis]),
                strides: [stride(a), b_stride, memory.map_or(0, stride)],
            }
        }));
        let [m, k] = a.last_sizes(frame);
        let [n, _] = b.last_sizes(frame);
        let b = match (packed.as_ref().map(|(packed, _)| &packed.form), *blocks) {
            (Some(Form::Matrices(weights)), _) => Rhs::Packed(weights),
            // SAFETY: the caller vouches for the operand.
            (_, Some(format)) => Rhs::Blocks(unsafe { self.block_bytes(frame) }, format),
            _ => Rhs::Strided(matrix(b, frame).transposed()),
        };
        // SAFETY: these are the step's operands, which the caller vouches for.
        unsafe { library.matmul(&Matmul { batch, m, k, n, a: matrix(a, frame), b, out }) }
    }
}
