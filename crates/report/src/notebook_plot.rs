//! A notebook's memory by cell, as a small plot.

use std::fmt::Write;

use elbowroom_core::Bytes;
use html_escape::encode_double_quoted_attribute as escape;

const MOST_LINES: usize = 12;
const MOST_BARS: usize = 60;
const BAR_CHARACTERS: u64 = 30;

#[derive(Clone, Copy)]
pub struct Cell {
    pub number: u64,
    /// At its end.
    pub live: u64,
    pub peak: u64,
}

fn last(cells: &[Cell], count: usize) -> (&[Cell], u64) {
    let cells = &cells[cells.len().saturating_sub(count)..];
    (cells, cells.iter().map(|cell| cell.peak).max().unwrap_or(0).max(1))
}

pub fn cells_text(device: &str, cells: &[Cell]) -> String {
    let (cells, top) = last(cells, MOST_LINES);
    let mut text = format!("{device} by cell (█ live after it, ░ its peak)");
    for &Cell { number, live, peak } in cells {
        let [solid, whole] = [live, peak.max(live)].map(|bytes| (bytes * BAR_CHARACTERS).div_ceil(top) as usize);
        let (name, bar) = (format!("In[{number}]"), "█".repeat(solid) + &"░".repeat(whole - solid));
        let _ = write!(text, "\n  {name:>7} {bar:30} {}, peak {}", Bytes(live), Bytes(peak));
    }
    text
}

/// Its text takes the page's colour, so that it reads in light and dark.
pub fn cells_svg(device: &str, cells: &[Cell]) -> String {
    const LEFT: usize = 72;
    const BASE: f64 = 130.0;
    let (cells, top) = last(cells, MOST_BARS);
    let pitch = (600 / cells.len().max(1)).min(36);
    let (width, title) = ((LEFT + pitch * cells.len()).max(420), escape(device));
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" role=\"img\" width=\"{width}\" height=\"150\" font-size=\"11\" \
         font-family=\"sans-serif\" fill=\"currentColor\" style=\"max-width:100%\" viewBox=\"0 0 {width} 150\">\
         <text x=\"{LEFT}\" y=\"14\">{title} by cell: live after it (solid) and its peak (pale)</text>\
         <g text-anchor=\"end\"><text x=\"66\" y=\"34\">{}</text><text x=\"66\" y=\"{BASE}\">0</text></g>\
         <path d=\"M{LEFT} {BASE}h{}\" stroke=\"currentColor\" opacity=\".4\"/>",
        Bytes(top),
        pitch * cells.len(),
    );
    for (at, &Cell { number, live, peak }) in cells.iter().enumerate() {
        let x = LEFT + at * pitch;
        let _ =
            write!(svg, "<g fill=\"#3b82c4\"><title>In[{number}]: {} live, peak {}</title>", Bytes(live), Bytes(peak));
        for (bytes, opacity) in [(peak, 0.35), (live, 1.0)] {
            let height = 100.0 * bytes as f64 / top as f64;
            let (y, bar) = (BASE - height, pitch - 2);
            let _ = write!(
                svg,
                "<rect x=\"{x}\" y=\"{y:.1}\" width=\"{bar}\" height=\"{height:.1}\" opacity=\"{opacity}\"/>"
            );
        }
        svg += "</g>";
        if at % 24usize.div_ceil(pitch) == 0 {
            let _ = write!(svg, "<text x=\"{}\" y=\"144\" text-anchor=\"middle\">{number}</text>", x + pitch / 2 - 1);
        }
    }
    svg + "</svg>"
}
