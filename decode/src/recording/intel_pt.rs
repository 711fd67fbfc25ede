//! Joins a perf.data's Intel PT buffers into streams.

use std::collections::BTreeMap;

use etmtrace_capture::perf_data::{Attr, IntelPtInfo, Record, aux_flag};

use super::overlap;
use super::piece::{Framing, Piece};
use super::side_band::{Buffer, Ring, TraceRecords, path_of};
use super::{Recording, StreamId, Unit};
use crate::pt::{Filter, Schedule, Setup, Timing};
use crate::{BinaryId, Cause, Unsupported, parse_number};

const PASS_THROUGH: u64 = 1;
const BRANCHES: u64 = 1 << 13;
const NO_TNT: u64 = 1 << 55;
const CPU_WIDE_SWITCHES: u64 = 3;

#[derive(Default)]
struct RingRecords<'a> {
    buffers: Vec<&'a Buffer>,
    schedule: Schedule,
    /// The ring offsets after which trace is missing.
    holes: Vec<u64>,
}

pub(super) fn add_trace(
    recording: &mut Recording,
    info: &IntelPtInfo,
    attrs: &[Attr],
    trace: &TraceRecords<'_>,
) {
    let config = attrs.iter().find(|attr| attr.pmu == info.pmu).map_or(0, |attr| attr.config);
    let unsupported = match config {
        _ if config & (PASS_THROUGH | BRANCHES) == PASS_THROUGH => Some(Unsupported::BranchesOff),
        _ if config & NO_TNT != 0 => Some(Unsupported::NoTnt),
        _ => None,
    };
    let mtc_period =
        (config & info.mtc_period_mask).unbounded_shr(info.mtc_period_mask.trailing_zeros());
    let timing = Timing {
        conversion: info.time,
        mtc_period: (config & info.mtc_mask != 0 && info.tsc_per_crystal.1 != 0)
            .then_some(mtc_period.min(15) as u8),
        tsc_per_crystal: (info.tsc_per_crystal.0 as u32, info.tsc_per_crystal.1 as u32),
        nominal_ratio: nominal_ratio(info),
    };
    recording.filters = filters(&info.filter, recording);
    for (ring, mut records) in by_ring(trace, recording) {
        let mut schedule = match ring {
            Ring::Thread(tid @ Some(_)) => Schedule::of_thread(tid),
            _ if records.schedule.threads().is_empty() => {
                Schedule::of_thread(records.buffers[0].tid)
            }
            _ => std::mem::take(&mut records.schedule),
        };
        schedule.is_continuous = info.switch_source == CPU_WIDE_SWITCHES;
        let setup = Setup {
            return_compression: config & info.no_return_compression_mask == 0,
            timing,
            schedule,
        };
        let stream = recording.add_stream(ring.name(), Unit::Pt(setup), None);
        recording.streams[stream.0 as usize].unsupported = unsupported;
        add_pieces(recording, stream, &records, info.snapshot, trace);
    }
}

/// Old files lack the ratio, but it is the TSC's frequency in units of 100 MHz.
fn nominal_ratio(info: &IntelPtInfo) -> u8 {
    let from_frequency = |time: &etmtrace_capture::perf_data::TimeConversion| {
        (10.0 * (time.shift as f64).exp2() / time.mult as f64).round() as u8
    };
    match info.nominal_ratio {
        0 => info.time.as_ref().map_or(0, from_frequency),
        ratio => ratio as u8,
    }
}

fn by_ring<'a>(
    trace: &'a TraceRecords<'_>,
    recording: &mut Recording,
) -> BTreeMap<Ring, RingRecords<'a>> {
    let mut rings: BTreeMap<Ring, RingRecords<'_>> = BTreeMap::new();
    for buffer in &trace.buffers {
        rings.entry(buffer.ring).or_default().buffers.push(buffer);
    }
    for (_, record, id) in trace.events() {
        let is_truncation = matches!(record, Record::Aux(aux) if aux.flags & (aux_flag::TRUNCATED | aux_flag::PARTIAL) != 0);
        recording.losses.add(Cause::Truncated, is_truncation.into(), 0);
        let candidates =
            [id.cpu.map(Ring::Cpu), Some(Ring::Thread(id.tid)), Some(Ring::Thread(None))];
        let Some(ring) = candidates.into_iter().flatten().find(|ring| rings.contains_key(ring))
        else {
            continue;
        };
        let (records, time) = (rings.entry(ring).or_default(), id.time.unwrap_or(0));
        match record {
            Record::ItraceStart { tid, .. } => records.schedule.switch_in(time, Some(tid)),
            Record::Switch { out: false, .. } => records.schedule.switch_in(time, id.tid),
            Record::Switch { out: true, other } => {
                records.schedule.switch_out(time, id.tid, other.map(|(_, tid)| tid))
            }
            // A task that exits writes no switch-out of its own.
            Record::Exit(task) => records.schedule.switch_out(time, Some(task.tid), None),
            // Each is written by the thread that was traced up to then.
            Record::Aux(_) | Record::Sample(_) if !trace.has_switches => {
                records.schedule.switch_out(time, id.tid, None)
            }
            _ => {}
        }
        if let (Record::Aux(aux), true) = (record, is_truncation) {
            records.holes.push(aux.offset.saturating_add(aux.size));
        }
    }
    for records in rings.values_mut() {
        records.holes.sort_unstable();
    }
    rings
}

fn add_pieces(
    recording: &mut Recording,
    stream: StreamId,
    ring: &RingRecords<'_>,
    snapshot: bool,
    trace: &TraceRecords<'_>,
) {
    let new_piece = |buffer: &Buffer| {
        let mut piece = Piece::new(trace.file, Framing::Raw(stream));
        piece.reference = buffer.reference;
        piece
    };
    let mut piece = new_piece(ring.buffers[0]);
    let mut end_piece = |piece: &mut Piece, next: &Buffer| {
        recording.pieces.push(std::mem::replace(piece, new_piece(next)))
    };
    let mut repeated = 0;
    for (index, &buffer) in ring.buffers.iter().enumerate() {
        let (mut span, next) = (buffer.span.clone(), ring.buffers.get(index + 1).copied());
        if snapshot || buffer.is_sample {
            let seam = next.and_then(|next| {
                overlap::seam(&trace.file[span.clone()], &trace.file[next.span.clone()])
            });
            let own_end = seam.map_or(span.len(), |seam| seam.old_end);
            piece.append(span.start + repeated.min(own_end)..span.start + own_end);
            repeated = seam.map_or(0, |seam| seam.new_start + repeated.saturating_sub(own_end));
            if seam.is_none() {
                end_piece(&mut piece, next.unwrap_or(buffer));
            }
            trace.file.release(span);
            continue;
        }
        // Only the next buffer's offset tells padding from trace, and a packet may span the two.
        let unpadded = next.and_then(|next| next.offset.checked_sub(buffer.offset));
        if let Some(length) =
            unpadded.filter(|length| length.next_multiple_of(8) == span.len() as u64)
        {
            span.end = span.start + length as usize;
        }
        let holes = ring.holes[ring.holes.partition_point(|&hole| hole <= buffer.offset)..].iter();
        let mut start = span.start;
        for hole in
            holes.map(|hole| hole - buffer.offset).take_while(|&hole| hole <= span.len() as u64)
        {
            piece.append(start..span.start + hole as usize);
            start = span.start + hole as usize;
            end_piece(&mut piece, buffer);
        }
        piece.append(start..span.end);
    }
    recording.pieces.push(piece);
}

/// Reads `filter 0xOFFSET/0xSIZE@PATH` entries. A kernel filter has no path, and leaves them all unused.
fn filters(text: &[u8], recording: &Recording) -> Vec<Filter> {
    let text = String::from_utf8_lossy(text);
    let words: Vec<&str> = text.split([' ', ',', '\n']).filter(|word| !word.is_empty()).collect();
    let parse = |range: &str| {
        let (start, rest) = range.split_once('/')?;
        let (size, path) = rest.split_once('@')?;
        let (start, path) = (parse_number(start)?, path_of(path.as_bytes()));
        let binary = recording.binaries.iter().position(|binary| binary.path == path)?;
        Some(Filter {
            binary: BinaryId(binary as u32),
            offsets: start..start.saturating_add(parse_number(size)?),
        })
    };
    let ranges = words.chunks_exact(2).filter(|entry| entry[0] == "filter");
    ranges.map(|entry| parse(entry[1])).collect::<Option<_>>().unwrap_or_default()
}
