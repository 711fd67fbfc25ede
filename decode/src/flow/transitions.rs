//! The first cache: what one packet does to the flow in one state.

use bytemuck::{Pod, Zeroable};

use super::interner::Interner;
use super::machine::{Core, Machine};
use super::slots::{Slots, View};
use super::tally::{Counter, Tally};
use super::{Stepper, Token};

/// A decoder's scanner and core, as numbers.
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct StateIds {
    pub scanner: u32,
    /// Starts at 1, so that zeroed memory matches nothing.
    pub core: u32,
}

/// Marks a `next` that is a node for the next pop, and `pushes` that lie in `effects`.
const INDIRECT: u32 = 1 << 31;

/// A step that pops is a chain of entries, each but the last naming the node for the next pop.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    /// A token's value, or a node and the return address found.
    value: u64,
    /// A core with a token's kind and length, 1 after a pop, or 0 in an empty slot.
    tag: u32,
    next: u32,
    /// Uses that the tally has not been told of.
    hits: u32,
    /// The place of its list of counters in `effects`.
    counters: u32,
    /// Up to two return addresses padded with zeros, or the place of a list.
    pushes: [u32; 2],
}

/// A search for a step, which takes one probe and another for each pop.
#[derive(Clone, Copy)]
pub(super) struct Search {
    value: u64,
    tag: u32,
    pops: usize,
}

impl Search {
    #[inline(always)]
    pub fn new(core: u32, Token { kind, value, length }: Token) -> Self {
        Self { value, tag: core << 8 | kind << 4 | length as u32 & 0xf, pops: 0 }
    }

    fn pop(&mut self, node: u32, popped: u32) {
        *self =
            Self { value: u64::from(node) << 32 | u64::from(popped), tag: 1, pops: self.pops + 1 };
    }
}

pub(super) enum Probe<'a> {
    Found(Transition<'a>),
    /// The step pops, so the search goes on.
    Pending,
    Unseen,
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
    /// The memory that the cores hold on the heap.
    core_heap: usize,
    /// Open addressing, so that an entry can be fetched ahead of its use.
    entries: Slots<Entry>,
    len: usize,
    /// Lists, each led by its length.
    effects: Vec<u32>,
    capacity: usize,
}

fn list(effects: &[u32], place: u32) -> &[u32] {
    &effects[place as usize + 1..][..effects[place as usize] as usize]
}

/// The slot that has this key, or the empty one where it belongs.
#[inline(always)]
fn place(entries: &View<'_, Entry>, value: u64, tag: u32) -> usize {
    let mut index = entries.index(value, tag.into());
    loop {
        let entry = &entries.slots[index];
        if entry.tag == tag && entry.value == value || entry.tag == 0 {
            return index;
        }
        index = (index + 1) & (entries.slots.len() - 1);
    }
}

impl<P: Stepper> Transitions<P> {
    pub fn new(capacity: usize) -> Self {
        let (scanners, cores, effects) = Default::default();
        Self { scanners, cores, core_heap: 0, entries: Slots::new(8), len: 0, effects, capacity }
    }

    pub fn ids_of(&mut self, machine: &Machine<P>) -> StateIds {
        let add = || {
            self.core_heap += P::heap_bytes(&machine.core.1);
            machine.core.clone()
        };
        let core = self.cores.id_by(&machine.core, |core| core, add) + 1;
        StateIds { scanner: self.scanners.id(&machine.scanner), core }
    }

    pub fn restore(&self, ids: StateIds, machine: &mut Machine<P>) {
        machine.scanner.clone_from(self.scanners.get(ids.scanner));
        machine.core.clone_from(self.cores.get(ids.core - 1));
    }

    /// Whether a probe is likely to wait for memory, so that other work should be done first.
    pub fn is_large(&self) -> bool {
        self.len > 64 << 10
    }

    #[inline(always)]
    pub fn prefetch(&mut self, search: &Search) {
        let entries = self.entries.view();
        let index = entries.index(search.value, search.tag.into());
        entries.prefetch(index);
    }

    /// Takes `search` one probe further. `stack` gives the return address at each depth.
    #[inline(always)]
    pub fn probe(&mut self, search: &mut Search, stack: impl Fn(usize) -> u32) -> Probe<'_> {
        let entries = self.entries.view();
        let Entry { tag, next, hits, pushes, .. } =
            &mut entries.slots[place(&entries, search.value, search.tag)];
        if *tag == 0 {
            return Probe::Unseen;
        }
        if *next & INDIRECT != 0 {
            search.pop(*next, stack(search.pops));
            return Probe::Pending;
        }
        let pushes = match pushes[0].checked_sub(INDIRECT) {
            Some(place) => list(&self.effects, place),
            None => &pushes[..usize::from(pushes[0] != 0) + usize::from(pushes[1] != 0)],
        };
        Probe::Found(Transition { next: *next, pops: search.pops, pushes, hits })
    }

    /// Remembers a step that has been taken once, and has not been counted.
    pub fn insert(
        &mut self,
        mut search: Search,
        next: u32,
        journal: (&[u32], &[u32]),
        counters: &[Counter],
    ) {
        let (popped, pushed) = journal;
        for &address in popped {
            let node = INDIRECT | self.len as u32;
            let entry = self.entry(&search);
            entry.next = if entry.next == 0 { node } else { entry.next };
            search.pop(entry.next, address);
        }
        let pushes = match *pushed {
            [] => [0, 0],
            [one] => [one, 0],
            [first, second] => [first, second],
            _ => [INDIRECT + self.add_list(pushed), 0],
        };
        let counters = self.add_list(counters);
        let entry = self.entry(&search);
        // Another lane may have taken the same step since this one found it missing.
        *entry = Entry { next, hits: entry.hits + 1, counters, pushes, ..*entry };
    }

    fn entry(&mut self, search: &Search) -> &mut Entry {
        if 8 * self.len >= 5 << self.entries.index_bits() {
            self.grow();
        }
        let entries = self.entries.view();
        let entry = &mut entries.slots[place(&entries, search.value, search.tag)];
        self.len += usize::from(entry.tag == 0);
        (entry.value, entry.tag) = (search.value, search.tag);
        entry
    }

    fn grow(&mut self) {
        let mut grown = Slots::new(self.entries.index_bits() + 1);
        let view = grown.view();
        for entry in self.entries.view().slots.iter().filter(|entry| entry.tag != 0) {
            view.slots[place(&view, entry.value, entry.tag)] = *entry;
        }
        self.entries = grown;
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
        let cores = self.cores.values().len() + self.core_heap / size_of::<Core<P>>();
        let states = cores.max(self.scanners.values().len() / 2);
        self.len.max(self.effects.len() / 8) > self.capacity
            || states > self.capacity / 4 + SPARE_STATES
    }

    /// Adds every hit to `tally`. The transitions must not be used again.
    pub fn fold_into(&mut self, tally: &mut Tally) {
        // In the order of their lists, which is also roughly that of their counters.
        let used = self.entries.view().slots.iter().filter(|entry| entry.hits > 0);
        let mut used: Vec<u64> =
            used.map(|entry| u64::from(entry.counters) << 32 | u64::from(entry.hits)).collect();
        used.sort_unstable();
        for entry in used {
            for &counter in list(&self.effects, (entry >> 32) as u32) {
                tally.add(counter, entry & 0xffff_ffff);
            }
        }
    }

    /// Forgets everything, ids included.
    pub fn clear(&mut self) {
        self.entries.view().slots.fill(Entry::zeroed());
        (self.len, self.core_heap) = (0, 0);
        self.scanners.clear();
        self.cores.clear();
        self.effects.clear();
    }
}
