//! The memory that this process's control groups still allow.

use std::fs;
use std::path::Path;

/// Where one version keeps a group's limit, and the lines of `memory.stat` that count against it.
/// The page cache counts too, but the kernel reclaims it.
struct Version {
    folder: &'static str,
    limit: &'static str,
    held: [&'static str; 2],
}

const V1: Version = Version {
    folder: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    held: ["total_rss", "total_shmem"],
};
const V2: Version =
    Version { folder: "sys/fs/cgroup", limit: "memory.max", held: ["anon", "shmem"] };

/// The least that is left in the process's own group and in each above it. `root` is `/`.
pub(crate) fn memory_left(root: &Path) -> Option<u64> {
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let own = |controller: &str| {
        let mut fields = groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let found = fields.find(|(names, _)| names.split(',').any(|name| name == controller));
        Path::new(found.map_or("", |(_, path)| path.trim_start_matches('/')))
    };
    let left = [(&V1, own("memory")), (&V2, own(""))].into_iter().flat_map(|(version, own)| {
        own.ancestors().filter_map(|it| version.left_in(&root.join(version.folder).join(it)))
    });
    left.min()
}

impl Version {
    fn left_in(&self, group: &Path) -> Option<u64> {
        let limit: u64 = fs::read_to_string(group.join(self.limit)).ok()?.trim().parse().ok()?;
        let figures = fs::read_to_string(group.join("memory.stat")).unwrap_or_default();
        let held = figures.lines().filter_map(|line| line.split_once(' '));
        let held = held.filter(|(name, _)| self.held.contains(name));
        Some(limit.saturating_sub(held.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn left(own: &str, files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        let files = files.iter().map(|&(path, text)| (format!("sys/fs/cgroup/{path}"), text));
        for (path, text) in files.chain([("proc/self/cgroup".into(), own)]) {
            fs::create_dir_all(root.path().join(&path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        }
        memory_left(root.path())
    }

    #[test]
    fn the_tightest_group_counts_wherever_it_is() {
        let files = [
            ("pod/memory.max", "1000\n"),
            ("pod/memory.stat", "anon 300\nanon_thp 100\nfile 500\nshmem 50\n"),
            ("pod/job/memory.max", "max\n"),
            ("pod/job/rank/memory.max", "800\n"),
            ("other/memory.max", "1\n"),
        ];
        assert_eq!(left("0::/pod/job/rank\n", &files), Some(650));
        assert_eq!(left("0::/\n", &files), None);
        assert_eq!(left("0::/not/mounted\n", &[("memory.max", "70\n")]), Some(70));
    }

    #[test]
    fn version_1_counts_too() {
        let files = [
            ("memory/job/memory.limit_in_bytes", "1000\n"),
            ("memory/job/memory.stat", "rss 1\ntotal_rss 200\ntotal_shmem 100\n"),
        ];
        assert_eq!(left("5:cpu:/x\n4:memory:/job/step\n0::/\n", &files), Some(700));
    }
}
