//! The sections after the data that describe the recording as a whole.

use std::ops::Range;

use super::fields::{Fields, Put};
use super::reader::split_record;
use super::{Attr, RawRecord};
use crate::BuildId;

pub(super) const BUILD_IDS: u64 = 2;
pub(super) const ARCH: u64 = 6;
pub(super) const CPU_ID: u64 = 9;
pub(super) const COMMAND_LINE: u64 = 11;
const EVENT_NAMES: u64 = 12;
const PMUS: u64 = 16;
pub(super) const AUXTRACE_INDEX: u64 = 18;
const SIMPLEPERF_INITIAL_RECORDS: u64 = 134;

const MISC_BUILD_ID_SIZE: u16 = 1 << 15;

/// The build id that a path had on the recording machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BuildIdEntry {
    /// The recorded path.
    pub path: Vec<u8>,
    /// Its build id.
    pub id: BuildId,
}

/// The feature sections that decoding uses. A cut-off file has none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Features {
    /// The build ids of mapped files.
    pub build_ids: Vec<BuildIdEntry>,
    /// The machine's architecture, as `uname -m` prints it.
    pub arch: Vec<u8>,
    /// The processor; on x86, `vendor,family,model,stepping`.
    pub cpu_id: Vec<u8>,
    /// The recorder's command line.
    pub command_line: Vec<Vec<u8>>,
    /// What perf calls each event. Only written.
    pub(crate) event_names: Vec<String>,
    /// The type number and name of each PMU in use. Only written.
    pub(crate) pmus: Vec<(u32, String)>,
    /// Where simpleperf keeps the records of what ran before recording began.
    pub(super) initial_records: Range<usize>,
}

impl Features {
    /// Takes in section `number`, which lies at `place` in the file. A damaged one is left out.
    pub(super) fn add(&mut self, number: u64, section: &[u8], place: Range<usize>) {
        let mut f = Fields(section);
        match number {
            BUILD_IDS => {
                let mut offset = 0;
                while let Some(record) = split_record(section, offset) {
                    self.add_build_id(&record);
                    offset = record.end();
                }
            }
            ARCH => self.arch = f.counted_text().unwrap_or_default().to_vec(),
            CPU_ID => self.cpu_id = f.counted_text().unwrap_or_default().to_vec(),
            COMMAND_LINE => {
                let words = (0..f.u32().unwrap_or(0)).map_while(|_| f.counted_text());
                self.command_line = words.map(<[u8]>::to_vec).collect();
            }
            SIMPLEPERF_INITIAL_RECORDS => self.initial_records = place,
            _ => {}
        }
    }

    pub(super) fn add_build_id(&mut self, record: &RawRecord<'_>) {
        let mut f = Fields(record.body);
        let Some(field) = f.u32().and(f.bytes(24)) else { return };
        let length = if record.misc & MISC_BUILD_ID_SIZE != 0 { field[20].min(20) } else { 20 };
        if let Some(id) = BuildId::new(&field[..length.into()]) {
            self.build_ids.push(BuildIdEntry { path: f.text().to_vec(), id });
        }
    }

    /// The sections that have content, in order of their numbers.
    pub(super) fn encode(&self, attrs: &[Attr]) -> Vec<(u64, Vec<u8>)> {
        const MISC_USER: u16 = 2;
        let mut build_ids = Vec::new();
        for BuildIdEntry { path, id } in &self.build_ids {
            let mut body = Vec::new();
            body.id(None).bytes(id.padded()).u32(id.bytes().len() as u32).text(path).u32(0);
            build_ids.u32(0).u16(MISC_USER | MISC_BUILD_ID_SIZE).u16(8 + body.len() as u16);
            build_ids.bytes(&body);
        }
        let mut sections = vec![(BUILD_IDS, build_ids)];
        for (number, text) in [(ARCH, &self.arch), (CPU_ID, &self.cpu_id)] {
            if !text.is_empty() {
                sections.push((number, Vec::new().counted_text(text).clone()));
            }
        }
        if !self.command_line.is_empty() {
            let mut words = Vec::new();
            words.u32(self.command_line.len() as u32);
            self.command_line.iter().fold(&mut words, |out, word| out.counted_text(word));
            sections.push((COMMAND_LINE, words));
        }
        if !self.event_names.is_empty() {
            let mut events = Vec::new();
            events.u32(attrs.len() as u32).u32(Attr::SIZE as u32);
            for (attr, name) in attrs.iter().zip(&self.event_names) {
                attr.encode(&mut events);
                events.u32(attr.ids.len() as u32).counted_text(name.as_bytes()).words(&attr.ids);
            }
            sections.push((EVENT_NAMES, events));
        }
        if !self.pmus.is_empty() {
            let mut pmus = Vec::new();
            pmus.u32(self.pmus.len() as u32);
            for (number, name) in &self.pmus {
                pmus.u32(*number).counted_text(name.as_bytes());
            }
            sections.push((PMUS, pmus));
        }
        sections.retain(|(_, section)| !section.is_empty());
        sections
    }
}
