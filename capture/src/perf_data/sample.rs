//! The parts of records whose layout depends on the event's attributes.

use super::attr::{Attr, sample_field::*};
use super::fields::{Fields, Put};

/// Where and when a kernel record was made, as far as the event asked to know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SampleId {
    /// The running process.
    pub pid: Option<u32>,
    /// The running thread.
    pub tid: Option<u32>,
    /// Nanoseconds on the recording's clock.
    pub time: Option<u64>,
    /// The CPU.
    pub cpu: Option<u32>,
}

/// A SAMPLE record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sample<'a> {
    /// The sampled address.
    pub ip: Option<u64>,
    /// Whether the kernel was running.
    pub in_kernel: bool,
    /// The call chain: a word for each frame, innermost first, among `PERF_CONTEXT_*` markers.
    pub call_chain: &'a [u8],
    /// The branch stack: three words for each branch, newest first.
    pub branch_stack: &'a [u8],
    /// The last stretch of hardware trace, with `perf record --aux-sample`.
    pub aux: &'a [u8],
}

/// Reads the fields that a layout has, and passes over the others.
struct Layout<'a> {
    present: u64,
    fields: Fields<'a>,
}

impl<'a> Layout<'a> {
    fn has(&self, field: u64) -> bool {
        self.present & field != 0
    }

    fn word(&mut self, field: u64) -> Option<Option<u64>> {
        if self.has(field) { self.fields.u64().map(Some) } else { Some(None) }
    }

    fn skip(&mut self, one_word_fields: u64) -> Option<()> {
        self.fields.words((self.present & one_word_fields).count_ones().into()).map(drop)
    }

    fn sample_id(&mut self) -> Option<SampleId> {
        let mut id = SampleId::default();
        if self.has(TID) {
            (id.pid, id.tid) = (self.fields.id()?, self.fields.id()?);
        }
        id.time = self.word(TIME)?;
        self.skip(ADDR | ID | STREAM_ID)?;
        if self.has(CPU) {
            (id.cpu, _) = (self.fields.id()?, self.fields.u32()?);
        }
        Some(id)
    }

    fn skip_counters(&mut self, read_format: u64) -> Option<()> {
        const TIMES: u64 = 0b00011;
        const GROUP: u64 = 0b01000;
        const ID_AND_LOST: u64 = 0b10100;
        let members = if read_format & GROUP != 0 { self.fields.u64()? } else { 1 };
        self.fields.words((read_format & TIMES).count_ones().into())?;
        let words_each = 1 + u64::from((read_format & ID_AND_LOST).count_ones());
        self.fields.words(members.checked_mul(words_each)?).map(drop)
    }

    fn branches(&mut self, branch_sample_type: u64) -> Option<&'a [u8]> {
        const HW_INDEX: u64 = 1 << 17;
        const COUNTERS: u64 = 1 << 19;
        let count = self.fields.u64()?;
        self.fields.words((branch_sample_type & HW_INDEX != 0).into())?;
        let branches = self.fields.words(count.checked_mul(3)?)?;
        self.fields.words(if branch_sample_type & COUNTERS != 0 { count } else { 0 })?;
        Some(branches)
    }

    fn skip_registers(&mut self, field: u64, mask: u64) -> Option<()> {
        if self.word(field)?.is_some_and(|abi| abi != 0) {
            self.fields.words(mask.count_ones().into())?;
        }
        Some(())
    }
}

impl SampleId {
    /// Splits a record's body into its own fields and its trailer.
    pub(super) fn split_off<'a>(body: &'a [u8], attr: &Attr) -> Option<(&'a [u8], Self)> {
        let present = attr.trailer_fields();
        let (own, trailer) =
            body.split_at(body.len().checked_sub(8 * present.count_ones() as usize)?);
        Some((own, Layout { present, fields: Fields(trailer) }.sample_id()?))
    }

    pub(super) fn encode_trailer(&self, attr: &Attr, out: &mut Vec<u8>) {
        let present = attr.trailer_fields();
        self.encode(present, attr, out);
        put_event_id(present & IDENTIFIER, attr, out);
    }

    fn encode(&self, present: u64, attr: &Attr, out: &mut Vec<u8>) {
        if present & TID != 0 {
            out.id(self.pid).id(self.tid);
        }
        if present & TIME != 0 {
            out.u64(self.time.unwrap_or(0));
        }
        put_event_id(present & (ID | STREAM_ID), attr, out);
        if present & CPU != 0 {
            out.id(self.cpu).u32(0);
        }
    }
}

fn put_event_id(fields: u64, attr: &Attr, out: &mut Vec<u8>) {
    for _ in 0..fields.count_ones() {
        out.u64(attr.ids.first().copied().unwrap_or(0));
    }
}

impl<'a> Sample<'a> {
    pub(super) fn parse(body: &'a [u8], in_kernel: bool, attr: &Attr) -> Option<(Self, SampleId)> {
        let mut layout = Layout { present: attr.sample_type, fields: Fields(body) };
        layout.skip(IDENTIFIER)?;
        let ip = layout.word(IP)?;
        let id = layout.sample_id()?;
        layout.skip(PERIOD)?;
        if layout.has(READ) {
            layout.skip_counters(attr.read_format)?;
        }
        let depth = layout.word(CALLCHAIN)?.unwrap_or(0);
        let call_chain = layout.fields.words(depth)?;
        if layout.has(RAW) {
            let size = layout.fields.u32()?;
            layout.fields.bytes(size.into())?;
        }
        let branch_stack =
            if layout.has(BRANCH_STACK) { layout.branches(attr.branch_sample_type)? } else { &[] };
        layout.skip_registers(REGS_USER, attr.sample_regs_user)?;
        if let Some(size @ 1..) = layout.word(STACK_USER)? {
            layout.fields.bytes(size.checked_add(8)?)?;
        }
        layout.word(WEIGHT | WEIGHT_STRUCT)?;
        layout.skip(DATA_SRC | TRANSACTION)?;
        layout.skip_registers(REGS_INTR, attr.sample_regs_intr)?;
        layout.skip(PHYS_ADDR | CGROUP | DATA_PAGE_SIZE | CODE_PAGE_SIZE)?;
        let aux_size = layout.word(AUX)?.unwrap_or(0);
        let aux = layout.fields.bytes(aux_size)?;
        Some((Self { ip, in_kernel, call_chain, branch_stack, aux }, id))
    }

    /// The addresses in the call chain, innermost first.
    pub fn frames(&self) -> impl Iterator<Item = u64> + 'a {
        const FIRST_MARKER: u64 = -4095_i64 as u64;
        let words = self.call_chain.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        words.filter(|&word| word < FIRST_MARKER)
    }

    /// The source and target of each branch in the stack, newest first.
    pub fn branches(&self) -> impl Iterator<Item = (u64, u64)> + 'a {
        let entries = self.branch_stack.as_chunks::<8>().0.as_chunks::<3>().0;
        entries.iter().map(|&[from, to, _]| (u64::from_le_bytes(from), u64::from_le_bytes(to)))
    }

    /// Writes the fields that this type holds; `attr` must ask for no others.
    pub(super) fn encode(&self, id: &SampleId, attr: &Attr, out: &mut Vec<u8>) {
        put_event_id(attr.sample_type & IDENTIFIER, attr, out);
        if attr.sample_type & IP != 0 {
            out.u64(self.ip.unwrap_or(0));
        }
        id.encode(attr.sample_type, attr, out);
        if attr.sample_type & CALLCHAIN != 0 {
            out.u64(self.call_chain.len() as u64 / 8).bytes(self.call_chain);
        }
        if attr.sample_type & BRANCH_STACK != 0 {
            out.u64(self.branches().count() as u64).bytes(self.branch_stack);
        }
        if attr.sample_type & AUX != 0 {
            let padded = self.aux.len().next_multiple_of(8);
            out.u64(padded as u64).bytes(self.aux).bytes(&[0; 8][..padded - self.aux.len()]);
        }
    }
}
