use std::collections::HashMap;
use std::ops::Range;

use super::fields::Fields;
use super::{Attr, Error, Features, Record, RecordKind, SampleId, sample_field};
use super::{FILE_HEADER_SIZE, MAGIC, PIPE_HEADER_SIZE, VDSO_MARK};
use crate::FileBytes;

const RECORD_HEADER_SIZE: usize = 8;
/// How much of the file a pass over its records keeps resident.
const RELEASE_STRIDE: usize = 8 << 20;

/// A recording, in file or pipe layout.
#[derive(Clone)]
pub struct PerfData {
    bytes: FileBytes,
    data: Range<usize>,
    attrs: Vec<Attr>,
    attr_of_id: HashMap<u64, usize>,
    features: Features,
    unfinished: bool,
    vdso: Option<Range<usize>>,
}

/// A record whose header has been read.
#[derive(Clone, Copy, Debug)]
pub struct RawRecord<'a> {
    /// Its type.
    pub kind: RecordKind,
    /// Flags, whose meaning depends on the type.
    pub misc: u16,
    /// Where its header lies in the file.
    pub offset: usize,
    /// What follows the header, up to the size that the header gives.
    pub body: &'a [u8],
    /// The trace or tracing data after the body, as far as the file holds it.
    pub payload: &'a [u8],
}

impl RawRecord<'_> {
    /// The file offset after the record and its payload.
    pub fn end(&self) -> usize {
        self.offset + RECORD_HEADER_SIZE + self.body.len() + self.payload.len()
    }
}

/// Reads the record at `offset`, unless it is cut off or its size is impossible.
pub(crate) fn split_record(bytes: &[u8], offset: usize) -> Option<RawRecord<'_>> {
    let mut f = Fields(bytes.get(offset..)?);
    let (kind, misc, size) = (RecordKind(f.u32()?), f.u16()?, u64::from(f.u16()?));
    let size = if kind.has_wide_size() { size | u64::from(misc) << 16 } else { size };
    let body = f.bytes(size.checked_sub(RECORD_HEADER_SIZE as u64)?)?;
    let payload_size = match kind {
        RecordKind::AUXTRACE => Fields(body).u64()?,
        RecordKind::TRACING_DATA => Fields(body).u32()?.into(),
        _ => 0,
    };
    Some(RawRecord { kind, misc, offset, body, payload: f.bytes(payload_size).unwrap_or(f.0) })
}

/// Reads an (offset, size) pair. The range may lie outside the file.
fn section(f: &mut Fields<'_>) -> Option<Range<usize>> {
    let (offset, size) = (usize::try_from(f.u64()?).ok()?, usize::try_from(f.u64()?).ok()?);
    Some(offset..offset.saturating_add(size))
}

fn vdso_at_end(preamble: &[u8]) -> Option<Range<usize>> {
    let (before, &length) = preamble.strip_suffix(VDSO_MARK)?.split_last_chunk()?;
    Some(before.len().checked_sub(usize::try_from(u64::from_le_bytes(length)).ok()?)?..before.len())
}

impl PerfData {
    /// Reads the header, the events and the feature sections.
    pub fn parse(bytes: FileBytes) -> Result<Self, Error> {
        let mut f = Fields(&bytes);
        match f.bytes(8) {
            Some(magic) if magic == MAGIC => {}
            Some(magic) if magic.iter().rev().eq(MAGIC) => return Err(Error::BigEndian),
            _ => return Err(Error::NotPerfData),
        }
        let mut file = Self {
            bytes: bytes.clone(),
            data: PIPE_HEADER_SIZE as usize..bytes.len(),
            attrs: Vec::new(),
            attr_of_id: HashMap::new(),
            features: Features::default(),
            unfinished: false,
            vdso: None,
        };
        match f.u64() {
            Some(PIPE_HEADER_SIZE) => file.read_pipe_header(),
            Some(FILE_HEADER_SIZE..) => file.read_file_header(f),
            _ => None,
        }
        .ok_or(Error::Damaged("header"))?;
        for (index, attr) in file.attrs.iter().enumerate() {
            file.attr_of_id.extend(attr.ids.iter().map(|&id| (id, index)));
        }
        Ok(file)
    }

    fn read_file_header(&mut self, mut f: Fields<'_>) -> Option<()> {
        let bytes = &*self.bytes;
        let entry_size = usize::try_from(f.u64()?).ok().filter(|&size| size > 16)?;
        let (attrs, data, _event_types) = (section(&mut f)?, section(&mut f)?, f.words(2)?);
        let present = f.words(4)?;
        // Id tables may overlap in a damaged file; this keeps their total within its size.
        let mut id_budget = bytes.len();
        for entry in bytes.get(attrs)?.chunks_exact(entry_size) {
            let (attr, ids) = entry.split_at(entry_size - 16);
            let ids = bytes.get(section(&mut Fields(ids))?)?;
            id_budget = id_budget.checked_sub(ids.len())?;
            self.attrs.push(Attr::parse(attr, ids)?);
        }
        self.vdso = bytes.get(..data.start).and_then(vdso_at_end);
        // A recorder that was killed never wrote the size of its data, nor the features.
        if data.is_empty() || data.end > bytes.len() {
            self.data = data.start.min(bytes.len())..bytes.len();
            self.unfinished = true;
            return Some(());
        }
        let mut table = Fields(&bytes[data.end..]);
        for number in (0..256).filter(|bit| present[bit / 8] >> (bit % 8) & 1 != 0) {
            match section(&mut table).and_then(|place| Some((bytes.get(place.clone())?, place))) {
                Some((content, place)) => self.features.add(number as u64, content, place),
                None => self.unfinished = true,
            }
        }
        self.data = data;
        Some(())
    }

    /// A pipe has its events and features among the records.
    fn read_pipe_header(&mut self) -> Option<()> {
        for record in Records::new(&self.bytes, 0..0, self.data.clone()) {
            let mut f = Fields(record.body);
            match record.kind {
                RecordKind::ATTR => {
                    let size = f.u32().and(f.u32())?;
                    let (attr, ids) = record.body.split_at_checked(size as usize)?;
                    self.attrs.push(Attr::parse(attr, ids)?);
                }
                RecordKind::FEATURE => self.features.add(f.u64()?, f.0, 0..0),
                RecordKind::BUILD_ID => self.features.add_build_id(&record),
                _ => {}
            }
        }
        Some(())
    }

    /// The whole file.
    pub fn bytes(&self) -> &FileBytes {
        &self.bytes
    }

    /// The recorded events.
    pub fn attrs(&self) -> &[Attr] {
        &self.attrs
    }

    /// The feature sections.
    pub fn features(&self) -> &Features {
        &self.features
    }

    /// The recording machine's vDSO, which `etmtrace record` saves.
    pub fn vdso(&self) -> Option<&[u8]> {
        self.bytes.get(self.vdso.clone()?)
    }

    /// Whether the file is shorter than its header says, or the recorder never closed it.
    pub fn is_unfinished(&self) -> bool {
        self.unfinished
    }

    /// The records in file order, up to the first one that cannot be delimited.
    pub fn records(&self) -> Records<'_> {
        Records::new(&self.bytes, self.features.initial_records.clone(), self.data.clone())
    }

    /// The record whose [`offset`](RawRecord::offset) this is.
    pub fn record_at(&self, offset: usize) -> Option<RawRecord<'_>> {
        split_record(&self.bytes, offset)
    }

    /// Parses a record's fields, or gives `None` if it is too short for them.
    pub fn parse_record<'a>(&self, raw: &RawRecord<'a>) -> Option<(Record<'a>, SampleId)> {
        Record::parse(raw, self.attrs.get(self.event_of(raw)).unwrap_or(&Attr::default()))
    }

    /// The index in [`attrs`](Self::attrs) of the event that made a record. Events with different
    /// layouts must carry an IDENTIFIER.
    pub fn event_of(&self, raw: &RawRecord<'_>) -> usize {
        use sample_field::{ADDR, ID, IDENTIFIER, IP, TID, TIME};
        let layout = self
            .attrs
            .first()
            .filter(|_| self.attrs.len() > 1)
            .map_or(0, |first| first.sample_type);
        let words = raw.body.as_chunks().0;
        let id = match (raw.kind, layout & IDENTIFIER != 0) {
            (RecordKind::SAMPLE, true) => words.first(),
            (RecordKind::SAMPLE, false) if layout & ID != 0 => {
                words.get((layout & (IP | TID | TIME | ADDR)).count_ones() as usize)
            }
            (_, true) => words.last(),
            _ => None,
        };
        id.and_then(|&id| self.attr_of_id.get(&u64::from_le_bytes(id))).copied().unwrap_or(0)
    }
}

/// The iterator of [`PerfData::records`].
pub struct Records<'a> {
    file: &'a FileBytes,
    initial: Range<usize>,
    data: Range<usize>,
    released: usize,
}

impl<'a> Records<'a> {
    fn new(file: &'a FileBytes, initial: Range<usize>, data: Range<usize>) -> Self {
        Self { file, initial, released: data.start, data }
    }

    /// Once the iterator has ended: the part of the data that is not a record.
    pub fn unread(&self) -> Range<usize> {
        self.data.clone()
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = RawRecord<'a>;

    fn next(&mut self) -> Option<RawRecord<'a>> {
        if self.data.start - self.released >= RELEASE_STRIDE {
            self.file.release(self.released..self.data.start);
            self.released = self.data.start;
        }
        let file: &'a [u8] = self.file;
        [&mut self.initial, &mut self.data].into_iter().find_map(|rest| {
            let record = split_record(&file[..rest.end], rest.start)?;
            rest.start = record.end();
            Some(record)
        })
    }
}
