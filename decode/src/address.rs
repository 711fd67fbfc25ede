//! The address spaces that must not be mixed up.

use std::fmt;

/// An address in the traced process or kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunAddress(pub u64);

/// An address as the linker assigned it, without load bias.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ElfAddress(pub u64);

/// A position in a binary's file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileOffset(pub u64);

macro_rules! address_methods {
    ($($name:ident),*) => {$(
        impl $name {
            /// The place `distance` bytes on. Traces hold any value, so the sum wraps.
            #[must_use]
            pub fn plus(self, distance: impl Into<i64>) -> Self {
                Self(self.0.wrapping_add_signed(distance.into()))
            }
        }

        impl fmt::LowerHex for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

address_methods!(RunAddress, ElfAddress, FileOffset);

/// Reads an address or a size, in decimal or after `0x` in hex.
pub fn parse_number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => text.parse().ok(),
    }
}

/// A binary's index in [`Recording::binaries`](crate::Recording::binaries).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BinaryId(pub u32);

impl BinaryId {
    /// The index as a `usize`.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A place in a binary, the same in every process that maps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Location {
    /// The binary.
    pub binary: BinaryId,
    /// The place in its file.
    pub offset: FileOffset,
}

impl Location {
    pub(crate) fn plus(self, distance: impl Into<i64>) -> Self {
        Self { offset: self.offset.plus(distance), ..self }
    }
}
