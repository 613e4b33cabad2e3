//! What the allocator tells a listener. With no listener, an event costs one comparison.

use std::sync::Arc;

use super::{Allocator, LiveBlock};

#[derive(Clone, Copy, Debug)]
pub enum AllocatorEvent {
    Allocated(LiveBlock),
    Freed {
        serial: u64,
    },
    /// The stock allocator's figures have changed, which count in this allocator's.
    StockChanged,
}

pub trait AllocatorListener: Send + Sync {
    /// Called under the allocator's lock, once the counters include the event. So events come in their true order,
    /// and the listener must not block or call any user code.
    fn on_event(&self, event: AllocatorEvent, allocator: &Allocator);
}

impl Allocator {
    pub fn set_listener(&mut self, listener: Option<Arc<dyn AllocatorListener>>) {
        self.listener = listener;
    }

    #[inline(always)]
    pub(super) fn emit(&self, event: impl FnOnce(&Self) -> AllocatorEvent) {
        #[cold]
        fn tell(
            allocator: &Allocator,
            listener: &dyn AllocatorListener,
            event: impl FnOnce(&Allocator) -> AllocatorEvent,
        ) {
            listener.on_event(event(allocator), allocator);
        }
        if let Some(listener) = &self.listener {
            tell(self, &**listener, event);
        }
    }
}
