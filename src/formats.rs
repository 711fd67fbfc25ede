//! The formats that `etmtrace decode` writes, and what each needs beyond the counts.

use std::path::Path;

use clap::ValueEnum;
use etmtrace_aggregate::lines::{Dialect, LineProfile};
use etmtrace_aggregate::symbols::Symbols;
use etmtrace_aggregate::{
    BoltProfile, Execution, History, OneLine, Profile, Scale, SymbolOrder, Unfit, autofdo,
    counts_file, gcov, llvm,
};
use etmtrace_decode::{Image, Loader};
use indicatif::HumanCount;

use crate::account::share;
use crate::output::{Outputs, refuse_input};
use crate::say;
use crate::sum::Sum;

#[derive(clap::Args)]
pub struct FormatArgs {
    /// The profile's format
    #[arg(short, long, default_value = "autofdo", ignore_case = true)]
    pub format: Format,

    /// Keep counts exact even where LLVM's 32-bit weights would overflow
    #[arg(long)]
    no_scale: bool,

    /// With autofdo: what addresses are counted from [default: file]
    #[arg(long, value_name = "BASE", ignore_case = true)]
    address_base: Option<AddressBase>,

    /// With gcov: the major version of the GCC that is to read it [default: the binary's own]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(5..))]
    gcc_version: Option<u32>,

    /// With llvm: mark functions that never ran as cold; only for traces of a whole workload
    #[arg(long)]
    mark_cold: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Ranges and branches as text, for create_llvm_prof and create_gcov
    Autofdo,
    /// For -fprofile-sample-use in clang and -Zprofile-sample-use in rustc
    Llvm,
    /// The same as text
    LlvmText,
    /// For -fauto-profile in GCC
    Gcov,
    /// Pre-aggregated branches, for perf2bolt --pa
    Bolt,
    /// Hot functions in call order, for lld's --symbol-ordering-file
    SymbolOrder,
    /// Exact counts of all binaries in one file, to keep, merge and convert later
    Counts,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum AddressBase {
    /// The start of the file, as current simpleperf and AutoFDO tools do
    File,
    /// The first loaded segment, as create_llvm_prof and create_gcov 0.19 do
    Segment,
}

impl Format {
    pub fn extension(self) -> &'static str {
        match self {
            Self::Autofdo => "txt",
            Self::Llvm => "prof",
            Self::LlvmText => "prof.txt",
            Self::Gcov => "afdo",
            Self::Bolt => "bolt.txt",
            Self::SymbolOrder => "order.txt",
            Self::Counts => "counts",
        }
    }

    pub fn is_text(self) -> bool {
        self.extension().ends_with("txt")
    }
}

impl FormatArgs {
    /// Ends with a usage error if an option is for another format.
    pub fn refuse_unused(&self) {
        for (is_given, format, message) in [
            (
                self.address_base.is_some(),
                Format::Autofdo,
                "--address-base needs --format autofdo\n",
            ),
            (self.gcc_version.is_some(), Format::Gcov, "--gcc-version needs --format gcov\n"),
            (self.mark_cold, Format::Llvm, "--mark-cold needs --format llvm\n"),
        ] {
            if is_given && self.format != format {
                clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, message).exit();
            }
        }
    }
}

pub enum Failure {
    /// This binary cannot have a profile in this format, though others may.
    Unfit(String),
    Output(anyhow::Error),
}

impl From<Unfit> for Failure {
    fn from(unfit: Unfit) -> Self {
        Self::Unfit(unfit.to_string())
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Output(error)
    }
}

pub struct Writer<'a> {
    pub args: &'a FormatArgs,
    pub sum: &'a Sum,
    pub loader: &'a dyn Loader,
    pub outputs: Outputs<'a>,
}

impl Writer<'_> {
    /// A counts file holds all the binaries, whichever `profile` is.
    pub fn write(&mut self, profile: &Profile, path: &Path) -> Result<(), Failure> {
        let format = self.args.format;
        if format == Format::Counts {
            let Sum { counts, account, .. } = self.sum;
            return Ok(self
                .outputs
                .write(path, |out| counts_file::write(counts, &account.history, out))?);
        }
        if format == Format::Autofdo {
            return self.write_autofdo(profile, path);
        }
        let image = self.image(profile, path)?;
        let symbols = Symbols::new(&image, self.loader);
        refuse_input(path, &Vec::from_iter(symbols.debug_path().map(Into::into)))?;
        let execution = Execution::new(profile, &symbols);
        if format == Format::Bolt {
            let bolt = BoltProfile::new(&execution)?;
            return Ok(self.outputs.write(path, |out| bolt.write(out))?);
        }
        if format == Format::SymbolOrder {
            let order = SymbolOrder::new(&execution)?;
            return Ok(self.outputs.write(path, |out| order.write(out))?);
        }
        let mut lines = match format {
            Format::Gcov => LineProfile::for_gcc(&execution, self.args.gcc_version)?,
            _ => LineProfile::for_llvm(&execution)?,
        };
        refuse_input(path, &lines.files)?;
        report(profile, &lines, &symbols);
        if format != Format::Gcov {
            lines.scale(self.scale(profile, lines.peak()));
        }
        if self.args.mark_cold {
            lines.mark_cold(&execution);
        }
        Ok(self.outputs.write(path, |out| match format {
            Format::Gcov => gcov::write(&lines, out),
            Format::LlvmText => llvm::write_text(&lines, out),
            _ => llvm::write(&lines, out),
        })?)
    }

    fn write_autofdo(&mut self, profile: &Profile, path: &Path) -> Result<(), Failure> {
        /// Converters multiply the counts of an unrolled loop by its factor. Below this peak, a
        /// factor of 64 still fits in 32 bits, and the debug information is not worth reading.
        const SAFE_PEAK: u64 = 1 << 26;
        let mut peak = if profile.weight > SAFE_PEAK { profile.peak() } else { 0 };
        if peak > SAFE_PEAK
            && !self.args.no_scale
            && let Ok(image) = self.image(profile, path)
        {
            let symbols = Symbols::new(&image, self.loader);
            if symbols.compiler().is_llvm() {
                let lines = LineProfile::for_llvm(&Execution::new(profile, &symbols));
                peak = peak.max(lines.map_or(0, |lines| lines.peak()));
            }
        }
        let from_segment = self.args.address_base == Some(AddressBase::Segment);
        let image = from_segment.then(|| self.image(profile, path)).transpose()?;
        let style =
            autofdo::Style { from_first_segment: image.as_ref(), scale: self.scale(profile, peak) };
        Ok(self.outputs.write(path, |out| autofdo::write_styled(profile, style, out))?)
    }

    fn image(&self, profile: &Profile, output: &Path) -> Result<Image, Failure> {
        let (path, id) = (self.sum.found.get(&profile.identity), profile.identity.build_id());
        let image = Image::find(self.loader, path.unwrap_or(&profile.path), id).map_err(|missing| {
            let id = id.map(|id| format!(" with build id {id}")).unwrap_or_default();
            let missing = missing.to_string();
            Failure::Unfit(format!(
                "this format needs the ELF file{id} ({}); pass --symdir with a folder that holds it",
                OneLine(missing.as_ref())
            ))
        })?;
        if id.is_none() && path.is_none() {
            let (recorded, used) = (OneLine(&profile.path), OneLine(&image.path));
            match self.sum.account.history.checksums.get(&profile.path) {
                Some(&checksum) if checksum == History::checksum(&image) => {}
                Some(_) => {
                    return Err(Failure::Unfit(format!(
                        "{used} is not the build that was counted; pass --symdir with a folder that holds that build"
                    )));
                }
                None => say(format_args!(
                    "Note: {recorded} has no build id, so {used} was used unchecked"
                )),
            }
        }
        refuse_input(output, std::slice::from_ref(&image.path))?;
        Ok(image)
    }

    fn scale(&self, profile: &Profile, peak: u64) -> Scale {
        let scale = if self.args.no_scale { Scale::NONE } else { Scale::for_peak(peak) };
        if scale != Scale::NONE {
            say(format_args!(
                "Note: the counts of {} are divided by {} to fit LLVM's 32-bit weights; --no-scale keeps them exact",
                OneLine(&profile.path),
                HumanCount(scale.divisor())
            ));
        }
        scale
    }
}

fn report(profile: &Profile, lines: &LineProfile, symbols: &Symbols<'_>) {
    /// More problems than this are only counted.
    const LISTED: usize = 3;
    let reader = match lines.dialect {
        Dialect::Gcc(gcc) => {
            format!(" for GCC {gcc} (format version {})", gcov::version(lines.dialect))
        }
        _ => String::new(),
    };
    say(format_args!(
        "Profile of {}{reader}: {} functions; {} of the counts found no line",
        OneLine(&profile.path),
        HumanCount(lines.functions.len() as u64),
        share(lines.unplaced, lines.executed)
    ));
    lines.problems.iter().take(LISTED).for_each(|problem| say(format_args!("Note: {problem}")));
    if lines.problems.len() > LISTED {
        say(format_args!("Note: and {} more such problems", lines.problems.len() - LISTED));
    }
    let (compiler, is_for_gcc) = (symbols.compiler(), matches!(lines.dialect, Dialect::Gcc(_)));
    if lines.problems.is_empty()
        && (lines.unplaced > lines.executed / 2 || compiler.is_llvm() && !lines.has_discriminators)
    {
        let flags = compiler.profiling_flags();
        say(format_args!("Note: for a better profile, build all of it with {flags}"));
    }
    if is_for_gcc && compiler.is_llvm() {
        say("Note: LLVM built this binary; clang and rustc read --format llvm");
    }
}
