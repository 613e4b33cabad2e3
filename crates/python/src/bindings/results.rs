//! Results on their way to Python.

use std::path::PathBuf;

use elbowroom_core::{Budget, Bytes, Size};
use elbowroom_report::{Answer, Cell, Document, Report, cells_svg, cells_text, escape, with_ranks};
use pyo3::{exceptions::PyValueError, prelude::*};

/// Three strings, so that returning one gives the collector no cause to run.
#[pyclass(frozen, get_all)]
pub struct Shown {
    json: String,
    text: String,
    html: String,
}

impl Shown {
    pub fn of(page: &Document) -> Self {
        Self { json: "{}".into(), text: page.text(), html: page.html() }
    }
}

impl From<Answer> for Shown {
    fn from(answer: Answer) -> Self {
        Self { json: answer.data.to_string(), ..Self::of(&answer.document) }
    }
}

#[derive(FromPyObject)]
enum Part {
    Line(String),
    /// A table, with its header first.
    Table(Vec<Vec<String>>),
}

#[pymethods]
impl Shown {
    #[new]
    fn new(json: String, parts: Vec<Part>) -> PyResult<Self> {
        let mut page = Document::default();
        for part in parts {
            match part {
                Part::Line(line) => page.line(line),
                Part::Table(rows) if rows.is_empty() || rows.iter().any(|row| row.len() != rows[0].len()) => {
                    return Err(PyValueError::new_err("a table needs a header, and rows of its length"));
                }
                Part::Table(rows) => {
                    page.table(&rows[0].iter().map(String::as_str).collect::<Vec<_>>(), rows[1..].to_vec())
                }
            };
        }
        Ok(Self { json, ..Self::of(&page) })
    }
}

#[pyfunction]
#[pyo3(signature = (bytes, signed=false))]
pub fn size_text(bytes: i64, signed: bool) -> String {
    let sign = if bytes < 0 { "-" } else { &"+"[..usize::from(signed)] };
    format!("{sign}{}", Bytes(bytes.unsigned_abs()))
}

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

/// Refuses a percentage that leaves no page. Asking for the device's size is slow, and 1% of any device is enough.
pub fn check_budget(py: Python<'_>, budget: Budget) -> PyResult<()> {
    let Size::Percent(..1.0) = budget.0 else { return Ok(()) };
    let checked = budget.check_share(crate::status::main_capacity(py)?);
    checked.map_err(|error| PyValueError::new_err(format!("budget: {error}")))
}

/// A size that may be zero, and that belongs to no one device.
#[pyfunction]
pub fn parse_size(py: Python<'_>, name: &str, text: &str) -> PyResult<u64> {
    match text.parse::<Size>() {
        Ok(Size::Bytes(bytes)) => Ok(bytes),
        Ok(Size::Percent(percent)) => Ok(Size::Percent(percent).of(crate::status::main_capacity(py)?)),
        Err(error) if error.is_zero() => Ok(0),
        Err(error) => Err(PyValueError::new_err(format!("{name}: {error}"))),
    }
}
