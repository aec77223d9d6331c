//! Arranges a kernel's loops for the host's vectors, which run along one long loop.
//!
//! Short loops, such as those over a pooling's taps or an image's colours, are written out or moved outward.
//!
//! Invariant: the kernel stores the same values, but for the order in which a short sum is rounded.

use indexmap::IndexSet;
use tensmith_ir::{Dim, ReduceOp};
use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::{Address, Affine, Analysis, Instr, InstrKind, Reg, Store, WIDEST_LANE_STEP};

use super::draft::Checks;

/// A last loop this short leaves most lanes of a vector idle.
const SHORT_LOOP: i64 = WIDEST_LANE_STEP;
const LONG_LOOP: i64 = 16;
/// The most points of a reduction that are written out.
const MOST_STEPS: i64 = 32;
/// The most instructions that writing loops out may lead to.
const MOST_INSTRUCTIONS: i64 = 192;

/// No store of `kernel` is indirect or combines.
pub(super) fn arranged(mut kernel: Kernel, mut checks: Checks) -> (Kernel, Checks) {
    if has_short_reductions(&kernel) {
        (kernel, checks) = written_out(&kernel, checks, kernel.parallel.len());
    }
    if let Some(extent) = short_last_loop(&kernel) {
        let last = kernel.parallel.len() - 1;
        if !pays_to_write_out(&kernel, extent) {
            move_inward(&mut kernel, last - 1, last);
            return (kernel, checks);
        }
        (kernel, checks) = written_out(&kernel, checks, last);
    }
    if let Some(position) = loop_to_transpose(&kernel) {
        let second_last = kernel.parallel.len() - 2;
        move_inward(&mut kernel, position, second_last);
    }
    (kernel, checks)
}

/// Whether the reductions are over so few points that they are better done in registers, with a row in each lane.
fn has_short_reductions(kernel: &Kernel) -> bool {
    let has = |is_kind: fn(&InstrKind) -> bool| kernel.body.iter().any(|instr| is_kind(&instr.kind));
    let Some(steps @ 2..=MOST_STEPS) = Dim::product(&kernel.serial).as_const() else { return false };
    if !has(|kind| matches!(kind, InstrKind::Reduce(..))) || has(|kind| matches!(kind, InstrKind::Scan(..))) {
        return false;
    }
    let lanes = kernel.parallel.len() - 1 - usize::from(short_last_loop(kernel).is_some());
    let facts = Analysis::new(kernel);
    let repeated = (0..kernel.body.len()).filter(|&position| facts.is_serial(Reg(position))).count() as i64;
    let fits_lanes = |load: &Address| {
        let is_gathered = load.indirect.is_some_and(|index| facts.varies(index).contains(lanes));
        !is_gathered
            && load.affine.strides[lanes].as_const().is_some_and(|step| step.abs() <= WIDEST_LANE_STEP)
    };
    let has_short_rows = kernel.serial.last().is_some_and(|extent| extent.at_most(SHORT_LOOP).is_yes());
    steps * repeated <= MOST_INSTRUCTIONS
        && !kernel.parallel[lanes].at_most(SHORT_LOOP).is_yes()
        && (has_short_rows || kernel.loads().all(fits_lanes))
}

/// The extent of the last parallel loop, if it is short and the one before it may be long.
fn short_last_loop(kernel: &Kernel) -> Option<Dim> {
    let &[.., outer, last] = &kernel.parallel[..] else { return None };
    (last.at_most(SHORT_LOOP).is_yes() && !outer.at_most(LONG_LOOP - 1).is_yes()).then_some(last)
}

/// Whether the last loop and the one before it write runs of adjacent words, which vectors can interleave, or
/// short runs far apart, as in an image's border. Moved outward, the loop would pass over those several times.
fn pays_to_write_out(kernel: &Kernel, extent: Dim) -> bool {
    let is_dense = |store: &Store| {
        let Address { buffer, affine, .. } = &store.address;
        kernel.buffers[*buffer].size_bytes() == 4 && affine.strides.ends_with(&[extent, Dim::ONE])
    };
    let is_sparse = |store: &Store| {
        let [.., outer, Dim::ONE] = store.address.affine.strides[..] else { return false };
        !outer.at_most(LONG_LOOP - 1).is_yes()
    };
    kernel.serial.is_empty()
        && extent
            .as_const()
            .is_some_and(|copies| copies > 1 && copies * kernel.body.len() as i64 <= MOST_INSTRUCTIONS)
        && (kernel.stores.iter().all(is_dense) || kernel.stores.iter().all(is_sparse))
}

/// The host transposes in tiles of the last two loops, so one of them must be the one that reads in order.
fn loop_to_transpose(kernel: &Kernel) -> Option<usize> {
    let moves_along_all =
        |load: &&Address| load.indirect.is_none() && !load.affine.strides.contains(&Dim::ZERO);
    let load = kernel.loads().find(moves_along_all).filter(|_| kernel.serial.is_empty())?;
    let position = load.affine.strides.iter().rposition(|&stride| stride == Dim::ONE)?;
    let is_long = !kernel.parallel[position].at_most(SHORT_LOOP).is_yes();
    (is_long && position + 2 < kernel.parallel.len()).then_some(position)
}

/// Moves the parallel loop at `from` to the later position `to`.
fn move_inward(kernel: &mut Kernel, from: usize, to: usize) {
    kernel.parallel[from..=to].rotate_left(1);
    let read = kernel.body.iter_mut().filter_map(|instr| match &mut instr.kind {
        InstrKind::Index(affine) | InstrKind::Load(Address { affine, .. }) => Some(affine),
        _ => None,
    });
    for affine in read.chain(kernel.stores.iter_mut().map(|store| &mut store.address.affine)) {
        affine.strides[from..=to].rotate_left(1);
    }
}

/// The kernel with a copy of its body for each point of the loops from `first` on. Their extents are known, and
/// they are all parallel or all serial.
fn written_out(kernel: &Kernel, checks: Checks, first: usize) -> (Kernel, Checks) {
    let mut points: Vec<Vec<i64>> = vec![Vec::new()];
    for extent in kernel.extents().skip(first).filter_map(Dim::as_const) {
        points = points.iter().flat_map(|point| (0..extent).map(|at| [&point[..], &[at]].concat())).collect();
    }
    let mut body: IndexSet<Instr> = IndexSet::new();
    // For each point, what each value has become.
    let mut copies: Vec<Vec<Reg>> = vec![Vec::new(); points.len()];
    for &Instr { dtype, ref kind } in &kernel.body {
        let mut push = |kind: InstrKind| Reg(body.insert_full(Instr { dtype, kind }).0);
        if let InstrKind::Reduce(op, operand) = *kind {
            // Starting from 0 makes a sum of negative zeros positive.
            let start = (op == ReduceOp::Sum).then(|| push(InstrKind::Const(op.identity(dtype))));
            let terms = start.into_iter().chain(copies.iter().map(|copy| copy[operand.0]));
            let total = terms.reduce(|total, term| push(InstrKind::Binary(op.binary(), total, term)));
            copies.iter_mut().for_each(|copy| copy.extend(total));
            continue;
        }
        for (copy, point) in copies.iter_mut().zip(&points) {
            let value = push(match kind {
                InstrKind::Index(affine) => InstrKind::Index(affine_at(affine, point)),
                InstrKind::Load(address) => InstrKind::Load(address_at(address, point, copy)),
                kind => kind.with_operands(&|operand| copy[operand.0]),
            });
            copy.push(value);
        }
    }

    let mut stores = IndexSet::new();
    for store in &kernel.stores {
        for (copy, point) in copies.iter().zip(&points) {
            let address = address_at(&store.address, point, copy);
            stores.insert(Store { address, value: copy[store.value.0], ..*store });
        }
    }
    let checks: IndexSet<_> = checks
        .iter()
        .flat_map(|(check, node)| copies.iter().map(|copy| (copy[check.0], node.clone())))
        .collect();
    let kernel = Kernel {
        parallel: kernel.parallel[..first].to_vec(),
        serial: Vec::new(),
        buffers: kernel.buffers.clone(),
        body: body.into_iter().collect(),
        stores: stores.into_iter().collect(),
    };
    (kernel, checks.into_iter().collect())
}

/// `affine` with its last loops fixed at `point`.
fn affine_at(affine: &Affine, point: &[i64]) -> Affine {
    let (kept, fixed) = affine.strides.split_at(affine.strides.len() - point.len());
    let offset = fixed.iter().zip(point).fold(affine.offset, |offset, (&stride, &at)| offset + stride * at);
    Affine { strides: kept.to_vec(), offset }
}

fn address_at(address: &Address, point: &[i64], renamed: &[Reg]) -> Address {
    let indirect = address.indirect.map(|index| renamed[index.0]);
    Address { buffer: address.buffer, affine: affine_at(&address.affine, point), indirect }
}
