//! The Intel PT rules, in the form that the flow engine takes.

use std::ops::{Range, RangeInclusive};

use super::flow::{FlowState, Follower};
use super::{Clock, Packet, Scanner, Schedule, Timing, find_psb, parser};
use crate::flow::{Input, Sink, Stepper, Walker, Watched};
use crate::recording::{Piece, Stream, StreamId, Unit};
use crate::space::{Moment, View};
use crate::{BinaryId, Cause, Recording, RunAddress};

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

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct State {
    scanner: Scanner,
    flow: FlowState,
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

/// The length of the packets that move the flow, by their first byte.
const LENGTHS: [u8; 256] = {
    let mut lengths = [0; 256];
    let mut header = 0;
    while header < 256 {
        lengths[header] = match (header & 0x1f, header) {
            (_, 0x02) => 0,
            (_, 0x99) => 2,
            (0x0d | 0x01 | 0x1d, _) => [1, 3, 5, 7, 7, 0, 9, 0][header >> 5],
            _ => 1 - header as u8 % 2,
        };
        header += 1;
    }
    lengths
};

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
    type State = State;
    type Side = Side;

    const TICK: Option<u8> = Some(parser::MTC);

    fn start(_: &Recording, piece: &Piece, stream: &Stream) -> (State, Side, View) {
        let setup = stream.unit.pt();
        let flow = FlowState::new(setup.return_compression, stream.memory.is_some());
        let clock = Clock::new(setup.timing, piece.reference);
        let side = Side { clock, stream: stream.id, during: piece.during.clone() };
        (State { scanner: Scanner::default(), flow }, side, stream.memory.unwrap_or(View::KERNEL))
    }

    fn find_sync(bytes: &[u8]) -> Option<usize> {
        find_psb(bytes)
    }

    #[inline(always)]
    fn guess_length(word: u64) -> usize {
        match word as u16 {
            // A long TNT, or a PIP
            0xa302 | 0x4302 => 8,
            header => LENGTHS[usize::from(header as u8)].into(),
        }
    }

    #[inline]
    fn pass_timing(state: &State, side: &mut Side, bytes: &[u8]) -> Option<usize> {
        let may_be_timing =
            |&header: &u8| header & 3 == 3 || matches!(header, 0x02 | 0x19 | parser::MTC);
        if !bytes.first().is_some_and(may_be_timing) || !state.scanner.is_synced() {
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
        state: &mut State,
        side: &mut Watched<'_, Side>,
        input: Input<'_>,
        walker: &mut Walker<'_, '_, impl Sink>,
    ) -> Option<usize> {
        let mut scanner = state.scanner.clone();
        let (mut packet, length) = scanner.next(input)?;
        let mut aborted_at = None;
        if state.flow.in_transaction() && matches!(packet, Packet::Tip(_)) {
            walker.forbid_caching();
            aborted_at =
                abort_ahead(scanner.clone(), Input { bytes: &input.bytes[length..], ..input })?;
        }
        state.scanner = scanner;
        match packet {
            Packet::Pad => return Some(length),
            Packet::Unsynced => {
                walker.skip(&input.bytes[..length], &[0]);
                return Some(length);
            }
            Packet::Damaged | Packet::Cut => {
                walker.forbid_caching();
                state.flow.settle(walker);
                walker.lose(if packet == Packet::Cut { Cause::CutPacket } else { Cause::Damaged });
                state.flow.restart();
            }
            _ => {
                let mut follower =
                    Follower { flow: &mut state.flow, side, walker, derailed: false };
                // Erratum BDM64: the last branch before an abort may report a wrong target.
                if let (Packet::Tip(ip), Some(abort)) = (&mut packet, aborted_at)
                    && ip.address().is_some_and(|target| !follower.leads_to(target, abort))
                {
                    ip.value = abort.0;
                }
                follower.apply(packet);
                if follower.derailed {
                    state.scanner.unsync();
                    state.flow.restart();
                }
            }
        }
        walker.account_for(length);
        Some(length)
    }

    fn finish(state: &mut State, walker: &mut Walker<'_, '_, impl Sink>) {
        state.flow.settle(walker);
    }
}
