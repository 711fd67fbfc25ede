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
mod bolt;
mod counts;
pub mod counts_file;
mod coverage;
mod execution;
pub mod gcov;
mod history;
mod leb;
pub mod lines;
pub mod llvm;
mod scale;
mod symbol_order;
pub mod symbols;
mod text;

pub use bolt::BoltProfile;
pub use counts::{Counts, Edge, End, Identity, Profile, Span};
pub use execution::{Execution, Unfit};
pub use history::{History, Reason};
pub use scale::Scale;
pub use symbol_order::SymbolOrder;
pub use text::OneLine;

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
