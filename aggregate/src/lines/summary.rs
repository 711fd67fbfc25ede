//! The distribution of a profile's counts, from which compilers take their hot and cold thresholds.

use super::LineProfile;

const PARTS_PER_MILLION: [u32; 16] = [
    10_000, 100_000, 200_000, 300_000, 400_000, 500_000, 600_000, 700_000, 800_000, 900_000,
    950_000, 990_000, 999_000, 999_900, 999_990, 999_999,
];

pub(crate) struct Summary {
    /// In the order of both formats: the sum of the lines' counts, the largest of them, the most
    /// entries of a function, and the numbers of lines, functions and cutoffs.
    pub figures: [u64; 6],
    pub cutoffs: [Cutoff; 16],
}

/// The hottest lines that together reach a share of the sum.
pub(crate) struct Cutoff {
    pub parts_per_million: u32,
    pub least_count: u64,
    pub lines: u64,
}

impl Summary {
    pub fn of(profile: &LineProfile) -> Self {
        let mut counts = Vec::new();
        profile.visit(|body| counts.extend(body.lines.values().map(|line| line.count)));
        counts.sort_unstable_by(|a, b| b.cmp(a));
        let total = counts.iter().copied().fold(0, u64::saturating_add);
        let mut groups = counts.chunk_by(|a, b| a == b);
        let (mut sum, mut least_count, mut lines) = (0, 0, 0);
        let cutoffs = PARTS_PER_MILLION.map(|parts_per_million| {
            while sum < u128::from(total) * u128::from(parts_per_million) / 1_000_000
                && let Some(group) = groups.next()
            {
                sum += u128::from(group[0]) * group.len() as u128;
                (least_count, lines) = (group[0], lines + group.len() as u64);
            }
            Cutoff { parts_per_million, least_count, lines }
        });
        let figures = [
            total,
            counts.first().copied().unwrap_or(0),
            profile.functions.values().map(|body| body.entries).max().unwrap_or(0),
            counts.len() as u64,
            profile.functions.len() as u64,
            cutoffs.len() as u64,
        ];
        Self { figures, cutoffs }
    }
}
