//! The values of a pass, and the operations between them. A value is a block's contents from one write to the next.
//!
//! A dropped value pins its operation's inputs. A pinned value that has no block pins its own operation's inputs in
//! turn. So every pinned value has a block or can be made again.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::{SmallVec, smallvec};

use super::operation::{Operands, Operation, ValueId};
use crate::{Address, LiveBlock};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Present,
    /// The program has freed its block, which is kept for replays.
    Held,
    /// The program has its block, which has no memory.
    Dropped,
    Gone,
}

/// What the program did with a value, whatever became of its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It was still there when the backward pass began.
    Lasts,
    Freed,
    Overwritten,
}

pub struct Value {
    /// Names the same value in another pass.
    pub key: u64,
    pub serial: u64,
    pub address: Address,
    pub bytes: u64,
    pub maker: Option<Arc<Operation>>,
    pub fate: Fate,
    /// The first point of the pass at which only autograd had it. That is 0 in the forward pass, and 1 at its end.
    pub sealed_at: Option<usize>,
    /// The point of the pass at which the backward pass first needed it.
    pub needed_at: Option<usize>,
    state: State,
    pins: u32,
}

impl Value {
    pub fn state(&self) -> State {
        self.state
    }

    pub fn is_pinned(&self) -> bool {
        self.pins > 0
    }

    pub fn has_memory(&self) -> bool {
        matches!(self.state, State::Present | State::Held)
    }

    fn pins_its_inputs(&self) -> bool {
        self.state == State::Dropped || (self.state == State::Gone && self.is_pinned())
    }

    fn inputs(&self) -> &[ValueId] {
        self.maker.as_ref().map_or(&[], |maker| &maker.inputs)
    }
}

#[derive(Default)]
pub struct Tape {
    values: FxHashMap<ValueId, Value>,
    /// The values that are not gone, by their blocks' serial numbers.
    current: FxHashMap<u64, ValueId>,
    next_id: ValueId,
    /// The held values that have lost their last pin, until the caller asks.
    unpinned: Vec<ValueId>,
}

impl Tape {
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub fn count(&self) -> usize {
        self.values.len()
    }

    pub fn next_id(&self) -> ValueId {
        self.next_id
    }

    pub fn get(&self, id: ValueId) -> Option<&Value> {
        self.values.get(&id)
    }

    /// The id must be that of a pinned or a current value, or one that was just seen.
    pub fn at(&mut self, id: ValueId) -> &mut Value {
        self.values.get_mut(&id).expect("the value is on the tape")
    }

    pub fn current(&self, serial: u64) -> Option<ValueId> {
        self.current.get(&serial).copied()
    }

    pub fn current_mut(&mut self, serial: u64) -> Option<&mut Value> {
        self.values.get_mut(self.current.get(&serial)?)
    }

    pub fn in_state(&self, state: State) -> Vec<ValueId> {
        self.current.values().copied().filter(|id| self.values[id].state == state).collect()
    }

    /// The block must have no current value.
    pub fn add(&mut self, block: LiveBlock, key: u64) -> ValueId {
        let LiveBlock { serial, address, requested: bytes, .. } = block;
        let (maker, sealed_at, needed_at, pins) = Default::default();
        let (id, state, fate) = (self.next_id, State::Present, Fate::Lasts);
        self.values.insert(id, Value { key, serial, address, bytes, maker, fate, sealed_at, needed_at, state, pins });
        assert!(self.current.insert(serial, id).is_none());
        self.next_id += 1;
        id
    }

    /// A value may be dropped, or go while it is pinned, only if `script` finds a way to make it.
    pub fn set_state(&mut self, id: ValueId, state: State) {
        let value = self.at(id);
        let pinned_before = value.pins_its_inputs();
        value.state = state;
        let (serial, pins_now) = (value.serial, value.pins_its_inputs());
        if pins_now != pinned_before {
            let inputs = Operands::from_slice(value.inputs());
            self.change_pins(&inputs, pins_now);
        }
        if state == State::Gone {
            self.current.remove(&serial);
        }
    }

    /// Adds a pin to each value, or takes one away.
    pub fn change_pins(&mut self, ids: &[ValueId], adds: bool) {
        let mut ids = SmallVec::<[_; 16]>::from_slice(ids);
        while let Some(id) = ids.pop() {
            let value = self.at(id);
            let pinned_before = value.pins_its_inputs();
            value.pins = if adds { value.pins + 1 } else { value.pins - 1 };
            if value.pins_its_inputs() != pinned_before {
                ids.extend_from_slice(value.inputs());
            } else if value.state == State::Held && !value.is_pinned() {
                self.unpinned.push(id);
            }
        }
    }

    pub fn take_unpinned(&mut self) -> Vec<ValueId> {
        std::mem::take(&mut self.unpinned)
    }

    /// The operations that make a value from those that have memory, in order. `None` if there is no way, or none with
    /// at most `most` operations.
    pub fn script(&self, id: ValueId, most: usize) -> Option<Vec<Arc<Operation>>> {
        let (mut script, mut waiting): (Vec<Arc<Operation>>, SmallVec<[_; 16]>) =
            (Vec::new(), smallvec![self.get(id)?]);
        while let Some(value) = waiting.pop() {
            let maker = value.maker.as_ref().filter(|_| script.len() <= most)?;
            if let Err(at) = script.binary_search_by_key(&maker.order, |operation| operation.order) {
                script.insert(at, maker.clone());
                for &input in &maker.inputs {
                    waiting.extend(Some(self.get(input)?).filter(|input| !input.has_memory()));
                }
            }
        }
        (script.len() <= most).then_some(script)
    }

    /// A dropped value whose replay reads `id` directly, or through values that are gone.
    pub fn dropped_reader(&self, id: ValueId) -> Option<ValueId> {
        let mut readers = Vec::from_iter(self.values.iter().filter(|(_, value)| value.pins_its_inputs()));
        readers.sort_unstable_by_key(|&(&id, _)| id);
        let mut reached = FxHashSet::from_iter([id]);
        readers.into_iter().find_map(|(&id, value)| {
            let reads_it = value.inputs().iter().any(|input| reached.contains(input)) && reached.insert(id);
            (reads_it && value.state == State::Dropped).then_some(id)
        })
    }

    /// Forgets all but the values that are dropped, held or pinned.
    pub fn clear(&mut self) {
        self.values.retain(|_, value| value.is_pinned() || matches!(value.state, State::Dropped | State::Held));
        self.current.retain(|_, id| self.values.contains_key(id));
    }

    /// Panics unless the pins are those that the dropped values call for.
    pub fn validate(&self) {
        let mut pins = FxHashMap::<ValueId, u32>::default();
        for value in self.values.values().filter(|value| value.pins_its_inputs()) {
            assert!(value.maker.is_some(), "a value is needed, and cannot be made");
            value.inputs().iter().for_each(|&input| *pins.entry(input).or_default() += 1);
        }
        assert!(self.values.iter().all(|(id, value)| value.pins == pins.remove(id).unwrap_or(0)) && pins.is_empty());
    }
}
