//! Lowers a product, with the kernels that run on its scores and its sums.

use tensmith_ir::{DType, Dim, Op, Value};
use tensmith_schedule::{Action, Buffer, BufferId, Contraction, Kind, Product, Query, Role};

use super::Lowering;
use super::draft::{Draft, Loops};
use crate::fusion::Group;

impl Lowering<'_> {
    pub(super) fn call(&mut self, group: &Group) {
        match self.placed.graph[group.leader()].op {
            Op::ArgSort { axis, order } => self.sort(group.leader(), axis, order),
            Op::Suppress { .. } => self.suppress(group.leader()),
            _ => self.contraction(group),
        }
    }

    fn contraction(&mut self, group: &Group) {
        let leader = group.leader();
        let product = self.product(leader);
        let (epilogue, values) = self.kernel_of(group, Loops::Epilogue);
        let query = Query {
            product: &product,
            epilogue: Some(&self.kernels[epilogue.kernel.0]),
            numerics: self.options.numerics,
            typical: &self.options.typical,
        };
        let backend = &*self.placed.target(leader).backend;
        let listed = query.shortlist(backend);
        let rivals = match &listed[..] {
            [only] if self.lists_rivals => query.rivals(backend, &only.choice.method),
            _ => Vec::new(),
        };
        let scratch_bytes =
            listed.iter().chain(&rivals).map(|listed| listed.scratch_bytes).reduce(Dim::maximum);
        let scratch =
            scratch_bytes.filter(|&bytes| bytes != Dim::ZERO).map(|bytes| self.scratch(leader, bytes));
        let [methods, rivals] = [listed, rivals].map(|all| all.into_iter().map(|each| each.choice).collect());
        let contraction = Contraction { product, epilogue, methods, rivals, scratch };
        self.push(Action::Contraction(Box::new(contraction)), leader, &values);
    }

    fn product(&mut self, value: Value) -> Product {
        let placed = self.placed;
        let node = &placed.graph[value];
        let mut product = placed.sources[&value].product(&node.op, node.ty.dtype, &mut |operand, need| {
            let operand = self.in_memory(operand, need).operand();
            let role = &self.memory.buffers[operand.buffer.0].role;
            let is_constant = matches!(role, Role::Weight(_) | Role::Prepared);
            (operand, is_constant)
        });
        product.allows_tf32 = self.options.tf32.allows(&node.origins);
        let score = placed.attention(value).and_then(|attention| attention.score.as_ref());
        if let (Some(score), Kind::Attention(attention)) = (score, &mut product.kind) {
            let domain = &placed.graph[score.root].ty.shape;
            let mut emitter = self.emitter(Draft::new(domain, &[], Loops::Scores));
            let result = emitter.score(score, domain);
            let (mut draft, _) = emitter.finish();
            draft.result = Some(result);
            attention.score = Some(self.launch(draft));
        }
        product
    }

    /// Bytes for the step that computes `value` to use as it likes.
    pub(super) fn scratch(&mut self, value: Value, bytes: Dim) -> BufferId {
        let role = if self.usage[value.0].constant { Role::Prepared } else { Role::Workspace };
        self.memory.add(Buffer { dtype: DType::U8, len: bytes, device: self.device_of(value), role })
    }
}
