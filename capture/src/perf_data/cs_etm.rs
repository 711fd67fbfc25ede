//! How a recording describes its CoreSight trace units.

use super::Error;
use super::fields::{Fields, Put};

const MAGIC_ETM3: u64 = 0x3030_3030_3030_3030;
const MAGIC_ETM4: u64 = 0x4040_4040_4040_4040;
const MAGIC_ETE: u64 = 0x5050_5050_5050_5050;

/// The registers of one ETMv4 or ETE unit that shape its trace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "named as in Arm's manuals, without `TRC`")]
pub struct EtmRegisters {
    pub configr: u32,
    pub idr0: u32,
    pub idr1: u32,
    pub idr2: u32,
    pub idr8: u32,
    pub devarch: u32,
}

/// One CPU's trace unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CsEtmCpu {
    /// The CPU's number.
    pub cpu: u32,
    /// Its ID in frames, unless the recording has [`HardwareId`] records.
    pub trace_id: u8,
    /// `None` for ETMv3 and PTM.
    pub registers: Option<EtmRegisters>,
}

/// The AUXTRACE_INFO record of a CoreSight recording.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CsEtmInfo {
    /// The layout's version, 0 to 2.
    pub version: u64,
    /// The `cs_etm` PMU's type number.
    pub pmu: u32,
    /// Whether only the last part of the trace was kept.
    pub snapshot: bool,
    /// The trace units.
    pub cpus: Vec<CsEtmCpu>,
}

impl CsEtmInfo {
    /// The `kind` of its record.
    pub const KIND: u32 = 3;

    /// Reads the record's words.
    pub fn parse(words: &[u8]) -> Result<Self, Error> {
        let mut f = Fields(words);
        match f.u64() {
            Some(version @ 3..) => Err(Error::Version { part: "CoreSight header", version }),
            version => version
                .and_then(|version| Self::parse_after(version, f))
                .ok_or(Error::Damaged("CoreSight header")),
        }
    }

    fn parse_after(version: u64, mut f: Fields<'_>) -> Option<Self> {
        let (count, pmu, snapshot) = (f.u32()?, f.u32()?, f.u64()? != 0);
        let cpus = (0..count).map(|_| CsEtmCpu::parse(version, &mut f)).collect::<Option<_>>()?;
        Some(Self { version, pmu, snapshot, cpus })
    }

    /// The record's words.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.u64(self.version).u32(self.cpus.len() as u32).u32(self.pmu).u64(self.snapshot.into());
        for unit in &self.cpus {
            let id = u32::from(unit.trace_id);
            let (magic, values) = match unit.registers {
                None => (MAGIC_ETM3, vec![0, id, 0, 0]),
                Some(EtmRegisters { configr, idr0, idr1, idr2, idr8, devarch }) => {
                    const TRACING_ALLOWED: u32 = 0xcc;
                    let mut values = vec![configr, id, idr0, idr1, idr2, idr8, TRACING_ALLOWED];
                    values.extend((devarch != 0).then_some(devarch));
                    (if devarch == 0 { MAGIC_ETM4 } else { MAGIC_ETE }, values)
                }
            };
            out.words(&[magic, unit.cpu.into()]);
            if self.version > 0 {
                out.u64(values.len() as u64);
            }
            out.words(&values.into_iter().map(u64::from).collect::<Vec<u64>>());
        }
        out
    }
}

impl CsEtmCpu {
    fn parse(version: u64, f: &mut Fields<'_>) -> Option<Self> {
        let (magic, cpu) = (f.u64()?, f.u64()? as u32);
        let count = match (version, magic) {
            (0, MAGIC_ETM3) => 4,
            (0, MAGIC_ETM4) => 7,
            (1.., MAGIC_ETM3 | MAGIC_ETM4 | MAGIC_ETE) => f.u64()?,
            _ => return None,
        };
        let values = f.words(count)?.as_chunks().0;
        let value = |index: usize| values.get(index).map(|&word| u64::from_le_bytes(word) as u32);
        let registers = match magic {
            MAGIC_ETM3 => None,
            _ => Some(EtmRegisters {
                configr: value(0)?,
                idr0: value(2)?,
                idr1: value(3)?,
                idr2: value(4)?,
                idr8: value(5)?,
                devarch: if magic == MAGIC_ETE { value(7)? } else { 0 },
            }),
        };
        Some(Self { cpu, trace_id: value(1)? as u8 & 0x7f, registers })
    }
}

/// The word in an AUX_OUTPUT_HW_ID record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HardwareId(pub u64);

impl HardwareId {
    /// The trace ID, and the sink within which it is unique (`None`: the whole system).
    pub fn coresight(self) -> Result<(u8, Option<u32>), Error> {
        let (major, minor) = (self.0 >> 60, self.0 >> 56 & 0xf);
        if major > 0 {
            return Err(Error::Version { part: "hardware trace ID", version: major });
        }
        Ok((self.0 as u8 & 0x7f, (minor > 0).then_some((self.0 >> 8) as u32)))
    }
}
