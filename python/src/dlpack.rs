//! Borrows the memory behind a DLPack capsule.
//!
//! Invariant: a capsule is held, never consumed, so its producer frees the tensor when the last
//! reference goes. The producer is trusted to describe memory that exists, as the protocol requires.

use std::ffi::c_void;
use std::ptr::NonNull;

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tensmith::{DType, SharedBytes, TensorError, TensorMut, TensorRef};

// The values of `DLDeviceType`, `DLDataTypeCode` and the flags in dlpack.h.
const HOST_DEVICES: [i32; 2] = [1, 3];
const SIGNED: u8 = 0;
const UNSIGNED: u8 = 1;
const FLOAT: u8 = 2;
const BFLOAT: u8 = 4;
const BOOL: u8 = 6;
const READ_ONLY: u64 = 1;

/// `DLTensor`, which is also how `DLManagedTensor` starts.
#[repr(C)]
struct Header {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    header: Header,
}

/// The capsule's header and flags.
fn open(capsule: &Bound<'_, PyCapsule>) -> Result<(*mut Header, u64), String> {
    if capsule.is_valid_checked(Some(c"dltensor")) {
        return Ok((
            capsule.pointer_checked(Some(c"dltensor")).map_err(|cause| cause.to_string())?.as_ptr().cast(),
            0,
        ));
    }
    let pointer = capsule.pointer_checked(Some(c"dltensor_versioned"));
    let versioned: *mut Versioned = pointer.map_err(|_| "is not a fresh DLPack capsule")?.as_ptr().cast();
    // SAFETY: a capsule of this name holds a live `DLManagedTensorVersioned`. Every version starts
    // with its number, and the rest is read only if that is 1.
    unsafe {
        match (*versioned).major {
            1 => Ok((&raw mut (*versioned).header, (*versioned).flags)),
            major => Err(format!("uses version {major} of DLPack")),
        }
    }
}

/// Relabels a capsule of `u16`, since numpy cannot export `bf16` itself.
#[pyfunction]
pub fn as_bfloat16(capsule: Bound<'_, PyCapsule>) -> PyResult<Bound<'_, PyCapsule>> {
    let (header, _) = open(&capsule).map_err(PyBufferError::new_err)?;
    // SAFETY: the header was made for this capsule alone, and the width of its elements stays.
    unsafe { (*header).code = BFLOAT };
    Ok(capsule)
}

/// A tensor in another library's memory, which stays alive as long as this does.
pub struct Lent {
    _capsule: Py<PyCapsule>,
    dtype: DType,
    shape: Vec<usize>,
    /// `None` if it is row-major.
    strides: Option<Vec<usize>>,
    /// From the first element to the end of the last.
    bytes: NonNull<[u8]>,
    is_read_only: bool,
}

// SAFETY: `bytes` is plain memory that the capsule keeps alive, and pyo3 releases the capsule under the GIL.
unsafe impl Send for Lent {}
// SAFETY: as above, and the one way to write through a shared reference is `unsafe`.
unsafe impl Sync for Lent {}

impl Lent {
    /// The error continues a sentence that starts with the tensor's name.
    pub fn new(capsule: &Bound<'_, PyCapsule>) -> Result<Lent, String> {
        let (header, flags) = open(capsule)?;
        // SAFETY: the capsule keeps its header alive.
        let header = unsafe { &*header };
        if !HOST_DEVICES.contains(&header.device_type) {
            return Err("is not in host memory\nhelp: copy it to the CPU".into());
        }
        let dtype = dtype_of(header)
            .ok_or("has a dtype that tensmith lacks\nhelp: convert it to a real number type")?;
        let list = |start: *const i64| match usize::try_from(header.rank) {
            // SAFETY: the shape and the strides each have `rank` items.
            Ok(rank @ 1..) if !start.is_null() => unsafe { std::slice::from_raw_parts(start, rank) },
            _ => &[],
        };
        let shape: Vec<usize> = list(header.shape).iter().map(|&size| size as usize).collect();
        let (strides, count) = layout(&shape, list(header.strides))?;
        let first = NonNull::new(header.data.wrapping_add(header.byte_offset as usize));
        let first =
            if count == 0 { NonNull::<u64>::dangling().cast() } else { first.ok_or("has no memory")? };
        Ok(Lent {
            _capsule: capsule.clone().unbind(),
            bytes: NonNull::slice_from_raw_parts(first, count * dtype.size_bytes()),
            is_read_only: flags & READ_ONLY != 0,
            dtype,
            shape,
            strides,
        })
    }

    pub fn as_ref(&self) -> Result<TensorRef<'_>, TensorError> {
        match &self.strides {
            Some(strides) => TensorRef::strided(self.dtype, &self.shape, strides, self.bytes()),
            None => TensorRef::from_bytes(self.dtype, &self.shape, self.bytes()),
        }
    }

    /// # Safety
    /// Nothing else may read or write this memory while the result lives.
    pub unsafe fn as_mut(&self) -> Result<TensorMut<'_>, String> {
        if self.is_read_only || self.strides.is_some() {
            return Err("is read-only or not row-major\nhelp: pass a new array".into());
        }
        // SAFETY: the memory is writable and alive, and the caller has it to itself.
        let bytes = unsafe { &mut *self.bytes.as_ptr() };
        TensorMut::from_bytes(self.dtype, &self.shape, bytes).map_err(|cause| cause.to_string())
    }

    /// The tensor as a weight. It is copied only if it is not row-major.
    pub fn into_shared(self) -> Result<tensmith::Tensor, TensorError> {
        if self.strides.is_some() {
            return self.as_ref()?.to_tensor();
        }
        let (dtype, shape, len) = (self.dtype, self.shape.clone(), self.bytes.len());
        tensmith::Tensor::shared(dtype, &shape, std::sync::Arc::new(self), 0..len)
    }

    /// The bytes of each row of a matrix whose rows are contiguous. Any other tensor is one row.
    pub fn rows(&self) -> impl Iterator<Item = &[u8]> {
        let bytes = self.bytes();
        let (count, pitch, width) = match (&self.shape[..], self.strides.as_deref()) {
            (&[count, width], Some(&[pitch, 1])) => {
                (count, pitch * self.dtype.size_bytes(), width * self.dtype.size_bytes())
            }
            _ => (1, 0, bytes.len()),
        };
        (0..count).map(move |row| &bytes[row * pitch..][..width])
    }

    pub fn overlaps(&self, other: &Lent) -> bool {
        let [(a, a_end), (b, b_end)] =
            [self, other].map(|x| (x.bytes.addr().get(), x.bytes.addr().get() + x.bytes.len()));
        a.max(b) < a_end.min(b_end)
    }
}

impl SharedBytes for Lent {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the capsule keeps the memory alive, and the caller of `run` undertakes not to write to it.
        unsafe { self.bytes.as_ref() }
    }
}

fn dtype_of(header: &Header) -> Option<DType> {
    let code = |dtype: DType| match dtype {
        DType::Bool => BOOL,
        DType::BF16 => BFLOAT,
        _ if dtype.is_float() => FLOAT,
        _ if dtype.is_signed() => SIGNED,
        _ => UNSIGNED,
    };
    let described = (header.code, usize::from(header.bits), header.lanes);
    DType::ALL.iter().copied().find(|&dtype| (code(dtype), 8 * dtype.size_bytes(), 1) == described)
}

/// The strides unless they are row-major, and the number of elements from the first to the last.
fn layout(shape: &[usize], strides: &[i64]) -> Result<(Option<Vec<usize>>, usize), String> {
    let mut count = 1;
    let is_row_major = shape.iter().zip(strides).rev().all(|(&size, &stride)| {
        let fits = size == 1 || stride == count as i64;
        count *= size;
        fits
    });
    if is_row_major || shape.contains(&0) {
        return Ok((None, shape.iter().product()));
    }
    let strides: Result<Vec<usize>, _> = strides.iter().map(|&stride| usize::try_from(stride)).collect();
    let strides = strides.map_err(|_| "has a negative stride\nhelp: copy it, or pass it as a numpy array")?;
    let last: usize = shape.iter().zip(&strides).map(|(size, stride)| (size - 1) * stride).sum();
    Ok((Some(strides), last + 1))
}
