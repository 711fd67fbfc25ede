//! Hand-made Arm snapshot folders.

use std::fs;

use crate::etm_rules::{CODE, E, SYNC, address};
use crate::support::*;

const FILES: [(&str, &str); 4] = [
    (
        "snapshot.ini",
        "[snapshot]\nversion=1.0\n[device_list]\ndevice0=cpu.ini\ndevice1=etm.ini\n[trace]\nmetadata=trace.ini\n",
    ),
    (
        "trace.ini",
        "[trace_buffers]\nbuffers=b0\n[b0]\nname=ETB\nfile=trace.bin\nformat=source_data\n[source_buffers]\nETM_0=ETB\nETM_9=ETB\n[core_trace_sources]\ncpu_0=ETM_0\ncpu_9=ETM_9\n",
    ),
    (
        "cpu.ini",
        "[device]\nname=cpu_0\nclass=core\ntype=Cortex-A53\n[dump1]\nfile=memory.bin\naddress=0x1000\noffset=0x10\nlength=44\n[dump2]\nfile=absent.bin\naddress=0x2000\n",
    ),
    (
        "etm.ini",
        "[device]\nname=ETM_0\nclass=trace_source\ntype=ETM4\n[regs]\nTRCCONFIGR(id:0x4)=0x1\nTRCIDR0(0x078)=0x28000EA1\nTRCIDR1=0x4100F403\nTRCIDR2=0x488\n",
    ),
];

fn dump(resave: impl Fn(&str) -> String) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    FILES
        .iter()
        .for_each(|(name, text)| fs::write(folder.path().join(name), resave(text)).unwrap());
    fs::write(
        folder.path().join("memory.bin"),
        [&[0xff; 16], CODE.map(u32::to_le_bytes).as_flattened()].concat(),
    )
    .unwrap();
    let trace =
        [SYNC, &[0x81, 0x30], &address(0x1000), E, E, &address(0x2000), E, &address(0x102c), E];
    fs::write(folder.path().join("trace.bin"), trace.concat()).unwrap();
    etmtrace!("dump", folder.path(), "--ranges")
}

#[test]
fn dumps_have_offsets_and_lengths_and_may_be_absent() {
    let listing = dump(str::to_owned).expect(0, &[]).stdout;
    let lines: Vec<_> = listing.lines().map(|line| line.split(" (").next().unwrap()).collect();
    let gaps = ["# gap: missing binary: absent.bin", "# gap: address with no recorded mapping"];
    assert_eq!(lines, [&["# stream ETM_0", "1000 1008 2", "1020 102c 3"][..], &gaps].concat());
}

#[test]
fn files_as_people_save_them_give_the_same_result() {
    let upper_keys = |text: &str| {
        let line = |line: &str| {
            line.split_once('=').map_or(line.to_uppercase(), |(key, value)| {
                format!("{}={value}", key.to_uppercase())
            })
        };
        text.lines().map(line).collect::<Vec<_>>().join("\n")
    };
    let ways: [&dyn Fn(&str) -> String; 7] = [
        &|text| text.replace('\n', "\r\n"),
        &|text| format!("\u{feff}{text}"),
        &|text| text.replace('\n', "\n\n; a comment\n# another\n"),
        &|text| text.replace('=', " = ").replace('\n', " \t\n"),
        &|text| text.replace('\n', " ; a remark\n"),
        &|text| {
            text.replace("0x", "0X")
                .replace("source_data", "Source_Data")
                .replace("core\n", "CORE\n")
        },
        &upper_keys,
    ];
    let clean = dump(str::to_owned).stdout;
    ways.iter().for_each(|resave| assert_eq!(dump(resave).expect(0, &[]).stdout, clean));
}

#[test]
fn a_mistake_is_named_with_its_file() {
    dump(|text| text.replace("address=0x1000", "address=10zz"))
        .expect(1, &["cpu.ini", "address=10zz"]);
    dump(|text| text.replace("TRCIDR2", "TRCIDR3")).expect(1, &["etm.ini", "TRCIDR2"]);
    dump(|text| text.replace("source_data", "dstream_coresight"))
        .expect(1, &["trace.ini", "dstream_coresight"]);
    dump(|text| text.replace("name=cpu_0", "name=cpu0")).expect(1, &["trace.ini", "core `cpu_0`"]);
    dump(|text| text.replace("name=ETB", "name=ETR")).expect(1, &["trace.ini", "buffer `ETB`"]);
    dump(|text| text.replace("trace.bin", "gone.bin")).expect(1, &["gone.bin"]);
    assert!(
        dump(|text| text.replace("ETM4", "PTM1.1"))
            .stdout
            .contains("ETMv3 and PTM are not supported")
    );
}
