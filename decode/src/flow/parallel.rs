//! Spreads a recording's chunks over threads, and joins their results in order.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard};

use super::Stepper;
use super::engine::{Engine, LANES, MAX_DECODED_AT_ONCE};
use super::machine::Cursor;
use super::seam::{self, Guess, Seams};
use super::tally::{Decoded, Totals};
use super::windows::{Head, Slot, Window};
use crate::etm::Etm;
use crate::pt::Pt;
use crate::recording::{Chunk, Chunks, Item};
use crate::{Images, Losses, Protocol};

const WINDOW_TABLE_BYTES: usize = 32 << 20;
/// As many as fit in a table of 64 MB.
const TRANSITIONS: usize = 1_300_000;

/// How much to cache. The result is the same for all three.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cache {
    /// Sized for speed, within about 250 MB a thread.
    #[default]
    Normal,
    /// A few entries, so that tests see constant eviction.
    Tiny,
    /// The plain stepper alone.
    Off,
}

#[derive(Clone, Copy)]
pub(super) struct CacheSize {
    pub window_bits: u32,
    pub transitions: usize,
}

/// How to run [`count`]. No option changes the result.
#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// The cache's size.
    pub cache: Cache,
    /// The trace bytes that a thread takes at a time; by default, what suits the recording.
    pub chunk_size: Option<usize>,
    /// Told of each chunk's size once it is decoded.
    pub progress: Option<&'a (dyn Fn(u64) + Sync)>,
}

/// Decodes a whole recording into counts, on the threads of the current rayon pool.
pub fn count(images: &Images<'_>, options: &Options<'_>) -> Decoded {
    let recording = images.recording();
    match (recording.protocol(), recording.uses_return_stack()) {
        (Some(Protocol::Etm), false) => count_with::<Etm, Head>(images, options),
        (Some(Protocol::Etm), true) => count_with::<Etm, Window>(images, options),
        (Some(Protocol::IntelPt), false) => count_with::<Pt, Head>(images, options),
        (Some(Protocol::IntelPt), true) => count_with::<Pt, Window>(images, options),
        (None, _) => {
            recording.samples.as_ref().map(|samples| samples.count(recording)).unwrap_or_default()
        }
    }
}

fn count_with<P: Stepper, S: Slot>(images: &Images<'_>, options: &Options<'_>) -> Decoded {
    let recording = images.recording();
    let (size, threads) = (recording.stored_bytes() as usize, rayon::current_num_threads());
    let chunk_size = options.chunk_size.unwrap_or((size / (4 * threads)).clamp(128 << 10, 2 << 20));
    let chunks = Chunks::new(recording, chunk_size.min(MAX_DECODED_AT_ONCE));
    let cache = match options.cache {
        Cache::Normal => CacheSize {
            window_bits: (WINDOW_TABLE_BYTES / size_of::<S>()).ilog2(),
            transitions: TRANSITIONS,
        },
        Cache::Tiny => CacheSize { window_bits: 3, transitions: 100 },
        Cache::Off => CacheSize { window_bits: 1, transitions: 0 },
    };
    let job = Job::<P, S> {
        images,
        chunks: &chunks,
        next: AtomicUsize::new(0),
        order: Mutex::new(Order {
            joined: 0,
            parked: BTreeMap::new(),
            joiner: Some(Joiner::new(images, cache)),
            abandoned: false,
        }),
        advanced: Condvar::new(),
        lead: 2 * threads,
        progress: options.progress,
    };
    let totals = Mutex::new(Totals::default());
    rayon::in_place_scope(|scope| {
        let work = || {
            let mut engine = Engine::new(images, cache);
            job.work(&mut engine);
            let own = engine.into_totals();
            lock(&totals).add(own);
        };
        (1..threads.min(chunks.len())).for_each(|_| scope.spawn(move |_| work()));
        work();
    });
    let joiner = lock(&job.order).joiner.take().expect("the last worker put the joiner back");
    let mut totals = std::mem::take(&mut *lock(&totals));
    totals.add(joiner.seams.into_corrections());
    let mut decoded = Decoded { trace_bytes: joiner.trace_bytes, ..totals.into_decoded() };
    decoded.losses.add_all(&joiner.losses);
    decoded.losses.add_all(recording.losses());
    decoded
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A chunk with the guesses for each of its items.
type Guessed<'r, P> = (Chunk<'r>, Vec<Vec<Guess<P>>>);

struct Job<'a, 'r, P: Stepper, S> {
    images: &'r Images<'r>,
    chunks: &'r Chunks<'r>,
    next: AtomicUsize,
    order: Mutex<Order<'r, P, S>>,
    advanced: Condvar,
    /// How many chunks may wait to be joined, which bounds memory.
    lead: usize,
    progress: Option<&'a (dyn Fn(u64) + Sync)>,
}

struct Order<'r, P: Stepper, S> {
    joined: usize,
    parked: BTreeMap<usize, Guessed<'r, P>>,
    /// Absent while a thread is joining.
    joiner: Option<Joiner<'r, P, S>>,
    /// A thread panicked, so the others must not wait for it.
    abandoned: bool,
}

struct Joiner<'r, P: Stepper, S> {
    seams: Seams<'r, P, S>,
    trace_bytes: u64,
    losses: Losses,
}

impl<'r, P: Stepper, S: Slot> Joiner<'r, P, S> {
    fn new(images: &'r Images<'r>, cache: CacheSize) -> Self {
        Self { seams: Seams::new(images, cache), trace_bytes: 0, losses: Losses::default() }
    }
}

impl<'r, P: Stepper, S: Slot> Job<'_, 'r, P, S> {
    fn work(&self, engine: &mut Engine<'r, P, S>) {
        let _alarm = PanicAlarm(self);
        loop {
            let index = self.next.fetch_add(1, Ordering::Relaxed);
            let is_too_early =
                |order: &mut Order<'r, P, S>| index >= order.joined + self.lead && !order.abandoned;
            if index >= self.chunks.len()
                || !self
                    .advanced
                    .wait_while(lock(&self.order), is_too_early)
                    .is_ok_and(|order| !order.abandoned)
            {
                return;
            }
            let chunk = self.chunks.load(index);
            let guesses = self.guess(&chunk, engine);
            lock(&self.order).parked.insert(index, (chunk, guesses));
            self.join_parked(engine);
        }
    }

    fn fresh_cursor(&self, piece: usize, stream: crate::recording::StreamId) -> Cursor<P> {
        let recording = self.images.recording();
        Cursor::new(&recording.pieces[piece], recording.stream(stream))
    }

    /// Decodes all of `chunk` that does not depend on the chunks before it.
    fn guess(&self, chunk: &Chunk<'r>, engine: &mut Engine<'r, P, S>) -> Vec<Vec<Guess<P>>> {
        let size = chunk.trace_bytes().div_ceil(LANES);
        let (mut stretches, mut owners) = (Vec::new(), Vec::new());
        let mut after_reset = false;
        for (index, item) in chunk.items().enumerate() {
            match item {
                Item::Reset => after_reset = true,
                Item::Run { piece, stream, bytes } => {
                    let fresh = self.fresh_cursor(piece, stream);
                    stretches.extend(seam::split(
                        bytes,
                        &fresh,
                        after_reset,
                        size,
                        &mut engine.code,
                    ));
                    owners.resize(stretches.len(), index);
                }
            }
        }
        let starts: Vec<(usize, Cursor<P>)> =
            stretches.iter().map(|s| (s.position, s.cursor.clone())).collect();
        engine.decode(&mut stretches);
        let mut guesses: Vec<Vec<Guess<P>>> = chunk.items().map(|_| Vec::new()).collect();
        for ((stretch, (start, assumed)), owner) in stretches.into_iter().zip(starts).zip(owners) {
            let (limit, end, reached) = (stretch.limit, stretch.position, stretch.cursor);
            guesses[owner].push(Guess { start, assumed, limit, end, reached });
        }
        guesses
    }

    /// Joins the parked chunks that are next in order, unless another thread is doing so.
    fn join_parked(&self, engine: &mut Engine<'r, P, S>) {
        let mut order = lock(&self.order);
        let Some(mut joiner) = order.joiner.take() else { return };
        while let Some((chunk, guesses)) = {
            let next = order.joined;
            order.parked.remove(&next)
        } {
            let is_last = order.joined + 1 == self.chunks.len();
            drop(order);
            for (item, guesses) in chunk.items().zip(guesses) {
                match item {
                    Item::Reset => joiner.seams.reset(engine),
                    Item::Run { piece, stream, bytes } => {
                        joiner.seams.join(
                            stream,
                            self.fresh_cursor(piece, stream),
                            bytes,
                            guesses,
                            engine,
                        );
                    }
                }
            }
            if is_last {
                joiner.seams.reset(engine);
            }
            joiner.trace_bytes += chunk.trace_bytes() as u64;
            joiner.losses.add_all(&chunk.losses);
            self.progress.inspect(|progress| progress(chunk.stored_bytes as u64));
            self.chunks.recycle(chunk);
            order = lock(&self.order);
            order.joined += 1;
            self.advanced.notify_all();
        }
        order.joiner = Some(joiner);
    }
}

/// Wakes the other threads if this one panics, so that a bug is a crash and not a hang.
struct PanicAlarm<'j, 'a, 'r, P: Stepper, S>(&'j Job<'a, 'r, P, S>);

impl<P: Stepper, S> Drop for PanicAlarm<'_, '_, '_, P, S> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            lock(&self.0.order).abandoned = true;
            self.0.advanced.notify_all();
        }
    }
}
