//! Finds packet boundaries in a stream, and completes addresses from the one before.

use memchr::memmem;

use super::Packet;
use super::parser::{self, PSB};
use crate::flow::Input;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Scanner {
    /// The last address, without the low 16 bits that every packet replaces.
    last_ip: u64,
    synced: bool,
    /// The size of the items in the open PEBS block, or 0.
    item_size: u8,
}

/// The first PSB. A payload can end in the same pattern, so it is the last 16 bytes of a run.
pub(crate) fn find_psb(bytes: &[u8]) -> Option<usize> {
    let run = memmem::find(bytes, PSB)?;
    Some(run + 2 * bytes[run + PSB.len()..].chunks(2).take_while(|pair| *pair == &PSB[..2]).count())
}

impl Scanner {
    pub fn is_synced(&self) -> bool {
        self.synced
    }

    pub fn is_in_block(&self) -> bool {
        self.item_size > 0
    }

    /// Gives up on the packets before the next PSB.
    pub fn unsync(&mut self) {
        *self = Self::default();
    }

    /// The next packet and its length, or `None` if that needs more bytes.
    #[inline]
    pub fn next(&mut self, Input { bytes, is_last }: Input<'_>) -> Option<(Packet, usize)> {
        if !self.synced {
            // The run of a PSB that ends the bytes may go on in the next ones.
            let searched =
                if is_last { bytes.len() } else { bytes.len().saturating_sub(PSB.len() + 1) };
            match find_psb(bytes).unwrap_or(searched).min(searched) {
                0 if searched == 0 => return None,
                0 => self.synced = true,
                skipped => return Some((Packet::Unsynced, skipped)),
            }
        }
        match parser::packet(bytes, self.item_size) {
            Ok((rest, mut packet)) => {
                self.complete(&mut packet);
                Some((packet, bytes.len() - rest.len()))
            }
            Err(nom::Err::Incomplete(_)) => is_last.then_some((Packet::Cut, bytes.len())),
            Err(_) => {
                self.unsync();
                Some((Packet::Damaged, 1))
            }
        }
    }

    fn complete(&mut self, packet: &mut Packet) {
        use Packet::*;
        match packet {
            Tip(ip) | TipPge(ip) | TipPgd(ip) | Fup(ip) if ip.width > 0 => {
                ip.value |= self.last_ip & u64::MAX.unbounded_shl(ip.width.into());
                self.last_ip = ip.value & !0xffff;
            }
            Psb | Ovf => self.last_ip = 0,
            _ => {}
        }
        self.item_size = match *packet {
            Bbp { item_size, .. } => item_size,
            Bep { .. }
            | Tnt(_)
            | Tip(_)
            | TipPge(_)
            | TipPgd(_)
            | ModeExec { .. }
            | ModeTsx { .. } => 0,
            Psb | PsbEnd | Ovf | TraceStop | Pip { .. } | Vmcs(_) | Ptw { .. } | Mwait { .. } => 0,
            Cfe { .. } | Evd { .. } => 0,
            _ => self.item_size,
        };
    }
}
