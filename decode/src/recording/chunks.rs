//! Cuts a recording's trace into chunks that threads can load on their own.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use super::piece::{Framing, Piece, Route, Routes};
use super::{Recording, StreamId};
use crate::etm::frames::{self, FRAME};
use crate::{Cause, Losses};

/// A piece costs about as much to start as this many bytes take to decode.
const PIECE_COST: usize = 256;

/// What a chunk holds, in order.
#[derive(Clone, Copy)]
pub(crate) enum Item<'a> {
    /// The next bytes of a stream. Between two resets, a chunk has one run of each at most.
    Run { piece: usize, stream: StreamId, bytes: &'a [u8] },
    /// Every stream starts afresh.
    Reset,
}

enum Stored<'r> {
    InFile { piece: usize, stream: StreamId, bytes: &'r [u8] },
    Buffered { piece: usize, stream: StreamId, range: Range<usize> },
    Reset,
}

pub(crate) struct Chunk<'r> {
    index: usize,
    items: Vec<Stored<'r>>,
    /// The bytes that had to be copied, for each stream.
    buffers: Vec<Vec<u8>>,
    /// The bytes that belong to no stream that can be decoded.
    pub losses: Losses,
    pub stored_bytes: usize,
}

impl Chunk<'_> {
    pub fn items(&self) -> impl Iterator<Item = Item<'_>> {
        self.items.iter().map(|item| match *item {
            Stored::InFile { piece, stream, bytes } => Item::Run { piece, stream, bytes },
            Stored::Buffered { piece, stream, ref range } => {
                Item::Run { piece, stream, bytes: &self.buffers[stream.0 as usize][range.clone()] }
            }
            Stored::Reset => Item::Reset,
        })
    }

    /// Its size without framing.
    pub fn trace_bytes(&self) -> usize {
        let runs = self
            .items()
            .map(|item| if let Item::Run { bytes, .. } = item { bytes.len() } else { 0 });
        runs.chain(self.losses.iter().map(|(_, loss)| loss.bytes as usize)).sum()
    }
}

struct Part {
    piece: usize,
    range: Range<usize>,
}

struct Plan {
    parts: Vec<Part>,
    /// The trace ID in force where the chunk starts within frames.
    first_id: OnceLock<Option<u8>>,
}

pub(crate) struct Chunks<'r> {
    recording: &'r Recording,
    plans: Vec<Plan>,
    only: Option<StreamId>,
    spare_buffers: Mutex<Vec<Vec<Vec<u8>>>>,
}

impl<'r> Chunks<'r> {
    /// Chunks of about `size` stored bytes, with the streams that can be followed.
    pub fn new(recording: &'r Recording, size: usize) -> Self {
        Self::plan(recording, size, None)
    }

    /// Chunks with one stream's bytes, whether or not it can be followed.
    pub fn of_stream(recording: &'r Recording, stream: StreamId) -> Self {
        Self::plan(recording, 256 << 10, Some(stream))
    }

    fn plan(recording: &'r Recording, size: usize, only: Option<StreamId>) -> Self {
        let mut plans: Vec<Plan> = Vec::new();
        let mut room = 0;
        for (index, piece) in recording.pieces.iter().enumerate() {
            let mut start = 0;
            while start < piece.len() && only.is_none_or(|stream| piece.may_hold(stream)) {
                if room == 0 {
                    plans.push(Plan { parts: Vec::new(), first_id: OnceLock::new() });
                    room = size.max(1);
                }
                let end = piece.len().min(start + room.next_multiple_of(FRAME));
                room = room.saturating_sub(end - start + PIECE_COST);
                plans
                    .last_mut()
                    .expect("one was just added")
                    .parts
                    .push(Part { piece: index, range: start..end });
                start = end;
            }
        }
        Self { recording, plans, only, spare_buffers: Mutex::default() }
    }

    pub fn len(&self) -> usize {
        self.plans.len()
    }

    pub fn load(&self, index: usize) -> Chunk<'r> {
        let spare = self.spare_buffers.lock().ok().and_then(|mut spares| spares.pop());
        let buffers = spare.unwrap_or_else(|| vec![Vec::new(); self.recording.streams.len()]);
        let mut chunk =
            Chunk { index, items: Vec::new(), buffers, losses: Losses::default(), stored_bytes: 0 };
        let mut scratch = Vec::new();
        for part in &self.plans[index].parts {
            let piece = &self.recording.pieces[part.piece];
            chunk.stored_bytes += part.range.len();
            chunk.items.extend((part.range.start == 0).then_some(Stored::Reset));
            let mut loader =
                Loader { chunks: self, chunk: &mut chunk, piece: part.piece, open: Vec::new() };
            match &piece.framing {
                Framing::Raw(stream) => loader.add_raw(*stream, piece, part.range.clone()),
                Framing::Frames(routes) => {
                    let id = if part.range.start == 0 {
                        None
                    } else {
                        self.first_id(index, &mut scratch)
                    };
                    let bytes = piece.read(part.range.clone(), &mut scratch);
                    frames::deframe(bytes, id, &mut (routes.as_ref(), &mut loader));
                    let cut_frame = bytes.as_chunks::<FRAME>().1;
                    if cut_frame.iter().any(|&byte| byte != 0) {
                        loader.chunk.losses.add(Cause::CutPacket, 1, cut_frame.len() as u64);
                    }
                }
            }
            loader.close_runs();
        }
        chunk
    }

    /// Looks back for the last ID. Formatters repeat it often, but nothing says that they must.
    fn first_id(&self, index: usize, scratch: &mut Vec<u8>) -> Option<u8> {
        let id = self.plans[..index].iter().rev().find_map(|earlier| {
            let part = earlier.parts.last()?;
            let frames = self.recording.pieces[part.piece].read(part.range.clone(), scratch);
            frames::last_id(frames).or_else(|| {
                if part.range.start == 0 { Some(None) } else { earlier.first_id.get().copied() }
            })
        });
        *self.plans[index].first_id.get_or_init(|| id.flatten())
    }

    /// Takes back a chunk's buffers, and gives up the mapped pages behind it. Chunks must come
    /// back in order.
    pub fn recycle(&self, mut chunk: Chunk<'r>) {
        // Each page fault also maps its neighbours, so pages come back after their release.
        const NEIGHBOURHOOD: usize = 2 << 20;
        let parts = &self.plans[chunk.index].parts;
        let pieces = &self.recording.pieces;
        let spans = parts.iter().flat_map(|part| pieces[part.piece].spans(part.range.clone()));
        if let Some(hull) =
            spans.reduce(|hull, span| hull.start.min(span.start)..hull.end.max(span.end))
        {
            pieces[parts[0].piece]
                .file()
                .release(hull.start.saturating_sub(NEIGHBOURHOOD)..hull.end);
        }
        chunk.buffers.iter_mut().for_each(Vec::clear);
        if let Ok(mut spares) = self.spare_buffers.lock() {
            spares.push(chunk.buffers);
        }
    }
}

/// Adds one part of a piece to a chunk.
struct Loader<'a, 'r> {
    chunks: &'a Chunks<'r>,
    chunk: &'a mut Chunk<'r>,
    piece: usize,
    /// The streams that have a run in progress, and where it starts in their buffer.
    open: Vec<(StreamId, usize)>,
}

impl<'r> Loader<'_, 'r> {
    /// Whether the stream's bytes are wanted. If it cannot be followed, they are counted as lost.
    fn admits(&mut self, stream: StreamId, length: usize) -> bool {
        match (self.chunks.only, self.chunks.recording.stream(stream).unsupported) {
            (Some(only), _) => only == stream,
            (None, Some(kind)) => {
                self.chunk.losses.add(Cause::Unsupported(kind), 0, length as u64);
                false
            }
            (None, None) => true,
        }
    }

    fn buffer(&mut self, stream: StreamId) -> &mut Vec<u8> {
        let buffer = &mut self.chunk.buffers[stream.0 as usize];
        if !self.open.iter().any(|&(open, _)| open == stream) {
            self.open.push((stream, buffer.len()));
        }
        buffer
    }

    fn add_raw(&mut self, stream: StreamId, piece: &'r Piece, range: Range<usize>) {
        if self.admits(stream, range.len()) {
            match piece.contiguous(range.clone()) {
                Some(bytes) => {
                    self.chunk.items.push(Stored::InFile { piece: self.piece, stream, bytes })
                }
                None => piece.copy_into(range, self.buffer(stream)),
            }
        }
    }

    fn close_runs(&mut self) {
        for (stream, start) in self.open.drain(..) {
            let range = start..self.chunk.buffers[stream.0 as usize].len();
            self.chunk.items.push(Stored::Buffered { piece: self.piece, stream, range });
        }
    }
}

impl frames::Receiver for (&Routes, &mut Loader<'_, '_>) {
    fn data(&mut self, id: Option<u8>, bytes: &[u8]) {
        let (routes, loader) = self;
        let cause = match id.map(|id| routes[usize::from(id)]) {
            Some(Route::Stream(stream))
                if !bytes.is_empty() && loader.admits(stream, bytes.len()) =>
            {
                return loader.buffer(stream).extend_from_slice(bytes);
            }
            Some(Route::Stream(_) | Route::Ignored) => return,
            Some(Route::Unknown) => Cause::UnknownSource,
            None => Cause::BeforeSync,
        };
        loader.chunk.losses.add(cause, 0, bytes.iter().filter(|&&byte| byte != 0).count() as u64);
    }

    fn barrier(&mut self) {
        self.1.close_runs();
        self.1.chunk.items.push(Stored::Reset);
    }
}
