//! Mapped weights share the budget and the spill limit with the heap.

use elbowroom_backend::Simulated;
use elbowroom_core::{GIB, Limits, MIB, Manager, Request, Stream};

#[test]
fn mapped_bytes_and_blocks_keep_within_the_limits_together() {
    for (seed, spill) in [(0, 0), (1, 16 * MIB), (2, 256 * MIB)] {
        let limits = Limits { budget: Some(32 * MIB), cap: None, spill };
        let mut allocator = Manager::new(Box::new(Simulated::new(GIB)), limits).unwrap();
        let (mut random, stream) = (fastrand::Rng::with_seed(seed), Stream::new(0));
        let (mut blocks, mut mapped) = (Vec::new(), Vec::new());
        for _ in 0..2000 {
            // Few enough that some are mapped twice.
            let number = random.u64(1..16);
            let (address, bytes) = (number * GIB, number * 700_001);
            match random.u8(..4) {
                0 => mapped.extend(allocator.count_mapped(address, bytes, 0).ok().map(|_| (address, bytes))),
                1 => blocks.extend(
                    allocator
                        .allocate(Request::new(bytes, stream))
                        .or_else(|_| allocator.allocate_spilled(Request::new(bytes, stream)))
                        .ok(),
                ),
                2 => mapped.pop().into_iter().for_each(|(address, bytes)| allocator.release_mapped(address, bytes)),
                _ => _ = blocks.pop().map(|address| allocator.free(address)),
            }
            allocator.validate();
            let distinct = std::collections::BTreeSet::from_iter(mapped.iter().copied());
            assert!(allocator.mapped_blocks().map(|block| (block.address, block.requested)).eq(distinct));
        }
        let peaks = allocator.counters().peaks();
        assert!(peaks.reserved <= 32 * MIB && peaks.spilled <= spill && peaks.live > 24 * MIB, "{peaks:?}");
    }
}
