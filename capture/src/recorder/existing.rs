//! Side-band for what was there before recording began, about which the kernel says nothing.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::machine::{names_in, parse_hex, read_text};
use crate::perf_data::{Mmap, Record, Task};
use crate::{BuildId, FileBytes};

pub(super) type Emit<'a> = &'a mut dyn FnMut(Record<'_>);

fn numbers_in(folder: &str) -> Vec<u32> {
    names_in(folder).iter().filter_map(|name| name.parse().ok()).collect()
}

pub(super) fn processes() -> Vec<u32> {
    numbers_in("/proc")
}

pub(super) fn threads_of(pid: u32) -> Vec<u32> {
    numbers_in(&format!("/proc/{pid}/task"))
}

fn status_field(tid: u32, name: &str) -> Option<u32> {
    let status = read_text(format!("/proc/{tid}/status"))?;
    status.lines().find_map(|line| line.strip_prefix(name))?.trim().parse().ok()
}

pub(super) fn process_of(tid: u32) -> Option<u32> {
    status_field(tid, "Tgid:")
}

/// Where a blocked thread left user space, or 0 if we may not know. `None` if it is not blocked.
pub(super) fn blocked_at(tid: u32) -> Option<u64> {
    let stat = read_text(format!("/proc/{tid}/task/{tid}/stat"))?;
    stat.rsplit_once(") ").filter(|(_, state)| !state.starts_with(['R', 'Z', 'X']))?;
    match read_text(format!("/proc/{tid}/syscall")) {
        Some(call) => parse_hex(call.rsplit(' ').next()?),
        None => Some(0),
    }
}

/// A line of `/proc/PID/maps`.
#[derive(Debug, PartialEq, Eq)]
struct Area<'a> {
    start: u64,
    end: u64,
    offset: u64,
    /// The device and inode.
    file: (&'a str, &'a str),
    path: &'a [u8],
}

fn executable_areas(maps: &[u8]) -> impl Iterator<Item = Area<'_>> {
    maps.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut next = || str::from_utf8(fields.next()?).ok();
        let (start, end) = next()?.split_once('-')?;
        next().filter(|permissions| permissions.contains('x'))?;
        let (offset, file) = (parse_hex(next()?)?, (next()?, next()?));
        let path = fields.next().unwrap_or_default().trim_ascii_start();
        let path = if path.is_empty() { b"//anon" } else { path };
        Some(Area { start: parse_hex(start)?, end: parse_hex(end)?, offset, file, path })
    })
}

/// The build id of a file that process `pid` has mapped, as seen from its own root.
pub(super) fn mapped_build_id(pid: u32, start: u64, end: u64, path: &[u8]) -> Option<BuildId> {
    let path = Path::new(OsStr::from_bytes(path));
    let places = [
        // This one also reaches a file that was deleted, but takes privilege.
        format!("/proc/{pid}/map_files/{start:x}-{end:x}").into(),
        Path::new(&format!("/proc/{pid}/root")).join(path.strip_prefix("/").ok()?),
        path.to_owned(),
    ];
    BuildId::of_elf(&places.iter().find_map(|place| FileBytes::open(place).ok())?)
}

/// Describes processes. Each file is read once, however many of them have mapped it.
#[derive(Default)]
pub(super) struct Describer {
    build_ids: HashMap<(String, String), Option<BuildId>>,
}

impl Describer {
    /// Gives the threads and the code of a process. One that has ended gives nothing.
    pub fn process(&mut self, pid: u32, emit: Emit<'_>) {
        let mut threads = threads_of(pid);
        threads.sort_by_key(|&tid| tid != pid);
        for &tid in &threads {
            let Ok(name) = fs::read(format!("/proc/{pid}/task/{tid}/comm")) else { continue };
            if tid != pid {
                emit(Record::Fork(Task { pid, parent_pid: pid, tid, parent_tid: pid }));
            }
            emit(Record::Comm { pid, tid, name: name.trim_ascii_end(), exec: false });
        }
        // A first thread that has ended shows no mappings, though the others still run.
        let maps = threads.iter().find_map(|&tid| {
            let maps = fs::read(format!("/proc/{pid}/task/{tid}/maps")).ok()?;
            (!maps.is_empty()).then_some((tid, maps))
        });
        let Some((reader, maps)) = maps else { return };
        for Area { start, end, offset, file, path } in executable_areas(&maps) {
            let known = self.build_ids.entry((file.0.into(), file.1.into()));
            let build_id = *known.or_insert_with(|| mapped_build_id(reader, start, end, path));
            let (tid, pid, length) = (pid, Some(pid), end - start);
            emit(Record::Mmap(Mmap {
                pid,
                tid,
                start,
                length,
                offset,
                executable: true,
                build_id,
                path,
            }));
        }
    }
}

/// Gives the mappings of the kernel and its modules, and says whether their addresses are visible.
pub(super) fn kernel(emit: Emit<'_>) -> bool {
    let Some((start, end)) = kernel_text() else { return false };
    let mut map = |start, length, offset, notes: &str, path: &str| {
        let (build_id, path) = (build_id_in_notes(notes), path.as_bytes());
        emit(Record::Mmap(Mmap {
            pid: None,
            tid: 0,
            start,
            length,
            offset,
            executable: true,
            build_id,
            path,
        }));
    };
    // perf relocates the kernel's symbols by the one that the name ends in.
    map(start, end - start, start, "/sys/kernel/notes", "[kernel.kallsyms]_stext");
    for line in read_text("/proc/modules").unwrap_or_default().lines() {
        if let [name, size, _, _, _, address, ..] = line.split(' ').collect::<Vec<&str>>()[..]
            && let (Ok(size), Some(address @ 1..)) = (size.parse(), parse_hex(address))
        {
            let notes = format!("/sys/module/{name}/notes/.note.gnu.build-id");
            map(address, size, 0, &notes, &format!("[{name}]"));
        }
    }
    true
}

fn kernel_text() -> Option<(u64, u64)> {
    let mut lines =
        BufReader::new(File::open("/proc/kallsyms").ok()?).lines().map_while(Result::ok);
    let mut address_of = |symbol: &str| {
        let line = lines.find(|line| line.ends_with(symbol))?;
        parse_hex(line.split(' ').next()?).filter(|&address| address != 0)
    };
    Some((address_of(" _stext")?, address_of(" _etext")?)).filter(|(start, end)| start < end)
}

fn build_id_in_notes(path: &str) -> Option<BuildId> {
    use object::{Endianness, elf, read::elf::NoteIterator};
    let (bytes, endian) = (fs::read(path).ok()?, Endianness::Little);
    let notes = NoteIterator::<elf::FileHeader64<Endianness>>::new(endian, 4, &bytes).ok()?;
    let mut notes = notes.map_while(Result::ok);
    let note =
        notes.find(|note| note.name() == b"GNU" && note.n_type(endian) == elf::NT_GNU_BUILD_ID)?;
    BuildId::new(note.desc())
}

/// The code that the kernel maps into every process of our own word size.
pub(super) fn vdso() -> Option<&'static [u8]> {
    let maps = fs::read("/proc/self/maps").ok()?;
    let area = executable_areas(&maps).find(|area| area.path == b"[vdso]")?;
    let start = std::ptr::with_exposed_provenance(area.start as usize);
    // SAFETY: the vDSO is readable and unchanging for the life of the process. `/proc/self/mem`
    // would be safe, but is closed to a program that was given capabilities.
    Some(unsafe { std::slice::from_raw_parts(start, (area.end - area.start) as usize) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_keep_their_spaces_and_bytes() {
        let maps = b"1000-2000 r--p 00000000 fe:00 12     /bin/a\n\
                     2000-3000 r-xp 00001000 fe:00 12     /my bin/\xff \n\
                     5000-6000 rwxp 00000000 00:00 0 \n";
        let found: Vec<_> =
            executable_areas(maps).map(|a| (a.start, a.end, a.offset, a.path)).collect();
        assert_eq!(
            found,
            [(0x2000, 0x3000, 0x1000, &b"/my bin/\xff "[..]), (0x5000, 0x6000, 0, b"//anon")]
        );
    }
}
