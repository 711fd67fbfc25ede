use std::collections::BTreeMap;
use std::fs;
use std::io::BufReader;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::Command;

use etmtrace_aggregate::{Counts, autofdo};
use etmtrace_capture::FileBytes;
use etmtrace_capture::perf_data::PerfData;
use etmtrace_decode::{
    Cache, Decoded, DiskLoader, Flow, Images, ListedPacket, Options, Recording, StreamId,
};
use etmtrace_fixtures::Truth;
use proptest::test_runner::{Config, RngSeed};

pub fn corpus(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/corpus").join(path);
    assert!(path.exists(), "{} is missing", path.display());
    path
}

pub fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/samples").join(name)
}

pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

pub fn name_of(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

pub fn read_xz(path: &Path) -> String {
    let mut text = Vec::new();
    lzma_rs::xz_decompress(&mut BufReader::new(fs::File::open(path).unwrap()), &mut text).unwrap();
    String::from_utf8(text).unwrap()
}

/// An emulator is much slower, so it gets fewer cases.
pub fn seeded(cases: u32) -> Config {
    Config {
        cases: if runner().is_some() { cases.div_ceil(16) } else { cases },
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    }
}

pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        // A developer's own servers are never asked.
        if command.get_envs().all(|(name, _)| name != "DEBUGINFOD_URLS") {
            command.env_remove("DEBUGINFOD_URLS");
        }
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code().unwrap(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    /// Checks the exit status, and that stderr has each of `words`.
    #[track_caller]
    pub fn expect(self, code: i32, words: &[&str]) -> Self {
        assert_eq!(self.code, code, "{}", self.stderr);
        words.iter().for_each(|word| {
            assert!(self.stderr.contains(word), "no `{word}` in:\n{}", self.stderr)
        });
        self
    }
}

/// The emulator that runs the tests, if they are built for another machine.
fn runner() -> Option<std::ffi::OsString> {
    std::env::var_os("ETMTRACE_RUNNER")
}

pub fn etmtrace_command() -> Command {
    let program = env!("CARGO_BIN_EXE_etmtrace");
    let runner = runner();
    let mut command = Command::new(runner.as_deref().unwrap_or(program.as_ref()));
    command.args(runner.map(|_| program));
    command
}

/// Runs the command with arguments that are strings or paths.
macro_rules! etmtrace {
    ($($argument:expr),*) => {
        $crate::support::Outcome::of($crate::support::etmtrace_command()$(.arg(&$argument))*)
    };
}
pub(crate) use etmtrace;

/// `START END COUNT` lines, with each joined to the one before if it starts at that one's end.
pub fn merged_ranges(listing: &str) -> Vec<(u64, u64, u64)> {
    let mut merged: Vec<(u64, u64, u64)> = Vec::new();
    for line in listing.lines().filter(|line| !line.starts_with('#')) {
        let [start, end, count] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("bad line: {line}")
        };
        let hex = |text| u64::from_str_radix(text, 16).unwrap();
        match (merged.last_mut(), count.parse::<u64>().unwrap()) {
            (Some(last), count) if last.1 == hex(start) => {
                (last.1, last.2) = (hex(end), last.2 + count)
            }
            (_, count) => merged.push((hex(start), hex(end), count)),
        }
    }
    merged
}

pub fn open(path: &Path) -> Recording {
    if path.is_dir() {
        return Recording::from_snapshot(&|name| FileBytes::open(&path.join(name))).unwrap();
    }
    Recording::from_perf_data(&PerfData::parse(FileBytes::open(path).unwrap()).unwrap()).unwrap()
}

pub fn for_each_packet(
    recording: &Recording,
    stream: StreamId,
    mut visit: impl FnMut(ListedPacket<'_>),
) {
    let _ = etmtrace_decode::packets(recording, stream, |packet| {
        visit(packet);
        ControlFlow::<()>::Continue(())
    });
}

/// The flow of a recording's only stream: `10-1c` for a range, `18>40` for a branch, and the name
/// of each gap and suspect.
pub fn flow(recording: &Recording) -> String {
    let loader = DiskLoader::new(Vec::new());
    let mut words = Vec::new();
    let _ = etmtrace_decode::follow(&Images::new(recording, &loader), StreamId(0), |flow| {
        words.push(match flow {
            Flow::Range { start, end, .. } => format!("{start:x}-{end:x}"),
            Flow::Branch { from, to, .. } => format!("{from:x}>{to:x}"),
            Flow::Gap(cause) => format!("{cause:?}").split('(').next().unwrap().into(),
            Flow::Suspect(suspect) => format!("{suspect:?}"),
        });
        ControlFlow::<()>::Continue(())
    });
    decode_every_way(recording);
    words.join(" ")
}

pub fn decode(
    recording: &Recording,
    cache: Cache,
    chunk_size: Option<usize>,
    threads: usize,
) -> Decoded {
    let loader = DiskLoader::new(Vec::new());
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
    pool.install(|| {
        etmtrace_decode::count(
            &Images::new(recording, &loader),
            &Options { cache, chunk_size, progress: None },
        )
    })
}

/// Decodes with each cache, split and thread count, and demands the same result.
#[track_caller]
pub fn decode_every_way(recording: &Recording) -> Decoded {
    let plain = decode(recording, Cache::Off, Some(usize::MAX / 2), 1);
    let ways = [
        (Cache::Normal, None, 1),
        (Cache::Tiny, Some(5000), 2),
        (Cache::Normal, Some(300), 3),
        (Cache::Tiny, Some(16), 1),
    ];
    for (cache, chunk_size, threads) in ways {
        let other = decode(recording, cache, chunk_size, threads);
        assert_eq!(
            (&other.losses, &other.suspects),
            (&plain.losses, &plain.suspects),
            "{cache:?}, chunks of {chunk_size:?}"
        );
        assert!(other == plain, "the counts differ with {cache:?} and chunks of {chunk_size:?}");
    }
    plain
}

/// The AutoFDO text of each binary, without its closing comments.
pub fn profiles(recording: &Recording, decoded: &Decoded) -> BTreeMap<PathBuf, String> {
    let (loader, mut counts) = (DiskLoader::new(Vec::new()), Counts::default());
    counts.add(&Images::new(recording, &loader), decoded, |_| true);
    let text = |profile| {
        let mut text = Vec::new();
        autofdo::write(profile, &mut text).unwrap();
        String::from_utf8(text).unwrap().split("//").next().unwrap().to_owned()
    };
    counts.profiles().map(|profile| (profile.path.clone(), text(profile))).collect()
}

#[track_caller]
pub fn assert_true_counts(recording: &Recording, decoded: &Decoded, truth: &Truth) {
    assert!(decoded.losses.is_empty(), "{:?}", decoded.losses);
    assert_eq!(decoded.weights().map(|(_, count)| count).sum::<u64>(), truth.instructions);
    let expected: BTreeMap<_, _> =
        truth.binaries.iter().map(|(path, counts)| (path.clone(), counts.autofdo())).collect();
    let found = profiles(recording, decoded);
    let lines = |profiles: &BTreeMap<PathBuf, String>| {
        profiles.values().flat_map(|text| text.lines()).map(String::from).collect::<Vec<_>>()
    };
    assert!(
        found == expected,
        "{:?}",
        lines(&found).into_iter().zip(lines(&expected)).find(|(found, expected)| found != expected)
    );
}
