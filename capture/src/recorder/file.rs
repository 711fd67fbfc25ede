//! Writes what a recorder drains as a perf.data.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Seek, Write};
use std::os::unix::ffi::OsStringExt;

use super::{Captured, Error, Recorder, Role, Scope, Source, existing, machine};
use crate::BuildId;
use crate::perf_data::{BuildIdEntry, Features, Mmap, Record, RecordKind, SampleId, Writer};

/// A perf.data in the making. After each drain it is a readable recording, even if never finished.
pub struct RecordingFile<W: Write + Seek> {
    writer: Writer<BufWriter<W>>,
    /// The first build seen at each path.
    build_ids: BTreeMap<Vec<u8>, Option<BuildId>>,
}

impl<W: Write + Seek> RecordingFile<W> {
    /// Writes the header. Unlike `etmtrace decode`, perf reads the file only once it is finished.
    pub fn new(out: W, recorder: &Recorder) -> io::Result<Self> {
        let (out, vdso) = (BufWriter::with_capacity(256 << 10, out), existing::vdso());
        let mut writer = Writer::with_vdso(out, recorder.attrs.clone(), vdso.unwrap_or_default())?;
        writer.flush()?;
        Ok(Self { writer, build_ids: BTreeMap::new() })
    }

    /// Drains `recorder` into the file. A failure to write is an [`Error::Output`].
    pub fn drain(&mut self, recorder: &mut Recorder) -> Result<(), Error> {
        let mut is_empty = true;
        recorder.drain(|captured| {
            is_empty = false;
            self.write(captured)
        })?;
        if is_empty {
            return Ok(());
        }
        // This tells perf that it may sort and process what came before the previous one.
        let round = Record::Other(RecordKind::FINISHED_ROUND);
        let written = self.writer.write(0, &round, &SampleId::default());
        written.and_then(|()| self.writer.flush()).map_err(Error::Output)
    }

    fn write(&mut self, captured: &Captured<'_>) -> io::Result<()> {
        if let Record::Mmap(Mmap { pid: Some(pid), start, length, path, build_id, .. }) =
            captured.record
            && !self.build_ids.contains_key(path)
        {
            let read = || existing::mapped_build_id(pid, start, start.saturating_add(length), path);
            self.build_ids.insert(path.to_vec(), build_id.or_else(read));
        }
        match &captured.raw {
            Some(raw) => self.writer.copy(raw),
            None => self.writer.write(0, &captured.record, &captured.id),
        }
    }

    /// Stops `recorder`, drains the rest and completes the file.
    pub fn finish(mut self, recorder: &mut Recorder) -> Result<W, Error> {
        recorder.stop()?;
        self.drain(recorder)?;
        if let count @ 1.. = recorder.lost_at_stop.saturating_sub(recorder.totals.lost_records) {
            let id =
                SampleId { time: Some(recorder.latest_time), cpu: Some(0), ..SampleId::default() };
            self.writer.write(0, &Record::Lost { count }, &id).map_err(Error::Output)?;
        }
        for (event, attr) in recorder.attrs.iter().enumerate() {
            self.writer.set_ids(event, &attr.ids);
        }
        let mut features = Features::default();
        let entries = self
            .build_ids
            .into_iter()
            .filter_map(|(path, id)| Some(BuildIdEntry { path, id: id? }));
        features.build_ids = entries.collect();
        features.arch = rustix::system::uname().machine().to_bytes().into();
        features.command_line = std::env::args_os().map(OsStringExt::into_vec).collect();
        features.event_names =
            recorder.plan.events.iter().map(|&(role, _)| name(role, recorder)).collect();
        if recorder.source() != Source::Timer {
            features.cpu_id = machine::cpu_id().unwrap_or_default().into();
            features.pmus = vec![(recorder.plan.main().pmu, recorder.source().name().into())];
        }
        let out = self.writer.finish(&features).map_err(Error::Output)?;
        out.into_inner().map_err(|error| Error::Output(error.into_error()))
    }
}

/// An event's name in perf's syntax.
fn name(role: Role, recorder: &Recorder) -> String {
    let source = recorder.source();
    let scope = match recorder.plan.config.scope {
        Scope::User => "u",
        Scope::Kernel => "k",
        Scope::Both => "uk",
    };
    match role {
        Role::Main if source == Source::Timer => format!("{}:{scope}", source.name()),
        Role::Main => format!("{}//{scope}", source.name()),
        Role::SideBand => "dummy:u".into(),
        Role::Sleeps => "context-switches".into(),
        Role::Pause => format!("cpu-clock/aux-action=pause/{scope}"),
        Role::Resume => format!("cpu-clock/aux-action=resume/{scope}"),
    }
}
