//! Times the step from counts to an LLVM profile, beside llvm-profgen.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use etmtrace_fixtures::tools::{self, PROFILING_FLAGS};
use etmtrace_fixtures::workloads::Workload;
use etmtrace_fixtures::{Arch, profiles};

use crate::measure::{peak_megabytes, seconds};
use crate::{Build, decode};

pub const HEADING: &str = "\
| Binary | DWARF, MB | Ranges | etmtrace, s: 1 thread, all | llvm-profgen, s | Peak MB: etmtrace, llvm-profgen | Overlap |
|---|--:|--:|--:|--:|--:|--:|";

pub fn sqlite(folder: &Path) -> Result<String> {
    let build = Build::new(Workload::Sqlite, &PROFILING_FLAGS, folder.join("plain"))?;
    row("SQLite", &build.link(&Workload::Sqlite.driver())?, &["20"], 99.0, folder)
}

/// The large binary is this program, built with all its debug information.
pub fn rust(folder: &Path) -> Result<String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let program = folder.join("debug/etmtrace");
    if !program.exists() {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--locked", "--bin", "etmtrace", "--target-dir"]).arg(folder);
        cargo.env("CARGO_PROFILE_DEV_DEBUG", "full").env("CARGO_INCREMENTAL", "1");
        cargo.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", "-Zdebug-info-for-profiling");
        tools::run(cargo.current_dir(root))?;
    }
    let samples = root.join("fixtures/samples");
    let (data, samples) = (samples.join("primes.data"), samples.to_string_lossy());
    let data = data.to_string_lossy();
    let arguments = [
        "decode",
        &data,
        "-j1",
        "-f",
        "llvm-text",
        "--binary-filter",
        "pri.*s$",
        "--symdir",
        &samples,
    ];
    // Rust has many copies of one function, which we add up and llvm-profgen does not.
    row("etmtrace (Rust)", &program, &arguments, 95.0, folder)
}

fn row(
    name: &str,
    program: &Path,
    arguments: &[&str],
    least_overlap: f64,
    folder: &Path,
) -> Result<String> {
    let program = &fs::canonicalize(program)?;
    let [data, counts, ours, theirs] =
        ["convert.data", "convert.counts", "ours.prof", "theirs.prof"]
            .map(|name| folder.join(name));
    let truth = &profiles::record(Arch::X86_64, program, arguments, &data)?.binaries[program];
    tools::run(&mut decode(&data, "counts", &counts))?;
    let (mut etmtrace, mut profgen) =
        (decode(&counts, "llvm", &ours), profiles::profgen(program, truth, &theirs)?);
    let (all, peer) = (seconds(&mut etmtrace, 10)?, seconds(&mut profgen, 3)?);
    let one = seconds(decode(&counts, "llvm", &ours).arg("-j1"), 10)?;
    let overlap = profiles::overlap(&theirs, &ours)?;
    ensure!(overlap >= least_overlap, "{name}: the profiles overlap by only {overlap}%");
    Ok(format!(
        "| {name} | {:.0} | {} | {one:.3}, {all:.3} | {peer:.2} ({:.0}x, {:.0}x) | {:.0}, {:.0} | {overlap:.2}% |",
        dwarf_bytes(program)? as f64 / 1e6,
        truth.ranges.len(),
        peer / one,
        peer / all,
        peak_megabytes(&etmtrace)?,
        peak_megabytes(&profgen)?,
    ))
}

fn dwarf_bytes(program: &Path) -> Result<u64> {
    let sections = tools::run(Command::new("llvm-size-19").arg("-A").arg(program))?;
    let debug = sections.lines().filter(|line| line.starts_with(".debug_"));
    Ok(debug.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum())
}
