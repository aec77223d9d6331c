//! Rough costs, and the choice of the lane loop that follows from them.
//!
//! Invariant: the unit is one simple vector operation on one element, and nothing depends on the host.

use tensmith_ir::{DType, Dim};
use tensmith_schedule::Kernel;
use tensmith_schedule::cost::{binary_lane_ops, unary_lane_ops};
use tensmith_schedule::kernel::{Address, Analysis, Instr, InstrKind, Store, WIDEST_LANE_STEP};

/// The cost of doing one thing to one element outside a vector.
const SCALAR: u64 = 8;

/// The cost of an instruction, if the lane loop is `lane_loop`.
pub(super) fn of_instr(instr: &Instr, facts: &Analysis, lane_loop: usize) -> u64 {
    let in_vectors = match &instr.kind {
        InstrKind::Const(_) => return 0,
        InstrKind::Load(address) => {
            let step = short_step(address, instr.dtype, facts, lane_loop);
            return step
                .map_or(of_access(address, facts, lane_loop), |step| 1 + u64::from(step.unsigned_abs()));
        }
        InstrKind::Unary(op, _) => unary_lane_ops(*op),
        InstrKind::Binary(op, ..) => binary_lane_ops(*op),
        InstrKind::Scan(..) => 2 * SCALAR,
        _ => 1,
    };
    if matches!(instr.dtype, DType::F64 | DType::I64 | DType::U64) { in_vectors * SCALAR } else { in_vectors }
}

/// How far apart the elements of an access are along the lanes, if they are not adjacent but vectors can reach them.
pub(super) fn short_step(address: &Address, dtype: DType, facts: &Analysis, lane_loop: usize) -> Option<i8> {
    let gathered = address.indirect.is_some_and(|index| facts.varies(index).contains(lane_loop));
    let step = address.affine.strides[lane_loop].as_const()?;
    let is_short = step.unsigned_abs() <= WIDEST_LANE_STEP as u64 && !(0..=1).contains(&step);
    (is_short && !gathered && dtype.size_bytes() == 4).then_some(step as i8)
}

/// Whether a store along the one serial loop writes adjacent words along the last parallel one, so that a few rows
/// can be transposed together.
pub(super) fn is_turned(kernel: &Kernel, store: &Store, lane_loop: usize) -> bool {
    /// Longer rows are too few to a group.
    const LONGEST: i64 = 512;
    let Address { buffer, affine, indirect: None } = &store.address else { return false };
    let ([steps], &[.., across, along]) = (&kernel.serial[..], &affine.strides[..]) else { return false };
    lane_loop == kernel.parallel.len()
        && across == Dim::ONE
        && ![Dim::ZERO, Dim::ONE].contains(&along)
        && !steps.at_least(LONGEST + 1).is_yes()
        && kernel.buffers[*buffer].size_bytes() == 4
        && kernel.stores.iter().all(|store| store.combine.is_none() && store.address.indirect.is_none())
}

fn of_access(address: &Address, facts: &Analysis, lane_loop: usize) -> u64 {
    let gathered = address.indirect.is_some_and(|index| facts.varies(index).contains(lane_loop));
    if !gathered && [Dim::ZERO, Dim::ONE].contains(&address.affine.strides[lane_loop]) { 1 } else { SCALAR }
}

/// The cost of one point of all the loops.
pub(super) fn of_point(kernel: &Kernel, facts: &Analysis, lane_loop: usize) -> u64 {
    // Without serial loops everything runs at each point; with them, only what varies along them.
    let in_lanes = |value| facts.varies(value).contains(lane_loop) || facts.is_serial(value);
    let needed = facts.needed(kernel.stores.iter().flat_map(|store| store.operands()), &|_| false);
    let computed = needed
        .into_iter()
        .filter(|&value| if kernel.serial.is_empty() { in_lanes(value) } else { facts.is_serial(value) });
    let stores = kernel.stores.iter().filter(|store| kernel.serial.is_empty() || facts.repeats(store));
    let computing: u64 = computed.map(|value| of_instr(&kernel.body[value.0], facts, lane_loop)).sum();
    1 + computing + stores.map(|store| of_access(&store.address, facts, lane_loop)).sum::<u64>()
}

/// The cost of moving one point's bytes, leaving out those that other points use too. A core moves about a byte
/// from its second-level cache in the time of a unit.
pub(super) fn of_traffic(kernel: &Kernel) -> u64 {
    let is_own = |address: &&Address| {
        let mut loops = kernel.extents().zip(&address.affine.strides);
        loops.all(|(extent, &stride)| extent == Dim::ONE || stride != Dim::ZERO)
    };
    let accesses = kernel.loads().chain(kernel.stores.iter().map(|store| &store.address)).filter(is_own);
    accesses.map(|address| kernel.buffers[address.buffer].size_bytes() as u64).sum()
}

/// The last parallel loop or the last serial one, whichever makes the cheaper lanes.
pub(super) fn lane_loop(kernel: &Kernel, facts: &Analysis) -> usize {
    /// What it costs to start and end a sweep.
    const OVERHEAD: u64 = 200;
    /// The extent assumed of a loop that is sized at run time.
    const TYPICAL: i64 = 128;
    let extents: Vec<Dim> = kernel.extents().collect();
    let cost = |&position: &usize| {
        let extent = extents[position].as_const().unwrap_or(TYPICAL).clamp(1, TYPICAL) as u64;
        // Lanes across rows keep their totals in memory.
        let totals = u64::from(position < kernel.parallel.len());
        (of_point(kernel, facts, position) + totals) * TYPICAL as u64 + OVERHEAD * TYPICAL as u64 / extent
    };
    [extents.len() - 1, kernel.parallel.len() - 1].into_iter().min_by_key(cost).unwrap_or(0)
}
