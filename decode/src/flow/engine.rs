//! One thread's cached decoder.
//!
//! Each lookup waits for the one before, and most of that wait is for memory. So the engine
//! decodes several stretches in turn, one lookup each, and their waits overlap.

use super::machine::{Cursor, Machine};
use super::parallel::CacheSize;
use super::tally::{Tally, Totals};
use super::transitions::{Key, MAX_PACKET, StateId, Transition, Transitions};
use super::walker::Code;
use super::windows::{Slot, Table, WINDOW, Window, Windows, window_key};
use super::{Input, Stepper};
use crate::Images;

pub(super) const LANES: usize = 8;

/// A decoding job: the packets of `input` that start between `position` and `limit`.
pub(super) struct Stretch<'b, P: Stepper> {
    pub input: Input<'b>,
    pub position: usize,
    pub limit: usize,
    pub cursor: Cursor<P>,
}

/// A stretch in progress.
#[repr(C)]
struct Lane<'b, P: Stepper> {
    /// The bytes up to the limit.
    rest: &'b [u8],
    /// Stands in for `machine.core`, which is stale.
    state: StateId,
    tick_count: u8,
    machine: Machine<P>,
    input: Input<'b>,
    limit: usize,
    /// How far the last packet ran past the limit.
    overrun: usize,
    index: usize,
    /// The payloads of the tick packets that the clock has not been told of.
    ticks: [u8; 256],
}

impl<'b, P: Stepper> Lane<'b, P> {
    fn position(&self) -> usize {
        self.limit - self.rest.len() + self.overrun
    }

    /// All the bytes from here on, which may go past the limit.
    fn ahead(&self) -> Input<'b> {
        Input { bytes: &self.input.bytes[self.position()..], ..self.input }
    }

    fn advance(&mut self, length: usize) {
        self.overrun = length.saturating_sub(self.rest.len());
        self.rest = &self.rest[length - self.overrun..];
    }

    #[inline(always)]
    fn try_window<S: Slot>(&mut self, table: &mut Table<'_, S>) -> bool {
        let Some(&bytes) = self.rest.first_chunk::<WINDOW>() else { return false };
        let word = u64::from_le_bytes(bytes);
        let (key, _) = window_key::<P>(word);
        let slot = table.slot(self.state, key);
        let head = *slot.head();
        let ticks_full = P::TICK.is_some() && self.tick_count == u8::MAX;
        if head.bytes != key
            || head.state != self.state
            || ticks_full
            || !slot.apply(&mut self.machine.returns)
        {
            return false;
        }
        slot.head().hits += 1;
        let length = usize::from(head.length.wrapping_sub(1)) % WINDOW + 1;
        if P::TICK.is_some() {
            self.ticks[usize::from(self.tick_count)] = (word >> (8 * (length - 1))) as u8;
            self.tick_count += head.ticks;
        }
        self.state = head.next;
        self.rest = &self.rest[length..];
        true
    }

    fn flush_ticks(&mut self) {
        P::tick(&mut self.machine.side, &self.ticks[..self.tick_count.into()]);
        self.tick_count = 0;
    }
}

pub(super) struct Engine<'r, P: Stepper, S> {
    pub code: Code<'r>,
    tally: Tally,
    transitions: Transitions<P>,
    windows: Windows<S>,
    caching: bool,
}

impl<'r, P: Stepper, S: Slot> Engine<'r, P, S> {
    pub fn new(images: &'r Images<'r>, size: CacheSize) -> Self {
        Self {
            code: Code::new(images),
            tally: Tally::default(),
            transitions: Transitions::new(size.transitions),
            windows: Windows::new(size.window_bits),
            caching: size.transitions > 0,
        }
    }

    /// Decodes each stretch to its limit, or as far as its bytes allow.
    pub fn decode(&mut self, stretches: &mut [Stretch<'_, P>]) {
        let mut lanes: Vec<Lane<'_, P>> = Vec::with_capacity(LANES.min(stretches.len()));
        let mut waiting = 0..stretches.len();
        loop {
            while lanes.len() < LANES
                && let Some(index) = waiting.next()
            {
                lanes.push(self.open(&stretches[index], index));
            }
            if lanes.is_empty() {
                return;
            }
            let mut lane = match self.run(&mut lanes) {
                Some(ended) => lanes.swap_remove(ended),
                None => {
                    self.empty_cache(&mut lanes);
                    continue;
                }
            };
            let stretch = &mut stretches[lane.index];
            stretch.position = lane.position();
            lane.flush_ticks();
            lane.machine.core.clone_from(self.transitions.state(lane.state));
            stretch.cursor = lane.machine.suspend(&self.code);
        }
    }

    /// Reports what is known to have run when a stream ends at `cursor`.
    pub fn finish(&mut self, cursor: &Cursor<P>) {
        Machine::resume(cursor, &mut self.code).finish(&mut self.code, &mut self.tally);
    }

    pub fn into_totals(mut self) -> Totals {
        self.empty_cache(&mut []);
        self.tally.into_totals(&self.code.graph)
    }

    fn open<'b>(&mut self, stretch: &Stretch<'b, P>, index: usize) -> Lane<'b, P> {
        let machine = Machine::resume(&stretch.cursor, &mut self.code);
        let Stretch { input, position, limit, .. } = *stretch;
        Lane {
            rest: &input.bytes[position.min(limit)..limit],
            state: self.transitions.intern(&machine.core),
            tick_count: 0,
            machine,
            input,
            limit,
            overrun: position.saturating_sub(limit),
            index,
            ticks: [0; 256],
        }
    }

    fn empty_cache(&mut self, lanes: &mut [Lane<'_, P>]) {
        for lane in &mut *lanes {
            lane.machine.core.clone_from(self.transitions.state(lane.state));
        }
        self.windows.drain_into(&mut self.transitions);
        self.transitions.drain_into(&mut self.tally);
        for lane in lanes {
            lane.state = self.transitions.intern(&lane.machine.core);
        }
    }

    /// Runs until a lane ends, and gives its index; or until the cache is full.
    #[inline(never)]
    fn run(&mut self, lanes: &mut [Lane<'_, P>]) -> Option<usize> {
        let Self { code, tally, transitions, windows, caching } = self;
        let mut table = windows.table();
        let mut slow = SlowPath { code, tally, transitions, caching: *caching };
        loop {
            for (index, lane) in lanes.iter_mut().enumerate() {
                if !lane.try_window(&mut table) {
                    match slow.advance(lane, &mut table) {
                        Progress::Moved => {}
                        Progress::Ended => return Some(index),
                        Progress::CacheFull => return None,
                    }
                }
            }
        }
    }
}

enum Progress {
    Moved,
    Ended,
    CacheFull,
}

/// What happens when a window is not in the table.
struct SlowPath<'a, 'r, P: Stepper> {
    code: &'a mut Code<'r>,
    tally: &'a mut Tally,
    transitions: &'a mut Transitions<P>,
    caching: bool,
}

impl<P: Stepper> SlowPath<'_, '_, P> {
    /// Takes the window's packets one by one, and offers the result to the table.
    #[cold]
    #[inline(never)]
    fn advance<S: Slot>(&mut self, lane: &mut Lane<'_, P>, table: &mut Table<'_, S>) -> Progress {
        if lane.rest.is_empty() {
            return Progress::Ended;
        }
        if P::TICK.is_some() {
            lane.flush_ticks();
        }
        lane.machine.returns.start_journal();
        let (key, keyed) = match lane.rest.first_chunk() {
            Some(&bytes) => window_key::<P>(u64::from_le_bytes(bytes)),
            None => (0, 0),
        };
        let mut window = Window::new(lane.state, key);
        let progress = self.fill(lane, &mut window, keyed);
        if window.head.length > 0 && self.caching {
            table.offer(window, self.transitions);
        }
        match progress {
            Progress::Moved if self.caching && self.transitions.is_full() => Progress::CacheFull,
            other => other,
        }
    }

    /// Takes at least one packet, and adds to `window` those within its first `keyed` bytes.
    #[inline(always)]
    fn fill(&mut self, lane: &mut Lane<'_, P>, window: &mut Window, keyed: usize) -> Progress {
        loop {
            let used = usize::from(window.head.length);
            let ahead = lane.ahead().bytes;
            let bytes = padded(ahead);
            let length = if self.caching { P::guess_length(bytes as u64) } else { 0 };
            if length == 0
                && used == keyed
                && used + 2 <= WINDOW
                && lane.rest.len() >= WINDOW - used
            {
                if self.pass_timing(lane) == Some(2) {
                    (window.head.length, window.head.ticks) = (used as u8 + 2, 1);
                    return Progress::Moved;
                }
            }
            let fits = length > 0 && used + length <= keyed;
            if used > 0 && !fits {
                return Progress::Moved;
            }
            if length == 0 && self.pass_timing(lane).is_some() {
                return Progress::Moved;
            }
            let cacheable = (1..=MAX_PACKET.min(ahead.len())).contains(&length);
            let key = Key::new(lane.state, bytes, length);
            let returns = &lane.machine.returns;
            let known =
                cacheable.then(|| self.transitions.take(key, 1, |depth| returns.peek(depth)));
            let extended = if let Some(step) = known.flatten() {
                let extended = fits && window.extend(length, &step, |depth| returns.peek(depth));
                lane.machine.returns.replace_top(step.pops, step.pushes);
                lane.state = step.next;
                lane.advance(length);
                extended
            } else {
                let Some(cached) = self.step(lane, cacheable.then_some((key, length))) else {
                    return Progress::Ended;
                };
                let (popped, pushes) = lane.machine.returns.journal();
                let step = Transition { next: lane.state, pops: popped.len(), pushes };
                cached && fits && window.extend(length, &step, |depth| popped[depth])
            };
            if !extended {
                return Progress::Moved;
            }
        }
    }

    fn pass_timing(&mut self, lane: &mut Lane<'_, P>) -> Option<usize> {
        let (_, state) = self.transitions.state(lane.state);
        let ahead = lane.ahead().bytes;
        P::pass_timing(state, &mut lane.machine.side, ahead).inspect(|&length| lane.advance(length))
    }

    /// Runs the plain stepper, and says whether the step is now cached under `key`.
    #[inline(never)]
    fn step(&mut self, lane: &mut Lane<'_, P>, key: Option<(Key, usize)>) -> Option<bool> {
        lane.machine.core.clone_from(self.transitions.state(lane.state));
        self.tally.log.clear();
        let step = lane.machine.step(lane.ahead(), self.code, self.tally)?;
        lane.state = self.transitions.intern(&lane.machine.core);
        lane.advance(step.length);
        let key = key.filter(|&(_, length)| step.repeatable && step.length == length);
        if let Some((key, _)) = key {
            self.transitions.insert(
                key,
                lane.state,
                lane.machine.returns.journal(),
                &self.tally.log,
            );
        }
        Some(key.is_some())
    }
}

/// The first sixteen bytes, or all of them followed by zeros.
#[inline(always)]
fn padded(bytes: &[u8]) -> u128 {
    match bytes.first_chunk() {
        Some(&first) => u128::from_le_bytes(first),
        None => bytes.iter().rfold(0, |word, &byte| word << 8 | u128::from(byte)),
    }
}
