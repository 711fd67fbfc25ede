//! A small program, built, traced and decoded.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use etmtrace_aggregate::{Counts, History, Profile, counts_file};
use etmtrace_fixtures::tools::{self, PROFILING_FLAGS};
use etmtrace_fixtures::{Arch, TrueCounts, profiles};
use tempfile::{TempDir, tempdir};

use crate::support::*;

/// Runs an outside tool with arguments that are strings or paths, and gives all that it printed.
macro_rules! tool {
    ($program:expr $(, $argument:expr)*) => {{
        let outcome = $crate::support::Outcome::of(std::process::Command::new(&$program)$(.arg(&$argument))*).expect(0, &[]);
        [outcome.stdout, outcome.stderr].concat()
    }};
}
pub(crate) use tool;

pub struct Built {
    folder: TempDir,
    pub program: PathBuf,
    pub data: PathBuf,
    pub truth: TrueCounts,
}

impl Built {
    /// `build` is given the program's path, and runs in its folder.
    pub fn new(arch: Arch, build: impl FnOnce(&Path) -> Command) -> Self {
        let folder = tempdir().unwrap();
        let path = |name| fs::canonicalize(folder.path()).unwrap().join(name);
        let (program, data) = (path("ratios"), path("perf.data"));
        tools::run(build(&program).current_dir(folder.path())).unwrap();
        let truth = profiles::record(arch, &program, &[], &data).unwrap().binaries.remove(&program);
        Self { folder, program, data, truth: truth.unwrap() }
    }

    /// `ratios.c`, from the command that `compiler` gives.
    pub fn ratios(arch: Arch, compiler: fn(Arch, &Path) -> Command, flags: &[&str]) -> Self {
        Self::new(arch, |program| {
            let mut command = compiler(arch, program);
            command.args(flags).arg(tools::program("ratios.c"));
            command
        })
    }

    pub fn with_clang(arch: Arch, flags: &[&str]) -> Self {
        Self::ratios(arch, tools::clang, &[&PROFILING_FLAGS, flags].concat())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The file that `input` decodes to.
    #[track_caller]
    pub fn decode_from(&self, input: &Path, format: &str) -> PathBuf {
        let output = self.path(format);
        etmtrace!("decode", input, "-f", format, "-o", output, "--strict").expect(0, &[]);
        output
    }

    #[track_caller]
    pub fn decode(&self, format: &str) -> PathBuf {
        self.decode_from(&self.data, format)
    }

    #[track_caller]
    pub fn text(&self) -> String {
        fs::read_to_string(self.decode("llvm-text")).unwrap()
    }

    /// A counts file of this run, changed.
    pub fn changed(&self, is_sampled: bool, change: impl Fn(&mut Profile)) -> PathBuf {
        let (counts, history) =
            counts_file::read(&fs::read(self.decode("counts")).unwrap()).unwrap();
        let changed = |mut profile| {
            change(&mut profile);
            profile
        };
        let (counts, path): (Counts, _) =
            (counts.into_iter().map(changed).collect(), self.path("changed"));
        let history = History { is_sampled, ..history };
        counts_file::write(&counts, &history, &mut fs::File::create(&path).unwrap()).unwrap();
        path
    }

    /// The counts of a run `factor` times as long.
    pub fn multiplied(&self, factor: u64) -> PathBuf {
        self.changed(false, |profile| {
            profile.weight *= factor;
            profile.spans.iter_mut().for_each(|(_, times)| *times *= factor);
            profile.edges.iter_mut().for_each(|(_, times)| *times *= factor);
        })
    }
}

/// How often each function of an LLVM text profile was entered.
pub fn entries_in(text: &str) -> BTreeMap<&str, u64> {
    let heads = text.lines().filter(|line| !line.starts_with(' '));
    heads
        .map(|line| {
            (line.split(':').next().unwrap(), line.rsplit(':').next().unwrap().parse().unwrap())
        })
        .collect()
}

/// What is true of `ratios.c`, whatever built it.
#[track_caller]
pub fn assert_true_calls(text: &str) {
    let entries = [
        ("common", 925),
        ("complain", 10),
        ("guarded", 1000),
        ("main", 1),
        ("often", 875),
        ("rare", 75),
        ("seldom", 125),
        ("spin", 1),
    ];
    assert_eq!(entries_in(text), entries.into(), "{text}");
    for calls in [
        " often:875 seldom:125\n",
        " rare:75\n",
        " common:800\n",
        " common:125\n",
        " complain:10\n",
        ": choose:",
    ] {
        assert!(text.contains(calls), "no `{calls}` in:\n{text}");
    }
    assert!(!text.contains("spin:499") && !text.contains(" guarded:10\n"), "{text}");
}
