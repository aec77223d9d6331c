//! The library's entry points, and the factory that makes a provider for each session.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

use crate::abi::{
    self, API_VERSION, OrtAllocator, OrtApiBase, OrtDataTransferImpl, OrtEp, OrtEpDevice, OrtEpFactory,
    OrtHardwareDevice, OrtKeyValuePairs, OrtLogger, OrtMemoryInfo, OrtSessionOptions, OrtStatusPtr,
};
use crate::api::{Api, Logger, items, release};
use crate::claim::Captures;
use crate::hidden::Offsets;
use crate::provider::{self, Provider};
use crate::settings::{self, Settings};
use crate::system::stay_loaded;

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "\0");
/// The first version that is known to pass a partition what its subgraphs read from around them.
const CAPTURES_SINCE_MINOR: u32 = 30;

/// The copy of ONNX Runtime that loaded the plugin.
#[derive(Clone, Copy)]
pub struct Host {
    pub api: Api,
    pub offsets: Offsets,
    pub captures: Captures,
}

#[repr(C)]
struct Factory {
    table: OrtEpFactory,
    host: Host,
}

/// What ONNX Runtime calls when it loads the library.
///
/// # Safety
/// The arguments are as `onnxruntime_ep_c_api.h` describes them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn CreateEpFactories(
    _registered_name: *const c_char,
    base: *const OrtApiBase,
    _logger: *const OrtLogger,
    factories: *mut *mut OrtEpFactory,
    room: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    // SAFETY: ONNX Runtime's tables and its version are static, and every version has the first table.
    let (api, version) = unsafe {
        let base: &'static OrtApiBase = &*base;
        let version = CStr::from_ptr(base.GetVersionString()).to_string_lossy();
        let Some(api) = base.GetApi(API_VERSION).as_ref() else {
            let message =
                format!("tensmith needs ONNX Runtime 1.{API_VERSION} or later, and this is {version}");
            return (*base.GetApi(1)).status(abi::ORT_FAIL, &message);
        };
        (api, version)
    };
    api.guard(|| {
        stay_loaded();
        let numbers: Vec<u32> = version.split('.').map_while(|number| number.parse().ok()).collect();
        let captures =
            if numbers[..] >= [1, CAPTURES_SINCE_MINOR][..] { Captures::Passed } else { Captures::Lost };
        let host = Host { api, offsets: Offsets::find(api), captures };
        // SAFETY: `factories` has this much room.
        unsafe {
            if room > 0 {
                factories.write(Box::into_raw(Box::new(Factory { table: TABLE, host })).cast());
            }
            count.write(room.min(1));
        }
        Ok(())
    })
}

/// What ONNX Runtime calls when the library is unregistered.
///
/// # Safety
/// `factory` came from [`CreateEpFactories`], and is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ReleaseEpFactory(factory: *mut OrtEpFactory) -> OrtStatusPtr {
    // SAFETY: this is the caller's promise.
    drop(unsafe { Box::from_raw(factory.cast::<Factory>()) });
    null_mut()
}

const TABLE: OrtEpFactory = OrtEpFactory {
    ort_version_supported: API_VERSION,
    GetName: name,
    GetVendor: vendor,
    GetSupportedDevices: supported_devices,
    CreateEp: create_provider,
    ReleaseEp: release_provider,
    GetVendorId: vendor_id,
    GetVersion: version,
    ValidateCompiledModelCompatibilityInfo: [None],
    CreateAllocator: no_allocator,
    ReleaseAllocator: release_allocator,
    CreateDataTransfer: no_data_transfer,
    IsStreamAware: is_stream_aware,
    CreateSyncStreamForDevice: [None; _],
};

extern "C" fn name(_: *const OrtEpFactory) -> *const c_char {
    provider::NAME.as_ptr()
}

extern "C" fn vendor(_: *const OrtEpFactory) -> *const c_char {
    c"tensmith".as_ptr()
}

extern "C" fn vendor_id(_: *const OrtEpFactory) -> u32 {
    0
}

extern "C" fn version(_: *const OrtEpFactory) -> *const c_char {
    VERSION.as_ptr().cast()
}

/// The provider takes its tensors in the host's memory, whichever device it computes on.
unsafe extern "C" fn supported_devices(
    factory: *mut OrtEpFactory,
    hardware: *const *const OrtHardwareDevice,
    hardware_count: usize,
    devices: *mut *mut OrtEpDevice,
    room: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    // SAFETY: the factory is one of ours, and each list has the length that is given with it.
    unsafe {
        let api = (*factory.cast::<Factory>()).host.api;
        api.guard(|| {
            count.write(0);
            let is_cpu = |device: &&_| api.HardwareDevice_Type(**device) == abi::OrtHardwareDeviceType_CPU;
            if let Some(&cpu) = items(hardware, hardware_count).iter().find(is_cpu).filter(|_| room > 0) {
                api.check((*api.GetEpApi()).CreateEpDevice(factory, cpu, null_mut(), null_mut(), devices))?;
                count.write(1);
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn create_provider(
    factory: *mut OrtEpFactory,
    _devices: *const *const OrtHardwareDevice,
    _metadata: *const *const OrtKeyValuePairs,
    _device_count: usize,
    options: *const OrtSessionOptions,
    logger: *const OrtLogger,
    out: *mut *mut OrtEp,
) -> OrtStatusPtr {
    // SAFETY: the factory is one of ours, the options are valid for the call, and the logger for the session.
    unsafe {
        let host = (*factory.cast::<Factory>()).host;
        let logger = Logger::new(host.api, logger);
        host.api.guard(|| {
            host.offsets.shortcomings().for_each(|shortcoming| logger.warn(shortcoming));
            let entries = settings::entries(host.api, options)?;
            let mut settings = Settings::read(&entries, host.offsets.threads(options))?;
            settings.replaces_initializers = host.offsets.has_shared_initializers(options);
            out.write(Box::into_raw(Box::new(Provider::new(host, logger, settings))).cast());
            Ok(())
        })
    }
}

unsafe extern "C" fn release_provider(_: *mut OrtEpFactory, provider: *mut OrtEp) {
    if !provider.is_null() {
        // SAFETY: `create_provider` made it, and its session has ended.
        let provider = unsafe { Box::from_raw(provider.cast::<Provider>()) };
        release(provider);
    }
}

unsafe extern "C" fn no_allocator(
    _: *mut OrtEpFactory,
    _: *const OrtMemoryInfo,
    _: *const OrtKeyValuePairs,
    out: *mut *mut OrtAllocator,
) -> OrtStatusPtr {
    // SAFETY: ONNX Runtime gives a place for the result.
    unsafe { out.write(null_mut()) };
    null_mut()
}

extern "C" fn release_allocator(_: *mut OrtEpFactory, _: *mut OrtAllocator) {}

unsafe extern "C" fn no_data_transfer(
    _: *mut OrtEpFactory,
    out: *mut *mut OrtDataTransferImpl,
) -> OrtStatusPtr {
    // SAFETY: ONNX Runtime gives a place for the result.
    unsafe { out.write(null_mut()) };
    null_mut()
}

extern "C" fn is_stream_aware(_: *const OrtEpFactory) -> bool {
    false
}
