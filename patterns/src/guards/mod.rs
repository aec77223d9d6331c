//! Guards: named conditions that pass, or refuse with the reason.
//!
//! Invariant: a guard passes only on what is proved. What is unknown refuses.

mod builtin;
mod classes;
mod facts;
mod moderate;

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

pub(crate) use builtin::builtin;
pub use facts::{Facts, User};
use tensmith_ir::registry::Datum;
use tensmith_ir::{DeviceKind, GpuKind, Refusal};

use crate::Binding;

/// What guards know of the compilation.
#[derive(Clone, Copy, Debug)]
pub struct Setting<'a> {
    /// The name of the device.
    pub device: &'a str,
    /// Its class.
    pub kind: DeviceKind,
    /// Whether a half-precision bias may leave its product.
    pub unfuse_half: bool,
}

impl Setting<'static> {
    /// The host's processor.
    pub const CPU: Self = Setting { device: "cpu", kind: DeviceKind::Cpu, unfuse_half: false };
    /// The soft GPU, standing in for an NVIDIA one.
    pub const SOFT: Self = Setting { device: "soft", kind: DeviceKind::Gpu(GpuKind::Cuda), ..Setting::CPU };
    /// The soft GPU, standing in for an Intel one.
    pub const SOFT_XPU: Self =
        Setting { device: "soft:xpu", kind: DeviceKind::Gpu(GpuKind::Xpu), ..Setting::CPU };
}

/// The kind of one argument of a guard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Parameter {
    /// A tensor that the pattern bound, read with [`Arguments::value`].
    Value,
    /// A number, an attribute or a dim, read with [`Arguments::number`].
    Number,
    /// Any other attribute that the pattern bound, such as an op or a list, read with [`Arguments::attribute`].
    Attribute,
}

/// The arguments of one use of a guard.
pub struct Arguments<'a> {
    pub(crate) setting: Setting<'a>,
    pub(crate) forms: &'a crate::Forms<'a>,
    /// Each with its spelling in the rule.
    pub(crate) given: &'a [(&'a str, Binding)],
    pub(crate) is_unknown: Cell<bool>,
}

impl<'a> Arguments<'a> {
    /// Whether the program is being compiled for a GPU, real or soft.
    pub fn on_gpu(&self) -> bool {
        self.setting.kind != DeviceKind::Cpu
    }

    /// The name of the device, such as `cpu` or `soft:xpu`.
    pub fn device(&self) -> &'a str {
        self.setting.device
    }

    /// What is known of the tensor at `position`.
    pub fn value(&self, position: usize) -> Result<Facts<'a>, Refusal> {
        match self.argument(position)? {
            (name, Binding::Value(class)) => Ok(Facts { name, class: *class, forms: self.forms }),
            (name, _) => Err(Refusal::new(format!("`{name}` is not a tensor"))),
        }
    }

    /// The number at `position`. A symbolic dim refuses.
    pub fn number(&self, position: usize) -> Result<f64, Refusal> {
        let (name, binding) = self.argument(position)?;
        let number = if let Binding::Datum(datum) = binding { datum.as_real() } else { None };
        number.ok_or_else(|| self.unknown(format!("`{name}` is not a known number")))
    }

    /// The attribute at `position`.
    pub fn attribute(&self, position: usize) -> Result<&'a Datum, Refusal> {
        match self.argument(position)? {
            (_, Binding::Datum(datum)) => Ok(datum),
            (name, _) => Err(Refusal::new(format!("`{name}` is not an attribute"))),
        }
    }

    /// A refusal that says "cannot tell" and not "no", so that `not` of the guard refuses as well.
    pub fn unknown(&self, reason: impl Into<String>) -> Refusal {
        self.is_unknown.set(true);
        Refusal::new(reason)
    }

    fn argument(&self, position: usize) -> Result<&'a (&'a str, Binding), Refusal> {
        self.given.get(position).ok_or_else(|| Refusal::new(format!("the guard has no argument {position}")))
    }
}

type Test = dyn Fn(&Arguments<'_>) -> Result<(), Refusal> + Send + Sync;

/// A named condition that a rule's `when` can use.
#[derive(Clone)]
pub struct Guard {
    name: Arc<str>,
    parameters: Arc<[Parameter]>,
    about: &'static str,
    pub(crate) test: Arc<Test>,
}

impl Guard {
    pub(crate) fn new(name: &str, parameters: &[Parameter], about: &'static str, test: Arc<Test>) -> Guard {
        Guard { name: name.into(), parameters: parameters.into(), about, test }
    }

    /// The name in rules.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The kinds of its arguments.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// How it is called, such as `is_normal(number, tensor)`.
    pub fn signature(&self) -> String {
        let kinds: Vec<_> = self
            .parameters
            .iter()
            .map(|parameter| match parameter {
                Parameter::Value => "tensor",
                Parameter::Number => "number",
                Parameter::Attribute => "attribute",
            })
            .collect();
        if kinds.is_empty() { self.name.to_string() } else { format!("{}({})", self.name, kinds.join(", ")) }
    }

    /// When a built-in guard passes.
    pub fn about(&self) -> &str {
        self.about
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
