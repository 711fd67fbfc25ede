//! A snapshot's `.ini` files.
//!
//! Their keys repeat and hold colons, as in `TRCIDR0(id:0x78)`, which general INI parsers misread.

use std::io;

use etmtrace_capture::FileBytes;

use super::Error;

/// Gives a snapshot's file by its name within the folder.
pub(super) type Open<'a> = &'a dyn Fn(&str) -> io::Result<FileBytes>;

/// Section names and keys match in any letter case.
pub(super) struct Ini {
    file: String,
    sections: Vec<(String, Vec<(String, String)>)>,
}

impl Ini {
    pub fn read(file: &str, open: Open<'_>) -> Result<Self, Error> {
        let mut ini = Self { file: file.into(), sections: Vec::new() };
        let bytes = open(file).map_err(|cause| ini.error(cause.to_string()))?;
        let text = str::from_utf8(&bytes)
            .map_err(|cause| ini.error(format!("{cause}; save it as UTF-8")))?;
        for (number, line) in
            (1..).zip(text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r')))
        {
            let line = without_comment(line).trim();
            let section = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
            match (section, line.split_once('='), ini.sections.last_mut()) {
                (Some(name), ..) => ini.sections.push((name.trim().to_lowercase(), Vec::new())),
                (None, Some((key, value)), Some((_, entries))) => {
                    entries.push((key.trim().into(), value.trim().trim_matches('"').into()));
                }
                _ if line.is_empty() => {}
                _ => {
                    return Err(ini.error(format!(
                        "line {number} is neither a [section] nor a key=value within one"
                    )));
                }
            }
        }
        Ok(ini)
    }

    pub fn error(&self, problem: String) -> Error {
        Error::Snapshot { file: self.file.clone(), problem }
    }

    /// The names of the sections, in lower case.
    pub fn sections(&self) -> impl Iterator<Item = &str> {
        self.sections.iter().map(|(name, _)| name.as_str())
    }

    pub fn entries(&self, section: &str) -> impl Iterator<Item = (&str, &str)> {
        let sections =
            self.sections.iter().filter(move |(name, _)| name.eq_ignore_ascii_case(section));
        sections.flat_map(|(_, entries)| entries).map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// A key may be followed by a note in brackets, such as a register's number.
    pub fn find(&self, section: &str, key: &str) -> Option<&str> {
        let is_it = |name: &str| {
            name.split('(').next().is_some_and(|name| name.trim().eq_ignore_ascii_case(key))
        };
        self.entries(section).find(|&(name, _)| name == key || is_it(name)).map(|(_, value)| value)
    }

    pub fn get(&self, section: &str, key: &str) -> Result<&str, Error> {
        self.find(section, key).ok_or_else(|| self.absent(section, key))
    }

    pub fn find_number(&self, section: &str, key: &str) -> Result<Option<u64>, Error> {
        let Some(text) = self.find(section, key) else { return Ok(None) };
        let number = crate::parse_number(text)
            .ok_or_else(|| self.error(format!("`{key}={text}` is not a decimal or 0x number")));
        number.map(Some)
    }

    pub fn get_number(&self, section: &str, key: &str) -> Result<u64, Error> {
        self.find_number(section, key)?.ok_or_else(|| self.absent(section, key))
    }

    fn absent(&self, section: &str, key: &str) -> Error {
        self.error(format!("[{section}] has no `{key}=` line"))
    }
}

/// A comment starts with `;` or `#`, at the start of a line or after a space.
fn without_comment(line: &str) -> &str {
    let mut marks = line.match_indices([';', '#']).map(|(index, _)| &line[..index]);
    marks.find(|before| before.is_empty() || before.ends_with([' ', '\t'])).unwrap_or(line)
}
