//! How much memory this process may use: the machine's, or less in a container.

use std::fs;
use std::path::Path;

/// The bytes of RAM and of swap space.
#[cold]
fn installed() -> [u64; 2] {
    #[cfg(target_os = "linux")]
    // SAFETY: zeros are a valid `sysinfo`, which is all that the call writes.
    unsafe {
        let mut system: libc::sysinfo = std::mem::zeroed();
        if libc::sysinfo(&mut system) == 0 {
            let bytes =
                |units: libc::c_ulong| (units as u128 * u128::from(system.mem_unit)).try_into().unwrap_or(u64::MAX);
            return [bytes(system.totalram), bytes(system.totalswap)];
        }
    }
    [u64::MAX, 0]
}

/// The least memory limit of the cgroups in `membership` and of their ancestors, under either version of cgroups.
fn cgroup_limit(membership: &str, mounts: &Path) -> Option<u64> {
    let limit_of = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => (mounts.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mounts.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let read = |group: &Path| fs::read_to_string(mount.join(group).join(file)).ok()?.trim().parse::<u64>().ok();
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(read).min()
    };
    membership.lines().filter_map(limit_of).min()
}

/// The bytes of RAM that this process may use.
#[cold]
pub fn memory_limit() -> u64 {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let [ram, _] = installed();
    cgroup_limit(&membership, Path::new("/sys/fs/cgroup")).map_or(ram, |limit| limit.min(ram))
}

/// The same with swap space. It is read once, since every large allocation asks.
pub(crate) fn memory_and_swap() -> u64 {
    static BYTES: std::sync::OnceLock<u64> = std::sync::OnceLock::new();
    *BYTES.get_or_init(|| memory_limit().saturating_add(installed()[1]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_limit_of_any_ancestor_counts() {
        let mounts = tempfile::tempdir().unwrap();
        let files =
            [("pod/job/memory.max", "max\n"), ("pod/memory.max", "900\n"), ("memory/memory.limit_in_bytes", "700\n")];
        for (name, text) in files {
            let file = mounts.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        assert_eq!(cgroup_limit("0::/pod/job\n", mounts.path()), Some(900));
        // A container often sees its own group at the root of the mount.
        assert_eq!(cgroup_limit("5:cpu:/pod\n4:memory:/elsewhere\n", mounts.path()), Some(700));
        assert_eq!(cgroup_limit("0::/\n", mounts.path()), None);
    }
}
