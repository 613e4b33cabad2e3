//! The results of `holders`, `why` and `leaks`.

use std::collections::BTreeMap;

use elbowroom_core::{Bytes, Device};
use elbowroom_holders::{Block, Cause, Grower, Holder, Origin};
use serde_json::{Value, json};

use crate::{Answer, Page, fixes::fix};

/// Rows past these are summed in print. The data has them all.
const MOST_ROWS: usize = 15;
const FEW_ROWS: usize = 5;

fn holder_data(holder: &Holder) -> Value {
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

fn origin_text(origin: Option<&Origin>) -> String {
    origin.map_or(String::new(), |origin| format!("{origin}{}", if origin.backward { " (backward)" } else { "" }))
}

fn total<'a>(holders: impl IntoIterator<Item = &'a &'a Holder>) -> u64 {
    holders.into_iter().map(|holder| holder.bytes).sum()
}

fn add_table(page: &mut Page, holders: &[&Holder], most: usize) {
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
    page.table(&["Live", "Frees", "Kind", "Origin", "Holder"], rows);
}

fn add_fixes<'a>(page: &mut Page, holders: impl Iterator<Item = &'a Holder>) {
    let mut fixes = Vec::new();
    for fix in holders.map(fix) {
        if !fixes.contains(&fix) && fixes.len() < 3 {
            page.line(format!("Try: {fix}."));
            fixes.push(fix);
        }
    }
}

pub fn holders_answer(all: &[Holder]) -> Answer {
    let (counted, outside): (Vec<_>, Vec<_>) = all.iter().partition(|holder| holder.is_counted());
    let mut by_device = BTreeMap::<Device, Vec<&Holder>>::new();
    counted.iter().for_each(|holder| by_device.entry(holder.device).or_default().push(holder));
    let mut page = Page::default();
    if counted.is_empty() {
        page.line("No tensor memory is live.");
    }
    for (device, holders) in by_device.iter().rev() {
        page.line(format!("{device}: {} is live", Bytes(total(holders))));
        add_table(&mut page, holders, MOST_ROWS);
    }
    if 100 * total(&outside) > total(&counted) {
        page.line(format!("Outside the allocator's count (made before it, or not by it): {}", Bytes(total(&outside))));
        add_table(&mut page, &outside, if total(&outside) > total(&counted) { MOST_ROWS } else { FEW_ROWS });
    }
    // Nobody needs telling to delete a variable.
    let everything: u64 = all.iter().map(|holder| holder.bytes).sum();
    add_fixes(&mut page, all.iter().filter(|holder| holder.cause != Cause::Variable && 20 * holder.bytes > everything));
    let rows = |holders: &[&Holder]| holders.iter().map(|holder| holder_data(holder)).collect::<Vec<_>>();
    let data = json!({
        "live_bytes": total(&counted),
        "unexplained_bytes": total(counted.iter().filter(|holder| holder.cause == Cause::Unexplained)),
        "holders": rows(&counted),
        "outside": rows(&outside),
    });
    Answer { data, page }
}

/// The holders of what a test had live when it was furthest over its limit.
pub fn peak_page(holders: &[Holder]) -> Page {
    let mut page = Page::default();
    let row = |holder: &Holder| {
        let (size, device) = (Bytes(holder.bytes).to_string(), holder.device.to_string());
        vec![size, device, holder.kind.name().into(), origin_text(holder.origin()), path_text(holder)]
    };
    page.table(&["Live", "Device", "Kind", "Origin", "Holder"], holders.iter().take(FEW_ROWS + 3).map(row).collect());
    page
}

pub fn why_answer(blocks: &[Block], paths: &[String]) -> Answer {
    let (bytes, origin) = (blocks.iter().map(|block| block.bytes).sum(), blocks.iter().find_map(|block| block.origin));
    let mut page = Page::default();
    match blocks.first() {
        None => page.line("This tensor has no memory of its own, or keeps it in an opaque layout such as MKL-DNN's."),
        Some(block) => {
            let from = origin.map_or(String::new(), |origin| format!(", from {}", origin_text(Some(origin))));
            let held = if paths.is_empty() { "by nothing that Python can see" } else { "by:" };
            page.line(format!("Its storage ({} on {}{from}) is held {held}", Bytes(bytes), block.device))
        }
    };
    for path in paths {
        page.line(format!("  {path}"));
    }
    let device = blocks.first().map(|block| block.device);
    Answer { data: json!({ "paths": paths, "live_bytes": bytes, "device": device, "origin": origin }), page }
}

fn add_growers(page: &mut Page, growers: &[Grower]) {
    let row = |Grower { holder, bytes_per_step, origin }: &Grower| {
        let sizes = [Bytes(*bytes_per_step).to_string(), Bytes(holder.bytes).to_string()];
        [sizes.to_vec(), vec![holder.device.to_string(), origin_text(*origin), path_text(holder)]].concat()
    };
    page.table(&["Per step", "Live", "Device", "Origin", "Holder"], growers.iter().take(FEW_ROWS).map(row).collect());
    let is_major = |grower: &&Grower| 10 * grower.bytes_per_step > growers[0].bytes_per_step;
    add_fixes(page, growers.iter().filter(is_major).map(|grower| &grower.holder));
}

pub fn leaks_answer(series: &[u64], bytes_per_step: u64, tolerance: u64, growers: &[Grower]) -> Answer {
    let (steps, leaking, growth) = (series.len(), bytes_per_step > tolerance, Bytes(bytes_per_step));
    let mut page = Page::default();
    page.line(match bytes_per_step {
        0 => format!("No leak in {steps} steps."),
        _ if leaking => format!("Leaking {growth} a step, over {steps} steps. The tolerance is {}.", Bytes(tolerance)),
        _ => format!("No leak in {steps} steps: {growth} a step is within the tolerance of {}.", Bytes(tolerance)),
    });
    add_growers(&mut page, growers);
    let row = |grower: &Grower| {
        let mut row = holder_data(&grower.holder);
        (row["bytes_per_step"], row["origin"]) = (json!(grower.bytes_per_step), json!(grower.origin));
        row
    };
    let data = json!({
        "leaking": leaking,
        "bytes_per_step": bytes_per_step,
        "tolerance_bytes": tolerance,
        "holders": growers.iter().map(row).collect::<Vec<_>>(),
        "live_bytes": series,
    });
    Answer { data, page }
}

pub fn growth_warning(device: Device, bytes_per_step: u64, live: u64, growers: &[Grower]) -> String {
    let (growth, live) = (Bytes(bytes_per_step), Bytes(live));
    let mut page = Page::default();
    page.line(format!(
        "elbowroom: warning: live memory on {device} keeps growing, by {growth} each optimizer step, and is now {live}."
    ));
    add_growers(&mut page, growers);
    page.text() + "\n"
}
