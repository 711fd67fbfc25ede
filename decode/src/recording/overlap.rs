//! Finds the trace that two snapshots of one Intel PT ring share.

use crate::pt::find_psb;

const MAX_PADDING: usize = 7;
/// Periodic trace without timestamps can match in many places, each costing a long comparison.
const MAX_TRIES: usize = 4096;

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
    let mut psbs = std::iter::successors(find_psb(old), next_psb).take(MAX_TRIES);
    let shared = psbs.find(|&psb| new[anchor..].starts_with(&old[psb..]))?;
    Some(Seam { old_end: old.len(), new_start: anchor + old.len() - shared })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn period(fill: u8) -> Vec<u8> {
        [[0x02, 0x82].repeat(8), vec![fill; 20]].concat()
    }

    #[test]
    fn the_newer_buffer_resumes_after_the_shared_bytes() {
        let ring = [period(4), period(6), period(8), period(10)].concat();
        let old = [&ring[10..100], &[0; 6]].concat();
        assert_eq!(seam(&old, &ring[50..]), Some(Seam { old_end: 90, new_start: 50 }));
        assert_eq!(seam(&old, &ring[104..]), None);
    }
}
