//! Which thread ran on a CPU at each time.

/// Without MTC packets, the clock may have missed this many switches.
const UNSEEN_SWITCHES: usize = 3;
/// Without any time, this many of the CPU's threads are tried against the trace.
const UNTIMED_CANDIDATES: usize = 64;

#[derive(Clone, Default)]
pub(crate) struct Schedule {
    /// Each thread's turn starts when the one before it leaves, since the kernel turns tracing on
    /// before it reports the switch-in.
    turns: Vec<(u64, Option<u32>)>,
    /// A thread has left, and no switch-in has followed yet.
    switching: bool,
    /// Whether tracing stays on across switches. Otherwise each is marked by a TSC packet.
    pub is_continuous: bool,
    /// The first few distinct threads.
    threads: Vec<u32>,
}

impl Schedule {
    /// The schedule of a per-thread stream.
    pub fn of_thread(tid: Option<u32>) -> Self {
        let mut schedule = Self::default();
        schedule.switch_in(0, tid);
        schedule
    }

    pub fn switch_in(&mut self, time: u64, tid: Option<u32>) {
        match self.turns.last_mut() {
            None => self.turns.push((0, tid)),
            Some((_, running)) if self.switching || *running == tid => *running = tid,
            Some(_) => self.turns.push((time, tid)),
        }
        self.switching = false;
        let is_new =
            |tid: &u32| self.threads.len() < UNTIMED_CANDIDATES && !self.threads.contains(tid);
        self.threads.extend(tid.filter(is_new));
    }

    pub fn switch_out(&mut self, time: u64, tid: Option<u32>, next: Option<u32>) {
        if self.turns.last().is_none_or(|(_, running)| running.is_none()) {
            self.switch_in(time, tid);
        }
        self.turns.push((time, next));
        self.switching = true;
    }

    /// The threads that may be running between two times, in order, each with the part of that
    /// span that was its turn.
    pub fn between(
        &self,
        earliest: u64,
        latest: Option<u64>,
    ) -> impl Iterator<Item = (u32, u64, u64)> {
        let first = self.turns.partition_point(|&(since, _)| since <= earliest).saturating_sub(1);
        let latest = latest.unwrap_or(u64::MAX).max(earliest);
        let turns = (first..self.turns.len()).take(if self.is_continuous {
            1 + UNSEEN_SWITCHES
        } else {
            1
        });
        turns.take_while(move |&index| self.turns[index].0 <= latest).filter_map(move |index| {
            let (since, tid) = self.turns[index];
            // If nobody is known to have followed the last thread, it is still running.
            let tid = tid.or_else(|| {
                self.turns[..index].last().filter(|_| index + 1 == self.turns.len())?.1
            });
            let until = self.turns.get(index + 1).map_or(u64::MAX, |&(next, _)| next);
            Some((tid?, since.max(earliest), until.clamp(earliest, latest)))
        })
    }

    pub fn threads(&self) -> &[u32] {
        &self.threads
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_starts_when_the_one_before_ends_and_the_last_never_ends() {
        let mut schedule = Schedule::default();
        for (tid, since) in [(7, 100), (8, 210)] {
            schedule.switch_in(since, Some(tid));
            schedule.switch_out(since + 100, Some(tid), None);
        }
        let running = |time| schedule.between(time, None).map(|(tid, ..)| tid).collect::<Vec<_>>();
        assert_eq!([50, 199, 205, 999].map(running), [[7], [7], [8], [8]]);
    }
}
