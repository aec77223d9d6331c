//! Runs `if` and `loop`.
//!
//! Invariant: a region starts from a copy of the outer sizes, so its own never leak out.

use super::{Evaluator, Fault, InterpretError, run_with, type_of, wrong_type};
use crate::{Bindings, Branches, DType, LoopSpec, Scalar, Tensor, Type};

pub(super) fn branch(
    branches: &Branches,
    operands: &[&Tensor],
    sizes: &Bindings,
    evaluator: &mut Evaluator<'_>,
) -> Result<Vec<Tensor>, InterpretError> {
    let region = if holds(operands[0]) { &branches.then } else { &branches.otherwise };
    let captured: Vec<Tensor> = operands[1..].iter().copied().cloned().collect();
    Ok(run_with(region, &captured, sizes.clone(), evaluator, &mut |_, _| {})?.outputs)
}

pub(super) fn repeat(
    spec: &LoopSpec,
    operands: &[&Tensor],
    sizes: &Bindings,
    evaluator: &mut Evaluator<'_>,
    blame: &dyn Fn(Fault) -> InterpretError,
) -> Result<Vec<Tensor>, InterpretError> {
    let (trips, mut goes_on) = (operands[0].at(0).bits() as i64, holds(operands[1]));
    // The place of the condition is taken by the number of the iteration.
    let mut inputs: Vec<Tensor> = operands[1..].iter().copied().cloned().collect();
    let mut stacks = vec![Vec::new(); spec.results.len() - spec.carried];
    let mut iteration = 0;
    while goes_on && iteration < trips {
        inputs[0] = Scalar::from_int(DType::I64, iteration.into()).into();
        let outputs = run_with(&spec.body, &inputs, sizes.clone(), evaluator, &mut |_, _| {})?.outputs;
        goes_on = holds(&outputs[0]);
        let (carried, stacked) = outputs[1..].split_at(spec.carried);
        inputs[1..=spec.carried].clone_from_slice(carried);
        stacks.iter_mut().zip(stacked).for_each(|(stack, slice)| stack.push(slice.clone()));
        iteration += 1;
    }
    let mut results = inputs[1..=spec.carried].to_vec();
    for (slices, ty) in stacks.iter().zip(&spec.results[spec.carried..]) {
        results.push(stack(slices, ty, sizes).map_err(blame)?);
    }
    Ok(results)
}

fn holds(condition: &Tensor) -> bool {
    condition.at(0).bits() != 0
}

fn stack(slices: &[Tensor], ty: &Type, sizes: &Bindings) -> Result<Tensor, Fault> {
    let Some(first) = slices.first() else {
        let rest = ty.shape[1..].iter().map(|&dim| sizes.eval_size(dim).unwrap_or(0));
        return Ok(Tensor::zeros(ty.dtype, &[0].into_iter().chain(rest).collect::<Vec<_>>())?);
    };
    if let Some(other) = slices.iter().find(|slice| slice.shape() != first.shape()) {
        return Err(wrong_type(format!("{} on every iteration", type_of(first)), other));
    }
    let bytes: Vec<u8> = slices.iter().flat_map(Tensor::bytes).copied().collect();
    Ok(Tensor::from_bytes(ty.dtype, &[&[slices.len()], first.shape()].concat(), &bytes)?)
}
