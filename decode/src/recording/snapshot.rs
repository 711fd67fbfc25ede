//! Arm's snapshot folders: `.ini` files that name trace buffers, trace sources and memory dumps.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use etmtrace_capture::FileBytes;
use etmtrace_capture::perf_data::EtmRegisters;
use ini::{Ini, ParseOption, Properties};

use super::dumps::{Dump, Memories, memory_of};
use super::piece::{Framing, Piece, Route, reserved_routes};
use super::{Error, Protocol, Recording, Unit};
use crate::{RunAddress, etm};

type Open<'a> = &'a dyn Fn(&str) -> io::Result<FileBytes>;

/// One `.ini` file. Section names and keys match in any letter case.
struct Description {
    file: String,
    ini: Ini,
}

impl Description {
    fn read(file: &str, open: Open<'_>) -> Result<Self, Error> {
        let error = |problem: String| Error::Snapshot { file: file.into(), problem };
        let bytes = open(file).map_err(|cause| error(cause.to_string()))?;
        let options = ParseOption { enabled_escape: false, ..ParseOption::default() };
        let ini = Ini::read_from_opt(&mut &*bytes, options)
            .map_err(|cause| error(format!("{cause}; it must be an .ini file in UTF-8")))?;
        Ok(Self { file: file.into(), ini })
    }

    fn error(&self, problem: String) -> Error {
        Error::Snapshot { file: self.file.clone(), problem }
    }

    fn entries(&self, section: &str) -> impl Iterator<Item = (&str, &str)> {
        self.ini.section(Some(section)).into_iter().flat_map(Properties::iter)
    }

    fn get(&self, section: &str, key: &str) -> Result<&str, Error> {
        self.ini
            .get_from(Some(section), key)
            .ok_or_else(|| self.error(format!("[{section}] has no `{key}=` line")))
    }

    fn number(&self, key: &str, text: &str) -> Result<u64, Error> {
        let lower = text.to_ascii_lowercase();
        let parsed = lower
            .strip_prefix("0x")
            .map_or_else(|| lower.parse(), |hex| u64::from_str_radix(hex, 16));
        parsed.map_err(|_| self.error(format!("`{key}={text}` is not a decimal or 0x number")))
    }

    /// A register's name may be followed by its number or size in brackets.
    fn register(&self, name: &str) -> Result<Option<u32>, Error> {
        let is_it = |key: &str| {
            key.split('(').next().is_some_and(|key| key.trim().eq_ignore_ascii_case(name))
        };
        let entry = self.entries("regs").find(|&(key, _)| is_it(key));
        // The parser also splits at a colon, as in `TRCIDR0(id:0x78)=0x1`.
        entry
            .map(|(_, rest)| {
                Ok(self.number(name, rest.rsplit('=').next().unwrap_or(rest).trim())? as u32)
            })
            .transpose()
    }

    /// The trace unit that this device is, if it traces instructions.
    fn unit(&self) -> Result<Option<Unit>, Error> {
        let kind = self.get("device", "type")?.to_ascii_uppercase();
        if ["ETM3", "PTM", "PFT"].iter().any(|old| kind.starts_with(old)) {
            return Ok(Some(Unit::Etm3));
        }
        if !kind.starts_with("ETM4") && !kind.starts_with("ETE") {
            return Ok(None);
        }
        const FIRST_ETE: u32 = 0x4770_5a13;
        let required = |name: &str| {
            self.register(name)?.ok_or_else(|| self.error(format!("[regs] has no {name}")))
        };
        let registers = EtmRegisters {
            configr: required("TRCCONFIGR")?,
            idr0: required("TRCIDR0")?,
            idr1: self.register("TRCIDR1")?.unwrap_or(0x4100_f400),
            idr2: required("TRCIDR2")?,
            idr8: self.register("TRCIDR8")?.unwrap_or(0),
            devarch: self.register("TRCDEVARCH")?.unwrap_or(if kind.starts_with("ETE") {
                FIRST_ETE
            } else {
                0
            }),
        };
        Ok(Some(Unit::Etm(etm::Config::new(&registers))))
    }

    fn trace_id(&self) -> Result<Option<usize>, Error> {
        let from_control =
            self.register("STMTCSR")?.or(self.register("ITMTCR")?).map(|control| control >> 16);
        let id = self.register("TRCTRACEIDR")?.or(self.register("ETMTRACEIDR")?).or(from_control);
        Ok(id.map(|id| id as usize & 0x7f))
    }

    fn dumps(&self, open: Open<'_>) -> Result<Vec<Dump>, Error> {
        let sections = self
            .ini
            .sections()
            .flatten()
            .filter(|name| name.to_ascii_lowercase().starts_with("dump"));
        let dump = |section: &str| {
            let optional = |key: &str| {
                self.get(section, key).ok().map(|text| self.number(key, text)).transpose()
            };
            let file = self.get(section, "file")?;
            Ok(Dump {
                path: file.into(),
                bytes: open(file).map_err(|cause| cause.to_string()),
                offset: optional("offset")?.unwrap_or(0),
                length: optional("length")?,
                address: RunAddress(self.number("address", self.get(section, "address")?)?),
            })
        };
        let mut dumps = sections.map(dump).collect::<Result<Vec<Dump>, Error>>()?;
        // An absent file of unknown size is taken to reach the next dump, so that gaps there name it.
        let starts: Vec<RunAddress> = dumps.iter().map(|dump| dump.address).collect();
        for dump in dumps.iter_mut().filter(|dump| dump.bytes.is_err()) {
            let next = starts.iter().filter(|&&start| start > dump.address).min();
            dump.length = dump.length.or(next.map(|next| next.0 - dump.address.0));
        }
        Ok(dumps)
    }
}

impl Recording {
    /// Reads a snapshot, whose files `open` gives by their names within its folder.
    pub fn from_snapshot(open: &dyn Fn(&str) -> io::Result<FileBytes>) -> Result<Self, Error> {
        let index = Description::read("snapshot.ini", open)?;
        let trace = Description::read(index.get("trace", "metadata")?, open)?;
        let (mut memories, mut cores, mut sources) = (Memories::new(), HashMap::new(), Vec::new());
        for (number, (_, file)) in (0..).zip(index.entries("device_list")) {
            let device = Description::read(file, open)?;
            match device.get("device", "class")?.to_ascii_lowercase().as_str() {
                "core" => {
                    device.dumps(open)?.into_iter().for_each(|dump| memories.add(number, dump));
                    cores.insert(device.get("device", "name")?.to_lowercase(), number);
                }
                "trace_source" => sources.push(device),
                _ => {}
            }
        }
        let (binaries, spaces) = memories.finish();
        let mut recording = Self::new(Protocol::Etm, binaries, spaces);
        let mut routed = Vec::new();
        for source in &sources {
            let name = source.get("device", "name")?;
            let core = trace
                .entries("core_trace_sources")
                .find(|(_, traced)| traced.eq_ignore_ascii_case(name));
            let core = core.and_then(|(core, _)| cores.get(&core.to_lowercase())).copied();
            let memory = memory_of(&recording.spaces, core.unwrap_or(u32::MAX));
            let stream =
                source.unit()?.map(|unit| recording.add_stream(name.into(), unit, Some(memory)));
            let buffer = trace.get("source_buffers", name).ok();
            routed.push((buffer, source.trace_id()?, stream.map_or(Route::Ignored, Route::Stream)));
        }
        for section in trace
            .get("trace_buffers", "buffers")?
            .split(',')
            .map(str::trim)
            .filter(|name| !name.is_empty())
        {
            let name = trace.get(section, "name")?;
            let is_in_buffer = |buffer: Option<&str>| {
                buffer.is_none_or(|buffer| buffer.eq_ignore_ascii_case(name))
            };
            let has_list = trace.entries("source_buffers").next().is_some();
            let own = routed
                .iter()
                .filter(|(buffer, ..)| is_in_buffer(*buffer) && (buffer.is_some() || !has_list));
            let own: Vec<(Option<usize>, Route)> = own.map(|&(_, id, route)| (id, route)).collect();
            recording.pieces.extend(buffer(&trace, section, &own, open)?);
        }
        Ok(recording)
    }
}

/// A buffer's trace, unless none of its `sources` traces instructions.
fn buffer(
    trace: &Description,
    section: &str,
    sources: &[(Option<usize>, Route)],
    open: Open<'_>,
) -> Result<Option<Piece>, Error> {
    let as_stream = |&(_, route): &(Option<usize>, Route)| {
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
