//! Lets other processes map a live block where it is. From then on its pages stay on their tier, until it is freed.

use std::os::fd::OwnedFd;

use super::{Allocator, Exposure};
use crate::{Address, Fault, Page};

/// Names one block for good, though its address may be used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub address: Address,
    pub serial: u64,
}

impl Allocator {
    /// Also returns where the block starts in its first page. The block must be exposed as `Registered`.
    pub(crate) fn share(&mut self, address: Address) -> Option<(Share, u64)> {
        let block = self.live.get(address)?;
        self.has_shared = true;
        let first = self.heap.layout[block.body.extents()[0]].start;
        Some((Share { address, serial: block.serial }, first - self.heap.floor(first)))
    }

    pub fn has_shared(&self) -> bool {
        self.has_shared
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
        let is_shared = self.exposure(share.address) == Exposure::Registered;
        let block = self.live.get(share.address).filter(|block| is_shared && block.serial == share.serial);
        block.map(drop).ok_or_else(|| Fault::Failed("the tensor has been freed. Send it again".into()))
    }
}
