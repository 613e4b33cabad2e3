//! The names of the files that a job's ranks write.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// `NAME.rankN.EXT`. A device such as /dev/null keeps its name.
pub fn path_of_rank(named: &Path, rank: Option<u64>) -> PathBuf {
    let Some(rank) = rank.filter(|_| !named.starts_with("/dev") || named.starts_with("/dev/shm")) else {
        return named.to_owned();
    };
    with_tag(named, &format!("rank{rank}"))
}

/// `NAME.TAG.EXT`.
pub fn with_tag(named: &Path, tag: &str) -> PathBuf {
    let mut name = named.file_stem().unwrap_or_default().to_owned();
    name.push(format!(".{tag}"));
    if let Some(extension) = named.extension() {
        name.push(".");
        name.push(extension);
    }
    named.with_file_name(name)
}

/// By rank, the files that were written in place of `named`. None if it exists itself. Those that an earlier run with
/// more ranks has left are not among them.
pub fn files_of_ranks(named: &Path) -> Vec<PathBuf> {
    let rank_of = |entry: fs::DirEntry| {
        let name = entry.file_name();
        let rank = name.to_string_lossy().rsplit_once(".rank")?.1.split('.').next()?.parse().ok()?;
        (path_of_rank(named, Some(rank)).file_name()? == name).then_some(rank)
    };
    let entries = (!named.exists()).then(|| fs::read_dir(named.with_file_name(".")).ok()).flatten();
    let mut ranks: Vec<u64> = entries.into_iter().flatten().flatten().filter_map(rank_of).collect();
    ranks.sort_unstable();
    let first = ranks.first().and_then(|&rank| elbowroom_trace::first_header(&path_of_rank(named, Some(rank))));
    if let Some(world_size) = first.and_then(|header| header.world_size.filter(|&size| header.rank < Some(size))) {
        ranks.retain(|&rank| rank < world_size);
    }
    ranks.into_iter().map(|rank| path_of_rank(named, Some(rank))).collect()
}

/// Lets the name that was given to `--record` stand for every rank's file.
pub fn with_ranks(paths: &[PathBuf]) -> Vec<PathBuf> {
    let files = |path: &PathBuf| match files_of_ranks(path) {
        files if files.is_empty() => vec![path.clone()],
        files => files,
    };
    paths.iter().flat_map(files).collect()
}
