//! One thread's cached decoder.
//!
//! Each lookup waits for the one before, and most of that wait is for memory. So the engine
//! decodes several stretches in turn, one lookup each, and their waits overlap.

use super::lane::Lane;
use super::machine::{Cursor, Machine};
use super::miss::{MissPath, Progress};
use super::parallel::CacheSize;
use super::tally::{Tally, Totals};
use super::transitions::Transitions;
use super::walker::Code;
use super::windows::{Slot, Windows};
use super::{Input, Stepper};
use crate::Images;

pub(super) const LANES: usize = 8;

/// Every hit uses up a byte, so emptying the cache after this many keeps its 32-bit counters
/// from overflowing.
pub(super) const MAX_DECODED_AT_ONCE: usize = 1 << 30;

/// A decoding job: the packets of `input` that start between `position` and `limit`.
pub(super) struct Stretch<'b, P: Stepper> {
    pub input: Input<'b>,
    pub position: usize,
    pub limit: usize,
    pub cursor: Cursor<P>,
}

pub(super) struct Engine<'r, P: Stepper, S> {
    pub code: Code<'r>,
    tally: Tally,
    transitions: Transitions<P>,
    windows: Windows<S>,
    /// The bytes decoded since the cache was last emptied, which bound its counters.
    bytes_cached: usize,
}

impl<'r, P: Stepper, S: Slot> Engine<'r, P, S> {
    pub fn new(images: &'r Images<'r>, size: CacheSize) -> Self {
        Self {
            code: Code::new(images),
            tally: Tally::default(),
            transitions: Transitions::new(size.transitions),
            windows: Windows::new(size.window_bits),
            bytes_cached: 0,
        }
    }

    /// Decodes each stretch to its limit, or as far as its bytes allow.
    pub fn decode(&mut self, stretches: &mut [Stretch<'_, P>]) {
        if self.bytes_cached > MAX_DECODED_AT_ONCE {
            self.empty_cache(&mut []);
            self.bytes_cached = 0;
        }
        let bytes: usize =
            stretches.iter().map(|stretch| stretch.limit.saturating_sub(stretch.position)).sum();
        self.bytes_cached += bytes;
        self.windows.forgive(bytes);
        let mut lanes: Vec<Lane<'_, P>> = Vec::with_capacity(LANES.min(stretches.len()));
        let mut waiting = 0..stretches.len();
        loop {
            for index in waiting.by_ref().take(LANES - lanes.len()) {
                let machine = Machine::resume(&stretches[index].cursor, &mut self.code);
                let state = self.transitions.ids_of(&machine);
                lanes.push(Lane::new(&stretches[index], index, machine, state));
            }
            if lanes.is_empty() {
                return;
            }
            match self.run(&mut lanes) {
                (ended, Progress::Ended) => {
                    let mut lane = lanes.swap_remove(ended);
                    let stretch = &mut stretches[lane.index];
                    stretch.position = lane.position();
                    lane.flush_ticks();
                    self.transitions.restore(lane.state, &mut lane.machine);
                    stretch.cursor = lane.machine.suspend(&self.code);
                }
                (_, Progress::Crowded) => self.windows.grow(),
                _ => self.empty_cache(&mut lanes),
            }
        }
    }

    /// Reports what is known to have run when a stream ends at `cursor`.
    pub fn finish(&mut self, cursor: &Cursor<P>) {
        Machine::resume(cursor, &mut self.code).finish(&mut self.code, &mut self.tally);
        self.tally.add_log();
    }

    pub fn into_totals(self) -> Totals {
        let Self { code, mut tally, mut transitions, mut windows, .. } = self;
        windows.fold_into(&mut transitions);
        drop(windows);
        transitions.fold_into(&mut tally);
        drop(transitions);
        tally.into_totals(&code.graph)
    }

    fn empty_cache(&mut self, lanes: &mut [Lane<'_, P>]) {
        let Self { code, tally, transitions, .. } = self;
        let mut miss_path = MissPath { code, tally, transitions };
        for lane in &mut *lanes {
            miss_path.settle(lane);
            miss_path.transitions.restore(lane.state, &mut lane.machine);
        }
        self.windows.fold_into(&mut self.transitions);
        self.windows.clear();
        self.transitions.fold_into(&mut self.tally);
        self.transitions.clear();
        lanes.iter_mut().for_each(|lane| lane.state = self.transitions.ids_of(&lane.machine));
    }

    /// Runs until a lane ends or a cache needs attention, and gives that lane's index.
    #[inline(never)]
    fn run(&mut self, lanes: &mut [Lane<'_, P>]) -> (usize, Progress) {
        let Self { code, tally, transitions, windows, .. } = self;
        let (mut table, mut miss_path) = (windows.table(), MissPath { code, tally, transitions });
        lanes.iter_mut().filter(|lane| !lane.filling.is_active).for_each(|lane| lane.aim(&table));
        loop {
            for (index, lane) in lanes.iter_mut().enumerate() {
                if !lane.try_window(&mut table) {
                    match miss_path.advance(lane, &mut table) {
                        Progress::Moved => {}
                        Progress::Waiting => continue,
                        other => return (index, other),
                    }
                }
                lane.aim(&table);
            }
        }
    }
}
