//! The large blocks that have lasted, with how much each is used and whether it may have changed.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::order::Span;
use crate::Address;

pub struct Weight {
    pub serial: u64,
    pub bytes: u64,
    /// Its uses, halved from time to time.
    pub heat: f64,
    pub last_use: u64,
    pub is_multiplied: bool,
    /// An operator that is not torch's own has had it, and may write to it at any later time.
    pub is_untrusted: bool,
    /// The spans that have been read since it was last written. The program must have let that write end first.
    pub read_since_write: FxHashSet<Span>,
}

#[derive(Default)]
pub struct Tracked(BTreeMap<Address, Weight>);

impl Tracked {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Address, &Weight)> {
        self.0.iter().map(|(&address, weight)| (address, weight))
    }

    pub fn contains(&self, address: Address) -> bool {
        self.0.contains_key(&address)
    }

    /// A storage may start anywhere inside a block.
    pub fn around(&mut self, address: Address) -> Option<(Address, &mut Weight)> {
        let (&start, weight) = self.0.range_mut(..=address).next_back()?;
        (address < start + weight.bytes).then_some((start, weight))
    }

    pub fn of(&self, span: Span) -> Option<&Weight> {
        self.0.get(&span.block).filter(|weight| weight.serial == span.serial)
    }

    pub fn add(&mut self, address: Address, serial: u64, bytes: u64) {
        let (heat, last_use, is_multiplied, is_untrusted, read_since_write) = Default::default();
        let weight = Weight { serial, bytes, heat, last_use, is_multiplied, is_untrusted, read_since_write };
        self.0.entry(address).or_insert(weight);
    }

    pub fn remove(&mut self, address: Address) -> Option<Weight> {
        self.0.remove(&address)
    }

    pub fn cool(&mut self) {
        self.0.values_mut().for_each(|weight| weight.heat /= 2.0);
    }
}
