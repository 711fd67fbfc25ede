use std::io::{self, Seek, SeekFrom, Write};

use super::features::AUXTRACE_INDEX;
use super::fields::Put;
use super::{Attr, FILE_HEADER_SIZE, Features, MAGIC, Record, SampleId};

/// Writes a recording in file layout. Until [`finish`](Self::finish), what has been written is a
/// readable, unfinished recording.
pub struct Writer<W> {
    out: W,
    attrs: Vec<Attr>,
    data_start: u64,
    position: u64,
    /// The place and size of each AUXTRACE record; perf finds CoreSight data only through these.
    auxtrace_index: Vec<[u64; 2]>,
    body: Vec<u8>,
}

const ATTR_ENTRY_SIZE: u64 = Attr::SIZE as u64 + 16;

impl<W: Write + Seek> Writer<W> {
    /// Starts a recording of the given events.
    pub fn new(out: W, attrs: Vec<Attr>) -> io::Result<Self> {
        let ids_start = FILE_HEADER_SIZE + ATTR_ENTRY_SIZE * attrs.len() as u64;
        let (mut table, mut ids) = (Vec::new(), Vec::new());
        for attr in &attrs {
            attr.encode(&mut table);
            table.words(&[ids_start + ids.len() as u64, 8 * attr.ids.len() as u64]);
            ids.words(&attr.ids);
        }
        let position = ids_start + ids.len() as u64;
        let mut writer = Self {
            out,
            attrs,
            data_start: position,
            position,
            auxtrace_index: Vec::new(),
            body: Vec::new(),
        };
        writer.write_header([0; 4])?;
        writer.out.write_all(table.bytes(&ids))?;
        Ok(writer)
    }

    fn write_header(&mut self, features: [u64; 4]) -> io::Result<()> {
        let mut header = MAGIC.to_vec();
        header.words(&[FILE_HEADER_SIZE, ATTR_ENTRY_SIZE]);
        header.words(&[FILE_HEADER_SIZE, ATTR_ENTRY_SIZE * self.attrs.len() as u64]);
        header.words(&[self.data_start, self.position - self.data_start, 0, 0]).words(&features);
        self.out.write_all(&header)
    }

    /// Appends a record made by event number `event`.
    pub fn write(&mut self, event: usize, record: &Record<'_>, id: &SampleId) -> io::Result<()> {
        self.body.clear();
        let (kind, misc) = record.encode(id, &self.attrs[event], &mut self.body);
        let size = u16::try_from(8 + self.body.len())
            .map_err(|_| io::Error::other(format!("a {kind} record is longer than 64 KiB")))?;
        self.out.write_all(Vec::new().u32(kind.0).u16(misc).u16(size))?;
        self.out.write_all(&self.body)?;
        if let Record::Auxtrace(trace) = record {
            self.auxtrace_index.push([self.position, size.into()]);
            let padded = trace.data.len().next_multiple_of(8);
            self.out.write_all(trace.data)?;
            self.out.write_all(&[0; 8][..padded - trace.data.len()])?;
            self.position += padded as u64;
        }
        self.position += u64::from(size);
        Ok(())
    }

    /// Writes the feature sections and completes the header.
    pub fn finish(mut self, features: &Features) -> io::Result<W> {
        let mut sections = features.encode();
        if !self.auxtrace_index.is_empty() {
            let mut index = Vec::new();
            index.u64(self.auxtrace_index.len() as u64).words(self.auxtrace_index.as_flattened());
            sections.push((AUXTRACE_INDEX, index));
        }
        let (mut table, mut contents, mut present) = (Vec::new(), Vec::new(), [0; 4]);
        let contents_start = self.position + 16 * sections.len() as u64;
        for (number, content) in &sections {
            present[*number as usize / 64] |= 1 << (number % 64);
            table.words(&[contents_start + contents.len() as u64, content.len() as u64]);
            contents.bytes(content);
        }
        self.out.write_all(table.bytes(&contents))?;
        self.out.seek(SeekFrom::Start(0))?;
        self.write_header(present)?;
        self.out.flush()?;
        Ok(self.out)
    }
}
