//! `etmtrace record`.

mod destination;
mod options;
mod summary;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use destination::Destination;
use etmtrace_capture::recorder::{
    Error, HeldCommand, Recorder, RecordingFile, RunningCommand, Source,
};
pub use options::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR2, SIGXFSZ};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::say;

/// How much a recorder that is killed can lose of what the kernel had given it.
const DRAIN_INTERVAL: Duration = Duration::from_millis(100);
/// The `si_code` of a signal from the terminal, which the command has received too.
const FROM_TERMINAL: i32 = 0x80;

struct Session {
    recorder: Recorder,
    command: Option<RunningCommand>,
    signals: SignalDelivery<UnixStream, WithRawSiginfo>,
}

/// Records, and gives the command's exit status.
pub fn run(args: &Args) -> Result<ExitCode> {
    let config = args.config();
    let is_automatic = config.source.is_none();
    let mut recorder = Recorder::new(config)?;
    // The command is forked first, so that it inherits neither our limits nor our signal handling.
    let held = (!args.command.is_empty()).then(|| HeldCommand::new(&args.command)).transpose();
    let held = held.context("cannot start a process")?;
    let signals = catch_signals().context("cannot catch signals")?;
    let most_files = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files });

    let mut targets = args.running_targets();
    if targets.is_empty() {
        targets.extend(held.as_ref().map(HeldCommand::target));
    }
    targets.into_iter().try_for_each(|target| recorder.add_target(target))?;
    let (destination, out) = Destination::create(&args.output)?;
    let file = RecordingFile::new(out, &recorder)
        .with_context(|| format!("cannot write {}", args.output.display()))?;
    if is_automatic && recorder.source() == Source::Timer {
        say("this machine has no trace unit, so the result is sampled, not traced");
    }
    recorder.start()?;
    let command = match held.map(HeldCommand::release).transpose() {
        Ok(command) => command,
        Err(error) => {
            say(format_args!("error: cannot run {}: {error}", args.command[0].display()));
            // As a shell has them.
            return Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
                127
            } else {
                126
            }));
        }
    };
    let mut session = Session { recorder, command, signals };
    let recorded = destination.claim_name().and_then(|()| session.record(file, args));
    session.end(recorded)
}

fn catch_signals() -> io::Result<SignalDelivery<UnixStream, WithRawSiginfo>> {
    let (read, write) = UnixStream::pair()?;
    // With SIGXFSZ caught, a limit on file size is an error like a full disk.
    let caught = [SIGCHLD, SIGINT, SIGTERM, SIGUSR2, SIGXFSZ];
    let hang_up = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    SignalDelivery::with_pipe(read, write, WithRawSiginfo, caught.into_iter().chain(hang_up))
}

/// Whether we were started with a signal ignored, as by `nohup`.
fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 != 0)
}

impl Session {
    /// Records to the end, and says whether `--duration` brought it about.
    fn record(&mut self, mut file: RecordingFile<File>, args: &Args) -> Result<bool> {
        let path = args.output.display();
        let explain = |error: Error| match error {
            Error::Output(cause) => anyhow!(
                "cannot write {path}: {cause}; free some space or give -o another disk. \
                 What was recorded until then can be decoded"
            ),
            other => other.into(),
        };
        let started = Instant::now();
        let time_left = || args.duration.unwrap_or(Duration::MAX).saturating_sub(started.elapsed());
        let (is_command_the_target, mut rounds_unrecorded) =
            (args.running_targets().is_empty(), 0_u64);
        let is_time_up = loop {
            file.drain(&mut self.recorder).map_err(explain)?;
            self.wait(time_left().min(DRAIN_INTERVAL))?;
            let is_interrupted = self.take_signals()?;
            let has_ended = match &mut self.command {
                Some(command) => command.try_wait()?.is_some(),
                None => !self.recorder.has_live_targets(),
            };
            // One such round may just be the command exiting.
            if is_command_the_target && !has_ended && !self.recorder.has_live_targets() {
                rounds_unrecorded += 1;
                if rounds_unrecorded == 3 {
                    say(
                        "the kernel has stopped recording the command, as it does for a set-uid or unreadable executable; record as root",
                    );
                }
            }
            if is_interrupted || has_ended || time_left().is_zero() {
                break !is_interrupted && !has_ended;
            }
        };
        file.finish(&mut self.recorder).map_err(explain)?;
        summary::print(&self.recorder, &args.output);
        Ok(is_time_up)
    }

    fn wait(&mut self, timeout: Duration) -> Result<(), Error> {
        self.recorder.wait(timeout, Some(self.signals.get_read().as_fd()))
    }

    /// Says whether a signal asks us to stop. Such a one goes on to the command.
    fn take_signals(&mut self) -> io::Result<bool> {
        let mut stops = false;
        for signal in self.signals.pending() {
            match signal.si_signo {
                SIGUSR2 => self.recorder.snapshot(),
                SIGINT | SIGTERM | SIGHUP => {
                    stops = true;
                    if let Some(command) =
                        self.command.as_ref().filter(|_| signal.si_code != FROM_TERMINAL)
                    {
                        command.signal(signal.si_signo)?;
                    }
                }
                _ => {}
            }
        }
        Ok(stops)
    }

    /// Sees the command out. A failure of ours does not end it: its work may matter more.
    fn end(mut self, recorded: Result<bool>) -> Result<ExitCode> {
        self.recorder.stop()?;
        let is_time_up = recorded.inspect_err(|error| say(format_args!("error: {error:#}"))).ok();
        if let (Some(true), Some(command)) = (is_time_up, &self.command) {
            command.signal(SIGTERM)?;
        }
        let status = self.wait_for_command()?;
        Ok(match (is_time_up, status.code(), status.signal()) {
            (None, ..) => ExitCode::FAILURE,
            (Some(true), _, Some(SIGTERM)) => ExitCode::SUCCESS,
            (_, code, signal) => ExitCode::from(code.unwrap_or(128 + signal.unwrap_or(0)) as u8),
        })
    }

    fn wait_for_command(&mut self) -> Result<ExitStatus> {
        let mut quiet_until = Some(Instant::now() + Duration::from_secs(1));
        while let Some(command) = &mut self.command {
            if let Some(status) = command.try_wait()? {
                return Ok(status);
            }
            if quiet_until.take_if(|until| *until < Instant::now()).is_some() {
                say("recording has ended; waiting for the command to end too");
            }
            self.wait(DRAIN_INTERVAL)?;
            self.take_signals()?;
        }
        Ok(ExitStatus::default())
    }
}
