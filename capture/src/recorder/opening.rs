//! Opens the events of a target, and explains the kernel's refusals.

use std::io;

use super::error::unsupported;
use super::plan::Plan;
use super::{Descriptor, Error, Role, Seat, Target, existing, machine};
use crate::perf_data::Attr;
use crate::perf_data::attr_flag::{BUILD_ID, ENABLE_ON_EXEC, EXCLUDE_KERNEL, INHERIT};

/// How often to start again with a process whose threads keep changing.
const ATTEMPTS: usize = 10;

impl Plan {
    /// The attributes of an event as they are opened for `target`.
    pub fn attr_for(&self, attr: &Attr, target: Target) -> Attr {
        let mut attr = attr.clone();
        attr.flags |= if target.is_cpu_wide() || self.config.per_thread { 0 } else { INHERIT };
        attr.flags |= if matches!(target, Target::AfterExec(_)) { ENABLE_ON_EXEC } else { 0 };
        attr
    }

    /// The events that `target` needs, each main event before those that depend on it.
    pub fn seats(&self, target: Target) -> Result<Vec<Seat>, Error> {
        let config = &self.config;
        let needs_threads = [
            (config.per_thread, "--per-thread"),
            (config.wall_clock, "--wall-clock"),
            (self.filter.is_some(), "--filter"),
        ];
        if let Some((_, name)) = needs_threads.iter().find(|(on, _)| *on && target.is_cpu_wide()) {
            return Err(unsupported!("{name} cannot record whole CPUs; give a command, -p or -t"));
        }
        let threads: Vec<Option<u32>> = match target {
            Target::Process(pid) => existing::threads_of(pid).into_iter().map(Some).collect(),
            // The kernel would take 0 for ourselves, and -1 for everyone.
            Target::Thread(tid) | Target::AfterExec(tid) => {
                (tid as i32 > 0).then_some(Some(tid)).into_iter().collect()
            }
            Target::Cpu(cpu) if machine::offline_cpus()?.contains(&cpu) => {
                return Err(Error::OfflineCpu(cpu));
            }
            Target::Cpu(cpu) if !self.cpus.contains(&cpu) => Vec::new(),
            Target::Cpu(cpu) if !self.covers(cpu) => {
                return Err(unsupported!("CPU {cpu} has no trace unit; leave it out"));
            }
            Target::Cpu(_) | Target::System => vec![None],
        };
        if threads.is_empty() {
            return Err(Error::NoTarget(target));
        }
        let cpus: Vec<Option<u32>> = if config.per_thread {
            vec![None]
        } else {
            self.cpus.iter().copied().map(Some).collect()
        };
        // Code that runs on a chosen CPU may have been mapped on any other.
        let is_wanted = |seat: &Seat| {
            let is_chosen = |cpu| !matches!(target, Target::Cpu(chosen) if chosen != cpu);
            seat.role == Role::SideBand
                || seat.cpu.is_none_or(|cpu| is_chosen(cpu) && self.covers(cpu))
        };
        let places = threads.iter().flat_map(|&thread| cpus.iter().map(move |&cpu| (thread, cpu)));
        let seats = places.flat_map(|(thread, cpu)| {
            self.events.iter().map(move |&(role, _)| Seat { thread, cpu, role })
        });
        Ok(seats.filter(is_wanted).collect())
    }

    /// Opens the events of `target`, but for those that `is_open` already.
    pub fn open(
        &self,
        target: Target,
        is_open: impl Fn(&Seat) -> bool,
    ) -> Result<Vec<Descriptor>, Error> {
        let (mut seats, mut attempts) = (self.seats(target)?, 1);
        loop {
            let opened = self.open_seats(target, seats.iter().filter(|seat| !is_open(seat)))?;
            // Nothing tells whether a thread born meanwhile has inherited its events. Opening
            // them again could count it twice, and not doing so could miss it.
            let now = self.seats(target)?;
            let known: std::collections::HashSet<&Seat> = seats.iter().collect();
            if attempts == ATTEMPTS || now.iter().all(|seat| known.contains(seat)) {
                let is_gone = opened.is_empty() && !seats.iter().any(&is_open);
                return if is_gone { Err(Error::NoTarget(target)) } else { Ok(opened) };
            }
            (seats, attempts) = (now, attempts + 1);
        }
    }

    fn open_seats<'s>(
        &self,
        target: Target,
        seats: impl Iterator<Item = &'s Seat>,
    ) -> Result<Vec<Descriptor>, Error> {
        let mut opened: Vec<Descriptor> = Vec::new();
        for &seat in seats {
            let Some((_, attr)) = self.events.iter().find(|(role, _)| *role == seat.role) else {
                continue;
            };
            let mut attr = self.attr_for(attr, target);
            let mut leader = None;
            if matches!(seat.role, Role::Pause | Role::Resume) {
                leader = opened.iter().rfind(|main| main.seat == Seat { role: Role::Main, ..seat });
                if leader.is_none() {
                    continue;
                }
            }
            match open_on_any_kernel(&mut attr, seat, leader) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(error) => return Err(self.explain(error, &attr, seat, target)),
                Ok(event) => {
                    if let (Role::Main, Some(filter)) = (seat.role, &self.filter) {
                        event.set_filter(filter).map_err(Error::while_trying("set the filters"))?;
                    }
                    opened.push(event);
                }
            }
        }
        Ok(opened)
    }

    fn explain(&self, error: io::Error, attr: &Attr, seat: Seat, target: Target) -> Error {
        let name = self.source().name();
        match (error.raw_os_error().unwrap_or(0), seat.cpu) {
            (libc::EACCES | libc::EPERM, _) => self.explain_denial(attr, target),
            (libc::EBUSY, _) => Error::Busy,
            (libc::ENODEV, Some(cpu)) => Error::OfflineCpu(cpu),
            (libc::EMFILE, _) => Error::TooManyFiles,
            (libc::ENOSYS, _) => unsupported!(
                "this kernel or emulator has no perf events; use a kernel with CONFIG_PERF_EVENTS"
            ),
            (libc::EINVAL | libc::EOPNOTSUPP, _) if attr.aux_action != 0 => unsupported!(
                "this kernel cannot pause and resume {name}; use a newer one, or leave out --bursts"
            ),
            (libc::EINVAL, _) if !self.config.settings.is_empty() => unsupported!(
                "{name} refuses these settings; see {}/{name}/caps for what it supports",
                super::pmu::DEVICES
            ),
            _ => Error::while_trying(&format!("open {name} for {target}"))(error),
        }
    }

    fn explain_denial(&self, attr: &Attr, target: Target) -> Error {
        let (needed, what) = match () {
            () if target.is_cpu_wide() => (0, "recording whole CPUs"),
            () if self.config.wall_clock => (1, "seeing threads go to sleep"),
            () if attr.flags & EXCLUDE_KERNEL == 0 => (1, "recording the kernel"),
            () => (2, "recording"),
        };
        match machine::sysctl("perf_event_paranoid").map(|level| level as i32) {
            Some(level) if level > needed => Error::Paranoid { level, needed, what },
            _ => Error::Forbidden(target.to_string()),
        }
    }
}

/// Leaves out what the kernel may be too old for: loss counters (6.0), then build ids (5.12).
fn open_on_any_kernel(
    attr: &mut Attr,
    seat: Seat,
    leader: Option<&Descriptor>,
) -> io::Result<Descriptor> {
    loop {
        match Descriptor::open(attr, seat, leader) {
            Err(error) if error.raw_os_error() != Some(libc::EINVAL) => return Err(error),
            Err(_) if attr.read_format != 0 => attr.read_format = 0,
            Err(_) if attr.flags & BUILD_ID != 0 => attr.flags &= !BUILD_ID,
            result => return result,
        }
    }
}
