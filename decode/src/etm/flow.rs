//! Moves through the code as committed elements dictate.

use std::cmp::Ordering;

use super::Config;
use super::config::ThreadField;
use super::element::{Element, Target};
use super::stepper::Threads;
use crate::flow::{Block, Sink, Site, Walker, Watched};
use crate::isa::{Exit, Isa};
use crate::{BinaryId, BranchKind, Cause, RunAddress, Suspect};

/// M-profile gives this return address when one handler follows another directly.
const TAIL_CHAIN: Target = Target(0xffff_fffe);

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
enum Position {
    /// Nothing can be followed until the next address.
    #[default]
    Unknown,
    At(Target),
    /// A branch was taken; the next address is its target.
    Leaving(Site),
    /// An exception struck here. Its handler's address comes next, if the handler is traced.
    Raised(Target, Option<Site>),
}

/// What the next address is for, if it is not a target.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Awaited {
    Exception { at_target: bool },
    Q { count: Option<u32> },
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct FlowState {
    position: Position,
    awaited: Option<Awaited>,
    /// `None` until the first context.
    is_64_bit: Option<bool>,
    /// The next address may differ from the position without anything being wrong.
    may_jump: bool,
    /// From a Trace Info to the next address, the trace unit's return stack takes no pushes.
    restating: bool,
}

/// Applies the elements of one packet.
pub(super) struct Follower<'a, 'w, 'r, 's, S> {
    pub flow: &'a mut FlowState,
    pub config: Config,
    pub threads: &'a mut Watched<'s, Threads>,
    pub walker: &'a mut Walker<'w, 'r, S>,
    /// The trace contradicted code that surely ran, so the rest is damaged up to the next sync.
    pub derailed: bool,
}

impl<S: Sink> Follower<'_, '_, '_, '_, S> {
    #[inline]
    pub fn apply(&mut self, element: Element) {
        match element {
            _ if self.derailed => {}
            Element::Atom(taken) => self.atom(taken),
            Element::Address(target) => match self.flow.awaited.take() {
                None => self.go_to(target),
                Some(Awaited::Exception { at_target }) => self.exception(target, at_target),
                Some(Awaited::Q { count }) => self.q(count, target),
            },
            Element::Exception { at_target } => {
                self.flow.awaited = Some(Awaited::Exception { at_target })
            }
            Element::Q { count } => self.flow.awaited = Some(Awaited::Q { count }),
            Element::SourceAddress(source) => self.source_address(source),
            Element::Context(context) => self.context(&context),
            Element::Restart => self.flow.position = Position::Unknown,
            Element::TraceOn => {
                self.forget_position();
                self.walker.reconsider_view();
            }
            Element::TraceInfo => {
                self.flow.restating = true;
                self.forget_returns();
            }
            Element::Placeholder => {}
        }
    }

    pub fn forget_position(&mut self) {
        (self.flow.position, self.flow.awaited) = (Position::Unknown, None);
        self.forget_returns();
    }

    fn forget_returns(&mut self) {
        if self.config.return_stack() {
            self.walker.forget_returns();
        }
    }

    fn lose(&mut self, cause: Cause) {
        self.walker.lose(cause);
        self.forget_position();
    }

    fn mismatch(&mut self, binary: BinaryId) {
        self.lose(Cause::Mismatch(binary));
        self.derailed = self.walker.is_trusted(binary);
    }

    fn context(&mut self, context: &super::Context) {
        self.flow.is_64_bit = Some(context.is_64_bit);
        let tid = match self.config.thread_field {
            ThreadField::None => None,
            ThreadField::ContextId => context.context_id,
            ThreadField::Vmid => context.vmid,
        };
        let was_in_user_code = self.walker.view().is_process();
        let is_switch =
            self.threads.get().enter(tid, context.level, self.config.thread_field, self.walker);
        // A switch between two threads, with the kernel's part left out of the trace.
        if is_switch && was_in_user_code && context.level == 0 {
            self.flow.position = Position::Unknown;
        }
        self.flow.may_jump = true;
    }

    fn go_to(&mut self, target: Target) {
        let may_jump = self.flow.may_jump || self.flow.restating || self.config.broadcast();
        match self.flow.position {
            Position::Leaving(site) | Position::Raised(_, Some(site)) => {
                self.walker.arrive(site, self.address(target))
            }
            Position::At(at) if at.address() != target.address() && !may_jump => {
                match self.walker.locate(self.address(at)) {
                    Ok(here) if self.walker.is_trusted(here.binary) => {
                        return self.mismatch(here.binary);
                    }
                    _ => self.walker.suspect(Suspect::UnexplainedJump),
                }
            }
            _ => {}
        }
        (self.flow.position, self.flow.may_jump, self.flow.restating) =
            (Position::At(target), false, false);
    }

    /// In 32-bit code, the upper half of an address is left over from earlier ones.
    fn address(&self, target: Target) -> RunAddress {
        let mask = if self.flow.is_64_bit == Some(false) { u32::MAX.into() } else { u64::MAX };
        RunAddress(target.address().0 & mask)
    }

    /// Where the next instruction is, now that no address has come to say otherwise.
    #[inline]
    fn origin(&mut self) -> Option<(RunAddress, Isa)> {
        if self.flow.awaited.is_some() {
            self.lose(Cause::Damaged);
            self.derailed = true;
        }
        match self.flow.position {
            Position::Leaving(site) => self.return_implicitly(site),
            Position::Raised(at, _) => self.flow.position = Position::At(at),
            _ => {}
        }
        let (Position::At(at), Some(is_64_bit)) = (self.flow.position, self.flow.is_64_bit) else {
            self.lose(
                self.walker
                    .gap()
                    .filter(|&gap| gap != Cause::BeforeSync)
                    .unwrap_or(Cause::NoAddress),
            );
            return None;
        };
        self.flow.may_jump = false;
        let waits = self.config.waits_have_atoms();
        let isa = match (at.is_thumb(), is_64_bit) {
            (true, _) => Isa::T32 { waits },
            (false, true) => Isa::A64 { waits },
            (false, false) => Isa::A32 { waits },
        };
        Some((self.address(at), isa))
    }

    fn return_implicitly(&mut self, site: Site) {
        if self.config.return_stack() {
            match self.walker.pop_return() {
                Some(address) => self.go_to(Target(address)),
                None => self.lose(Cause::UnknownReturn),
            }
        } else if self.flow.restating {
            self.flow.position = Position::Unknown;
        } else {
            self.mismatch(site.location.binary);
        }
    }

    #[inline]
    fn atom(&mut self, taken: bool) {
        let Some((origin, isa)) = self.origin() else { return };
        match self.walker.next_exit(origin, isa) {
            Ok((start, block)) => self.leave(start, &block, isa, taken),
            Err(cause) => self.lose(cause),
        }
    }

    /// Runs `block`, and takes its branch or not.
    #[inline]
    fn leave(&mut self, start: RunAddress, block: &Block, isa: Isa, taken: bool) {
        let thumb = matches!(isa, Isa::T32 { .. });
        let after = start.plus(block.length);
        self.flow.position = match block.exit {
            Exit::Direct { kind, exchanges, .. } if taken => {
                self.note_call(kind, Target::new(after, thumb));
                Position::At(Target::new(self.walker.take_direct(start, block), thumb != exchanges))
            }
            Exit::Indirect { kind, .. } if taken => {
                self.note_call(kind, Target::new(after, thumb));
                Position::Leaving(self.walker.take_indirect(start, block, kind))
            }
            exit => {
                // Some cores trace a jump to the next instruction as not taken.
                let goes_on = block
                    .direct_target()
                    .is_some_and(|(_, distance)| distance == block.length.into());
                if matches!(
                    exit,
                    Exit::Direct { conditional: false, .. }
                        | Exit::Indirect { conditional: false, .. }
                ) && !goes_on
                {
                    self.walker.suspect(Suspect::UntakenJump);
                }
                Position::At(Target::new(self.walker.fall_through(start, block), thumb))
            }
        };
    }

    fn note_call(&mut self, kind: BranchKind, returns_to: Target) {
        if kind.is_call() && self.config.return_stack() && !self.flow.restating {
            self.walker.push_return(returns_to.0);
        }
    }

    fn exception(&mut self, resume: Target, at_target: bool) {
        let stop = self.address(resume);
        if at_target {
            self.go_to(resume);
        } else if resume != TAIL_CHAIN && self.flow.position != Position::Unknown {
            self.run_until(stop);
        }
        if !self.derailed {
            self.flow.position = Position::Raised(resume, self.walker.exception_site(stop));
        }
        self.walker.reconsider_view();
    }

    /// Runs the instructions before `stop`, none of which had an atom.
    fn run_until(&mut self, stop: RunAddress) {
        let Some((mut start, isa)) = self.origin() else { return };
        while start != stop {
            let block = match self.walker.block(start, isa) {
                Ok(block) => block,
                Err(cause) => return self.lose(cause),
            };
            let distance = stop.0.wrapping_sub(start.0);
            let part = if distance < block.length.into() {
                self.walker
                    .cut(&block, isa, distance as u16)
                    .filter(|part| u64::from(part.length) == distance)
            } else {
                (stop > start && block.exit == Exit::Next).then_some(block)
            };
            match part {
                Some(part) => start = self.walker.fall_through(start, &part),
                None => return self.mismatch(block.start.binary),
            }
        }
    }

    /// Every branch before `source` fell through, and the one there was taken.
    fn source_address(&mut self, source: Target) {
        match self.flow.position {
            Position::Leaving(site) if self.config.return_stack() => self.return_implicitly(site),
            Position::Leaving(_) => self.lose(Cause::NoAddress),
            _ => {}
        }
        if !matches!(self.flow.position, Position::At(at) | Position::Raised(at, _) if at.address() <= source.address())
        {
            self.flow.position = Position::At(source);
        }
        let Some((mut start, isa)) = self.origin() else { return };
        let is_same_set = source.is_thumb() == matches!(isa, Isa::T32 { .. });
        let source = self.address(source);
        loop {
            let block = match self.walker.block(start, isa) {
                Ok(block) => block,
                Err(cause) => return self.lose(cause),
            };
            match start.plus(block.last()).cmp(&source) {
                Ordering::Less if is_same_set => start = self.walker.fall_through(start, &block),
                Ordering::Equal if is_same_set => return self.leave(start, &block, isa, true),
                _ => return self.mismatch(block.start.binary),
            }
        }
    }

    /// The path of `count` instructions is known only if no branch comes before the last.
    fn q(&mut self, count: Option<u32>, next: Target) {
        if matches!(self.flow.position, Position::Leaving(_)) && !self.config.return_stack() {
            self.lose(Cause::UnknownPath);
        } else if let Some((origin, isa)) = self.origin() {
            match count.and_then(|count| self.straight_path(origin, isa, count, self.address(next)))
            {
                Some(path) => {
                    for (start, block) in path {
                        let taken = start.plus(block.length) != self.address(next);
                        self.leave(start, &block, isa, taken);
                    }
                }
                None => self.lose(Cause::UnknownPath),
            }
        }
        self.flow.may_jump = true;
        self.go_to(next);
    }

    fn straight_path(
        &mut self,
        mut start: RunAddress,
        isa: Isa,
        mut count: u32,
        next: RunAddress,
    ) -> Option<Vec<(RunAddress, Block)>> {
        let mut path = Vec::new();
        while count > 0 {
            let mut block = self.walker.block(start, isa).ok()?;
            if u32::from(block.instructions) > count {
                block =
                    self.walker.cut(&block, isa, next.0.checked_sub(start.0)?.try_into().ok()?)?;
            }
            count = count.checked_sub(block.instructions.into())?;
            path.push((start, block));
            if !matches!(block.exit, Exit::Next | Exit::Waypoint) {
                return (count == 0).then_some(path);
            }
            start = start.plus(block.length);
        }
        (start == next).then_some(path)
    }
}
