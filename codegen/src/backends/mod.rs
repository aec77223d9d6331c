//! The devices that tensmith plans for. Each says what it can do and at what cost, as a
//! [`tensmith_schedule::Backend`]; the runtime then does what the schedule says.

pub mod cpu;
mod soft;

use tensmith_ir::{DeviceKind, GpuKind};
use tensmith_schedule::Target;

use crate::cuda::CudaBackend;

/// The host's processor.
pub fn cpu() -> Target {
    Target::new("cpu", DeviceKind::Cpu, cpu::CpuBackend::default())
}

/// A GPU of this kind whose products take no epilogue, and whose steps run on the host.
pub fn soft(kind: GpuKind) -> Target {
    let name = if kind == GpuKind::Xpu { "soft:xpu" } else { "soft" };
    Target::new(name, DeviceKind::Gpu(kind), soft::SoftBackend)
}

/// An NVIDIA GPU. With none at hand, plans are for [`CudaBackend::default`].
pub fn cuda(backend: CudaBackend) -> Target {
    Target::new("cuda", DeviceKind::Gpu(GpuKind::Cuda), backend)
}
