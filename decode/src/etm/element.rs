//! What packets say about the flow, one event at a time.

use super::{Address, Context, Packet};
use crate::RunAddress;

/// An address with its instruction set: bit 0 is set for T32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Target(pub u64);

impl Target {
    pub fn new(address: RunAddress, thumb: bool) -> Self {
        Self(address.0 | u64::from(thumb))
    }

    pub fn address(self) -> RunAddress {
        RunAddress(self.0 & !1)
    }

    pub fn is_thumb(self) -> bool {
        self.0 & 1 != 0
    }
}

impl From<Address> for Target {
    fn from(address: Address) -> Self {
        Self::new(RunAddress(address.value), address.thumb)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Element {
    Atom(bool),
    Address(Target),
    Context(Context),
    /// Completed by the next address.
    Exception {
        at_target: bool,
    },
    /// Completed by the next address.
    Q {
        count: Option<u32>,
    },
    SourceAddress(Target),
    /// A reset or a failed transaction: execution goes on at an address still to come.
    Restart,
    TraceOn,
    TraceInfo,
    /// Takes part in speculation without moving the flow.
    Placeholder,
}

impl Element {
    /// Whether commits and cancels count it; Arm calls these P0 elements.
    pub fn is_counted(&self) -> bool {
        !matches!(self, Self::Address(_) | Self::Context(_) | Self::TraceOn | Self::TraceInfo)
    }
}

/// Gives the elements of `packet` to `emit`, oldest first.
#[inline]
pub(super) fn elements(packet: Packet, start_commits: bool, mut emit: impl FnMut(Element)) {
    match packet {
        Packet::Atoms { atoms, .. } | Packet::Cancel { atoms, .. } | Packet::Mispredict(atoms) => {
            atoms.iter().map(Element::Atom).for_each(emit);
        }
        Packet::Address { address, context } => {
            context.map(Element::Context).into_iter().for_each(&mut emit);
            emit(Element::Address(address.into()));
        }
        Packet::Q { count, address } => {
            emit(Element::Q { count });
            address.map(|address| Element::Address(address.into())).into_iter().for_each(emit);
        }
        Packet::Context(Some(context)) => emit(Element::Context(context)),
        Packet::Exception { at_target, .. } => emit(Element::Exception { at_target }),
        Packet::SourceAddress(address) => emit(Element::SourceAddress(address.into())),
        Packet::Reset | Packet::TransactionFailure => emit(Element::Restart),
        Packet::TransactionStart if start_commits => emit(Element::Placeholder),
        Packet::FunctionReturn => emit(Element::Placeholder),
        Packet::TraceOn => emit(Element::TraceOn),
        Packet::TraceInfo { .. } => emit(Element::TraceInfo),
        _ => {}
    }
}
