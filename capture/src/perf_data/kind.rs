use std::fmt;

/// The type number in a record's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordKind(pub u32);

macro_rules! kinds {
    ($($name:ident = $number:literal,)*) => {
        impl RecordKind {
            $(
                #[doc = concat!("Record type ", $number, ".")]
                pub const $name: Self = Self($number);
            )*
        }

        impl fmt::Display for RecordKind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($number => f.write_str(stringify!($name)),)*
                    other => write!(f, "TYPE_{other}"),
                }
            }
        }
    };
}

kinds! {
    MMAP = 1, LOST = 2, COMM = 3, EXIT = 4, THROTTLE = 5, UNTHROTTLE = 6, FORK = 7, READ = 8,
    SAMPLE = 9, MMAP2 = 10, AUX = 11, ITRACE_START = 12, LOST_SAMPLES = 13, SWITCH = 14,
    SWITCH_CPU_WIDE = 15, NAMESPACES = 16, KSYMBOL = 17, BPF_EVENT = 18, CGROUP = 19,
    TEXT_POKE = 20, AUX_OUTPUT_HW_ID = 21,
    ATTR = 64, EVENT_TYPE = 65, TRACING_DATA = 66, BUILD_ID = 67, FINISHED_ROUND = 68,
    ID_INDEX = 69, AUXTRACE_INFO = 70, AUXTRACE = 71, AUXTRACE_ERROR = 72, THREAD_MAP = 73,
    CPU_MAP = 74, STAT_CONFIG = 75, STAT = 76, STAT_ROUND = 77, EVENT_UPDATE = 78, TIME_CONV = 79,
    FEATURE = 80, COMPRESSED = 81, FINISHED_INIT = 82, COMPRESSED2 = 83,
    SIMPLEPERF_KERNEL_SYMBOL = 32769, SIMPLEPERF_DSO = 32770, SIMPLEPERF_SYMBOL = 32771,
    SIMPLEPERF_SPLIT = 32772, SIMPLEPERF_SPLIT_END = 32773, SIMPLEPERF_EVENT_ID = 32774,
}

impl RecordKind {
    pub(super) fn header(self, misc: u16, size: u16) -> [u8; 8] {
        (u64::from(self.0) | u64::from(misc) << 32 | u64::from(size) << 48).to_le_bytes()
    }

    /// Kernel records other than samples end in a [`SampleId`](super::SampleId).
    pub(super) fn has_sample_id(self) -> bool {
        self.0 < Self::ATTR.0 && self != Self::SAMPLE
    }

    /// simpleperf's own records keep the upper half of their size in the `misc` field.
    pub(super) fn has_wide_size(self) -> bool {
        self.0 > 32768
    }
}
