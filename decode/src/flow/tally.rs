//! Counts of what ran, and the numbering that lets the cache stand in for them.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::graph::{Block, Graph};
use super::walker::Sink;
use crate::{BinaryId, BranchKind, Cause, FileOffset, Location, Losses, RunAddress, Suspect};

/// Instructions that ran in a row: up to a branch, taken or not, or up to an exception.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Range {
    /// The first instruction.
    pub start: Location,
    /// The last instruction.
    pub last: FileOffset,
    /// How many instructions it has.
    pub instructions: u32,
}

/// A taken branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Branch {
    /// The branch instruction; for an interrupt, the one that had not run yet.
    pub from: Location,
    /// Its target, or `None` if no mapping was recorded there.
    pub to: Option<Location>,
    /// What kind of instruction it is.
    pub kind: BranchKind,
}

/// The exact result of decoding one recording.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Decoded {
    /// How often each range ran, sorted.
    pub ranges: Vec<(Range, u64)>,
    /// How often each branch was taken, sorted.
    pub branches: Vec<(Branch, u64)>,
    /// The bytes of trace, without framing.
    pub trace_bytes: u64,
    /// What could not be decoded.
    pub losses: Losses,
    /// What was decoded but is in doubt.
    pub suspects: BTreeMap<Suspect, u64>,
}

impl Decoded {
    /// The ranges of each binary in which something ran.
    pub fn by_binary(&self) -> impl Iterator<Item = (BinaryId, &[(Range, u64)])> {
        let groups = self.ranges.chunk_by(|(a, _), (b, _)| a.start.binary == b.start.binary);
        groups.map(|ranges| (ranges[0].0.start.binary, ranges))
    }

    /// How many instructions ran in each of those binaries.
    pub fn instructions(&self) -> impl Iterator<Item = (BinaryId, u64)> {
        self.by_binary().map(|(id, ranges)| {
            let counts =
                ranges.iter().map(|(range, times)| times.saturating_mul(range.instructions.into()));
            (id, counts.fold(0, u64::saturating_add))
        })
    }
}

/// Counted things other than blocks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Event {
    Branch(Branch),
    Gap(Cause),
    LostByte(Cause),
    Suspect(Suspect),
}

/// Names one counter: a block that fell through or branched, or an [`Event`].
pub(super) type Counter = u32;
const EVENT_COUNTER: Counter = 1 << 31;

/// No counter can overflow: each gains at most a few million per byte of trace.
#[derive(Default)]
pub(super) struct Tally {
    blocks: Vec<u64>,
    events: IndexMap<Event, u64, FxBuildHasher>,
    /// The counters that the latest step raised, once for each time.
    pub log: Vec<Counter>,
}

impl Tally {
    pub fn add(&mut self, counter: Counter, times: u64) {
        match counter.checked_sub(EVENT_COUNTER) {
            Some(event) => self.events[event as usize] += times,
            None => self.blocks[counter as usize] += times,
        }
    }

    fn event(&mut self, event: Event, times: usize) {
        /// More than any packet that can be cached.
        const LOGGED: usize = 16;
        let entry = self.events.entry(event);
        let counter = EVENT_COUNTER + entry.index() as Counter;
        *entry.or_default() += times as u64;
        self.log.extend(std::iter::repeat_n(counter, times.min(LOGGED)));
    }

    pub fn into_totals(self, graph: &Graph<'_>) -> Totals {
        let mut ranges = Vec::with_capacity(graph.blocks().len());
        let mut events: Vec<(Event, u64)> = self.events.into_iter().collect();
        for (block, &[fell, branched]) in graph.blocks().iter().zip(self.blocks.as_chunks().0) {
            ranges.push((block.range(), fell + branched));
            events.extend(
                block
                    .local_branch()
                    .filter(|_| branched > 0)
                    .map(|branch| (Event::Branch(branch), branched)),
            );
        }
        ranges.sort_unstable_by_key(|&(range, _)| range);
        events.sort_unstable_by_key(|&(event, _)| event);
        Totals { ranges, events }
    }
}

impl Sink for Tally {
    fn ran(&mut self, _: RunAddress, block: &Block, branched: bool) {
        let counter = 2 * block.id + Counter::from(branched);
        if self.blocks.len() <= counter as usize {
            self.blocks.resize(2 * block.id as usize + 2, 0);
        }
        self.blocks[counter as usize] += 1;
        self.log.push(counter);
    }

    fn branched(&mut self, _: RunAddress, _: RunAddress, branch: Branch) {
        self.event(Event::Branch(branch), 1);
    }

    fn gap(&mut self, cause: Cause) {
        self.event(Event::Gap(cause), 1);
    }

    fn lost(&mut self, cause: Cause, bytes: usize) {
        self.event(Event::LostByte(cause), bytes);
    }

    fn suspect(&mut self, suspect: Suspect) {
        self.event(Event::Suspect(suspect), 1);
    }
}

/// One thread's counts, in terms that all threads share.
#[derive(Default)]
pub(super) struct Totals {
    ranges: Vec<(Range, u64)>,
    events: Vec<(Event, u64)>,
}

impl Totals {
    /// Counts that, once added, take these back.
    pub fn negated(mut self) -> Self {
        let ranges = self.ranges.iter_mut().map(|(_, count)| count);
        let events = self.events.iter_mut().map(|(_, count)| count);
        ranges.chain(events).for_each(|count| *count = count.wrapping_neg());
        self
    }

    pub fn add(&mut self, other: Self) {
        self.ranges.extend(other.ranges);
        self.events.extend(other.events);
    }

    pub fn into_decoded(self) -> Decoded {
        let mut decoded = Decoded { ranges: summed(self.ranges), ..Decoded::default() };
        for (event, count) in summed(self.events) {
            match event {
                Event::Branch(branch) => decoded.branches.push((branch, count)),
                Event::Gap(cause) => decoded.losses.add(cause, count, 0),
                Event::LostByte(cause) => decoded.losses.add(cause, 0, count),
                Event::Suspect(suspect) => _ = decoded.suspects.insert(suspect, count),
            }
        }
        decoded
    }
}

/// One sorted entry for each key whose counts do not add up to zero.
fn summed<K: Ord + Copy>(mut counts: Vec<(K, u64)>) -> Vec<(K, u64)> {
    merge_counts(&mut counts, u64::wrapping_add);
    counts.retain(|&(_, count)| count != 0);
    counts
}

/// Sorts `counts`, and joins the entries of each key with `add`. Lists that were sorted before
/// they were concatenated take linear time.
pub fn merge_counts<K: Ord + Copy>(counts: &mut Vec<(K, u64)>, add: fn(u64, u64) -> u64) {
    counts.sort_by_key(|&(key, _)| key);
    counts.dedup_by(|(key, count), (kept, total)| {
        let same = key == kept;
        if same {
            *total = add(*total, *count);
        }
        same
    });
}
