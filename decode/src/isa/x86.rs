//! x86 in its three widths, through iced-x86.

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, Register};

use super::BranchKind::*;
use super::Exit;

/// Far enough from zero that no relative branch wraps in 32-bit code.
const NOTIONAL_ADDRESS: u64 = 1 << 31;

/// Ends before the first instruction that the decoder does not know, whose length is a guess.
pub(super) fn instructions(code: &[u8], bits: u8) -> impl Iterator<Item = (u8, Exit)> {
    let start = if bits == 16 { 1 << 15 } else { NOTIONAL_ADDRESS };
    let mut decoder = Decoder::with_ip(bits.into(), code, start, DecoderOptions::NONE);
    let mut instruction = Instruction::default();
    std::iter::from_fn(move || {
        decoder.set_ip(start);
        decoder.decode_out(&mut instruction);
        (!instruction.is_invalid()).then(|| (instruction.len() as u8, exit(&instruction)))
    })
}

fn exit(instruction: &Instruction) -> Exit {
    let distance = || instruction.near_branch_target().wrapping_sub(instruction.ip()) as i64;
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
