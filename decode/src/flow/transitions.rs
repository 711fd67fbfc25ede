//! The first cache: what one packet does in one state.

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Stepper;
use super::machine::Core;
use super::tally::{Counter, Tally};

/// The longest packet that is cached.
pub(super) const MAX_PACKET: usize = 12;

/// An interned [`Core`]. 0 is never used.
pub(super) type StateId = u32;

/// Set in the first word of a key that stands for a popped return address.
const AFTER_POP: u32 = 1 << 31;

/// A state and a packet, padded with zeros; or a pop node and the return address found.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key(u64, u64);

impl Key {
    pub fn new(state: StateId, bytes: u128, length: usize) -> Self {
        let packet = bytes & ((1 << (8 * length)) - 1);
        Self(packet as u64, (packet >> 64) as u64 | u64::from(state) << 32)
    }

    fn after_pop(node: u32, popped: u32) -> Self {
        Self(popped.into(), u64::from(node) << 32)
    }
}

/// A step that pops is a chain of entries, each but the last naming the node for the next pop.
#[derive(Clone, Copy)]
struct Entry {
    /// The next state, or a node marked [`AFTER_POP`].
    next: u32,
    /// Where the pushes, then the counters, lie in `effects`.
    effects: u32,
    pushes: u32,
    counters: u32,
    /// Uses that the tally has not been told of.
    hits: u64,
}

pub(super) struct Transition<'a> {
    pub next: StateId,
    pub pops: usize,
    pub pushes: &'a [u32],
}

pub(super) struct Transitions<P: Stepper> {
    states: IndexSet<Core<P>, FxBuildHasher>,
    entries: FxHashMap<Key, Entry>,
    effects: Vec<u32>,
    capacity: usize,
}

impl<P: Stepper> Transitions<P> {
    pub fn new(capacity: usize) -> Self {
        Self {
            states: IndexSet::default(),
            entries: FxHashMap::default(),
            effects: Vec::new(),
            capacity,
        }
    }

    pub fn intern(&mut self, core: &Core<P>) -> StateId {
        let index = self.states.get_index_of(core);
        index.unwrap_or_else(|| self.states.insert_full(core.clone()).0) as StateId + 1
    }

    pub fn state(&self, id: StateId) -> &Core<P> {
        &self.states[id as usize - 1]
    }

    /// Counts `times` uses of a known step. `stack` gives the return address at each depth.
    #[inline(always)]
    pub fn take(
        &mut self,
        mut key: Key,
        times: u64,
        stack: impl Fn(usize) -> u32,
    ) -> Option<Transition<'_>> {
        let mut pops = 0;
        loop {
            let entry = self.entries.get_mut(&key)?;
            if entry.next & AFTER_POP == 0 {
                entry.hits += times;
                let pushes = &self.effects[entry.effects as usize..][..entry.pushes as usize];
                return Some(Transition { next: entry.next, pops, pushes });
            }
            key = Key::after_pop(entry.next, stack(pops));
            pops += 1;
        }
    }

    /// Remembers a step that has just been counted.
    pub fn insert(
        &mut self,
        mut key: Key,
        next: StateId,
        journal: (&[u32], &[u32]),
        counters: &[Counter],
    ) {
        let (popped, pushed) = journal;
        let mut entry =
            Entry { next, effects: self.effects.len() as u32, pushes: 0, counters: 0, hits: 0 };
        for &address in popped {
            let next = AFTER_POP | self.entries.len() as u32;
            key = Key::after_pop(
                self.entries.entry(key).or_insert(Entry { next, ..entry }).next,
                address,
            );
        }
        (entry.pushes, entry.counters) = (pushed.len() as u32, counters.len() as u32);
        self.effects.extend_from_slice(pushed);
        self.effects.extend_from_slice(counters);
        self.entries.insert(key, entry);
    }

    pub fn is_full(&self) -> bool {
        /// Typical steps raise under ten counters.
        const EFFECTS_PER_ENTRY: usize = 16;
        self.entries.len().max(2 * self.states.len()).max(self.effects.len() / EFFECTS_PER_ENTRY)
            > self.capacity
    }

    /// Moves the hits into `tally` and forgets everything, state ids included.
    pub fn drain_into(&mut self, tally: &mut Tally) {
        for (_, entry) in self.entries.drain().filter(|(_, entry)| entry.hits > 0) {
            let counters = &self.effects[(entry.effects + entry.pushes) as usize..];
            for &counter in &counters[..entry.counters as usize] {
                tally.add(counter, entry.hits);
            }
        }
        self.states.clear();
        self.effects.clear();
    }
}
