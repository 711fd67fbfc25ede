//! The packets of Intel PT.

use std::fmt;

/// One packet, or bytes that are none. Variants have the names that Intel's manual gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant describes its fields")]
#[non_exhaustive]
pub enum Packet {
    /// Bytes passed over in search of a PSB.
    Unsynced,
    /// A byte that starts no valid packet.
    Damaged,
    /// The start of a packet, at the end of the trace.
    Cut,
    /// Padding.
    Pad,
    /// A sync point. The packets up to [`PsbEnd`](Self::PsbEnd) restate the current state.
    Psb,
    /// The end of that restatement.
    PsbEnd,
    /// Outcomes of conditional branches and compressed returns.
    Tnt(Bits),
    /// The target of an indirect branch or of an asynchronous event.
    Tip(Ip),
    /// Tracing resumes.
    TipPge(Ip),
    /// Tracing pauses.
    TipPgd(Ip),
    /// Where an event happened.
    Fup(Ip),
    /// The code's width in bits, and the interrupt flag under event trace.
    ModeExec { bits: u8, interrupts: bool },
    /// A transaction began, ended or was aborted.
    ModeTsx { inside: bool, aborted: bool },
    /// The page table changed.
    Pip { cr3: u64, guest: bool },
    /// The virtual machine control structure changed.
    Vmcs(u64),
    /// The processor dropped trace.
    Ovf,
    /// Tracing stopped at a stop region.
    TraceStop,
    /// The low 56 bits of the time stamp counter.
    Tsc(u64),
    /// Aligns the last TSC with the crystal clock.
    Tma { crystal: u16, fast_counter: u16 },
    /// A TMA that erratum SKZ84 has corrupted, with the junk byte after it.
    CorruptTma,
    /// Eight bits of the crystal clock.
    Mtc(u8),
    /// Core cycles since the last CYC.
    Cyc(u64),
    /// The core's frequency, as a multiple of the bus's.
    Cbr(u8),
    /// The operand of a PTWRITE. With `fup`, its address follows.
    Ptw { value: u64, fup: bool },
    /// An MWAIT asked for a sleep state.
    Mwait { hints: u32, extensions: u32 },
    /// The core entered a sleep state.
    Pwre(u16),
    /// The core woke.
    Pwrx(u64),
    /// Execution stopped.
    ExStop { fup: bool },
    /// A block of items of one `kind` begins, each of `item_size` bytes.
    Bbp { kind: u8, item_size: u8 },
    /// One item of a block.
    Bip { id: u8, value: u64 },
    /// The block ends.
    Bep { fup: bool },
    /// A control flow event.
    Cfe { kind: u8, vector: u8, fup: bool },
    /// Data for the next control flow event.
    Evd { kind: u8, value: u64 },
    /// Triggers fired, `instructions` after the last address.
    Trig { triggers: u8, instructions: Option<u16>, fup: bool },
    /// Model-specific maintenance data.
    Mnt(u64),
}

/// Up to 47 outcomes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Bits(
    /// A set bit, then the outcomes, oldest first.
    pub(super) u64,
);

impl Bits {
    pub(super) const NONE: Self = Self(1);

    /// How many are left.
    pub fn len(&self) -> usize {
        self.0.ilog2() as usize
    }

    /// Whether none is left.
    pub fn is_empty(&self) -> bool {
        *self == Self::NONE
    }

    /// Removes the oldest, and says whether it was taken.
    pub fn take(&mut self) -> Option<bool> {
        let oldest = 1 << self.len().checked_sub(1)?;
        let taken = self.0 & oldest != 0;
        self.0 = self.0 & (oldest - 1) | oldest;
        Some(taken)
    }
}

impl fmt::Debug for Bits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bits = *self;
        std::iter::from_fn(|| bits.take())
            .try_for_each(|taken| f.write_str(if taken { "T" } else { "N" }))
    }
}

/// The address in a TIP or FUP.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ip {
    /// How many low bits the packet decides; 0 if it leaves the address out.
    pub width: u8,
    pub(super) value: u64,
}

impl Ip {
    /// The address, completed from the one before.
    pub fn address(self) -> Option<crate::RunAddress> {
        (self.width > 0).then_some(crate::RunAddress(self.value))
    }
}

impl fmt::Debug for Ip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address().map_or(Ok(()), |address| write!(f, "{address:x}"))
    }
}
