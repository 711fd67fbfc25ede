//! `etmtrace record` with the timer, on the kernel that runs the tests.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use etmtrace_capture::FileBytes;
use etmtrace_capture::perf_data::{PerfData, Record, SampleId};
use etmtrace_decode::{Cache, DiskLoader, Images};
use etmtrace_fixtures::tools;
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

/// A folder that any user can work in, with `etmtrace` and `busy` in it.
pub struct Bench(tempfile::TempDir);

#[derive(Clone, Copy, Debug)]
pub enum User {
    Root,
    Nobody,
}

/// A process that ends with the test.
pub struct Background(pub Child);

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Bench {
    pub fn new() -> Self {
        let bench = Self(tempfile::tempdir().unwrap());
        fs::set_permissions(bench.0.path(), Permissions::from_mode(0o777)).unwrap();
        // A copy written by this process could be open in another test's child, and so not run.
        tools::run(Command::new("cp").arg(env!("CARGO_BIN_EXE_etmtrace")).arg(bench.0.path()))
            .unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-O2", "-pthread", "-fno-omit-frame-pointer", "-Wl,--build-id", "-o"]);
        tools::run(cc.arg(bench.path("busy")).arg(tools::program("busy.c"))).unwrap();
        bench
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A shell command, whose process becomes that of its program.
    pub fn command(&self, user: User, line: &str) -> Command {
        let mut command = Command::new("setpriv");
        if let User::Nobody = user {
            command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]);
        }
        command
            .args(["sh", "-c", &format!("exec {line}")])
            .current_dir(&self.0)
            .env("HOME", self.0.path());
        command
    }

    fn record(&self, user: User, arguments: &str) -> Outcome {
        Outcome::of(
            &mut self.command(user, &format!("./etmtrace record --source timer {arguments}")),
        )
    }

    /// Starts `busy`, and waits for its threads.
    pub fn busy(&self, user: User, work: &str, threads: usize) -> Background {
        let child = self.command(user, &format!("./busy {work} {threads} 60000")).spawn().unwrap();
        let tasks = PathBuf::from(format!("/proc/{}/task", child.id()));
        until(|| entries(&tasks).len() > threads);
        Background(child)
    }

    /// Checks perf's samples by binary and offset against ours, and gives those of `busy`.
    fn assert_perf_agrees(&self) -> u64 {
        let script = "perf script -f -G -F ip,dso --show-mmap-events";
        let listing = tools::run(&mut self.command(User::Root, script)).unwrap();
        let hex =
            |text: &str| u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).unwrap();
        let (mut bases, mut theirs) = (BTreeMap::new(), BTreeMap::new());
        for line in listing.lines() {
            if let Some((_, map)) = line.split_once(": [") {
                let (start, offset) =
                    (map.split('(').next().unwrap(), map.split(' ').nth(2).unwrap());
                bases.insert(hex(start), hex(offset));
            } else {
                let (address, path) = line.trim_end_matches(')').split_once(" (").unwrap();
                let (start, offset) = bases.range(..=hex(address)).next_back().unwrap();
                *theirs.entry((PathBuf::from(path), hex(address) - start + offset)).or_insert(0) +=
                    1;
            }
        }
        let recording = open(&self.path("perf.data"));
        let decoded = decode(&recording, Cache::Normal, None, 1);
        let ours = decoded
            .addresses
            .iter()
            .map(|(at, count)| ((recording.binary(at.binary).path.clone(), at.offset.0), *count));
        assert_eq!(ours.collect::<BTreeMap<_, u64>>(), theirs);
        assert!(decoded.losses.is_empty(), "{:?}", decoded.losses);
        theirs.iter().filter(|((path, _), _)| path.ends_with("busy")).map(|(_, count)| count).sum()
    }
}

pub fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(30), "waited in vain");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn for_each_record(path: &Path, mut visit: impl FnMut(Record<'_>, SampleId)) {
    let file = PerfData::parse(FileBytes::open(path).unwrap()).unwrap();
    file.records()
        .map(|raw| file.parse_record(&raw).unwrap())
        .for_each(|(record, id)| visit(record, id));
}

/// How many samples each thread has.
fn samples(path: &Path) -> BTreeMap<u32, u64> {
    let mut counts = BTreeMap::new();
    for_each_record(path, |record, id| {
        if let Record::Sample(_) = record {
            *counts.entry(id.tid.unwrap()).or_default() += 1;
        }
    });
    counts
}

fn busy_threads(path: &Path) -> usize {
    samples(path).values().filter(|&&count| count > 20).count()
}

#[test]
#[ignore = "needs root, perf events, gcc and perf"]
fn perf_agrees_on_a_command_and_an_attached_process_for_any_user() {
    for user in [User::Root, User::Nobody] {
        let bench = Bench::new();
        bench.record(user, "-- ./busy clock 3 100").expect(0, &["samples to perf.data"]);
        assert!(bench.assert_perf_agrees() > 20, "{user:?}");
        assert_eq!(busy_threads(&bench.path("perf.data")), 3);
        assert_eq!(fs::metadata(bench.path("perf.data")).unwrap().mode() & 0o777, 0o600);

        let busy = bench.busy(user, "clock", 2);
        bench.record(user, &format!("-p {} --duration 500ms", busy.0.id())).expect(0, &[]);
        assert!(bench.assert_perf_agrees() > 5, "{user:?}");
        assert_eq!(busy_threads(&bench.path("perf.data")), 2);

        let thread = *samples(&bench.path("perf.data")).keys().next_back().unwrap();
        bench.record(user, &format!("-t {thread} --duration 300ms")).expect(0, &[]);
        bench.assert_perf_agrees();
        assert!(samples(&bench.path("perf.data")).keys().eq([&thread]));
    }
}

#[test]
#[ignore = "needs root, perf events and gcc"]
fn an_attached_process_is_followed_into_its_later_threads_until_it_ends() {
    let bench = Bench::new();
    let line = "sh -c 'until [ -e perf.data ]; do sleep 0.05; done; ./busy clock 2 100'";
    let shell = Background(bench.command(User::Root, line).spawn().unwrap());
    bench.record(User::Root, &format!("-p {}", shell.0.id())).expect(0, &[]);
    assert!(samples(&bench.path("perf.data")).values().filter(|&&count| count > 200).count() == 2);
}

#[test]
#[ignore = "needs root, perf events, gcc and perf"]
fn cpus_are_recorded_with_the_kernel_and_what_ran_before() {
    let bench = Bench::new();
    let _busy = bench.busy(User::Root, "clock", 2);
    bench.record(User::Root, "-a --scope both --duration 500ms").expect(0, &[]);
    let report =
        tools::run(&mut bench.command(User::Root, "perf script -G -F ip,sym,dso")).unwrap();
    assert!(report.contains("read_clock ("));
    let is_kernel_symbol =
        |line: &str| line.contains("[kernel.kallsyms]") && !line.contains("[unknown]");
    assert!(report.lines().any(is_kernel_symbol));

    bench.record(User::Root, "-C 0 -- taskset 1 ./busy clock 0 100").expect(0, &[]);
    for_each_record(&bench.path("perf.data"), |record, id| {
        assert!(!matches!(record, Record::Sample(_)) || id.cpu == Some(0))
    });
    assert!(busy_threads(&bench.path("perf.data")) > 0);
}

#[test]
#[ignore = "needs root, perf events, gcc and perf"]
fn wall_clock_samples_blocked_threads_where_they_sleep() {
    let bench = Bench::new();
    let sleeping = || {
        let listing =
            tools::run(&mut bench.command(User::Root, "perf script -G -F ip,sym")).unwrap();
        listing.lines().filter(|line| line.contains("nanosleep")).count()
    };
    bench.record(User::Root, "--wall-clock -- ./busy nap 2 500").expect(0, &[]);
    assert!((100..200).contains(&sleeping()), "{}", sleeping());
    assert_eq!(samples(&bench.path("perf.data")).values().filter(|&&count| count >= 50).count(), 3);

    let asleep = bench.busy(User::Root, "nap", 2);
    bench
        .record(User::Root, &format!("--wall-clock -p {} --duration 500ms", asleep.0.id()))
        .expect(0, &[]);
    assert!((98..200).contains(&sleeping()), "{}", sleeping());

    bench.record(User::Root, "-o cpu.data -- ./busy clock 1 200").expect(0, &[]);
    etmtrace!("decode", bench.path("perf.data"), bench.path("cpu.data"))
        .expect(1, &["wall-clock and CPU samples cannot be added"]);
}

#[test]
#[ignore = "needs root, perf events and gcc"]
fn status_and_stdio_pass_through_and_the_last_recording_is_kept() {
    let bench = Bench::new();
    fs::write(bench.path("perf.data"), "last").unwrap();
    for (arguments, code, message) in [
        ("-- ./absent", 127, "cannot run ./absent"),
        ("-- /", 126, "cannot run /"),
        ("-p 0", 1, "process 0 does not exist"),
        ("-t 4294967295", 1, "does not exist"),
        ("-C 9999", 1, "CPU 9999 does not exist"),
        ("--snapshot -- touch ran", 1, "--snapshot needs --source etm or pt"),
        ("-F 0 -- touch ran", 1, "between 1 and"),
        ("-a --per-thread -- touch ran", 1, "--per-thread cannot record whole CPUs"),
        ("-o absent/perf.data -- touch ran", 1, "cannot write absent/perf.data"),
        ("-o absent/ -- touch ran", 1, "names a folder"),
        ("-o - -- touch ran", 1, "give -o a file"),
        ("--duration soon -a", 2, "500ms"),
        ("", 2, "COMMAND"),
    ] {
        bench.record(User::Root, arguments).expect(code, &[message]);
    }
    bench.record(User::Nobody, "-a").expect(1, &["sysctl kernel.perf_event_paranoid=0"]);
    assert_eq!(
        entries(bench.0.path()),
        ["busy", "etmtrace", "perf.data"].map(|name| bench.path(name))
    );

    let outcome = bench.record(User::Root, "-- sh -c 'cat; echo oops >&2; exit 7' <perf.data");
    assert_eq!(outcome.expect(7, &["oops"]).stdout, "last");
    assert_eq!(fs::read(bench.path("perf.data.old")).unwrap(), b"last");
    bench.record(User::Root, "-- sh -c 'kill -PIPE $$'").expect(128 + 13, &[]);
    bench.record(User::Root, "--duration 50ms -o /dev/null -- sleep 60").expect(0, &[]);
}

#[test]
#[ignore = "needs root, perf events and gcc"]
fn signals_and_a_full_disk_leave_a_file_that_decodes() {
    let bench = Bench::new();
    let busy = bench.busy(User::Root, "clock", 1);
    let attach = format!("./etmtrace record --source timer -p {}", busy.0.id());
    let launch = "./etmtrace record --source timer -- ./busy clock 0 60000";
    for (signal, line, code) in [
        (Signal::INT, &attach[..], Some(0)),
        (Signal::TERM, launch, Some(128 + 15)),
        (Signal::KILL, &attach, None),
    ] {
        let path = bench.path(&format!("{}.data", signal.as_raw()));
        let line = line.replace("timer", &format!("timer -o {}", name_of(&path)));
        let mut recorder =
            Background(bench.command(User::Root, &line).stderr(Stdio::null()).spawn().unwrap());
        until(|| path.exists() && busy_threads(&path) > 0);
        kill_process(Pid::from_child(&recorder.0), signal).unwrap();
        assert_eq!(recorder.0.wait().unwrap().code(), code);
        assert_eq!(open(&path).losses().is_empty(), code.is_some());
        etmtrace!("decode", path, "--binary-filter", "busy").expect(0, &["samples"]);
    }
    let line = format!("prlimit --fsize=60000 {attach}");
    Outcome::of(&mut bench.command(User::Root, &line)).expect(1, &["free some space"]);
    etmtrace!("decode", bench.path("perf.data"), "--binary-filter", "busy").expect(0, &["samples"]);
}

#[test]
#[ignore = "needs root, perf events and gcc"]
fn the_vdso_and_the_build_ids_travel_with_the_recording() {
    let bench = Bench::new();
    let busy = bench.busy(User::Root, "clock", 1);
    // A deleted program's build id can come only from the running process.
    fs::create_dir(bench.path("symbols")).unwrap();
    fs::copy(bench.path("busy"), bench.path("symbols/renamed")).unwrap();
    fs::remove_file(bench.path("busy")).unwrap();
    bench.record(User::Root, &format!("-p {} --duration 200ms", busy.0.id())).expect(0, &[]);
    let recording = open(&bench.path("perf.data"));
    let loader = DiskLoader::new(vec![bench.path("symbols")]);
    let images = Images::new(&recording, &loader);
    let decoded = decode(&recording, Cache::Normal, None, 1);
    let found: Vec<_> =
        decoded.weights().map(|(id, _)| images.get(id).unwrap().path.clone()).collect();
    assert!(found.contains(&"[vdso]".into()) && found.contains(&bench.path("symbols/renamed")));
}
