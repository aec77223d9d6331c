//! Lowers the ops that the executor runs itself: binding a size, `if` and `loop`.

use tensmith_ir::{Graph, Op, Value, View};
use tensmith_schedule::{Action, Buffer, DeviceId, IfCall, LoopCall, Need, Port, Role, Schedule};

use super::{LowerError, Lowering, lower};

impl Lowering<'_> {
    pub(super) fn control(&mut self, value: Value) -> Result<(), LowerError> {
        let node = &self.placed.graph[value];
        // The `if` or `loop` has placed its results.
        if let Op::Result { .. } = node.op {
            return Ok(());
        }
        let mut ports: Vec<Port> = node.operands.iter().map(|&operand| self.port(operand)).collect();
        let action = match &node.op {
            Op::If(branches) => Action::If(Box::new(IfCall {
                condition: ports.remove(0).buffer,
                captured: ports,
                then: self.region(value, &branches.then)?,
                otherwise: self.region(value, &branches.otherwise)?,
                results: self.results(value),
                binds: branches.binds.clone(),
            })),
            Op::Loop(spec) => Action::Loop(Box::new(LoopCall {
                trip_count: ports.remove(0).buffer,
                condition: ports.remove(0).buffer,
                captured: ports.split_off(spec.carried),
                carried: ports,
                body: self.region(value, &spec.body)?,
                results: self.results(value),
                binds: spec.binds.clone(),
            })),
            op => {
                let storage = self.in_memory(node.operands[0], Need::Whole);
                self.memory.alias(value, storage);
                Action::BindDim { symbol: op.binds()[0], value: ports[0].buffer }
            }
        };
        self.push(action, value, &[value]);
        Ok(())
    }

    fn port(&mut self, value: Value) -> Port {
        Port { buffer: self.in_memory(value, Need::Whole).buffer, ty: self.placed.graph[value].ty.clone() }
    }

    fn region(&self, owner: Value, graph: &Graph) -> Result<Schedule, LowerError> {
        lower(graph, &vec![self.placed.devices[owner.0]; graph.len()], self.options)
    }

    fn results(&mut self, region: Value) -> Vec<Port> {
        let graph = &self.placed.graph;
        let mut readers = vec![None; graph[region].op.results().len()];
        for (value, node) in graph.nodes().skip(region.0).filter(|(value, _)| self.usage[value.0].uses > 0) {
            if let (Op::Result { index, .. }, true) = (&node.op, node.operands == [region]) {
                readers[*index] = Some(value);
            }
        }
        let ports = graph[region].op.results().iter().zip(readers).map(|(ty, reader)| {
            let buffer = match reader {
                Some(value) => self.memory.place(value, View::contiguous(&ty.shape), Need::Whole).buffer,
                None => self.memory.add(Buffer {
                    dtype: ty.dtype,
                    len: ty.element_count(),
                    device: DeviceId::HOST,
                    role: Role::Workspace,
                }),
            };
            Port { buffer, ty: ty.clone() }
        });
        ports.collect()
    }
}
