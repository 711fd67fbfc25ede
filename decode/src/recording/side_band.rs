//! Reads a perf.data's records: address spaces from the side-band, and an index of the trace.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};

use etmtrace_capture::perf_data::{
    Attr, Auxtrace, Mmap, PerfData, Record, RecordKind, SampleId, sample_field,
};
use etmtrace_capture::{BuildId, FileBytes};
use indexmap::IndexSet;

use super::{Error, Protocol, Recording};
use crate::image::Origin;
use crate::space::{Mapping, Moment, SpacesBuilder};
use crate::{Binary, BinaryId, Cause, Losses};

const VDSO: &[u8] = b"[vdso]";

/// Trace bytes in the file: an AUXTRACE record, or the trace within a sample.
pub(super) struct Buffer {
    pub span: Range<usize>,
    /// Bytes written to its ring before it.
    pub offset: u64,
    pub reference: u64,
    pub ring: Ring,
    /// The thread that was traced, if there was just one.
    pub tid: Option<u32>,
    pub is_sample: bool,
}

/// Whom an AUX ring belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Ring {
    Cpu(u32),
    Thread(Option<u32>),
}

impl Ring {
    pub fn of(cpu: Option<u32>, tid: Option<u32>) -> Self {
        cpu.map_or(Self::Thread(tid), Self::Cpu)
    }

    pub fn name(self) -> String {
        match self {
            Self::Cpu(cpu) => format!("cpu{cpu}"),
            Self::Thread(tid) => format!("tid{}", tid.unwrap_or(0)),
        }
    }
}

/// The records that describe the trace.
pub(super) struct TraceRecords<'a> {
    pub file: &'a FileBytes,
    pub info: Option<(u32, &'a [u8])>,
    /// In file order.
    pub buffers: Vec<Buffer>,
    perf_data: &'a PerfData,
    /// The time and place of each record whose order matters, in order of time. A busy machine
    /// writes millions, so they are parsed again when needed.
    ordered: Vec<(u64, usize)>,
    pub has_switches: bool,
    /// The events that have samples with an address.
    sampled: BTreeSet<usize>,
}

impl<'a> TraceRecords<'a> {
    /// The side-band, AUX, trace ID and switch records, in order of time.
    pub fn events(&self) -> impl Iterator<Item = (Moment, Record<'a>, SampleId)> {
        const RELEASE_EVERY: Moment = 256;
        let file = self.perf_data;
        let mut touched = 0..0;
        (0..).zip(&self.ordered).filter_map(move |(moment, &(_, offset)): (Moment, _)| {
            touched = if touched.is_empty() {
                offset..offset + 1
            } else {
                touched.start.min(offset)..touched.end.max(offset)
            };
            if moment.is_multiple_of(RELEASE_EVERY) && touched.len() > 4 << 20 {
                file.bytes().release(std::mem::take(&mut touched));
            }
            let (record, id) = file.parse_record(&file.record_at(offset)?)?;
            Some((moment, record, id))
        })
    }

    /// The first event that has samples, unless a later one has branch stacks too.
    pub fn sampled_event(&self, attrs: &[Attr]) -> Option<usize> {
        self.sampled
            .iter()
            .copied()
            .min_by_key(|&event| attrs[event].sample_type & sample_field::BRANCH_STACK == 0)
    }
}

pub(super) struct SideBand<'a> {
    spaces: SpacesBuilder,
    /// The path, the build id, and whether the kernel mapped it.
    binaries: IndexSet<(&'a [u8], Option<BuildId>, bool)>,
    build_ids: HashMap<&'a [u8], BuildId>,
    vdso: Option<&'a [u8]>,
    command: CommandSearch<'a>,
    losses: Losses,
    times: Vec<u64>,
}

impl<'a> SideBand<'a> {
    pub fn read(file: &'a PerfData) -> Result<(Self, TraceRecords<'a>), Error> {
        let features = file.features();
        let mut side_band = Self {
            spaces: SpacesBuilder::new(),
            binaries: IndexSet::new(),
            build_ids: features.build_ids.iter().map(|entry| (&entry.path[..], entry.id)).collect(),
            vdso: file.vdso(),
            command: CommandSearch {
                command_line: &features.command_line,
                ..CommandSearch::default()
            },
            losses: Losses::default(),
            times: Vec::new(),
        };
        let mut trace = TraceRecords {
            file: file.bytes(),
            info: None,
            buffers: Vec::new(),
            perf_data: file,
            ordered: Vec::new(),
            has_switches: false,
            sampled: BTreeSet::new(),
        };
        side_band.collect(file, &mut trace)?;
        // Each CPU has its own ring, so the file is in order of time only within a CPU.
        trace.ordered.sort_by_key(|&(time, _)| time);
        side_band.times = trace.ordered.iter().map(|&(time, _)| time).collect();
        for (moment, record, id) in trace.events() {
            side_band.spaces.now = moment;
            side_band.apply(&record, &id);
        }
        Ok((side_band, trace))
    }

    /// Indexes the trace, and the records whose order matters.
    fn collect(&mut self, file: &'a PerfData, trace: &mut TraceRecords<'a>) -> Result<(), Error> {
        let mut time = 0;
        let span_of = |bytes: &[u8]| {
            let start = bytes.as_ptr().addr() - file.bytes().as_ptr().addr();
            start..start + bytes.len()
        };
        let mut records = file.records();
        for raw in &mut records {
            let Some((record, id)) = file.parse_record(&raw) else {
                self.losses.add(Cause::DamagedFile, 1, 0);
                continue;
            };
            match record {
                Record::Auxtrace(Auxtrace { offset, reference, tid, cpu, data, .. }) => {
                    let (span, ring) = (span_of(data), Ring::of(cpu, tid));
                    trace.buffers.push(Buffer {
                        span,
                        offset,
                        reference,
                        ring,
                        tid,
                        is_sample: false,
                    });
                }
                Record::Sample(sample) if !sample.aux.is_empty() => {
                    let (span, ring) = (span_of(sample.aux), Ring::of(id.cpu, id.tid));
                    trace.buffers.push(Buffer {
                        span,
                        offset: 0,
                        reference: 0,
                        ring,
                        tid: id.tid,
                        is_sample: true,
                    });
                    trace.ordered.push((id.time.unwrap_or(time), raw.offset));
                }
                Record::Sample(sample) if sample.ip.is_some() => {
                    _ = trace.sampled.insert(file.event_of(&raw))
                }
                Record::AuxtraceInfo { kind, words } => {
                    trace.info = trace.info.or(Some((kind, words)))
                }
                Record::Lost { count } => self.losses.add(Cause::LostRecords, count, 0),
                Record::Other(RecordKind::COMPRESSED | RecordKind::COMPRESSED2) => {
                    return Err(Error::Compressed);
                }
                Record::Other(_) | Record::Sample(_) | Record::TimeConversion(_) => {}
                _ => {
                    time = id.time.unwrap_or(time);
                    trace.ordered.push((time, raw.offset));
                    trace.has_switches |= matches!(record, Record::Switch { .. });
                }
            }
        }
        if file.is_unfinished() || !records.unread().is_empty() {
            self.losses.add(Cause::DamagedFile, 1, 0);
        }
        Ok(())
    }

    fn apply(&mut self, record: &Record<'a>, id: &SampleId) {
        self.command.observe(record);
        match *record {
            Record::Mmap(mmap) if mmap.executable => self.map(&mmap),
            Record::Mmap(_) => {}
            Record::Comm { pid, exec: true, .. } => self.spaces.exec(pid),
            Record::Comm { pid, tid, .. } => _ = self.spaces.add_thread(pid, Some(tid)),
            Record::Fork(task) if task.pid == task.tid && task.pid != task.parent_pid => {
                self.spaces.fork(task.pid, task.parent_pid);
            }
            Record::Fork(task) => _ = self.spaces.add_thread(task.pid, Some(task.tid)),
            Record::Exit(task) => self.spaces.exit(task.pid, task.tid),
            Record::ItraceStart { pid, tid } => self.spaces.mention_thread(pid, tid),
            _ => id
                .pid
                .zip(id.tid)
                .into_iter()
                .for_each(|(pid, tid)| self.spaces.mention_thread(pid, tid)),
        }
    }

    fn map(&mut self, mmap: &Mmap<'a>) {
        // perf appends the name of a reference symbol to the kernel's.
        const KERNEL: &[u8] = b"[kernel.kallsyms]";
        let path = if mmap.path.starts_with(KERNEL) { KERNEL } else { mmap.path };
        // A 32-bit process has another vDSO than the one that a 64-bit recorder saved.
        let is_own_vdso = |vdso: &&[u8]| {
            path == VDSO && vdso.starts_with(b"\x7fELF\x02") == (mmap.start >> 32 != 0)
        };
        let build_id = (mmap.build_id.or_else(|| self.build_ids.get(path).copied()))
            .or_else(|| BuildId::of_elf(self.vdso.filter(is_own_vdso)?));
        let binary =
            BinaryId(self.binaries.insert_full((path, build_id, mmap.pid.is_none())).0 as u32);
        let end = mmap.start.saturating_add(mmap.length);
        self.spaces.map(mmap.pid, Mapping { start: mmap.start, end, offset: mmap.offset, binary });
        mmap.pid.into_iter().for_each(|pid| self.spaces.mention_thread(pid, mmap.tid));
    }

    pub fn into_recording(self, protocol: Option<Protocol>) -> Recording {
        let command = self
            .command
            .executable()
            .and_then(|path| self.binaries.iter().position(|binary| binary.0 == path));
        let binaries = self.binaries.into_iter().map(|(path, build_id, in_kernel)| {
            let origin = match path {
                VDSO if self.vdso.and(build_id).is_some() => {
                    Origin::Embedded(self.vdso.unwrap_or_default().to_vec().into())
                }
                _ if in_kernel => Origin::Kernel,
                _ if is_anonymous(path) => Origin::Anonymous,
                _ => Origin::Elf,
            };
            Binary { path: path_of(path), build_id, origin }
        });
        Recording {
            command: command.map(|index| BinaryId(index as u32)),
            losses: self.losses,
            times: self.times,
            ..Recording::new(protocol, binaries.collect(), self.spaces.finish())
        }
    }
}

fn is_anonymous(path: &[u8]) -> bool {
    let names: [&[u8]; 7] =
        [b"//anon", b"[anon", b"[heap]", b"[stack", b"/dev/zero", b"/memfd:", b"/dev/ashmem"];
    path.is_empty() || names.iter().any(|name| path.starts_with(name))
}

pub(super) fn path_of(bytes: &[u8]) -> PathBuf {
    #[cfg(unix)]
    return Path::new(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes)).into();
    #[cfg(not(unix))]
    return Path::new(&*String::from_utf8_lossy(bytes)).into();
}

/// Finds the executable of the command that the recorder started.
#[derive(Default)]
struct CommandSearch<'a> {
    command_line: &'a [Vec<u8>],
    /// The process that is taken to be the command, and the first file that it mapped.
    candidate: Option<(u32, Option<&'a [u8]>)>,
    /// Whether the recorder's command line names the candidate.
    is_named: bool,
    forked: std::collections::HashSet<u32>,
    /// Whether some other process does not descend from one in the recording.
    has_rival: bool,
}

impl<'a> CommandSearch<'a> {
    fn observe(&mut self, record: &Record<'a>) {
        match *record {
            Record::Comm { pid, name, exec: true, .. } if !self.is_named => {
                // A thread's name is the start of its program's.
                let names_it = |word: &Vec<u8>| {
                    word.rsplit(|&byte| byte == b'/')
                        .next()
                        .is_some_and(|file| file.starts_with(name))
                };
                self.is_named = self.command_line.iter().skip(1).any(names_it);
                if self.is_named {
                    self.candidate = Some((pid, None));
                }
            }
            Record::Fork(task) if task.pid != task.parent_pid => _ = self.forked.insert(task.pid),
            Record::Mmap(Mmap { pid: Some(pid), path, .. })
                if path.starts_with(b"/") && !is_anonymous(path) =>
            {
                let (candidate, first_file) = self.candidate.get_or_insert((pid, None));
                if *candidate == pid {
                    first_file.get_or_insert(path);
                } else {
                    self.has_rival |= !self.forked.contains(&pid);
                }
            }
            _ => {}
        }
    }

    fn executable(&self) -> Option<&'a [u8]> {
        let (pid, path) = self.candidate?;
        path.filter(|_| {
            self.is_named
                || !self.has_rival && (self.forked.len() < 2 || !self.forked.contains(&pid))
        })
    }
}
