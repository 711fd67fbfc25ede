//! T32, with M-profile's loop instructions.

use super::BranchKind::*;
use super::{Exit, field, signed};

const SP: u32 = 13;
const PC: u32 = 15;

pub(super) fn instructions(
    code: &[u8],
    offset: u64,
    waits: bool,
) -> impl Iterator<Item = (u8, Exit)> {
    let mut halves = code.as_chunks().0.iter().map(|&half| u32::from(u16::from_le_bytes(half)));
    let mut word_aligned = offset.is_multiple_of(4);
    let mut left_in_it_block: u32 = 0;
    std::iter::from_fn(move || {
        let first = halves.next()?;
        let (length, exit) = if first >= 0xe800 {
            (4, wide(first, halves.next()?, word_aligned, waits))
        } else {
            word_aligned = !word_aligned;
            (2, narrow(first, waits))
        };
        let exit = if left_in_it_block > 0 { exit.made_conditional() } else { exit };
        left_in_it_block = match (first >> 8, first & 0xf) {
            (0xbf, mask @ 1..) => 4 - mask.trailing_zeros(),
            _ => left_in_it_block.saturating_sub(1),
        };
        Some((length, exit))
    })
}

/// The PC reads as four bytes ahead.
fn distance(halfwords: i32) -> i32 {
    4 + 2 * halfwords
}

fn narrow(half: u32, waits: bool) -> Exit {
    match half {
        0xd000..=0xddff => Exit::direct(Conditional, distance(signed(half, 8))),
        0xe000..=0xe7ff => Exit::direct(Jump, distance(signed(half, 11))),
        // CBZ and CBNZ
        _ if half & 0xf500 == 0xb100 => {
            Exit::direct(Conditional, distance((field(half, 9, 1) << 5 | field(half, 3, 5)) as i32))
        }
        // BX LR; MOV PC, LR; POP with the PC
        0x4770..=0x4777 | 0x46f7 | 0xbd00..=0xbdff => Exit::indirect(Return),
        0x4700..=0x477f => Exit::indirect(IndirectJump),
        0x4780..=0x47ff => Exit::indirect(IndirectCall),
        // ADD and MOV to the PC
        _ if half & 0xfd87 == 0x4487 => Exit::indirect(IndirectJump),
        // WFE and WFI
        0xbf20 | 0xbf30 if waits => Exit::Waypoint,
        _ => Exit::Next,
    }
}

fn wide(first: u32, second: u32, word_aligned: bool, waits: bool) -> Exit {
    let return_if_from_stack = if first & 0xf == SP { Return } else { IndirectJump };
    match first {
        0xf000..=0xf7ff if second >= 0x8000 => {
            branch_or_control(first, second, word_aligned, waits)
        }
        // TBB and TBH
        0xe8d0..=0xe8df if second & 0xffe0 == 0xf000 => Exit::indirect(IndirectJump),
        // RFE
        _ if matches!(first & 0xffd0, 0xe810 | 0xe990) => Exit::indirect(ExceptionReturn),
        // LDM; with the PC as its base it is CLRM
        _ if matches!(first & 0xffd0, 0xe890 | 0xe910) && first & 0xf != PC && second >= 0x8000 => {
            Exit::indirect(return_if_from_stack)
        }
        // LDR
        _ if first & 0xff70 == 0xf850 && second >> 12 == PC => Exit::indirect(return_if_from_stack),
        // The CP15 form of ISB
        0xee07 if second & 0xfff == 0xf95 => Exit::Waypoint,
        _ => Exit::Next,
    }
}

fn branch_or_control(first: u32, second: u32, word_aligned: bool, waits: bool) -> Exit {
    let (sign, j1, j2) = (field(first, 10, 1), field(second, 13, 1), field(second, 11, 1));
    let low = field(second, 0, 11);
    let high = sign << 2 | (j1 ^ sign ^ 1) << 1 | j2 ^ sign ^ 1;
    let far = distance(signed(high << 21 | field(first, 0, 10) << 11 | low, 24));
    match second & 0x5000 {
        0x1000 => Exit::direct(Jump, far),
        0x5000 => Exit::direct(Call, far),
        // BLX, which rounds the PC down to a word
        0x4000 if second & 1 == 0 => {
            let distance = if word_aligned { far } else { far - 2 };
            Exit::Direct { kind: Call, distance, conditional: false, exchanges: true }
        }
        0x4000 => low_overhead_loop(first, second),
        _ if field(first, 7, 3) != 0b111 => {
            let halfwords = sign << 19 | j2 << 18 | j1 << 17 | field(first, 0, 6) << 11 | low;
            Exit::direct(Conditional, distance(signed(halfwords, 20)))
        }
        _ => match (first, second & 0xfff) {
            // BXJ
            (0xf3c0..=0xf3cf, _) => Exit::indirect(IndirectJump),
            // SUBS PC, LR and ERET
            (0xf3d0..=0xf3df, _) => Exit::indirect(ExceptionReturn),
            // ISB
            (0xf3bf, 0xf60..=0xf6f) => Exit::Waypoint,
            (0xf3af, 2 | 3) if waits => Exit::Waypoint,
            _ => Exit::Next,
        },
    }
}

/// LE and LETP branch back; WLS and WLSTP skip a loop that runs no times.
fn low_overhead_loop(first: u32, second: u32) -> Exit {
    let halfwords = (second & 0x7fe | field(second, 11, 1)) as i32;
    match (first, second >> 12) {
        (0xf00f | 0xf01f | 0xf02f, 0xc) => Exit::direct(Conditional, distance(-halfwords)),
        (0xf000..=0xf04f, 0xc) => Exit::direct(Conditional, distance(halfwords)),
        _ => Exit::Next,
    }
}
