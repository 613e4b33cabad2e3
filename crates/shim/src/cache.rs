//! Keeps built shims, one for each torch and each version of the sources.

use std::{
    env,
    fs::{self, DirBuilder, File},
    hash::{DefaultHasher, Hash, Hasher},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use crate::{
    BuildError, Kind, Torch,
    compile::{SOURCES, compile, version_number},
};

/// The path of the shim, built now if it is not cached. Processes that start together build it once.
pub fn built_shim(kind: Kind, torch: &Torch) -> Result<PathBuf, BuildError> {
    version_number(torch)?;
    let directory = cache_directory()?;
    let mut key = DefaultHasher::new();
    (kind, &torch.version, &torch.commit, torch.cxx11_abi, SOURCES, env::consts::ARCH).hash(&mut key);
    let shim = directory.join(format!("shim-{:016x}.so", key.finish()));
    if is_whole(&shim) {
        return Ok(shim);
    }
    let cache_error = |cause| BuildError::Cache { directory: directory.clone(), cause };
    let lock = File::create(shim.with_extension("lock")).map_err(cache_error)?;
    // Without locks, as on some network filesystems, each process builds its own and the last rename wins.
    let _ = lock.lock();
    if !is_whole(&shim) {
        let scratch = tempfile::tempdir_in(&directory).map_err(cache_error)?;
        SOURCES.iter().try_for_each(|(name, text)| fs::write(scratch.path().join(name), text)).map_err(cache_error)?;
        let built = scratch.path().join("shim.so");
        compile(kind, torch, scratch.path(), &built, &shim.with_extension("log"))?;
        publish(&built, &shim).map_err(cache_error)?;
    }
    Ok(shim)
}

/// Loading a truncated library kills the process, so its length is kept beside it.
fn is_whole(shim: &Path) -> bool {
    let expected = fs::read_to_string(shim.with_extension("length"));
    fs::metadata(shim).is_ok_and(|metadata| expected.is_ok_and(|length| length == metadata.len().to_string()))
}

fn publish(built: &Path, shim: &Path) -> io::Result<()> {
    let file = File::open(built)?;
    file.sync_all()?;
    fs::rename(built, shim)?;
    fs::write(shim.with_extension("length"), file.metadata()?.len().to_string())
}

/// The user's cache directory, or a temporary one when home is read-only.
fn cache_directory() -> Result<PathBuf, BuildError> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let usual = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    if let Some(directory) =
        usual.map(|cache| cache.join("elbowroom")).filter(|directory| make_private(directory).is_ok())
    {
        return Ok(directory);
    }
    let directory = env::temp_dir().join(format!("elbowroom-{}", rustix::process::geteuid().as_raw()));
    make_private(&directory).map_err(|cause| BuildError::Cache { directory: directory.clone(), cause })?;
    Ok(directory)
}

/// Code is loaded from here, so nobody else may be able to write to it.
fn make_private(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let user = rustix::process::geteuid().as_raw();
    let (link, target) = (fs::symlink_metadata(directory)?, fs::metadata(directory)?);
    if link.uid() != user || target.uid() != user || target.mode() & 0o022 != 0 {
        return Err(io::Error::other("another user can write to it"));
    }
    Ok(rustix::fs::access(directory, rustix::fs::Access::WRITE_OK)?)
}
