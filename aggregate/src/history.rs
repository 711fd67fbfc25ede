//! Where a set of counts came from, and what was lost on the way.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use etmtrace_decode::{Image, Loss};

use crate::Identity;

/// A cause of loss. It is kept in words, so that any release can show what another one found.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reason {
    /// The cause, with the binary that it concerns.
    pub text: String,
    /// What the user can do about it.
    pub remedy: Option<String>,
    /// The recorded path of the binary, if the cause is that it was missing.
    pub missing: Option<PathBuf>,
}

/// What counts were made from. The order of additions does not matter.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct History {
    /// Whether they come from samples, not from trace.
    pub is_sampled: bool,
    /// Whether the samples count the time that threads were asleep too.
    pub is_wall_clock: bool,
    /// The [fingerprint](etmtrace_decode::Recording::fingerprint) of each recording.
    pub recordings: BTreeSet<u64>,
    /// The executables of the recorded commands.
    pub commands: BTreeSet<Identity>,
    /// The bytes of trace, without framing.
    pub trace_bytes: u64,
    /// What could not be decoded.
    pub losses: BTreeMap<Reason, Loss>,
    /// What was decoded but is in doubt, and how often.
    pub suspects: BTreeMap<String, u64>,
    /// The [checksum](History::checksum) of each binary that has no build id, by recorded path.
    pub checksums: BTreeMap<PathBuf, u32>,
}

impl History {
    /// What tells builds apart that have no build id: the CRC-32 of their code.
    pub fn checksum(image: &Image) -> u32 {
        let mut checksum = crc32fast::Hasher::new();
        image.all_code().for_each(|code| checksum.update(code));
        checksum.finalize()
    }

    /// Adds the history of other recordings of the same kind, with the same checksum for each path.
    pub fn add(&mut self, other: Self) {
        (self.is_sampled, self.is_wall_clock) = (other.is_sampled, other.is_wall_clock);
        self.recordings.extend(other.recordings);
        self.commands.extend(other.commands);
        self.checksums.extend(other.checksums);
        self.trace_bytes = self.trace_bytes.saturating_add(other.trace_bytes);
        other.losses.into_iter().for_each(|(reason, loss)| self.add_loss(reason, loss));
        for (suspect, count) in other.suspects {
            let total = self.suspects.entry(suspect).or_default();
            *total = total.saturating_add(count);
        }
    }

    /// Adds one loss.
    pub fn add_loss(&mut self, reason: Reason, loss: Loss) {
        let total = self.losses.entry(reason).or_default();
        total.gaps = total.gaps.saturating_add(loss.gaps);
        total.bytes = total.bytes.saturating_add(loss.bytes);
    }
}
