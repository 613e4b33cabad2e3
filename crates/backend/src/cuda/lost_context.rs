//! Follows a program that resets the primary context, or releases it for the last time. Pages belong to no context, but
//! streams, events and slabs do.

use super::{Cuda, api};

impl Cuda {
    /// 0 if the context has ended, or the driver cannot tell.
    pub(super) fn current_context_id(&self) -> u64 {
        let (context, mut id) = (self.contexts.get(&self.ordinal).copied().unwrap_or(0), 0);
        call!(self.api, cuCtxGetId?(context, &mut id)).map_or(0, |()| id)
    }

    /// As `Backend::has_lost_context`. The driver does not tell who else has the context, so this lets go of it to see.
    pub(super) fn forget_context_if_lost(&mut self) -> bool {
        let (api, mut device) = (self.api, 0);
        if !self.contexts.contains_key(&self.ordinal) || call!(api, cuDeviceGet(&mut device, self.ordinal)).is_err() {
            return false;
        }
        let is_active = || {
            let mut is_active = 1;
            call!(api, cuDevicePrimaryCtxGetState?(device, &mut 0, &mut is_active)).is_err() || is_active != 0
        };
        if is_active() && self.current_context_id() != self.context_id {
            // It has been reset and started again.
            self.context_id = self.current_context_id();
        } else {
            let released = call!(api, cuDevicePrimaryCtxRelease_v2?(device));
            if is_active() {
                let _ = released.and_then(|()| call!(api, cuDevicePrimaryCtxRetain(&mut 0, device)));
                return false;
            }
            self.contexts.remove(&self.ordinal);
        }
        self.host_pages.finish();
        self.slabs.clear();
        self.spare_events.remove(&self.ordinal);
        (self.copy_streams, self.sink, self.stalls, self.time_marks) = Default::default();
        true
    }
}
