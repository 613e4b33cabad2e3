//! The progress of reading a long file.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const PROGRESS_STEPS: u64 = 1000;

pub fn show(bar: &ProgressBar, share: f64) {
    bar.set_position((share * PROGRESS_STEPS as f64) as u64);
}

/// It draws only if standard error is a terminal, and leaves nothing behind.
pub fn progress_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} reading {bar:30} {percent}% {elapsed}");
    let bar = ProgressBar::new(PROGRESS_STEPS)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(120));
    }
    bar
}
