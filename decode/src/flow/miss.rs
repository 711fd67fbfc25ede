//! What happens when a window is not in the table: its packets are taken one by one.

use super::lane::Lane;
use super::tally::Tally;
use super::transitions::Transitions;
use super::walker::Code;
use super::windows::{Slot, Table, WINDOW, Window, window_key};
use super::{Stepper, Token};

pub(super) enum Progress {
    Moved,
    Ended,
    CacheFull,
}

/// Why no more packets were added to a window.
enum Stop<P: Stepper> {
    /// The next one does not fit.
    Complete,
    /// The next one is not of a kind that is cached.
    NoToken,
    /// The next one has not been seen in this state. It leaves the scanner like this.
    Unseen(Token, P::Scanner),
}

pub(super) struct MissPath<'a, 'r, P: Stepper> {
    pub code: &'a mut Code<'r>,
    pub tally: &'a mut Tally,
    pub transitions: &'a mut Transitions<P>,
}

impl<P: Stepper> MissPath<'_, '_, P> {
    /// Takes at least one packet. A window is offered to the table only if all of its packets
    /// were known, which keeps most of those that never recur out of it.
    #[cold]
    #[inline(never)]
    pub fn advance<S: Slot>(
        &mut self,
        lane: &mut Lane<'_, P>,
        table: &mut Table<'_, S>,
    ) -> Progress {
        if lane.rest.is_empty() {
            return Progress::Ended;
        }
        lane.flush_ticks();
        lane.machine.returns.start_journal();
        let (key, keyed) = lane
            .rest
            .first_chunk()
            .map_or((0, 0), |&bytes| window_key::<P>(u64::from_le_bytes(bytes)));
        let has_tick = P::TICK.is_some() && keyed + 2 <= WINDOW && lane.rest.len() >= WINDOW;
        let mut window = Window::new(lane.state, key);
        let mut scanner = self.transitions.scanners.get(lane.state.scanner).clone();
        let stop = self.fill(lane, &mut scanner, &mut window, keyed);
        if scanner != *self.transitions.scanners.get(lane.state.scanner) {
            lane.state.scanner = self.transitions.scanners.id(&scanner);
        }
        let used = usize::from(window.head.length);
        match stop {
            Stop::Unseen(token, scanned) => return self.step(lane, Some((token, scanned))),
            Stop::NoToken if used == 0 || has_tick && used == keyed => {
                let ahead = lane.ahead().bytes;
                let Some(length) = P::pass_timing(&scanner, &mut lane.machine.side, ahead) else {
                    return self.step(lane, None);
                };
                lane.advance(length);
                if has_tick && used == keyed {
                    (window.head.length, window.head.ticks) = (used as u8 + 2, 1);
                }
            }
            Stop::NoToken | Stop::Complete => {}
        }
        if window.head.length > 0 && self.transitions.is_enabled() {
            window.head.next = lane.state;
            table.offer(window, self.transitions);
        }
        self.progress()
    }

    /// Takes known packets, and adds to `window` those within its first `keyed` bytes.
    #[inline(always)]
    fn fill(
        &mut self,
        lane: &mut Lane<'_, P>,
        scanner: &mut P::Scanner,
        window: &mut Window,
        keyed: usize,
    ) -> Stop<P> {
        let bytes = lane.ahead().bytes;
        let (mut used, mut core) = (0, lane.state.core);
        let returns = &mut lane.machine.returns;
        let stop = loop {
            let mut scanned = scanner.clone();
            let Some(token) = P::token(&mut scanned, &bytes[used..]) else { break Stop::NoToken };
            let fits = used + token.length <= keyed;
            if used > 0 && !fits {
                break Stop::Complete;
            }
            let Some(step) = self.transitions.find(core, token, |depth| returns.peek(depth)) else {
                break Stop::Unseen(token, scanned);
            };
            let extended = fits && window.extend(token.length, &step, |depth| returns.peek(depth));
            if used > 0 && !extended {
                break Stop::Complete;
            }
            *step.hits += 1;
            returns.replace_top(step.pops, step.pushes);
            (used, core, *scanner) = (used + token.length, step.next, scanned);
            if !extended || used == WINDOW {
                break Stop::Complete;
            }
        };
        lane.state.core = core;
        lane.advance(used);
        stop
    }

    /// Runs the plain stepper, and caches the step if nothing but its token decided it.
    #[inline(never)]
    fn step(&mut self, lane: &mut Lane<'_, P>, scanned: Option<(Token, P::Scanner)>) -> Progress {
        let before = lane.state;
        self.transitions.restore(before, &mut lane.machine);
        let Some(step) = lane.machine.step(lane.ahead(), self.code, self.tally) else {
            return Progress::Ended;
        };
        lane.state = self.transitions.ids_of(&lane.machine);
        lane.advance(step.length);
        match scanned {
            Some((token, scanner))
                if step.repeatable
                    && scanner == lane.machine.scanner
                    && self.transitions.is_enabled() =>
            {
                self.transitions.insert(
                    before.core,
                    token,
                    lane.state.core,
                    lane.machine.returns.journal(),
                    &self.tally.log,
                );
                self.tally.log.clear();
            }
            _ => self.tally.add_log(),
        }
        self.progress()
    }

    fn progress(&self) -> Progress {
        if self.transitions.is_full() { Progress::CacheFull } else { Progress::Moved }
    }
}
