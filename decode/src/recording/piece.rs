//! Trace that was written without interruption.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use etmtrace_capture::FileBytes;

use super::StreamId;
use crate::space::Moment;

/// Where framed bytes go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    Stream(StreamId),
    /// Padding, or a source that does not trace instructions.
    Ignored,
    Unknown,
}

/// The route for each trace ID.
pub(crate) type Routes = [Route; 128];

/// Routes for the IDs that the architecture reserves, and none for the others.
pub(super) fn reserved_routes() -> Routes {
    std::array::from_fn(|id| if (1..0x70).contains(&id) { Route::Unknown } else { Route::Ignored })
}

#[derive(Clone)]
pub(crate) enum Framing {
    Raw(StreamId),
    Frames(Arc<Routes>),
}

/// Decoding starts afresh with each piece.
pub(crate) struct Piece {
    file: FileBytes,
    /// Its parts in the file, each with the piece's length up to its end.
    spans: Vec<(Range<usize>, usize)>,
    pub framing: Framing,
    /// When it may have been written.
    pub during: RangeInclusive<Moment>,
    /// The thread that ran, until the trace says otherwise.
    pub thread: Option<u32>,
    pub is_per_thread: bool,
    /// A TSC value from near its time.
    pub reference: u64,
}

impl Piece {
    pub fn new(file: &FileBytes, framing: Framing) -> Self {
        let during = 0..=Moment::MAX;
        Self {
            file: file.clone(),
            spans: Vec::new(),
            framing,
            during,
            thread: None,
            is_per_thread: false,
            reference: 0,
        }
    }

    /// A piece that is all of `file`.
    pub fn whole(file: &FileBytes, framing: Framing) -> Self {
        let mut piece = Self::new(file, framing);
        piece.append(0..file.len());
        piece
    }

    pub fn append(&mut self, span: Range<usize>) {
        if !span.is_empty() {
            self.spans.push((span.clone(), self.len() + span.len()));
        }
    }

    pub fn len(&self) -> usize {
        self.spans.last().map_or(0, |&(_, end)| end)
    }

    pub fn file(&self) -> &FileBytes {
        &self.file
    }

    /// The places in the file that hold `range` of the piece.
    pub fn spans(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let first = self.spans.partition_point(|&(_, end)| end <= range.start);
        self.spans[first..].iter().map_while(move |(span, end)| {
            let start = end - span.len();
            let within = |offset: usize| span.start + (offset.clamp(start, *end) - start);
            (start < range.end).then(|| within(range.start)..within(range.end))
        })
    }

    /// The bytes of `range`, if they lie together in the file.
    pub fn contiguous(&self, range: Range<usize>) -> Option<&[u8]> {
        self.spans(range.clone())
            .next()
            .filter(|span| span.len() == range.len())
            .map(|span| &self.file[span])
    }

    pub fn copy_into(&self, range: Range<usize>, out: &mut Vec<u8>) {
        self.spans(range).for_each(|span| out.extend_from_slice(&self.file[span]));
    }

    /// The bytes of `range`, which are gathered in `scratch` only if they must be.
    pub fn read<'a>(&'a self, range: Range<usize>, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        self.contiguous(range.clone()).unwrap_or_else(|| {
            scratch.clear();
            self.copy_into(range, scratch);
            scratch
        })
    }

    pub fn release(&self, range: Range<usize>) {
        self.spans(range).for_each(|span| self.file.release(span));
    }

    pub fn may_hold(&self, stream: StreamId) -> bool {
        match &self.framing {
            Framing::Raw(own) => *own == stream,
            Framing::Frames(routes) => routes.contains(&Route::Stream(stream)),
        }
    }
}
