//! What the plugin asks of the operating system.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

/// The address of one of ggml's functions.
#[cfg(unix)]
pub fn symbol(name: &CStr) -> Option<NonNull<c_void>> {
    /// Where to look if the program loaded ggml privately, as Python's `ctypes` does.
    const LIBRARIES: &[&CStr] = &[
        c"libggml-base.so.0",
        c"libggml-base.so.1",
        c"libggml-base.so",
        c"libggml-base.0.dylib",
        c"libggml-base.1.dylib",
        c"libggml-base.dylib",
    ];
    // SAFETY: the names are C strings. `RTLD_NOLOAD` runs no code: it finds only what is loaded, and the
    // handle is left open so that it stays so.
    unsafe {
        let loaded = |library: &&CStr| libc::dlopen(library.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let private = LIBRARIES.iter().map(loaded).filter(|handle| !handle.is_null());
        let mut handles = [libc::RTLD_DEFAULT].into_iter().chain(private);
        handles.find_map(|handle| NonNull::new(libc::dlsym(handle, name.as_ptr())))
    }
}

#[cfg(windows)]
pub fn symbol(name: &CStr) -> Option<NonNull<c_void>> {
    use windows_sys::Win32::System::LibraryLoader::{GetModuleHandleA, GetProcAddress};

    // SAFETY: the names are C strings. No code runs, since only a library that is loaded is found.
    unsafe {
        let libraries =
            [c"ggml-base.dll", c"libggml-base.dll"].map(|file| GetModuleHandleA(file.as_ptr().cast()));
        let library = libraries.into_iter().find(|library| !library.is_null())?;
        NonNull::new(GetProcAddress(library, name.as_ptr().cast())? as *mut c_void)
    }
}

/// Worker threads end in their own time, so their code must outlive a request to unload this library.
#[cfg(unix)]
pub fn stay_loaded() {
    // SAFETY: `dladdr` fills in the name of this library, which `RTLD_NOLOAD` then only looks up.
    unsafe {
        let mut library: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(stay_loaded as *const c_void, &mut library) != 0 {
            libc::dlopen(library.dli_fname, libc::RTLD_NOW | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
    }
}

#[cfg(windows)]
pub fn stay_loaded() {
    use windows_sys::Win32::System::LibraryLoader as loader;

    let flags = loader::GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | loader::GET_MODULE_HANDLE_EX_FLAG_PIN;
    // SAFETY: with these flags the name is an address in the library, and is not read.
    unsafe {
        loader::GetModuleHandleExW(flags, (stay_loaded as *const c_void).cast(), &mut std::ptr::null_mut())
    };
}

/// The host's memory.
#[cfg(unix)]
pub fn total_bytes() -> usize {
    // SAFETY: `sysconf` takes any name.
    let [pages, page_bytes] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) }.max(1) as usize);
    pages.saturating_mul(page_bytes)
}

#[cfg(windows)]
pub fn total_bytes() -> usize {
    use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};

    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the struct has the length that it states.
    unsafe { GlobalMemoryStatusEx(&mut status) };
    status.ullTotalPhys as usize
}
