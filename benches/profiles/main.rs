//! Measures the profiles that compilers take: what they gain, and how fast they are made.
//!
//! `cargo bench --bench profiles` runs everything. Words after `--` keep only the cases whose name
//! has them all: `gain`, `convert`, `sqlite`, `lua`, `rust`.

mod convert;
mod gain;
#[allow(dead_code)]
#[path = "../decode/measure.rs"]
mod measure;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use etmtrace_fixtures::workloads::Workload;
use etmtrace_fixtures::{Arch, tools};

fn main() -> Result<()> {
    let words: Vec<String> =
        std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    let wants = |name: &str| words.iter().all(|word| name.contains(word));
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("profiles");
    fs::create_dir_all(&folder)?;
    let workloads = [Workload::Sqlite, Workload::Lua];
    println!("{}", gain::HEADING);
    for workload in workloads.into_iter().filter(|w| wants(&format!("gain {}", w.name()))) {
        println!("{}", gain::measure(workload, &folder.join(workload.name()))?);
    }
    println!("\n{}", convert::HEADING);
    if wants("convert sqlite") {
        println!("{}", convert::sqlite(&folder.join("sqlite"))?);
    }
    if wants("convert rust") {
        println!("{}", convert::rust(&folder.join("rust"))?);
    }
    Ok(())
}

fn decode(input: &Path, format: &str, output: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_etmtrace"));
    command.arg("decode").arg(input).args(["--strict", "-f", format, "-o"]).arg(output);
    command
}

/// A workload's library, compiled one way.
struct Build<'a> {
    workload: Workload,
    flags: Vec<&'a str>,
    objects: Vec<PathBuf>,
    folder: PathBuf,
}

impl<'a> Build<'a> {
    /// Objects are reused unless `flags` name a sample profile, which may have changed.
    fn new(workload: Workload, flags: &[&'a str], folder: PathBuf) -> Result<Self> {
        let reuse = !flags.iter().any(|flag| flag.starts_with("-fprofile-sample-use"));
        let objects = workload.library()?.compile(Arch::X86_64, flags, &folder, reuse)?;
        Ok(Self { workload, flags: flags.to_vec(), objects, folder })
    }

    fn link(&self, driver: &Path) -> Result<PathBuf> {
        let program = self.folder.join(driver.file_stem().unwrap_or_default());
        let mut clang = tools::clang(Arch::X86_64, &program);
        clang.args(self.workload.library()?.flags).args(&self.flags).arg(driver);
        tools::run(clang.args(&self.objects).arg("-lm"))?;
        Ok(program)
    }
}
