//! Finds the nodes that some values need, in an order in which they can run.
//!
//! Invariant: nodes keep the model's order where it is valid. Nothing recurses over graph depth.

use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Result;
use crate::ImportError;
use crate::proto::{GraphProto, NodeProto};

/// The nodes to import, and every name that they or the caller read.
pub struct ImportOrder<'m> {
    pub nodes: Vec<&'m NodeProto>,
    pub read: FxHashSet<&'m str>,
}

pub fn plan<'m>(nodes: &'m [NodeProto], wanted: &[&'m str]) -> Result<ImportOrder<'m>> {
    let mut producers = FxHashMap::default();
    for (position, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            if producers.insert(name.as_str(), position).is_some() {
                return Err(ImportError::Graph(format!(
                    "two nodes compute `{name}`; one is `{}`",
                    node.label()
                )));
            }
        }
    }

    let mut needs: Vec<Option<Vec<usize>>> = vec![None; nodes.len()];
    let mut read: FxHashSet<&str> = wanted.iter().copied().collect();
    let mut pending: Vec<usize> = wanted.iter().filter_map(|name| producers.get(name).copied()).collect();
    while let Some(position) = pending.pop() {
        if needs[position].is_none() {
            let names = reads(&nodes[position]).inspect(|name| read.extend([*name]));
            let sources: Vec<usize> = names.filter_map(|name| producers.get(name).copied()).collect();
            pending.extend(&sources);
            needs[position] = Some(sources);
        }
    }

    let (mut entered, mut placed) = (vec![false; nodes.len()], vec![false; nodes.len()]);
    let mut order = Vec::new();
    pending.extend((0..nodes.len()).rev().filter(|&position| needs[position].is_some()));
    while let Some(&position) = pending.last() {
        entered[position] = true;
        match needs[position].as_mut().and_then(Vec::pop) {
            Some(source) if placed[source] => {}
            Some(source) if entered[source] => {
                let node = nodes[source].label();
                return Err(ImportError::Graph(format!(
                    "the graph has a cycle: node `{node}` needs its own output"
                )));
            }
            Some(source) => pending.push(source),
            None => {
                pending.pop();
                if !std::mem::replace(&mut placed[position], true) {
                    order.push(&nodes[position]);
                }
            }
        }
    }
    Ok(ImportOrder { nodes: order, read })
}

fn reads(node: &NodeProto) -> impl Iterator<Item = &str> {
    let inputs = node.input.iter().map(String::as_str).filter(|name| !name.is_empty());
    inputs.chain(node.subgraphs().flat_map(free_names))
}

/// The names that a subgraph reads from the graphs around it. The parser limits how deeply these nest.
pub fn free_names(graph: &GraphProto) -> IndexSet<&str> {
    let mut own: FxHashSet<&str> = graph.stored_names().collect();
    own.extend(graph.input.iter().map(|input| input.name.as_str()));
    own.extend(graph.node.iter().flat_map(|node| &node.output).map(String::as_str));
    graph.node.iter().flat_map(reads).chain(graph.output_names()).filter(|name| !own.contains(name)).collect()
}
