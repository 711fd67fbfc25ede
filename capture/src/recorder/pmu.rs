//! A PMU's folder in sysfs.

use std::path::{Path, PathBuf};

use super::Error;
use super::error::unsupported;
use super::machine::{names_in, parse_hex, read_text};
use crate::perf_data::Attr;

pub(super) const DEVICES: &str = "/sys/bus/event_source/devices";

pub(super) struct Pmu {
    pub name: &'static str,
    pub number: u32,
    folder: PathBuf,
}

/// Where a setting lies in the attributes.
struct Field {
    in_config2: bool,
    mask: u64,
}

impl Pmu {
    pub fn find(devices: &Path, name: &'static str) -> Option<Self> {
        let folder = devices.join(name);
        Some(Self { name, number: read_text(folder.join("type"))?.parse().ok()?, folder })
    }

    pub fn text(&self, file: &str) -> Option<String> {
        read_text(self.folder.join(file))
    }

    pub fn hex(&self, file: &str) -> Option<u64> {
        parse_hex(&self.text(file)?)
    }

    pub fn decimal(&self, file: &str) -> Option<u64> {
        self.text(file)?.parse().ok()
    }

    pub fn names_in(&self, folder: &str) -> Vec<String> {
        names_in(self.folder.join(folder))
    }

    fn field(&self, name: &str) -> Option<Field> {
        let format = self.text(&format!("format/{name}"))?;
        let (word, bits) = format.split_once(':')?;
        let (low, high) = bits.split_once('-').unwrap_or((bits, bits));
        let (low, high): (u32, u32) = (low.parse().ok()?, high.parse().ok()?);
        let mask = u64::MAX.checked_shr(63_u32.checked_sub(high)?)? & u64::MAX.checked_shl(low)?;
        (mask != 0 && matches!(word, "config" | "config2"))
            .then_some(Field { in_config2: word == "config2", mask })
    }

    /// The bits of a setting, or 0 if the PMU lacks it.
    pub fn mask(&self, name: &str) -> u64 {
        self.field(name).map_or(0, |field| field.mask)
    }

    pub fn is_set(&self, attr: &Attr, name: &str) -> bool {
        let word = |field: &Field| if field.in_config2 { attr.config2 } else { attr.config };
        self.field(name).is_some_and(|field| word(&field) & field.mask != 0)
    }

    pub fn set(&self, attr: &mut Attr, name: &str, value: u64) -> Result<(), Error> {
        let Field { in_config2, mask } = self.field(name).ok_or_else(|| {
            let mut known = self.names_in("format");
            known.retain(|name| self.field(name).is_some());
            unsupported!("{} has no setting `{name}`; it has {}", self.name, known.join(", "))
        })?;
        let (shift, largest) = (mask.trailing_zeros(), mask >> mask.trailing_zeros());
        if value > largest {
            return Err(unsupported!("the largest value of `{name}` is {largest}"));
        }
        let word = if in_config2 { &mut attr.config2 } else { &mut attr.config };
        *word = *word & !mask | value << shift;
        Ok(())
    }

    pub fn set_all(&self, attr: &mut Attr, settings: &[(String, u64)]) -> Result<(), Error> {
        settings.iter().try_for_each(|(name, value)| self.set(attr, name, *value))
    }
}

/// A PMU made of the given files, which lasts as long as the folder that comes with it.
#[cfg(test)]
pub(super) fn made_of(files: &[(&str, &str)]) -> (Pmu, tempfile::TempDir) {
    let devices = tempfile::tempdir().unwrap();
    for (file, text) in [("type", "8")].iter().chain(files) {
        let path = devices.path().join("unit").join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{text}\n")).unwrap();
    }
    (Pmu::find(devices.path(), "unit").unwrap(), devices)
}
