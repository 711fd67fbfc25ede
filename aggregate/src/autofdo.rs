//! AutoFDO's text format, as create_llvm_prof and create_gcov read it with `--profiler=text`.

use std::io::{self, Write};

use etmtrace_decode::{FileOffset, Image};

use crate::counts::add_up;
use crate::text::Line;
use crate::{End, OneLine, Profile, Scale};

/// How addresses and counts are written.
#[derive(Clone, Copy)]
pub struct Style<'a> {
    /// With the binary, addresses are counted from its first loaded segment, as create_llvm_prof
    /// and create_gcov 0.19 expect. Without it, they are file offsets.
    pub from_first_segment: Option<&'a Image>,
    /// What counts are divided by.
    pub scale: Scale,
}

/// Writes exact ranges, sampled addresses and branches at file offsets, with 0 for an end outside
/// the binary.
pub fn write(profile: &Profile, out: &mut impl Write) -> io::Result<()> {
    write_styled(profile, Style { from_first_segment: None, scale: Scale::NONE }, out)
}

/// The same in another style.
pub fn write_styled(profile: &Profile, style: Style<'_>, out: &mut impl Write) -> io::Result<()> {
    let address = |offset: FileOffset| match style.from_first_segment {
        Some(image) => image.address(offset).map_or(0, |at| at.0.wrapping_sub(image.base.0)),
        None => offset.0,
    };
    let mut line = Line::default();
    let mut end = |line: &mut Line, times: Option<u64>| {
        times.iter().for_each(|&times| _ = line.text(":").decimal(style.scale.apply(times)));
        line.text("\n").write(out)
    };
    end(line.decimal(profile.spans.len() as u64), None)?;
    for &(span, times) in &profile.spans {
        end(line.hex(address(span.first)).text("-").hex(address(span.last)), Some(times))?;
    }
    end(line.decimal(profile.samples.len() as u64), None)?;
    for &(offset, times) in &profile.samples {
        end(line.hex(address(offset)), Some(times))?;
    }

    let address = |end: End| end.offset().map_or(0, address);
    let edges = profile.edges.iter().filter(|(edge, _)| edge.is_program_flow());
    let mut branches: Vec<((u64, u64), u64)> =
        edges.map(|&(edge, times)| ((address(edge.from), address(edge.to)), times)).collect();
    add_up(&mut branches);
    end(line.decimal(branches.len() as u64), None)?;
    for ((from, to), times) in branches {
        end(line.hex(from).text("->").hex(to), Some(times))?;
    }

    write!(out, "// build_id: 0x")?;
    for byte in profile.identity.build_id().map_or([0; 20], |id| *id.padded()) {
        write!(out, "{byte:02x}")?;
    }
    writeln!(out, "\n// {}\n", OneLine(&profile.path))
}
