//! Compiles kernels into executable memory.
//!
//! Invariant: the memory stays mapped, and is never written again, until the module is dropped.

use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::ir::ExternalName;
use cranelift_codegen::{CompiledCode, FinalizedMachReloc, FinalizedRelocTarget};
use memmap2::Mmap;
use tensmith_ir::Arrange;
use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::InstrKind;

use crate::call::{CompiledKernel, Entry, Needs};
use crate::image::{Callee, Image};
use crate::lane::library;
use crate::machine::CodeTarget;
use crate::{CodegenError, Isa, clif};

/// A thread is started only for at least this many kernels.
const KERNELS_PER_THREAD: usize = 2;

/// The machine code of some kernels. It can be called from any thread.
///
/// Under `perf record`, or if the variable `TENSMITH_PERF_MAP` is set, the code is named in
/// `/tmp/perf-PID.map`.
pub struct Module {
    kernels: Vec<CompiledKernel>,
    _code: Mmap,
}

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

        let mut image = Image::default();
        let mut starts = Vec::new();
        for (number, object) in objects.iter().enumerate() {
            starts.push(link(&mut image, symbol(number, &kernels[number]), object)?);
        }
        let code = image.load()?;

        let compiled = |((kernel, object), start): ((&Kernel, &Object), usize)| {
            // SAFETY: the function was emitted with the signature of `Entry`, in the host's C convention. It is
            // reachable only through a kernel that is borrowed from the module, which keeps it mapped.
            let entry = unsafe { std::mem::transmute::<*const u8, Entry>(code[start..].as_ptr()) };
            CompiledKernel::new(entry, kernel, object.needs)
        };
        let kernels = kernels.iter().zip(&objects).zip(starts).map(compiled).collect();
        Ok(Module { kernels, _code: code })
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

/// Adds a kernel and its wide loops, and gives the kernel's offset.
fn link(image: &mut Image, symbol: String, object: &Object) -> Result<usize, CodegenError> {
    let mut loops = Vec::new();
    for (position, code) in object.wide.iter().enumerate() {
        let name = clif::wide_name(position);
        loops.push((image.add(format!("{symbol}.{name}"), code, &[]), name));
    }
    let mut calls = Vec::new();
    for relocation in object.code.buffer.relocs() {
        let callee = callee_name(relocation).and_then(|name| match loops.iter().find(|own| own.1 == name) {
            Some(&(start, _)) => Some(Callee::Own(start)),
            None => library::address(&name).map(Callee::Library),
        });
        let unknown = || CodegenError::backend(format!("the code refers to {relocation:?}"));
        calls.push((relocation.offset as usize, callee.ok_or_else(unknown)?));
    }
    Ok(image.add(symbol, object.code.code_buffer(), &calls))
}

/// The wide loop or the library function whose whole address goes at `relocation`. Kernels need no other kind.
pub(crate) fn callee_name(relocation: &FinalizedMachReloc) -> Option<String> {
    match (&relocation.target, relocation.kind, relocation.addend) {
        (FinalizedRelocTarget::ExternalName(ExternalName::TestCase(name)), Reloc::Abs8, 0) => {
            Some(name.to_string().trim_start_matches('%').to_owned())
        }
        _ => None,
    }
}
