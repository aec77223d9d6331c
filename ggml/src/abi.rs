//! ggml's structs, as they lie in memory in back-end APIs 2 and 3.
//!
//! Invariant: fields have ggml's names, and `ggml/tests/ggml_layouts.rs` checks each against its headers.
//! The structs in which the two APIs differ, those of buffers, are opaque here.

#![allow(missing_docs)]

use std::ffi::{c_char, c_int, c_void};

/// An optional entry of a table that this plugin leaves out.
pub type Absent = Option<extern "C" fn()>;

pub const MAX_SRC: usize = 10;
pub const MAX_PARAMS: usize = 16;
/// What a context spends on a tensor besides the struct.
pub const OBJECT_SIZE: usize = 32;

pub const STATUS_ALLOC_FAILED: c_int = -2;
pub const STATUS_FAILED: c_int = -1;
pub const STATUS_SUCCESS: c_int = 0;
pub const STATUS_ABORTED: c_int = 1;
pub const TENSOR_FLAG_OUTPUT: i32 = 2;
pub const TENSOR_FLAG_PARAM: i32 = 4;
pub const TENSOR_FLAG_COMPUTE: i32 = 16;
pub const BACKEND_BUFFER_USAGE_ANY: c_int = 0;
pub const BACKEND_BUFFER_USAGE_WEIGHTS: c_int = 1;
pub const BACKEND_BUFFER_USAGE_COMPUTE: c_int = 2;
pub const BACKEND_DEVICE_TYPE_IGPU: c_int = 2;
pub const OP_POOL_MAX: i32 = 0;
pub const OP_POOL_AVG: i32 = 1;
pub const ROPE_TYPE_NORMAL: i32 = 0;
pub const ROPE_TYPE_NEOX: i32 = 2;
pub const ROPE_TYPE_MROPE: i32 = 8;
pub const ROPE_TYPE_VISION: i32 = 24;
pub const ROPE_TYPE_IMROPE: i32 = 40;

#[repr(C)]
pub struct Tensor {
    pub r#type: c_int,
    pub buffer: *mut c_void,
    pub ne: [i64; 4],
    pub nb: [usize; 4],
    pub op: c_int,
    pub op_params: [i32; MAX_PARAMS],
    pub flags: i32,
    pub src: [*const Tensor; MAX_SRC],
    pub view_src: *const Tensor,
    pub view_offs: usize,
    pub data: *mut u8,
    pub name: [u8; 64],
    pub extra: *mut c_void,
    pub padding: [u8; 8],
}

#[repr(C)]
pub struct HashSet {
    pub size: usize,
    pub used: *const u32,
    pub keys: *const *const Tensor,
}

#[repr(C)]
pub struct Graph {
    pub size: c_int,
    pub n_nodes: c_int,
    pub n_leafs: c_int,
    pub nodes: *const *const Tensor,
    pub grads: *const c_void,
    pub grad_accs: *const c_void,
    pub leafs: *const c_void,
    pub use_counts: *const i32,
    pub visited_hash_set: HashSet,
    pub order: c_int,
    pub uid: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct BackendTable {
    pub get_name: Option<extern "C" fn(*const Backend) -> *const c_char>,
    pub free: Option<unsafe extern "C" fn(*mut Backend)>,
    pub set_tensor_async: Absent,
    pub get_tensor_async: Absent,
    pub set_tensor_2d_async: Absent,
    pub get_tensor_2d_async: Absent,
    pub cpy_tensor_async: Absent,
    pub synchronize: Absent,
    pub graph_plan_create: Absent,
    pub graph_plan_free: Absent,
    pub graph_plan_update: Absent,
    pub graph_plan_compute: Absent,
    pub graph_compute: Option<unsafe extern "C" fn(*mut Backend, *const Graph) -> c_int>,
    pub event_record: Absent,
    pub event_wait: Absent,
    pub graph_optimize: Option<extern "C" fn()>,
}

#[repr(C)]
pub struct Backend {
    pub guid: *const [u8; 16],
    pub iface: BackendTable,
    pub device: *const Device,
    pub context: *mut c_void,
}

#[repr(C)]
pub struct Caps {
    pub r#async: bool,
    pub host_buffer: bool,
    pub buffer_from_host_ptr: bool,
    pub events: bool,
    /// New in API 3. In API 2 it falls in the padding of [`Props`].
    pub mmap_support: bool,
}

#[repr(C)]
pub struct Props {
    pub name: *const c_char,
    pub description: *const c_char,
    pub memory_free: usize,
    pub memory_total: usize,
    pub r#type: c_int,
    pub device_id: *const c_char,
    pub caps: Caps,
}

#[repr(C)]
pub struct DeviceTable {
    pub get_name: extern "C" fn(*const Device) -> *const c_char,
    pub get_description: extern "C" fn(*const Device) -> *const c_char,
    pub get_memory: unsafe extern "C" fn(*const Device, *mut usize, *mut usize),
    pub get_type: extern "C" fn(*const Device) -> c_int,
    pub get_props: unsafe extern "C" fn(*const Device, *mut Props),
    pub init_backend: extern "C" fn(*const Device, *const c_char) -> *mut Backend,
    pub get_buffer_type: extern "C" fn(*const Device) -> *mut c_void,
    pub get_host_buffer_type: Absent,
    pub buffer_from_host_ptr: unsafe extern "C" fn(*const Device, *mut c_void, usize, usize) -> *mut c_void,
    pub supports_op: unsafe extern "C" fn(*const Device, *const Tensor) -> bool,
    pub supports_buft: unsafe extern "C" fn(*const Device, *mut c_void) -> bool,
    pub offload_op: Absent,
    pub event_new: Absent,
    pub event_free: Absent,
    pub event_synchronize: Absent,
}

#[repr(C)]
pub struct Device {
    pub iface: DeviceTable,
    pub reg: *const Registry,
    pub context: *mut c_void,
}

#[repr(C)]
pub struct RegistryTable {
    pub get_name: extern "C" fn(*const Registry) -> *const c_char,
    pub get_device_count: extern "C" fn(*const Registry) -> usize,
    pub get_device: unsafe extern "C" fn(*const Registry, usize) -> *const Device,
    pub get_proc_address: unsafe extern "C" fn(*const Registry, *const c_char) -> *const c_void,
}

#[repr(C)]
pub struct Registry {
    pub api_version: c_int,
    pub iface: RegistryTable,
    pub context: *mut c_void,
}
