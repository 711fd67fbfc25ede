//! The system calls on one perf event.

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use perf_event_open_sys::{bindings, ioctls};

use super::Role;
use crate::perf_data::Attr;

/// An open event. A privileged process can pass these fields to one that is not, which then
/// [adopts](super::Recorder::adopt) them.
#[derive(Debug)]
pub struct Descriptor {
    /// The event.
    pub fd: OwnedFd,
    /// What it watches, and what for.
    pub seat: Seat,
}

/// What tells one of a recorder's events from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Seat {
    /// `None` for every thread.
    pub thread: Option<u32>,
    /// `None` for every CPU.
    pub cpu: Option<u32>,
    /// What the event is for.
    pub role: Role,
}

fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

impl Descriptor {
    pub(super) fn open(attr: &Attr, seat: Seat, leader: Option<&Self>) -> io::Result<Self> {
        let mut bytes = Vec::new();
        attr.encode(&mut bytes);
        let [thread, cpu] = [seat.thread, seat.cpu].map(|id| id.map_or(-1, |id| id as c_int));
        let leader = leader.map_or(-1, |leader| leader.fd.as_raw_fd());
        let flags = bindings::PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: the kernel uses as many bytes as the size field says, which is all of `bytes`,
        // and copies them whatever their alignment.
        let fd = checked(unsafe {
            perf_event_open_sys::perf_event_open(
                bytes.as_mut_ptr().cast(),
                thread,
                cpu,
                leader,
                flags,
            )
        })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self { fd: unsafe { OwnedFd::from_raw_fd(fd) }, seat })
    }

    /// Also switches the copies that the thread's descendants have inherited.
    pub(super) fn set_enabled(&self, on: bool) -> io::Result<()> {
        let request = if on { ioctls::ENABLE } else { ioctls::DISABLE };
        // SAFETY: neither request takes a pointer.
        checked(unsafe { request(self.fd.as_raw_fd(), 0) }).map(drop)
    }

    pub(super) fn send_output_to(&self, owner: &OwnedFd) -> io::Result<()> {
        // SAFETY: the request takes a descriptor, not a pointer.
        checked(unsafe { ioctls::SET_OUTPUT(self.fd.as_raw_fd(), owner.as_raw_fd()) }).map(drop)
    }

    pub(super) fn set_filter(&self, text: &CStr) -> io::Result<()> {
        // SAFETY: the kernel only reads the string, up to its NUL.
        checked(unsafe { ioctls::SET_FILTER(self.fd.as_raw_fd(), text.as_ptr().cast_mut()) })
            .map(drop)
    }

    /// How many of its records found their ring full, or 0 if the kernel does not count them.
    pub(super) fn lost_records(&self) -> u64 {
        let mut value_id_and_lost = [[0; 8]; 3];
        let _ = rustix::io::read(&self.fd, value_id_and_lost.as_flattened_mut());
        u64::from_ne_bytes(value_id_and_lost[2])
    }

    pub(super) fn id(&self) -> io::Result<u64> {
        let mut id = 0;
        // SAFETY: the kernel writes one word to `id`.
        checked(unsafe { ioctls::ID(self.fd.as_raw_fd(), &mut id) }).map(|_| id)
    }
}
