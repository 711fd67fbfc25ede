//! Little-endian fields, read from the front of a slice and appended to a vector.

use nom::number::complete::{le_u16, le_u32, le_u64};

/// Reads fields in order. Every method gives `None` once the bytes run out.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    fn next<T>(&mut self, parser: impl Fn(&'a [u8]) -> nom::IResult<&'a [u8], T, ()>) -> Option<T> {
        let (rest, value) = parser(self.0).ok()?;
        self.0 = rest;
        Some(value)
    }

    pub fn u16(&mut self) -> Option<u16> {
        self.next(le_u16)
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.next(le_u32)
    }

    pub fn u64(&mut self) -> Option<u64> {
        self.next(le_u64)
    }

    /// A process, thread or CPU number, where -1 means none.
    pub fn id(&mut self) -> Option<Option<u32>> {
        self.u32().map(|id| (id != u32::MAX).then_some(id))
    }

    pub fn bytes(&mut self, length: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(length).ok()?)
    }

    pub fn words(&mut self, count: u64) -> Option<&'a [u8]> {
        self.bytes(count.checked_mul(8)?)
    }

    /// The rest, up to its first NUL.
    pub fn text(self) -> &'a [u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    /// A feature section's string: a length, then text padded with NULs.
    pub fn counted_text(&mut self) -> Option<&'a [u8]> {
        let length = self.u32()?;
        Some(Fields(self.bytes(length.into())?).text())
    }
}

/// The counterpart of [`Fields`].
pub(super) trait Put {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self;

    fn u16(&mut self, value: u16) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn u32(&mut self, value: u32) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn u64(&mut self, value: u64) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn id(&mut self, id: Option<u32>) -> &mut Self {
        self.u32(id.unwrap_or(u32::MAX))
    }

    fn words(&mut self, words: &[u64]) -> &mut Self {
        words.iter().fold(self, |out, &word| out.u64(word))
    }

    fn text(&mut self, text: &[u8]) -> &mut Self {
        self.bytes(text).bytes(&[0; 8][text.len() % 8..])
    }

    fn counted_text(&mut self, text: &[u8]) -> &mut Self {
        self.u32((text.len() + 1).next_multiple_of(8) as u32).text(text)
    }
}

impl Put for Vec<u8> {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.extend_from_slice(bytes);
        self
    }
}
