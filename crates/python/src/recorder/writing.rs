//! One recording's thread, and Python's handle on it.

use std::{
    io,
    path::PathBuf,
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::Duration,
};

use elbowroom_core::{Bytes, GIB};
use elbowroom_report::path_of_rank;
use elbowroom_trace::{Header, RecordingWriter, SMALLEST_LIMIT};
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

    fn open(&mut self) -> io::Result<&mut RecordingWriter> {
        let writer = self
            .writer
            .take()
            .map_or_else(|| RecordingWriter::create(&self.path(), self.header.clone(), self.limit), Ok)?;
        Ok(self.writer.insert(writer))
    }

    /// Each order is the process's rank. The recording ends when no more can come.
    fn run(&mut self, orders: &Receiver<u64>) -> io::Result<()> {
        let (mut events, mut naming) = (Vec::new(), Naming::default());
        loop {
            let order = orders.recv_timeout(INTERVAL);
            let is_last = order == Err(RecvTimeoutError::Disconnected);
            if let Some(rank) = order.ok().filter(|&rank| self.header.rank != Some(rank)) {
                self.header.rank = Some(rank);
                let (path, header) = (self.path(), self.header.clone());
                self.writer.iter_mut().try_for_each(|writer| writer.rename(&path, header.clone()))?;
            }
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
    fn new(named: PathBuf, limit: Option<u64>, rank: Option<u64>, command: String, is_lazy: bool) -> PyResult<Self> {
        let limit = limit.unwrap_or(GIB);
        if limit < SMALLEST_LIMIT {
            return Err(PyValueError::new_err(format!(
                "a recording needs a limit of at least 64KiB, not {}",
                Bytes(limit)
            )));
        }
        let budget_bytes = devices::policy().budget.map(|budget| budget.of(elbowroom_backend::memory_total()));
        let budget_bytes =
            devices::claimed().last().map_or(budget_bytes, |managed| managed.allocator.lock().limits().budget);
        let header = Header { rank, command: Some(command), budget_bytes };
        let mut job = Job { queue: 0, named: std::path::absolute(named)?, header, limit, writer: None };
        let path = job.path();
        if let Err(error) = if is_lazy { Ok(()) } else { job.open().map(drop) } {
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
