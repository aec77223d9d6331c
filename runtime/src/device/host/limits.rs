//! How much memory Linux leaves to this process.

use std::path::Path;

/// The files and fields in which one version of control groups tells of memory.
struct Controller {
    root: &'static str,
    /// Above the lowest of these, the group is killed or all but stopped.
    limits: &'static [&'static str],
    /// The fields of `memory.stat` that do not make way, as cached files do. Shared memory includes tmpfs.
    held: &'static [&'static str],
}

const VERSION_1: Controller = Controller {
    root: "/sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    held: &["total_rss ", "total_shmem "],
};
const VERSION_2: Controller =
    Controller { root: "/sys/fs/cgroup", limits: &["memory.max", "memory.high"], held: &["anon ", "shmem "] };

/// The least of what the machine has available, and of what the process's limits and each control
/// group above it have left.
pub(super) fn available_in(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let field = |path: &Path, name: &str| -> Option<u64> {
        let text = read(path)?;
        text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
    };
    let mut least = field(Path::new("/proc/meminfo"), "MemAvailable:")?.saturating_mul(1024);
    for (limit, used) in [("Max data size", "VmData:"), ("Max address space", "VmSize:")] {
        if let Some(limit) = field(Path::new("/proc/self/limits"), limit) {
            let used = field(Path::new("/proc/self/status"), used).unwrap_or(0).saturating_mul(1024);
            least = least.min(limit.saturating_sub(used));
        }
    }
    for line in read(Path::new("/proc/self/cgroup")).unwrap_or_default().lines() {
        let (controller, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (VERSION_2, group),
            [_, names, group] if names.split(',').any(|name| name == "memory") => (VERSION_1, group),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = Path::new(controller.root).join(group);
            let limits = controller.limits.iter().filter_map(|file| field(&folder.join(file), ""));
            let Some(limit) = limits.min() else { continue };
            let held = controller.held.iter().filter_map(|name| field(&folder.join("memory.stat"), name));
            least = least.min(limit.saturating_sub(held.sum()));
        }
    }
    Some(least)
}

#[test]
fn limits_and_control_groups_lower_what_is_available() {
    let files = [
        ("/proc/meminfo", "MemTotal: 9 kB\nMemAvailable:    8 kB\n"),
        ("/proc/self/status", "VmSize:\t 3 kB\nVmData:\t 2 kB\n"),
        ("/sys/fs/cgroup/a/b/memory.max", "max\n"),
        ("/sys/fs/cgroup/a/memory.max", "5000\n"),
        ("/sys/fs/cgroup/a/memory.high", "max\n"),
        ("/sys/fs/cgroup/a/memory.stat", "anon 1000\nfile 3000\nshmem 500\nshmem_thp 100\n"),
        ("/sys/fs/cgroup/d/memory.max", "5000\n"),
        ("/sys/fs/cgroup/d/memory.high", "2000\n"),
        ("/sys/fs/cgroup/memory/c/memory.limit_in_bytes", "700\n"),
        ("/sys/fs/cgroup/memory/c/memory.stat", "total_cache 300\ntotal_rss 100\ntotal_shmem 200\n"),
    ];
    let cases = [
        (("/proc/self/cgroup", "0::/\n"), 8192),
        (("/proc/self/cgroup", "0::/a/b\n"), 3500),
        (("/proc/self/cgroup", "0::/d\n"), 2000),
        (("/proc/self/cgroup", "4:memory:/c\n1:cpu:/a\n"), 400),
        (("/proc/self/limits", "Max data size   3000   unlimited   bytes\n"), 952),
        (("/proc/self/limits", "Max address space   unlimited   unlimited   bytes\n"), 8192),
    ];
    for (case, expected) in cases {
        let read = |path: &Path| {
            let found = files.iter().chain([&case]).find(|(name, _)| Path::new(name) == path);
            found.map(|(_, text)| text.to_string())
        };
        assert_eq!(available_in(read), Some(expected), "{case:?}");
    }
}
