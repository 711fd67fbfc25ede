//! Hand-made perf.data files: how trace is sliced, routed and given to threads.

use std::io::Cursor;
use std::os::unix::ffi::OsStrExt;

use etmtrace_capture::perf_data::*;
use etmtrace_decode::{Cause, Decoded, Recording, Unsupported};
use etmtrace_fixtures::{Arch, EtmSetup, Module, PtSetup, Scenario, Sink, Unit, synthetic};

use crate::pt_rules;
use crate::support::*;

/// A generated recording, taken apart so that a test can change its records.
struct Parts {
    file: PerfData,
    module: Module,
    _folder: tempfile::TempDir,
}

type Records<'a> = Vec<(Record<'a>, SampleId)>;

impl Parts {
    fn new(unit: Unit, cpus: Option<u32>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let arch = if matches!(unit, Unit::Etm(_)) { Arch::Aarch64 } else { Arch::X86_64 };
        let (run, path) = (
            synthetic::run(arch, 3, 1, 20_000, &folder.path().join("prog")).unwrap(),
            folder.path().join("perf.data"),
        );
        Scenario { cpus, slice: 5000, ..Scenario::single(&run) }.record(unit, &path).unwrap();
        let file = PerfData::parse(std::fs::read(path).unwrap().into()).unwrap();
        Self { file, module: run.modules[0].clone(), _folder: folder }
    }

    fn records(&self) -> Records<'_> {
        self.file.records().map(|raw| self.file.parse_record(&raw).unwrap()).collect()
    }

    fn assemble(&self, records: &Records<'_>) -> Recording {
        let mut writer = Writer::new(Cursor::new(Vec::new()), self.file.attrs().to_vec()).unwrap();
        records.iter().for_each(|(record, id)| writer.write(0, record, id).unwrap());
        let bytes = writer.finish(self.file.features()).unwrap().into_inner();
        Recording::from_perf_data(&PerfData::parse(bytes.into()).unwrap()).unwrap()
    }

    fn decode<'a>(&'a self, change: impl FnOnce(&mut Records<'a>)) -> Decoded {
        let mut records = self.records();
        change(&mut records);
        decode_every_way(&self.assemble(&records))
    }

    fn unchanged(&self) -> Decoded {
        let decoded = self.decode(|_| {});
        assert!(decoded.losses.is_empty() && !decoded.ranges.is_empty());
        decoded
    }
}

fn etm(sink: Sink) -> Unit {
    Unit::Etm(EtmSetup { buffer_size: 2000, pieces_per_drain: 2, ..EtmSetup::new(sink) })
}

fn for_each_aux(records: &mut Records<'_>, mut change: impl FnMut(&mut Aux)) {
    for (record, _) in records {
        if let Record::Aux(aux) = record {
            change(aux);
        }
    }
}

#[test]
fn side_band_is_ordered_by_time_and_not_by_its_place_in_the_file() {
    for unit in [etm(Sink::Etr), Unit::Pt(PtSetup::PERF_DEFAULT)] {
        let parts = Parts::new(unit, Some(2));
        let by_ring = |records: &mut Records<'_>| {
            records.sort_by_key(|(_, id)| id.cpu.map(std::cmp::Reverse))
        };
        assert!(parts.decode(by_ring) == parts.unchanged());
    }
}

#[test]
fn a_snapshots_aux_records_give_the_end_of_their_data() {
    let parts = Parts::new(etm(Sink::Etr), Some(1));
    let overwrite =
        |aux: &mut Aux| (aux.offset, aux.flags) = (aux.offset + aux.size, aux_flag::OVERWRITE);
    assert!(parts.decode(|records| for_each_aux(records, overwrite)) == parts.unchanged());
}

#[test]
fn a_piece_or_a_packet_may_span_two_buffers() {
    for unit in [
        Unit::Etm(EtmSetup::new(Sink::Trbe)),
        Unit::Etm(EtmSetup::new(Sink::Etr)),
        Unit::Pt(PtSetup::PERF_DEFAULT),
    ] {
        let parts = Parts::new(unit, Some(1));
        let split = parts.decode(|records| {
            let split = |(record, id)| match record {
                Record::Auxtrace(whole) => {
                    let part = |(index, data)| Auxtrace {
                        offset: whole.offset + 101 * index as u64,
                        data,
                        ..whole
                    };
                    whole
                        .data
                        .chunks(101)
                        .enumerate()
                        .map(|chunk| (Record::Auxtrace(part(chunk)), id))
                        .collect()
                }
                other => vec![(other, id)],
            };
            *records = records.drain(..).flat_map(split).collect();
        });
        assert!(
            Decoded { trace_bytes: 0, ..split } == Decoded { trace_bytes: 0, ..parts.unchanged() }
        );
    }
}

#[test]
fn what_the_kernel_lost_is_counted() {
    let parts = Parts::new(etm(Sink::Trbe), Some(1));
    let decoded = parts.decode(|records| {
        let mut first = true;
        for_each_aux(records, |aux| {
            aux.flags |= u64::from(std::mem::take(&mut first)) * aux_flag::TRUNCATED
        });
        records.push((Record::Lost { count: 5 }, SampleId::default()));
        records.remove(
            records.iter().rposition(|(record, _)| matches!(record, Record::Auxtrace(_))).unwrap(),
        );
    });
    assert_eq!(
        (decoded.losses.get(Cause::Truncated).gaps, decoded.losses.get(Cause::LostRecords).gaps),
        (1, 5)
    );
    assert!(decoded.losses.get(Cause::MissingData).gaps > 0 && !decoded.ranges.is_empty());
}

#[test]
fn trace_ids_of_minor_version_1_hold_only_within_their_sink() {
    let parts = Parts::new(etm(Sink::Etr), Some(1));
    let Some((Record::AuxtraceInfo { words, .. }, _)) =
        parts.file.parse_record(&parts.file.records().next().unwrap())
    else {
        panic!()
    };
    let mut info = CsEtmInfo::parse(words).unwrap();
    info.cpus.push(CsEtmCpu { cpu: 1, trace_id: 0x12, registers: None });
    let words = info.encode();
    let with_ids = |minor: u64| {
        parts.decode(|records| {
            records[0].0 = Record::AuxtraceInfo { kind: CsEtmInfo::KIND, words: &words };
            for cpu in 0..2 {
                let id = HardwareId(minor << 56 | u64::from(cpu + 7) << 8 | 0x10);
                records.push((
                    Record::HardwareId(id),
                    SampleId { cpu: Some(cpu), ..SampleId::default() },
                ));
            }
        })
    };
    assert!(with_ids(1) == parts.unchanged());
    // With one ID for both, the later claim wins, and that CPU's protocol is refused by name.
    assert!(with_ids(0).losses.get(Cause::Unsupported(Unsupported::Etm3)).bytes > 1000);
}

#[test]
fn trace_of_an_unknown_thread_or_address_is_lost_by_name() {
    let parts = Parts::new(etm(Sink::Trbe), Some(1));
    let without_process = parts.decode(|records| {
        records.retain(|(r, _)| !matches!(r, Record::Comm { .. } | Record::Mmap(_)))
    });
    assert!(
        without_process.ranges.is_empty()
            && without_process.losses.get(Cause::UnknownThread).bytes > 1000
    );
    let without_maps =
        parts.decode(|records| records.retain(|(record, _)| !matches!(record, Record::Mmap(_))));
    assert!(
        without_maps.ranges.is_empty() && without_maps.losses.get(Cause::Unmapped).bytes > 1000
    );
}

#[test]
fn a_build_id_in_the_mapping_outranks_the_one_for_its_path() {
    let parts = Parts::new(etm(Sink::Trbe), None);
    let with_id = |id| {
        parts.decode(|records| {
            for (record, _) in records {
                if let Record::Mmap(mmap) = record {
                    assert_eq!(mmap.path, parts.module.path.as_os_str().as_bytes());
                    mmap.build_id = id;
                }
            }
        })
    };
    assert!(with_id(parts.module.build_id) == parts.unchanged());
    assert!(with_id(etmtrace_capture::BuildId::new(&[7; 16])).ranges.is_empty());
}

/// Replaces the trace of a PT recording, and maps `pt_rules::CODE` in place of its program.
fn with_pt_trace(filter: &str, holes: &[u64], trace: &[u8]) -> String {
    let parts = Parts::new(Unit::Pt(PtSetup::UNCOMPRESSED), None);
    let Module { path, offsets, .. } = &parts.module;
    let mut program = std::fs::read(path).unwrap();
    program[offsets.start as usize..][..pt_rules::CODE.len()].copy_from_slice(pt_rules::CODE);
    std::fs::write(path, program).unwrap();
    let filter = filter
        .replace("START", &format!("{:#x}", offsets.start))
        .replace("PATH", path.to_str().unwrap());
    let mut records = parts.records();
    let Record::AuxtraceInfo { kind, words } = records[1].0 else { panic!() };
    let words =
        IntelPtInfo { filter: filter.into(), ..IntelPtInfo::parse(words).unwrap() }.encode();
    records[1].0 = Record::AuxtraceInfo { kind, words: &words };
    let id = records.iter().find(|(record, _)| matches!(record, Record::Aux(_))).unwrap().1;
    for (record, _) in &mut records {
        match record {
            Record::Mmap(mmap) => (mmap.start, mmap.offset) = (0x1000, offsets.start),
            Record::Auxtrace(buffer) => buffer.data = trace,
            _ => {}
        }
    }
    records.extend(
        holes
            .iter()
            .map(|&size| (Record::Aux(Aux { offset: 0, size, flags: aux_flag::TRUNCATED }), id)),
    );
    flow(&parts.assemble(&records))
}

#[test]
fn a_direct_branch_out_of_the_address_filter_ends_tracing_despite_erratum_skl014() {
    use pt_rules::{PGD, PSB, PSBEND, pge};
    let trace = [PSB, PSBEND, &pge(0x1000), PGD].concat();
    assert_eq!(with_pt_trace("filter START/0x10@PATH", &[], &trace), "1000-1006 1001>1010");
    assert_eq!(with_pt_trace("", &[], &trace), "1000-1006 1001>1010 1010-1014");
}

#[test]
fn pt_is_not_followed_across_a_truncation() {
    use pt_rules::{PSB, PSBEND, T, pge};
    let before = [PSB, PSBEND, &pge(0x1006)].concat();
    let trace = [&before, T].concat();
    assert_eq!(with_pt_trace("", &[], &trace), "1006-1008 1006>1000");
    assert_eq!(with_pt_trace("", &[before.len() as u64], &trace), "BeforeSync");
}
