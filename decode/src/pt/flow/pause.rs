//! TIP.PGE and TIP.PGD: where tracing resumes, and how far code ran before it paused.

use super::{Detour, Follower, Fup, Position};
use crate::RunAddress;
use crate::flow::{Block, Sink};
use crate::isa::Exit;
use crate::pt::walk::{Goal, Place, Stop};

impl<S: Sink> Follower<'_, '_, '_, '_, S> {
    /// Erratum BDM70 and APL12 give an address while tracing is off, so one may be known already.
    pub(super) fn enable(&mut self, address: Option<RunAddress>) {
        self.flow.settle(self.walker);
        (self.flow.fup, self.flow.interrupted) = (Fup::Event, false);
        self.walker.reconsider_view();
        self.resume(address);
    }

    pub(super) fn resume(&mut self, address: Option<RunAddress>) {
        match address {
            Some(address) => {
                self.choose_view(address, true);
                self.land(None, address);
            }
            None => self.flow.position = Position::Unknown,
        }
    }

    pub(super) fn disable(&mut self, target: Option<RunAddress>) {
        self.flow.fup = Fup::Event;
        match self.flow.position {
            _ if std::mem::take(&mut self.flow.interrupted) => {
                let stopped_at = self.flow.settle(self.walker);
                // Erratum SKD022: a VM entry that stops tracing is reported as if it had not run.
                if let Some(start) = stopped_at
                    && let Ok(entry) = self.walker.block(start, self.flow.walk().isa)
                    && (entry.exit, entry.instructions) == (Exit::VmEntry, 1)
                {
                    self.walker.fall_through(start, &entry);
                }
            }
            Position::At(place) => match target {
                Some(target) => self.leave_for(place, target),
                None => self.leave_for_unknown(place),
            },
            Position::Leaving(site, _) => self.mismatch(site.location.binary),
            Position::Unknown | Position::Off => {}
        }
        self.flow.position = Position::Off;
    }

    /// Execution left an address filter's range, for `target`.
    fn leave_for(&mut self, place: Place, target: RunAddress) {
        self.flow.detour = Some(Detour { comes_back_to: None, may_be_unbalanced: true });
        match self.flow.walk().to(Goal::Address(target), place, self.walker) {
            Stop::Reached(place) => {
                self.flow.position = Position::At(place);
                self.flow.settle(self.walker);
            }
            Stop::Before(start, block) => match block.direct_target() {
                Some((_, distance)) if start.plus(distance) == target => {
                    _ = self.walker.take_direct(start, &block)
                }
                Some(_) if start.plus(block.length) == target => {
                    _ = self.walker.fall_through(start, &block)
                }
                Some(_) => self.mismatch(block.start.binary),
                None => {
                    let site = self.take_indirect(start, &block);
                    self.walker.arrive(site, target);
                }
            },
            Stop::Lost(cause) => self.lose(cause),
        }
    }

    /// Tracing stopped at the next branch that needs trace or at a move to CR3; or, by erratum
    /// SKL014, at a direct branch out of the address filters.
    fn leave_for_unknown(&mut self, place: Place) {
        let recording = self.walker.recording();
        let ends_tracing = |block: &Block| match block.direct_target() {
            Some((_, distance)) => recording.is_filtered_out(block.start.plus(distance)),
            None => block.exit == Exit::Waypoint,
        };
        let walk = self.flow.walk();
        match walk.to(Goal::Block { accepts: &ends_tracing }, place, self.walker) {
            Stop::Before(start, block) => match block.exit {
                Exit::Direct { conditional: true, .. } => {
                    _ = self.walker.fall_through(start, &block)
                }
                Exit::Indirect { .. } => _ = self.take_indirect(start, &block),
                _ => {
                    self.flow.detour =
                        Some(Detour { comes_back_to: None, may_be_unbalanced: true });
                    walk.pass(start, &block, self.walker);
                }
            },
            Stop::Lost(cause) => self.lose(cause),
            Stop::Reached(_) => unreachable!("the walk had no address to reach"),
        }
    }
}
