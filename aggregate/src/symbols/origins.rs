//! Follows references between DWARF entries to a function's name and declaration.

use std::sync::OnceLock;

use gimli::{AttributeValue, DebugInfoOffset, Dwarf, Unit, UnitHeader, UnitOffset, UnitRef};

use super::files::Reader;
use super::{Compiler, Name};

/// A concrete copy refers to an abstract one, and that to a declaration. Link-time optimisation
/// adds a step or two, and only a damaged file has more.
const LONGEST_CHAIN: usize = 16;

/// The units of one file, each parsed when something first refers into it.
pub(super) struct Units<'a> {
    pub dwarf: &'a Dwarf<Reader<'a>>,
    pub headers: Vec<UnitHeader<Reader<'a>>>,
    parsed: Vec<OnceLock<Box<gimli::Result<Unit<Reader<'a>>>>>>,
    /// The units of the supplementary file.
    pub supplement: Option<Box<Units<'a>>>,
}

impl<'a> Units<'a> {
    pub fn new(dwarf: &'a Dwarf<Reader<'a>>) -> gimli::Result<Self> {
        let headers = dwarf.units().collect::<gimli::Result<Vec<_>>>()?;
        let parsed = headers.iter().map(|_| OnceLock::new()).collect();
        let supplement = dwarf.sup().map(Self::new).transpose()?.map(Box::new);
        Ok(Self { dwarf, headers, parsed, supplement })
    }

    fn entry(&self, offset: DebugInfoOffset) -> Option<Entry<'_, 'a>> {
        let after =
            self.headers.partition_point(|header| header.debug_info_offset() <= Some(offset));
        let header = self.headers[after.checked_sub(1)?];
        let unit = self.parsed[after - 1].get_or_init(|| Box::new(self.dwarf.unit(header)));
        let unit = (**unit).as_ref().ok()?.unit_ref(self.dwarf);
        Some(Entry { units: self, unit, offset: offset.to_unit_offset(&header)? })
    }
}

/// Where a DWARF entry is.
#[derive(Clone, Copy)]
pub(super) struct Entry<'u, 'a> {
    pub units: &'u Units<'a>,
    pub unit: UnitRef<'u, Reader<'a>>,
    pub offset: UnitOffset,
}

impl<'a> Entry<'_, 'a> {
    /// The entry that one of this one's attributes refers to.
    pub fn follow(self, reference: AttributeValue<Reader<'a>>) -> Option<Self> {
        match reference {
            AttributeValue::UnitRef(offset) => Some(Self { offset, ..self }),
            AttributeValue::DebugInfoRef(offset) => self.units.entry(offset),
            AttributeValue::DebugInfoRefSup(offset) => {
                self.units.supplement.as_ref()?.entry(offset)
            }
            _ => None,
        }
    }

    /// The function's name and the line that declares it.
    pub fn origin(self, compiler: Compiler) -> gimli::Result<(Name, u32)> {
        let (mut linkage_name, mut name, mut line) = (None, None, None);
        let (mut next, mut this) = (Some(self), None);
        for _ in 0..LONGEST_CHAIN {
            let Some(entry) = next.take() else { break };
            let mut raw = entry.unit.entries_raw(Some(entry.offset))?;
            for &spec in raw.read_abbreviation()?.map_or(&[][..], |kind| kind.attributes()) {
                let attribute = raw.read_attribute(spec)?;
                let string = || entry.unit.attr_string(attribute.value()).ok();
                match attribute.name() {
                    gimli::DW_AT_linkage_name | gimli::DW_AT_MIPS_linkage_name => {
                        linkage_name = linkage_name.or_else(string);
                    }
                    gimli::DW_AT_name => name = name.or_else(string),
                    gimli::DW_AT_decl_line => line = line.or(attribute.udata_value()),
                    gimli::DW_AT_object_pointer => this = entry.follow(attribute.value()),
                    gimli::DW_AT_abstract_origin | gimli::DW_AT_specification => {
                        next = entry.follow(attribute.value());
                    }
                    _ => {}
                }
            }
            next = next.filter(|_| linkage_name.is_none() || line.is_none());
        }
        let name = linkage_name.or(name).map_or(&[][..], |name| name.slice());
        // GCC counts a lambda's lines from where its closure type is declared, and says only that.
        let line = line.or_else(|| this.filter(|_| !compiler.is_llvm())?.class_line());
        Ok((name.into(), line.unwrap_or(0) as u32))
    }

    /// The line that declares the class which this `this` parameter points to.
    fn class_line(mut self) -> Option<u64> {
        for _ in 0..LONGEST_CHAIN {
            let entry = self.unit.entry(self.offset).ok()?;
            if matches!(entry.tag(), gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type) {
                return entry.attr(gimli::DW_AT_decl_line)?.udata_value();
            }
            self = self.follow(entry.attr_value(gimli::DW_AT_type)?)?;
        }
        None
    }
}
