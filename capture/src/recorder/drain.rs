//! Empties the rings, keeps the trace going, and hands over what was in them.

use std::io;
use std::time::{Duration, Instant};

use super::taps::{Channel, Tap};
use super::{Error, Recorder, Role, Scope, State, pt, sleepers};
use crate::perf_data::{
    Attr, Auxtrace, RawRecord, Record, RecordKind, SampleId, aux_flag, split_record,
};

/// A unit that refuses its settings stops at once each time, and restarting it would spin.
const MAX_FRUITLESS_RESTARTS: u32 = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// One record, or one stretch of trace.
#[derive(Clone, Copy, Debug)]
pub struct Captured<'a> {
    /// The CPU that it comes from, unless the recorder made it up or the ring is a thread's.
    /// Trace from a shared sink holds that of other CPUs too.
    pub cpu: Option<u32>,
    /// Its content. Trace is a [`Record::Auxtrace`], without padding.
    pub record: Record<'a>,
    /// Its thread and time.
    pub id: SampleId,
    /// Its bytes, with the fields that `record` leaves out.
    pub raw: Option<RawRecord<'a>>,
}

/// What a recorder has drained, and what was lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Bytes of trace.
    pub trace_bytes: u64,
    /// Samples, on or off the CPU.
    pub samples: u64,
    /// Samples and side-band records that found their ring full.
    pub lost_records: u64,
    /// Times that tracing stopped because a ring or sink was full, or because the unit failed.
    pub truncations: u64,
    /// Stretches of trace that the hardware left holes in.
    pub holes: u64,
    /// Times that tracing was paused to empty a shared sink.
    pub flushes: u64,
    /// Times that the kernel held the timer back for taking too much CPU time.
    pub throttles: u64,
    /// CPUs that came online after the recorder was made, and so were not recorded.
    pub new_cpus: u64,
    /// Whether the kernel is recorded but keeps its addresses secret.
    pub kernel_is_hidden: bool,
}

fn parsed<'a>(bytes: &'a [u8], attr: &'a Attr) -> impl Iterator<Item = Captured<'a>> {
    let raws = std::iter::successors(split_record(bytes, 0), |raw| split_record(bytes, raw.end()));
    raws.map(|raw| {
        let unparsed = (Record::Other(raw.kind), SampleId::default());
        let (record, id) = Record::parse(&raw, attr).unwrap_or(unparsed);
        Captured { cpu: None, record, id, raw: Some(raw) }
    })
}

impl Totals {
    fn count(&mut self, record: &Record<'_>) {
        match record {
            Record::Auxtrace(trace) => self.trace_bytes += trace.data.len() as u64,
            Record::Sample(_) => self.samples += 1,
            Record::Lost { count } => self.lost_records += count,
            Record::Aux(aux) => {
                self.truncations += u64::from(aux.flags & aux_flag::TRUNCATED != 0);
                self.holes += u64::from(aux.flags & (aux_flag::PARTIAL | aux_flag::COLLISION) != 0);
            }
            Record::Other(RecordKind::THROTTLE) => self.throttles += 1,
            _ => {}
        }
    }
}

impl Recorder {
    /// Gives `visit` all that has arrived: first the records that describe the machine and the
    /// targets, then each ring's records and trace. Only each ring's own are in order of time.
    ///
    /// If `visit` fails, the rest of this drain is dropped.
    pub fn drain(
        &mut self,
        mut visit: impl FnMut(&Captured<'_>) -> io::Result<()>,
    ) -> Result<(), Error> {
        let horizon = sleepers::now();
        self.empty_rings()?;
        let (mut totals, mut result) = (self.totals, Ok(()));
        self.deliver(horizon, &mut |captured| {
            totals.count(&captured.record);
            if result.is_ok() {
                result = visit(&captured);
            }
        });
        self.totals = totals;
        result.map_err(Error::Output)
    }

    fn empty_rings(&mut self) -> Result<(), Error> {
        let is_running = self.state == State::Running;
        let is_trace = |tap: &Tap| tap.event.seat.role == Role::Main;
        let takes_snapshot = std::mem::take(&mut self.wants_snapshot);
        let flushes = self.time_to_flush().is_some_and(|left| left.is_zero());
        // A shared sink is emptied only once all of its events are off at the same time.
        let pauses = is_running && (takes_snapshot || flushes);
        if pauses {
            self.taps.switch(false, is_trace)?;
            self.totals.flushes += u64::from(flushes);
            self.last_flush = Instant::now();
        }
        let mut executed = Vec::new();
        for channel in &mut self.taps.channels {
            channel.read(
                &self.attrs[0],
                takes_snapshot || !self.plan.config.snapshot,
                &mut executed,
            );
        }
        if self.taps.awaits_exec() {
            executed.into_iter().try_for_each(|pid| self.taps.note_exec(pid, is_running))?;
        }
        if pauses {
            self.taps.switch(true, is_trace)?;
        }
        for index in 0..self.taps.channels.len() {
            if self.taps.channels[index].take_restart() && is_running && !pauses {
                // Before Linux 6.16 the kernel leaves a truncated event enabled but stopped, and
                // enabling it again does nothing.
                for on in [false, true] {
                    self.taps.switch(on, |tap| is_trace(tap) && tap.channel == Some(index))?;
                }
            }
        }
        Ok(())
    }

    fn deliver(&mut self, horizon: u64, visit: &mut dyn FnMut(Captured<'_>)) {
        let attr = &self.attrs[0];
        parsed(&std::mem::take(&mut self.queue), attr).for_each(&mut *visit);
        let sleeps = self.plan.events.iter().position(|(role, _)| *role == Role::Sleeps);
        let sleep_ids = sleeps.map_or(&[][..], |event| &self.attrs[event].ids);
        for (index, channel) in self.taps.channels.iter().enumerate() {
            let cpu = channel.seat.cpu;
            for mut captured in parsed(&channel.records, attr) {
                captured.cpu = cpu;
                self.latest_time = self.latest_time.max(captured.id.time.unwrap_or(0));
                if let Some(sleepers) = &mut self.sleepers {
                    let event = captured.raw.and_then(|raw| raw.body.first_chunk().copied());
                    let is_sleep = event
                        .is_some_and(|id| sleep_ids.binary_search(&u64::from_le_bytes(id)).is_ok());
                    if !sleepers.observe(&captured.record, captured.id, is_sleep) {
                        continue;
                    }
                    if let (Record::Sample(sample), Scope::User) =
                        (captured.record, self.plan.config.scope)
                    {
                        captured.record =
                            Record::Sample(sleepers::at_innermost_frame(sample.call_chain));
                        captured.raw = None;
                    }
                }
                visit(captured);
            }
            if !channel.trace.is_empty() {
                let record = Record::Auxtrace(Auxtrace {
                    offset: channel.trace_offset,
                    reference: pt::time_stamp(),
                    index: cpu.unwrap_or(index as u32),
                    tid: channel.seat.thread,
                    cpu,
                    data: &channel.trace,
                });
                visit(Captured { cpu, record, id: SampleId::default(), raw: None });
            }
        }
        if let Some(sleepers) = &mut self.sleepers {
            sleepers.advance(horizon, |record, id| {
                visit(Captured { cpu: id.cpu, record, id, raw: None })
            });
        }
    }
}

impl Channel {
    /// Copies the ring out, and adds the processes that have executed a program to `executed`.
    fn read(&mut self, attr: &Attr, with_trace: bool, executed: &mut Vec<u32>) {
        self.records.clear();
        self.trace.clear();
        self.ring.take_records(&mut self.records);
        // The trace comes second, so that a ring known to be full is emptied before its restart.
        if with_trace {
            self.trace_offset = self.ring.take_trace(&mut self.trace);
        }
        for captured in parsed(&self.records, attr) {
            match captured.record {
                Record::Aux(aux) => self.needs_restart |= aux.flags & aux_flag::TRUNCATED != 0,
                // The record of a truncation may be among them.
                Record::Lost { .. } => self.needs_restart |= self.ring.has_trace(),
                Record::Comm { pid, exec: true, .. } => executed.push(pid),
                _ => {}
            }
        }
        if !self.trace.is_empty() {
            self.fruitless_restarts = 0;
        }
    }

    /// Whether to restart the trace now. One that keeps failing is retried at leisure.
    fn take_restart(&mut self) -> bool {
        if self.fruitless_restarts >= MAX_FRUITLESS_RESTARTS
            && self.last_restart.elapsed() < RETRY_PAUSE
            || !self.needs_restart
        {
            return false;
        }
        self.fruitless_restarts = self.fruitless_restarts.saturating_add(1);
        self.last_restart = Instant::now();
        std::mem::take(&mut self.needs_restart)
    }
}
