//! Bare trace bytes, with the images that the user names.

use std::path::PathBuf;

use etmtrace_capture::FileBytes;
use etmtrace_capture::perf_data::EtmRegisters;

use super::dumps::{Dump, Memories, memory_of};
use super::piece::{Framing, Piece};
use super::{Error, Protocol, Recording, Unit};
use crate::pt::{Schedule, Setup, Timing};
use crate::{FileOffset, RunAddress, etm};

/// Part of a file, ELF or not, and where it lay in memory.
#[derive(Clone)]
pub struct RawImage {
    /// The name to report it under.
    pub path: PathBuf,
    /// The whole file.
    pub bytes: FileBytes,
    /// The first byte to use.
    pub offset: FileOffset,
    /// How many bytes to use; `None` means the rest.
    pub length: Option<u64>,
    /// Where the first of them lay.
    pub address: RunAddress,
}

impl Recording {
    /// The registers that [`from_raw`](Self::from_raw) assumes: ETMv4.6 without speculation or
    /// return stack, with 32-bit context and virtual machine ids.
    pub const ASSUMED_REGISTERS: EtmRegisters = EtmRegisters {
        configr: 0,
        idr0: 0x2800_0ea1,
        idr1: 0x4100_f460,
        idr2: 0x1088,
        idr8: 0,
        devarch: 0,
    };

    /// A recording of one unframed stream, named `trace`.
    pub fn from_raw(
        protocol: Protocol,
        trace: &FileBytes,
        images: &[RawImage],
    ) -> Result<Self, Error> {
        let unit = match protocol {
            Protocol::Etm => Unit::Etm(etm::Config::new(&Self::ASSUMED_REGISTERS)),
            Protocol::IntelPt => Unit::Pt(Setup {
                return_compression: true,
                timing: Timing::default(),
                schedule: Schedule::default(),
            }),
        };
        Self::from_unit(protocol, unit, trace, images)
    }

    /// The same for an ETMv4 or ETE unit whose registers are known.
    pub fn from_raw_etm(
        registers: &EtmRegisters,
        trace: &FileBytes,
        images: &[RawImage],
    ) -> Result<Self, Error> {
        Self::from_unit(Protocol::Etm, Unit::Etm(etm::Config::new(registers)), trace, images)
    }

    fn from_unit(
        protocol: Protocol,
        unit: Unit,
        trace: &FileBytes,
        images: &[RawImage],
    ) -> Result<Self, Error> {
        let mut memories = Memories::new();
        for RawImage { path, bytes, offset, length, address } in images.iter().cloned() {
            if offset.0 >= bytes.len() as u64 {
                let (path, size) = (path.display(), bytes.len());
                return Err(Error::Image(format!(
                    "{path} has {size:#x} bytes, so offset {offset:#x} is past its end"
                )));
            }
            memories.add(0, Dump { path, bytes: Ok(bytes), offset: offset.0, length, address });
        }
        let (binaries, spaces) = memories.finish();
        let memory = memory_of(&spaces, 0);
        let mut recording = Self::new(Some(protocol), binaries, spaces);
        let stream = recording.add_stream("trace".into(), unit, Some(memory));
        recording.pieces.push(Piece::whole(trace, Framing::Raw(stream)));
        Ok(recording)
    }
}
