//! The functions that go with a matmul: one that does all of it on Hopper, and those that make up for
//! what cuBLASLt leaves out.

use tensmith_ir::schedule::{Destination, MatMulCall, Operand};
use tensmith_ir::{DType, Dim, Numerics, Real, Scalar, Schedule, UnaryOp};

use super::{Call, Function, scalar};

/// The rows and the columns of the result that a block of [`MatMulParts::fused`] computes at a time.
pub const TILE: [usize; 2] = [128, 256];

/// The ways to do parts of one matmul.
#[derive(Clone, Debug)]
pub struct MatMulParts {
    /// All of it, if cuBLASLt would need a second pass or stall on the activation.
    /// `matmul.cuh` lists the parameters.
    pub fused: Option<Function>,
    /// All of it, for a product of no terms.
    pub without_terms: Call,
    /// Copies the bias to the result.
    pub fill: Option<Call>,
    /// Applies the activation to the result.
    pub activate: Option<Call>,
    /// The activation, if cuBLASLt's form of it is within the schedule's numerics.
    pub library_activation: Option<UnaryOp>,
}

impl MatMulParts {
    /// The parts of `call`, unless it has an epilogue.
    pub fn of(call: &MatMulCall, schedule: &Schedule) -> Option<MatMulParts> {
        let Destination::Memory(out) = &call.out else { return None };
        let dtype = schedule.buffers[out.buffer.0].dtype;
        let finishing = |bias: Option<(Operand, Real)>, activation: Option<UnaryOp>| {
            let (kernel, buffers) = MatMulCall { alpha: Real::ONE, bias, activation, ..call.clone() }
                .finishing_kernel(out, schedule);
            Call::of_kernel(&kernel, buffers)
        };
        // Its tanh is the hardware's, which has the precision of a half float.
        let is_in_library = |op: &UnaryOp| match op {
            UnaryOp::GeluTanh => dtype.is_half() || schedule.numerics >= Numerics::Approximate,
            _ => *op == UnaryOp::Relu,
        };
        let library_activation = call.activation.filter(is_in_library);
        let scales_bias = call.bias.as_ref().is_some_and(|(_, beta)| *beta != Real::ONE);
        let is_costly = call.activation.is_some_and(|op| op != UnaryOp::Relu);
        Some(MatMulParts {
            fused: (scales_bias || is_costly).then(|| fused(call, dtype, schedule)).flatten(),
            without_terms: finishing(call.bias.clone(), call.activation),
            fill: call.bias.as_ref().map(|(bias, _)| finishing(Some((bias.clone(), Real::ONE)), None)),
            activate: call.activation.map(|op| finishing(Some((out.clone(), Real::ONE)), Some(op))),
            library_activation,
        })
    }

    /// The functions that a product of an ordinary size may launch.
    pub(super) fn usual(self) -> Vec<Function> {
        let second_pass = self.activate.filter(|_| self.library_activation.is_none());
        self.fused.into_iter().chain(second_pass.map(|call| call.function)).collect()
    }
}

fn fused(call: &MatMulCall, dtype: DType, schedule: &Schedule) -> Option<Function> {
    let (a, b) = (call.a.layout.as_factor()?, call.b.layout.as_factor()?);
    let is_row =
        |(bias, _): &(Operand, Real)| bias.layout.as_addend().is_some_and(|rows| rows.pitch == Dim::ZERO);
    if !dtype.is_half() || schedule.buffers[call.a.buffer.0].dtype != dtype || !call.bias.iter().all(is_row) {
        return None;
    }
    let beta = call.bias.as_ref().map_or(0.0, |(_, beta)| beta.get());
    let [alpha, beta] =
        [call.alpha.get(), beta].map(|factor| scalar::constant(Scalar::from_f64(DType::F32, factor)));
    let activated = scalar::activation(call.activation);
    let text = format!(
        "(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const Product<{dtype}> product) {{\n  \
         multiply_in_tiles<{}, {}>(a, b, product, {alpha}, {beta}, {activated});\n}}\n",
        !a.is_column_major, b.is_column_major,
    );
    Some(Function {
        header: "matmul.cuh",
        text,
        block_threads: 384,
        shared_bytes: 216 << 10,
        has_checks: false,
    })
}
