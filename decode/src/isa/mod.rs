//! Instruction sets, as far as following a trace needs them: lengths and control flow.

mod a32;
mod a64;
mod t32;
mod x86;

/// How control got from one place to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum BranchKind {
    /// A conditional direct branch.
    Conditional,
    /// An unconditional direct branch.
    Jump,
    /// A direct call.
    Call,
    /// A jump through a register or memory.
    IndirectJump,
    /// A call through a register or memory.
    IndirectCall,
    /// A return from a call.
    Return,
    /// An interrupt, fault or system call, and x86's far jumps and calls.
    Exception,
    /// The return from one of those.
    ExceptionReturn,
    /// A sampled branch, whose instruction was not read.
    Unspecified,
}

impl BranchKind {
    /// Whether it leaves a return address.
    pub fn is_call(self) -> bool {
        matches!(self, Self::Call | Self::IndirectCall)
    }
}

impl std::fmt::Display for BranchKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Conditional => "conditional",
            Self::Jump => "jump",
            Self::Call => "call",
            Self::IndirectJump => "indirect-jump",
            Self::IndirectCall => "indirect-call",
            Self::Return => "return",
            Self::Exception => "exception",
            Self::ExceptionReturn => "exception-return",
            Self::Unspecified => "unspecified",
        })
    }
}

/// An instruction set. With `waits`, the trace unit gives WFI and WFE an atom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Isa {
    A64 { waits: bool },
    A32 { waits: bool },
    T32 { waits: bool },
    X86 { bits: u8 },
}

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    /// To the next instruction, unremarked by the trace.
    Next,
    /// To the next instruction, but the trace may remark on it: ISB, WFI, TSTART, a move to CR3.
    Waypoint,
    /// By `distance` from the instruction's own address. `exchanges` swaps A32 and T32.
    Direct { kind: BranchKind, distance: i32, conditional: bool, exchanges: bool },
    /// To an address that only the trace knows.
    Indirect { kind: BranchKind, conditional: bool },
    /// VMLAUNCH or VMRESUME.
    VmEntry,
}

impl Exit {
    fn direct(kind: BranchKind, distance: i32) -> Self {
        Self::Direct {
            kind,
            distance,
            conditional: kind == BranchKind::Conditional,
            exchanges: false,
        }
    }

    fn indirect(kind: BranchKind) -> Self {
        Self::Indirect { kind, conditional: false }
    }

    /// The same instruction under an Arm condition code or IT block.
    fn made_conditional(self) -> Self {
        match self {
            Self::Direct { kind, distance, exchanges, .. } => {
                let kind = if kind == BranchKind::Jump { BranchKind::Conditional } else { kind };
                Self::Direct { kind, distance, conditional: true, exchanges }
            }
            Self::Indirect { kind, .. } => Self::Indirect { kind, conditional: true },
            other => other,
        }
    }
}

/// Instructions that run one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Straight {
    pub length: u16,
    pub instructions: u16,
    pub last_length: u8,
    pub exit: Exit,
}

impl Isa {
    /// Reads `code` up to the first instruction that does more than go on, the last one that
    /// starts before `limit` (at most 32 KiB), or the last one that can be read. `offset` is the place of `code`
    /// in its file, which is aligned as it is in memory.
    pub fn read_straight(self, code: &[u8], offset: u64, limit: usize) -> Option<Straight> {
        let words = || code.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
        match self {
            Self::A64 { waits } => straight(words().map(|word| (4, a64::exit(word, waits))), limit),
            Self::A32 { waits } => straight(words().map(|word| (4, a32::exit(word, waits))), limit),
            Self::T32 { waits } => straight(t32::instructions(code, offset, waits), limit),
            Self::X86 { bits } => straight(x86::instructions(code, bits), limit),
        }
    }
}

fn straight(instructions: impl Iterator<Item = (u8, Exit)>, limit: usize) -> Option<Straight> {
    let mut run = Straight { length: 0, instructions: 0, last_length: 0, exit: Exit::Next };
    for (last_length, exit) in instructions {
        let length = run.length + u16::from(last_length);
        run = Straight { length, instructions: run.instructions + 1, last_length, exit };
        if exit != Exit::Next || length as usize >= limit {
            break;
        }
    }
    (run.instructions > 0).then_some(run)
}

/// `width` bits of `word`, from bit `low` up.
fn field(word: u32, low: u32, width: u32) -> u32 {
    word >> low & ((1 << width) - 1)
}

/// The low `width` bits of `value`, as a signed number.
fn signed(value: u32, width: u32) -> i32 {
    (value << (32 - width)) as i32 >> (32 - width)
}
