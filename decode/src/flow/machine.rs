//! The plain decoder: one packet at a time, with nothing cached.

use super::graph::Graph;
use super::returns::{ReturnSites, ReturnStack};
use super::trial::{Probe, best_fit};
use super::walker::{Code, Sink, Track, Walker};
use super::{Input, Stepper, Watched};
use crate::Images;
use crate::recording::{Piece, Stream};
use crate::space::View;

/// The most bytes that any step looks at.
pub(super) const LOOKAHEAD: usize = 1024;

/// What keys the cache of transitions.
pub(super) type Core<P> = (Track, <P as Stepper>::State);

/// A decoder at rest, which any thread can resume.
pub(super) struct Cursor<P: Stepper> {
    scanner: P::Scanner,
    core: Core<P>,
    side: P::Side,
    returns: Vec<u64>,
}

impl<P: Stepper> Cursor<P> {
    pub fn new(piece: &Piece, stream: &Stream) -> Self {
        let (scanner, state, side, view) = P::start(piece, stream);
        Self {
            scanner,
            core: (Track { view, rivals: None, gap: None }, state),
            side,
            returns: Vec::new(),
        }
    }
}

impl<P: Stepper> Clone for Cursor<P> {
    fn clone(&self) -> Self {
        Self {
            scanner: self.scanner.clone(),
            core: self.core.clone(),
            side: self.side.clone(),
            returns: self.returns.clone(),
        }
    }
}

impl<P: Stepper> PartialEq for Cursor<P> {
    fn eq(&self, other: &Self) -> bool {
        (&self.scanner, &self.core, &self.side, &self.returns)
            == (&other.scanner, &other.core, &other.side, &other.returns)
    }
}

impl<'r> Code<'r> {
    pub fn new(images: &'r Images<'r>) -> Self {
        Self { graph: Graph::new(images), return_sites: ReturnSites::default() }
    }
}

/// A decoder at work, tied to one thread's [`Code`].
pub(super) struct Machine<P: Stepper> {
    pub scanner: P::Scanner,
    pub core: Core<P>,
    pub side: P::Side,
    pub returns: ReturnStack,
}

pub(super) struct Step {
    pub length: usize,
    /// Whether the same core, packet and popped returns always have the same effect.
    pub repeatable: bool,
    contested: Vec<View>,
}

impl<P: Stepper> Machine<P> {
    pub fn resume(cursor: &Cursor<P>, code: &mut Code<'_>) -> Self {
        let returns = ReturnStack::new(&cursor.returns, &mut code.return_sites);
        Self {
            scanner: cursor.scanner.clone(),
            core: cursor.core.clone(),
            side: cursor.side.clone(),
            returns,
        }
    }

    pub fn suspend(self, code: &Code<'_>) -> Cursor<P> {
        Cursor {
            scanner: self.scanner,
            core: self.core,
            side: self.side,
            returns: self.returns.addresses(&code.return_sites),
        }
    }

    pub fn fork(&self) -> Self {
        Self {
            scanner: self.scanner.clone(),
            core: self.core.clone(),
            side: self.side.clone(),
            returns: self.returns.clone(),
        }
    }

    /// Applies the next packet, or changes nothing if that needs more bytes.
    pub fn step(
        &mut self,
        input: Input<'_>,
        code: &mut Code<'_>,
        sink: &mut impl Sink,
    ) -> Option<Step> {
        self.returns.start_journal();
        let rivals = match &self.core.0 {
            Track { rivals: Some(rivals), .. } => rivals.0.clone(),
            Track { view, .. } if view.is_undecided() => {
                self.fork().step_in_view(input, code, &mut Probe::default())?.contested
            }
            _ => Vec::new(),
        };
        if rivals.is_empty()
            || P::pass_timing(&self.scanner, &mut self.side.clone(), input.bytes).is_some()
        {
            return self.step_in_view(input, code, sink);
        }
        let ahead = match input.bytes.get(..LOOKAHEAD) {
            Some(ahead) => ahead,
            None if input.is_last => input.bytes,
            None => return None,
        };
        self.core.0.rivals = None;
        self.core.0.view = best_fit(self, &rivals, ahead, code, sink);
        self.step_in_view(input, code, sink).map(|step| Step { repeatable: false, ..step })
    }

    pub fn step_in_view(
        &mut self,
        input: Input<'_>,
        code: &mut Code<'_>,
        sink: &mut impl Sink,
    ) -> Option<Step> {
        let (track, state) = &mut self.core;
        if let Some(length) = P::pass_timing(&self.scanner, &mut self.side, input.bytes) {
            return Some(Step { length, repeatable: false, contested: Vec::new() });
        }
        let mut side = Watched { value: &mut self.side, used: false };
        let mut walker = Walker::new(code, track, &mut self.returns, sink);
        let length = P::step(&mut self.scanner, state, &mut side, input, &mut walker)?;
        Some(Step {
            length,
            repeatable: walker.repeatable && !side.used,
            contested: walker.contested,
        })
    }

    pub fn finish(&mut self, code: &mut Code<'_>, sink: &mut impl Sink) {
        let (track, state) = &mut self.core;
        P::finish(state, &mut Walker::new(code, track, &mut self.returns, sink));
    }

    /// Decodes from a sync point, discarding the result, until the decoder knows where it is. It
    /// is then very likely in the state that decoding from the start would have reached.
    pub fn warm_up(&mut self, bytes: &[u8], code: &mut Code<'_>) -> Option<usize> {
        const GIVE_UP_AFTER: usize = 4 * LOOKAHEAD;
        let (mut position, mut probe) = (0, Probe::default());
        while !probe.ran() && !probe.found_no_code && position < GIVE_UP_AFTER {
            let bytes = bytes.get(position..).filter(|rest| !rest.is_empty())?;
            position += self.step(Input { bytes, is_last: false }, code, &mut probe)?.length;
        }
        Some(position)
    }
}

impl<'a, 'r, S> Walker<'a, 'r, S> {
    fn new(
        code: &'a mut Code<'r>,
        track: &'a mut Track,
        returns: &'a mut ReturnStack,
        sink: &'a mut S,
    ) -> Self {
        Self { code, track, returns, sink, contested: Vec::new(), repeatable: true, link: None }
    }
}
