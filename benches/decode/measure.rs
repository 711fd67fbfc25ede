//! Times whole commands, and lays the results out as a Markdown table.

use std::fmt;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use etmtrace_fixtures::tools;

/// The shortest wall time of several runs.
pub fn seconds(command: &mut Command, runs: usize) -> Result<f64> {
    (0..runs).try_fold(f64::INFINITY, |best, _| Ok(best.min(timed(command)?.0)))
}

fn timed(command: &mut Command) -> Result<(f64, String)> {
    let start = Instant::now();
    let output = tools::run(command)?;
    Ok((start.elapsed().as_secs_f64(), output))
}

/// Times a decoder that prints its total, which must be the true one.
pub fn reference(mut command: Command, instructions: u64) -> Result<f64> {
    let (seconds, total) = timed(&mut command)?;
    ensure!(
        total.trim().parse() == Ok(instructions),
        "{command:?} found {total}, not {instructions}"
    );
    Ok(seconds)
}

/// The most that was resident at once, mapped files included.
pub fn peak_megabytes(command: &Command) -> Result<f64> {
    let mut time = Command::new("time");
    time.args(["--format=%M", "--output=/dev/stdout"])
        .arg(command.get_program())
        .args(command.get_args());
    Ok(tools::run(&mut time)?.trim().parse::<f64>()? * 1024.0 / 1e6)
}

pub struct Row {
    pub name: String,
    pub instructions: u64,
    pub megabytes: f64,
    /// On one thread and on two.
    pub seconds: [f64; 2],
    pub peak_megabytes: [f64; 2],
    /// The untraced x86-64 run of the same work.
    pub native: Option<f64>,
    /// `None` if the decoder fails on this trace.
    pub peers: Vec<(&'static str, Option<f64>)>,
}

impl Row {
    pub const HEADING: &str = "\
| Recording | Instructions, millions | MB | 1 thread, s | 2 threads, s | Peak MB, 1 and 2 | Native run, s | Others on 1 thread, s |
|---|--:|--:|--:|--:|--:|--:|---|";
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name, megabytes, seconds: [one, two], peak_megabytes: [peak_one, peak_two], ..
        } = self;
        let peers = self.peers.iter().map(|(name, seconds)| match seconds {
            Some(seconds) => format!("{name} {seconds:.2} ({:.1}x)", seconds / one),
            None => format!("{name} fails"),
        });
        write!(
            f,
            "| {name} | {:.0} | {megabytes:.0} | {one:.3} | {two:.3} ({:.2}x) | {peak_one:.0}, {peak_two:.0} | {} | {} |",
            self.instructions as f64 / 1e6,
            one / two,
            self.native.map(|seconds| format!("{seconds:.3}")).unwrap_or_default(),
            peers.collect::<Vec<String>>().join(", "),
        )
    }
}
