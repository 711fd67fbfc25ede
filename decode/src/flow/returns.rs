//! The return addresses that a trace unit remembers so that it need not send them.

use super::interner::Interner;

/// How many entries a cached window may pop, and push.
pub(super) const WINDOW_DEPTH: usize = 4;
/// Hardware keeps at most 64 entries, so dropping those older than this changes no result.
const KEPT: usize = 32 << 10;
/// The entry under all that is known. Popping it leaves it in place.
const UNKNOWN: u32 = 1;

/// Numbers return addresses, so that a window compares four of them at once. Addresses in the
/// first few regions seen are numbered by arithmetic, which needs no large table.
#[derive(Default)]
pub(super) struct ReturnSites {
    regions: Vec<u64>,
    others: Interner<u64>,
}

const REGION_BITS: u32 = 25;
const REGIONS: usize = 31;
/// The numbers below this are 0, which is never used, [`UNKNOWN`] and the other addresses.
const FIRST_IN_REGION: u32 = 1 << 30;

impl ReturnSites {
    fn id(&mut self, address: u64) -> u32 {
        let region = address >> REGION_BITS;
        let index =
            self.regions.iter().position(|&known| known == region).unwrap_or(self.regions.len());
        if index == REGIONS {
            return self.others.id(&address) + UNKNOWN + 1;
        }
        self.regions.extend((index == self.regions.len()).then_some(region));
        FIRST_IN_REGION + ((index as u32) << REGION_BITS) + address as u32 % (1 << REGION_BITS)
    }

    fn address(&self, id: u32) -> Option<u64> {
        match id.checked_sub(FIRST_IN_REGION).map(u64::from) {
            Some(id) => Some(
                self.regions[(id >> REGION_BITS) as usize] << REGION_BITS
                    | (id % (1 << REGION_BITS)),
            ),
            None => id.checked_sub(UNKNOWN + 1).map(|index| *self.others.get(index)),
        }
    }
}

#[derive(Clone)]
pub(super) struct ReturnStack {
    /// Zeros, the entries, and room for a window's pushes.
    slots: Vec<u32>,
    top: usize,
    /// The lowest `top` since the journal was last started.
    floor: usize,
    /// The older entries that were popped since then, newest first.
    popped: Vec<u32>,
}

impl ReturnStack {
    pub fn new(addresses: &[u64], sites: &mut ReturnSites) -> Self {
        let top = WINDOW_DEPTH;
        let mut stack = Self { slots: vec![0; 16 * top], top, floor: top, popped: Vec::new() };
        stack.push_id(UNKNOWN);
        addresses.iter().for_each(|&address| stack.push(address, sites));
        stack
    }

    /// The known entries, oldest first.
    pub fn addresses(&self, sites: &ReturnSites) -> Vec<u64> {
        self.slots[self.first_known()..self.top]
            .iter()
            .filter_map(|&id| sites.address(id))
            .collect()
    }

    fn first_known(&self) -> usize {
        self.slots[..self.top].iter().rposition(|&id| id == UNKNOWN).map_or(0, |index| index + 1)
    }

    pub fn push(&mut self, address: u64, sites: &mut ReturnSites) {
        self.push_id(sites.id(address));
    }

    pub fn pop(&mut self, sites: &ReturnSites) -> Option<u64> {
        self.top -= 1;
        let id = self.slots[self.top];
        if self.top < self.floor {
            self.floor = self.top;
            self.popped.push(id);
        }
        sites.address(id).or_else(|| {
            self.forget();
            None
        })
    }

    /// Empties the stack. As a push, this can be cached like any other change.
    pub fn forget(&mut self) {
        self.push_id(UNKNOWN);
    }

    fn push_id(&mut self, id: u32) {
        if self.top + WINDOW_DEPTH >= self.slots.len() {
            self.slots.resize(2 * self.slots.len(), 0);
        }
        self.slots[self.top] = id;
        self.top += 1;
    }

    /// Starts to note changes, first dropping what can never be popped if the stack has grown.
    pub fn start_journal(&mut self) {
        if self.top > 2 * KEPT || self.top + 2 * WINDOW_DEPTH >= self.slots.len() {
            let first = self.first_known().max(self.top.saturating_sub(KEPT));
            self.slots.copy_within(first..self.top, WINDOW_DEPTH + 1);
            self.top -= first - (WINDOW_DEPTH + 1);
            self.slots.resize(self.slots.len().max(2 * self.top), 0);
        }
        self.floor = self.top;
        self.popped.clear();
    }

    /// The net change since the journal was started: entries popped, newest first, and pushed.
    pub fn journal(&self) -> (&[u32], &[u32]) {
        (&self.popped, &self.slots[self.floor..self.top])
    }

    /// The entry `depth` below the top.
    pub fn peek(&self, depth: usize) -> u32 {
        self.slots[self.top.saturating_sub(depth + 1)]
    }

    pub fn replace_top(&mut self, pops: usize, pushes: &[u32]) {
        self.top -= pops;
        pushes.iter().for_each(|&id| self.push_id(id));
    }

    /// Applies a window's change, if the stack ends in the entries that the window popped.
    #[inline(always)]
    pub fn apply(&mut self, change: &StackChange, pops: usize, pushes: usize) -> bool {
        const MASKS: [u128; 8] = [0, !0 << 96, !0 << 64, !0 << 32, !0, !0, !0, !0];
        let around_top = self.slots.get_mut(self.top.wrapping_sub(WINDOW_DEPTH)..);
        let Some(around_top) = around_top.and_then(|s| s.first_chunk_mut::<{ 3 * WINDOW_DEPTH }>())
        else {
            return false;
        };
        let pops = pops.min(WINDOW_DEPTH);
        let as_number = |ids: &[u32]| ids.iter().rfold(0, |all, &id| all << 32 | u128::from(id));
        if as_number(&around_top[..WINDOW_DEPTH]) & MASKS[pops] != as_number(&change.popped) {
            return false;
        }
        around_top[WINDOW_DEPTH - pops..][..WINDOW_DEPTH].copy_from_slice(&change.pushed);
        self.top = self.top - pops + pushes;
        true
    }
}

/// What a window does to the stack, in stack order. `popped` is padded in front, `pushed` behind.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct StackChange {
    pub popped: [u32; WINDOW_DEPTH],
    pub pushed: [u32; WINDOW_DEPTH],
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(50))]

        #[test]
        fn a_stack_gives_back_its_addresses(addresses in prop::collection::vec(any::<u64>(), 0..200)) {
            let mut sites = ReturnSites::default();
            prop_assert_eq!(ReturnStack::new(&addresses, &mut sites).addresses(&sites), addresses);
        }
    }
}
