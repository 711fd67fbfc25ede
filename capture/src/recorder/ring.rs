//! The memory that the kernel writes records and trace to.
//!
//! Bytes are always copied out, so no reference to that memory outlives a call, and the ring is
//! free again before anyone's callback runs.

use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings::perf_event_mmap_page as Page;

use super::RingSizes;
use crate::perf_data::TimeConversion;

/// How the trace area is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TraceMode {
    /// The kernel stops rather than overwrite what has not been read.
    Stream,
    /// The kernel overwrites, and its head keeps growing, as with CoreSight.
    Overwrite,
    /// The kernel overwrites, and its head is a place in the ring, as with Intel PT.
    OverwriteWrapping,
}

pub(super) struct Ring {
    /// Declared first, so that it is unmapped before the page that describes it.
    trace: Option<MmapRaw>,
    /// The control page, then the records.
    records: MmapRaw,
    pub fd: OwnedFd,
    mode: TraceMode,
    /// The trace head at the last read.
    seen: u64,
    /// The offset given to the next wrapping snapshot.
    next_offset: u64,
}

impl Ring {
    pub fn map(fd: OwnedFd, sizes: RingSizes, mode: TraceMode) -> io::Result<Self> {
        let length = rustix::param::page_size() + sizes.records;
        let records = MmapOptions::new().len(length).map_raw(&fd)?;
        let mut ring = Self { trace: None, records, fd, mode, seen: 0, next_offset: 0 };
        if sizes.trace > 0 {
            ring.word(offset_of!(Page, aux_offset)).store(length as u64, Ordering::Relaxed);
            ring.word(offset_of!(Page, aux_size)).store(sizes.trace as u64, Ordering::Relaxed);
            let mut options = MmapOptions::new();
            options.offset(length as u64).len(sizes.trace);
            ring.trace = Some(match mode {
                TraceMode::Stream => options.map_raw(&ring.fd)?,
                _ => options.map_raw_read_only(&ring.fd)?,
            });
        }
        Ok(ring)
    }

    pub fn has_trace(&self) -> bool {
        self.trace.is_some()
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset < size_of::<Page>());
        // SAFETY: the word is aligned and within the control page, which is mapped writable for as
        // long as `self` lives. The kernel accesses it whole.
        unsafe { AtomicU64::from_ptr(self.records.as_mut_ptr().add(offset).cast()) }
    }

    /// How the time stamp counter becomes the records' time, if the kernel says.
    pub fn time_conversion(&self) -> Option<TimeConversion> {
        const HAS_TIME_ZERO: u64 = 1 << 4;
        let read = |offset| self.word(offset).load(Ordering::Acquire);
        // The kernel counts `lock` up before and after each change.
        (0..1000).find_map(|_| {
            let lock = read(offset_of!(Page, lock));
            let (has, scale) =
                (read(offset_of!(Page, __bindgen_anon_1)), read(offset_of!(Page, pmc_width)));
            let zero = read(offset_of!(Page, time_zero));
            let conversion =
                TimeConversion { shift: scale >> 16 & 0xffff, mult: scale >> 32, zero };
            (lock & 1 == 0 && lock == read(offset_of!(Page, lock)))
                .then_some((has & HAS_TIME_ZERO != 0).then_some(conversion))
        })?
    }

    /// Appends the new records to `out`.
    pub fn take_records(&self, out: &mut Vec<u8>) {
        let head = self.word(offset_of!(Page, data_head)).load(Ordering::Acquire);
        let tail = self.word(offset_of!(Page, data_tail));
        copy(&self.records, rustix::param::page_size(), tail.load(Ordering::Relaxed)..head, out);
        tail.store(head, Ordering::Release);
    }

    /// Puts the new trace in `out`, which must be empty, and gives its offset in the ring's stream.
    /// An overwriting ring must be stopped.
    pub fn take_trace(&mut self, out: &mut Vec<u8>) -> u64 {
        let head = self.word(offset_of!(Page, aux_head)).load(Ordering::Acquire);
        let seen = std::mem::replace(&mut self.seen, head);
        let Some(trace) = self.trace.as_ref().filter(|_| head != seen) else { return seen };
        let size = trace.len() as u64;
        if self.mode != TraceMode::OverwriteWrapping {
            let start = seen.max(head.saturating_sub(size));
            copy(trace, 0, start..head, out);
            self.word(offset_of!(Page, aux_tail)).store(head, Ordering::Release);
            return start;
        }
        // Only the zeros that the ring began with tell that it has not wrapped yet.
        let head = head % size;
        copy(trace, 0, head..size, out);
        if out.iter().all(|&byte| byte == 0) {
            out.clear();
        }
        copy(trace, 0, 0..head, out);
        self.next_offset += out.len() as u64;
        self.next_offset - out.len() as u64
    }
}

/// Appends the bytes at `positions` of the ring that fills `map` from `start` on.
fn copy(map: &MmapRaw, start: usize, positions: Range<u64>, out: &mut Vec<u8>) {
    for span in spans(positions, map.len() - start) {
        // SAFETY: `spans` keeps within the ring, and the kernel leaves these bytes alone until the
        // tail passes them or, in an overwriting ring, until tracing starts again.
        let bytes =
            unsafe { std::slice::from_raw_parts(map.as_ptr().add(start + span.start), span.len()) };
        out.extend_from_slice(bytes);
    }
}

/// Where ever-growing positions lie in a ring: up to its end, and on from its start.
fn spans(positions: Range<u64>, size: usize) -> [Range<usize>; 2] {
    let length = positions.end.saturating_sub(positions.start).min(size as u64) as usize;
    let first = (positions.start % size as u64) as usize;
    let before_end = length.min(size - first);
    [first..first + before_end, 0..length - before_end]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]
        #[test]
        fn spans_visit_each_position_in_order(start in 0..u64::MAX - 600, length in 0..600_u64, bits in 0..9) {
            let size = 1_usize << bits;
            let expected = (start..start + length).take(size).map(|at| (at % size as u64) as usize);
            prop_assert!(spans(start..start + length, size).into_iter().flatten().eq(expected));
        }
    }
}
