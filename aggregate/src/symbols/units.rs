//! Picks the units that hold wanted addresses, and finds the split ones' other halves.

use std::collections::BTreeSet;
use std::path::PathBuf;

use etmtrace_decode::DebugFile;
use gimli::{DebugInfoOffset, Dwarf, DwarfPackage, Unit, UnitHeader};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::files::{self, DebugSections, File, Reader};
use super::origins::Units;
use super::scan::{self, Wanted};
use super::{Function, Functions, Problem, Symbols};
use crate::text::path_from_bytes;

struct Search<'s, 'a> {
    symbols: &'s Symbols<'s>,
    units: &'s Units<'a>,
    packages: Vec<DwarfPackage<Reader<'a>>>,
    wanted: &'s Wanted<'s>,
}

pub(super) fn read(
    symbols: &Symbols<'_>,
    file: &File,
    sections: &DebugSections<'_>,
    wanted: &Wanted<'_>,
) -> Result<Functions, Problem> {
    let supplement = files::supplement(file, symbols.loader)?;
    let supplement_sections = supplement.as_ref().map(DebugSections::read).transpose()?;
    let mut dwarf = sections.dwarf()?;
    if let Some(sections) = &supplement_sections {
        dwarf.set_sup(sections.dwarf()?);
    }
    // Only split DWARF needs the table of addresses, apart from DWARF 5 out of LLVM.
    let may_be_split = !gimli::Section::reader(&dwarf.debug_addr).is_empty();
    let package_files = match may_be_split {
        true => files::packages([&symbols.image.path, &file.path], symbols.loader),
        false => Vec::new(),
    };
    let package_sections: Vec<_> =
        package_files.iter().flat_map(DebugSections::read_split).collect();
    let packages = package_sections.iter().flat_map(DebugSections::package).collect();
    let units = Units::new(&dwarf)?;
    let search = Search { symbols, units: &units, packages, wanted };

    let indexed = indexed_units(&dwarf, wanted).unwrap_or_default();
    let is_ruled_out = |header: &UnitHeader<Reader<'_>>| {
        header.debug_info_offset().and_then(|offset| indexed.get(&offset)) == Some(&false)
    };
    let headers = units.headers.par_iter().with_max_len(1).filter(|header| !is_ruled_out(header));
    let outcomes: Vec<_> = headers.map(|&header| search.unit(header)).collect();

    let (mut functions, mut problems) = (Vec::new(), BTreeSet::new());
    let mut read: Vec<PathBuf> =
        supplement.iter().chain(&package_files).map(|file| file.path.clone()).collect();
    for outcome in outcomes {
        match outcome {
            Ok((found, file)) => {
                functions.extend(found);
                read.extend(file);
            }
            Err(problem) => _ = problems.insert(problem),
        }
    }
    Ok(Functions::new(functions, problems, read))
}

/// Whether each unit in `.debug_aranges` is wanted. clang leaves its units out of that index.
fn indexed_units(
    dwarf: &Dwarf<Reader<'_>>,
    wanted: &Wanted<'_>,
) -> gimli::Result<FxHashMap<DebugInfoOffset, bool>> {
    let (mut indexed, mut headers) = (FxHashMap::default(), dwarf.debug_aranges.headers());
    while let Some(header) = headers.next()? {
        let mut entries = header.entries();
        while let Some(entry) = entries.next()? {
            *indexed.entry(header.debug_info_offset()).or_default() |=
                wanted.touches(entry.range());
        }
    }
    Ok(indexed)
}

impl<'a> Search<'_, 'a> {
    /// The unit's wanted functions, and the `.dwo` that they came from.
    fn unit(
        &self,
        header: UnitHeader<Reader<'a>>,
    ) -> Result<(Vec<Function>, Option<PathBuf>), Problem> {
        let dwarf = self.units.dwarf;
        let unit = dwarf.unit(header)?;
        let ranges = dwarf.unit_ranges(&unit)?.collect::<gimli::Result<Vec<_>>>()?;
        if !ranges.into_iter().any(|range| self.wanted.touches(range)) {
            return Ok(Default::default());
        }
        let Some(id) = unit.dwo_id else {
            let lines = unit.line_program.clone();
            return Ok((
                scan::functions(self.units, unit.unit_ref(dwarf), lines, self.wanted)?,
                None,
            ));
        };
        for package in &self.packages {
            if let Some(split) = package.find_cu(id, dwarf)?
                && let Some(functions) = self.split_unit(&split, &unit)?
            {
                return Ok((functions, None));
            }
        }
        let name = unit.dwo_name()?.map(|name| dwarf.attr_string(&unit, name)).transpose()?;
        let path =
            |part: Option<Reader<'_>>| path_from_bytes(part.map_or(&[], |part| part.slice()));
        let name = path(unit.comp_dir).join(path(name));
        let wanted =
            DebugFile { owner: &self.symbols.image.path, name: Some(&name), build_id: None };
        let mut outcome = Err(Problem::MissingFile(name.clone()));
        self.symbols.loader.find_debug(&wanted, &mut |path, bytes| {
            let file = File { path: path.to_owned(), bytes };
            if let Some(found) = self.split_file(&file, &unit).transpose() {
                outcome = found.map(|functions| (functions, Some(file.path)));
            }
            outcome.is_ok()
        });
        outcome
    }

    fn split_file(
        &self,
        file: &File,
        skeleton: &Unit<Reader<'a>>,
    ) -> Result<Option<Vec<Function>>, Problem> {
        let sections = DebugSections::read_split(file)?;
        let mut split = sections.dwarf()?;
        split.make_dwo(self.units.dwarf);
        self.split_unit(&split, skeleton)
    }

    /// `None` if `split` is from another build than `skeleton`.
    fn split_unit(
        &self,
        split: &Dwarf<Reader<'_>>,
        skeleton: &Unit<Reader<'a>>,
    ) -> Result<Option<Vec<Function>>, Problem> {
        let units = Units::new(split)?;
        for &header in &units.headers {
            let mut unit = split.unit(header)?;
            if unit.dwo_id == skeleton.dwo_id {
                unit.copy_relocated_attributes(skeleton);
                let lines = skeleton.line_program.clone();
                return Ok(Some(scan::functions(
                    &units,
                    unit.unit_ref(split),
                    lines,
                    self.wanted,
                )?));
            }
        }
        Ok(None)
    }
}
