//! Which file lay at which address, for each thread at each moment.
//!
//! A process's life is cut into *epochs*: a new one starts only when code is replaced, by an exec
//! or by mapping over it. Within an epoch an address has one meaning, so most processes need no
//! notion of time at all, and the flow cache stays valid as libraries are added.

mod builder;
mod layout;

use std::ops::RangeInclusive;
use std::sync::OnceLock;

pub(crate) use builder::SpacesBuilder;
use layout::Layout;
use rustc_hash::FxHashMap;

use crate::{BinaryId, Cause, FileOffset, Location, RunAddress};

/// The most meanings of one address that are tried against the trace.
const MAX_RIVALS: usize = 16;

/// A place in the order of the side-band: the number of records that came before.
pub(crate) type Moment = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Mapping {
    pub start: u64,
    pub end: u64,
    /// The file offset that lies at `start`.
    pub offset: u64,
    pub binary: BinaryId,
}

impl Mapping {
    fn locate(&self, address: u64) -> Location {
        let offset = FileOffset(address.wrapping_sub(self.start).wrapping_add(self.offset));
        Location { binary: self.binary, offset }
    }

    /// Whether the two give every address that they share the same meaning.
    fn agrees_with(&self, other: &Self) -> bool {
        self.locate(0) == other.locate(0)
    }
}

#[derive(Clone, Copy)]
enum Change {
    Map(Mapping),
    Exec,
}

#[derive(Default)]
struct Process {
    /// The process that it was forked from, and how many of that one's changes it inherited.
    parent: Option<(u32, usize)>,
    changes: Vec<(Moment, Change)>,
    /// Built on demand, since most processes of a system-wide recording are never traced.
    layout: OnceLock<Layout>,
}

/// The memory that a stretch of trace ran in: a process, and the epochs that are possible.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct View {
    process: u32,
    first: u32,
    last: u32,
    /// The epoch that the trace was found to fit, where the possible ones disagree.
    chosen: Option<u32>,
}

impl View {
    pub const KERNEL: Self = Self::without_epochs(0);
    pub const GUEST: Self = Self::without_epochs(u32::MAX - 1);
    pub const UNKNOWN_THREAD: Self = Self::without_epochs(u32::MAX);

    const fn without_epochs(process: u32) -> Self {
        Self { process, first: 0, last: u32::MAX, chosen: Some(u32::MAX) }
    }

    /// Whether an address might have several meanings.
    pub fn is_undecided(&self) -> bool {
        self.first != self.last && self.chosen.is_none()
    }

    /// Forgets the chosen epoch, because the thread may have changed its mappings.
    pub fn reconsider(&mut self) {
        if self.is_process() {
            self.chosen = None;
        }
    }

    /// Becomes `other`, but keeps its choice of epoch if that is all that differs.
    pub fn change_to(&mut self, other: Self) {
        if (Self { chosen: other.chosen, ..*self }) != other {
            *self = other;
        }
    }

    pub fn is_process(&self) -> bool {
        self.last != u32::MAX
    }

    pub fn is_same_process(&self, other: &Self) -> bool {
        self.process == other.process
    }
}

pub(crate) struct AddressSpaces {
    /// The first is the kernel.
    processes: Vec<Process>,
    /// The processes that each thread id has belonged to, and since when.
    threads: FxHashMap<u32, Vec<(Moment, u32)>>,
}

impl AddressSpaces {
    /// What thread `tid` may have seen `during` those moments, the likeliest first.
    pub fn views(&self, tid: u32, during: RangeInclusive<Moment>) -> impl Iterator<Item = View> {
        let owners = self.threads.get(&tid).map_or(&[][..], Vec::as_slice);
        let owner_at = |at: Moment| owners.partition_point(|&(since, _)| since <= at).max(1) - 1;
        let (start, end) = during.into_inner();
        let owners = owners.get(owner_at(start)..=owner_at(end)).unwrap_or_default();
        owners.iter().rev().map(move |&(_, process)| {
            let layout = self.layout(process);
            let (first, last) = (layout.epoch_at(start), layout.epoch_at(end));
            View { process, first, last, chosen: None }
        })
    }

    /// Where `address` lies. Of several meanings it takes the chosen one, or else the newest.
    pub fn locate(&self, view: View, address: RunAddress) -> Result<Location, Cause> {
        if view == View::GUEST {
            return Err(Cause::Guest);
        }
        if view == View::UNKNOWN_THREAD {
            return Err(Cause::UnknownThread);
        }
        let pieces = self.layout(view.process).pieces_at(address.0, view.first..=view.last);
        let is_chosen =
            |epochs: &std::ops::Range<u32>| view.chosen.is_some_and(|e| epochs.contains(&e));
        let piece = pieces.max_by_key(|piece| (is_chosen(&piece.epochs), piece.epochs.start));
        piece.map(|piece| piece.mapping.locate(address.0)).ok_or(Cause::Unmapped)
    }

    /// One view for each meaning of `address`, the newest first; none if it has just one.
    pub fn rivals(&self, view: View, address: RunAddress) -> Vec<View> {
        let layout = self.layout(view.process);
        let mut candidates: Vec<_> = layout.pieces_at(address.0, view.first..=view.last).collect();
        candidates.sort_by_key(|piece| std::cmp::Reverse(piece.epochs.start));
        let mut pieces: Vec<&layout::Piece> = Vec::new();
        for piece in candidates {
            if pieces.len() < MAX_RIVALS
                && !pieces.iter().any(|kept| kept.mapping.agrees_with(&piece.mapping))
            {
                pieces.push(piece);
            }
        }
        if pieces.len() < 2 {
            return Vec::new();
        }
        let last_epochs = pieces.iter().map(|piece| view.last.min(piece.epochs.end - 1));
        last_epochs.map(|epoch| View { chosen: Some(epoch), ..view }).collect()
    }

    /// Whether two views give every address the same meaning, as after a fork.
    pub fn are_alike(&self, a: View, b: View) -> bool {
        let same_layout = || self.layout(a.process).digest == self.layout(b.process).digest;
        a == b || a.is_process() && View { process: b.process, ..a } == b && same_layout()
    }

    fn layout(&self, process: u32) -> &Layout {
        let own = &self.processes[process as usize];
        own.layout.get_or_init(|| Layout::new(self.inherited(own), &own.changes))
    }

    /// The mappings that a process was born with, oldest first.
    fn inherited(&self, process: &Process) -> Vec<Mapping> {
        let parent_of = |&(id, _): &(u32, usize)| self.processes[id as usize].parent;
        let mut mappings: Vec<Mapping> = std::iter::successors(process.parent, parent_of)
            .flat_map(|(id, count)| self.processes[id as usize].changes[..count].iter().rev())
            .map_while(|(_, change)| match change {
                Change::Map(mapping) => Some(*mapping),
                Change::Exec => None,
            })
            .collect();
        mappings.reverse();
        mappings
    }
}

#[cfg(test)]
mod tests;
