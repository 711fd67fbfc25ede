//! The Intel PT rules, in the form that the flow engine takes.

use std::ops::{Range, RangeInclusive};

use super::flow::{FlowState, Follower};
use super::{Clock, Packet, Scanner, Schedule, Timing, find_psb, parser};
use crate::flow::{Input, Sink, Stepper, Token, Walker, Watched};
use crate::recording::{Piece, Stream, StreamId, Unit};
use crate::space::{Moment, View};
use crate::{BinaryId, Cause, RunAddress};

pub(crate) struct Pt;

/// How one stream was recorded.
#[derive(Clone)]
pub(crate) struct Setup {
    pub return_compression: bool,
    pub timing: Timing,
    pub schedule: Schedule,
}

/// A range of a binary that tracing was confined to.
pub(crate) struct Filter {
    pub binary: BinaryId,
    pub offsets: Range<u64>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Side {
    clock: Clock,
    stream: StreamId,
    /// All that is known of the time if the trace has no clock.
    during: RangeInclusive<Moment>,
}

impl Side {
    /// Switches to the memory of the thread that runs now. The clock is `exact` within a PSB+.
    pub(super) fn enter_thread(&self, exact: bool, walker: &mut Walker<'_, '_, impl Sink>) {
        let recording = walker.recording();
        let (schedule, spaces) =
            (&recording.stream(self.stream).unit.pt().schedule, &recording.spaces);
        match self.clock.nanoseconds() {
            Some((now, latest)) => {
                let turns = schedule.between(now, if exact { Some(now) } else { latest });
                walker.enter(turns.flat_map(|(tid, since, until)| {
                    spaces.views(tid, recording.moment_at(since)..=recording.moment_at(until))
                }));
            }
            None => walker.enter(
                schedule.threads().iter().flat_map(|&tid| spaces.views(tid, self.during.clone())),
            ),
        }
    }
}

impl Unit {
    fn pt(&self) -> &Setup {
        let Self::Pt(setup) = self else { unreachable!("only PT streams get a PT decoder") };
        setup
    }
}

/// If a transaction aborts right after the next address packet, the address where it did.
/// `None` asks for more bytes.
fn abort_ahead(mut scanner: Scanner, mut input: Input<'_>) -> Option<Option<RunAddress>> {
    const NEAR: usize = 16;
    let mut aborted = false;
    for _ in 0..NEAR {
        if input.bytes.is_empty() && input.is_last {
            break;
        }
        let (packet, length) = scanner.next(input)?;
        input.bytes = &input.bytes[length..];
        match packet {
            Packet::ModeTsx { aborted: true, .. } => aborted = true,
            Packet::Fup(ip) if aborted => return Some(ip.address()),
            Packet::Pad | Packet::Mtc(_) | Packet::Cyc(_) | Packet::Tsc(_) | Packet::Tma { .. } => {
            }
            _ => break,
        }
    }
    Some(None)
}

impl Stepper for Pt {
    type Scanner = Scanner;
    type State = FlowState;
    type Side = Side;

    const TICK: Option<u8> = Some(parser::MTC);

    fn start(piece: &Piece, stream: &Stream) -> (Scanner, FlowState, Side, View) {
        let setup = stream.unit.pt();
        let flow = FlowState::new(setup.return_compression, stream.memory.is_some());
        let clock = Clock::new(setup.timing, piece.reference);
        let side = Side { clock, stream: stream.id, during: piece.during.clone() };
        (Scanner::default(), flow, side, stream.memory.unwrap_or(View::KERNEL))
    }

    fn find_sync(bytes: &[u8]) -> Option<usize> {
        find_psb(bytes)
    }

    #[inline(always)]
    fn is_outcomes(scanner: &Scanner, byte: u8) -> bool {
        byte & 1 == 0 && byte > 2 && scanner.is_synced() && !scanner.is_in_block()
    }

    #[inline]
    fn token(scanner: &mut Scanner, bytes: &[u8]) -> Option<Token> {
        if !scanner.is_synced() || bytes.first() == Some(&parser::MTC) {
            return None;
        }
        let (packet, length) = scanner.next(Input { bytes, is_last: false })?;
        // The length tells an address of 0 from none.
        let (kind, value) = match packet {
            Packet::Tnt(bits) => (9, bits.0),
            Packet::Tip(ip) => (2, ip.value),
            Packet::TipPgd(ip) => (3, ip.value),
            Packet::Fup(ip) => (4, ip.value),
            Packet::Pip { guest, .. } => (5, guest.into()),
            Packet::ModeExec { bits, .. } => (6, bits.into()),
            Packet::Pad => (7, 0),
            Packet::Psb => (8, 0),
            _ => return None,
        };
        Some(Token { kind, value, length })
    }

    #[inline]
    fn pass_timing(scanner: &Scanner, side: &mut Side, bytes: &[u8]) -> Option<usize> {
        let may_be_timing =
            |&header: &u8| header & 3 == 3 || matches!(header, 0x02 | 0x19 | parser::MTC);
        if !bytes.first().is_some_and(may_be_timing) || !scanner.is_synced() {
            return None;
        }
        let (rest, packet) = parser::packet(bytes, 0).ok()?;
        side.clock.apply(packet).then_some(bytes.len() - rest.len())
    }

    #[inline]
    fn tick(side: &mut Side, payloads: &[u8]) {
        side.clock.tick(payloads);
    }

    fn step(
        scanner: &mut Scanner,
        flow: &mut FlowState,
        side: &mut Watched<'_, Side>,
        input: Input<'_>,
        walker: &mut Walker<'_, '_, impl Sink>,
    ) -> Option<usize> {
        let mut scanned = scanner.clone();
        let (mut packet, length) = scanned.next(input)?;
        let mut aborted_at = None;
        if flow.in_transaction() && matches!(packet, Packet::Tip(_)) {
            walker.forbid_caching();
            aborted_at =
                abort_ahead(scanned.clone(), Input { bytes: &input.bytes[length..], ..input })?;
        }
        *scanner = scanned;
        match packet {
            Packet::Pad => return Some(length),
            Packet::Unsynced => {
                walker.skip(&input.bytes[..length], &[0], Cause::BeforeSync);
                return Some(length);
            }
            Packet::Damaged | Packet::Cut => {
                walker.forbid_caching();
                flow.settle(walker);
                walker.lose(if packet == Packet::Cut { Cause::CutPacket } else { Cause::Damaged });
                flow.restart();
            }
            _ => {
                let mut follower = Follower { flow, side, walker, derailed: false };
                // Erratum BDM64: the last branch before an abort may report a wrong target.
                if let (Packet::Tip(ip), Some(abort)) = (&mut packet, aborted_at)
                    && ip.address().is_some_and(|target| !follower.leads_to(target, abort))
                {
                    ip.value = abort.0;
                }
                follower.apply(packet);
                if follower.derailed {
                    scanner.unsync();
                    flow.restart();
                }
            }
        }
        walker.account_for(length);
        Some(length)
    }

    fn finish(flow: &mut FlowState, walker: &mut Walker<'_, '_, impl Sink>) {
        flow.settle(walker);
    }
}
