//! Which compiler made some code. Each numbers discriminators its own way, and needs its own flags.

/// A compiler.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Compiler {
    /// None that is known here.
    #[default]
    Unknown,
    /// GCC, with its major version.
    Gcc(u32),
    /// clang, or another front end of LLVM's own.
    Clang,
    /// rustc.
    Rustc,
}

impl Compiler {
    /// Reads a `DW_AT_producer` or an entry of `.comment`.
    pub(super) fn named(producer: &[u8]) -> Self {
        let text = String::from_utf8_lossy(producer);
        if text.contains("rustc version") {
            return Self::Rustc;
        }
        if text.contains("clang") || text.contains("flang") {
            return Self::Clang;
        }
        // "GNU C17 12.2.0 -O2", or "GCC: (Debian 12.2.0-14) 12.2.0".
        let rest = match text.strip_prefix("GCC:") {
            Some(comment) => comment.rsplit(')').next(),
            None => text.strip_prefix("GNU ").filter(|rest| !rest.starts_with("AS ")),
        };
        let major = |word: &str| word.split_once('.')?.0.parse().ok();
        rest.and_then(|rest| rest.split(' ').find_map(major)).map_or(Self::Unknown, Self::Gcc)
    }

    /// Whether its code comes from LLVM.
    pub fn is_llvm(self) -> bool {
        matches!(self, Self::Clang | Self::Rustc)
    }

    /// The flags with which it writes all that a profile by source line needs.
    pub fn profiling_flags(self) -> &'static str {
        match self {
            Self::Gcc(_) => "-g",
            Self::Clang => "-gline-tables-only -fdebug-info-for-profiling",
            Self::Rustc => "-Cdebuginfo=1 -Zdebug-info-for-profiling",
            Self::Unknown => "-g (with clang, also -fdebug-info-for-profiling)",
        }
    }
}

impl std::fmt::Display for Compiler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Unknown => f.write_str("unknown"),
            Self::Gcc(version) => write!(f, "GCC {version}"),
            Self::Clang => f.write_str("clang"),
            Self::Rustc => f.write_str("rustc"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Compiler::{self, *};

    #[test]
    fn producers_and_comments_are_recognised() {
        for (text, compiler) in [
            ("GNU C17 12.2.0 -mtune=generic -g -O2", Gcc(12)),
            ("GNU C++20 16.2.0 20260801", Gcc(16)),
            ("GCC: (Debian 12.2.0-14+deb12u1) 12.2.0", Gcc(12)),
            ("GNU AS 2.40", Unknown),
            ("Debian clang version 19.1.7 (3~deb12u1)", Clang),
            ("clang LLVM (rustc version 1.95.0 (59807616e 2026-04-14))", Rustc),
            ("Linker: LLD 19.1.7", Unknown),
        ] {
            assert_eq!(Compiler::named(text.as_bytes()), compiler, "{text}");
        }
    }
}
