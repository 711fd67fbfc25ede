//! The records that decoding needs, with their layouts for reading and writing side by side.

use std::io;

use super::fields::{Fields, Put};
use super::{Attr, HardwareId, RawRecord, RecordKind, Sample, SampleId};
use crate::BuildId;

const MISC_KERNEL: u16 = 1;
const MISC_USER: u16 = 2;
const MISC_CPU_MODE: u16 = 7;
/// Data mapping, exec or switch-out, by the record's type.
const MISC_VARIANT: u16 = 1 << 13;
const MISC_MMAP_BUILD_ID: u16 = 1 << 14;
const PROT_READ: u32 = 1;
const PROT_EXEC: u32 = 4;
const MAP_PRIVATE: u32 = 2;

/// Bits of [`Aux::flags`].
pub mod aux_flag {
    /// The ring was full, so trace is missing.
    pub const TRUNCATED: u64 = 1;
    /// Snapshot mode: the offset is the end of the data, not its start.
    pub const OVERWRITE: u64 = 2;
    /// The trace has holes.
    pub const PARTIAL: u64 = 4;
    /// A TRBE buffer wrapped, and a little trace may be missing.
    pub const COLLISION: u64 = 8;
    /// CoreSight trace from one source, without frames.
    pub const RAW: u64 = 0x100;
}

/// A parsed record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are those of the kernel's records")]
pub enum Record<'a> {
    /// MMAP or MMAP2.
    Mmap(Mmap<'a>),
    /// A thread has a new name; with `exec`, its process has a new program.
    Comm { pid: u32, tid: u32, name: &'a [u8], exec: bool },
    /// A new thread or process.
    Fork(Task),
    /// A thread ended.
    Exit(Task),
    /// The kernel dropped `count` records.
    Lost { count: u64 },
    /// A sample.
    Sample(Sample<'a>),
    /// A thread came on or went off a CPU. CPU-wide records name the `other` thread's pid and tid.
    Switch { out: bool, other: Option<(u32, u32)> },
    /// A stretch of trace was written to an AUX ring.
    Aux(Aux),
    /// Tracing began while this thread ran.
    ItraceStart { pid: u32, tid: u32 },
    /// The CoreSight trace ID of the record's CPU.
    HardwareId(HardwareId),
    /// How the trace unit was set up; see [`CsEtmInfo`](super::CsEtmInfo) and
    /// [`IntelPtInfo`](super::IntelPtInfo).
    AuxtraceInfo { kind: u32, words: &'a [u8] },
    /// Trace bytes.
    Auxtrace(Auxtrace<'a>),
    /// How hardware time becomes the recording's time.
    TimeConversion(TimeConversion),
    /// A record without fields, or one that decoding does not need.
    Other(RecordKind),
}

/// A file or anonymous memory, mapped into a process or the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mmap<'a> {
    /// The process, or `None` for the kernel.
    pub pid: Option<u32>,
    /// The thread that mapped it.
    pub tid: u32,
    /// The first run-time address.
    pub start: u64,
    /// Its length, which may exceed the file's.
    pub length: u64,
    /// The file offset that lies at `start`.
    pub offset: u64,
    /// Whether code can run there.
    pub executable: bool,
    /// Present with `perf record --buildid-mmap`.
    pub build_id: Option<BuildId>,
    /// The path on the recording machine.
    pub path: &'a [u8],
}

/// A thread and the thread that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Task {
    pub pid: u32,
    pub parent_pid: u32,
    pub tid: u32,
    pub parent_tid: u32,
}

/// The place of one stretch of trace in its ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aux {
    /// Bytes written to the ring before it.
    pub offset: u64,
    /// Its length, often 0.
    pub size: u64,
    /// The [`aux_flag`]s.
    pub flags: u64,
}

/// What one drain of an AUX ring returned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Auxtrace<'a> {
    /// Bytes written to the ring before it.
    pub offset: u64,
    /// The hardware time of the drain.
    pub reference: u64,
    /// Which ring.
    pub index: u32,
    /// The ring's thread.
    pub tid: Option<u32>,
    /// The ring's CPU, or `None` in a per-thread recording.
    pub cpu: Option<u32>,
    /// The trace, padded with zeros to a multiple of eight bytes.
    pub data: &'a [u8],
}

impl std::fmt::Debug for Auxtrace<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { offset, index, tid, cpu, data, .. } = self;
        write!(f, "{} bytes at {offset} of ring {index}, {tid:?}, {cpu:?}", data.len())
    }
}

/// Turns a hardware counter into nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are those of `perf_event_mmap_page`")]
pub struct TimeConversion {
    pub shift: u64,
    pub mult: u64,
    pub zero: u64,
}

impl TimeConversion {
    /// The recording's time at counter value `ticks`. Real zeros lie near 2^64, so the sum wraps.
    pub fn nanoseconds(&self, ticks: u64) -> u64 {
        let scaled = (u128::from(ticks) * u128::from(self.mult)) >> (self.shift % 64);
        self.zero.wrapping_add(scaled as u64)
    }
}

impl<'a> Record<'a> {
    pub(crate) fn parse(raw: &RawRecord<'a>, attr: &Attr) -> Option<(Self, SampleId)> {
        if raw.kind == RecordKind::SAMPLE {
            return Sample::parse(raw.body, raw.misc & MISC_CPU_MODE == MISC_KERNEL, attr)
                .map(|(sample, id)| (Self::Sample(sample), id));
        }
        let (body, id) = if raw.kind.has_sample_id() {
            SampleId::split_off(raw.body, attr)?
        } else {
            (raw.body, SampleId::default())
        };
        let mut f = Fields(body);
        let variant = raw.misc & MISC_VARIANT != 0;
        let record = match raw.kind {
            RecordKind::MMAP | RecordKind::MMAP2 => Self::Mmap(Mmap::parse(raw, f)?),
            RecordKind::COMM => {
                Self::Comm { pid: f.u32()?, tid: f.u32()?, name: f.text(), exec: variant }
            }
            RecordKind::FORK => Self::Fork(Task::parse(f)?),
            RecordKind::EXIT => Self::Exit(Task::parse(f)?),
            RecordKind::LOST => Self::Lost { count: f.u64().and(f.u64())? },
            RecordKind::SWITCH => Self::Switch { out: variant, other: None },
            RecordKind::SWITCH_CPU_WIDE => {
                Self::Switch { out: variant, other: Some((f.u32()?, f.u32()?)) }
            }
            RecordKind::AUX => Self::Aux(Aux { offset: f.u64()?, size: f.u64()?, flags: f.u64()? }),
            RecordKind::ITRACE_START => Self::ItraceStart { pid: f.u32()?, tid: f.u32()? },
            RecordKind::AUX_OUTPUT_HW_ID => Self::HardwareId(HardwareId(f.u64()?)),
            RecordKind::AUXTRACE_INFO => Self::AuxtraceInfo { kind: f.u64()? as u32, words: f.0 },
            RecordKind::AUXTRACE => Self::Auxtrace(Auxtrace {
                offset: f.u64().and(f.u64())?,
                reference: f.u64()?,
                index: f.u32()?,
                tid: f.id()?,
                cpu: f.id()?,
                data: raw.payload,
            }),
            RecordKind::TIME_CONV => Self::TimeConversion(TimeConversion {
                shift: f.u64()?,
                mult: f.u64()?,
                zero: f.u64()?,
            }),
            other => Self::Other(other),
        };
        Some((record, id))
    }

    /// Appends the record's header and body. Trace data, which follows them, is left out.
    pub(crate) fn encode(&self, id: &SampleId, attr: &Attr, out: &mut Vec<u8>) -> io::Result<()> {
        let start = out.len();
        let (kind, misc) = self.encode_body(id, attr, out.u64(0));
        let Ok(size) = u16::try_from(out.len() - start) else {
            out.truncate(start);
            return Err(io::Error::other(format!("a {kind} record is longer than 64 KiB")));
        };
        out[start..start + 8].copy_from_slice(&kind.header(misc, size));
        Ok(())
    }

    /// Appends the record's body, and returns the type and `misc` field for its header.
    fn encode_body(&self, id: &SampleId, attr: &Attr, out: &mut Vec<u8>) -> (RecordKind, u16) {
        let variant = |set: bool| if set { MISC_VARIANT } else { 0 };
        let time = id.time.unwrap_or(0);
        let (kind, misc, out) = match *self {
            Self::Mmap(mmap) => (RecordKind::MMAP2, mmap.misc(), mmap.encode(out)),
            Self::Comm { pid, tid, name, exec } => {
                (RecordKind::COMM, variant(exec), out.u32(pid).u32(tid).text(name))
            }
            Self::Fork(task) => (RecordKind::FORK, 0, task.encode(out).u64(time)),
            Self::Exit(task) => (RecordKind::EXIT, 0, task.encode(out).u64(time)),
            Self::Lost { count } => (RecordKind::LOST, 0, out.words(&[0, count])),
            Self::Sample(sample) => {
                sample.encode(id, attr, out);
                (RecordKind::SAMPLE, if sample.in_kernel { MISC_KERNEL } else { MISC_USER }, out)
            }
            Self::Switch { out: leaves, other: None } => (RecordKind::SWITCH, variant(leaves), out),
            Self::Switch { out: leaves, other: Some((pid, tid)) } => {
                (RecordKind::SWITCH_CPU_WIDE, variant(leaves), out.u32(pid).u32(tid))
            }
            Self::Aux(aux) => (RecordKind::AUX, 0, out.words(&[aux.offset, aux.size, aux.flags])),
            Self::ItraceStart { pid, tid } => (RecordKind::ITRACE_START, 0, out.u32(pid).u32(tid)),
            Self::HardwareId(id) => (RecordKind::AUX_OUTPUT_HW_ID, 0, out.u64(id.0)),
            Self::AuxtraceInfo { kind, words } => {
                (RecordKind::AUXTRACE_INFO, 0, out.u64(kind.into()).bytes(words))
            }
            Self::Auxtrace(trace) => {
                let padded = trace.data.len().next_multiple_of(8) as u64;
                out.words(&[padded, trace.offset, trace.reference]);
                (RecordKind::AUXTRACE, 0, out.u32(trace.index).id(trace.tid).id(trace.cpu).u32(0))
            }
            Self::TimeConversion(TimeConversion { shift, mult, zero }) => {
                (RecordKind::TIME_CONV, 0, out.words(&[shift, mult, zero]))
            }
            Self::Other(kind) => (kind, 0, out),
        };
        if kind.has_sample_id() {
            id.encode_trailer(attr, out);
        }
        (kind, misc)
    }
}

impl<'a> Mmap<'a> {
    fn parse(raw: &RawRecord<'a>, mut f: Fields<'a>) -> Option<Self> {
        let in_kernel = raw.misc & MISC_CPU_MODE == MISC_KERNEL;
        let (pid, tid) = (f.id()?.filter(|_| !in_kernel), f.u32()?);
        let (start, length, offset) = (f.u64()?, f.u64()?, f.u64()?);
        let (mut build_id, mut protection) = (None, 0);
        if raw.kind == RecordKind::MMAP2 {
            let identity = f.bytes(24)?;
            if raw.misc & MISC_MMAP_BUILD_ID != 0 {
                build_id = BuildId::new(&identity[4..4 + usize::from(identity[0]).min(20)]);
            }
            (protection, _) = (f.u32()?, f.u32()?);
        }
        // The protection is zero in old files and in synthesised kernel maps.
        let executable =
            raw.misc & MISC_VARIANT == 0 && (protection == 0 || protection & PROT_EXEC != 0);
        Some(Self { pid, tid, start, length, offset, executable, build_id, path: f.text() })
    }

    fn misc(&self) -> u16 {
        let mode = if self.pid.is_some() { MISC_USER } else { MISC_KERNEL };
        let data = if self.executable { 0 } else { MISC_VARIANT };
        mode | data | self.build_id.map_or(0, |_| MISC_MMAP_BUILD_ID)
    }

    fn encode<'o>(&self, out: &'o mut Vec<u8>) -> &'o mut Vec<u8> {
        out.id(self.pid).u32(self.tid).words(&[self.start, self.length, self.offset]);
        match self.build_id {
            Some(id) => out.u32(id.bytes().len() as u32).bytes(id.padded()),
            None => out.words(&[0; 3]),
        };
        let protection = if self.executable { PROT_READ | PROT_EXEC } else { PROT_READ };
        out.u32(protection).u32(MAP_PRIVATE).text(self.path)
    }
}

impl Task {
    fn parse(mut f: Fields<'_>) -> Option<Self> {
        Some(Self { pid: f.u32()?, parent_pid: f.u32()?, tid: f.u32()?, parent_tid: f.u32()? })
    }

    fn encode<'o>(&self, out: &'o mut Vec<u8>) -> &'o mut Vec<u8> {
        out.u32(self.pid).u32(self.parent_pid).u32(self.tid).u32(self.parent_tid)
    }
}
