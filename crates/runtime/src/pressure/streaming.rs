//! Passes operators on to the policy that streams weights, and moves the weights that it chooses.

use std::sync::atomic::Ordering::SeqCst;

use elbowroom_core::{Address, Device, Manager, Operand, OperatorKind, SMALLEST_WEIGHT, Stream};

use super::users::MemoryUsers;
use crate::{DeviceFault, Need, Runtime};

pub struct OperatorCall<'a> {
    pub kind: OperatorKind,
    pub operands: &'a [Operand],
    /// Autograd records it.
    pub has_graph: bool,
}

impl Runtime {
    /// Comes before each operator while the seam is on. Returns whether `place_weights` should come first.
    pub fn note_operator(&'static self, call: &OperatorCall) -> bool {
        let (is_outermost, is_product) = (self.operators.is_outermost(), call.kind == OperatorKind::Product);
        let was_streaming = self.operators.has(Need::Streaming);
        let main = call.operands.iter().find_map(|operand| self.devices.owner_of(operand.storage));
        let Some(main) = main.filter(|_| was_streaming || (is_outermost && (is_product || call.has_graph))) else {
            return false;
        };
        if is_outermost {
            let mut manager = main.lock();
            manager.leak_stop().note_outermost(call.kind, call.operands, call.has_graph);
            let had_started = manager.weights().is_streaming();
            manager.weights().note_outermost(call.kind, call.has_graph);
            let has_started = manager.weights().is_streaming();
            drop(manager);
            if has_started && !had_started {
                self.start_streaming();
            } else if !has_started && !was_streaming {
                return false;
            }
        }
        let matters = |operand: &&Operand| {
            let is_read = call.kind != OperatorKind::ReadsLittle && operand.bytes >= SMALLEST_WEIGHT;
            is_read || operand.is_written || call.kind == OperatorKind::Unknown
        };
        for &operand in call.operands.iter().filter(matters) {
            if let Some(managed) = self.devices.owner_of(operand.storage) {
                managed.lock().weights().note_operand(call.kind, operand);
            }
        }
        is_outermost
            && is_product
            && !self.framework.is_in_backward()
            && !self.is_exiting()
            && (main.lock().weights().wants_placement() || !self.review.are_groups_checked.load(SeqCst))
    }

    /// For a raw pointer to a storage, or any other way to write to it outside an operator.
    pub fn note_write(&self, storage: Address) {
        if let Some(managed) = self.devices.owner_of(storage).filter(|_| self.operators.has(Need::Streaming)) {
            managed.lock().weights().note_write(storage);
        }
    }

    pub fn place_weights(&self, users: &MemoryUsers) -> Result<(), DeviceFault> {
        let mut groups = self.managed_devices(users).into_iter().map(|(_, communicators)| communicators);
        let are_harmless = !groups.any(|groups| groups.has_workers || groups.registers_anything);
        self.review.are_groups_harmless.store(are_harmless && users.are_exports_watched, SeqCst);
        self.review.are_groups_checked.store(true, SeqCst);
        let needs_a_stop = |manager: &mut Manager| manager.weights().wants_placement();
        self.move_automatically(users, needs_a_stop, |_, manager, stopped| manager.weights().place(stopped))
    }

    /// As `Weights::stage`, on the stream that `stream_of` gives. `is_part_of_a_write` says that this operator, or one
    /// that contains it, writes to a tensor. After a failure the operator reads the operand where it is.
    pub fn stage(
        &self,
        operand: Operand,
        is_part_of_a_write: bool,
        stream_of: impl FnOnce(Device) -> Stream,
    ) -> Option<Address> {
        let is_wanted = operand.bytes >= SMALLEST_WEIGHT && self.operators.has(Need::Streaming);
        let managed = self.devices.owner_of(operand.storage).filter(|_| is_wanted)?;
        let (stream, sees_writes) = (stream_of(managed.device), !is_part_of_a_write && self.sees_writes());
        managed.lock().weights().stage(operand, stream, sees_writes).ok()?
    }

    /// Follows the operator that was given `copy`, once its work is queued.
    pub fn unstage(&self, copy: Address) {
        let sees_writes = self.sees_writes();
        // A device that fails here is broken, and fails the next operator too.
        let _ = self.devices.owner_of(copy).map(|managed| managed.lock().weights().unstage(copy, sees_writes));
    }

    fn sees_writes(&self) -> bool {
        self.review.are_groups_harmless.load(SeqCst) && !self.extensions.may_write_unseen()
    }

    fn start_streaming(&'static self) {
        self.review.are_groups_harmless.store(false, SeqCst);
        self.review.are_groups_checked.store(false, SeqCst);
        self.operators.follow_streaming(&self.devices);
        self.start_reviews();
    }
}
