//! The perf.data format. Records borrow from the file, and are parsed only on request.

mod attr;
mod cs_etm;
mod features;
mod fields;
mod intel_pt;
mod kind;
mod reader;
mod record;
mod sample;
mod writer;

pub use attr::{Attr, attr_flag, sample_field};
pub use cs_etm::{CsEtmCpu, CsEtmInfo, EtmRegisters, HardwareId};
pub use features::{BuildIdEntry, Features};
pub use intel_pt::IntelPtInfo;
pub use kind::RecordKind;
#[cfg(target_os = "linux")]
pub(crate) use reader::split_record;
pub use reader::{PerfData, RawRecord, Records};
pub use record::{Aux, Auxtrace, Mmap, Record, Task, TimeConversion, aux_flag};
pub use sample::{Sample, SampleId};
pub use writer::Writer;

/// Why a file cannot be read as a recording.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The magic number is missing.
    #[error("this is not a perf.data file")]
    NotPerfData,
    /// The magic number is byte-swapped.
    #[error("recordings from big-endian machines are not supported")]
    BigEndian,
    /// The named part lies outside the file or contradicts itself.
    #[error("the recording's {0} is damaged or cut off; copy or record it again")]
    Damaged(&'static str),
    /// The named part is newer than this reader.
    #[error("the recording's {part} has version {version}, which is newer than this etmtrace")]
    Version {
        /// What carries the version.
        part: &'static str,
        /// The version found.
        version: u64,
    },
}

/// The first eight bytes of every little-endian recording.
pub const MAGIC: &[u8; 8] = b"PERFILE2";
const FILE_HEADER_SIZE: u64 = 104;
const PIPE_HEADER_SIZE: u64 = 16;
/// Follows the vDSO and its length, just before the data. perf never looks there, and a recording
/// that is cut short keeps it.
const VDSO_MARK: &[u8; 8] = b"ETMTVDSO";
