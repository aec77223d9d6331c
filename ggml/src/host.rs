//! The ggml that loaded the plugin: its version, and the functions that the plugin calls.
//!
//! Invariant: nothing is linked. Functions, ops and types are all found by name at run time, so one
//! library serves versions that number them differently.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::abi;
use crate::system::symbol;

pub struct Host {
    pub version: &'static str,
    pub api: c_int,
    pub op_desc: unsafe extern "C" fn(*const abi::Tensor) -> *const c_char,
    pub type_name: unsafe extern "C" fn(c_int) -> *const c_char,
    pub buffer_usage: unsafe extern "C" fn(*mut c_void) -> c_int,
    pub buffer_is_host: unsafe extern "C" fn(*mut c_void) -> bool,
}

/// ggml's host memory, which the plugin offers as its own.
pub struct Buffers {
    pub cpu_type: extern "C" fn() -> *mut c_void,
    pub type_is_host: unsafe extern "C" fn(*mut c_void) -> bool,
    pub from_pointer: unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void,
}

impl Host {
    /// The ggml of this process, or why the plugin cannot work with it.
    pub fn find() -> Result<(Host, Buffers), String> {
        // SAFETY: each function is given the type that ggml's headers declare for it, and the names
        // that ggml returns are literals.
        unsafe {
            let version = text(function::<extern "C" fn() -> *const c_char>(c"ggml_version")?());
            let api = api_of(version, symbol(c"ggml_backend_buft_alloc_buffer_n").is_some())?;
            let overhead = function::<extern "C" fn() -> usize>(c"ggml_tensor_overhead")?();
            if overhead != abi::OBJECT_SIZE + size_of::<abi::Tensor>() {
                let help = "help: build ggml with the default GGML_MAX_NAME";
                return Err(format!("this build of ggml {version} has tensors of another size\n{help}"));
            }
            let host = Host {
                version,
                api,
                op_desc: function(c"ggml_op_desc")?,
                type_name: function(c"ggml_type_name")?,
                buffer_usage: function(c"ggml_backend_buffer_get_usage")?,
                buffer_is_host: function(c"ggml_backend_buffer_is_host")?,
            };
            let buffers = Buffers {
                cpu_type: function(c"ggml_backend_cpu_buffer_type")?,
                type_is_host: function(c"ggml_backend_buft_is_host")?,
                from_pointer: function(c"ggml_backend_cpu_buffer_from_ptr")?,
            };
            Ok((host, buffers))
        }
    }
}

/// ggml does not export its API number, but API 3 came with the allocation of many tensors at once.
/// Tables have changed under one API number before, so versions older than those tested are refused.
pub fn api_of(version: &str, allocates_many: bool) -> Result<c_int, String> {
    let mut numbers = version.split(['.', '-']).map(|number| number.parse::<u32>().ok());
    match (numbers.next().flatten(), numbers.next().flatten(), allocates_many) {
        (Some(0), Some(12..), false) => Ok(2),
        (Some(0), Some(12..), true) | (Some(1), Some(_), true) => Ok(3),
        _ => Err(format!(
            "ggml {version} has an unknown back-end API\n\
             help: use ggml 0.12 or later with API 2, or ggml 1 with API 3"
        )),
    }
}

/// A string of ggml's that is never freed.
///
/// # Safety
/// `name` is null or such a string.
pub unsafe fn text(name: *const c_char) -> &'static str {
    // SAFETY: the caller vouches for a pointer that is not null.
    if name.is_null() { "" } else { unsafe { CStr::from_ptr(name) }.to_str().unwrap_or("") }
}

/// # Safety
/// `F` is the type of a pointer to the function with this name.
pub unsafe fn function<F: Copy>(name: &CStr) -> Result<F, String> {
    let help = "help: the program must use ggml as a shared library";
    let address = symbol(name).ok_or_else(|| format!("the program has no function {name:?}\n{help}"))?;
    // SAFETY: a function pointer is an address, and the caller vouches for its type.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}
