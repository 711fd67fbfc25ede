//! Traces, decodes, rebuilds and times a program, beside instrumented PGO.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use etmtrace_fixtures::tools::{self, PROFILING_FLAGS};
use etmtrace_fixtures::workloads::Workload;
use etmtrace_fixtures::{Arch, profiles};

use crate::{Build, decode};

pub const HEADING: &str = "\
| Program | -O2, ms | Saved by instrumented PGO | Saved by etmtrace | Share of instrumented PGO's gain | In each third of the runs | Instructions saved: instrumented, etmtrace |
|---|--:|--:|--:|--:|--:|--:|";

/// The builds take turns and are compared within each, so that a noisy spell falls on all of them.
const TURNS: usize = 450;
const TRAINING_ROUNDS: &str = "20";
const COUNTED_ROUNDS: &str = "5";
const TIMED_ROUNDS: &str = "15";

pub fn measure(workload: Workload, folder: &Path) -> Result<String> {
    let (plain, traced, instrumented) = std::thread::scope(|scope| {
        let instrumented = scope.spawn(|| with_instrumentation(workload, folder));
        let plain = Build::new(workload, &PROFILING_FLAGS, folder.join("plain"))?;
        let traced = with_trace(&plain, folder)?;
        anyhow::Ok((held_out(&plain)?, traced, instrumented.join().expect("no panic")?))
    })?;
    let mut programs = [plain, instrumented, traced];
    let mut checksum = None;
    let mut run = |program: &mut Command| {
        let output = tools::run(program)?;
        let (sum, milliseconds) = output.trim().split_once('\n').context("no time was printed")?;
        ensure!(*checksum.get_or_insert(sum.to_owned()) == sum, "{program:?} gives another result");
        Ok(milliseconds.parse::<f64>()?)
    };
    let turn = |_| programs.iter_mut().map(&mut run).collect::<Result<Vec<f64>>>();
    let turns = (0..TURNS).map(turn).collect::<Result<Vec<_>>>()?;

    let saved = |turns: &[Vec<f64>], build: usize| {
        median(turns.iter().map(|turn| 1.0 - turn[build] / turn[0]))
    };
    let share = |turns: &[Vec<f64>]| format!("{:.0}%", 100.0 * saved(turns, 2) / saved(turns, 1));
    let count =
        |program: &Command| {
            let data = folder.join("held-out.data");
            Ok(profiles::record(
                Arch::X86_64,
                program.get_program().as_ref(),
                &[COUNTED_ROUNDS],
                &data,
            )?
            .instructions as f64)
        };
    let instructions = programs.iter().map(count).collect::<Result<Vec<f64>>>()?;
    Ok(format!(
        "| {} | {:.1} | {:.1}% | {:.1}% | {} | {} | {:.1}%, {:.1}% |",
        workload.name(),
        median(turns.iter().map(|turn| turn[0])),
        100.0 * saved(&turns, 1),
        100.0 * saved(&turns, 2),
        share(&turns),
        turns.chunks(TURNS / 3).map(share).collect::<Vec<String>>().join(", "),
        100.0 * (1.0 - instructions[1] / instructions[0]),
        100.0 * (1.0 - instructions[2] / instructions[0]),
    ))
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn held_out(build: &Build<'_>) -> Result<Command> {
    let driver = tools::program(&format!("{}_held_out.c", build.workload.name()));
    let mut command = Command::new(build.link(&driver)?);
    command.arg(TIMED_ROUNDS);
    Ok(command)
}

fn with_trace(plain: &Build<'_>, folder: &Path) -> Result<Command> {
    let (data, profile) = (folder.join("perf.data"), folder.join("traced.prof"));
    profiles::record(
        Arch::X86_64,
        &plain.link(&plain.workload.driver())?,
        &[TRAINING_ROUNDS],
        &data,
    )?;
    tools::run(&mut decode(&data, "llvm", &profile))?;
    let used = format!("-fprofile-sample-use={}", profile.display());
    let flags = [&PROFILING_FLAGS[..], &[&used, "-fsample-profile-use-profi"]].concat();
    held_out(&Build::new(plain.workload, &flags, folder.join("traced"))?)
}

fn with_instrumentation(workload: Workload, folder: &Path) -> Result<Command> {
    let (raw, profile) =
        (folder.join("instrumented.profraw"), folder.join("instrumented.profdata"));
    let counting = Build::new(workload, &["-fprofile-generate"], folder.join("counting"))?;
    let mut training = Command::new(counting.link(&workload.driver())?);
    tools::run(training.arg(TRAINING_ROUNDS).env("LLVM_PROFILE_FILE", &raw))?;
    tools::run(Command::new("llvm-profdata-19").arg("merge").arg(raw).arg("-o").arg(&profile))?;
    let used = format!("-fprofile-use={}", profile.display());
    held_out(&Build::new(workload, &[&used], folder.join("instrumented"))?)
}
