//! What the compiler knows about a device, as plain data. Nothing here probes the host.

use std::fmt;

use crate::{DType, Op, Type};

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

/// What a device's matmul and convolution can do to their result before it reaches memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Epilogues {
    /// Nothing. A bias has to be copied out to full size first.
    None,
    /// Add a row of biases, and apply one of a few activations.
    Library,
    /// Run any pointwise kernel.
    Fused,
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

/// Round figures for ranking forms of a program. They are fixed, so that code is the same on every host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Costs {
    /// The fixed cost of one step.
    pub launch_ns: u64,
    /// Memory traffic.
    pub bytes_per_ns: u64,
    /// Arithmetic in library calls, on `f32`.
    pub flops_per_ns: u64,
    /// How many times faster library calls are on operands of 16 bits or fewer.
    pub narrow_speedup: u64,
    /// Simple instructions on single elements in generated kernels.
    pub lane_ops_per_ns: u64,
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

/// A device to compile for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// The name in reports, such as `cpu` or `soft:xpu`.
    pub name: String,
    /// The class that guards see.
    pub kind: DeviceKind,
    /// What its library calls can fuse.
    pub epilogues: Epilogues,
    /// Whether its matmul and attention widen half floats and quantized blocks as they load them.
    pub expands_on_load: bool,
    /// The most features in a key or a value of its attention, if that needs them to be constants.
    pub max_attention_features: Option<i64>,
    /// Its cost figures.
    pub costs: Costs,
    /// The [names](Op::name) of the ops that it cannot run.
    pub lacks_ops: Vec<String>,
    /// The dtypes that it cannot compute on.
    pub lacks_dtypes: Vec<DType>,
}

impl Target {
    /// The host's processor.
    pub fn cpu() -> Target {
        Target {
            name: "cpu".into(),
            kind: DeviceKind::Cpu,
            epilogues: Epilogues::Fused,
            expands_on_load: true,
            max_attention_features: None,
            costs: Costs {
                launch_ns: 500,
                bytes_per_ns: 40,
                flops_per_ns: 160,
                narrow_speedup: 1,
                lane_ops_per_ns: 80,
            },
            lacks_ops: Vec::new(),
            lacks_dtypes: Vec::new(),
        }
    }

    /// A GPU of this kind with no library epilogues, whose kernels run on the host.
    pub fn soft(kind: GpuKind) -> Target {
        let costs = Costs {
            launch_ns: 2000,
            bytes_per_ns: 3000,
            flops_per_ns: 50_000,
            narrow_speedup: 14,
            lane_ops_per_ns: 25_000,
        };
        let name = if kind == GpuKind::Xpu { "soft:xpu" } else { "soft" };
        Target {
            name: name.into(),
            kind: DeviceKind::Gpu(kind),
            epilogues: Epilogues::None,
            costs,
            ..Target::cpu()
        }
    }

    /// An NVIDIA GPU, with cuBLASLt for its library.
    pub fn cuda() -> Target {
        Target {
            name: "cuda".into(),
            epilogues: Epilogues::Library,
            // More would not fit in the shared memory of every GPU.
            max_attention_features: Some(192),
            ..Target::soft(GpuKind::Cuda)
        }
    }

    /// Whether this is a GPU, real or soft.
    pub fn is_gpu(&self) -> bool {
        self.kind != DeviceKind::Cpu
    }

    /// Whether the device can run `op`, whole or decomposed.
    pub fn supports(&self, op: &Op, operands: &[&Type], result: &Type) -> Result<(), Refusal> {
        if self.lacks_ops.iter().any(|name| name == op.name()) {
            return Err(Refusal::new(format!("{} has no `{}`", self.name, op.name())));
        }
        match operands.iter().chain([&result]).find(|ty| self.lacks_dtypes.contains(&ty.dtype)) {
            Some(ty) => Err(Refusal::new(format!("{} cannot compute on {}", self.name, ty.dtype))),
            None => Ok(()),
        }
    }

    /// Whether the device's library runs `op` as one call. What it does not is decomposed.
    pub fn has_library_call(&self, op: &Op, operands: &[&Type], result: &Type) -> bool {
        let all = |test: fn(DType) -> bool| operands.iter().all(|ty| test(ty.dtype));
        let single = all(|dtype| dtype.widened() == DType::F32) && result.dtype.widened() == DType::F32;
        match op {
            Op::MatMul { out: DType::I32 } => {
                !self.is_gpu() && all(|dtype| matches!(dtype, DType::I8 | DType::U8))
            }
            Op::MatMul { .. } => single,
            Op::AddMm { .. } | Op::BAddBmm { .. } => single && self.epilogues != Epilogues::Fused,
            Op::Conv(spec) => {
                !self.is_gpu() && spec.slides.len() <= 3 && single && all(|dtype| dtype == DType::F32)
            }
            Op::Attention(_) => {
                let features =
                    |ty: &&Type| ty.shape.last().and_then(|size| size.as_const()).unwrap_or(i64::MAX);
                single
                    && self
                        .max_attention_features
                        .is_none_or(|most| operands.iter().take(3).all(|ty| features(ty) <= most))
            }
            _ => false,
        }
    }
}
