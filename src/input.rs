//! Finds out what each input is, by its content, and opens it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use etmtrace_aggregate::counts_file;
use etmtrace_capture::FileBytes;
use etmtrace_capture::perf_data::{self, PerfData};
use etmtrace_decode::{
    Debuginfod, DiskLoader, FileOffset, Protocol, RawImage, Recording, RunAddress, parse_number,
};
use regex::bytes::Regex;

/// The options that say what to read, shared by every command that reads a recording.
#[derive(clap::Args)]
#[command(next_help_heading = "Input")]
pub struct InputArgs {
    /// Report only binaries whose recorded path contains a match
    #[arg(long, value_name = "REGEX")]
    pub binary_filter: Option<Regex>,

    /// Search this folder, to any depth, for binaries and debug files by build id (repeatable)
    #[arg(long, value_name = "DIR")]
    symdir: Vec<PathBuf>,

    /// Read the input as bare trace bytes of this protocol
    #[arg(long, value_name = "PROTOCOL", ignore_case = true)]
    raw: Option<RawProtocol>,

    /// With --raw: byte OFFSET of FILE (default 0) lay at ADDRESS (repeatable)
    #[arg(long, value_name = "FILE[:OFFSET:LENGTH]@ADDRESS", value_parser = ImageArg::parse, requires = "raw")]
    image: Vec<ImageArg>,
}

#[derive(Clone, Copy, ValueEnum)]
enum RawProtocol {
    Pt,
    Etm,
}

#[derive(Clone)]
struct ImageArg {
    path: PathBuf,
    part: Option<(u64, u64)>,
    address: u64,
}

impl ImageArg {
    fn parse(text: &str) -> Result<Self> {
        let number = |text: &str| {
            parse_number(text)
                .with_context(|| format!("`{text}` is not a decimal number; write hex as 0x{text}"))
        };
        let (file, address) =
            text.rsplit_once('@').context("the address is missing, as in prog@0x400000")?;
        let (path, part) = match file.rsplitn(3, ':').collect::<Vec<&str>>()[..] {
            [length, offset, path] if !Path::new(file).exists() => {
                (path, Some((number(offset)?, number(length)?)))
            }
            _ => (file, None),
        };
        Ok(Self { path: path.into(), part, address: number(address)? })
    }

    fn open(&self) -> Result<RawImage> {
        Ok(RawImage {
            path: self.path.clone(),
            bytes: FileBytes::open(&self.path)
                .with_context(|| format!("cannot read image {}", self.path.display()))?,
            offset: FileOffset(self.part.map_or(0, |(offset, _)| offset)),
            length: self.part.map(|(_, length)| length),
            address: RunAddress(self.address),
        })
    }
}

/// An opened input.
pub struct Input {
    pub recording: Recording,
    /// The files that were read for it.
    pub files: Vec<PathBuf>,
}

/// What a path turned out to be.
pub enum Opened {
    Recording(Box<Input>),
    Counts(FileBytes),
}

impl InputArgs {
    pub fn loader(&self) -> Result<DiskLoader> {
        for folder in &self.symdir {
            fs::metadata(folder)
                .with_context(|| format!("cannot read --symdir {}", folder.display()))?;
        }
        Ok(disk_loader(self.symdir.clone()))
    }

    pub fn is_bare(&self) -> bool {
        self.raw.is_some()
    }

    pub fn selects(&self, path: &Path) -> bool {
        self.binary_filter
            .as_ref()
            .is_none_or(|filter| filter.is_match(path.as_os_str().as_encoded_bytes()))
    }

    /// Replaces each folder of recordings by the recordings in it.
    pub fn expand(&self, paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let mut recordings = Vec::new();
        for path in paths {
            if !path.is_dir() || is_snapshot(path) {
                recordings.push(path.clone());
                continue;
            }
            let entries = fs::read_dir(path)
                .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
            let mut found: Vec<PathBuf> =
                entries.with_context(|| format!("cannot read {}", path.display()))?;
            let is_recording =
                |entry: &PathBuf| entry.is_file() && (self.raw.is_some() || may_be_input(entry));
            found.retain(|entry| is_snapshot(entry) || is_recording(entry));
            ensure!(
                !found.is_empty(),
                "{} holds no perf.data file, no counts file and no snapshot.ini",
                path.display()
            );
            found.sort();
            recordings.extend(found);
        }
        Ok(recordings)
    }

    pub fn open(&self, path: &Path) -> Result<Input> {
        match self.open_any(path)? {
            Opened::Recording(input) => Ok(*input),
            Opened::Counts(_) => bail!("{}: {HOLDS_NO_TRACE}", path.display()),
        }
    }

    pub fn open_any(&self, path: &Path) -> Result<Opened> {
        self.open_unnamed(path).with_context(|| path.display().to_string())
    }

    fn open_unnamed(&self, path: &Path) -> Result<Opened> {
        let mut files = vec![path.to_owned()];
        let recording = match self.raw {
            Some(protocol) => {
                let protocol = match protocol {
                    RawProtocol::Pt => Protocol::IntelPt,
                    RawProtocol::Etm => Protocol::Etm,
                };
                files.extend(self.image.iter().map(|image| image.path.clone()));
                let images =
                    self.image.iter().map(ImageArg::open).collect::<Result<Vec<RawImage>>>()?;
                Recording::from_raw(protocol, &read(path)?, &images)?
            }
            None if is_snapshot(path) => {
                let opened = std::cell::RefCell::new(&mut files);
                Recording::from_snapshot(&|name| {
                    opened.borrow_mut().push(path.join(name));
                    FileBytes::open(&path.join(name))
                })?
            }
            None => match read(path)? {
                bytes if bytes.starts_with(counts_file::MAGIC) => return Ok(Opened::Counts(bytes)),
                bytes => Recording::from_perf_data(&perf_data_of(bytes)?)?,
            },
        };
        Ok(Opened::Recording(Box::new(Input { recording, files })))
    }
}

const HOLDS_NO_TRACE: &str = "a counts file holds no trace; read it with `etmtrace decode`";

pub fn disk_loader(symdirs: Vec<PathBuf>) -> DiskLoader {
    let report = |problem: &str| crate::say(format_args!("Note: {problem}"));
    DiskLoader::new(symdirs).with_debuginfod(Debuginfod::from_environment(report))
}

pub fn is_snapshot(path: &Path) -> bool {
    path.join("snapshot.ini").is_file()
}

/// An unreadable file counts, so that opening it gives the reason.
fn may_be_input(path: &Path) -> bool {
    let mut magic = Vec::new();
    let read = File::open(path).and_then(|file| file.take(8).read_to_end(&mut magic));
    read.is_err() || magic == perf_data::MAGIC || magic == counts_file::MAGIC
}

pub fn parse_perf_data(path: &Path) -> Result<PerfData> {
    perf_data_of(read(path)?)
}

fn perf_data_of(bytes: FileBytes) -> Result<PerfData> {
    ensure!(!bytes.starts_with(counts_file::MAGIC), HOLDS_NO_TRACE);
    ensure!(!bytes.is_empty(), "the input is empty; record it again");
    match PerfData::parse(bytes) {
        Err(perf_data::Error::NotPerfData) => {
            bail!(
                "not a perf.data file, a counts file or a snapshot folder; for bare trace bytes, pass --raw pt|etm and --image"
            )
        }
        other => Ok(other?),
    }
}

/// A pipe is spooled to a temporary file, since late trace can belong to the recording's start.
fn read(path: &Path) -> Result<FileBytes> {
    let mut source: Box<dyn Read> = match path {
        _ if path == Path::new("-") => Box::new(io::stdin().lock()),
        _ if is_pipe(&fs::metadata(path)?) => Box::new(File::open(path)?),
        _ => return Ok(FileBytes::open(path)?),
    };
    let mut spool = tempfile::tempfile().context("cannot make a temporary file; set TMPDIR")?;
    io::copy(&mut source, &mut spool)
        .context("cannot copy the pipe to a temporary file; set TMPDIR")?;
    Ok(FileBytes::map(&spool)?)
}

fn is_pipe(metadata: &fs::Metadata) -> bool {
    #[cfg(unix)]
    return std::os::unix::fs::FileTypeExt::is_fifo(&metadata.file_type());
    #[cfg(not(unix))]
    return !metadata.is_file() && !metadata.is_dir();
}
