//! `etmtrace decode`

use std::collections::BTreeSet;
use std::fs;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use etmtrace_aggregate::{Identity, OneLine, Profile};

use crate::account::share;
use crate::formats::{Failure, Format, FormatArgs, Writer};
use crate::input::InputArgs;
use crate::output::{Outputs, refuse_input};
use crate::say;
use crate::sum::Sum;

/// Turn recordings into a profile
#[derive(clap::Args)]
#[command(after_help = "Examples:
  etmtrace decode perf.data --binary-filter 'libfoo\\.so' --symdir build -o foo.txt
  etmtrace decode perf.data -f llvm -o prog.prof
  etmtrace decode monday.counts tuesday.data -f counts -o week.counts
  etmtrace decode monday.data tuesday.data -o profiles/
  etmtrace decode --raw pt trace.bin --image prog@0x400000")]
pub struct Args {
    /// perf.data files (- for a pipe), snapshot folders, counts files, or folders of those; they add up
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,

    /// The file to write, or a folder for one file per binary [default: stdout for text, or
    /// else a file named after the binary]
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,

    #[command(flatten)]
    format: FormatArgs,

    /// How many threads to use; the result is the same [default: all cores]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZero<u16>>,

    /// Fail, and write nothing, if any trace was lost
    #[arg(long)]
    strict: bool,

    #[command(flatten)]
    input: InputArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let (format, output) = (args.format.format, args.output.as_deref());
    args.format.refuse_unused();
    let paths = args.input.expand(&args.inputs)?;
    output.map(|output| refuse_input(output, &paths)).transpose()?;
    let threads = args.jobs.map_or(0, |jobs| usize::from(jobs.get()));
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).use_current_thread();
    pool.build_global().context("cannot start the threads; lower --jobs")?;

    let loader = args.input.loader()?;
    let sum = Sum::of(&args.input, &paths, &loader, format == Format::Counts)?;
    say(&sum.account);
    let profiles: Vec<&Profile> = sum.counts.profiles().collect();
    ensure!(!profiles.is_empty(), "{}", sum.account.why_empty());
    ensure!(
        !args.strict || !sum.account.has_loss(),
        "trace was lost, so --strict wrote no profile"
    );

    let folder = output.filter(|output| is_folder(output));
    if let Some(folder) = folder {
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    let commands = &sum.account.history.commands;
    let chosen = match (format, folder) {
        (Format::Counts, _) => {
            let rank = |profile: &&Profile| (commands.contains(&profile.identity), profile.weight);
            profiles.iter().copied().max_by_key(rank).into_iter().collect()
        }
        (_, Some(_)) => profiles,
        (_, None) => {
            match sum.account.missing_command().filter(|_| args.input.binary_filter.is_none()) {
                // A library's profile must not pass for the program's.
                Some(why)
                    if !profiles.iter().any(|profile| commands.contains(&profile.identity)) =>
                {
                    bail!(
                        "the recorded command has no profile: {why}; pass --symdir with a folder that holds this build, or choose another binary with --binary-filter"
                    )
                }
                _ => vec![only_profile(&profiles, commands)?],
            }
        }
    };
    let mut writer = Writer {
        args: &args.format,
        sum: &sum,
        loader: &loader,
        outputs: Outputs::new(&sum.files_read),
    };
    let mut unfit = Vec::new();
    let mut extension = format.extension().to_owned();
    if format == Format::Counts && folder.is_some() {
        // A folder collects counts, so one recording's must not replace another's.
        let all = sum.account.history.recordings.iter().copied().fold(0, u64::wrapping_add);
        extension = format!("{all:016x}.{extension}");
    }
    for (name, &profile) in file_names(&chosen, &extension).into_iter().zip(&chosen) {
        let path = match (folder, output) {
            (Some(folder), _) => folder.join(name),
            (None, Some(file)) => file.to_owned(),
            (None, None) if format.is_text() => "-".into(),
            (None, None) => name.into(),
        };
        match writer.write(profile, &path) {
            Ok(()) if output.is_none() && !format.is_text() => {
                say(format_args!("Wrote {}", path.display()))
            }
            Ok(()) => {}
            Err(Failure::Unfit(why)) => {
                unfit.push(format!("no profile for {}: {why}", OneLine(&profile.path)))
            }
            Err(Failure::Output(error)) => return Err(error),
        }
    }
    // The system's libraries seldom have debug information, and must not hold up the others.
    ensure!(unfit.len() < chosen.len(), "{}", unfit.join("\n"));
    unfit.iter().for_each(|why| say(format_args!("Note: {why}")));
    writer.outputs.commit()
}

fn is_folder(path: &Path) -> bool {
    path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator)
}

/// The one profile that a single file can hold.
fn only_profile<'p>(
    profiles: &[&'p Profile],
    commands: &BTreeSet<Identity>,
) -> Result<&'p Profile> {
    let of_commands: Vec<&Profile> =
        profiles.iter().copied().filter(|p| commands.contains(&p.identity)).collect();
    match (profiles, &of_commands[..]) {
        ([only], _) => Ok(only),
        (_, [command]) => {
            let path = OneLine(&command.path);
            say(format_args!(
                "Note: the profile is of the recorded command, {path}; for the others, give -o a folder or use --binary-filter"
            ));
            Ok(command)
        }
        _ => {
            let total = profiles.iter().map(|profile| profile.weight).fold(0, u64::saturating_add);
            let mut profiles = profiles.to_vec();
            profiles.sort_by_key(|profile| std::cmp::Reverse(profile.weight));
            let paths: BTreeSet<&Path> = profiles.iter().map(|p| p.path.as_path()).collect();
            let has_rebuilds = paths.len() < profiles.len();
            let lines = profiles.iter().map(|p| {
                let id = p.identity.build_id().filter(|_| has_rebuilds);
                let id = id.map_or(String::new(), |id| format!(" (build id {id})"));
                format!("\n  {:>6}  {}{id}", share(p.weight, total), OneLine(&p.path))
            });
            let choose = if paths.len() > 1 { "choose one with --binary-filter, or " } else { "" };
            bail!(
                "a profile holds one binary, and {} ran; {choose}give -o a folder:{}",
                profiles.len(),
                lines.collect::<String>()
            )
        }
    }
}

/// Distinct, harmless file names. Binaries of one name get their build id, or a number.
fn file_names(profiles: &[&Profile], extension: &str) -> Vec<String> {
    const LONGEST: usize = 200;
    let stem = |profile: &Profile| {
        let name = profile.path.file_name().unwrap_or("binary".as_ref()).to_string_lossy();
        let safe = name.replace(|c: char| !c.is_alphanumeric() && !"._+-".contains(c), "_");
        safe[..safe.floor_char_boundary(LONGEST)].trim_start_matches(['.', '-']).to_owned()
    };
    let stems: Vec<String> = profiles.iter().map(|profile| stem(profile)).collect();
    let name = |(index, stem): (usize, &String)| {
        let is_unique =
            stems.iter().filter(|other| other.to_lowercase() == stem.to_lowercase()).count() == 1;
        match profiles[index].identity.build_id() {
            _ if is_unique => format!("{stem}.{extension}"),
            Some(id) => format!("{stem}-{id}.{extension}"),
            None => format!("{stem}~{index}.{extension}"),
        }
    };
    stems.iter().enumerate().map(name).collect()
}
