//! What each stage made of a model, as text.
//!
//! Invariant: a kernel's listing holds no number and no name from the graph around it, so a change
//! elsewhere in the model leaves it as it is.

use std::fmt;
use std::str::FromStr;

use tensmith_codegen::Isa;
use tensmith_schedule::{Kernel, Schedule, Step};

use super::Explanation;
use crate::{Error, ErrorKind, Result};

/// A stage to print.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Listing {
    /// The graph as it was given, in the text form.
    Ir,
    /// The graph after rewriting.
    Optimized,
    /// The buffers and the steps.
    Schedule,
    /// Each distinct fused kernel in a short form, with its math unexpanded.
    Kernels,
    /// Their Cranelift IR.
    Clif(Processor),
    /// Their assembly.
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
            Listing::Optimized => Ok(self.plan.optimized.to_string()),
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
    let (mut kernels, mut pending) = (indexmap::IndexMap::new(), vec![schedule]);
    while let Some(schedule) = pending.pop() {
        for step in schedule.all_steps().filter(|step| is_wanted(step)) {
            if let Some(launch) = step.action.launch() {
                kernels.entry(&schedule.kernels[launch.kernel.0]).or_insert(step);
            }
        }
        pending.extend(schedule.nested());
    }
    let comment = if listing == Listing::Kernels { "#" } else { ";" };
    let titled = |(kernel, step): (&Kernel, &Step)| {
        let ops = if step.ops.is_empty() { "copy".into() } else { step.ops.join(", ") };
        Ok(format!("{comment} {ops}\n{}\n", code(kernel, listing)?.trim_end()))
    };
    Ok(kernels.into_iter().map(titled).collect::<Result<Vec<_>>>()?.join("\n"))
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
