//! Prints the code of a kernel for a named target.
//!
//! Invariant: a listing holds no address and nothing of the host, so it can be a snapshot.

use tensmith_schedule::Kernel;

use crate::machine::CodeTarget;
use crate::{CodegenError, clif};

/// The code of one kernel, as text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// The optimized Cranelift IR.
    pub clif: String,
    /// Cranelift's machine code, and then each wide loop that it calls.
    pub assembly: String,
}

/// The code of `kernel` for `target`: `x86-64`, `x86-64-avx2`, `x86-64-avx512` or `aarch64`.
pub fn listing(kernel: &Kernel, target: &str) -> Result<Listing, CodegenError> {
    let machine = CodeTarget::named(target)?;
    let mut lowered = machine.lower(kernel)?;
    lowered.context.set_disasm(true);
    let mut assembly =
        format!("kernel:\n{}", machine.compile(&mut lowered.context)?.vcode.unwrap_or_default());
    for (number, wide) in lowered.wide.iter().enumerate() {
        assembly += &format!("\n{}:\n{}", clif::wide_name(number), wide.assemble()?);
    }
    Ok(Listing { clif: lowered.context.func.display().to_string(), assembly })
}
