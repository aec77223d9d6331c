//! The processors that code is generated for, and the compilation of one kernel for one of them.
//!
//! Invariant: Cranelift is given a fixed set of features for each instruction set, never the host's own.

use std::str::FromStr;

use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::isa::{self, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_codegen::{CompiledCode, Context};
use target_lexicon::{Architecture, Triple};
use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::LoopSet;

use crate::call::Needs;
use crate::lane::MultiplyAdd;
use crate::plan::LoopPlan;
use crate::wide::{Extension, WideFunction};
use crate::{CodegenError, clif};

/// The widest vector instructions that host code may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Isa {
    /// Cranelift's 128-bit vectors, and portable library code.
    Portable,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// The vector unit of 64-bit Arm.
    Neon,
}

/// The targets that listings can name.
const TARGETS: [(&str, &str, Isa); 4] = [
    ("x86-64", "x86_64-unknown-linux-gnu", Isa::Portable),
    ("x86-64-avx2", "x86_64-unknown-linux-gnu", Isa::Avx2),
    ("x86-64-avx512", "x86_64-unknown-linux-gnu", Isa::Avx512),
    ("aarch64", "aarch64-unknown-linux-gnu", Isa::Neon),
];

/// The instruction sets that this processor can run, narrowest first.
pub fn host_isas() -> Vec<Isa> {
    #[cfg(target_arch = "x86_64")]
    let levels = {
        use std::arch::is_x86_feature_detected as has;
        [
            (Isa::Portable, has!("ssse3") && has!("sse4.1") && has!("sse4.2")),
            (Isa::Avx2, has!("avx2") && has!("fma") && has!("f16c")),
            (Isa::Avx512, has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl")),
        ]
    };
    #[cfg(not(target_arch = "x86_64"))]
    let levels = [Isa::Portable, Isa::Neon].map(|isa| (isa, cfg!(target_arch = "aarch64")));
    levels.into_iter().map_while(|(isa, present)| present.then_some(isa)).collect()
}

/// The widest instruction set that this processor can run.
pub fn host_isa() -> Isa {
    host_isas().pop().unwrap_or(Isa::Portable)
}

/// A processor to compile for.
pub(crate) struct CodeTarget {
    pub cranelift: OwnedTargetIsa,
    extension: Option<Extension>,
    multiply_add: MultiplyAdd,
}

/// A kernel in Cranelift IR, with the wide loops that it calls.
pub(crate) struct Lowered {
    pub context: Context,
    pub wide: Vec<WideFunction>,
    pub needs: Needs,
}

impl CodeTarget {
    /// This processor, held to `isa`.
    pub fn host(isa: Isa) -> Result<CodeTarget, CodegenError> {
        if !host_isas().contains(&isa) {
            return Err(CodegenError::MissingIsa(isa));
        }
        CodeTarget::new(Triple::host(), isa)
    }

    /// One of the [`TARGETS`].
    pub fn named(name: &str) -> Result<CodeTarget, CodegenError> {
        let unknown = || CodegenError::UnknownTarget {
            name: name.into(),
            known: TARGETS.map(|target| target.0).join(", "),
        };
        let &(_, triple, isa) = TARGETS.iter().find(|target| target.0 == name).ok_or_else(unknown)?;
        CodeTarget::new(Triple::from_str(triple).map_err(CodegenError::backend)?, isa)
    }

    fn new(triple: Triple, isa: Isa) -> Result<CodeTarget, CodegenError> {
        let extension = match isa {
            Isa::Avx2 => Some(Extension::Avx2),
            Isa::Avx512 => Some(Extension::Avx512),
            Isa::Portable | Isa::Neon => None,
        };
        let (features, multiply_add): (&[&str], _) = match (triple.architecture, extension) {
            (Architecture::X86_64, None) => {
                (&["has_sse3", "has_ssse3", "has_sse41", "has_sse42"], MultiplyAdd::Separate)
            }
            (Architecture::X86_64, Some(_)) => (
                &["has_sse3", "has_ssse3", "has_sse41", "has_sse42", "has_avx", "has_avx2", "has_fma"],
                MultiplyAdd::Fused,
            ),
            _ => (&[], MultiplyAdd::Fused),
        };
        let mut processor = isa::lookup(triple).map_err(CodegenError::backend)?;
        for feature in features {
            processor.enable(feature).map_err(CodegenError::backend)?;
        }
        let mut flags = settings::builder();
        let verify = if cfg!(test) { "true" } else { "false" };
        for (name, value) in [
            ("opt_level", "speed"),
            ("enable_verifier", verify),
            ("unwind_info", "false"),
            ("enable_probestack", "true"),
            ("probestack_strategy", "inline"),
        ] {
            flags.set(name, value).map_err(CodegenError::backend)?;
        }
        let cranelift = processor.finish(settings::Flags::new(flags)).map_err(CodegenError::backend)?;
        Ok(CodeTarget { cranelift, extension, multiply_add })
    }

    pub fn lower(&self, kernel: &Kernel) -> Result<Lowered, CodegenError> {
        let loops = kernel.extents().count();
        if loops > LoopSet::CAPACITY {
            return Err(CodegenError::TooManyLoops(loops));
        }
        let plan = LoopPlan::new(kernel, self.multiply_add);
        let (function, wide) = clif::emit(&plan, &*self.cranelift, self.extension);
        Ok(Lowered { context: Context::for_function(function), wide, needs: plan.needs })
    }

    /// Optimizes the function in place, and gives its machine code.
    pub fn compile(&self, context: &mut Context) -> Result<CompiledCode, CodegenError> {
        context
            .compile(&*self.cranelift, &mut ControlPlane::default())
            .map_err(|error| CodegenError::backend(format!("{:?}", error.inner)))?;
        context.take_compiled_code().ok_or_else(|| CodegenError::backend("Cranelift gave no code"))
    }
}
