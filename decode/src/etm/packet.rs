//! The packets of ETMv4 and ETE instruction trace.

use std::fmt;

/// One packet, or bytes that are none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant describes its fields")]
#[non_exhaustive]
pub enum Packet {
    /// Bytes passed over in search of an A-Sync.
    Unsynced,
    /// A byte that starts no valid packet.
    Damaged,
    /// The start of a packet, at the end of the trace.
    Cut,
    /// A-Sync.
    Sync,
    /// Restates the trace unit's state; `uncommitted` elements came before it.
    TraceInfo { uncommitted: u32 },
    /// Replaces the low `width` bits of the time.
    Timestamp { bits: u64, width: u8, cycles: Option<u32> },
    /// Marks the moment that the next timestamp stands for.
    TimestampMarker,
    /// Tracing resumes after a pause.
    TraceOn,
    /// Outcomes of branches and other waypoints.
    Atoms { format: u8, atoms: Atoms },
    /// Where execution goes on, perhaps in a new context.
    Address { address: Address, context: Option<Context> },
    /// The context, or `None` if it is unchanged.
    Context(Option<Context>),
    /// An exception. Its return address follows; with `at_target`, that is also the target of the
    /// last branch.
    Exception { kind: u16, at_target: bool },
    /// The last branch returned from an exception.
    ExceptionReturn,
    /// The last branch returned from a function (M-profile).
    FunctionReturn,
    /// The core was reset.
    Reset,
    /// The branch at this address was taken, and none before it was.
    SourceAddress(Address),
    /// `count` instructions ran by an unstated path, up to `address` or the next address packet.
    Q { count: Option<u32>, address: Option<Address> },
    /// The oldest uncommitted elements really happened.
    Commit(u32),
    /// After `atoms`, the newest `count` elements did not happen, and the atom before them may
    /// have been mispredicted.
    Cancel { format: u8, atoms: Atoms, count: u32, mispredict: bool },
    /// After `atoms`, the newest atom had the other outcome.
    Mispredict(Atoms),
    /// Nothing uncommitted will be resolved.
    Discard,
    /// The trace unit dropped trace.
    Overflow,
    /// Cycles above the threshold since the last count, and elements committed.
    CycleCount { format: u8, cycles: Option<u32>, commits: u32 },
    /// A transaction began.
    TransactionStart,
    /// A transaction succeeded.
    TransactionCommit,
    /// A transaction failed.
    TransactionFailure,
    /// A value written by TRCIT.
    Instrumentation { level: u8, value: u64 },
    /// One bit for each event that fired.
    Event(u8),
    /// Padding.
    Ignore,
    /// Ties the instruction trace to a data trace.
    DataSyncMarker,
    /// Part of the tracing of conditional instructions.
    Conditional,
}

/// Up to 24 outcomes.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Atoms {
    /// Bit 0 is the oldest; a set bit is an E atom.
    pub bits: u32,
    /// How many there are.
    pub count: u8,
}

impl Atoms {
    /// Whether each was taken, oldest first.
    pub fn iter(self) -> impl Iterator<Item = bool> {
        (0..self.count).map(move |index| self.bits >> index & 1 != 0)
    }
}

impl fmt::Debug for Atoms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|taken| f.write_str(if taken { "E" } else { "N" }))
    }
}

/// An instruction address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Address {
    /// How the packet gave it.
    pub form: AddressForm,
    /// Whether the code there is T32.
    pub thumb: bool,
    /// The address, completed from the ones before it.
    pub value: u64,
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x} {:?}{}", self.value, self.form, if self.thumb { " T32" } else { "" })
    }
}

/// How a packet gives an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressForm {
    /// As the one this many addresses ago.
    Match(u8),
    /// By this many low bits.
    Bits(u8),
}

/// The state of the core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context {
    /// The exception level.
    pub level: u8,
    /// Whether it runs A64.
    pub is_64_bit: bool,
    /// The NS bit.
    pub non_secure: bool,
    /// The virtual machine id, if the packet has it.
    pub vmid: Option<u32>,
    /// The context id, if the packet has it.
    pub context_id: Option<u32>,
}
