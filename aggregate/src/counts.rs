//! Exact counts for each binary, added up over recordings.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use etmtrace_capture::BuildId;
use etmtrace_decode::{BinaryId, BranchKind, Decoded, FileOffset, Images, InBinary, Location};

/// What makes two mappings the same binary: the build id, or without one the path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Identity {
    /// The same code, under whatever paths.
    BuildId(BuildId),
    /// A file that has no build id.
    Path(PathBuf),
}

impl Identity {
    /// A recording that lacks the binary's build id takes that of the file found for it.
    pub fn of(images: &Images<'_>, id: BinaryId) -> Self {
        let binary = images.recording().binary(id);
        let build_id = binary.build_id.or_else(|| images.get(id).ok()?.build_id);
        build_id.map_or_else(|| Self::Path(binary.path.clone()), Self::BuildId)
    }

    /// The build id, if that is the identity.
    pub fn build_id(&self) -> Option<BuildId> {
        if let Self::BuildId(id) = self { Some(*id) } else { None }
    }
}

/// Instructions that ran in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    /// The first instruction.
    pub first: FileOffset,
    /// The last instruction.
    pub last: FileOffset,
}

/// One end of a branch, seen from one binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    /// In another binary, or in none.
    Outside,
    /// In this binary.
    Inside(FileOffset),
}

impl End {
    /// Its place, if it is in this binary.
    pub fn offset(self) -> Option<FileOffset> {
        if let Self::Inside(offset) = self { Some(offset) } else { None }
    }
}

/// A taken branch with at least one end in the binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Edge {
    /// The branch instruction.
    pub from: End,
    /// Its target.
    pub to: End,
    /// What kind of instruction it is.
    pub kind: BranchKind,
}

impl Edge {
    /// A branch to a function's first byte is taken for a call, so an interrupt that returned there
    /// would add one that never happened.
    pub(crate) fn is_program_flow(&self) -> bool {
        match self.kind {
            BranchKind::Exception => false,
            BranchKind::ExceptionReturn => self.from != End::Outside,
            _ => true,
        }
    }
}

/// The counts of one binary.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    /// Which binary.
    pub identity: Identity,
    /// Its recorded path; of several, the first in sorted order.
    pub path: PathBuf,
    /// How many instructions were traced in it, or how many samples fell in it.
    pub weight: u64,
    /// How many samples fell on each instruction, sorted.
    pub samples: Vec<(FileOffset, u64)>,
    /// How often each span ran, sorted.
    pub spans: Vec<(Span, u64)>,
    /// How often each branch was taken, sorted.
    pub edges: Vec<(Edge, u64)>,
}

impl Profile {
    /// How often the hottest instruction ran, or was sampled.
    pub fn peak(&self) -> u64 {
        let mut peak = self.samples.iter().map(|&(_, times)| times).max().unwrap_or(0);
        let bytes = |span: Span| span.first.0..span.last.0.saturating_add(1);
        let spans = self.spans.iter().map(|&(span, times)| (bytes(span), times));
        crate::coverage::sweep(spans, |_, times| peak = peak.max(times));
        peak
    }
}

/// The profiles of all selected binaries. The order of additions does not matter.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    profiles: BTreeMap<Identity, Profile>,
}

impl Counts {
    /// Adds one recording's counts, for the binaries whose recorded path is `selected`.
    pub fn add(
        &mut self,
        images: &Images<'_>,
        decoded: &Decoded,
        selected: impl Fn(&Path) -> bool,
    ) {
        let binaries = images.recording().binaries();
        let mut added: Vec<Option<Profile>> = vec![None; binaries.len()];
        for part @ InBinary { binary: id, ranges, addresses } in decoded.by_binary() {
            let path = &binaries[id.index()].path;
            let spans = ranges.iter().map(|&(range, times)| {
                (Span { first: range.start.offset, last: range.last }, times)
            });
            added[id.index()] = selected(path).then(|| Profile {
                identity: Identity::of(images, id),
                path: path.clone(),
                weight: part.weight(),
                samples: addresses.iter().map(|&(at, times)| (at.offset, times)).collect(),
                spans: spans.collect(),
                edges: Vec::new(),
            });
        }
        for &(branch, times) in &decoded.branches {
            let other = branch.to.map(|to| to.binary).filter(|&to| to != branch.from.binary);
            for id in [branch.from.binary].into_iter().chain(other) {
                let end = |end: Option<Location>| {
                    end.filter(|end| end.binary == id)
                        .map_or(End::Outside, |end| End::Inside(end.offset))
                };
                let edge =
                    Edge { from: end(Some(branch.from)), to: end(branch.to), kind: branch.kind };
                added[id.index()].iter_mut().for_each(|profile| profile.edges.push((edge, times)));
            }
        }
        self.extend(added.into_iter().flatten());
    }

    fn add_profile(&mut self, mut profile: Profile) {
        if let Some(known) = self.profiles.remove(&profile.identity) {
            profile.path = profile.path.min(known.path);
            profile.weight = profile.weight.saturating_add(known.weight);
            profile.samples.extend(known.samples);
            profile.spans.extend(known.spans);
            profile.edges.extend(known.edges);
        }
        add_up(&mut profile.samples);
        add_up(&mut profile.spans);
        add_up(&mut profile.edges);
        self.profiles.insert(profile.identity.clone(), profile);
    }

    /// The binaries in which something ran.
    pub fn profiles(&self) -> impl ExactSizeIterator<Item = &Profile> {
        self.profiles.values()
    }
}

impl Extend<Profile> for Counts {
    fn extend<I: IntoIterator<Item = Profile>>(&mut self, profiles: I) {
        profiles.into_iter().for_each(|profile| self.add_profile(profile));
    }
}

impl FromIterator<Profile> for Counts {
    fn from_iter<I: IntoIterator<Item = Profile>>(profiles: I) -> Self {
        let mut counts = Self::default();
        counts.extend(profiles);
        counts
    }
}

impl IntoIterator for Counts {
    type Item = Profile;
    type IntoIter = std::collections::btree_map::IntoValues<Identity, Profile>;

    fn into_iter(self) -> Self::IntoIter {
        self.profiles.into_values()
    }
}

/// Sorts `counts`, and leaves one entry for each key.
pub(crate) fn add_up<K: Ord + Copy>(counts: &mut Vec<(K, u64)>) {
    etmtrace_decode::merge_counts(counts, u64::saturating_add);
}
