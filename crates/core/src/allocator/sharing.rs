//! Lets other processes map a live block where it is. From then on its pages stay on their tier, until it is freed.

use std::os::fd::OwnedFd;

use super::Allocator;
use crate::{Address, Fault, Page};

/// Names one block for good, though its address may be used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub address: Address,
    pub serial: u64,
}

impl Allocator {
    /// Also returns where the block starts in its first page. `None` if no block starts at `address`.
    pub fn share(&mut self, address: Address) -> Option<(Share, u64)> {
        let block = self.live.get(address)?;
        if self.shared.len() == self.shared.capacity() {
            self.shared.retain(|address, serial| self.live.get(*address).is_some_and(|block| block.serial == *serial));
            self.shared.reserve(self.shared.len());
        }
        self.shared.insert(address, block.serial);
        let first = self.heap.layout[block.body.extents()[0]].start;
        Some((Share { address, serial: block.serial }, first - self.heap.floor(first)))
    }

    pub fn has_shared(&self) -> bool {
        !self.shared.is_empty()
    }

    /// The pages that hold the block when mapped side by side.
    pub fn shared_pages(&self, share: Share) -> Result<Vec<Page>, Fault> {
        self.check_share(share)?;
        Ok(self.pages_of(self.live.get(share.address).into_iter()).map(|(_, page)| page).collect())
    }

    /// `page` is one of `shared_pages`.
    pub fn export(&mut self, share: Share, page: Page) -> Result<OwnedFd, Fault> {
        self.check_share(share)?;
        self.driver.backend.export(page)
    }

    fn check_share(&self, share: Share) -> Result<(), Fault> {
        let is_shared = self.shared.get(&share.address) == Some(&share.serial);
        let block = self.live.get(share.address).filter(|block| is_shared && block.serial == share.serial);
        block.map(drop).ok_or_else(|| Fault::Failed("the tensor has been freed. Send it again".into()))
    }
}
