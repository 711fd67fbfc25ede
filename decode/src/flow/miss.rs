//! What happens when a window is not in the table: its packets are taken one by one.

use super::lane::Lane;
use super::tally::Tally;
use super::transitions::{Probe, Search, Transitions};
use super::walker::Code;
use super::windows::{Slot, Table, WINDOW, Window, window_key};
use super::{Stepper, Token};

#[derive(Clone, Copy)]
pub(super) enum Progress {
    Moved,
    /// The lane is partway through a window.
    Waiting,
    Ended,
    /// The table of windows should grow.
    Crowded,
    CacheFull,
}

/// A window that is being put together. It lives in its lane, and is too large to move cheaply.
pub(super) struct Filling<P: Stepper> {
    pub is_active: bool,
    window: Window,
    /// How many of its bytes may be covered.
    keyed: usize,
    /// Whether a tick packet that follows those bytes lies within the window.
    has_tick: bool,
    scanner: P::Scanner,
    /// The scanner after the next packet, if that may differ.
    scanned: Option<P::Scanner>,
    /// The next packet, and the search for its transition.
    token: Token,
    search: Search,
}

impl<P: Stepper> Filling<P> {
    pub fn idle(scanner: P::Scanner) -> Self {
        let (window, token) = (Window::default(), Token::of_header(0));
        let search = Search::new(0, token);
        Self {
            is_active: false,
            window,
            keyed: 0,
            has_tick: false,
            scanner,
            scanned: None,
            token,
            search,
        }
    }

    /// Scans the next packet and starts the search for it, if it can join the window.
    #[inline(always)]
    fn aim(&mut self, core: u32, bytes: &[u8]) -> Result<(), Stop> {
        let used = usize::from(self.window.head.length);
        let token =
            Token::next::<P>(&self.scanner, bytes, &mut self.scanned).ok_or(Stop::NoToken)?;
        (self.token, self.search) = (token, Search::new(core, token));
        if used > 0 && used + token.length > self.keyed { Err(Stop::Complete) } else { Ok(()) }
    }
}

/// Why no more packets were added to a window.
enum Stop {
    /// The next one does not fit.
    Complete,
    /// The next one is not of a kind that is cached.
    NoToken,
    /// The next one has not been seen in this state.
    Unseen,
}

pub(super) struct MissPath<'a, 'r, P: Stepper> {
    pub code: &'a mut Code<'r>,
    pub tally: &'a mut Tally,
    pub transitions: &'a mut Transitions<P>,
}

impl<P: Stepper> MissPath<'_, '_, P> {
    /// Works on the lane's window until it is complete, or until it would wait for memory.
    #[cold]
    #[inline(never)]
    pub fn advance<S: Slot>(
        &mut self,
        lane: &mut Lane<'_, P>,
        table: &mut Table<'_, S>,
    ) -> Progress {
        let (bytes, takes_turns) = (lane.ahead().bytes, self.transitions.is_large());
        let mut is_fetched = lane.filling.is_active;
        if !is_fetched {
            if lane.rest.is_empty() {
                return Progress::Ended;
            }
            self.begin::<S>(lane);
            if let Err(stop) = lane.filling.aim(lane.state.core, bytes) {
                return self.finish(lane, stop, table);
            }
        }
        let (filling, returns) = (&mut lane.filling, &mut lane.machine.returns);
        let mut taken = 0;
        let stop = loop {
            if takes_turns && !std::mem::take(&mut is_fetched) {
                self.transitions.prefetch(&filling.search);
                lane.advance(taken);
                return Progress::Waiting;
            }
            let mut step =
                match self.transitions.probe(&mut filling.search, |depth| returns.peek(depth)) {
                    Probe::Found(step) => step,
                    Probe::Pending => continue,
                    Probe::Unseen => break Stop::Unseen,
                };
            if !S::HAS_STACK {
                (step.pops, step.pushes) = (0, &[]);
            }
            let (used, length) = (usize::from(filling.window.head.length), filling.token.length);
            let extended = used + length <= filling.keyed
                && filling.window.extend(length, &step, |depth| returns.peek(depth));
            if used > 0 && !extended {
                break Stop::Complete;
            }
            *step.hits += 1;
            returns.replace_top(step.pops, step.pushes);
            if let Some(scanned) = filling.scanned.take() {
                filling.scanner = scanned;
            }
            (taken, lane.state.core) = (taken + length, step.next);
            if !extended || used + length == WINDOW {
                break Stop::Complete;
            }
            if let Err(stop) = filling.aim(step.next, &bytes[taken..]) {
                break stop;
            }
        };
        lane.advance(taken);
        self.finish(lane, stop, table)
    }

    #[inline(always)]
    fn begin<S: Slot>(&mut self, lane: &mut Lane<'_, P>) {
        lane.flush_ticks();
        lane.miss();
        if S::HAS_STACK {
            lane.machine.returns.start_journal();
        }
        let first =
            lane.rest.first_chunk().map(|&bytes| window_key::<P>(u64::from_le_bytes(bytes)));
        let (filling, (key, keyed)) = (&mut lane.filling, first.unwrap_or((0, 0)));
        (filling.is_active, filling.window, filling.scanned) =
            (true, Window::new(lane.state, key), None);
        (filling.keyed, filling.has_tick) =
            (keyed, P::TICK.is_some() && first.is_some() && keyed + 2 <= WINDOW);
        filling.scanner.clone_from(self.transitions.scanners.get(lane.state.scanner));
    }

    /// Stops work on the lane's window, if it has one, and brings its state up to date.
    #[inline(always)]
    pub fn settle(&mut self, lane: &mut Lane<'_, P>) {
        let (scanners, filling) = (&mut self.transitions.scanners, &mut lane.filling);
        if std::mem::take(&mut filling.is_active)
            && filling.scanner != *scanners.get(lane.state.scanner)
        {
            lane.state.scanner = scanners.id(&filling.scanner);
        }
    }

    /// A window is offered to the table only if all of its packets were known, which keeps most
    /// of those that never recur out of it.
    #[inline(never)]
    fn finish<S: Slot>(
        &mut self,
        lane: &mut Lane<'_, P>,
        stop: Stop,
        table: &mut Table<'_, S>,
    ) -> Progress {
        self.settle(lane);
        let used = lane.filling.window.head.length;
        let is_at_tick = lane.filling.has_tick && usize::from(used) == lane.filling.keyed;
        match stop {
            Stop::Unseen => return self.step(lane, true),
            Stop::NoToken => {
                let ahead = lane.ahead().bytes;
                match P::pass_timing(&lane.filling.scanner, &mut lane.machine.side, ahead) {
                    Some(length) => {
                        lane.advance(length);
                        // A window with any other time in its key would never be seen again.
                        let head = &mut lane.filling.window.head;
                        (head.length, head.ticks) = if is_at_tick { (used + 2, 1) } else { (0, 0) };
                    }
                    None if used == 0 || is_at_tick => return self.step(lane, false),
                    None => {}
                }
            }
            Stop::Complete => {}
        }
        let window = &mut lane.filling.window;
        if window.head.length > 0 && self.transitions.is_enabled() {
            window.head.next = lane.state;
            table.offer(window, self.transitions);
            if table.is_crowded() {
                return Progress::Crowded;
            }
        }
        self.progress()
    }

    /// Runs the plain stepper, and caches the step if nothing but its token decided it.
    #[inline(never)]
    fn step(&mut self, lane: &mut Lane<'_, P>, has_token: bool) -> Progress {
        let before = lane.state;
        self.transitions.restore(before, &mut lane.machine);
        let Some(step) = lane.machine.step(lane.ahead(), self.code, self.tally) else {
            return Progress::Ended;
        };
        lane.state = self.transitions.ids_of(&lane.machine);
        lane.advance(step.length);
        let Filling { token, scanner, scanned, .. } = &lane.filling;
        let only_scanned = *scanned.as_ref().unwrap_or(scanner) == lane.machine.scanner;
        if has_token && step.repeatable && only_scanned && self.transitions.is_enabled() {
            let (search, journal) =
                (Search::new(before.core, *token), lane.machine.returns.journal());
            self.transitions.insert(search, lane.state.core, journal, &self.tally.log);
            self.tally.log.clear();
        }
        self.tally.add_log();
        self.progress()
    }

    fn progress(&self) -> Progress {
        if self.transitions.is_full() { Progress::CacheFull } else { Progress::Moved }
    }
}
