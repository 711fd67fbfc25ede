//! Finds the trace that two snapshots of one Intel PT ring share.

use crate::pt::find_psb;

const MAX_PADDING: usize = 7;
/// Periodic trace without timestamps matches for a while in many places. The search gives up
/// after comparing this many times the buffer's size.
const MAX_PASSES: usize = 64;

/// The older buffer's bytes before `old_end` go on with the newer one's from `new_start`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Seam {
    pub old_end: usize,
    pub new_start: usize,
}

/// Lines up the first PSB of `new` with each PSB of `old`, and takes the longest overlap.
pub(super) fn seam(old: &[u8], new: &[u8]) -> Option<Seam> {
    let padding = old.iter().rev().take(MAX_PADDING).take_while(|&&byte| byte == 0).count();
    let (old, anchor) = (&old[..old.len() - padding], find_psb(new)?);
    let next_psb = |&last: &usize| Some(last + 2 + find_psb(&old[last + 2..])?);
    let mut budget = MAX_PASSES * old.len();
    let mut lengths = std::iter::successors(find_psb(old), next_psb).map_while(|psb| {
        let equal =
            old[psb..].iter().zip(&new[anchor..]).take_while(|(old, new)| old == new).count();
        budget = budget.checked_sub(equal)?;
        Some((psb, equal))
    });
    let (shared, _) = lengths.find(|&(psb, equal)| psb + equal == old.len())?;
    Some(Seam { old_end: old.len(), new_start: anchor + old.len() - shared })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn period(fill: u8) -> Vec<u8> {
        [[0x02, 0x82].repeat(8), vec![fill; 20]].concat()
    }

    #[test]
    fn an_overlap_is_found_after_thousands_of_psbs() {
        let ring: Vec<u8> = (0..9000u32)
            .flat_map(|count| [period(4), count.to_be_bytes().into(), vec![6]].concat())
            .collect();
        let end = ring.len() - 500;
        assert_eq!(
            seam(&ring[..end], &ring[end - 700..]),
            Some(Seam { old_end: end, new_start: 700 })
        );
    }

    #[test]
    fn the_newer_buffer_resumes_after_the_shared_bytes() {
        let ring = [period(4), period(6), period(8), period(10)].concat();
        let old = [&ring[10..100], &[0; 6]].concat();
        assert_eq!(seam(&old, &ring[50..]), Some(Seam { old_end: 90, new_start: 50 }));
        assert_eq!(seam(&old, &ring[104..]), None);
    }
}
