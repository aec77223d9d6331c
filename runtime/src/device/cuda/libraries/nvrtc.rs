//! NVRTC, as `nvrtc.h` declares it.

use std::ffi::{c_char, c_int};

handles!(nvrtcProgram);

pub const NVRTC_SUCCESS: c_int = 0;

const SOURCE: super::Source =
    super::Source { name: "nvrtc", windows_file: "nvrtc64_130_0.dll", pypi_package: "nvidia-cuda-nvrtc" };

/// # Safety
/// The files of this name are NVIDIA's.
unsafe fn open() -> Result<libloading::Library, String> {
    type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
    // SAFETY: this is the caller's promise, and every version has the function, with this type.
    SOURCE.choose(|file| unsafe {
        let library = libloading::Library::new(file).ok()?;
        let (mut major, mut minor) = (0, 0);
        let status = library.get::<Version>("nvrtcVersion").ok()?(&mut major, &mut minor);
        (status == NVRTC_SUCCESS).then_some((library, major))
    })
}

functions! {
    fn nvrtcVersion(major: *mut c_int, minor: *mut c_int);
    fn nvrtcCreateProgram(
        program: *mut nvrtcProgram, source: *const c_char, name: *const c_char,
        header_count: c_int, headers: *const *const c_char, header_names: *const *const c_char,
    );
    fn nvrtcCompileProgram(program: nvrtcProgram, option_count: c_int, options: *const *const c_char);
    fn nvrtcGetCUBINSize(program: nvrtcProgram, bytes: *mut usize);
    fn nvrtcGetCUBIN(program: nvrtcProgram, code: *mut c_char);
    fn nvrtcGetProgramLogSize(program: nvrtcProgram, bytes: *mut usize);
    fn nvrtcGetProgramLog(program: nvrtcProgram, log: *mut c_char);
    fn nvrtcDestroyProgram(program: *mut nvrtcProgram);
}
