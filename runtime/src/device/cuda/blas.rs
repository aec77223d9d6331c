//! Batched products through cuBLASLt.
//!
//! Its matrices are column-major, so it is asked for the transpose: `outᵀ = bᵀ @ aᵀ`.
//! Invariant: partial sums stay in `f32`, however the library splits a product.

use std::ffi::{c_int, c_void};
use std::ptr::{from_ref, null_mut, without_provenance_mut};
use std::sync::{Mutex, PoisonError};

use rustc_hash::FxHashMap;
use tensmith_codegen::cuda::ALIGNMENT_BYTES;
use tensmith_ir::{DType, UnaryOp};

use super::driver::{Gpu, Raw};
use super::libraries::cublaslt::{self as sys, cublasStatus_t as Status};
use super::queue::Launcher;
use crate::device::{Contents, DeviceError, Memory};

/// What NVIDIA advises for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
const MAX_PLANS: usize = 4096;

/// A batch of matrices, in elements. Each of its lines starts at a multiple of [`ALIGNMENT_BYTES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Layout {
    pub stride: i64,
    pub pitch: i64,
    pub is_column_major: bool,
}

/// What is added to the product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Addend {
    None,
    /// An aligned row for each product, this far apart, that is not scaled.
    Row {
        stride: i64,
    },
    Matrices(Layout),
}

/// All that the choice of an algorithm depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    /// The number of products, and `m`, `n` and `k`.
    pub sizes: [usize; 4],
    pub operands: DType,
    pub result: DType,
    pub allows_tf32: bool,
    pub a: Layout,
    pub b: Layout,
    pub out: Layout,
    pub addend: Addend,
    pub activation: Option<UnaryOp>,
}

/// The library's handle for one GPU, once there has been a matmul.
#[derive(Default)]
pub(super) struct Library(Mutex<Option<Raw<sys::cublasLtHandle_t>>>);

/// One queue's algorithms.
#[derive(Default)]
pub(super) struct PreparedCalls {
    prepared: FxHashMap<Problem, PreparedCall>,
    workspace: Option<Memory>,
}

struct PreparedCall {
    handle: Raw<sys::cublasLtHandle_t>,
    operation: Descriptor,
    /// In the library's order: `b`, `a`, the addend, the result.
    layouts: [Descriptor; 4],
    algorithm: sys::cublasLtMatmulHeuristicResult_t,
}

impl PreparedCalls {
    pub fn held_bytes(&self) -> u64 {
        self.workspace.as_ref().map_or(0, |memory| memory.slice().bytes)
    }
}

impl Problem {
    /// Starts the product.
    ///
    /// # Safety
    /// The context is entered, and the addresses of `a`, `b`, the addend and the result are of live
    /// memory with this problem's layouts.
    pub unsafe fn start(
        &self,
        addresses: [u64; 4],
        [alpha, beta]: [f32; 2],
        launcher: &mut Launcher,
    ) -> Result<(), DeviceError> {
        let (gpu, PreparedCalls { prepared, workspace }) = (launcher.gpu, &mut launcher.prepared);
        if !prepared.contains_key(self) {
            if prepared.len() >= MAX_PLANS {
                prepared.clear();
            }
            prepared.insert(*self, self.plan(gpu)?);
        }
        let PreparedCall { handle, operation, layouts, algorithm } = &prepared[self];
        // It never moves, since graphs keep its address.
        if algorithm.workspace_bytes > 0 && workspace.is_none() {
            *workspace = Some(gpu.allocate(WORKSPACE_BYTES as u64, Contents::Unspecified)?);
        }
        let scratch = workspace.as_ref().map(Memory::slice).unwrap_or_default();
        let pointer = |address: u64| without_provenance_mut::<c_void>(address as usize);
        let [a, b, addend, out] = addresses.map(pointer);
        let (c, beta) = if let Addend::Matrices(_) = self.addend { (addend, beta) } else { (out, 0.0) };
        let [b_layout, a_layout, c_layout, out_layout] = layouts.each_ref().map(|layout| layout.handle.0);
        // SAFETY: the plan was made for these layouts, and the caller vouches for the memory.
        unsafe {
            if let Addend::Row { .. } = self.addend {
                operation.set(
                    gpu,
                    sys::cublasLtMatmulDescSetAttribute,
                    sys::CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                    addend,
                )?;
            }
            #[rustfmt::skip]
            let started = sys::cublasLtMatmul(
                handle.0, operation.handle.0, from_ref(&alpha).cast(), b, b_layout, a, a_layout, from_ref(&beta).cast(), c, c_layout,
                out, out_layout, &algorithm.algorithm, pointer(scratch.address), scratch.bytes as usize, launcher.stream.0,
            );
            check(gpu, started)
        }
    }

    fn plan(&self, gpu: &Gpu) -> Result<PreparedCall, DeviceError> {
        let [count, m, n, k] = self.sizes;
        let compute = if self.allows_tf32 && self.operands == DType::F32 {
            sys::CUBLAS_COMPUTE_32F_FAST_TF32
        } else {
            sys::CUBLAS_COMPUTE_32F
        };
        let epilogue = match (matches!(self.addend, Addend::Row { .. }), self.activation) {
            (false, None) => sys::CUBLASLT_EPILOGUE_DEFAULT,
            (true, None) => sys::CUBLASLT_EPILOGUE_BIAS,
            (false, Some(UnaryOp::Relu)) => sys::CUBLASLT_EPILOGUE_RELU,
            (true, Some(UnaryOp::Relu)) => sys::CUBLASLT_EPILOGUE_RELU_BIAS,
            (false, Some(UnaryOp::GeluTanh)) => sys::CUBLASLT_EPILOGUE_GELU,
            (true, Some(UnaryOp::GeluTanh)) => sys::CUBLASLT_EPILOGUE_GELU_BIAS,
            (_, Some(op)) => unreachable!("the library is not offered `{}`", op.name()),
        };
        let addend = if let Addend::Matrices(layout) = self.addend { layout } else { self.out };

        // SAFETY: each setting is given a value of the type that the library documents for it.
        unsafe {
            let handle = gpu.blas.handle(gpu)?;
            let create = |place| sys::cublasLtMatmulDescCreate(place, compute, data_type(DType::F32));
            let operation = Descriptor::new(gpu, create, sys::cublasLtMatmulDescDestroy)?;
            let set = sys::cublasLtMatmulDescSetAttribute;
            operation.set(gpu, set, sys::CUBLASLT_MATMUL_DESC_TRANSA, i32::from(self.b.is_column_major))?;
            operation.set(gpu, set, sys::CUBLASLT_MATMUL_DESC_TRANSB, i32::from(self.a.is_column_major))?;
            operation.set(gpu, set, sys::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32)?;
            if let Addend::Row { stride } = self.addend {
                operation.set(gpu, set, sys::CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, stride)?;
                // Only its alignment matters yet.
                operation.set(gpu, set, sys::CUBLASLT_MATMUL_DESC_BIAS_POINTER, 16u64)?;
            }

            let describe = |layout: Layout, dtype: DType, rows: usize, cols: usize| {
                let (length, lines) = if layout.is_column_major { (rows, cols) } else { (cols, rows) };
                let create = |place| {
                    sys::cublasLtMatrixLayoutCreate(
                        place,
                        data_type(dtype),
                        length as u64,
                        lines as u64,
                        layout.pitch,
                    )
                };
                let (described, set) = (
                    Descriptor::new(gpu, create, sys::cublasLtMatrixLayoutDestroy)?,
                    sys::cublasLtMatrixLayoutSetAttribute,
                );
                if count > 1 {
                    described.set(gpu, set, sys::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, count as i32)?;
                    described.set(
                        gpu,
                        set,
                        sys::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                        layout.stride,
                    )?;
                }
                Ok::<_, DeviceError>(described)
            };
            let layouts = [
                describe(self.b, self.operands, k, n)?,
                describe(self.a, self.operands, m, k)?,
                describe(addend, self.result, m, n)?,
                describe(self.out, self.result, m, n)?,
            ];

            let preference = Descriptor::new(
                gpu,
                |place| sys::cublasLtMatmulPreferenceCreate(place),
                sys::cublasLtMatmulPreferenceDestroy,
            )?;
            let (set, in_f32) =
                (sys::cublasLtMatmulPreferenceSetAttribute, sys::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
            preference.set(
                gpu,
                set,
                sys::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                WORKSPACE_BYTES as u64,
            )?;
            preference.set(gpu, set, sys::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_f32 as u32)?;
            for operand in [
                sys::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                sys::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                sys::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                sys::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
            ] {
                preference.set(gpu, set, operand, ALIGNMENT_BYTES as u32)?;
            }

            let ([b, a, c, d], mut algorithm, mut found) =
                (layouts.each_ref().map(|layout| layout.handle.0), Default::default(), 0);
            let searched = sys::cublasLtMatmulAlgoGetHeuristic(
                handle.0,
                operation.handle.0,
                b,
                a,
                c,
                d,
                preference.handle.0,
                1,
                &mut algorithm,
                &mut found,
            );
            if searched != sys::CUBLAS_STATUS_SUCCESS || found == 0 {
                let dtype = self.operands;
                return Err(gpu.failed(format!(
                    "cuBLASLt has no algorithm for {dtype}[{count}, {m}, {k}] @ {dtype}[{count}, {k}, {n}] (status {searched})"
                )));
            }
            Ok(PreparedCall { handle, operation, layouts, algorithm })
        }
    }
}

impl Library {
    fn handle(&self, gpu: &Gpu) -> Result<Raw<sys::cublasLtHandle_t>, DeviceError> {
        let mut handle = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(handle) = *handle {
            return Ok(handle);
        }
        let mut created = null_mut();
        // SAFETY: the library was found when the GPU was opened.
        check(gpu, unsafe { sys::cublasLtCreate(&mut created) })?;
        Ok(*handle.insert(Raw(created)))
    }
}

fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F16 => sys::CUDA_R_16F,
        DType::BF16 => sys::CUDA_R_16BF,
        _ => sys::CUDA_R_32F,
    }
}

fn check(gpu: &Gpu, status: Status) -> Result<(), DeviceError> {
    if status == sys::CUBLAS_STATUS_SUCCESS {
        Ok(())
    } else {
        Err(gpu.failed(format!("cuBLASLt failed with status {status}")))
    }
}

struct Descriptor {
    handle: Raw<*mut c_void>,
    destroy: unsafe fn(*mut c_void) -> Status,
}

impl Descriptor {
    fn new(
        gpu: &Gpu,
        create: impl FnOnce(*mut *mut c_void) -> Status,
        destroy: unsafe fn(*mut c_void) -> Status,
    ) -> Result<Self, DeviceError> {
        let mut handle = null_mut();
        check(gpu, create(&mut handle)).map(|()| Descriptor { handle: Raw(handle), destroy })
    }

    /// # Safety
    /// `value` has the type of the setting.
    unsafe fn set<V>(
        &self,
        gpu: &Gpu,
        set: unsafe fn(*mut c_void, c_int, *const c_void, usize) -> Status,
        setting: c_int,
        value: V,
    ) -> Result<(), DeviceError> {
        // SAFETY: the library copies the value's bytes.
        check(gpu, unsafe { set(self.handle.0, setting, from_ref(&value).cast(), size_of::<V>()) })
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is this value's alone, and launches do not keep it.
        unsafe { (self.destroy)(self.handle.0) };
    }
}
