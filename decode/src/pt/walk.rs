//! Walks code that needs no trace, which in PT includes direct jumps and calls.

use crate::flow::{Block, Sink, Walker};
use crate::isa::{Exit, Isa};
use crate::{BranchKind, Cause, RunAddress};

/// A place in the code. Its first `known` bytes have run, but are counted only with the rest of
/// their block, so that status packets never split a range.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Place {
    pub start: RunAddress,
    pub known: u16,
}

impl From<RunAddress> for Place {
    fn from(start: RunAddress) -> Self {
        Self { start, known: 0 }
    }
}

/// Where a walk ends, at the latest.
#[derive(Clone, Copy)]
pub(super) enum Goal<'a> {
    /// The next branch that needs trace.
    Decision,
    /// The block with this instruction.
    Address(RunAddress),
    /// A block that `accepts` picks.
    Block { accepts: &'a dyn Fn(&Block) -> bool },
}

pub(super) enum Stop {
    /// The goal's address, `known` bytes into a block.
    Reached(Place),
    /// A block that has not been run.
    Before(RunAddress, Block),
    Lost(Cause),
}

#[derive(Clone, Copy)]
pub(super) struct Walk {
    pub isa: Isa,
    pub tracks_returns: bool,
    /// Only looks where the walk would end.
    pub is_dry: bool,
}

impl Walk {
    #[inline]
    pub fn to(self, goal: Goal<'_>, from: Place, walker: &mut Walker<'_, '_, impl Sink>) -> Stop {
        let Place { mut start, mut known } = from;
        // Brent's cycle search: a loop of direct jumps consumes no trace and would never end.
        let (mut landmark, mut steps): (RunAddress, u64) = (start, 0);
        loop {
            let distance = match goal {
                Goal::Address(address) => address.0.wrapping_sub(start.0),
                _ => u64::MAX,
            };
            if distance == 0 && known == 0 {
                return Stop::Reached(start.into());
            }
            let block = match walker.block(start, self.isa) {
                Ok(block) => block,
                Err(cause) => return Stop::Lost(cause),
            };
            if (known.into()..block.length.into()).contains(&distance)
                && walker
                    .cut(&block, self.isa, distance as u16)
                    .is_some_and(|part| u64::from(part.length) == distance)
            {
                return Stop::Reached(Place { start, known: distance as u16 });
            }
            let is_silent = matches!(
                block.exit,
                Exit::Next | Exit::Waypoint | Exit::Direct { conditional: false, .. }
            );
            if !is_silent || matches!(goal, Goal::Block { accepts } if accepts(&block)) {
                return Stop::Before(start, block);
            }
            let was_whole = known == 0;
            (start, known) = (self.pass(start, &block, walker), 0);
            if start == landmark && was_whole {
                return Stop::Lost(Cause::EndlessLoop(block.start.binary));
            }
            steps += 1;
            if steps.is_power_of_two() {
                landmark = start;
            }
        }
    }

    /// Runs a block whose exit is certain, and gives the next address.
    pub fn pass(
        self,
        start: RunAddress,
        block: &Block,
        walker: &mut Walker<'_, '_, impl Sink>,
    ) -> RunAddress {
        let (after, target) = (start.plus(block.length), block.direct_target());
        if self.is_dry {
            return target.map_or(after, |(_, distance)| start.plus(distance));
        }
        // A call to the next instruction only reads its own address, and is never returned from.
        if self.tracks_returns
            && matches!(target, Some((BranchKind::Call, to)) if to != block.length.into())
        {
            walker.push_return(after.0);
        }
        walker.take_direct(start, block)
    }
}
