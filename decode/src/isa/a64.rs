//! A64 up to Armv9.6. No branch encoding was ever anything else, so the version does not matter.

use super::BranchKind::*;
use super::{Exit, field, signed};

#[inline]
pub(super) fn exit(word: u32, waits: bool) -> Exit {
    // Everything that matters is in the "branches, exceptions and system" group.
    if field(word, 26, 3) != 0b101 {
        return Exit::Next;
    }
    let words = |low: u32, width: u32| 4 * signed(word >> low, width);
    match word >> 24 {
        0x14..=0x17 => Exit::direct(Jump, words(0, 26)),
        0x94..=0x97 => Exit::direct(Call, words(0, 26)),
        // B.cond and BC.cond; CBZ and CBNZ
        0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => Exit::direct(Conditional, words(5, 19)),
        // TBZ and TBNZ
        0x36 | 0x37 | 0xb6 | 0xb7 => Exit::direct(Conditional, words(5, 14)),
        0x74 | 0xf4 | 0x75 | 0xf5 if is_compare_and_branch(word) => {
            Exit::direct(Conditional, words(5, 9))
        }
        // RETAASPPC and RETABSPPC with a label
        0x55 if word & 0x00c0_001f == 0x1f => Exit::indirect(Return),
        0xd6 | 0xd7 => register_branch(word),
        0xd5 if is_waypoint(word, waits) => Exit::Waypoint,
        _ => Exit::Next,
    }
}

fn is_compare_and_branch(word: u32) -> bool {
    matches!((word >> 24, field(word, 14, 2)), (0x74, 0 | 2 | 3) | (0xf4, 0) | (0x75 | 0xf5, 0 | 2))
}

/// The authenticated forms differ from the plain ones only below the operation field.
fn register_branch(word: u32) -> Exit {
    if field(word, 12, 9) != 0b1_1111_0000 {
        return Exit::Next;
    }
    match field(word, 21, 4) {
        0b0000 | 0b1000 => Exit::indirect(IndirectJump),
        0b0001 | 0b1001 => Exit::indirect(IndirectCall),
        0b0010 => Exit::indirect(Return),
        // ERET and TEXIT
        0b0100 | 0b0111 => Exit::indirect(ExceptionReturn),
        _ => Exit::Next,
    }
}

fn is_waypoint(word: u32, waits: bool) -> bool {
    let isb = word & !0xf00 == 0xd503_30df;
    let tstart = word & !0x1f == 0xd523_3060;
    let wait = word & !0x20 == 0xd503_205f;
    let timed_wait = word & !0x3f == 0xd503_1000;
    isb || tstart || waits && (wait || timed_wait)
}
