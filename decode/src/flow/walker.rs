//! What a stepper can do: read code, report that it ran, and admit to gaps.

use super::graph::{Block, Graph, Link};
use super::returns::{ReturnSites, ReturnStack};
use super::tally::Branch;
use crate::isa::{BranchKind, Exit, Isa};
use crate::space::View;
use crate::{BinaryId, Cause, Location, Recording, RunAddress, Suspect};

/// Receives what ran, in trace order.
pub(crate) trait Sink {
    /// `block` ran at `start`. With `branched`, it then took its local direct branch.
    fn ran(&mut self, start: RunAddress, block: &Block, branched: bool);
    /// Any other branch was taken.
    fn branched(&mut self, from: RunAddress, to: RunAddress, branch: Branch);
    fn gap(&mut self, cause: Cause);
    /// Trace bytes went by within a gap.
    fn lost(&mut self, cause: Cause, bytes: usize);
    fn suspect(&mut self, suspect: Suspect);
}

/// The place that a branch left from, while its target is still to come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    pub address: RunAddress,
    pub location: Location,
    pub kind: BranchKind,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Rivals(pub Vec<View>);

/// The part of a decoder's state that every protocol has.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Track {
    pub view: View,
    /// The views to choose among before the next packet, the likeliest first.
    pub rivals: Option<Box<Rivals>>,
    /// Why the trace is not being followed.
    pub gap: Option<Cause>,
}

/// What one thread knows about the code.
pub(super) struct Code<'r> {
    pub graph: Graph<'r>,
    pub return_sites: ReturnSites,
}

pub(crate) struct Walker<'a, 'r, S> {
    pub(super) code: &'a mut Code<'r>,
    pub(super) track: &'a mut Track,
    pub(super) returns: &'a mut ReturnStack,
    pub(super) sink: &'a mut S,
    /// The views that would have given another meaning to an address just used.
    pub(super) contested: Vec<View>,
    pub(super) repeatable: bool,
    /// The address that the last block led to, and how; this spares looking it up.
    pub(super) link: Option<(RunAddress, Link)>,
}

impl<'r, S: Sink> Walker<'_, 'r, S> {
    pub fn recording(&self) -> &'r Recording {
        self.code.graph.images.recording()
    }

    /// Keeps this step out of the cache, since more than the packet's own bytes decided it.
    pub fn forbid_caching(&mut self) {
        self.repeatable = false;
    }

    pub fn view(&self) -> View {
        self.track.view
    }

    /// Switches to the first of `views`, or to whichever of them the coming trace fits best.
    pub fn enter(&mut self, views: impl IntoIterator<Item = View>) {
        let mut views = views.into_iter();
        self.link = None;
        self.track.view.change_to(views.next().unwrap_or(View::UNKNOWN_THREAD));
        self.track.rivals = None;
        let (first, spaces) = (self.track.view, &self.recording().spaces);
        for view in views.filter(|&view| !spaces.are_alike(view, first)) {
            let rivals =
                &mut self.track.rivals.get_or_insert_with(|| Box::new(Rivals(vec![first]))).0;
            if !rivals.iter().any(|&rival| spaces.are_alike(view, rival)) {
                rivals.push(view);
            }
        }
    }

    /// The thread may have changed its mappings.
    pub fn reconsider_view(&mut self) {
        self.track.view.reconsider();
    }

    pub fn locate(&mut self, address: RunAddress) -> Result<Location, Cause> {
        let (spaces, view) = (&self.recording().spaces, self.track.view);
        if view.is_undecided() && self.contested.is_empty() {
            self.contested = spaces.rivals(view, address);
        }
        spaces.locate(view, address)
    }

    #[inline]
    pub fn block(&mut self, start: RunAddress, isa: Isa) -> Result<Block, Cause> {
        if let Some((_, link)) = self.link.filter(|&(address, _)| address == start) {
            return self.code.graph.follow(link, isa);
        }
        let location = self.locate(start)?;
        self.code.graph.block(location, isa, 0)
    }

    /// The instructions of `block` that begin less than `distance` bytes into it.
    pub fn cut(&mut self, block: &Block, isa: Isa, distance: u16) -> Option<Block> {
        (distance > 0).then(|| self.code.graph.block(block.start, isa, distance).ok())?
    }

    /// Runs up to the next block whose exit the trace may remark on. That one is not run yet.
    pub fn next_exit(
        &mut self,
        mut start: RunAddress,
        isa: Isa,
    ) -> Result<(RunAddress, Block), Cause> {
        loop {
            let block = self.block(start, isa)?;
            if block.exit != Exit::Next {
                return Ok((start, block));
            }
            start = self.fall_through(start, &block);
        }
    }

    /// Runs `block` without a branch, and gives the address after it.
    pub fn fall_through(&mut self, start: RunAddress, block: &Block) -> RunAddress {
        self.track.gap = None;
        self.sink.ran(start, block, false);
        let after = start.plus(block.length);
        self.link =
            block.continues_locally.then_some((after, Link { block: block.id, taken: false }));
        after
    }

    /// Runs `block` and takes its direct branch, if it ends in one. Gives the next address.
    pub fn take_direct(&mut self, start: RunAddress, block: &Block) -> RunAddress {
        let Some((kind, distance)) = block.direct_target() else {
            return self.fall_through(start, block);
        };
        let target = start.plus(distance);
        if block.exits_locally {
            self.track.gap = None;
            self.sink.ran(start, block, true);
            self.link = Some((target, Link { block: block.id, taken: true }));
        } else {
            let site = self.take_indirect(start, block, kind);
            self.arrive(site, target);
        }
        target
    }

    /// Runs `block`, which then branches to a place that is not known yet.
    pub fn take_indirect(&mut self, start: RunAddress, block: &Block, kind: BranchKind) -> Site {
        self.fall_through(start, block);
        self.link = None;
        Site { address: start.plus(block.last()), location: block.start.plus(block.last()), kind }
    }

    /// The place where an exception struck, if it is mapped.
    pub fn exception_site(&mut self, address: RunAddress) -> Option<Site> {
        Some(Site { address, location: self.locate(address).ok()?, kind: BranchKind::Exception })
    }

    /// Completes the branch from `site`.
    pub fn arrive(&mut self, site: Site, target: RunAddress) {
        let branch = Branch { from: site.location, to: self.locate(target).ok(), kind: site.kind };
        self.sink.branched(site.address, target, branch);
    }

    pub fn is_trusted(&self, binary: BinaryId) -> bool {
        self.code.graph.images.get(binary).is_ok_and(|image| image.trusted)
    }

    /// Starts a gap, which lasts until code runs again.
    pub fn lose(&mut self, cause: Cause) {
        if self.track.gap.replace(cause) != Some(cause) {
            self.sink.gap(cause);
        }
    }

    pub fn gap(&self) -> Option<Cause> {
        self.track.gap
    }

    /// Accounts for a packet's bytes, if they fell in a gap.
    pub fn account_for(&mut self, bytes: usize) {
        if let Some(cause) = self.track.gap {
            self.sink.lost(cause, bytes);
        }
    }

    /// Passes over `bytes` in search of a sync point. All but `padding` is lost, to the present
    /// gap or to a new one with `cause`.
    pub fn skip(&mut self, bytes: &[u8], padding: &[u8], cause: Cause) {
        self.forbid_caching();
        let lost = bytes.iter().filter(|byte| !padding.contains(byte)).count();
        if lost > 0 {
            self.lose(self.track.gap.unwrap_or(cause));
            self.account_for(lost);
        }
    }

    pub fn suspect(&mut self, suspect: Suspect) {
        self.sink.suspect(suspect);
    }

    pub fn push_return(&mut self, address: u64) {
        self.returns.push(address, &mut self.code.return_sites);
    }

    pub fn pop_return(&mut self) -> Option<u64> {
        self.returns.pop(&self.code.return_sites)
    }

    pub fn forget_returns(&mut self) {
        self.returns.forget();
    }
}
