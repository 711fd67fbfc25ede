//! Hand-made ETM traces of the cases that neither the corpus nor the encoder has.

use etmtrace_capture::perf_data::EtmRegisters;
use etmtrace_decode::{FileOffset, RawImage, Recording, RunAddress};

use crate::support::flow;

/// At 0x1000.
pub const CODE: [u32; 12] = [
    0xd503_201f, // 1000 nop
    0x9400_0007, // 1004 bl 1020
    0xd503_201f, // 1008 nop
    0x54ff_ffa1, // 100c b.ne 1000
    0x1400_0002, // 1010 b 1018
    0xd503_201f, // 1014 nop
    0xd523_3060, // 1018 tstart x0
    0xd61f_0000, // 101c br x0
    0xd503_201f, // 1020 nop
    0xd503_201f, // 1024 nop
    0xd65f_03c0, // 1028 ret
    0xd503_201f, // 102c nop
];

pub const SYNC: &[u8] = b"\0\0\0\0\0\0\0\0\0\0\0\x80\x01\x00";
pub const E: &[u8] = &[0xf7];
const N: &[u8] = &[0xf6];
const OVERFLOW: &[u8] = &[0x00, 0x05];
const TRACE_ON: &[u8] = &[0x04];
const IRQ: &[u8] = &[0x06, 0x1d];

pub fn address(address: u32) -> Vec<u8> {
    vec![
        0x9a,
        (address >> 2) as u8 & 0x7f,
        (address >> 9) as u8 & 0x7f,
        (address >> 16) as u8,
        (address >> 24) as u8,
    ]
}

/// A sync, then an address with a 64-bit EL0 context.
fn start(at: u32) -> Vec<u8> {
    [SYNC, &[0x82], &address(at)[1..], &[0x30]].concat()
}

fn run_with(registers: EtmRegisters, packets: &[&[u8]]) -> String {
    let bytes = CODE.map(u32::to_le_bytes).as_flattened().to_vec().into();
    let image = RawImage {
        path: "code".into(),
        bytes,
        offset: FileOffset(0),
        length: None,
        address: RunAddress(0x1000),
    };
    flow(&Recording::from_raw_etm(&registers, &packets.concat().into(), &[image]).unwrap())
}

const ETE: EtmRegisters = EtmRegisters { devarch: 0x4770_5a13, ..Recording::ASSUMED_REGISTERS };

fn run(packets: &[&[u8]]) -> String {
    run_with(ETE, packets)
}

#[test]
fn an_overflow_is_a_gap_until_the_next_sync_and_joins_nothing() {
    let found = run(&[&start(0x1020), E, OVERFLOW, &address(0x1008), E, &start(0x1008), N]);
    assert_eq!(found, "1020-102c Overflow 1008-1010");
}

#[test]
fn a_direct_branch_counts_even_if_the_trace_ends_there() {
    assert_eq!(run(&[&start(0x1000), E]), "1000-1008 1004>1020");
}

#[test]
fn a_pause_in_tracing_is_no_branch() {
    assert_eq!(run(&[&start(0x1020), E, TRACE_ON, &address(0x1008), N]), "1020-102c 1008-1010");
}

#[test]
fn an_indirect_branch_finds_its_target_across_a_sync() {
    assert_eq!(run(&[&start(0x1020), E, &start(0x1008), N]), "1020-102c 1028>1008 1008-1010");
}

#[test]
fn atoms_between_a_sync_and_its_address_are_followed() {
    let found = run(&[&start(0x1008), SYNC, E, &start(0x1000)[SYNC.len()..], E]);
    assert_eq!(found, "1008-1010 100c>1000 1000-1008 1004>1020");
}

#[test]
fn an_untaken_jump_falls_through_and_is_suspect() {
    assert_eq!(run(&[&start(0x1010), N, E]), "UntakenJump 1010-1014 1014-101c");
}

#[test]
fn an_exception_never_walks_from_an_unknown_place_or_over_a_branch() {
    assert_eq!(run(&[&start(0x1020), IRQ, &address(0x1028)]), "1020-1028");
    assert_eq!(run(&[&start(0x1000), IRQ, &address(0x1024)]), "Mismatch");
    assert_eq!(run(&[&start(0x9000), E, IRQ, &address(0x1024)]), "Unmapped");
}

#[test]
fn code_that_runs_off_its_image_is_a_gap_until_the_next_address() {
    assert_eq!(run(&[&start(0x102c), E, E, &address(0x1008), N]), "102c-1030 Unmapped 1008-1010");
}

#[test]
fn a_failed_transaction_keeps_its_instructions_and_resumes_at_the_next_address() {
    let found = run(&[&start(0x1018), E, &[0x0a], E, &[0x06, 0x31, 0x70], &address(0x101c), E]);
    assert_eq!(found, "1018-101c 101c-1020 101c-1020");
}

#[test]
fn the_return_stack_supplies_targets_but_not_across_a_gap_or_sync() {
    let with_stack =
        |packets: &[&[u8]]| run_with(EtmRegisters { configr: 1 << 12, ..ETE }, packets);
    assert_eq!(
        with_stack(&[&start(0x1000), E, E, N]),
        "1000-1008 1004>1020 1020-102c 1028>1008 1008-1010"
    );
    assert_eq!(
        with_stack(&[&start(0x1000), E, &start(0x1020), E, N]),
        "1000-1008 1004>1020 1020-102c UnknownReturn"
    );
}

#[test]
fn a_source_address_after_a_return_goes_on_from_the_return_stack() {
    let found =
        run_with(EtmRegisters { configr: 1 << 12, ..ETE }, &[&start(0x1000), E, E, &[0xb4, 0x03]]);
    assert_eq!(found, "1000-1008 1004>1020 1020-102c 1028>1008 1008-1010 100c>1000");
}

#[test]
fn zeros_are_padding_only_before_a_sync_or_the_end() {
    assert_eq!(
        run(&[&start(0x1008), N, &[0; 13], &start(0x1008), N, &[0; 40]]),
        "1008-1010 1008-1010"
    );
    assert_eq!(
        run(&[&start(0x1008), N, &[0; 13], E, &start(0x1008), N]),
        "1008-1010 Damaged 1008-1010"
    );
}

#[test]
fn a_broadcast_address_overrides_the_computed_one() {
    let found = run_with(
        EtmRegisters { configr: 1 << 3, ..ETE },
        &[&start(0x1010), E, &address(0x1020), E],
    );
    assert_eq!(found, "1010-1014 1010>1018 1020-102c");
}

#[test]
fn a_packet_that_swallows_the_start_of_a_sync_does_not_cost_the_next_period() {
    let found = run(&[&start(0x1008), N, &[0x02, 0x80, 0x80], &start(0x1000), E]);
    assert_eq!(found, "1008-1010 Damaged 1000-1008 1004>1020");
}

#[test]
fn only_committed_elements_run() {
    let speculating = |packets: &[&[u8]]| run_with(EtmRegisters { idr8: 8, ..ETE }, packets);
    let (commit, cancel, mispredict): (&[u8], &[u8], &[u8]) = (&[0x2d, 1], &[0x2e, 1], &[0x30]);
    assert_eq!(speculating(&[&start(0x1008), E, E, cancel, mispredict, commit, E]), "1008-1010");
    assert_eq!(speculating(&[&start(0x1008), E, commit, commit]), "1008-1010 100c>1000 Damaged");
}
