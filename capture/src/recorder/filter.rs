//! Address filters, from the user's binaries and symbols to the kernel's file offsets.

use std::ffi::CString;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use object::{Object, ObjectSegment, ObjectSymbol, SymbolKind};

use super::Error;
use super::error::unsupported;
use crate::FileBytes;

/// Code to trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    /// An executable or a library.
    pub binary: PathBuf,
    /// The linkage name of one function, or `None` for all of the binary's code.
    pub symbol: Option<String>,
}

/// The kernel's text for `filters`, of which the trace unit can hold `limit`.
pub(super) fn kernel_text(filters: &[Filter], limit: u64) -> Result<CString, Error> {
    let mut entries = Vec::new();
    for filter in filters {
        let shown = filter.binary.display();
        let action = format!("read {shown}");
        let path = filter.binary.canonicalize().map_err(Error::while_trying(&action))?;
        let name = path.as_os_str().as_bytes();
        if name.iter().any(|byte| b" ,\n".contains(byte)) {
            return Err(unsupported!(
                "the kernel cannot filter by {path:?}, which has a space, comma or newline; \
                 run the program from another path"
            ));
        }
        let bytes = FileBytes::open(&path).map_err(Error::while_trying(&action))?;
        let file = object::File::parse(&*bytes).map_err(|_| unsupported!("{shown} is not ELF"))?;
        let ranges = offsets(&file, filter.symbol.as_deref());
        if ranges.is_empty() {
            let wanted = filter.symbol.as_deref().unwrap_or("at all");
            return Err(unsupported!("{shown} has no function {wanted}; `nm` lists those it has"));
        }
        for Range { start, end } in ranges {
            entries
                .push([format!("filter {start:#x}/{:#x}@", end - start).as_bytes(), name].concat());
        }
    }
    if entries.len() as u64 > limit {
        return Err(unsupported!(
            "the filters make {} address ranges, and the trace unit has {limit}; \
             filter by whole binaries",
            entries.len()
        ));
    }
    CString::new(entries.join(&b',')).map_err(Error::while_trying("set the filters"))
}

/// One range for all of a file's code, or one for each function of the given name.
fn offsets(file: &object::File<'_>, symbol: Option<&str>) -> Vec<Range<u64>> {
    let code = || file.segments().filter(|segment| segment.permissions().executable());
    let mut ranges: Vec<Range<u64>> = match symbol {
        None => code()
            .map(|segment| segment.file_range())
            .map(|(start, size)| start..start.saturating_add(size))
            .reduce(|all, next| all.start.min(next.start)..all.end.max(next.end))
            .into_iter()
            .collect(),
        Some(name) => (file.symbols().chain(file.dynamic_symbols()))
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.name() == Ok(name))
            .filter_map(|symbol| {
                code().find_map(|segment| {
                    let distance = symbol.address().checked_sub(segment.address())?;
                    let start = segment.file_range().0.checked_add(distance)?;
                    (distance < segment.size()).then_some(start..start.checked_add(symbol.size())?)
                })
            })
            .collect(),
    };
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    ranges.dedup();
    ranges
}
