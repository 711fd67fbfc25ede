//! From overlapping spans to how often each byte ran.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

/// Gives `step` each position where the sum of the spans changes, in order, with the new sum.
/// The spans must be sorted by their starts.
pub(crate) fn sweep(
    spans: impl IntoIterator<Item = (Range<u64>, u64)>,
    mut step: impl FnMut(u64, u64),
) {
    let mut spans = spans.into_iter().filter(|(span, _)| !span.is_empty()).peekable();
    let (mut open, mut sum) = (BinaryHeap::<Reverse<(u64, u64)>>::new(), 0_u128);
    loop {
        let next = [spans.peek().map(|(span, _)| span.start), open.peek().map(|end| end.0.0)];
        let Some(position) = next.into_iter().flatten().min() else { return };
        while let Some(&Reverse((_, times))) = open.peek().filter(|end| end.0.0 == position) {
            sum -= u128::from(times);
            open.pop();
        }
        while let Some((span, times)) = spans.next_if(|(span, _)| span.start == position) {
            sum += u128::from(times);
            open.push(Reverse((span.end, times)));
        }
        step(position, sum.try_into().unwrap_or(u64::MAX));
    }
}

/// How often each byte of code ran.
pub(crate) struct Coverage {
    steps: Vec<(u64, u64)>,
}

/// What ran within a range of bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Covered {
    /// The count of its hottest byte.
    pub peak: u64,
    /// The sum of its bytes' counts.
    pub bytes: u64,
}

impl Coverage {
    pub fn new(spans: impl IntoIterator<Item = (Range<u64>, u64)>) -> Self {
        let mut steps = vec![(0, 0)];
        sweep(spans, |position, sum| steps.push((position, sum)));
        Self { steps }
    }

    pub fn within(&self, range: Range<u64>) -> Covered {
        let first = self.steps.partition_point(|&(position, _)| position <= range.start) - 1;
        let mut covered = Covered::default();
        for pair in self.steps[first..].windows(2).take_while(|pair| pair[0].0 < range.end) {
            let ((start, times), (end, _)) = (pair[0], pair[1]);
            let length = end.min(range.end) - start.max(range.start);
            covered.peak = covered.peak.max(times);
            covered.bytes = covered.bytes.saturating_add(times.saturating_mul(length));
        }
        covered
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn coverage_equals_counting_byte_by_byte(
            mut spans in prop::collection::vec((0..40_u64, 0..10_u64, 0..100_u64), 0..20),
            (start, length) in (0..50_u64, 1..30_u64),
        ) {
            spans.sort_unstable();
            let spans = spans.iter().map(|&(start, length, times)| (start..start + length, times));
            let at = |byte| spans.clone().filter(|s| s.0.contains(&byte)).map(|s| s.1).sum::<u64>();
            let counts = (start..start + length).map(at);
            let expected = Covered { peak: counts.clone().max().unwrap(), bytes: counts.sum() };
            prop_assert_eq!(Coverage::new(spans.clone()).within(start..start + length), expected);
        }
    }
}
