//! One recording's thread, and Python's handle on it.

use std::{
    io,
    path::{Path, PathBuf},
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::Duration,
};

use elbowroom_cli::FileSize;
use elbowroom_core::{Device, GIB};
use elbowroom_report::{path_of_rank, with_tag};
use elbowroom_trace::{Header, RecordingWriter};
use pyo3::{exceptions::PyValueError, prelude::*};

use super::{close_queue, holders_change, naming::Naming, open_queue, queues, take_events};
use crate::{devices, interruption::unless_failed, looking, stderr};

/// The most that `kill -9` can lose.
const INTERVAL: Duration = Duration::from_millis(200);

struct Job {
    queue: u64,
    named: PathBuf,
    header: Header,
    limit: u64,
    writer: Option<RecordingWriter>,
}

impl Job {
    fn path(&self) -> PathBuf {
        path_of_rank(&self.named, self.header.rank)
    }

    fn create(&self, path: &Path) -> io::Result<RecordingWriter> {
        RecordingWriter::create(path, self.header.clone(), self.limit)
    }

    /// If another job is recording under the same name, this one takes `NAME.pidN.EXT`.
    fn open(&mut self) -> io::Result<&mut RecordingWriter> {
        let writer = match self.writer.take().map_or_else(|| self.create(&self.path()), Ok) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                let writer = self.create(&with_tag(&self.path(), &format!("pid{}", std::process::id())))?;
                warn_of_other_name(&self.path(), &writer);
                writer
            }
            writer => writer?,
        };
        Ok(self.writer.insert(writer))
    }

    /// Gives the file its rank's name, if that is free.
    fn rename(&mut self) -> io::Result<()> {
        let path = self.path();
        let Some(writer) = &mut self.writer else { return Ok(()) };
        match writer.rename(&path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => warn_of_other_name(&path, writer),
            renamed => renamed?,
        }
        Ok(())
    }

    /// Each order is the process's rank. The recording ends when no more can come.
    fn run(&mut self, orders: &Receiver<u64>) -> io::Result<()> {
        let (mut events, mut naming) = (Vec::new(), Naming::default());
        loop {
            let order = orders.recv_timeout(INTERVAL);
            let is_last = order == Err(RecvTimeoutError::Disconnected);
            if let Some(rank) = order.ok().filter(|&rank| self.header.rank != Some(rank)) {
                self.header.rank = Some(rank);
                self.rename()?;
            }
            self.header.budget_bytes = main_budget();
            self.writer.iter_mut().try_for_each(|writer| writer.set_header(&self.header))?;
            events.clear();
            let is_whole = take_events(self.queue, &mut events);
            let sites = naming.news(&events, is_last);
            // A launcher allocates nothing, and leaves no file.
            if !events.is_empty() || !sites.is_empty() {
                self.open()?.define(sites)?;
                self.open()?.write(&events)?;
            }
            if !is_whole {
                return Err(io::Error::other("the disk cannot keep up"));
            }
            if is_last {
                return self.writer.take().map_or(Ok(()), RecordingWriter::finish);
            }
        }
    }
}

fn warn_of_other_name(wanted: &Path, writer: &RecordingWriter) {
    let (wanted, path) = (wanted.display(), writer.path().display());
    stderr::say(&format!("elbowroom: warning: another process is recording to {wanted}, so this one writes {path}.\n"));
}

/// A percentage is known in bytes only once the device is open, and `install` may change the budget at any time.
fn main_budget() -> Option<u64> {
    devices::all().max_by_key(|managed| managed.device != Device::Cpu)?.allocator.lock().limits().budget
}

#[pyclass]
pub struct Recorder {
    queue: u64,
    process: u32,
    #[pyo3(get)]
    path: PathBuf,
    running: Option<(Sender<u64>, JoinHandle<()>)>,
}

#[pymethods]
impl Recorder {
    /// Unless `is_lazy`, the file is made now, so that a bad path is the caller's error.
    #[new]
    fn new(
        named: PathBuf,
        limit: Option<&str>,
        rank: Option<u64>,
        world_size: Option<u64>,
        command: String,
        is_lazy: bool,
    ) -> PyResult<Self> {
        let named = std::path::absolute(named)?;
        let limit = limit.map_or(Ok(GIB), |text| text.parse().map(|size: FileSize| size.bytes(&named)));
        let limit = limit.map_err(|error| PyValueError::new_err(format!("limit: {error}")))?;
        let header = Header { rank, world_size, command: Some(command), budget_bytes: main_budget() };
        let mut job = Job { queue: 0, named, header, limit, writer: None };
        let path = job.path();
        if let Err(error) = if is_lazy { Ok(()) } else { job.create(&path).map(|writer| job.writer = Some(writer)) } {
            let message = format!(
                "cannot write the recording {}: {error}. Name a new file in a writable directory",
                path.display()
            );
            return Err(io::Error::new(error.kind(), message).into());
        }
        let ((sender, orders), queue) = (mpsc::channel(), open_queue());
        job.queue = queue;
        let write = move || {
            let outcome = job.run(&orders);
            close_queue(queue);
            if let Err(error) = outcome {
                let path = job.path();
                let text = format!(
                    "elbowroom: warning: the recording {} has stopped: {error}. The job goes on.\n",
                    path.display()
                );
                stderr::say(&text);
            }
        };
        let thread =
            thread::Builder::new().name("elbowroom record".into()).spawn(write).inspect_err(|_| close_queue(queue))?;
        Ok(Self { queue, process: std::process::id(), path, running: Some((sender, thread)) })
    }

    fn set_rank(&self, rank: u64) {
        self.running
            .iter()
            .filter(|_| self.process == std::process::id())
            .for_each(|running| running.0.send(rank).unwrap_or(()));
    }

    fn stop(&mut self, py: Python<'_>) {
        let Some((orders, thread)) = self.running.take() else { return };
        if self.process != std::process::id() {
            return std::mem::forget((orders, thread));
        }
        let used: Vec<_> = devices::all().filter(|managed| managed.allocator.lock().serial() > 0).collect();
        let holders = if used.is_empty() { Ok(Vec::new()) } else { looking::everything(py, false) };
        let holders = unless_failed(py, holders).unwrap_or_default();
        for queue in queues().all.iter_mut().filter(|queue| queue.id == self.queue) {
            used.iter().for_each(|managed| queue.push(managed.device, holders_change(managed.device, &holders)));
        }
        drop(orders);
        let _ = py.detach(|| thread.join());
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        // In a forked child the thread does not exist, and the channel's lock may be held for ever.
        if self.process != std::process::id() {
            std::mem::forget(self.running.take());
        }
    }
}
