//! The functions that ggml calls.
//!
//! The device calls itself an integrated GPU. llama.cpp then asks it before any BLAS back end, and
//! passes it over by default when there is a real GPU.
//!
//! Invariant: no panic crosses into C. Whatever can panic runs under [`guard`].

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use tensmith::ErrorKind;

use crate::backend::{AbortCallback, Backend, Outcome};
use crate::batch::Threshold;
use crate::graph::Graph;
use crate::host::{Buffers, Host};
use crate::report::Report;
use crate::settings::Settings;
use crate::system::{stay_loaded, total_bytes};
use crate::tensor::Tensor;
use crate::{Error, abi, ops};

const NAME: &CStr = c"TENSMITH";
static GUID: [u8; 16] = *b"tensmith-backend";

/// None if the plugin declined to load.
static PLUGIN: OnceLock<Option<Plugin>> = OnceLock::new();

struct Plugin {
    host: Host,
    buffers: Buffers,
    settings: Settings,
    threshold: Threshold,
    report: Report,
    description: CString,
    registry: *const abi::Registry,
}

// SAFETY: the registry is never written again, nor freed.
unsafe impl Send for Plugin {}
// SAFETY: as above.
unsafe impl Sync for Plugin {}

/// What ggml calls when it loads the library. It returns null, with a message, if the plugin cannot work.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_init() -> *const abi::Registry {
    let load = || Plugin::load().inspect_err(|cause| say(&format!("not loaded: {cause}"))).ok();
    guard(null(), || PLUGIN.get_or_init(load).as_ref().map_or(null(), |plugin| plugin.registry))
}

impl Plugin {
    fn load() -> Result<Plugin, String> {
        stay_loaded();
        let (host, buffers) = Host::find()?;
        let settings = Settings::read(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))?;
        let notes = settings.probe().map_err(|cause| cause.to_string())?;
        let Settings { device, min_batch, report } = &settings;
        let chosen = notes.iter().map(|note| format!(" ({note})")).collect::<String>();
        say(&format!(
            "running on {device}{chosen} for batches of {min_batch} or more, under ggml {} with back-end API {}",
            host.version, host.api
        ));
        if *report {
            // SAFETY: the library stays loaded.
            unsafe { libc::atexit(print_report) };
        }
        Ok(Plugin {
            registry: registry(host.api),
            description: CString::new(format!("tensmith on {device}")).unwrap_or_default(),
            report: Report::new(*report),
            threshold: Threshold::new(*min_batch),
            host,
            buffers,
            settings,
        })
    }
}

/// `eprintln!` would panic if standard error were closed.
fn say(message: &str) {
    let _ = writeln!(std::io::stderr(), "tensmith: {message}");
}

fn guard<T>(fallback: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(fallback)
}

fn with_plugin<T: Copy>(fallback: T, body: impl FnOnce(&'static Plugin) -> T) -> T {
    guard(fallback, || PLUGIN.get().and_then(Option::as_ref).map_or(fallback, body))
}

extern "C" fn print_report() {
    with_plugin((), |plugin| {
        let _ = plugin.report.counts().map(|counts| write!(std::io::stderr(), "{counts}"));
    });
}

fn registry(api_version: c_int) -> *const abi::Registry {
    let iface = abi::RegistryTable { get_name, get_device_count, get_device, get_proc_address };
    let registry = Box::into_raw(Box::new(abi::Registry { api_version, iface, context: null_mut() }));
    let iface = abi::DeviceTable {
        get_name,
        get_description,
        get_memory,
        get_type,
        get_props,
        init_backend,
        get_buffer_type,
        get_host_buffer_type: None,
        buffer_from_host_ptr,
        supports_op,
        supports_buft,
        offload_op: None,
        event_new: None,
        event_free: None,
        event_synchronize: None,
    };
    let device = Box::into_raw(Box::new(abi::Device { iface, reg: registry, context: null_mut() }));
    // SAFETY: it was just allocated.
    unsafe { (*registry).context = device.cast() };
    registry
}

extern "C" fn get_name<Owner>(_: *const Owner) -> *const c_char {
    NAME.as_ptr()
}

extern "C" fn get_device_count(_: *const abi::Registry) -> usize {
    1
}

unsafe extern "C" fn get_device(registry: *const abi::Registry, index: usize) -> *const abi::Device {
    // SAFETY: ggml passes back the plugin's registry.
    if index == 0 { unsafe { (*registry).context.cast() } } else { null() }
}

unsafe extern "C" fn get_proc_address(_: *const abi::Registry, name: *const c_char) -> *const c_void {
    // SAFETY: ggml passes a C string.
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"ggml_backend_set_n_threads" => set_n_threads as *const c_void,
        b"ggml_backend_set_abort_callback" => set_abort_callback as *const c_void,
        _ => null(),
    }
}

extern "C" fn get_description(_: *const abi::Device) -> *const c_char {
    with_plugin(NAME.as_ptr(), |plugin| plugin.description.as_ptr())
}

/// All of the host's memory counts as free, as it does for ggml's CPU device. llama.cpp divides by it.
unsafe extern "C" fn get_memory(_: *const abi::Device, free: *mut usize, total: *mut usize) {
    // SAFETY: ggml passes places for both results.
    unsafe {
        *total = total_bytes().max(1);
        *free = *total;
    }
}

extern "C" fn get_type(_: *const abi::Device) -> c_int {
    abi::BACKEND_DEVICE_TYPE_IGPU
}

unsafe extern "C" fn get_props(device: *const abi::Device, props: *mut abi::Props) {
    let (mut memory_free, mut memory_total) = (0, 0);
    let caps = abi::Caps {
        r#async: false,
        host_buffer: false,
        buffer_from_host_ptr: true,
        events: false,
        mmap_support: true,
    };
    // SAFETY: the sizes are locals, and ggml passes a place for the result.
    unsafe {
        get_memory(device, &mut memory_free, &mut memory_total);
        let (name, description, r#type) = (NAME.as_ptr(), get_description(device), get_type(device));
        props.write(abi::Props {
            name,
            description,
            memory_free,
            memory_total,
            r#type,
            device_id: null(),
            caps,
        });
    }
}

extern "C" fn get_buffer_type(_: *const abi::Device) -> *mut c_void {
    with_plugin(null_mut(), |plugin| (plugin.buffers.cpu_type)())
}

unsafe extern "C" fn buffer_from_host_ptr(
    _: *const abi::Device,
    data: *mut c_void,
    bytes: usize,
    _: usize,
) -> *mut c_void {
    // SAFETY: ggml's arguments go back to ggml.
    with_plugin(null_mut(), |plugin| unsafe { (plugin.buffers.from_pointer)(data, bytes) })
}

unsafe extern "C" fn supports_buft(_: *const abi::Device, buffer_type: *mut c_void) -> bool {
    // SAFETY: ggml's argument goes back to ggml.
    with_plugin(false, |plugin| unsafe { (plugin.buffers.type_is_host)(buffer_type) })
}

unsafe extern "C" fn supports_op(_: *const abi::Device, node: *const abi::Tensor) -> bool {
    with_plugin(false, |plugin| {
        // SAFETY: ggml passes one of its tensors, and waits for the answer.
        let Some(node) = (unsafe { Tensor::new(node, &plugin.host) }) else { return false };
        ops::claim(node, &plugin.threshold).map_err(|refusal| plugin.report.declined(node, refusal)).is_ok()
    })
}

extern "C" fn init_backend(device: *const abi::Device, _: *const c_char) -> *mut abi::Backend {
    with_plugin(null_mut(), |plugin| {
        plugin.threshold.backend_made();
        let iface = abi::BackendTable {
            get_name: Some(get_name),
            free: Some(free),
            graph_compute: Some(graph_compute),
            graph_optimize: Some(graph_placed),
            ..Default::default()
        };
        let context = Box::into_raw(Box::new(Backend::new(plugin.settings.options(), &plugin.report))).cast();
        Box::into_raw(Box::new(abi::Backend { guid: &GUID, iface, device, context }))
    })
}

/// # Safety
/// `backend` came from [`init_backend`]. ggml uses a back end from one thread at a time.
unsafe fn state<'a>(backend: *mut abi::Backend) -> &'a mut Backend<'static> {
    // SAFETY: the caller vouches for it.
    unsafe { &mut *(*backend).context.cast() }
}

unsafe extern "C" fn free(backend: *mut abi::Backend) {
    // SAFETY: both boxes were made by `init_backend`, and ggml frees a back end once.
    guard((), || drop(unsafe { Box::from_raw(Box::from_raw(backend).context.cast::<Backend<'_>>()) }));
}

unsafe extern "C" fn set_n_threads(backend: *mut abi::Backend, count: c_int) {
    // SAFETY: ggml passes one of the plugin's back ends.
    unsafe { state(backend) }.programs.threads = usize::try_from(count).ok().filter(|&count| count > 0);
}

unsafe extern "C" fn set_abort_callback(
    backend: *mut abi::Backend,
    callback: Option<AbortCallback>,
    argument: *mut c_void,
) {
    // SAFETY: ggml passes one of the plugin's back ends.
    unsafe { state(backend) }.abort = callback.map(|callback| (callback, argument));
}

/// ggml offers to let a back end reorder its nodes once it has placed a whole graph. The arguments
/// differ between the APIs, and none is read.
extern "C" fn graph_placed() {
    with_plugin((), |plugin| plugin.threshold.graph_placed());
}

unsafe extern "C" fn graph_compute(backend: *mut abi::Backend, graph: *const abi::Graph) -> c_int {
    with_plugin(abi::STATUS_FAILED, |plugin| {
        // SAFETY: ggml passes one of the plugin's back ends and one of its graphs, and waits.
        match unsafe { state(backend).compute(&Graph::new(&*graph, &plugin.host)) } {
            Ok(Outcome::Finished) => abi::STATUS_SUCCESS,
            Ok(Outcome::Aborted) => abi::STATUS_ABORTED,
            Err(error) => {
                say(&error.to_string());
                match error {
                    Error::Tensmith(error) if error.kind() == ErrorKind::OutOfMemory => {
                        abi::STATUS_ALLOC_FAILED
                    }
                    _ => abi::STATUS_FAILED,
                }
            }
        }
    })
}
