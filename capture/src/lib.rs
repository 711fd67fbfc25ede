//! Reads and writes the perf.data container, in perf's and simpleperf's dialects. On Linux,
//! the `recorder` module also makes recordings.
//!
//! ```no_run
//! use etmtrace_capture::{FileBytes, perf_data::PerfData};
//!
//! let file = PerfData::parse(FileBytes::open("perf.data".as_ref())?)?;
//! for record in file.records() {
//!     println!("{}", record.kind);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod build_id;
mod file_bytes;
pub mod perf_data;
#[cfg(target_os = "linux")]
pub mod recorder;

pub use build_id::BuildId;
pub use file_bytes::FileBytes;
