//! Code that comes with the trace as plain bytes, in place of a side-band.

use std::ops::Range;
use std::path::PathBuf;

use etmtrace_capture::{BuildId, FileBytes};

use crate::image::Origin;
use crate::space::{AddressSpaces, Mapping, Moment, SpacesBuilder, View};
use crate::{Binary, BinaryId, RunAddress};

/// Part of a file, and where it lies in memory.
pub(super) struct Dump {
    pub path: PathBuf,
    /// The file, or why it cannot be read.
    pub bytes: Result<FileBytes, String>,
    pub offset: u64,
    /// `None` means the rest of the file.
    pub length: Option<u64>,
    pub address: RunAddress,
}

/// Gives each core its own memory.
pub(super) struct Memories {
    binaries: Vec<Binary>,
    spaces: SpacesBuilder,
}

impl Memories {
    pub fn new() -> Self {
        Self { binaries: Vec::new(), spaces: SpacesBuilder::new() }
    }

    pub fn add(&mut self, core: u32, dump: Dump) {
        let Dump { path, bytes, offset, length, address } = dump;
        let size = bytes.as_ref().map_or(u64::MAX, |bytes| bytes.len() as u64);
        let offsets =
            offset.min(size)..length.map_or(size, |length| offset.saturating_add(length).min(size));
        let end = address.0.saturating_add(offsets.end - offsets.start);
        let binary = self.binary(path, bytes, offsets);
        self.spaces.map(Some(core), Mapping { start: address.0, end, offset, binary });
    }

    fn binary(
        &mut self,
        path: PathBuf,
        bytes: Result<FileBytes, String>,
        offsets: Range<u64>,
    ) -> BinaryId {
        let index =
            self.binaries.iter().position(|known| known.path == path).unwrap_or_else(|| {
                let build_id = bytes.as_deref().ok().and_then(BuildId::of_elf);
                self.binaries.push(Binary {
                    path,
                    build_id,
                    origin: Origin::Dump(bytes.map(|bytes| (bytes, Vec::new()))),
                });
                self.binaries.len() - 1
            });
        if let Origin::Dump(Ok((_, parts))) = &mut self.binaries[index].origin
            && !parts.contains(&offsets)
        {
            parts.push(offsets);
        }
        BinaryId(index as u32)
    }

    pub fn finish(self) -> (Vec<Binary>, AddressSpaces) {
        (self.binaries, self.spaces.finish())
    }
}

/// The memory of `core`. Where its dumps overlap, the trace decides which one it fits.
pub(super) fn memory_of(spaces: &AddressSpaces, core: u32) -> View {
    spaces.views(core, 0..=Moment::MAX).next().unwrap_or(View::KERNEL)
}
