//! Makes pinned host pages in the background, each on a thread that ends with it. One GiB takes about 260 ms.

use std::{
    collections::VecDeque,
    sync::{
        Once,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use elbowroom_core::{Page, Tier};

use super::api::{self, AllocationProperties, Api, Handle};

/// The name of these threads. They touch no tensor, so a move need not wait for them.
pub const PAGE_THREAD: &str = "elbowroom pages";
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(1);

/// The threads of all devices that may still call the driver.
static RUNNING: AtomicUsize = AtomicUsize::new(0);

/// The pages that have been ordered and not collected, oldest first. `None` is a page that could not be made.
#[derive(Default)]
pub(super) struct HostPages {
    finished: VecDeque<Option<Page>>,
    /// These are newer than all of `finished`.
    threads: VecDeque<JoinHandle<Option<Page>>>,
}

impl HostPages {
    /// Returns whether a thread could be started.
    pub fn order(&mut self, api: &'static Api, context: Handle, properties: AllocationProperties, bytes: u64) -> bool {
        static AT_EXIT: Once = Once::new();
        // SAFETY: the function takes no arguments and cannot panic. The C library drops it if this one is unloaded.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(wait_for_threads) });
        let make = move || {
            let (mut capture_mode, mut handle) = (api::CAPTURE_MODE_RELAXED, 0);
            let made = call!(api, cuThreadExchangeStreamCaptureMode(&mut capture_mode))
                .and_then(|()| call!(api, cuCtxSetCurrent(context)))
                .and_then(|()| call!(api, cuMemCreate(&mut handle, bytes, &properties, 0)));
            RUNNING.fetch_sub(1, SeqCst);
            made.ok().map(|()| Page { handle, bytes, tier: Tier::Spill })
        };
        RUNNING.fetch_add(1, SeqCst);
        let thread = thread::Builder::new().name(PAGE_THREAD.into()).spawn(make);
        thread.map(|thread| self.threads.push_back(thread)).inspect_err(|_| _ = RUNNING.fetch_sub(1, SeqCst)).is_ok()
    }

    /// Waits for the oldest order.
    pub fn collect(&mut self) -> Option<Page> {
        self.finished.pop_front().unwrap_or_else(|| self.threads.pop_front().and_then(join))
    }

    /// Waits for every thread, and keeps its page. A forked child could wait for ever for a thread of its parent's.
    pub fn finish(&mut self) {
        self.finished.extend(self.threads.drain(..).map(join));
    }

    /// Ends every order, and returns the pages.
    pub fn collect_all(&mut self) -> Vec<Page> {
        self.finish();
        self.finished.drain(..).flatten().collect()
    }
}

fn join(thread: JoinHandle<Option<Page>>) -> Option<Page> {
    thread.join().ok().flatten()
}

/// Keeps the driver from shutting down under a thread. It was registered after the driver's handlers, so it runs first.
extern "C" fn wait_for_threads() {
    let start = Instant::now();
    while RUNNING.load(SeqCst) > 0 && start.elapsed() < PATIENCE_AT_EXIT {
        thread::sleep(Duration::from_millis(1));
    }
}
