//! Allocates host memory, and finds out how much there is.

use tensmith_schedule::ALIGNMENT_BYTES;

use crate::device::{DeviceSlice, Memory};
use crate::pool::Pages;

/// From this size on, memory is mapped: it then costs nothing until touched, and goes back to the
/// system when freed, which the heap does not promise.
const MAPPED_FROM_BYTES: usize = 32 << 10;

/// Zeroed and aligned memory, if there is that much.
pub(in crate::device) fn allocate(bytes: u64) -> Option<Memory> {
    let len = usize::try_from(bytes).ok()?;
    if len >= MAPPED_FROM_BYTES {
        let mut pages = Pages::zeroed(len).ok()?;
        return Some(Memory::new(
            DeviceSlice { address: pages.as_mut_ptr().expose_provenance() as u64, bytes },
            pages,
        ));
    }
    let mut block = bytemuck::try_zeroed_vec::<u8>(len + ALIGNMENT_BYTES as usize).ok()?;
    let whole = DeviceSlice::of_host_mut(&mut block);
    Some(Memory::new(whole.part(whole.address.wrapping_neg() % ALIGNMENT_BYTES, bytes), block))
}

/// The machine's memory.
#[cfg(unix)]
pub(super) fn total_bytes() -> u64 {
    // SAFETY: `sysconf` only reads, and gives -1 for what it does not know.
    let [page, pages] =
        [libc::_SC_PAGESIZE, libc::_SC_PHYS_PAGES].map(|name| unsafe { libc::sysconf(name) } as u64);
    pages.saturating_mul(page)
}

#[cfg(windows)]
pub(super) fn total_bytes() -> u64 {
    windows_status().map_or(isize::MAX as u64, |status| status.ullTotalPhys)
}

/// What the process could still take without swapping, or where that is not known, the total.
pub(super) fn available_bytes() -> u64 {
    let told = cfg_select! {
        // An allocation is charged in full against the commit limit, whether or not it is touched.
        windows => { windows_status().map(|status| status.ullAvailPhys.min(status.ullAvailPageFile)) }
        target_os = "macos" => { available_on_macos() }
        _ => { super::limits::available_in(|path| std::fs::read_to_string(path).ok()) }
    };
    told.unwrap_or_else(total_bytes)
}

#[cfg(windows)]
fn windows_status() -> Option<windows_sys::Win32::System::SystemInformation::MEMORYSTATUSEX> {
    use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};

    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the struct has the length that it states.
    let is_told = unsafe { GlobalMemoryStatusEx(&mut status) } != 0;
    // Under Wine it can succeed and give zeros.
    (is_told && status.ullTotalPhys > 0).then_some(status)
}

/// The free pages, and the inactive ones that make way first.
#[cfg(target_os = "macos")]
fn available_on_macos() -> Option<u64> {
    unsafe extern "C" {
        fn mach_host_self() -> libc::mach_port_t;
    }
    let mut words = libc::HOST_VM_INFO64_COUNT;
    // SAFETY: the struct is all integers, and the kernel fills in no more than its `words`. `sysconf` only reads.
    unsafe {
        let mut pages: libc::vm_statistics64 = std::mem::zeroed();
        let status = libc::host_statistics64(
            mach_host_self(),
            libc::HOST_VM_INFO64,
            (&raw mut pages).cast(),
            &mut words,
        );
        let available = u64::from(pages.free_count) + u64::from(pages.inactive_count);
        (status == libc::KERN_SUCCESS).then(|| available * libc::sysconf(libc::_SC_PAGESIZE) as u64)
    }
}
