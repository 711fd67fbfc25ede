//! Adds decoded traces into per-binary profiles, and writes them in the formats that tools read.
//!
//! ```no_run
//! use etmtrace_aggregate::{Counts, autofdo};
//! use etmtrace_capture::{FileBytes, perf_data::PerfData};
//! use etmtrace_decode::{DiskLoader, Images, Options, Recording, count};
//!
//! let file = PerfData::parse(FileBytes::open("perf.data".as_ref())?)?;
//! let recording = Recording::from_perf_data(&file)?;
//! let loader = DiskLoader::new(Vec::new());
//! let images = Images::new(&recording, &loader);
//!
//! let mut counts = Counts::default();
//! counts.add(&images, &count(&images, &Options::default()), |_| true);
//! for profile in counts.profiles() {
//!     autofdo::write(profile, &mut std::io::stdout())?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod autofdo;
mod counts;
mod text;

pub use counts::{Counts, Edge, End, Identity, Profile, Span};
pub use text::OneLine;
