//! Tests of the command and the libraries together, as one program so that it links once.

mod arm_corpus;
mod built;
mod cli;
mod compilers;
mod counts_files;
mod damage;
mod debug_files;
mod emulated;
mod etm_rules;
mod generated;
#[cfg(target_os = "linux")]
mod guest;
mod instructions;
mod intel_corpus;
mod perf_data_corpus;
mod pt_rules;
#[cfg(target_os = "linux")]
mod record;
#[cfg(target_os = "linux")]
mod recorder;
mod side_band;
mod snapshots;
mod support;
