//! LLVM's sample profiles, for `-fprofile-sample-use`: the extensible binary format, and text.

use std::cmp::Reverse;
use std::io::{self, Write};

use crate::leb;
use crate::lines::{Body, Dialect, LineProfile, Names, Place, Summary};
use crate::symbols::Name;
use crate::text::{Line, write_name};

const MAGIC: u64 = u64::from_be_bytes(*b"SPROF42\x04");
const VERSION: u64 = 103;

const SUMMARY: u64 = 1;
const NAMES: u64 = 2;
const SYMBOL_LIST: u64 = 3;
const OFFSETS: u64 = 4;
const PROFILES: u64 = 32;

const SUMMARY_IS_FLOW_SENSITIVE: u64 = 4 << 32;
const NAMES_HAVE_UNIQUE_SUFFIXES: u64 = 4 << 32;

/// Writes the extensible binary format.
pub fn write(profile: &LineProfile, out: &mut impl Write) -> io::Result<()> {
    let (Summary { figures, cutoffs }, names) =
        rayon::join(|| Summary::of(profile), || profile.names());
    let [mut summary, mut table, mut offsets, mut profiles, mut cold] = [const { Vec::new() }; 5];
    leb::write(&mut summary, figures);
    leb::write(
        &mut summary,
        cutoffs.iter().flat_map(|c| [c.parts_per_million.into(), c.least_count, c.lines]),
    );
    leb::write(&mut table, [names.sorted.len() as u64]);
    names.sorted.iter().for_each(|name| push_string(&mut table, name));
    leb::write(&mut offsets, [profile.functions.len() as u64]);
    for (name, body) in hottest_first(profile) {
        leb::write(&mut offsets, [names.index(name), profiles.len() as u64]);
        leb::write(&mut profiles, [body.entries]);
        push_body(&mut profiles, &names, name, body);
    }
    profile.never_ran.iter().for_each(|name| push_string(&mut cold, name));

    let is_unique = |name: &&[u8]| name.windows(8).any(|part| part == b".__uniq.");
    let flag = |flag: u64, is_set: bool| if is_set { flag } else { 0 };
    let is_flow_sensitive = profile.dialect == Dialect::FlowSensitiveLlvm;
    let sections = [
        (SUMMARY, flag(SUMMARY_IS_FLOW_SENSITIVE, is_flow_sensitive), summary),
        (NAMES, flag(NAMES_HAVE_UNIQUE_SUFFIXES, names.sorted.iter().any(is_unique)), table),
        (OFFSETS, 0, offsets),
        (PROFILES, 0, profiles),
        (SYMBOL_LIST, 0, cold),
    ];
    let mut header = Vec::new();
    leb::write(&mut header, [MAGIC, VERSION]);
    header.extend((sections.len() as u64).to_le_bytes());
    let mut offset = (header.len() + 32 * sections.len()) as u64;
    for (kind, flags, bytes) in &sections {
        header.extend(
            [*kind, *flags, offset, bytes.len() as u64].map(u64::to_le_bytes).as_flattened(),
        );
        offset += bytes.len() as u64;
    }
    out.write_all(&header)?;
    sections.iter().try_for_each(|(.., bytes)| out.write_all(bytes))
}

fn hottest_first(profile: &LineProfile) -> Vec<(&Name, &Body)> {
    let mut functions: Vec<_> = profile.functions.iter().collect();
    functions.sort_by_key(|(_, body)| Reverse(body.total));
    functions
}

fn push_string(out: &mut Vec<u8>, name: &[u8]) {
    out.extend(name);
    out.push(0);
}

fn push_body(out: &mut Vec<u8>, names: &Names<'_>, name: &[u8], body: &Body) {
    leb::write(out, [names.index(name), body.total, body.lines.len() as u64]);
    for (place, line) in &body.lines {
        leb::write(
            out,
            [place.line.into(), place.discriminator.into(), line.count, line.calls.len() as u64],
        );
        leb::write(
            out,
            line.calls.iter().flat_map(|(callee, &times)| [names.index(callee), times]),
        );
    }
    leb::write(out, [body.inlined.len() as u64]);
    for ((place, callee), body) in &body.inlined {
        leb::write(out, [place.line.into(), place.discriminator.into()]);
        push_body(out, names, callee, body);
    }
}

/// Writes the text format, which has no list of cold functions and no flow-sensitive flag.
pub fn write_text(profile: &LineProfile, out: &mut impl Write) -> io::Result<()> {
    let mut line = Line::default();
    for (name, body) in hottest_first(profile) {
        write_text_name(out, name)?;
        line.text(":").decimal(body.total).text(":").decimal(body.entries).text("\n").write(out)?;
        write_text_body(out, &mut line, body, 1)?;
    }
    Ok(())
}

fn write_text_body(
    out: &mut impl Write,
    line: &mut Line,
    body: &Body,
    depth: usize,
) -> io::Result<()> {
    let begin = |line: &mut Line, place: &Place| {
        (0..depth).for_each(|_| _ = line.text(" "));
        line.decimal(place.line.into());
        if place.discriminator != 0 {
            line.text(".").decimal(place.discriminator.into());
        }
        line.text(": ");
    };
    for (place, counted) in &body.lines {
        begin(line, place);
        line.decimal(counted.count);
        let mut calls: Vec<_> = counted.calls.iter().collect();
        calls.sort_by_key(|&(_, times)| Reverse(times));
        for (callee, &times) in calls {
            line.text(" ").write(out)?;
            write_text_name(out, callee)?;
            line.text(":").decimal(times);
        }
        line.text("\n").write(out)?;
    }
    for ((place, callee), body) in &body.inlined {
        begin(line, place);
        line.write(out)?;
        write_text_name(out, callee)?;
        line.text(":").decimal(body.total).text("\n").write(out)?;
        write_text_body(out, line, body, depth + 1)?;
    }
    Ok(())
}

/// The first character tells LLVM what kind of line it has, and a colon before a digit ends a name.
fn write_text_name(out: &mut impl Write, name: &[u8]) -> io::Result<()> {
    write_name(out, name, |index| match name[index] {
        b' ' | b'#' | b'!' | b'[' | b'0'..=b'9' => index == 0,
        b':' => index == 0 || name.get(index + 1).is_some_and(u8::is_ascii_digit),
        _ => false,
    })
}
