//! A result as JSON, text and HTML, on its way to Python.

use elbowroom_report::{Answer, Document};
use pyo3::{exceptions::PyValueError, prelude::*};

/// Three strings, so that returning one gives the collector no cause to run.
#[pyclass(frozen, get_all)]
pub struct Shown {
    pub json: String,
    pub text: String,
    pub html: String,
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
