//! Traces, decodes, rebuilds and times a program, beside instrumented PGO.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use etmtrace_fixtures::tools::{self, PROFILING_FLAGS};
use etmtrace_fixtures::workloads::Workload;
use etmtrace_fixtures::{Arch, profiles};

use crate::{Build, decode, measure};

pub const HEADING: &str = "\
| Program | -O2, ms | Instrumented PGO, ms | etmtrace, ms | Share of instrumented PGO's gain | In each third of the runs |
|---|--:|--:|--:|--:|--:|";

/// The builds take turns, so that a noisy spell falls on all of them.
const TURNS: usize = 150;
const TRAINING_ROUNDS: &str = "20";
const TIMED_ROUNDS: &str = "40";

pub fn measure(workload: Workload, folder: &Path) -> Result<String> {
    let (plain, traced, instrumented) = std::thread::scope(|scope| {
        let instrumented = scope.spawn(|| with_instrumentation(workload, folder));
        let plain = Build::new(workload, &PROFILING_FLAGS, folder.join("plain"))?;
        let traced = with_trace(&plain, folder)?;
        anyhow::Ok((held_out(&plain)?, traced, instrumented.join().expect("no panic")?))
    })?;
    let mut programs = [plain, instrumented, traced];
    let outputs = programs.iter_mut().map(tools::run).collect::<Result<Vec<String>>>()?;
    ensure!(outputs.iter().all(|output| *output == outputs[0]), "the builds disagree: {outputs:?}");

    let mut thirds = [[f64::INFINITY; 3]; 3];
    for turn in 0..TURNS {
        for (program, best) in programs.iter_mut().zip(&mut thirds[turn % 3]) {
            *best = best.min(1e3 * measure::seconds(program, 1)?);
        }
    }
    let share = |[plain, instrumented, traced]: [f64; 3]| {
        format!("{:.0}%", 100.0 * (plain - traced) / (plain - instrumented))
    };
    let best = [0, 1, 2]
        .map(|build| thirds.iter().map(|third| third[build]).fold(f64::INFINITY, f64::min));
    let saved = |time: f64| format!("{time:.1} ({:+.1}%)", 100.0 * (time / best[0] - 1.0));
    Ok(format!(
        "| {} | {:.1} | {} | {} | {} | {} |",
        workload.name(),
        best[0],
        saved(best[1]),
        saved(best[2]),
        share(best),
        thirds.map(share).join(", ")
    ))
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
