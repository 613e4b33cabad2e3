//! The files that a process has open.

use std::path::PathBuf;

use procfs::{
    ProcResult,
    process::{FDInfo, FDTarget, Process},
};

/// Empty for a process that has ended, or that belongs to another user.
#[derive(Debug, Default)]
pub struct OpenFiles {
    /// Files and devices. Sockets, pipes and the like have no path.
    pub paths: Vec<PathBuf>,
    /// Each memfd's name, and the link in `/proc` through which it can be opened.
    pub(crate) memfds: Vec<(String, PathBuf)>,
}

impl OpenFiles {
    pub fn of(pid: u32) -> Self {
        Self::list(Process::new(pid as i32)).unwrap_or_default()
    }

    pub fn of_this_process() -> Self {
        Self::list(Process::myself()).unwrap_or_default()
    }

    /// The N of each `/dev/nvidiaN`.
    pub fn gpu_minors(&self) -> Vec<u32> {
        // Seen from outside a chroot, the path has more in front.
        self.paths.iter().filter_map(|path| path.to_str()?.rsplit_once("/dev/nvidia")?.1.parse().ok()).collect()
    }

    fn list(process: ProcResult<Process>) -> ProcResult<Self> {
        let (process, mut files) = (process?, Self::default());
        for FDInfo { fd, target, .. } in process.fd()?.flatten() {
            let name = match target {
                FDTarget::MemFD(name) => name,
                // A kernel may leave out the slash before `memfd:`.
                FDTarget::Unknown(kind, name) if kind == "memfd" => name,
                FDTarget::Path(path) => {
                    files.paths.push(path);
                    continue;
                }
                _ => continue,
            };
            let link = format!("/proc/{}/fd/{fd}", process.pid);
            files.memfds.push((name.trim_end_matches(" (deleted)").into(), link.into()));
        }
        Ok(files)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_listed_only_while_it_is_open() {
        let (file, path) = tempfile::NamedTempFile::new().unwrap().into_parts();
        let is_listed = || OpenFiles::of_this_process().paths.contains(&path.canonicalize().unwrap());
        assert!(is_listed());
        drop(file);
        assert!(!is_listed());
    }
}
