//! Search trees over numbered nodes, named by their roots.
//!
//! The way down a tree cannot be predicted, so a comparison picks an index and never a branch.

use crate::Address;

/// No node has this number. Its links stand in for the root while a tree changes.
pub const NONE: u32 = 0;

/// Bytes, then start.
pub type Key = (u64, Address);

/// A node, and which of its children.
type Link = (u32, bool);

const ROOT: Link = (NONE, false);

#[derive(Clone, Copy, Default)]
struct Node {
    key: Key,
    /// Lower, then higher.
    children: [u32; 2],
}

#[derive(Default)]
pub struct Treaps(Vec<Node>);

impl Treaps {
    pub fn has_room_for(&self, id: u32) -> bool {
        (id as usize) < self.0.len()
    }

    pub fn make_room_for(&mut self, id: u32) {
        self.0.resize(self.0.len().max(id as usize + 1), Node::default());
    }

    pub fn key(&self, id: u32) -> Key {
        self.0[id as usize].key
    }

    /// Returns the new root.
    #[inline(always)]
    pub fn insert(&mut self, root: u32, id: u32, key: Key) -> u32 {
        self.0[id as usize] = Node { key, children: [NONE; 2] };
        if root == NONE { id } else { self.insert_among_others(root, id, key) }
    }

    /// Returns the new root.
    #[inline(always)]
    pub fn remove(&mut self, root: u32, id: u32) -> u32 {
        let [lower, higher] = self.0[id as usize].children;
        if (root ^ id) | lower.min(higher) == 0 { lower | higher } else { self.remove_among_others(root, id) }
    }

    /// The lowest node from `key` on.
    #[inline(always)]
    pub fn first_from(&self, mut at: u32, key: Key) -> u32 {
        let mut first = NONE;
        while at != NONE {
            let is_too_low = self.is_below(at, key);
            first = std::hint::select_unpredictable(is_too_low, first, at);
            at = self.follow((at, is_too_low));
        }
        first
    }

    fn insert_among_others(&mut self, root: u32, id: u32, key: Key) -> u32 {
        let (mut link, mut at) = (ROOT, root);
        self.set(ROOT, root);
        while priority(at) < priority(id) {
            link = (at, self.is_below(at, key));
            at = self.follow(link);
        }
        self.set(link, id);
        // What was there is split between the new node's children. Each half ends in a loose link.
        let mut loose = [(id, true), (id, false)];
        while at != NONE {
            let is_lower = self.is_below(at, key);
            self.set(std::mem::replace(&mut loose[usize::from(is_lower)], (at, is_lower)), at);
            at = self.follow((at, is_lower));
        }
        loose.into_iter().for_each(|link| self.set(link, NONE));
        self.follow(ROOT)
    }

    fn remove_among_others(&mut self, root: u32, id: u32) -> u32 {
        let Node { key, mut children } = self.0[id as usize];
        let (mut link, mut at) = (ROOT, root);
        self.set(ROOT, root);
        while at != id {
            link = (at, self.is_below(at, key));
            at = self.follow(link);
        }
        while children[0].min(children[1]) != NONE {
            let is_higher = priority(children[1]) < priority(children[0]);
            let next = &mut children[usize::from(is_higher)];
            self.set(link, *next);
            link = (*next, !is_higher);
            *next = self.follow(link);
        }
        self.set(link, children[0] | children[1]);
        self.follow(ROOT)
    }

    #[inline(always)]
    fn is_below(&self, id: u32, key: Key) -> bool {
        let wide = |(bytes, start): Key| u128::from(bytes) << 64 | u128::from(start);
        wide(self.key(id)) < wide(key)
    }

    #[inline(always)]
    fn follow(&self, (id, side): Link) -> u32 {
        self.0[id as usize].children[usize::from(side)]
    }

    #[inline(always)]
    fn set(&mut self, (id, side): Link, to: u32) {
        self.0[id as usize].children[usize::from(side)] = to;
    }
}

/// Lower is nearer the root, and `NONE` comes last. Scrambled, as numbers often rise with their keys.
#[inline(always)]
fn priority(id: u32) -> u32 {
    let mixed = id.wrapping_mul(0x9e37_79b9);
    !(mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b)
}
