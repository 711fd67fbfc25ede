//! Arm's snapshot folders: `.ini` files that name trace buffers, trace sources and memory dumps.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use etmtrace_capture::FileBytes;
use etmtrace_capture::perf_data::EtmRegisters;

use super::dumps::{Dump, Memories, memory_of};
use super::ini::{Ini, Open};
use super::piece::{Framing, Piece, Route, reserved_routes};
use super::{Error, Protocol, Recording, Unit};
use crate::{RunAddress, etm};

/// A trace source's ID in frames, and where its bytes go.
type Source = (Option<usize>, Route);

/// The trace unit that a device is, if it traces instructions.
fn unit(device: &Ini) -> Result<Option<Unit>, Error> {
    const FIRST_ETM4: u64 = 0x4100_f400;
    const FIRST_ETE: u64 = 0x4770_5a13;
    let kind = device.get("device", "type")?.to_ascii_uppercase();
    if ["ETM3", "PTM", "PFT"].iter().any(|old| kind.starts_with(old)) {
        return Ok(Some(Unit::Etm3));
    }
    if !kind.starts_with("ETM4") && !kind.starts_with("ETE") {
        return Ok(None);
    }
    let required = |name: &str| device.get_number("regs", name).map(|value| value as u32);
    let optional = |name: &str, default: u64| {
        device.find_number("regs", name).map(|value| value.unwrap_or(default) as u32)
    };
    let registers = EtmRegisters {
        configr: required("TRCCONFIGR")?,
        idr0: required("TRCIDR0")?,
        idr1: optional("TRCIDR1", FIRST_ETM4)?,
        idr2: required("TRCIDR2")?,
        idr8: optional("TRCIDR8", 0)?,
        devarch: optional("TRCDEVARCH", if kind.starts_with("ETE") { FIRST_ETE } else { 0 })?,
    };
    Ok(Some(Unit::Etm(etm::Config::new(&registers))))
}

fn trace_id(device: &Ini) -> Result<Option<usize>, Error> {
    let register = |name: &str| device.find_number("regs", name);
    let in_control = register("STMTCSR")?.or(register("ITMTCR")?).map(|control| control >> 16);
    Ok(register("TRCTRACEIDR")?
        .or(register("ETMTRACEIDR")?)
        .or(in_control)
        .map(|id| id as usize & 0x7f))
}

fn dumps(core: &Ini, open: Open<'_>) -> Result<Vec<Dump>, Error> {
    let dump = |section: &str| {
        let file = core.get(section, "file")?;
        Ok(Dump {
            path: file.into(),
            bytes: open(file).map_err(|cause| cause.to_string()),
            offset: core.find_number(section, "offset")?.unwrap_or(0),
            length: core.find_number(section, "length")?,
            address: RunAddress(core.get_number(section, "address")?),
        })
    };
    let mut dumps = core
        .sections()
        .filter(|name| name.starts_with("dump"))
        .map(dump)
        .collect::<Result<Vec<Dump>, Error>>()?;
    // An absent file of unknown size is taken to reach the next dump, so that gaps there name it.
    let starts: Vec<RunAddress> = dumps.iter().map(|dump| dump.address).collect();
    for dump in dumps.iter_mut().filter(|dump| dump.bytes.is_err()) {
        let next = starts.iter().filter(|&&start| start > dump.address).min();
        dump.length = dump.length.or(next.map(|next| next.0 - dump.address.0));
    }
    Ok(dumps)
}

impl Recording {
    /// Reads a snapshot, whose files `open` gives by their names within its folder.
    pub fn from_snapshot(open: &dyn Fn(&str) -> io::Result<FileBytes>) -> Result<Self, Error> {
        let index = Ini::read("snapshot.ini", open)?;
        let trace = Ini::read(index.get("trace", "metadata")?, open)?;
        let (mut memories, mut cores, mut sources) = (Memories::new(), HashMap::new(), Vec::new());
        for (number, (_, file)) in (0..).zip(index.entries("device_list")) {
            let device = Ini::read(file, open)?;
            match device.get("device", "class")?.to_ascii_lowercase().as_str() {
                "core" => {
                    dumps(&device, open)?.into_iter().for_each(|dump| memories.add(number, dump));
                    cores.insert(device.get("device", "name")?.to_lowercase(), number);
                }
                "trace_source" => sources.push(device),
                _ => {}
            }
        }
        let (binaries, spaces) = memories.finish();
        let mut recording = Self::new(Some(Protocol::Etm), binaries, spaces);
        let sections = trace
            .get("trace_buffers", "buffers")?
            .split(',')
            .map(str::trim)
            .filter(|name| !name.is_empty());
        let mut buffers: Vec<(&str, Vec<Source>)> =
            sections.map(|section| (section, Vec::new())).collect();
        for source in &sources {
            let name = source.get("device", "name")?;
            let undefined = |kind: &str, other: &str| {
                trace.error(format!("{name} is tied to the {kind} `{other}`, which is not defined"))
            };
            let core = trace
                .entries("core_trace_sources")
                .find(|(_, traced)| traced.eq_ignore_ascii_case(name));
            let core = core.map(|(core, _)| {
                cores.get(&core.to_lowercase()).ok_or_else(|| undefined("core", core))
            });
            let memory =
                memory_of(&recording.spaces, core.transpose()?.copied().unwrap_or(u32::MAX));
            let stream =
                unit(source)?.map(|unit| recording.add_stream(name.into(), unit, Some(memory)));
            let routed = (trace_id(source)?, stream.map_or(Route::Ignored, Route::Stream));
            match (trace.find("source_buffers", name), &mut buffers[..]) {
                (Some(wanted), buffers) => {
                    let is_it = |section: &str| {
                        trace
                            .find(section, "name")
                            .is_some_and(|name| name.eq_ignore_ascii_case(wanted))
                    };
                    let buffer = buffers.iter_mut().find(|(section, _)| is_it(section));
                    buffer.ok_or_else(|| undefined("buffer", wanted))?.1.push(routed);
                }
                // With one buffer, the list of each source's buffer may be left out.
                (None, [(_, only)]) if trace.entries("source_buffers").next().is_none() => {
                    only.push(routed)
                }
                (None, _) => {}
            }
        }
        for (section, sources) in buffers {
            recording.pieces.extend(buffer(&trace, section, &sources, open)?);
        }
        Ok(recording)
    }
}

/// A buffer's trace, unless none of its `sources` traces instructions.
fn buffer(
    trace: &Ini,
    section: &str,
    sources: &[Source],
    open: Open<'_>,
) -> Result<Option<Piece>, Error> {
    let as_stream = |&(_, route): &Source| {
        if let Route::Stream(id) = route { Some(id) } else { None }
    };
    let Some(first) = sources.iter().find_map(as_stream) else { return Ok(None) };
    let framing = match trace.get(section, "format")?.to_ascii_lowercase().as_str() {
        "source_data" => Framing::Raw(first),
        "coresight" => {
            let mut routes = reserved_routes();
            for &(id, route) in sources {
                id.into_iter().filter(|&id| id != 0).for_each(|id| routes[id] = route);
            }
            Framing::Frames(Arc::new(routes))
        }
        other => {
            return Err(trace.error(format!(
                "[{section}] has format `{other}`; only `coresight` and `source_data` are supported"
            )));
        }
    };
    let file = trace.get(section, "file")?;
    let bytes = open(file)
        .map_err(|cause| Error::Snapshot { file: file.into(), problem: cause.to_string() })?;
    Ok(Some(Piece::whole(&bytes, framing)))
}
