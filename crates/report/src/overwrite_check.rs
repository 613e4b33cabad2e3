//! Checks that a new summary or report would overwrite only an earlier one.

use std::{
    fs::File,
    io::{BufReader, Read},
    path::Path,
};

use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

/// Whether writing a summary to this path would destroy something else.
pub fn is_other_than_a_summary(path: &Path) -> bool {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    #[expect(dead_code, reason = "only the keys matter")]
    struct Summary {
        version: u32,
        devices: Vec<Device>,
    }
    #[derive(Deserialize)]
    #[expect(dead_code, reason = "only the keys matter")]
    struct Device {
        peak_live_bytes: u64,
    }
    // A `.json` file that does not parse is what a failed run or a script's placeholder leaves.
    let is_broken = || path.extension().is_some_and(|suffix| suffix == "json") && !starts_as_json(path);
    has_contents(path) && !is_json::<Summary>(path) && !is_broken()
}

/// Whether writing a report to this path would destroy something else. A report of any format may replace another.
pub fn is_other_than_a_report(path: &Path) -> bool {
    #[derive(Deserialize)]
    #[expect(dead_code, reason = "only the keys matter")]
    struct Report {
        version: u32,
        peak_live_bytes: IgnoredAny,
        findings: IgnoredAny,
        inputs: IgnoredAny,
    }
    if !has_contents(path) {
        return false;
    }
    let mut head = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(1 << 13).read_to_end(&mut head));
    let head = String::from_utf8_lossy(&head);
    let is_page = head.starts_with("<!doctype html>") && head.contains("<title>elbowroom report</title>");
    !(is_page
        || head.starts_with(crate::run_report::PERFETTO_START)
        || is_text_report(&head)
        || is_json::<Report>(path))
}

/// Its first line is like `run.elbow: 1024 events, 3 steps`.
fn is_text_report(head: &str) -> bool {
    let extent = head.lines().next().and_then(|line| line.rsplit_once(": "));
    let events = extent.and_then(|(_, extent)| extent.split(", ").next()?.split_once(' '));
    events.is_some_and(|(count, noun)| count.starts_with(char::is_numeric) && matches!(noun, "event" | "events"))
}

/// Reading a pipe or a terminal would wait, or take another reader's bytes.
fn has_contents(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0)
}

/// True of JSON Lines too.
fn starts_as_json(path: &Path) -> bool {
    let first = |file| serde_json::Deserializer::from_reader(BufReader::new(file)).into_iter::<IgnoredAny>().next();
    File::open(path).map_or(true, |file| matches!(first(file), Some(Ok(_))))
}

fn is_json<T: DeserializeOwned>(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| serde_json::from_reader::<_, T>(BufReader::new(file)).is_ok())
}
