//! Reads traces with the columns `event,id,bytes,stream`, plain or gzipped, also as spreadsheets save them.

use std::{
    io::{self, BufRead, BufReader, Cursor, Read},
    mem,
    path::Path,
};

use csv::{ByteRecord, ReaderBuilder};

use crate::{
    TraceError,
    byte_reader::{ByteReader, ReadProgress},
    event::PROGRESS_EVENTS,
};

const BYTE_ORDER_MARK: char = '\u{feff}';
/// How many lines may stand above the header.
const MOST_TITLE_LINES: u64 = 100;
/// Bounds the memory that a file with no line breaks can take.
const LONGEST_LINE: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Alloc { id: u64, bytes: u64, stream: u64 },
    Free { id: u64 },
    Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub line: u64,
    pub action: Action,
}

struct Columns {
    delimiter: u8,
    event: usize,
    id: usize,
    bytes: usize,
    stream: Option<usize>,
}

impl Columns {
    fn from_header(line: &str) -> Option<Self> {
        let line = line.trim_start_matches(BYTE_ORDER_MARK);
        [b',', b';', b'\t'].into_iter().find_map(|delimiter| {
            let column = |name: &str| {
                line.split(char::from(delimiter))
                    .position(|cell| cell.trim().trim_matches('"').eq_ignore_ascii_case(name))
            };
            let (event, id, bytes) = (column("event")?, column("id")?, column("bytes")?);
            Some(Self { delimiter, event, id, bytes, stream: column("stream") })
        })
    }
}

/// Ends every line with a line feed alone. Fails on a line, or a quoted cell, longer than `LONGEST_LINE`.
struct BoundedLines<R> {
    inner: R,
    run: usize,
    quoted: bool,
    previous: u8,
}

impl<R: Read> Read for BoundedLines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, mut kept) = (self.inner.read(buffer)?, 0);
        for at in 0..count {
            let byte = buffer[at];
            buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
            kept += usize::from((mem::replace(&mut self.previous, byte), byte) != (b'\r', b'\n'));
            self.quoted ^= byte == b'"';
            self.run = if matches!(byte, b'\n' | b'\r') && !self.quoted { 0 } else { self.run + 1 };
            if self.run > LONGEST_LINE {
                return Err(io::Error::other(
                    "a line is over 64 KiB long or a quote is not closed; is this a CSV trace?",
                ));
            }
        }
        // Returning nothing would end the file.
        if kept == 0 && count > 0 { self.read(buffer) } else { Ok(kept) }
    }
}

/// A trace's rows, read as they are needed.
pub struct CsvTrace {
    reader: csv::Reader<Box<dyn Read>>,
    record: ByteRecord,
    columns: Columns,
    header_line: u64,
    read_progress: ReadProgress,
}

impl CsvTrace {
    pub fn open(path: &Path) -> Result<Self, TraceError> {
        Self::new(ByteReader::open(path)?)
    }

    pub fn from_text(text: &str) -> Result<Self, TraceError> {
        Self::new(ByteReader::new(Cursor::new(text.to_owned()), Some(text.len() as u64))?)
    }

    pub(crate) fn new(inner: ByteReader) -> Result<Self, TraceError> {
        let read_progress = inner.read_progress.clone();
        let mut text = BufReader::new(BoundedLines { inner, run: 0, quoted: false, previous: 0 });
        for header_line in 1..=MOST_TITLE_LINES {
            let mut line = Vec::new();
            text.read_until(b'\n', &mut line)?;
            if let Some(columns) = Columns::from_header(&String::from_utf8_lossy(&line)) {
                let reader = ReaderBuilder::new()
                    .delimiter(columns.delimiter)
                    .terminator(csv::Terminator::Any(b'\n'))
                    .has_headers(false)
                    .flexible(true)
                    .from_reader(Box::new(text) as Box<dyn Read>);
                return Ok(Self { reader, record: ByteRecord::new(), columns, header_line, read_progress });
            }
        }
        Err(TraceError::NoHeader)
    }

    pub(crate) fn read_progress(&self) -> &ReadProgress {
        &self.read_progress
    }

    pub(crate) fn with_progress(self, progress: &mut dyn FnMut(f64)) -> impl Iterator<Item = Result<Row, TraceError>> {
        let read_progress = self.read_progress.clone();
        self.enumerate().map(move |(index, row)| {
            if index % PROGRESS_EVENTS == 0 {
                progress(read_progress.share());
            }
            row
        })
    }

    fn cell(&self, column: usize) -> &[u8] {
        let cell = self.record.get(column).unwrap_or_default();
        // The reader's own trimming would allocate for every row.
        cell.trim_ascii()
    }

    fn number(&self, column: usize, name: &str) -> Result<u64, String> {
        let cell = self.cell(column);
        str::from_utf8(cell).ok().and_then(whole_number).ok_or_else(|| {
            let text = String::from_utf8_lossy(cell);
            let is_rounded = text.contains(['e', 'E']) && text.replace(',', ".").parse::<f64>().is_ok();
            let cause = if is_rounded { ", which a spreadsheet may have rounded" } else { "" };
            format!("{name} is {text:?}{cause}; write a whole number in plain digits, with no exponent or separators")
        })
    }

    fn action(&self) -> Result<Action, String> {
        let id = || self.number(self.columns.id, "id");
        match self.cell(self.columns.event) {
            event if event.eq_ignore_ascii_case(b"alloc") => {
                let stream = self.columns.stream.filter(|&column| !self.cell(column).is_empty());
                let stream = stream.map_or(Ok(0), |column| self.number(column, "stream"))?;
                Ok(Action::Alloc { id: id()?, bytes: self.number(self.columns.bytes, "bytes")?, stream })
            }
            event if event.eq_ignore_ascii_case(b"free") => Ok(Action::Free { id: id()? }),
            event if event.eq_ignore_ascii_case(b"step") => Ok(Action::Step),
            event => Err(format!("the event is {:?}; use alloc, free or step", String::from_utf8_lossy(event))),
        }
    }
}

/// pandas writes `512.0` in a column that has empty cells. `512.000` could as well be thousands.
fn whole_number(text: &str) -> Option<u64> {
    text.parse().ok().or_else(|| {
        let (whole, fraction) = text.split_once(['.', ','])?;
        matches!(fraction, "0" | "00").then(|| whole.parse().ok())?
    })
}

impl Iterator for CsvTrace {
    type Item = Result<Row, TraceError>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.reader.read_byte_record(&mut self.record) {
                Ok(false) => return None,
                Ok(true) if self.record.iter().all(|cell| cell.trim_ascii().is_empty()) => continue,
                Ok(true) => break,
                Err(error) => return Some(Err(io::Error::other(error.to_string()).into())),
            }
        }
        // The record's own position would count from any empty lines before it.
        let first_line = self.record.position().map_or(1, csv::Position::line);
        let line = self.header_line + first_line.max(self.reader.position().line() - 1);
        Some(self.action().map(|action| Row { line, action }).map_err(|problem| TraceError::BadRow { line, problem }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn actions(text: &str) -> Result<Vec<Action>, String> {
        let rows = CsvTrace::from_text(text).and_then(|trace| trace.collect::<Result<Vec<_>, _>>());
        rows.map(|rows| rows.iter().map(|row| row.action).collect()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_spreadsheets_copy_reads_like_the_clean_one() {
        let clean = actions("event,id,bytes,stream\nalloc,1,512,7\nstep,,,\nfree,1,,\n").unwrap();
        assert_eq!(clean, [Action::Alloc { id: 1, bytes: 512, stream: 7 }, Action::Step, Action::Free { id: 1 }]);
        for text in [
            "\u{feff}Event;ID;Bytes;Stream\r\nALLOC;1;512;7\r\n;;;\r\n\r\nStep\r\nfree;1",
            "My trace\n\n\"event\",\"id\",\"bytes\",\"stream\"\r\n\"alloc\",\"1\",\"512\",\"7\"\r\nstep\nfree, 1 ,,\n",
            "event,id,bytes,stream\ralloc,1,512,7\rstep,,,\rfree,1,,\r",
            ",event,id,bytes,stream\n0,alloc,1.0,512.0,\"7,00\"\n1,step,,,\n2,free,1.0,,\n",
            "stream\tnote\tbytes\tid\tevent\n7\tx\t512\t1\talloc\n\t\t\t\tstep\n\t\t\t1\tfree\n",
        ] {
            assert_eq!(actions(text).as_ref(), Ok(&clean), "{text}");
        }
    }

    #[test]
    fn bad_input_names_its_line_and_cause() {
        for (text, expected) in [
            ("", "no header"),
            ("a,b\n1,2\n", "no header"),
            (
                "event,id,bytes\n\nalloc,1,2.06E+08\n",
                "line 3: bytes is \"2.06E+08\", which a spreadsheet may have rounded",
            ),
            ("event;id;bytes\r\ralloc;1;512.000\r", "line 3: bytes is \"512.000\""),
            ("title\nevent,id,bytes\r\nstep\r\nmalloc,1,2\r\nstep", "line 4: the event is \"malloc\""),
            ("event,id,bytes\nfree,-1,", "line 2: id is \"-1\""),
            (&"x".repeat(1 << 20), "64 KiB"),
        ] {
            let message = actions(text).unwrap_err();
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn a_line_ending_may_be_split_between_reads() {
        let inner = b"a\r".chain(&b"\n"[..]).chain(&b"b\r\r\nc"[..]);
        let lines = BoundedLines { inner, run: 0, quoted: false, previous: 0 };
        assert_eq!(io::read_to_string(lines).unwrap(), "a\nb\n\nc");
    }
}
