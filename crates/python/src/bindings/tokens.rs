//! The native side of `TokenStream`.

use elbowroom_tokens::{Epoch, TokenStream};
use pyo3::{
    exceptions::{PyIndexError, PyValueError},
    prelude::*,
};

#[pyclass(frozen)]
pub struct TokenIndex(TokenStream);

#[pymethods]
impl TokenIndex {
    #[new]
    fn new(lengths: &Bound<'_, PyAny>, window: u64, rows: u64) -> PyResult<Self> {
        let lengths = lengths.try_iter()?.map(|length| length?.extract::<u64>()).collect::<PyResult<_>>()?;
        TokenStream::new(lengths, window, rows).map(Self).map_err(|unfit| PyValueError::new_err(unfit.to_string()))
    }

    #[getter]
    fn batches(&self) -> u64 {
        self.0.batches()
    }

    fn length(&self, text: usize) -> Option<u64> {
        self.0.length(text)
    }

    fn epoch(&self, python: Python<'_>, seed: Option<u64>, number: u64) -> TokenEpoch {
        TokenEpoch(python.detach(|| self.0.epoch(seed, number)))
    }
}

#[pyclass(frozen)]
pub struct TokenEpoch(Epoch);

#[pymethods]
impl TokenEpoch {
    /// Each span's text, start and end.
    fn batch(&self, number: u64) -> PyResult<Vec<(usize, u64, u64)>> {
        let spans = self.0.batch(number).ok_or_else(|| PyIndexError::new_err(format!("no batch {number}")))?;
        Ok(spans.into_iter().map(|span| (span.text, span.start, span.end)).collect())
    }
}
