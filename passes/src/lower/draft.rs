//! A kernel whose accesses are still views, so that its loops can be split and reordered.
//!
//! Invariant: every access is a view from the current loops, and `frame` leads from those back to
//! the domain that the draft was opened with.

use std::sync::Arc;

use indexmap::IndexSet;
use tensmith_ir::{Arrange, DType, Dim, Layer, ReduceOp, View};
use tensmith_schedule::BufferId;
use tensmith_schedule::kernel::{InstrKind, Reg};

use super::storage::Storage;
use crate::axis_order::memory_order;

/// Loops are split no further than this.
const MOST_LOOPS: usize = 16;

/// How freely the loops can be rearranged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Loops {
    Free,
    /// The product decides the order, and the last loop runs over its columns.
    Epilogue,
    /// They are those of attention's scores, and stay just as they are.
    Scores,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Access {
    pub buffer: BufferId,
    pub view: View,
    pub indirect: Option<Reg>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Drafted {
    Ready(InstrKind),
    /// The position that the view gives.
    Index(View),
    Load(Access),
}

pub(super) struct Write {
    pub access: Access,
    pub value: Reg,
    pub combine: Option<ReduceOp>,
    pub is_sorted: bool,
}

/// The checks in a body, each with the user's node that needs it.
pub(super) type Checks = Vec<(Reg, Arc<str>)>;

pub(super) struct Draft {
    pub loops: Loops,
    pub frame: View,
    /// For each loop, whether it is serial.
    pub serial: Vec<bool>,
    pub body: Vec<(DType, Drafted)>,
    pub writes: Vec<Write>,
    /// The value that a kernel on scores gives, in place of any store.
    pub result: Option<Reg>,
    pub checks: Checks,
    /// The body as first drafted, to find repeats.
    drafted: IndexSet<(DType, Drafted)>,
}

impl Draft {
    pub fn new(domain: &[Dim], serial: &[usize], loops: Loops) -> Draft {
        let serial = (0..domain.len()).map(|axis| serial.contains(&axis)).collect();
        Draft {
            loops,
            frame: View::contiguous(domain),
            serial,
            body: Vec::new(),
            writes: Vec::new(),
            result: None,
            checks: Vec::new(),
            drafted: IndexSet::new(),
        }
    }

    pub fn push(&mut self, dtype: DType, kind: InstrKind) -> Reg {
        self.add(dtype, Drafted::Ready(kind))
    }

    /// Adds an instruction that can fail the launch, and then names `node`.
    pub fn check(&mut self, dtype: DType, kind: InstrKind, node: &str) -> Reg {
        let reg = self.push(dtype, kind);
        self.checks.push((reg, node.into()));
        reg
    }

    /// The position that `view` gives. Like every view that is passed in, it starts from the first domain.
    pub fn index(&mut self, view: &View) -> Reg {
        self.add(DType::I64, Drafted::Index(view.then(&self.frame)))
    }

    /// The value of a dim.
    pub fn size(&mut self, dim: Dim) -> Reg {
        let loops = self.frame.shape().to_vec();
        let strides = vec![Dim::ZERO; loops.len()];
        self.add(DType::I64, Drafted::Index(View::strided(loops, strides, dim)))
    }

    pub fn load(&mut self, from: &Storage, view: &View, indirect: Option<Reg>, dtype: DType) -> Reg {
        let access = self.access(from, view, indirect);
        self.add(dtype, Drafted::Load(access))
    }

    pub fn store(&mut self, to: &Storage, view: &View, value: Reg, dtype: DType) {
        let (access, value) = (self.access(to, view, None), self.cast(value, dtype));
        self.writes.push(Write { access, value, combine: None, is_sorted: false });
    }

    pub fn access(&self, storage: &Storage, view: &View, indirect: Option<Reg>) -> Access {
        Access { buffer: storage.buffer, view: storage.layout.then(view).then(&self.frame), indirect }
    }

    pub fn cast(&mut self, value: Reg, dtype: DType) -> Reg {
        match self.body[value.0] {
            (own, _) if own == dtype => value,
            (_, Drafted::Ready(InstrKind::Const(number))) => {
                self.push(dtype, InstrKind::Const(number.cast(dtype)))
            }
            _ => self.push(dtype, InstrKind::Cast(value)),
        }
    }

    fn add(&mut self, dtype: DType, drafted: Drafted) -> Reg {
        let (position, is_new) = self.drafted.insert_full((dtype, drafted.clone()));
        if is_new {
            self.body.push((dtype, drafted));
        }
        Reg(position)
    }

    /// The first load that moves along every loop: the one that is worth reading in order.
    pub fn main_load(&self) -> Option<&View> {
        let loads = self.body.iter().filter_map(|(_, drafted)| match drafted {
            Drafted::Load(Access { view, .. }) => Some(view),
            _ => None,
        });
        loads.filter(|view| view.as_strided().is_some()).find(|view| !view.repeats())
    }

    /// Arranges the loops to read memory in order.
    pub fn follow_loads(&mut self) {
        self.split_loops();
        let order = self.main_load().map(|view| memory_order(view.top()));
        self.reorder(order);
    }

    /// Arranges the loops to write memory in order, with the serial ones last.
    pub fn follow_stores(&mut self) {
        self.split_loops();
        let writes = self.writes.iter().filter_map(|write| write.access.view.as_strided());
        let moving = |layer: &&Layer| layer.strides.iter().filter(|&&stride| stride != Dim::ZERO).count();
        let order = writes.rev().max_by_key(moving).map(memory_order);
        self.reorder(order);
        let mut order: Vec<usize> = (0..self.serial.len()).collect();
        order.arrange_by_key(|&axis| self.serial[axis]);
        self.reorder(Some(order));
    }

    /// The dense layout in which the loops, as they stand, write a value with this placement in order.
    pub fn natural_layout(&self, placement: &View, shape: &[Dim]) -> View {
        let view = placement.then(&self.frame);
        let distinct = view
            .shape()
            .iter()
            .zip(&view.top().strides)
            .map(|(&size, &stride)| if stride == Dim::ZERO { Dim::ONE } else { size });
        let once =
            View::strided(distinct.collect(), tensmith_ir::contiguous_strides(view.shape()), Dim::ZERO);
        view.then(&once).inverse(shape).unwrap_or_else(|| View::contiguous(shape))
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        let read = self.body.iter().filter_map(|(_, drafted)| match drafted {
            Drafted::Index(view) | Drafted::Load(Access { view, .. }) => Some(view),
            Drafted::Ready(_) => None,
        });
        read.chain(self.writes.iter().map(|write| &write.access.view))
    }

    /// Splits loops until the views are affine, where that is possible: division in a loop is slow.
    fn split_loops(&mut self) {
        while self.serial.len() < MOST_LOOPS && self.loops != Loops::Scores {
            let splittable = self.serial.len() - usize::from(self.loops == Loops::Epilogue);
            let Some((axis, inner)) =
                self.views().filter_map(View::axis_to_split).find(|&(axis, _)| axis < splittable)
            else {
                return;
            };
            let mut loops = self.frame.shape().to_vec();
            let Some(outer) = loops[axis].exact_div(inner) else { return };
            loops.splice(axis..=axis, [outer, inner]);
            self.serial.insert(axis, self.serial[axis]);
            self.change_loops(&View::contiguous(&loops));
        }
    }

    fn reorder(&mut self, order: Option<Vec<usize>>) {
        let Some(mut order) = order.filter(|order| self.loops == Loops::Free && !order.is_sorted()) else {
            return;
        };
        // A scan or a scatter depends on the order of its own loops. A reduction does not.
        let scans =
            self.body.iter().any(|(_, drafted)| matches!(drafted, Drafted::Ready(InstrKind::Scan(..))));
        if scans || self.writes.iter().any(|write| write.access.indirect.is_some()) {
            let in_order = (0..self.serial.len()).filter(|&axis| self.serial[axis]);
            order
                .iter_mut()
                .filter(|axis| self.serial[**axis])
                .zip(in_order)
                .for_each(|(slot, axis)| *slot = axis);
        }
        self.serial = order.iter().map(|&axis| self.serial[axis]).collect();
        self.change_loops(&View::permutation(self.frame.shape(), &order));
    }

    /// `change` leads from the new loops to the current ones.
    pub fn change_loops(&mut self, change: &View) {
        let read = self.body.iter_mut().filter_map(|(_, drafted)| match drafted {
            Drafted::Index(view) | Drafted::Load(Access { view, .. }) => Some(view),
            Drafted::Ready(_) => None,
        });
        let written = self.writes.iter_mut().map(|write| &mut write.access.view);
        read.chain(written).chain([&mut self.frame]).for_each(|view| *view = view.then(change));
    }
}
