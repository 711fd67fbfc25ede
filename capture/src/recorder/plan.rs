//! Turns a [`Config`] into the events to open.

use std::ffi::CString;
use std::path::Path;
use std::time::Duration;

use super::error::unsupported;
use super::pmu::{DEVICES, Pmu};
use super::{Bursts, Config, Error, Scope, Source, etm, filter, machine, pt};
use crate::perf_data::attr_flag::*;
use crate::perf_data::sample_field::{CALLCHAIN, CPU, IDENTIFIER, IP, TID, TIME};
use crate::perf_data::{Attr, IntelPtInfo};

const SOFTWARE: u32 = 1;
const CPU_CLOCK: u64 = 0;
const CONTEXT_SWITCHES: u64 = 3;
const DUMMY: u64 = 9;
const READ_ID_AND_LOST: u64 = 1 << 2 | 1 << 4;
const START_PAUSED: u32 = 1;
const PAUSE: u32 = 2;
const RESUME: u32 = 4;
/// The kernel's timers fire no more often than this.
const SHORTEST_PERIOD: Duration = Duration::from_micros(10);

/// What an event is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// The trace, or the timer's samples.
    Main,
    /// Mappings, names, forks and exits. On an event of their own, they outlive a stopped trace.
    SideBand,
    /// The stacks at which threads leave the CPU.
    Sleeps,
    /// Ends a burst of trace.
    Pause,
    /// Begins one.
    Resume,
}

pub(super) enum Unit {
    Etm(etm::Setup),
    Pt(IntelPtInfo),
    Timer,
}

/// Bytes in each ring, both powers of two. `trace` is 0 for the timer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingSizes {
    /// For samples and side-band.
    pub records: usize,
    /// For trace.
    pub trace: usize,
}

pub(super) struct Plan {
    pub config: Config,
    pub unit: Unit,
    /// [`Role::Main`] comes first.
    pub events: Vec<(Role, Attr)>,
    pub sizes: RingSizes,
    pub filter: Option<CString>,
    /// The CPUs that were online at the start.
    pub cpus: Vec<u32>,
}

impl Source {
    /// The machine's trace unit, or the timer if it has none.
    pub fn best() -> Self {
        [Self::Pt, Self::Etm].into_iter().find(|unit| unit.pmu().is_ok()).unwrap_or(Self::Timer)
    }

    /// The name of the source's PMU or event, as perf has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Etm => "cs_etm",
            Self::Pt => "intel_pt",
            Self::Timer => "cpu-clock",
        }
    }

    fn pmu(self) -> Result<Pmu, Error> {
        let remedy = match self {
            Self::Etm => "on Arm hardware with CoreSight, run `sudo modprobe coresight-etm4x`",
            _ => "it takes an Intel processor, and virtual machines seldom pass it on",
        };
        Pmu::find(Path::new(DEVICES), self.name()).ok_or(Error::NoUnit { pmu: self.name(), remedy })
    }
}

impl Plan {
    pub fn new(config: Config) -> Result<Self, Error> {
        let source = config.source.unwrap_or_else(Source::best);
        refuse_foreign_settings(&config, source)?;
        let (cpus, sizes) = (machine::online_cpus()?, RingSizes::wanted(&config, source)?);
        let excluded = match config.scope {
            Scope::User => EXCLUDE_KERNEL | EXCLUDE_HV,
            Scope::Kernel => EXCLUDE_USER | EXCLUDE_HV,
            Scope::Both => 0,
        };
        // All events have one trailer, so a record parses without knowing which of them made it.
        let mut common = Attr {
            pmu: SOFTWARE,
            period: 1,
            sample_type: IP | TID | TIME | CPU | IDENTIFIER,
            read_format: READ_ID_AND_LOST,
            flags: DISABLED | SAMPLE_ID_ALL,
            ..Attr::default()
        };
        if config.wall_clock {
            // The recorder must be able to read the clock that the records are on.
            common.flags |= USE_CLOCKID;
            common.clock = libc::CLOCK_MONOTONIC as u32;
        }
        let mut main = Attr { flags: common.flags | excluded, ..common.clone() };
        let mut side_band = Attr { config: DUMMY, ..common };
        side_band.flags |= EXCLUDE_KERNEL | EXCLUDE_HV | EXCLUDE_GUEST;
        side_band.flags |= MMAP | MMAP2 | BUILD_ID | COMM | COMM_EXEC | TASK;
        let (mut filter, mut others) = (None, Vec::new());
        let unit = if source == Source::Timer {
            configure_timer(&config, &mut main)?;
            others.extend(config.wall_clock.then(|| (Role::Sleeps, sleeps(&main))));
            Unit::Timer
        } else {
            let pmu = source.pmu()?;
            main.pmu = pmu.number;
            // A guest's code could not be found. PT stops for guests by itself.
            main.flags |= if source == Source::Etm { EXCLUDE_GUEST } else { 0 };
            side_band.flags |= if config.per_thread { 0 } else { CONTEXT_SWITCH };
            if !config.filters.is_empty() {
                let limit = pmu.decimal("nr_addr_filters").unwrap_or(0);
                filter = Some(filter::kernel_text(&config.filters, limit)?);
            }
            if let Some(bursts) = config.bursts {
                main.aux_action = START_PAUSED;
                others.extend(burst_timers(bursts, &main)?);
            }
            match source {
                Source::Etm => Unit::Etm(etm::configure(&pmu, &config, &cpus, &mut main)?),
                _ => Unit::Pt(pt::configure(&pmu, &config, &mut main)?),
            }
        };
        let events = [(Role::Main, main), (Role::SideBand, side_band)].into_iter().chain(others);
        let mut plan = Self { config, unit, events: events.collect(), sizes, filter, cpus };
        plan.resize_rings(sizes);
        Ok(plan)
    }

    pub fn source(&self) -> Source {
        match self.unit {
            Unit::Etm(_) => Source::Etm,
            Unit::Pt(_) => Source::Pt,
            Unit::Timer => Source::Timer,
        }
    }

    pub fn main(&self) -> &Attr {
        &self.events[0].1
    }

    /// Whether the main event can run on a CPU. Not every core of a system need have an ETM.
    pub fn covers(&self, cpu: u32) -> bool {
        match &self.unit {
            Unit::Etm(setup) => setup.info.cpus.iter().any(|unit| unit.cpu == cpu),
            _ => true,
        }
    }

    pub fn flush_interval(&self) -> Option<Duration> {
        let is_needed = matches!(&self.unit, Unit::Etm(setup) if setup.has_shared_sink());
        (is_needed && !self.config.snapshot)
            .then(|| self.config.flush_interval.unwrap_or(Duration::from_millis(100)))
    }

    pub fn resize_rings(&mut self, sizes: RingSizes) {
        self.sizes = sizes;
        // The kernel's default of half the ring leaves the recorder too little time.
        self.events[0].1.aux_watermark =
            if self.config.snapshot { 0 } else { sizes.trace / 4 } as u32;
    }

    /// Halves the larger ring whose size the user left open, and says whether there was one.
    pub fn shrink_rings(&mut self) -> bool {
        let RingSizes { records, trace } = &mut self.sizes;
        let free = match (self.config.buffer_size, *trace) {
            (Some(_), 0) => return false,
            (None, _) if *trace > *records * 2 => trace,
            _ => records,
        };
        if *free <= 4 * rustix::param::page_size() {
            return false;
        }
        *free /= 2;
        self.resize_rings(self.sizes);
        true
    }
}

impl RingSizes {
    fn wanted(config: &Config, source: Source) -> Result<Self, Error> {
        const LARGEST: usize = 1 << 30;
        if config.buffer_size.is_some_and(|size| size > LARGEST) {
            return Err(unsupported!("a ring holds 1 GiB at most; give a smaller --buffer-size"));
        }
        // TRBE needs two pages.
        let smallest = 2 * rustix::param::page_size();
        let chosen = config.buffer_size.map(|size| size.max(smallest).next_power_of_two());
        Ok(match source {
            Source::Timer => Self { records: chosen.unwrap_or(512 << 10), trace: 0 },
            _ => Self { records: 512 << 10, trace: chosen.unwrap_or(4 << 20) },
        })
    }
}

fn refuse_foreign_settings(config: &Config, source: Source) -> Result<(), Error> {
    let (timer, etm) = (source == Source::Timer, source == Source::Etm);
    let settings = [
        (config.frequency.is_some() && !timer, "--frequency", "timer"),
        (config.wall_clock && !timer, "--wall-clock", "timer"),
        (config.snapshot && timer, "--snapshot", "etm or pt"),
        (!config.filters.is_empty() && timer, "--filter", "etm or pt"),
        (config.bursts.is_some() && timer, "--bursts", "etm or pt"),
        (!config.settings.is_empty() && timer, "--set", "etm or pt"),
        (config.sink.is_some() && !etm, "--sink", "etm"),
        (config.strobe.is_some() && !etm, "--strobe", "etm"),
        (config.flush_interval.is_some() && !etm, "--flush-interval", "etm"),
    ];
    if let Some((_, name, needed)) = settings.into_iter().find(|&(is_foreign, ..)| is_foreign) {
        return Err(unsupported!(
            "{name} needs --source {needed}, and the source is {}",
            source.name()
        ));
    }
    if config.wall_clock && config.scope == Scope::Kernel {
        return Err(unsupported!("--wall-clock follows whole threads; use --scope user or both"));
    }
    Ok(())
}

fn configure_timer(config: &Config, attr: &mut Attr) -> Result<(), Error> {
    const LIMIT: &str = "perf_event_max_sample_rate";
    let fastest = 1_000_000_000 / SHORTEST_PERIOD.as_nanos() as u32;
    let limit = machine::sysctl(LIMIT).map_or(fastest, |limit| (limit as u32).clamp(1, fastest));
    let frequency =
        config.frequency.unwrap_or(limit.min(if config.wall_clock { 100 } else { 4000 }));
    if !(1..=fastest).contains(&frequency) {
        return Err(unsupported!("the frequency must be between 1 and {fastest}"));
    } else if frequency > limit {
        return Err(unsupported!(
            "the kernel allows {limit} samples a second; run `sudo sysctl kernel.{LIMIT}={frequency}`"
        ));
    }
    attr.config = CPU_CLOCK;
    attr.period = 1_000_000_000 / u64::from(frequency);
    attr.sample_type |= CALLCHAIN;
    attr.flags |= EXCLUDE_GUEST;
    attr.flags |= match config.scope {
        Scope::User => EXCLUDE_CALLCHAIN_KERNEL,
        Scope::Kernel => EXCLUDE_CALLCHAIN_USER,
        Scope::Both => 0,
    };
    // A thread's time in the kernel is part of its wall-clock time, whichever frames are kept.
    if config.wall_clock {
        attr.flags &= !EXCLUDE_KERNEL;
    }
    Ok(())
}

fn sleeps(timer: &Attr) -> Attr {
    Attr {
        config: CONTEXT_SWITCHES,
        period: 1,
        flags: timer.flags | CONTEXT_SWITCH,
        ..timer.clone()
    }
}

fn burst_timers(bursts: Bursts, trace: &Attr) -> Result<[(Role, Attr); 2], Error> {
    if bursts.length < SHORTEST_PERIOD || bursts.length > bursts.every / 3 {
        return Err(unsupported!("a burst lasts from 10us to a third of the time between bursts"));
    }
    let timer = |period: Duration, aux_action: u32| Attr {
        pmu: SOFTWARE,
        config: CPU_CLOCK,
        period: period.as_nanos().min(i64::MAX as u128) as u64,
        sample_type: trace.sample_type,
        flags: trace.flags & !DISABLED,
        aux_action,
        ..Attr::default()
    };
    // The two timers run freely, so a burst lasts half of the pausing one's period on average.
    // The factor is not quite 2, which would lock their phases for round numbers.
    let pause = bursts.length.mul_f64(2.0618);
    Ok([(Role::Pause, timer(pause, PAUSE)), (Role::Resume, timer(bursts.every, RESUME))])
}
