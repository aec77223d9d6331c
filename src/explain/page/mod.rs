//! An explanation as one self-contained web page.
//!
//! Invariant: all text from the model travels as JSON, which the page's script only ever puts into text
//! nodes, so a node's name cannot become markup.

mod fold;

use std::path::Path;

use fold::{Row, folded};
use serde_json::{Value, json};
use tensmith_ir::{Graph, Op};

use super::listing::worth_reading;
use super::{Explanation, label, names};
use crate::files::write_by_rename;
use crate::{Bytes, Result};

const TEMPLATE: &str = include_str!("page.html");
const SCRIPT: &str = include_str!("page.js");

/// More buffers than this would be thinner than a pixel.
const MAX_BUFFERS_DRAWN: usize = 5000;

impl Explanation {
    /// A page that needs no other file: the graph before and after, each kernel's time, nodes, rules and code,
    /// the refusals, and the memory plan. Repeated layers are drawn once.
    pub fn to_html(&self) -> String {
        let plan = &self.plan;
        let uses = self.memory_at(&plan.typical).unwrap_or_default();
        let measured = self.measured.as_ref().map(|times| times.iter().map(|time| time.as_secs_f64() * 1e3));
        let firings = self.firings().into_iter().map(|same| {
            json!([*same.first().rule, same.count(), same.outcome(), same.first().nodes.first()])
        });
        let data = json!({
            "measured_ms": measured.map(Value::from_iter),
            "firings": Value::from_iter(firings),
            "report": self.json(),
            "nodes": [plan.source.len(), plan.optimized.len()],
            "before": folded(graph_rows(&plan.source)),
            "after": folded(self.step_rows()),
            "code": plan.schedule.kernels.iter().map(ToString::to_string).collect::<Vec<_>>(),
            "memory": uses.iter().map(ToString::to_string).collect::<Vec<_>>(),
            "arenas": self.arenas(),
        });
        // With no `<` in it, the JSON can neither end its element nor open a comment.
        let data = data.to_string().replace('<', "\\u003c");
        TEMPLATE.replacen("/* script */", SCRIPT, 1).replacen("/* data */", &data, 1)
    }

    /// Writes [the page](Explanation::to_html) to a file, which appears whole or not at all.
    pub fn save_html(&self, path: impl AsRef<Path>) -> Result<()> {
        write_by_rename(path.as_ref(), |out| Ok(std::io::Write::write_all(out, self.to_html().as_bytes())?))
    }

    fn step_rows(&self) -> Vec<Row> {
        let schedule = &self.plan.schedule;
        // The pieces of a concat are written by a step each.
        let mut writers = vec![Vec::new(); schedule.buffers.len()];
        let row = |(position, step)| {
            let reads = schedule.reads(step).iter().flat_map(|buffer| writers[buffer.0].clone()).collect();
            schedule.writes(step).iter().for_each(|buffer| writers[buffer.0].push(position));
            let code: Vec<usize> = worth_reading(schedule, step).iter().map(|(kernel, _)| kernel.0).collect();
            Row { label: label(schedule, step), reads, details: json!({ "step": position, "code": code }) }
        };
        schedule.steps.iter().enumerate().map(row).collect()
    }

    /// Each workspace buffer's life and place, at the typical sizes.
    fn arenas(&self) -> Vec<Value> {
        let (schedule, sizes) = (&self.plan.schedule, &self.plan.typical);
        let lives = schedule.lives(&schedule.steps);
        let describe = |arena: &tensmith_schedule::Arena| {
            let mut buffers = Vec::new();
            let total = arena.place(sizes, |slot, offset| {
                for id in &slot.buffers {
                    let bytes = sizes.eval_size(schedule.buffers[id.0].size_bytes()).unwrap_or(0) as u64;
                    let name = format!("{id}: {}", Bytes(bytes));
                    buffers
                        .push(json!({ "name": name, "life": lives[id.0], "offset": offset, "bytes": bytes }));
                }
            });
            buffers.truncate(MAX_BUFFERS_DRAWN);
            let total = total.ok().filter(|&total| total > 0)?;
            let title = format!("Workspace on {}: {}", schedule.targets[arena.device.0].name, Bytes(total));
            Some(json!({ "title": title, "bytes": total, "buffers": buffers }))
        };
        self.plan.memory.arenas.iter().filter_map(describe).collect()
    }
}

/// The nodes that do work in a run. An edge passes through views, and constants have none.
fn graph_rows(graph: &Graph) -> Vec<Row> {
    let (constant, mut rows, mut row_of) = (graph.constant_values(), Vec::new(), Vec::new());
    for (value, node) in graph.nodes() {
        let reads: Vec<usize> = node.operands.iter().filter_map(|operand| row_of[operand.0]).collect();
        if constant[value.0] || matches!(node.op, Op::View(_)) {
            row_of.push(reads.first().copied());
        } else {
            row_of.push(Some(rows.len()));
            let label = format!("{} {}", node.op.name(), node.ty);
            rows.push(Row { label, reads, details: json!({ "nodes": names(&node.origins) }) });
        }
    }
    rows
}
