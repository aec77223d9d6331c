//! Compares and reduces positions in 32 bits where they are known to fit, since the host's vectors hold no `i64`.
//!
//! Invariant: the kernel stores the same bits.

use indexmap::IndexSet;
use tensmith_ir::{BinaryOp, DType, Dim, ReduceOp};
use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::{Address, Analysis, Instr, InstrKind, Reg, Store};

use super::draft::Checks;

/// The least and the greatest that a value can be.
type Bounds = (i128, i128);

pub(super) fn narrowed(kernel: Kernel, checks: Checks) -> (Kernel, Checks) {
    let bounds = bounds(&kernel);
    let fits = |value: Reg| bounds[value.0].is_some();
    let is_narrowed = |(position, instr): (usize, &Instr)| match instr.kind {
        InstrKind::Compare(_, a, b) => fits(a) && fits(b),
        InstrKind::Reduce(..) => fits(Reg(position)),
        _ => false,
    };
    if !kernel.body.iter().enumerate().any(is_narrowed) {
        return (kernel, checks);
    }

    // Each value that fits gets a twin in `i32`. What is then left unused goes afterwards.
    let mut body = IndexSet::new();
    let mut push = |dtype: DType, kind: InstrKind| Reg(body.insert_full(Instr { dtype, kind }).0);
    let mut wide: Vec<Reg> = Vec::new();
    let mut twins: Vec<Reg> = Vec::new();
    for (position, instr @ Instr { dtype, kind }) in kernel.body.iter().enumerate() {
        let own = push(*dtype, renamed(kind, &wide));
        let twin = match kind {
            InstrKind::Compare(..) if is_narrowed((position, instr)) => push(*dtype, renamed(kind, &twins)),
            _ if !fits(Reg(position)) => own,
            InstrKind::Const(number) => push(DType::I32, InstrKind::Const(number.cast(DType::I32))),
            InstrKind::Index(_) => push(DType::I32, InstrKind::Cast(own)),
            _ => push(DType::I32, renamed(kind, &twins)),
        };
        wide.push(match kind {
            InstrKind::Compare(..) => twin,
            InstrKind::Reduce(..) if twin != own => push(*dtype, InstrKind::Cast(twin)),
            _ => own,
        });
        twins.push(twin);
    }
    let (kernel, checks) = with_body(kernel, checks, body.into_iter().collect(), &wide);

    let needed = Analysis::new(&kernel).needed(kernel.stores.iter().flat_map(Store::operands), &|_| false);
    let mut kept = vec![Reg(usize::MAX); kernel.body.len()];
    let mut body = Vec::new();
    for value in needed {
        let Instr { dtype, ref kind } = kernel.body[value.0];
        kept[value.0] = Reg(body.len());
        body.push(Instr { dtype, kind: renamed(kind, &kept) });
    }
    with_body(kernel, checks, body, &kept)
}

/// The bounds of each `i64` that is made of positions and literals, and fits in `i32` at each step.
fn bounds(kernel: &Kernel) -> Vec<Option<Bounds>> {
    let mut all: Vec<Option<Bounds>> = Vec::with_capacity(kernel.body.len());
    for instr in &kernel.body {
        let fits = |&(low, high): &Bounds| i32::try_from(low).is_ok() && i32::try_from(high).is_ok();
        all.push(
            (instr.dtype == DType::I64).then(|| bounds_of(&instr.kind, kernel, &all)).flatten().filter(fits),
        );
    }
    all
}

fn bounds_of(kind: &InstrKind, kernel: &Kernel, known: &[Option<Bounds>]) -> Option<Bounds> {
    let hull = |a: Bounds, b: Bounds| (a.0.min(b.0), a.1.max(b.1));
    Some(match *kind {
        InstrKind::Const(number) => (number.as_int()?, number.as_int()?),
        InstrKind::Index(ref affine) => {
            let mut bounds = affine.offset.range();
            for (extent, stride) in kernel.extents().zip(&affine.strides).filter(|(_, x)| **x != Dim::ZERO) {
                let reach = (extent.range().1 - 1).max(0).checked_mul(stride.as_const()?.into())?;
                bounds = (bounds.0.checked_add(reach.min(0))?, bounds.1.checked_add(reach.max(0))?);
            }
            bounds
        }
        InstrKind::Binary(op, a, b) => {
            let (a, b) = (known[a.0]?, known[b.0]?);
            match op {
                BinaryOp::Add => (a.0 + b.0, a.1 + b.1),
                BinaryOp::Sub => (a.0 - b.1, a.1 - b.0),
                BinaryOp::Mul => {
                    [a.0 * b.0, a.0 * b.1, a.1 * b.0, a.1 * b.1].map(|x| (x, x)).into_iter().reduce(hull)?
                }
                BinaryOp::Max | BinaryOp::Min => hull(a, b),
                _ => return None,
            }
        }
        InstrKind::Select(_, a, b) => hull(known[a.0]?, known[b.0]?),
        // A reduction of nothing is the limit of its own dtype.
        InstrKind::Reduce(ReduceOp::Max | ReduceOp::Min, x)
            if Dim::product(&kernel.serial).at_least(1).is_yes() =>
        {
            known[x.0]?
        }
        _ => return None,
    })
}

fn renamed(kind: &InstrKind, new: &[Reg]) -> InstrKind {
    kind.with_operands(&|operand| new[operand.0])
}

/// The kernel with another body, in which each value has become `new[value]`.
fn with_body(kernel: Kernel, checks: Checks, body: Vec<Instr>, new: &[Reg]) -> (Kernel, Checks) {
    let moved = |store: &Store| Store {
        address: Address {
            indirect: store.address.indirect.map(|index| new[index.0]),
            ..store.address.clone()
        },
        value: new[store.value.0],
        ..*store
    };
    let stores = kernel.stores.iter().map(moved).collect();
    (
        Kernel { body, stores, ..kernel },
        checks.into_iter().map(|(check, node)| (new[check.0], node)).collect(),
    )
}
