//! Makes recordings of about a billion instructions, checks that `etmtrace decode` gives their true
//! counts, and times the whole command beside other decoders.
//!
//! `cargo bench` runs everything. Words after `--` keep only the cases whose name has them all,
//! and `alone` leaves out the other decoders.

mod measure;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use etmtrace_capture::perf_data::EtmRegisters;
use etmtrace_fixtures::workloads::Workload;
use etmtrace_fixtures::{
    Arch, EtmSetup, Module, PtSetup, Run, Scenario, Sink, Truth, Unit, peers, tools,
};
use measure::{Row, peak_megabytes, seconds};

struct Bench {
    folder: PathBuf,
    words: Vec<String>,
    with_peers: bool,
}

fn main() -> Result<()> {
    let mut words: Vec<String> =
        std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    let with_peers = words.extract_if(.., |word| word == "alone").count() == 0;
    let bench =
        Bench { folder: Path::new(env!("CARGO_TARGET_TMPDIR")).join("bench"), words, with_peers };
    fs::create_dir_all(&bench.folder)?;
    println!("{}", Row::HEADING);
    for workload in [Workload::Lua, Workload::Sqlite, Workload::Zstd] {
        let units = [("ETM framed", Sink::Etr), ("ETM raw", Sink::Trbe)];
        bench.workload(
            workload,
            Arch::Aarch64,
            &units.map(|(name, sink)| (name, Unit::Etm(EtmSetup::new(sink)))),
        )?;
    }
    bench.real_trace()?;
    for workload in [Workload::Lua, Workload::Sqlite, Workload::Zstd, Workload::Cc1] {
        let units =
            [("PT default", PtSetup::PERF_DEFAULT), ("PT noretcomp", PtSetup::UNCOMPRESSED)];
        bench.workload(
            workload,
            Arch::X86_64,
            &units.map(|(name, setup)| (name, Unit::Pt(setup))),
        )?;
    }
    Ok(())
}

impl Bench {
    fn wants(&self, name: &str) -> bool {
        self.words.iter().all(|word| name.contains(word))
    }

    fn workload(&self, workload: Workload, arch: Arch, units: &[(&str, Unit)]) -> Result<()> {
        let mut cases: Vec<(String, Unit, usize)> = units
            .iter()
            .map(|(kind, unit)| (format!("{} {kind}", workload.name()), *unit, 1))
            .collect();
        if workload == Workload::Sqlite {
            cases.push((format!("{} x10", cases[0].0), cases[0].1, 10));
        }
        cases.retain(|(name, ..)| self.wants(name));
        if cases.is_empty() {
            return Ok(());
        }
        let invocation = workload.prepare(arch, 1000, &self.folder)?;
        let arguments: Vec<&str> = invocation.arguments.iter().map(String::as_str).collect();
        let run = Run::trace(arch, &invocation.program, &arguments, &self.folder)?;
        let native = workload.prepare(Arch::X86_64, 1000, &self.folder)?;
        let native = seconds(Command::new(native.program).args(native.arguments), 5)?;
        for (name, unit, repeats) in cases {
            let recording = self.folder.join(name.replace(' ', "-") + ".data");
            let mut scenario = Scenario::single(&run);
            scenario.processes[0].programs = scenario.processes[0].programs.repeat(repeats);
            let truth = scenario.record(unit, &recording)?;
            fs::write(
                recording.with_extension("truth"),
                truth.binaries[&run.modules[0].path].autofdo(),
            )?;
            let mut row = self.measure(name, &recording, truth.instructions, Some(&truth))?;
            row.native = Some(native * repeats as f64);
            if self.with_peers && repeats == 1 {
                row.peers = self.peers(unit, &recording, &run.modules, truth.instructions)?;
            }
            println!("{row}");
        }
        Ok(())
    }

    fn measure(
        &self,
        name: String,
        input: &Path,
        instructions: u64,
        truth: Option<&Truth>,
    ) -> Result<Row> {
        let profiles = self.folder.join("profiles/");
        let decode = |jobs: &str| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_etmtrace"));
            command.arg("decode").arg(input).args(["--jobs", jobs, "-o"]).arg(&profiles);
            command
        };
        for jobs in ["1", "2"] {
            let _ = fs::remove_dir_all(&profiles);
            tools::run(decode(jobs).args(truth.map(|_| "--strict")))?;
            for (path, counts) in truth.iter().flat_map(|truth| &truth.binaries) {
                let file =
                    profiles.join(path.file_name().unwrap_or_default()).with_added_extension("txt");
                ensure!(
                    fs::read_to_string(&file)?.starts_with(&counts.autofdo()),
                    "{name}: {} is wrong",
                    file.display()
                );
            }
        }
        let size =
            fs::metadata(if input.is_dir() { input.join("cstrace.bin") } else { input.into() })?
                .len();
        Ok(Row {
            name,
            instructions,
            megabytes: size as f64 / 1e6,
            seconds: [seconds(&mut decode("1"), 9)?, seconds(&mut decode("2"), 9)?],
            peak_megabytes: [peak_megabytes(&decode("1"))?, peak_megabytes(&decode("2"))?],
            native: None,
            peers: Vec::new(),
        })
    }

    fn peers(
        &self,
        unit: Unit,
        recording: &Path,
        modules: &[Module],
        instructions: u64,
    ) -> Result<Vec<(&'static str, Option<f64>)>> {
        let trace = peers::extract_trace(recording)?;
        let times = match unit {
            Unit::Etm(setup) => {
                let id = (setup.sink == Sink::Etr).then(|| setup.trace_id(0));
                let opencsd =
                    peers::opencsd(&trace, id, &setup.registers(), modules, &self.folder)?;
                vec![("OpenCSD", Some(measure::reference(opencsd, instructions)?))]
            }
            Unit::Pt(setup) => {
                let rival = if setup.return_compression { "ptcov" } else { "iptr" };
                let mut times = vec![
                    (rival, seconds(&mut peers::rust_peer(rival, &trace, modules)?, 3).ok()),
                    (
                        "libipt",
                        Some(measure::reference(
                            peers::libipt(&trace, modules, &self.folder)?,
                            instructions,
                        )?),
                    ),
                ];
                if setup.return_compression {
                    let mut inject = Command::new("perf");
                    inject
                        .args(["inject", "--itrace=i100000il", "--strip", "-i"])
                        .arg(recording)
                        .arg("-o")
                        .arg(&trace);
                    times.push(("perf inject", Some(seconds(&mut inject, 1)?)));
                }
                times
            }
        };
        fs::remove_file(trace)?;
        Ok(times)
    }

    /// A megabyte of real trace of a compiler, where the caches have little time to pay off.
    fn real_trace(&self) -> Result<()> {
        const NAME: &str = "bugfix-exact-match ETM framed";
        const INSTRUCTIONS: u64 = 7_581_461;
        let snapshot = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../shared/corpus/arm/snapshots/bugfix-exact-match");
        if !self.wants(NAME) {
            return Ok(());
        }
        if !snapshot.exists() {
            eprintln!("{NAME} is left out: {} is missing", snapshot.display());
            return Ok(());
        }
        let mut row = self.measure(NAME.into(), &snapshot, INSTRUCTIONS, None)?;
        if self.with_peers {
            let dumps = [
                ("cc1.init_dump.bin", 0x40_01d8),
                ("cc1.text_dump.bin", 0x40_0200),
                ("cc1__libc_freeres_fn_dump.bin", 0x5c_e9c0),
                ("cc1__libc_thread_freeres_fn_dump.bin", 0x5c_f610),
                ("cc1.fini_dump.bin", 0x5c_f700),
            ];
            let module = |(file, address): (&str, u64)| {
                let path = snapshot.join(file);
                Ok(Module { offsets: 0..fs::metadata(&path)?.len(), path, build_id: None, address })
            };
            let modules = dumps.into_iter().map(module).collect::<Result<Vec<Module>>>()?;
            let registers = EtmRegisters {
                configr: 1,
                idr0: 0x2800_0ea1,
                idr1: 0x4100_f403,
                idr2: 0x488,
                idr8: 0,
                devarch: 0,
            };
            let opencsd = || {
                peers::opencsd(
                    &snapshot.join("cstrace.bin"),
                    Some(0x12),
                    &registers,
                    &modules,
                    &self.folder,
                )
            };
            measure::reference(opencsd()?, INSTRUCTIONS)?;
            row.peers.push(("OpenCSD", Some(seconds(&mut opencsd()?, 9)?)));
        }
        println!("{row}");
        Ok(())
    }
}
