//! `report`, and the notebook's plot.

use std::path::PathBuf;

use elbowroom_report::{Cell, Report, cells_svg, cells_text, escape, with_ranks};
use pyo3::{exceptions::PyValueError, prelude::*};

use super::shown::Shown;

/// The page goes in a frame of its own, since a notebook's page has other styles and scripts.
#[pyfunction]
pub fn report(py: Python<'_>, files: Vec<PathBuf>, compare: Vec<PathBuf>) -> PyResult<Shown> {
    py.detach(|| {
        let report = Report::read(&with_ranks(&files), &with_ranks(&compare), &mut |_| ())
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        let style = "width:100%;height:900px;border:0";
        let html = format!(
            "<iframe sandbox=\"allow-scripts\" style=\"{style}\" srcdoc=\"{}\"></iframe>",
            escape(&report.html())
        );
        Ok(Shown { json: report.json(), text: report.text(), html })
    })
}

/// Each cell is its number, its live bytes at the end, and its peak.
#[pyfunction]
pub fn plot_cells(device: &str, cells: Vec<(u64, u64, u64)>) -> Shown {
    let cells: Vec<_> = cells.into_iter().map(|(number, live, peak)| Cell { number, live, peak }).collect();
    Shown { json: "{}".into(), text: cells_text(device, &cells), html: cells_svg(device, &cells) }
}
