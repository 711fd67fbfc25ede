//! Each consumer applies our file, and finds the program's true counts in it.

use std::fs;
use std::path::Path;
use std::process::Command;

use etmtrace_decode::BranchKind;
use etmtrace_fixtures::tools::{self, PROFILING_FLAGS};
use etmtrace_fixtures::workloads::Workload;
use etmtrace_fixtures::{Arch, profiles};

use crate::built::*;
use crate::support::*;

const ARCHES: [Arch; 2] = [Arch::X86_64, Arch::Aarch64];

fn clang_ir(profile: &Path, flags: &[&str]) -> String {
    let mut clang = tools::clang(Arch::X86_64, "-".as_ref());
    clang.args(PROFILING_FLAGS).args(["-S", "-emit-llvm", "-Werror"]).args(flags);
    clang.arg(format!("-fprofile-sample-use={}", profile.display()));
    tools::run(clang.arg(tools::program("ratios.c"))).unwrap()
}

/// The two-way branch weights in LLVM IR, the lesser first.
fn weights(ir: &str) -> Vec<[u64; 2]> {
    let pair = |line: &str| {
        let (a, b) = line
            .split_once("\"branch_weights\", i32 ")?
            .1
            .strip_suffix('}')?
            .split_once(", i32 ")?;
        let [a, b] =
            [a, b].map(|weight| weight.parse::<i32>().ok().map(|weight| u64::from(weight as u32)));
        Some([a?.min(b?), a?.max(b?)])
    };
    ir.lines().filter_map(pair).collect()
}

#[test]
#[ignore = "needs clang-19, llvm-19 and qemu-user"]
fn clang_gets_the_true_branch_weights() {
    for arch in ARCHES {
        let built = Built::with_clang(arch, &[]);
        assert_true_calls(&built.text());
        for format in ["llvm", "llvm-text"] {
            let ir = clang_ir(&built.decode(format), &["-fsample-profile-use-profi"]);
            assert!(weights(&ir).contains(&[75, 800]), "{:?}", weights(&ir));
        }
        // LLVM reads both formats alike, and would have worked out the same summary.
        let show = |format| {
            tool!(
                "llvm-profdata-19",
                "show",
                "--sample",
                "--detailed-summary",
                built.decode(format)
            )
        };
        let text = |format| {
            tool!(
                "llvm-profdata-19",
                "merge",
                "--sample",
                "--text",
                built.decode(format),
                "-o",
                "-"
            )
        };
        assert_eq!(text("llvm"), text("llvm-text"));
        let summary = |format| show(format).split_once("Total functions").unwrap().1.to_owned();
        assert_eq!(summary("llvm"), summary("llvm-text"));
    }
}

#[test]
#[ignore = "needs clang-19, llvm-19 and qemu-user"]
fn counts_past_32_bits_keep_their_ratios() {
    let built = Built::with_clang(Arch::X86_64, &[]);
    let (long, output) = (built.multiplied(100_000_000), built.path("out"));
    let has_ratio = || {
        let is_true =
            |[rare, common]: [u64; 2]| (rare as f64 / common as f64 - 75.0 / 800.0).abs() < 1e-6;
        weights(&clang_ir(&output, &[])).into_iter().any(is_true)
    };
    for format in ["llvm", "llvm-text"] {
        etmtrace!("decode", long, "-f", format, "-o", output).expect(0, &["divided by 94 "]);
        assert!(has_ratio());
    }
    let exact =
        etmtrace!("decode", long, "-f", "llvm-text", "-o", output, "--no-scale").expect(0, &[]);
    assert!(!exact.stderr.contains("divided") && !has_ratio());
    assert_eq!(entries_in(&fs::read_to_string(&output).unwrap())["often"], 87_500_000_000);
    assert!(
        etmtrace!("decode", long).expect(0, &["divided by 94 "]).stdout.contains(":79787234\n")
    );
}

#[test]
#[ignore = "needs clang-19 and qemu-user"]
fn functions_that_never_ran_are_cold_only_on_request() {
    let built = Built::with_clang(Arch::X86_64, &[]);
    let unknown = "\"function_entry_count\", i64 -1}";
    assert!(clang_ir(&built.decode("llvm"), &[]).contains(unknown));
    etmtrace!("decode", built.data, "-f", "llvm", "--mark-cold", "-o", built.path("cold"))
        .expect(0, &[]);
    let ir = clang_ir(&built.path("cold"), &[]);
    assert!(!ir.contains(unknown) && ir.contains("\"function_entry_count\", i64 0}"));
}

#[test]
#[ignore = "needs clang-19, llvm-19 and qemu-user"]
fn flow_sensitive_builds_and_unique_names_are_flagged() {
    let flags = ["-mllvm", "-enable-fs-discriminator=true", "-funique-internal-linkage-names"];
    let built = Built::with_clang(Arch::X86_64, &flags);
    let (ours, theirs) = (built.decode("llvm"), built.path("theirs"));
    let sections = tool!("llvm-profdata-19", "show", "--sample", "--show-sec-info-only", ours);
    assert!(sections.contains("{fs-discriminator}") && sections.contains("{uniq}"), "{sections}");
    tools::run(&mut profiles::profgen(&built.program, &built.truth, &theirs).unwrap()).unwrap();
    assert!(profiles::overlap(&theirs, &ours).unwrap() >= 99.0);
}

#[test]
#[ignore = "needs gcc, gcc-11, gcc-aarch64-linux-gnu and qemu-user"]
fn gcc_shows_the_true_counts() {
    for (arch, gcc, reader) in [
        (Arch::X86_64, "gcc-12", "GCC 12 (format version 2)"),
        (Arch::Aarch64, "aarch64-linux-gnu-gcc-12", "GCC 12 (format version 2)"),
        (Arch::X86_64, "gcc-11", "GCC 11 (format version 1)"),
    ] {
        let compile = |output: &Path| {
            let mut command = Command::new(gcc);
            command
                .args(["-O2", "-g", "-Werror", "-o"])
                .arg(output)
                .arg(tools::program("ratios.c"));
            command
        };
        let built = Built::new(arch, compile);
        assert_true_calls(&built.text());
        assert!(
            arch == Arch::Aarch64 || tool!("llvm-nm-19", built.program).contains("guarded.cold")
        );
        let profile = built.path("ratios.afdo");
        etmtrace!("decode", built.data, "-f", "gcov", "-o", profile).expect(0, &[reader]);
        let mut command = compile(&built.path("ratios.o"));
        command.args(["-c", "-fdump-tree-optimized=stdout"]);
        let dump =
            tools::run(command.arg(format!("-fauto-profile={}", profile.display()))).unwrap();
        for count in [75, 800, 875, 125] {
            assert!(dump.contains(&format!("[count: {count}]")), "{gcc} has no {count}:\n{dump}");
        }
    }
}

#[test]
#[ignore = "needs g++ and qemu-user"]
fn gcc_shows_the_true_counts_in_lambdas() {
    let compile = |output: &Path| {
        let mut command = Command::new("g++");
        command.args(["-O2", "-g", "-o"]).arg(output).arg(tools::program("lambdas.cc"));
        command
    };
    let built = Built::new(Arch::X86_64, compile);
    let mut command = compile(&built.path("lambdas.o"));
    command.args(["-c", "-fdump-tree-optimized=stdout"]);
    command.arg(format!("-fauto-profile={}", built.decode("gcov").display()));
    let dump = tools::run(&mut command).unwrap();
    for count in [900, 750] {
        assert!(dump.contains(&format!("[count: {count}]")), "no {count}:\n{dump}");
    }
}

#[test]
#[ignore = "needs qemu-user"]
fn rustc_gets_the_true_branch_weights() {
    let rustc = |output: &Path| {
        let mut command = Command::new("rustc");
        command.env("RUSTC_BOOTSTRAP", "1").args([
            "-O",
            "-Cdebuginfo=1",
            "-Zdebug-info-for-profiling",
        ]);
        command.arg(tools::program("ratios.rs")).arg("-o").arg(output);
        command
    };
    let built = Built::new(Arch::X86_64, rustc);
    assert!(etmtrace!("check", built.program).expect(0, &[]).stdout.contains("rustc"));
    tool!("rustc", "-O", tools::program("ratios.rs"), "-o", built.path("bare"));
    etmtrace!("check", built.path("bare")).expect(1, &["-Cdebuginfo=1"]);
    let (used, ir) =
        (format!("-Zprofile-sample-use={}", built.decode("llvm").display()), built.path("ir"));
    tools::run(rustc(&ir).args(["--emit=llvm-ir", "-Ccodegen-units=1", &used])).unwrap();
    // Without profile inference, LLVM adds one to each weight.
    let weights = weights(&fs::read_to_string(ir).unwrap());
    assert!(weights.contains(&[101, 901]), "{weights:?}");
}

/// BOLT's own profile of `input`, once it has found no mismatch.
fn bolt_data(built: &Built, input: &Path) -> String {
    let (profile, data) = (built.decode_from(input, "bolt"), built.path("fdata"));
    let report =
        tool!("perf2bolt-19", "-aggregate-only", "--pa", "-p", profile, "-o", data, built.program);
    assert!(report.contains("mismatching disassembled function contents: 0 "), "{report}");
    fs::read_to_string(data).unwrap()
}

#[test]
#[ignore = "needs clang-19, lld-19, bolt-19 and qemu-user"]
fn bolt_finds_no_mismatch_and_its_output_runs() {
    for (arch, linker) in [(Arch::X86_64, "-fuse-ld=bfd"), (Arch::Aarch64, "-fuse-ld=lld")] {
        let built = Built::with_clang(arch, &[linker, "-Wl,--emit-relocs"]);
        let data = bolt_data(&built, &built.data);
        // Both sides of the branch, though only one of them is a jump.
        for count in [" 75", " 800"] {
            let is_inside =
                |line: &str| line.matches(" often ").count() == 2 && line.ends_with(count);
            assert!(data.lines().any(is_inside), "{data}");
        }
        let (data, output) = (built.path("fdata"), built.path("bolted"));
        let report = tool!(
            "llvm-bolt-19",
            built.program,
            "-data",
            data,
            "-o",
            output,
            "-reorder-blocks=ext-tsp",
            "-reorder-functions=cdsort"
        );
        assert!(
            !report.contains("invalid") && report.contains("have non-empty execution profile"),
            "{report}"
        );
        profiles::record(arch, &output, &[], &built.path("bolted.data")).unwrap();
    }
}

#[test]
#[ignore = "needs clang-19, lld-19, llvm-19 and qemu-user"]
fn lld_lays_functions_out_in_our_order() {
    let built = Built::with_clang(Arch::X86_64, &[]);
    let file = built.decode("symbol-order");
    let order = fs::read_to_string(&file).unwrap();
    let order: Vec<&str> = order.lines().filter(|name| !name.starts_with('_')).collect();
    let place = |name| order.iter().position(|&other| other == name).unwrap();
    assert!(
        place("main") < place("often")
            && place("often") < place("common")
            && !order.contains(&"never")
    );
    let flag = format!("-Wl,--symbol-ordering-file={}", file.display());
    let ordered = Built::with_clang(Arch::X86_64, &["-ffunction-sections", "-fuse-ld=lld", &flag]);
    let symbols = tool!("llvm-nm-19", "--numeric-sort", "--just-symbol-name", ordered.program);
    assert_eq!(symbols.lines().filter(|name| order.contains(name)).collect::<Vec<_>>(), order);
}

#[test]
#[ignore = "needs clang-19, lld-19, autofdo and qemu-user"]
fn create_gcov_reads_addresses_from_the_first_segment() {
    let built = Built::ratios(Arch::X86_64, tools::clang, &["-gdwarf-4", "-fuse-ld=lld"]);
    let converted = |base| {
        let (text, gcov) = (built.path("text"), built.path("gcov"));
        etmtrace!("decode", built.data, "--address-base", base, "-o", text).expect(0, &[]);
        tool!(
            "create_gcov",
            "--profiler=text",
            "--profile",
            text,
            "--binary",
            built.program,
            "--gcov",
            gcov,
            "-gcov_version=1"
        );
        tool!("dump_gcov", "-gcov_version=1", gcov)
    };
    assert!(converted("segment").contains("head:875") && !converted("file").contains("head:875"));
}

#[test]
#[ignore = "needs clang-19, bolt-19 and qemu-user"]
fn samples_give_each_format_that_can_hold_them() {
    let built = Built::with_clang(Arch::X86_64, &[]);
    let exact = bolt_data(&built, &built.data);
    let branch_samples = built.changed(true, |profile| {
        profile.edges.retain(|(edge, _)| edge.kind != BranchKind::Exception);
        profile.edges.iter_mut().for_each(|(edge, _)| edge.kind = BranchKind::Unspecified);
    });
    assert_true_calls(
        &fs::read_to_string(built.decode_from(&branch_samples, "llvm-text")).unwrap(),
    );
    let inside = |data: &str| {
        let mut lines: Vec<String> =
            data.lines().filter(|line| !line.contains('[')).map(String::from).collect();
        lines.sort();
        lines
    };
    assert_eq!(inside(&bolt_data(&built, &branch_samples)), inside(&exact));

    let timer_samples = built.changed(true, |profile| {
        profile.samples = profile
            .spans
            .drain(..)
            .flat_map(|(span, n)| [(span.first, n), (span.last, n)])
            .collect();
        profile.samples.dedup();
        profile.edges.clear();
    });
    let ir = clang_ir(&built.decode_from(&timer_samples, "llvm"), &["-fsample-profile-use-profi"]);
    assert!(weights(&ir).contains(&[75, 800]), "{:?}", weights(&ir));
    assert!(
        fs::read_to_string(built.decode_from(&timer_samples, "symbol-order"))
            .unwrap()
            .contains("often\n")
    );
    built.decode_from(&timer_samples, "gcov");
    etmtrace!("decode", timer_samples, "-f", "bolt").expect(1, &["no branches", "-j any"]);
}

#[test]
#[ignore = "needs clang-19 and qemu-user"]
fn calls_through_the_plt_reach_their_functions() {
    for arch in ARCHES {
        let built = Built::new(arch, |program| {
            let library = program.with_file_name("libratios.so");
            let mut shared = tools::clang(arch, &library);
            shared.args(PROFILING_FLAGS).args(["-shared", "-fPIC", "-fsemantic-interposition"]);
            tools::run(shared.arg(tools::program("ratios.c"))).unwrap();
            let mut link = tools::clang(arch, program);
            link.args(["-Wl,-z,now".as_ref(), library.as_path()]);
            link
        });
        let outcome =
            etmtrace!("decode", built.data, "-f", "llvm-text", "--binary-filter", "libratios");
        assert_true_calls(&outcome.expect(0, &[]).stdout);
    }
}

fn agrees_with_llvm_profgen(workload: Workload, arch: Arch) {
    let library = workload.library().unwrap();
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!(
        "clang/{}-{}",
        workload.name(),
        arch.name()
    ));
    let objects =
        library.compile(arch, &[&PROFILING_FLAGS[..], &["-fPIC"]].concat(), &cache, true).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let [program, shared, data, ours, theirs] =
        ["program", "libwork.so", "perf.data", "ours", "theirs"]
            .map(|name| fs::canonicalize(folder.path()).unwrap().join(name));
    for linker in ["-fuse-ld=bfd", "-fuse-ld=lld"] {
        tools::run(tools::clang(arch, &shared).args([linker, "-shared"]).args(&objects).arg("-lm"))
            .unwrap();
        for (binary, inputs) in [(&program, &objects[..]), (&shared, std::slice::from_ref(&shared))]
        {
            let mut link = tools::clang(arch, &program);
            link.args([linker, "-pie"])
                .args(PROFILING_FLAGS)
                .args(&library.flags)
                .arg(workload.driver());
            tools::run(link.args(inputs).arg("-lm")).unwrap();
            let truth = profiles::record(arch, &program, &["1"], &data).unwrap();
            tools::run(&mut profiles::profgen(binary, &truth.binaries[binary], &theirs).unwrap())
                .unwrap();
            let filter = format!("/{}$", name_of(binary));
            etmtrace!("decode", data, "-f", "llvm", "-o", ours, "--binary-filter", filter)
                .expect(0, &[]);
            let overlap = profiles::overlap(&theirs, &ours).unwrap();
            println!("{workload:?} {arch:?} {linker} {}: {overlap}%", name_of(binary));
            assert!(overlap >= 99.0);
            etmtrace!("decode", data, "-f", "llvm", "-o", theirs, "--binary-filter", filter, "-j1")
                .expect(0, &[]);
            assert!(fs::read(&ours).unwrap() == fs::read(&theirs).unwrap());
        }
    }
}

#[test]
#[ignore = "needs clang-19, lld-19, llvm-19 and qemu-user"]
fn x86_profiles_of_lua_and_sqlite_agree_with_llvm_profgen() {
    agrees_with_llvm_profgen(Workload::Lua, Arch::X86_64);
    agrees_with_llvm_profgen(Workload::Sqlite, Arch::X86_64);
}

#[test]
#[ignore = "needs clang-19, lld-19, llvm-19, gcc-aarch64-linux-gnu and qemu-user"]
fn arm_profiles_of_lua_and_sqlite_agree_with_llvm_profgen() {
    agrees_with_llvm_profgen(Workload::Lua, Arch::Aarch64);
    agrees_with_llvm_profgen(Workload::Sqlite, Arch::Aarch64);
}
