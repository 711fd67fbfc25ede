//! The output file, which takes its name only once recording has begun.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tempfile::TempPath;

pub struct Destination {
    /// The file's present name and its final one. A device is written directly.
    names: Option<(TempPath, PathBuf)>,
}

impl Destination {
    /// Creates a file that only its owner can read.
    pub fn create(path: &Path) -> Result<(Self, File)> {
        let existing = fs::metadata(path).ok().map(|existing| existing.file_type());
        if crate::output::is_stdout(path) || existing.is_some_and(|kind| kind.is_fifo()) {
            bail!("a recording cannot go to a pipe or to stdout; give -o a file");
        }
        let create = || {
            if existing.is_some_and(|kind| !kind.is_file()) {
                let mut device = File::options().write(true).open(path)?;
                device.rewind()?;
                return Ok((Self { names: None }, device));
            }
            let target = crate::output::behind_links(path)?;
            // The command starts before the file is renamed, so what would stop that is found now.
            let old = target.with_added_extension("old");
            if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
                return Err(io::Error::other("it names a folder; give -o a file"));
            } else if existing.is_some() && old.is_dir() {
                return Err(io::Error::other(format!(
                    "{} is a folder; move it away",
                    old.display()
                )));
            }
            let folder = target.parent().unwrap_or(&target);
            let (file, name) =
                tempfile::Builder::new().prefix(".etmtrace-").tempfile_in(folder)?.into_parts();
            io::Result::Ok((Self { names: Some((name, target)) }, file))
        };
        create().with_context(|| format!("cannot write {}", path.display()))
    }

    /// Gives the file its name, and the one that had it `.old`.
    pub fn claim_name(self) -> Result<()> {
        let Some((temporary, target)) = self.names else { return Ok(()) };
        let old = target.with_added_extension("old");
        let renamed = match fs::rename(&target, &old) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        };
        renamed.with_context(|| format!("cannot keep the last recording as {}", old.display()))?;
        temporary.persist(&target).with_context(|| format!("cannot write {}", target.display()))
    }
}
