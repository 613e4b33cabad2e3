//! Runs `elbowroom._probe` in a child process, for what might crash, hang, or start CUDA.

use std::{
    env,
    fs::File,
    io::{self, Read, Seek},
    path::Path,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

/// Marks a finding among whatever else the child's libraries print.
const MARK: &str = "elbowroom-finding ";

#[derive(Debug, Default)]
pub struct Probed {
    findings: Vec<(String, String)>,
    /// How the child ended, which explains any finding that is missing.
    pub ending: String,
}

impl Probed {
    pub fn finding(&self, name: &str) -> Option<&str> {
        self.findings.iter().find(|finding| finding.0 == name).map(|finding| finding.1.as_str())
    }

    pub fn new(output: &str, ending: String) -> Self {
        let findings = output.lines().filter_map(|line| line.split_once(MARK)?.1.split_once(' '));
        Self { findings: findings.map(|(name, value)| (name.into(), value.into())).collect(), ending }
    }
}

/// The child sees none of elbowroom's settings, nor the variables in `unset`.
pub fn probe(python: &Path, subject: &str, unset: &[&str], patience: Duration) -> Probed {
    let mut command = Command::new(python);
    command.args(["-m", "elbowroom._probe", subject]).env("PYTHONSAFEPATH", "1").stdin(Stdio::null());
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("ELBOWROOM") || unset.contains(&name)) {
            command.env_remove(name);
        }
    }
    run(command, patience).unwrap_or_else(|error| Probed::new("", format!("could not be run ({error})")))
}

/// Output goes to files: a pipe would stay open for as long as any grandchild lived.
fn run(mut command: Command, patience: Duration) -> io::Result<Probed> {
    let (output, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let mut child = command.stdout(output.try_clone()?).stderr(errors.try_clone()?).spawn()?;
    let start = Instant::now();
    let ending = loop {
        match child.try_wait() {
            Ok(Some(status)) => break format!("ended with {status}"),
            // With SIGCHLD ignored, the kernel has reaped it.
            Err(_) => break "ended".into(),
            Ok(None) if start.elapsed() < patience => thread::sleep(Duration::from_millis(10)),
            Ok(None) => {
                let _ = child.kill();
                // One that is stuck in the driver may never end.
                let _ = thread::Builder::new().spawn(move || child.wait());
                break format!("gave no answer in {} s", patience.as_secs());
            }
        }
    };
    let errors = contents(errors)?;
    let last_words = errors.lines().rfind(|line| !line.trim().is_empty());
    Ok(Probed::new(&contents(output)?, last_words.map_or(ending.clone(), |line| format!("{ending}: {}", line.trim()))))
}

fn contents(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_that_hangs_is_ended_and_its_findings_are_kept() {
        let mut command = Command::new("sh");
        command.args(["-c", "echo noise; echo elbowroom-finding one 1 2; echo stuck >&2; exec sleep 60"]);
        let probed = run(command, Duration::from_secs(1)).unwrap();
        assert_eq!((probed.finding("one"), probed.finding("two")), (Some("1 2"), None));
        assert_eq!(probed.ending, "gave no answer in 1 s: stuck");
    }
}
