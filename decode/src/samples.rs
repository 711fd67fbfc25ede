//! Counts the samples of a recording that has no trace.

use etmtrace_capture::perf_data::{
    Attr, PerfData, Record, RecordKind, Sample, SampleId, attr_flag,
};
use rustc_hash::FxHashMap;

use crate::space::View;
use crate::{Branch, BranchKind, Cause, Decoded, Location, Losses, Range, Recording, RunAddress};

/// Longer than any run without a taken branch. Stacks that imply one have lost entries.
const LONGEST_RANGE: u64 = 1 << 20;

/// The samples of one event. Those of different events measure different things.
pub(crate) struct Samples {
    pub file: PerfData,
    pub event: usize,
}

#[derive(Default)]
struct Sums {
    addresses: FxHashMap<Location, u64>,
    ranges: FxHashMap<Range, u64>,
    branches: FxHashMap<Branch, u64>,
    losses: Losses,
}

impl Samples {
    /// `etmtrace record --wall-clock` follows sleeps with a context-switch event beside its timer.
    pub fn is_wall_clock(&self) -> bool {
        const SOFTWARE: u32 = 1;
        const CONTEXT_SWITCHES: u64 = 3;
        let follows_sleeps = |attr: &Attr| {
            (attr.pmu, attr.config) == (SOFTWARE, CONTEXT_SWITCHES)
                && attr.flags & attr_flag::USE_CLOCKID != 0
        };
        self.file.attrs().iter().skip(1).any(follows_sleeps)
    }

    pub fn count(&self, recording: &Recording) -> Decoded {
        let mut sums = Sums::default();
        for raw in self
            .file
            .records()
            .filter(|raw| raw.kind == RecordKind::SAMPLE && self.file.event_of(raw) == self.event)
        {
            if let Some((Record::Sample(sample), id)) = self.file.parse_record(&raw) {
                sums.add(recording, &sample, &id);
            }
        }
        sums.losses.add_all(recording.losses());
        let (addresses, ranges, branches) =
            (sorted(sums.addresses), sorted(sums.ranges), sorted(sums.branches));
        Decoded { addresses, ranges, branches, losses: sums.losses, ..Decoded::default() }
    }
}

fn sorted<K: Ord>(counts: FxHashMap<K, u64>) -> Vec<(K, u64)> {
    let mut counts: Vec<(K, u64)> = counts.into_iter().collect();
    counts.sort_unstable();
    counts
}

impl Sums {
    fn add(&mut self, recording: &Recording, sample: &Sample<'_>, id: &SampleId) {
        let (spaces, moment) =
            (&recording.spaces, recording.moment_at(id.time.unwrap_or(u64::MAX)));
        let view = id
            .pid
            .and_then(|pid| spaces.views(pid, moment..=moment).next())
            .unwrap_or(View::UNKNOWN_THREAD);
        let locate = |address: u64| {
            let is_kernel = address >> 63 != 0 || sample.in_kernel;
            let in_kernel = |cause: Cause| {
                if is_kernel {
                    spaces.locate(View::KERNEL, RunAddress(address))
                } else {
                    Err(cause)
                }
            };
            spaces.locate(view, RunAddress(address)).or_else(in_kernel)
        };
        match sample.ip.map(locate) {
            Some(Ok(location)) => *self.addresses.entry(location).or_default() += 1,
            Some(Err(cause)) => self.losses.add(cause, 1, 0),
            None => {}
        }
        let mut newer_source: Option<Location> = None;
        for (from, to) in sample.branches().filter(|&entry| entry != (0, 0)) {
            let (from, to) = (locate(from).ok(), locate(to).ok());
            if let Some(from) = from {
                *self
                    .branches
                    .entry(Branch { from, to, kind: BranchKind::Unspecified })
                    .or_default() += 1;
            }
            if let Some((start, last)) = to.zip(std::mem::replace(&mut newer_source, from))
                && start.binary == last.binary
                && last
                    .offset
                    .0
                    .checked_sub(start.offset.0)
                    .is_some_and(|length| length < LONGEST_RANGE)
            {
                *self
                    .ranges
                    .entry(Range { start, last: last.offset, instructions: 0 })
                    .or_default() += 1;
            }
        }
    }
}
