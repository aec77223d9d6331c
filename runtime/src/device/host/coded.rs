//! Hands the library a matmul whose right operand is codes with scales. Each part of that is packed by itself.

use std::sync::Arc;

use tensmith_ir::DType;
use tensmith_schedule::{BufferId, Encoding, Levels, Operand, Product};

use super::packing::{Form, Packed, Packer};
use super::{Translator, matrix};
use crate::device::Frame;
use crate::device::frame::Strided;
use crate::library::{
    self, Bands, BatchAxis, CodedWeights, Destination, Library, LibraryError, Matmul, Rhs, ScaledBytes,
};

pub(super) struct CodedStep {
    a: Strided,
    /// If `a` is scaled bytes.
    a_scales: Option<Strided>,
    bits: usize,
    group: usize,
    codes: Part,
    scales: Part,
    levels: StepLevels,
}

enum StepLevels {
    Zero(f32),
    Zeros(Box<Part>),
    Table([f32; 16]),
}

/// A constant, row-major matrix, with a row for each column of the result.
struct Part {
    operand: Operand,
    source: Strided,
    packed: Option<Arc<Packed>>,
}

impl CodedStep {
    pub fn new(product: &Product, translator: &mut Translator<'_>) -> Result<CodedStep, String> {
        let Product { left, right, .. } = product;
        let (Encoding::Codes { bits }, Some(scaling), true) =
            (right.encoding, &right.scaling, right.is_constant)
        else {
            return Err("the host multiplies only by codes that are weights".into());
        };
        let mut strided = |operand: &Operand| Strided::new(operand, translator.schedule, translator.sizes);
        let a = strided(&left.operand());
        let a_scales = left.scaling.as_ref().map(|scaling| strided(&scaling.scales));
        let mut part = |operand: Operand| Part { source: strided(&operand), operand, packed: None };
        let mut codes = right.operand();
        let batch_rank = codes.layout.shape.len() - 2;
        codes.layout.shape.drain(..batch_rank);
        codes.layout.strides.drain(..batch_rank);
        let levels = match &scaling.levels {
            Levels::Zero(zero) => StepLevels::Zero(*zero as f32),
            Levels::Zeros(zeros) => StepLevels::Zeros(Box::new(part(zeros.clone()))),
            Levels::Table(bits) => StepLevels::Table(bits.map(f32::from_bits)),
        };
        let (codes, scales) = (part(codes), part(scaling.scales.clone()));
        Ok(CodedStep { a, a_scales, bits, group: scaling.group, codes, scales, levels })
    }

    /// Packs the parts that lie in `buffer`, and tells whether it could.
    ///
    /// # Safety
    /// As for [`crate::device::Code::adopt`].
    pub unsafe fn pack(&mut self, buffer: BufferId, packer: &Packer<'_>) -> Result<bool, LibraryError> {
        let zeros = if let StepLevels::Zeros(zeros) = &mut self.levels { Some(&mut **zeros) } else { None };
        let parts = [&mut self.codes, &mut self.scales].into_iter().chain(zeros);
        let mut are_packed = true;
        for Part { operand, source, packed } in parts.filter(|part| part.operand.buffer == buffer) {
            let pack = || {
                let [cols, len] = source.last_sizes(packer.frame);
                let words = if source.dtype == DType::U8 { len / size_of::<u32>() } else { len };
                // SAFETY: the caller vouches for the buffer.
                let bytes = unsafe { all_bytes(source, packer.frame) };
                packer
                    .library
                    .pack_bands(bytes, source.dtype, cols, words)
                    .map(|bands| Some(Form::Bands(bands)))
            };
            // The layout is all that bands depend on, which is so for no other form.
            *packed = packer.pack(operand.clone(), Vec::new(), pack)?;
            are_packed &= packed.is_some();
        }
        Ok(are_packed)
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
        let CodedStep { ref a, bits, group, .. } = *self;
        let levels = match &self.levels {
            StepLevels::Zero(zero) => library::Levels::Zero(*zero),
            StepLevels::Zeros(zeros) => library::Levels::Zeros(zeros.bands()),
            StepLevels::Table(table) => library::Levels::Table(table),
        };
        let weights =
            CodedWeights { bits, group, codes: self.codes.bands(), scales: self.scales.bands(), levels };
        let [m, k] = a.last_sizes(frame);
        let [n, _] = self.codes.source.last_sizes(frame);
        if let Some(scales) = &self.a_scales {
            // SAFETY: these are the step's operands, which the caller vouches for. Both are one row-major matrix.
            return unsafe {
                let a = ScaledBytes { bytes: all_bytes(a, frame), scales: all_bytes(scales, frame) };
                library.matmul_scaled_bytes([m, k, n], a, weights, out)
            };
        }
        batch.clear();
        batch.extend((0..a.shape.len() - 2).map(|axis| {
            let stride = |operand: &Strided| frame.stride(operand.strides[axis]);
            BatchAxis { size: frame.count(a.shape[axis]), strides: [stride(a), 0, memory.map_or(0, stride)] }
        }));
        // SAFETY: these are the step's operands, which the caller vouches for.
        unsafe {
            library.matmul(&Matmul { batch, m, k, n, a: matrix(a, frame), b: Rhs::Codes(weights), out })
        }
    }
}

impl Part {
    fn bands(&self) -> &Bands {
        match self.packed.as_deref() {
            Some(Packed { form: Form::Bands(bands) }) => bands,
            _ => unreachable!("a constant that is row-major is packed before the first run"),
        }
    }
}

/// # Safety
/// `operand` is row-major, and `frame` has its buffer and its sizes.
unsafe fn all_bytes<'a>(operand: &Strided, frame: Frame<'_>) -> &'a [u8] {
    let bytes = operand.count(frame) * operand.dtype.size_bytes();
    // SAFETY: the caller's promise.
    unsafe { operand.start(frame).part(0, bytes as u64).host_bytes() }
}
