//! Follows one stream in order with the plain stepper, for listings.

use std::ops::ControlFlow;

use super::engine::Stretch;
use super::graph::Block;
use super::machine::{Cursor, Machine};
use super::seam::{self, Carry};
use super::tally::{Branch, Range};
use super::walker::{Code, Sink};
use super::{Input, Stepper};
use crate::etm::Etm;
use crate::pt::Pt;
use crate::recording::{Item, StreamId};
use crate::{Cause, Images, Protocol, RunAddress, Suspect};

/// One thing that happened, at run-time addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Flow {
    /// `range` ran, from `start` up to but not including `end`.
    Range { start: RunAddress, end: RunAddress, range: Range },
    /// A branch was taken.
    Branch { from: RunAddress, to: RunAddress, branch: Branch },
    /// Execution is missing from here to the next range.
    Gap(Cause),
    /// The trace here is in doubt.
    Suspect(Suspect),
}

/// Shows `visit` everything that happened in one stream, in order, until it breaks off.
pub fn follow<B>(
    images: &Images<'_>,
    stream: StreamId,
    visit: impl FnMut(Flow) -> ControlFlow<B>,
) -> ControlFlow<B> {
    match images.recording().protocol() {
        Some(Protocol::Etm) => follow_with::<Etm, B>(images, stream, visit),
        Some(Protocol::IntelPt) => follow_with::<Pt, B>(images, stream, visit),
        None => ControlFlow::Continue(()),
    }
}

fn follow_with<P: Stepper, B>(
    images: &Images<'_>,
    stream: StreamId,
    visit: impl FnMut(Flow) -> ControlFlow<B>,
) -> ControlFlow<B> {
    let recording = images.recording();
    let mut lister = Lister { code: Code::new(images), sink: Visitor { visit, outcome: None } };
    let mut carry: Option<Carry<P>> = None;
    recording.read_stream(stream, |item| {
        match item {
            Item::Run { piece, bytes, .. } => {
                let fresh = || Cursor::new(&recording.pieces[piece], recording.stream(stream));
                let carry = carry.get_or_insert_with(|| Carry::new(fresh()));
                if let Some(start) = carry.resume(bytes, |stretch| lister.decode(stretch)) {
                    let (input, span) = (Input { bytes, is_last: false }, start..bytes.len());
                    let end = seam::advance(&mut carry.cursor, input, span, |stretch| {
                        lister.decode(stretch)
                    });
                    carry.keep(&bytes[end..]);
                }
            }
            Item::Reset => {
                if let Some(mut carry) = carry.take() {
                    carry.end(|stretch| lister.decode(stretch));
                    Machine::resume(&carry.cursor, &mut lister.code)
                        .finish(&mut lister.code, &mut lister.sink);
                }
            }
        }
        lister.sink.outcome.take().map_or(ControlFlow::Continue(()), ControlFlow::Break)
    })
}

struct Lister<'r, S> {
    code: Code<'r>,
    sink: S,
}

impl<S: Sink> Lister<'_, S> {
    fn decode<P: Stepper>(&mut self, stretch: &mut Stretch<'_, P>) {
        let mut machine = Machine::resume(&stretch.cursor, &mut self.code);
        while stretch.position < stretch.limit {
            let input = Input { bytes: &stretch.input.bytes[stretch.position..], ..stretch.input };
            let Some(step) = machine.step(input, &mut self.code, &mut self.sink) else { break };
            stretch.position += step.length;
        }
        stretch.cursor = machine.suspend(&self.code);
    }
}

struct Visitor<V, B> {
    visit: V,
    outcome: Option<B>,
}

impl<V: FnMut(Flow) -> ControlFlow<B>, B> Visitor<V, B> {
    fn show(&mut self, flow: Flow) {
        if self.outcome.is_none() {
            self.outcome = (self.visit)(flow).break_value();
        }
    }
}

impl<V: FnMut(Flow) -> ControlFlow<B>, B> Sink for Visitor<V, B> {
    fn ran(&mut self, start: RunAddress, block: &Block, branched: bool) {
        self.show(Flow::Range { start, end: start.plus(block.length), range: block.range() });
        if let Some(((_, distance), branch)) =
            block.direct_target().zip(block.local_branch()).filter(|_| branched)
        {
            self.branched(start.plus(block.last()), start.plus(distance), branch);
        }
    }

    fn branched(&mut self, from: RunAddress, to: RunAddress, branch: Branch) {
        self.show(Flow::Branch { from, to, branch });
    }

    fn gap(&mut self, cause: Cause) {
        self.show(Flow::Gap(cause));
    }

    fn lost(&mut self, _: Cause, _: usize) {}

    fn suspect(&mut self, suspect: Suspect) {
        self.show(Flow::Suspect(suspect));
    }
}
