//! Sets up CoreSight: the trace units' options, their sink, and each CPU's registers.

use super::error::unsupported;
use super::machine::parse_hex;
use super::pmu::Pmu;
use super::{Config, Error};
use crate::perf_data::{Attr, CsEtmCpu, CsEtmInfo, EtmRegisters};

/// perf 6.1 refuses version 2, and later ones take trace IDs from the kernel's records in both.
const HEADER_VERSION: u64 = 1;
const LAST_STROBE_PRESET: u8 = 9;

pub(super) struct Setup {
    pub info: CsEtmInfo,
    pub sink: String,
}

impl Setup {
    /// Any sink but TRBE has no interrupt, and gives up its trace only when its last user stops.
    pub fn has_shared_sink(&self) -> bool {
        !is_per_cpu(&self.sink)
    }
}

fn is_per_cpu(sink: &str) -> bool {
    sink.starts_with("trbe")
}

pub(super) fn configure(
    pmu: &Pmu,
    config: &Config,
    cpus: &[u32],
    attr: &mut Attr,
) -> Result<Setup, Error> {
    let mut units = Vec::new();
    for &cpu in cpus {
        units.extend(registers(pmu, cpu)?.map(|registers| (cpu, registers)));
    }
    if units.is_empty() {
        return Err(unsupported!(
            "no online CPU has an ETMv4 or ETE unit; run `sudo modprobe coresight-etm4x`"
        ));
    }
    // A unit that lacks an option accepts it at first, and then writes nothing.
    let has_context_ids = units.iter().all(|(_, unit)| unit.idr2 >> 5 & 0x1f == 4);
    let has_timestamps = units.iter().all(|(_, unit)| unit.idr0 >> 24 & 0x1f != 0);
    if !config.per_thread {
        if !has_context_ids {
            return Err(unsupported!(
                "these trace units cannot tell threads apart; use --per-thread"
            ));
        }
        pmu.set(attr, "contextid", 1)?;
        pmu.set(attr, "timestamp", has_timestamps.into())?;
    }
    let sink = choose_sink(pmu, config.sink.as_deref())?;
    // Left to itself, the driver gives each CPU its own TRBE.
    if !is_per_cpu(&sink) {
        pmu.set(attr, "sinkid", pmu.hex(&format!("sinks/{sink}")).ok_or(Error::NoSink)?)?;
    }
    if let Some(preset) = config.strobe {
        strobe(pmu, preset, attr)?;
    }
    pmu.set_all(attr, &config.settings)?;
    let configr = configuration_register(pmu, attr);
    let describe = |(cpu, registers): (u32, EtmRegisters)| CsEtmCpu {
        cpu,
        trace_id: ((0x10 + 2 * cpu) & 0x7f) as u8,
        registers: Some(EtmRegisters { configr, ..registers }),
    };
    let cpus = units.into_iter().map(describe).collect();
    let info =
        CsEtmInfo { version: HEADER_VERSION, pmu: pmu.number, snapshot: config.snapshot, cpus };
    Ok(Setup { info, sink })
}

/// `None` if the CPU has no ETMv4 or ETE unit.
fn registers(pmu: &Pmu, cpu: u32) -> Result<Option<EtmRegisters>, Error> {
    const NON_SECURE_TRACE_DISABLED: u32 = 0b10;
    const ETE_ARCHITECTURE: u32 = 0x5a13;
    let read = |file: &str| pmu.hex(&format!("cpu{cpu}/{file}")).map(|value| value as u32);
    if read("mgmt/trcauthstatus").is_some_and(|status| status >> 2 & 3 == NON_SECURE_TRACE_DISABLED)
    {
        return Err(unsupported!(
            "the firmware forbids tracing on CPU {cpu}; enable non-invasive debug in it, \
             or sample with --source timer"
        ));
    }
    let [Some(idr0), Some(idr1), Some(idr2), Some(idr8)] =
        [0, 1, 2, 8].map(|number| read(&format!("trcidr/trcidr{number}")))
    else {
        return Ok(None);
    };
    let devarch = read("mgmt/trcdevarch").filter(|id| id & 0xffff == ETE_ARCHITECTURE).unwrap_or(0);
    Ok(Some(EtmRegisters { configr: 0, idr0, idr1, idr2, idr8, devarch }))
}

fn choose_sink(pmu: &Pmu, wanted: Option<&str>) -> Result<String, Error> {
    let sinks = pmu.names_in("sinks");
    let best = sinks.iter().min_by_key(|sink| (!is_per_cpu(sink), !sink.contains("etr")));
    match (best, wanted) {
        (None, _) => Err(Error::NoSink),
        (Some(best), None) => Ok(best.clone()),
        (_, Some(wanted)) if sinks.iter().any(|sink| sink == wanted) => Ok(wanted.into()),
        (_, Some(wanted)) => {
            Err(unsupported!("there is no sink `{wanted}`; choose among {}", sinks.join(", ")))
        }
    }
}

fn strobe(pmu: &Pmu, preset: u8, attr: &mut Attr) -> Result<(), Error> {
    if preset > LAST_STROBE_PRESET {
        return Err(unsupported!("strobing presets go from 0 to {LAST_STROBE_PRESET}"));
    }
    let id =
        pmu.text("events/autofdo").and_then(|event| parse_hex(event.strip_prefix("configid=")?));
    let missing = || unsupported!("this kernel has no `autofdo` configuration; leave out --strobe");
    pmu.set(attr, "configid", id.ok_or_else(missing)?)?;
    pmu.set(attr, "preset", preset.into())
}

/// TRCCONFIGR as the driver will program it. It cannot be read back.
fn configuration_register(pmu: &Pmu, attr: &Attr) -> u32 {
    // Kernels before 5.12 have only `contextid`, which later is an alias of one of the two.
    let context_id = if pmu.mask("contextid1") == 0 { "contextid" } else { "contextid1" };
    let bits = [
        ("branch_broadcast", 1 << 3),
        ("cycacc", 1 << 4),
        (context_id, 1 << 6),
        ("contextid2", 1 << 7 | 1 << 15),
        ("timestamp", 1 << 11),
        ("retstack", 1 << 12),
    ];
    bits.into_iter().filter(|(name, _)| pmu.is_set(attr, name)).map(|(_, bits)| bits).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two unlike cores under a kernel at EL2; a third has no unit.
    fn configure_with(extra: &[(&str, &str)]) -> Result<(Setup, Attr), Error> {
        let files = [
            ("format/contextid", "config:15"),
            ("format/contextid1", "config:14"),
            ("format/contextid2", "config:15"),
            ("format/timestamp", "config:4-7"),
            ("format/sinkid", "config2:0-31"),
            ("cpu0/trcidr/trcidr0", "0x28000ea1"),
            ("cpu0/trcidr/trcidr1", "0x4100f420"),
            ("cpu0/trcidr/trcidr2", "0x1088"),
            ("cpu0/trcidr/trcidr8", "0x0"),
            ("cpu2/trcidr/trcidr0", "0x2801cea1"),
            ("cpu2/trcidr/trcidr1", "0x4100fff0"),
            ("cpu2/trcidr/trcidr2", "0xd0001088"),
            ("cpu2/trcidr/trcidr8", "0x0"),
            ("cpu2/mgmt/trcdevarch", "0x47705a13"),
        ];
        let (pmu, _folder) = super::super::pmu::made_of(&[&files, extra].concat());
        let mut attr = Attr::default();
        Ok((configure(&pmu, &Config::default(), &[0, 1, 2], &mut attr)?, attr))
    }

    #[test]
    fn each_cpu_keeps_its_registers_and_fields_lie_where_sysfs_says() {
        let (setup, attr) =
            configure_with(&[("sinks/tmc_etf0", "0x11"), ("sinks/tmc_etr0", "0x22")]).unwrap();
        assert_eq!((attr.config, attr.config2, setup.has_shared_sink()), (0x8010, 0x22, true));
        let units = setup.info.cpus.iter().map(|unit| (unit.cpu, unit.registers.unwrap()));
        let found: Vec<_> = units.map(|(cpu, unit)| (cpu, unit.configr, unit.devarch)).collect();
        assert_eq!(found, [(0, 0x8880, 0), (2, 0x8880, 0x4770_5a13)]);
    }

    #[test]
    fn a_missing_sink_and_forbidding_firmware_are_refused() {
        assert!(matches!(configure_with(&[]), Err(Error::NoSink)));
        let refusal = configure_with(&[("cpu2/mgmt/trcauthstatus", "0x88")]).err().unwrap();
        assert!(refusal.to_string().contains("firmware forbids tracing on CPU 2"));
    }
}
