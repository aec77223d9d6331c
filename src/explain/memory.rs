//! The bytes that a program needs, as a function of its named sizes.
//!
//! Invariant: the figures come from the same function that places a run's buffers.

use std::fmt;

use tensmith_ir::{Bindings, Symbol};

use super::Explanation;
use crate::options::signed;
use crate::{Bytes, Error, ErrorKind, Result};

/// The bytes that one instance of a program needs on one device. Inputs are the caller's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// The name of the device.
    pub device: String,
    /// Weights, as they are held for running. Instances share them.
    pub weights: u64,
    /// What lives between runs.
    pub state: u64,
    /// The intermediate values of a run.
    pub workspace: u64,
    /// The outputs of a run.
    pub outputs: u64,
    /// The most that is held while weights are converted, which is before the rest is allocated.
    pub loading: u64,
    /// The most that is held at once, while loading or while running.
    pub total: u64,
}

impl Explanation {
    /// The bytes on each device, the host first. Sizes that are not given have their typical values.
    pub fn planned_bytes(&self, dims: &[(&str, usize)]) -> Result<Vec<MemoryUse>> {
        self.memory_at(&self.bind(dims)?)
    }

    /// The largest value of `dim` at which each device stays within its limit, or `None` if there is none.
    ///
    /// `limits` are in the order of [`Explanation::planned_bytes`]; a device past their end has no limit.
    /// Other sizes are as in `dims`, or typical. The limits that the model puts on `dim` hold too.
    pub fn fit(&self, dim: &str, dims: &[(&str, usize)], limits: &[u64]) -> Result<Option<usize>> {
        let (symbol, mut sizes) = (self.symbol(dim)?, self.bind(dims)?);
        let mut fits = |size: i64| {
            let within =
                |uses: Vec<MemoryUse>| uses.iter().zip(limits).all(|(used, &limit)| used.total <= limit);
            sizes.bind(symbol, size).is_ok()
                && self.memory_at(&sizes).is_ok_and(within)
                && self.allows(&sizes)
        };
        // A check can be a lower bound too, so the search starts from the least power of two that passes.
        let starts = (0..48).map(|power| symbol.least().saturating_add(1 << power).min(symbol.greatest()));
        let Some(mut low) = starts.chain([symbol.least()]).find(|&size| fits(size)) else { return Ok(None) };
        let mut high = symbol.greatest();
        while low < high {
            let middle = high - (high - low) / 2;
            if fits(middle) { low = middle } else { high = middle - 1 }
        }
        Ok(usize::try_from(low).ok())
    }

    pub(super) fn memory_at(&self, sizes: &Bindings) -> Result<Vec<MemoryUse>> {
        let footprints =
            self.plan.memory.footprint(sizes).map_err(|cause| Error::new(ErrorKind::OutOfMemory, cause))?;
        let uses = footprints.iter().zip(&self.plan.schedule.targets).map(|(bytes, target)| MemoryUse {
            device: target.name.clone(),
            weights: bytes.weights,
            state: bytes.state,
            workspace: bytes.workspace,
            outputs: bytes.outputs,
            loading: bytes.preparation,
            total: bytes.total(),
        });
        Ok(uses.collect())
    }

    fn allows(&self, sizes: &Bindings) -> bool {
        let bounds =
            self.plan.schedule.checks.iter().filter(|check| check.relation == tensmith_ir::Relation::AtMost);
        bounds.filter(|check| check.is_bound_by(sizes)).all(|check| check.test(sizes).is_ok())
    }

    fn bind(&self, dims: &[(&str, usize)]) -> Result<Bindings> {
        let mut sizes = self.plan.typical.clone();
        for &(name, size) in dims {
            sizes.bind(self.symbol(name)?, signed(size))?;
        }
        Ok(sizes)
    }

    fn symbol(&self, name: &str) -> Result<Symbol> {
        let symbols = || self.plan.typical.iter().map(|(symbol, _)| symbol);
        let found = symbols().find(|symbol| symbol.name() == name);
        found.ok_or_else(|| Error::unknown("dim", name, symbols().map(Symbol::name)))
    }
}

impl fmt::Display for MemoryUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", Bytes(self.total), self.device)?;
        let parts = [
            ("weights", self.weights),
            ("state", self.state),
            ("workspace", self.workspace),
            ("outputs", self.outputs),
        ];
        let parts: Vec<String> = parts
            .iter()
            .filter(|(_, bytes)| *bytes > 0)
            .map(|&(part, bytes)| format!("{part} {}", Bytes(bytes)))
            .collect();
        if parts.is_empty() { Ok(()) } else { write!(f, " ({})", parts.join(", ")) }
    }
}
