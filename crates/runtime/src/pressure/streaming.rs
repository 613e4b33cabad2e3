//! Passes operators on to the policy that streams weights, and moves the weights that it chooses.

use std::{
    sync::atomic::Ordering::SeqCst,
    thread,
    time::{Duration, Instant},
};

use elbowroom_core::{
    Address, Caller, Device, Manager, Models, Operand, OperatorCall, OperatorKind, Read, SMALLEST_WEIGHT, Staged,
    Stream,
};
use elbowroom_holders::{Cause, Kind};

use super::users::MemoryUsers;
use crate::{DeviceFault, ManagedDevice, Need, Runtime};

/// How long an operator waits for one on another stream to be queued. After that it reads its operand where it is.
const PATIENCE: Duration = Duration::from_millis(100);

/// Gives this thread's current stream on a device.
type CurrentStream = fn(Device) -> Stream;

impl Runtime {
    /// Comes before each operator while the seam is on. Returns whether `place_weights` should come first.
    pub fn note_operator(&'static self, call: &OperatorCall, is_outermost: bool) -> bool {
        let was_streaming = self.operators.has(Need::Streaming);
        let is_part_of_a_pass = is_outermost && (call.may_multiply || call.has_graph || call.may_have_graph);
        let main = call.operands.iter().find_map(|operand| self.devices.owner_of(operand.storage));
        let is_watched_product = call.kind == OperatorKind::Product && self.operators.has(Need::Offloading);
        if let Some(main) = main.filter(|_| is_watched_product) {
            main.lock().activations().note_product(call.operands.iter().map(|operand| operand.storage), is_outermost);
        }
        let Some(main) = main.filter(|_| was_streaming || is_part_of_a_pass) else { return false };
        if is_outermost {
            let mut manager = main.lock();
            if manager.weights().may_start(call) && !self.framework.is_in_backward() {
                drop(manager);
                self.consider_streaming(main, call);
                manager = main.lock();
            }
            manager.leak_stop().note_outermost(call.kind, call.operands, call.has_graph);
            manager.weights().note_outermost(call);
        }
        if !self.operators.has(Need::Streaming) {
            return false;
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
        is_part_of_a_pass
            && !self.framework.is_in_backward()
            && !self.is_exiting()
            && (main.lock().weights().wants_placement(call.output_bytes)
                || !self.review.are_groups_checked.load(SeqCst))
    }

    /// Whether `place_weights` has anything to do between steps.
    pub fn wants_placement(&self) -> bool {
        let wants = |managed: &ManagedDevice| managed.lock().weights().wants_placement(0);
        self.operators.has(Need::Streaming) && self.devices.all().any(wants)
    }

    /// Follows an operator that may have written to a storage.
    pub fn note_write(&self, storage: Address, stream_of: CurrentStream) {
        if self.operators.has(Need::Streaming)
            && let Some(managed) = self.devices.owner_of(storage)
        {
            managed.lock().weights().note_write(storage, || stream_of(managed.device));
        }
    }

    /// Comes before this thread takes a storage's address for one call, or writes to it outside an operator.
    pub fn note_pointer(&self, storage: Address) {
        if let Some(managed) = self.devices.owner_of(storage).filter(|_| self.operators.has(Need::Streaming)) {
            managed.lock().weights().note_pointer(storage, this_thread());
        }
    }

    /// Says that operators may run with no report, now or later.
    pub fn note_that_operators_may_be_hidden(&self) {
        self.extensions.note_unseen_writes();
    }

    /// Says that the framework asks the language for every address that it gives to a Triton kernel.
    pub fn note_that_launches_are_seen(&self) {
        self.extensions.note_that_launches_are_seen();
    }

    pub fn place_weights(&self, users: &MemoryUsers) -> Result<(), DeviceFault> {
        let mut groups = self.managed_devices(users).into_iter().map(|(_, communicators)| communicators);
        let are_harmless = !groups.any(|groups| groups.has_workers || groups.registers_anything);
        self.review.are_groups_harmless.store(are_harmless && users.are_exports_watched, SeqCst);
        self.review.are_groups_checked.store(true, SeqCst);
        // Waiting for other threads costs less than products that read over the bus.
        if self.devices.all().any(|managed| managed.lock().weights().lacks_its_ring()) {
            self.stopper.forget_failures();
        }
        let needs_a_stop = |manager: &mut Manager| manager.weights().has_a_plan();
        self.move_automatically(users, needs_a_stop, |_, manager, stopped| manager.weights().place(stopped))
    }

    /// As `Weights::stage`. `is_being_written` says that an operator around this one may write to the operand. After a
    /// failure the operator reads the operand where it is.
    pub fn stage(
        &self,
        operand: Operand,
        is_once: bool,
        is_being_written: bool,
        stream_of: CurrentStream,
    ) -> Option<Address> {
        let is_wanted = operand.bytes >= SMALLEST_WEIGHT && self.operators.has(Need::Streaming);
        let managed = self.devices.owner_of(operand.storage).filter(|_| is_wanted)?;
        let caller = Caller { thread: this_thread(), stream: stream_of(managed.device) };
        let sees_writes = !is_being_written && self.sees_writes(managed.device);
        let mut start = None;
        loop {
            let staged = managed.lock().weights().stage(Read { operand, caller, is_once, sees_writes });
            match staged.ok()? {
                Staged::At(copy) => return Some(copy),
                Staged::Busy if start.get_or_insert_with(Instant::now).elapsed() < PATIENCE => thread::yield_now(),
                _ => return None,
            }
        }
    }

    /// Follows the operator that was given `copy`, once its work is queued.
    pub fn unstage(&self, copy: Address) {
        let Some(managed) = self.devices.owner_of(copy) else { return };
        let sees_writes = self.sees_writes(managed.device);
        // A device that fails here is broken, and fails the next operator too.
        let _ = managed.lock().weights().unstage(copy, sees_writes);
    }

    pub(super) fn sees_writes(&self, device: Device) -> bool {
        self.review.are_groups_harmless.load(SeqCst) && !self.extensions.may_write_unseen(device)
    }

    fn consider_streaming(&'static self, managed: &ManagedDevice, call: &OperatorCall) {
        let (scan, mut models) = (self.embedder.quick_scan(managed.device), Models::default());
        for holder in scan.iter().flat_map(|scan| &scan.holders) {
            let blocks = holder.blocks.iter().map(|block| block.address);
            if holder.kind.is_of_a_model() {
                models.blocks.extend(blocks.clone());
            } else if !matches!(holder.cause, Cause::Native | Cause::Workspace | Cause::Unexplained) {
                models.other_tensors.extend(blocks.clone());
            }
            models.parameters_in_use.extend(blocks.filter(|_| holder.kind == Kind::Parameters && holder.in_use > 0));
        }
        models.workspace_sizes = self.framework.workspace_sizes(managed.device);
        let mut manager = managed.lock();
        manager.weights().consider_starting(call, &models);
        if manager.weights().is_streaming() {
            drop(manager);
            self.review.are_groups_harmless.store(false, SeqCst);
            self.review.are_groups_checked.store(false, SeqCst);
            self.operators.follow_streaming(&self.devices);
            self.start_reviews();
        }
    }
}

fn this_thread() -> u64 {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark) as u64)
}
