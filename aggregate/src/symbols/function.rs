//! What the debug information says about each function.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;

use etmtrace_decode::ElfAddress;

use super::{Compiler, Name, Problem};

/// A place in the source. Line 0 is code that belongs to no line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// The line.
    pub line: u32,
    /// Tells the blocks of one line apart, in the compiler's own encoding.
    pub discriminator: u32,
}

/// A function, or one inlined copy of a function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    /// Its linkage name, or its plain name if it has no other.
    pub name: Name,
    /// The line that declares it, or 0.
    pub declared: u32,
    /// The index of the scope that it is inlined into, and where that one calls it.
    pub caller: Option<(usize, Position)>,
}

/// Instructions in a row that have one scope and position.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stretch {
    /// Their addresses.
    pub addresses: Range<ElfAddress>,
    /// The index of the innermost scope.
    pub scope: usize,
    /// The position within it.
    pub position: Position,
}

/// One level of an inline stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// The function.
    pub scope: &'a Scope,
    /// The position within it.
    pub position: Position,
}

/// A function as it was emitted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function {
    /// Its code. The first range begins at its entry, and any others are cold parts.
    pub ranges: Vec<Range<ElfAddress>>,
    /// The function itself, then what is inlined into it, each after its caller.
    pub scopes: Vec<Scope>,
    /// The code that has a row in the line table, sorted.
    pub stretches: Vec<Stretch>,
    /// What compiled it.
    pub compiler: Compiler,
}

impl Function {
    /// Where calls to it land.
    pub fn entry(&self) -> ElfAddress {
        self.ranges[0].start
    }

    /// Whether its lines can be given relative to its declaration, as compilers want them.
    pub fn has_lines(&self) -> bool {
        self.scopes[0].declared != 0 && !self.stretches.is_empty()
    }

    /// The stretch that holds `address`.
    pub fn stretch_at(&self, address: ElfAddress) -> Option<&Stretch> {
        holding(&self.stretches, address, |stretch| &stretch.addresses)
    }

    /// The inline stack at `address`, innermost first.
    pub fn frames(&self, address: ElfAddress) -> impl Iterator<Item = Frame<'_>> {
        let frame =
            |(scope, position): (usize, Position)| Frame { scope: &self.scopes[scope], position };
        let innermost = self.stretch_at(address).map(|at| frame((at.scope, at.position)));
        std::iter::successors(innermost, move |inner| inner.scope.caller.map(frame))
    }

    /// Cuts the code wherever a row of the line table or an inlined range begins or ends.
    /// `inlined` must have each scope's ranges after its caller's, and `rows` be sorted.
    pub(super) fn set_stretches(
        &mut self,
        inlined: &[(Range<ElfAddress>, usize)],
        rows: &[Stretch],
    ) {
        let mut ranges = self.ranges.clone();
        ranges.sort_by_key(|range| range.start);
        let mut cuts: Vec<ElfAddress> =
            inlined.iter().flat_map(|(range, _)| [range.start, range.end]).collect();
        cuts.sort_unstable();
        cuts.dedup();
        let mut done = ElfAddress(0);
        for range in ranges {
            let rows = &rows[rows.partition_point(|row| row.addresses.end <= range.start)..];
            for row in rows.iter().take_while(|row| row.addresses.start < range.end) {
                let mut start = row.addresses.start.max(range.start).max(done);
                let end = row.addresses.end.min(range.end);
                let later = cuts[cuts.partition_point(|&cut| cut <= start)..].iter().copied();
                for cut in later.take_while(|&cut| cut < end).chain([end]) {
                    if start < cut {
                        self.stretches.push(Stretch { addresses: start..cut, ..*row });
                        (start, done) = (cut, cut);
                    }
                }
            }
        }
        for (range, scope) in inlined {
            let first = self.stretches.partition_point(|at| at.addresses.start < range.start);
            let inside = self.stretches[first..].iter_mut();
            inside.take_while(|at| at.addresses.start < range.end).for_each(|at| at.scope = *scope);
        }
    }
}

/// The item of a sorted list whose range holds `address`.
pub(super) fn holding<T>(
    items: &[T],
    address: ElfAddress,
    range: impl Fn(&T) -> &Range<ElfAddress>,
) -> Option<&T> {
    let before = &items[..items.partition_point(|item| range(item).start <= address)];
    before.last().filter(|item| range(item).contains(&address))
}

/// The functions that were asked for.
#[derive(Debug, Default)]
pub struct Functions {
    list: Vec<Function>,
    by_address: Vec<(Range<ElfAddress>, usize)>,
    /// What kept others from being found.
    pub problems: BTreeSet<Problem>,
    /// The `.dwo`, `.dwp` and supplementary files that were read.
    pub files: Vec<PathBuf>,
}

impl Functions {
    pub(super) fn new(
        mut list: Vec<Function>,
        problems: BTreeSet<Problem>,
        files: Vec<PathBuf>,
    ) -> Self {
        // Every unit that used an inline function or a template may describe the one copy kept.
        list.sort_by_key(|function| (function.entry(), !function.has_lines()));
        list.dedup_by_key(|function| function.entry());
        let ranges = list.iter().enumerate().flat_map(|(index, function)| {
            function.ranges.iter().map(move |range| (range.clone(), index))
        });
        let mut by_address: Vec<_> = ranges.collect();
        by_address.sort_by_key(|(range, _)| range.start);
        Self { list, by_address, problems, files }
    }

    /// All of them, in order of their entries.
    pub fn list(&self) -> &[Function] {
        &self.list
    }

    /// The index in [`list`](Self::list) of the one that holds `address`.
    pub fn index_at(&self, address: ElfAddress) -> Option<usize> {
        holding(&self.by_address, address, |(range, _)| range).map(|&(_, index)| index)
    }

    /// The one that holds `address`.
    pub fn at(&self, address: ElfAddress) -> Option<&Function> {
        self.index_at(address).map(|index| &self.list[index])
    }
}
