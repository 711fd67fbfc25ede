//! Records trace or samples through Linux's perf events.
//!
//! ```no_run
//! use std::time::Duration;
//! use etmtrace_capture::recorder::{Config, Recorder, Target};
//!
//! let mut recorder = Recorder::new(Config::default())?;
//! recorder.add_target(Target::Process(1234))?;
//! recorder.start()?;
//! while recorder.has_live_targets() {
//!     recorder.wait(Duration::from_secs(1), None)?;
//!     recorder.drain(|captured| Ok(println!("{:?}: {:?}", captured.cpu, captured.record)))?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`RecordingFile`] writes what is drained to a perf.data; `examples/record_self.rs` shows it.

mod command;
mod config;
mod drain;
mod error;
mod etm;
mod event;
mod existing;
mod file;
mod filter;
mod machine;
mod opening;
mod plan;
mod pmu;
mod pt;
mod ring;
mod sleepers;
mod taps;

use std::collections::HashSet;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

pub use command::{HeldCommand, RunningCommand};
pub use config::{Bursts, Config, Scope, Source, Target};
pub use drain::{Captured, Totals};
pub use error::Error;
pub use event::{Descriptor, Seat};
pub use file::RecordingFile;
pub use filter::Filter;
pub use machine::{offline_cpus, online_cpus, parse_cpu_list};
use plan::{Plan, Unit};
pub use plan::{RingSizes, Role};
use sleepers::Sleepers;
use taps::Taps;

use crate::perf_data::{Attr, CsEtmInfo, IntelPtInfo, Record, SampleId};

/// Whether a [`Recorder`] is recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It has not been started.
    Ready,
    /// It records its targets.
    Running,
    /// It can be drained of what is left, and started again.
    Stopped,
}

/// A recording session. It has no thread of its own: call [`wait`](Self::wait) and
/// [`drain`](Self::drain) in turn, or drain once after stopping if the rings can hold it all.
///
/// Dropping it stops tracing and frees everything. With a CoreSight ETR, add all targets from one
/// thread, because the driver gives the sink to the thread that opened the events.
pub struct Recorder {
    plan: Plan,
    taps: Taps,
    state: State,
    targets: Vec<Target>,
    /// Each of the plan's events as it was first opened, with the ids of all its descriptors.
    attrs: Vec<Attr>,
    /// Records of our own making, which the next drain delivers first.
    queue: Vec<u8>,
    sleepers: Option<Sleepers>,
    last_flush: Instant,
    wants_snapshot: bool,
    /// Whether the machine has been described.
    has_begun: bool,
    /// The time of the newest record so far.
    latest_time: u64,
    /// The kernel's count of lost records, when last stopped.
    lost_at_stop: u64,
    totals: Totals,
}

impl Recorder {
    /// Finds the source and checks the settings. Nothing is opened until there is a target.
    pub fn new(config: Config) -> Result<Self, Error> {
        let plan = Plan::new(config)?;
        Ok(Self {
            taps: Taps::default(),
            state: State::Ready,
            targets: Vec::new(),
            attrs: plan.events.iter().map(|(_, attr)| attr.clone()).collect(),
            queue: Vec::new(),
            sleepers: plan.config.wall_clock.then(|| Sleepers::new(plan.main().period)),
            last_flush: Instant::now(),
            wants_snapshot: false,
            has_begun: false,
            latest_time: 0,
            lost_at_stop: 0,
            totals: Totals::default(),
            plan,
        })
    }

    /// Where its data comes from.
    pub fn source(&self) -> Source {
        self.plan.source()
    }

    /// The name of its CoreSight sink.
    pub fn sink(&self) -> Option<&str> {
        if let Unit::Etm(setup) = &self.plan.unit { Some(&setup.sink) } else { None }
    }

    /// The sizes of its rings, which are settled once it has a target.
    pub fn ring_sizes(&self) -> RingSizes {
        self.plan.sizes
    }

    /// Whether it is recording.
    pub fn state(&self) -> State {
        self.state
    }

    /// What it has drained so far, and what was lost.
    pub fn totals(&self) -> Totals {
        Totals { lost_records: self.totals.lost_records.max(self.lost_at_stop), ..self.totals }
    }

    /// Whether any target was still there at the last [`wait`](Self::wait).
    pub fn has_live_targets(&self) -> bool {
        self.taps.has_live_events()
    }

    /// Adds a target, which is recorded at once if the recorder runs. On failure, or if it is a
    /// target already, nothing changes.
    pub fn add_target(&mut self, target: Target) -> Result<(), Error> {
        let wanted = self.plan.sizes;
        loop {
            let result =
                self.open_descriptors(target).and_then(|opened| self.adopt(target, opened));
            // Other recorders share the user's allowance, so only trying tells what is left of it.
            let may_shrink =
                matches!(result, Err(Error::LockLimit { .. })) && self.taps.channels.is_empty();
            if !(may_shrink && self.plan.shrink_rings()) {
                return result.inspect_err(|_| self.plan.resize_rings(wanted));
            }
        }
    }

    /// Opens the events of a target without using them. This is the step that takes privilege.
    pub fn open_descriptors(&self, target: Target) -> Result<Vec<Descriptor>, Error> {
        if self.targets.contains(&target) {
            return Ok(Vec::new());
        }
        let open = self.taps.seats();
        self.plan.open(target, |seat| open.contains(seat))
    }

    /// Adds a target through the descriptors, in their order, that a recorder with the same
    /// [`Config`] has opened for it.
    pub fn adopt(&mut self, target: Target, descriptors: Vec<Descriptor>) -> Result<(), Error> {
        if self.targets.contains(&target) {
            return Ok(());
        }
        let mut seats: HashSet<Seat> = self.plan.seats(target)?.into_iter().collect();
        seats.extend(descriptors.iter().map(|descriptor| descriptor.seat));
        let known = self.taps.all.len();
        self.taps.connect(descriptors, &self.plan, target)?;
        for ((role, planned), attr) in self.plan.events.iter().zip(&mut self.attrs) {
            if attr.ids.is_empty() {
                *attr = self.plan.attr_for(planned, target);
            }
            let new = self.taps.all[known..].iter().filter(|tap| tap.event.seat.role == *role);
            attr.ids.extend(new.map(|tap| tap.id));
            attr.ids.sort_unstable();
        }
        self.taps.serve(target, &seats);
        self.targets.push(target);
        if self.state == State::Running {
            self.begin(&[target]).inspect_err(|_| _ = self.remove_target(target))?;
        }
        Ok(())
    }

    /// Stops recording a target. What it has produced is still drained.
    pub fn remove_target(&mut self, target: Target) -> Result<(), Error> {
        self.targets.retain(|&kept| kept != target);
        self.taps.release(target)?;
        if let Some(sleepers) = &mut self.sleepers {
            // A thread's events may be inherited ones, so some that are still watched wake too.
            // They are sampled again from their next sleep.
            let watched = |id: &SampleId| {
                self.targets.iter().any(|&kept| match kept {
                    Target::Process(pid) | Target::AfterExec(pid) => id.pid == Some(pid),
                    _ => Some(kept) == id.tid.map(Target::Thread),
                })
            };
            sleepers.wake_all(sleepers::now(), |id| !watched(id));
        }
        Ok(())
    }

    /// Starts recording, unless it runs already.
    pub fn start(&mut self) -> Result<(), Error> {
        if self.state != State::Running {
            self.begin(&self.targets.clone())?;
            (self.state, self.last_flush) = (State::Running, Instant::now());
        }
        Ok(())
    }

    /// Stops recording, unless it has stopped already. Drain afterwards for the rest.
    pub fn stop(&mut self) -> Result<(), Error> {
        if self.state == State::Running {
            self.taps.switch(false, |_| true)?;
            self.sleepers.iter_mut().for_each(|all| all.wake_all(sleepers::now(), |_| true));
            (self.state, self.lost_at_stop) = (State::Stopped, self.taps.lost_records());
            let online = online_cpus().unwrap_or_default();
            self.totals.new_cpus =
                online.iter().filter(|cpu| !self.plan.cpus.contains(cpu)).count() as u64;
            self.snapshot();
        }
        Ok(())
    }

    /// In snapshot mode, makes the next drain deliver the newest trace.
    pub fn snapshot(&mut self) {
        self.wants_snapshot = self.plan.config.snapshot;
    }

    /// Sleeps until it is time to drain, `interrupt` is readable, a signal arrives or `timeout` ends.
    pub fn wait(
        &mut self,
        timeout: Duration,
        interrupt: Option<BorrowedFd<'_>>,
    ) -> Result<(), Error> {
        let timeout = timeout.min(self.time_to_flush().unwrap_or(timeout));
        self.taps.wait(timeout, interrupt).map_err(Error::while_trying("wait for the rings"))
    }

    fn time_to_flush(&self) -> Option<Duration> {
        let interval = self.plan.flush_interval().filter(|_| self.state == State::Running)?;
        Some(interval.saturating_sub(self.last_flush.elapsed()))
    }

    /// Enables the events and then describes `targets`: the other order would miss what changes
    /// in between.
    fn begin(&mut self, targets: &[Target]) -> Result<(), Error> {
        if targets.is_empty() {
            return Ok(());
        }
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        if is_first {
            self.describe_machine();
        }
        // What the first start finds has been there from the beginning of the recording's time.
        let time = if is_first { 0 } else { self.latest_time };
        let since = sleepers::now();
        self.taps.switch(true, |_| true)?;
        let (mut describer, mut described) = (existing::Describer::default(), HashSet::new());
        for &target in targets {
            let processes = match target {
                Target::Process(id) | Target::Thread(id) => {
                    existing::process_of(id).into_iter().collect()
                }
                Target::AfterExec(pid) if !is_first && !self.taps.awaits_exec() => vec![pid],
                Target::AfterExec(_) => Vec::new(),
                Target::Cpu(_) | Target::System => existing::processes(),
            };
            for pid in processes {
                let id =
                    SampleId { pid: Some(pid), tid: Some(pid), time: Some(time), cpu: Some(0) };
                if described.insert(pid) {
                    describer.process(pid, &mut |record| self.enqueue(record, id));
                }
                self.find_sleepers(target, SampleId { time: Some(since), ..id });
            }
        }
        Ok(())
    }

    fn find_sleepers(&mut self, target: Target, process: SampleId) {
        let (Some(sleepers), Some(pid)) = (&mut self.sleepers, process.pid) else { return };
        let threads =
            if let Target::Thread(tid) = target { vec![tid] } else { existing::threads_of(pid) };
        for tid in threads {
            if let Some(address) = existing::blocked_at(tid) {
                sleepers.found_asleep(SampleId { tid: Some(tid), ..process }, address);
            }
        }
    }

    fn describe_machine(&mut self) {
        let id = SampleId { cpu: Some(0), ..SampleId::default() };
        let time = self.taps.channels.first().and_then(|channel| channel.ring.time_conversion());
        let info = match &self.plan.unit {
            Unit::Timer => None,
            Unit::Etm(setup) => Some((CsEtmInfo::KIND, setup.info.encode())),
            Unit::Pt(info) => {
                let is_cpu_wide = self.targets.iter().any(|target| target.is_cpu_wide());
                let switch_source = if info.per_cpu { 2 + u64::from(is_cpu_wide) } else { 0 };
                let filter = self.plan.filter.clone().unwrap_or_default().into_bytes();
                let info = IntelPtInfo { time, switch_source, filter, ..info.clone() };
                Some((IntelPtInfo::KIND, info.encode()))
            }
        };
        if let Some((kind, words)) = info {
            time.into_iter().for_each(|time| self.enqueue(Record::TimeConversion(time), id));
            self.enqueue(Record::AuxtraceInfo { kind, words: &words }, id);
        }
        if self.plan.config.scope != Scope::User {
            self.totals.kernel_is_hidden =
                !existing::kernel(&mut |record| self.enqueue(record, id));
        }
    }

    fn enqueue(&mut self, record: Record<'_>, id: SampleId) {
        let is_too_long = record.encode(&id, &self.attrs[0], &mut self.queue).is_err();
        self.totals.lost_records += u64::from(is_too_long);
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        // Closing is not enough while another process has the descriptors too.
        let _ = self.taps.switch(false, |_| true);
    }
}
