//! Finds workers that have outlived their job. A job that was only left running, as by `nohup`, is not one.

use elbowroom_system::Process;

/// Pids may be reused while the chain is read, so it could be a ring.
const MOST_GENERATIONS: usize = 32;

fn is_worker(process: &Process) -> bool {
    let is_spawned = process.arguments.iter().any(|argument| argument == "--multiprocessing-fork");
    // One that forks and starts a session is a daemon.
    let is_forked = process.is_python && process.is_forked && process.session != process.pid;
    is_spawned || is_forked || process.is_under_torchrun
}

/// Workers are started by Python, which may itself be a container's first process.
fn has_adopted(parent: &Process, child: &Process) -> bool {
    let is_init = parent.inner_pid == 1 || parent.name == "systemd";
    let is_stranger = parent.session != child.session && child.session != child.pid;
    !parent.is_python && (is_init || is_stranger)
}

/// Whether this is a worker whose job has ended, or a worker of such a worker.
pub fn is_orphan(process: &Process, find: impl Fn(u32) -> Option<Process>) -> bool {
    let mut child = process.clone();
    for _ in 0..MOST_GENERATIONS {
        let Some(parent) = is_worker(&child).then(|| find(child.parent)).flatten() else { break };
        if !is_worker(&parent) {
            return has_adopted(&parent, &child);
        }
        child = parent;
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    fn python(pid: u32, parent: u32) -> Process {
        Process { pid, inner_pid: pid, parent, session: 5, is_python: true, ..Process::default() }
    }

    fn orphans(all: &[Process]) -> Vec<u32> {
        let find = |pid| all.iter().find(|process| process.pid == pid).cloned();
        all.iter().filter(|process| is_orphan(process, find)).map(|process| process.pid).collect()
    }

    #[test]
    fn only_workers_whose_job_has_gone_are_orphans() {
        let forked = |pid, parent| Process { is_forked: true, ..python(pid, parent) };
        let rank = |pid, parent| Process { is_under_torchrun: true, session: pid, ..python(pid, parent) };
        let machine = [
            Process { is_python: false, session: 1, ..python(1, 0) },
            Process { is_python: false, session: 2, ..python(2, 1) },
            // A job under nohup, with its workers, and a daemon.
            python(10, 1),
            forked(11, 10),
            rank(12, 10),
            Process { session: 13, ..forked(13, 1) },
            // Left to init, or to a subreaper.
            forked(20, 1),
            Process { arguments: vec!["--multiprocessing-fork".into()], ..python(21, 2) },
            rank(22, 1),
            forked(23, 22),
            // A ring.
            forked(30, 31),
            forked(31, 30),
        ];
        assert_eq!(orphans(&machine), [20, 21, 22, 23]);
        assert_eq!(orphans(&[python(1, 0), forked(2, 1)]), [0; 0]);
    }
}
