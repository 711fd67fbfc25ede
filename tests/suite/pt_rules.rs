//! Hand-made Intel PT traces of the cases that neither the corpus nor the encoder has.

use etmtrace_decode::{FileOffset, Protocol, RawImage, Recording, RunAddress};

use crate::support::flow;

/// At 0x1000.
pub const CODE: &[u8] = &[
    0x90, // 1000 nop
    0xe8, 0x0a, 0, 0, 0, // 1001 call 1010
    0x75, 0xf8, // 1006 jne 1000
    0xff, 0xd0, // 1008 call rax
    0x0f, 0x05, // 100a syscall
    0xc3, // 100c ret
    0x90, // 100d nop
    0xeb, 0xfe, // 100e jmp 100e
    0x48, 0x90, // 1010 nop; in 32-bit code, dec eax and nop
    0x90, // 1012 nop
    0xc3, // 1013 ret
    0x62, 0xf4, 0x7c, 0x18, // 1014 the start of an APX instruction in EVEX form
    0xe8, 0, 0, 0, 0,    // 1018 call 101d
    0xc3, // 101d ret
    0x0f, 0x22, 0xd8, // 101e mov cr3, rax
    0x0f, 0x01, 0xc2, // 1021 vmlaunch
    0xf3, 0x0f, 0xae, 0xe0, // 1024 ptwrite eax
    0xeb, 0xfa, // 1028 jmp 1024
    0xe8, 0xd9, 0xff, 0xff, 0xff, // 102a call 1008
    0xc3, // 102f ret
];

pub const PSB: &[u8] = b"\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82";
pub const PSBEND: &[u8] = &[0x02, 0x23];
pub const T: &[u8] = &[0b110];
const N: &[u8] = &[0b100];
pub const PGD: &[u8] = &[0x01];
const OVF: &[u8] = &[0x02, 0xf3];
const TSX_BEGIN: &[u8] = &[0x99, 0x21];
const TSX_ABORT: &[u8] = &[0x99, 0x22];

fn ip(header: u8, address: u32) -> Vec<u8> {
    [&[0x40 | header], &address.to_le_bytes()[..]].concat()
}

pub fn tip(address: u32) -> Vec<u8> {
    ip(0x0d, address)
}

fn fup(address: u32) -> Vec<u8> {
    ip(0x1d, address)
}

pub fn pge(address: u32) -> Vec<u8> {
    ip(0x11, address)
}

fn start(address: u32) -> Vec<u8> {
    [PSB, &fup(address), PSBEND].concat()
}

fn run(packets: &[&[u8]]) -> String {
    let image = RawImage {
        path: "code".into(),
        bytes: CODE.to_vec().into(),
        offset: FileOffset(0),
        length: None,
        address: RunAddress(0x1000),
    };
    flow(&Recording::from_raw(Protocol::IntelPt, &packets.concat().into(), &[image]).unwrap())
}

const CALL: &str = "1000-1006 1001>1010";
const RETURN: &str = "1010-1014 1013>1006";

#[test]
fn a_compressed_return_needs_a_taken_bit_and_a_call_since_the_psb() {
    assert_eq!(run(&[&start(0x1000), T]), format!("{CALL} {RETURN}"));
    assert_eq!(run(&[&start(0x1000), N]), format!("{CALL} Mismatch"));
    assert_eq!(
        run(&[&start(0x1000), &start(0x1012), T]),
        format!("{CALL} 1010-1014 UnknownReturn")
    );
}

#[test]
fn a_call_to_the_next_instruction_pushes_nothing() {
    assert_eq!(run(&[&start(0x1018), T]), "1018-101d 1018>101d 101d-101e UnknownReturn");
}

#[test]
fn bits_wait_for_a_deferred_tip() {
    assert_eq!(
        run(&[&start(0x1006), &[0b1010], &tip(0x1010)]),
        "1006-1008 1008-100a 1008>1010 1010-1014 1013>100a"
    );
}

#[test]
fn an_interrupt_splits_a_range_but_a_status_fup_does_not() {
    assert_eq!(run(&[&start(0x1010), &fup(0x1012), PGD, &pge(0x1012), PGD]), "1010-1012 1012-1014");
    assert_eq!(run(&[&start(0x1010), TSX_BEGIN, &fup(0x1012), PGD]), "1010-1014");
}

#[test]
fn a_fup_that_cannot_be_reached_invents_no_instruction() {
    assert_eq!(run(&[&start(0x1000), &fup(0x1011), PGD]), "Mismatch");
    assert_eq!(run(&[&start(0x1000), &fup(0x1008), PGD]), "Mismatch");
}

#[test]
fn an_instruction_of_unknown_length_is_a_gap() {
    assert_eq!(run(&[&start(0x1014), T, &tip(0x1010), PGD]), "UnknownInstruction 1010-1014");
}

#[test]
fn a_jump_to_itself_ends() {
    assert!(run(&[&start(0x100d), T]).ends_with("EndlessLoop"));
    assert_eq!(run(&[&start(0x100d), &fup(0x100e), PGD]), "100d-100e");
}

#[test]
fn bits_while_tracing_is_off_are_damage() {
    assert_eq!(run(&[&start(0x100a), PGD, T]), "100a-100c Damaged");
}

#[test]
fn the_mode_decides_instruction_boundaries() {
    let mode_32: &[u8] = &[0x99, 0x02];
    assert_eq!(run(&[PSB, PSBEND, mode_32, &pge(0x1010), &fup(0x1011), PGD]), "1010-1011");
}

#[test]
fn tracing_resumes_after_an_overflow_at_whatever_gives_an_address() {
    assert_eq!(run(&[&start(0x1000), OVF, &fup(0x1012), PGD]), "Overflow 1012-1014");
    // SKD010: no FUP. APL11: a TIP.PGD. APL12: a FUP although tracing is off.
    assert_eq!(run(&[&start(0x1000), OVF, T, &tip(0x1012), PGD]), "Overflow 1012-1014");
    assert_eq!(run(&[&start(0x1000), OVF, PGD, &pge(0x1012), PGD]), "Overflow 1012-1014");
    assert_eq!(run(&[&start(0x1000), OVF, &fup(0x1000), &pge(0x1012), PGD]), "Overflow 1012-1014");
    // SKD007: the OVF cuts a CYC.
    assert_eq!(run(&[&start(0x1000), &[0x07], OVF, &fup(0x1012), PGD]), "Overflow 1012-1014");
}

#[test]
fn errata_invent_and_lose_nothing() {
    // BDM70: a PSB+ with a FUP just before tracing starts.
    assert_eq!(run(&[&start(0x1000), &pge(0x1012), PGD]), "1012-1014");
    // BDM64: a wrong target just before an abort.
    let found =
        run(&[&start(0x1008), TSX_BEGIN, &fup(0x1008), &tip(0x100a), TSX_ABORT, &fup(0x1012), PGD]);
    assert_eq!(found, "1008-100a 1008>1012");
    // SKD022: a FUP before the TIP.PGD of a VM entry.
    assert_eq!(run(&[&start(0x1021), &fup(0x1021), PGD]), "1021-1024");
    // SKZ84: a corrupt TMA and a junk byte.
    assert_eq!(run(&[&start(0x1012), &[0x02, 0x73, 1, 1, 1, 1, 0, 0xc9], PGD]), "1012-1014");
}

#[test]
fn leaving_an_address_filter_spends_no_bit() {
    assert_eq!(run(&[&start(0x1000), &ip(0x01, 0x1010)]), CALL);
    assert_eq!(run(&[&start(0x1006), &ip(0x01, 0x1000)]), "1006-1008 1006>1000");
    assert_eq!(run(&[&start(0x1006), &ip(0x01, 0x1008)]), "1006-1008");
}

#[test]
fn a_move_to_cr3_ends_tracing_unless_a_pip_explains_it() {
    assert_eq!(run(&[&start(0x101e), PGD]), "101e-1021");
    assert_eq!(run(&[&start(0x101e), &[0x02, 0x43, 2, 0, 0, 0, 0, 0], PGD]), "101e-1021 1021-1024");
}

#[test]
fn each_ptwrite_in_a_loop_of_jumps_is_one_round() {
    let ptwrite = [&[0x02, 0x92, 1, 2, 3, 4], &fup(0x1024)[..]].concat();
    assert_eq!(run(&[&start(0x1024), &ptwrite, &ptwrite]), "1024-102a 1028>1024 1024-1028");
}

#[test]
fn pebs_items_power_and_event_packets_do_not_move_the_flow() {
    let pebs: &[u8] = &[0x02, 0x63, 0x81, 0x04, 6, 6, 6, 6, 0x59, 1, 0x0c, 6, 6, 6, 6, 0x02, 0xb3];
    let power: &[u8] = &[
        0x02, 0xc2, 0, 0, 0, 0, 0, 0, 0, 0, 0x02, 0x22, 6, 6, 0x02, 0x62, 0x02, 0xa2, 6, 6, 6, 6, 6,
    ];
    let events: &[u8] =
        &[0x02, 0x53, 0, 6, 6, 6, 6, 6, 6, 6, 6, 0x02, 0x13, 1, 14, 0xd9, 0x40, 1, 6, 6];
    assert_eq!(run(&[&start(0x1006), pebs, &fup(0x1006), power, events, N]), "1006-1008");
}

#[test]
fn the_return_stack_survives_unreadable_code_only_while_it_is_sure() {
    let (calls, returns) =
        ("102a-102f 102a>1008 1008-100a 1008>9000 Unmapped", "100c-100d 100c>102f");
    // The callee returns with a TIP, or an interrupt handler comes back to where it struck.
    let found = run(&[&start(0x102a), &tip(0x9000), N, &tip(0x100a), PGD, &pge(0x100c), T]);
    assert_eq!(found, format!("{calls} 100a-100c {returns}"));
    let found = run(&[&start(0x1000), &fup(0x1010), &tip(0x9000), N, T, &tip(0x1010), T]);
    assert_eq!(found, format!("{CALL} 1010>9000 Unmapped {RETURN}"));
    // Its return may be among the dropped bits, which leaves a stale entry on top.
    assert_eq!(
        run(&[&start(0x102a), &tip(0x9000), T, &tip(0x100c), T]),
        format!("{calls} 100c-100d UnknownReturn")
    );
}

#[test]
fn untraced_and_unreadable_code_may_return_and_call_back() {
    let calls = "102a-102f 102a>1008 1008-100a 1008>9000";
    let found = run(&[&start(0x102a), &ip(0x01, 0x9000), &pge(0x100a), PGD, &pge(0x100c), T]);
    assert_eq!(found, format!("{calls} 100a-100c 100c-100d 100c>102f"));
    let found = run(&[&start(0x102a), &tip(0x9000), &tip(0x100c), T]);
    assert_eq!(found, format!("{calls} Unmapped 100c-100d UnknownReturn"));
}
