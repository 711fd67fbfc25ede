//! From addresses to functions, inline frames and lines.
//!
//! [`Symbols::functions`] takes all the addresses of interest at once. It then reads only the
//! units that hold them, in parallel, and what it returns borrows nothing.

mod compiler;
mod files;
mod function;
mod origins;
mod scan;
mod table;
mod units;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

pub use compiler::Compiler;
use etmtrace_decode::{ElfAddress, Image, Loader};
use files::DebugSections;
pub use function::{Frame, Function, Functions, Position, Scope, Stretch};
use object::{Object, ObjectSection, SectionKind};
pub use table::{Symbol, SymbolTable};

/// A linkage name, as the bytes that the compiler wrote.
pub type Name = Arc<[u8]>;

/// The symbols and debug information of one binary, wherever they are kept.
pub struct Symbols<'a> {
    image: &'a Image,
    loader: &'a dyn Loader,
    /// The binary itself, or its separate debug file.
    debug_file: Option<files::File>,
    table: OnceLock<SymbolTable>,
}

/// Why some debug information could not be used.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[non_exhaustive]
pub enum Problem {
    /// A `.dwo` or supplementary file is nowhere to be found, or is from another build.
    #[error("{} is missing or from another build; pass --symdir with a folder that holds it", crate::OneLine(.0))]
    MissingFile(PathBuf),
    /// The DWARF cannot be parsed.
    #[error("the debug information is damaged ({0}); copy or build the binary again")]
    Damaged(String),
}

impl From<gimli::Error> for Problem {
    fn from(error: gimli::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

impl<'a> Symbols<'a> {
    /// Finds the debug file of `image`, but parses nothing yet.
    pub fn new(image: &'a Image, loader: &'a dyn Loader) -> Self {
        Self { image, loader, debug_file: files::debug_file(image, loader), table: OnceLock::new() }
    }

    /// The binary.
    pub fn image(&self) -> &'a Image {
        self.image
    }

    /// The file that has the binary's DWARF, if any has.
    pub fn debug_path(&self) -> Option<&Path> {
        self.debug_file.as_ref().map(|file| file.path.as_path())
    }

    /// The function symbols.
    pub fn table(&self) -> &SymbolTable {
        let debug_file = self.debug_file.as_ref().map(|file| &*file.bytes);
        self.table.get_or_init(|| SymbolTable::read(&self.image.bytes, debug_file))
    }

    /// The compiler that most likely built the binary, going by its `.comment` section.
    pub fn compiler(&self) -> Compiler {
        let file = object::File::parse(&*self.image.bytes).ok();
        let comments = file.and_then(|file| file.section_by_name(".comment")?.data().ok());
        // Every compiler's output is linked with start files from GCC, which therefore ranks last.
        let compilers = comments.unwrap_or_default().split(|&byte| byte == 0).map(Compiler::named);
        compilers.max().unwrap_or_default()
    }

    /// Whether the binary has the section `name`.
    pub fn has_section(&self, name: &str) -> bool {
        object::File::parse(&*self.image.bytes)
            .is_ok_and(|file| file.section_by_name(name).is_some())
    }

    /// The functions that hold any of `addresses`, which must be sorted.
    pub fn functions(&self, addresses: &[ElfAddress]) -> Functions {
        let Some(file) = &self.debug_file else { return Functions::default() };
        let code = object::File::parse(&*self.image.bytes).into_iter().flat_map(|file| {
            let sections = file.sections().filter(|section| section.kind() == SectionKind::Text);
            sections.map(|s| s.address()..s.address().saturating_add(s.size())).collect::<Vec<_>>()
        });
        let wanted = scan::Wanted { addresses, code: code.collect() };
        DebugSections::read(file)
            .and_then(|sections| units::read(self, file, &sections, &wanted))
            .unwrap_or_else(|problem| Functions::new(Vec::new(), [problem].into(), Vec::new()))
    }
}
