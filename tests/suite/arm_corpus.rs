//! Real CoreSight recordings, against OpenCSD's decodes of them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use etmtrace_decode::etm::{Address, AddressForm, Packet as Etm};
use etmtrace_decode::{Packet, Recording};

use crate::support::*;

#[test]
#[ignore = "needs the corpus"]
fn every_snapshot_has_the_ranges_that_opencsd_found() {
    let mut compared = 0;
    for snapshot in entries(&corpus("arm/snapshots")) {
        for file in entries(&snapshot.join("expected")) {
            let Some(source) = name_of(&file).strip_suffix(".ranges.xz") else { continue };
            let found = merged_ranges(
                &etmtrace!("dump", snapshot, "--ranges", "--stream", source).expect(0, &[]).stdout,
            );
            let expected = read_xz(&file);
            if name_of(&snapshot) == "ete_ip" {
                // The reference is wrong from line 495 to line 518.
                let lines: Vec<_> = expected.lines().collect();
                assert!(found.starts_with(&merged_ranges(&lines[..494].join("\n"))));
                assert!(found.ends_with(&merged_ranges(&lines[518..].join("\n"))));
                assert!(found.iter().all(|&(_, _, count)| count < 1000), "a range was invented");
            } else {
                assert!(found == merged_ranges(&expected), "{}", file.display());
            }
            compared += found.len();
        }
    }
    assert!(compared > 1_000_000);
}

#[test]
#[ignore = "needs the corpus"]
fn real_traces_count_the_same_with_any_cache_and_split() {
    let totals: BTreeMap<String, u64> = entries(&corpus("arm/snapshots"))
        .iter()
        .map(|path| {
            (
                name_of(path).into(),
                decode_every_way(&open(path)).weights().map(|(_, count)| count).sum(),
            )
        })
        .collect();
    for (name, instructions) in
        [("bugfix-exact-match", 7_581_461), ("juno_r1_1", 40_246), ("maxspec78_commopt0", 6_759)]
    {
        assert_eq!(totals[name], instructions);
    }
    decode_every_way(&open(&corpus("arm/simpleperf/perf_kernel.data")));
}

fn opencsd_name(packet: Etm, header: u8) -> String {
    let form = |address: Address| {
        let set = u8::from(address.thumb);
        match address.form {
            AddressForm::Match(_) => "MATCH".into(),
            AddressForm::Bits(width @ (32 | 64)) => format!("L_{width}IS{set}"),
            AddressForm::Bits(_) => format!("S_IS{set}"),
        }
    };
    match packet {
        Etm::Address { address, context: None } => format!("ADDR_{}", form(address)),
        Etm::Address { address, .. } => format!("ADDR_CTXT_{}", form(address)),
        Etm::SourceAddress(address) => format!("SRC_ADDR_{}", form(address)),
        Etm::Atoms { format, .. } => format!("ATOM_F{format}"),
        Etm::CycleCount { format, .. } => format!("CCNT_F{format}"),
        Etm::Cancel { format, .. } => {
            format!("CANCEL_F{format}{}", if header == 0x2f { "_MISPRED" } else { "" })
        }
        other => match other {
            Etm::Unsynced => "NOTSYNC",
            Etm::Cut => "INCOMPLETE_EOT",
            Etm::Sync => "ASYNC",
            Etm::TraceInfo { .. } => "TRACE_INFO",
            Etm::Timestamp { .. } => "TIMESTAMP",
            Etm::TimestampMarker => "TS_MARKER",
            Etm::TraceOn => "TRACE_ON",
            Etm::Context(_) => "CTXT",
            Etm::Exception { .. } => "EXCEPT",
            Etm::ExceptionReturn => "EXCEPT_RTN",
            Etm::Q { .. } => "Q",
            Etm::Commit(_) => "COMMIT",
            Etm::Mispredict(_) => "MISPREDICT",
            Etm::Discard => "DISCARD",
            Etm::TransactionStart => "TRANS_ST",
            Etm::TransactionCommit => "TRANS_COMMIT",
            Etm::TransactionFailure => "TRANS_FAIL",
            Etm::Instrumentation { .. } => "ITE",
            Etm::Event(_) => "EVENT",
            Etm::Ignore => "IGNORE",
            _ => panic!("the corpus has no {other:?}"),
        }
        .into(),
    }
}

/// Counts and bytes by name. Only the bytes of what precedes a sync mean anything.
fn assert_packets(recording: &Recording, stream: &str, expected: &Path) {
    let stream = recording.streams().iter().find(|candidate| candidate.name == stream).unwrap();
    let mut found: BTreeMap<String, (u64, usize)> = BTreeMap::new();
    for_each_packet(recording, stream.id, |listed| {
        let Packet::Etm(packet) = listed.packet else { panic!("not ETM") };
        let entry = found.entry(opencsd_name(packet, listed.bytes[0])).or_default();
        *entry = (entry.0 + u64::from(packet != Etm::Unsynced), entry.1 + listed.bytes.len());
    });
    let text = fs::read_to_string(expected).unwrap();
    let mut wanted: BTreeMap<String, (u64, usize)> = BTreeMap::new();
    for line in text.lines() {
        let [name, count, bytes] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("bad line: {line}")
        };
        wanted.insert(
            name.into(),
            (if name == "NOTSYNC" { 0 } else { count.parse().unwrap() }, bytes.parse().unwrap()),
        );
    }
    assert_eq!(found, wanted, "{}", expected.display());
}

#[test]
#[ignore = "needs the corpus"]
fn every_recording_has_the_packets_that_opencsd_found() {
    let mut compared = 0;
    for snapshot in entries(&corpus("arm/snapshots")) {
        for file in entries(&snapshot.join("expected")) {
            if let Some(source) = name_of(&file).strip_suffix(".packets") {
                assert_packets(&open(&snapshot), source, &file);
                compared += 1;
            }
        }
    }
    for file in entries(&corpus("arm/simpleperf/expected")) {
        if let [name, cpu, "packets"] = name_of(&file).split('.').collect::<Vec<_>>()[..] {
            assert_packets(&open(&corpus(&format!("arm/simpleperf/{name}.data"))), cpu, &file);
            compared += 1;
        }
    }
    assert!(compared > 50);
}

#[test]
#[ignore = "needs the corpus"]
fn a_recording_without_its_binary_or_its_data_says_which() {
    for name in ["perf_etm", "perf_etm_header_v0", "perf_with_unformatted_trace"] {
        let words =
            ["missing binary", "etm_test_loop", "0c9a20bf9c009d0e4e8bbf9fad0300ae", "--symdir"];
        etmtrace!("decode", corpus(&format!("arm/simpleperf/{name}.data"))).expect(1, &words);
    }
    etmtrace!("decode", corpus("arm/simpleperf/perf_with_missing_aux_data.data"))
        .expect(1, &["data is missing from the file"]);
}
