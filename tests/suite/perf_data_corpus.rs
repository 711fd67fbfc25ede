//! Real perf.data files of every age, against perf's count of their records.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use etmtrace_decode::Cache;
use etmtrace_fixtures::{TrueCounts, tools};

use crate::support::*;

fn record_counts(path: &str) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::new();
    for line in etmtrace!("dump", corpus(path), "--records").expect(0, &[]).stdout.lines() {
        assert!(!line.ends_with("damaged") && !line.starts_with('#'), "{path}: {line}");
        *counts.entry(line.split(' ').nth(1).unwrap().to_owned()).or_default() += 1;
    }
    counts
}

fn parse_counts<'a>(entries: impl Iterator<Item = &'a str>) -> BTreeMap<String, u64> {
    entries
        .map(|entry| entry.split_once(['=', ' ']).unwrap())
        .map(|(name, count)| (name.into(), count.parse().unwrap()))
        .collect()
}

#[test]
#[ignore = "needs the corpus"]
fn every_uncompressed_file_has_the_records_that_perf_counted() {
    let table = fs::read_to_string(corpus("perf-data/records.tsv")).unwrap();
    for (file, counts) in table.lines().skip(1).map(|line| line.split_once('\t').unwrap()) {
        let path = format!("perf-data/{file}");
        if file.contains("compressed") {
            etmtrace!("decode", corpus(&path)).expect(1, &["compressed", "-z"]);
        } else {
            assert_eq!(record_counts(&path), parse_counts(counts.split(' ')), "{file}");
        }
    }
    for folder in ["quipper-file", "quipper-pipe", "memgaze-ptwrite"] {
        let expected = fs::read_to_string(corpus(&format!("intel/{folder}/records.txt"))).unwrap();
        assert_eq!(
            record_counts(&format!("intel/{folder}/perf.data")),
            parse_counts(expected.lines())
        );
    }
}

/// What perf prints of the samples of a recording's first event.
fn perf_script(path: &Path, fields: &str) -> String {
    let home = tempfile::tempdir().unwrap();
    tools::run(
        Command::new("perf")
            .args(["script", "-f", "-G", "-F", fields, "-i"])
            .arg(path)
            .env("HOME", home.path()),
    )
    .unwrap()
}

#[test]
#[ignore = "needs the corpus and perf"]
fn samples_fall_in_the_binaries_that_perf_puts_them_in() {
    for name in [
        "callgraph-3.8",
        "forkexit-3.8",
        "remmap-3.2",
        "branch-4.14",
        "proc.map.timeout-3.18",
        "callgraph_and_branch-3.8",
    ] {
        let path = corpus(&format!("perf-data/quipper-{name}.data"));
        let is_user_file = |path: &str| {
            path.starts_with('/')
                && !path.starts_with("/tmp/perf-")
                && !path.starts_with("//")
                && !path.ends_with(".ko")
        };
        let mut expected: BTreeMap<String, u64> = BTreeMap::new();
        for line in perf_script(&path, "ip,dso").lines() {
            *expected
                .entry(line.split_once('(').unwrap().1.strip_suffix(')').unwrap().into())
                .or_default() += 1;
        }
        expected.retain(|path, _| is_user_file(path));
        let recording = open(&path);
        let weights = decode(&recording, Cache::Normal, None, 1).weights().collect::<Vec<_>>();
        let named = weights
            .into_iter()
            .map(|(id, samples)| (recording.binary(id).path.to_str().unwrap().to_owned(), samples));
        assert_eq!(
            named
                .filter(|(path, samples)| is_user_file(path) && *samples > 0)
                .collect::<BTreeMap<_, _>>(),
            expected,
            "{name}"
        );
    }
}

#[test]
#[ignore = "needs the corpus and perf"]
fn branch_stacks_give_the_branches_that_perf_lists_and_the_ranges_between_them() {
    let (path, binary) = (corpus("perf-data/quipper-branch-4.14.data"), "/lib64/ld-2.23.so");
    let (mut ranges, mut branches) = (BTreeMap::new(), BTreeMap::new());
    for line in perf_script(&path, "brstackoff,dso").lines() {
        let mut newer_source = 0;
        for entry in line.split_whitespace().filter(|entry| entry.starts_with("0x")) {
            let offset = |end: &str| match end.split_once('(').unwrap() {
                (hex, file) if file.starts_with(binary) => {
                    u64::from_str_radix(&hex[2..], 16).unwrap()
                }
                _ => 0,
            };
            let (from, to) =
                entry.split_once(")/").map(|(from, to)| (offset(from), offset(to))).unwrap();
            *branches.entry((from, to)).or_default() += 1;
            if to != 0 && newer_source >= to {
                *ranges.entry((to, newer_source)).or_default() += 1;
            }
            newer_source = from;
        }
    }
    branches.remove(&(0, 0));
    let expected = TrueCounts { ranges, branches }.autofdo();
    let (ranges, branches) = expected.split_once("\n0\n").unwrap();
    let found = etmtrace!("decode", path, "--binary-filter", binary)
        .expect(0, &["sampled, not traced"])
        .stdout;
    assert!(
        ranges.lines().count() > 10 && found.starts_with(ranges) && found.contains(branches),
        "{found}{expected}"
    );
    etmtrace!("decode", path, sample("primes.data")).expect(1, &["traced and sampled"]);
}
