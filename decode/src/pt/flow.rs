//! Moves through the code as packets dictate.

mod pause;
mod status;

use super::stepper::Side;
use super::walk::{Goal, Place, Stop, Walk};
use super::{Bits, Packet};
use crate::flow::{Block, Sink, Site, Walker, Watched};
use crate::isa::{Exit, Isa};
use crate::space::View;
use crate::{BinaryId, BranchKind, Cause, RunAddress};

/// The length of the jump in a PLT stub, which stands for a call.
const JUMP_THROUGH_GOT: u8 = 6;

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

/// A stretch of code that could not be read or was not traced, and may have used the return stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Detour {
    /// Where an interrupt or system call will come back to.
    comes_back_to: Option<RunAddress>,
    /// It was called, so it may call back; or outcomes went by, which may have been returns.
    may_be_unbalanced: bool,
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
        self.flow.detour.get_or_insert(Detour { comes_back_to: None, may_be_unbalanced: false });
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
                        .for_each(|detour| detour.may_be_unbalanced = true);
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
        let (mut site, mut bits, mut comes_back_to, mut is_stub) = (None, Bits::NONE, None, false);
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
                    is_stub = block.last_length >= JUMP_THROUGH_GOT;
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
                let kind = site.map(|site| site.kind);
                let is_exception = kind == Some(BranchKind::Exception);
                let is_call = !is_exception && (is_stub || kind == Some(BranchKind::IndirectCall));
                if (is_exception || is_call) && !self.is_readable(target) {
                    let comes_back_to = comes_back_to.filter(|_| is_exception);
                    self.flow
                        .detour
                        .get_or_insert(Detour { comes_back_to, may_be_unbalanced: is_call });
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
            Some(top) if !detour.may_be_unbalanced => self.walker.push_return(top),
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
}
