//! The driver, as `cuda.h` declares it.

use std::ffi::{c_char, c_int, c_uint, c_void};

/// The first version of the driver that takes what NVRTC makes.
const LEAST_VERSION: c_int = 1000 * super::MAJOR_VERSION;

handles!(CUcontext, CUevent, CUfunction, CUgraph, CUgraphExec, CUmodule, CUstream);

pub type CUresult = c_int;
pub const CUDA_SUCCESS: CUresult = 0;
pub const CUDA_ERROR_OUT_OF_MEMORY: CUresult = 2;

pub const CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: c_int = 16;
pub const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: c_int = 75;
pub const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: c_int = 76;
pub const CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;
pub const CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: c_int = 4;
pub const CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: c_int = 6;

pub const CU_EVENT_DISABLE_TIMING: c_uint = 2;
pub const CU_STREAM_NON_BLOCKING: c_uint = 1;
pub const CU_STREAM_CAPTURE_MODE_RELAXED: c_int = 2;
pub const CU_STREAM_CAPTURE_STATUS_NONE: c_int = 0;

pub const CU_TENSOR_MAP_DATA_TYPE_UINT8: c_int = 0;
pub const CU_TENSOR_MAP_DATA_TYPE_UINT16: c_int = 1;
pub const CU_TENSOR_MAP_DATA_TYPE_UINT32: c_int = 2;
pub const CU_TENSOR_MAP_SWIZZLE_32B: c_int = 1;
pub const CU_TENSOR_MAP_SWIZZLE_64B: c_int = 2;
pub const CU_TENSOR_MAP_SWIZZLE_128B: c_int = 3;
pub const CU_TENSOR_MAP_INTERLEAVE_NONE: c_int = 0;
pub const CU_TENSOR_MAP_L2_PROMOTION_L2_256B: c_int = 3;
pub const CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE: c_int = 0;

#[repr(C, align(128))]
pub struct CUtensorMap {
    pub opaque: [u64; 16],
}

/// Its value is a union of 64 bytes. The attributes that are used here have up to three numbers at its start.
#[repr(C, align(8))]
pub struct CUlaunchAttribute {
    id: c_int,
    _padding: u32,
    numbers: [c_uint; 3],
    _rest: [u32; 13],
}

impl CUlaunchAttribute {
    pub fn new(id: c_int, numbers: [c_uint; 3]) -> CUlaunchAttribute {
        CUlaunchAttribute { id, _padding: 0, numbers, _rest: [0; 13] }
    }
}

#[repr(C)]
pub struct CUlaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: CUstream,
    pub attributes: *mut CUlaunchAttribute,
    pub attribute_count: c_uint,
}

/// # Safety
/// The file of this name is NVIDIA's.
unsafe fn open() -> Result<libloading::Library, String> {
    type Version = unsafe extern "C" fn(*mut c_int) -> CUresult;
    let file = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    // SAFETY: this is the caller's promise, and every version has this function, with this type.
    unsafe {
        let library = libloading::Library::new(file)
            .map_err(|_| format!("there is no NVIDIA driver ({file} was not found)"))?;
        let mut version = 0;
        // If this fails, so does `cuInit`, which says why.
        let status = library.get::<Version>("cuDriverGetVersion").map(|ask| ask(&mut version));
        if matches!(status, Ok(CUDA_SUCCESS)) && version < LEAST_VERSION {
            let (found, least) = (version / 1000, super::MAJOR_VERSION);
            return Err(format!("the driver is for CUDA {found}, and {least} is the least"));
        }
        Ok(library)
    }
}

functions! {
    fn cuInit(flags: c_uint);
    fn cuGetErrorString(error: CUresult, text: *mut *const c_char);

    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut c_int, ordinal: c_int);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int);
    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: c_int);
    fn cuCtxPushCurrent_v2(context: CUcontext);
    fn cuCtxPopCurrent_v2(context: *mut CUcontext);

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemAlloc_v2(address: *mut u64, bytes: usize);
    fn cuMemFree_v2(address: u64);
    fn cuMemsetD8_v2(address: u64, byte: u8, bytes: usize);
    fn cuMemsetD8Async(address: u64, byte: u8, bytes: usize, stream: CUstream);
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, bytes: usize, stream: CUstream);
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: CUstream);
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: CUstream);

    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    fn cuEventCreate(event: *mut CUevent, flags: c_uint);
    fn cuEventDestroy_v2(event: CUevent);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuEventSynchronize(event: CUevent);

    fn cuStreamIsCapturing(stream: CUstream, status: *mut c_int);
    fn cuStreamBeginCapture_v2(stream: CUstream, mode: c_int);
    fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    fn cuGraphDestroy(graph: CUgraph);
    fn cuGraphInstantiateWithFlags(ready: *mut CUgraphExec, graph: CUgraph, flags: u64);
    fn cuGraphLaunch(ready: CUgraphExec, stream: CUstream);
    fn cuGraphExecDestroy(ready: CUgraphExec);

    fn cuModuleLoadData(module: *mut CUmodule, code: *const c_void);
    fn cuModuleUnload(module: CUmodule);
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    fn cuFuncSetAttribute(function: CUfunction, attribute: c_int, value: c_int);
    fn cuLaunchKernelEx(
        config: *const CUlaunchConfig, function: CUfunction, arguments: *mut *mut c_void, extra: *mut *mut c_void,
    );

    fn cuTensorMapEncodeTiled(
        map: *mut CUtensorMap, data_type: c_int, rank: u32, address: *mut c_void,
        shape: *const u64, strides: *const u64, box_shape: *const u32, steps: *const u32,
        interleave: c_int, swizzle: c_int, promotion: c_int, fill: c_int,
    );
    fn cuTensorMapEncodeIm2col(
        map: *mut CUtensorMap, data_type: c_int, rank: u32, address: *mut c_void,
        shape: *const u64, strides: *const u64, lower_corner: *const c_int, upper_corner: *const c_int,
        channels: u32, pixels: u32, steps: *const u32,
        interleave: c_int, swizzle: c_int, promotion: c_int, fill: c_int,
    );
}
