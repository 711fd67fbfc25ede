//! Follows processes and threads through the side-band.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{AddressSpaces, Change, Mapping, Moment, Process};

/// The process that a pid stands for at present.
struct Current {
    process: u32,
    living_threads: FxHashSet<u32>,
}

pub(crate) struct SpacesBuilder {
    spaces: AddressSpaces,
    pids: FxHashMap<u32, Current>,
    /// The moment of the changes that follow.
    pub now: Moment,
}

impl SpacesBuilder {
    pub fn new() -> Self {
        let spaces =
            AddressSpaces { processes: vec![Process::default()], threads: FxHashMap::default() };
        Self { spaces, pids: FxHashMap::default(), now: 0 }
    }

    /// Maps code into process `pid`, or into the kernel.
    pub fn map(&mut self, pid: Option<u32>, mapping: Mapping) {
        let process = pid.map_or(0, |pid| self.add_thread(pid, None));
        if mapping.start < mapping.end {
            self.change(process, Change::Map(mapping));
        }
    }

    pub fn exec(&mut self, pid: u32) {
        let process = self.add_thread(pid, Some(pid));
        self.change(process, Change::Exec);
    }

    /// Starts a new process with a copy of its parent's mappings.
    pub fn fork(&mut self, pid: u32, parent_pid: u32) {
        let parent = self.pids.get(&parent_pid).map(|parent| {
            (parent.process, self.spaces.processes[parent.process as usize].changes.len())
        });
        self.start_process(pid, parent);
    }

    /// The mappings outlive the thread, because its trace is written after its exit.
    pub fn exit(&mut self, pid: u32, tid: u32) {
        if let Some(current) = self.pids.get_mut(&pid) {
            current.living_threads.remove(&tid);
        }
    }

    /// Notes that a thread is alive. A pid whose threads have all exited is a new process.
    pub fn add_thread(&mut self, pid: u32, tid: Option<u32>) -> u32 {
        if self.pids.get(&pid).is_none_or(|current| current.living_threads.is_empty()) {
            self.start_process(pid, None);
        }
        let current = self.pids.get_mut(&pid).expect("the process was just started");
        let process = current.process;
        if let Some(tid) = tid {
            current.living_threads.insert(tid);
            self.assign(tid, process);
        }
        process
    }

    /// Notes a thread that was only mentioned in passing, perhaps after its exit.
    pub fn mention_thread(&mut self, pid: u32, tid: u32) {
        if let Some(current) = self.pids.get(&pid) {
            self.assign(tid, current.process);
        }
    }

    pub fn finish(self) -> AddressSpaces {
        self.spaces
    }

    fn start_process(&mut self, pid: u32, parent: Option<(u32, usize)>) {
        let process = self.spaces.processes.len() as u32;
        self.spaces.processes.push(Process { parent, ..Process::default() });
        self.pids.insert(pid, Current { process, living_threads: [pid].into_iter().collect() });
        self.assign(pid, process);
    }

    fn assign(&mut self, tid: u32, process: u32) {
        let owners = self.spaces.threads.entry(tid).or_default();
        if owners.last().is_none_or(|&(_, owner)| owner != process) {
            owners.push((self.now + 1, process));
        }
    }

    fn change(&mut self, process: u32, change: Change) {
        self.spaces.processes[process as usize].changes.push((self.now, change));
    }
}
