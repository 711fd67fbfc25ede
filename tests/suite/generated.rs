//! Random programs, schedules and trace settings, against the true counts.

use std::path::{Path, PathBuf};

use etmtrace_fixtures::{
    Arch, EtmSetup, Process, Program, PtSetup, Run, Scenario, Sink, Truth, Unit, synthetic,
};
use proptest::prelude::*;

use crate::support::*;

pub fn etm_unit() -> impl Strategy<Value = Unit> {
    let sizes =
        (prop::sample::select(vec![64, 500, 4096]), prop::sample::select(vec![1, 3000, 1 << 20]));
    (any::<[bool; 4]>(), 0u64..3, sizes, 1usize..4, prop::sample::select(vec![1, 8, usize::MAX]))
        .prop_map(
            |(
                [framed, return_stack, broadcast, vhe],
                version,
                (sync_period, buffer_size),
                pieces_per_drain,
                id_period,
            )| {
                let sink = if framed { Sink::Etr } else { Sink::Trbe };
                let header_version = version.max((!framed).into());
                Unit::Etm(EtmSetup {
                    sink,
                    return_stack,
                    broadcast,
                    vhe,
                    header_version,
                    sync_period,
                    buffer_size,
                    pieces_per_drain,
                    id_period,
                })
            },
        )
}

pub fn pt_unit() -> impl Strategy<Value = Unit> {
    let sizes =
        (prop::sample::select(vec![100, 700, 4096]), prop::sample::select(vec![1, 3000, 1 << 20]));
    (any::<[bool; 7]>(), sizes).prop_map(
        |(
            [return_compression, mtc, cyc, deferred_tips, long_tnt, system_wide, snapshot],
            (psb_period, buffer_size),
        )| {
            let snapshot_overlap = snapshot.then_some(3 * psb_period + 2000);
            Unit::Pt(PtSetup {
                return_compression,
                tsc: true,
                mtc,
                cyc,
                deferred_tips,
                long_tnt,
                system_wide,
                psb_period,
                buffer_size,
                snapshot_overlap,
            })
        },
    )
}

pub fn arch_of(unit: Unit) -> Arch {
    if matches!(unit, Unit::Etm(_)) { Arch::Aarch64 } else { Arch::X86_64 }
}

/// One process with three threads, the same program elsewhere in memory, another program at the
/// first one's address, and a forked child that goes on to exec it.
pub fn busy_machine<'a>(
    first: &'a Run,
    second: &'a Run,
    exec_shift: u64,
    cpus: Option<u32>,
    seed: u64,
) -> Scenario<'a> {
    let programs =
        vec![Program { run: first, shift: 0 }, Program { run: second, shift: exec_shift }];
    let processes = vec![
        Process::of(first, 0),
        Process::of(first, 0x7f12_3450_0000),
        Process::of(second, 0),
        Process { programs, is_forked: true },
    ];
    let page_size = [4 << 10, 16 << 10, 64 << 10][seed as usize % 3];
    Scenario { processes, cpus, slice: 3000, interrupts: 1500, page_size, build_ids: true, seed }
}

/// Records a synthetic program of `blocks` blocks, named `prog`, alone on one CPU.
pub fn record_synthetic(unit: Unit, seed: u64, blocks: usize, folder: &Path) -> (PathBuf, Truth) {
    let run = synthetic::run(arch_of(unit), seed, 1, blocks, &folder.join("prog")).unwrap();
    let path = folder.join("perf.data");
    let truth = Scenario::single(&run).record(unit, &path).unwrap();
    (path, truth)
}

fn check_busy_machine(unit: Unit, cpus: Option<u32>, exec_shift: u64, seed: u64) {
    let folder = tempfile::tempdir().unwrap();
    let first = synthetic::run(arch_of(unit), seed, 3, 3000, &folder.path().join("first")).unwrap();
    let second =
        synthetic::run(arch_of(unit), !seed, 1, 3000, &folder.path().join("second")).unwrap();
    let path = folder.path().join("perf.data");
    let truth = busy_machine(&first, &second, exec_shift, cpus, seed).record(unit, &path).unwrap();
    let recording = open(&path);
    assert_true_counts(&recording, &decode_every_way(&recording), &truth);
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn etm_gives_the_true_counts_with_any_cache_and_split(unit in etm_unit(), cpus in prop::option::of(1u32..5), seed: u64) {
        check_busy_machine(unit, cpus, 0x5500_0000_0000, seed);
    }

    #[test]
    fn pt_gives_the_true_counts_with_any_cache_and_split(unit in pt_unit(), cpus in prop::option::of(1u32..5), seed: u64) {
        let has_fine_clock = matches!(unit, Unit::Pt(setup) if setup.mtc);
        check_busy_machine(unit, cpus, if has_fine_clock { 0 } else { 0x5500_0000_0000 }, seed);
    }
}

/// Nothing but the trace itself says where in a buffer the exec happened.
#[test]
fn an_exec_to_the_same_address_within_one_buffer_is_told_by_what_fits() {
    let folder = tempfile::tempdir().unwrap();
    for unit in [Unit::Etm(EtmSetup::new(Sink::Etr)), Unit::Pt(PtSetup::UNCOMPRESSED)] {
        let runs = [1, 2].map(|seed| {
            synthetic::run(arch_of(unit), seed, 1, 20_000, &folder.path().join(seed.to_string()))
                .unwrap()
        });
        let mut scenario = Scenario::single(&runs[0]);
        scenario.processes[0].programs.push(Program { run: &runs[1], shift: 0 });
        let path = folder.path().join("perf.data");
        let truth = scenario.record(unit, &path).unwrap();
        let recording = open(&path);
        let decoded = decode_every_way(&recording);
        assert_true_counts(&recording, &decoded, &truth);
    }
}
