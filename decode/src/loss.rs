//! Why trace was not turned into instructions, and how much of it.

use std::collections::BTreeMap;
use std::fmt;

use crate::BinaryId;

/// Why a stretch of execution is missing from the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// The binary was not found, or is another build.
    NoImage(BinaryId),
    /// The trace leads to a part of the binary that holds no code.
    OutsideCode(BinaryId),
    /// The packets contradict the binary's instructions.
    Mismatch(BinaryId),
    /// An x86 instruction whose length is unknown.
    UnknownInstruction(BinaryId),
    /// The code loops without end while the trace goes on.
    EndlessLoop(BinaryId),
    /// No mapping was recorded for the address.
    Unmapped,
    /// The running thread is not in the side-band.
    UnknownThread,
    /// A virtual machine's code.
    Guest,
    /// Trace before the first sync point, as at the start of a wrapped buffer.
    BeforeSync,
    /// Branches before the trace gave an address.
    NoAddress,
    /// Bytes that are no packet, or a packet out of place.
    Damaged,
    /// A packet cut off by the end of its buffer.
    CutPacket,
    /// The trace unit dropped trace.
    Overflow,
    /// A compressed return whose call is not in the decoded trace.
    UnknownReturn,
    /// An ETM Q element gives a count of instructions but not their path.
    UnknownPath,
    /// The kernel's ring was full.
    Truncated,
    /// The recording announces trace that it does not hold.
    MissingData,
    /// The recording holds trace that no AUX record describes.
    UnannouncedData,
    /// Framed trace under an ID that no trace unit has.
    UnknownSource,
    /// The kernel dropped samples or side-band records.
    LostRecords,
    /// The file is cut off, or has a record that cannot be read.
    DamagedFile,
    /// A kind of trace that cannot be followed.
    Unsupported(Unsupported),
}

/// A kind of trace that cannot be followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Unsupported {
    /// The protocols before ETMv4.
    Etm3,
    /// ETMv4 with data or conditional-instruction tracing.
    DataTrace,
    /// Intel PT recorded with `branch=0`.
    BranchesOff,
    /// Intel PT recorded with `notnt`.
    NoTnt,
}

impl Cause {
    /// The binary at fault, if there is one.
    pub fn binary(self) -> Option<BinaryId> {
        use Cause::*;
        match self {
            NoImage(id)
            | OutsideCode(id)
            | Mismatch(id)
            | UnknownInstruction(id)
            | EndlessLoop(id) => Some(id),
            _ => None,
        }
    }

    /// What the user can do about it, if anything.
    pub fn remedy(self) -> Option<&'static str> {
        Some(match self {
            Self::NoImage(_) => "pass --symdir with a folder that holds this build",
            Self::OutsideCode(_) | Self::Mismatch(_) => "check that this is the file that ran",
            Self::Unmapped | Self::UnknownThread => "record with mmap and task events",
            Self::BeforeSync | Self::Truncated => "record with a larger AUX buffer",
            Self::LostRecords => "record with a larger ring buffer",
            Self::Overflow => "trace less at once, with an address filter",
            Self::MissingData | Self::DamagedFile => "copy or record the file again",
            Self::Unsupported(Unsupported::Etm3) => "record on a core with ETMv4 or ETE",
            Self::Unsupported(Unsupported::DataTrace) => "record instruction trace only",
            Self::Unsupported(Unsupported::BranchesOff) => "record with branch=1",
            Self::Unsupported(Unsupported::NoTnt) => "record without notnt",
            _ => return None,
        })
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoImage(_) => "missing binary",
            Self::OutsideCode(_) => "address outside the binary's code",
            Self::Mismatch(_) => "damaged trace, or code that does not match it",
            Self::UnknownInstruction(_) => "instruction of unknown length",
            Self::EndlessLoop(_) => "endless loop that the trace does not explain",
            Self::Unmapped => "address with no recorded mapping",
            Self::UnknownThread => "unknown thread",
            Self::Guest => "virtual machine code",
            Self::BeforeSync => "trace before the first sync point",
            Self::NoAddress => "branches before any address",
            Self::Damaged => "damaged trace",
            Self::CutPacket => "packet cut off at the end of a buffer",
            Self::Overflow => "trace unit overflow",
            Self::UnknownReturn => "return to a call that was not decoded",
            Self::UnknownPath => "Q element with no known path",
            Self::Truncated => "AUX buffer was full, trace truncated",
            Self::MissingData => "AUX records whose trace data is missing from the file",
            Self::UnannouncedData => "trace data with no AUX record",
            Self::UnknownSource => "frames from an unknown trace ID",
            Self::LostRecords => "samples or side-band records dropped by the kernel",
            Self::DamagedFile => "file is cut off or damaged",
            Self::Unsupported(Unsupported::Etm3) => "ETMv3 and PTM are not supported",
            Self::Unsupported(Unsupported::DataTrace) => "ETM data tracing is not supported",
            Self::Unsupported(Unsupported::BranchesOff) => "recorded with branch tracing off",
            Self::Unsupported(Unsupported::NoTnt) => "recorded without TNT packets",
        })
    }
}

/// Something that was decoded, though the trace gives reason to distrust it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Suspect {
    /// An unconditional branch was traced as not taken, and fell through.
    UntakenJump,
    /// The trace moved to an address that the code does not lead to.
    UnexplainedJump,
    /// Several mappings or threads were possible and fitted equally well.
    Ambiguous,
}

impl fmt::Display for Suspect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::UntakenJump => "unconditional branches traced as not taken",
            Self::UnexplainedJump => "jumps that the code does not explain",
            Self::Ambiguous => "stretches that fit more than one mapping; the likeliest was used",
        })
    }
}

/// The size of the losses with one cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Loss {
    /// How often decoding was interrupted.
    pub gaps: u64,
    /// The trace bytes passed over, where they are known.
    pub bytes: u64,
}

/// Losses by cause.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Losses(BTreeMap<Cause, Loss>);

impl Losses {
    pub(crate) fn add(&mut self, cause: Cause, gaps: u64, bytes: u64) {
        if gaps > 0 || bytes > 0 {
            let loss = self.0.entry(cause).or_default();
            loss.gaps = loss.gaps.saturating_add(gaps);
            loss.bytes = loss.bytes.saturating_add(bytes);
        }
    }

    pub(crate) fn add_all(&mut self, other: &Self) {
        other.iter().for_each(|(cause, loss)| self.add(cause, loss.gaps, loss.bytes));
    }

    /// Whether nothing was lost.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The loss with one cause.
    pub fn get(&self, cause: Cause) -> Loss {
        self.0.get(&cause).copied().unwrap_or_default()
    }

    /// Every cause that occurred.
    pub fn iter(&self) -> impl Iterator<Item = (Cause, Loss)> + '_ {
        self.0.iter().map(|(&cause, &loss)| (cause, loss))
    }
}
