//! `etmtrace dump`

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use etmtrace_aggregate::OneLine;
use etmtrace_capture::perf_data::{Mmap, Record};
use etmtrace_decode::{
    Cause, Flow, Images, ListedPacket, Location, Packet, Recording, Stream, follow, packets,
};

use crate::account::describe;
use crate::input::{InputArgs, is_snapshot, parse_perf_data};
use crate::output::{Sink, write_buffered};

/// List what a recording holds, at any level from records to branches
#[derive(clap::Args)]
#[command(after_help = "Examples:
  etmtrace dump perf.data --packets --stream cpu3
  etmtrace dump snapshot/ --ranges")]
pub struct Args {
    /// A perf.data file (- for a pipe) or a snapshot folder
    #[arg(value_name = "INPUT")]
    path: PathBuf,

    #[command(flatten)]
    mode: Mode,

    /// List only this stream: cpuN, tidN, or a snapshot's trace source
    #[arg(long, value_name = "NAME", conflicts_with = "records")]
    stream: Option<String>,

    #[command(flatten)]
    input: InputArgs,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Mode {
    /// The records of a perf.data: OFFSET TYPE FIELDS
    #[arg(long, conflicts_with = "raw")]
    records: bool,

    /// Trace packets: OFFSET BYTES MEANING
    #[arg(long)]
    packets: bool,

    /// Executed ranges in order: START END COUNT, with END exclusive
    #[arg(long)]
    ranges: bool,

    /// Taken branches in order: FROM TO KIND
    #[arg(long)]
    branches: bool,
}

pub fn run(args: &Args) -> Result<()> {
    if args.mode.records {
        return records(&args.path);
    }
    let (input, loader) = (args.input.open(&args.path)?, args.input.loader()?);
    let images = Images::new(&input.recording, &loader);
    let streams = selected_streams(&input.recording, args.stream.as_deref())?;
    Ok(write_buffered(&mut io::stdout().lock(), |out| {
        for (cause, _) in input.recording.losses().iter() {
            writeln!(out, "# lost: {cause}")?;
        }
        for stream in streams {
            writeln!(out, "# stream {}", OneLine(stream.name.as_ref()))?;
            let outcome = match stream.unsupported {
                Some(kind) if !args.mode.packets => {
                    go_on(writeln!(out, "# gap: {}", Cause::Unsupported(kind)))
                }
                _ if args.mode.packets => {
                    packets(&input.recording, stream.id, |packet| go_on(write_packet(&packet, out)))
                }
                _ => {
                    let selected: Vec<bool> = input
                        .recording
                        .binaries()
                        .iter()
                        .map(|b| args.input.selects(&b.path))
                        .collect();
                    follow(&images, stream.id, |flow| {
                        go_on(write_flow(flow, &args.mode, &selected, &images, out))
                    })
                }
            };
            outcome.break_value().map_or(Ok(()), Err)?;
        }
        Ok(())
    })?)
}

fn go_on(written: io::Result<()>) -> ControlFlow<io::Error> {
    written.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

fn selected_streams<'r>(recording: &'r Recording, name: Option<&str>) -> Result<Vec<&'r Stream>> {
    let is_selected =
        |stream: &&Stream| name.is_none_or(|name| stream.name.eq_ignore_ascii_case(name));
    let streams: Vec<&Stream> = recording.streams().iter().filter(is_selected).collect();
    ensure!(
        !recording.streams().is_empty(),
        "the recording holds no instruction trace; list it with --records"
    );
    let names: Vec<&str> = recording.streams().iter().map(|stream| stream.name.as_str()).collect();
    ensure!(
        !streams.is_empty(),
        "no stream has that name; choose from {}",
        OneLine(names.join(", ").as_ref())
    );
    Ok(streams)
}

fn write_flow(
    flow: Flow,
    mode: &Mode,
    selected: &[bool],
    images: &Images<'_>,
    out: &mut Sink<'_>,
) -> io::Result<()> {
    let is_selected = |location: Location| selected[location.binary.index()];
    match flow {
        Flow::Range { start, end, range } if mode.ranges && is_selected(range.start) => {
            writeln!(out, "{start:x} {end:x} {}", range.instructions)
        }
        Flow::Branch { from, to, branch }
            if mode.branches
                && (is_selected(branch.from) || branch.to.is_some_and(is_selected)) =>
        {
            writeln!(out, "{from:x} {to:x} {}", branch.kind)
        }
        Flow::Gap(cause) => writeln!(out, "# gap: {}", describe(cause, images)),
        Flow::Suspect(suspect) => writeln!(out, "# suspect: {suspect}"),
        Flow::Range { .. } | Flow::Branch { .. } => Ok(()),
    }
}

fn write_packet(listed: &ListedPacket<'_>, out: &mut Sink<'_>) -> io::Result<()> {
    const SHOWN: usize = 18;
    write!(out, "{:x} ", listed.offset)?;
    listed.bytes.iter().take(SHOWN).try_for_each(|byte| write!(out, "{byte:02x}"))?;
    if listed.bytes.len() > SHOWN {
        write!(out, "+{}", listed.bytes.len() - SHOWN)?;
    }
    match listed.packet {
        Packet::Etm(packet) => write!(out, " {packet:x?}")?,
        Packet::Pt(packet) => write!(out, " {packet:x?}")?,
    }
    match listed.time {
        Some(time) => writeln!(out, " {}.{:09}", time / 1_000_000_000, time % 1_000_000_000),
        None => writeln!(out),
    }
}

fn records(path: &Path) -> Result<()> {
    ensure!(!is_snapshot(path), "a snapshot has no records; use --packets, --ranges or --branches");
    let file = parse_perf_data(path).with_context(|| path.display().to_string())?;
    Ok(write_buffered(&mut io::stdout().lock(), |out| {
        let mut records = file.records();
        for raw in &mut records {
            write!(out, "{:x} {}", raw.offset, raw.kind)?;
            let Some((record, id)) = file.parse_record(&raw) else {
                writeln!(out, " damaged")?;
                continue;
            };
            for (name, value) in
                [("time", id.time), ("cpu", id.cpu.map(u64::from)), ("tid", id.tid.map(u64::from))]
            {
                value.map_or(Ok(()), |value| write!(out, " {name}={value}"))?;
            }
            write_fields(&record, out)?;
            writeln!(out)?;
        }
        if file.is_unfinished() || !records.unread().is_empty() {
            writeln!(out, "# {} at {:x}", Cause::DamagedFile, records.unread().start)?;
        }
        Ok(())
    })?)
}

fn write_fields(record: &Record<'_>, out: &mut Sink<'_>) -> io::Result<()> {
    match *record {
        Record::Mmap(Mmap { pid, start, length, offset, executable, build_id, path, .. }) => {
            let (pid, kind) = (pid.map_or(-1, i64::from), if executable { "code" } else { "data" });
            write!(
                out,
                " pid={pid} {kind} start={start:#x} length={length:#x} offset={offset:#x}"
            )?;
            build_id.map_or(Ok(()), |id| write!(out, " build_id={id}"))?;
            write!(out, " {}", path.escape_ascii())
        }
        Record::Comm { pid, tid, name, exec } => {
            write!(out, " thread={pid}/{tid} exec={exec} {}", name.escape_ascii())
        }
        Record::Fork(task) | Record::Exit(task) => {
            write!(
                out,
                " thread={}/{} parent={}/{}",
                task.pid, task.tid, task.parent_pid, task.parent_tid
            )
        }
        Record::Aux(aux) => {
            write!(out, " offset={:#x} size={:#x} flags={:#x}", aux.offset, aux.size, aux.flags)
        }
        Record::Sample(sample) => {
            write!(out, " ip={:#x} trace_bytes={}", sample.ip.unwrap_or(0), sample.aux.len())
        }
        Record::AuxtraceInfo { kind, .. } => write!(out, " kind={kind}"),
        Record::Auxtrace(trace) => write!(out, " {trace:?}"),
        Record::Other(_) => Ok(()),
        other => write!(out, " {other:?}"),
    }
}
