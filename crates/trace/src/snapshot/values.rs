//! Unpickled data in a fraction of the memory that Python takes.
//!
//! A value is one word. Equal texts, equal lists and equal sets of keys are stored once. Containers refer to each other
//! by number, so sharing costs nothing, and neither depth nor a cycle can overflow the stack.

use std::{hash::Hash, rc::Rc};

use rustc_hash::FxHashMap;

const TAG_BITS: u32 = 2;
const NUMBER: u64 = 0;
const TEXT: u64 = 1;
const CONTAINER: u64 = 2;
/// A snapshot's dicts have a dozen keys. Looking no further keeps a huge shared dict from costing quadratic time.
const MOST_KEYS_SEARCHED: usize = 64;
const INTERNING_OVERHEAD: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(u64);

impl Value {
    /// Whatever a snapshot's reader has no use for: None, booleans, floats, bytes and negative numbers.
    pub const OTHER: Self = Self(3);

    /// Numbers too large for any address or size become the largest that a value holds.
    pub fn from_number(number: u64) -> Self {
        Self::tagged(NUMBER, number.min(u64::MAX >> TAG_BITS))
    }

    pub fn number(self) -> Option<u64> {
        self.payload(NUMBER)
    }

    fn tagged(tag: u64, payload: u64) -> Self {
        Self(payload << TAG_BITS | tag)
    }

    fn payload(self, tag: u64) -> Option<u64> {
        (self.0 & ((1 << TAG_BITS) - 1) == tag).then_some(self.0 >> TAG_BITS)
    }
}

struct Interner<T: ?Sized> {
    items: Vec<Rc<T>>,
    numbers: FxHashMap<Rc<T>, u32>,
    bytes: usize,
}

impl<T: ?Sized + Eq + Hash> Interner<T>
where
    for<'a> Rc<T>: From<&'a T>,
{
    fn starting_with(empty: &T) -> Self {
        let mut interner = Self { items: Vec::new(), numbers: FxHashMap::default(), bytes: 0 };
        interner.intern(empty);
        interner
    }

    fn intern(&mut self, item: &T) -> u32 {
        if let Some(&number) = self.numbers.get(item) {
            return number;
        }
        let (number, shared) = (self.items.len() as u32, Rc::from(item));
        self.bytes += size_of_val(item) + INTERNING_OVERHEAD;
        self.items.push(Rc::clone(&shared));
        self.numbers.insert(shared, number);
        number
    }
}

/// Pickles fill containers in batches of 1,000, so nearly all are filled once. The rest grow in vectors of their own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Container {
    List { run: u32 },
    Dict { keys: u32, first_field: u32 },
    GrownList(u32),
    GrownDict(u32),
}

/// The interned run with no values.
const EMPTY: u32 = 0;

/// Its numbers have 32 bits, which the reader's limit on `bytes` keeps from overflowing.
pub struct Values {
    texts: Interner<str>,
    runs: Interner<[Value]>,
    containers: Vec<Container>,
    fields: Vec<Value>,
    /// A dict's keys and values alternate.
    grown: Vec<Vec<Value>>,
    grown_bytes: usize,
    scratch_keys: Vec<Value>,
}

impl Values {
    pub fn new() -> Self {
        Self {
            texts: Interner::starting_with(""),
            runs: Interner::starting_with(&[][..]),
            containers: Vec::new(),
            fields: Vec::new(),
            grown: Vec::new(),
            grown_bytes: 0,
            scratch_keys: Vec::new(),
        }
    }

    pub fn bytes(&self) -> usize {
        let tables = size_of_val(&self.containers[..]) + size_of_val(&self.fields[..]) + size_of_val(&self.grown[..]);
        tables + self.texts.bytes + self.runs.bytes + self.grown_bytes
    }

    pub fn new_text(&mut self, text: &str) -> Value {
        Value::tagged(TEXT, self.texts.intern(text).into())
    }

    /// Tuples and sets are lists too.
    pub fn new_list(&mut self, items: &[Value]) -> Value {
        let run = if items.is_empty() { EMPTY } else { self.runs.intern(items) };
        self.add(Container::List { run })
    }

    pub fn new_dict(&mut self) -> Value {
        self.add(Container::Dict { keys: EMPTY, first_field: 0 })
    }

    fn add(&mut self, container: Container) -> Value {
        self.containers.push(container);
        Value::tagged(CONTAINER, self.containers.len() as u64 - 1)
    }

    /// None if `list` is not a list.
    pub fn append(&mut self, list: Value, items: &[Value]) -> Option<()> {
        let index = list.payload(CONTAINER)? as usize;
        self.containers[index] = match self.containers[index] {
            Container::List { run: EMPTY } => Container::List { run: self.runs.intern(items) },
            Container::List { run } => {
                let grown = self.start_growing(self.runs.items[run as usize].to_vec());
                Container::GrownList(self.grow(grown, items))
            }
            Container::GrownList(grown) => Container::GrownList(self.grow(grown, items)),
            Container::Dict { .. } | Container::GrownDict(_) => return None,
        };
        Some(())
    }

    /// None if `dict` is not a dict, or a key has no value.
    pub fn set_items(&mut self, dict: Value, pairs: &[Value]) -> Option<()> {
        let index = dict.payload(CONTAINER).filter(|_| pairs.len().is_multiple_of(2))? as usize;
        self.containers[index] = match self.containers[index] {
            Container::Dict { keys: EMPTY, .. } => {
                let first_field = self.fields.len() as u32;
                self.fields.extend(pairs.iter().skip(1).step_by(2));
                self.scratch_keys.clear();
                self.scratch_keys.extend(pairs.iter().step_by(2));
                Container::Dict { keys: self.runs.intern(&self.scratch_keys), first_field }
            }
            Container::Dict { keys, first_field } => {
                let earlier = self.runs.items[keys as usize].iter().zip(&self.fields[first_field as usize..]);
                let grown = self.start_growing(earlier.flat_map(|(&key, &value)| [key, value]).collect());
                Container::GrownDict(self.grow(grown, pairs))
            }
            Container::GrownDict(grown) => Container::GrownDict(self.grow(grown, pairs)),
            Container::List { .. } | Container::GrownList(_) => return None,
        };
        Some(())
    }

    fn start_growing(&mut self, items: Vec<Value>) -> u32 {
        self.grown_bytes += size_of_val(&items[..]);
        self.grown.push(items);
        self.grown.len() as u32 - 1
    }

    fn grow(&mut self, grown: u32, items: &[Value]) -> u32 {
        self.grown_bytes += size_of_val(items);
        self.grown[grown as usize].extend_from_slice(items);
        grown
    }

    /// Where two of these are equal, so are the contents.
    pub fn container(&self, value: Value) -> Option<Container> {
        value.payload(CONTAINER).map(|index| self.containers[index as usize])
    }

    pub fn text(&self, value: Value) -> Option<&str> {
        value.payload(TEXT).map(|index| &*self.texts.items[index as usize])
    }

    pub fn list(&self, value: Value) -> Option<&[Value]> {
        match self.container(value)? {
            Container::List { run } => Some(&self.runs.items[run as usize]),
            Container::GrownList(grown) => Some(&self.grown[grown as usize]),
            Container::Dict { .. } | Container::GrownDict(_) => None,
        }
    }

    pub fn get(&self, dict: Value, key: &str) -> Option<Value> {
        let is_key = |&candidate: &Value| self.text(candidate) == Some(key);
        match self.container(dict)? {
            Container::Dict { keys, first_field } => {
                let position = self.runs.items[keys as usize].iter().take(MOST_KEYS_SEARCHED).position(is_key)?;
                Some(self.fields[first_field as usize + position])
            }
            Container::GrownDict(grown) => {
                let mut pairs = self.grown[grown as usize].chunks(2).take(MOST_KEYS_SEARCHED);
                pairs.find(|pair| is_key(&pair[0])).map(|pair| pair[1])
            }
            Container::List { .. } | Container::GrownList(_) => None,
        }
    }

    pub fn number_at(&self, dict: Value, key: &str) -> Option<u64> {
        self.get(dict, key)?.number()
    }

    pub fn text_at(&self, dict: Value, key: &str) -> Option<&str> {
        self.text(self.get(dict, key)?)
    }

    pub fn list_at(&self, dict: Value, key: &str) -> Option<&[Value]> {
        self.list(self.get(dict, key)?)
    }
}
