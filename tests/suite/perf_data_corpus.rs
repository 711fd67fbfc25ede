//! Real perf.data files of every age, against perf's count of their records.

use std::collections::BTreeMap;
use std::fs;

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
            etmtrace!("decode", corpus(&path)).expect(1, &["no hardware trace"]);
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
