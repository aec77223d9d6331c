//! NVIDIA GPUs, through libraries that are loaded at run time: the driver, NVRTC and cuBLASLt.
//!
//! Invariant: nothing calls into one of them before [`CudaDevice::open`] has found it, and every call
//! leaves the thread's current context as it was.

mod blas;
mod cache;
mod code;
mod compiler;
mod driver;
mod graphs;
mod libraries;
mod library;
mod queue;
mod tensor_map;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

pub use compiler::compile_source;
use driver::Gpu;
use tensmith_codegen::backends;
use tensmith_codegen::cuda::CudaBackend;
use tensmith_schedule::{DeviceId, Schedule, Target};

use super::{Code, Contents, Device, DeviceError, Memory, Queue, Sizes};

/// One GPU, in the context that other libraries in the process use too.
pub struct CudaDevice {
    target: Target,
    gpu: &'static Gpu,
}

impl CudaDevice {
    /// The GPU with this number. It stays open for the rest of the process.
    pub fn open(ordinal: usize) -> Result<Arc<CudaDevice>, DeviceError> {
        static OPEN: Mutex<BTreeMap<usize, Arc<CudaDevice>>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = open.get(&ordinal) {
            return Ok(device.clone());
        }
        let name = if ordinal == 0 { "cuda".into() } else { format!("cuda:{ordinal}") };
        let gpu = Gpu::open(ordinal, &name)
            .map_err(|reason| DeviceError::Unavailable { device: name.clone(), reason })?;
        let backend = CudaBackend {
            capability: gpu.planned_generation,
            multiprocessors: gpu.multiprocessors,
            is_imitated: false,
        };
        let device =
            CudaDevice { target: Target { name, ..backends::cuda(backend) }, gpu: Box::leak(Box::new(gpu)) };
        Ok(open.entry(ordinal).or_insert(Arc::new(device)).clone())
    }
}

impl fmt::Debug for CudaDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaDevice({}, {})", self.target.name, self.gpu.architecture())
    }
}

impl Device for CudaDevice {
    fn target(&self) -> &Target {
        &self.target
    }

    fn capacity_bytes(&self) -> u64 {
        self.gpu.capacity_bytes
    }

    fn free_bytes(&self) -> u64 {
        self.gpu.free_bytes().unwrap_or(0)
    }

    fn allocate(&self, bytes: u64, contents: Contents) -> Result<Memory, DeviceError> {
        self.gpu.allocate(bytes, contents)
    }

    fn compile(
        &self,
        schedule: &Schedule,
        id: DeviceId,
        sizes: &mut Sizes,
    ) -> Result<Box<dyn Code>, DeviceError> {
        Ok(Box::new(code::CudaCode::compile(self.gpu, schedule, id, sizes)?))
    }

    fn queue(&self) -> Result<Box<dyn Queue>, DeviceError> {
        Ok(Box::new(queue::CudaQueue::new(self.gpu)?))
    }
}
