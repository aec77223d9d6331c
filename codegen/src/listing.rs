//! Prints the code of a kernel for a named target.
//!
//! Invariant: a listing holds no address and nothing of the host, so it can be a snapshot.

use cranelift_codegen::{CompiledCode, FinalizedMachReloc};
use target_lexicon::Architecture;
use tensmith_schedule::Kernel;

use crate::disassemble::disassemble;
use crate::machine::CodeTarget;
use crate::module::callee_name;
use crate::{CodegenError, clif};

/// The code of one kernel, as text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// The optimized Cranelift IR.
    pub clif: String,
    /// Cranelift's machine code, and then each wide loop that it calls. For x86 both are in Intel's syntax.
    pub assembly: String,
}

/// The code of `kernel` for `target`: `x86-64`, `x86-64-avx2`, `x86-64-avx512` or `aarch64`.
pub fn listing(kernel: &Kernel, target: &str) -> Result<Listing, CodegenError> {
    let machine = CodeTarget::named(target)?;
    let mut lowered = machine.lower(kernel)?;
    let is_x86 = machine.cranelift.triple().architecture == Architecture::X86_64;
    lowered.context.set_disasm(!is_x86);
    let code = machine.compile(&mut lowered.context)?;
    // Cranelift prints x86 in AT&T's syntax, mixed with instructions of its own.
    let body =
        if is_x86 { disassemble(code.code_buffer(), imports(&code)) } else { code.vcode.unwrap_or_default() };
    let mut assembly = format!("kernel:\n{body}");
    for (number, wide) in lowered.wide.iter().enumerate() {
        assembly +=
            &format!("\n{}:\n{}", clif::wide_name(number), disassemble(&wide.assemble()?, Vec::new()));
    }
    Ok(Listing { clif: lowered.context.func.display().to_string(), assembly })
}

/// Where the code takes the address of a wide loop or of a library function, and of which.
fn imports(code: &CompiledCode) -> Vec<(u64, String)> {
    let named = |relocation: &FinalizedMachReloc| Some((relocation.offset.into(), callee_name(relocation)?));
    code.buffer.relocs().iter().filter_map(named).collect()
}
