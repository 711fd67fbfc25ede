//! How each compiler names functions and places in a profile.

use super::Place;
use crate::symbols::{Compiler, Name, Position, Scope};

/// The compiler that is to read a profile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    /// clang and rustc.
    #[default]
    Llvm,
    /// The same with `-enable-fs-discriminator`. [`Llvm`](Self::Llvm) becomes this by itself.
    FlowSensitiveLlvm,
    /// GCC, with its major version.
    Gcc(u32),
}

impl Dialect {
    /// A name without what optimisations appended to it.
    pub(super) fn name(self, name: &Name) -> Name {
        let plain = self.plain_name(name);
        if plain.len() == name.len() { name.clone() } else { plain.into() }
    }

    pub(super) fn plain_name(self, name: &[u8]) -> &[u8] {
        let mut dots = (1..name.len()).filter(|&index| name[index] == b'.');
        // Rust's names have dots of their own, and LLVM looks up `.__uniq.` names whole.
        let is_suffix = |&dot: &usize| {
            matches!(self, Self::Gcc(_))
                || [&b".llvm."[..], b".part."].iter().any(|suffix| name[dot..].starts_with(suffix))
        };
        &name[..dots.find(is_suffix).unwrap_or(name.len())]
    }

    /// The place of `position` in code from `compiler`, and how many rounds of the source's loop
    /// one run of that code stands for.
    pub(super) fn place(
        self,
        compiler: Compiler,
        scope: &Scope,
        position: Position,
    ) -> (Place, u64) {
        let raw = position.discriminator;
        let (discriminator, rounds) = match (self, compiler) {
            (Self::FlowSensitiveLlvm, _) => (raw, 1),
            (Self::Gcc(16..), Compiler::Gcc(16..)) => (raw & 0xff, raw >> 8 & 0x7f),
            (Self::Gcc(13..=15), Compiler::Gcc(13..=15)) => (raw & 0xffff, 1),
            // GCC 12 writes discriminators but looks lines up without them, and one compiler's
            // numbers mean nothing to another.
            (Self::Gcc(_), _) | (Self::Llvm, Compiler::Gcc(_)) => (0, 1),
            (Self::Llvm, _) => {
                let (base, rest) = llvm_component(raw);
                (base, llvm_component(rest).0)
            }
        };
        let line = position.line.wrapping_sub(scope.declared) as u16;
        (Place { line, discriminator }, rounds.max(1).into())
    }
}

/// LLVM packs the base discriminator, the duplication factor and a copy number in fields of 1, 7
/// or 14 bits. Gives the lowest field and the rest.
fn llvm_component(bits: u32) -> (u32, u32) {
    match (bits & 1, bits & 0x40) {
        (1, _) => (0, bits >> 1),
        (_, 0) => (bits >> 1 & 0x1f, bits >> 7),
        _ => (bits >> 1 & 0x1f | bits >> 2 & 0xfe0, bits >> 14),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn llvm_discriminators_give_a_base_and_a_factor() {
        let scope = Scope { name: [].into(), declared: 29, caller: None };
        for (raw, base, rounds) in
            [(0, 0, 1), (2050, 1, 8), (33, 0, 8), (0xc2, 33, 1), (0xc0 << 7 | 6, 3, 32)]
        {
            let position = Position { line: 0, discriminator: raw };
            let place = Place { line: 65507, discriminator: base };
            assert_eq!(Dialect::Llvm.place(Compiler::Clang, &scope, position), (place, rounds));
        }
    }

    #[test]
    fn each_compiler_drops_its_own_suffixes() {
        for (name, llvm, gcc) in [
            ("f.llvm.123", "f", "f"),
            ("f.__uniq.7.llvm.123", "f.__uniq.7", "f"),
            ("k.constprop.0", "k.constprop.0", "k"),
            ("_ZN4$LT$a..b$GT$E", "_ZN4$LT$a..b$GT$E", "_ZN4$LT$a"),
        ] {
            assert_eq!(Dialect::Llvm.plain_name(name.as_bytes()), llvm.as_bytes());
            assert_eq!(Dialect::Gcc(12).plain_name(name.as_bytes()), gcc.as_bytes());
        }
    }
}
