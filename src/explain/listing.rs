//! What each stage made of a model, as text.
//!
//! Invariant: a kernel's listing holds no number and no name from the graph around it, so a change
//! elsewhere in the model leaves it as it is.

use std::fmt;
use std::str::FromStr;

use tensmith_codegen::Isa;
use tensmith_ir::text::{self, Detail};
use tensmith_schedule::{Kernel, KernelId, Schedule, Step};

use super::Explanation;
use crate::{Error, ErrorKind, Result};

/// A stage to print.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Listing {
    /// The graph as it was given, in the text form.
    Ir,
    /// The graph after rewriting. Work on weights alone has the comment `once`.
    Optimized,
    /// The buffers and the steps.
    Schedule,
    /// Each distinct fused kernel in a short form, with its math unexpanded. One that only prepares weights
    /// is marked `once`.
    Kernels,
    /// Their Cranelift IR.
    Clif(Processor),
    /// Their assembly, for x86 in Intel's syntax.
    Asm(Processor),
    /// The CUDA C of the steps on GPUs.
    Cuda,
}

/// A processor to list code for. It need not be the host's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Processor {
    /// `x86-64`: 128-bit vectors.
    X86_64,
    /// `x86-64-avx2`.
    Avx2,
    /// `x86-64-avx512`.
    Avx512,
    /// `aarch64`.
    Aarch64,
}

const PROCESSORS: &[(Processor, &str, Isa)] = &[
    (Processor::X86_64, "x86-64", Isa::Portable),
    (Processor::Avx2, "x86-64-avx2", Isa::Avx2),
    (Processor::Avx512, "x86-64-avx512", Isa::Avx512),
    (Processor::Aarch64, "aarch64", Isa::Neon),
];

impl Processor {
    /// The one that programs are compiled for here, under any cap that `TENSMITH_ISA` sets.
    pub fn host() -> Result<Processor> {
        let isa =
            tensmith_runtime::library::host_isa().map_err(|cause| Error::new(ErrorKind::Options, cause))?;
        let listed = PROCESSORS.iter().find(|row| row.2 == isa).filter(|_| cfg!(target_arch = "x86_64"));
        Ok(listed.map_or(Processor::Aarch64, |row| row.0))
    }
}

impl FromStr for Processor {
    type Err = Error;

    fn from_str(name: &str) -> Result<Processor> {
        let found = PROCESSORS.iter().find(|row| row.1 == name).map(|row| row.0);
        found.ok_or_else(|| Error::unknown("processor", name, PROCESSORS.iter().map(|row| row.1)))
    }
}

impl fmt::Display for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(PROCESSORS[*self as usize].1)
    }
}

impl Explanation {
    /// What one stage made of the model.
    pub fn listing(&self, listing: Listing) -> Result<String> {
        match listing {
            Listing::Ir => Ok(self.plan.source.to_string()),
            Listing::Optimized => Ok(text::print(&self.plan.optimized, Detail::Once)),
            Listing::Schedule => Ok(self.plan.schedule.to_string()),
            _ => code_of_steps(&self.plan.schedule, listing, &|_| true),
        }
    }

    /// The code of just the kernels that do the work of one node of the model.
    pub fn listing_for(&self, node: &str, listing: Listing) -> Result<String> {
        let has_node = |step: &Step| step.origins.names().iter().any(|name| **name == *node);
        match code_of_steps(&self.plan.schedule, listing, &has_node)? {
            code if code.is_empty() => {
                let help = "help: `Explanation::launches` lists the nodes of each kernel";
                Err(Error::new(
                    ErrorKind::Options,
                    format!("no generated kernel does the work of `{node}`\n{help}"),
                ))
            }
            code => Ok(code),
        }
    }
}

fn code_of_steps(schedule: &Schedule, listing: Listing, is_wanted: &dyn Fn(&Step) -> bool) -> Result<String> {
    if listing == Listing::Cuda {
        if !schedule.targets.iter().any(|target| target.is_gpu()) {
            return Err(Error::new(
                ErrorKind::Options,
                "the model was planned for the CPU, so it has no CUDA C\nhelp: choose the device `cuda`, which need not be there",
            ));
        }
        return Ok(tensmith_codegen::cuda::listing(schedule, is_wanted));
    }
    // Each kernel's title, and whether every step that has it is done once.
    let mut kernels = indexmap::IndexMap::<&Kernel, (String, bool)>::new();
    let mut pending = vec![schedule];
    while let Some(schedule) = pending.pop() {
        for (position, step) in schedule.all_steps().enumerate().filter(|(_, step)| is_wanted(step)) {
            for (kernel, title) in worth_reading(schedule, step) {
                let (_, is_once) = kernels.entry(&schedule.kernels[kernel.0]).or_insert((title, true));
                *is_once &= position < schedule.prepare.len();
            }
        }
        pending.extend(schedule.nested());
    }
    let comment = if listing == Listing::Kernels { "#" } else { ";" };
    let titled = |(kernel, (title, is_once)): (&Kernel, (String, bool))| {
        let mark = if is_once { "once: " } else { "" };
        Ok(format!("{comment} {mark}{title}\n{}\n", code(kernel, listing)?.trim_end()))
    };
    Ok(kernels.into_iter().map(titled).collect::<Result<Vec<_>>>()?.join("\n"))
}

/// The kernels of a step with their titles, but for an epilogue that only stores the sums.
pub(super) fn worth_reading(schedule: &Schedule, step: &Step) -> Vec<(KernelId, String)> {
    let contraction = step.action.contraction();
    let score = contraction.and_then(|contraction| contraction.score());
    let mut kernels = Vec::from_iter(score.map(|score| (score.kernel, "the scores of attention".to_owned())));
    if let Some(launch) = step.action.launch() {
        let stored = contraction.and_then(|product| product.plain_store(&schedule.kernels[launch.kernel.0]));
        let ops = if step.ops.is_empty() { "copy".into() } else { step.ops.join(", ") };
        kernels.extend(stored.is_none().then_some((launch.kernel, ops)));
    }
    kernels
}

fn code(kernel: &Kernel, listing: Listing) -> Result<String> {
    let compiled = |processor: Processor| {
        tensmith_codegen::listing(kernel, &processor.to_string())
            .map_err(|cause| Error::new(ErrorKind::Unsupported, cause))
    };
    match listing {
        Listing::Kernels => Ok(kernel.to_string()),
        Listing::Clif(processor) => Ok(compiled(processor)?.clif),
        Listing::Asm(processor) => Ok(compiled(processor)?.assembly),
        _ => Err(Error::new(
            ErrorKind::Options,
            format!("{listing:?} is a listing of the whole program, not of kernels"),
        )),
    }
}
