//! Turns a draft into a kernel: as few loops as possible, affine addresses, and no dead code.

use indexmap::IndexSet;
use tensmith_ir::{BinaryOp, DType, Dim, Layer, Scalar, View};
use tensmith_schedule::kernel::{Address, Affine, Instr, InstrKind, Reg, Store};
use tensmith_schedule::{BufferId, Kernel, Target};

use super::draft::{Access, Checks, Draft, Drafted, Loops};
use super::{narrow_indices, vectors};

impl Draft {
    /// The kernel, the buffers to launch it with, and the node behind each of its checks.
    pub fn into_kernel(mut self, target: &Target) -> (Kernel, Vec<BufferId>, Checks) {
        self.follow_stores();
        let loops = self.merged_loops();
        let is_in_any_order = self.loops == Loops::Free
            && self.writes.iter().all(|write| write.access.indirect.is_none() && write.combine.is_none());
        let extents = |serial: bool| {
            loops.iter().filter(|merged| merged.serial == serial).map(|merged| merged.extent).collect()
        };
        let mut writer = Writer {
            loops: &loops,
            is_gpu: target.is_gpu(),
            body: IndexSet::new(),
            buffers: IndexSet::new(),
        };

        let live = self.live();
        let mut renamed: Vec<Reg> = Vec::with_capacity(self.body.len());
        for ((dtype, drafted), &live) in self.body.iter().zip(&live) {
            renamed.push(match drafted {
                _ if !live => Reg(usize::MAX),
                Drafted::Ready(kind) => {
                    writer.push(*dtype, kind.with_operands(&|operand| renamed[operand.0]))
                }
                Drafted::Index(view) => writer.position(view),
                Drafted::Load(access) => {
                    let address = writer.address(access, *dtype, &renamed);
                    writer.push(*dtype, InstrKind::Load(address))
                }
            });
        }
        let stores = self.writes.iter().map(|write| Store {
            address: writer.address(&write.access, self.body[write.value.0].0, &renamed),
            value: renamed[write.value.0],
            combine: write.combine,
            is_sorted: write.is_sorted,
        });
        let stores = stores.collect();
        let (buffers, dtypes) = writer.buffers.into_iter().unzip();
        let body = writer.body.into_iter().collect();
        let kernel =
            Kernel { parallel: extents(false), serial: extents(true), buffers: dtypes, body, stores };
        let checks = self.checks.into_iter().filter(|(reg, _)| live[reg.0]);
        let checks = checks.map(|(reg, node)| (renamed[reg.0], node)).collect();
        if target.is_gpu() || self.loops == Loops::Scores {
            return (kernel, buffers, checks);
        }
        let (kernel, checks) =
            if is_in_any_order { vectors::arranged(kernel, checks) } else { (kernel, checks) };
        let (kernel, checks) = narrow_indices::narrowed(kernel, checks);
        (kernel, buffers, checks)
    }

    fn live(&self) -> Vec<bool> {
        let mut live = vec![false; self.body.len()];
        self.writes
            .iter()
            .flat_map(|write| write.access.indirect.into_iter().chain([write.value]))
            .chain(self.result)
            .for_each(|reg| live[reg.0] = true);
        for (position, (_, drafted)) in self.body.iter().enumerate().rev() {
            match drafted {
                Drafted::Ready(kind) if live[position] => {
                    kind.operands().iter().for_each(|reg| live[reg.0] = true)
                }
                Drafted::Load(Access { indirect: Some(reg), .. }) if live[position] => live[reg.0] = true,
                _ => {}
            }
        }
        live
    }

    /// Drops loops of extent 1, and merges neighbours that every access runs through as one.
    fn merged_loops(&self) -> Vec<MergedLoop> {
        let mut loops: Vec<MergedLoop> = Vec::new();
        let parts: Vec<Parts> = self.views().map(Parts::of).collect();
        let layers =
            || parts.iter().flat_map(|parts| parts.stacked.iter().map(View::top).chain(&parts.affine));
        for (axis, (&extent, &serial)) in self.frame.shape().iter().zip(&self.serial).enumerate() {
            let is_columns = self.loops == Loops::Epilogue && axis + 1 == self.serial.len();
            let stays = is_columns || self.loops == Loops::Scores;
            let continues =
                |outer: usize| layers().all(|layer| layer.strides[outer] == layer.strides[axis] * extent);
            match loops.last_mut() {
                _ if extent == Dim::ONE && !stays => {}
                Some(outer) if !stays && outer.serial == serial && outer.axis.is_some_and(continues) => {
                    (outer.extent, outer.axis) = (outer.extent * extent, Some(axis));
                }
                _ => loops.push(MergedLoop { extent, serial, axis: Some(axis) }),
            }
        }
        if loops.first().is_none_or(|first| first.serial) {
            loops.insert(0, MergedLoop { extent: Dim::ONE, serial: false, axis: None });
        }
        loops
    }
}

/// A view as a sum. Loops are merged, and positions written, from these parts alone.
struct Parts {
    /// The part that needs division.
    stacked: Option<View>,
    affine: Option<Layer>,
}

impl Parts {
    fn of(view: &View) -> Parts {
        match view.split_off_runs() {
            Some((start, within)) => Parts { stacked: Some(start), affine: Some(within) },
            None if view.as_strided().is_some() => Parts { stacked: None, affine: Some(view.top().clone()) },
            None => Parts { stacked: Some(view.clone()), affine: None },
        }
    }
}

struct MergedLoop {
    extent: Dim,
    serial: bool,
    /// The innermost of the draft's loops in it, whose strides it takes.
    axis: Option<usize>,
}

struct Writer<'a> {
    loops: &'a [MergedLoop],
    is_gpu: bool,
    body: IndexSet<Instr>,
    buffers: IndexSet<(BufferId, DType)>,
}

impl Writer<'_> {
    fn push(&mut self, dtype: DType, kind: InstrKind) -> Reg {
        Reg(self.body.insert_full(Instr { dtype, kind }).0)
    }

    fn address(&mut self, access: &Access, dtype: DType, renamed: &[Reg]) -> Address {
        let buffer = self.buffers.insert_full((access.buffer, dtype)).0;
        let indirect = access.indirect.map(|reg| renamed[reg.0]);
        let Parts { stacked, affine } = Parts::of(&access.view);
        let position = stacked.map(|view| self.stacked_position(&view));
        let affine = affine.map_or_else(|| self.invariant(Dim::ZERO), |layer| self.affine(&layer));
        Address { buffer, affine, indirect: self.sum(position, indirect) }
    }

    fn position(&mut self, view: &View) -> Reg {
        let Parts { stacked, affine } = Parts::of(view);
        let start = stacked.map(|view| self.stacked_position(&view));
        let within = affine.map(|layer| self.index(self.affine(&layer)));
        self.sum(start, within).expect("a view has a part")
    }

    fn sum(&mut self, a: Option<Reg>, b: Option<Reg>) -> Option<Reg> {
        a.zip(b).map(|(a, b)| self.binary(BinaryOp::Add, a, b)).or(a).or(b)
    }

    fn affine(&self, layer: &Layer) -> Affine {
        let stride = |merged: &MergedLoop| merged.axis.map_or(Dim::ZERO, |axis| layer.strides[axis]);
        Affine { strides: self.loops.iter().map(stride).collect(), offset: layer.offset }
    }

    fn invariant(&self, offset: Dim) -> Affine {
        Affine { strides: vec![Dim::ZERO; self.loops.len()], offset }
    }

    /// Each layer under the top takes the position apart into digits.
    fn stacked_position(&mut self, view: &View) -> Reg {
        let mut position = self.index(self.affine(view.top()));
        for layer in view.layers().iter().rev().skip(1) {
            // A GPU divides 32 bits in a quarter of the time.
            let is_short = self.is_gpu && Dim::product(&layer.shape).at_most(i32::MAX).is_yes();
            let dtype = if is_short { DType::U32 } else { DType::I64 };
            let whole = std::mem::replace(&mut position, self.size(layer.offset));
            let mut rest = self.cast(whole, dtype);
            for (axis, (&size, &stride)) in layer.shape.iter().zip(&layer.strides).enumerate().rev() {
                let mut digit = rest;
                if axis > 0 {
                    let size = self.size(size);
                    let size = self.cast(size, dtype);
                    rest = self.binary(BinaryOp::Div, rest, size);
                    let whole = self.binary(BinaryOp::Mul, rest, size);
                    digit = self.binary(BinaryOp::Sub, digit, whole);
                }
                let digit = self.cast(digit, DType::I64);
                let stride = self.size(stride);
                let step = self.binary(BinaryOp::Mul, digit, stride);
                position = self.binary(BinaryOp::Add, position, step);
            }
        }
        position
    }

    fn size(&mut self, dim: Dim) -> Reg {
        self.index(self.invariant(dim))
    }

    fn index(&mut self, affine: Affine) -> Reg {
        let constant =
            affine.offset.as_const().filter(|_| affine.strides.iter().all(|&stride| stride == Dim::ZERO));
        let kind = constant.map_or(InstrKind::Index(affine), |value| {
            InstrKind::Const(Scalar::from_int(DType::I64, value.into()))
        });
        self.push(DType::I64, kind)
    }

    fn binary(&mut self, op: BinaryOp, a: Reg, b: Reg) -> Reg {
        self.push(self.body[a.0].dtype, InstrKind::Binary(op, a, b))
    }

    fn cast(&mut self, value: Reg, dtype: DType) -> Reg {
        match self.body[value.0] {
            Instr { dtype: own, .. } if own == dtype => value,
            Instr { kind: InstrKind::Const(number), .. } => {
                self.push(dtype, InstrKind::Const(number.cast(dtype)))
            }
            _ => self.push(dtype, InstrKind::Cast(value)),
        }
    }
}
