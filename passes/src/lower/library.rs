//! Lowers the ops that a device's library runs, with whatever was fused after them.

use tensmith_ir::schedule::{Action, AttentionCall, ConvCall, Destination, MatMulCall, Operand};
use tensmith_ir::{Dim, Epilogues, Layer, Op, Real, Value, View};

use super::Lowering;
use super::draft::Loops;
use super::storage::{Need, has_quantized_weights, layout_like};
use crate::fusion::{Group, library_activation};

impl Lowering<'_> {
    pub(super) fn library_call(&mut self, group: &Group) {
        let (leader, node) = (group.leader(), &self.placed.graph[group.leader()]);
        let inputs = node.operands.iter().enumerate();
        let mut operands: Vec<Operand> =
            inputs.map(|(at, &x)| self.in_memory(x, Need::of(self.placed, leader, at)).operand()).collect();
        let mut values: Vec<Value> = group.members.iter().map(|member| member.value).collect();
        let mut next = || operands.remove(0);
        let action = match node.op {
            Op::Conv(ref spec) => {
                let (x, weights, out) = (next(), next(), self.destination(group, &mut values));
                Action::Conv(Box::new(ConvCall { x, weights, spec: (**spec).clone(), out }))
            }
            Op::Attention(spec) => {
                let (q, k, v) = (next(), next(), next());
                // Queries usually arrive with positions outside heads, and the next matmul wants that order back.
                let like_queries = View::strided(q.layout.shape.clone(), q.layout.strides.clone(), Dim::ZERO);
                let out = self
                    .memory
                    .place(leader, layout_like(&node.ty.shape, &like_queries), Need::Rows)
                    .operand();
                Action::Attention(Box::new(AttentionCall { q, k, v, mask: operands.pop(), spec, out }))
            }
            Op::ArgSort { axis, order } => {
                let indices =
                    self.memory.place(leader, View::contiguous(&node.ty.shape), Need::Strided).operand();
                Action::ArgSort {
                    keys: with_axis_last(next(), axis),
                    order,
                    indices: with_axis_last(indices, axis),
                }
            }
            Op::AddMm { alpha, beta } | Op::BAddBmm { alpha, beta } => {
                let bias = Some((next(), beta)).filter(|_| beta.get() != 0.0);
                self.matmul(group, [next(), next()], alpha, bias, &mut values)
            }
            _ if has_quantized_weights(&self.placed.graph, node) => {
                self.matmul(group, [next(), with_axis_last(next(), 0)], Real::ONE, None, &mut values)
            }
            _ => self.matmul(group, [next(), next()], Real::ONE, None, &mut values),
        };
        self.push(action, leader, &values);
    }

    fn matmul(
        &mut self,
        group: &Group,
        [a, b]: [Operand; 2],
        alpha: Real,
        bias: Option<(Operand, Real)>,
        values: &mut Vec<Value>,
    ) -> Action {
        let is_library = self.placed.target(group.leader()).epilogues == Epilogues::Library;
        let applied =
            group.members.get(1).filter(|_| is_library).map(|member| &self.placed.graph[member.value]);
        let activation = applied.and_then(|node| library_activation(node, self.options.numerics));
        let mut call = MatMulCall { a, b, alpha, bias, activation, out: self.destination(group, values) };
        let unfolded = share_matrix(&mut call);
        let suits_blas = |call: &MatMulCall| {
            call.a.layout.as_factor().is_some()
                && call.bias.iter().all(|(bias, _)| bias.layout.as_addend().is_some())
        };
        let call = unfolded.filter(|_| is_library && !suits_blas(&call)).unwrap_or(call);
        Action::MatMul(Box::new(call))
    }

    fn destination(&mut self, group: &Group, values: &mut Vec<Value>) -> Destination {
        let last = group.members[group.members.len() - 1].value;
        let is_fused = self.placed.target(last).epilogues == Epilogues::Fused;
        if is_fused && (group.members.len() > 1 || !self.memory.stays_row_major(last)) {
            let (launch, computed) = self.kernel_of(group, Loops::Epilogue);
            values.extend(computed);
            return Destination::Epilogue(launch);
        }
        Destination::Memory(
            self.memory.place(last, View::contiguous(&group.domain), Need::RowMajor).operand(),
        )
    }
}

/// Where one `b` serves every leading index, folds the leading axes into the rows if the strides
/// allow it, and otherwise gives `b` those axes with stride 0. If it folds, it returns the other form.
fn share_matrix(call: &mut MatMulCall) -> Option<MatMulCall> {
    let (batch, b) = (&call.a.layout.shape[..call.a.layout.shape.len() - 2], &mut call.b.layout);
    let own_batch = b.shape.len() - 2;
    if b.strides[..own_batch].iter().any(|&stride| stride != Dim::ZERO)
        || b.shape.contains(&Dim::ZERO) && own_batch > 0
    {
        return None;
    }
    b.shape.splice(..own_batch, batch.iter().copied());
    b.strides.splice(..own_batch, batch.iter().map(|_| Dim::ZERO));

    let (leading, unfolded) = (batch.len(), call.clone());
    let mut with_rows = vec![&mut call.a];
    with_rows.extend(call.bias.as_mut().map(|(bias, _)| bias));
    if let Destination::Memory(out) = &mut call.out {
        with_rows.push(out);
    }
    let folded: Option<Vec<Layer>> = with_rows.iter().map(|operand| as_matrix(&operand.layout)).collect();
    with_rows.into_iter().zip(folded?).for_each(|(operand, layout)| operand.layout = layout);
    call.b.layout.shape.drain(..leading);
    call.b.layout.strides.drain(..leading);
    Some(unfolded)
}

fn as_matrix(layer: &Layer) -> Option<Layer> {
    let (&columns, rows) = layer.shape.split_last()?;
    let view = View::strided(layer.shape.clone(), layer.strides.clone(), layer.offset);
    view.then(&View::contiguous(&[Dim::product(rows), columns])).as_strided().cloned()
}

fn with_axis_last(mut operand: Operand, axis: usize) -> Operand {
    operand.layout.shape[axis..].rotate_left(1);
    operand.layout.strides[axis..].rotate_left(1);
    operand
}
