use std::io::{self, Seek, SeekFrom, Write};

use super::features::AUXTRACE_INDEX;
use super::fields::Put;
use super::{Attr, FILE_HEADER_SIZE, Features, MAGIC, RawRecord, Record, SampleId, VDSO_MARK};

/// Writes a recording in file layout. Until [`finish`](Self::finish), what has been written is a
/// readable, unfinished recording.
pub struct Writer<W> {
    out: W,
    attrs: Vec<Attr>,
    attrs_start: u64,
    /// Whether `attrs` has ids that the table in the file lacks.
    has_new_ids: bool,
    data_start: u64,
    position: u64,
    /// The place and size of each AUXTRACE record; perf finds CoreSight data only through these.
    auxtrace_index: Vec<[u64; 2]>,
    encoded: Vec<u8>,
}

const ATTR_ENTRY_SIZE: u64 = Attr::SIZE as u64 + 16;

/// The events and then their ids, as they are laid out from file offset `start`.
fn attr_table(attrs: &[Attr], start: u64) -> Vec<u8> {
    let ids_start = start + ATTR_ENTRY_SIZE * attrs.len() as u64;
    let (mut table, mut ids) = (Vec::new(), Vec::new());
    for attr in attrs {
        attr.encode(&mut table);
        table.words(&[ids_start + ids.len() as u64, 8 * attr.ids.len() as u64]);
        ids.words(&attr.ids);
    }
    [table, ids].concat()
}

impl<W: Write + Seek> Writer<W> {
    /// Starts a recording of the given events.
    pub fn new(out: W, attrs: Vec<Attr>) -> io::Result<Self> {
        Self::with_vdso(out, attrs, &[])
    }

    /// Starts a recording that carries the image of its machine's vDSO.
    pub fn with_vdso(out: W, attrs: Vec<Attr>, vdso: &[u8]) -> io::Result<Self> {
        let mut preamble = attr_table(&attrs, FILE_HEADER_SIZE);
        if !vdso.is_empty() {
            preamble.resize(preamble.len() + vdso.len().next_multiple_of(8) - vdso.len(), 0);
            preamble.bytes(vdso).u64(vdso.len() as u64).bytes(VDSO_MARK);
        }
        let position = FILE_HEADER_SIZE + preamble.len() as u64;
        let mut writer = Self {
            out,
            attrs,
            attrs_start: FILE_HEADER_SIZE,
            has_new_ids: false,
            data_start: position,
            position,
            auxtrace_index: Vec::new(),
            encoded: Vec::new(),
        };
        writer.write_header([0; 4])?;
        writer.out.write_all(&preamble)?;
        Ok(writer)
    }

    fn write_header(&mut self, features: [u64; 4]) -> io::Result<()> {
        let mut header = MAGIC.to_vec();
        header.words(&[FILE_HEADER_SIZE, ATTR_ENTRY_SIZE]);
        header.words(&[self.attrs_start, ATTR_ENTRY_SIZE * self.attrs.len() as u64]);
        header.words(&[self.data_start, self.position - self.data_start, 0, 0]).words(&features);
        self.out.seek(SeekFrom::Start(0))?;
        self.out.write_all(&header)
    }

    /// Appends a record made by event number `event`.
    pub fn write(&mut self, event: usize, record: &Record<'_>, id: &SampleId) -> io::Result<()> {
        self.encoded.clear();
        record.encode(id, &self.attrs[event], &mut self.encoded)?;
        self.out.write_all(&self.encoded)?;
        let size = self.encoded.len() as u64;
        if let Record::Auxtrace(trace) = record {
            self.auxtrace_index.push([self.position, size]);
            let padded = trace.data.len().next_multiple_of(8);
            self.out.write_all(trace.data)?;
            self.out.write_all(&[0; 8][..padded - trace.data.len()])?;
            self.position += padded as u64;
        }
        self.position += size;
        Ok(())
    }

    /// Appends a record without a payload just as the kernel wrote it.
    pub fn copy(&mut self, raw: &RawRecord<'_>) -> io::Result<()> {
        let size = u16::try_from(8 + raw.body.len()).map_err(io::Error::other)?;
        self.out.write_all(&raw.kind.header(raw.misc, size))?;
        self.out.write_all(raw.body)?;
        self.position += u64::from(size);
        Ok(())
    }

    /// Replaces the ids of event number `event`, for descriptors that were opened later.
    pub fn set_ids(&mut self, event: usize, ids: &[u64]) {
        self.has_new_ids |= self.attrs[event].ids != ids;
        self.attrs[event].ids = ids.to_vec();
    }

    /// Hands all that has been written to the system.
    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    /// Writes the feature sections and completes the header.
    pub fn finish(mut self, features: &Features) -> io::Result<W> {
        let mut sections = features.encode(&self.attrs);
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
        // The data's size comes first, so that sections cut off by a full disk are not taken for it.
        self.write_header([0; 4])?;
        if self.has_new_ids {
            self.attrs_start = contents_start + contents.len() as u64;
            contents.bytes(&attr_table(&self.attrs, self.attrs_start));
        }
        self.out.seek(SeekFrom::Start(self.position))?;
        self.out.write_all(table.bytes(&contents))?;
        self.write_header(present)?;
        self.out.flush()?;
        Ok(self.out)
    }
}
