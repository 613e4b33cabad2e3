//! Replaces a file so that it is never left half written.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufWriter, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

/// Writes the whole file or, after any failure or kill, leaves what was there.
pub fn replace(path: &Path, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let write = |file: &File| {
        let mut out = BufWriter::new(file);
        content(&mut out).and_then(|()| out.flush())
    };
    // Renaming would replace a link, a pipe or /dev/null, and not write to it.
    let earlier = fs::symlink_metadata(path).ok();
    if earlier.as_ref().is_some_and(|earlier| !earlier.is_file()) {
        return write(&File::create(path)?);
    }
    let mut builder = tempfile::Builder::new();
    let builder = builder.prefix(".elbowroom-").permissions(Permissions::from_mode(0o666));
    let file = builder.tempfile_in(path.parent().unwrap_or(Path::new(".")))?;
    if let Some(earlier) = earlier {
        // Renaming would also get round a file's being read-only.
        File::options().append(true).open(path)?;
        let _ = file.as_file().set_permissions(earlier.permissions());
    }
    write(file.as_file())?;
    file.persist(path).map(drop).map_err(|error| error.error)
}
