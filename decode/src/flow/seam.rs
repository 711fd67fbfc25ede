//! Joins stretches that were decoded out of order.
//!
//! A stretch starts from a guess: the state of a fresh decoder a little after a sync point. In
//! order, each guess is compared with the state that the trace before it really led to. Where they
//! differ, the stretch is taken back and decoded again, so splitting never changes a result.

use rustc_hash::FxHashMap;

use super::engine::{Engine, Stretch};
use super::machine::{Cursor, LOOKAHEAD, Machine};
use super::parallel::CacheSize;
use super::tally::Totals;
use super::walker::Code;
use super::windows::Slot;
use super::{Input, Stepper};
use crate::Images;
use crate::recording::StreamId;

/// A decoder between two runs of its stream's bytes.
pub(super) struct Carry<P: Stepper> {
    pub cursor: Cursor<P>,
    /// The bytes that could not be decoded without the ones after them.
    leftover: Vec<u8>,
}

impl<P: Stepper> Carry<P> {
    pub fn new(cursor: Cursor<P>) -> Self {
        Self { cursor, leftover: Vec::new() }
    }

    /// Decodes the leftover together with the start of `bytes`, and gives the position reached in
    /// them. `None` means that they were too few, and have joined the leftover.
    pub fn resume(
        &mut self,
        bytes: &[u8],
        decode: impl FnOnce(&mut Stretch<'_, P>),
    ) -> Option<usize> {
        let limit = self.leftover.len();
        self.leftover.extend_from_slice(&bytes[..bytes.len().min(LOOKAHEAD)]);
        let position = self.decode_leftover(limit, false, decode);
        if position < limit {
            self.leftover.drain(..position);
            return None;
        }
        self.leftover.clear();
        Some(position - limit)
    }

    pub fn keep(&mut self, leftover: &[u8]) {
        self.leftover.extend_from_slice(leftover);
    }

    /// Decodes the leftover as the end of the stream.
    pub fn end(&mut self, decode: impl FnOnce(&mut Stretch<'_, P>)) {
        self.decode_leftover(self.leftover.len(), true, decode);
    }

    fn decode_leftover(
        &mut self,
        limit: usize,
        is_last: bool,
        decode: impl FnOnce(&mut Stretch<'_, P>),
    ) -> usize {
        let input = Input { bytes: &self.leftover, is_last };
        advance(&mut self.cursor, input, 0..limit, decode)
    }
}

/// Moves `cursor` over the packets that start in `span`, and gives the position reached.
pub(super) fn advance<P: Stepper>(
    cursor: &mut Cursor<P>,
    input: Input<'_>,
    span: std::ops::Range<usize>,
    decode: impl FnOnce(&mut Stretch<'_, P>),
) -> usize {
    if span.is_empty() {
        return span.start;
    }
    let mut stretch =
        Stretch { input, position: span.start, limit: span.end, cursor: cursor.clone() };
    decode(&mut stretch);
    *cursor = stretch.cursor;
    stretch.position
}

/// A stretch that was decoded from a guessed state.
pub(super) struct Guess<P: Stepper> {
    pub start: usize,
    pub assumed: Cursor<P>,
    pub limit: usize,
    pub end: usize,
    pub reached: Cursor<P>,
}

/// Cuts `bytes` at sync points into stretches of about `size` bytes. Unless `fresh` is the true
/// state at the start, the bytes before the first sync point are left out.
pub(super) fn split<'b, P: Stepper>(
    bytes: &'b [u8],
    fresh: &Cursor<P>,
    starts_fresh: bool,
    size: usize,
    code: &mut Code<'_>,
) -> Vec<Stretch<'b, P>> {
    let input = Input { bytes, is_last: false };
    let stretch = |position: usize, cursor: Cursor<P>| Stretch {
        input,
        position,
        limit: bytes.len(),
        cursor,
    };
    let mut stretches: Vec<Stretch<'b, P>> =
        starts_fresh.then(|| stretch(0, fresh.clone())).into_iter().collect();
    let mut from = if starts_fresh { size } else { 0 };
    while let Some(sync) =
        bytes.get(from..).filter(|rest| from == 0 || rest.len() > size / 2).and_then(P::find_sync)
    {
        let mut machine = Machine::resume(fresh, code);
        let Some(warm_up) = machine.warm_up(&bytes[from + sync..], code) else { break };
        let start = from + sync + warm_up;
        if let Some(previous) = stretches.last_mut() {
            previous.limit = start;
        }
        stretches.push(stretch(start, machine.suspend(code)));
        from = start.max(from + size);
    }
    stretches
}

/// The true state of every stream, as far as the trace has been joined.
pub(super) struct Seams<'r, P: Stepper, S> {
    carries: FxHashMap<StreamId, Carry<P>>,
    /// Counts the stretches whose guess was wrong, so that they can be subtracted.
    retractions: Option<Engine<'r, P, S>>,
    images: &'r Images<'r>,
    cache: CacheSize,
}

impl<'r, P: Stepper, S: Slot> Seams<'r, P, S> {
    pub fn new(images: &'r Images<'r>, cache: CacheSize) -> Self {
        Self { carries: FxHashMap::default(), retractions: None, images, cache }
    }

    /// Takes in the next run of a stream, and decodes whatever its `guesses` did not get right.
    pub fn join(
        &mut self,
        stream: StreamId,
        fresh: Cursor<P>,
        bytes: &[u8],
        guesses: Vec<Guess<P>>,
        engine: &mut Engine<'r, P, S>,
    ) {
        let input = Input { bytes, is_last: false };
        let mut decode =
            |stretch: &mut Stretch<'_, P>| engine.decode(std::slice::from_mut(stretch));
        let carry = self.carries.entry(stream).or_insert_with(|| Carry::new(fresh));
        let mut position = carry.resume(bytes, &mut decode);
        for mut guess in guesses {
            position =
                position.map(|at| advance(&mut carry.cursor, input, at..guess.start, &mut decode));
            if position == Some(guess.start) && carry.cursor == guess.assumed {
                (position, carry.cursor) = (Some(guess.end), guess.reached);
            } else {
                let undo =
                    self.retractions.get_or_insert_with(|| Engine::new(self.images, self.cache));
                advance(&mut guess.assumed, input, guess.start..guess.limit, |stretch| {
                    undo.decode(std::slice::from_mut(stretch));
                });
            }
        }
        if let Some(position) = position {
            let end = advance(&mut carry.cursor, input, position..bytes.len(), decode);
            carry.keep(&bytes[end..]);
        }
    }

    /// Ends every stream: what follows is unrelated to what came before.
    pub fn reset(&mut self, engine: &mut Engine<'r, P, S>) {
        for (_, mut carry) in self.carries.drain() {
            carry.end(|stretch| engine.decode(std::slice::from_mut(stretch)));
            engine.finish(&carry.cursor);
        }
    }

    /// What must be added to the engines' totals.
    pub fn into_corrections(self) -> Totals {
        self.retractions.map(|engine| engine.into_totals().negated()).unwrap_or_default()
    }
}
