//! What a recording holds, and what it lost.

use std::path::Path;

use etmtrace_capture::recorder::{Recorder, Source};
use indicatif::{HumanBytes, HumanCount};

use crate::say;

pub fn print(recorder: &Recorder, path: &Path) {
    let (totals, source) = (recorder.totals(), recorder.source());
    let content = match source {
        Source::Timer => format!("{} samples", HumanCount(totals.samples)),
        _ => format!("{} of {} trace", HumanBytes(totals.trace_bytes), source.name()),
    };
    say(format_args!("recorded {content} to {}", path.display()));
    let truncation = match totals.trace_bytes {
        0 => {
            "the unit refuses a setting or another user has its sink; try without --set and --filter"
        }
        _ if totals.flushes > 0 => {
            "the sink was full; raise --buffer-size or lower --flush-interval"
        }
        _ => "a ring was full; raise --buffer-size, or trace less with --filter",
    };
    let lost_records = match source {
        Source::Timer => "a ring was full; raise --buffer-size or lower --frequency",
        _ => "a ring was full, so some code may not be found; record fewer targets",
    };
    let losses = [
        (totals.truncations, "truncations", truncation),
        (totals.holes, "holes", "the hardware skipped some trace"),
        (totals.lost_records, "lost records", lost_records),
        (totals.throttles, "throttles", "the kernel held the timer back; lower --frequency"),
        (totals.new_cpus, "missed CPUs", "they came online after recording began"),
        (totals.flushes, "flushes", "tracing paused briefly for each, to empty the shared sink"),
    ];
    for (count, what, why) in losses.into_iter().filter(|&(count, ..)| count > 0) {
        say(format_args!("  {what}: {} ({why})", HumanCount(count)));
    }
    if totals.kernel_is_hidden {
        say("  the kernel's addresses are hidden; run `sudo sysctl kernel.kptr_restrict=0`");
    }
}
