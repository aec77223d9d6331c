//! Prints a kernel for people to read, with its math unexpanded.
//!
//! Parallel loops are `i0, i1, ..`, serial loops `j0, j1, ..`, buffers `b0, b1, ..`, and a value is
//! `v` with its position in the body. Constants appear where they are used.

use std::fmt::{self, Write};

use super::{Address, Affine, InstrKind, Kernel, Reg};
use tensmith_ir::Dim;

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let buffers: Vec<String> =
            self.buffers.iter().enumerate().map(|(at, dtype)| format!("b{at}: {dtype}")).collect();
        let loops: Vec<String> =
            self.extents().enumerate().map(|(at, end)| format!("{} < {end}", self.counter(at))).collect();
        let (parallel, serial) = loops.split_at(self.parallel.len());
        write!(f, "kernel({}) parallel {}", buffers.join(", "), parallel.join(", "))?;
        if !serial.is_empty() {
            write!(f, " serial {}", serial.join(", "))?;
        }
        f.write_str(" {\n")?;
        for (position, instr) in self.body.iter().enumerate() {
            if !matches!(instr.kind, InstrKind::Const(_)) {
                writeln!(f, "  v{position}: {} = {}", instr.dtype, self.expression(&instr.kind))?;
            }
        }
        for store in &self.stores {
            let order = if store.is_sorted { " sorted" } else { "" };
            let combine = store.combine.map_or("", |op| op.name());
            writeln!(f, "  {} {combine}= {}{order}", self.element(&store.address), self.value(store.value))?;
        }
        f.write_str("}")
    }
}

impl Kernel {
    fn expression(&self, kind: &InstrKind) -> String {
        let name = match kind {
            InstrKind::Const(value) => return value.to_string(),
            InstrKind::Index(affine) => return self.sum(affine, None),
            InstrKind::Load(address) => return self.element(address),
            InstrKind::Tile => return "tile".into(),
            InstrKind::CheckedIndex { index, size } => {
                return format!("checked_index({}, {size})", self.value(*index));
            }
            InstrKind::CheckedDivisor(_) => "checked_divisor",
            InstrKind::Unary(op, _) => op.name(),
            InstrKind::Binary(op, ..) => op.name(),
            InstrKind::Compare(op, ..) => op.name(),
            InstrKind::Select(..) => "select",
            InstrKind::Cast(_) => "cast",
            InstrKind::Bitcast(_) => "bitcast",
            InstrKind::Reduce(op, _) => &format!("reduce_{}", op.name()),
            InstrKind::Scan(op, _) => &format!("scan_{}", op.name()),
        };
        let operands: Vec<String> = kind.operands().into_iter().map(|operand| self.value(operand)).collect();
        format!("{name}({})", operands.join(", "))
    }

    fn value(&self, value: Reg) -> String {
        match self.body.get(value.0).map(|instr| &instr.kind) {
            Some(InstrKind::Const(constant)) => constant.to_string(),
            _ => format!("v{}", value.0),
        }
    }

    fn counter(&self, position: usize) -> String {
        position
            .checked_sub(self.parallel.len())
            .map_or(format!("i{position}"), |serial| format!("j{serial}"))
    }

    fn element(&self, address: &Address) -> String {
        format!("b{}[{}]", address.buffer, self.sum(&address.affine, address.indirect))
    }

    fn sum(&self, affine: &Affine, indirect: Option<Reg>) -> String {
        let strides = affine.strides.iter().enumerate().filter(|(_, stride)| **stride != Dim::ZERO);
        let terms = strides.map(|(position, stride)| match stride.to_string().as_str() {
            "1" => self.counter(position),
            "-1" => format!("-{}", self.counter(position)),
            sum if sum.contains(' ') => format!("({sum})*{}", self.counter(position)),
            factor => format!("{factor}*{}", self.counter(position)),
        });
        let offset = (affine.offset != Dim::ZERO).then(|| affine.offset.to_string());
        let mut text = String::new();
        for term in terms.chain(indirect.map(|index| self.value(index))).chain(offset) {
            // Writing to a string cannot fail.
            let _ = match term.strip_prefix('-') {
                _ if text.is_empty() => write!(text, "{term}"),
                Some(magnitude) => write!(text, " - {magnitude}"),
                None => write!(text, " + {term}"),
            };
        }
        if text.is_empty() { "0".into() } else { text }
    }
}
