//! The same code gives the same profile, however its debug information is kept.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use etmtrace_aggregate::symbols::Symbols;
use etmtrace_capture::FileBytes;
use etmtrace_decode::{DiskLoader, ElfAddress, Image};
use etmtrace_fixtures::Arch;
use etmtrace_fixtures::tools::{self, PROFILING_FLAGS};

use crate::built::*;
use crate::support::*;

const ARCH: Arch = Arch::X86_64;

fn image(path: &Path) -> Image {
    Image::parse(path, FileBytes::open(path).unwrap()).unwrap()
}

#[test]
#[ignore = "needs clang-19, gcc, lld-19 and qemu-user"]
fn every_kind_of_dwarf_gives_the_same_profile() {
    let expected = Built::with_clang(ARCH, &[]).text();
    for flags in [
        &["-g", "-gdwarf-4", "-gz=zlib"][..],
        &["-g", "-gdwarf64"],
        &["-g", "-Wl,--compress-debug-sections=zstd"],
        &["-g", "-Wl,--compress-debug-sections=zlib-gnu"],
        &["-g", "-gsplit-dwarf", "-gdwarf-4"],
        &["-g", "-gsplit-dwarf", "-gz"],
        &["-g", "-ffunction-sections", "-Wl,--gc-sections"],
    ] {
        assert_eq!(Built::with_clang(ARCH, flags).text(), expected, "{flags:?}");
    }
    // Before version 4, clang writes no discriminators.
    for version in ["-gdwarf-2", "-gdwarf-3"] {
        assert_true_calls(&Built::with_clang(ARCH, &["-g", version]).text());
    }
    let expected = Built::ratios(ARCH, tools::compiler, &["-g"]).text();
    for flags in
        [&["-g1"][..], &["-gdwarf-3"], &["-gdwarf-4", "-gsplit-dwarf"], &["-g", "-gsplit-dwarf"]]
    {
        assert_eq!(Built::ratios(ARCH, tools::compiler, flags).text(), expected, "{flags:?}");
    }
    // The entries of link-time optimisation refer to those of another unit.
    let text = Built::ratios(ARCH, tools::compiler, &["-g", "-flto"]).text();
    assert!(entries_in(&text)["often"] == 875 && text.contains(": choose:"), "{text}");
}

#[test]
#[ignore = "needs clang-19, gcc and qemu-user"]
fn versions_and_compilers_mix_in_one_binary() {
    let built = Built::new(ARCH, |program| {
        let (object, source) = (program.with_extension("o"), program.with_file_name("outer.c"));
        let mut gcc = tools::compiler(ARCH, &object);
        tools::run(gcc.args(["-c", "-gdwarf-3", "-Dmain=inner"]).arg(tools::program("ratios.c")))
            .unwrap();
        fs::write(&source, "int inner(int, char **);\nint main(void) { return inner(1, 0); }")
            .unwrap();
        let mut clang = tools::clang(ARCH, program);
        clang.args(PROFILING_FLAGS).arg("-gdwarf-5").args([source, object]);
        clang
    });
    let text = built.text();
    assert!(text.contains(" inner:1\n") && text.contains(" rare:75\n"), "{text}");
}

#[test]
#[ignore = "needs clang-19, llvm-19 and qemu-user"]
fn split_dwarf_is_found_in_a_package_or_a_symdir() {
    for version in ["-gdwarf-4", "-gdwarf-5"] {
        let built = Built::with_clang(ARCH, &["-g", "-gsplit-dwarf", version]);
        let (expected, dwo) = (built.text(), built.path("ratios-ratios.dwo"));
        tool!("llvm-dwp-19", dwo, "-o", built.path("package"));
        fs::create_dir(built.path("away")).unwrap();
        fs::rename(&dwo, built.path("away/ratios-ratios.dwo")).unwrap();
        let other = Built::with_clang(ARCH, &["-g", "-gsplit-dwarf", version, "-O0"]);
        fs::copy(other.path("ratios-ratios.dwo"), &dwo).unwrap();
        etmtrace!("decode", built.data, "-f", "llvm-text")
            .expect(1, &["ratios.dwo is missing", "--symdir"]);
        etmtrace!("check", built.program).expect(1, &["ratios.dwo is missing"]);
        etmtrace!("check", built.program, "--symdir", built.path("away")).expect(0, &[]);
        let found =
            etmtrace!("decode", built.data, "-f", "llvm-text", "--symdir", built.path("away"));
        assert_eq!(found.expect(0, &[]).stdout, expected);
        fs::rename(built.path("package"), built.path("ratios.dwp")).unwrap();
        assert_eq!(built.text(), expected);
    }
}

/// Strips the program, and leaves its debug file in `away/`.
fn strip(built: &Built) -> std::path::PathBuf {
    fs::create_dir(built.path("away")).unwrap();
    let debug = built.path("away/anything");
    tool!("objcopy", "--only-keep-debug", built.program, debug);
    tool!("objcopy", "--strip-all", built.program);
    debug
}

#[test]
#[ignore = "needs gcc, dwz, xz and qemu-user"]
fn separate_debug_files_are_found_by_build_id_and_by_link() {
    for flags in [&["-g"][..], &["-g", "-Wl,--build-id=none"]] {
        let built = Built::ratios(ARCH, tools::compiler, flags);
        let (expected, order) = (built.text(), fs::read(built.decode("symbol-order")).unwrap());
        let (twin, shared) = (built.path("twin"), built.path("shared.debug"));
        fs::copy(&built.program, &twin).unwrap();
        tool!("dwz", "-m", shared, built.program, twin);
        fs::remove_file(twin).unwrap();
        let debug = strip(&built);
        etmtrace!("decode", built.data, "-f", "gcov", "-o", built.path("none"))
            .expect(1, &["no debug information", "-g"]);
        etmtrace!("decode", built.data, "-f", "symbol-order").expect(1, &["no symbols"]);
        assert!(!built.path("none").exists());

        let by_id =
            etmtrace!("decode", built.data, "-f", "llvm-text", "--symdir", built.path("away"));
        assert_eq!(by_id.stdout, if flags.len() == 1 { &expected } else { "" });

        let mini = built.path("mini");
        tool!("objcopy", "--strip-debug", debug, mini);
        tool!("xz", mini);
        tool!(
            "objcopy",
            "--add-section",
            format!(".gnu_debugdata={}.xz", mini.display()),
            built.program
        );
        assert_eq!(fs::read(built.decode("symbol-order")).unwrap(), order);

        tool!("objcopy", "--add-gnu-debuglink", debug, built.program);
        fs::rename(built.path("away"), built.path(".debug")).unwrap();
        assert_eq!(built.text(), expected);
        let debug = built.path(".debug/anything");
        etmtrace!("decode", built.data, "-f", "llvm", "-o", debug).expect(1, &["also an input"]);
        fs::copy(&Built::ratios(ARCH, tools::compiler, &["-g", "-O1"]).program, debug).unwrap();
        etmtrace!("decode", built.data, "-f", "llvm-text").expect(1, &["no debug information"]);
    }
}

#[test]
#[ignore = "needs clang-19, curl and qemu-user"]
fn debuginfod_is_asked_once_for_what_is_not_here() {
    let built = Built::with_clang(ARCH, &[]);
    let (expected, id) = (built.text(), image(&built.program).build_id.unwrap());
    let (counts, debug) = (built.decode("counts"), strip(&built));
    let files = [
        ("executable", fs::read(&built.program).unwrap()),
        ("debuginfo", fs::read(debug).unwrap()),
    ];
    fs::remove_file(&built.program).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let server = std::thread::spawn(move || {
        for (artifact, file) in &files {
            for (prefix, status, body) in
                [("empty", "404 Not Found", &[][..]), ("full", "200 OK", file)]
            {
                let (mut stream, _) = listener.accept().unwrap();
                let request = BufReader::new(&stream).lines().map(Result::unwrap);
                let request: Vec<String> = request.take_while(|line| !line.is_empty()).collect();
                assert_eq!(request[0], format!("GET /{prefix}/buildid/{id}/{artifact} HTTP/1.1"));
                write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n", body.len())
                    .unwrap();
                stream.write_all(body).unwrap();
            }
        }
        listener
    });
    let decode = || {
        let mut command = etmtrace_command();
        command.arg("decode").arg(&counts).args(["-f", "llvm-text"]).env("no_proxy", "*");
        command
            .env("DEBUGINFOD_URLS", format!("{url}/empty {url}/full/"))
            .env("DEBUGINFOD_TIMEOUT", "5");
        Outcome::of(command.env("DEBUGINFOD_CACHE_PATH", built.path("cache"))).expect(0, &[]).stdout
    };
    assert_eq!(decode(), expected);
    let listener = server.join().unwrap();
    assert_eq!(decode(), expected);
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err(), "the cache was not used");
}

#[test]
#[ignore = "needs clang-19, gcc and qemu-user"]
fn check_and_decode_name_the_flags_to_add() {
    let good = Built::with_clang(ARCH, &[]);
    let report = etmtrace!("check", good.program).expect(0, &[]).stdout;
    assert!(report.contains(&image(&good.program).build_id.unwrap().to_string()), "{report}");
    let outcome = etmtrace!("decode", good.data, "-f", "llvm", "-o", good.path("all/"));
    outcome.expect(0, &["8 functions", "% of the counts found no line"]);
    assert!(good.path("all/ratios.prof").exists());

    let bare = Built::ratios(ARCH, tools::clang, &["-Wl,--build-id=none"]);
    etmtrace!("check", bare.program)
        .expect(1, &["-gline-tables-only -fdebug-info-for-profiling -Wl,--build-id"]);
    let lines_only = Built::ratios(ARCH, tools::clang, &["-gline-tables-only"]);
    etmtrace!("check", lines_only.program).expect(1, &["-fdebug-info-for-profiling"]);
    for built in [bare, lines_only] {
        etmtrace!("decode", built.data, "-f", "llvm-text")
            .expect(1, &["-fdebug-info-for-profiling"]);
    }
    let no_discriminators = Built::ratios(ARCH, tools::clang, &["-g"]);
    etmtrace!("check", no_discriminators.program).expect(1, &["-fdebug-info-for-profiling"]);
    etmtrace!("decode", no_discriminators.data, "-f", "llvm-text")
        .expect(0, &["-fdebug-info-for-profiling"]);
    etmtrace!("check", Built::ratios(ARCH, tools::compiler, &[]).program).expect(1, &["with -g\n"]);
}

#[test]
#[ignore = "needs g++ and llvm-19"]
fn inline_stacks_of_cpp_are_those_of_llvm_symbolizer() {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (folder.path().join("sort.cc"), folder.path().join("sort"));
    let code = "#include <algorithm>\n#include <map>\n#include <vector>\n\
        int main(int n, char **) { std::vector<int> v(n); std::map<int, int> m; \
        std::sort(v.begin(), v.end()); for (int x : v) m[x]++; return m.size(); }";
    fs::write(&source, code).unwrap();
    for compiler in ["g++", "clang++-19"] {
        tool!(compiler, "-O2", "-g", source, "-o", program);
        let (image, loader) = (image(&program), DiskLoader::new(Vec::new()));
        let symbols = Symbols::new(&image, &loader);
        let ranges = symbols.table().symbols().iter().map(|symbol| &symbol.addresses);
        let all: Vec<ElfAddress> =
            ranges.flat_map(|at| (at.start.0..at.end.0).step_by(3)).map(ElfAddress).collect();
        let functions = symbols.functions(&all);
        let known: Vec<_> = all.iter().filter_map(|&at| Some((at, functions.at(at)?))).collect();
        assert!(known.len() > all.len() * 9 / 10);
        let mut symbolizer = Command::new("llvm-symbolizer-19");
        symbolizer.args(["--no-demangle", "--obj"]).arg(&program);
        let listing =
            tools::run(symbolizer.args(known.iter().map(|(at, _)| format!("{at:#x}")))).unwrap();
        for ((at, function), stack) in known.iter().zip(listing.split("\n\n")) {
            let lines: Vec<&str> = stack.lines().collect();
            let frame = |pair: &[&str]| {
                (pair[0].to_owned(), pair[1].rsplit(':').nth(1).unwrap().parse().unwrap())
            };
            let mut theirs: Vec<(String, u32)> = lines.chunks(2).map(frame).collect();
            let frames = function.frames(*at);
            let ours: Vec<_> = frames
                .map(|f| (String::from_utf8_lossy(&f.scope.name).into_owned(), f.position.line))
                .collect();
            // It names the outermost frame after the symbol, with a suffix such as `.isra.0`.
            theirs.last_mut().unwrap().0 = String::from_utf8_lossy(&function.scopes[0].name).into();
            assert_eq!(ours, theirs, "{compiler} at {at:x}");
        }
    }
}

#[test]
fn damaged_debug_information_never_panics() {
    let (path, loader) = (sample("primes"), DiskLoader::new(Vec::new()));
    let whole = fs::read(&path).unwrap();
    let (counts, _) =
        etmtrace_aggregate::counts_file::read(&fs::read(sample("primes.v1.counts")).unwrap())
            .unwrap();
    let (mut random, mut fit) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..3000 {
        let mut bytes = whole.clone();
        for _ in 0..4 {
            bytes[random.usize(..whole.len())] = [0, 0xff, random.u8(..)][random.usize(..3)];
        }
        let Ok(image) = Image::parse(&path, bytes.into()) else { continue };
        let symbols = Symbols::new(&image, &loader);
        let execution =
            etmtrace_aggregate::Execution::new(counts.profiles().next().unwrap(), &symbols);
        fit += usize::from(etmtrace_aggregate::lines::LineProfile::for_llvm(&execution).is_ok());
        let _ = (
            etmtrace_aggregate::BoltProfile::new(&execution),
            etmtrace_aggregate::SymbolOrder::new(&execution),
        );
    }
    assert!((500..2900).contains(&fit), "{fit}");
}
