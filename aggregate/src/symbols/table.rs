//! The function symbols of a binary, from its own tables, its debug file or its MiniDebugInfo.

use std::ops::Range;

use etmtrace_decode::ElfAddress;
use object::{Architecture, Object, ObjectSection, ObjectSymbol, SymbolKind};

use super::function::holding;

/// MiniDebugInfo that unpacks to more than this is ignored.
const LARGEST_MINI_DEBUG_INFO: usize = 1 << 30;

/// A function symbol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    /// Its code.
    pub addresses: Range<ElfAddress>,
    /// Whether that is T32 code.
    pub is_thumb: bool,
    /// Of several symbols at one address, the one with the least rank is kept.
    rank: u8,
    name: Range<usize>,
}

/// Function symbols by address.
#[derive(Debug, Default)]
pub struct SymbolTable {
    symbols: Vec<Symbol>,
    names: Vec<u8>,
    /// Whether there is more than the exported symbols.
    pub is_complete: bool,
    /// Whether LLVM gave the code flow-sensitive discriminators.
    pub is_flow_sensitive: bool,
}

impl SymbolTable {
    pub(super) fn read(binary: &[u8], debug_file: Option<&[u8]>) -> Self {
        let mut table = Self::default();
        let files = [Some(binary), debug_file].into_iter().flatten().flat_map(object::File::parse);
        if let Some(file) = files.into_iter().find(|file| file.symbols().next().is_some()) {
            table.add(&file, file.symbols());
            table.is_complete = true;
        } else if let Ok(file) = object::File::parse(binary) {
            // MiniDebugInfo leaves out what is exported.
            table.add(&file, file.dynamic_symbols());
            if let Ok(mini) = object::File::parse(&*mini_debug_info(&file).unwrap_or_default()) {
                table.add(&mini, mini.symbols());
                table.is_complete = true;
            }
        }
        table.symbols.sort_by_key(|symbol| (symbol.addresses.start, symbol.rank));
        table.symbols.dedup_by_key(|symbol| symbol.addresses.start);
        table
    }

    fn add(&mut self, file: &object::File<'_>, symbols: object::SymbolIterator<'_, '_>) {
        let is_arm = file.architecture() == Architecture::Arm;
        for symbol in symbols.filter(|symbol| !symbol.is_undefined()) {
            let name = symbol.name_bytes().unwrap_or_default();
            self.is_flow_sensitive |= name == b"__llvm_fs_discriminator__";
            if symbol.kind() == SymbolKind::Text && symbol.size() > 0 && !name.is_empty() {
                let is_thumb = is_arm && symbol.address() & 1 != 0;
                let start = symbol.address() - u64::from(is_thumb);
                self.symbols.push(Symbol {
                    addresses: ElfAddress(start)..ElfAddress(start.saturating_add(symbol.size())),
                    is_thumb,
                    rank: 2 * u8::from(symbol.is_local()) + u8::from(symbol.is_weak()),
                    name: self.names.len()..self.names.len() + name.len(),
                });
                self.names.extend(name);
            }
        }
    }

    /// All of them, sorted, without aliases.
    pub fn symbols(&self) -> &[Symbol] {
        &self.symbols
    }

    /// The one that holds `address`.
    pub fn at(&self, address: ElfAddress) -> Option<&Symbol> {
        holding(&self.symbols, address, |symbol| &symbol.addresses)
    }

    /// The name of one of them.
    pub fn name(&self, symbol: &Symbol) -> &[u8] {
        &self.names[symbol.name.clone()]
    }

    /// Whether `symbol` is a piece that the compiler split off a function, so that reaching it is
    /// no call of that function.
    pub fn is_fragment(&self, symbol: &Symbol) -> bool {
        let mut suffixes = self.name(symbol).split(|&byte| byte == b'.').skip(1);
        suffixes.any(|suffix| matches!(suffix, b"cold" | b"part" | b"__part" | b"eh"))
    }

    /// Whether the code at `address` may only pass calls on, as a PLT entry or a veneer does.
    pub fn may_be_stub(&self, address: ElfAddress) -> bool {
        self.at(address).map(|symbol| self.name(symbol)).is_none_or(|name| {
            name.starts_with(b"__")
                && (name.ends_with(b"_veneer") || name.windows(6).any(|part| part == b"Thunk_"))
        })
    }
}

fn mini_debug_info(file: &object::File<'_>) -> Option<Vec<u8>> {
    struct Bounded(Vec<u8>);
    impl std::io::Write for Bounded {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            let room = LARGEST_MINI_DEBUG_INFO - self.0.len();
            self.0.write(&bytes[..bytes.len().min(room)])
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let mut packed = file.section_by_name(".gnu_debugdata")?.data().ok()?;
    let mut unpacked = Bounded(Vec::new());
    lzma_rs::xz_decompress(&mut packed, &mut unpacked).ok()?;
    Some(unpacked.0)
}
