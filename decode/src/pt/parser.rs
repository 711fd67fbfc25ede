//! The grammar of packets. Addresses come out as the bits that the packet holds.

use nom::bytes::streaming::{tag, take};
use nom::combinator::{cond, fail};
use nom::number::streaming::{le_u16, le_u32, le_u64, u8 as byte};
use nom::{IResult, Parser};

use super::{Bits, Ip, Packet};

pub(super) const PSB: &[u8; 16] =
    b"\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82";
pub(super) const MTC: u8 = 0x59;
const OVF: &[u8; 2] = b"\x02\xf3";

type Parsed<'a, T> = IResult<&'a [u8], T, ()>;

/// `item_size` is that of the open PEBS block, or 0.
#[inline]
pub(super) fn packet(input: &[u8], item_size: u8) -> Parsed<'_, Packet> {
    let (rest, header) = byte(input)?;
    match header {
        0x00 => Ok((rest, Packet::Pad)),
        0x02 => extended(rest),
        _ if item_size > 0 && header & 7 == 4 => {
            number(item_size).map(|value| Packet::Bip { id: header >> 3, value }).parse(rest)
        }
        _ if header & 1 == 0 => Ok((rest, Packet::Tnt(Bits(u64::from(header >> 1))))),
        _ if header & 3 == 3 => cycles(rest, header),
        _ if header & 0x1f == 0x0d => ip(header).map(Packet::Tip).parse(rest),
        _ if header & 0x1f == 0x11 => ip(header).map(Packet::TipPge).parse(rest),
        _ if header & 0x1f == 0x01 => ip(header).map(Packet::TipPgd).parse(rest),
        _ if header & 0x1f == 0x1d => ip(header).map(Packet::Fup).parse(rest),
        0x19 => number(7).map(Packet::Tsc).parse(rest),
        MTC => byte.map(Packet::Mtc).parse(rest),
        0x99 => byte.map_opt(mode).parse(rest),
        0xd9 => {
            let (rest, (flags, triggers)) = (byte, byte).parse(rest)?;
            cond(flags & 0x40 != 0, le_u16)
                .map(|instructions| Packet::Trig { triggers, instructions, fup: flags >= 0x80 })
                .parse(rest)
        }
        _ => fail().parse(rest),
    }
}

/// A little-endian number of `size` bytes.
fn number(size: u8) -> impl Fn(&[u8]) -> Parsed<'_, u64> {
    move |input| {
        take(size)
            .map(|bytes: &[u8]| bytes.iter().rfold(0, |value, &next| value << 8 | u64::from(next)))
            .parse(input)
    }
}

fn ip(header: u8) -> impl Fn(&[u8]) -> Parsed<'_, Ip> {
    move |input| match header >> 5 {
        form @ 0..=2 => number(2 * form).map(|value| Ip { width: 16 * form, value }).parse(input),
        3 => number(6)
            .map(|low| Ip { width: 64, value: ((low << 16) as i64 >> 16) as u64 })
            .parse(input),
        4 => number(6).map(|value| Ip { width: 48, value }).parse(input),
        6 => le_u64.map(|value| Ip { width: 64, value }).parse(input),
        _ => fail().parse(input),
    }
}

fn mode(payload: u8) -> Option<Packet> {
    let bit = |index: u8| payload >> index & 1 != 0;
    match (payload >> 5, payload & 3) {
        (0, width @ 0..=2) => {
            Some(Packet::ModeExec { bits: [16, 64, 32][usize::from(width)], interrupts: bit(2) })
        }
        (1, _) => Some(Packet::ModeTsx { inside: bit(0), aborted: bit(1) }),
        _ => None,
    }
}

fn cycles(mut input: &[u8], header: u8) -> Parsed<'_, Packet> {
    let (mut value, mut shift, mut continues) = (u64::from(header >> 3), 5, header & 4 != 0);
    // Erratum SKD007: an OVF can cut a CYC after its first byte. The other reading is two CYCs
    // in a row, which no processor writes.
    if continues && take(2u8).parse(input)?.1 == OVF {
        continues = false;
    }
    while continues {
        if shift >= 64 {
            return fail().parse(input);
        }
        let next;
        (input, next) = byte(input)?;
        value |= u64::from(next >> 1) << shift;
        (shift, continues) = (shift + 7, next & 1 != 0);
    }
    Ok((input, Packet::Cyc(value)))
}

fn extended(input: &[u8]) -> Parsed<'_, Packet> {
    let (rest, kind) = byte(input)?;
    let bare = |packet: Packet| Ok((rest, packet));
    let fup = kind >= 0x80;
    match kind {
        0x82 => tag(&PSB[2..]).map(|_| Packet::Psb).parse(rest),
        0x23 => bare(Packet::PsbEnd),
        0xf3 => bare(Packet::Ovf),
        0x83 => bare(Packet::TraceStop),
        0xa3 => {
            number(6).map_opt(|bits| (bits != 0).then_some(Packet::Tnt(Bits(bits)))).parse(rest)
        }
        0x43 => number(6)
            .map(|bits| Packet::Pip { cr3: bits >> 1 << 5, guest: bits & 1 != 0 })
            .parse(rest),
        0xc8 => number(5).map(|page| Packet::Vmcs(page << 12)).parse(rest),
        0x03 => (byte, byte).map(|(ratio, _)| Packet::Cbr(ratio)).parse(rest),
        0x73 => match (le_u16, byte, le_u16).parse(rest)? {
            (rest, (crystal, 0, fast_counter @ ..0x200)) => {
                Ok((rest, Packet::Tma { crystal, fast_counter }))
            }
            (rest, _) => byte.map(|_| Packet::CorruptTma).parse(rest),
        },
        0x12 | 0x92 | 0x32 | 0xb2 => number(if kind & 0x20 == 0 { 4 } else { 8 })
            .map(|value| Packet::Ptw { value, fup })
            .parse(rest),
        0xc2 => (le_u32, le_u32)
            .map(|(hints, extensions)| Packet::Mwait { hints, extensions })
            .parse(rest),
        0x22 => le_u16.map(Packet::Pwre).parse(rest),
        0xa2 => number(5).map(Packet::Pwrx).parse(rest),
        0x62 | 0xe2 => bare(Packet::ExStop { fup }),
        0x63 => byte
            .map(|info| Packet::Bbp {
                kind: info & 0x1f,
                item_size: if info >= 0x80 { 4 } else { 8 },
            })
            .parse(rest),
        0x33 | 0xb3 => bare(Packet::Bep { fup }),
        0x13 => (byte, byte)
            .map(|(info, vector)| Packet::Cfe { kind: info & 0x1f, vector, fup: info >= 0x80 })
            .parse(rest),
        0x53 => {
            (byte, le_u64).map(|(info, value)| Packet::Evd { kind: info & 0x3f, value }).parse(rest)
        }
        0xc3 => (tag(&b"\x88"[..]), le_u64).map(|(_, value)| Packet::Mnt(value)).parse(rest),
        _ => fail().parse(rest),
    }
}
