//! An order of functions for the linker, which keeps hot code together and callees near callers.

use std::cmp::Reverse;
use std::io::{self, Write};

use rustc_hash::FxHashSet;

use crate::counts::add_up;
use crate::symbols::Symbol;
use crate::text::write_name;
use crate::{Execution, Unfit};

/// A cluster is kept within one huge page, with room to spare.
const LARGEST_CLUSTER: u64 = 1 << 20;
/// A callee that would thin its caller's cluster out by more than this stays apart.
const GREATEST_DILUTION: f64 = 8.0;

/// The names of the functions that ran.
pub struct SymbolOrder<'a>(Vec<&'a [u8]>);

#[derive(Default)]
struct Cluster {
    members: Vec<usize>,
    size: u64,
    executed: f64,
}

impl Cluster {
    fn density(&self) -> f64 {
        self.executed / self.size.max(1) as f64
    }
}

impl<'a> SymbolOrder<'a> {
    /// Clusters call chains: from the densest function down, each joins its commonest caller.
    pub fn new(execution: &Execution<'a>) -> Result<Self, Unfit> {
        let table = execution.symbols.table();
        let mut ran: Vec<&Symbol> =
            execution.runs.iter().filter_map(|run| table.at(run.first)).collect();
        ran.dedup();
        if ran.is_empty() || !table.is_complete {
            return Err(Unfit::NoSymbols);
        }
        let alone = |(index, symbol): (usize, &&Symbol)| Cluster {
            members: vec![index],
            size: symbol.addresses.end.0 - symbol.addresses.start.0,
            executed: execution.within(&symbol.addresses).bytes as f64,
        };
        let mut clusters: Vec<Cluster> = ran.iter().enumerate().map(alone).collect();
        let mut cluster_of: Vec<usize> = (0..ran.len()).collect();
        let mut densest = cluster_of.clone();
        densest.sort_by(|&a, &b| clusters[b].density().total_cmp(&clusters[a].density()));

        let callers = commonest_callers(execution, &ran);
        for function in densest {
            let Some(caller) = callers[function] else { continue };
            let (from, into) = (cluster_of[function], cluster_of[caller]);
            let Ok([callee, caller]) = clusters.get_disjoint_mut([from, into]) else { continue };
            let size = caller.size.saturating_add(callee.size);
            let executed = caller.executed + callee.executed;
            if size <= LARGEST_CLUSTER
                && executed / size as f64 * GREATEST_DILUTION >= caller.density()
            {
                let members = std::mem::take(callee).members;
                members.iter().for_each(|&member| cluster_of[member] = into);
                caller.members.extend(members);
                (caller.size, caller.executed) = (size, executed);
            }
        }
        clusters.sort_by(|a, b| b.density().total_cmp(&a.density()));
        let names = clusters
            .iter()
            .flat_map(|cluster| &cluster.members)
            .map(|&index| table.name(ran[index]));
        let mut seen = FxHashSet::default();
        Ok(Self(names.filter(|&name| seen.insert(name)).collect()))
    }

    /// Writes one name a line, for lld's `--symbol-ordering-file`.
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        self.0.iter().try_for_each(|name| {
            write_name(out, name, |index| index == 0 && name[0] == b'#')?;
            out.write_all(b"\n")
        })
    }
}

/// For each of the sorted functions that `ran`, the index of the one that called it most.
fn commonest_callers(execution: &Execution<'_>, ran: &[&Symbol]) -> Vec<Option<usize>> {
    let mut calls = Vec::new();
    for (caller, symbol) in ran.iter().enumerate() {
        for transfer in
            execution.transfers_from(&symbol.addresses).iter().filter(|t| !t.is_return())
        {
            if let Some(to) = transfer.to.filter(|to| !symbol.addresses.contains(to))
                && let Ok(callee) =
                    ran.binary_search_by_key(&execution.past_stub(to), |s| s.addresses.start)
                && !execution.symbols.table().is_fragment(ran[callee])
            {
                calls.push(((callee, caller), transfer.times));
            }
        }
    }
    add_up(&mut calls);
    calls.sort_by_key(|&(_, times)| Reverse(times));
    let mut callers = vec![None; ran.len()];
    calls.into_iter().for_each(|((callee, caller), _)| _ = callers[callee].get_or_insert(caller));
    callers
}
