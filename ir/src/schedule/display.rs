//! Prints a schedule: its buffers, then one line for each step.

use std::fmt::{self, Write};

use super::{Action, BufferId, Destination, Launch, Operand, Port, Role, Schedule, Step};
use crate::dim::{Dims, write_name};
use crate::kernel::InstrKind;
use crate::{Dim, Real, SortOrder, View};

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
            Action::MatMul(call) => {
                let mut text = format!("matmul({}, {}", call.a, call.b);
                let factor = |name: &str, value: Real| {
                    if value == Real::ONE { String::new() } else { format!(", {name} = {value}") }
                };
                text += &factor("alpha", call.alpha);
                if let Some((bias, beta)) = &call.bias {
                    text += &format!(", bias = {bias}{}", factor("beta", *beta));
                }
                text + &call.activation.map_or(")".into(), |op| format!(", activation = {})", op.name()))
            }
            Action::Conv(call) => {
                let slides = &call.spec.slides;
                let strides = list(slides.iter().map(|slide| slide.stride));
                let dilations = list(slides.iter().map(|slide| slide.dilation));
                let pads = list(slides.iter().map(|slide| format!("({}, {})", slide.pad.0, slide.pad.1)));
                let (x, weights, groups) = (&call.x, &call.weights, call.spec.groups);
                format!(
                    "conv({x}, {weights}, strides = [{strides}], dilations = [{dilations}], pads = [{pads}], groups = {groups})"
                )
            }
            Action::Attention(call) => {
                let operands = list([&call.q, &call.k, &call.v].into_iter().chain(&call.mask));
                let flags = [
                    (call.spec.causal, ", causal"),
                    (call.spec.zero_nan_rows, ", zero_nan_rows"),
                    (call.spec.mask_fills, ", mask_fills"),
                ];
                let flags: String =
                    flags.iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| *flag).collect();
                format!("attention({operands}, scale = {}{flags})", call.spec.scale)
            }
            Action::ArgSort { keys, order: SortOrder::Ascending, .. } => format!("argsort({keys})"),
            Action::ArgSort { keys, .. } => format!("argsort({keys}, descending)"),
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
        let mut line = format!("{} = {what}", list(self.writes(step)));
        if let Some(Destination::Epilogue(launch)) = step.action.destination() {
            line += &format!(" then {}", self.describe_launch(launch));
        }
        if !step.ops.is_empty() {
            line += &format!("  # {}", step.ops.join(", "));
        }
        line
    }

    fn describe_launch(&self, launch: &Launch) -> String {
        let kernel = &self.kernels[launch.kernel.0];
        let is_stored =
            |position: &usize| kernel.stores.iter().any(|store| store.address.buffer == *position);
        let is_loaded = |position: &usize| {
            kernel
                .body
                .iter()
                .any(|instr| matches!(&instr.kind, InstrKind::Load(at) if at.buffer == *position))
        };
        let read = (0..launch.buffers.len())
            .filter(|position| is_loaded(position) || !is_stored(position))
            .map(|position| launch.buffers[position]);
        let serial =
            if kernel.serial.is_empty() { String::new() } else { format!(" x {}", Dims(&kernel.serial)) };
        format!("kernel{}({}) over {}{serial}", launch.kernel.0, list(read), Dims(&kernel.parallel))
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
        if *View::contiguous(&self.layout.shape).top() == self.layout {
            write!(f, "{}{}", self.buffer, Dims(&self.layout.shape))
        } else {
            write!(f, "{}{}", self.buffer, self.layout)
        }
    }
}
