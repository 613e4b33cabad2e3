//! The message of `torch.OutOfMemoryError`.

use elbowroom_core::{Bound, Bytes, Shortfall};

use crate::Device;

/// Starts with PyTorch's own words, which Accelerate and Lightning look for.
pub fn out_of_memory(device: Device, shortfall: &Shortfall) -> String {
    let opening = match device {
        Device::Cpu => "DefaultCPUAllocator: can't allocate memory.",
        Device::Cuda(_) => "CUDA out of memory.",
    };
    let Shortfall { requested, live, reserved, spilled, available, .. } = *shortfall;
    let [requested, live, reserved, spilled, available] = [requested, live, reserved, spilled, available].map(Bytes);
    let (limit, remedy) = match shortfall.bound {
        Bound::Budget(bytes) => (format!("the budget is {}", Bytes(bytes)), "; a larger budget"),
        Bound::Cap(bytes) => {
            (format!("set_per_process_memory_fraction sets a limit of {}", Bytes(bytes)), "; a larger fraction")
        }
        Bound::Capacity(bytes) if device == Device::Cpu => (format!("the machine's limit is {}", Bytes(bytes)), ""),
        Bound::Capacity(bytes) => (
            format!("the card's limit is {}, of which {available} is free", Bytes(bytes)),
            "; stopping other processes on the card",
        ),
    };
    let (spilling, more) = shortfall.spill_limit.map_or((String::new(), ""), |limit| {
        (
            format!(" There is no room to spill it: {spilled} is spilled, and the spill limit is {}.", Bytes(limit)),
            "; a larger --spill",
        )
    });
    format!(
        "{opening} Tried to allocate {requested} on {device}; {live} is live, {reserved} is reserved and {limit}.\
         {spilling}\nTry: a smaller batch; dropping tensors that are no longer needed{remedy}{more}."
    )
}

#[cfg(test)]
mod tests {
    use elbowroom_core::GIB;

    use super::*;

    #[test]
    fn the_message_has_the_figures_the_limit_and_torchs_words() {
        let mut shortfall = Shortfall {
            requested: GIB,
            live: 7 * GIB,
            reserved: 15 * GIB / 2,
            spilled: 0,
            bound: Bound::Budget(8 * GIB),
            available: GIB / 4,
            spill_limit: None,
        };
        assert_eq!(
            out_of_memory(Device::Cuda(1), &shortfall),
            "CUDA out of memory. Tried to allocate 1.00 GiB on cuda:1; 7.00 GiB is live, 7.50 GiB is reserved and the \
             budget is 8.00 GiB.\nTry: a smaller batch; dropping tensors that are no longer needed; a larger budget."
        );
        assert!(out_of_memory(Device::Cpu, &shortfall).starts_with("DefaultCPUAllocator: can't allocate memory"));
        (shortfall.bound, shortfall.spill_limit) = (Bound::Capacity(8 * GIB), Some(2 * GIB));
        let message = out_of_memory(Device::Cuda(0), &shortfall);
        assert!(message.contains("256.0 MiB is free") && message.contains("spill limit is 2.00 GiB"), "{message}");
    }
}
