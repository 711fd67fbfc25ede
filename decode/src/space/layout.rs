//! One process's mappings, over its whole life.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::{Range, RangeInclusive};

use super::{Change, Mapping, Moment};

/// The addresses and epochs for which a mapping held.
#[derive(Clone, Hash)]
pub(super) struct Piece {
    addresses: Range<u64>,
    pub epochs: Range<u32>,
    pub mapping: Mapping,
}

impl Piece {
    fn new(mapping: Mapping, epoch: u32) -> Self {
        Self { addresses: mapping.start..mapping.end, epochs: epoch..u32::MAX, mapping }
    }
}

#[derive(Default)]
pub(super) struct Layout {
    /// Sorted by first address.
    pieces: Vec<Piece>,
    /// The highest end among the pieces up to each index, which bounds a search.
    reach: Vec<u64>,
    /// The moment of the change that began each epoch after the first.
    epoch_starts: Vec<Moment>,
    /// A hash of the pieces.
    pub digest: u64,
}

impl Layout {
    pub fn new(inherited: Vec<Mapping>, changes: &[(Moment, Change)]) -> Self {
        let mut layout = Self::default();
        let mut live = BTreeMap::new();
        for mapping in inherited {
            uncover(&mut live, &mapping);
            live.insert(mapping.start, Piece::new(mapping, 0));
        }
        for &(moment, change) in changes {
            let (covered, mapping) = match change {
                Change::Exec => (std::mem::take(&mut live).into_values().collect(), None),
                Change::Map(mapping) => (uncover(&mut live, &mapping), Some(mapping)),
            };
            if !covered
                .iter()
                .all(|piece| mapping.is_some_and(|new| new.agrees_with(&piece.mapping)))
            {
                layout.epoch_starts.push(moment);
            }
            let epoch = layout.epoch_starts.len() as u32;
            let retired = covered.into_iter().map(|p| Piece { epochs: p.epochs.start..epoch, ..p });
            layout.pieces.extend(retired.filter(|piece| !piece.epochs.is_empty()));
            live.extend(mapping.map(|mapping| (mapping.start, Piece::new(mapping, epoch))));
        }
        layout.pieces.extend(live.into_values());
        layout.pieces.sort_by_key(|piece| piece.addresses.start);
        let ends = layout.pieces.iter().scan(0, |reach, piece| {
            *reach = piece.addresses.end.max(*reach);
            Some(*reach)
        });
        layout.reach = ends.collect();
        layout.digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(&layout.pieces);
        layout
    }

    pub fn epoch_at(&self, moment: Moment) -> u32 {
        self.epoch_starts.partition_point(|&start| start < moment) as u32
    }

    pub fn pieces_at(
        &self,
        address: u64,
        epochs: RangeInclusive<u32>,
    ) -> impl Iterator<Item = &Piece> {
        let above = self.pieces.partition_point(|piece| piece.addresses.start <= address);
        let near = (0..above).rev().take_while(move |&index| self.reach[index] > address);
        near.map(|index| &self.pieces[index]).filter(move |piece| {
            address < piece.addresses.end
                && piece.epochs.start <= *epochs.end()
                && piece.epochs.end > *epochs.start()
        })
    }
}

/// Cuts the addresses of `mapping` out of the live pieces, and returns the parts that lay there.
fn uncover(live: &mut BTreeMap<u64, Piece>, mapping: &Mapping) -> Vec<Piece> {
    let below_end = live.range(..mapping.end).rev().map(|(_, piece)| piece);
    let overlapped = below_end.take_while(|piece| piece.addresses.end > mapping.start);
    let mut covered: Vec<Piece> = overlapped.cloned().collect();
    for piece in &mut covered {
        let Range { start, end } = piece.addresses;
        live.remove(&start);
        for addresses in [start..mapping.start, mapping.end..end] {
            if !addresses.is_empty() {
                live.insert(addresses.start, Piece { addresses, ..piece.clone() });
            }
        }
        piece.addresses = start.max(mapping.start)..end.min(mapping.end);
    }
    covered
}
