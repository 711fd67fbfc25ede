//! The open events, the rings that they write to, and the targets that they serve.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::plan::Plan;
use super::ring::{Ring, TraceMode};
use super::{Descriptor, Error, RingSizes, Role, Seat, Source, Target};

pub(super) struct Tap {
    pub event: Descriptor,
    pub id: u64,
    /// An index in [`Taps::channels`]. The timers of bursts write nowhere.
    pub channel: Option<usize>,
    /// An event whose ring is mapped cannot be closed, so it stays here without targets.
    targets: Vec<Target>,
    owns_ring: bool,
    /// Whether the kernel will enable it, at an exec.
    awaits_exec: bool,
    /// Whether its thread has ended, with all that inherited from it.
    has_ended: bool,
}

impl Tap {
    fn is_live(&self) -> bool {
        !self.targets.is_empty() && !self.has_ended
    }
}

/// A ring, and what was last read from it.
pub(super) struct Channel {
    pub ring: Ring,
    /// The event that the ring was mapped through.
    pub seat: Seat,
    pub records: Vec<u8>,
    pub trace: Vec<u8>,
    pub trace_offset: u64,
    /// Whether the kernel may have stopped the trace.
    pub needs_restart: bool,
    /// Restarts since trace last arrived.
    pub fruitless_restarts: u32,
    pub last_restart: Instant,
}

#[derive(Default)]
pub(super) struct Taps {
    pub all: Vec<Tap>,
    pub channels: Vec<Channel>,
    /// The records lost by events that have been closed.
    closed_losses: u64,
}

impl Taps {
    pub fn seats(&self) -> HashSet<Seat> {
        self.all.iter().filter(|tap| !tap.has_ended).map(|tap| tap.event.seat).collect()
    }

    /// Gives each new event a ring. On failure, nothing has changed.
    pub fn connect(
        &mut self,
        events: Vec<Descriptor>,
        plan: &Plan,
        target: Target,
    ) -> Result<(), Error> {
        let (taps, channels) = (self.all.len(), self.channels.len());
        let result = events.into_iter().try_for_each(|event| {
            let id = event.id().map_err(Error::while_trying("use a descriptor as a perf event"))?;
            let known = self.channels.len();
            let channel = match event.seat.role {
                Role::Pause | Role::Resume => None,
                _ => Some(self.channel_for(&event, plan)?),
            };
            self.all.push(Tap {
                event,
                id,
                channel,
                targets: Vec::new(),
                owns_ring: channel == Some(known),
                awaits_exec: matches!(target, Target::AfterExec(_)),
                has_ended: false,
            });
            Ok(())
        });
        if result.is_err() {
            self.all.truncate(taps);
            self.channels.truncate(channels);
        }
        result
    }

    fn channel_for(&mut self, event: &Descriptor, plan: &Plan) -> Result<usize, Error> {
        let seat = event.seat;
        let sizes = RingSizes {
            trace: if seat.role == Role::Main { plan.sizes.trace } else { 0 },
            ..plan.sizes
        };
        let fits = |channel: &Channel| {
            channel.seat.cpu == seat.cpu
                && (seat.cpu.is_some() || channel.seat.thread == seat.thread)
                && (sizes.trace == 0 || channel.ring.has_trace())
        };
        if let Some(index) = self.channels.iter().position(fits) {
            event
                .send_output_to(&self.channels[index].ring.fd)
                .map_err(Error::while_trying("share a ring"))?;
            return Ok(index);
        }
        let mode = match (plan.config.snapshot, plan.source()) {
            (false, _) => TraceMode::Stream,
            (true, Source::Pt) => TraceMode::OverwriteWrapping,
            (true, _) => TraceMode::Overwrite,
        };
        let ring = event.fd.try_clone().and_then(|fd| Ring::map(fd, sizes, mode));
        self.channels.push(Channel {
            ring: ring.map_err(|error| explain_mapping(error, plan))?,
            seat,
            records: Vec::new(),
            trace: Vec::new(),
            trace_offset: 0,
            needs_restart: false,
            fruitless_restarts: 0,
            last_restart: Instant::now(),
        });
        Ok(self.channels.len() - 1)
    }

    /// Marks the events at `seats` as serving `target`.
    pub fn serve(&mut self, target: Target, seats: &HashSet<Seat>) {
        let serving = self.all.iter_mut().filter(|tap| seats.contains(&tap.event.seat));
        serving.for_each(|tap| tap.targets.push(target));
    }

    /// Stops and closes the events that served only `target`.
    pub fn release(&mut self, target: Target) -> Result<(), Error> {
        self.all.iter_mut().for_each(|tap| tap.targets.retain(|&served| served != target));
        let mut unused = self.all.iter().filter(|tap| tap.targets.is_empty());
        let result = unused.try_for_each(|tap| tap.event.set_enabled(false));
        self.close_unused();
        result.map_err(Error::while_trying("stop an event"))
    }

    fn close_unused(&mut self) {
        let unused = self.all.extract_if(.., |tap| !tap.owns_ring && !tap.is_live());
        self.closed_losses += unused.map(|tap| tap.event.lost_records()).sum::<u64>();
    }

    /// The kernel's own count. A ring announces a loss only when its next record arrives.
    pub fn lost_records(&self) -> u64 {
        self.closed_losses + self.all.iter().map(|tap| tap.event.lost_records()).sum::<u64>()
    }

    /// Switches the chosen events. Side-band is on before the trace, and off after it.
    pub fn switch(&self, on: bool, chosen: impl Fn(&Tap) -> bool) -> Result<(), Error> {
        let mut order = [Role::SideBand, Role::Sleeps, Role::Main];
        if !on {
            order.reverse();
        }
        let in_role = |role| self.all.iter().filter(move |tap| tap.event.seat.role == role);
        (order.into_iter().flat_map(in_role))
            .filter(|tap| tap.is_live() && !(on && tap.awaits_exec) && chosen(tap))
            .try_for_each(|tap| tap.event.set_enabled(on))
            .map_err(Error::while_trying(if on { "start an event" } else { "stop an event" }))
    }

    /// Takes over the events of a process that has executed its command. The recorder may have
    /// been stopped or started since the kernel enabled them.
    pub fn note_exec(&mut self, pid: u32, on: bool) -> Result<(), Error> {
        let is_own = |tap: &Tap| tap.event.seat.thread == Some(pid);
        let mut is_first_exec = false;
        for tap in self.all.iter_mut().filter(|tap| is_own(tap)) {
            is_first_exec |= std::mem::take(&mut tap.awaits_exec);
        }
        if is_first_exec { self.switch(on, is_own) } else { Ok(()) }
    }

    pub fn awaits_exec(&self) -> bool {
        self.all.iter().any(|tap| tap.awaits_exec)
    }

    pub fn has_live_events(&self) -> bool {
        self.all.iter().any(Tap::is_live)
    }

    /// Sleeps until a ring fills or loses its last event, `interrupt` is readable, or time is up.
    pub fn wait(&mut self, timeout: Duration, interrupt: Option<BorrowedFd<'_>>) -> io::Result<()> {
        // A ring wakes all of its events, so one of each is enough to watch.
        let one_each: HashMap<usize, usize> = self.writers().collect();
        if self.poll(one_each.into_values().collect(), timeout, interrupt)? {
            // Other threads may have ended long ago.
            self.poll(self.writers().map(|(_, tap)| tap).collect(), Duration::ZERO, None)?;
            self.close_unused();
        }
        Ok(())
    }

    /// The index of each live event's channel, and its own.
    fn writers(&self) -> impl Iterator<Item = (usize, usize)> {
        let live = self.all.iter().enumerate().filter(|(_, tap)| tap.is_live());
        live.filter_map(|(index, tap)| Some((tap.channel?, index)))
    }

    /// Waits on some events, marks those that have ended, and says whether there were any.
    fn poll(
        &mut self,
        taps: Vec<usize>,
        timeout: Duration,
        interrupt: Option<BorrowedFd<'_>>,
    ) -> io::Result<bool> {
        let fds = taps.iter().map(|&index| self.all[index].event.fd.as_fd()).chain(interrupt);
        let mut fds: Vec<PollFd<'_>> =
            fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        match rustix::event::poll(&mut fds, Timespec::try_from(timeout).ok().as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        // The events of one thread on one CPU end together, those without a ring included.
        let place = |tap: &Tap| (tap.event.seat.thread, tap.event.seat.cpu);
        let hung_up = taps.iter().zip(&fds).filter(|(_, fd)| fd.revents().contains(PollFlags::HUP));
        let ended: HashSet<_> = hung_up.map(|(&index, _)| place(&self.all[index])).collect();
        self.all.iter_mut().for_each(|tap| tap.has_ended |= ended.contains(&place(tap)));
        Ok(!ended.is_empty())
    }
}

fn explain_mapping(error: io::Error, plan: &Plan) -> Error {
    let RingSizes { records, trace } = plan.sizes;
    match error.raw_os_error().unwrap_or(0) {
        libc::EPERM => Error::LockLimit {
            ring_bytes: if trace > 0 { trace } else { records },
            needed_bytes: 2 * (records + trace + rustix::param::page_size()),
        },
        libc::ENOMEM if plan.source() == Source::Etm => Error::NoSink,
        libc::EMFILE => Error::TooManyFiles,
        _ => Error::while_trying("map a ring; try a smaller --buffer-size")(error),
    }
}
