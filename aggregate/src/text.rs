use std::fmt::{self, Write};
use std::io;
use std::path::{Path, PathBuf};

/// Shows a recorded path with its control characters escaped, so that it can neither end a line
/// of a profile nor command a terminal.
pub struct OneLine<'a>(pub &'a Path);

impl fmt::Display for OneLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string_lossy().chars().try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_default()),
            false => f.write_char(c),
        })
    }
}

/// Paths are bytes on the machines that record and compile, whatever this one is.
pub(crate) fn path_from_bytes(bytes: &[u8]) -> PathBuf {
    #[cfg(unix)]
    return <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes).into();
    #[cfg(not(unix))]
    return String::from_utf8_lossy(bytes).into_owned().into();
}

/// Writes `name` with `\xNN` for each control character, and for each byte that `is_syntax`
/// picks by its index.
pub(crate) fn write_name(
    out: &mut impl io::Write,
    name: &[u8],
    is_syntax: impl Fn(usize) -> bool,
) -> io::Result<()> {
    let mut done = 0;
    for index in (0..name.len()).filter(|&index| name[index].is_ascii_control() || is_syntax(index))
    {
        out.write_all(&name[done..index])?;
        write!(out, "\\x{:02x}", name[index])?;
        done = index + 1;
    }
    out.write_all(&name[done..])
}

/// A line of numbers under construction. `write!` would take most of the time of a large profile.
#[derive(Default)]
pub(crate) struct Line(Vec<u8>);

impl Line {
    pub fn text(&mut self, text: &str) -> &mut Self {
        self.0.extend(text.as_bytes());
        self
    }

    pub fn hex(&mut self, value: u64) -> &mut Self {
        let digits = (0..=value.checked_ilog2().unwrap_or(0) / 4).rev();
        self.0
            .extend(digits.map(|digit| b"0123456789abcdef"[(value >> (4 * digit)) as usize & 15]));
        self
    }

    pub fn decimal(&mut self, value: u64) -> &mut Self {
        self.text(itoa::Buffer::new().format(value))
    }

    /// Writes what there is so far, and starts again.
    pub fn write(&mut self, out: &mut impl io::Write) -> io::Result<()> {
        out.write_all(&self.0)?;
        self.0.clear();
        Ok(())
    }
}
