//! AutoFDO's text format, as create_llvm_prof and create_gcov read it with `--profiler=text`.

use std::io::{self, Write};

use etmtrace_decode::BranchKind;

use crate::counts::add_up;
use crate::{Edge, End, OneLine, Profile};

/// Writes ranges, sampled addresses and branches at file offsets, with 0 for an end outside the binary.
pub fn write(profile: &Profile, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "{}", profile.spans.len())?;
    for (span, times) in &profile.spans {
        writeln!(out, "{:x}-{:x}:{times}", span.first, span.last)?;
    }
    writeln!(out, "{}", profile.samples.len())?;
    for (offset, times) in &profile.samples {
        writeln!(out, "{offset:x}:{times}")?;
    }

    let offset = |end: End| if let End::Inside(offset) = end { offset.0 } else { 0 };
    let edges = profile.edges.iter().filter(|(edge, _)| is_program_flow(edge));
    let mut branches: Vec<((u64, u64), u64)> =
        edges.map(|&(edge, times)| ((offset(edge.from), offset(edge.to)), times)).collect();
    add_up(&mut branches);
    writeln!(out, "{}", branches.len())?;
    for ((from, to), times) in branches {
        writeln!(out, "{from:x}->{to:x}:{times}")?;
    }

    write!(out, "// build_id: 0x")?;
    for byte in profile.identity.build_id().map_or([0; 20], |id| *id.padded()) {
        write!(out, "{byte:02x}")?;
    }
    writeln!(out, "\n// {}\n", OneLine(&profile.path))
}

/// Converters take any branch to a function's first byte for a call, so an interrupt that
/// returned there would add one that never happened.
fn is_program_flow(edge: &Edge) -> bool {
    match edge.kind {
        BranchKind::Exception => false,
        BranchKind::ExceptionReturn => edge.from != End::Outside,
        _ => true,
    }
}
