//! Wall-clock sampling: a thread that is off the CPU gets a sample on every tick of the period.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use crate::perf_data::{Record, Sample, SampleId};

const USER_FRAMES: u64 = -512_i64 as u64;

struct Asleep {
    id: SampleId,
    /// Ticks before this time have been sampled.
    since: u64,
    call_chain: Vec<u8>,
}

pub(super) struct Sleepers {
    period: u64,
    asleep: BTreeMap<u32, Asleep>,
    /// By time, a thread and its stack if it fell asleep. Rings are read one by one, so a thread's
    /// waking on one CPU may arrive before its falling asleep on another.
    changes: Vec<(u64, u32, Option<Asleep>)>,
}

/// The time on the clock of a wall-clock recording.
pub(super) fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    // A time namespace shifts our clock, but not the one in the kernel's records.
    static SHIFT: LazyLock<i64> = LazyLock::new(|| {
        monotonic_shift(&std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default())
            .unwrap_or(0)
    });
    (time.tv_sec * 1_000_000_000 + time.tv_nsec - *SHIFT) as u64
}

fn monotonic_shift(offsets: &str) -> Option<i64> {
    let mut fields =
        offsets.lines().find_map(|line| line.strip_prefix("monotonic"))?.split_whitespace();
    Some(fields.next()?.parse::<i64>().ok()? * 1_000_000_000 + fields.next()?.parse::<i64>().ok()?)
}

/// A sample at the innermost frame of a call chain, which is in user space if the kernel's frames
/// were left out.
pub(super) fn at_innermost_frame(call_chain: &[u8]) -> Sample<'_> {
    let sample = Sample { call_chain, ..Sample::default() };
    let ip = sample.frames().next().unwrap_or(0);
    Sample { ip: Some(ip), in_kernel: ip >> 63 != 0, ..sample }
}

impl Sleepers {
    pub fn new(period: u64) -> Self {
        Self { period, asleep: BTreeMap::new(), changes: Vec::new() }
    }

    /// Follows a kernel record, and says whether it belongs in the recording too.
    pub fn observe(&mut self, record: &Record<'_>, id: SampleId, is_from_switch: bool) -> bool {
        match record {
            // A thread that is exiting may have no stack left.
            Record::Sample(sample) if sample.call_chain.is_empty() => {}
            Record::Sample(sample) if is_from_switch => self.fall_asleep(id, sample.call_chain),
            Record::Switch { out: true, .. } => {}
            Record::Switch { out: false, .. } => self.wake(id),
            // These show a thread running even if the record of its waking was lost.
            Record::Sample(_) | Record::Exit(_) => {
                self.wake(id);
                return true;
            }
            _ => return true,
        }
        false
    }

    fn fall_asleep(&mut self, id: SampleId, call_chain: &[u8]) {
        if let (Some(since), Some(tid)) = (id.time, id.tid) {
            self.changes.push((
                since,
                tid,
                Some(Asleep { id, since, call_chain: call_chain.into() }),
            ));
        }
    }

    /// Takes in a thread that slept before recording began, of whose stack only `address` is known.
    pub fn found_asleep(&mut self, id: SampleId, address: u64) {
        self.fall_asleep(id, [USER_FRAMES, address].map(u64::to_le_bytes).as_flattened());
    }

    fn wake(&mut self, id: SampleId) {
        self.changes.extend(id.time.zip(id.tid).map(|(time, tid)| (time, tid, None)));
    }

    /// Ends the sleep of the threads that are no longer watched, whose waking would go unseen.
    pub fn wake_all(&mut self, time: u64, is_unwatched: impl Fn(&SampleId) -> bool) {
        let pending = self.changes.iter().filter_map(|(_, _, asleep)| asleep.as_ref());
        let ids: Vec<SampleId> =
            self.asleep.values().chain(pending).map(|asleep| asleep.id).collect();
        for id in ids.into_iter().filter(is_unwatched) {
            self.wake(SampleId { time: Some(time), ..id });
        }
    }

    /// Gives the samples before `horizon`, up to which every ring must have been read.
    pub fn advance(&mut self, horizon: u64, mut emit: impl FnMut(Record<'_>, SampleId)) {
        let period = self.period;
        let mut sample_until = |asleep: &mut Asleep, end: u64| {
            let sample = Record::Sample(at_innermost_frame(&asleep.call_chain));
            for tick in asleep.since.div_ceil(period)..end.div_ceil(period) {
                emit(sample, SampleId { time: Some(tick * period), ..asleep.id });
            }
            asleep.since = asleep.since.max(end);
        };
        self.changes.sort_by_key(|&(time, ..)| time);
        let due = self.changes.partition_point(|&(time, ..)| time <= horizon);
        for (time, tid, change) in self.changes.drain(..due) {
            if let Some(mut woken) = self.asleep.remove(&tid) {
                sample_until(&mut woken, time);
            }
            self.asleep.extend(change.map(|asleep| (tid, asleep)));
        }
        self.asleep.values_mut().for_each(|asleep| sample_until(asleep, horizon));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]
        #[test]
        fn every_tick_of_a_sleep_is_sampled_once_at_its_stack(
            naps in prop::collection::vec((1..40_u64, 1..40_u64), 0..20),
            drain_period in 1..200_usize,
        ) {
            const PERIOD: u64 = 7;
            let id = |time| SampleId { tid: Some(1), time: Some(time), ..SampleId::default() };
            let (mut sleepers, mut time) = (Sleepers::new(PERIOD), 0);
            let (mut expected, mut found) = (Vec::new(), Vec::new());
            for (address, (running, sleeping)) in (1..).zip(naps) {
                let sleep = time + running..time + running + sleeping;
                time = sleep.end;
                sleepers.wake(id(sleep.end));
                sleepers.found_asleep(id(sleep.start), address);
                expected.extend(sleep.filter(|time| time % PERIOD == 0).map(|time| (time, address)));
            }
            for horizon in (0..time).step_by(drain_period).chain([time + 100]) {
                sleepers.advance(horizon, |record, id| {
                    let Record::Sample(sample) = record else { panic!("{record:?}") };
                    found.push((id.time.unwrap(), sample.ip.unwrap()));
                });
            }
            prop_assert_eq!(found, expected);
        }
    }
}
