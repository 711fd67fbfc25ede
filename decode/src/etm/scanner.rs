//! Finds packet boundaries in a stream, and completes addresses from the ones before them.

use memchr::memmem;

use super::parser::{self, SYNC};
use super::{Address, AddressForm, Config, Context, Packet};
use crate::flow::Input;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Scanner {
    pub config: Config,
    synced: bool,
    is_64_bit: bool,
    /// The last three addresses, newest first, with bit 0 set for T32.
    history: [u64; 3],
}

pub(super) fn find_sync(bytes: &[u8]) -> Option<usize> {
    memmem::find(bytes, SYNC)
}

impl Scanner {
    pub fn new(config: Config) -> Self {
        Self { config, synced: false, is_64_bit: false, history: [0; 3] }
    }

    pub fn is_synced(&self) -> bool {
        self.synced
    }

    /// The next packet and its length, or `None` if that needs more bytes.
    #[inline]
    pub fn next(&mut self, input: Input<'_>) -> Option<(Packet, usize)> {
        let Input { bytes, is_last } = input;
        if !self.synced {
            match find_sync(bytes) {
                Some(0) => self.synced = true,
                Some(sync) => return Some((Packet::Unsynced, sync)),
                None => {
                    let length = if is_last {
                        bytes.len()
                    } else {
                        bytes.len().saturating_sub(SYNC.len() - 1)
                    };
                    return (length > 0).then_some((Packet::Unsynced, length));
                }
            }
        }
        match parser::packet(bytes, &self.config) {
            Ok((rest, mut packet)) => {
                self.complete(&mut packet);
                Some((packet, bytes.len() - rest.len()))
            }
            Err(nom::Err::Incomplete(_)) => is_last.then_some((Packet::Cut, bytes.len())),
            Err(_) => self.recover(input),
        }
    }

    /// A damaged packet can swallow the start of an A-Sync. The Trace Info after the rest of it is
    /// still a good place to resume.
    fn recover(&mut self, Input { bytes, is_last }: Input<'_>) -> Option<(Packet, usize)> {
        let zeros = bytes.iter().take(SYNC.len()).take_while(|&&byte| byte == 0).count();
        if zeros == SYNC.len() {
            // Padding, if nothing but zeros comes before the end or the next A-Sync.
            self.synced = false;
            return Some((Packet::Unsynced, 1));
        }
        if zeros > 0 && bytes.len() < zeros + 2 && !is_last {
            return None;
        }
        self.synced = zeros > 0 && bytes[zeros..].starts_with(&[0x80, 0x01]);
        Some((Packet::Damaged, if self.synced { zeros + 1 } else { 1 }))
    }

    fn complete(&mut self, packet: &mut Packet) {
        match packet {
            Packet::TraceInfo { .. } => self.history = [0; 3],
            Packet::Context(context) => self.note(context),
            Packet::Address { address, context } => {
                self.note(context);
                self.resolve(address);
            }
            Packet::SourceAddress(address) | Packet::Q { address: Some(address), .. } => {
                self.resolve(address)
            }
            Packet::Reset | Packet::TransactionFailure => self.remember(0),
            _ => {}
        }
    }

    fn note(&mut self, context: &Option<Context>) {
        self.is_64_bit = context.map_or(self.is_64_bit, |context| context.is_64_bit);
    }

    fn resolve(&mut self, address: &mut Address) {
        let entry = match address.form {
            AddressForm::Match(age) => self.history[usize::from(age)],
            AddressForm::Bits(width) => {
                let is_whole = width == 64 || width == 32 && !self.is_64_bit;
                let kept = if is_whole { 0 } else { self.history[0] >> width << width };
                kept | address.value | u64::from(address.thumb)
            }
        };
        (address.value, address.thumb) = (entry & !1, entry & 1 != 0);
        self.remember(entry);
    }

    fn remember(&mut self, entry: u64) {
        self.history = [entry, self.history[0], self.history[1]];
    }
}
