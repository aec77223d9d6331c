//! Prints a schedule: its buffers, then one line for each step.

use std::fmt::{self, Write};

use tensmith_ir::dim::{Dims, write_name};
use tensmith_ir::{Dim, Layer, NanRows, Real, SortOrder, View};

use crate::{
    Action, Attention, BufferId, Contraction, Encoding, KeyBound, Kind, Launch, Levels, Load, Operand, Port,
    Product, Role, Schedule, Step, Weighting, Windows,
};

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "buffers:")?;
        for (position, buffer) in self.buffers.iter().enumerate() {
            write!(
                f,
                "  {}: {}[{}] on {}, ",
                BufferId(position),
                buffer.dtype,
                buffer.len,
                self.targets[buffer.device.0].name
            )?;
            let mut named = |role: &str, name: &str| write!(f, "{role} ").and_then(|()| write_name(f, name));
            match &buffer.role {
                Role::Input(input) => named("input", &self.inputs[*input].0.name),
                Role::State(input) => named("state", &self.inputs[*input].0.name),
                Role::Output(output) => named("output", &self.outputs[*output].name),
                Role::Weight(constant) if constant.is_literal() => write!(f, "literal {constant:?}"),
                Role::Weight(constant) => named("weight", constant.name()),
                Role::Prepared => f.write_str("prepared"),
                Role::Workspace => f.write_str("workspace"),
            }?;
            writeln!(f)?;
        }
        if !self.checks.is_empty() {
            writeln!(f, "checks:")?;
            self.checks.iter().try_for_each(|check| writeln!(f, "  {check}"))?;
        }
        for (title, steps) in [("prepare", &self.prepare), ("steps", &self.steps)] {
            if !steps.is_empty() {
                writeln!(f, "{title}:")?;
            }
            for step in steps {
                writeln!(f, "  {}: {}", self.targets[step.device.0].name, self.describe(step))?;
                let titles: &[&str] =
                    if matches!(step.action, Action::If(_)) { &["then", "else"] } else { &["body"] };
                for (title, nested) in titles.iter().zip(step.action.nested()) {
                    writeln!(f, "    {title}:")?;
                    nested.to_string().lines().try_for_each(|line| writeln!(f, "      {line}"))?;
                }
            }
        }
        Ok(())
    }
}

impl Schedule {
    /// One line that says what `step` writes, and from what.
    pub fn describe(&self, step: &Step) -> String {
        let ports = |ports: &[Port]| {
            list(ports.iter().map(|port| format!("{}{}", port.buffer, Dims(&port.ty.shape))))
        };
        let what = match &step.action {
            Action::Kernel(launch) => self.describe_launch(launch),
            Action::Contraction(contraction) => self.describe_contraction(contraction),
            Action::ArgSort { keys, order, count, .. } => {
                let direction = if *order == SortOrder::Descending { ", descending" } else { "" };
                let is_whole = keys.layout.shape.last() == Some(count);
                let part = if is_whole { String::new() } else { format!(", first {count}") };
                format!("argsort({keys}{direction}{part})")
            }
            Action::Suppress(call) => {
                format!("suppress({})", list(call.inputs.iter().map(Operand::to_string)))
            }
            Action::Copy { from, .. } => format!("copy({from})"),
            Action::BindDim { symbol, value } => {
                return format!("{} = bind_dim({value})", Dim::from(*symbol));
            }
            Action::If(call) => format!("if({}; {})", call.condition, ports(&call.captured)),
            Action::Loop(call) => {
                format!(
                    "loop({}, {}; {}; {})",
                    call.trip_count,
                    call.condition,
                    ports(&call.carried),
                    ports(&call.captured)
                )
            }
        };
        let mut line = format!("{} = {what}", list(self.results(step)));
        if !step.ops.is_empty() {
            line += &format!("  # {}", step.ops.join(", "));
        }
        line
    }

    fn describe_contraction(&self, contraction: &Contraction) -> String {
        let Contraction { product, epilogue, .. } = contraction;
        let mut arguments = operands(product);
        match &product.kind {
            Kind::Matmul => {}
            Kind::Convolution(windows) => arguments.push(windows.to_string()),
            Kind::Attention(attention) => arguments.extend(self.attributes(attention)),
        }
        let mut call =
            format!("{}({}) by {}", product.name(), list(arguments), contraction.describe_methods());
        if !contraction.rivals.is_empty() {
            call += &format!(" or a faster of {}", contraction.rivals.len());
        }
        let stored = contraction.plain_store(&self.kernels[epilogue.kernel.0]);
        if stored.is_some_and(|stored| is_row_major(&stored.layout)) {
            return call;
        }
        format!("{call} then {}", self.describe_launch(epilogue))
    }

    fn attributes(&self, attention: &Attention) -> Vec<String> {
        let bound = |name: &str, bound: &KeyBound| match bound {
            KeyBound::Open => None,
            KeyBound::Diagonal(offset) => Some(format!("{name} = query + {offset}")),
            KeyBound::Stored(operand) => Some(format!("{name} = {operand}")),
        };
        let attributes = [
            (attention.scale != Real::ONE).then(|| format!("scale = {}", attention.scale)),
            attention.score.as_ref().map(|score| format!("score = {}", self.describe_launch(score))),
            bound("first_key", &attention.first_key),
            bound("end_key", &attention.end_key),
            attention.gate.as_ref().map(|gate| format!("gate_offsets = {}", gate.offsets)),
            match attention.weighting {
                Weighting::Softmax => None,
                Weighting::Exponential => Some("exponential".into()),
                Weighting::LogTotal => Some("log_total".into()),
            },
            match attention.nan_rows {
                NanRows::Keep => None,
                NanRows::ZeroIfHidden => Some("zero_hidden_rows".into()),
                NanRows::Zero => Some("zero_nan_rows".into()),
            },
        ];
        attributes.into_iter().flatten().collect()
    }

    fn describe_launch(&self, launch: &Launch) -> String {
        let kernel = &self.kernels[launch.kernel.0];
        let is_stored =
            |position: &usize| kernel.stores.iter().any(|store| store.address.buffer == *position);
        let is_loaded = |position: &usize| kernel.loads().any(|address| address.buffer == *position);
        let read = (0..launch.buffers.len())
            .filter(|position| is_loaded(position) || !is_stored(position))
            .map(|position| launch.buffers[position]);
        let serial =
            if kernel.serial.is_empty() { String::new() } else { format!(" x {}", Dims(&kernel.serial)) };
        format!("kernel{}({}) over {}{serial}", launch.kernel.0, list(read), Dims(&kernel.parallel))
    }
}

impl Contraction {
    /// The methods with their guards, in the order in which a run tries them.
    pub fn describe_methods(&self) -> String {
        self.methods.iter().map(ToString::to_string).collect::<Vec<_>>().join(", else ")
    }
}

/// A matmul's right operand is written as the text form has it, with a column for each of the result's.
fn operands(product: &Product) -> Vec<String> {
    let mut loads: Vec<Load> = product.loads().cloned().collect();
    if let (Kind::Matmul, Layer { shape, strides, .. }) = (&product.kind, &mut loads[1].layout) {
        let last = shape.len() - 1;
        shape.swap(last - 1, last);
        strides.swap(last - 1, last);
    }
    loads.iter().map(ToString::to_string).collect()
}

fn is_row_major(layout: &Layer) -> bool {
    View::contiguous(&layout.shape).top() == layout
}

impl fmt::Display for Windows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let strides = list(self.slides.iter().map(|slide| slide.stride));
        let dilations = list(self.slides.iter().map(|slide| slide.dilation));
        let pads = list(self.slides.iter().map(|slide| format!("({}, {})", slide.pad.0, slide.pad.1)));
        let groups = self.groups;
        write!(f, "strides = [{strides}], dilations = [{dilations}], pads = [{pads}], groups = {groups}")
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.operand())?;
        if !matches!(self.encoding, Encoding::Plain(_)) {
            write!(f, " in {}", self.encoding.name())?;
        }
        let Some(scaling) = &self.scaling else { return Ok(()) };
        match &scaling.levels {
            Levels::Zero(0) => {}
            Levels::Zero(zero) => write!(f, " less {zero}")?,
            Levels::Zeros(zeros) => write!(f, " less {zeros}")?,
            Levels::Table(_) => f.write_str(" through a table")?,
        }
        write!(f, " times {}", scaling.scales)
    }
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for BufferId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('b').and_then(|()| self.0.fmt(f))
    }
}

/// The strides are left out where they are row-major.
impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if is_row_major(&self.layout) {
            write!(f, "{}{}", self.buffer, Dims(&self.layout.shape))
        } else {
            write!(f, "{}{}", self.buffer, self.layout)
        }
    }
}
