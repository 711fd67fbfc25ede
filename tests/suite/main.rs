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
mod instructions;
mod intel_corpus;
mod perf_data_corpus;
mod pt_rules;
mod side_band;
mod snapshots;
mod support;
