//! Looks for unsupported ops before anything is built, so that one error can list them all.

use indexmap::IndexMap;
use rustc_hash::FxHashSet;

use super::order::plan;
use super::scope::opset_of;
use super::{Context, Result};
use crate::proto::canonical_domain;
use crate::{ImportError, UnsupportedOp, ops};

pub fn check_support(context: &Context<'_>, wanted: &[&str]) -> Result<()> {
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
        Ok(())
    } else {
        Err(ImportError::Unsupported(unsupported.into_values().collect()))
    }
}
