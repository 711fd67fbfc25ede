//! Counts of what ran, and the numbering that lets the cache stand in for them.

use std::collections::BTreeMap;

use super::graph::{Block, Graph};
use super::interner::Interner;
use super::walker::Sink;
use crate::{BinaryId, BranchKind, Cause, FileOffset, Location, Losses, RunAddress, Suspect};

/// Instructions that ran in a row: up to a branch, taken or not, or up to an exception.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Range {
    /// The first instruction.
    pub start: Location,
    /// The last instruction.
    pub last: FileOffset,
    /// How many instructions it has; 0 if it comes from a sample.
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

/// The result of decoding one recording.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Decoded {
    /// How often each range ran, sorted.
    pub ranges: Vec<(Range, u64)>,
    /// How many samples fell on each instruction, sorted. A trace has none.
    pub addresses: Vec<(Location, u64)>,
    /// How often each branch was taken, sorted.
    pub branches: Vec<(Branch, u64)>,
    /// The bytes of trace, without framing.
    pub trace_bytes: u64,
    /// What could not be decoded.
    pub losses: Losses,
    /// What was decoded but is in doubt.
    pub suspects: BTreeMap<Suspect, u64>,
}

/// The part of a [`Decoded`] that lies in one binary.
#[derive(Clone, Copy, Debug)]
pub struct InBinary<'a> {
    /// Which one.
    pub binary: BinaryId,
    /// Its ranges.
    pub ranges: &'a [(Range, u64)],
    /// Its sampled addresses.
    pub addresses: &'a [(Location, u64)],
}

impl InBinary<'_> {
    /// How many instructions were traced there, or how many samples fell there.
    pub fn weight(&self) -> u64 {
        let instructions = self
            .ranges
            .iter()
            .map(|(range, times)| times.saturating_mul(range.instructions.into()));
        instructions
            .chain(self.addresses.iter().map(|&(_, samples)| samples))
            .fold(0, u64::saturating_add)
    }
}

impl Decoded {
    /// Each binary in which something ran.
    pub fn by_binary(&self) -> impl Iterator<Item = InBinary<'_>> {
        let (mut ranges, mut addresses) = (&self.ranges[..], &self.addresses[..]);
        std::iter::from_fn(move || {
            let firsts = [
                ranges.first().map(|(range, _)| range.start),
                addresses.first().map(|&(at, _)| at),
            ];
            let binary = firsts.into_iter().flatten().min()?.binary;
            Some(InBinary {
                binary,
                ranges: ranges.split_off(
                    ..ranges.partition_point(|(range, _)| range.start.binary == binary),
                )?,
                addresses: addresses
                    .split_off(..addresses.partition_point(|(at, _)| at.binary == binary))?,
            })
        })
    }

    /// The [weight](InBinary::weight) of each of those binaries.
    pub fn weights(&self) -> impl Iterator<Item = (BinaryId, u64)> {
        self.by_binary().map(|part| (part.binary, part.weight()))
    }
}

/// Counted things other than blocks.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Event {
    Branch(Branch),
    Remark(Remark),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Remark {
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
    events: Interner<Event>,
    event_counts: Vec<u64>,
    block_counts: Vec<u64>,
    /// The counters that the latest step is to raise, once for each time.
    pub log: Vec<Counter>,
}

impl Tally {
    #[inline]
    pub fn add(&mut self, counter: Counter, times: u64) {
        let (counts, index) = match counter.checked_sub(EVENT_COUNTER) {
            Some(event) => (&mut self.event_counts, event as usize),
            None => (&mut self.block_counts, counter as usize),
        };
        if counts.len() <= index {
            counts.resize(index + 2, 0);
        }
        counts[index] += times;
    }

    /// Counts the latest step, which is not being cached.
    pub fn add_log(&mut self) {
        while let Some(counter) = self.log.pop() {
            self.add(counter, 1);
        }
    }

    fn event(&mut self, event: Event, times: usize) {
        /// No longer packet is ever cached.
        const LOGGED: usize = 16;
        let counter = EVENT_COUNTER + self.events.id(&event);
        match times {
            ..=LOGGED => self.log.extend(std::iter::repeat_n(counter, times)),
            _ => self.add(counter, times as u64),
        }
    }

    pub fn into_totals(mut self, graph: &Graph<'_>) -> Totals {
        self.block_counts.resize(2 * graph.len(), 0);
        let counts = self.block_counts.as_chunks().0;
        let ran = (0..)
            .zip(counts)
            .filter(|(_, counts)| **counts != [0, 0])
            .filter_map(|(id, _)| graph.get(id));
        let mut order: Vec<(BinaryId, FileOffset, u16, u32)> =
            ran.map(|b| (b.start.binary, b.start.offset, b.length, b.id)).collect();
        order.sort_unstable();
        let mut totals = Totals::default();
        for block in order.into_iter().filter_map(|(.., id)| graph.get(id)) {
            let [fell, branched] = counts[block.id as usize];
            totals.ranges.push((block.range(), fell + branched));
            totals.branches.extend(
                block.local_branch().filter(|_| branched > 0).map(|branch| (branch, branched)),
            );
        }
        let local = totals.branches.len();
        for (&event, &count) in self.events.values().iter().zip(&self.event_counts) {
            match event {
                Event::Branch(branch) => totals.branches.push((branch, count)),
                Event::Remark(remark) => totals.remarks.push((remark, count)),
            }
        }
        totals.branches[local..].sort_unstable_by_key(|&(branch, _)| branch);
        totals
    }
}

impl Sink for Tally {
    #[inline]
    fn ran(&mut self, _: RunAddress, block: &Block, branched: bool) {
        self.log.push(2 * block.id + Counter::from(branched));
    }

    fn branched(&mut self, _: RunAddress, _: RunAddress, branch: Branch) {
        self.event(Event::Branch(branch), 1);
    }

    fn gap(&mut self, cause: Cause) {
        self.event(Event::Remark(Remark::Gap(cause)), 1);
    }

    fn lost(&mut self, cause: Cause, bytes: usize) {
        self.event(Event::Remark(Remark::LostByte(cause)), bytes);
    }

    fn suspect(&mut self, suspect: Suspect) {
        self.event(Event::Remark(Remark::Suspect(suspect)), 1);
    }
}

/// One thread's counts, in terms that all threads share.
#[derive(Default)]
pub(super) struct Totals {
    ranges: Vec<(Range, u64)>,
    branches: Vec<(Branch, u64)>,
    remarks: Vec<(Remark, u64)>,
}

impl Totals {
    /// Counts that, once added, take these back.
    pub fn negated(mut self) -> Self {
        let ranges = self.ranges.iter_mut().map(|(_, count)| count);
        let branches = self.branches.iter_mut().map(|(_, count)| count);
        let remarks = self.remarks.iter_mut().map(|(_, count)| count);
        ranges.chain(branches).chain(remarks).for_each(|count| *count = count.wrapping_neg());
        self
    }

    pub fn add(&mut self, mut other: Self) {
        if self.ranges.is_empty() {
            std::mem::swap(self, &mut other);
        }
        self.ranges.extend(other.ranges);
        self.branches.extend(other.branches);
        self.remarks.extend(other.remarks);
    }

    pub fn into_decoded(self) -> Decoded {
        let (ranges, branches) = rayon::join(|| summed(self.ranges), || summed(self.branches));
        let mut decoded = Decoded { ranges, branches, ..Decoded::default() };
        for (remark, count) in summed(self.remarks) {
            match remark {
                Remark::Gap(cause) => decoded.losses.add(cause, count, 0),
                Remark::LostByte(cause) => decoded.losses.add(cause, 0, count),
                Remark::Suspect(suspect) => _ = decoded.suspects.insert(suspect, count),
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
