use std::fmt;

use object::Object;

/// A GNU build id as recordings keep it: the first 20 bytes, padded with zeros.
///
/// simpleperf and older perf do not store the length, so ids are only comparable in this form.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BuildId([u8; 20]);

impl BuildId {
    /// Returns `None` for an empty or all-zero id, which recorders write when they have none.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let mut padded = [0; 20];
        let length = bytes.len().min(padded.len());
        padded[..length].copy_from_slice(&bytes[..length]);
        (padded != [0; 20]).then_some(Self(padded))
    }

    /// The build id of an ELF file, if it is one and has one.
    pub fn of_elf(bytes: &[u8]) -> Option<Self> {
        Self::new(object::File::parse(bytes).ok()?.build_id().ok()??)
    }

    /// All 20 bytes.
    pub fn padded(&self) -> &[u8; 20] {
        &self.0
    }

    /// The id without its padding. Linkers write 8, 16 or 20 bytes.
    pub fn bytes(&self) -> &[u8] {
        let is_padding = |length: &usize| self.0[*length..].iter().all(|&byte| byte == 0);
        &self.0[..[8, 16].into_iter().find(is_padding).unwrap_or(20)]
    }
}

impl fmt::Display for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_ids_equal_their_padded_form() {
        let md5 = [0xab; 16];
        let padded = [&md5[..], &[0; 4]].concat();
        assert_eq!(BuildId::new(&md5), BuildId::new(&padded));
        assert_eq!(BuildId::new(&padded).unwrap().to_string(), "ab".repeat(16));
        assert_eq!(BuildId::new(&[0; 20]), None);
    }
}
