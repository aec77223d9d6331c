//! Gives each node a device, and reports each op that did not get the one that was asked for.
//!
//! Invariant: a node that computes goes only to a device that supports it, and no op leaves its
//! requested device without a [`Fallback`]. Views, literals and inputs compute nothing, and follow
//! their users.

use std::fmt;

use tensmith_ir::{Bindings, Dim, Graph, Node, Op, Refusal, Value, distinct};
use tensmith_schedule::{DeviceId, Target};

/// Weights smaller than this cross the bus in about the time of a launch, so their trip costs nothing.
const FREE_TRIP_BYTES: i64 = 64 << 10;

/// What [`place`] takes into account beside what each device supports.
#[derive(Clone, Debug)]
pub struct PlacementOptions {
    /// The requested devices, the best first. If there is none, it is every target after the host.
    pub preference: Vec<DeviceId>,
    /// A matmul of fewer rows stays on the host if its right operand would be copied on every run.
    pub min_batch: usize,
    /// Nodes whose name starts with the text ask for that device. The first match counts.
    pub pins: Vec<(String, DeviceId)>,
    /// The sizes at which `min_batch` is judged.
    pub typical: Bindings,
}

impl Default for PlacementOptions {
    fn default() -> PlacementOptions {
        PlacementOptions { preference: Vec::new(), min_batch: 32, pins: Vec::new(), typical: Bindings::new() }
    }
}

/// Where the nodes of a graph run.
#[derive(Clone, Debug)]
pub struct Placement {
    /// The device of each node.
    pub devices: Vec<DeviceId>,
    /// The ops that left their requested device, in order.
    pub fallbacks: Vec<Fallback>,
}

/// An op that runs elsewhere than was asked.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fallback {
    /// The node of the user's model.
    pub node: String,
    /// The name of the op.
    pub op: &'static str,
    /// The requested device.
    pub from: String,
    /// The device that runs it.
    pub to: String,
    /// Why it moved.
    pub reason: Refusal,
    /// What each run copies to that device and back for its sake.
    pub copied_bytes: Dim,
}

impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Fallback { node, op, from, to, reason, copied_bytes } = self;
        write!(
            f,
            "node `{node}` ({op}) runs on {to}, not {from}, because {reason}; {copied_bytes} bytes are copied"
        )
    }
}

/// Places `graph` on `targets`, of which the host is the first. It takes what no other device does.
pub fn place(graph: &Graph, targets: &[Target], options: &PlacementOptions) -> Placement {
    let mut preference = options.preference.clone();
    if preference.is_empty() {
        preference.extend((1..targets.len()).map(DeviceId));
    }
    let first_choice = preference.first().copied().unwrap_or(DeviceId::HOST);
    let mut placer =
        Placer { graph, targets, options, is_constant: graph.constant_values(), homes: Vec::new() };
    let (mut devices, mut refused) = (Vec::with_capacity(graph.len()), Vec::new());
    for (value, node) in graph.nodes() {
        let is_pinned = |(prefix, device): &&(String, DeviceId)| {
            device.0 < targets.len() && node.origins.first().starts_with(prefix)
        };
        let requested = options.pins.iter().find(is_pinned).map_or(first_choice, |&(_, device)| device);
        let device = match node.op {
            Op::Result { .. } => devices[node.operands[0].0],
            _ if follows_users(node) => requested,
            _ => match placer.accepts(requested, node) {
                Ok(()) => requested,
                Err(reason) => {
                    refused.push((value, requested, reason));
                    preference
                        .iter()
                        .copied()
                        .find(|&other| placer.accepts(other, node).is_ok())
                        .unwrap_or(DeviceId::HOST)
                }
            },
        };
        placer.homes.push(match node.op {
            Op::View(_) => placer.homes[node.operands[0].0],
            Op::Input(_) if graph.updates.iter().any(|&(state, _)| state == value) => None,
            Op::Input(_) | Op::Result { .. } => Some((DeviceId::HOST, value)),
            _ if follows_users(node) || placer.is_constant[value.0] => None,
            _ => Some((device, value)),
        });
        devices.push(device);
    }

    let users = graph.users();
    for (value, node) in graph.nodes().rev().filter(|(_, node)| follows_users(node)) {
        let source = placer.homes[value.0].filter(|&(_, source)| !follows_users(&graph[source]));
        match (users[value.0].first(), source) {
            (Some(user), _) => devices[value.0] = devices[user.0],
            (None, Some((home, _))) => devices[value.0] = home,
            (None, None) if placer.accepts(devices[value.0], node).is_err() => {
                devices[value.0] = DeviceId::HOST
            }
            (None, None) => {}
        }
    }

    let fallback = |(value, requested, reason): (Value, DeviceId, Refusal)| {
        let (node, device) = (&graph[value], devices[value.0]);
        let fetched =
            node.operands.iter().filter_map(|x| placer.homes[x.0]).filter(|&(home, _)| home != device);
        let mut copied: Vec<Value> = fetched.map(|(_, source)| source).collect();
        let is_sent =
            !placer.is_constant[value.0] && users[value.0].iter().any(|user| devices[user.0] != device);
        copied.extend(is_sent.then_some(value));
        let copied = distinct(copied);
        Fallback {
            node: node.origins.first().to_owned(),
            op: node.op.name(),
            from: targets[requested.0].name.clone(),
            to: targets[device.0].name.clone(),
            reason,
            copied_bytes: copied.iter().fold(Dim::ZERO, |sum, &value| sum + size_bytes(&graph[value])),
        }
    };
    Placement { fallbacks: refused.into_iter().map(fallback).collect(), devices }
}

fn follows_users(node: &Node) -> bool {
    matches!(
        node.op,
        Op::View(_)
            | Op::Input(_)
            | Op::Scalar(_)
            | Op::Constant(_)
            | Op::Iota(_)
            | Op::Size(_)
            | Op::BindDim(_)
    )
}

fn size_bytes(node: &Node) -> Dim {
    node.ty.element_count() * node.ty.dtype.size_bytes()
}

struct Placer<'a> {
    graph: &'a Graph,
    targets: &'a [Target],
    options: &'a PlacementOptions,
    is_constant: Vec<bool>,
    /// For each value that a run would have to copy, where its elements lie and whose they are.
    homes: Vec<Option<(DeviceId, Value)>>,
}

impl Placer<'_> {
    fn accepts(&self, device: DeviceId, node: &Node) -> Result<(), Refusal> {
        if device == DeviceId::HOST {
            return Ok(());
        }
        let target = &self.targets[device.0];
        target.supports(&node.op, &self.graph.types(&node.operands), &node.ty)?;
        // A region goes to one device as a whole.
        let mut regions = node.op.regions();
        while let Some(region) = regions.pop() {
            for (_, inner) in region.nodes() {
                target.supports(&inner.op, &region.types(&inner.operands), &inner.ty)?;
                regions.extend(inner.op.regions());
            }
        }
        self.pays_for_the_trip(node)
    }

    fn pays_for_the_trip(&self, node: &Node) -> Result<(), Refusal> {
        let (Op::MatMul { .. } | Op::AddMm { .. } | Op::BAddBmm { .. }, [.., a, b]) =
            (&node.op, &node.operands[..])
        else {
            return Ok(());
        };
        let Some((DeviceId::HOST, weights)) = self.homes[b.0] else { return Ok(()) };
        let (shape, b_rank) = (&self.graph[*a].ty.shape, self.graph[*b].ty.rank());
        // The rows that meet the same matrix of `b`.
        let rows = Dim::product(&shape[b_rank - 2..shape.len() - 1]);
        let typical = |dim: Dim| self.options.typical.eval(dim).ok();
        match (typical(rows), typical(size_bytes(&self.graph[weights]))) {
            (Some(rows), Some(bytes))
                if (rows as usize) < self.options.min_batch && bytes >= FREE_TRIP_BYTES =>
            {
                let least = self.options.min_batch;
                Err(Refusal::new(format!(
                    "a batch of {rows}, under {least}, does not pay for copying {bytes} bytes of weights"
                )))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use tensmith_ir::{Builder, DType, Expr, GpuKind, Tensor};

    use super::*;

    /// The device of each op that computes, and the reports, on a device without `erf` and `tanh`
    /// and then one without `erf`.
    #[track_caller]
    fn check(devices: &[usize], reports: &[&str], program: for<'g> fn(&'g Builder) -> Expr<'g>) {
        let g = Builder::new();
        g.set_origin("n");
        g.output("y", program(&g));
        let graph = g.finish().unwrap();
        let soft = |name: &str, lacks: &[&str]| Target {
            name: name.into(),
            lacks_ops: lacks.iter().map(ToString::to_string).collect(),
            ..tensmith_codegen::backends::soft(GpuKind::Cuda)
        };
        let targets =
            [tensmith_codegen::backends::cpu(), soft("first", &["erf", "tanh"]), soft("second", &["erf"])];
        let options =
            PlacementOptions { pins: vec![("late.".into(), DeviceId(2))], ..PlacementOptions::default() };
        let placement = place(&graph, &targets, &options);
        let computed = graph.nodes().filter(|(_, node)| !follows_users(node));
        assert_eq!(computed.map(|(value, _)| placement.devices[value.0].0).collect::<Vec<_>>(), devices);
        assert_eq!(placement.fallbacks.iter().map(ToString::to_string).collect::<Vec<_>>(), reports);
    }

    #[test]
    fn an_op_goes_to_the_first_device_that_has_it_and_is_reported() {
        let reports = [
            "node `n` (tanh) runs on second, not first, because first has no `tanh`; 80 bytes are copied",
            "node `n` (erf) runs on cpu, not first, because first has no `erf`; 40 bytes are copied",
        ];
        check(&[1, 2, 0], &reports, |g| g.input("x", DType::F32, [10]).exp().tanh().erf());
    }

    #[test]
    fn a_pinned_node_is_no_fallback() {
        check(&[1, 2], &[], |g| {
            let early = g.input("x", DType::F32, [10]).exp();
            g.set_origin("late.0");
            early.exp()
        });
    }

    #[test]
    fn a_small_batch_stays_with_weights_that_are_on_the_host() {
        let report = "node `n` (matmul) runs on cpu, not first, because a batch of 31, under 32, does not pay for \
                      copying 262144 bytes of weights; 0 bytes are copied";
        check(&[0], &[report], |g| {
            g.input("x", DType::F32, [31, 256]).matmul(g.input("w", DType::F32, [256, 256]))
        });
        check(&[1], &[], |g| {
            g.input("x", DType::F32, [32, 256]).matmul(g.input("w", DType::F32, [256, 256]))
        });
        check(&[1], &[], |g| {
            g.input("x", DType::F32, [1, 256])
                .matmul(g.weight("w", Tensor::zeros(DType::F32, &[256, 256]).unwrap()))
        });
    }
}
