//! Estimates run time in picoseconds, from a target's fixed figures and the real fusion plan.
//!
//! Invariant: costs are integers that depend on nothing but their arguments. They rank the forms of
//! one program; they do not predict a clock.

use tensmith_ir::schedule::DeviceId;
use tensmith_ir::{
    BinaryOp, Bindings, Dim, Epilogues, Graph, Layer, Numerics, Op, Target, Type, UnaryOp, Value, View,
};

use crate::decompose::{Placed, decompose};
use crate::fusion::{self, Class, Fusion, Group, Usage};

/// Sizes are capped here, so that sums of costs cannot overflow.
const HUGE: u64 = 1 << 46;

/// The cost of one run of `graph` on `target`. Work on constants alone is free.
pub fn estimate(graph: &Graph, target: &Target, sizes: &Bindings, numerics: Numerics) -> u64 {
    let Ok(placed) = decompose(graph, &|_| DeviceId::HOST, std::slice::from_ref(target)) else {
        return u64::MAX;
    };
    let plan = fusion::plan(&placed, Fusion::On, numerics);
    let model = Model { target, sizes };
    let each_run = plan.groups.iter().filter(|group| !plan.usage[group.leader().0].constant);
    each_run.fold(0, |total, group| total.saturating_add(model.group(&placed, &plan.usage, group)))
}

/// The cost of `op` as a step of its own, with its operands and its result in memory.
pub fn of_op(op: &Op, operands: &[&Type], result: &Type, target: &Target, sizes: &Bindings) -> u64 {
    if matches!(Class::of(op), Class::Source | Class::Generated | Class::View) {
        return 0;
    }
    let model = Model { target, sizes };
    let largest =
        operands.iter().chain([&result]).map(|ty| model.count(ty.element_count())).max().unwrap_or(0);
    let bytes = operands.iter().chain([&result]).map(|ty| model.bytes(ty)).sum();
    model.step(bytes, largest * lane_ops(op)) + model.arithmetic(op, operands, result)
}

/// The part of [`of_op`] that stays however `op` is fused.
pub(crate) fn floor(op: &Op, operands: &[&Type], result: &Type, target: &Target, sizes: &Bindings) -> u64 {
    let is_by_rows = matches!(
        op,
        Op::Mean { .. }
            | Op::Softmax { .. }
            | Op::LogSoftmax { .. }
            | Op::LayerNorm { .. }
            | Op::RmsNorm { .. }
    );
    let read = match Class::of(op) {
        Class::Element => result,
        class if class == Class::Row || is_by_rows => operands[0],
        _ => return of_op(op, operands, result, target, sizes),
    };
    picoseconds(
        Model { target, sizes }.count(read.element_count()) * lane_ops(op),
        target.costs.lane_ops_per_ns,
    )
}

/// About how many simple instructions `op` takes for each element.
pub(crate) fn lane_ops(op: &Op) -> u64 {
    use UnaryOp::*;
    match op {
        Op::Unary(Neg | Abs | Not | Floor | Ceil | Trunc | Round | Relu) => 1,
        Op::Unary(Sqrt) | Op::Binary(BinaryOp::Div) => 6,
        Op::Unary(Rsqrt | Exp) => 12,
        Op::Unary(Erf | Tanh | Sigmoid | Silu | Gelu | GeluTanh) => 18,
        Op::Unary(_) => 24,
        Op::Binary(BinaryOp::Pow | BinaryOp::Atan2 | BinaryOp::Rem) => 60,
        Op::Gather { .. } | Op::Scan { .. } | Op::Dequantize(_) => 4,
        Op::LayerNorm { .. } | Op::RmsNorm { .. } => 5,
        Op::Softmax { .. } | Op::LogSoftmax { .. } => 16,
        Op::ArgSort { .. } => 400,
        Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast(_) | Op::Reduce { .. } | Op::Mean { .. } => 1,
        _ => 0,
    }
}

struct Model<'a> {
    target: &'a Target,
    sizes: &'a Bindings,
}

impl Model<'_> {
    fn count(&self, dim: Dim) -> u64 {
        // A size that is bound inside a region has no typical value from outside.
        let guess = || dim.substitute(&|symbol| Some(self.sizes.get(symbol).unwrap_or(64).into())).as_const();
        self.sizes.eval(dim).ok().or_else(guess).map_or(HUGE, |count| (count.max(0) as u64).min(HUGE))
    }

    fn bytes(&self, ty: &Type) -> u64 {
        self.count(ty.element_count()) * ty.dtype.size_bytes() as u64
    }

    fn step(&self, bytes: u64, lane_ops: u64) -> u64 {
        let costs = self.target.costs;
        1000 * costs.launch_ns
            + picoseconds(bytes, costs.bytes_per_ns)
            + picoseconds(lane_ops, costs.lane_ops_per_ns)
    }

    fn group(&self, placed: &Placed<'_>, usage: &[Usage], group: &Group) -> u64 {
        let graph = &placed.graph;
        let (leader, mut loads) = (&graph[group.leader()], group.loads.clone());
        // A piece that was written in place is neither read nor written again.
        let in_place = |value: Value| usage[value.0].home.is_some_and(|(home, _)| home == group.leader());
        let placed_bytes: u64 =
            loads.iter().filter(|load| in_place(load.0)).map(|load| self.bytes(&graph[load.0].ty)).sum();
        loads.retain(|load| !in_place(load.0));
        loads.sort_by_key(|load| load.0);
        let loaded = loads.chunk_by(|a, b| a.0 == b.0).map(|reads| {
            let ty = &graph[reads[0].0].ty;
            self.bytes(ty)
                .min(reads.iter().map(|read| self.count(read.1)).sum::<u64>() * ty.dtype.size_bytes() as u64)
        });
        let stored = group.members.iter().filter(|member| usage[member.value.0].stored);
        let stored: u64 = stored.map(|member| self.bytes(&graph[member.value].ty)).sum();
        let bytes = (loaded.sum::<u64>() + stored).saturating_sub(placed_bytes);
        let work =
            group.work.iter().map(|&(count, ops)| self.count(count) * ops).fold(0, u64::saturating_add);
        let call =
            if Class::of(&leader.op) == Class::Library { self.library(placed, group.leader()) } else { 0 };
        if bytes == 0 && placed_bytes > 0 { 0 } else { self.step(bytes, work) + call }
    }

    /// A call's arithmetic, and the copies that it needs first.
    fn library(&self, placed: &Placed<'_>, value: Value) -> u64 {
        let (graph, node) = (&placed.graph, &placed.graph[value]);
        let copy = |ty: &Type| self.step(2 * self.bytes(ty), 0);
        let mut cost = self.arithmetic(&node.op, &graph.types(&node.operands), &node.ty);
        for &operand in &node.operands {
            if let (base, Some(view)) = placed.under_view(operand) {
                let is_weight = matches!(graph[base].op, Op::Constant(_));
                cost += if view.as_strided().is_some() || is_weight || is_laid_out_freely(placed, base, view)
                {
                    0
                } else {
                    copy(&graph[operand].ty)
                };
            }
        }
        if let (Op::MatMul { .. } | Op::AddMm { .. }, &[.., a, b]) = (&node.op, &node.operands[..])
            && graph[b].ty.rank() == 2
        {
            let again = self.matrices(placed, a).saturating_sub(1).saturating_mul(self.bytes(&graph[b].ty));
            cost += picoseconds(again, self.target.costs.bytes_per_ns);
        }
        if let Op::AddMm { beta, .. } | Op::BAddBmm { beta, .. } = node.op {
            let bias = placed.under_view(node.operands[0]).1;
            let is_in_place = bias.is_none_or(|view| view.as_strided().and_then(Layer::as_addend).is_some());
            cost += match self.target.epilogues {
                _ if beta.get() == 0.0 => 0,
                Epilogues::Library if is_in_place => 0,
                // The call then reads the copy back, and stalls on it.
                Epilogues::Library => self.step(3 * self.bytes(&node.ty), 0),
                _ => copy(&node.ty),
            };
        }
        cost
    }

    /// How many matrices a left operand makes, each of which reads the right one. Rows that are evenly
    /// spaced make one, and so do those that are copied or can be stored in any order.
    fn matrices(&self, placed: &Placed<'_>, a: Value) -> u64 {
        let (base, view) = placed.under_view(a);
        let Some((view, [batch @ .., rows, depth])) = view.map(|view| (view, view.shape())) else { return 1 };
        let as_one = || view.then(&View::contiguous(&[Dim::product(batch) * *rows, *depth]));
        let is_one = view.as_strided().is_none() || is_laid_out_freely(placed, base, view);
        if is_one || as_one().as_strided().is_some() { 1 } else { self.count(Dim::product(batch)) }
    }

    fn arithmetic(&self, op: &Op, operands: &[&Type], result: &Type) -> u64 {
        let costs = self.target.costs;
        let (multiplies, softmax) = match (op, operands) {
            (Op::MatMul { .. } | Op::AddMm { .. } | Op::BAddBmm { .. }, [.., a, _]) => {
                (self.count(result.element_count() * a.shape[a.rank() - 1]), 0)
            }
            (Op::Conv(_), [_, weights]) => {
                (self.count(result.element_count() * Dim::product(&weights.shape[1..])), 0)
            }
            (Op::Attention(spec), [q, k, ..]) => {
                let last = q.rank() - 1;
                let scores = self.count(Dim::product(&q.shape[..last]) * k.shape[last - 1]);
                let scores = if spec.causal { scores - scores / 4 } else { scores };
                (scores.saturating_mul(self.count(q.shape[last] + result.shape[last])).min(HUGE), scores * 14)
            }
            _ => return 0,
        };
        let speedup = if operands[0].dtype.size_bytes() <= 2 { costs.narrow_speedup } else { 1 };
        picoseconds(2 * multiplies, costs.flops_per_ns * speedup)
            + picoseconds(softmax, costs.lane_ops_per_ns)
    }
}

/// A computed value can be stored in whatever order the reader of all of it wants.
fn is_laid_out_freely(placed: &Placed<'_>, base: Value, view: &View) -> bool {
    let node = &placed.graph[base];
    Class::of(&node.op) != Class::Source && view.inverse(&node.ty.shape).is_some()
}

fn picoseconds(amount: u64, per_ns: u64) -> u64 {
    amount.min(HUGE).saturating_mul(1000).div_ceil(per_ns.max(1))
}
