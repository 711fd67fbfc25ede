//! Dense numbers for values.
//!
//! On large programs every access waits for memory. A general hash map would take three to find
//! a number; this takes one for the slot and one for the value.

use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;

pub(super) struct Interner<T> {
    values: Vec<T>,
    /// Open addressing. Each slot has half of a value's hash above its number plus one, or 0.
    slots: Vec<u64>,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self { values: Vec::new(), slots: vec![0; 16] }
    }
}

/// The slots to try for a hash, without end.
#[inline(always)]
fn probes(hash: u32, slots: usize) -> impl Iterator<Item = usize> {
    (hash as usize..).map(move |index| index & (slots - 1))
}

impl<T> Interner<T> {
    /// The number of the value with this `key`, which is made if it is new.
    #[inline]
    pub fn id_by<K: Hash + Eq>(
        &mut self,
        key: &K,
        key_of: impl Fn(&T) -> &K,
        make: impl FnOnce() -> T,
    ) -> u32 {
        let hash = FxBuildHasher.hash_one(key) as u32;
        let is_it = |slot: u64| {
            (slot >> 32) as u32 == hash && key_of(&self.values[slot as u32 as usize - 1]) == key
        };
        let index = probes(hash, self.slots.len())
            .find(|&index| self.slots[index] == 0 || is_it(self.slots[index]));
        let slot = &mut self.slots[index.expect("some slots are always empty")];
        if *slot != 0 {
            return *slot as u32 - 1;
        }
        let id = self.values.len() as u32;
        *slot = u64::from(hash) << 32 | u64::from(id + 1);
        self.values.push(make());
        if 4 * self.values.len() > 3 * self.slots.len() {
            self.grow();
        }
        id
    }

    #[cold]
    fn grow(&mut self) {
        let mut slots: Vec<u64> = vec![0; 2 * self.slots.len()];
        for &slot in self.slots.iter().filter(|&&slot| slot != 0) {
            let index = probes((slot >> 32) as u32, slots.len()).find(|&index| slots[index] == 0);
            slots[index.expect("some slots are always empty")] = slot;
        }
        self.slots = slots;
    }

    #[inline]
    pub fn id(&mut self, value: &T) -> u32
    where
        T: Clone + Eq + Hash,
    {
        self.id_by(value, |value| value, || value.clone())
    }

    pub fn get(&self, id: u32) -> &T {
        &self.values[id as usize]
    }

    pub fn get_mut(&mut self, id: u32) -> &mut T {
        &mut self.values[id as usize]
    }

    pub fn values(&self) -> &[T] {
        &self.values
    }

    pub fn clear(&mut self) {
        self.values.clear();
        self.slots.fill(0);
    }
}
