//! Real programs run under qemu-user. Their traces are checked against the true counts, and the
//! encoders against Debian's perf, OpenCSD and libipt.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use etmtrace_decode::Cache;
use etmtrace_fixtures::workloads::Workload;
use etmtrace_fixtures::{
    Arch, EtmSetup, Process, Program, PtSetup, Run, Scenario, Sink, Truth, Unit, peers, tools,
};

use crate::generated::busy_machine;
use crate::support::*;

fn trace_workload(workload: Workload, arch: Arch) -> Run {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("bench");
    let invocation = workload.prepare(arch, 8, &folder).unwrap();
    let arguments: Vec<_> = invocation.arguments.iter().map(String::as_str).collect();
    Run::trace(arch, &invocation.program, &arguments, &folder).unwrap()
}

fn trace_threads(arch: Arch, flags: &[&str], program: &Path) -> Run {
    tools::run(
        tools::compiler(arch, program).arg("-pthread").args(flags).arg(tools::program("threads.c")),
    )
    .unwrap();
    Run::trace(arch, program, &[], program.parent().unwrap()).unwrap()
}

fn record_and_check(scenario: &Scenario<'_>, unit: Unit, folder: &Path) -> (PathBuf, Truth) {
    let path = folder.join("perf.data");
    let truth = scenario.record(unit, &path).unwrap();
    let recording = open(&path);
    for threads in [1, 2] {
        assert_true_counts(&recording, &decode(&recording, Cache::Normal, None, threads), &truth);
    }
    (path, truth)
}

#[test]
#[ignore = "needs qemu-user, gcc-aarch64-linux-gnu and libopencsd-dev"]
fn etm_of_the_workloads_is_true_and_opencsd_agrees() {
    let folder = tempfile::tempdir().unwrap();
    let (etr, trbe) = (EtmSetup::new(Sink::Etr), EtmSetup::new(Sink::Trbe));
    for (workload, extra) in [
        (Workload::Lua, EtmSetup { return_stack: true, ..etr }),
        (Workload::Sqlite, EtmSetup { return_stack: true, vhe: true, ..trbe }),
        (Workload::Zstd, EtmSetup { broadcast: true, ..etr }),
    ] {
        let run = trace_workload(workload, Arch::Aarch64);
        for setup in [etr, trbe, extra] {
            let scenario = Scenario { interrupts: 10_000, ..Scenario::single(&run) };
            let (path, _) = record_and_check(&scenario, Unit::Etm(setup), folder.path());
            let (trace, id) = (
                peers::extract_trace(&path).unwrap(),
                (setup.sink == Sink::Etr).then(|| setup.trace_id(0)),
            );
            let mut opencsd =
                peers::opencsd(&trace, id, &setup.registers(), &run.modules, folder.path())
                    .unwrap();
            let listing = tools::run(opencsd.env("LIST_RANGES", "1")).unwrap();
            let (ranges, _total) = listing.trim_end().rsplit_once('\n').unwrap();
            assert!(
                merged_ranges(ranges) == merged_ranges(&etmtrace!("dump", path, "--ranges").stdout),
                "{workload:?}, {setup:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs qemu-user, gcc and libipt-dev"]
fn pt_of_the_workloads_is_true_and_libipt_agrees() {
    let folder = tempfile::tempdir().unwrap();
    let unusual =
        PtSetup { cyc: true, deferred_tips: true, long_tnt: true, ..PtSetup::PERF_DEFAULT };
    for workload in [Workload::Lua, Workload::Sqlite, Workload::Zstd, Workload::Cc1] {
        let run = trace_workload(workload, Arch::X86_64);
        for setup in [PtSetup::PERF_DEFAULT, PtSetup::UNCOMPRESSED, unusual] {
            let scenario = Scenario { interrupts: 10_000, ..Scenario::single(&run) };
            let (path, truth) = record_and_check(&scenario, Unit::Pt(setup), folder.path());
            let mut libipt =
                peers::libipt(&peers::extract_trace(&path).unwrap(), &run.modules, folder.path())
                    .unwrap();
            assert_eq!(
                tools::run(&mut libipt).unwrap().trim(),
                truth.instructions.to_string(),
                "{workload:?}, {setup:?}"
            );
        }
    }
}

/// perf is asked for a sample on every instruction, and must find each binary's true total.
fn assert_perf_agrees(path: &Path, truth: &Truth) {
    let mut perf = Command::new("perf");
    perf.args(["script", "--itrace=i1i", "-F", "ip,dso", "-i"])
        .arg(path)
        .env("HOME", path.parent().unwrap());
    let mut found: BTreeMap<PathBuf, u64> = BTreeMap::new();
    for line in tools::run(&mut perf).unwrap().lines() {
        *found.entry(line.split(['(', ')']).nth(1).unwrap().into()).or_default() += 1;
    }
    let recording = open(path);
    let mut ours: BTreeMap<PathBuf, u64> = BTreeMap::new();
    for (id, count) in decode(&recording, Cache::Normal, None, 1).weights() {
        *ours.entry(recording.binary(id).path.clone()).or_default() += count;
    }
    assert_eq!(found.values().sum::<u64>(), truth.instructions);
    assert_eq!(found, ours);
}

#[test]
#[ignore = "needs qemu-user, gcc-aarch64-linux-gnu and perf"]
fn perf_agrees_on_processes_and_threads_that_migrate() {
    let folder = tempfile::tempdir().unwrap();
    let system_wide = PtSetup { system_wide: true, ..PtSetup::PERF_DEFAULT };
    for (arch, units) in [
        (
            Arch::Aarch64,
            [Unit::Etm(EtmSetup::new(Sink::Etr)), Unit::Etm(EtmSetup::new(Sink::Trbe))],
        ),
        (Arch::X86_64, [Unit::Pt(PtSetup::PERF_DEFAULT), Unit::Pt(system_wide)]),
    ] {
        let run = trace_threads(arch, &[], &folder.path().join(arch.name()));
        assert!(run.modules.len() >= 3, "the program is not linked dynamically");
        for (unit, cpus) in [(units[0], None), (units[0], Some(3)), (units[1], Some(3))] {
            let processes = vec![Process::of(&run, 0), Process::of(&run, 0x1234_0000)];
            let scenario = Scenario {
                processes,
                cpus,
                slice: 20_000,
                interrupts: 7000,
                ..Scenario::single(&run)
            };
            let (path, truth) = record_and_check(&scenario, unit, folder.path());
            assert_perf_agrees(&path, &truth);
        }
    }
}

#[test]
#[ignore = "needs qemu-user and gcc-aarch64-linux-gnu"]
fn an_exec_between_real_programs_at_one_address_is_exact_without_a_clock() {
    let folder = tempfile::tempdir().unwrap();
    for (arch, unit) in [
        (Arch::Aarch64, Unit::Etm(EtmSetup::new(Sink::Etr))),
        (Arch::X86_64, Unit::Pt(PtSetup::UNCOMPRESSED)),
    ] {
        let (first, second) = (
            trace_threads(arch, &["-static"], &folder.path().join("first")),
            trace_workload(Workload::Zstd, arch),
        );
        let mut scenario = Scenario { interrupts: 5000, cpus: None, ..Scenario::single(&first) };
        scenario.processes[0].programs.push(Program { run: &second, shift: 0 });
        record_and_check(&scenario, unit, folder.path());
    }
}

#[test]
#[ignore = "needs qemu-user, gcc-aarch64-linux-gnu and lld-19"]
fn any_linker_and_page_size_works_through_fork_and_exec() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("/usr/bin/ld.lld-19", folder.path().join("ld")).unwrap();
    let lld = format!("-B{}", folder.path().display());
    for (arch, unit) in [
        (Arch::Aarch64, Unit::Etm(EtmSetup::new(Sink::Etr))),
        (Arch::X86_64, Unit::Pt(PtSetup::PERF_DEFAULT)),
    ] {
        let first = trace_threads(
            arch,
            &[&lld, "-Wl,-z,max-page-size=65536"],
            &folder.path().join("with-lld"),
        );
        let second = trace_threads(
            arch,
            &["-static", "-Wl,-z,separate-code"],
            &folder.path().join("with-ld"),
        );
        for seed in 0..3 {
            record_and_check(&busy_machine(&first, &second, 0, Some(4), seed), unit, folder.path());
        }
    }
}
