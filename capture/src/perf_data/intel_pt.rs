//! How a recording describes its Intel PT setup.

use super::fields::{Fields, Put};
use super::{Error, TimeConversion};

/// The AUXTRACE_INFO record of an Intel PT recording.
///
/// The masks say where a setting lies in the `config` of the event whose PMU is `pmu`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IntelPtInfo {
    /// The `intel_pt` PMU's type number.
    pub pmu: u32,
    /// From TSC to the recording's time, if the machine offered it.
    pub time: Option<TimeConversion>,
    /// Turns on TSC packets.
    pub tsc_mask: u64,
    /// Turns off return compression.
    pub no_return_compression_mask: u64,
    /// 0 none, 1 the `sched_switch` tracepoint, 2 per-task switch records, 3 CPU-wide ones.
    pub switch_source: u64,
    /// Whether only the last part of the trace was kept.
    pub snapshot: bool,
    /// Whether each ring belongs to a CPU, not a thread.
    pub per_cpu: bool,
    /// Turns on MTC packets.
    pub mtc_mask: u64,
    /// Holds the MTC period.
    pub mtc_period_mask: u64,
    /// TSC ticks per crystal clock tick, as numerator and denominator.
    pub tsc_per_crystal: (u64, u64),
    /// Turns on CYC packets.
    pub cyc_mask: u64,
    /// The TSC frequency in units of 100 MHz, or 0 in old files.
    pub nominal_ratio: u64,
    /// The address filters, as the kernel was given them.
    pub filter: Vec<u8>,
}

impl IntelPtInfo {
    /// The `kind` of its record.
    pub const KIND: u32 = 1;

    /// Reads the record's words. Old files stop early; the fields that they lack are zero.
    pub fn parse(words: &[u8]) -> Result<Self, Error> {
        if words.len() < 10 * 8 {
            return Err(Error::Damaged("Intel PT header"));
        }
        let mut f = Fields(words);
        let mut next = || f.u64().unwrap_or(0);
        let pmu = next() as u32;
        let time = TimeConversion { shift: next(), mult: next(), zero: next() };
        Ok(Self {
            pmu,
            time: (next() != 0 && time.mult != 0).then_some(time),
            tsc_mask: next(),
            no_return_compression_mask: next(),
            switch_source: next(),
            snapshot: next() != 0,
            per_cpu: next() != 0,
            mtc_mask: next(),
            mtc_period_mask: next(),
            tsc_per_crystal: (next(), next()),
            cyc_mask: next(),
            nominal_ratio: next(),
            filter: f.u64().and_then(|length| f.bytes(length)).unwrap_or_default().to_vec(),
        })
    }

    /// The record's words.
    pub fn encode(&self) -> Vec<u8> {
        let time = self.time.unwrap_or_default();
        let mut out = Vec::new();
        out.words(&[self.pmu.into(), time.shift, time.mult, time.zero, self.time.is_some().into()]);
        out.words(&[self.tsc_mask, self.no_return_compression_mask, self.switch_source]);
        out.words(&[
            self.snapshot.into(),
            self.per_cpu.into(),
            self.mtc_mask,
            self.mtc_period_mask,
        ]);
        out.words(&[self.tsc_per_crystal.0, self.tsc_per_crystal.1, self.cyc_mask]);
        out.words(&[self.nominal_ratio, self.filter.len() as u64]);
        if !self.filter.is_empty() {
            out.text(&self.filter);
        }
        out
    }
}
