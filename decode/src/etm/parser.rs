//! The grammar of packets. Addresses come out as the bits that the packet holds.

use nom::bytes::streaming::{tag, take};
use nom::combinator::{cond, fail};
use nom::number::streaming::{le_u32, le_u64, u8 as byte};
use nom::{IResult, Parser};

use super::{Address, AddressForm, Atoms, Config, Context, Packet};

pub(super) const SYNC: &[u8; 12] = b"\0\0\0\0\0\0\0\0\0\0\0\x80";

pub(super) const FIRST_ATOM_HEADER: u8 = 0xc0;

type Parsed<'a, T> = IResult<&'a [u8], T, ()>;

#[inline(always)]
pub(super) fn packet<'a>(input: &'a [u8], config: &Config) -> Parsed<'a, Packet> {
    let (rest, header) = byte(input)?;
    let bare = |packet: Packet| Ok((rest, packet));
    let has = |bit: u8| header >> bit & 1 != 0;
    let ete = config.is_ete();
    let to_address = |address: Address| Packet::Address { address, context: None };
    match header {
        FIRST_ATOM_HEADER.. => bare(atoms(header)),
        0x90..=0x92 => bare(to_address(matched(header))),
        0x95 | 0x96 => short_address(header == 0x96).map(to_address).parse(rest),
        0x9a | 0x9b => long_address(32, header == 0x9b).map(to_address).parse(rest),
        0x9d | 0x9e => long_address(64, header == 0x9e).map(to_address).parse(rest),
        0x82 | 0x83 | 0x85 | 0x86 => {
            let address =
                long_address(if header < 0x85 { 32 } else { 64 }, matches!(header, 0x83 | 0x86));
            (address, context(config))
                .map(|(address, context)| Packet::Address { address, context: Some(context) })
                .parse(rest)
        }
        0x80 | 0x81 => cond(has(0), context(config)).map(Packet::Context).parse(rest),
        0x00 => extension(rest),
        0x01 => trace_info(rest),
        0x02 | 0x03 => timestamp(rest, has(0)),
        0x04 => bare(Packet::TraceOn),
        0x05 if !ete && config.version >= 0x42 => bare(Packet::FunctionReturn),
        0x06 => exception(rest, ete),
        0x07 if !ete => bare(Packet::ExceptionReturn),
        0x09 if config.version >= 0x53 => (byte, le_u64)
            .map(|(level, value)| Packet::Instrumentation { level, value })
            .parse(rest),
        0x0a if ete => bare(Packet::TransactionStart),
        0x0b if ete => bare(Packet::TransactionCommit),
        0x0c..=0x1f => cycle_count(rest, header, config),
        0x2d => number.map(Packet::Commit).parse(rest),
        0x2e | 0x2f => number
            .map(|count| Packet::Cancel {
                format: 1,
                atoms: Atoms::default(),
                count,
                mispredict: has(0),
            })
            .parse(rest),
        0x30..=0x3f => bare(misprediction(header)),
        0x20..=0x2c if config.data_trace() => bare(Packet::DataSyncMarker),
        0x40..=0x6f if config.data_trace() => conditional(rest, header),
        0x70 if config.version >= 0x43 => bare(Packet::Ignore),
        0x71..=0x7f => bare(Packet::Event(header & 0xf)),
        0x88 if config.version >= 0x46 => bare(Packet::TimestampMarker),
        0xa0..=0xaf if config.q_elements() => q(rest, header),
        0xb0..=0xb2 if ete => bare(Packet::SourceAddress(matched(header))),
        0xb4 | 0xb5 if ete => short_address(has(0)).map(Packet::SourceAddress).parse(rest),
        0xb6..=0xb9 if ete => long_address(if header < 0xb8 { 32 } else { 64 }, has(0))
            .map(Packet::SourceAddress)
            .parse(rest),
        _ => fail().parse(rest),
    }
}

fn atoms(header: u8) -> Packet {
    let low = |width: u8| u32::from(header) & ((1 << width) - 1);
    let (format, count, bits) = match header {
        0xf6 | 0xf7 => (1, 1, low(1)),
        0xd8..=0xdb => (2, 2, low(2)),
        0xf8..=0xff => (3, 3, low(3)),
        0xdc..=0xdf => (4, 4, [0b1110, 0b0000, 0b1010, 0b0101][low(2) as usize]),
        0xd5 => (5, 5, 0b00000),
        0xd6 => (5, 5, 0b01010),
        0xd7 => (5, 5, 0b10101),
        0xf5 => (5, 5, 0b11110),
        _ => {
            let count = low(5) + 4;
            let taken = if header & 0x20 == 0 { count } else { count - 1 };
            (6, count as u8, (1 << taken) - 1)
        }
    };
    Packet::Atoms { format, atoms: Atoms { bits, count } }
}

/// Seven bits a byte, lowest first, for as long as the top bit is set.
fn number(mut input: &[u8]) -> Parsed<'_, u32> {
    let mut value = 0;
    for shift in (0..35).step_by(7) {
        let (rest, next) = byte(input)?;
        value |= u32::from(next & 0x7f) << shift;
        if next < 0x80 {
            return Ok((rest, value));
        }
        input = rest;
    }
    fail().parse(input)
}

fn matched(header: u8) -> Address {
    Address { form: AddressForm::Match(header & 3), thumb: false, value: 0 }
}

fn alignment_bits(thumb: bool) -> u8 {
    if thumb { 1 } else { 2 }
}

fn short_address(thumb: bool) -> impl Fn(&[u8]) -> Parsed<'_, Address> {
    move |input| {
        let (rest, low) = byte(input)?;
        let (rest, high) = cond(low >= 0x80, byte).parse(rest)?;
        let bits = u64::from(low & 0x7f) | u64::from(high.unwrap_or(0)) << 7;
        let width = alignment_bits(thumb) + if high.is_some() { 15 } else { 7 };
        Ok((
            rest,
            Address { form: AddressForm::Bits(width), thumb, value: bits << alignment_bits(thumb) },
        ))
    }
}

fn long_address(width: u8, thumb: bool) -> impl Fn(&[u8]) -> Parsed<'_, Address> {
    move |input| {
        let (rest, bits) =
            if width == 64 { le_u64(input)? } else { le_u32.map(u64::from).parse(input)? };
        let second_byte = if thumb { bits & 0xff00 } else { (bits & 0x7f00) << 1 };
        let value = bits & !0xffff | second_byte | (bits & 0x7f) << alignment_bits(thumb);
        Ok((rest, Address { form: AddressForm::Bits(width), thumb, value }))
    }
}

fn context(config: &Config) -> impl Fn(&[u8]) -> Parsed<'_, Context> {
    move |input| {
        let (rest, info) = byte(input)?;
        let id = |bit: u8, size: u8| {
            let value = |bytes: &[u8]| bytes.iter().rfold(0, |id, &next| id << 8 | u32::from(next));
            cond(info >> bit & 1 != 0 && size > 0, take(size).map(value))
        };
        let (rest, (vmid, context_id)) =
            (id(6, config.vmid_bytes), id(7, config.context_id_bytes)).parse(rest)?;
        let (is_64_bit, non_secure) = (info & 0x10 != 0, info & 0x20 != 0);
        Ok((rest, Context { level: info & 3, is_64_bit, non_secure, vmid, context_id }))
    }
}

fn extension(input: &[u8]) -> Parsed<'_, Packet> {
    match byte(input)? {
        (rest, 0x03) => Ok((rest, Packet::Discard)),
        (rest, 0x05) => Ok((rest, Packet::Overflow)),
        _ => tag(&SYNC[1..]).map(|_| Packet::Sync).parse(input),
    }
}

fn trace_info(input: &[u8]) -> Parsed<'_, Packet> {
    let (rest, present) = number(input)?;
    let section = |bit: u32| cond(present >> bit & 1 != 0, number);
    (section(0), section(1), section(2), section(3), section(4))
        .map(|(_info, _key, depth, _threshold, _window)| Packet::TraceInfo {
            uncommitted: depth.unwrap_or(0),
        })
        .parse(rest)
}

fn timestamp(mut input: &[u8], with_cycles: bool) -> Parsed<'_, Packet> {
    let (mut bits, mut width) = (0, 0);
    loop {
        let next;
        (input, next) = byte(input)?;
        // The ninth byte has eight bits.
        let (part, part_width) = if width == 56 { (next, 8) } else { (next & 0x7f, 7) };
        bits |= u64::from(part) << width;
        width += part_width;
        if width == 64 || next < 0x80 {
            return cond(with_cycles, number)
                .map(|cycles| Packet::Timestamp { bits, width, cycles })
                .parse(input);
        }
    }
}

fn exception(input: &[u8], ete: bool) -> Parsed<'_, Packet> {
    let (rest, info) = byte(input)?;
    let kind = u16::from(info >> 1 & 0x1f);
    match kind {
        0x00 if ete => byte.map(|_| Packet::Reset).parse(rest),
        0x18 if ete => byte.map(|_| Packet::TransactionFailure).parse(rest),
        _ => cond(info >= 0x80, byte)
            .map(|more| Packet::Exception {
                kind: kind | u16::from(more.unwrap_or(0) & 0x1f) << 5,
                at_target: info & 0x41 == 0x40,
            })
            .parse(rest),
    }
}

fn cycle_count<'a>(input: &'a [u8], header: u8, config: &Config) -> Parsed<'a, Packet> {
    let with_commits = config.commits_in_cycle_counts();
    let (rest, format, commits, cycles) = match header {
        0x0c | 0x0d => {
            let (rest, payload) = byte(input)?;
            let base = if header == 0x0d { u32::from(config.max_depth) } else { 16 };
            (
                rest,
                2,
                (base + u32::from(payload >> 4)).saturating_sub(15),
                Some((payload & 0xf).into()),
            )
        }
        0x0e | 0x0f => {
            let (rest, (commits, cycles)) =
                (cond(with_commits, number), cond(header == 0x0e, number)).parse(input)?;
            (rest, 1, commits.unwrap_or(0), cycles)
        }
        _ => (input, 3, u32::from(header >> 2 & 3) + 1, Some((header & 3).into())),
    };
    Ok((
        rest,
        Packet::CycleCount { format, cycles, commits: if with_commits { commits } else { 0 } },
    ))
}

fn misprediction(header: u8) -> Packet {
    let atoms = |code: u8| {
        let (bits, count) = [(0, 0), (0b1, 1), (0b11, 2), (0b0, 1)][usize::from(code)];
        Atoms { bits, count }
    };
    match header {
        0x30..=0x33 => Packet::Mispredict(atoms(header & 3)),
        0x34..=0x37 => {
            Packet::Cancel { format: 2, atoms: atoms(header & 3), count: 1, mispredict: true }
        }
        _ => {
            let count = u32::from(header >> 1 & 3) + 2;
            Packet::Cancel { format: 3, atoms: atoms(header & 1), count, mispredict: true }
        }
    }
}

fn conditional(input: &[u8], header: u8) -> Parsed<'_, Packet> {
    let rest = match header {
        0x40..=0x46 | 0x48..=0x4a | 0x4c..=0x4e => input,
        0x50..=0x5f | 0x6d => byte(input)?.0,
        0x68..=0x6b => (number, number).parse(input)?.0,
        0x6c | 0x6e | 0x6f => number(input)?.0,
        _ => return fail().parse(input),
    };
    Ok((rest, Packet::Conditional))
}

fn q(input: &[u8], header: u8) -> Parsed<'_, Packet> {
    let (rest, address) = match header & 0xf {
        0x0..=0x2 => (input, Some(matched(header))),
        0x5 | 0x6 => short_address(header == 0xa6).map(Some).parse(input)?,
        0xa | 0xb => long_address(32, header == 0xab).map(Some).parse(input)?,
        0xc | 0xf => (input, None),
        _ => return fail().parse(input),
    };
    cond(header != 0xaf, number).map(|count| Packet::Q { count, address }).parse(rest)
}
