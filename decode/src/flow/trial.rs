//! Chooses among the mappings or threads that a stretch of trace may belong to.
//!
//! The coming trace is followed in each. Wrong code rarely lasts more than a few packets.

use super::graph::Block;
use super::machine::Machine;
use super::tally::Branch;
use super::walker::{Code, Sink};
use super::{Input, Stepper};
use crate::space::View;
use crate::{Cause, Location, RunAddress, Suspect};

/// How many visits to the kernel a trial looks past, when the stretch before them fits several.
const LATER_STRETCHES: usize = 8;

struct Runner<P: Stepper> {
    view: View,
    machine: Machine<P>,
    probe: Probe,
}

impl<P: Stepper> Runner<P> {
    fn has_left_its_view(&self) -> bool {
        self.machine.core.0.view != self.view || self.machine.core.0.rivals.is_some()
    }
}

/// The view that `ahead` fits best. `views` has the likeliest first; of epochs, the newest.
pub(super) fn best_fit<P: Stepper>(
    machine: &Machine<P>,
    views: &[View],
    ahead: &[u8],
    code: &mut Code<'_>,
    sink: &mut impl Sink,
) -> View {
    let start = |&view: &View| {
        let mut machine = machine.fork();
        machine.core.0.view = view;
        Runner { view, machine, probe: Probe::default() }
    };
    let mut trial = Trial { runners: views.iter().map(start).collect(), ahead };
    let goes_on = trial.run_stretch(code);
    // A view whose binary is missing is never contradicted, but nor does anything bear it out.
    trial.keep(|runner| runner.probe.ran() && !runner.probe.found_no_code);
    let likeliest = &trial.runners[0];
    let (view, path) = (likeliest.view, likeliest.probe.path);
    if trial.runners.iter().all(|runner| runner.probe.path == path) && path != 0
        || trial.runners.len() == 1
    {
        return view;
    }
    let are_epochs = trial.runners.iter().all(|runner| runner.view.is_same_process(&view));
    if goes_on
        && are_epochs
        && let Some(before_exec) = trial.look_further(code)
    {
        return before_exec;
    }
    if path != 0 {
        sink.suspect(Suspect::Ambiguous);
    }
    trial.runners[0].view
}

struct Trial<'b, P: Stepper> {
    runners: Vec<Runner<P>>,
    ahead: &'b [u8],
}

impl<P: Stepper> Trial<'_, P> {
    /// Drops the runners that fail `test`, unless all do. Says whether any passed.
    fn keep(&mut self, test: impl Fn(&Runner<P>) -> bool) -> bool {
        let any = self.runners.iter().any(&test);
        self.runners.retain(|runner| !any || test(runner));
        any
    }

    /// Follows the trace until the thread enters the kernel, and says whether it got there with
    /// more than one runner left.
    fn run_stretch(&mut self, code: &mut Code<'_>) -> bool {
        while self.runners.len() > 1 && !self.ahead.is_empty() {
            let input = Input { bytes: self.ahead, is_last: false };
            let steps =
                self.runners.iter_mut().map(|r| r.machine.step_in_view(input, code, &mut r.probe));
            let Some(length) = steps.flatten().map(|step| step.length).max() else { break };
            self.ahead = &self.ahead[length..];
            if !self.keep(|runner| !runner.probe.contradicted) {
                break;
            }
            if self.runners.iter().any(Runner::has_left_its_view) {
                return self.runners.len() > 1;
            }
        }
        false
    }

    /// Narrows the runners down by later stretches. That proves nothing, since the code may have
    /// changed in between; but if one of them is a program's start, this gives the view before it.
    fn look_further(&mut self, code: &mut Code<'_>) -> Option<View> {
        let oldest = self.runners.last()?.view;
        let mut stretches = 0;
        while stretches < LATER_STRETCHES {
            for Runner { view, machine, probe } in &mut self.runners {
                if machine.core.0.view.is_same_process(view) {
                    machine.core.0.view = *view;
                }
                *probe = Probe::default();
            }
            let goes_on = self.run_stretch(code);
            let starts_program = |at: Location| {
                code.graph.images.get(at.binary).is_ok_and(|image| image.start == Some(at.offset))
            };
            let firsts = || self.runners.iter().filter_map(|runner| runner.probe.first);
            if firsts().any(starts_program) {
                return Some(oldest);
            }
            stretches += usize::from(firsts().next().is_some());
            if !goes_on {
                break;
            }
        }
        None
    }
}

/// Watches a trial run.
#[derive(Default)]
pub(super) struct Probe {
    /// The first instruction that ran.
    first: Option<Location>,
    /// A hash of the blocks that ran, or 0 if none did.
    path: u64,
    pub found_no_code: bool,
    contradicted: bool,
}

impl Probe {
    pub fn ran(&self) -> bool {
        self.first.is_some()
    }
}

impl Sink for Probe {
    fn ran(&mut self, _: RunAddress, block: &Block, _: bool) {
        self.first.get_or_insert(block.start);
        self.path = (self.path.rotate_left(29) ^ u64::from(block.id) << 1)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            | 1;
    }

    fn branched(&mut self, _: RunAddress, _: RunAddress, _: Branch) {}

    fn gap(&mut self, cause: Cause) {
        let unreadable = matches!(cause, Cause::NoImage(_) | Cause::UnknownThread | Cause::Guest);
        let impossible = !unreadable && (cause.binary().is_some() || cause == Cause::Unmapped);
        self.found_no_code |= unreadable || impossible;
        self.contradicted |= impossible;
    }

    fn lost(&mut self, _: Cause, _: usize) {}

    fn suspect(&mut self, suspect: Suspect) {
        self.contradicted |= suspect != Suspect::Ambiguous;
    }
}
