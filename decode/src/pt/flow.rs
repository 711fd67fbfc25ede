//! Moves through the code as packets dictate.

use super::stepper::Side;
use super::walk::{Goal, Place, Stop, Walk};
use super::{Bits, Packet};
use crate::flow::{Block, Sink, Site, Walker, Watched};
use crate::isa::{Exit, Isa};
use crate::space::View;
use crate::{BinaryId, BranchKind, Cause, RunAddress};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Position {
    Off,
    /// Nothing can be followed until the next address.
    Unknown,
    At(Place),
    /// An indirect branch whose TIP was deferred, and the outcomes that come after its target.
    Leaving(Site, Bits),
}

/// What the next FUP means.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Fup {
    /// An interrupt, fault or abort, whose target follows.
    Event,
    /// Only that execution has come this far.
    Status,
    /// The address of a PTWRITE, which has run.
    Ptwrite,
    /// The position within a PSB+; `seen` once it has been given.
    Restating { seen: bool },
}

/// A stretch of code that could not be read, and may have used the return stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Detour {
    /// Where an interrupt or system call will come back to.
    comes_back_to: Option<RunAddress>,
    /// Any outcome that went by unexplained may have been a compressed return.
    dropped_outcomes: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct FlowState {
    position: Position,
    detour: Option<Detour>,
    fup: Fup,
    /// The FUP of an event has been seen, and the position is where it struck.
    interrupted: bool,
    bits: u8,
    /// Takes effect at the next address.
    next_bits: u8,
    in_guest: bool,
    in_transaction: bool,
    tracks_returns: bool,
    /// Whether the memory is the same for every thread and for the kernel.
    has_fixed_view: bool,
}

impl FlowState {
    pub fn new(tracks_returns: bool, has_fixed_view: bool) -> Self {
        Self {
            position: Position::Off,
            detour: None,
            fup: Fup::Event,
            interrupted: false,
            bits: 64,
            next_bits: 64,
            in_guest: false,
            in_transaction: false,
            tracks_returns,
            has_fixed_view,
        }
    }

    pub fn restart(&mut self) {
        *self = Self::new(self.tracks_returns, self.has_fixed_view);
    }

    pub fn in_transaction(&self) -> bool {
        self.in_transaction
    }

    fn walk(&self) -> Walk {
        Walk {
            isa: Isa::X86 { bits: self.bits },
            tracks_returns: self.tracks_returns,
            is_dry: false,
        }
    }

    /// Counts the part of the current block that is known to have run, and gives its end.
    pub fn settle(&mut self, walker: &mut Walker<'_, '_, impl Sink>) -> Option<RunAddress> {
        let Position::At(Place { start, known }) = self.position else { return None };
        let isa = self.walk().isa;
        let block = (known > 0).then(|| walker.block(start, isa).ok()).flatten();
        let part = block.and_then(|block| walker.cut(&block, isa, known));
        let end = part.map_or(start, |part| walker.fall_through(start, &part));
        self.position = Position::At(end.into());
        Some(end)
    }
}

/// Applies one packet.
pub(super) struct Follower<'a, 'w, 'r, 's, S> {
    pub flow: &'a mut FlowState,
    pub side: &'a mut Watched<'s, Side>,
    pub walker: &'a mut Walker<'w, 'r, S>,
    /// The trace contradicted code that surely ran, so the rest is damaged up to the next PSB.
    pub derailed: bool,
}

impl<S: Sink> Follower<'_, '_, '_, '_, S> {
    #[inline]
    pub fn apply(&mut self, packet: Packet) {
        let is_restating = matches!(self.flow.fup, Fup::Restating { .. });
        let next_fup = match packet {
            Packet::Tnt(bits) => return self.outcomes(bits),
            Packet::Tip(ip) => return self.tip(ip.address()),
            Packet::TipPge(ip) => return self.enable(ip.address()),
            Packet::TipPgd(ip) => return self.disable(ip.address()),
            Packet::Fup(ip) => return self.fup(ip.address()),
            Packet::PsbEnd => return self.end_restatement(),
            Packet::Ovf => return self.overflow(),
            Packet::Pip { guest, .. } => return self.switch_page_table(guest, is_restating),
            Packet::Psb => return self.flow.fup = Fup::Restating { seen: false },
            Packet::ModeExec { bits, .. } => {
                self.flow.next_bits = bits;
                Fup::Status
            }
            Packet::ModeTsx { inside, aborted } => {
                self.flow.in_transaction = inside;
                if aborted { Fup::Event } else { Fup::Status }
            }
            Packet::Ptw { fup: true, .. } => Fup::Ptwrite,
            Packet::ExStop { fup: true }
            | Packet::Bep { fup: true }
            | Packet::Cfe { fup: true, .. }
            | Packet::Trig { fup: true, .. } => Fup::Status,
            _ => return,
        };
        if !is_restating {
            self.flow.fup = next_fup;
        }
    }

    fn lose(&mut self, cause: Cause) {
        self.walker.lose(cause);
        self.flow.position = Position::Unknown;
        self.flow.detour.get_or_insert(Detour { comes_back_to: None, dropped_outcomes: false });
    }

    fn mismatch(&mut self, binary: BinaryId) {
        self.lose(Cause::Mismatch(binary));
        self.forget_returns();
        self.derailed |= self.walker.is_trusted(binary);
    }

    /// A packet that no code could have produced here.
    fn out_of_place(&mut self) {
        self.walker.lose(Cause::Damaged);
        self.derailed = true;
    }

    fn forget_returns(&mut self) {
        if self.flow.tracks_returns {
            self.walker.forget_returns();
        }
    }

    #[inline]
    fn outcomes(&mut self, mut bits: Bits) {
        self.flow.fup = Fup::Event;
        while !bits.is_empty() && !self.derailed {
            match self.flow.position {
                Position::At(place) if !self.flow.interrupted => {
                    match self.flow.walk().to(Goal::Decision, place, self.walker) {
                        Stop::Before(start, block) => self.decide(start, &block, &mut bits),
                        Stop::Lost(cause) => self.lose(cause),
                        Stop::Reached(_) => unreachable!("the walk had no address to reach"),
                    }
                }
                Position::Unknown => {
                    self.lose(self.walker.gap().unwrap_or(Cause::NoAddress));
                    return self
                        .flow
                        .detour
                        .iter_mut()
                        .for_each(|detour| detour.dropped_outcomes = true);
                }
                Position::Leaving(site, _) => self.mismatch(site.location.binary),
                Position::At(_) | Position::Off => self.out_of_place(),
            }
        }
    }

    /// Runs `block`, which ends in a branch that needs trace, with outcomes in hand.
    #[inline]
    fn decide(&mut self, start: RunAddress, block: &Block, bits: &mut Bits) {
        match block.exit {
            Exit::Direct { .. } => {
                let next = match bits.take() {
                    Some(true) => self.walker.take_direct(start, block),
                    _ => self.walker.fall_through(start, block),
                };
                self.flow.position = Position::At(next.into());
            }
            Exit::Indirect { kind: kind @ BranchKind::Return, .. } if self.flow.tracks_returns => {
                if bits.take() != Some(true) {
                    return self.mismatch(block.start.binary);
                }
                let site = self.walker.take_indirect(start, block, kind);
                match self.walker.pop_return() {
                    Some(address) => self.land(Some(site), RunAddress(address)),
                    None => self.lose(Cause::UnknownReturn),
                }
            }
            _ => {
                let site = self.take_indirect(start, block);
                self.flow.position = Position::Leaving(site, std::mem::replace(bits, Bits::NONE));
            }
        }
    }

    /// Runs a block whose target comes in a packet. Every near return pops, compressed or not.
    fn take_indirect(&mut self, start: RunAddress, block: &Block) -> Site {
        let kind = match block.exit {
            Exit::Indirect { kind, .. } => kind,
            _ => BranchKind::ExceptionReturn,
        };
        match kind {
            BranchKind::IndirectCall if self.flow.tracks_returns => {
                self.walker.push_return(start.plus(block.length).0)
            }
            BranchKind::Return if self.flow.tracks_returns => _ = self.walker.pop_return(),
            _ => {}
        }
        self.walker.take_indirect(start, block, kind)
    }

    #[inline]
    fn tip(&mut self, target: Option<RunAddress>) {
        let (mut site, mut bits, mut comes_back_to) = (None, Bits::NONE, None);
        self.flow.fup = Fup::Event;
        match self.flow.position {
            _ if std::mem::take(&mut self.flow.interrupted) => {
                comes_back_to = self.flow.settle(self.walker);
                site = comes_back_to.and_then(|address| self.walker.exception_site(address));
            }
            Position::At(place) => match self.flow.walk().to(Goal::Decision, place, self.walker) {
                Stop::Before(_, block @ Block { exit: Exit::Direct { .. }, .. }) => {
                    self.mismatch(block.start.binary)
                }
                Stop::Before(start, block) => {
                    site = Some(self.take_indirect(start, &block));
                    comes_back_to = Some(start.plus(block.length));
                }
                Stop::Lost(cause) => self.lose(cause),
                Stop::Reached(_) => unreachable!("the walk had no address to reach"),
            },
            Position::Leaving(from, waiting) => (site, bits) = (Some(from), waiting),
            Position::Unknown => {}
            Position::Off => self.out_of_place(),
        }
        match target {
            _ if self.derailed => {}
            Some(target) => {
                self.land(site, target);
                if site.is_some_and(|site| site.kind == BranchKind::Exception)
                    && !self.is_readable(target)
                {
                    self.flow
                        .detour
                        .get_or_insert(Detour { comes_back_to, dropped_outcomes: false });
                }
                self.outcomes(bits);
            }
            None => self.lose(Cause::NoAddress),
        }
    }

    fn is_readable(&mut self, address: RunAddress) -> bool {
        self.walker.block(address, self.flow.walk().isa).is_ok()
    }

    /// Goes on at `target`, completing the branch from `site` if that is known.
    #[inline]
    fn land(&mut self, site: Option<Site>, target: RunAddress) {
        self.flow.bits = self.flow.next_bits;
        self.choose_view(target, false);
        site.into_iter().for_each(|site| self.walker.arrive(site, target));
        self.flow.position = Position::At(target.into());
        if let Some(detour) = self.flow.detour.filter(|_| self.is_readable(target)) {
            self.flow.detour = None;
            self.end_detour(detour, target);
        }
    }

    /// Keeps the return stack if it is sure to be right, so that no return goes astray.
    fn end_detour(&mut self, detour: Detour, target: RunAddress) {
        if !self.flow.tracks_returns || detour.comes_back_to == Some(target) {
            return;
        }
        match self.walker.pop_return() {
            Some(top) if top == target.0 => {}
            Some(top) if !detour.dropped_outcomes => self.walker.push_return(top),
            _ => self.walker.forget_returns(),
        }
    }

    /// The thread is looked up only when user code is entered, or `afresh`.
    #[inline]
    fn choose_view(&mut self, address: RunAddress, afresh: bool) {
        let view = self.walker.view();
        if self.flow.has_fixed_view {
        } else if self.flow.in_guest {
            self.walker.enter([View::GUEST]);
        } else if address.0 >> 63 != 0 {
            self.walker.enter([View::KERNEL]);
        } else if afresh || view == View::KERNEL || view == View::GUEST {
            let exact = matches!(self.flow.fup, Fup::Restating { .. });
            self.side.get().enter_thread(exact, self.walker);
        }
    }

    /// Erratum BDM70 and APL12 give an address while tracing is off, so one may be known already.
    fn enable(&mut self, address: Option<RunAddress>) {
        self.flow.settle(self.walker);
        (self.flow.fup, self.flow.interrupted) = (Fup::Event, false);
        self.resume(address);
    }

    fn resume(&mut self, address: Option<RunAddress>) {
        match address {
            Some(address) => {
                self.choose_view(address, true);
                self.land(None, address);
            }
            None => self.flow.position = Position::Unknown,
        }
    }

    fn disable(&mut self, target: Option<RunAddress>) {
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
                _ => _ = walk.pass(start, &block, self.walker),
            },
            Stop::Lost(cause) => self.lose(cause),
            Stop::Reached(_) => unreachable!("the walk had no address to reach"),
        }
    }

    fn fup(&mut self, address: Option<RunAddress>) {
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
    fn end_restatement(&mut self) {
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
    fn switch_page_table(&mut self, guest: bool, is_restating: bool) {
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
    fn overflow(&mut self) {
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
