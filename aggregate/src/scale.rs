//! Keeps counts within LLVM's 32-bit branch weights.
//!
//! Profiles hold 64 bits, but LLVM saturates each edge separately and says nothing: past 2^32, every
//! hot branch looks evenly split.

/// A divisor for all the counts of one profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scale(u64);

impl Scale {
    /// Leaves counts exact.
    pub const NONE: Self = Self(1);

    /// A quarter of the limit, since LLVM adds counts up as it merges blocks and inlined copies.
    pub const LARGEST: u64 = 1 << 30;

    /// The least divisor that brings `peak` down to [`LARGEST`](Self::LARGEST).
    pub fn for_peak(peak: u64) -> Self {
        Self(peak.div_ceil(Self::LARGEST).max(1))
    }

    /// What counts are divided by.
    pub fn divisor(self) -> u64 {
        self.0
    }

    /// Rounds to the nearest, but never to 0, which would say that the code did not run.
    pub fn apply(self, count: u64) -> u64 {
        if self == Self::NONE {
            return count;
        }
        (count / self.0 + u64::from(count % self.0 > self.0 / 2)).max(count.min(1))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn scaled_counts_fit_and_keep_their_order(a in any::<u64>(), b in any::<u64>(), shifts in (0..64_u32, 0..64_u32)) {
            let (a, b) = (a >> shifts.0, b >> shifts.1);
            let (low, peak) = (a.min(b), a.max(b));
            let scale = Scale::for_peak(peak);
            prop_assert!(scale.apply(low) <= scale.apply(peak));
            prop_assert!(scale.apply(peak) <= Scale::LARGEST);
            prop_assert!(scale.apply(peak) >= peak.min(Scale::LARGEST / 2));
            prop_assert_eq!(scale.apply(low) == 0, low == 0);
        }
    }
}
