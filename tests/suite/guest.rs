//! The AUX path on a real kernel: `guest/scenarios` run under QEMU, with a stand-in trace unit.
//!
//! `GUEST_KERNEL` chooses Debian's 6.1 or 6.12. `GUEST_ARM64_BINARY` names an aarch64 build of
//! etmtrace, and makes the guest arm64.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use etmtrace_capture::FileBytes;
use etmtrace_capture::perf_data::{Attr, PerfData, Record, aux_flag};
use etmtrace_fixtures::{Arch, EtmSetup, PtSetup, Run, Scenario, Sink, Truth, Unit, peers, tools};
use object::{Object, ObjectSymbol};

use crate::record::for_each_record;
use crate::support::*;

const SOURCES: [&str; 2] = ["pt", "etm"];

struct Guest {
    arch: Arch,
    kernel: String,
    /// The files that it was given, and those that it made.
    root: PathBuf,
    results: PathBuf,
    /// What the stand-in repeats. Its length is odd, so that it never lines up with a ring.
    random: Vec<u8>,
    /// What the fixture's trace holds.
    truth: Truth,
}

static GUEST: LazyLock<Guest> = LazyLock::new(|| {
    let kernel = std::env::var("GUEST_KERNEL").unwrap_or("6.12".into());
    let (arch, debian_arch, binary) = match std::env::var("GUEST_ARM64_BINARY") {
        Ok(binary) => (Arch::Aarch64, "arm64", binary),
        Err(_) => (Arch::X86_64, "amd64", env!("CARGO_BIN_EXE_etmtrace").into()),
    };
    let folder =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("guest-{debian_arch}-{kernel}"));
    let (root, results) = (folder.join("root"), folder.join("results"));
    let _ = fs::remove_dir_all(&folder);
    ["bin", "replay"].iter().for_each(|name| fs::create_dir_all(root.join(name)).unwrap());
    let guest = Path::new(env!("CARGO_MANIFEST_DIR")).join("guest");
    fs::copy(guest.join("scenarios"), root.join("scenarios")).unwrap();
    fs::copy(binary, root.join("bin/etmtrace")).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let random: Vec<u8> = (0..100_003).map(|_| rng.u8(1..)).collect();
    fs::write(root.join("replay/random"), &random).unwrap();
    let truth = add_fixture(arch, &root, &folder);
    tools::run(
        Command::new(guest.join("boot")).args([debian_arch, &kernel]).args([&root, &results]),
    )
    .unwrap();
    Guest { arch, kernel, root, results, random, truth }
});

/// Builds `busy`, and the trace of one run of it.
fn add_fixture(arch: Arch, root: &Path, scratch: &Path) -> Truth {
    let busy = root.join("bin/busy");
    tools::run(
        tools::compiler(arch, &busy).args(["-static", "-pthread"]).arg(tools::program("busy.c")),
    )
    .unwrap();
    let run = Run::trace(arch, &busy, &["count", "0", "5000"], scratch).unwrap();
    // A replayed clock would not be the guest's.
    let unit = match arch {
        Arch::X86_64 => Unit::Pt(PtSetup { tsc: false, mtc: false, ..PtSetup::PERF_DEFAULT }),
        Arch::Aarch64 => Unit::Etm(EtmSetup::new(Sink::Etr)),
    };
    let recording = scratch.join("fixture.data");
    let truth =
        Scenario { interrupts: 10_000, ..Scenario::single(&run) }.record(unit, &recording).unwrap();
    fs::rename(peers::extract_trace(&recording).unwrap(), root.join("replay/fixture")).unwrap();
    truth
}

fn result(name: &str, extension: &str) -> PathBuf {
    GUEST.results.join(name).with_extension(extension)
}

fn text(name: &str, extension: &str) -> String {
    fs::read_to_string(result(name, extension)).unwrap().trim().into()
}

fn counter(name: &str, counter: &str) -> usize {
    text(name, counter).parse().unwrap()
}

#[track_caller]
fn expect(name: &str, status: i32, words: &[&str]) {
    let log = text(name, "log");
    let is_expected =
        log.ends_with(&format!("status {status}")) && words.iter().all(|word| log.contains(word));
    assert!(is_expected, "{name}: {log}");
}

fn main_event(name: &str) -> Attr {
    PerfData::parse(FileBytes::open(&result(name, "data")).unwrap()).unwrap().attrs()[0].clone()
}

/// Each ring's buffers by CPU, with their offsets. The replayed bytes have no zeros but padding.
fn buffers(name: &str) -> BTreeMap<Option<u32>, Vec<(usize, Vec<u8>)>> {
    let mut rings: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for_each_record(&result(name, "data"), |record, _| {
        if let Record::Auxtrace(trace) = record {
            let length = trace.data.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
            rings
                .entry(trace.cpu)
                .or_default()
                .push((trace.offset as usize, trace.data[..length].into()));
        }
    });
    rings
}

fn is_replay_from(start: usize, bytes: &[u8]) -> bool {
    bytes.iter().eq(GUEST.random.iter().cycle().skip(start % GUEST.random.len()).take(bytes.len()))
}

/// Checks that every ring holds the replay from its start, and gives their total size.
#[track_caller]
fn unbroken_bytes(name: &str) -> usize {
    let ring_size = |buffers: Vec<(usize, Vec<u8>)>| {
        buffers.iter().fold(0, |position, (offset, bytes)| {
            assert!(*offset == position && is_replay_from(position, bytes), "{name}: at {offset}");
            position + bytes.len()
        })
    };
    buffers(name).into_values().map(ring_size).sum()
}

/// Checks that the recording has every byte that the stand-in emitted, and gives its rings.
#[track_caller]
fn exact_rings(name: &str) -> Vec<Option<u32>> {
    expect(name, 0, &[]);
    assert!(counter(name, "emitted") > 0, "{name}");
    assert_eq!(unbroken_bytes(name), counter(name, "emitted"), "{name}");
    buffers(name).into_keys().collect()
}

fn count_aux_records(name: &str, is_counted: impl Fn(u64, u64) -> bool) -> usize {
    let mut count = 0;
    for_each_record(&result(name, "data"), |record, _| {
        count += usize::from(matches!(record, Record::Aux(aux) if is_counted(aux.size, aux.flags)));
    });
    count
}

#[test]
#[ignore = "needs a guest"]
fn every_kind_of_target_is_captured_exactly() {
    for source in SOURCES {
        for (mode, rings) in [
            ("per-cpu", &[Some(0), Some(1)][..]),
            ("system", &[Some(0), Some(1)]),
            ("per-thread", &[None]),
            ("cpu", &[Some(1)]),
        ] {
            assert_eq!(exact_rings(&format!("{source}-{mode}")), rings, "{source}-{mode}");
        }
        exact_rings(&format!("{source}-attached"));
    }
    assert_eq!(exact_rings("one-cpu-left"), [Some(0)]);
    expect("cpu-returns", 0, &["missed CPUs: 1"]);
    exact_rings("unprivileged");
    assert!(main_event("unprivileged").aux_watermark < main_event("pt-system").aux_watermark);
}

#[test]
#[ignore = "needs a guest"]
fn rings_wrap_and_tracing_carries_on_after_each_truncation() {
    for source in SOURCES {
        let wrapping = format!("{source}-wrapping");
        exact_rings(&wrapping);
        assert!(counter(&wrapping, "emitted") > 64 << 10);
        for cpu in 0..2 {
            let name = format!("{source}-truncated-{cpu}");
            assert_eq!(exact_rings(&name), [Some(cpu)]);
            let truncations = count_aux_records(&name, |_, flags| flags & aux_flag::TRUNCATED != 0);
            // Without the watermark's wake-ups, the recorder would look only ten times a second.
            assert!(buffers(&name)[&Some(cpu)].len() > 20, "{name}");
            expect(&name, 0, &[&format!("truncations: {truncations} (")]);
        }
    }
}

#[test]
#[ignore = "needs a guest"]
fn snapshots_hold_the_newest_trace() {
    const RING: usize = 16 << 10;
    for source in SOURCES {
        exact_rings(&format!("{source}-unwrapped-snapshot"));
        for (mode, count) in [("snapshot", 1), ("signalled-snapshot", 2)] {
            let name = format!("{source}-{mode}");
            let (snapshots, emitted) = (&buffers(&name)[&Some(0)], counter(&name, "emitted"));
            assert_eq!(
                snapshots.iter().map(|(_, bytes)| bytes.len()).collect::<Vec<_>>(),
                vec![RING; count]
            );
            assert!(is_replay_from(emitted - RING, &snapshots[count - 1].1), "{name}");
            assert!(
                (0..=emitted - RING + 1 - count)
                    .any(|start| is_replay_from(start, &snapshots[0].1))
            );
        }
    }
}

#[test]
#[ignore = "needs a guest"]
fn a_shared_sink_is_flushed_on_a_timer() {
    for name in ["etr-system", "etr-command"] {
        exact_rings(name);
        expect(name, 0, &["flushes: "]);
    }
    // Events on whole CPUs stop only when the recorder stops them.
    assert!(count_aux_records("etr-system", |size, _| size > 0) > 4);
    let strobed = main_event("etr-command");
    assert_eq!((strobed.config, strobed.config2), (0x1000_4003, 0xa0fd_0001_5e1f_00d1));
    assert_eq!(main_event("etm-system").config2, 0, "each CPU must get its own TRBE");
}

#[test]
#[ignore = "needs a guest"]
fn filters_and_bursts_reach_the_trace_unit() {
    exact_rings("filtered");
    let busy = fs::read(GUEST.root.join("bin/busy")).unwrap();
    let busy = object::File::parse(&*busy).unwrap();
    let symbol = busy.symbol_by_name("is_prime").unwrap();
    assert_eq!(text("filtered", "filters"), format!("{:x} {:x}", symbol.address(), symbol.size()));

    if GUEST.kernel == "6.1" {
        return expect("bursts", 1, &["cannot pause and resume"]);
    }
    exact_rings("bursts");
    assert!(counter("bursts", "pauses") > 3);
    // A tenth of 400 ms, at no more than 1001 bytes a millisecond, with room for chance.
    assert!(counter("bursts", "emitted") < 120_000);
}

#[test]
#[ignore = "needs a guest"]
fn a_replayed_fixture_decodes_to_its_true_counts_and_perf_agrees() {
    for name in ["fixture", "fixture-per-thread", "fixture-snapshot"] {
        expect(name, 0, &[]);
        let (recording, truth) = (result(name, "data"), &GUEST.truth);
        let profile = etmtrace!("decode", recording, "--strict", "--symdir", GUEST.root)
            .expect(0, &[])
            .stdout;
        assert!(
            profile.split("//").next().unwrap()
                == truth.binaries.values().next().unwrap().autofdo()
        );

        let mut perf = Command::new("perf");
        perf.args(["script", "--itrace=i1i", "-F", "ip,dso", "--symfs"]).arg(&GUEST.root);
        let listing =
            tools::run(perf.arg("-i").arg(recording).env("HOME", &GUEST.results)).unwrap();
        assert_eq!(listing.matches("/bin/busy").count() as u64, truth.instructions);
    }
}

#[test]
#[ignore = "needs a guest"]
fn a_kill_or_a_full_disk_keeps_what_came_before() {
    expect("full-disk", 1, &["No space left on device"]);
    for name in ["killed", "full-disk"] {
        assert!(unbroken_bytes(name) > 32 << 10, "{name}");
        assert!(open(&result(name, "data")).stored_bytes() > 32 << 10, "{name}");
    }
}

#[test]
#[ignore = "needs a guest"]
fn each_refusal_names_its_remedy() {
    for (name, remedy) in [
        ("paranoid", "sysctl kernel.perf_event_paranoid=2"),
        ("lock-limit", "sysctl kernel.perf_event_mlock_kb="),
        ("foreign", "belongs to another user"),
        ("busy", "busy with another recording"),
        ("no-sink", "modprobe -a coresight-tmc"),
        ("offline", "tee /sys/devices/system/cpu/cpu1/online"),
    ] {
        expect(name, 1, &[remedy]);
        assert!(!result(name, "data").exists(), "{name}");
    }
    exact_rings("lock-limit-raised");
    expect("check", 0, &["Intel PT        yes", "sink trbe0", "address filters yes"]);
    expect("check-paranoid", 1, &["perf_event_paranoid=2"]);
    expect("timer", 0, &["samples"]);
    let log = text("dmesg", "");
    assert!(!log.contains("WARNING:") && !log.contains("BUG:"), "{log}");
}

type Fields = BTreeMap<String, String>;

/// The fields that differ, as `+name` if only we set them, `-name` if only perf does, or `name`.
fn differences(ours: &Fields, theirs: &Fields) -> String {
    let names: std::collections::BTreeSet<&String> = ours.keys().chain(theirs.keys()).collect();
    let words = names.into_iter().filter_map(|name| match (ours.get(name), theirs.get(name)) {
        (Some(_), None) => Some(format!("+{name}")),
        (None, Some(_)) => Some(format!("-{name}")),
        (ours, theirs) => (ours != theirs).then(|| name.clone()),
    });
    words.collect::<Vec<_>>().join(" ")
}

/// Our two events, and perf's main event and the union of its others.
fn events_of(name: &str) -> ([Fields; 2], [Fields; 2]) {
    let name_unions = |text: String| {
        text.replace("{ sample_period, sample_freq }", "period")
            .replace("{ bp_len, config2 }", "config2")
    };
    let field = |text: &str, separator| {
        text.trim().split_once(separator).map(|(name, value)| (name.into(), value.trim().into()))
    };
    let listing =
        tools::run(Command::new("perf").args(["evlist", "-v", "-i"]).arg(result(name, "data")))
            .unwrap();
    let listing = name_unions(listing);
    let ours = listing
        .lines()
        .filter_map(|line| line.split_once(": "))
        .map(|(_, fields)| fields.split(", ").filter_map(|text| field(text, ':')).collect());
    let (log, mut theirs) =
        (name_unions(text(&format!("{name}-perf"), "log")), <[Fields; 2]>::default());
    for (index, block) in log.split("perf_event_attr:\n").skip(1).enumerate() {
        let lines = block.lines().take_while(|line| line.starts_with("  "));
        theirs[index.min(1)].extend(lines.filter_map(|line| field(line, ' ')));
    }
    (ours.take(2).collect::<Vec<Fields>>().try_into().unwrap(), theirs)
}

/// `docs/recording.md` explains each of these.
#[test]
#[ignore = "needs a guest"]
fn attributes_differ_from_perfs_only_as_documented() {
    let ([trace, side_band], [perf_trace, perf_side_band]) = events_of("attributes");
    let ([timer, timer_side_band], [perf_timer, _]) = events_of("timer-attributes");
    // perf has the timer's side-band on the timer itself.
    let timer =
        timer_side_band.into_iter().filter(|(name, _)| name != "config").chain(timer).collect();
    let expected = match GUEST.arch {
        Arch::X86_64 => [
            "",
            "+build_id -ksymbol",
            "+build_id +exclude_callchain_kernel -freq -ksymbol period sample_type",
        ],
        Arch::Aarch64 => [
            "+aux_watermark",
            "+build_id -ksymbol sample_type",
            "+build_id +exclude_callchain_kernel -freq -ksymbol period -sample_regs_user sample_type",
        ],
    };
    let pairs = [(trace, perf_trace), (side_band, perf_side_band), (timer, perf_timer)];
    assert_eq!(pairs.map(|(ours, theirs)| differences(&ours, &theirs)), expected);
}
