//! The devices that a user can ask for, and how a request becomes a target or an open device.
//!
//! Invariant: only `gpu` and `auto` depend on what the machine has, and both say what they chose.

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, Once, OnceLock};

use tensmith_codegen::cuda::CudaBackend;
use tensmith_codegen::{Isa, backends};
use tensmith_ir::registry::{Function, Language};
use tensmith_ir::{DType, GpuKind, Numerics};
use tensmith_runtime::{CpuDevice, SoftDevice};
use tensmith_schedule::Target;

use crate::options::Threads;
use crate::{Error, Options, Result};

/// Somewhere to run. It parses from `cpu`, `soft`, `soft:xpu`, `soft:hopper`, `cuda`, `cuda:N`, `gpu` or `auto`.
///
/// Clones are the same device: programs compiled for them share its memory.
#[derive(Clone)]
#[must_use]
pub struct Device {
    kind: Kind,
    memory_bytes: Option<u64>,
    lacks_ops: Vec<String>,
    lacks_dtypes: Vec<DType>,
    lacks_prologues: bool,
    arena: Arc<OnceLock<Arc<SoftDevice>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Cpu,
    Soft(Imitation),
    Cuda(usize),
    Gpu,
    Auto,
}

/// What a soft device is planned as.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Imitation {
    /// A GPU whose products take no epilogue.
    Plain(GpuKind),
    /// Exactly what `cuda` is planned as, where there is no GPU to ask.
    Hopper,
}

const SOFT: Kind = Kind::Soft(Imitation::Plain(GpuKind::Cuda));
const SOFT_XPU: Kind = Kind::Soft(Imitation::Plain(GpuKind::Xpu));

const NAMES: &[(&str, Kind)] = &[
    ("cpu", Kind::Cpu),
    ("soft", SOFT),
    ("soft:xpu", SOFT_XPU),
    ("soft:cuda", SOFT),
    ("soft:hopper", Kind::Soft(Imitation::Hopper)),
    ("cuda", Kind::Cuda(0)),
    ("gpu", Kind::Gpu),
    ("auto", Kind::Auto),
];

impl Device {
    fn new(kind: Kind) -> Device {
        Device {
            kind,
            memory_bytes: None,
            lacks_ops: Vec::new(),
            lacks_dtypes: Vec::new(),
            lacks_prologues: false,
            arena: Arc::default(),
        }
    }

    /// The host's processor.
    pub fn cpu() -> Device {
        Device::new(Kind::Cpu)
    }

    /// A stand-in for a CUDA GPU whose kernels run on the host. It is for checking, not for speed.
    pub fn soft() -> Device {
        Device::new(SOFT)
    }

    /// As [`Device::soft`], standing in for an Intel GPU.
    pub fn soft_xpu() -> Device {
        Device::new(SOFT_XPU)
    }

    /// As [`Device::soft`], running the very schedule that an H100 would: the same fusion, layouts and memory.
    pub fn soft_hopper() -> Device {
        Device::new(Kind::Soft(Imitation::Hopper))
    }

    /// The CUDA GPU with this number. Compiling for one that is not there is an error.
    pub fn cuda(ordinal: usize) -> Device {
        Device::new(Kind::Cuda(ordinal))
    }

    /// What `TENSMITH_DEVICE` names, or CUDA if it is there, or the soft GPU, which announces itself once
    /// on standard error.
    pub fn gpu() -> Device {
        Device::new(Kind::Gpu)
    }

    /// What `TENSMITH_DEVICE` names, or CUDA if it is there, or the CPU. The program's notes say which.
    pub fn auto() -> Device {
        Device::new(Kind::Auto)
    }

    /// A device like this one with so much memory.
    pub fn memory(self, bytes: u64) -> Device {
        Device { memory_bytes: Some(bytes), arena: Arc::default(), ..self }
    }

    /// A device like this one that cannot run an op, named as in the text form. It tests placement.
    pub fn without_op(mut self, name: &str) -> Device {
        self.lacks_ops.push(name.to_owned());
        Device { arena: Arc::default(), ..self }
    }

    /// A device like this one that cannot compute on a dtype. It tests placement.
    pub fn without_dtype(mut self, dtype: DType) -> Device {
        self.lacks_dtypes.push(dtype);
        Device { arena: Arc::default(), ..self }
    }

    /// A device like this one whose matmul and attention cannot expand half floats and quantized blocks
    /// as they load them. It tests the general path.
    pub fn without_expanding_loads(self) -> Device {
        Device { lacks_prologues: true, arena: Arc::default(), ..self }
    }

    /// The most bytes that a soft device has held at once. Other devices, and unused ones, give `None`.
    pub fn high_water_bytes(&self) -> Option<u64> {
        self.arena.get().map(|arena| arena.high_water_bytes())
    }

    /// The device that `gpu` or `auto` stands for on this machine. Any other stands for itself.
    pub fn resolved(&self) -> Result<Device> {
        self.chosen(&mut Vec::new())
    }

    /// How many bytes may be planned on it: its [memory](Device::memory) if that was given, or else what is
    /// free now, less a margin of 10% and 64 MiB for what no plan counts, such as code.
    pub fn usable_bytes(&self) -> Result<u64> {
        let device: Arc<dyn tensmith_runtime::Device> = match (self.memory_bytes, self.resolved()?.kind) {
            (Some(bytes), _) => return Ok(bytes),
            (None, Kind::Soft(_)) => return Ok(SoftDevice::DEFAULT_CAPACITY_BYTES),
            (None, Kind::Cuda(ordinal)) => open_cuda(ordinal)?,
            _ => Arc::new(CpuDevice::new(Isa::Portable, Threads::Own(1).start()?)?),
        };
        Ok(device.free_bytes().saturating_sub(64 << 20) / 11 * 10)
    }

    /// As [`Device::resolved`], and says why.
    fn chosen(&self, notes: &mut Vec<String>) -> Result<Device> {
        if !matches!(self.kind, Kind::Gpu | Kind::Auto) {
            return Ok(self.clone());
        }
        let forced = std::env::var("TENSMITH_DEVICE").ok().filter(|name| !name.is_empty());
        let forced = forced.map(|name| name.parse::<Device>()).transpose();
        let forced = forced.map_err(|cause| Error::new(cause.kind(), format!("TENSMITH_DEVICE: {cause}")))?;
        let (kind, why) = match forced.map(|device| device.kind) {
            Some(kind) if !matches!(kind, Kind::Gpu | Kind::Auto) => (kind, "TENSMITH_DEVICE says so"),
            _ if open_cuda(0).is_ok() => (Kind::Cuda(0), "there is a CUDA GPU"),
            _ if self.kind == Kind::Auto => (Kind::Cpu, "there is no CUDA GPU"),
            _ => {
                static ANNOUNCEMENT: Once = Once::new();
                ANNOUNCEMENT
                    .call_once(|| eprintln!("tensmith: no GPU was found, so the soft GPU stands in for one"));
                return Ok(Device { kind: SOFT, ..self.clone() });
            }
        };
        let chosen = Device { kind, ..self.clone() };
        notes.push(format!("`{self}` chose {chosen}, because {why}"));
        Ok(chosen)
    }

    /// The device, unless it is said to lack something that it cannot lack.
    fn checked(self) -> Result<Device> {
        let ops = || Function::all(Language::Programs).filter(|x| !x.is_expansion).map(|x| x.name);
        if let Some(unknown) = self.lacks_ops.iter().find(|&name| ops().all(|op| op != name)) {
            return Err(Error::unknown("op", unknown, ops()));
        }
        if self.kind == Kind::Cpu && !(self.lacks_ops.is_empty() && self.lacks_dtypes.is_empty()) {
            let cause = "cpu takes what no other device does, so it can lack no op or dtype\nhelp: restrict a soft device";
            return Err(Error::new(crate::ErrorKind::Options, cause));
        }
        Ok(self)
    }

    fn target(&self, purpose: Purpose, numerics: Numerics) -> Result<Target> {
        let h100 = CudaBackend { is_imitated: matches!(self.kind, Kind::Soft(_)), ..CudaBackend::default() };
        let hopper = || Target { name: self.to_string(), ..backends::cuda(h100) };
        let target = match self.kind {
            Kind::Soft(Imitation::Plain(kind)) => backends::soft(kind),
            Kind::Soft(Imitation::Hopper) => hopper(),
            // If it cannot be opened, that is reported when the program is loaded.
            Kind::Cuda(ordinal) if purpose == Purpose::Run => {
                open_cuda(ordinal).map_or_else(|_| hopper(), |gpu| gpu.target().clone())
            }
            Kind::Cuda(_) => hopper(),
            _ if purpose == Purpose::Run && numerics >= Numerics::Approximate => CpuDevice::host_target()?,
            _ => backends::cpu(),
        };
        Ok(Target {
            lacks_ops: [&target.lacks_ops[..], &self.lacks_ops].concat(),
            lacks_dtypes: [&target.lacks_dtypes[..], &self.lacks_dtypes].concat(),
            expands_on_load: target.expands_on_load && !self.lacks_prologues,
            ..target
        })
    }
}

/// A crate does not inherit the profile of its dependencies, so its debug builds have slow inner loops by default.
fn announce_if_unoptimized() {
    const NOTICE: &str = "tensmith: this build is not optimized, so models run up to 100 times slower
help: use `--release`, or add to the Cargo.toml at the root of your workspace:
  [profile.dev.package]
  tensmith-runtime = { opt-level = 2, debug-assertions = false }";
    static ANNOUNCEMENT: Once = Once::new();
    if !tensmith_runtime::IS_OPTIMIZED {
        ANNOUNCEMENT.call_once(|| eprintln!("{NOTICE}"));
    }
}

#[cfg(feature = "cuda")]
fn open_cuda(ordinal: usize) -> Result<Arc<dyn tensmith_runtime::Device>> {
    Ok(tensmith_runtime::device::cuda::CudaDevice::open(ordinal)?)
}

#[cfg(not(feature = "cuda"))]
fn open_cuda(_: usize) -> Result<Arc<dyn tensmith_runtime::Device>> {
    Err(Error::new(
        crate::ErrorKind::Device,
        "this build has no CUDA back end\nhelp: turn on the feature `cuda`",
    ))
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Device> {
        let numbered = name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Kind::Cuda);
        let kind = numbered.or_else(|| NAMES.iter().find(|(known, _)| *known == name).map(|&(_, kind)| kind));
        kind.map(Device::new)
            .ok_or_else(|| Error::unknown("device", name, NAMES.iter().map(|&(name, _)| name)))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.kind, NAMES.iter().find(|(_, kind)| *kind == self.kind)) {
            (Kind::Cuda(ordinal), None) => write!(f, "cuda:{ordinal}"),
            (_, named) => f.pad(named.map_or("", |(name, _)| name)),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}

/// Why a model is being planned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// To run it here, so the plan may use what this machine's devices have.
    Run,
    /// To show the plan, which is then the same on every machine.
    Explain,
}

/// The devices of one compilation, in the order of a schedule: the host, then the others as requested.
pub(crate) struct DeviceSet {
    devices: Vec<Device>,
    pub(crate) targets: Vec<Target>,
    /// For each requested device, its position here.
    pub(crate) positions: Vec<usize>,
    pub(crate) memory_bytes: Vec<Option<u64>>,
    pub(crate) notes: Vec<String>,
}

impl DeviceSet {
    pub(crate) fn new(options: &Options, purpose: Purpose) -> Result<DeviceSet> {
        let (mut devices, mut positions, mut notes) = (vec![Device::cpu()], Vec::new(), Vec::new());
        for requested in &options.devices {
            match requested.chosen(&mut notes)?.checked()? {
                host if host.kind == Kind::Cpu => {
                    (devices[0].memory_bytes, devices[0].lacks_prologues) =
                        (host.memory_bytes, host.lacks_prologues);
                    positions.push(0);
                }
                other => {
                    positions.push(devices.len());
                    devices.push(other);
                }
            }
        }
        let mut targets = devices
            .iter()
            .map(|device| device.target(purpose, options.numerics))
            .collect::<Result<Vec<_>>>()?;
        let names: Vec<String> = targets.iter().map(|target| target.name.clone()).collect();
        for (position, target) in targets.iter_mut().enumerate() {
            if names.iter().filter(|name| **name == target.name).count() > 1 {
                target.name = format!("{}#{position}", target.name);
            }
        }
        let memory_bytes =
            devices.iter().map(|device| device.memory_bytes.or(options.memory_bytes)).collect();
        Ok(DeviceSet { devices, targets, positions, memory_bytes, notes })
    }

    /// The target that guards see and that rewrites are costed for: the first that was requested.
    pub(crate) fn requested(&self) -> &Target {
        &self.targets[self.first()]
    }

    /// The position of the first device that was requested.
    pub(crate) fn first(&self) -> usize {
        self.positions.first().copied().unwrap_or(0)
    }

    pub(crate) fn open(&self, host: &Arc<CpuDevice>) -> Result<Vec<Arc<dyn tensmith_runtime::Device>>> {
        announce_if_unoptimized();
        let open = |(device, target): (&Device, &Target)| match device.kind {
            Kind::Soft(_) => {
                let capacity = device.memory_bytes.unwrap_or(SoftDevice::DEFAULT_CAPACITY_BYTES);
                Ok(device
                    .arena
                    .get_or_init(|| Arc::new(SoftDevice::new(target.clone(), capacity, host)))
                    .clone() as _)
            }
            Kind::Cuda(ordinal) => open_cuda(ordinal),
            _ => Ok(host.clone() as _),
        };
        self.devices.iter().zip(&self.targets).map(open).collect()
    }
}
