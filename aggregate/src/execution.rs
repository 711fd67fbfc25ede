//! A binary's counts at link-time addresses, read against its code.

use std::ops::Range;

use etmtrace_decode::{BranchKind, ElfAddress, FileOffset};

use crate::coverage::{Coverage, Covered};
use crate::symbols::Symbols;
use crate::{End, Profile};

/// Why a binary's counts cannot be written in some format.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unfit {
    /// There is no DWARF.
    #[error(
        "it has no debug information; build it with {0}, or pass --symdir with a folder that holds its debug file"
    )]
    NoDebugInfo(&'static str),
    /// There is DWARF, but not enough.
    #[error(
        "none of the code that ran has source lines with function declarations; build it with {0}"
    )]
    NoLines(&'static str),
    /// There is DWARF, but it cannot be used.
    #[error(transparent)]
    Unreadable(#[from] crate::symbols::Problem),
    /// The binary is stripped.
    #[error(
        "it has no symbols for the code that ran; pass --symdir with a folder that holds the unstripped file"
    )]
    NoSymbols,
    /// The recording is of a timer.
    #[error(
        "its samples have no branches, which BOLT's format needs; record a trace, or sample with `perf record -j any`"
    )]
    NoBranches,
}

/// Instructions that ran in a row.
pub(crate) struct Run {
    pub first: ElfAddress,
    pub last: ElfAddress,
    /// The address after the last instruction.
    pub end: ElfAddress,
    pub times: u64,
}

/// A taken branch of the program's own. `None` is outside the binary.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub from: Option<ElfAddress>,
    pub to: Option<ElfAddress>,
    pub kind: BranchKind,
    pub times: u64,
}

impl Transfer {
    pub fn is_return(&self) -> bool {
        matches!(self.kind, BranchKind::Return | BranchKind::ExceptionReturn)
    }
}

/// What ran in one binary.
pub struct Execution<'a> {
    pub(crate) symbols: &'a Symbols<'a>,
    /// Sorted. Without branches, each sampled instruction is a run.
    pub(crate) runs: Vec<Run>,
    /// Sorted by source.
    pub(crate) transfers: Vec<Transfer>,
    pub(crate) has_branches: bool,
    coverage: Coverage,
}

impl<'a> Execution<'a> {
    /// `symbols` must be those of the profile's binary.
    pub fn new(profile: &Profile, symbols: &'a Symbols<'a>) -> Self {
        let (image, table) = (symbols.image(), symbols.table());
        let instruction = |offset: FileOffset| {
            let symbol = image.address(offset).and_then(|address| table.at(address));
            image.instruction(offset, symbol.is_some_and(|symbol| symbol.is_thumb))
        };
        let has_branches = !profile.spans.is_empty();
        let spans = profile.spans.iter().map(|&(span, times)| (span.first, span.last, times));
        let samples = profile.samples.iter().map(|&(offset, times)| (offset, offset, times));
        let run = |(first, last, times)| {
            let length = instruction(last).map_or(1, |instruction| instruction.length);
            let (first, last) = (image.address(first)?, image.address(last)?);
            Some(Run { first, last, end: last.plus(length), times })
        };
        let mut runs: Vec<Run> =
            spans.chain(samples.filter(|_| !has_branches)).filter_map(run).collect();
        runs.sort_by_key(|run| run.first);

        let edges = profile.edges.iter().filter(|(edge, _)| edge.is_program_flow());
        let transfers = edges.map(|&(edge, times)| {
            let address = |end: End| image.address(end.offset()?);
            let kind = match edge.kind {
                BranchKind::Unspecified => {
                    edge.from.offset().and_then(|at| instruction(at)?.branch)
                }
                _ => None,
            };
            let (from, to) = (address(edge.from), address(edge.to));
            Transfer { from, to, kind: kind.unwrap_or(edge.kind), times }
        });
        let mut transfers: Vec<Transfer> = transfers.collect();
        transfers.sort_by_key(|transfer| transfer.from);
        let coverage = Coverage::new(runs.iter().map(|run| (run.first.0..run.end.0, run.times)));
        Self { symbols, runs, transfers, has_branches, coverage }
    }

    pub(crate) fn within(&self, range: &Range<ElfAddress>) -> Covered {
        self.coverage.within(range.start.0..range.end.0)
    }

    /// The runs that start in `range`.
    pub(crate) fn runs_from(&self, range: &Range<ElfAddress>) -> &[Run] {
        let index = |address| self.runs.partition_point(|run| run.first < address);
        &self.runs[index(range.start)..index(range.end.max(range.start))]
    }

    /// The branches taken from `range`.
    pub(crate) fn transfers_from(&self, range: &Range<ElfAddress>) -> &[Transfer] {
        let index =
            |address| self.transfers.partition_point(|transfer| transfer.from < Some(address));
        &self.transfers[index(range.start)..index(range.end.max(range.start))]
    }

    /// Where a branch to `target` ends up: past a PLT entry or a veneer that led to a function of
    /// this binary, or else at `target` itself.
    pub(crate) fn past_stub(&self, target: ElfAddress) -> ElfAddress {
        let table = self.symbols.table();
        let is_function = |&to: &ElfAddress| table.at(to).is_some_and(|s| s.addresses.start == to);
        if !table.may_be_stub(target) {
            return target;
        }
        let onward = self.runs_from(&(target..target.plus(1))).iter().find_map(|run| {
            let exits = self.transfers_from(&(run.last..run.end)).iter();
            exits
                .filter(|exit| !exit.kind.is_call() && !exit.is_return())
                .find_map(|exit| exit.to.filter(is_function))
        });
        onward.unwrap_or(target)
    }
}
