//! Instruction lengths and branches, against what LLVM's assembler makes of their names.

use std::fs;
use std::process::Command;

use etmtrace_decode::{FileOffset, Protocol, RawImage, Recording, RunAddress};
use etmtrace_fixtures::tools;

use crate::etm_rules::{E, SYNC, address};
use crate::pt_rules::{PSB, PSBEND, T, pge, tip};
use crate::support::*;

/// Assembles `line` at 0x1100, between the labels `back` at 0x1080 and `ahead` at 0x1160. Gives the
/// code from 0x1000 and the line's length.
fn assemble(target: &[&str], line: &str, then: &str) -> (Vec<u8>, usize) {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let source = format!(
        "start: .org 0x80\nback: .org 0x100\n{line}\nafter: {then}\n.org 0x160\nahead: .org 0x180\n.byte after - start - 0x100\n"
    );
    fs::write(path("code.s"), source).unwrap();
    tools::run(
        Command::new("llvm-mc-19")
            .args(target)
            .args(["--filetype=obj", "-o"])
            .args([path("code.o"), path("code.s")]),
    )
    .unwrap();
    tools::run(
        Command::new("llvm-objcopy-19")
            .args(["-O", "binary"])
            .args([path("code.o"), path("code.bin")]),
    )
    .unwrap();
    let code = fs::read(path("code.bin")).unwrap();
    let length = code[0x180].into();
    (code, length)
}

/// Each case is a line and where it goes: `back`, `ahead`, `indirect`, `waypoint` or `next`.
fn check(
    target: &[&str],
    protocol: Protocol,
    then: &str,
    trace: impl Fn(&str) -> Vec<u8>,
    cases: &[(&str, &str)],
) {
    for &(lines, outcome) in cases {
        for line in lines.split(" | ") {
            let (code, length) = assemble(target, line, then);
            let image = RawImage {
                path: "code".into(),
                bytes: code.into(),
                offset: FileOffset(0),
                length: None,
                address: RunAddress(0x1000),
            };
            let found =
                flow(&Recording::from_raw(protocol, &trace(outcome).into(), &[image]).unwrap());
            let own = format!("1100-{:x}", 0x1100 + length);
            let is_right = match outcome {
                "back" => found.starts_with(&format!("{own} 1100>1080")),
                "ahead" => found.starts_with(&format!("{own} 1100>1160")),
                "indirect" => found.starts_with(&format!("{own} 11")) && found.ends_with(">9000"),
                "waypoint" => found == own,
                _ => found.contains(&format!(" {:x}>1080", 0x1100 + length)),
            };
            assert!(is_right, "`{line}` is not {outcome}: {found}");
        }
    }
}

fn etm_trace(header: u8, start: &[u8], context: u8, outcome: &str) -> Vec<u8> {
    [
        SYNC,
        &[header],
        start,
        &[context],
        E,
        &if outcome == "indirect" { address(0x9000) } else { Vec::new() },
    ]
    .concat()
}

#[test]
#[ignore = "needs llvm-19"]
fn a64() {
    let cases = [
        ("b back | bl back | b.gt back | bc.eq back | cbz w1, back | tbnz x3, #40, back", "back"),
        ("b ahead | bl ahead | b.ne ahead | cbnz x30, ahead | tbz w0, #0, ahead", "ahead"),
        (
            "br x1 | blr x30 | ret | ret x2 | eret | braa x1, x2 | brabz x3 | blraa x4, sp | blrabz x5",
            "indirect",
        ),
        (
            "retaa | retab | eretaa | eretab | retaasppc back | retabsppc back | retaasppcr x2",
            "indirect",
        ),
        ("isb | isb #3 | tstart x4", "waypoint"),
        (
            "svc #0 | dsb sy | dmb ish | wfi | wfe | paciasp | bti c | drps | adr x0, back | ldr x0, ahead",
            "next",
        ),
    ];
    let target = ["--triple=aarch64", "--mattr=+v9.5a,+pauth-lr,+tme"];
    check(
        &target,
        Protocol::Etm,
        "b back",
        |outcome| etm_trace(0x82, &address(0x1100)[1..], 0x30, outcome),
        &cases,
    );
}

const INDIRECT_32_BIT: &str = "bx lr | bx r3 | blx r2 | pop {r4, pc} | ldr pc, [sp], #4 | ldr pc, [r0, r1, lsl #2] \
    | mov pc, lr | ldmdb r0, {r1, pc} | subs pc, lr, #4 | rfeia sp! | eret | ldr pc, [r1, #8]";
const NEXT_32_BIT: &str = "svc #0 | dmb ish | pop {r4, lr} | pld [r0] | pldw [r0, #4] | msr apsr_nzcvq, r0 | cmp r0, #1 \
    | sdiv r0, r1, r2 | smmul r0, r1, r2 | mul r0, r1, r2 | ldrb r0, [r1] | mrs r0, apsr | clrex | nop | movw r0, #0xffff";

#[test]
#[ignore = "needs llvm-19"]
fn a32() {
    let cases = [
        ("b back | bne back", "back"),
        ("b ahead | blt ahead", "ahead"),
        (INDIRECT_32_BIT, "indirect"),
        ("add pc, pc, r0, lsl #2 | bxne lr | add pc, r0, #8", "indirect"),
        ("isb", "waypoint"),
        (NEXT_32_BIT, "next"),
    ];
    check(
        &["--triple=armv8a"],
        Protocol::Etm,
        "b back",
        |outcome| etm_trace(0x82, &address(0x1100)[1..], 0x20, outcome),
        &cases,
    );
}

#[test]
#[ignore = "needs llvm-19"]
fn t32() {
    let cases = [
        ("b.n back | b.w back | bne.n back | bne.w back | bl back", "back"),
        ("b.n ahead | b.w ahead | bcs.w ahead | bl ahead | cbz r1, ahead", "ahead"),
        (INDIRECT_32_BIT, "indirect"),
        ("tbb [pc, r0] | tbh [pc, r0, lsl #1] | add pc, r0 | pop.w {r8, pc}", "indirect"),
        ("isb", "waypoint"),
        (NEXT_32_BIT, "next"),
    ];
    let trace = |outcome: &str| etm_trace(0x83, &[0x00, 0x11, 0, 0], 0x20, outcome);
    check(&["--triple=thumbv8a"], Protocol::Etm, "b back", trace, &cases);
    let loops = [
        ("le lr, back | letp lr, back | le back", "back"),
        ("wls lr, r0, ahead | wlstp.8 lr, r0, ahead", "ahead"),
        ("dls lr, r0 | clrm {r0, apsr}", "next"),
    ];
    check(
        &["--triple=thumbv8.1m.main", "--mattr=+mve,+8msecext"],
        Protocol::Etm,
        "b back",
        trace,
        &loops,
    );
}

#[test]
#[ignore = "needs llvm-19"]
fn x86_64() {
    let cases = [
        ("jne back | jmp back | call back", "back"),
        ("loop ahead | jrcxz ahead", "ahead"),
        (
            "jmp *%rax | call *8(%rbx) | ret | ret $8 | syscall | sysretq | iretq | int $0x80 | int3 | lcall *(%rax) | lretq",
            "indirect",
        ),
        (
            "vmcall | uiret | erets | eretu | notrack jmp *%rdx | jmp *%r17 | call *8(%r31) | jmpabs $0x1234",
            "indirect",
        ),
        (
            "rep movsb | endbr64 | xbegin ahead | xend | vaddph %zmm1, %zmm2, %zmm3 | tilezero %tmm0 | ptwrite %eax",
            "next",
        ),
        (
            "add %r16, %rax | movabs $0x1122334455667788, %r20 | imul %r17d, %eax | movw $1, 4(%r18,%r19) | pushp %rax",
            "next",
        ),
    ];
    let trace = |outcome: &str| {
        [PSB, PSBEND, &pge(0x1100), &if outcome == "indirect" { tip(0x9000) } else { T.to_vec() }]
            .concat()
    };
    check(&["--triple=x86_64"], Protocol::IntelPt, "jne back", trace, &cases);
}
