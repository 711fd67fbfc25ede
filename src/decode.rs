//! `etmtrace decode`

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use etmtrace_aggregate::{Counts, Identity, OneLine, Profile, autofdo};
use etmtrace_decode::{Decoded, Images, Options, count};
use indicatif::{ProgressBar, ProgressStyle};

use crate::account::{Account, share};
use crate::input::InputArgs;
use crate::output::{Outputs, refuse_input};
use crate::say;

/// Turn recordings into a profile
#[derive(clap::Args)]
#[command(after_help = "Examples:
  etmtrace decode perf.data --binary-filter 'libfoo\\.so' --symdir build -o foo.txt
  etmtrace decode monday.data tuesday.data -o profiles/
  etmtrace decode --raw pt trace.bin --image prog@0x400000")]
pub struct Args {
    /// perf.data files (- for a pipe), snapshot folders, or folders of those; they add up
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,

    /// The file to write, or a folder for one file per binary [default: stdout]
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,

    /// The profile's format
    #[arg(short, long, default_value = "autofdo", ignore_case = true)]
    format: Format,

    /// How many threads to use; the result is the same [default: all cores]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZero<u16>>,

    /// Fail, and write nothing, if any trace was lost
    #[arg(long)]
    strict: bool,

    #[command(flatten)]
    input: InputArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// Ranges and branches as text, for create_llvm_prof and create_gcov
    Autofdo,
}

/// What all the inputs add up to.
#[derive(Default)]
struct Sum {
    counts: Counts,
    account: Account,
    /// The executables of the recorded commands.
    commands: BTreeSet<Identity>,
    files_read: Vec<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let output = args.output.as_deref().unwrap_or(Path::new("-"));
    let paths = args.input.expand(&args.inputs)?;
    refuse_input(output, &paths)?;
    let threads = args.jobs.map_or(0, |jobs| usize::from(jobs.get()));
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).use_current_thread();
    pool.build_global().context("cannot start the threads; lower --jobs")?;

    let sum = add_inputs(args, &paths)?;
    say(&sum.account);
    let profiles: Vec<&Profile> = sum.counts.profiles().collect();
    ensure!(!profiles.is_empty(), "{}", sum.account.why_empty());
    ensure!(
        !args.strict || !sum.account.has_loss(),
        "trace was lost, so --strict wrote no profile"
    );

    let mut outputs = Outputs::new(&sum.files_read);
    let files = if is_folder(output) {
        fs::create_dir_all(output).with_context(|| format!("cannot make {}", output.display()))?;
        file_names(&profiles).into_iter().map(|name| output.join(name)).zip(profiles).collect()
    } else {
        vec![(output.to_owned(), only_profile(&profiles, &sum.commands)?)]
    };
    for (path, profile) in &files {
        outputs.write(path, |out| match args.format {
            Format::Autofdo => autofdo::write(profile, out),
        })?;
    }
    outputs.commit()
}

fn add_inputs(args: &Args, paths: &[PathBuf]) -> Result<Sum> {
    let (loader, selected) = (args.input.loader()?, |path: &Path| args.input.selects(path));
    let mut sum = Sum::default();
    sum.account.is_bare = args.input.is_bare();
    let mut seen: HashMap<u64, &Path> = HashMap::new();
    for path in paths {
        let input = args.input.open(path)?;
        sum.files_read.extend(input.files);
        if paths.len() > 1
            && let Some(first) = seen.insert(input.recording.fingerprint(), path)
        {
            sum.account.note(format!(
                "{} is the same recording as {}, and counts once",
                OneLine(path),
                OneLine(first)
            ));
            continue;
        }
        let is_sampled = input.recording.protocol().is_none();
        ensure!(
            *sum.account.is_sampled.get_or_insert(is_sampled) == is_sampled,
            "{}: traced and sampled counts cannot be added; decode the two kinds apart",
            path.display()
        );
        let images = Images::new(&input.recording, &loader);
        let decoded = count_with_progress(&images, path);
        sum.counts.add(&images, &decoded, selected);
        sum.account.add(&images, &decoded, selected);
        sum.commands.extend(input.recording.command().map(|id| Identity::of(&images, id)));
        sum.files_read.extend(
            decoded.weights().filter_map(|(id, _)| Some(images.get(id).ok()?.path.clone())),
        );
    }
    Ok(sum)
}

fn count_with_progress(images: &Images<'_>, path: &Path) -> Decoded {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    let bar = ProgressBar::new(images.recording().stored_bytes())
        .with_style(style.expect("the template is valid"))
        .with_message(OneLine(path).to_string());
    let decoded =
        count(images, &Options { progress: Some(&|bytes| bar.inc(bytes)), ..Options::default() });
    bar.finish_and_clear();
    decoded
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
            let lines = profiles
                .iter()
                .map(|p| format!("\n  {:>6}  {}", share(p.weight, total), OneLine(&p.path)));
            bail!(
                "a profile holds one binary, and {} ran; choose one with --binary-filter, or give -o a folder:{}",
                profiles.len(),
                lines.collect::<String>()
            )
        }
    }
}

/// Distinct, harmless file names. Binaries of one name get their build id, or a number.
fn file_names(profiles: &[&Profile]) -> Vec<String> {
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
            _ if is_unique => format!("{stem}.txt"),
            Some(id) => format!("{stem}-{id}.txt"),
            None => format!("{stem}~{index}.txt"),
        }
    };
    stems.iter().enumerate().map(name).collect()
}
