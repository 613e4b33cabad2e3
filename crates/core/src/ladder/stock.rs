//! The pressure ladder for a request that torch's stock allocator serves: one for a graph's pool or a memory pool, or
//! any while its history is recorded. It may have what the limit leaves, then our idle pages, then spill pages.
//!
//! The stock allocator fails by throwing, so the shim makes each attempt and asks here what the next one is.

use crate::{Fault, Manager, Tier};

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct StockRequest {
    pub failed_attempts: u32,
    /// False if a graph capture may be under way, during which nothing may wait for the device.
    pub may_wait: bool,
    /// Its pool takes segments from us, and so keeps to the limit by itself.
    pub is_for_our_pool: bool,
    /// It goes to the stock allocator only so that torch can record its history.
    pub is_for_history: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct StockStep {
    /// The stock allocator gets no more attempts. The request takes the usual ladder, and the history ends.
    pub leaves_stock: bool,
    /// A pool may use spill pages, and a failure is the program's error.
    pub is_last: bool,
    /// Whether the stock allocator must keep to `fraction` of the device.
    pub is_limited: bool,
    pub fraction: f64,
}

impl Manager {
    pub fn next_stock_step(&mut self, request: StockRequest) -> Result<StockStep, Fault> {
        let is_last = match request.failed_attempts {
            0 => !request.may_wait,
            1 => {
                self.release_idle_pages_beside_a_pool()?;
                !(request.is_for_history && self.may_spill(0))
            }
            _ => return Ok(StockStep { leaves_stock: true, ..StockStep::default() }),
        };
        let own = self.counters().reserved.current - self.stock_usage().reserved;
        let share = |limit: u64| limit.saturating_sub(own) as f64 / self.geometry().capacity as f64;
        let fraction =
            self.limits().bound().map(|bound| if request.is_for_our_pool { 1.0 } else { share(bound.bytes()) });
        let (is_limited, fraction) = (fraction.is_some(), fraction.unwrap_or(1.0).min(1.0));
        Ok(StockStep { leaves_stock: false, is_last, is_limited, fraction })
    }

    /// Every open pool counts as a capture, but `may_wait` has said that this request's own is none.
    fn release_idle_pages_beside_a_pool(&mut self) -> Result<(), Fault> {
        let is_in_a_pool = self.is_capturing();
        self.end_capture();
        self.release_staging();
        let released = self.shrink(Tier::Device, u64::MAX);
        if is_in_a_pool {
            self.begin_capture();
        }
        released.map(drop)
    }
}
