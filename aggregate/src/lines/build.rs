//! Attributes what ran to source lines.

use etmtrace_decode::ElfAddress;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::{Body, Dialect, LineProfile};
use crate::execution::Transfer;
use crate::symbols::{Compiler, Function, Functions, Name};
use crate::{Execution, Unfit};

struct Builder<'a> {
    execution: &'a Execution<'a>,
    functions: &'a Functions,
    dialect: Dialect,
    /// How often each function was reached by a call or from another function, by its entry.
    arrivals: FxHashMap<ElfAddress, u64>,
}

impl LineProfile {
    /// A profile for LLVM.
    pub fn for_llvm(execution: &Execution<'_>) -> Result<Self, Unfit> {
        let is_flow_sensitive = execution.symbols.table().is_flow_sensitive;
        Self::new(execution, |_| {
            if is_flow_sensitive { Dialect::FlowSensitiveLlvm } else { Dialect::Llvm }
        })
    }

    /// A profile for the GCC with this major version. By default that is the one that compiled
    /// most of what ran, or failing that GCC 12.
    pub fn for_gcc(execution: &Execution<'_>, version: Option<u32>) -> Result<Self, Unfit> {
        Self::new(execution, |functions| {
            let mut shares = std::collections::BTreeMap::<u32, u128>::new();
            for function in functions.list() {
                if let Compiler::Gcc(version) = function.compiler {
                    *shares.entry(version).or_default() +=
                        u128::from(execution.within(&function.ranges[0]).bytes);
                }
            }
            let found =
                shares.into_iter().max_by_key(|&(_, share)| share).map(|(version, _)| version);
            Dialect::Gcc(version.or(found).unwrap_or(12))
        })
    }

    fn new(
        execution: &Execution<'_>,
        dialect: impl FnOnce(&Functions) -> Dialect,
    ) -> Result<Self, Unfit> {
        let symbols = execution.symbols;
        let starts: Vec<ElfAddress> = execution.runs.iter().map(|run| run.first).collect();
        let functions = symbols.functions(&starts);
        let dialect = dialect(&functions);
        let mut builder =
            Builder { execution, functions: &functions, dialect, arrivals: FxHashMap::default() };
        builder.count_arrivals();
        let placed = functions.list().par_iter().filter(|function| function.has_lines());
        let bodies: Vec<(Name, Body)> =
            placed.filter_map(|function| builder.body(function)).collect();

        let executed = execution.within(&(ElfAddress(0)..ElfAddress(u64::MAX))).bytes;
        let mut stretches = functions.list().iter().flat_map(|function| &function.stretches);
        let has_discriminators = stretches.any(|stretch| stretch.position.discriminator != 0);
        let mut profile =
            Self { dialect, has_discriminators, executed, unplaced: executed, ..Self::default() };
        for (name, body) in bodies {
            profile.unplaced = profile.unplaced.saturating_sub(body.total);
            // Clones of a function each took a share of its calls.
            profile.functions.entry(name).or_default().merge(body, u64::saturating_add);
        }
        if profile.functions.is_empty() {
            let flags = symbols.compiler().profiling_flags();
            return Err(match (functions.problems.first(), symbols.debug_path()) {
                (Some(problem), _) => problem.clone().into(),
                (None, Some(_)) => Unfit::NoLines(flags),
                (None, None) => Unfit::NoDebugInfo(flags),
            });
        }
        let files = symbols.debug_path().map(Into::into).into_iter().chain(functions.files);
        Ok(Self { files: files.collect(), problems: functions.problems, ..profile })
    }

    /// Lists the binary's functions that never ran, so that LLVM moves them out of the way.
    pub fn mark_cold(&mut self, execution: &Execution<'_>) {
        let table = execution.symbols.table();
        let name = |symbol| self.dialect.plain_name(table.name(symbol));
        let (ran, unused): (Vec<_>, Vec<_>) =
            table.symbols().iter().partition(|symbol| execution.within(&symbol.addresses).peak > 0);
        self.never_ran = unused.into_iter().map(|symbol| name(symbol).into()).collect();
        ran.into_iter().for_each(|symbol| _ = self.never_ran.remove(name(symbol)));
    }
}

impl Builder<'_> {
    fn count_arrivals(&mut self) {
        for transfer in &self.execution.transfers {
            if let Some(function) = transfer.to.and_then(|to| self.functions.at(to))
                && transfer.to == Some(function.entry())
                && !is_loop(function, transfer)
            {
                let arrivals = self.arrivals.entry(function.entry()).or_default();
                *arrivals = arrivals.saturating_add(transfer.times);
            }
        }
    }

    fn body(&self, function: &Function) -> Option<(Name, Body)> {
        let place = |scope: usize, position| {
            self.dialect.place(function.compiler, &function.scopes[scope], position)
        };
        let mut bodies = vec![Body::default(); function.scopes.len()];
        for stretch in &function.stretches {
            let (covered, body) =
                (self.execution.within(&stretch.addresses), &mut bodies[stretch.scope]);
            let (place, rounds) = place(stretch.scope, stretch.position);
            let line = body.lines.entry(place).or_default();
            line.count = line.count.max(covered.peak.saturating_mul(rounds));
            body.total = body.total.saturating_add(covered.bytes);
        }
        let mut loops = 0_u64;
        for transfer in
            function.ranges.iter().flat_map(|range| self.execution.transfers_from(range))
        {
            if is_loop(function, transfer) {
                loops = loops.saturating_add(transfer.times);
            } else if let Some(callee) = self.callee(function, transfer)
                && let Some(stretch) = transfer.from.and_then(|from| function.stretch_at(from))
            {
                let line =
                    bodies[stretch.scope].lines.entry(place(stretch.scope, stretch.position).0);
                line.or_default().add_call(callee, transfer.times);
            }
        }
        for scope in function.scopes.iter().skip(1).rev() {
            let (body, (caller, call)) = (bodies.pop()?, scope.caller?);
            if body != Body::default() && !scope.name.is_empty() {
                let site = (place(caller, call).0, self.dialect.name(&scope.name));
                bodies[caller].total = bodies[caller].total.saturating_add(body.total);
                // Copies from unrolling already count every round, through their discriminators.
                bodies[caller].inlined.entry(site).or_default().merge(body, u64::max);
            }
        }
        let body = Body { entries: self.entries(function, loops), ..bodies.pop()? };
        Some((self.name(function), body)).filter(|(name, body)| !name.is_empty() && body.total > 0)
    }

    /// The first instruction runs once for each entry, whoever made it, and for each of `loops`.
    fn entries(&self, function: &Function, loops: u64) -> u64 {
        let (entry, table) = (function.entry(), self.execution.symbols.table());
        if table.at(entry).is_some_and(|symbol| table.is_fragment(symbol)) {
            return 0;
        }
        if !self.execution.has_branches {
            return self
                .execution
                .runs_from(&function.ranges[0])
                .first()
                .map_or(0, |run| run.times);
        }
        let started = self.execution.within(&(entry..entry.plus(1))).peak.saturating_sub(loops);
        started.max(self.arrivals.get(&entry).copied().unwrap_or(0))
    }

    /// The function that `transfer` calls or tail-calls, if it does.
    fn callee(&self, caller: &Function, transfer: &Transfer) -> Option<Name> {
        let is_inside = |to| caller.ranges.iter().any(|range| range.contains(to));
        let to = transfer.to.as_ref().filter(|to| transfer.kind.is_call() || !is_inside(to));
        let to = self.execution.past_stub(*to.filter(|_| !transfer.is_return())?);
        let table = self.execution.symbols.table();
        let symbol = table.at(to).filter(|symbol| symbol.addresses.start == to);
        let name = match self.functions.at(to) {
            _ if symbol.is_some_and(|symbol| table.is_fragment(symbol)) => return None,
            Some(callee) => (callee.entry() == to).then(|| self.name(callee))?,
            None => self.dialect.plain_name(table.name(symbol?)).into(),
        };
        Some(name).filter(|name| !name.is_empty())
    }

    /// GCC gives C++ functions that are local to a file no linkage name, though they have one.
    fn name(&self, function: &Function) -> Name {
        let (name, table) = (&function.scopes[0].name, self.execution.symbols.table());
        match table.at(function.entry()).map(|symbol| table.name(symbol)) {
            Some(symbol) if symbol.starts_with(b"_Z") && !name.starts_with(b"_Z") => {
                self.dialect.plain_name(symbol).into()
            }
            _ => self.dialect.name(name),
        }
    }
}

/// Whether `transfer` is `function` jumping back to its own first byte.
fn is_loop(function: &Function, transfer: &Transfer) -> bool {
    transfer.to == Some(function.entry())
        && !transfer.kind.is_call()
        && transfer
            .from
            .is_some_and(|from| function.ranges.iter().any(|range| range.contains(&from)))
}
