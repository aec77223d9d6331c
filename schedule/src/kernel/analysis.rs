//! What every code generator has to know of a kernel: which loops each value varies along, and how
//! many passes over the serial loops its reductions take.
//!
//! Invariant: the answers are safe, not tight. A symbolic stride counts as varying even if it is 0.

use std::ops::BitOr;

use super::{Address, Affine, Instr, InstrKind, Kernel, Reg, Store};
use tensmith_ir::Dim;

/// A set of loops, numbered as in [`Kernel::extents`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LoopSet(u64);

impl LoopSet {
    /// The most loops that a kernel may have.
    pub const CAPACITY: usize = 64;

    /// Whether the loop at `position` is in the set.
    pub fn contains(self, position: usize) -> bool {
        self.0 >> position & 1 == 1
    }

    /// Whether the sets share a loop.
    pub fn meets(self, other: LoopSet) -> bool {
        self.0 & other.0 != 0
    }

    fn of(positions: impl Iterator<Item = usize>) -> LoopSet {
        LoopSet(positions.fold(0, |set, position| set | 1 << position))
    }
}

impl BitOr for LoopSet {
    type Output = LoopSet;
    fn bitor(self, other: LoopSet) -> LoopSet {
        LoopSet(self.0 | other.0)
    }
}

impl Affine {
    /// The loops whose stride is not known to be 0.
    pub fn loops(&self) -> LoopSet {
        LoopSet::of((0..self.strides.len()).filter(|&position| self.strides[position] != Dim::ZERO))
    }
}

/// The facts about one kernel, which has at most [`LoopSet::CAPACITY`] loops.
#[derive(Clone, Debug)]
pub struct Analysis<'k> {
    kernel: &'k Kernel,
    serial: LoopSet,
    /// Whether there are serial loops that only the stores can be the reason for.
    scatters: bool,
    varies: Vec<LoopSet>,
    phase: Vec<usize>,
}

impl<'k> Analysis<'k> {
    /// Analyses `kernel`, in time linear in its size.
    pub fn new(kernel: &'k Kernel) -> Analysis<'k> {
        let rank = kernel.parallel.len();
        let serial = LoopSet::of(rank..rank + kernel.serial.len());
        let combines = |instr: &Instr| matches!(instr.kind, InstrKind::Reduce(..) | InstrKind::Scan(..));
        let scatters = !kernel.serial.is_empty() && !kernel.body.iter().any(combines);
        let mut facts = Analysis { kernel, serial, scatters, varies: Vec::new(), phase: Vec::new() };
        for instr in &kernel.body {
            let operands = instr.kind.operands();
            let own = instr.kind.affine().map(Affine::loops).unwrap_or_default();
            let varies = operands.iter().fold(own, |set, &operand| set | facts.varies(operand));
            let phase = operands.iter().map(|&operand| facts.phase(operand)).max().unwrap_or(0);
            let (varies, phase) = match instr.kind {
                InstrKind::Tile => (LoopSet::of(0..rank), 0),
                InstrKind::Reduce(..) => (LoopSet(varies.0 & !serial.0), phase + 1),
                InstrKind::Scan(..) => (varies | serial, phase),
                _ => (varies, phase),
            };
            facts.varies.push(varies);
            facts.phase.push(phase);
        }
        facts
    }

    /// The loops along which a value may change.
    pub fn varies(&self, value: Reg) -> LoopSet {
        self.varies[value.0]
    }

    /// The loops along which an address may change.
    pub fn address_varies(&self, address: &Address) -> LoopSet {
        address.affine.loops() | address.indirect.map(|index| self.varies(index)).unwrap_or_default()
    }

    /// Whether a value may change within a row.
    pub fn is_serial(&self, value: Reg) -> bool {
        self.varies(value).meets(self.serial)
    }

    /// Whether a store happens at each point of the serial loops, and not once for the row.
    pub fn repeats(&self, store: &Store) -> bool {
        self.address_varies(&store.address).meets(self.serial) || self.is_serial(store.value) || self.scatters
    }

    /// How many passes over the serial loops must be complete before a value can be computed.
    pub fn phase(&self, value: Reg) -> usize {
        self.phase[value.0]
    }

    /// For each pass over the serial loops, the reductions that it completes. Those that no store
    /// needs are left out. Stores that [repeat](Self::repeats) take one more pass, after these.
    pub fn reductions(&self) -> Vec<Vec<Reg>> {
        let mut passes: Vec<Vec<Reg>> = Vec::new();
        for value in self.needed(self.kernel.stores.iter().flat_map(Store::operands), &|_| false) {
            if matches!(self.kernel.body[value.0].kind, InstrKind::Reduce(..)) {
                passes.resize(passes.len().max(self.phase(value)), Vec::new());
                passes[self.phase(value) - 1].push(value);
            }
        }
        passes
    }

    /// The values that `roots` need, themselves included, in the order of the body. A value that is
    /// `at_hand` is listed, but not what it was computed from.
    pub fn needed(&self, roots: impl IntoIterator<Item = Reg>, at_hand: &dyn Fn(Reg) -> bool) -> Vec<Reg> {
        let mut needed = vec![false; self.kernel.body.len()];
        let mut pending: Vec<Reg> = roots.into_iter().collect();
        while let Some(value) = pending.pop() {
            if !std::mem::replace(&mut needed[value.0], true) && !at_hand(value) {
                pending.extend(self.kernel.body[value.0].kind.operands());
            }
        }
        (0..needed.len()).filter(|&position| needed[position]).map(Reg).collect()
    }
}

impl Store {
    /// The values that the store reads.
    pub fn operands(&self) -> impl Iterator<Item = Reg> + use<> {
        self.address.indirect.into_iter().chain([self.value])
    }
}
