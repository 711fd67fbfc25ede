use std::fmt::{self, Write};
use std::path::Path;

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
