//! A stretch of trace in progress, and the lookup that takes it forward by a window.

use super::engine::Stretch;
use super::machine::Machine;
use super::miss::Filling;
use super::transitions::StateIds;
use super::windows::{Slot, Table, WINDOW, window_key};
use super::{Input, Stepper};

#[repr(C)]
pub(super) struct Lane<'b, P: Stepper> {
    /// The bytes up to the limit.
    pub rest: &'b [u8],
    /// Stands in for the machine's scanner and core, which are stale.
    pub state: StateIds,
    /// The key of the next window, and its slot.
    key: u64,
    slot: usize,
    tick_count: u8,
    pub machine: Machine<P>,
    pub filling: Filling<P>,
    input: Input<'b>,
    limit: usize,
    /// How far the last packet ran past the limit.
    overrun: usize,
    /// Which stretch this is.
    pub index: usize,
    /// The payloads of the tick packets that the clock has not been told of.
    ticks: [u8; 256],
}

impl<'b, P: Stepper> Lane<'b, P> {
    pub fn new(
        stretch: &Stretch<'b, P>,
        index: usize,
        machine: Machine<P>,
        state: StateIds,
    ) -> Self {
        let Stretch { input, position, limit, .. } = *stretch;
        let (rest, overrun) =
            (&input.bytes[position.min(limit)..limit], position.saturating_sub(limit));
        Self {
            rest,
            state,
            key: 0,
            slot: 0,
            tick_count: 0,
            filling: Filling::idle(machine.scanner.clone()),
            machine,
            input,
            limit,
            overrun,
            index,
            ticks: [0; 256],
        }
    }

    pub fn position(&self) -> usize {
        self.limit - self.rest.len() + self.overrun
    }

    /// All the bytes from here on, which may go past the limit.
    pub fn ahead(&self) -> Input<'b> {
        Input { bytes: &self.input.bytes[self.position()..], ..self.input }
    }

    pub fn advance(&mut self, length: usize) {
        self.overrun = length.saturating_sub(self.rest.len());
        self.rest = &self.rest[length - self.overrun..];
    }

    /// Finds the slot of the next window, and starts to fetch it.
    #[inline(always)]
    pub fn aim<S: Slot>(&mut self, table: &Table<'_, S>) {
        self.slot = match self.rest.first_chunk::<WINDOW>() {
            Some(&bytes) => {
                (self.key, _) = window_key::<P>(u64::from_le_bytes(bytes));
                table.prefetch(self.state, self.key)
            }
            None => usize::MAX,
        };
    }

    /// Makes every lookup miss, until the lane is aimed again.
    pub fn miss(&mut self) {
        self.slot = usize::MAX;
    }

    /// Takes the window that was aimed at, if the table has it.
    #[inline(always)]
    pub fn try_window<S: Slot>(&mut self, table: &mut Table<'_, S>) -> bool {
        let Some(slot) = table.get(self.slot) else { return false };
        let head = *slot.head();
        let ticks_full = P::TICK.is_some() && self.tick_count == u8::MAX;
        if head.bytes != self.key
            || head.state != self.state
            || ticks_full
            || !slot.apply(&mut self.machine.returns)
        {
            return false;
        }
        slot.head().hits += 1;
        let (used, rest) = self.rest.split_at(head.length.into());
        if P::TICK.is_some() {
            self.ticks[usize::from(self.tick_count)] = used.last().copied().unwrap_or(0);
            self.tick_count += head.ticks;
        }
        (self.state, self.rest) = (head.next, rest);
        true
    }

    pub fn flush_ticks(&mut self) {
        if P::TICK.is_some() && self.tick_count > 0 {
            P::tick(&mut self.machine.side, &self.ticks[..self.tick_count.into()]);
            self.tick_count = 0;
        }
    }
}
