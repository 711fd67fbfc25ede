//! Time in the trace, from TSC, TMA, MTC and CYC packets.

use etmtrace_capture::perf_data::TimeConversion;

use super::Packet;

/// How a recording's timing packets are to be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Timing {
    /// From TSC to the recording's time.
    pub conversion: Option<TimeConversion>,
    /// MTC packets come every 2^period crystal ticks, if they are on.
    pub mtc_period: Option<u8>,
    /// TSC ticks per crystal tick, as numerator and denominator.
    pub tsc_per_crystal: (u32, u32),
    /// The TSC's frequency as a multiple of the bus's.
    pub nominal_ratio: u8,
}

impl Timing {
    fn crystal_to_tsc(&self, ticks: u64) -> u64 {
        let (numerator, denominator) = self.tsc_per_crystal;
        (u128::from(ticks) * u128::from(numerator) / u128::from(denominator.max(1))) as u64
    }
}

/// The count of MTC periods since the last TMA.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Crystal {
    /// The TSC at the period boundary before the TMA.
    base: u64,
    periods: u64,
    last_mtc: u8,
}

/// A lower bound on the time. Each TSC packet starts it afresh.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Clock {
    timing: Timing,
    /// Supplies the top byte that TSC packets lack.
    reference: u64,
    tsc: Option<u64>,
    crystal: Option<Crystal>,
    core_ratio: u8,
    /// TSC ticks since the last TSC or MTC, in 256ths.
    cycle_ticks: u64,
}

impl Clock {
    pub fn new(timing: Timing, reference: u64) -> Self {
        Self { timing, reference, tsc: None, crystal: None, core_ratio: 0, cycle_ticks: 0 }
    }

    /// Applies a timing packet, and says whether it was one.
    #[inline]
    pub fn apply(&mut self, packet: Packet) -> bool {
        match packet {
            Packet::Mtc(payload) => self.tick(&[payload]),
            Packet::Cyc(cycles) => {
                let per_cycle =
                    (u64::from(self.timing.nominal_ratio) << 8).checked_div(self.core_ratio.into());
                self.cycle_ticks =
                    self.cycle_ticks.wrapping_add(cycles.wrapping_mul(per_cycle.unwrap_or(0)));
            }
            Packet::Tsc(low) => {
                let from_reference = (low.wrapping_sub(self.reference) << 8) as i64 >> 8;
                let tsc = self.reference.checked_add_signed(from_reference).unwrap_or(low);
                (self.tsc, self.crystal, self.cycle_ticks) = (Some(tsc), None, 0);
            }
            Packet::Tma { crystal, fast_counter } => {
                self.crystal = self.tsc.zip(self.timing.mtc_period).map(|(tsc, period)| {
                    let into_period =
                        self.timing.crystal_to_tsc(u64::from(crystal) & ((1 << period) - 1));
                    let base = tsc.wrapping_sub(fast_counter.into()).wrapping_sub(into_period);
                    Crystal { base, periods: 0, last_mtc: (crystal >> period) as u8 }
                });
            }
            Packet::Cbr(ratio) => self.core_ratio = ratio,
            Packet::CorruptTma => {}
            _ => return false,
        }
        true
    }

    /// Applies the payloads of MTC packets.
    #[inline]
    pub fn tick(&mut self, payloads: &[u8]) {
        let (Some(crystal), Some(period)) = (&mut self.crystal, self.timing.mtc_period) else {
            return;
        };
        for &payload in payloads {
            // With a long period, the TMA held only the low bits of the last value.
            let known = if crystal.periods == 0 { 0xff >> period.saturating_sub(8) } else { 0xff };
            crystal.periods +=
                u64::from(payload.wrapping_sub(crystal.last_mtc).wrapping_sub(1) & known) + 1;
            (crystal.last_mtc, self.cycle_ticks) = (payload, 0);
        }
    }

    /// The estimate of the time stamp counter.
    pub fn tsc(&self) -> Option<u64> {
        let anchor = match (self.crystal, self.timing.mtc_period) {
            (Some(Crystal { base, periods: periods @ 1.., .. }), Some(period)) => {
                base.wrapping_add(self.timing.crystal_to_tsc(periods << period))
            }
            _ => self.tsc?,
        };
        Some(anchor.wrapping_add(self.cycle_ticks >> 8))
    }

    /// The earliest that it can be on the recording's clock, and with MTC packets the latest.
    pub fn nanoseconds(&self) -> Option<(u64, Option<u64>)> {
        let (conversion, tsc) = (self.timing.conversion?, self.tsc()?);
        let period = self
            .crystal
            .and(self.timing.mtc_period)
            .map(|period| self.timing.crystal_to_tsc(1 << period));
        Some((
            conversion.nanoseconds(tsc),
            period.map(|ticks| conversion.nanoseconds(tsc.wrapping_add(ticks))),
        ))
    }
}
