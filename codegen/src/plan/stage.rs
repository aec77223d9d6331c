//! Divides the work of a sweep between vector and scalar loops.
//!
//! Invariants: a node's stage is not before those of its operands, and no store is in an earlier
//! stage than any load.

use rustc_hash::{FxHashMap, FxHashSet};
use tensmith_ir::distinct;

use crate::lane::{Bin, Id, Node, Op, Storage, Ty, Un, cone};

/// A sweep that would change between vectors and scalars more often than this is all scalar.
const MOST_STAGES: usize = 8;
/// Vectors must do this many operations for each value that they exchange with scalar stages.
const WORK_PER_EXCHANGE: usize = 3;

/// How many lanes a stage does at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Width {
    Scalar,
    /// Only 32-bit values, adjacent or close in memory, and operations that every vector unit has.
    Vector,
}

/// What the stores of a stage do about the caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Caching {
    Use,
    /// The stage's only store may go straight to memory. Its first lane starts a cache line.
    Bypass,
}

/// The body of one lane loop, as a program of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LaneStage {
    pub width: Width,
    pub caching: Caching,
    /// `Op::Given(k)` stands for `inputs[k]`. Only those and constants are the same for every lane.
    pub nodes: Vec<Node>,
    /// Nodes of the plan.
    pub inputs: Vec<Id>,
}

impl LaneStage {
    /// The number and the operation of each total that the stage folds into, and the type folded.
    pub fn folds(&self) -> Vec<(usize, Bin, Ty)> {
        self.nodes
            .iter()
            .filter_map(
                |node| if let Op::Fold(total, op) = node.op { Some((total, op, node.ty)) } else { None },
            )
            .collect()
    }
}

/// The nodes of one stage.
pub(super) type Group = (Width, Vec<Id>);

/// The stages that run `effects`, in order.
pub(super) fn divide(nodes: &[Node], effects: &[Id]) -> Vec<Group> {
    let all = cone(nodes, effects, &|id| !nodes[id].per_lane);
    if all.iter().any(|&id| matches!(nodes[id].op, Op::Reload(_))) {
        return vec![(Width::Scalar, all)];
    }
    // Even stages are scalar and odd ones are vector.
    let vectors = worth_vectors(nodes, &all);
    let first_fit = |id: Id, earliest: usize| earliest + (earliest + usize::from(vectors.contains(&id))) % 2;
    let (stores, others): (Vec<Id>, Vec<Id>) = all.iter().partition(|&&id| nodes[id].op.is_store());
    let mut stages: FxHashMap<Id, usize> = FxHashMap::default();
    for id in others {
        let earliest =
            nodes[id].args.iter().filter_map(|arg| stages.get(arg)).max().map_or(0, |&stage| stage);
        stages.insert(id, first_fit(id, earliest));
    }
    let last = stages.values().max().map_or(0, |&stage| stage);
    if last >= MOST_STAGES {
        return vec![(Width::Scalar, all)];
    }
    stages.extend(stores.into_iter().map(|id| (id, first_fit(id, last))));
    let group = |stage: usize| {
        (
            [Width::Scalar, Width::Vector][stage % 2],
            all.iter().copied().filter(|id| stages[id] == stage).collect(),
        )
    };
    (0..last + 2).map(group).filter(|group: &Group| !group.1.is_empty()).collect()
}

fn fits_vectors(nodes: &[Node], id: Id) -> bool {
    let node = &nodes[id];
    let values = match node.op {
        op if op.counts_from_base() => &node.args[1..],
        Op::Un(Un::FromUnsigned | Un::ToSignedSaturating | Un::ToUnsignedSaturating)
        | Op::Bin(Bin::Shift(_)) => return false,
        Op::Bin(Bin::Div | Bin::Rem | Bin::DivUnsigned | Bin::RemUnsigned) if node.ty != Ty::F32 => {
            return false;
        }
        Op::Lane | Op::Un(_) | Op::Bin(_) | Op::Cmp(_) | Op::Fma | Op::Fnma | Op::Select | Op::Fold(..) => {
            &node.args[..]
        }
        _ => return false,
    };
    values.iter().chain([&id]).all(|&id| nodes[id].ty.bytes() == 4)
}

/// The nodes of each connected piece that fits vectors and does enough to pay for its strips.
fn worth_vectors(nodes: &[Node], all: &[Id]) -> FxHashSet<Id> {
    let mut neighbours: FxHashMap<Id, Vec<Id>> = FxHashMap::default();
    for &id in all {
        for &arg in nodes[id].args.iter().filter(|&&arg| nodes[arg].per_lane) {
            neighbours.entry(id).or_default().push(arg);
            neighbours.entry(arg).or_default().push(id);
        }
    }
    let mut unvisited: FxHashSet<Id> = all.iter().copied().filter(|&id| fits_vectors(nodes, id)).collect();
    let mut chosen = FxHashSet::default();
    for &first in all {
        let mut piece = Vec::from_iter(unvisited.take(&first));
        let mut exchanged = FxHashSet::default();
        let mut next = 0;
        while let Some(&id) = piece.get(next) {
            for &neighbour in neighbours.get(&id).into_iter().flatten() {
                piece.extend(unvisited.take(&neighbour));
                if !fits_vectors(nodes, neighbour) {
                    exchanged.insert(id.min(neighbour));
                }
            }
            next += 1;
        }
        if piece.len() >= WORK_PER_EXCHANGE * exchanged.len() {
            chosen.extend(piece);
        }
    }
    chosen
}

/// The values that one stage computes and a later one reads.
pub(super) fn passed_on(nodes: &[Node], groups: &[Group]) -> Vec<Id> {
    let mut passed = Vec::new();
    for (_, group) in groups {
        let operands = group.iter().flat_map(|&id| &nodes[id].args);
        passed.extend(operands.filter(|&&arg| nodes[arg].per_lane && group.binary_search(&arg).is_err()));
    }
    distinct(passed)
}

/// The stage of `group`, given the base of the strip of each value that is passed on.
pub(super) fn extract(nodes: &[Node], (width, group): &Group, strips: &FxHashMap<Id, Id>) -> LaneStage {
    let stage = LaneStage { width: *width, caching: Caching::Use, nodes: Vec::new(), inputs: Vec::new() };
    let mut copy = Extraction { nodes, strips, stage, copies: FxHashMap::default() };
    for &id in group {
        let args = nodes[id].args.iter().map(|&arg| copy.operand(arg)).collect();
        copy.push(id, Node { args, ..nodes[id] });
    }
    for (&id, &base) in group.iter().filter_map(|id| strips.get_key_value(id)) {
        let (ty, args) = (nodes[id].ty, vec![copy.operand(base), copy.operand(id)]);
        copy.stage.nodes.push(Node { op: Op::Store(Storage::Whole(ty)), ty, args, per_lane: true });
    }
    copy.stage
}

struct Extraction<'a> {
    nodes: &'a [Node],
    strips: &'a FxHashMap<Id, Id>,
    stage: LaneStage,
    copies: FxHashMap<Id, Id>,
}

impl Extraction<'_> {
    fn operand(&mut self, id: Id) -> Id {
        if let Some(&copy) = self.copies.get(&id) {
            return copy;
        }
        let Node { op, ty, per_lane, .. } = self.nodes[id];
        let (op, args) = match op {
            Op::Const(_) => (op, Vec::new()),
            _ if per_lane => (Op::Load(Storage::Whole(ty)), vec![self.operand(self.strips[&id])]),
            _ => {
                self.stage.inputs.push(id);
                (Op::Given(self.stage.inputs.len() - 1), Vec::new())
            }
        };
        self.push(id, Node { op, ty, args, per_lane })
    }

    fn push(&mut self, id: Id, copy: Node) -> Id {
        self.stage.nodes.push(copy);
        self.copies.insert(id, self.stage.nodes.len() - 1);
        self.stage.nodes.len() - 1
    }
}
