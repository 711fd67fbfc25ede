//! The `etmtrace` command.

mod account;
mod check_binary;
#[cfg(target_os = "linux")]
mod check_machine;
mod decode;
mod dump;
mod formats;
mod input;
mod output;
#[cfg(target_os = "linux")]
mod record;
mod sum;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Turns CoreSight ETM/ETE and Intel PT traces into exact profiles.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[cfg(target_os = "linux")]
    Record(record::Args),
    Decode(decode::Args),
    Dump(dump::Args),
    /// Say what this machine can record, or whether a binary is built to give a good profile
    Check {
        /// The binary to check [default: check the machine]
        binary: Option<std::path::PathBuf>,

        /// A folder to search for the binary's debug files; may be repeated
        #[arg(long, value_name = "DIR", requires = "binary")]
        symdir: Vec<std::path::PathBuf>,
    },
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        #[cfg(target_os = "linux")]
        Command::Record(args) => match record::run(&args) {
            Ok(status) => return status,
            Err(error) => Err(error),
        },
        Command::Decode(args) => decode::run(&args),
        Command::Dump(args) => dump::run(&args),
        Command::Check { binary: Some(binary), symdir } => check_binary::run(&binary, symdir),
        #[cfg(target_os = "linux")]
        Command::Check { binary: None, .. } => check_machine::run(),
        #[cfg(not(target_os = "linux"))]
        Command::Check { binary: None, .. } => {
            Err(anyhow::anyhow!("only Linux can record; name a binary to check"))
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has all that it wants, as with `| head`.
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            say(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Writes a line to stderr. Unlike `eprintln!`, it survives a closed stderr.
fn say(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("{message}\n").as_bytes());
}
