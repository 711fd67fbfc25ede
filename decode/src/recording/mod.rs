//! A recording in the one form that the decoder works on, whatever file it came from.

mod chunks;
mod coresight;
mod dumps;
mod ini;
mod intel_pt;
mod overlap;
mod piece;
mod raw;
mod side_band;
mod snapshot;

use std::ops::ControlFlow;

pub(crate) use chunks::{Chunk, Chunks, Item};
use etmtrace_capture::perf_data::{self, CsEtmInfo, IntelPtInfo, PerfData};
pub(crate) use piece::Piece;
pub use raw::RawImage;
use side_band::SideBand;

use crate::samples::Samples;
use crate::space::{AddressSpaces, Moment, View};
use crate::{Binary, BinaryId, Location, Losses, Unsupported, etm, pt};

/// Why an input cannot be decoded at all. Damage within the trace is a [`Loss`](crate::Loss).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The container is unreadable.
    #[error(transparent)]
    Container(#[from] perf_data::Error),
    /// The recording has no trace and no samples.
    #[error("the recording holds neither hardware trace nor samples; record again, for longer")]
    NoTrace,
    /// The trace is from another kind of unit.
    #[error("the recording holds AUX data of kind {0}, which is neither CoreSight nor Intel PT")]
    OtherTrace(u32),
    /// The records are compressed.
    #[error("the recording is compressed, which is not supported; record without `-z`")]
    Compressed,
    /// A file of a snapshot is missing or wrong.
    #[error("{file}: {problem}")]
    Snapshot {
        /// The file's name within the snapshot.
        file: String,
        /// What is wrong, and where.
        problem: String,
    },
    /// An image of a bare trace does not fit its file.
    #[error("{0}")]
    Image(String),
}

/// The two families of trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// CoreSight ETMv4 and ETE.
    Etm,
    /// Intel Processor Trace.
    IntelPt,
}

/// A stream's index in [`Recording::streams`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(pub u32);

/// The trace of one CPU, thread or trace source.
pub struct Stream {
    /// Its index.
    pub id: StreamId,
    /// `cpu3`, `tid1234`, or the name of a snapshot's trace source.
    pub name: String,
    /// Why its flow cannot be followed, if it cannot.
    pub unsupported: Option<Unsupported>,
    pub(crate) unit: Unit,
    /// The memory of every thread, where there is no side-band.
    pub(crate) memory: Option<View>,
}

pub(crate) enum Unit {
    Etm(etm::Config),
    Etm3,
    Pt(pt::Setup),
}

/// Trace, with everything that was recorded about the code that made it.
pub struct Recording {
    /// `None` if it holds samples in place of trace.
    protocol: Option<Protocol>,
    pub(crate) samples: Option<Samples>,
    streams: Vec<Stream>,
    binaries: Vec<Binary>,
    command: Option<BinaryId>,
    losses: Losses,
    pub(crate) pieces: Vec<Piece>,
    pub(crate) spaces: AddressSpaces,
    /// The time of each side-band record, in order.
    times: Vec<u64>,
    filters: Vec<pt::Filter>,
}

impl Recording {
    /// Indexes a recording from perf or simpleperf. The trace itself is not read yet.
    pub fn from_perf_data(file: &PerfData) -> Result<Self, Error> {
        let (side_band, trace) = SideBand::read(file)?;
        let Some((kind, words)) = trace.info else {
            let samples = Some(Samples {
                file: file.clone(),
                event: trace.sampled_event(file.attrs()).ok_or(Error::NoTrace)?,
            });
            return Ok(Self { samples, ..side_band.into_recording(None) });
        };
        let protocol = match kind {
            CsEtmInfo::KIND => Protocol::Etm,
            IntelPtInfo::KIND => Protocol::IntelPt,
            other => return Err(Error::OtherTrace(other)),
        };
        let mut recording = side_band.into_recording(Some(protocol));
        match protocol {
            Protocol::Etm => {
                coresight::add_trace(&mut recording, &CsEtmInfo::parse(words)?, &trace)?
            }
            Protocol::IntelPt => intel_pt::add_trace(
                &mut recording,
                &IntelPtInfo::parse(words)?,
                file.attrs(),
                &trace,
            ),
        }
        file.bytes().release(0..file.bytes().len());
        Ok(recording)
    }

    fn new(protocol: Option<Protocol>, binaries: Vec<Binary>, spaces: AddressSpaces) -> Self {
        let (streams, pieces, times, filters) = Default::default();
        Self {
            protocol,
            samples: None,
            streams,
            binaries,
            command: None,
            losses: Losses::default(),
            pieces,
            spaces,
            times,
            filters,
        }
    }

    fn add_stream(&mut self, name: String, unit: Unit, memory: Option<View>) -> StreamId {
        let id = StreamId(self.streams.len() as u32);
        let unsupported = match &unit {
            Unit::Etm3 => Some(Unsupported::Etm3),
            Unit::Etm(config) if config.data_trace() => Some(Unsupported::DataTrace),
            _ => None,
        };
        self.streams.push(Stream { id, name, unsupported, unit, memory });
        id
    }

    /// The kind of trace, or `None` if the recording holds samples instead.
    pub fn protocol(&self) -> Option<Protocol> {
        self.protocol
    }

    /// Whether its samples count the time that threads were asleep too.
    pub fn is_wall_clock(&self) -> bool {
        self.samples.as_ref().is_some_and(Samples::is_wall_clock)
    }

    /// Its streams, some of which may be empty.
    pub fn streams(&self) -> &[Stream] {
        &self.streams
    }

    /// One of its streams.
    pub fn stream(&self, id: StreamId) -> &Stream {
        &self.streams[id.0 as usize]
    }

    /// Everything that was mapped as code.
    pub fn binaries(&self) -> &[Binary] {
        &self.binaries
    }

    /// One of those binaries.
    pub fn binary(&self, id: BinaryId) -> &Binary {
        &self.binaries[id.index()]
    }

    /// The executable of the command that was recorded, if there was one.
    pub fn command(&self) -> Option<BinaryId> {
        self.command
    }

    /// The losses that show without decoding.
    pub fn losses(&self) -> &Losses {
        &self.losses
    }

    /// The size of the trace as stored, with framing.
    pub fn stored_bytes(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.len() as u64).sum()
    }

    /// A hash that is the same for copies of one recording. It covers the side-band and the place
    /// and first bytes of some of the trace, not all of it. Counts files store it, so it must stay
    /// the same on every host and in every release.
    pub fn fingerprint(&self) -> u64 {
        const SAMPLED_PIECES: usize = 64;
        const SAMPLE: usize = 4096;
        // FNV-1a.
        let mut hash = 0xcbf2_9ce4_8422_2325_u64;
        let mut add = |bytes: &[u8]| {
            bytes
                .iter()
                .for_each(|&byte| hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
        };
        let pieces = self.pieces.iter().flat_map(|piece| {
            [piece.len() as u64, piece.thread.map_or(u64::MAX, u64::from), piece.reference]
        });
        let samples = self.samples.iter().map(|samples| samples.file.bytes().len() as u64);
        self.times.iter().copied().chain(pieces).chain(samples).for_each(|n| add(&n.to_le_bytes()));
        for binary in &self.binaries {
            add(binary.build_id.as_ref().map_or(&[], |id| id.padded()));
        }
        for piece in self.pieces.iter().step_by(self.pieces.len() / SAMPLED_PIECES + 1) {
            for range in
                [0..SAMPLE.min(piece.len()), piece.len().saturating_sub(SAMPLE)..piece.len()]
            {
                add(piece.read(range.clone(), &mut Vec::new()));
                piece.release(range);
            }
        }
        hash
    }

    pub(crate) fn uses_return_stack(&self) -> bool {
        self.streams.iter().any(|stream| match &stream.unit {
            Unit::Etm(config) => config.return_stack(),
            Unit::Pt(setup) => setup.return_compression,
            Unit::Etm3 => false,
        })
    }

    pub(crate) fn moment_at(&self, time: u64) -> Moment {
        self.times.partition_point(|&recorded| recorded <= time) as Moment
    }

    /// Whether address filters kept `location` out of the trace.
    pub(crate) fn is_filtered_out(&self, location: Location) -> bool {
        let admits = |filter: &pt::Filter| {
            filter.binary == location.binary && filter.offsets.contains(&location.offset.0)
        };
        !self.filters.is_empty() && !self.filters.iter().any(admits)
    }

    /// Shows `visit` the bytes of one stream in order, ending with a reset.
    pub(crate) fn read_stream<B>(
        &self,
        stream: StreamId,
        mut visit: impl FnMut(Item<'_>) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        let chunks = Chunks::of_stream(self, stream);
        for index in 0..chunks.len() {
            let chunk = chunks.load(index);
            chunk.items().try_for_each(&mut visit)?;
            chunks.recycle(chunk);
        }
        visit(Item::Reset)
    }
}
