//! A GPU's context, its memory, and handles that free themselves.

use std::ffi::{CStr, c_int};
use std::ptr::{null, null_mut};

use super::blas::Library;
use super::compiler::Modules;
use super::libraries::cuda::{self as sys, CUresult};
use super::libraries::{cublaslt, nvrtc};
use crate::device::{Contents, DeviceError, DeviceSlice, Memory};

/// A handle of the driver or of a library, which any thread may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Raw<T>(pub T);

// SAFETY: CUDA's handles belong to a context, not to a thread, and its calls lock what they share.
unsafe impl<T> Send for Raw<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Raw<*mut T> {}

pub(super) struct Gpu {
    name: String,
    context: Raw<sys::CUcontext>,
    /// The compute capability, such as 90.
    pub generation: u32,
    /// The one whose methods it uses, which `TENSMITH_CUDA_ISA` may lower.
    pub planned_generation: u32,
    pub multiprocessors: u32,
    pub capacity_bytes: u64,
    pub modules: Modules,
    pub blas: Library,
}

/// While this lives, the GPU's context is the thread's.
pub(super) struct Entered(());

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: `Gpu::enter` pushed a context on this thread.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

fn planned_generation(own: u32) -> Result<u32, String> {
    /// Of the GPUs without Hopper's instructions, this kind has the least shared memory.
    const SMALL_AMPERE: u32 = 86;
    match &*std::env::var_os("TENSMITH_CUDA_ISA").unwrap_or_default().to_string_lossy() {
        "" => Ok(own),
        "ampere" => Ok(SMALL_AMPERE),
        other => Err(format!("TENSMITH_CUDA_ISA is `{other}`, and it can only be `ampere`")),
    }
}

impl Gpu {
    /// The error completes "it is not available: ...".
    pub fn open(ordinal: usize, name: &str) -> Result<Gpu, String> {
        let check =
            |result: CUresult| if result == sys::CUDA_SUCCESS { Ok(()) } else { Err(describe(result)) };
        // SAFETY: each library is found before it is called, and each pointer is to a local of the right type.
        unsafe {
            sys::find()?;
            let (mut count, mut device, mut capacity, mut context) = (0, 0, 0, null_mut());
            check(sys::cuInit(0))?;
            check(sys::cuDeviceGetCount(&mut count))?;
            if ordinal >= count as usize {
                return Err(format!("the number of GPUs is {count}"));
            }
            check(sys::cuDeviceGet(&mut device, ordinal as c_int))?;
            let attribute = |attribute: c_int| {
                let mut value = 0;
                check(sys::cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value as u32)
            };
            let major = attribute(sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let minor = attribute(sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            if major < 8 {
                return Err(format!("its compute capability is {major}.{minor}, and 8.0 is the least"));
            }
            let generation = 10 * major + minor;
            nvrtc::find()?;
            cublaslt::find()?;
            check(sys::cuDeviceTotalMem_v2(&mut capacity, device))?;
            check(sys::cuDevicePrimaryCtxRetain(&mut context, device))?;
            Ok(Gpu {
                name: name.into(),
                context: Raw(context),
                generation,
                planned_generation: planned_generation(generation)?,
                multiprocessors: attribute(sys::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
                capacity_bytes: capacity as u64,
                modules: Modules::default(),
                blas: Library::default(),
            })
        }
    }

    pub fn is_hopper(&self) -> bool {
        self.planned_generation == 90
    }

    /// Its name for NVRTC.
    pub fn architecture(&self) -> String {
        format!("sm_{}{}", self.generation, if self.is_hopper() { "a" } else { "" })
    }

    pub fn enter(&self) -> Result<Entered, DeviceError> {
        // SAFETY: the context is never released.
        self.check("entering its context", unsafe { sys::cuCtxPushCurrent_v2(self.context.0) })
            .map(|()| Entered(()))
    }

    pub fn failed(&self, cause: impl ToString) -> DeviceError {
        DeviceError::Failed { device: self.name.clone(), cause: cause.to_string() }
    }

    #[inline]
    pub fn check(&self, doing: &str, result: CUresult) -> Result<(), DeviceError> {
        if result == sys::CUDA_SUCCESS {
            Ok(())
        } else {
            Err(self.failed(format!("{doing}: {}", describe(result))))
        }
    }

    /// The handle that `create` writes, which `destroy` will be called on.
    pub fn own<T>(
        &'static self,
        doing: &str,
        create: impl FnOnce(*mut *mut T) -> CUresult,
        destroy: unsafe fn(*mut T) -> CUresult,
    ) -> Result<Owned<*mut T>, DeviceError> {
        let (_entered, mut handle) = (self.enter()?, null_mut());
        self.check(doing, create(&mut handle))?;
        Ok(Owned { gpu: self, handle: Raw(handle), destroy })
    }

    pub fn free_bytes(&self) -> Result<u64, DeviceError> {
        let (_entered, mut free, mut total) = (self.enter()?, 0, 0);
        // SAFETY: the pointers are to locals.
        self.check("asking for its free memory", unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) })?;
        Ok(free as u64)
    }

    pub fn allocate(&'static self, bytes: u64, contents: Contents) -> Result<Memory, DeviceError> {
        if bytes == 0 {
            return Ok(Memory::new(DeviceSlice::default(), ()));
        }
        let (_entered, mut address) = (self.enter()?, 0);
        // SAFETY: the pointers are to locals, and the memory that is set was just allocated.
        unsafe {
            let result = if bytes > self.capacity_bytes {
                sys::CUDA_ERROR_OUT_OF_MEMORY
            } else {
                sys::cuMemAlloc_v2(&mut address, bytes as usize)
            };
            if result == sys::CUDA_ERROR_OUT_OF_MEMORY {
                let (device, free) = (self.name.clone(), self.free_bytes()?);
                return Err(DeviceError::OutOfMemory { device, needed: bytes, free });
            }
            self.check("allocating", result)?;
            let memory = Memory::new(DeviceSlice { address, bytes }, Allocation { gpu: self, address });
            if contents == Contents::Zeros {
                self.check("clearing memory", sys::cuMemsetD8_v2(address, 0, bytes as usize))?;
                self.check("clearing memory", sys::cuStreamSynchronize(null_mut()))?;
            }
            Ok(memory)
        }
    }
}

fn describe(result: CUresult) -> String {
    let mut text = null();
    // SAFETY: the driver gives a static string, or leaves the pointer null.
    unsafe {
        sys::cuGetErrorString(result, &mut text);
        if text.is_null() { format!("error {result}") } else { CStr::from_ptr(text).to_string_lossy().into() }
    }
}

/// A handle that is destroyed on drop.
pub(super) struct Owned<T: Copy> {
    gpu: &'static Gpu,
    handle: Raw<T>,
    destroy: unsafe fn(T) -> CUresult,
}

impl<T: Copy> Owned<T> {
    pub fn get(&self) -> T {
        self.handle.0
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        if let Ok(_entered) = self.gpu.enter() {
            // SAFETY: the handle is this value's alone. The driver lets work that uses it finish first.
            unsafe { (self.destroy)(self.handle.0) };
        }
    }
}

struct Allocation {
    gpu: &'static Gpu,
    address: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Ok(_entered) = self.gpu.enter() {
            // SAFETY: the memory is this value's alone, and freeing waits for work that is under way.
            unsafe { sys::cuMemFree_v2(self.address) };
        }
    }
}
