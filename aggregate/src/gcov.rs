//! GCC's AutoFDO profiles, for `-fauto-profile`. Each GCC reads exactly one version.

use std::io::{self, Write};

use crate::lines::{Body, Dialect, LineProfile, Names, Place, Summary};

const MAGIC: u32 = u32::from_be_bytes(*b"gcda");
const SUMMARY: u32 = 0xa800_0000;
const NAMES: u32 = 0xaa00_0000;
const FUNCTIONS: u32 = 0xac00_0000;
const MODULES: u32 = 0xae00_0000;
const CALL_TARGET: u32 = 7;
const NO_FILE: u32 = u32::MAX;

/// The version of the format that a profile is written in.
pub fn version(dialect: Dialect) -> u32 {
    match dialect {
        Dialect::Gcc(..=11) => 1,
        Dialect::Gcc(16..) => 3,
        _ => 2,
    }
}

/// Writes the profile for the GCC that it was made for.
pub fn write(profile: &LineProfile, out: &mut impl Write) -> io::Result<()> {
    let version = version(profile.dialect);
    let mut file = File { bytes: Vec::new(), version, names: &profile.names() };
    file.words([MAGIC, version, 0]);
    if version >= 3 {
        let Summary { figures, cutoffs } = Summary::of(profile);
        file.words([SUMMARY]).counters(figures);
        for cutoff in cutoffs {
            file.words([cutoff.parts_per_million]).counters([cutoff.least_count, cutoff.lines]);
        }
    }
    // GCC skips the sections' lengths.
    file.words([NAMES, 0]);
    if version >= 3 {
        file.words([0]);
    }
    let names = &file.names.sorted;
    file.words([names.len() as u32 + 1]);
    [&b""[..]].iter().chain(names).for_each(|name| file.name(name));
    file.words([FUNCTIONS, 0, profile.functions.len() as u32]);
    for (name, body) in &profile.functions {
        file.counters([body.entries]);
        if version >= 3 {
            let when_first_run = 0;
            file.counters([when_first_run]);
        }
        file.body(name, body);
    }
    file.words([MODULES, 0, 0]);
    out.write_all(&file.bytes)
}

struct File<'a> {
    bytes: Vec<u8>,
    version: u32,
    names: &'a Names<'a>,
}

impl File<'_> {
    fn words<const N: usize>(&mut self, words: [u32; N]) -> &mut Self {
        self.bytes.extend(words.map(u32::to_le_bytes).as_flattened());
        self
    }

    /// GCC's counters are signed.
    fn counters<const N: usize>(&mut self, counters: [u64; N]) {
        self.bytes.extend(counters.map(|n| n.min(i64::MAX as u64).to_le_bytes()).as_flattened());
    }

    fn name(&mut self, name: &[u8]) {
        let unit = if self.version == 1 { 4 } else { 1 };
        let length = name.len() / unit + 1;
        self.words([length as u32]).bytes.extend(name);
        self.bytes.resize(self.bytes.len() + length * unit - name.len(), 0);
        if self.version >= 3 {
            self.words([NO_FILE]);
        }
    }

    /// Name 0 is the empty string.
    fn index(&self, name: &[u8]) -> u32 {
        self.names.index(name) as u32 + 1
    }

    fn body(&mut self, name: &[u8], body: &Body) {
        let word = |place: &Place| u32::from(place.line) << 16 | place.discriminator;
        self.words([self.index(name), body.lines.len() as u32, body.inlined.len() as u32]);
        for (place, line) in &body.lines {
            self.words([word(place), line.calls.len() as u32]).counters([line.count]);
            for (callee, &times) in &line.calls {
                let callee = self.index(callee).into();
                self.words([CALL_TARGET]).counters([callee, times]);
            }
        }
        for ((place, callee), body) in &body.inlined {
            self.words([word(place)]).body(callee, body);
        }
    }
}
