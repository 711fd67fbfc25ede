//! Real Intel PT recordings, against libipt's and perf's decodes of them.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use etmtrace_capture::FileBytes;
use etmtrace_capture::perf_data::{PerfData, Record};
use etmtrace_decode::pt::Packet as Pt;
use etmtrace_decode::{Cache, Cause, Packet, Protocol, Recording, StreamId};

use crate::support::*;

fn assert_packets(buffers: impl IntoIterator<Item = FileBytes>, expected: &str) {
    let mut found: BTreeMap<String, usize> = BTreeMap::new();
    for buffer in buffers {
        for_each_packet(
            &Recording::from_raw(Protocol::IntelPt, &buffer, &[]).unwrap(),
            StreamId(0),
            |listed| {
                let Packet::Pt(packet) = listed.packet else { panic!("not PT") };
                let name = match packet {
                    Pt::Pad | Pt::Unsynced | Pt::Cut => return,
                    Pt::TipPge(_) => "TIP.PGE".into(),
                    Pt::TipPgd(_) => "TIP.PGD".into(),
                    Pt::ModeExec { .. } => "MODE.Exec".into(),
                    Pt::ModeTsx { .. } => "MODE.TSX".into(),
                    Pt::Ptw { .. } => "PTWRITE".into(),
                    other => format!("{other:?}").split(['(', ' ']).next().unwrap().to_uppercase(),
                };
                *found.entry(name).or_default() += 1;
                if let Pt::Tnt(bits) = packet {
                    *found.entry("TNT.bits".into()).or_default() += bits.len();
                }
            },
        );
    }
    let found: String = found.iter().map(|(name, count)| format!("{name} {count}\n")).collect();
    assert_eq!(
        found,
        fs::read_to_string(corpus(&format!("intel/{expected}"))).unwrap(),
        "{expected}"
    );
}

#[test]
#[ignore = "needs the corpus"]
fn every_trace_has_the_packets_that_libipt_found() {
    let bytes = |path: &str| FileBytes::open(&corpus(&format!("intel/{path}"))).unwrap();
    for folder in ["lldb-loop", "dynamorio-hello", "keeper-raw"] {
        assert_packets([bytes(&format!("{folder}/trace.pt"))], &format!("{folder}/packets.txt"));
    }
    for cpu in ["lldb-two-cpus/cpu45", "lldb-two-cpus/cpu51"] {
        assert_packets([bytes(&format!("{cpu}.pt"))], &format!("{cpu}.packets.txt"));
    }
    for folder in ["quipper-file", "quipper-pipe", "memgaze-ptwrite"] {
        let file = PerfData::parse(bytes(&format!("{folder}/perf.data"))).unwrap();
        let buffers = file.records().filter_map(|raw| match file.parse_record(&raw).unwrap().0 {
            Record::Auxtrace(buffer) => Some(buffer.data.to_vec().into()),
            Record::Sample(sample) => Some(sample.aux.to_vec().into()),
            _ => None,
        });
        assert_packets(buffers, &format!("{folder}/packets.txt"));
        decode_every_way(&open(&corpus(&format!("intel/{folder}/perf.data"))));
    }
}

#[test]
#[ignore = "needs the corpus"]
fn each_psb_has_the_time_that_perf_gives_it() {
    let recording = open(&corpus("intel/quipper-file/perf.data"));
    let mut found = Vec::new();
    for stream in recording.streams() {
        let mut psb = 0;
        for_each_packet(&recording, stream.id, |listed| match (listed.packet, listed.time) {
            (Packet::Pt(Pt::Psb), _) => psb = listed.offset,
            (Packet::Pt(Pt::PsbEnd), Some(time)) => {
                found.push(format!(
                    "{} {psb:x} {}.{:09}",
                    &stream.name[3..],
                    time / 1_000_000_000,
                    time % 1_000_000_000
                ));
            }
            _ => {}
        });
    }
    let text = fs::read_to_string(corpus("intel/quipper-file/psb-times.txt")).unwrap();
    let mut expected: Vec<_> = text.lines().collect();
    expected.sort();
    found.sort();
    assert_eq!(found, expected);
}

/// Just before each PSB's TSC, the clock has only had MTC packets to go by since the last one.
#[test]
#[ignore = "needs the corpus"]
fn mtc_packets_keep_the_clock_within_a_period_of_the_next_tsc() {
    let recording = open(&corpus("intel/quipper-file/perf.data"));
    let mut checked = 0;
    for stream in recording.streams() {
        let (mut last_mtc, mut at_psb) = (None, None);
        for_each_packet(&recording, stream.id, |listed| match listed.packet {
            Packet::Pt(Pt::Mtc(_)) => last_mtc = listed.time,
            Packet::Pt(Pt::TipPgd(_)) => last_mtc = None,
            Packet::Pt(Pt::Psb) => at_psb = last_mtc,
            Packet::Pt(Pt::Tsc(_)) if at_psb.is_some() => {
                // Eight ticks of a 24 MHz crystal.
                assert!((1..=400).contains(&(listed.time.unwrap() - at_psb.take().unwrap())));
                checked += 1;
            }
            _ => {}
        });
    }
    assert!(checked >= 5);
}

#[test]
#[ignore = "needs the corpus"]
fn overlapping_samples_give_each_ptwrite_once() {
    let recording = open(&corpus("intel/memgaze-ptwrite/perf.data"));
    let (mut found, mut psbs) = (Vec::new(), 0);
    for stream in recording.streams() {
        let mut written = None;
        for_each_packet(&recording, stream.id, |listed| match listed.packet {
            Packet::Pt(Pt::Psb) => (psbs, written) = (psbs + 1, None),
            Packet::Pt(Pt::Ptw { value, .. }) => written = Some(value),
            Packet::Pt(Pt::Fup(ip)) => found.extend(
                written.take().map(|value| format!("{:x} {value:x}", ip.address().unwrap())),
            ),
            _ => {}
        });
    }
    let expected = read_xz(&corpus("intel/memgaze-ptwrite/ptwrites.txt.xz"));
    assert_eq!((psbs, found.len()), (683, 85_859));
    for (found, expected) in found.iter().zip(expected.lines()) {
        // Where a payload is printable, the reference has its text in place of the address.
        assert!(
            found == expected
                || expected.len() < 13 && found.rsplit(' ').next() == expected.rsplit(' ').next()
        );
    }
    etmtrace!("decode", corpus("intel/memgaze-ptwrite/perf.data"))
        .expect(1, &["branch tracing off", "branch=1"]);
}

#[test]
#[ignore = "needs the corpus"]
fn a_pipe_reads_the_same_from_a_file_and_from_stdin() {
    let path = corpus("intel/quipper-pipe/perf.data");
    let mut cat =
        Command::new("cat").arg(&path).stdout(std::process::Stdio::piped()).spawn().unwrap();
    let mut piped = etmtrace_command();
    let piped =
        Outcome::of(piped.args(["dump", "-", "--packets"]).stdin(cat.stdout.take().unwrap()))
            .expect(0, &[]);
    cat.wait().unwrap();
    assert!(piped.stdout.lines().count() > 50_000);
    assert!(piped.stdout == etmtrace!("dump", path, "--packets").stdout);
}

/// The only addresses without a mapping are those of the kernel's entry trampolines.
#[test]
#[ignore = "needs the corpus"]
fn real_per_cpu_trace_is_given_to_the_right_threads() {
    for folder in ["quipper-file", "quipper-pipe"] {
        let account = etmtrace!("decode", corpus(&format!("intel/{folder}/perf.data")))
            .expect(1, &["missing binary: /lib64/ld-2.23.so"]);
        assert!(!account.stderr.contains("unknown thread"), "{}", account.stderr);
        let decoded =
            decode(&open(&corpus(&format!("intel/{folder}/perf.data"))), Cache::Normal, None, 1);
        assert!(decoded.losses.get(Cause::Unmapped).bytes < decoded.trace_bytes / 100);
    }
}
