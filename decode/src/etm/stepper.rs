//! The ETM rules, in the form that the flow engine takes.

use super::config::ThreadField;
use super::element::{Target, elements};
use super::flow::{FlowState, Follower};
use super::speculation::Speculation;
use super::{Config, Packet, Scanner, parser, scanner};
use crate::Cause;
use crate::flow::{Input, Sink, Stepper, Token, Walker, Watched};
use crate::recording::{Piece, Stream, Unit};
use crate::space::{Moment, View};

/// What perf and TRBE fill buffers with.
const PADDING: [u8; 2] = [0x00, 0x70];

pub(crate) struct Etm;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Phase {
    Starting,
    AwaitingSync,
    AwaitingInfo,
    Following,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct State {
    config: Config,
    phase: Phase,
    flow: FlowState,
    /// Only for trace units that speculate.
    speculation: Option<Box<Speculation>>,
}

/// Whose trace this is.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Threads {
    tid: Option<u32>,
    is_per_thread: bool,
    during: std::ops::RangeInclusive<Moment>,
    /// The memory of a snapshot's core, whatever the context.
    fixed: Option<View>,
}

impl Threads {
    /// Applies a context, and says whether it is another thread's.
    pub(super) fn enter(
        &mut self,
        tid: Option<u32>,
        level: u8,
        field: ThreadField,
        walker: &mut Walker<'_, '_, impl Sink>,
    ) -> bool {
        let spaces = &walker.recording().spaces;
        // Within a pid namespace, the traced id is not the one in the side-band.
        let tid = tid.filter(|&tid| {
            !self.is_per_thread || spaces.views(tid, self.during.clone()).next().is_some()
        });
        let is_switch = self.fixed.is_none() && tid.is_some() && tid != self.tid;
        self.tid = tid.or(self.tid);
        match (self.fixed, level, self.tid) {
            (Some(view), ..) => walker.enter([view]),
            (None, 0, Some(tid)) => walker.enter(spaces.views(tid, self.during.clone())),
            (None, 0, None) => walker.enter([]),
            (None, 1, _) if field == ThreadField::Vmid => walker.enter([View::GUEST]),
            _ => walker.enter([View::KERNEL]),
        }
        is_switch
    }
}

impl State {
    fn await_sync(&mut self, phase: Phase) {
        (self.phase, self.flow, self.speculation) = (phase, FlowState::default(), None);
    }

    #[inline]
    fn follow(
        &mut self,
        packet: Packet,
        threads: &mut Watched<'_, Threads>,
        walker: &mut Walker<'_, '_, impl Sink>,
    ) {
        let config = self.config;
        let start_commits = config.transaction_start_commits();
        let mut follower =
            Follower { flow: &mut self.flow, config, threads, walker, derailed: false };
        let consistent = match (&mut self.speculation, packet) {
            (speculation, Packet::Discard) => {
                speculation.iter_mut().for_each(|queue| **queue = Speculation::default());
                follower.forget_position();
                true
            }
            (Some(speculation), _) => {
                elements(packet, start_commits, |element| speculation.push(element));
                speculation
                    .resolve(packet, config.max_depth, |element| follower.apply(element))
                    .is_ok()
            }
            (None, Packet::Commit(_) | Packet::Cancel { .. } | Packet::Mispredict(_)) => false,
            (None, _) => {
                elements(packet, start_commits, |element| follower.apply(element));
                true
            }
        };
        if follower.derailed || !consistent {
            if !consistent {
                walker.lose(Cause::Damaged);
            }
            self.await_sync(Phase::AwaitingSync);
        }
    }
}

impl Stepper for Etm {
    type Scanner = Scanner;
    type State = State;
    type Side = Threads;

    const TICK: Option<u8> = None;

    fn start(piece: &Piece, stream: &Stream) -> (Scanner, State, Threads, View) {
        let Unit::Etm(config) = stream.unit else {
            unreachable!("only ETM streams get an ETM decoder")
        };
        let state =
            State { config, phase: Phase::Starting, flow: FlowState::default(), speculation: None };
        let threads = Threads {
            tid: piece.thread,
            is_per_thread: piece.is_per_thread,
            during: piece.during.clone(),
            fixed: stream.memory,
        };
        (Scanner::new(config), state, threads, View::UNKNOWN_THREAD)
    }

    fn find_sync(bytes: &[u8]) -> Option<usize> {
        scanner::find_sync(bytes)
    }

    #[inline(always)]
    fn is_outcomes(scanner: &Scanner, byte: u8) -> bool {
        byte >= parser::FIRST_ATOM_HEADER && scanner.is_synced()
    }

    #[inline]
    fn token(scanner: &mut Scanner, bytes: &[u8]) -> Option<Token> {
        let header = *bytes.first().filter(|_| scanner.is_synced())?;
        let (packet, length) = scanner.next(Input { bytes, is_last: false })?;
        let (kind, value) = match packet {
            Packet::Address { address, context: None } => (2, Target::from(address).0),
            Packet::SourceAddress(address) => (3, Target::from(address).0),
            Packet::Exception { at_target, .. } => (4, at_target.into()),
            Packet::TraceInfo { uncommitted } => (5, uncommitted.into()),
            Packet::Commit(count) | Packet::CycleCount { commits: count @ 1.., .. } => {
                (6, u64::from(count) << 8 | u64::from(header))
            }
            Packet::CycleCount { .. } => (7, 0),
            Packet::Sync => (8, 0),
            Packet::Damaged | Packet::Unsynced => return None,
            _ if length == 1 => return Some(Token::of_header(header)),
            _ => return None,
        };
        (length <= parser::SYNC.len()).then_some(Token { kind, value, length })
    }

    #[inline]
    fn pass_timing(scanner: &Scanner, _: &mut Threads, bytes: &[u8]) -> Option<usize> {
        if !matches!(bytes.first(), Some(0x02 | 0x03)) || !scanner.is_synced() {
            return None;
        }
        let (rest, _) = parser::packet(bytes, &scanner.config).ok()?;
        Some(bytes.len() - rest.len())
    }

    fn heap_bytes(state: &State) -> usize {
        state.speculation.as_deref().map_or(0, Speculation::heap_bytes)
    }

    fn step(
        scanner: &mut Scanner,
        state: &mut State,
        threads: &mut Watched<'_, Threads>,
        input: Input<'_>,
        walker: &mut Walker<'_, '_, impl Sink>,
    ) -> Option<usize> {
        let (packet, length) = scanner.next(input)?;
        let bytes = &input.bytes[..length];
        match (packet, state.phase) {
            (Packet::Unsynced, _) => {
                let is_first = state.phase == Phase::Starting;
                walker.skip(
                    bytes,
                    &PADDING,
                    if is_first { Cause::BeforeSync } else { Cause::Damaged },
                );
                state.await_sync(if is_first { Phase::Starting } else { Phase::AwaitingSync });
                return Some(length);
            }
            (Packet::Damaged | Packet::Cut, _) => {
                walker.forbid_caching();
                if packet == Packet::Damaged {
                    walker.lose(Cause::Damaged);
                } else if bytes.iter().any(|byte| !PADDING.contains(byte)) {
                    walker.lose(Cause::CutPacket);
                }
                state.await_sync(if scanner.is_synced() {
                    Phase::AwaitingInfo
                } else {
                    Phase::AwaitingSync
                });
            }
            (Packet::Overflow, _) => {
                walker.lose(Cause::Overflow);
                state.await_sync(Phase::AwaitingSync);
            }
            (Packet::Sync, Phase::Starting | Phase::AwaitingSync) => {
                state.phase = Phase::AwaitingInfo
            }
            (Packet::TraceInfo { uncommitted }, Phase::AwaitingInfo) => {
                let depth = state.config.max_depth;
                state.speculation =
                    (depth > 0).then(|| Box::new(Speculation::after_unseen(uncommitted, depth)));
                state.phase = Phase::Following;
                state.follow(packet, threads, walker);
            }
            (_, Phase::Following) => state.follow(packet, threads, walker),
            (Packet::Atoms { .. }, Phase::AwaitingInfo) => walker.lose(Cause::Damaged),
            _ => {}
        }
        walker.account_for(length);
        Some(length)
    }
}
