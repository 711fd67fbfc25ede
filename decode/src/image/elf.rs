//! Checks that an ELF file is the one that ran, and finds its code.

use std::path::Path;

use etmtrace_capture::{BuildId, FileBytes};
use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{Architecture, Endianness, FileKind, Object, ObjectSegment};

use super::{Image, Segment};
use crate::isa::Isa;
use crate::{ElfAddress, FileOffset, Protocol};

/// Gives the reason if the file is not the code with build id `wanted`.
pub(super) fn image(
    path: &Path,
    bytes: FileBytes,
    wanted: Option<BuildId>,
    protocol: Option<Protocol>,
) -> Result<Image, String> {
    let segments = match FileKind::parse(&*bytes) {
        Ok(FileKind::Elf32) => code_segments::<FileHeader32<Endianness>>(&bytes, protocol),
        Ok(FileKind::Elf64) => code_segments::<FileHeader64<Endianness>>(&bytes, protocol),
        _ => Err("not an ELF file".into()),
    };
    let build_id = BuildId::of_elf(&bytes);
    match (wanted, build_id) {
        (Some(wanted), Some(found)) if wanted != found => {
            Err(format!("another build, with build id {found}"))
        }
        (Some(_), None) if segments.is_ok() => Err("another build, with no build id".into()),
        _ => {
            let (segments, start) = segments.map_err(|error| error.to_string())?;
            let (base, isa) = base_and_isa(&bytes).unwrap_or_default();
            Ok(Image {
                path: path.to_owned(),
                build_id,
                bytes,
                base,
                segments,
                isa,
                trusted: true,
                start,
            })
        }
    }
}

fn base_and_isa(bytes: &[u8]) -> Option<(ElfAddress, Option<Isa>)> {
    let file = object::File::parse(bytes).ok()?;
    let isa = match file.architecture() {
        Architecture::Aarch64 | Architecture::Aarch64_Ilp32 => Some(Isa::A64 { waits: false }),
        Architecture::Arm => Some(Isa::A32 { waits: false }),
        Architecture::X86_64 | Architecture::X86_64_X32 => Some(Isa::X86 { bits: 64 }),
        Architecture::I386 => Some(Isa::X86 { bits: 32 }),
        _ => None,
    };
    Some((ElfAddress(file.segments().next()?.address()), isa))
}

/// The executable segments, and the entry point unless an interpreter runs first.
fn code_segments<Header: FileHeader<Endian = Endianness>>(
    bytes: &[u8],
    protocol: Option<Protocol>,
) -> Result<(Vec<Segment>, Option<FileOffset>), Box<dyn std::error::Error>> {
    let header = Header::parse(bytes)?;
    let endian = header.endian()?;
    let machines = protocol.map(|protocol| match protocol {
        Protocol::Etm => [elf::EM_AARCH64, elf::EM_ARM],
        Protocol::IntelPt => [elf::EM_X86_64, elf::EM_386],
    });
    if machines.is_some_and(|machines| !machines.contains(&header.e_machine(endian))) {
        return Err("built for another processor".into());
    }
    // A separate debug file keeps the build id and the segments, but not their bytes.
    let is_emptied_code = |section: &Header::SectionHeader| {
        section.sh_type(endian) == elf::SHT_NOBITS
            && section.sh_flags(endian).contains(elf::SHF_EXECINSTR)
    };
    if header.section_headers(endian, bytes).unwrap_or_default().iter().any(is_emptied_code) {
        return Err("holds debug information but no code".into());
    }
    let mut segments = Vec::new();
    let headers = header.program_headers(endian, bytes)?;
    for segment in headers {
        if segment.p_type(endian) == elf::PT_LOAD && segment.p_flags(endian).contains(elf::PF_X) {
            segment.data(endian, bytes).map_err(|()| "the file is cut off")?;
            let (start, size) = segment.file_range(endian);
            let address = ElfAddress(segment.p_vaddr(endian).into());
            segments.push(Segment { offsets: start..start + size, address });
        }
    }
    let has_interpreter = headers.iter().any(|segment| segment.p_type(endian) == elf::PT_INTERP);
    let entry = header.e_entry(endian).into()
        & if header.e_machine(endian) == elf::EM_ARM { !1 } else { !0 };
    let start = segments.iter().filter(|_| !has_interpreter).find_map(|segment| {
        let offset = entry.checked_sub(segment.address.0)?.checked_add(segment.offsets.start)?;
        segment.offsets.contains(&offset).then_some(FileOffset(offset))
    });
    if segments.is_empty() { Err("holds no code".into()) } else { Ok((segments, start)) }
}
