//! Finds the loads that are thrown away under some condition, as those outside a padded tensor are.
//!
//! A kernel keeps such a load in bounds by adding a correction to its address. A GPU just skips the load, which
//! spares the correction and leaves the address aligned.

use rustc_hash::FxHashMap;
use tensmith_ir::BinaryOp;
use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::{Address, InstrKind, Reg, Store};

/// A load need not happen if `condition` holds, and is from `address` otherwise.
#[derive(Clone)]
pub(super) struct Skip {
    pub condition: Reg,
    pub address: Address,
}

/// By their loads.
pub(super) fn find(kernel: &Kernel) -> FxHashMap<Reg, Skip> {
    let mut readers = vec![0; kernel.body.len()];
    let stored = kernel.stores.iter().flat_map(Store::operands);
    kernel
        .body
        .iter()
        .flat_map(|instr| instr.kind.operands())
        .chain(stored)
        .for_each(|value| readers[value.0] += 1);

    let skip = |kind: &InstrKind| {
        let InstrKind::Select(condition, _, load) = *kind else { return None };
        let InstrKind::Load(address) = &kernel.body[load.0].kind else { return None };
        let indirect = uncorrected(kernel, address.indirect?, condition);
        let pays = indirect != address.indirect && readers[load.0] == 1 && condition < load;
        pays.then(|| (load, Skip { condition, address: Address { indirect, ..address.clone() } }))
    };
    kernel.body.iter().filter_map(|instr| skip(&instr.kind)).collect()
}

/// The sum `offset` without its last terms that are 0 unless `condition` holds, if any is left.
fn uncorrected(kernel: &Kernel, offset: Reg, condition: Reg) -> Option<Reg> {
    let is_zero =
        |value: Reg| matches!(kernel.body[value.0].kind, InstrKind::Const(number) if number.bits() == 0);
    match kernel.body[offset.0].kind {
        InstrKind::Select(case, _, otherwise) if is_zero(otherwise) && implies(kernel, case, condition) => {
            None
        }
        InstrKind::Binary(BinaryOp::Add, earlier, last) if uncorrected(kernel, last, condition).is_none() => {
            uncorrected(kernel, earlier, condition)
        }
        _ => Some(offset),
    }
}

fn implies(kernel: &Kernel, case: Reg, condition: Reg) -> bool {
    match kernel.body[condition.0].kind {
        InstrKind::Binary(BinaryOp::Or, earlier, last) if case != condition => {
            case == last || implies(kernel, case, earlier)
        }
        _ => case == condition,
    }
}
