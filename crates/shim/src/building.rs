//! Brings shims into the cache side by side, in steps that never wait, so that the caller can heed Ctrl-C.

use std::path::PathBuf;

use crate::{
    BuildError, Kind, Torch,
    cache::{Entry, Lock},
    compile::{Compilation, version_number},
};

pub enum Progress {
    /// The shims' paths, in the order asked for.
    Ready(Vec<PathBuf>),
    Compiling,
    /// Other processes are building all that is missing.
    Waiting,
}

/// Processes that start together build each shim once. Dropping this stops its compilers and removes their files.
pub struct Building<'a> {
    torch: &'a Torch,
    shims: Vec<Shim>,
}

struct Shim {
    kind: Kind,
    entry: Entry,
    own_build: Option<(Compilation, Lock)>,
}

impl<'a> Building<'a> {
    pub fn new(kinds: &[Kind], torch: &'a Torch) -> Result<Self, BuildError> {
        version_number(&torch.version)?;
        let shims = kinds.iter().map(|&kind| Ok(Shim { kind, entry: Entry::find(kind, torch)?, own_build: None }));
        Ok(Self { torch, shims: shims.collect::<Result<_, BuildError>>()? })
    }

    pub fn advance(&mut self) -> Result<Progress, BuildError> {
        self.shims.iter_mut().try_for_each(|shim| shim.advance(self.torch))?;
        Ok(if self.shims.iter().any(|shim| shim.own_build.is_some()) {
            Progress::Compiling
        } else if self.shims.iter().all(|shim| shim.entry.is_whole()) {
            Progress::Ready(self.shims.iter().map(|shim| shim.entry.shim.clone()).collect())
        } else {
            Progress::Waiting
        })
    }
}

impl Shim {
    fn advance(&mut self, torch: &Torch) -> Result<(), BuildError> {
        let entry = &self.entry;
        if let Some((compilation, _)) = &mut self.own_build {
            if let Some(built) = compilation.result(torch, entry)? {
                entry.publish(&built).map_err(|cause| entry.error(cause))?;
                self.own_build = None;
            }
        } else if !entry.is_whole()
            && let Some(lock) = entry.try_lock().map_err(|cause| entry.error(cause))?
            && !entry.is_whole()
        {
            self.own_build = Some((Compilation::start(self.kind, torch, entry)?, lock));
        }
        Ok(())
    }
}
