//! Counts files keep, merge and convert without losing anything.

use std::fs;

use etmtrace_aggregate::lines::{Body, LineCount, LineProfile, Place};
use etmtrace_aggregate::{Counts, History, counts_file, llvm};
use etmtrace_fixtures::{Arch, EtmSetup, Sink, Unit};
use tempfile::tempdir;

use crate::built::{Built, entries_in, tool};
use crate::generated::record_synthetic;
use crate::support::*;

/// Users have files like this one. It is never to be written again.
const STORED: &str = "primes.v1.counts";

#[test]
fn the_stored_file_of_version_1_opens_whole() {
    let recorded =
        etmtrace!("decode", sample("primes.data"), "--symdir", sample("")).expect(0, &[]);
    let stored = etmtrace!("decode", sample(STORED)).expect(0, &[]);
    assert!(stored.stdout.starts_with(&fs::read_to_string(sample("primes.truth")).unwrap()));
    assert_eq!((stored.stdout, stored.stderr), (recorded.stdout, recorded.stderr));
    // Its fingerprint still names its recording.
    etmtrace!("decode", sample(STORED), sample("primes.data"))
        .expect(1, &["share a recording", STORED]);
}

#[test]
fn the_stored_file_with_every_field_opens_whole() {
    let outcome = etmtrace!("decode", sample("fields.v1.counts")).expect(
        0,
        &[
            "Counted 300 samples",
            "2 gaps  missing binary: /lib/b; find it",
            "Suspect: 5 odd jumps",
            "recorded command, /a",
        ],
    );
    assert!(
        outcome.stdout.starts_with("1\n10-18:200\n1\n14:299\n3\n0->10:1\n18->0:2\n18->10:199\n"),
        "{}",
        outcome.stdout
    );
    etmtrace!("decode", sample("fields.v1.counts"), "--strict", "--binary-filter", "c$")
        .expect(0, &["Passed over"]);
}

#[test]
fn counts_convert_as_their_recording_does() {
    let folder = tempdir().unwrap();
    for (format, file) in [
        ("llvm", "primes.prof"),
        ("gcov", "primes.afdo"),
        ("llvm-text", ""),
        ("bolt", ""),
        ("symbol-order", ""),
    ] {
        let [recorded, stored] = ["primes.data", STORED].map(|input| {
            let mut command = etmtrace_command();
            command
                .arg("decode")
                .arg(sample(input))
                .args(["-f", format, "--symdir"])
                .arg(sample(""));
            let outcome = Outcome::of(command.current_dir(&folder)).expect(0, &[file]);
            fs::read(folder.path().join(file)).unwrap_or(outcome.stdout.into())
        });
        assert!(!stored.is_empty() && recorded == stored, "{format}");
        etmtrace!("decode", sample(STORED), "-f", format, "-o", "-")
            .expect(1, &["needs the ELF file", "--symdir"]);
    }
    let text =
        etmtrace!("decode", sample(STORED), "-f", "llvm-text", "--symdir", sample("")).stdout;
    assert_eq!(entries_in(&text), [("_start", 1), ("is_prime", 1998), ("primes_below", 1)].into());
    etmtrace!("decode", sample(STORED), "--gcc-version", "12").expect(2, &["--format gcov"]);
    etmtrace!("dump", sample(STORED), "--ranges").expect(1, &["holds no trace"]);
    etmtrace!("check", sample("primes")).expect(0, &[]);
    etmtrace!("check", sample(STORED)).expect(1, &["not an ELF file"]);
}

#[test]
fn merging_is_exact_in_any_order_and_counts_nothing_twice() {
    let folder = tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let merge = |inputs: &[&str], output: &str| {
        let mut command = etmtrace_command();
        Outcome::of(
            command
                .current_dir(&folder)
                .arg("decode")
                .args(inputs)
                .args(["-f", "counts", "-o", output]),
        )
    };
    let merged = |inputs: &[&str], output: &str| {
        merge(inputs, output).expect(0, &[]);
        fs::read(path(output)).unwrap()
    };
    for (name, blocks) in [("a", 300), ("b", 500), ("c", 700)] {
        let (data, _) =
            record_synthetic(Unit::Etm(EtmSetup::new(Sink::Etr)), 1, blocks, folder.path());
        fs::rename(data, path(name)).unwrap();
    }
    let all = merged(&["a", "b", "c"], "abc");
    fs::create_dir(path("parts")).unwrap();
    merged(&["c", "a"], "parts/ca");
    merged(&["b"], "parts/b");
    assert!(merged(&["parts"], "out") == all && merged(&["b", "parts/ca"], "out") == all);
    assert!(merged(&["abc", "out"], "twice") == all);
    for input in ["a", "b", "c", "a"] {
        merge(&[input], "collected/").expect(0, &[]);
    }
    assert!(merged(&["collected"], "out") == all);
    merge(&["abc", "parts/b"], "no").expect(1, &["parts/b and abc share a recording"]);
    merge(&["abc"], "abc").expect(1, &["also an input"]);
    merge(&["abc", sample("fields.v1.counts").to_str().unwrap()], "no")
        .expect(1, &["traced and sampled"]);
    fs::write(path("cut"), &all[..all.len() - 1]).unwrap();
    merge(&["cut"], "no").expect(1, &["cut: ", "damaged"]);
    counts_file::write(
        &Counts::default(),
        &History::default(),
        &mut fs::File::create(path("empty")).unwrap(),
    )
    .unwrap();
    merge(&["empty"], "no").expect(1, &[]);
    assert!(!path("no").exists());
}

#[test]
fn stored_counts_know_that_their_command_is_missing() {
    let (counts, mut history) =
        counts_file::read(&fs::read(sample("fields.v1.counts")).unwrap()).unwrap();
    history.commands = [etmtrace_aggregate::Identity::Path("/lib/b".into())].into();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    counts_file::write(&counts, &history, &mut file).unwrap();
    etmtrace!("decode", file.path()).expect(1, &["recorded command has no profile", "/lib/b"]);
}

#[test]
#[ignore = "needs clang-19, llvm-19 and qemu-user"]
fn builds_without_an_id_are_not_mixed() {
    let built = Built::with_clang(Arch::Aarch64, &["-Wl,--build-id=none"]);
    let other = Built::with_clang(Arch::Aarch64, &["-Wl,--build-id=none", "-O0"]);
    let (whole, text) = (built.path("whole"), built.text());
    // Counted against a stripped copy, converted against the whole one.
    fs::copy(&built.program, &whole).unwrap();
    tool!("llvm-strip-19", built.program);
    let counts = built.decode("counts");
    fs::rename(&whole, &built.program).unwrap();
    assert_eq!(etmtrace!("decode", counts, "-f", "llvm-text").expect(0, &[]).stdout, text);

    fs::copy(&other.program, &built.program).unwrap();
    etmtrace!("decode", counts, "-f", "llvm-text").expect(1, &["not the build that was counted"]);
    let data = built.path("rebuilt.data");
    etmtrace_fixtures::profiles::record(Arch::Aarch64, &built.program, &[], &data).unwrap();
    etmtrace!("decode", counts, data).expect(1, &["another build of", "--build-id"]);
}

#[test]
fn autofdo_is_scaled_only_when_its_counts_need_it() {
    let folder = tempdir().unwrap();
    let (counts, history) = counts_file::read(&fs::read(sample(STORED)).unwrap()).unwrap();
    let (mut profile, file) = (counts.into_iter().next().unwrap(), folder.path().join("long"));
    profile.weight = u64::MAX;
    profile.edges.clear();
    // Each span fits, but the instruction that they share does not.
    let span = |first, last| {
        let [first, last] = [first, last].map(etmtrace_decode::FileOffset);
        etmtrace_aggregate::Span { first, last }
    };
    for (second, text, note) in [
        (0x18, "805306368\n18-20:805306368\n30-30:1\n", ""),
        (0x14, "402653184\n14-20:402653184\n30-30:1\n", "divided by 2 "),
    ] {
        profile.spans =
            vec![(span(0x10, 0x14), 3 << 28), (span(second, 0x20), 3 << 28), (span(0x30, 0x30), 1)];
        let counts = [profile.clone()].into_iter().collect();
        counts_file::write(&counts, &history, &mut fs::File::create(&file).unwrap()).unwrap();
        assert!(
            etmtrace!("decode", file)
                .expect(0, &[note])
                .stdout
                .starts_with(&format!("3\n10-14:{text}"))
        );
        assert!(etmtrace!("decode", file, "--no-scale").stdout.starts_with("3\n10-14:805306368\n"));
    }
}

#[test]
#[ignore = "needs llvm-19"]
fn names_cannot_break_out_of_llvm_text() {
    let names: [&[u8]; 9] =
        [b"a\nb:1:1", b" 1: 5", b"#x", b"[a @ b]", b"!x", b"7up", b"a:1 b", b"-[a b:]", b"\xff\r"];
    let place = Place { line: 1, discriminator: 0 };
    let line = LineCount { count: 9, calls: names.iter().map(|&name| (name.into(), 1)).collect() };
    let leaf = Body { total: 9, lines: [(place, line)].into(), ..Body::default() };
    let body = Body {
        inlined: names.iter().map(|&name| ((place, name.into()), leaf.clone())).collect(),
        ..leaf
    };
    let functions = names.iter().map(|&name| (name.into(), body.clone())).collect();
    let folder = tempdir().unwrap();
    let (ours, theirs) = (folder.path().join("ours"), folder.path().join("theirs"));
    llvm::write_text(
        &LineProfile { functions, ..LineProfile::default() },
        &mut fs::File::create(&ours).unwrap(),
    )
    .unwrap();
    tool!("llvm-profdata-19", "merge", "--sample", "--text", ours, "-o", theirs);
    let words = |path| {
        let mut words: Vec<Vec<u8>> =
            fs::read(path).unwrap().split(u8::is_ascii_whitespace).map(Vec::from).collect();
        words.sort();
        words
    };
    assert_eq!(
        fs::read(&theirs).unwrap().iter().filter(|&&byte| byte == b'\n').count(),
        9 * (2 + 9 * 2)
    );
    assert!(words(&ours) == words(&theirs));
}
