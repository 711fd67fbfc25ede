//! Recordings that are corrupted or cut off.

use std::fs;

use etmtrace_capture::FileBytes;
use etmtrace_capture::perf_data::{PerfData, Record};
use etmtrace_decode::{Cache, Cause, Recording};
use etmtrace_fixtures::{EtmSetup, PtSetup, Sink, Unit};
use proptest::prelude::*;

use crate::generated::{etm_unit, pt_unit, record_synthetic};
use crate::support::*;

fn first_buffer(bytes: &[u8]) -> std::ops::Range<usize> {
    let file = PerfData::parse(bytes.to_vec().into()).unwrap();
    let is_trace = |raw: &_| matches!(file.parse_record(raw), Some((Record::Auxtrace(_), _)));
    file.records().find(is_trace).map(|raw| raw.end() - raw.payload.len()..raw.end()).unwrap()
}

fn open_bytes(bytes: Vec<u8>) -> Option<Recording> {
    Recording::from_perf_data(&PerfData::parse(FileBytes::from(bytes)).ok()?).ok()
}

#[test]
fn damage_costs_the_trace_up_to_the_next_sync_and_invents_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let etm = Unit::Etm(EtmSetup { sync_period: 500, ..EtmSetup::new(Sink::Trbe) });
    let pt = Unit::Pt(PtSetup { psb_period: 500, ..PtSetup::PERF_DEFAULT });
    for (unit, reserved_header) in [(etm, 0x08), (pt, 0xc9)] {
        let (path, _) = record_synthetic(unit, 7, 60_000, folder.path());
        let (whole, clean) = (open(&path), fs::read(&path).unwrap());
        let expected = decode(&whole, Cache::Normal, None, 1);
        let mut starts = Vec::new();
        for_each_packet(&whole, whole.streams()[0].id, |listed| {
            starts.push(listed.offset as usize)
        });
        for start in starts.into_iter().skip(1000).step_by(701).take(12) {
            let mut bytes = clean.clone();
            bytes[first_buffer(&clean).start + start] = reserved_header;
            let found = decode_every_way(&open_bytes(bytes).unwrap());
            let loss = found.losses.get(Cause::Damaged);
            assert!(loss.gaps == 1 && (1..1200).contains(&loss.bytes), "{:?}", found.losses);
            assert!(found.ranges.iter().all(|(range, count)| {
                expected.ranges.iter().any(|(real, most)| {
                    real.start == range.start && real.last >= range.last && most >= count
                })
            }));
            assert!(found.branches.iter().all(|(branch, count)| {
                expected.branches.iter().any(|(real, most)| real == branch && most >= count)
            }));
            let total = |decoded: &etmtrace_decode::Decoded| {
                decoded.weights().map(|(_, count)| count).sum::<u64>()
            };
            assert!(total(&found) > total(&expected) / 100 * 90);
        }
    }
}

#[test]
fn a_cut_file_gives_what_came_before_the_cut() {
    let folder = tempfile::tempdir().unwrap();
    for unit in [Unit::Etm(EtmSetup::new(Sink::Etr)), Unit::Pt(PtSetup::PERF_DEFAULT)] {
        let (path, _) = record_synthetic(unit, 7, 60_000, folder.path());
        let bytes = fs::read(&path).unwrap();
        fs::write(&path, &bytes[..first_buffer(&bytes).end - 1001]).unwrap();
        let outcome = etmtrace!("decode", path).expect(0, &["cut off", "no build id was recorded"]);
        assert!(outcome.stdout.lines().count() > 20);
        etmtrace!("decode", path, "--strict").expect(1, &["--strict"]);
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn corrupt_trace_counts_the_same_with_any_cache_and_split(unit in prop_oneof![etm_unit(), pt_unit()], seed: u64) {
        let folder = tempfile::tempdir().unwrap();
        let mut bytes = fs::read(record_synthetic(unit, seed, 15_000, folder.path()).0).unwrap();
        let (trace, mut rng) = (first_buffer(&bytes), fastrand::Rng::with_seed(seed));
        for _ in 0..rng.usize(1..30) {
            let start = rng.usize(trace.clone());
            let fill = rng.choice([None, None, Some(0x00), Some(0xff)]).unwrap();
            bytes[start..trace.end.min(start + rng.usize(1..40))].fill_with(|| fill.unwrap_or_else(|| rng.u8(..)));
        }
        decode_every_way(&open_bytes(bytes).unwrap());
    }

    #[test]
    fn a_corrupt_container_is_refused_or_decoded_but_never_panics(unit in prop_oneof![etm_unit(), pt_unit()], seed: u64) {
        let folder = tempfile::tempdir().unwrap();
        let clean = fs::read(record_synthetic(unit, seed, 300, folder.path()).0).unwrap();
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..40 {
            let mut bytes = clean.clone();
            for _ in 0..rng.usize(1..6) {
                let word = rng.usize(..bytes.len() / 8) * 8;
                let random = rng.u64(..) >> rng.u32(..64);
                bytes[word..word + 8].copy_from_slice(&rng.choice([0, u64::MAX, 1 << 63, random, random]).unwrap().to_le_bytes());
            }
            bytes.truncate(rng.usize(..4 * bytes.len()));
            if let Some(recording) = open_bytes(bytes) {
                prop_assert!(decode(&recording, Cache::Normal, None, 1).trace_bytes <= recording.stored_bytes());
            }
        }
    }
}
