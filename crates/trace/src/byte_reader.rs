//! The bytes of an input, gunzipped if need be, with a bound on how far they may expand.

use std::{
    cell::Cell,
    fs::File,
    io::{self, BufReader, Chain, Cursor, Read},
    path::Path,
    rc::Rc,
};

use flate2::bufread::MultiGzDecoder;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const HEAD_BYTES: u64 = 64;
/// Traces and snapshots expand about tenfold, and deflate can reach a thousandfold.
const MOST_EXPANSION: u64 = 500;
/// So little does no harm, however well it was packed.
const FREE_EXPANSION: u64 = 16 << 20;

/// How much of a file has been read.
#[derive(Clone)]
pub struct ReadProgress {
    consumed: Rc<Cell<u64>>,
    /// A pipe has none.
    pub file_bytes: Option<u64>,
}

impl ReadProgress {
    pub fn share(&self) -> f64 {
        self.file_bytes.map_or(0.0, |total| (self.consumed.get() as f64 / total.max(1) as f64).min(1.0))
    }
}

struct Counted<R>(R, ReadProgress);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.consumed.update(|consumed| consumed + count as u64);
        Ok(count)
    }
}

struct Gunzipped<R> {
    decoder: MultiGzDecoder<BufReader<R>>,
    read_progress: ReadProgress,
    expanded: u64,
}

impl<R: Read> Read for Gunzipped<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other("the gzip data is incomplete; copy the file again"),
            io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => {
                io::Error::other(format!("the gzip data is corrupt ({error}); copy the file again"))
            }
            _ => error,
        })?;
        self.expanded += count as u64;
        if self.expanded > FREE_EXPANSION + MOST_EXPANSION * self.read_progress.consumed.get() {
            return Err(io::Error::other(format!(
                "it expands more than {MOST_EXPANSION} times, as a decompression bomb does. If you trust it, gunzip it \
                 first"
            )));
        }
        Ok(count)
    }
}

type Peeked<R> = Chain<Cursor<Vec<u8>>, R>;

fn peek<R: Read>(mut reader: R) -> io::Result<Peeked<R>> {
    let mut head = Vec::new();
    reader.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok(Cursor::new(head).chain(reader))
}

pub struct ByteReader {
    content: Peeked<Box<dyn Read>>,
    pub read_progress: ReadProgress,
    pub is_gzipped: bool,
}

impl ByteReader {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            return Err(io::Error::other("it is a directory; name a file in it"));
        }
        Self::new(file, metadata.is_file().then_some(metadata.len()))
    }

    pub fn new(source: impl Read + 'static, file_bytes: Option<u64>) -> io::Result<Self> {
        let read_progress = ReadProgress { consumed: Rc::default(), file_bytes };
        let raw = peek(Counted(source, read_progress.clone()))?;
        let is_gzipped = raw.get_ref().0.get_ref().starts_with(&GZIP_MAGIC);
        let content: Box<dyn Read> = if is_gzipped {
            Box::new(Gunzipped {
                decoder: MultiGzDecoder::new(BufReader::new(raw)),
                read_progress: read_progress.clone(),
                expanded: 0,
            })
        } else {
            Box::new(raw)
        };
        Ok(Self { content: peek(content)?, read_progress, is_gzipped })
    }

    /// The first bytes of the content, which tell its kind.
    pub fn head(&self) -> &[u8] {
        self.content.get_ref().0.get_ref()
    }
}

impl Read for ByteReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.content.read(buffer)
    }
}
