//! Adds up the inputs of `etmtrace decode`.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use etmtrace_aggregate::{Counts, History, Identity, OneLine, counts_file};
use etmtrace_decode::{Decoded, Images, Loader, Options, count};
use indicatif::{ProgressBar, ProgressStyle};

use crate::account::Account;
use crate::input::{Input, InputArgs, Opened};

/// What all the inputs add up to.
#[derive(Default)]
pub struct Sum {
    pub counts: Counts,
    pub account: Account,
    pub files_read: Vec<PathBuf>,
    /// Where decoding found each binary.
    pub found: BTreeMap<Identity, PathBuf>,
}

/// An input that has been added. A counts file has its checksum.
#[derive(Clone, Copy)]
struct Source<'a> {
    path: &'a Path,
    checksum: Option<[u8; 4]>,
}

struct Adder<'a> {
    args: &'a InputArgs,
    loader: &'a dyn Loader,
    sum: Sum,
    /// Whether the inputs are sampled, and whether by the wall clock.
    kind: Option<(bool, bool)>,
    /// The input that each recording came in, by fingerprint.
    seen: HashMap<u64, Source<'a>>,
}

impl Sum {
    /// Fingerprints take a little time, so a lone recording gets one only if it is to be `stored`.
    pub fn of(
        args: &InputArgs,
        paths: &[PathBuf],
        loader: &dyn Loader,
        stored: bool,
    ) -> Result<Self> {
        let mut adder =
            Adder { args, loader, sum: Self::default(), kind: None, seen: HashMap::new() };
        adder.sum.account.is_bare = args.is_bare();
        for path in paths {
            match args.open_any(path)? {
                Opened::Recording(input) => {
                    adder.add_recording(path, *input, stored || paths.len() > 1)?
                }
                Opened::Counts(bytes) => adder.add_counts(path, &bytes)?,
            }
        }
        Ok(adder.sum)
    }

    /// Binaries without a build id are added up by path, so a path must hold one build only.
    fn note_build(&mut self, input: &Path, binary: &Path, checksum: u32) -> Result<()> {
        let known = self.account.history.checksums.entry(binary.to_owned()).or_insert(checksum);
        ensure!(
            *known == checksum,
            "{} counts another build of {} than the inputs before it; decode them apart, and link with --build-id to keep builds apart",
            OneLine(input),
            OneLine(binary)
        );
        Ok(())
    }
}

impl<'a> Adder<'a> {
    fn add_recording(&mut self, path: &'a Path, input: Input, is_identified: bool) -> Result<()> {
        let Input { recording, files } = input;
        self.sum.files_read.extend(files);
        let fingerprint = is_identified.then(|| recording.fingerprint());
        if !self.admit(
            Source { path, checksum: None },
            fingerprint,
            (recording.protocol().is_none(), recording.is_wall_clock()),
        )? {
            return Ok(());
        }
        let (sum, selected) = (&mut self.sum, |path: &Path| self.args.selects(path));
        let images = Images::new(&recording, self.loader);
        let decoded = count_with_progress(&images, path);
        sum.counts.add(&images, &decoded, selected);
        sum.account.add(&images, &decoded, selected);
        sum.account.history.recordings.extend(fingerprint);
        for (id, _) in decoded.weights() {
            if let Ok(image) = images.get(id) {
                sum.files_read.push(image.path.clone());
                sum.found.insert(Identity::of(&images, id), image.path.clone());
                let binary = recording.binary(id);
                if is_identified
                    && binary.is_unverifiable()
                    && image.build_id.is_none()
                    && selected(&binary.path)
                {
                    sum.note_build(path, &binary.path, History::checksum(image))?;
                }
            }
        }
        Ok(())
    }

    fn add_counts(&mut self, path: &'a Path, bytes: &[u8]) -> Result<()> {
        let (counts, mut history) =
            counts_file::read(bytes).with_context(|| path.display().to_string())?;
        self.sum.files_read.push(path.to_owned());
        let source = Source { path, checksum: bytes.last_chunk().copied() };
        if self.admit(
            source,
            history.recordings.iter().copied(),
            (history.is_sampled, history.is_wall_clock),
        )? {
            let selected = |path: &Path| self.args.selects(path);
            for (binary, checksum) in std::mem::take(&mut history.checksums) {
                if selected(&binary) {
                    self.sum.note_build(path, &binary, checksum)?;
                }
            }
            self.sum.account.add_stored(&counts, history, selected);
            self.sum.counts.extend(counts.into_iter().filter(|profile| selected(&profile.path)));
        }
        Ok(())
    }

    /// Whether to add an input. A copy is left out; any other overlap cannot be taken apart.
    fn admit(
        &mut self,
        source: Source<'a>,
        recordings: impl IntoIterator<Item = u64>,
        kind: (bool, bool),
    ) -> Result<bool> {
        let path = OneLine(source.path);
        let first = *self.kind.get_or_insert(kind);
        ensure!(
            first.0 != kind.0 || first.1 == kind.1,
            "{path}: wall-clock and CPU samples cannot be added; decode the two kinds apart"
        );
        ensure!(
            first.0 == kind.0,
            "{path}: traced and sampled counts cannot be added; decode the two kinds apart"
        );
        for fingerprint in recordings {
            let Some(first) = self.seen.insert(fingerprint, source) else { continue };
            let other = OneLine(first.path);
            if first.checksum != source.checksum {
                bail!(
                    "{path} and {other} share a recording, which would count twice; leave one of them out"
                );
            }
            self.sum
                .account
                .note(format!("{path} is the same recording as {other}, and counts once"));
            return Ok(false);
        }
        Ok(true)
    }
}

fn count_with_progress(images: &Images<'_>, path: &Path) -> Decoded {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    let bar = ProgressBar::new(images.recording().stored_bytes())
        .with_style(style.expect("the template is valid"))
        .with_message(OneLine(path).to_string());
    let decoded =
        count(images, &Options { progress: Some(&|bytes| bar.inc(bytes)), ..Options::default() });
    bar.finish_and_clear();
    decoded
}
