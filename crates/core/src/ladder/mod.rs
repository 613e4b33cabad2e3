//! The pressure ladder: what is tried for a request, from the cheapest step to the dearest.
//!
//! | Step | Where |
//! | --- | --- |
//! | 1. The stream's free memory | `Manager::allocate` |
//! | 2. New pages, copies of weights, activations that are leaving, stitching, other streams' memory | `Manager::allocate` |
//! | 3. The stock allocator's cache | `SharedManager::relieve` |
//! | 4. A garbage collection is scheduled, if one is due | `SharedManager::relieve` |
//! | 5. Mapped weights make way, and saved activations are dropped or offloaded | `Manager::allocate_spilled` |
//! | 6. Spill pages. A job that leaks skips steps 5 and 6 | `Manager::allocate_spilled` |
//! | 7. Spill pages past their limit, if a collection is known to make room | `SharedManager::borrow_against_garbage` |
//! | 8. Out of memory | |
//!
//! `stock` has the steps for a request that torch's stock allocator must serve.

mod handler;
mod stock;

pub use handler::{NoHandler, OutOfMemoryHandler};
pub use stock::{StockRequest, StockStep};

use crate::{Address, Fault, Manager, Refusal, Request, SMALLEST_STEERED, SharedManager, Shortfall, allocator::HIDDEN};

impl Manager {
    /// Allocates on the device.
    pub fn allocate(&mut self, request: Request) -> Result<Address, Refusal> {
        if let Some(address) = self.allocator.allocate_cached(request) {
            return Ok(address);
        }
        self.allocate_on_device(request)?.ok_or_else(|| self.allocator.shortfall(request.bytes, None))
    }

    /// Allocates what `allocate` refused: in the place of saved tensors if there are any, and otherwise on what is
    /// left of the device and spill pages for the rest.
    pub fn allocate_spilled(&mut self, request: Request) -> Result<Address, Refusal> {
        let (bytes, spill_limit) = (self.allocator.rounded(request.bytes), Some(self.limits().spill));
        if !self.allocator.may_spill(bytes) {
            return Err(self.allocator.shortfall(request.bytes, None));
        }
        self.leak_stop().check(request.bytes)?;
        if self.allocator.spill_mapped(bytes)
            && let Some(address) = self.allocate_on_device(request)?
        {
            return Ok(address);
        }
        let may_fit = !self.allocator.is_beyond_both_tiers(bytes)?;
        if may_fit && let Some(address) = self.allocate_by_evicting(request)? {
            return Ok(address);
        }
        if self.allocator.remove_scalar_slots()
            && let Some(address) = self.allocate_on_device(request)?
        {
            return Ok(address);
        }
        let address = if may_fit { self.allocator.allocate_overflowing(request)? } else { None };
        let address = if address.is_some() { address } else { self.allocator.allocate_without_headroom(request)? };
        let address = address.inspect(|&address| {
            let spilled = self.allocator.spilled_at(address);
            self.note_overflow(address);
            self.activations().note_overflow(spilled);
        });
        address.ok_or_else(|| self.allocator.shortfall(request.bytes, spill_limit))
    }

    /// Allocates a hidden block. A dropped tensor must come back whatever the limits are by now, so it may pass them.
    pub fn allocate_for_replay(&mut self, request: Request) -> Result<Address, Refusal> {
        let request = Request { origin: HIDDEN, ..request };
        let mut attempt = || match self.allocate(request) {
            Err(Refusal::Full(shortfall)) => {
                let mut address = if self.may_spill(0) { self.allocate_by_evicting(request)? } else { None };
                if address.is_none() {
                    address = self.allocator.allocate_past_spill_limit(request)?.inspect(|&at| self.note_overflow(at));
                }
                address.ok_or(Refusal::Full(shortfall))
            }
            result => result,
        };
        let result = attempt();
        self.recompute.has_refused_a_replay |= result.is_err();
        self.counters_mut().may_have_refused |= result.is_err();
        result.inspect(|&address| self.recompute.replay.iter_mut().for_each(|made| made.push(address)))
    }

    /// Allocates partly on spill pages, if the last pass showed that a product will need the room.
    fn allocate_steered(&mut self, request: Request) -> Result<Option<Address>, Fault> {
        let is_considered = self.offloading.is_on() && request.bytes >= SMALLEST_STEERED;
        let part = if is_considered { self.activations().part_to_steer(request.bytes) } else { 0 };
        if part == 0 {
            return Ok(None);
        }
        let rest = request.bytes - part;
        while !self.allocator.could_fit(rest)? && self.activations().evict_one(rest, i64::MAX)? {}
        Ok(self.allocator.allocate_partly_spilled(request, part)?.inspect(|&address| self.note_overflow(address)))
    }

    fn allocate_by_evicting(&mut self, request: Request) -> Result<Option<Address>, Fault> {
        let bytes = self.allocator.rounded(request.bytes);
        while self.activations().evict_one(bytes, i64::MAX)? {
            // Placing is slow, so it waits until it could succeed.
            if self.allocator.could_fit(bytes)?
                && let Some(address) = self.allocate_on_device(request)?
            {
                return Ok(Some(address));
            }
        }
        Ok(None)
    }

    #[cold]
    fn allocate_on_device(&mut self, request: Request) -> Result<Option<Address>, Fault> {
        if let Some(address) = self.allocator.allocate_in_one_piece(request)? {
            return Ok(Some(address));
        }
        if self.weights().is_outgrowing_copies(request.bytes)
            && self.weights().make_room_in_one_piece(request)
            && let Some(address) = self.allocator.allocate_cached(request)
        {
            return Ok(Some(address));
        }
        if let Some(address) = self.activations().allocate_from_leaving(request)? {
            return Ok(Some(address));
        }
        loop {
            let address = self.allocator.allocate_in_pieces(request)?;
            if address.is_some() || !self.weights().make_room(request.bytes) {
                return Ok(address);
            }
        }
    }
}

impl SharedManager {
    /// Goes through the whole ladder. The lock is released for the steps that need `handler`.
    #[inline]
    pub fn allocate(&self, request: Request, handler: &impl OutOfMemoryHandler) -> Result<Address, Refusal> {
        let mut manager = self.lock();
        let is_watched = manager.offloading.wants_to_see(manager.serial()) || manager.levels.is_due(manager.serial());
        let cached = if is_watched { None } else { manager.allocate_cached(request) };
        drop(manager);
        cached.map_or_else(|| self.allocate_slowly(request, handler), Ok)
    }

    #[cold]
    fn allocate_slowly(&self, request: Request, handler: &impl OutOfMemoryHandler) -> Result<Address, Refusal> {
        let (is_foreseen, first) = {
            let manager = &mut *self.lock();
            manager.levels.sample_if_due(&manager.allocator);
            let is_foreseen = manager.offloading.look_out(&mut manager.allocator);
            (is_foreseen, manager.allocate_steered(request)?.map_or_else(|| manager.allocate(request), Ok))
        };
        if is_foreseen {
            handler.foresaw_overflow();
        }
        match first {
            Err(Refusal::Full(shortfall)) => self.relieve(request, &shortfall, handler),
            result => result,
        }
    }

    fn relieve(
        &self,
        request: Request,
        shortfall: &Shortfall,
        handler: &impl OutOfMemoryHandler,
    ) -> Result<Address, Refusal> {
        let mut manager = self.lock();
        manager.counters_mut().retries += 1;
        let is_due = manager.garbage.is_collection_due(manager.now()) && !manager.garbage.is_borrowing();
        let scans_first = !manager.garbage.is_expected();
        let missing = (!manager.activations().is_offloading()).then(|| shortfall.missing() + shortfall.spilled);
        let has_stock_memory = manager.stock_usage().reserved > 0 || manager.has_shared();
        let (is_capturing, may_spill) = (manager.is_capturing(), manager.may_spill(0));
        if !may_spill {
            manager.release_staging();
        }
        drop(manager);
        if has_stock_memory {
            handler.trim_stock();
        }
        let (may_spill, may_collect) = (may_spill && handler.may_spill(), !is_capturing && handler.may_collect());
        let is_due = is_due && may_collect && !(may_spill && scans_first && self.rules_out_garbage(missing, handler));

        let mut guard = self.lock();
        let manager = &mut *guard;
        // One lock for both, since spilling counts on the memory that the refused attempt has just gathered.
        let mut result = manager.allocate(request);
        if !matches!(result, Err(Refusal::Full(_))) {
            return result;
        }
        if is_due && manager.garbage.is_collection_due(manager.now()) {
            manager.garbage.start_borrowing(0, &manager.allocator, &manager.history);
        }
        if may_spill {
            result = manager.allocate_spilled(request);
            result.iter().for_each(|&address| manager.garbage.note_borrowed(address, None, &mut manager.allocator));
        }
        let mut is_borrowing = manager.garbage.is_borrowing();
        drop(guard);

        if may_collect && let Err(Refusal::Full(shortfall)) = &result {
            result = self.borrow_against_garbage(request, shortfall, handler);
            is_borrowing = self.lock().garbage.is_borrowing();
        }
        match &result {
            _ if is_borrowing => handler.schedule_collection(),
            Ok(_) => handler.spilled(),
            Err(_) => {}
        }
        if matches!(result, Err(Refusal::Full(_))) {
            let mut manager = self.lock();
            manager.counters_mut().failures += 1;
            manager.counters_mut().may_have_refused = true;
        }
        result
    }

    /// An error cannot be taken back, so a request that would fail goes on if only garbage keeps it out.
    fn borrow_against_garbage(
        &self,
        request: Request,
        shortfall: &Shortfall,
        handler: &impl OutOfMemoryHandler,
    ) -> Result<Address, Refusal> {
        let (known, granule) = {
            let manager = self.lock();
            (manager.garbage.known_bytes(), manager.geometry().granule)
        };
        let wanted = shortfall.missing().max(request.bytes.min(granule));
        let garbage = if known >= wanted || shortfall.is_absurd() { known } else { handler.garbage(wanted) };
        let manager = &mut *self.lock();
        // Another thread may have collected it meanwhile.
        let now = match manager.allocate(request) {
            Err(Refusal::Full(now)) => {
                Shortfall { spill_limit: shortfall.spill_limit, is_leak: shortfall.is_leak, ..*now }
            }
            result => return result,
        };
        if garbage < wanted.max(now.missing()) {
            return Err(Refusal::Full(Box::new(now)));
        }
        manager.garbage.start_borrowing(garbage, &manager.allocator, &manager.history);
        let address = manager.allocate_past_spill_limit(request)?.ok_or_else(|| Refusal::Full(Box::new(now)))?;
        manager.note_overflow(address);
        manager.garbage.note_borrowed(address, Some(now), &mut manager.allocator);
        Ok(address)
    }

    fn rules_out_garbage(&self, missing: Option<u64>, handler: &impl OutOfMemoryHandler) -> bool {
        let start = self.lock().now();
        if handler.may_have_garbage(missing) {
            return false;
        }
        let mut manager = self.lock();
        let now = manager.now();
        manager.garbage.note_empty_scan(now - start, now);
        true
    }
}
