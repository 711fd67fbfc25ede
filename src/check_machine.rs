//! `etmtrace check` without a binary: what this machine can record, and what is missing.
//!
//! Each answer comes from opening the events and mapping their rings, as `record` would.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use etmtrace_capture::recorder::{self, Config, Error, Recorder, Scope, Source, Target};
use indicatif::HumanBytes;

/// Prints the report. It fails only if nothing at all can be recorded.
pub fn run() -> Result<()> {
    let mut out = io::stdout().lock();
    let mut line = |name: &str, answer: Result<String, Error>| match answer {
        Ok(detail) => writeln!(out, "{name:<16}yes{detail}"),
        Err(refusal) => writeln!(out, "{name:<16}no: {refusal}"),
    };
    let ourselves = Target::Thread(std::process::id());
    let of = |source| Config { source: Some(source), ..Config::default() };
    let mut working = None;
    for (name, source) in
        [("Intel PT", Source::Pt), ("CoreSight ETM", Source::Etm), ("timer", Source::Timer)]
    {
        let answer = attempt(of(source), ourselves).map(|recorder| describe(&recorder));
        working = working.or(answer.is_ok().then_some(source));
        line(name, answer)?;
    }
    if let Some(source) = working {
        let mut abilities = vec![
            ("kernel code", Config { scope: Scope::Both, ..of(source) }, ourselves),
            ("whole system", of(source), Target::System),
            ("wall clock", Config { wall_clock: true, ..of(Source::Timer) }, ourselves),
        ];
        if source != Source::Timer {
            let every = std::time::Duration::from_millis(10);
            let bursts = Some(recorder::Bursts { length: every / 10, every });
            abilities.push(("bursts", Config { bursts, ..of(source) }, ourselves));
            let filters = vec![recorder::Filter { binary: std::env::current_exe()?, symbol: None }];
            abilities.push(("address filters", Config { filters, ..of(source) }, ourselves));
        }
        if source == Source::Etm {
            abilities.push(("strobing", Config { strobe: Some(1), ..of(source) }, ourselves));
        }
        for (name, config, target) in abilities {
            line(name, attempt(config, target).map(|_| String::new()))?;
        }
    }
    for cpu in recorder::offline_cpus()? {
        line(&format!("CPU {cpu}"), Err(Error::OfflineCpu(cpu)))?;
    }
    ensure!(working.is_some(), "this machine cannot record; the lines above say why");
    Ok(())
}

fn attempt(config: Config, target: Target) -> Result<Recorder, Error> {
    let mut recorder = Recorder::new(config)?;
    recorder.add_target(target)?;
    Ok(recorder)
}

fn describe(recorder: &Recorder) -> String {
    let sizes = recorder.ring_sizes();
    let (kind, size) = match recorder.source() {
        Source::Timer => ("sampled", sizes.records),
        _ => ("traced", sizes.trace),
    };
    let sink = recorder.sink().map(|sink| format!(", sink {sink}")).unwrap_or_default();
    format!(": {kind}, {} for each CPU{sink}", HumanBytes(size as u64))
}
