//! Chooses the cgroups that keep one node's containers apart from another's.

use std::path::{Path, PathBuf};

/// A cgroup called `name` in each hierarchy, given `/proc/self/mountinfo` and `/proc/self/cgroup`.
///
/// In version 1 it lies under this process's own, so that the machine's limits hold. Version 2
/// gives no controllers to the children of a cgroup that has processes, so there it lies at the top.
pub(super) fn choose(mountinfo: &str, memberships: &str, name: &str) -> Vec<PathBuf> {
    let place = |line: &str| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let mut mount = mount.split(' ').skip(3);
        let (root, path) = (mount.next()?, Path::new(mount.next()?));
        let mut filesystem = filesystem.split(' ');
        match (filesystem.next()?, filesystem.nth(1)?) {
            ("cgroup2", _) => Some(path.join(name)),
            ("cgroup", options) => {
                let own = memberships.lines().find_map(|line| {
                    let (controllers, own) = line.split_once(':')?.1.split_once(':')?;
                    let first = controllers.split(',').next()?;
                    options.split(',').any(|option| option == first).then_some(own)
                })?;
                Some(path.join(Path::new(own).strip_prefix(root).ok()?).join(name))
            }
            _ => None,
        }
    };
    mountinfo.lines().filter_map(place).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_hierarchy_gets_one() {
        let mountinfo = "\
1 0 0:1 / /sys/fs/cgroup rw - tmpfs tmpfs rw,mode=755
2 1 0:2 / /sys/fs/cgroup/memory rw shared:3 - cgroup cgroup rw,memory
3 1 0:3 /docker/a /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
4 1 0:4 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw";
        let memberships = "2:cpu,cpuacct:/docker/a\n1:memory:/jobs/7\n0::/user.slice";
        let expected = ["memory/jobs/7/n", "cpu,cpuacct/n", "unified/n"];
        assert_eq!(
            choose(mountinfo, memberships, "n"),
            expected.map(|path| Path::new("/sys/fs/cgroup").join(path))
        );
    }
}
