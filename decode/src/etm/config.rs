//! What a trace unit's registers say about its trace.

use etmtrace_capture::perf_data::EtmRegisters;

/// Which context field holds the thread id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ThreadField {
    None,
    ContextId,
    /// The kernel runs at EL2, so EL1 is a guest.
    Vmid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Config {
    /// Major and minor, a hex digit each. ETE is 5.
    pub version: u8,
    pub vmid_bytes: u8,
    pub context_id_bytes: u8,
    pub thread_field: ThreadField,
    /// How many elements may be uncommitted.
    pub max_depth: u16,
    flags: u8,
}

const COMMITS_IN_CYCLE_COUNTS: u8 = 1;
const RETURN_STACK: u8 = 2;
const BROADCAST: u8 = 4;
const WAITS_HAVE_ATOMS: u8 = 8;
const Q_ELEMENTS: u8 = 16;
const DATA_TRACE: u8 = 32;
const TRANSACTION_START_COMMITS: u8 = 64;

impl Config {
    pub fn new(registers: &EtmRegisters) -> Self {
        let &EtmRegisters { configr, idr0, idr1, idr2, idr8, devarch } = registers;
        let bits =
            |register: u32, low: u32, width: u32| (register >> low & ((1 << width) - 1)) as u8;
        let is_set = |register: u32, bit: u32| bits(register, bit, 1) != 0;
        // simpleperf writes TRCDEVARCH for ETMv4 too, so its presence does not mean ETE.
        let version = match (bits(devarch, 12, 4), bits(idr1, 4, 8)) {
            (major @ 5, _) | (major @ 4, 0xff) => major << 4 | bits(devarch, 16, 4),
            (_, version) => version,
        };
        let flags = [
            (COMMITS_IN_CYCLE_COUNTS, !(is_set(idr0, 29) && is_set(idr0, 7))),
            (RETURN_STACK, is_set(configr, 12)),
            (BROADCAST, is_set(configr, 3)),
            (WAITS_HAVE_ATOMS, is_set(idr2, 31) && version >= 0x43),
            (Q_ELEMENTS, bits(idr0, 15, 2) != 0),
            (DATA_TRACE, version < 0x50 && configr & 0x3_0706 != 0),
            (TRANSACTION_START_COMMITS, !is_set(idr0, 30)),
        ];
        Self {
            version,
            vmid_bytes: Some(bits(idr2, 10, 5))
                .filter(|size| matches!(size, 1 | 2 | 4))
                .unwrap_or(0),
            context_id_bytes: if bits(idr2, 5, 5) == 4 { 4 } else { 0 },
            thread_field: match (is_set(configr, 7) || is_set(configr, 15), is_set(configr, 6)) {
                (true, _) => ThreadField::Vmid,
                (false, true) => ThreadField::ContextId,
                (false, false) => ThreadField::None,
            },
            max_depth: idr8.min(MAX_DEPTH) as u16,
            flags: flags.into_iter().filter(|&(_, on)| on).map(|(flag, _)| flag).sum(),
        }
    }

    pub fn is_ete(&self) -> bool {
        self.version >= 0x50
    }

    pub fn commits_in_cycle_counts(&self) -> bool {
        self.flags & COMMITS_IN_CYCLE_COUNTS != 0
    }

    pub fn return_stack(&self) -> bool {
        self.flags & RETURN_STACK != 0
    }

    pub fn broadcast(&self) -> bool {
        self.flags & BROADCAST != 0
    }

    pub fn waits_have_atoms(&self) -> bool {
        self.flags & WAITS_HAVE_ATOMS != 0
    }

    pub fn q_elements(&self) -> bool {
        self.flags & Q_ELEMENTS != 0
    }

    /// Whether loads, stores or conditional instructions are traced too.
    pub fn data_trace(&self) -> bool {
        self.flags & DATA_TRACE != 0
    }

    pub fn transaction_start_commits(&self) -> bool {
        self.flags & TRANSACTION_START_COMMITS != 0
    }
}

/// Above any real core's speculation depth, and low enough to bound the decoder's state.
const MAX_DEPTH: u32 = 1024;
