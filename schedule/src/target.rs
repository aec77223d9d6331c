//! A device as the optimizer knows it. Nothing here probes the host.

use std::sync::Arc;

use tensmith_ir::{DType, DeviceKind, Op, Refusal, Type};

use crate::Backend;

/// A device to compile for.
#[derive(Clone, Debug)]
pub struct Target {
    /// The name in reports, such as `cpu` or `soft:xpu`.
    pub name: String,
    /// The class that guards see.
    pub kind: DeviceKind,
    /// What it can do, and what that costs.
    pub backend: Arc<dyn Backend>,
    /// Whether its products may be given an operand in a narrower encoding than the graph's dtype.
    pub expands_on_load: bool,
    /// The [names](Op::name) of the ops that it cannot run.
    pub lacks_ops: Vec<String>,
    /// The dtypes that it cannot compute on.
    pub lacks_dtypes: Vec<DType>,
}

impl Target {
    /// A device that lacks nothing.
    pub fn new(name: &str, kind: DeviceKind, backend: impl Backend + 'static) -> Target {
        Target {
            name: name.into(),
            kind,
            backend: Arc::new(backend),
            expands_on_load: true,
            lacks_ops: Vec::new(),
            lacks_dtypes: Vec::new(),
        }
    }

    /// Whether this is a GPU, real or soft.
    pub fn is_gpu(&self) -> bool {
        self.kind != DeviceKind::Cpu
    }

    /// Whether the device can run `op`, whole or decomposed.
    pub fn supports(&self, op: &Op, operands: &[&Type], result: &Type) -> Result<(), Refusal> {
        if self.lacks_ops.iter().any(|name| name == op.name()) {
            return Err(Refusal::new(format!("{} has no `{}`", self.name, op.name())));
        }
        match operands.iter().chain([&result]).find(|ty| self.lacks_dtypes.contains(&ty.dtype)) {
            Some(ty) => Err(Refusal::new(format!("{} cannot compute on {}", self.name, ty.dtype))),
            None => Ok(()),
        }
    }
}
