//! Looks over a model's ops before anything is built, so that one error can list all the unsupported ones.

use indexmap::IndexMap;
use rustc_hash::FxHashSet;

use super::order::plan;
use super::scope::opset_of;
use super::{Context, Result};
use crate::proto::canonical_domain;
use crate::{ImportError, UnsupportedOp, ops};

/// What the nodes that some values need have among them.
pub struct Survey {
    pub has_random_ops: bool,
}

pub fn survey(context: &Context<'_>, wanted: &[&str]) -> Result<Survey> {
    let mut has_random_ops = false;
    let model = context.model;
    let mut pending = vec![(&model.graph.node, wanted.to_vec(), &model.proto.opset_import)];
    let mut entered = FxHashSet::default();
    let mut unsupported: IndexMap<String, UnsupportedOp> = IndexMap::new();
    while let Some((nodes, wanted, opsets)) = pending.pop() {
        for node in plan(nodes, &wanted)?.nodes {
            pending.extend(node.subgraphs().map(|graph| (&graph.node, graph.output_names(), opsets)));
            if let Some(function) = context.function(node) {
                if entered.insert(std::ptr::from_ref(function)) {
                    let outputs = function.output.iter().map(String::as_str).collect();
                    pending.push((&function.node, outputs, &function.opset_import));
                }
                continue;
            }
            has_random_ops |= ops::find(node).is_some_and(|row| row.draws);
            let opset = opset_of(node, opsets, model);
            let name = match (ops::find(node), canonical_domain(&node.domain)) {
                (Some(row), _) if row.since <= opset => continue,
                (Some(row), _) => format!("{} in opset {opset} (supported from {})", node.op_type, row.since),
                (None, "") => node.op_type.clone(),
                (None, domain) => format!("{domain}.{}", node.op_type),
            };
            let first = UnsupportedOp { op: name.clone(), count: 0, node: node.label().into() };
            unsupported.entry(name).or_insert(first).count += 1;
        }
    }
    if unsupported.is_empty() {
        Ok(Survey { has_random_ops })
    } else {
        Err(ImportError::Unsupported(unsupported.into_values().collect()))
    }
}
