//! Finds the files that hold a binary's DWARF, and unpacks their sections.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use etmtrace_capture::{BuildId, FileBytes};
use etmtrace_decode::{DebugFile, Image, Loader};
use gimli::{Dwarf, DwarfPackage, EndianSlice, RunTimeEndian, SectionId};
use object::{Object, ObjectSection};
use rayon::prelude::*;

use super::Problem;
use crate::text::path_from_bytes;

pub(super) type Reader<'a> = EndianSlice<'a, RunTimeEndian>;

pub(super) struct File {
    pub path: PathBuf,
    pub bytes: FileBytes,
}

/// The first file that `loader` offers and `is_right` takes.
pub(super) fn find(
    loader: &dyn Loader,
    wanted: &DebugFile<'_>,
    is_right: impl Fn(&File) -> bool,
) -> Option<File> {
    let mut found = None;
    loader.find_debug(wanted, &mut |path, bytes| {
        found = Some(File { path: path.to_owned(), bytes }).filter(&is_right);
        found.is_some()
    });
    found
}

fn has_dwarf(bytes: &[u8]) -> bool {
    object::File::parse(bytes).is_ok_and(|file| {
        let mut sections = [".debug_info", ".zdebug_info"].into_iter();
        sections.any(|name| file.section_by_name(name).is_some_and(|s| s.file_range().is_some()))
    })
}

/// The binary itself if it has DWARF, else the file that its build id or its debug link leads to.
pub(super) fn debug_file(image: &Image, loader: &dyn Loader) -> Option<File> {
    if has_dwarf(&image.bytes) {
        return Some(File { path: image.path.clone(), bytes: image.bytes.clone() });
    }
    let link = object::File::parse(&*image.bytes).ok()?.gnu_debuglink().ok().flatten();
    let name = link.map(|(name, _)| path_from_bytes(name));
    let wanted = DebugFile { owner: &image.path, name: name.as_deref(), build_id: image.build_id };
    find(loader, &wanted, |file| {
        has_dwarf(&file.bytes)
            && match image.build_id {
                Some(id) => BuildId::of_elf(&file.bytes) == Some(id),
                None => link.is_some_and(|(_, checksum)| crc32fast::hash(&file.bytes) == checksum),
            }
    })
}

/// The file into which dwz moved what `owner` shares with other binaries.
pub(super) fn supplement(owner: &File, loader: &dyn Loader) -> Result<Option<File>, Problem> {
    let file = object::File::parse(&*owner.bytes).ok();
    let Some((name, id)) = file.and_then(|file| file.gnu_debugaltlink().ok()?) else {
        return Ok(None);
    };
    let (name, id) = (path_from_bytes(name), BuildId::new(id));
    let wanted = DebugFile { owner: &owner.path, name: Some(&name), build_id: id };
    let found = find(loader, &wanted, |file| BuildId::of_elf(&file.bytes) == id);
    found.map(Some).ok_or(Problem::MissingFile(name))
}

/// The `.dwp` files named after any of `owners`. Their units are checked as they are used.
pub(super) fn packages(owners: [&Path; 2], loader: &dyn Loader) -> Vec<File> {
    let mut packages = Vec::new();
    for owner in &owners[..if owners[0] == owners[1] { 1 } else { 2 }] {
        let name = owner.file_name().map(|name| Path::new(name).with_added_extension("dwp"));
        let wanted = DebugFile { owner, name: name.as_deref(), build_id: None };
        loader.find_debug(&wanted, &mut |path, bytes| {
            if packages.iter().all(|known: &File| known.path != path) {
                packages.push(File { path: path.to_owned(), bytes });
            }
            false
        });
    }
    packages
}

/// The sections of one file that lead from addresses to lines.
pub(super) struct DebugSections<'a> {
    endian: RunTimeEndian,
    sections: Vec<(SectionId, Cow<'a, [u8]>)>,
}

impl<'a> DebugSections<'a> {
    pub fn read(file: &'a File) -> Result<Self, Problem> {
        Self::read_named(file, |id| Some(id.name()))
    }

    /// The sections of a `.dwo` or `.dwp`.
    pub fn read_split(file: &'a File) -> Result<Self, Problem> {
        Self::read_named(file, SectionId::dwo_name)
    }

    fn read_named(
        file: &'a File,
        name: fn(SectionId) -> Option<&'static str>,
    ) -> Result<Self, Problem> {
        use SectionId::*;
        let damaged = |error: object::Error| Problem::Damaged(error.to_string());
        let elf = object::File::parse(&*file.bytes).map_err(damaged)?;
        let needed = [
            DebugInfo,
            DebugAbbrev,
            DebugAddr,
            DebugAranges,
            DebugCuIndex,
            DebugLine,
            DebugLineStr,
            DebugRanges,
            DebugRngLists,
            DebugStr,
            DebugStrOffsets,
        ];
        // A package's index gives each unit a share of these as well.
        let indexed = [DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro];
        let is_package = elf.section_by_name(DebugCuIndex.name()).is_some();
        let stored = needed.into_iter().chain(indexed.into_iter().filter(|_| is_package));
        let stored = stored.filter_map(|id| {
            let gnu_style = || elf.section_by_name(&name(id)?.replacen('.', ".z", 1));
            Some((id, elf.section_by_name(name(id)?).or_else(gnu_style)?.compressed_data()))
        });
        let unpacked = stored.collect::<Vec<_>>().into_par_iter();
        let sections = unpacked.map(|(id, data)| Ok((id, data?.decompress()?)));
        let endian =
            if elf.is_little_endian() { RunTimeEndian::Little } else { RunTimeEndian::Big };
        Ok(Self { endian, sections: sections.collect::<Result<_, _>>().map_err(damaged)? })
    }

    fn get(&self, id: SectionId) -> gimli::Result<Reader<'_>> {
        let section = self.sections.iter().find(|(other, _)| *other == id);
        Ok(EndianSlice::new(section.map_or(&[], |(_, bytes)| bytes), self.endian))
    }

    pub fn dwarf(&self) -> gimli::Result<Dwarf<Reader<'_>>> {
        Dwarf::load(|id| self.get(id))
    }

    pub fn package(&self) -> gimli::Result<DwarfPackage<Reader<'_>>> {
        DwarfPackage::load(|id| self.get(id), EndianSlice::new(&[], self.endian))
    }
}
