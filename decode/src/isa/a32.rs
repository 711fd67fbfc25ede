//! A32, where any write to the PC is an indirect branch.

use super::BranchKind::*;
use super::{Exit, field, signed};

const PC: u32 = 15;
const ALWAYS: u32 = 0xe;
const UNCONDITIONAL_SPACE: u32 = 0xf;

pub(super) fn exit(word: u32, waits: bool) -> Exit {
    match word >> 28 {
        UNCONDITIONAL_SPACE => unconditional(word),
        ALWAYS => under_condition(word & 0x0fff_ffff, waits),
        _ => under_condition(word & 0x0fff_ffff, waits).made_conditional(),
    }
}

/// The PC reads as eight bytes ahead.
fn distance(word: u32) -> i32 {
    8 + 4 * signed(word, 24)
}

fn unconditional(word: u32) -> Exit {
    match word >> 24 {
        // BLX with a label
        0xfa | 0xfb => {
            let distance = distance(word) + 2 * field(word, 24, 1) as i32;
            Exit::Direct { kind: Call, distance, conditional: false, exchanges: true }
        }
        // RFE
        0xf8 | 0xf9 if word & 0x0050_0000 == 0x0010_0000 => Exit::indirect(ExceptionReturn),
        // ISB
        _ if word & !0xf == 0xf57f_f060 => Exit::Waypoint,
        _ => Exit::Next,
    }
}

fn under_condition(word: u32, waits: bool) -> Exit {
    let bit = |index: u32| field(word, index, 1) != 0;
    let writes_pc = field(word, 12, 4) == PC;
    let return_if_from_stack = if field(word, 16, 4) == 13 { Return } else { IndirectJump };
    match (word >> 25, word) {
        (0b101, _) => Exit::direct(if bit(24) { Call } else { Jump }, distance(word)),
        // BX LR; MOV PC, LR
        (_, 0x012f_ff1e | 0x01a0_f00e) => Exit::indirect(Return),
        // BX and BXJ
        (_, 0x012f_ff10..=0x012f_ff2f) => Exit::indirect(IndirectJump),
        (_, 0x012f_ff30..=0x012f_ff3f) => Exit::indirect(IndirectCall),
        (_, 0x0160_006e) => Exit::indirect(ExceptionReturn),
        // WFE and WFI
        (_, 0x0320_f002 | 0x0320_f003) if waits => Exit::Waypoint,
        // The CP15 form of ISB
        (0b111, _) if word & !0xf000 == 0x0e07_0f95 => Exit::Waypoint,
        // LDM
        (0b100, _) if bit(20) && bit(PC) => {
            Exit::indirect(if bit(22) { ExceptionReturn } else { return_if_from_stack })
        }
        // LDR of a word; with bits 25 and 4 set it is a media instruction
        (0b010 | 0b011, _) if writes_pc && bit(20) && !bit(22) && !(bit(25) && bit(4)) => {
            Exit::indirect(return_if_from_stack)
        }
        (0b000 | 0b001, _) if writes_pc && is_arithmetic(word) => {
            Exit::indirect(if bit(20) { ExceptionReturn } else { IndirectJump })
        }
        _ => Exit::Next,
    }
}

/// Leaves out comparisons and what shares their opcodes, multiplies and halfword transfers.
fn is_arithmetic(word: u32) -> bool {
    field(word, 23, 2) != 0b10 && word & 0x0200_0090 != 0x90
}
