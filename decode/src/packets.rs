//! Lists a stream's packets, without reading any code.

use std::ops::ControlFlow;

use crate::flow::Input;
use crate::recording::{Item, Piece, Unit};
use crate::{Recording, StreamId, etm, pt};

/// A packet of either protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    /// ETMv4 or ETE.
    Etm(etm::Packet),
    /// Intel PT.
    Pt(pt::Packet),
}

/// A packet in its stream.
#[derive(Clone, Copy, Debug)]
pub struct ListedPacket<'a> {
    /// Its place in the stream, without framing.
    pub offset: u64,
    /// Its bytes.
    pub bytes: &'a [u8],
    /// What they say.
    pub packet: Packet,
    /// For Intel PT, nanoseconds on the recording's clock once this packet has been applied.
    pub time: Option<u64>,
}

enum Scanner {
    Etm(etm::Scanner),
    Pt(pt::Scanner, pt::Clock),
}

struct Lister {
    scanner: Option<Scanner>,
    unread: Vec<u8>,
    offset: u64,
    time: Option<u64>,
}

/// Shows `visit` each packet of one stream, until it breaks off.
pub fn packets<B>(
    recording: &Recording,
    stream: StreamId,
    mut visit: impl FnMut(ListedPacket<'_>) -> ControlFlow<B>,
) -> ControlFlow<B> {
    let mut lister = Lister { scanner: None, unread: Vec::new(), offset: 0, time: None };
    recording.read_stream(stream, |item| match item {
        Item::Run { piece, bytes, .. } => {
            if lister.scanner.is_none() {
                lister.scanner =
                    Scanner::new(&recording.stream(stream).unit, &recording.pieces[piece]);
            }
            lister.unread.extend_from_slice(bytes);
            lister.list(false, &mut visit)
        }
        Item::Reset => {
            lister.list(true, &mut visit)?;
            (lister.scanner, lister.time) = (None, None);
            lister.unread.clear();
            ControlFlow::Continue(())
        }
    })
}

impl Scanner {
    fn new(unit: &Unit, piece: &Piece) -> Option<Self> {
        match unit {
            Unit::Etm(config) => Some(Self::Etm(etm::Scanner::new(*config))),
            Unit::Pt(setup) => Some(Self::Pt(
                pt::Scanner::default(),
                pt::Clock::new(setup.timing, piece.reference),
            )),
            Unit::Etm3 => None,
        }
    }

    fn next(&mut self, input: Input<'_>) -> Option<(Packet, usize, Option<u64>)> {
        match self {
            Self::Etm(scanner) => {
                scanner.next(input).map(|(packet, length)| (Packet::Etm(packet), length, None))
            }
            Self::Pt(scanner, clock) => {
                let (packet, length) = scanner.next(input)?;
                clock.apply(packet);
                Some((Packet::Pt(packet), length, clock.nanoseconds().map(|(now, _)| now)))
            }
        }
    }
}

impl Lister {
    fn list<B>(
        &mut self,
        is_last: bool,
        visit: &mut impl FnMut(ListedPacket<'_>) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        let Some(scanner) = &mut self.scanner else {
            self.unread.clear();
            return ControlFlow::Continue(());
        };
        let mut rest = &self.unread[..];
        while !rest.is_empty()
            && let Some((packet, length, time)) = scanner.next(Input { bytes: rest, is_last })
        {
            // Estimates between TSC packets can overshoot slightly; time never runs backwards.
            self.time = self.time.max(time);
            visit(ListedPacket {
                offset: self.offset,
                bytes: &rest[..length],
                packet,
                time: self.time,
            })?;
            self.offset += length as u64;
            rest = &rest[length..];
        }
        self.unread.drain(..self.unread.len() - rest.len());
        ControlFlow::Continue(())
    }
}
