//! Dense numbers for values, at five bytes each beyond the values themselves.

use std::hash::{BuildHasher, Hash};

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

pub(super) struct Interner<T> {
    values: Vec<T>,
    ids: HashTable<u32>,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self { values: Vec::new(), ids: HashTable::new() }
    }
}

impl<T: Clone + Eq + Hash> Interner<T> {
    #[inline]
    pub fn id(&mut self, value: &T) -> u32 {
        let hash = FxBuildHasher.hash_one(value);
        match self.ids.find(hash, |&id| self.values[id as usize] == *value) {
            Some(&id) => id,
            None => self.add(hash, value),
        }
    }

    fn add(&mut self, hash: u64, value: &T) -> u32 {
        let id = self.values.len() as u32;
        if self.ids.len() == self.ids.capacity() {
            // Rehashing in the order of the values reads them in sequence.
            self.ids = HashTable::with_capacity(4 * self.values.len());
            for (id, value) in (0..).zip(&self.values) {
                self.ids.insert_unique(FxBuildHasher.hash_one(value), id, |_| {
                    unreachable!("there is room")
                });
            }
        }
        self.values.push(value.clone());
        self.ids.insert_unique(hash, id, |&id| FxBuildHasher.hash_one(&self.values[id as usize]));
        id
    }

    pub fn get(&self, id: u32) -> &T {
        &self.values[id as usize]
    }

    pub fn values(&self) -> &[T] {
        &self.values
    }

    pub fn clear(&mut self) {
        self.values.clear();
        self.ids.clear();
    }
}
