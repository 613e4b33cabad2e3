//! Why an input cannot be read.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error("cannot read it: {0}")]
    Unreadable(#[from] io::Error),
    #[error("no header found. A trace is UTF-8 CSV, plain or gzipped, that starts with the line event,id,bytes,stream")]
    NoHeader,
    #[error("line {line}: {problem}")]
    BadRow { line: u64, problem: String },
    /// A whole sentence, with the cause and the remedy.
    #[error("{0}")]
    Refused(String),
}

impl TraceError {
    pub(crate) fn allocated_twice(line: u64, id: u64) -> Self {
        Self::BadRow { line, problem: format!("id {id} is allocated again while live; give each block its own id") }
    }

    pub(crate) fn not_live(line: u64, id: u64) -> Self {
        Self::BadRow { line, problem: format!("id {id} is freed but is not live; the trace must include its alloc") }
    }
}
