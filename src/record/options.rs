//! The options of `etmtrace record`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, ValueEnum};
use etmtrace_capture::recorder::{self, Bursts, Config, Filter, Target};

/// Record a command, running processes or whole CPUs, with the trace unit or a timer
#[derive(clap::Args)]
#[command(group(ArgGroup::new("running").args(["all", "cpus", "pids", "tids"])))]
pub struct Args {
    /// Where to write the recording; an existing one is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    pub output: PathBuf,
    /// What to record with; auto takes the trace unit, or the timer if there is none
    #[arg(long, value_enum, default_value_t = Source::Auto)]
    source: Source,
    /// Record the whole system
    #[arg(short, long)]
    all: bool,
    /// Record these CPUs, such as 0,2-5
    #[arg(short = 'C', long, value_parser = cpu_list)]
    cpus: Option<CpuList>,
    /// Record these running processes
    #[arg(short, long, value_delimiter = ',')]
    pids: Vec<u32>,
    /// Record these running threads
    #[arg(short, long, value_delimiter = ',')]
    tids: Vec<u32>,
    /// Stop after this long, such as 500ms, 10s or 2m
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub duration: Option<Duration>,
    /// Which code to record
    #[arg(long, value_enum, default_value_t = Scope::User)]
    scope: Scope,
    /// Give each thread a ring instead of each CPU; threads that start later are left out
    #[arg(long)]
    per_thread: bool,
    /// Bytes in each ring, such as 16M [default: what the lock limit allows, up to 4M]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    buffer_size: Option<usize>,

    /// Samples a second [default: 4000, or 100 with --wall-clock]
    #[arg(short = 'F', long, value_name = "HZ", help_heading = "Timer")]
    frequency: Option<u32>,
    /// Also sample blocked threads, at the stack where they went to sleep
    #[arg(long, help_heading = "Timer")]
    wall_clock: bool,

    /// Keep only the newest trace, and save it on SIGUSR2 and at the end
    #[arg(long, help_heading = "Trace")]
    snapshot: bool,
    /// Trace only this binary, or one function of it
    #[arg(long = "filter", value_name = "[SYMBOL@]BINARY", help_heading = "Trace")]
    filters: Vec<PathBuf>,
    /// Trace in bursts, such as 100us/10ms, where the kernel can pause and resume
    #[arg(long, value_name = "LENGTH/EVERY", value_parser = bursts, help_heading = "Trace")]
    bursts: Option<Bursts>,
    /// Set a field of the trace unit, such as noretcomp, retstack or psb_period=5
    #[arg(long = "set", value_name = "NAME[=N]", value_parser = setting, value_delimiter = ',', help_heading = "Trace")]
    settings: Vec<(String, u64)>,
    /// The CoreSight sink [default: TRBE, or else the first ETR]
    #[arg(long, value_name = "NAME", help_heading = "Trace")]
    sink: Option<String>,
    /// Strobe ETM with a preset of the kernel's autofdo configuration, 0 to 9
    #[arg(long, value_name = "PRESET", help_heading = "Trace")]
    strobe: Option<u8>,
    /// How often to empty a shared CoreSight sink [default: 100ms]
    #[arg(long, value_name = "TIME", value_parser = duration, help_heading = "Trace")]
    flush_interval: Option<Duration>,

    /// The command to record; with -a, -C, -p or -t it only says for how long
    #[arg(trailing_var_arg = true, required_unless_present = "running")]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Source {
    Auto,
    Etm,
    Pt,
    Timer,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scope {
    User,
    Kernel,
    Both,
}

#[derive(Clone)]
struct CpuList(Vec<u32>);

impl Args {
    pub fn config(&self) -> Config {
        Config {
            source: match self.source {
                Source::Auto if self.wall_clock || self.frequency.is_some() => {
                    Some(recorder::Source::Timer)
                }
                Source::Auto => None,
                Source::Etm => Some(recorder::Source::Etm),
                Source::Pt => Some(recorder::Source::Pt),
                Source::Timer => Some(recorder::Source::Timer),
            },
            scope: match self.scope {
                Scope::User => recorder::Scope::User,
                Scope::Kernel => recorder::Scope::Kernel,
                Scope::Both => recorder::Scope::Both,
            },
            per_thread: self.per_thread,
            buffer_size: self.buffer_size,
            frequency: self.frequency,
            wall_clock: self.wall_clock,
            snapshot: self.snapshot,
            filters: self.filters.iter().map(|text| filter(text)).collect(),
            bursts: self.bursts,
            settings: self.settings.clone(),
            sink: self.sink.clone(),
            strobe: self.strobe,
            flush_interval: self.flush_interval,
        }
    }

    /// The targets other than the command.
    pub fn running_targets(&self) -> Vec<Target> {
        let cpus = self.cpus.iter().flat_map(|list| &list.0).copied().map(Target::Cpu);
        let processes = self.pids.iter().copied().map(Target::Process);
        let threads = self.tids.iter().copied().map(Target::Thread);
        self.all
            .then_some(Target::System)
            .into_iter()
            .chain(cpus)
            .chain(processes)
            .chain(threads)
            .collect()
    }
}

fn cpu_list(text: &str) -> Result<CpuList, &'static str> {
    recorder::parse_cpu_list(text).map(CpuList).ok_or("expected CPUs such as 0,2-5")
}

/// A positive number times one of `units`.
fn quantity(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (_, factor) = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit))?;
    Some(number.parse::<f64>().ok()? * factor).filter(|&value| value > 0.0)
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let units = [("us", 1e-6), ("ms", 1e-3), ("s", 1.0), ("", 1.0), ("m", 60.0), ("h", 3600.0)];
    quantity(text, &units)
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("expected a time such as 500ms, 10s or 2m")
}

fn size(text: &str) -> Result<usize, &'static str> {
    let units = [("", 1.0), ("K", 1024.0), ("M", 1024.0 * 1024.0), ("G", 1024.0 * 1024.0 * 1024.0)];
    quantity(text, &units).map(|bytes| bytes as usize).ok_or("expected a size such as 512K or 16M")
}

fn bursts(text: &str) -> Result<Bursts, &'static str> {
    let (length, every) = text.split_once('/').ok_or("expected two times, such as 100us/10ms")?;
    Ok(Bursts { length: duration(length)?, every: duration(every)? })
}

fn setting(text: &str) -> Result<(String, u64), &'static str> {
    let (name, value) = text.split_once('=').unwrap_or((text, "1"));
    Ok((name.into(), etmtrace_decode::parse_number(value).ok_or("expected a number after `=`")?))
}

/// A file whose own path has an `@` is taken whole.
fn filter(text: &std::path::Path) -> Filter {
    match text.to_str().and_then(|text| text.split_once('@')).filter(|_| !text.exists()) {
        Some((symbol, binary)) => Filter { binary: binary.into(), symbol: Some(symbol.into()) },
        None => Filter { binary: text.into(), symbol: None },
    }
}
