//! Starts a command in two steps, so that its events can be opened before its first instruction.

use std::ffi::{CString, OsStr};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::process::{Pid, WaitOptions, waitpid};

use super::Target;

/// A process that waits to execute a command. If this is dropped, it ends without doing so.
///
/// It shares our stdio, environment and folder.
pub struct HeldCommand {
    pid: Pid,
    /// `None` once released.
    go: Option<PipeWriter>,
    failure: PipeReader,
}

/// A command that runs. As with [`std::process::Child`], dropping it leaves it running.
pub struct RunningCommand {
    pid: Pid,
    status: Option<ExitStatus>,
}

impl HeldCommand {
    /// Forks. The program, which is the first word, is looked for in `PATH`.
    pub fn new(words: &[impl AsRef<OsStr>]) -> io::Result<Self> {
        let words = words.iter().map(|word| CString::new(word.as_ref().as_bytes()));
        let words = words.collect::<Result<Vec<CString>, _>>()?;
        let program = words.first().ok_or(io::ErrorKind::InvalidInput)?;
        let pointers: Vec<_> =
            words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
        let ((wait, go), (failure, report)) = (io::pipe()?, io::pipe()?);
        // `std::process::Command` will not do, since its `spawn` returns only after the exec.
        // SAFETY: the child allocates nothing and takes no lock, and ends in exec or `_exit`.
        // `pointers` ends in a null, and the strings that it points to are alive.
        let pid = unsafe {
            let pid = libc::fork();
            if pid == 0 {
                libc::close(go.as_raw_fd());
                if (&wait).read_exact(&mut [0]).is_ok() {
                    // Rust ignores this signal, and the command would inherit that.
                    libc::signal(libc::SIGPIPE, libc::SIG_DFL);
                    libc::execvp(program.as_ptr(), pointers.as_ptr());
                    let errno = io::Error::last_os_error().raw_os_error().unwrap_or(0);
                    let _ = (&report).write(&errno.to_ne_bytes());
                }
                libc::_exit(127);
            }
            pid
        };
        let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { pid, go: Some(go), failure })
    }

    /// What to give [`add_target`](super::Recorder::add_target).
    pub fn target(&self) -> Target {
        Target::AfterExec(self.pid.as_raw_pid() as u32)
    }

    /// Executes the command, or says why that failed.
    pub fn release(mut self) -> io::Result<RunningCommand> {
        self.go.iter().try_for_each(|mut go| go.write_all(&[1]))?;
        let mut errno = [0; 4];
        if self.failure.read_exact(&mut errno).is_ok() {
            return Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno)));
        }
        self.go = None;
        Ok(RunningCommand { pid: self.pid, status: None })
    }
}

impl Drop for HeldCommand {
    fn drop(&mut self) {
        if self.go.is_some() {
            // Closing the pipe is not enough: a process forked since then has it open too.
            let mut held = RunningCommand { pid: self.pid, status: None };
            let _ = held.signal(libc::SIGKILL).and_then(|()| held.wait());
        }
    }
}

impl RunningCommand {
    /// The exit status, if it has ended.
    pub fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        self.reap(WaitOptions::NOHANG)
    }

    /// Waits for it to end.
    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        self.reap(WaitOptions::empty())?.ok_or_else(|| io::ErrorKind::WouldBlock.into())
    }

    fn reap(&mut self, options: WaitOptions) -> io::Result<Option<ExitStatus>> {
        if self.status.is_none() {
            let ended = rustix::io::retry_on_intr(|| waitpid(Some(self.pid), options))?;
            self.status = ended.map(|(_, status)| ExitStatus::from_raw(status.as_raw()));
        }
        Ok(self.status)
    }

    /// Sends it a signal, unless it has ended.
    pub fn signal(&self, number: i32) -> io::Result<()> {
        let signal =
            rustix::process::Signal::from_named_raw(number).ok_or(io::ErrorKind::InvalidInput)?;
        if self.status.is_none() {
            rustix::process::kill_process(self.pid, signal)?;
        }
        Ok(())
    }
}
