//! Counts by function, inline stack and source line: what LLVM's and GCC's formats both hold.

mod build;
mod dialect;
mod summary;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

pub use dialect::Dialect;
pub(crate) use summary::Summary;

use crate::Scale;
use crate::symbols::{Name, Problem};

/// A place in a function, as compilers look it up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// The line less the line of the function's declaration, wrapped.
    pub line: u16,
    /// Tells the blocks of one line apart.
    pub discriminator: u32,
}

/// What happened at one place.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LineCount {
    /// How often it ran.
    pub count: u64,
    /// How often it called each function.
    pub calls: BTreeMap<Name, u64>,
}

/// The counts of a function, or of one inlined copy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Body {
    /// How often it was called. An inlined copy has 0.
    pub entries: u64,
    /// The bytes of instructions that ran in it, with those of what it inlines.
    pub total: u64,
    /// Its own lines, including those that never ran.
    pub lines: BTreeMap<Place, LineCount>,
    /// What it inlines, by call site and callee.
    pub inlined: BTreeMap<(Place, Name), Body>,
}

impl Body {
    /// Takes in another copy of the same function, joining the counts of each line with `join`.
    fn merge(&mut self, other: Self, join: fn(u64, u64) -> u64) {
        if *self == Self::default() {
            *self = other;
            return;
        }
        self.entries = self.entries.saturating_add(other.entries);
        self.total = self.total.saturating_add(other.total);
        for (place, other) in other.lines {
            let line = self.lines.entry(place).or_default();
            line.count = join(line.count, other.count);
            other.calls.into_iter().for_each(|(callee, times)| line.add_call(callee, times));
        }
        for (site, other) in other.inlined {
            self.inlined.entry(site).or_default().merge(other, join);
        }
    }

    /// Shows `visit` this body and all within it.
    pub fn visit<'a>(&'a self, visit: &mut impl FnMut(&'a Self)) {
        visit(self);
        self.inlined.values().for_each(|body| body.visit(visit));
    }

    fn scale(&mut self, scale: Scale) {
        let lines = self.lines.values_mut();
        let counts = lines.flat_map(|line| line.calls.values_mut().chain([&mut line.count]));
        counts.chain([&mut self.entries, &mut self.total]).for_each(|n| *n = scale.apply(*n));
        self.inlined.values_mut().for_each(|body| body.scale(scale));
    }
}

impl LineCount {
    /// A line ran at least as often as it called.
    fn add_call(&mut self, callee: Name, times: u64) {
        let calls = self.calls.entry(callee).or_default();
        *calls = calls.saturating_add(times);
        self.count = self.count.max(self.calls.values().copied().fold(0, u64::saturating_add));
    }
}

/// A binary's profile by source line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LineProfile {
    /// The functions that ran.
    pub functions: BTreeMap<Name, Body>,
    /// The functions that the compiler is to treat as cold for not having run.
    pub never_ran: BTreeSet<Name>,
    /// Whose rules the names and places follow.
    pub dialect: Dialect,
    /// Whether any code that ran has a discriminator.
    pub has_discriminators: bool,
    /// The bytes of instructions that ran.
    pub executed: u64,
    /// How many of them have no line.
    pub unplaced: u64,
    /// What kept some of those from having one.
    pub problems: BTreeSet<Problem>,
    /// The files of debug information that were read.
    pub files: Vec<PathBuf>,
}

impl LineProfile {
    /// The largest count that the compiler will use as a weight.
    pub fn peak(&self) -> u64 {
        let mut peak = 0;
        self.visit(|body| {
            peak =
                body.lines.values().map(|line| line.count).fold(peak.max(body.entries), u64::max);
        });
        peak
    }

    /// Divides every count.
    pub fn scale(&mut self, scale: Scale) {
        self.functions.values_mut().for_each(|body| body.scale(scale));
    }

    fn visit<'a>(&'a self, mut visit: impl FnMut(&'a Body)) {
        self.functions.values().for_each(|body| body.visit(&mut visit));
    }

    /// Every name in it, sorted, for a binary format's table.
    pub(crate) fn names(&self) -> Names<'_> {
        let mut names: rustc_hash::FxHashMap<&[u8], u64> =
            self.functions.keys().map(|name| (&**name, 0)).collect();
        self.visit(|body| {
            let callees = body.lines.values().flat_map(|line| line.calls.keys());
            let all = callees.chain(body.inlined.keys().map(|(_, name)| name));
            names.extend(all.map(|name| (&**name, 0)));
        });
        let mut sorted: Vec<&[u8]> = names.keys().copied().collect();
        sorted.sort_unstable();
        names.extend(sorted.iter().copied().zip(0..));
        Names { sorted, indices: names }
    }
}

pub(crate) struct Names<'a> {
    pub sorted: Vec<&'a [u8]>,
    indices: rustc_hash::FxHashMap<&'a [u8], u64>,
}

impl Names<'_> {
    pub fn index(&self, name: &[u8]) -> u64 {
        self.indices[name]
    }
}
