//! Decides which nodes of a graph tensmith takes.
//!
//! There is no second table of what is supported. Each partition is imported, the node at which that fails is
//! left to ONNX Runtime, and the rest is partitioned again.

use std::collections::{HashMap, HashSet};

use tensmith::ErrorKind;
use tensmith::ops::onnx_ops;

use crate::Result;
use crate::blueprint::{Blueprint, Draft, Input, LEAST_WEIGHT_BYTES, cannot_pass};
use crate::graph::{Graph, Node};
use crate::partition::partition;
use crate::value::{Size, Value};
use crate::weights::Borrowed;

/// After this many nodes of one op have failed, the others are not tried. Each try takes time in proportion
/// to the graph.
const MOST_FAILURES_OF_AN_OP: usize = 16;
/// The ranks that an input is tried with if only a run can tell its own, the likeliest first.
const GUESSED_RANKS: [usize; 6] = [2, 3, 4, 1, 5, 0];
/// ONNX Runtime does these without touching an element, whereas a partition writes its outputs.
const FREE_OPS: [&str; 7] = ["Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"];

/// Who gets each node of a graph.
#[derive(Default)]
pub struct Claim<'g> {
    pub partitions: Vec<Vec<Node<'g>>>,
    /// Each with the reason.
    pub left: Vec<(Node<'g>, String)>,
}

impl<'g> Claim<'g> {
    pub fn nothing(graph: Graph<'g>, reason: &str) -> Result<Claim<'g>> {
        let left = graph.nodes()?.into_iter().map(|node| (node, reason.to_owned())).collect();
        Ok(Claim { partitions: Vec::new(), left })
    }
}

/// Whether the runtime passes a partition the values that its subgraphs read from around them.
#[derive(Clone, Copy, PartialEq)]
pub enum Captures {
    Passed,
    Lost,
}

pub fn claim(graph: Graph<'_>, captures: Captures) -> Result<Claim<'_>> {
    let mut claimant = Claimant::new(graph)?;
    let supported = SupportedOps::new(graph)?;
    for (node, refusal) in claimant.nodes.iter().zip(&mut claimant.refusals) {
        *refusal = supported.refusal(*node)?;
        if captures == Captures::Lost && !node.captures()?.is_empty() {
            refusal.get_or_insert(
                "this version of ONNX Runtime does not pass on what its subgraphs read".into(),
            );
        }
    }
    // ONNX Runtime offers a body before the node that has it. Taking it now would rule that node out, and
    // split the graph around it. Only a body with weights is worth that.
    if graph.is_nested()? && claimant.refusals.iter().all(Option::is_none) && !has_weights(&claimant.nodes)? {
        return Ok(Claim::default());
    }
    let partitions = claimant.settle()?;
    let Claimant { nodes, refusals, .. } = claimant;
    Ok(Claim {
        partitions: partitions.iter().map(|members| members.iter().map(|&at| nodes[at]).collect()).collect(),
        left: nodes.iter().zip(refusals).filter_map(|(&node, refusal)| Some((node, refusal?))).collect(),
    })
}

fn has_weights(nodes: &[Node<'_>]) -> Result<bool> {
    for node in nodes {
        for value in node.reads()? {
            if value.is_constant()? && value.tensor().is_ok_and(|x| x.bytes.len() >= LEAST_WEIGHT_BYTES) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// The ops that the importer has for a model's opsets, by domain and name.
struct SupportedOps(HashSet<(&'static str, &'static str)>);

impl SupportedOps {
    fn new(graph: Graph<'_>) -> Result<SupportedOps> {
        let opsets: HashMap<&str, i64> = graph.opsets()?.into_iter().collect();
        let ops = onnx_ops().into_iter().filter(|op| op.since <= opsets.get(op.domain).copied().unwrap_or(1));
        Ok(SupportedOps(ops.map(|op| (op.domain, op.name)).collect()))
    }

    fn refusal(&self, node: Node<'_>) -> Result<Option<String>> {
        let ops: &HashSet<(&str, &str)> = &self.0;
        if !node.provider()?.is_empty() {
            return Ok(Some(format!("{} has it", node.provider()?)));
        }
        if !ops.contains(&(node.domain()?, node.op()?)) {
            return Ok(Some("the op is not supported".into()));
        }
        for (_, body) in node.subgraphs()? {
            for inner in body.nodes()? {
                if self.refusal(inner)?.is_some() {
                    return Ok(Some("its subgraphs are partitioned by themselves".into()));
                }
            }
        }
        Ok(None)
    }
}

/// An output of a node.
struct Output<'g> {
    value: Value<'g>,
    readers: Vec<usize>,
    is_graph_output: bool,
}

/// Why a partition cannot be taken as it is.
struct Refusal {
    /// The node to blame, or `None` for all of them.
    node: Option<usize>,
    reason: String,
}

/// The lists are by node.
struct Claimant<'g> {
    graph: Graph<'g>,
    nodes: Vec<Node<'g>>,
    outputs: Vec<Vec<Output<'g>>>,
    refusals: Vec<Option<String>>,
    failures_by_op: HashMap<&'g str, usize>,
}

impl<'g> Claimant<'g> {
    fn new(graph: Graph<'g>) -> Result<Claimant<'g>> {
        let nodes = graph.nodes()?;
        let graph_outputs: HashSet<&str> =
            graph.outputs()?.into_iter().map(Value::name).collect::<Result<_>>()?;
        let mut readers: HashMap<&str, Vec<usize>> = HashMap::new();
        for (position, node) in nodes.iter().enumerate() {
            for value in node.reads()? {
                readers.entry(value.name()?).or_default().push(position);
            }
        }
        let mut describe = |value: Value<'g>| {
            let name = value.name()?;
            let readers = readers.remove(name).unwrap_or_default();
            Ok(Output { value, readers, is_graph_output: graph_outputs.contains(name) })
        };
        let mut outputs = Vec::new();
        for node in &nodes {
            outputs.push(node.outputs()?.into_iter().flatten().map(&mut describe).collect::<Result<_>>()?);
        }
        let refusals = vec![None; nodes.len()];
        Ok(Claimant { graph, nodes, outputs, refusals, failures_by_op: HashMap::new() })
    }

    /// Refuses nodes until every partition of the others imports.
    fn settle(&mut self) -> Result<Vec<Vec<usize>>> {
        let readers_of =
            |outputs: &Vec<Output<'_>>| outputs.iter().flat_map(|x| &x.readers).copied().collect();
        let readers: Vec<Vec<usize>> = self.outputs.iter().map(readers_of).collect();
        let mut accepted = HashSet::new();
        loop {
            self.refuse_at_impassable_edges()?;
            let partitions = partition(&readers, |node| self.refusals[node].is_none());
            for members in &partitions {
                if accepted.contains(members) {
                    continue;
                }
                match self.try_partition(members)? {
                    Some(refusal) => self.refuse(members, refusal)?,
                    None => drop(accepted.insert(members.clone())),
                }
            }
            if partitions.iter().all(|members| accepted.contains(members)) {
                return Ok(partitions);
            }
        }
    }

    /// Strings, sequences and the like cannot pass, so the nodes on both sides of one go together.
    fn refuse_at_impassable_edges(&mut self) -> Result<()> {
        let mut edges = Vec::new();
        for (writer, outputs) in self.outputs.iter().enumerate() {
            for output in outputs {
                if output.value.dtype()?.is_none() {
                    let name = output.value.name()?;
                    edges.extend(output.readers.iter().map(|&reader| (writer, reader, name)));
                }
            }
        }
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for &(writer, reader, name) in edges.iter().chain(edges.iter().rev()) {
                let (node, role) = match (&self.refusals[writer], &self.refusals[reader]) {
                    (None, Some(_)) => (writer, "output"),
                    (Some(_), None) => (reader, "input"),
                    _ => continue,
                };
                self.refusals[node] = Some(cannot_pass(role, name));
                has_changed = true;
            }
        }
        Ok(())
    }

    fn refuse(&mut self, members: &[usize], Refusal { node, reason }: Refusal) -> Result<()> {
        let Some(node) = node else {
            members.iter().for_each(|&member| self.refusals[member] = Some(reason.clone()));
            return Ok(());
        };
        self.refusals[node] = Some(reason);
        let op = self.nodes[node].op()?;
        let failures = self.failures_by_op.entry(op).or_default();
        *failures += 1;
        if *failures == MOST_FAILURES_OF_AN_OP {
            for (other, refusal) in self.nodes.iter().zip(&mut self.refusals) {
                if other.op()? == op {
                    refusal.get_or_insert(format!("{MOST_FAILURES_OF_AN_OP} others of its op were refused"));
                }
            }
        }
        Ok(())
    }

    /// `members` is sorted.
    fn try_partition(&self, members: &[usize]) -> Result<Option<Refusal>> {
        let refusal = |node, reason: String| Ok(Some(Refusal { node, reason }));
        let mut draft = Draft::new(self.graph)?;
        let mut exported = Vec::new();
        let mut has_work = false;
        for &node in members {
            has_work |= !FREE_OPS.contains(&self.nodes[node].op()?);
            if let Err(error) = draft.add_node(self.nodes[node]) {
                return refusal(Some(node), error.to_string());
            }
            for output in &self.outputs[node] {
                if output.is_graph_output || output.readers.iter().any(|x| members.binary_search(x).is_err())
                {
                    let name = output.value.name()?;
                    let Some(dtype) = output.value.dtype()? else {
                        return refusal(Some(node), cannot_pass("output", name));
                    };
                    draft.add_output(name);
                    exported.push((node, name, dtype));
                }
            }
        }
        if !has_work || exported.is_empty() {
            return refusal(None, "its partition would compute nothing".into());
        }

        // SAFETY: the blueprint and its models end with this function, and the graph outlives that.
        let blueprint = draft.finish(draft.weights.iter().map(|x| unsafe { Borrowed::share(x) }).collect());
        let blame = |error: &tensmith::Error| error.node().and_then(|name| draft.position_of(name));
        let model = match import_at_some_rank(&blueprint, &draft.inputs, blame) {
            Ok(model) => model,
            Err(error) => return refusal(blame(&error).map(|position| members[position]), reason_of(&error)),
        };
        for ((node, name, dtype), output) in exported.into_iter().zip(model.outputs()) {
            if output.dtype() != Some(dtype) {
                return refusal(
                    Some(node),
                    format!("ONNX Runtime takes `{name}` to be {dtype}, and tensmith `{output}`"),
                );
            }
        }
        Ok(None)
    }
}

/// The imported model, or the failure that comes latest by `position`.
fn import_at_some_rank(
    blueprint: &Blueprint,
    inputs: &[Input],
    position: impl Fn(&tensmith::Error) -> Option<usize>,
) -> tensmith::Result<tensmith::Model> {
    let import = |rank: usize| {
        let mut inputs = inputs.to_vec();
        for input in &mut inputs {
            input.ty.shape.get_or_insert_with(|| vec![Size::Unknown; rank]);
        }
        blueprint.model(&inputs)?.extend(|_| {})
    };
    let mut outcome = import(GUESSED_RANKS[0]);
    if inputs.iter().any(|input| input.ty.shape.is_none()) {
        for &rank in &GUESSED_RANKS[1..] {
            let Err(latest) = &outcome else { break };
            let next = import(rank);
            if next.as_ref().err().is_none_or(|error| position(error) > position(latest)) {
                outcome = next;
            }
        }
    }
    outcome
}

/// The cause alone: a report has the node, and the remedy is that ONNX Runtime runs it.
fn reason_of(error: &tensmith::Error) -> String {
    let message = error.to_string();
    let cause = message.lines().next().unwrap_or_default();
    if error.kind() == ErrorKind::Input {
        let needs = cause.split_once(") depends on ").map_or(cause, |(_, needs)| needs);
        return format!("it would be compiled again for each change in {needs}");
    }
    let cause = error.node().and(cause.split_once("): ")).map_or(cause, |(_, cause)| cause);
    cause.into()
}
