//! Slices a perf.data's CoreSight buffers into the pieces that the kernel wrote.
//!
//! One AUXTRACE record joins unrelated pieces, and only the AUX records say where they meet.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use etmtrace_capture::perf_data::{Aux, CsEtmCpu, CsEtmInfo, Record, SampleId, aux_flag};

use super::piece::{Framing, Piece, Route, Routes, reserved_routes};
use super::side_band::{Buffer, Ring, TraceRecords};
use super::{Error, Recording, StreamId, Unit};
use crate::Cause;
use crate::etm::Config;
use crate::space::Moment;

/// One ring's buffers, in order of their offsets.
#[derive(Default)]
struct Drained<'a> {
    buffers: Vec<&'a Buffer>,
    /// The moment of its last AUX record.
    announced: Option<Moment>,
    announced_bytes: u64,
}

pub(super) fn add_trace(
    recording: &mut Recording,
    info: &CsEtmInfo,
    trace: &TraceRecords<'_>,
) -> Result<(), Error> {
    let mut sources = Sources::new(recording, info, trace)?;
    let mut rings: BTreeMap<Ring, Drained<'_>> = BTreeMap::new();
    for buffer in trace.buffers.iter().filter(|buffer| !buffer.is_sample) {
        rings.entry(buffer.ring).or_default().buffers.push(buffer);
    }
    rings.values_mut().for_each(|ring| ring.buffers.sort_by_key(|buffer| buffer.offset));

    for (moment, record, id) in trace.events() {
        let Record::Aux(aux) = &record else { continue };
        if aux.flags & (aux_flag::TRUNCATED | aux_flag::PARTIAL | aux_flag::COLLISION) != 0 {
            recording.losses.add(Cause::Truncated, 1, 0);
        }
        let Some((&ring, drained)) = ring_of(&id, &mut rings) else {
            recording.losses.add(Cause::MissingData, (aux.size > 0).into(), 0);
            continue;
        };
        let framing = sources.framing(recording, ring, id.cpu, aux.flags & aux_flag::RAW != 0);
        // A shared sink is emptied only when its last user stops, so an empty record bounds nothing.
        let since = drained.announced.unwrap_or(0);
        if aux.size > 0 || matches!(framing, Framing::Raw(_)) {
            drained.announced = Some(moment);
        }
        let mut piece = Piece::new(trace.file, framing);
        (piece.during, piece.thread, piece.is_per_thread) = (since..=moment, id.tid, false);
        if let Ring::Thread(tid) = ring {
            (piece.thread, piece.is_per_thread) = (tid.or(id.tid), true);
        }
        if !drained.slice(aux, &mut piece) {
            recording.losses.add(Cause::MissingData, 1, 0);
        }
        drained.announced_bytes += piece.len() as u64;
        recording.pieces.extend((piece.len() > 0).then_some(piece));
    }

    for (&ring, drained) in &rings {
        if drained.announced_bytes == 0 {
            // Without AUX records, as from the first kernels with CoreSight, each buffer is a piece.
            for buffer in &drained.buffers {
                let mut piece =
                    Piece::new(trace.file, sources.framing(recording, ring, None, false));
                piece.append(buffer.span.clone());
                piece.thread = if let Ring::Thread(tid) = ring { tid } else { None };
                recording.pieces.push(piece);
            }
        } else if !info.snapshot {
            let unpadded: u64 = drained
                .buffers
                .iter()
                .map(|buffer| buffer.span.len().saturating_sub(7) as u64)
                .sum();
            let surplus = unpadded.saturating_sub(drained.announced_bytes);
            recording.losses.add(Cause::UnannouncedData, (surplus > 0).into(), 0);
        }
    }
    Ok(())
}

fn ring_of<'r, 'a>(
    id: &SampleId,
    rings: &'r mut BTreeMap<Ring, Drained<'a>>,
) -> Option<(&'r Ring, &'r mut Drained<'a>)> {
    let is_anonymous = id.cpu.is_none() && id.tid.is_none() && rings.len() == 1;
    let only = rings.keys().next().copied().filter(|_| is_anonymous);
    let candidates =
        [id.cpu.map(Ring::Cpu), Some(Ring::Thread(id.tid)), Some(Ring::Thread(None)), only];
    let ring = candidates.into_iter().flatten().find(|ring| rings.contains_key(ring))?;
    rings.range_mut(ring..=ring).next()
}

impl Drained<'_> {
    /// Appends what the file has of `aux` to `piece`, and says whether that is all of it.
    fn slice(&self, aux: &Aux, piece: &mut Piece) -> bool {
        let end_of = |buffer: &Buffer| buffer.offset.saturating_add(buffer.span.len() as u64);
        let (mut start, mut end) = (aux.offset, aux.offset.saturating_add(aux.size));
        if aux.flags & aux_flag::OVERWRITE != 0 {
            // A snapshot keeps only the newest trace, so what is absent was not meant to be there.
            (start, end) = (aux.offset.saturating_sub(aux.size), aux.offset);
            let holder =
                self.buffers.get(self.buffers.partition_point(|buffer| end_of(buffer) < end));
            start = holder.map_or(end, |buffer| start.max(buffer.offset));
        }
        while start < end {
            // A buffer's padding overlaps the offsets of the next one, which wins.
            let next = self.buffers.partition_point(|buffer| buffer.offset <= start);
            let Some(buffer) = next.checked_sub(1).map(|index| self.buffers[index]) else {
                return false;
            };
            let stop =
                self.buffers.get(next).map_or(end, |next| next.offset.min(end)).min(end_of(buffer));
            if stop <= start {
                return false;
            }
            let in_file = |offset: u64| buffer.span.start + (offset - buffer.offset) as usize;
            piece.append(in_file(start)..in_file(stop));
            start = stop;
        }
        true
    }
}

/// The trace units, and how to tell their bytes apart.
struct Sources<'a> {
    units: &'a [CsEtmCpu],
    streams: HashMap<Ring, StreamId>,
    /// The sink of each CPU, where trace IDs are unique only within a sink.
    sinks: HashMap<u32, u32>,
    routes: HashMap<Option<u32>, Arc<Routes>>,
}

fn unit_of(cpu: Option<&CsEtmCpu>) -> Unit {
    cpu.and_then(|cpu| cpu.registers.as_ref())
        .map_or(Unit::Etm3, |registers| Unit::Etm(Config::new(registers)))
}

impl<'a> Sources<'a> {
    fn new(
        recording: &mut Recording,
        info: &'a CsEtmInfo,
        trace: &TraceRecords<'_>,
    ) -> Result<Self, Error> {
        let mut streams = HashMap::new();
        for unit in &info.cpus {
            let ring = Ring::Cpu(unit.cpu);
            streams.insert(ring, recording.add_stream(ring.name(), unit_of(Some(unit)), None));
        }
        let mut ids = Vec::new();
        for (_, record, sample_id) in trace.events() {
            if let (Record::HardwareId(id), Some(cpu)) = (record, sample_id.cpu) {
                ids.push((cpu, id.coresight()?));
            }
        }
        if ids.is_empty() {
            ids.extend(info.cpus.iter().map(|unit| (unit.cpu, (unit.trace_id, None))));
        }
        let mut sources =
            Self { units: &info.cpus, streams, sinks: HashMap::new(), routes: HashMap::new() };
        for (cpu, (id, sink)) in ids {
            sources.sinks.extend(sink.map(|sink| (cpu, sink)));
            // The routes without a sink also serve a record that does not say which CPU it is from.
            for sink in [None, sink] {
                let routes =
                    sources.routes.entry(sink).or_insert_with(|| Arc::new(reserved_routes()));
                if let Some(&stream) = sources.streams.get(&Ring::Cpu(cpu)).filter(|_| id != 0) {
                    Arc::make_mut(routes)[usize::from(id)] = Route::Stream(stream);
                }
            }
        }
        Ok(sources)
    }

    fn framing(
        &mut self,
        recording: &mut Recording,
        ring: Ring,
        cpu: Option<u32>,
        is_raw: bool,
    ) -> Framing {
        let cpu = if let Ring::Cpu(cpu) = ring { Some(cpu) } else { cpu };
        if !is_raw {
            let sink = cpu.and_then(|cpu| self.sinks.get(&cpu).copied());
            return Framing::Frames(
                self.routes.entry(sink).or_insert_with(|| Arc::new(reserved_routes())).clone(),
            );
        }
        // Raw trace from an unnamed CPU is read with the first CPU's registers, as perf does.
        let ring = cpu.map_or(ring, Ring::Cpu);
        let new_stream = || recording.add_stream(ring.name(), unit_of(self.units.first()), None);
        Framing::Raw(*self.streams.entry(ring).or_insert_with(new_stream))
    }
}
