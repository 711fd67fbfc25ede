//! Writes results so that a failure never leaves a partial file or harms an input.

use std::fs::{self, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tempfile::NamedTempFile;

pub type Sink<'a> = BufWriter<&'a mut dyn Write>;

/// Files that take their names together, once all of them are complete.
pub struct Outputs<'a> {
    inputs: &'a [PathBuf],
    written: Vec<(NamedTempFile, PathBuf)>,
}

impl<'a> Outputs<'a> {
    pub fn new(inputs: &'a [PathBuf]) -> Self {
        Self { inputs, written: Vec::new() }
    }

    pub fn write(
        &mut self,
        path: &Path,
        content: impl FnOnce(&mut Sink<'_>) -> io::Result<()>,
    ) -> Result<()> {
        refuse_input(path, self.inputs)?;
        self.write_unnamed(path, content)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn write_unnamed(
        &mut self,
        path: &Path,
        content: impl FnOnce(&mut Sink<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        if is_stdout(path) {
            return write_buffered(&mut io::stdout().lock(), content);
        }
        let existing = fs::metadata(path).ok();
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            return write_buffered(&mut OpenOptions::new().write(true).open(path)?, content);
        }
        let target = behind_links(path)?;
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let mut file =
            builder.prefix(".etmtrace-").tempfile_in(target.parent().unwrap_or(&target))?;
        if let Some(existing) = existing {
            file.as_file().set_permissions(existing.permissions())?;
        }
        write_buffered(file.as_file_mut(), content)?;
        self.written.push((file, target));
        Ok(())
    }

    pub fn commit(self) -> Result<()> {
        for (file, path) in self.written {
            file.persist(&path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}

/// The file that `path` leads to, which need not exist. Renaming over a link would replace the link.
pub fn behind_links(path: &Path) -> io::Result<PathBuf> {
    const MOST_LINKS: usize = 40;
    let follow = |link: &PathBuf| Some(link.with_file_name("").join(fs::read_link(link).ok()?));
    let mut chain =
        std::iter::successors(Some(std::path::absolute(path)?), follow).take(MOST_LINKS);
    chain
        .find(|path| !path.is_symlink())
        .ok_or_else(|| io::Error::other("its symbolic links form a loop"))
}

/// `/dev/stdout` may lead to a regular file, which the shell has opened and we must not replace.
pub fn is_stdout(path: &Path) -> bool {
    ["-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"].iter().any(|name| path == Path::new(name))
}

pub fn refuse_input(path: &Path, inputs: &[PathBuf]) -> Result<()> {
    let is_same =
        |input: &PathBuf| input.is_file() && same_file::is_same_file(path, input).unwrap_or(false);
    if path.is_file() && inputs.iter().any(is_same) {
        bail!("{} is also an input; give -o another path", path.display());
    }
    Ok(())
}

pub fn write_buffered(
    out: &mut dyn Write,
    content: impl FnOnce(&mut Sink<'_>) -> io::Result<()>,
) -> io::Result<()> {
    let mut sink = BufWriter::with_capacity(64 << 10, out);
    content(&mut sink)?;
    sink.flush()
}
