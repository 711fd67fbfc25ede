//! The binaries that a recording names, and their code.

mod debuginfod;
mod disk;
mod elf;

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use debuginfod::Debuginfod;
pub use disk::DiskLoader;
use etmtrace_capture::{BuildId, FileBytes};

use crate::isa::{Exit, Isa};
use crate::{BinaryId, BranchKind, ElfAddress, FileOffset, Protocol, Recording};

/// A file that the recording says was mapped.
#[derive(Clone)]
pub struct Binary {
    /// Its path on the recording machine, or a name such as `[vdso]`.
    pub path: PathBuf,
    /// Its build id, if the recording has one.
    pub build_id: Option<BuildId>,
    pub(crate) origin: Origin,
}

impl Binary {
    /// Whether a file found for it cannot be checked, because no build id was recorded.
    pub fn is_unverifiable(&self) -> bool {
        matches!(self.origin, Origin::Elf) && self.build_id.is_none()
    }
}

#[derive(Clone)]
pub(crate) enum Origin {
    /// An ELF file, for the loader to find.
    Elf,
    /// The kernel or one of its modules.
    Kernel,
    /// An ELF file that came with the recording.
    Embedded(FileBytes),
    /// Memory with no file behind it.
    Anonymous,
    /// A file that came with the trace and its parts that were in memory, or why it is unreadable.
    Dump(Result<(FileBytes, Vec<Range<u64>>), String>),
}

/// Finds the files that might be a binary. The decoder checks each one.
pub trait Loader: Sync {
    /// Offers files to `accept`, the likeliest first, until it returns true.
    fn find(&self, binary: &Binary, accept: &mut dyn FnMut(&Path, FileBytes) -> bool);

    /// The same for a file of debug information.
    fn find_debug(&self, _: &DebugFile<'_>, _accept: &mut dyn FnMut(&Path, FileBytes) -> bool) {}
}

/// What is known of a file of debug information: a separate debug file, a `.dwo` or a `.dwp`.
#[derive(Clone, Copy, Debug)]
pub struct DebugFile<'a> {
    /// The file that refers to it.
    pub owner: &'a Path,
    /// The path by which it does so.
    pub name: Option<&'a Path>,
    /// Its build id.
    pub build_id: Option<BuildId>,
}

/// A binary's file.
pub struct Image {
    /// Where the file was found.
    pub path: PathBuf,
    /// The file's own build id.
    pub build_id: Option<BuildId>,
    /// The whole file.
    pub bytes: FileBytes,
    /// The link-time address of the file's first loaded segment, code or not.
    pub base: ElfAddress,
    segments: Vec<Segment>,
    isa: Option<Isa>,
    /// Whether this is surely the code that ran, so that trace which contradicts it is damaged.
    pub(crate) trusted: bool,
    /// Where an exec starts, if this is a static program or a dynamic linker.
    pub(crate) start: Option<FileOffset>,
}

/// A part of a file that holds code.
#[derive(Clone, Debug)]
struct Segment {
    offsets: Range<u64>,
    address: ElfAddress,
}

/// One instruction of an [`Image`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    /// In bytes.
    pub length: u8,
    /// How it branches, if it does.
    pub branch: Option<BranchKind>,
}

impl Image {
    /// Finds the ELF file that was recorded at `path`, when only its counts are at hand.
    pub fn find(
        loader: &dyn Loader,
        path: &Path,
        build_id: Option<BuildId>,
    ) -> Result<Self, Missing> {
        find_elf(loader, &Binary { path: path.to_owned(), build_id, origin: Origin::Elf }, None)
    }

    /// Reads an ELF executable or shared library, or says what else the file is.
    pub fn parse(path: &Path, bytes: FileBytes) -> Result<Self, String> {
        elf::image(path, bytes, None, None)
    }

    /// The instruction at `offset`. `is_thumb` tells the two instruction sets of 32-bit Arm apart.
    pub fn instruction(&self, offset: FileOffset, is_thumb: bool) -> Option<Instruction> {
        let isa = match self.isa? {
            Isa::A32 { waits } if is_thumb => Isa::T32 { waits },
            isa => isa,
        };
        let read = isa.read_straight(self.code(offset)?, offset.0, 1)?;
        let branch = match read.exit {
            Exit::Direct { kind, .. } | Exit::Indirect { kind, .. } => Some(kind),
            _ => None,
        };
        Some(Instruction { length: read.last_length, branch })
    }

    fn segment(&self, offset: FileOffset) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.offsets.contains(&offset.0))
    }

    /// The code from `offset` to the end of its segment.
    pub(crate) fn code(&self, offset: FileOffset) -> Option<&[u8]> {
        self.bytes.get(offset.0 as usize..self.segment(offset)?.offsets.end as usize)
    }

    /// Each part of the file that holds code, without the ELF header, which stripping changes.
    pub fn all_code(&self) -> impl Iterator<Item = &[u8]> {
        const HEADER: u64 = 64;
        self.segments
            .iter()
            .filter_map(|part| self.code(FileOffset(part.offsets.start.max(HEADER))))
    }

    /// The link-time address of the code at `offset`.
    pub fn address(&self, offset: FileOffset) -> Option<ElfAddress> {
        let segment = self.segment(offset)?;
        Some(segment.address.plus((offset.0 - segment.offsets.start) as i64))
    }
}

/// Why a binary has no image.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Missing {
    /// The loader offered no file.
    NotFound,
    /// The likeliest file is not the one that ran.
    Rejected {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The code is generated at run time.
    Anonymous,
    /// The code is the kernel's.
    Kernel,
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotFound => f.write_str("not found"),
            Self::Rejected { path, reason } => write!(f, "{}: {reason}", path.display()),
            Self::Anonymous => f.write_str("generated code has no file"),
            Self::Kernel => f.write_str("kernel code is not supported"),
        }
    }
}

/// A recording's images. Each is loaded when the trace first enters it.
pub struct Images<'r> {
    recording: &'r Recording,
    loader: &'r dyn Loader,
    loaded: Vec<OnceLock<Result<Image, Missing>>>,
}

impl<'r> Images<'r> {
    /// Prepares to load the binaries of `recording` through `loader`.
    pub fn new(recording: &'r Recording, loader: &'r dyn Loader) -> Self {
        let loaded = recording.binaries().iter().map(|_| OnceLock::new()).collect();
        Self { recording, loader, loaded }
    }

    /// The recording that these images belong to.
    pub fn recording(&self) -> &'r Recording {
        self.recording
    }

    /// A binary's image.
    pub fn get(&self, id: BinaryId) -> Result<&Image, &Missing> {
        self.loaded[id.index()].get_or_init(|| self.load(self.recording.binary(id))).as_ref()
    }

    fn load(&self, binary: &Binary) -> Result<Image, Missing> {
        let path = binary.path.clone();
        match &binary.origin {
            Origin::Elf => find_elf(self.loader, binary, self.recording.protocol()),
            Origin::Embedded(bytes) => {
                elf::image(&path, bytes.clone(), binary.build_id, self.recording.protocol())
                    .map_err(|reason| Missing::Rejected { path, reason })
            }
            Origin::Kernel => Err(Missing::Kernel),
            Origin::Anonymous => Err(Missing::Anonymous),
            Origin::Dump(Err(reason)) => Err(Missing::Rejected { path, reason: reason.clone() }),
            Origin::Dump(Ok((bytes, parts))) => {
                let segment = |part: &Range<u64>| Segment {
                    offsets: part.clone(),
                    address: ElfAddress(part.start),
                };
                let (bytes, segments) = (bytes.clone(), parts.iter().map(segment).collect());
                let (build_id, base) = (binary.build_id, ElfAddress(0));
                Ok(Image {
                    path,
                    build_id,
                    bytes,
                    base,
                    segments,
                    isa: None,
                    trusted: false,
                    start: None,
                })
            }
        }
    }
}

fn find_elf(
    loader: &dyn Loader,
    binary: &Binary,
    protocol: Option<Protocol>,
) -> Result<Image, Missing> {
    let mut outcome = Err(Missing::NotFound);
    loader.find(binary, &mut |path, bytes| {
        match elf::image(path, bytes, binary.build_id, protocol) {
            Ok(image) => outcome = Ok(image),
            Err(reason) if matches!(outcome, Err(Missing::NotFound)) => {
                outcome = Err(Missing::Rejected { path: path.to_owned(), reason });
            }
            Err(_) => {}
        }
        outcome.is_ok()
    });
    outcome
}
