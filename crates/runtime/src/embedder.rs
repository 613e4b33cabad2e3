//! What the runtime needs of the language and the framework that it runs under. Every method has a default, which is
//! right for a program with no garbage collector and no operators to watch.

use elbowroom_core::Device;
use elbowroom_holders::Moment;
use elbowroom_trace::Phase;

/// Work that the runtime's timer asks the embedder's main thread to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chore {
    /// `Runtime::take_collection_turn`, for a thread that asked and has not collected.
    Collect,
    /// `Runtime::timed_review`.
    Review,
}

/// The language. Except for `call_soon`, its methods are called inside an allocation, with no lock of ours held. The
/// framework may hold its own, so they must run no finalizer and must not wait for long.
pub trait Embedder: Sync {
    /// The source line that this thread is allocating for, as a number, or 0. For a recording the number stands for
    /// the whole stack, and the phase of training is found too.
    fn origin(&self, _is_for_recording: bool) -> (u32, Option<Phase>) {
        (0, None)
    }

    fn has_garbage_collector(&self) -> bool {
        false
    }

    /// Asks for `Runtime::take_collection_turn` at the next point where finalizers may run. `round` is that of
    /// `Runtime::wanted_collection`. Returns whether such a point is sure to come without the timer's help.
    fn request_collection(&self, _round: u64) -> bool {
        true
    }

    /// The bytes that a collection is known to free, given a `quick_scan`. If that is less than `wanted`, 0 will do.
    fn garbage_bytes(&self, _device: Device, _scan: &Moment, _wanted: u64) -> u64 {
        0
    }

    /// The holders of the device's blocks that are quick to find. `None` if the scan fails or would take too long.
    fn quick_scan(&self, _device: Device) -> Option<Moment> {
        None
    }

    /// Searches everything for the holders that a `quick_scan` left unexplained.
    fn complete_scan(&self, _scan: &mut Moment) {}

    /// Whether the program is looking for the out-of-memory error, as a search for the largest batch does.
    fn expects_out_of_memory(&self) -> bool {
        false
    }

    /// Called on the timer's thread, under a lock. It must return at once.
    fn call_soon(&self, _chore: Chore) {}

    /// Also called on the runtime's own threads.
    fn warn(&self, text: &str) {
        elbowroom_system::write_to_stderr(text);
    }
}

/// The tensor library.
pub trait Framework: Sync {
    /// Empties the stock allocator's cache on a GPU, and reports what it still holds. No lock of ours is held.
    fn trim_stock(&self, _gpu: i32) {}

    /// Starts or ends the calls of `Operators::enter` and `leave`. Calls do not overlap, but may repeat a state.
    fn watch_operators(&self, _is_on: bool) {}

    /// From now on, has each product call `Runtime::stage` for its operands. Calls do not overlap, but may repeat.
    fn stage_operands(&self) {}

    /// The sizes of the blocks that its libraries keep for their own use on a device that is in use.
    fn workspace_sizes(&self, _device: Device) -> Vec<u64> {
        Vec::new()
    }

    /// Whether this thread is running a backward pass.
    fn is_in_backward(&self) -> bool {
        false
    }
}
