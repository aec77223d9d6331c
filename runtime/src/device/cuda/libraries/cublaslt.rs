//! cuBLASLt, as `cublasLt.h` declares it.

use std::ffi::{c_int, c_void};

use super::cuda::CUstream;

handles!(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatmulPreference_t, cublasLtMatrixLayout_t);

pub type cublasStatus_t = c_int;
pub const CUBLAS_STATUS_SUCCESS: cublasStatus_t = 0;

pub const CUDA_R_32F: c_int = 0;
pub const CUDA_R_16F: c_int = 2;
pub const CUDA_R_16BF: c_int = 14;
pub const CUBLAS_COMPUTE_32F: c_int = 68;
pub const CUBLAS_COMPUTE_32F_FAST_TF32: c_int = 77;

pub const CUBLASLT_EPILOGUE_DEFAULT: c_int = 1;
pub const CUBLASLT_EPILOGUE_RELU: c_int = 2;
pub const CUBLASLT_EPILOGUE_BIAS: c_int = 4;
pub const CUBLASLT_EPILOGUE_RELU_BIAS: c_int = 6;
pub const CUBLASLT_EPILOGUE_GELU: c_int = 32;
pub const CUBLASLT_EPILOGUE_GELU_BIAS: c_int = 36;

pub const CUBLASLT_MATMUL_DESC_TRANSA: c_int = 3;
pub const CUBLASLT_MATMUL_DESC_TRANSB: c_int = 4;
pub const CUBLASLT_MATMUL_DESC_EPILOGUE: c_int = 7;
pub const CUBLASLT_MATMUL_DESC_BIAS_POINTER: c_int = 8;
pub const CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE: c_int = 10;
pub const CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: c_int = 5;
pub const CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: c_int = 6;

pub const CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: c_int = 1;
pub const CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: c_int = 3;
pub const CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: c_int = 5;
pub const CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: c_int = 6;
pub const CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: c_int = 7;
pub const CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: c_int = 8;
pub const CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE: c_int = 2;

#[repr(C)]
#[derive(Default)]
pub struct cublasLtMatmulAlgo_t([u64; 8]);

#[repr(C)]
#[derive(Default)]
pub struct cublasLtMatmulHeuristicResult_t {
    pub algorithm: cublasLtMatmulAlgo_t,
    pub workspace_bytes: usize,
    _state: cublasStatus_t,
    _waves: f32,
    _reserved: [c_int; 4],
}

const SOURCE: super::Source =
    super::Source { name: "cublasLt", windows_file: "cublasLt64_13.dll", pypi_package: "nvidia-cublas" };

/// # Safety
/// The files of this name are NVIDIA's.
unsafe fn open() -> Result<libloading::Library, String> {
    // SAFETY: this is the caller's promise, and every version has the function, with this type.
    SOURCE.choose(|file| unsafe {
        let library = libloading::Library::new(file).ok()?;
        let version = library.get::<unsafe extern "C" fn() -> usize>("cublasLtGetVersion").ok()?();
        // That is `10000 * major + 100 * minor + patch`.
        Some((library, (version / 10_000).try_into().ok()?))
    })
}

functions! {
    fn cublasLtCreate(handle: *mut cublasLtHandle_t);
    fn cublasLtMatmul(
        handle: cublasLtHandle_t, operation: cublasLtMatmulDesc_t, alpha: *const c_void,
        a: *const c_void, a_layout: cublasLtMatrixLayout_t, b: *const c_void, b_layout: cublasLtMatrixLayout_t,
        beta: *const c_void,
        c: *const c_void, c_layout: cublasLtMatrixLayout_t, d: *mut c_void, d_layout: cublasLtMatrixLayout_t,
        algorithm: *const cublasLtMatmulAlgo_t, workspace: *mut c_void, workspace_bytes: usize,
        stream: CUstream,
    );
    fn cublasLtMatmulAlgoGetHeuristic(
        handle: cublasLtHandle_t, operation: cublasLtMatmulDesc_t,
        a_layout: cublasLtMatrixLayout_t, b_layout: cublasLtMatrixLayout_t,
        c_layout: cublasLtMatrixLayout_t, d_layout: cublasLtMatrixLayout_t,
        preference: cublasLtMatmulPreference_t,
        wanted: c_int, algorithms: *mut cublasLtMatmulHeuristicResult_t, found: *mut c_int,
    );
    fn cublasLtMatmulDescCreate(operation: *mut cublasLtMatmulDesc_t, compute: c_int, scale: c_int);
    fn cublasLtMatmulDescSetAttribute(
        operation: cublasLtMatmulDesc_t, setting: c_int, value: *const c_void, bytes: usize,
    );
    fn cublasLtMatmulDescDestroy(operation: cublasLtMatmulDesc_t);
    fn cublasLtMatrixLayoutCreate(
        layout: *mut cublasLtMatrixLayout_t, dtype: c_int, rows: u64, cols: u64, pitch: i64,
    );
    fn cublasLtMatrixLayoutSetAttribute(
        layout: cublasLtMatrixLayout_t, setting: c_int, value: *const c_void, bytes: usize,
    );
    fn cublasLtMatrixLayoutDestroy(layout: cublasLtMatrixLayout_t);
    fn cublasLtMatmulPreferenceCreate(preference: *mut cublasLtMatmulPreference_t);
    fn cublasLtMatmulPreferenceSetAttribute(
        preference: cublasLtMatmulPreference_t, setting: c_int, value: *const c_void, bytes: usize,
    );
    fn cublasLtMatmulPreferenceDestroy(preference: cublasLtMatmulPreference_t);
}
