//! Opens any kind of input, which is known by its content and not by its name.

use std::path::Path;

use crate::{
    CsvTrace, Source, TraceError,
    byte_reader::ByteReader,
    csv_source::CsvSource,
    recording::{MAGIC, Recording},
    snapshot::Snapshot,
    wrong_format,
};

/// Starts every pickle of protocol 2 or later, and no UTF-8 text.
const PICKLE_MAGIC: u8 = 0x80;

pub enum Input {
    /// Kept apart because its rows have line numbers.
    Csv(Box<CsvTrace>),
    Events(Box<dyn Source>),
}

pub fn open(path: &Path) -> Result<Box<dyn Source>, TraceError> {
    Ok(match recognise(path)? {
        Input::Csv(trace) => Box::new(CsvSource::new(path, *trace)),
        Input::Events(source) => source,
    })
}

/// Whether the file starts as a recording, a pickle or a CSV trace does. It may yet be damaged, or of a later version.
pub fn is_input(path: &Path) -> bool {
    ByteReader::open(path).is_ok_and(|bytes| {
        bytes.head().starts_with(&MAGIC) || bytes.head().first() == Some(&PICKLE_MAGIC) || CsvTrace::new(bytes).is_ok()
    })
}

/// Opens the file once, so that it may be a pipe, unless it is a recording.
pub fn recognise(path: &Path) -> Result<Input, TraceError> {
    let bytes = ByteReader::open(path)?;
    if bytes.head().starts_with(&MAGIC) {
        if bytes.is_gzipped {
            return Err(TraceError::Refused(
                "it is a gzipped recording. Unpack it with gunzip; recordings are already compressed".into(),
            ));
        }
        return Ok(Input::Events(Box::new(Recording::open(path)?)));
    }
    let refusal = wrong_format::refusal(bytes.head());
    if bytes.head().first() == Some(&PICKLE_MAGIC) {
        return refusal.map_or_else(|| Ok(Input::Events(Box::new(Snapshot::new(bytes)?))), Err);
    }
    // A title above the header may look like anything, so the header is looked for first.
    CsvTrace::new(bytes).map(|trace| Input::Csv(Box::new(trace))).map_err(|error| refusal.unwrap_or(error))
}
