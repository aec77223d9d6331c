//! The meaning of a kernel, one point at a time, with the interpreter's arithmetic.

use tensmith_ir::interpret::{binary, compare, unary};
use tensmith_ir::{DType, Dim, ReduceOp, Scalar};
use tensmith_schedule::kernel::{Address, Affine, InstrKind};

use super::{Case, Memory, size};
use crate::FailedCheck;

/// A value within one row: one element for the whole row, or one for each point of the serial loops.
enum Row {
    Once(Scalar),
    Each(Vec<Scalar>),
}

impl Row {
    fn at(&self, step: usize) -> Scalar {
        match self {
            Row::Once(value) => *value,
            Row::Each(values) => values[step],
        }
    }
}

fn points(extents: &[Dim]) -> Vec<Vec<i64>> {
    extents.iter().fold(vec![Vec::new()], |points, &extent| {
        points
            .iter()
            .flat_map(|point| (0..size(extent)).map(|counter| [&point[..], &[counter]].concat()))
            .collect()
    })
}

/// The running totals, after none of `elements` and after each.
fn totals(op: ReduceOp, dtype: DType, elements: impl Iterator<Item = Scalar>) -> Vec<Scalar> {
    let wide = if dtype.is_float() { DType::F64 } else { dtype };
    let mut total = op.identity(wide);
    let after_each = elements.map(|element| {
        total = binary(op.binary(), total, element.cast(wide));
        total
    });
    [op.identity(wide)].into_iter().chain(after_each).map(|total| total.cast(dtype)).collect()
}

pub(super) fn evaluate(case: &Case) -> Result<Memory, FailedCheck> {
    let kernel = &case.kernel;
    let mut memory = case.memory.clone();
    let steps = points(&kernel.serial);
    let is_serial =
        |affine: &Affine| affine.strides[kernel.parallel.len()..].iter().any(|&stride| stride != Dim::ZERO);
    for (row_number, row) in points(&kernel.parallel).iter().enumerate() {
        let linear = |affine: &Affine, step: usize| {
            let counters = row.iter().chain(steps.get(step).into_iter().flatten());
            size(affine.offset)
                + counters.zip(&affine.strides).map(|(counter, &stride)| counter * size(stride)).sum::<i64>()
        };
        let position = |values: &[Row], address: &Address, step: usize| {
            (linear(&address.affine, step)
                + address.indirect.map_or(0, |index| values[index.0].at(step).bits() as i64))
                as usize
        };
        let mut values: Vec<Row> = Vec::new();
        for (number, instr) in kernel.body.iter().enumerate() {
            let dtype = instr.dtype;
            let element = |step: usize| {
                let of = |value: tensmith_schedule::kernel::Reg| values[value.0].at(step);
                Ok(match instr.kind {
                    InstrKind::Const(value) => value,
                    InstrKind::Index(ref affine) => Scalar::from_int(dtype, linear(affine, step).into()),
                    InstrKind::Load(ref address) => {
                        case.memory[address.buffer][position(&values, address, step)]
                    }
                    InstrKind::Tile => case.tile[row_number],
                    InstrKind::Unary(op, x) => unary(op, of(x)),
                    InstrKind::Binary(op, a, b) => binary(op, of(a), of(b)),
                    InstrKind::Compare(op, a, b) => compare(op, of(a), of(b)),
                    InstrKind::Select(mask, a, b) => of(if of(mask).bits() != 0 { a } else { b }),
                    InstrKind::Cast(x) => of(x).cast(dtype),
                    InstrKind::Bitcast(x) => Scalar::from_bits(dtype, of(x).bits()),
                    InstrKind::CheckedIndex { index, size: length } => {
                        match (of(index).bits() as i64, size(length)) {
                            (index, size) if (-size..size).contains(&index) => {
                                Scalar::from_int(dtype, index.rem_euclid(size).into())
                            }
                            (index, size) => return Err(FailedCheck { instr: number, index, size }),
                        }
                    }
                    InstrKind::CheckedDivisor(divisor) if of(divisor).bits() == 0 => {
                        return Err(FailedCheck { instr: number, index: 0, size: 0 });
                    }
                    InstrKind::CheckedDivisor(divisor) => of(divisor),
                    InstrKind::Reduce(..) | InstrKind::Scan(..) => unreachable!(),
                })
            };
            let varies = instr.kind.affine().is_some_and(is_serial)
                || instr.kind.operands().iter().any(|x| matches!(values[x.0], Row::Each(_)));
            let running = |op, x: &Row| totals(op, dtype, (0..steps.len()).map(|step| x.at(step)));
            values.push(match instr.kind {
                InstrKind::Reduce(op, x) => Row::Once(running(op, &values[x.0])[steps.len()]),
                InstrKind::Scan(op, x) => Row::Each(running(op, &values[x.0]).split_off(1)),
                _ if varies => Row::Each((0..steps.len()).map(element).collect::<Result<_, _>>()?),
                _ => Row::Once(element(0)?),
            });
        }
        let repeats = |store: &&tensmith_schedule::kernel::Store| {
            is_serial(&store.address.affine) || store.operands().any(|x| matches!(values[x.0], Row::Each(_)))
        };
        let each = (0..steps.len())
            .flat_map(|step| kernel.stores.iter().filter(repeats).map(move |store| (store, step)));
        for (store, step) in
            each.chain(kernel.stores.iter().filter(|store| !repeats(store)).map(|store| (store, 0)))
        {
            let (target, value) = (
                &mut memory[store.address.buffer][position(&values, &store.address, step)],
                values[store.value.0].at(step),
            );
            *target = store.combine.map_or(value, |op| binary(op.binary(), *target, value));
        }
    }
    Ok(memory)
}
