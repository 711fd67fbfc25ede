//! Times `etmtrace record --source timer` beside `perf record` with the same event, as whole
//! commands. The tools take turns, so that a noisy machine disturbs them alike.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use etmtrace_fixtures::tools;

const ROUNDS: usize = 9;
const PERF: &str = "perf record -g -e cpu-clock:u -F 4000 --";
/// Without the build ids and the BPF thread, which are most of what perf waits for.
const LEAN_PERF: &str = "perf record -g -e cpu-clock:u -F 4000 -B -N --no-bpf-event --";

fn main() -> Result<()> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("record");
    std::fs::create_dir_all(&folder)?;
    let mut cc = Command::new("cc");
    cc.args(["-O2", "-pthread", "-fno-omit-frame-pointer", "-o", "busy"]);
    tools::run(cc.arg(tools::program("busy.c")).current_dir(&folder))?;
    let recorders: [Vec<&str>; 4] = [
        Vec::new(),
        vec![env!("CARGO_BIN_EXE_etmtrace"), "record", "--source", "timer", "-F", "4000", "--"],
        PERF.split(' ').collect(),
        LEAN_PERF.split(' ').collect(),
    ];
    println!("| Command | Alone | etmtrace | perf | perf, lean |\n|---|--:|--:|--:|--:|");
    for workload in ["true", "./busy count 1 5000000", "./busy count 2 5000000"] {
        let mut seconds = recorders.each_ref().map(|_| Vec::new());
        for _ in 0..ROUNDS {
            for (recorder, seconds) in recorders.iter().zip(&mut seconds) {
                let words: Vec<&str> =
                    recorder.iter().copied().chain(workload.split(' ')).collect();
                let start = Instant::now();
                tools::run(
                    Command::new(words[0])
                        .args(&words[1..])
                        .current_dir(&folder)
                        .env("HOME", &folder),
                )?;
                seconds.push(start.elapsed().as_secs_f64());
            }
        }
        let medians = seconds.map(|mut seconds| {
            seconds.sort_by(f64::total_cmp);
            format!("{:.3}", seconds[ROUNDS / 2])
        });
        println!("| `{workload}` | {} |", medians.join(" | "));
    }
    Ok(())
}
