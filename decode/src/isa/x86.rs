//! x86 in its three widths, through iced-x86.

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, Register};

use super::BranchKind::*;
use super::Exit;

/// Far enough from zero that no relative branch wraps in 32-bit code.
const NOTIONAL_ADDRESS: u64 = 1 << 31;

const LONGEST: usize = 15;

/// Ends before the first instruction that the decoder does not know, whose length is a guess.
pub(super) fn instructions(code: &[u8], bits: u8) -> impl Iterator<Item = (u8, Exit)> {
    let start = if bits == 16 { 1 << 15 } else { NOTIONAL_ADDRESS };
    let mut decoder = Decoder::with_ip(bits.into(), code, start, DecoderOptions::NONE);
    let mut instruction = Instruction::default();
    std::iter::from_fn(move || {
        let position = decoder.position();
        decoder.set_ip(start);
        decoder.decode_out(&mut instruction);
        if !instruction.is_invalid() {
            return Some((instruction.len() as u8, exit(&instruction)));
        }
        let (length, exit) = with_rex2(&code[position..]).filter(|_| bits == 64)?;
        decoder.set_position(position + usize::from(length)).ok()?;
        Some((length, exit))
    })
}

/// iced-x86 does not know APX. Its REX2 prefix only adds register bits, so the instruction has
/// the shape that it would have after a REX prefix.
#[cold]
fn with_rex2(code: &[u8]) -> Option<(u8, Exit)> {
    const JMPABS_LENGTH: usize = 11;
    let code = &code[..code.len().min(LONGEST)];
    let is_legacy_prefix =
        |byte: &&u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3);
    let (prefixes, rest) = code.split_at(code.iter().take_while(is_legacy_prefix).count());
    let [0xd5, payload, rest @ ..] = rest else { return None };
    let escape: &[u8] = if payload & 0x80 != 0 { &[0x0f] } else { &[] };
    if escape.is_empty() && rest.first() == Some(&0xa1) {
        // JMPABS is direct, but traced as if it were not.
        let length = prefixes.len() + JMPABS_LENGTH;
        return (length <= code.len()).then(|| (length as u8, Exit::indirect(IndirectJump)));
    }
    let legacy = [prefixes, &[0x40 | payload & 0xf], escape, rest].concat();
    let instruction = Decoder::new(64, &legacy, DecoderOptions::NONE).decode();
    let length = instruction.len() + 1 - escape.len();
    // Direct branches cannot take the prefix.
    let exit = Some(exit(&instruction)).filter(|exit| !matches!(exit, Exit::Direct { .. }))?;
    (!instruction.is_invalid()).then_some((length as u8, exit))
}

fn exit(instruction: &Instruction) -> Exit {
    let distance = || instruction.near_branch_target().wrapping_sub(instruction.ip()) as i32;
    match instruction.flow_control() {
        FlowControl::Next if is_move_to_cr3(instruction) => Exit::Waypoint,
        // A fault or a transaction abort shows in the trace as an asynchronous event.
        FlowControl::Next | FlowControl::Exception | FlowControl::XbeginXabortXend => Exit::Next,
        FlowControl::ConditionalBranch => Exit::direct(Conditional, distance()),
        _ if instruction.is_jmp_short_or_near() => Exit::direct(Jump, distance()),
        _ if instruction.is_call_near() => Exit::direct(Call, distance()),
        _ if instruction.is_jmp_near_indirect() => Exit::indirect(IndirectJump),
        _ if instruction.is_call_near_indirect() => Exit::indirect(IndirectCall),
        _ => match instruction.mnemonic() {
            Mnemonic::Ret => Exit::indirect(Return),
            Mnemonic::Vmlaunch | Mnemonic::Vmresume => Exit::VmEntry,
            // INTO traps only on overflow, which is then an asynchronous event.
            Mnemonic::Into => Exit::Next,
            _ if instruction.flow_control() == FlowControl::Return => {
                Exit::indirect(ExceptionReturn)
            }
            _ => Exit::indirect(Exception),
        },
    }
}

fn is_move_to_cr3(instruction: &Instruction) -> bool {
    matches!(instruction.code(), Code::Mov_cr_r32 | Code::Mov_cr_r64)
        && instruction.op0_register() == Register::CR3
}
