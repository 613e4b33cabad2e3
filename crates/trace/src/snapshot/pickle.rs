//! The data opcodes of pickle protocols 2 to 5. Those that import, call or build objects are refused.

use std::{
    cmp::Ordering,
    io::{self, BufRead, BufReader, Read},
};

use super::{
    limits::{clipped, past_limit},
    values::{Value, Values},
};
use crate::{TraceError, byte_reader::ByteReader};

const NEWEST_PROTOCOL: u8 = 5;
const MOST_PICKLE_BYTES: u64 = 8 << 30;
const MOST_STRING_BYTES: u64 = 16 << 20;
/// A snapshot is seven deep.
const MOST_DEPTH: usize = 100;
/// Python puts at most 2,000 values a level on the stack.
const MOST_STACK: usize = 1 << 20;
/// Snapshots take about twice their size. The free part is for small files, where fixed costs show.
const MOST_MEMORY_PER_BYTE: u64 = 8;
const FREE_MEMORY: u64 = 32 << 20;
const MOST_MEMORY: u64 = 24 << 30;
/// How many opcodes pass between two checks of the limits.
const CHECK_INTERVAL: usize = 1 << 14;

/// Named as in Python's `pickletools`.
mod op {
    pub const MARK: u8 = b'(';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const STOP: u8 = b'.';
    pub const POP: u8 = b'0';
    pub const POP_MARK: u8 = b'1';
    pub const DUP: u8 = b'2';
    pub const BINBYTES: u8 = b'B';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const BINFLOAT: u8 = b'G';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const NONE: u8 = b'N';
    pub const PERSID: u8 = b'P';
    pub const BINPERSID: u8 = b'Q';
    pub const REDUCE: u8 = b'R';
    pub const BINSTRING: u8 = b'T';
    pub const SHORT_BINSTRING: u8 = b'U';
    pub const BINUNICODE: u8 = b'X';
    pub const EMPTY_LIST: u8 = b']';
    pub const APPEND: u8 = b'a';
    pub const BUILD: u8 = b'b';
    pub const GLOBAL: u8 = b'c';
    pub const DICT: u8 = b'd';
    pub const APPENDS: u8 = b'e';
    pub const BINGET: u8 = b'h';
    pub const INST: u8 = b'i';
    pub const LONG_BINGET: u8 = b'j';
    pub const LIST: u8 = b'l';
    pub const OBJ: u8 = b'o';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const SETITEM: u8 = b's';
    pub const TUPLE: u8 = b't';
    pub const SETITEMS: u8 = b'u';
    pub const EMPTY_DICT: u8 = b'}';
    pub const PROTO: u8 = 0x80;
    pub const NEWOBJ: u8 = 0x81;
    pub const EXT1: u8 = 0x82;
    pub const EXT4: u8 = 0x84;
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE3: u8 = 0x87;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8a;
    pub const LONG4: u8 = 0x8b;
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const BINUNICODE8: u8 = 0x8d;
    pub const BINBYTES8: u8 = 0x8e;
    pub const EMPTY_SET: u8 = 0x8f;
    pub const ADDITEMS: u8 = 0x90;
    pub const FROZENSET: u8 = 0x91;
    pub const NEWOBJ_EX: u8 = 0x92;
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const MEMOIZE: u8 = 0x94;
    pub const FRAME: u8 = 0x95;
    pub const BYTEARRAY8: u8 = 0x96;
}

pub struct Pickle {
    pub values: Values,
    pub root: Value,
    pub bytes: u64,
}

pub fn check_size(bytes: u64) -> Result<(), TraceError> {
    if bytes > MOST_PICKLE_BYTES {
        let message = "it is over 8 GiB, the limit for a snapshot. Record with a lower max_entries";
        return Err(TraceError::Refused(message.into()));
    }
    Ok(())
}

pub fn load(bytes: ByteReader, progress: &mut dyn FnMut(f64)) -> Result<Pickle, TraceError> {
    let read_progress = bytes.read_progress.clone();
    let mut machine = Machine {
        input: BufReader::with_capacity(1 << 16, bytes),
        position: 0,
        values: Values::new(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
        string: Vec::new(),
    };
    loop {
        for _ in 0..CHECK_INTERVAL {
            match machine.byte()? {
                op::STOP => return machine.finish(),
                opcode => machine.execute(opcode)?,
            }
        }
        machine.check_limits()?;
        progress(read_progress.share());
    }
}

struct Machine {
    input: BufReader<ByteReader>,
    position: u64,
    values: Values,
    stack: Vec<Value>,
    /// Heights of the stack, below which nothing may be taken.
    marks: Vec<usize>,
    memo: Vec<Value>,
    /// The bytes of the latest string or long number.
    string: Vec<u8>,
}

impl Machine {
    fn execute(&mut self, opcode: u8) -> Result<(), TraceError> {
        let value = match opcode {
            op::BINGET => self.recall::<1>()?,
            op::LONG_BINGET => self.recall::<4>()?,
            op::BININT1 => Value::from_number(self.unsigned::<1>()?),
            op::BININT2 => Value::from_number(self.unsigned::<2>()?),
            op::BININT => signed(&self.array::<4>()?),
            op::LONG1 => self.counted::<1>().map(|()| signed(&self.string))?,
            op::LONG4 => self.counted::<4>().map(|()| signed(&self.string))?,
            op::SHORT_BINUNICODE | op::SHORT_BINSTRING => self.text::<1>()?,
            op::BINUNICODE | op::BINSTRING => self.text::<4>()?,
            op::BINUNICODE8 => self.text::<8>()?,
            op::SHORT_BINBYTES => self.counted::<1>().map(|()| Value::OTHER)?,
            op::BINBYTES => self.counted::<4>().map(|()| Value::OTHER)?,
            op::BINBYTES8 | op::BYTEARRAY8 => self.counted::<8>().map(|()| Value::OTHER)?,
            op::BINFLOAT => self.array::<8>().map(|_| Value::OTHER)?,
            op::NONE | op::NEWTRUE | op::NEWFALSE => Value::OTHER,
            op::EMPTY_DICT => self.values.new_dict(),
            op::EMPTY_LIST | op::EMPTY_TUPLE | op::EMPTY_SET => self.values.new_list(&[]),
            op::TUPLE1..=op::TUPLE3 => self.last(usize::from(opcode - op::TUPLE1) + 1).map(|from| self.gather(from))?,
            op::TUPLE | op::LIST | op::FROZENSET => self.close_mark().map(|from| self.gather(from))?,
            op::DICT => {
                let (from, dict) = (self.close_mark()?, self.values.new_dict());
                self.stack.insert(from, dict);
                return self.fill(from + 1, Values::set_items);
            }
            op::DUP => self.top()?,
            _ => return self.execute_in_place(opcode),
        };
        self.stack.push(value);
        Ok(())
    }

    /// The opcodes that push nothing.
    fn execute_in_place(&mut self, opcode: u8) -> Result<(), TraceError> {
        match opcode {
            op::MEMOIZE => self.remember(self.memo.len() as u64),
            op::BINPUT => self.unsigned::<1>().and_then(|slot| self.remember(slot)),
            op::LONG_BINPUT => self.unsigned::<4>().and_then(|slot| self.remember(slot)),
            op::MARK if self.marks.len() == MOST_DEPTH => Err(past_limit("is nested over 100 deep")),
            op::MARK => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            op::APPEND => self.last(1).and_then(|from| self.fill(from, Values::append)),
            op::APPENDS | op::ADDITEMS => self.close_mark().and_then(|from| self.fill(from, Values::append)),
            op::SETITEM => self.last(2).and_then(|from| self.fill(from, Values::set_items)),
            op::SETITEMS => self.close_mark().and_then(|from| self.fill(from, Values::set_items)),
            op::POP => self.last(1).map(|from| self.stack.truncate(from)),
            op::POP_MARK => self.close_mark().map(|from| self.stack.truncate(from)),
            op::FRAME => self.array::<8>().map(drop),
            op::PROTO => match self.byte()? {
                ..=NEWEST_PROTOCOL => Ok(()),
                protocol => Err(TraceError::Refused(format!(
                    "it is a pickle of protocol {protocol}, and the newest known is {NEWEST_PROTOCOL}. Write it with \
                     protocol={NEWEST_PROTOCOL}, or upgrade elbowroom"
                ))),
            },
            op::GLOBAL | op::INST => Err(needs_code(&format!("import {:?}", self.line()? + "." + &self.line()?))),
            op::STACK_GLOBAL => {
                let names = self.stack[self.last(2)?..].iter().map(|&name| self.values.text(name).map_or("?", clipped));
                Err(needs_code(&format!("import {:?}", names.collect::<Vec<_>>().join("."))))
            }
            op::REDUCE | op::BUILD | op::OBJ | op::NEWOBJ | op::NEWOBJ_EX => Err(needs_code("build an object")),
            op::PERSID | op::BINPERSID | op::EXT1..=op::EXT4 => Err(needs_code("load an object from elsewhere")),
            _ => Err(self.corrupt(&format!("{opcode:#04x} is not a data opcode of protocols 2 to 5"))),
        }
    }

    fn finish(mut self) -> Result<Pickle, TraceError> {
        let (&[root], []) = (&self.stack[..], &self.marks[..]) else {
            return Err(self.corrupt("it stops without exactly one value"));
        };
        // Gzip checks its sum only at the end.
        if !self.input.fill_buf()?.is_empty() {
            let message = "more data follows the end of the pickle. Keep one snapshot in a file";
            return Err(TraceError::Refused(message.into()));
        }
        Ok(Pickle { values: self.values, root, bytes: self.position })
    }

    fn check_limits(&self) -> Result<(), TraceError> {
        if self.stack.len() > MOST_STACK {
            return Err(past_limit("has over a million values outside any container, or is nested that deep"));
        }
        let memory = (self.values.bytes() + size_of_val(&self.memo[..])) as u64;
        if memory > MOST_MEMORY.min(FREE_MEMORY + MOST_MEMORY_PER_BYTE * self.position) {
            return Err(past_limit("would take over 8 times its size in memory, or over 24 GiB"));
        }
        check_size(self.position)
    }

    fn corrupt(&self, problem: &str) -> TraceError {
        TraceError::Refused(format!("the pickle is corrupt at byte {}: {problem}. Copy the file again", self.position))
    }

    fn unreadable(&self, error: io::Error) -> TraceError {
        if error.kind() != io::ErrorKind::UnexpectedEof {
            return error.into();
        }
        TraceError::Refused(format!(
            "the pickle is incomplete: it ends after {} bytes. Copy it again, or let the job finish writing it",
            self.position
        ))
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], TraceError> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map_err(|error| self.unreadable(error))?;
        self.position += N as u64;
        Ok(bytes)
    }

    fn byte(&mut self) -> Result<u8, TraceError> {
        Ok(self.array::<1>()?[0])
    }

    fn unsigned<const N: usize>(&mut self) -> Result<u64, TraceError> {
        Ok(little_endian(&self.array::<N>()?))
    }

    /// Reads a length of `N` bytes, and then that many into `string`.
    fn counted<const N: usize>(&mut self) -> Result<(), TraceError> {
        let length = self.unsigned::<N>()?;
        if length > MOST_STRING_BYTES {
            return Err(past_limit("has a string of over 16 MiB"));
        }
        self.string.resize(length as usize, 0);
        self.input.read_exact(&mut self.string).map_err(|error| self.unreadable(error))?;
        self.position += length;
        check_size(self.position)
    }

    fn text<const N: usize>(&mut self) -> Result<Value, TraceError> {
        self.counted::<N>()?;
        // Python writes the undecodable bytes of a path as lone surrogates.
        Ok(self.values.new_text(&String::from_utf8_lossy(&self.string)))
    }

    fn line(&mut self) -> Result<String, TraceError> {
        let mut line = Vec::new();
        self.input.by_ref().take(100).read_until(b'\n', &mut line)?;
        Ok(String::from_utf8_lossy(line.trim_ascii()).into_owned())
    }

    fn recall<const N: usize>(&mut self) -> Result<Value, TraceError> {
        let slot = self.unsigned::<N>()? as usize;
        self.memo.get(slot).copied().ok_or_else(|| self.corrupt("it refers to a value that it never stored"))
    }

    /// Python fills the memo in order, so it needs no map.
    fn remember(&mut self, slot: u64) -> Result<(), TraceError> {
        let (value, slot) = (self.top()?, slot as usize);
        match slot.cmp(&self.memo.len()) {
            Ordering::Less => self.memo[slot] = value,
            Ordering::Equal => self.memo.push(value),
            Ordering::Greater => return Err(self.corrupt("it stores a value out of order")),
        }
        Ok(())
    }

    fn floor(&self) -> usize {
        self.marks.last().copied().unwrap_or(0)
    }

    /// Where the top `count` values start.
    fn last(&self, count: usize) -> Result<usize, TraceError> {
        let from = self.stack.len().checked_sub(count).filter(|&from| from >= self.floor());
        from.ok_or_else(|| self.corrupt("a value is missing"))
    }

    fn top(&self) -> Result<Value, TraceError> {
        Ok(self.stack[self.last(1)?])
    }

    fn close_mark(&mut self) -> Result<usize, TraceError> {
        self.marks.pop().ok_or_else(|| self.corrupt("it closes a container that is not open"))
    }

    fn gather(&mut self, from: usize) -> Value {
        let list = self.values.new_list(&self.stack[from..]);
        self.stack.truncate(from);
        list
    }

    /// Moves the values from `from` up into the container beneath them.
    fn fill(&mut self, from: usize, add: fn(&mut Values, Value, &[Value]) -> Option<()>) -> Result<(), TraceError> {
        if from <= self.floor() || add(&mut self.values, self.stack[from - 1], &self.stack[from..]).is_none() {
            return Err(self.corrupt("it adds items to something that cannot hold them"));
        }
        self.stack.truncate(from);
        Ok(())
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number: u64, &byte| number.saturating_mul(256).saturating_add(byte.into()))
}

fn signed(bytes: &[u8]) -> Value {
    let is_negative = bytes.last().is_some_and(|&byte| byte >= 0x80);
    if is_negative { Value::OTHER } else { Value::from_number(little_endian(bytes)) }
}

fn needs_code(action: &str) -> TraceError {
    TraceError::Refused(format!(
        "it is a pickle that would {action}, and elbowroom never executes anything from a file. A snapshot from \
         torch.cuda.memory._dump_snapshot() holds only plain data"
    ))
}
