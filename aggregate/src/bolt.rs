//! BOLT's pre-aggregated profile, for `perf2bolt --pa`.

use std::io::{self, Write};

use etmtrace_decode::ElfAddress;
use rustc_hash::FxHashMap;

use crate::counts::add_up;
use crate::text::Line;
use crate::{Execution, Unfit};

/// Taken branches and straight runs, at link-time addresses.
pub struct BoltProfile {
    branches: Vec<([Option<ElfAddress>; 2], u64)>,
    straights: Vec<((ElfAddress, ElfAddress), u64)>,
}

impl BoltProfile {
    /// Leaves out returns, which BOLT has no edges for, and runs outside its functions, as in the PLT.
    pub fn new(execution: &Execution<'_>) -> Result<Self, Unfit> {
        if !execution.has_branches {
            return Err(Unfit::NoBranches);
        }
        let table = execution.symbols.table();
        let transfers = execution.transfers.iter().filter(|transfer| !transfer.is_return());
        let mut branches: Vec<_> = transfers.map(|t| ([t.from, t.to], t.times)).collect();
        let runs = execution.runs.iter().map(|run| ((run.first, run.last), run.times));
        let mut straights: Vec<_> = runs.chain(fall_throughs(execution)).collect();
        straights.retain(|((first, last), _)| {
            first < last && table.at(*first).is_some_and(|symbol| symbol.addresses.contains(last))
        });
        if !table.is_complete || straights.is_empty() {
            return Err(Unfit::NoSymbols);
        }
        add_up(&mut branches);
        add_up(&mut straights);
        Ok(Self { branches, straights })
    }

    /// Writes `B` and `F` lines.
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let mut line = Line::default();
        for &(ends, times) in &self.branches {
            line.text("B ");
            for end in ends {
                match end {
                    Some(address) => line.hex(address.0).text(" "),
                    None => line.text("X:0 "),
                };
            }
            line.decimal(times).text(" 0\n").write(out)?;
        }
        for &((first, last), times) in &self.straights {
            line.text("F ").hex(first.0).text(" ").hex(last.0).text(" ");
            line.decimal(times).text("\n").write(out)?;
        }
        Ok(())
    }
}

/// BOLT counts the edges that a run crosses, and ours end at every branch, taken or not. These are
/// the steps from the end of one run to the start of the next: branches not taken, calls that
/// returned, and interruptions.
fn fall_throughs(execution: &Execution<'_>) -> Vec<((ElfAddress, ElfAddress), u64)> {
    let mut resumed: FxHashMap<ElfAddress, i128> = FxHashMap::default();
    let mut ended: FxHashMap<(ElfAddress, ElfAddress), i128> = FxHashMap::default();
    for run in &execution.runs {
        *resumed.entry(run.first).or_default() += i128::from(run.times);
        *ended.entry((run.last, run.end)).or_default() += i128::from(run.times);
    }
    for transfer in execution.transfers.iter().filter(|transfer| !transfer.is_return()) {
        if let Some(resumed) =
            transfer.to.filter(|_| transfer.from.is_some()).and_then(|to| resumed.get_mut(&to))
        {
            *resumed -= i128::from(transfer.times);
        }
    }
    let step = |((last, next), ended): ((ElfAddress, ElfAddress), i128)| {
        let jumps = execution.transfers_from(&(last..next)).iter().filter(|t| !t.kind.is_call());
        let stayed = ended - jumps.map(|jump| i128::from(jump.times)).sum::<i128>();
        let times = u64::try_from(stayed.min(*resumed.get(&next)?)).ok()?;
        (times > 0).then_some(((last, next), times))
    };
    ended.into_iter().filter_map(step).collect()
}
