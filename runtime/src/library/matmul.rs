//! Batched matrix multiplication, on operands of any layout.

use tensmith_ir::DType;

use super::double::DoubleGemm;
use super::gemm::{Gemm, Lhs, Place, Weights};
use super::integer::{Shifts, is_byte};
use super::operands::{BatchAxis, Destination, Matrix};
use super::strip::Format;
use super::subnormals::{Lifts, Sample, TINY};
use super::weights::PackedWeights;
use super::{BlockFormat, CodedWeights, Library};

/// `out[batch.., m, n] = a[batch.., m, k] * b[batch.., k, n]`, for operands that are each f32, f16
/// or bf16 (summed in f32), both f64 and not packed, or each i8 or u8 (summed in i32, exactly unless that wraps).
#[derive(Clone, Copy)]
pub struct Matmul<'a> {
    /// The batch axes, outermost first, with the strides of `[a, b, out]`. For packed weights, the
    /// stride of `b` counts matrices. For an epilogue, that of `out` is ignored.
    pub batch: &'a [BatchAxis<3>],
    /// The rows of `a`.
    pub m: usize,
    /// The columns of `a` and the rows of `b`.
    pub k: usize,
    /// The columns of `b`.
    pub n: usize,
    /// The left operand.
    pub a: Matrix,
    /// The right operand.
    pub b: Rhs<'a>,
    /// Where the result goes.
    pub out: Destination<'a>,
}

/// The right operand of a [`Matmul`].
#[derive(Clone, Copy)]
pub enum Rhs<'a> {
    /// Weights that [`Library::pack`] or [`Library::pack_quantized`] has laid out.
    Packed(&'a PackedWeights),
    /// A matrix that is laid out anew, block by block, during the call.
    Strided(Matrix),
    /// One matrix of quantized weights, as [`Library::pack_quantized`] takes them, laid out likewise.
    Blocks(&'a [u8], BlockFormat),
    /// One matrix of codes with scales.
    Codes(CodedWeights<'a>),
}

impl Library {
    /// Runs a matmul on the pool. It allocates nothing.
    ///
    /// # Safety
    /// Every element that the operands describe is readable, and nothing writes to it during the
    /// call. A destination in memory is aligned and writable, and its elements are all distinct.
    ///
    /// # Panics
    /// If a dtype is not supported, or packed weights have another shape or instruction set.
    pub unsafe fn matmul(&self, call: &Matmul<'_>) {
        let Matmul { mut batch, mut m, k, n, mut a, b, mut out } = *call;
        // Batches that share `b`, and whose rows are evenly spaced, are just more rows.
        while let Some((&BatchAxis { size, strides: [a_step, b_step, out_step] }, outer)) = batch.split_last()
        {
            if size != 1 && b_step != 0 {
                break;
            }
            let mut unused = 0;
            let (out_row_stride, out_step) = match &mut out {
                Destination::Memory { row_stride, .. } => (row_stride, out_step),
                Destination::Epilogue { .. } => (&mut unused, 0),
            };
            if m == 1 {
                (a.row_stride, *out_row_stride) = (a_step, out_step);
            }
            if size != 1
                && [a_step, out_step] != [a.row_stride, *out_row_stride].map(|step| step * m as isize)
            {
                break;
            }
            (batch, m) = (outer, m * size);
        }
        let place = |index: usize| {
            let [a, b, out] = BatchAxis::offsets(batch, index);
            Place { a, b, out, first_row: index * m, first_col: 0 }
        };
        let (batches, shifts) = (BatchAxis::count(batch), Shifts::default());
        if let (DType::F64, Rhs::Strided(b)) = (a.dtype, b) {
            // SAFETY: these are the same elements that the caller vouches for.
            return unsafe { self.double_gemm(&DoubleGemm { batches, m, k, n, a, b, out, place: &place }) };
        }
        let multiply_adds = [m, k, n].into_iter().fold(batches, usize::saturating_mul);
        let has_tiny = |operand: Matrix, position: usize, [rows, cols]: [usize; 2]| {
            let matrix = |index: usize| operand.offset(BatchAxis::offsets(batch, index)[position]);
            let sample = Sample { multiply_adds, matrices: batches, rows, cols };
            // SAFETY: these are elements that the caller vouches for.
            unsafe { sample.finds_under(self.machine, TINY, matrix) }
        };
        let lifts = Lifts {
            a: has_tiny(a, 0, [m, k]),
            b: match b {
                Rhs::Packed(weights) => weights.is_lifted,
                Rhs::Strided(b) => has_tiny(b, 1, [k, n]),
                Rhs::Blocks(..) | Rhs::Codes(_) => false,
            },
        };
        let (format, b_dtype, b) = match b {
            Rhs::Blocks(blocks, format) => {
                let fill = self.expander(blocks, format, k);
                let b = Weights::Gathered { format: Format::F32, granule: BlockFormat::VALUES, fill: &fill };
                // SAFETY: these are the same elements that the caller vouches for.
                return unsafe {
                    self.gemm(&Gemm {
                        batches,
                        m,
                        k,
                        n,
                        a: Lhs::Strided(a),
                        b,
                        out,
                        place: &place,
                        shifts,
                        lifts,
                    })
                };
            }
            Rhs::Codes(weights) => {
                // SAFETY: these are the same elements that the caller vouches for.
                return unsafe { self.coded_gemm([batches, m, k, n], a, weights, (out, &place), lifts) };
            }
            Rhs::Packed(weights) => {
                assert_eq!((weights.k, weights.n), (k, n), "the shape of packed weights");
                (Some(weights.format), weights.dtype, Weights::Packed(weights))
            }
            Rhs::Strided(matrix) => (None, matrix.dtype, Weights::Strided(matrix)),
        };
        assert_eq!(is_byte(a.dtype), is_byte(b_dtype), "a matmul of {} and {b_dtype}", a.dtype);
        let gemm = Gemm { batches, m, k, n, a: Lhs::Strided(a), b, out, place: &place, shifts, lifts };
        // SAFETY: these are the same elements that the caller vouches for.
        unsafe {
            match (format, b) {
                (Some(Format::Blocks(format)), Weights::Packed(weights)) => {
                    self.quantized_gemm(gemm, a, weights, format)
                }
                _ if is_byte(b_dtype) => self.integer_gemm(gemm, a, b_dtype),
                _ if self.try_dots(&gemm) => {}
                _ => self.float_gemm(&gemm),
            }
        }
    }
}
