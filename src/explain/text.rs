//! An explanation as text. Whatever repeats, as layers do, is written once with a count.

use std::fmt::{self, Write};

use tensmith_ir::Origins;
use tensmith_ir::dim::Dims;
use tensmith_schedule::{Action, Kind, Product, Step};

use super::{Explanation, grouped};
use crate::counted;
use crate::model::signature;

/// The most lines that a summary gives to kernels.
const SUMMARY_LINES: usize = 6;
/// Where a list goes on to another line.
const LINE_WIDTH: usize = 100;
/// The most inputs or outputs that a report shows.
const VALUES_SHOWN: usize = 8;

impl Explanation {
    /// A few lines: the rules that were kept, and the kernels that came out.
    pub fn summary(&self) -> String {
        let schedule = &self.plan.schedule;
        let kept: Vec<String> =
            self.kept().iter().map(|(rule, &count)| format!("{rule}{}", times(count))).collect();
        let none = if self.fired().is_empty() { "none fired" } else { "none was kept" };
        let mut text = listed("rules", if kept.is_empty() { vec![none.into()] } else { kept });

        let destination = |step: &Step| match step.action {
            Action::Copy { to, .. } => Some(&schedule.targets[schedule.buffers[to.0].device.0].name),
            _ => None,
        };
        let work: Vec<&Step> = schedule.steps.iter().filter(|step| destination(step).is_none()).collect();
        if work.len() > SUMMARY_LINES {
            let kinds = grouped(&work, |step| step.action.kind());
            let kinds: Vec<String> =
                kinds.iter().map(|(kind, same)| format!("{kind}{}", times(same.len()))).collect();
            text += &format!("kernels  {}: {}\n", counted(work.len(), "launch"), kinds.join(", "));
        } else {
            for (step, title) in work.iter().zip(["kernels"].into_iter().chain(std::iter::repeat(""))) {
                text += &format!("{title:8} {}\n", self.label(step));
            }
        }
        let copies = grouped(schedule.steps.iter().filter_map(destination), |&device| device);
        text + &listed(
            "copies",
            copies.iter().map(|(device, same)| format!("{} to {device}", same.len())).collect(),
        )
    }

    fn label(&self, step: &Step) -> String {
        label(&self.plan.schedule, step)
    }

    fn write_steps(&self, f: &mut dyn Write, title: &str, steps: &[Step]) -> fmt::Result {
        let groups = grouped(steps, |step| self.label(step));
        let lines = groups.iter().map(|(label, same)| {
            format!("{label}{}\n      from {}", times(same.len()), origins(&same[0].origins))
        });
        section(f, &format!("{title}: {}", counted(steps.len(), "launch")), lines)
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plan = &self.plan;
        let nodes = counted(plan.source.len(), "node");
        writeln!(f, "The graph has {nodes}, and {} after rewriting.", plan.optimized.len())?;
        let (inputs, outputs) = signature(&plan.source);
        for (title, values) in [("Inputs", inputs), ("Outputs", outputs)] {
            section(f, title, at_most(VALUES_SHOWN, values.iter().map(ToString::to_string).collect()))?;
        }
        self.write_rules(f)?;
        self.write_steps(f, "Once, on the weights", &plan.schedule.prepare)?;
        self.write_steps(f, "Each run", &plan.schedule.steps)?;
        let sizes = plan.typical.to_string();
        let title = if sizes.is_empty() { "Memory".into() } else { format!("Memory at {sizes}") };
        match self.memory_at(&plan.typical) {
            Ok(uses) => section(f, &title, uses.iter().map(ToString::to_string))?,
            Err(error) => section(f, &title, [error.to_string()].into_iter())?,
        }
        section(f, "Notes", plan.notes.iter().cloned())
    }
}

/// What a step does, with no buffer named, so that the steps of repeated layers read the same.
pub(crate) fn label(schedule: &tensmith_schedule::Schedule, step: &Step) -> String {
    let shape = match &step.action {
        Action::Kernel(launch) => {
            Dims(&schedule.kernels[launch.kernel.0].extents().collect::<Vec<_>>()).to_string()
        }
        Action::Contraction(contraction) => operand_shapes(&contraction.product),
        Action::Copy { from, to } => {
            let (from, to) = (&schedule.buffers[from.0], &schedule.buffers[to.0]);
            let name = |buffer: &tensmith_schedule::Buffer| &schedule.targets[buffer.device.0].name;
            return format!("copy {}[{}] from {} to {}", from.dtype, from.len, name(from), name(to));
        }
        _ => String::new(),
    };
    let device = &schedule.targets[step.device.0].name;
    let ops = if step.ops.is_empty() { "copy".into() } else { step.ops.join(", ") };
    let methods = step.action.contraction().map(|step| format!(" (by {})", step.describe_methods()));
    format!("{} {shape} on {device}: {ops}{}", step.action.kind(), methods.unwrap_or_default())
}

fn operand_shapes(product: &Product) -> String {
    let left = Dims(&product.left.layout.shape);
    let mut right = product.right.shape();
    match product.kind {
        Kind::Matmul => {
            let last = right.len() - 1;
            right.swap(last - 1, last);
            format!("{left} @ {}", Dims(&right))
        }
        Kind::Convolution(_) => format!("{left} * {}", Dims(&right)),
        Kind::Attention(_) => format!("{left}, keys {}", Dims(&right)),
    }
}

pub(super) fn section(f: &mut dyn Write, title: &str, lines: impl Iterator<Item = String>) -> fmt::Result {
    let mut lines = lines.peekable();
    if lines.peek().is_some() {
        writeln!(f, "\n{title}")?;
    }
    lines.try_for_each(|line| writeln!(f, "  {line}"))
}

/// A line of a summary, or several if the items are many, or none.
fn listed(title: &str, items: Vec<String>) -> String {
    let mut lines: Vec<String> = Vec::new();
    for item in items {
        match lines.last_mut() {
            None => lines.push(format!("{title:8} {item}")),
            Some(line) if line.chars().count() + item.chars().count() < LINE_WIDTH => {
                *line += &format!(", {item}")
            }
            Some(line) => {
                line.push(',');
                lines.push(format!("{:8} {item}", ""));
            }
        }
    }
    lines.iter().flat_map(|line| [line, "\n"]).collect()
}

pub(super) fn at_most(shown: usize, lines: Vec<String>) -> impl Iterator<Item = String> {
    let rest =
        (lines.len() > shown).then(|| format!("and {} more, which the JSON lists", lines.len() - shown));
    lines.into_iter().take(shown).chain(rest)
}

pub(super) fn times(count: usize) -> String {
    if count == 1 { String::new() } else { format!(" ×{count}") }
}

pub(crate) fn origins(origins: &Origins) -> String {
    places(origins.names().iter().map(|name| &**name))
}

/// The first few distinct nodes, and how many more there are.
pub(super) fn places<'a>(nodes: impl Iterator<Item = &'a str>) -> String {
    const SHOWN: usize = 3;
    let nodes: indexmap::IndexSet<&str> = nodes.collect();
    let shown: Vec<String> = nodes.iter().take(SHOWN).map(|node| format!("`{node}`")).collect();
    match nodes.len() {
        0 => "no node".into(),
        1..=SHOWN => shown.join(", "),
        count => format!("{} and {} more", shown.join(", "), count - SHOWN),
    }
}
