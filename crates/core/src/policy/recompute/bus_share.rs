//! How much of a pass's excess crosses the bus although it could be recomputed.
//!
//! Copies that overlap the forward pass cost nothing, but new host pages stall the job. So only the pages that exist are
//! used, until recomputing the rest has lost as much time as making more would take.

use super::plan::{Plan, Relief};
use crate::GIB;

/// The share of the forward pass during which copies to the host are taken to cost nothing.
const FREE_SHARE: f64 = 0.5;
const SECONDS_PER_HOST_BYTE: f64 = 0.26 / GIB as f64;

/// What copies have to work with.
#[derive(Clone, Copy, Default)]
pub struct Bus {
    /// 0 if copies cannot overlap other work.
    pub bytes_per_second: u64,
    /// The bytes that saved tensors can take on the spill pages that exist.
    pub page_bytes: u64,
}

impl Bus {
    /// As `BusShare::choose`, if no page is to be made.
    pub fn relief_with_its_pages(self, plan: &Plan, scale: f64, excess: u64) -> Relief {
        self.relief_beside(plan, scale, excess, self.page_bytes)
    }

    fn relief_beside(self, plan: &Plan, scale: f64, excess: u64, most_copied: u64) -> Relief {
        let free = FREE_SHARE * plan.forward_seconds * self.bytes_per_second as f64;
        let (excess, copied) = ((excess as f64 / scale) as u64, free.min(most_copied as f64 / scale) as u64);
        plan.relief_for(excess.saturating_sub(copied).max(excess.min(plan.cheap_relief)))
    }
}

#[derive(Default)]
pub struct BusShare {
    /// The seconds that earlier passes have lost for lack of host pages.
    lost: f64,
    /// What this pass is expected to lose.
    losing: f64,
    is_buying: bool,
}

impl BusShare {
    /// How far to follow the plan for a pass that is `excess` bytes too large, and `scale` times the plan's own.
    pub fn choose(&mut self, plan: &Plan, scale: f64, excess: u64, bus: Bus) -> Relief {
        let with_more_pages = bus.relief_beside(plan, scale, excess, u64::MAX);
        let with_these = bus.relief_with_its_pages(plan, scale, excess);
        let price = (with_these.bytes - with_more_pages.bytes) as f64 * scale * SECONDS_PER_HOST_BYTE;
        (self.losing, self.is_buying) = ((with_these.seconds - with_more_pages.seconds) * scale, self.lost >= price);
        if self.is_buying { with_more_pages } else { with_these }
    }

    pub fn end_pass(&mut self) {
        let has_bought = self.is_buying && self.losing > 0.0;
        *self = Self { lost: if has_bought { 0.0 } else { self.lost + self.losing }, ..Self::default() };
    }
}
