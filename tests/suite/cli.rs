//! What the command line promises: outputs, finding binaries, exit codes and messages.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use etmtrace_fixtures::{Arch, EtmSetup, Process, Scenario, Sink, Truth, Unit, synthetic};
use tempfile::{TempDir, tempdir};

use crate::generated::record_synthetic;
use crate::pt_rules;
use crate::support::*;

fn etm() -> Unit {
    Unit::Etm(EtmSetup::new(Sink::Etr))
}

/// A recording of two unrelated processes.
fn two_programs(names: [&str; 2]) -> (TempDir, PathBuf, Truth) {
    let folder = tempdir().unwrap();
    let runs = [0, 1].map(|index| {
        let path = folder.path().join(names[index]);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        synthetic::run(Arch::Aarch64, index as u64, 1, 2000, &path).unwrap()
    });
    let scenario = Scenario {
        processes: runs.iter().map(|run| Process::of(run, 0)).collect(),
        ..Scenario::single(&runs[0])
    };
    let path = folder.path().join("perf.data");
    let truth = scenario.record(etm(), &path).unwrap();
    (folder, path, truth)
}

fn names_in(folder: &Path) -> Vec<String> {
    entries(folder).iter().map(|path| name_of(path).to_owned()).collect()
}

#[test]
fn the_readme_sample_gives_its_true_counts() {
    let outcome = etmtrace!(
        "decode",
        sample("primes.data"),
        "--symdir",
        sample(""),
        "--binary-filter",
        "primes",
        "--strict"
    );
    let outcome = outcome.expect(0, &["/usr/local/bin/primes", "Lost: nothing"]);
    let (counts, comments) = outcome.stdout.split_once("// ").unwrap();
    assert_eq!(counts, fs::read_to_string(sample("primes.truth")).unwrap());
    assert!(
        comments.starts_with("build_id: 0x")
            && comments.ends_with("\n// /usr/local/bin/primes\n\n")
    );
}

#[test]
fn several_binaries_need_a_filter_or_a_folder() {
    let (folder, data, truth) = two_programs(["alpha", "beta"]);
    let (file, profiles) = (folder.path().join("out.txt"), folder.path().join("profiles/"));
    etmtrace!("decode", data, "-o", file).expect(1, &["--binary-filter", "%  /", "alpha", "beta"]);
    etmtrace!("decode", data, "-o", file, "--binary-filter", "gamma")
        .expect(1, &["matches no recorded path", "alpha"]);
    assert!(!file.exists());
    etmtrace!("decode", data, "-o", file, "--binary-filter", "bet.$")
        .expect(0, &["(not selected)"]);
    assert!(
        fs::read_to_string(&file)
            .unwrap()
            .starts_with(&truth.binaries[&folder.path().join("beta")].autofdo())
    );
    etmtrace!("decode", data, "-o", profiles).expect(0, &[]);
    assert_eq!(names_in(&profiles), ["alpha.txt", "beta.txt"]);
}

#[test]
fn one_file_takes_the_recorded_command() {
    let folder = tempdir().unwrap();
    let runs = [1, 2].map(|seed| {
        synthetic::run(Arch::Aarch64, seed, 1, 2000, &folder.path().join(format!("p{seed}")))
            .unwrap()
    });
    let mut scenario = Scenario::single(&runs[0]);
    scenario.processes[0]
        .programs
        .push(etmtrace_fixtures::Program { run: &runs[1], shift: 1 << 32 });
    scenario.record(etm(), &folder.path().join("perf.data")).unwrap();
    assert!(
        etmtrace!("decode", folder.path())
            .expect(0, &["recorded command"])
            .stdout
            .ends_with("/p1\n\n")
    );
    fs::remove_file(folder.path().join("p1")).unwrap();
    etmtrace!("decode", folder.path())
        .expect(1, &["recorded command has no profile", "p1", "--symdir"]);
}

#[test]
fn recorded_names_stay_text_and_never_collide() {
    let (folder, data, _) = two_programs(["a/x\n1-2:3 $(y)", "b/x\n1-2:3 $(y)"]);
    let profiles = folder.path().join("profiles/");
    assert!(!etmtrace!("decode", data, "-o", profiles).expect(0, &[]).stderr.contains("\n1-2"));
    assert_eq!(entries(&profiles).len(), 2);
    for file in entries(&profiles) {
        assert!(name_of(&file).starts_with("x_1-2_3___y_-") && name_of(&file).len() == 13 + 40 + 4);
        assert!(fs::read_to_string(&file).unwrap().ends_with("x\\n1-2:3 $(y)\n\n"));
    }
}

#[test]
fn binaries_are_found_by_build_id_and_another_build_is_never_used() {
    let (folder, data, _) = two_programs(["alpha", "beta"]);
    let (alpha, symbols) = (folder.path().join("alpha"), folder.path().join("symbols/deep"));
    let expected = etmtrace!("decode", data, "--binary-filter", "alpha").expect(0, &[]).stdout;
    let id = &expected.split("0x").nth(1).unwrap()[..40];
    fs::create_dir_all(&symbols).unwrap();
    fs::rename(&alpha, symbols.join("renamed")).unwrap();
    etmtrace!("decode", data, "--binary-filter", "alpha")
        .expect(1, &["alpha", id, "not found", "--symdir"]);
    fs::copy(folder.path().join("beta"), &alpha).unwrap();
    etmtrace!("decode", data, "--binary-filter", "alpha").expect(1, &[id, "another build"]);

    etmtrace!("decode", data).expect(0, &["missing binary", id, "% "]);
    etmtrace!("decode", data, "--strict").expect(1, &["--strict"]);
    etmtrace!("decode", data, "--strict", "--binary-filter", "beta").expect(0, &["Passed over"]);

    let found = etmtrace!(
        "decode",
        data,
        "--binary-filter",
        "alpha",
        "--symdir",
        folder.path().join("symbols")
    );
    assert_eq!(found.expect(0, &[]).stdout, expected);
    let cached = folder.path().join(".debug/.build-id").join(&id[..2]).join(&id[2..]);
    fs::create_dir_all(&cached).unwrap();
    fs::rename(symbols.join("renamed"), cached.join("elf")).unwrap();
    let mut command = etmtrace_command();
    command
        .arg("decode")
        .arg(&data)
        .args(["--binary-filter", "alpha"])
        .env("HOME", folder.path())
        .env_remove("PERF_BUILDID_DIR");
    assert_eq!(Outcome::of(&mut command).expect(0, &[]).stdout, expected);
}

#[test]
fn inputs_add_up_but_a_copy_counts_once() {
    let folder = tempdir().unwrap();
    let (data, _) = record_synthetic(etm(), 1, 500, folder.path());
    let (first, copy) = (folder.path().join("first"), folder.path().join("copy"));
    fs::rename(&data, &first).unwrap();
    fs::copy(&first, &copy).unwrap();
    let (_, second_truth) = record_synthetic(etm(), 1, 900, folder.path());
    let once = etmtrace!("decode", first).expect(0, &[]);
    assert_eq!(etmtrace!("decode", first, copy).expect(0, &["counts once"]).stdout, once.stdout);
    let total = |outcome: &Outcome| {
        outcome.stderr.split(' ').nth(1).unwrap().replace(',', "").parse::<u64>().unwrap()
    };
    let (all, reversed) =
        (etmtrace!("decode", folder.path()), etmtrace!("decode", data, first, "-j", "3"));
    assert_eq!(total(&all), total(&once) + second_truth.instructions);
    assert_eq!(all.stdout, reversed.stdout);
}

#[test]
fn an_output_never_harms_an_input_a_link_or_a_pipe() {
    let folder = tempdir().unwrap();
    let (data, _) = record_synthetic(etm(), 1, 500, folder.path());
    let path = |name: &str| folder.path().join(name);
    let expected = etmtrace!("decode", data).stdout;
    fs::hard_link(&data, path("alias")).unwrap();
    for input in [&data, &path("alias"), &path("prog")] {
        etmtrace!("decode", data, "-o", input).expect(1, &["also an input"]);
    }
    std::os::unix::fs::symlink("old", path("link")).unwrap();
    etmtrace!("decode", data, "-o", path("link")).expect(0, &[]);
    assert!(path("link").is_symlink() && path("old").exists());
    fs::write(path("old"), "old").unwrap();
    etmtrace!("decode", data, "-o", path("link"), "--binary-filter", "nothing").expect(1, &[]);
    assert_eq!(fs::read_to_string(path("old")).unwrap(), "old");
    etmtrace!("decode", data, "-o", path("link")).expect(0, &[]);
    assert!(path("link").is_symlink() && fs::read_to_string(path("old")).unwrap() == expected);

    assert!(Command::new("mkfifo").arg(path("pipe")).status().unwrap().success());
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| fs::read_to_string(path("pipe")).unwrap());
        etmtrace!("decode", data, "-o", path("pipe")).expect(0, &[]);
        assert_eq!(reader.join().unwrap(), expected);
    });
    assert!(fs::metadata(path("pipe")).unwrap().file_type().is_fifo());
    etmtrace!("decode", data, "-o", path("no/such/folder")).expect(1, &["cannot write"]);
    assert_eq!(names_in(folder.path()), ["alias", "link", "old", "perf.data", "pipe", "prog"]);
}

#[test]
fn wrong_inputs_exit_1_and_wrong_usage_exits_2() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("file");
    etmtrace!("decode", file).expect(1, &["file: No such file"]);
    etmtrace!("decode", folder.path()).expect(1, &["holds no perf.data"]);
    for (content, cause) in [
        ("", "empty"),
        ("some text", "--raw"),
        ("PERFILE2", "header is damaged"),
        ("2ELIFREP", "big-endian"),
    ] {
        fs::write(&file, content).unwrap();
        etmtrace!("decode", file).expect(1, &[cause]);
    }
    let data = sample("primes.data");
    etmtrace!("decode", data, "--symdir", "/no/such/folder").expect(1, &["--symdir"]);
    etmtrace!("dump", data, "--ranges", "--stream", "cpu9").expect(1, &["cpu0"]);
    etmtrace!("decode", data, "--binary-filter", "(").expect(2, &["unclosed group"]);
    etmtrace!("decode", data, "--jobs", "0").expect(2, &[]);
    etmtrace!("decode", data, "--raw", "pt", "--image", "prog@4000ab").expect(2, &["0x4000ab"]);
    etmtrace!("dump", data).expect(2, &["--ranges"]);
}

#[test]
fn bare_trace_is_read_against_part_of_a_file() {
    use pt_rules::{CODE, PGD, PSB, PSBEND, T, pge};
    let folder = tempdir().unwrap();
    let (trace, code) = (folder.path().join("trace"), folder.path().join("co:de@1"));
    fs::write(&trace, [PSB, PSBEND, &pge(0x1000), T, PGD].concat()).unwrap();
    fs::write(&code, [&[0xcc; 0x20], CODE].concat()).unwrap();
    let image = format!("{}:0x20:48@0x1000", code.display());
    let dump = |mode| {
        etmtrace!("dump", trace, mode, "--raw", "pt", "--image", image).expect(0, &[]).stdout
    };
    assert_eq!(dump("--ranges"), "# stream trace\n1000 1006 2\n1010 1014 3\n1006 1008 1\n");
    assert_eq!(dump("--branches"), "# stream trace\n1001 1010 call\n1013 1006 return\n");
    assert!(
        dump("--packets").ends_with("12 5100100000 TipPge(1000)\n17 06 Tnt(T)\n18 01 TipPgd()\n")
    );
    let profile = etmtrace!("decode", trace, "--raw", "pt", "--image", image).expect(0, &[]).stdout;
    assert!(profile.starts_with("3\n20-21:1\n26-26:1\n30-33:1\n0\n2\n21->30:1\n33->26:1\n"));
    etmtrace!("decode", trace, "--raw", "pt").expect(1, &["--image"]);
}

#[test]
fn a_closed_pipe_ends_a_listing_quietly() {
    let mut command = etmtrace_command();
    command
        .arg("dump")
        .arg(sample("primes.data"))
        .arg("--packets")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}
