//! What rules and their guards know of where and how a program is to run, and how they say no.

use std::fmt;

/// A family of GPUs. Some guards tell them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum GpuKind {
    Cuda,
    Xpu,
}

/// The class of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DeviceKind {
    Cpu,
    Gpu(GpuKind),
}

/// What a transformation may do to the numbers. Each class allows the ones before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Numerics {
    /// The interpreter gives the same bits before and after.
    Exact,
    /// The same real function, rounded differently.
    #[default]
    Reassociate,
    /// As `Reassociate`, assuming that no value is NaN or infinite.
    Finite,
    /// Another function, within a stated bound.
    Approximate,
}

impl Numerics {
    /// Every class, strictest first.
    pub const ALL: &[Numerics] = &[Self::Exact, Self::Reassociate, Self::Finite, Self::Approximate];

    /// The name in rules and on the command line.
    pub fn name(self) -> &'static str {
        ["exact", "reassociate", "finite", "approximate"][self as usize]
    }

    /// The class with this name.
    pub fn from_name(name: &str) -> Option<Numerics> {
        Self::ALL.iter().copied().find(|class| class.name() == name)
    }
}

impl fmt::Display for Numerics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Why a guard or a device said no.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);

impl Refusal {
    /// A refusal whose reason completes "refused because ...", with the values that were seen.
    pub fn new(reason: impl Into<String>) -> Refusal {
        Refusal(reason.into())
    }
}
