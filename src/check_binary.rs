//! `etmtrace check BINARY`

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use etmtrace_aggregate::OneLine;
use etmtrace_aggregate::symbols::{Compiler, Function, Symbol, Symbols};
use etmtrace_capture::FileBytes;
use etmtrace_decode::{ElfAddress, Image};

use crate::account::share;
use crate::input::disk_loader;

/// Of a larger binary's functions, this many are looked at, evenly spread.
const SURVEYED: usize = 20_000;

/// Prints what the binary has, and fails with the flags to add if it lacks something.
pub fn run(path: &Path, symdirs: Vec<PathBuf>) -> Result<()> {
    let bytes = FileBytes::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let image = Image::parse(path, bytes).map_err(|reason| {
        anyhow!("{}: {reason}; name a linked executable or shared library", path.display())
    })?;
    let loader = disk_loader(symdirs);
    let symbols = Symbols::new(&image, &loader);
    let (compiler, table) = (symbols.compiler(), symbols.table());
    let surveyed = table.symbols().iter().step_by(table.symbols().len() / SURVEYED + 1);
    // Rust's standard library brings line tables of its own, so the program's `main` must show them.
    let is_rust_main = |symbol: &&Symbol| {
        let name = table.name(symbol);
        name.starts_with(b"_R") && name.ends_with(b"4main")
            || name.windows(8).any(|part| part == b"4main17h")
    };
    let rust_main = table.symbols().iter().find(is_rust_main);
    let mut starts: Vec<ElfAddress> =
        surveyed.clone().chain(rust_main).map(|symbol| symbol.addresses.start).collect();
    starts.sort_unstable();
    let functions = symbols.functions(&starts);
    let has_lines =
        |symbol: &Symbol| functions.at(symbol.addresses.start).is_some_and(Function::has_lines);
    let (mut code, mut with_lines) = (0_u64, 0_u64);
    for symbol in surveyed {
        let size = symbol.addresses.end.0 - symbol.addresses.start.0;
        code = code.saturating_add(size);
        if has_lines(symbol) {
            with_lines = with_lines.saturating_add(size);
        }
    }
    // LLVM adds discriminators only with its profiling flag. Nearly all C then has some, but Rust
    // may have none.
    let from_llvm = functions.list().iter().filter(|function| function.compiler.is_llvm());
    let has_discriminators =
        from_llvm.flat_map(|function| &function.stretches).any(|at| at.position.discriminator != 0);
    let is_usable = with_lines > 0 && rust_main.is_none_or(has_lines);
    let has_flags = is_usable && (has_discriminators || !compiler.is_llvm());
    let needs_flags = if compiler == Compiler::Rustc { !is_usable } else { !has_flags };

    let linker_flag = |flag: &str| match compiler {
        Compiler::Rustc => format!("-Clink-arg=-Wl,{flag}"),
        _ => format!("-Wl,{flag}"),
    };
    let flags = compiler.profiling_flags();
    let is_unread = with_lines == 0 && !functions.problems.is_empty();
    let lines = match symbols.debug_path() {
        _ if is_unread => "unknown".into(),
        None => format!("none; add {flags}, or install its debug file"),
        Some(_) if with_lines == 0 => format!("none with function declarations; add {flags}"),
        Some(file) => format!("for {} of the code, in {}", share(with_lines, code), OneLine(file)),
    };
    let either = |has: bool, yes: &str, no: String| if has { yes.to_owned() } else { no };
    let rows = [
        ("Compiler", compiler.to_string()),
        (
            "Build id",
            image
                .build_id
                .map_or(format!("none; add {}", linker_flag("--build-id")), |id| id.to_string()),
        ),
        ("Symbols", either(table.is_complete, "yes", "stripped; keep an unstripped copy".into())),
        ("Line tables", lines),
        (
            "Profiling flags",
            either(
                has_flags,
                "yes",
                either(is_unread, "unknown", format!("no sign of them; add {flags}")),
            ),
        ),
        (
            "Relocations",
            either(
                symbols.has_section(".rela.text") || symbols.has_section(".rel.text"),
                "yes",
                format!(
                    "none; only BOLT needs them, to reorder functions: {}",
                    linker_flag("--emit-relocs")
                ),
            ),
        ),
    ];
    let problems =
        functions.problems.iter().take(3).map(|problem| ("Problem", problem.to_string()));
    let mut out = io::stdout().lock();
    for (name, finding) in rows.into_iter().chain(problems) {
        writeln!(out, "{name:<16} {finding}")?;
    }

    let mut wanted = Vec::new();
    wanted.extend((needs_flags && functions.problems.is_empty()).then(|| flags.to_owned()));
    wanted.extend(image.build_id.is_none().then(|| linker_flag("--build-id")));
    ensure!(
        wanted.is_empty(),
        "for a good profile, build {} with {}",
        path.display(),
        wanted.join(" ")
    );
    functions.problems.into_iter().next().map_or(Ok(()), |problem| Err(problem.into()))
}
