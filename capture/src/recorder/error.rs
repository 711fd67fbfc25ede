use std::io;

use super::Target;

/// Why recording cannot start or go on. Each message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("this machine has no `{pmu}` trace unit; {remedy}, or sample with --source timer")]
    NoUnit { pmu: &'static str, remedy: &'static str },
    #[error(
        "kernel.perf_event_paranoid is {level}, and {what} needs {needed} or less; \
         run `sudo sysctl kernel.perf_event_paranoid={needed}`, or record as root"
    )]
    Paranoid { level: i32, needed: i32, what: &'static str },
    #[error(
        "not allowed to record {0}: it belongs to another user, or a security policy forbids it; \
         record as root with `sudo`, and in a container add `--cap-add PERFMON`"
    )]
    Forbidden(String),
    #[error(
        "rings of {} KiB exceed the memory that this user may lock; give a smaller --buffer-size, \
         or run `sudo sysctl kernel.perf_event_mlock_kb={}`",
        ring_bytes >> 10, needed_bytes >> 10
    )]
    LockLimit { ring_bytes: usize, needed_bytes: usize },
    #[error(
        "the trace unit is busy with another recording; end that one \
         (`sudo find /proc/*/fd -lname '*perf_event*'` finds it), or use --source timer"
    )]
    Busy,
    #[error(
        "no CoreSight sink can take the trace, or it has no memory; run `sudo modprobe -a \
         coresight-tmc coresight-funnel coresight-replicator coresight-trbe`, choose another \
         with --sink, or give a smaller --buffer-size"
    )]
    NoSink,
    #[error("CPU {0} is offline; run `echo 1 | sudo tee /sys/devices/system/cpu/cpu{0}/online`")]
    OfflineCpu(u32),
    #[error("{0} does not exist")]
    NoTarget(Target),
    #[error("too many threads and CPUs for the open-file limit; raise it with `ulimit -n`")]
    TooManyFiles,
    /// A setting that is wrong, or that this machine lacks.
    #[error("{0}")]
    Unsupported(String),
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: io::Error },
    /// The callback of [`drain`](super::Recorder::drain) failed.
    #[error(transparent)]
    Output(io::Error),
}

impl Error {
    /// For `map_err`.
    pub(super) fn while_trying<E: Into<io::Error>>(action: &str) -> impl Fn(E) -> Self {
        move |cause| Self::System { action: action.into(), cause: cause.into() }
    }
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Process(pid) | Self::AfterExec(pid) => write!(f, "process {pid}"),
            Self::Thread(tid) => write!(f, "thread {tid}"),
            Self::Cpu(cpu) => write!(f, "CPU {cpu}"),
            Self::System => f.write_str("the whole system"),
        }
    }
}

macro_rules! unsupported {
    ($($message:tt)*) => { $crate::recorder::Error::Unsupported(format!($($message)*)) };
}
pub(super) use unsupported;
