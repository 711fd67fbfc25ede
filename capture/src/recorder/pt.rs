//! Sets up Intel PT.

use super::pmu::Pmu;
use super::{Config, Error};
use crate::perf_data::{Attr, IntelPtInfo};

/// A PSB every 16 KiB and an MTC every 8 crystal ticks, as perf has them.
const WANTED_PERIOD: u32 = 3;

/// Fills in the event's settings. The clock and the kind of targets are not yet in the result.
pub(super) fn configure(pmu: &Pmu, config: &Config, attr: &mut Attr) -> Result<IntelPtInfo, Error> {
    // Kernels without these fields always trace branches.
    for name in ["pt", "branch", "tsc"].into_iter().filter(|name| pmu.mask(name) != 0) {
        pmu.set(attr, name, 1)?;
    }
    let period = |capability: &str, allowed: &str| {
        pmu.hex(capability).filter(|&has| has != 0).and(nearest_period(pmu.hex(allowed)?))
    };
    if let Some(period) = period("caps/mtc", "caps/mtc_periods") {
        pmu.set(attr, "mtc", 1)?;
        pmu.set(attr, "mtc_period", period)?;
    }
    if let Some(period) = period("caps/psb_cyc", "caps/psb_periods") {
        pmu.set(attr, "psb_period", period)?;
    }
    pmu.set_all(attr, &config.settings)?;
    let ratio = pmu.text("tsc_art_ratio").and_then(|ratio| {
        let (ticks, crystal_ticks) = ratio.split_once(':')?;
        ticks.parse().ok().zip(crystal_ticks.parse().ok())
    });
    Ok(IntelPtInfo {
        pmu: pmu.number,
        tsc_mask: pmu.mask("tsc"),
        no_return_compression_mask: pmu.mask("noretcomp"),
        snapshot: config.snapshot,
        per_cpu: !config.per_thread,
        mtc_mask: pmu.mask("mtc"),
        mtc_period_mask: pmu.mask("mtc_period"),
        tsc_per_crystal: ratio.unwrap_or_default(),
        cyc_mask: pmu.mask("cyc"),
        nominal_ratio: pmu.decimal("max_nonturbo_ratio").unwrap_or(0),
        ..IntelPtInfo::default()
    })
}

fn nearest_period(allowed: u64) -> Option<u64> {
    let candidates = (0..=WANTED_PERIOD).rev().chain(WANTED_PERIOD..16);
    candidates.map(u64::from).find(|period| allowed >> period & 1 != 0)
}

/// The time stamp counter, from which decoders take the bits that TSC packets leave out.
pub(super) fn time_stamp() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_are_among_those_that_the_processor_allows() {
        assert_eq!([0x249, 0x3, 0x30, 0].map(nearest_period), [Some(3), Some(1), Some(4), None]);
    }

    #[test]
    fn the_first_processors_get_no_timing_that_they_lack() {
        let (pmu, _folder) = super::super::pmu::made_of(&[
            ("format/tsc", "config:10"),
            ("format/mtc", "config:9"),
            ("caps/mtc", "0"),
            ("caps/mtc_periods", "0"),
        ]);
        let mut attr = Attr::default();
        configure(&pmu, &Config::default(), &mut attr).unwrap();
        assert_eq!(attr.config, 0x400);
    }
}
