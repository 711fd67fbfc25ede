//! The plain decoder: one packet at a time, with nothing cached.

use super::graph::{Block, Graph};
use super::returns::{ReturnSites, ReturnStack};
use super::tally::Branch;
use super::walker::{Code, Sink, Track, Walker};
use super::{Input, Stepper, Watched};
use crate::recording::{Piece, Stream};
use crate::space::View;
use crate::{Cause, Images, RunAddress, Suspect};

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

    fn fork(&self) -> Self {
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
        self.core.0.view = self.best_fit(&rivals, ahead, code, sink);
        self.step_in_view(input, code, sink).map(|step| Step { repeatable: false, ..step })
    }

    fn step_in_view(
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

    /// Follows the coming trace in each view, until it has contradicted all but one. Wrong code
    /// rarely lasts more than a few packets.
    fn best_fit(
        &self,
        views: &[View],
        ahead: &[u8],
        code: &mut Code<'_>,
        sink: &mut impl Sink,
    ) -> View {
        let mut runners: Vec<(View, Self, Probe)> =
            views.iter().map(|&view| (view, self.fork(), Probe::default())).collect();
        let mut position = 0;
        while runners.len() > 1 && position < ahead.len() {
            let input = Input { bytes: &ahead[position..], is_last: false };
            let steps = runners.iter_mut().map(|(view, machine, probe)| {
                // A few instructions between two system calls prove little, so the view is kept.
                let track = &mut machine.core.0;
                if position == 0
                    || track.view.is_same_process(view)
                    || track.rivals.as_ref().is_some_and(|rivals| rivals.0.contains(view))
                {
                    track.view = *view;
                }
                machine.step_in_view(input, code, probe)
            });
            let Some(length) = steps.flatten().map(|step| step.length).max() else { break };
            if runners.iter().all(|(_, _, probe)| probe.contradicted) {
                break;
            }
            runners.retain(|(_, _, probe)| !probe.contradicted);
            position += length;
        }
        if runners.iter().filter(|(_, _, probe)| probe.ran).count() > 1 {
            sink.suspect(Suspect::Ambiguous);
        }
        // A view whose binary is missing is never contradicted, but nor does anything bear it out.
        let is_borne_out = |probe: &Probe| !probe.found_no_code && position > LOOKAHEAD / 2;
        runners.iter().find(|(_, _, probe)| is_borne_out(probe)).unwrap_or(&runners[0]).0
    }

    /// Decodes from a sync point, discarding the result, until the decoder knows where it is. It
    /// is then very likely in the state that decoding from the start would have reached.
    pub fn warm_up(&mut self, bytes: &[u8], code: &mut Code<'_>) -> Option<usize> {
        const GIVE_UP_AFTER: usize = 4 * LOOKAHEAD;
        let (mut position, mut probe) = (0, Probe::default());
        while !probe.ran && !probe.found_no_code && position < GIVE_UP_AFTER {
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

/// Watches a trial run.
#[derive(Default)]
struct Probe {
    ran: bool,
    found_no_code: bool,
    contradicted: bool,
}

impl Sink for Probe {
    fn ran(&mut self, _: RunAddress, _: &Block, _: bool) {
        self.ran = true;
    }

    fn branched(&mut self, _: RunAddress, _: RunAddress, _: Branch) {}

    fn gap(&mut self, cause: Cause) {
        let unreadable = matches!(cause, Cause::NoImage(_) | Cause::UnknownThread | Cause::Guest);
        let impossible = !unreadable && (cause.binary().is_some() || cause == Cause::Unmapped);
        self.found_no_code |= unreadable || impossible;
        self.contradicted |= impossible;
    }

    fn lost(&mut self, _: Cause, _: usize) {}

    fn suspect(&mut self, suspect: Suspect) {
        self.contradicted |= suspect != Suspect::Ambiguous;
    }
}
