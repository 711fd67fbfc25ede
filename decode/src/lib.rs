//! Rebuilds the executed branches from CoreSight ETM/ETE and Intel PT traces.
//!
//! ```no_run
//! use etmtrace_capture::{FileBytes, perf_data::PerfData};
//! use etmtrace_decode::{DiskLoader, Images, Options, Recording, count};
//!
//! let file = PerfData::parse(FileBytes::open("perf.data".as_ref())?)?;
//! let recording = Recording::from_perf_data(&file)?;
//! let loader = DiskLoader::new(vec!["symbols".into()]);
//! let decoded = count(&Images::new(&recording, &loader), &Options::default());
//! for (range, times) in &decoded.ranges {
//!     let binary = recording.binary(range.start.binary);
//!     println!("{} {:x}-{:x}: {times}", binary.path.display(), range.start.offset, range.last);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod address;
pub mod etm;
mod flow;
mod image;
mod isa;
mod loss;
mod packets;
pub mod pt;
mod recording;
mod samples;
mod space;

pub use address::{BinaryId, ElfAddress, FileOffset, Location, RunAddress, parse_number};
pub use flow::{
    Branch, Cache, Decoded, Flow, InBinary, Options, Range, count, follow, merge_counts,
};
pub use image::{
    Binary, DebugFile, Debuginfod, DiskLoader, Image, Images, Instruction, Loader, Missing,
};
pub use isa::BranchKind;
pub use loss::{Cause, Loss, Losses, Suspect, Unsupported};
pub use packets::{ListedPacket, Packet, packets};
pub use recording::{Error, Protocol, RawImage, Recording, Stream, StreamId};

/// Property tests that give the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
