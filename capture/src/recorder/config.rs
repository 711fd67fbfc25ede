//! What to record, and how.

use std::time::Duration;

use super::Filter;

/// Where the data comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// CoreSight ETMv4 or ETE.
    Etm,
    /// Intel Processor Trace.
    Pt,
    /// Samples with call chains, taken on a CPU-time clock.
    Timer,
}

/// Which privilege levels are recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Scope {
    #[default]
    User,
    Kernel,
    Both,
}

/// Something to record. Processes and threads come with all that they start later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Every thread of a running process.
    Process(u32),
    /// One running thread.
    Thread(u32),
    /// A process that is recorded from its next exec: see [`HeldCommand`](super::HeldCommand).
    AfterExec(u32),
    /// Whatever runs on one CPU.
    Cpu(u32),
    /// Whatever runs on any CPU.
    System,
}

impl Target {
    pub(super) fn is_cpu_wide(self) -> bool {
        matches!(self, Self::Cpu(_) | Self::System)
    }
}

/// Trace in bursts, by having the kernel pause and resume the trace unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bursts {
    /// The mean length of a burst, in CPU time.
    pub length: Duration,
    /// The CPU time from the start of one to the start of the next.
    pub every: Duration,
}

/// The settings of a [`Recorder`](super::Recorder). One that its source cannot honour is an error.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// `None` takes the machine's trace unit, or the timer if it has none.
    pub source: Option<Source>,
    /// Which privilege levels.
    pub scope: Scope,
    /// A ring for each thread instead of each CPU. Threads that start later are then left out.
    pub per_thread: bool,
    /// Bytes in each ring of trace or samples, rounded up to a power of two. `None` takes as much
    /// as the lock limit allows, up to 4 MiB of trace or 512 KiB of samples.
    pub buffer_size: Option<usize>,
    /// Timer: samples a second. The default is 4000, or 100 with `wall_clock`.
    pub frequency: Option<u32>,
    /// Timer: also sample threads that are off the CPU, at the stack where they left it.
    pub wall_clock: bool,
    /// Trace: keep only the newest bytes, until [`snapshot`](super::Recorder::snapshot) or `stop`.
    pub snapshot: bool,
    /// Trace: only this code.
    pub filters: Vec<Filter>,
    /// Trace: only in bursts.
    pub bursts: Option<Bursts>,
    /// Trace: values for the fields in the PMU's `format` folder, such as `noretcomp`.
    pub settings: Vec<(String, u64)>,
    /// ETM: the sink's name. The default is TRBE, or else the first ETR.
    pub sink: Option<String>,
    /// ETM: a preset of the kernel's `autofdo` strobing configuration, 0 to 9.
    pub strobe: Option<u8>,
    /// ETM: how often a shared sink is emptied. The default is 100 ms.
    pub flush_interval: Option<Duration>,
}
