//! Reads the wanted functions of one unit: their inline trees, then their rows of the line table.

use std::ops::Range;

use etmtrace_decode::ElfAddress;
use gimli::{DebuggingInformationEntry, IncompleteLineProgram, UnitRef};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::files::Reader;
use super::origins::{Entry, Units};
use super::{Compiler, Function, Name, Position, Scope, Stretch};

/// Code inlined deeper than this counts as its caller's. Writers recurse once for each level.
const DEEPEST_INLINING: usize = 400;

pub(super) struct Wanted<'a> {
    pub addresses: &'a [ElfAddress],
    /// The code sections. Linkers move what they discard to 0 or -1, and leave its length.
    pub code: Vec<Range<u64>>,
}

impl Wanted<'_> {
    fn is_kept(&self, address: u64) -> bool {
        self.code.iter().any(|section| section.contains(&address))
    }

    pub fn touches(&self, range: gimli::Range) -> bool {
        let next = self.addresses.partition_point(|address| address.0 < range.begin);
        self.addresses.get(next).is_some_and(|next| next.0 < range.end) && self.is_kept(range.begin)
    }
}

/// A function, and the ranges of each scope inlined into it.
type Found = (Function, Vec<(Range<ElfAddress>, usize)>);

/// `lines` is apart from `unit`, since a split unit's line table stays in its skeleton.
pub(super) fn functions<'a>(
    units: &Units<'a>,
    unit: UnitRef<'_, Reader<'a>>,
    lines: Option<IncompleteLineProgram<Reader<'_>>>,
    wanted: &Wanted<'_>,
) -> gimli::Result<Vec<Function>> {
    let found = inline_trees(units, unit, wanted)?;
    let mut ranges: Vec<_> =
        found.iter().flat_map(|(function, _)| function.ranges.clone()).collect();
    ranges.sort_by_key(|range| range.start);
    let rows = match lines {
        Some(lines) if !found.is_empty() => rows_within(lines, &ranges, wanted)?,
        _ => Vec::new(),
    };
    let finish = |(mut function, inlined): Found| {
        function.set_stretches(&inlined, &rows);
        function
    };
    Ok(found.into_par_iter().map(finish).collect())
}

/// A function or inlined copy whose children are being read.
struct Open {
    depth: isize,
    /// The function's index and the scope's, unless the function is not wanted.
    scope: Option<(usize, usize)>,
}

fn inline_trees<'a>(
    units: &Units<'a>,
    unit: UnitRef<'_, Reader<'a>>,
    wanted: &Wanted<'_>,
) -> gimli::Result<Vec<Found>> {
    let (mut found, mut open) = (Vec::<Found>::new(), Vec::<Open>::new());
    let mut origins: FxHashMap<_, (Name, u32)> = FxHashMap::default();
    let mut raw = unit.entries_raw(None)?;
    let mut entry = DebuggingInformationEntry::null();
    raw.read_entry(&mut entry)?;
    let producer = entry.attr_value(gimli::DW_AT_producer).and_then(|at| unit.attr_string(at).ok());
    let compiler = producer.map_or(Compiler::Unknown, |producer| Compiler::named(producer.slice()));
    let mut ranges = Vec::new();
    while !raw.is_empty() {
        let (depth, offset) = (raw.next_depth(), raw.next_offset());
        let Some(kind) = raw.read_abbreviation()? else { continue };
        while open.pop_if(|open| open.depth >= depth).is_some() {}
        let caller = open.last().and_then(|open| open.scope);
        let is_function = kind.tag() == gimli::DW_TAG_subprogram;
        let is_inlined = kind.tag() == gimli::DW_TAG_inlined_subroutine;
        let has_code = || {
            let mut names = kind.attributes().iter().map(|spec| spec.name());
            names.any(|name| name == gimli::DW_AT_low_pc || name == gimli::DW_AT_ranges)
        };
        let is_of_use =
            is_function || is_inlined && caller.is_some() && open.len() < DEEPEST_INLINING;
        if !is_of_use || !has_code() {
            raw.skip_attributes(kind.attributes())?;
            continue;
        }
        raw.read_attributes(kind.attributes(), &mut entry.attrs)?;
        ranges.clear();
        for range in unit.die_ranges(&entry)? {
            ranges.extend(Some(range?).filter(|range| range.begin < range.end));
        }
        if is_function && !ranges.iter().any(|&range| wanted.touches(range)) {
            open.push(Open { depth, scope: None });
            continue;
        }
        let addresses = ranges.iter().map(|range| ElfAddress(range.begin)..ElfAddress(range.end));
        let here = Entry { units, unit, offset };
        let scope = match caller.filter(|_| is_inlined) {
            Some((index, caller)) => {
                let origin = entry.attr_value(gimli::DW_AT_abstract_origin);
                let origin = origin.and_then(|origin| here.follow(origin)).unwrap_or(here);
                let key = (std::ptr::from_ref(origin.unit.unit), origin.offset);
                let (name, declared) = match origins.get(&key) {
                    Some(known) => known.clone(),
                    None => origins.entry(key).or_insert(origin.origin(compiler)?).clone(),
                };
                let number = |name| entry.attr(name).and_then(|at| at.udata_value()).unwrap_or(0);
                let call = Position {
                    line: number(gimli::DW_AT_call_line) as u32,
                    discriminator: number(gimli::DW_AT_GNU_discriminator) as u32,
                };
                let (function, inlined) = &mut found[index];
                inlined.extend(addresses.map(|range| (range, function.scopes.len())));
                function.scopes.push(Scope { name, declared, caller: Some((caller, call)) });
                (index, function.scopes.len() - 1)
            }
            None => {
                let (name, declared) = here.origin(compiler)?;
                let scopes = vec![Scope { name, declared, caller: None }];
                let ranges = addresses.filter(|range| wanted.is_kept(range.start.0)).collect();
                found.push((
                    Function { ranges, scopes, stretches: Vec::new(), compiler },
                    Vec::new(),
                ));
                (found.len() - 1, 0)
            }
        };
        open.push(Open { depth, scope: Some(scope) });
    }
    Ok(found)
}

/// The rows that overlap the sorted `ranges`, sorted. Of several at one address, the last counts.
fn rows_within(
    lines: IncompleteLineProgram<Reader<'_>>,
    ranges: &[Range<ElfAddress>],
    wanted: &Wanted<'_>,
) -> gimli::Result<Vec<Stretch>> {
    let (mut rows, mut kept) = (lines.rows(), Vec::new());
    let mut previous: Option<(ElfAddress, Position)> = None;
    let mut ahead = ranges;
    while let Some((_, row)) = rows.next_row()? {
        let address = ElfAddress(row.address());
        match previous {
            Some((start, position)) => {
                while ahead.first().is_some_and(|range| range.end <= start) {
                    ahead = &ahead[1..];
                }
                if start < address && ahead.first().is_some_and(|range| range.start < address) {
                    kept.push(Stretch { addresses: start..address, scope: 0, position });
                }
            }
            None if wanted.is_kept(address.0) => {
                ahead = &ranges[ranges.partition_point(|range| range.end <= address)..];
            }
            None => ahead = &[],
        }
        let line = row.line().map_or(0, |line| line.get() as u32);
        let position = Position { line, discriminator: row.discriminator() as u32 };
        previous = (!row.end_sequence()).then_some((address, position));
    }
    kept.sort_by_key(|row| row.addresses.start);
    Ok(kept)
}
