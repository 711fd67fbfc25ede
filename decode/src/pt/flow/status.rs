//! FUP, PSB+, PIP and OVF: the packets that say where execution is without being a branch.

use super::{Follower, Fup, Position};
use crate::flow::Sink;
use crate::isa::Exit;
use crate::pt::walk::{Goal, Place, Stop, Walk};
use crate::space::View;
use crate::{Cause, RunAddress};

impl<S: Sink> Follower<'_, '_, '_, '_, S> {
    pub(super) fn fup(&mut self, address: Option<RunAddress>) {
        let role = self.flow.fup;
        let is_restating = matches!(role, Fup::Restating { .. });
        let after_overflow =
            self.flow.position == Position::Unknown && self.walker.gap() == Some(Cause::Overflow);
        self.flow.fup = if is_restating { Fup::Restating { seen: true } } else { Fup::Event };
        match (self.flow.position, address) {
            (Position::Off, _) if !is_restating => return,
            (Position::At(place), Some(address)) => {
                self.reach(place, address, role == Fup::Ptwrite)
            }
            (Position::Leaving(site, _), _) => self.mismatch(site.location.binary),
            _ => {}
        }
        if !matches!(self.flow.position, Position::At(_)) && !self.derailed {
            self.resume(address);
        }
        self.flow.interrupted = role == Fup::Event && !after_overflow;
        if self.flow.bits != self.flow.next_bits && !self.flow.interrupted && !is_restating {
            self.flow.settle(self.walker);
            self.flow.bits = self.flow.next_bits;
        }
    }

    /// Moves up to `address`, which must lie on a path that needs no trace.
    fn reach(&mut self, place: Place, address: RunAddress, has_run: bool) {
        if let Stop::Before(_, block) = self.look_for(place, address) {
            return self.mismatch(block.start.binary);
        }
        match self.flow.walk().to(Goal::Address(address), place, self.walker) {
            Stop::Reached(place) => {
                self.flow.position =
                    Position::At(Place { known: place.known + u16::from(has_run), ..place });
            }
            Stop::Lost(cause) => self.lose(cause),
            Stop::Before(..) => unreachable!("the dry walk got further"),
        }
    }

    fn look_for(&mut self, place: Place, address: RunAddress) -> Stop {
        Walk { is_dry: true, ..self.flow.walk() }.to(Goal::Address(address), place, self.walker)
    }

    /// Whether execution could get from `start` to `address` without any trace.
    pub fn leads_to(&mut self, start: RunAddress, address: RunAddress) -> bool {
        matches!(self.look_for(start.into(), address), Stop::Reached(_))
    }

    /// No return is compressed across a PSB, which makes it a safe place to split.
    pub(super) fn end_restatement(&mut self) {
        let Fup::Restating { seen } = self.flow.fup else { return };
        self.forget_returns();
        if !seen || self.flow.bits != self.flow.next_bits {
            self.flow.settle(self.walker);
        }
        match self.flow.position {
            Position::At(place) if seen => self.choose_view(place.start, true),
            _ if seen => {}
            _ => self.flow.position = Position::Off,
        }
        (self.flow.fup, self.flow.bits) = (Fup::Event, self.flow.next_bits);
        (self.flow.detour, self.flow.interrupted) = (None, false);
    }

    /// A PIP belongs to the next move to CR3, unless a far transfer comes first.
    pub(super) fn switch_page_table(&mut self, guest: bool, is_restating: bool) {
        self.flow.in_guest = guest;
        let Position::At(place) = self.flow.position else { return };
        let goal = Goal::Block { accepts: &|block| block.exit == Exit::Waypoint };
        let walk = self.flow.walk();
        let at_move = |stop: Stop| match stop {
            Stop::Before(start, block) if block.exit == Exit::Waypoint => Some((start, block)),
            _ => None,
        };
        if !is_restating
            && !self.flow.interrupted
            && at_move(Walk { is_dry: true, ..walk }.to(goal, place, self.walker)).is_some()
            && let Some((start, block)) = at_move(walk.to(goal, place, self.walker))
        {
            self.flow.position = Position::At(self.walker.fall_through(start, &block).into());
        }
    }

    /// Tracing goes on at the next address, whichever packet gives it: errata SKD010, APL11 and
    /// APL12 rule out any stricter reading. Calls and returns were lost with the trace.
    pub(super) fn overflow(&mut self) {
        self.flow.settle(self.walker);
        self.walker.lose(Cause::Overflow);
        self.forget_returns();
        (self.flow.position, self.flow.fup, self.flow.detour) =
            (Position::Unknown, Fup::Event, None);
        (self.flow.interrupted, self.flow.in_transaction) = (false, false);
        if !self.flow.has_fixed_view {
            self.walker.enter([View::KERNEL]);
        }
    }
}
