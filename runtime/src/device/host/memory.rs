//! Allocates host memory, and finds out how much there is.

use std::path::Path;

use tensmith_ir::schedule::ALIGNMENT_BYTES;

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
    let mut block = vec![0u8; len + ALIGNMENT_BYTES as usize];
    let whole = DeviceSlice::of_host_mut(&mut block);
    Some(Memory::new(whole.part(whole.address.wrapping_neg() % ALIGNMENT_BYTES, bytes), block))
}

/// The machine's memory, or where that is not known, more than any has.
pub(super) fn total_bytes() -> u64 {
    #[cfg(unix)]
    {
        // SAFETY: `sysconf` only reads, and gives -1 for what it does not know.
        let [page, pages] =
            [libc::_SC_PAGESIZE, libc::_SC_PHYS_PAGES].map(|name| unsafe { libc::sysconf(name) } as u64);
        pages.saturating_mul(page)
    }
    #[cfg(not(unix))]
    (isize::MAX as u64)
}

/// What the process could still take without swapping. Only Linux tells; elsewhere it is the total.
pub(super) fn available_bytes() -> u64 {
    available_in(|path| std::fs::read_to_string(path).ok()).unwrap_or_else(total_bytes)
}

/// The least of what the machine has available, and of what each control group above the process has left.
fn available_in(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let field = |path: &Path, name: &str| -> Option<u64> {
        let text = read(path)?;
        text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
    };
    let mut least = field(Path::new("/proc/meminfo"), "MemAvailable:")?.saturating_mul(1024);
    for line in read(Path::new("/proc/self/cgroup")).unwrap_or_default().lines() {
        // Cached files are left out of what a group has used, since they make way.
        let (root, limit, used, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", "anon ", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ", group),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = Path::new(root).join(group);
            let used = field(&folder.join("memory.stat"), used).unwrap_or(0);
            least =
                field(&folder.join(limit), "").map_or(least, |limit| least.min(limit.saturating_sub(used)));
        }
    }
    Some(least)
}

#[test]
fn a_control_group_lowers_what_is_available() {
    let files = [
        ("/proc/meminfo", "MemTotal: 9 kB\nMemAvailable:    8 kB\n"),
        ("/sys/fs/cgroup/a/b/memory.max", "max\n"),
        ("/sys/fs/cgroup/a/memory.max", "5000\n"),
        ("/sys/fs/cgroup/a/memory.stat", "anon 1000\nfile 3000\n"),
        ("/sys/fs/cgroup/memory/c/memory.limit_in_bytes", "700\n"),
    ];
    for (groups, expected) in [("0::/\n", 8192), ("0::/a/b\n", 4000), ("4:memory:/c\n1:cpu:/a\n", 700)] {
        let mut all = files.to_vec();
        all.push(("/proc/self/cgroup", groups));
        let read = |path: &Path| {
            all.iter().find(|(name, _)| Path::new(name) == path).map(|(_, text)| text.to_string())
        };
        assert_eq!(available_in(read), Some(expected), "{groups}");
    }
}
