//! Compiles kernels into executable memory.
//!
//! Invariant: the memory stays mapped, and is never written again, until the module is dropped.

use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use cranelift_codegen::ir::ExternalName;
use cranelift_codegen::{CompiledCode, FinalizedRelocTarget};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{FuncId, Linkage, Module as _, ModuleReloc, ModuleRelocTarget};
use tensmith_ir::Arrange;
use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::InstrKind;

use crate::call::{CompiledKernel, Entry, Needs};
use crate::lane::library;
use crate::machine::CodeTarget;
use crate::{CodegenError, Isa, clif};

/// Functions start at a cache line, which wide loops rely on to align their constants.
const ALIGNMENT: u64 = 64;
/// A thread is started only for at least this many kernels.
const KERNELS_PER_THREAD: usize = 2;

/// What to do where the system will not make memory executable.
const EXECUTE_HELP: &str = if cfg!(target_vendor = "apple") {
    "help: under the hardened runtime, sign the program with `com.apple.security.cs.allow-unsigned-executable-memory`"
} else {
    "help: the process must be allowed to run code that it generates"
};

/// The machine code of some kernels. It can be called from any thread.
///
/// Under `perf record`, or if the variable `TENSMITH_PERF_MAP` is set, the code is named in
/// `/tmp/perf-PID.map`.
pub struct Module {
    kernels: Vec<CompiledKernel>,
    _memory: Memory,
}

/// Frees the code when it is dropped. The lock only makes it `Sync`.
struct Memory(Mutex<Option<JITModule>>);

/// The code of one kernel, before it has an address.
struct Object {
    code: CompiledCode,
    wide: Vec<Vec<u8>>,
    needs: Needs,
}

impl Module {
    /// Compiles `kernels` for this processor, using no more than `isa`, on up to `threads` threads.
    pub fn compile(kernels: &[Kernel], isa: Isa, threads: usize) -> Result<Module, CodegenError> {
        let machine = CodeTarget::host(isa)?;
        let objects = compile_all(&machine, kernels, threads)?;

        let mut builder = JITBuilder::with_isa(machine.cranelift, cranelift_module::default_libcall_names());
        builder.symbols(library::functions());
        let mut memory = Memory(Mutex::new(None));
        let jit = memory.slot().insert(JITModule::new(builder));
        let mut placed = Vec::new();
        let entries: Vec<FuncId> = objects
            .iter()
            .enumerate()
            .map(|(number, object)| link(jit, &symbol(number, &kernels[number]), object, &mut placed))
            .collect::<Result<_, _>>()?;
        jit.finalize_definitions()
            .map_err(|cause| CodegenError::backend(format!("{cause}\n{EXECUTE_HELP}")))?;
        if std::env::var_os("TENSMITH_PERF_MAP").is_some() {
            write_perf_map(jit, &placed)?;
        }

        let compiled = |((kernel, object), id): ((&Kernel, &Object), FuncId)| {
            // SAFETY: the function was emitted with the signature of `Entry`, in the host's C convention.
            let entry = unsafe { std::mem::transmute::<*const u8, Entry>(jit.get_finalized_function(id)) };
            CompiledKernel::new(entry, kernel, object.needs)
        };
        Ok(Module {
            kernels: kernels.iter().zip(&objects).zip(entries).map(compiled).collect(),
            _memory: memory,
        })
    }

    /// The kernels, in the order in which they were given.
    pub fn kernels(&self) -> &[CompiledKernel] {
        &self.kernels
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module").field("kernels", &self.kernels.len()).finish()
    }
}

impl Memory {
    fn slot(&mut self) -> &mut Option<JITModule> {
        self.0.get_mut().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(jit) = self.slot().take() {
            // SAFETY: the code is reachable only through kernels borrowed from the module that owns this.
            unsafe { jit.free_memory() };
        }
    }
}

fn compile_all(
    machine: &CodeTarget,
    kernels: &[Kernel],
    threads: usize,
) -> Result<Vec<Object>, CodegenError> {
    let next = AtomicUsize::new(0);
    let done = Mutex::new(Vec::new());
    let work = || {
        for number in std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|&number| number < kernels.len())
        {
            let object = compile_one(machine, &kernels[number]);
            done.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).push((number, object));
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads.min(kernels.len() / KERNELS_PER_THREAD) {
            // A thread that cannot start leaves its share to the others.
            let _ = std::thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
    let mut done = done.into_inner().unwrap_or_else(|poisoned| poisoned.into_inner());
    done.arrange_by_key(|(number, _)| *number);
    done.into_iter().map(|(_, object)| object).collect()
}

fn compile_one(machine: &CodeTarget, kernel: &Kernel) -> Result<Object, CodegenError> {
    let mut lowered = machine.lower(kernel)?;
    let wide = lowered.wide.iter().map(|wide| wide.assemble()).collect::<Result<_, CodegenError>>()?;
    Ok(Object { code: machine.compile(&mut lowered.context)?, wide, needs: lowered.needs })
}

/// What a profiler calls a kernel, such as `tensmith_kernel3_add_gelu`.
fn symbol(number: usize, kernel: &Kernel) -> String {
    let mut ops = Vec::new();
    for instr in &kernel.body {
        let op = match instr.kind {
            InstrKind::Unary(op, _) => op.name(),
            InstrKind::Binary(op, ..) => op.name(),
            InstrKind::Reduce(op, _) | InstrKind::Scan(op, _) => op.name(),
            InstrKind::CheckedIndex { .. } => "index",
            _ => continue,
        };
        if !ops.contains(&op) {
            ops.push(op);
        }
    }
    ops.iter().fold(format!("tensmith_kernel{number}"), |name, op| name + "_" + op)
}

/// A function in executable memory: its id, its length and its name.
type Placed = (FuncId, usize, String);

/// Places a kernel and its wide loops, and gives the kernel's function.
fn link(
    jit: &mut JITModule,
    symbol: &str,
    object: &Object,
    placed: &mut Vec<Placed>,
) -> Result<FuncId, CodegenError> {
    // Bytes are called as they were compiled, so the module needs no true signatures.
    let signature = jit.make_signature();
    let declare = |jit: &mut JITModule, name: &str, linkage| {
        jit.declare_function(name, linkage, &signature).map_err(CodegenError::backend)
    };
    let mut define = |jit: &mut JITModule, name: String, bytes: &[u8], relocations: &[ModuleReloc]| {
        let id = declare(jit, &name, Linkage::Local)?;
        jit.define_function_bytes(id, ALIGNMENT, bytes, relocations).map_err(|error| match error {
            cranelift_module::ModuleError::Allocation { .. } => CodegenError::OutOfMemory(bytes.len()),
            error => CodegenError::backend(error),
        })?;
        placed.push((id, bytes.len(), name));
        Ok::<_, CodegenError>(id)
    };
    let mut own = Vec::new();
    for (position, bytes) in object.wide.iter().enumerate() {
        let name = clif::wide_name(position);
        own.push((define(jit, format!("{symbol}.{name}"), bytes, &[])?, name));
    }
    let mut relocations = Vec::new();
    for relocation in object.code.buffer.relocs() {
        let FinalizedRelocTarget::ExternalName(ExternalName::TestCase(name)) = &relocation.target else {
            return Err(CodegenError::backend(format!("the code refers to {:?}", relocation.target)));
        };
        let name = name.to_string();
        let name = name.trim_start_matches('%');
        let id = own
            .iter()
            .find(|own| own.1 == name)
            .map_or_else(|| declare(jit, name, Linkage::Import), |own| Ok(own.0))?;
        let name = ModuleRelocTarget::user(0, id.as_u32());
        relocations.push(ModuleReloc {
            offset: relocation.offset,
            kind: relocation.kind,
            name,
            addend: relocation.addend,
        });
    }
    define(jit, symbol.to_owned(), object.code.code_buffer(), &relocations)
}

fn write_perf_map(jit: &JITModule, placed: &[Placed]) -> Result<(), CodegenError> {
    let mut lines = String::new();
    for (id, length, name) in placed {
        // Writing to a string cannot fail.
        let _ = writeln!(lines, "{:x} {length:x} {name}", jit.get_finalized_function(*id).addr());
    }
    let path = format!("/tmp/perf-{}.map", std::process::id());
    let written = std::fs::File::options()
        .create(true)
        .append(true)
        .open(&path)
        .and_then(|mut file| file.write_all(lines.as_bytes()));
    written.map_err(|source| CodegenError::PerfMap { path, source })
}
