//! The results of `holders` and `why`.

use std::collections::BTreeMap;

use elbowroom_core::{Bytes, Device};
use elbowroom_holders::{Block, Cause, Holder, Origin};
use serde_json::{Value, json};

use crate::{Answer, Document, fixes::fix};

/// Rows past these are summed in print. The data has them all.
const MOST_ROWS: usize = 15;
pub(crate) const FEW_ROWS: usize = 5;

pub(crate) fn holder_data(holder: &Holder) -> Value {
    json!({
        "path": holder.path,
        "device": holder.device,
        "live_bytes": holder.bytes,
        "frees_bytes": holder.frees,
        "kind": holder.kind,
        "cause": holder.cause.name(),
        "origin": holder.origin(),
        "blocks": holder.blocks.len(),
        "entries": holder.entries,
        "shape": holder.shape,
        "shared_with": holder.shared_with,
        "fix": fix(holder),
    })
}

pub(crate) fn path_text(holder: &Holder) -> String {
    if holder.entries > 1 { format!("{} ({} of them)", holder.path, holder.entries) } else { holder.path.clone() }
}

pub(crate) fn origin_text(origin: Option<&Origin>) -> String {
    origin.map_or(String::new(), |origin| format!("{origin}{}", if origin.backward { " (backward)" } else { "" }))
}

fn total<'a>(holders: impl IntoIterator<Item = &'a &'a Holder>) -> u64 {
    holders.into_iter().map(|holder| holder.bytes).sum()
}

fn add_table(document: &mut Document, holders: &[&Holder], most: usize) {
    let row = |holder: &&Holder| {
        let is_known = holder.cause != Cause::Unexplained;
        vec![
            Bytes(holder.bytes).to_string(),
            if is_known { Bytes(holder.frees).to_string() } else { String::new() },
            holder.kind.name().into(),
            origin_text(holder.origin()),
            path_text(holder)
                + &holder.shared_with.as_ref().map_or(String::new(), |path| format!(", also held by {path}")),
        ]
    };
    let mut rows: Vec<_> = holders.iter().take(most).map(row).collect();
    if let Some(rest) = holders.get(most..).filter(|rest| !rest.is_empty()) {
        let more = format!("{} more", rest.len());
        rows.push([&Bytes(total(rest)).to_string(), "", "", "", &more].map(String::from).to_vec());
    }
    document.table(&["Live", "Frees", "Kind", "Origin", "Holder"], rows);
}

pub(crate) fn add_fixes<'a>(document: &mut Document, holders: impl Iterator<Item = &'a Holder>) {
    let mut fixes = Vec::new();
    for fix in holders.map(fix) {
        if !fixes.contains(&fix) && fixes.len() < 3 {
            document.line(format!("Try: {fix}."));
            fixes.push(fix);
        }
    }
}

pub fn holders_answer(all: &[Holder]) -> Answer {
    let (counted, outside): (Vec<_>, Vec<_>) = all.iter().partition(|holder| holder.is_counted());
    let mut by_device = BTreeMap::<Device, Vec<&Holder>>::new();
    counted.iter().for_each(|holder| by_device.entry(holder.device).or_default().push(holder));
    let mut document = Document::default();
    if counted.is_empty() {
        document.line("No tensor memory is live.");
    }
    for (device, holders) in by_device.iter().rev() {
        document.line(format!("{device}: {} is live", Bytes(total(holders))));
        add_table(&mut document, holders, MOST_ROWS);
    }
    if 100 * total(&outside) > total(&counted) {
        document.line(format!(
            "Not counted as live (allocated before elbowroom started, or not by elbowroom): {}",
            Bytes(total(&outside))
        ));
        add_table(&mut document, &outside, if total(&outside) > total(&counted) { MOST_ROWS } else { FEW_ROWS });
    }
    // No fix is suggested for a plain variable, since `del` is obvious.
    let everything: u64 = all.iter().map(|holder| holder.bytes).sum();
    add_fixes(
        &mut document,
        all.iter().filter(|holder| holder.cause != Cause::Variable && 20 * holder.bytes > everything),
    );
    let rows = |holders: &[&Holder]| holders.iter().map(|holder| holder_data(holder)).collect::<Vec<_>>();
    let data = json!({
        "live_bytes": total(&counted),
        "unexplained_bytes": total(counted.iter().filter(|holder| holder.cause == Cause::Unexplained)),
        "holders": rows(&counted),
        "outside": rows(&outside),
    });
    Answer { data, document }
}

/// The holders of what a test had live when it was furthest over its limit.
pub fn peak_holders(holders: &[Holder]) -> Document {
    let mut document = Document::default();
    let row = |holder: &Holder| {
        let (size, device) = (Bytes(holder.bytes).to_string(), holder.device.to_string());
        vec![size, device, holder.kind.name().into(), origin_text(holder.origin()), path_text(holder)]
    };
    document
        .table(&["Live", "Device", "Kind", "Origin", "Holder"], holders.iter().take(FEW_ROWS + 3).map(row).collect());
    document
}

pub fn why_answer(blocks: &[Block], paths: &[String]) -> Answer {
    let (bytes, origin) = (blocks.iter().map(|block| block.bytes).sum(), blocks.iter().find_map(|block| block.origin));
    let mut document = Document::default();
    match blocks.first() {
        None => {
            document.line("This tensor has no memory of its own, or keeps it in an opaque layout such as MKL-DNN's.")
        }
        Some(block) => {
            let from = origin.map_or(String::new(), |origin| format!(", from {}", origin_text(Some(origin))));
            let held = if paths.is_empty() { "by nothing that Python can see" } else { "by:" };
            document.line(format!("Its storage ({} on {}{from}) is held {held}", Bytes(bytes), block.device))
        }
    };
    for path in paths {
        document.line(format!("  {path}"));
    }
    let device = blocks.first().map(|block| block.device);
    Answer { data: json!({ "paths": paths, "live_bytes": bytes, "device": device, "origin": origin }), document }
}
