//! What the plugin asks of the operating system.

use std::ffi::{c_char, c_void};
use std::path::PathBuf;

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

/// A path of ONNX Runtime's. Its characters are bytes on Unix, and 16 bits wide on Windows.
///
/// # Safety
/// `first` is null, or points to such a path that a zero ends.
pub unsafe fn path(first: *const c_char) -> PathBuf {
    if first.is_null() {
        return PathBuf::new();
    }
    #[cfg(unix)]
    {
        use std::os::unix::ffi::OsStrExt;

        // SAFETY: this is the caller's promise.
        std::ffi::OsStr::from_bytes(unsafe { std::ffi::CStr::from_ptr(first) }.to_bytes()).into()
    }
    #[cfg(windows)]
    {
        use std::os::windows::ffi::OsStringExt;

        // SAFETY: nothing past the zero is read.
        let units = (0..).map(|at| unsafe { *first.cast::<u16>().add(at) }).take_while(|&unit| unit != 0);
        std::ffi::OsString::from_wide(&units.collect::<Vec<u16>>()).into()
    }
}

/// Fills `into` from `start` on, if all of that memory is mapped. The kernel reads it, and reports a bad address
/// where a load would fault. `into` is no larger than a pipe holds.
#[cfg(unix)]
pub fn read_if_mapped(start: *const u8, into: &mut [u8]) -> bool {
    use std::io::Read;
    use std::os::fd::AsRawFd;

    let Ok((mut reader, writer)) = std::io::pipe() else { return false };
    // SAFETY: the kernel checks the address, and only reads.
    let written = unsafe { libc::write(writer.as_raw_fd(), start.cast(), into.len()) };
    written == into.len() as isize && reader.read_exact(into).is_ok()
}

#[cfg(windows)]
pub fn read_if_mapped(start: *const u8, into: &mut [u8]) -> bool {
    use windows_sys::Win32::System::Diagnostics::Debug::ReadProcessMemory;
    use windows_sys::Win32::System::Threading::GetCurrentProcess;

    let (len, count) = (into.len(), std::ptr::null_mut());
    // SAFETY: the kernel checks the address, and writes only to `into`. The count of bytes is optional.
    unsafe { ReadProcessMemory(GetCurrentProcess(), start.cast(), into.as_mut_ptr().cast(), len, count) != 0 }
}
