use std::fs::{self, File};
use std::io;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

/// The contents of a file, mapped or in memory. Clones share the bytes.
#[derive(Clone)]
pub struct FileBytes(Arc<Storage>);

enum Storage {
    Mapped(Mmap),
    Owned(Vec<u8>),
}

impl FileBytes {
    /// Maps a regular file. Anything else is refused, since opening a pipe can block for ever.
    pub fn open(path: &Path) -> io::Result<Self> {
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"));
        }
        Self::map(&File::open(path)?)
    }

    /// Maps an open file, which must not change while the bytes are in use.
    pub fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the map is read-only, and callers are told not to change the file under it.
        let map = unsafe { Mmap::map(file)? };
        Ok(Self(Arc::new(Storage::Mapped(map))))
    }

    /// Gives back the resident pages of `range`, so that memory does not grow with the file.
    /// The bytes stay readable.
    pub fn release(&self, range: Range<usize>) {
        #[cfg(unix)]
        if let Storage::Mapped(map) = &*self.0 {
            let length = range.end.min(map.len()).saturating_sub(range.start);
            let advice = memmap2::UncheckedAdvice::DontNeed;
            if length > 0 {
                // SAFETY: the pages of a shared, read-only file map come back with the same bytes.
                let _ = unsafe { map.unchecked_advise_range(advice, range.start, length) };
            }
        }
        #[cfg(not(unix))]
        let _ = range;
    }
}

impl From<Vec<u8>> for FileBytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Arc::new(Storage::Owned(bytes)))
    }
}

impl Deref for FileBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.0 {
            Storage::Mapped(map) => map,
            Storage::Owned(bytes) => bytes,
        }
    }
}
