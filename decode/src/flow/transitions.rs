//! The first cache: what one packet does to the flow in one state.

use rustc_hash::FxHashMap;

use super::interner::Interner;
use super::machine::{Core, Machine};
use super::tally::{Counter, Tally};
use super::{Stepper, Token};

/// A decoder's scanner and core, as numbers.
#[derive(Clone, Copy, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct StateIds {
    pub scanner: u32,
    /// Starts at 1, so that zeroed memory matches nothing.
    pub core: u32,
}

/// Marks a `next` that is a node for the next pop, and `pushes` that lie in `effects`.
const INDIRECT: u32 = 1 << 31;

/// A core and a token; or a pop node and the return address found.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Key([u32; 3]);

impl std::hash::Hash for Key {
    #[inline(always)]
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        hasher.write_u32(self.0[0]);
        hasher.write_u64(u64::from(self.0[1]) | u64::from(self.0[2]) << 32);
    }
}

impl Key {
    #[inline(always)]
    fn new(core: u32, Token { kind, value, length }: Token) -> Self {
        Self([
            core << 8 | u32::from(kind) << 4 | length as u32 & 0xf,
            value as u32,
            (value >> 32) as u32,
        ])
    }

    fn after_pop(node: u32, popped: u32) -> Self {
        Self([0, node, popped])
    }
}

/// A step that pops is a chain of entries, each but the last naming the node for the next pop.
#[derive(Clone, Copy, Default)]
struct Entry {
    next: u32,
    /// Uses that the tally has not been told of.
    hits: u32,
    /// The place of its list of counters in `effects`.
    counters: u32,
    /// None (0), one return address, or the place of a list.
    pushes: u32,
}

pub(super) struct Transition<'a> {
    pub next: u32,
    pub pops: usize,
    pub pushes: &'a [u32],
    pub hits: &'a mut u32,
}

pub(super) struct Transitions<P: Stepper> {
    pub scanners: Interner<P::Scanner>,
    cores: Interner<Core<P>>,
    entries: FxHashMap<Key, Entry>,
    /// Lists, each led by its length.
    effects: Vec<u32>,
    capacity: usize,
}

fn list(effects: &[u32], place: u32) -> &[u32] {
    &effects[place as usize + 1..][..effects[place as usize] as usize]
}

impl<P: Stepper> Transitions<P> {
    pub fn new(capacity: usize) -> Self {
        let (scanners, cores, entries, effects) = Default::default();
        Self { scanners, cores, entries, effects, capacity }
    }

    pub fn ids_of(&mut self, machine: &Machine<P>) -> StateIds {
        StateIds {
            scanner: self.scanners.id(&machine.scanner),
            core: self.cores.id(&machine.core) + 1,
        }
    }

    pub fn restore(&self, ids: StateIds, machine: &mut Machine<P>) {
        machine.scanner.clone_from(self.scanners.get(ids.scanner));
        machine.core.clone_from(self.cores.get(ids.core - 1));
    }

    /// A known step. `stack` gives the return address at each depth.
    #[inline(always)]
    pub fn find(
        &mut self,
        core: u32,
        token: Token,
        stack: impl Fn(usize) -> u32,
    ) -> Option<Transition<'_>> {
        let (mut key, mut pops) = (Key::new(core, token), 0);
        let mut entry = self.entries.get(&key)?;
        while entry.next & INDIRECT != 0 {
            key = Key::after_pop(entry.next, stack(pops));
            entry = self.entries.get(&key)?;
            pops += 1;
        }
        let Entry { next, hits, pushes, .. } = self.entries.get_mut(&key)?;
        let pushes = match *pushes {
            0 => &[],
            1..INDIRECT => std::slice::from_ref(pushes),
            place => list(&self.effects, place - INDIRECT),
        };
        Some(Transition { next: *next, pops, pushes, hits })
    }

    /// Remembers a step that has been taken once, and has not been counted.
    pub fn insert(
        &mut self,
        core: u32,
        token: Token,
        next: u32,
        journal: (&[u32], &[u32]),
        counters: &[Counter],
    ) {
        let (mut key, (popped, pushed)) = (Key::new(core, token), journal);
        for &address in popped {
            let node = Entry { next: INDIRECT | self.entries.len() as u32, ..Entry::default() };
            key = Key::after_pop(self.entries.entry(key).or_insert(node).next, address);
        }
        let pushes = match *pushed {
            [] => 0,
            [one] => one,
            _ => INDIRECT + self.add_list(pushed),
        };
        let entry = Entry { next, hits: 1, counters: self.add_list(counters), pushes };
        self.entries.insert(key, entry);
    }

    fn add_list(&mut self, items: &[u32]) -> u32 {
        let place = self.effects.len() as u32;
        self.effects.push(items.len() as u32);
        self.effects.extend_from_slice(items);
        place
    }

    pub fn is_enabled(&self) -> bool {
        self.capacity > 0
    }

    pub fn is_full(&self) -> bool {
        /// Enough for each lane's state, however small the cache.
        const SPARE_STATES: usize = 64;
        let states = self.cores.values().len().max(self.scanners.values().len() / 2);
        self.entries.len().max(self.effects.len() / 12) > self.capacity
            || states > self.capacity / 2 + SPARE_STATES
    }

    /// Moves the hits into `tally` and forgets everything, ids included.
    pub fn drain_into(&mut self, tally: &mut Tally) {
        for (_, entry) in self.entries.drain().filter(|(_, entry)| entry.hits > 0) {
            for &counter in list(&self.effects, entry.counters) {
                tally.add(counter, entry.hits.into());
            }
        }
        self.scanners.clear();
        self.cores.clear();
        self.effects.clear();
    }
}
