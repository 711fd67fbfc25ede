//! CoreSight formatter frames: 16 bytes that interleave the trace of several sources.

pub(crate) const FRAME: usize = 16;

/// What the kernel writes over the first frame after a buffer has wrapped.
const BARRIER: u128 = 0x7fff_ffff_7fff_ffff_7fff_ffff_7fff_ffff;
/// Bit 0 of each even byte, which marks the byte as a new ID.
const ID_MARKS: u128 = 0x0001_0001_0001_0001_0001_0001_0001_0001;

/// Each bit of a frame's last byte, moved to bit 0 of the even byte that it belongs to.
static SPREAD_FLAGS: [u128; 256] = {
    let mut table = [0; 256];
    let mut flags: usize = 1;
    while flags < 256 {
        table[flags] = table[flags >> 1] << 16 | flags as u128 & 1;
        flags += 1;
    }
    table
};

/// Receives the contents of frames.
pub(crate) trait Receiver {
    /// Bytes of the source with `id`, or of an unknown one before the first ID.
    fn data(&mut self, id: Option<u8>, bytes: &[u8]);
    /// The trace before this point is unrelated to the trace after it.
    fn barrier(&mut self);
}

/// The ID in force after `frames`, if they change it.
pub(crate) fn last_id(frames: &[u8]) -> Option<Option<u8>> {
    let mut frames = frames.as_chunks().0.iter().map(|&frame| u128::from_le_bytes(frame));
    let frame = frames.rfind(|frame| frame & ID_MARKS != 0)?;
    Some((frame != BARRIER).then_some((frame >> (frame & ID_MARKS).ilog2()) as u8 >> 1))
}

/// Splits whole frames by source, starting under `id`.
pub(crate) fn deframe(frames: &[u8], mut id: Option<u8>, receiver: &mut impl Receiver) {
    const BATCH: usize = 128;
    let mut data = [0; BATCH * FRAME + FRAME];
    for batch in frames.as_chunks::<FRAME>().0.chunks(BATCH) {
        let mut filled = 0;
        for bytes in batch {
            let frame = u128::from_le_bytes(*bytes);
            let restored = frame | SPREAD_FLAGS[usize::from(bytes[15])];
            let marks = frame & ID_MARKS;
            let out = &mut data[filled % (BATCH * FRAME)..][..FRAME];
            if marks == 0 {
                out.copy_from_slice(&restored.to_le_bytes());
                filled += 15;
                continue;
            }
            // Formatters repeat the current ID every few frames, which only removes one byte.
            let before_id = (marks & marks.wrapping_neg()) - 1;
            if marks & (before_id + 1) == marks
                && id == Some(bytes[marks.trailing_zeros() as usize / 8 % FRAME] >> 1)
            {
                out.copy_from_slice(
                    &(restored & before_id | restored >> 8 & !before_id).to_le_bytes(),
                );
                filled += 14;
                continue;
            }
            receiver.data(id, &data[..std::mem::take(&mut filled)]);
            if frame == BARRIER {
                receiver.barrier();
                id = None;
            } else {
                id = split_frame(bytes, &restored.to_le_bytes(), id, receiver);
            }
        }
        receiver.data(id, &data[..filled]);
    }
}

/// The general case. Gives the ID in force after the frame.
fn split_frame(
    frame: &[u8; FRAME],
    restored: &[u8; FRAME],
    mut id: Option<u8>,
    receiver: &mut impl Receiver,
) -> Option<u8> {
    let mut start = 0;
    for index in (0..FRAME).step_by(2).filter(|&index| frame[index] & 1 != 0) {
        receiver.data(id, &restored[start..index]);
        start = index + 1;
        // The flag of an ID says that the next byte still belongs to the old source.
        if frame[15] >> (index / 2) & 1 != 0 && start < 15 {
            receiver.data(id, &restored[start..=start]);
            start += 1;
        }
        id = Some(frame[index] >> 1);
    }
    receiver.data(id, &restored[start..15]);
    id
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    impl Receiver for Vec<(Option<u8>, u8)> {
        fn data(&mut self, id: Option<u8>, bytes: &[u8]) {
            self.extend(bytes.iter().map(|&byte| (id, byte)));
        }

        fn barrier(&mut self) {}
    }

    /// The format as the architecture defines it, a byte at a time.
    fn byte_by_byte(frames: &[[u8; FRAME]]) -> (Vec<(Option<u8>, u8)>, Option<u8>) {
        let (mut out, mut id) = (Vec::new(), None);
        for frame in frames {
            for pair in 0..8 {
                let (even, flag, old_id) = (frame[2 * pair], frame[15] >> pair & 1, id);
                if even & 1 == 0 {
                    out.push((id, even | flag));
                } else {
                    id = Some(even >> 1);
                }
                if pair < 7 {
                    out.push((if flag == 1 { old_id } else { id }, frame[2 * pair + 1]));
                }
            }
        }
        (out, id)
    }

    fn frame() -> impl Strategy<Value = [u8; FRAME]> {
        (any::<[u8; FRAME]>(), prop::collection::vec((0usize..8, 0u8..2), 0..3)).prop_map(
            |(mut frame, ids)| {
                (0..8).for_each(|pair| frame[2 * pair] &= !1);
                ids.into_iter().for_each(|(pair, id)| frame[2 * pair] = 0x21 + 2 * id);
                frame
            },
        )
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn the_fast_paths_agree_with_the_definition(frames in prop::collection::vec(frame(), 0..300)) {
            let (expected, id) = byte_by_byte(&frames);
            let mut found = Vec::new();
            deframe(frames.as_flattened(), None, &mut found);
            prop_assert_eq!(found, expected);
            prop_assert_eq!(last_id(frames.as_flattened()).flatten(), id);
        }
    }
}
