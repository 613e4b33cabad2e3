//! What `/proc` tells of a process. Any of it may be forbidden, or vanish midway.

use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

/// The kernel's `PF_FORKNOEXEC`.
const FORKED_WITHOUT_EXEC: u64 = 0x40;
const MOST_BYTES: u64 = 256 << 10;

#[derive(Clone, Debug, Default)]
pub struct Process {
    pub pid: u32,
    /// In its own pid namespace.
    pub inner_pid: u32,
    pub parent: u32,
    pub session: u32,
    pub uid: u32,
    pub name: String,
    pub arguments: Vec<String>,
    pub is_python: bool,
    /// It has run no new program since `fork`.
    pub is_forked: bool,
    pub is_under_torchrun: bool,
}

impl Process {
    /// Nothing for one that has ended.
    pub fn read(pid: u32) -> Option<Self> {
        let mut process = Self::parse(pid, &text(pid, "stat"), &text(pid, "status"))?;
        process.arguments = text(pid, "cmdline").trim_end_matches('\0').split('\0').map(String::from).collect();
        process.is_python = runs_python(pid) || names_python(Path::new(&process.arguments[0]));
        process.is_under_torchrun =
            text(pid, "environ").split('\0').any(|variable| variable.starts_with("TORCHELASTIC_RUN_ID="));
        Some(process)
    }

    fn parse(pid: u32, stat: &str, status: &str) -> Option<Self> {
        // The name may hold spaces and brackets.
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
        let [state, parent, _, session, _, _, flags, ..] = fields.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let numbers = |key| {
            let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap_or("");
            line.split_whitespace().filter_map(|number| number.parse::<u32>().ok())
        };
        (state != "Z").then_some(Self {
            pid,
            inner_pid: numbers("NSpid:").next_back().unwrap_or(pid),
            parent: parent.parse().ok()?,
            session: session.parse().ok()?,
            uid: numbers("Uid:").next()?,
            name: name.into(),
            is_forked: flags.parse::<u64>().ok()? & FORKED_WITHOUT_EXEC != 0,
            ..Self::default()
        })
    }

    pub fn command(&self) -> String {
        Some(self.arguments.join(" ")).filter(|command| !command.is_empty()).unwrap_or_else(|| self.name.clone())
    }
}

fn text(pid: u32, name: &str) -> String {
    let mut bytes = Vec::new();
    let _ = File::open(format!("/proc/{pid}/{name}")).and_then(|file| file.take(MOST_BYTES).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

fn names_python(program: &Path) -> bool {
    program.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"))
}

fn runs_python(pid: u32) -> bool {
    fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|program| names_python(&program))
}

/// The Python processes that this user may look into.
pub fn pythons() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(|&pid| runs_python(pid))
}

/// Each descriptor's link, and where it leads.
pub fn open_files(pid: u32) -> Vec<(PathBuf, PathBuf)> {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().map(|entry| entry.path());
    links.filter_map(|link| fs::read_link(&link).ok().map(|target| (link, target))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_names_and_namespaces_parse_and_a_zombie_has_ended() {
        let status = "Name:\tx\nUid:\t1000\t0\t0\t0\nNSpid:\t4321\t7\n";
        let process = Process::parse(4321, "4321 (a) (b c) S 12 13 14 0 -1 4194368 0", status).unwrap();
        assert_eq!((process.inner_pid, process.parent, process.session, process.uid), (7, 12, 14, 1000));
        assert_eq!((process.command().as_str(), process.is_forked), ("a) (b c", true));
        assert!(Process::parse(4321, "4321 (a) Z 12 13 14 0 -1 0 0", status).is_none());
        assert!(Process::parse(4321, "", "").is_none());
    }

    #[test]
    fn no_name_changes_the_other_fields_and_no_cut_panics() {
        let (pieces, mut random) = ([")", "(", " ", "Z", "1", "\n", "é"], fastrand::Rng::with_seed(1));
        for _ in 0..5000 {
            let name: String = (0..random.usize(..16)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let stat = format!("7 ({name}) S 12 13 14 0 -1 64 0");
            let process = Process::parse(7, &stat, "Uid:\t1000").unwrap();
            assert_eq!((&process.name, process.parent, process.session), (&name, 12, 14));
            let cut: String = stat.chars().take(random.usize(..stat.len())).collect();
            Process::parse(7, &cut, &name);
        }
    }
}
