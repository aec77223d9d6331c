//! Evaluates one op on tensors.
//!
//! Invariant: the op's typing rule has accepted the operands before any element is read.

use super::{Fault, binary, boxes, compare, movement, products, rows, type_of, unary};
use crate::{Bindings, BlockFormat, DType, Op, Scalar, Tensor, Type};

/// The result of `op` on `operands`, with `sizes` for the symbols in its attributes.
/// Inputs, `bind_dim` and control flow have no value outside a graph.
pub fn evaluate(op: &Op, operands: &[&Tensor], sizes: &Bindings) -> Result<Tensor, Fault> {
    let types: Vec<Type> = operands.iter().map(|tensor| type_of(tensor)).collect();
    let ty = op.infer(&types.iter().collect::<Vec<_>>())?;
    let (dtype, shape) = (ty.dtype, &sizes.eval_shape(&ty.shape)?[..]);
    let each = |element: &dyn Fn(usize) -> Scalar| Ok(Tensor::from_fn(dtype, shape, element)?);
    let at = |operand: usize, position: usize| operands[operand].at(position);
    match op {
        Op::Input(_) | Op::BindDim(_) | Op::If(_) | Op::Loop(_) | Op::Result { .. } => {
            Err(Fault::NeedsGraph(op.name()))
        }
        // An index into an empty axis is an error, though the result has no elements.
        Op::Scatter { axis, combine } => movement::scatter(operands, *axis, *combine),
        _ if shape.contains(&0) => Ok(Tensor::zeros(dtype, shape)?),
        Op::Scalar(value) => Ok((*value).into()),
        Op::Constant(constant) => Ok(constant.tensor().loaded()?),
        Op::Iota(_) => each(&|position| Scalar::from_bits(DType::I64, position as u64)),
        Op::Size(dim) => Ok(Scalar::from_int(DType::I64, sizes.eval(*dim)?.into()).into()),
        Op::Unary(op) => each(&|i| unary(*op, at(0, i))),
        Op::Binary(op) if op.refuses_zero(dtype) && operands[1].iter().any(|divisor| divisor.bits() == 0) => {
            Err(Fault::DivisionByZero)
        }
        Op::Binary(op) => each(&|i| binary(*op, at(0, i), at(1, i))),
        Op::Compare(op) => each(&|i| compare(*op, at(0, i), at(1, i))),
        Op::Select => each(&|i| at(if at(0, i).bits() != 0 { 1 } else { 2 }, i)),
        Op::Cast(_) => each(&|i| at(0, i).cast(dtype)),
        Op::Bitcast(_) => Ok(Tensor::from_bytes(dtype, shape, operands[0].bytes())?),
        Op::View(view) => movement::view(operands[0], view, sizes),
        Op::Dequantize(format) => each(&|i| quantized_value(operands[0].bytes(), *format, i)),
        Op::Gather { axis } => movement::gather(operands[0], operands[1], *axis),
        Op::Concat { axis } => movement::concat(operands, *axis, shape),
        Op::Pad { widths } => movement::pad(operands[0], at(1, 0), widths, shape, sizes),
        Op::Update { axis, start } => movement::update(operands[0], operands[1], *axis, sizes.eval(*start)?),
        Op::Reduce { op, axes } => {
            rows::reduce(operands[0], axes, shape, &|row| rows::combine(*op, dtype, row))
        }
        Op::Mean { axes } => rows::reduce(operands[0], axes, shape, &rows::mean),
        Op::Scan { op, axis } => rows::along(operands[0], *axis, dtype, &|row| rows::scan(*op, dtype, row)),
        Op::ArgSort { axis, order } => {
            rows::along(operands[0], *axis, dtype, &|row| rows::argsort(row, *order))
        }
        Op::Suppress { .. } => boxes::suppress(operands, shape),
        Op::Softmax { axis } => rows::along_reals(operands[0], *axis, &rows::softmax),
        Op::LogSoftmax { axis } => rows::along_reals(operands[0], *axis, &rows::log_softmax),
        Op::LayerNorm { axis, epsilon } => {
            rows::along_reals(operands[0], *axis, &|row| rows::layer_norm(row, epsilon.get()))
        }
        Op::RmsNorm { axis, epsilon } => {
            rows::along_reals(operands[0], *axis, &|row| rows::rms_norm(row, epsilon.get()))
        }
        Op::MatMul { .. } => products::matmul(operands[0], operands[1], dtype, shape),
        Op::AddMm { alpha, beta } | Op::BAddBmm { alpha, beta } => {
            products::biased_matmul(operands, alpha.get(), beta.get())
        }
        Op::ConvTransposed(spec) => products::conv_transposed(operands[0], operands[1], spec, shape, sizes),
        Op::Conv(spec) => products::conv(operands[0], operands[1], spec, shape, sizes),
        Op::Attention(spec) => products::attention(operands, *spec, shape),
    }
}

fn quantized_value(bytes: &[u8], format: BlockFormat, position: usize) -> Scalar {
    let (block, index) = (&bytes[position / 32 * format.block_bytes()..], position % 32);
    let scale = Scalar::from_bits(DType::F16, u16::from_le_bytes([block[0], block[1]]).into());
    let integer = match format {
        BlockFormat::Q8_0 => block[2 + index] as i8,
        BlockFormat::Q4_0 => (block[2 + index % 16] >> (index / 16 * 4) & 15) as i8 - 8,
    };
    Scalar::from_f64(DType::F32, scale.to_f64() * f64::from(integer))
}

/// The index of each axis of `shape` at a row-major position.
pub(super) fn unravel(mut position: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (digit, &size) in index.iter_mut().zip(shape).rev() {
        (*digit, position) = (position % size, position / size);
    }
    index
}

/// The number of elements that one step along `axis` passes over.
pub(super) fn stride(shape: &[usize], axis: usize) -> usize {
    shape[axis + 1..].iter().product()
}
