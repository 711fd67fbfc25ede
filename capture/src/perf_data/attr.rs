use super::fields::{Fields, Put};

/// Bits of [`Attr::sample_type`], named as the kernel's `PERF_SAMPLE_*`.
#[allow(missing_docs)]
pub mod sample_field {
    pub const IP: u64 = 1 << 0;
    pub const TID: u64 = 1 << 1;
    pub const TIME: u64 = 1 << 2;
    pub const ADDR: u64 = 1 << 3;
    pub const READ: u64 = 1 << 4;
    pub const CALLCHAIN: u64 = 1 << 5;
    pub const ID: u64 = 1 << 6;
    pub const CPU: u64 = 1 << 7;
    pub const PERIOD: u64 = 1 << 8;
    pub const STREAM_ID: u64 = 1 << 9;
    pub const RAW: u64 = 1 << 10;
    pub const BRANCH_STACK: u64 = 1 << 11;
    pub const REGS_USER: u64 = 1 << 12;
    pub const STACK_USER: u64 = 1 << 13;
    pub const WEIGHT: u64 = 1 << 14;
    pub const DATA_SRC: u64 = 1 << 15;
    pub const IDENTIFIER: u64 = 1 << 16;
    pub const TRANSACTION: u64 = 1 << 17;
    pub const REGS_INTR: u64 = 1 << 18;
    pub const PHYS_ADDR: u64 = 1 << 19;
    pub const AUX: u64 = 1 << 20;
    pub const CGROUP: u64 = 1 << 21;
    pub const DATA_PAGE_SIZE: u64 = 1 << 22;
    pub const CODE_PAGE_SIZE: u64 = 1 << 23;
    pub const WEIGHT_STRUCT: u64 = 1 << 24;
}

/// Bits of [`Attr::flags`], named as the bit fields of `perf_event_attr`.
#[allow(missing_docs)]
pub mod attr_flag {
    pub const DISABLED: u64 = 1 << 0;
    pub const INHERIT: u64 = 1 << 1;
    pub const EXCLUDE_USER: u64 = 1 << 4;
    pub const EXCLUDE_KERNEL: u64 = 1 << 5;
    pub const EXCLUDE_HV: u64 = 1 << 6;
    pub const MMAP: u64 = 1 << 8;
    pub const COMM: u64 = 1 << 9;
    pub const ENABLE_ON_EXEC: u64 = 1 << 12;
    pub const TASK: u64 = 1 << 13;
    pub const SAMPLE_ID_ALL: u64 = 1 << 18;
    pub const EXCLUDE_GUEST: u64 = 1 << 20;
    pub const EXCLUDE_CALLCHAIN_KERNEL: u64 = 1 << 21;
    pub const EXCLUDE_CALLCHAIN_USER: u64 = 1 << 22;
    pub const MMAP2: u64 = 1 << 23;
    pub const COMM_EXEC: u64 = 1 << 24;
    pub const USE_CLOCKID: u64 = 1 << 25;
    pub const CONTEXT_SWITCH: u64 = 1 << 26;
    pub const BUILD_ID: u64 = 1 << 34;
}

/// One event's `perf_event_attr`, with the ids that tie records to it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attr {
    /// The PMU's type number.
    pub pmu: u32,
    /// The PMU's settings.
    pub config: u64,
    /// More of them.
    pub config2: u64,
    /// The sampling period, or frequency.
    pub period: u64,
    /// Which [`sample_field`]s its records hold.
    pub sample_type: u64,
    /// The layout of counter values in samples.
    pub read_format: u64,
    /// The [`attr_flag`]s.
    pub flags: u64,
    /// Which branches its branch stacks hold.
    pub branch_sample_type: u64,
    /// The user registers in each sample.
    pub sample_regs_user: u64,
    /// The interrupted registers in each sample.
    pub sample_regs_intr: u64,
    /// Its clock, with [`attr_flag::USE_CLOCKID`].
    pub clock: u32,
    /// How many bytes of trace wake the recorder.
    pub aux_watermark: u32,
    /// Bit 0: start paused. Bits 1 and 2: pause or resume the group's trace on overflow.
    pub aux_action: u32,
    /// The ids of its descriptors.
    pub ids: Vec<u64>,
}

impl Attr {
    pub(crate) const SIZE: usize = 128;

    /// Attributes grew over the years; fields that an old file lacks are zero.
    pub(super) fn parse(attr: &[u8], ids: &[u8]) -> Option<Self> {
        let word = |offset: usize| attr.get(offset..).and_then(|rest| Fields(rest).u64());
        Some(Self {
            pmu: Fields(attr).u32()?,
            config: word(8)?,
            config2: word(64).unwrap_or(0),
            period: word(16)?,
            sample_type: word(24)?,
            read_format: word(32)?,
            flags: word(40)?,
            branch_sample_type: word(72).unwrap_or(0),
            sample_regs_user: word(80).unwrap_or(0),
            sample_regs_intr: word(96).unwrap_or(0),
            clock: (word(88).unwrap_or(0) >> 32) as u32,
            aux_watermark: word(104).unwrap_or(0) as u32,
            aux_action: (word(112).unwrap_or(0) >> 32) as u32,
            ids: ids.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect(),
        })
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.u32(self.pmu).u32(Self::SIZE as u32);
        out.words(&[self.config, self.period, self.sample_type, self.read_format, self.flags]);
        out.words(&[0, 0, self.config2, self.branch_sample_type, self.sample_regs_user]);
        out.u32(0).u32(self.clock).u64(self.sample_regs_intr);
        out.u64(self.aux_watermark.into()).u32(0).u32(self.aux_action).u64(0);
    }

    /// The fields in the trailer of records that are not samples.
    pub(super) fn trailer_fields(&self) -> u64 {
        use sample_field::*;
        if self.flags & attr_flag::SAMPLE_ID_ALL == 0 {
            return 0;
        }
        self.sample_type & (TID | TIME | ID | STREAM_ID | CPU | IDENTIFIER)
    }
}
