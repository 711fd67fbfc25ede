//! Follows control flow through the code, the same way for every protocol.
//!
//! A protocol's [`Stepper`] defines what each packet means. Everything fast is a cache of that
//! stepper, so the result is the same with the cache off, tiny or normal.

mod engine;
mod graph;
mod interner;
mod lane;
mod listing;
mod machine;
mod miss;
mod parallel;
mod returns;
mod seam;
mod slots;
mod tally;
mod transitions;
mod trial;
mod walker;
mod windows;

use std::hash::Hash;

pub(crate) use graph::Block;
pub use listing::{Flow, follow};
pub use parallel::{Cache, Options, count};
pub use tally::{Branch, Decoded, InBinary, Range, merge_counts};
pub(crate) use walker::{Sink, Site, Walker};

use crate::recording::{Piece, Stream};
use crate::space::View;

/// The trace from some packet on.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub bytes: &'a [u8],
    /// Whether nothing follows these bytes.
    pub is_last: bool,
}

/// All that a packet means to the flow, however it was compressed.
#[derive(Clone, Copy)]
pub(crate) struct Token {
    /// Tells the meanings of `value` apart; from 2 to 15, or 1 for a header alone.
    pub kind: u32,
    pub value: u64,
    /// The packet's length, up to 16.
    pub length: usize,
}

impl Token {
    /// A packet that is nothing but its header.
    pub fn of_header(header: u8) -> Self {
        Self { kind: 1, value: header.into(), length: 1 }
    }

    /// The next packet's token. If the packet may change the scanner, `scanned` gets the result.
    #[inline(always)]
    fn next<P: Stepper>(
        scanner: &P::Scanner,
        bytes: &[u8],
        scanned: &mut Option<P::Scanner>,
    ) -> Option<Self> {
        match *bytes.first()? {
            header if P::is_outcomes(scanner, header) => Some(Self::of_header(header)),
            _ => P::token(scanned.insert(scanner.clone()), bytes),
        }
    }
}

/// The rules of one trace protocol.
pub(crate) trait Stepper: 'static {
    /// What it takes to find and decompress packets.
    type Scanner: Clone + Eq + Hash + Send;
    /// What is remembered of the flow. It recurs, so it can key the cache.
    type State: Clone + Eq + Hash + Send;
    /// What is remembered and does not recur, such as time. Steps that use it are never cached.
    type Side: Clone + Eq + Send;

    /// The header of a two-byte timing packet too frequent to leave the fast path for.
    const TICK: Option<u8>;

    /// A decoder that has seen nothing yet.
    fn start(piece: &Piece, stream: &Stream) -> (Self::Scanner, Self::State, Self::Side, View);

    /// The first place in `bytes` where such a decoder can join in.
    fn find_sync(bytes: &[u8]) -> Option<usize>;

    /// Whether `byte` is a whole packet of branch outcomes, which leaves the scanner as it is.
    fn is_outcomes(scanner: &Self::Scanner, byte: u8) -> bool;

    /// Scans any other packet, if it is of a kind worth caching. Otherwise `scanner` is spoilt.
    fn token(scanner: &mut Self::Scanner, bytes: &[u8]) -> Option<Token>;

    /// If the next packet only tells time, applies it and gives its length.
    fn pass_timing(scanner: &Self::Scanner, side: &mut Self::Side, bytes: &[u8]) -> Option<usize>;

    /// Applies the payloads of [`TICK`](Self::TICK) packets.
    fn tick(_side: &mut Self::Side, _payloads: &[u8]) {}

    /// Applies the next packet and gives its length, or changes nothing if it needs more bytes.
    fn step(
        scanner: &mut Self::Scanner,
        state: &mut Self::State,
        side: &mut Watched<'_, Self::Side>,
        input: Input<'_>,
        walker: &mut Walker<'_, '_, impl Sink>,
    ) -> Option<usize>;

    /// The memory that a state holds beyond its own size, which counts against the cache's limit.
    fn heap_bytes(_state: &Self::State) -> usize {
        0
    }

    /// Reports what is known to have run when the trace ends.
    fn finish(_state: &mut Self::State, _walker: &mut Walker<'_, '_, impl Sink>) {}
}

/// Notes whether a step looked at [`Stepper::Side`].
pub(crate) struct Watched<'a, T> {
    value: &'a mut T,
    used: bool,
}

impl<T> Watched<'_, T> {
    pub fn get(&mut self) -> &mut T {
        self.used = true;
        self.value
    }
}
