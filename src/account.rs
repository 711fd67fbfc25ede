//! Where the trace went: what ran in each binary, what was lost, and why.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};
use std::path::{Path, PathBuf};

use etmtrace_aggregate::{Counts, History, Identity, OneLine, Reason};
use etmtrace_decode::{BinaryId, Cause, Decoded, Images, Loss, Missing};
use indicatif::HumanCount;

/// Lists longer than this end in a count of the rest.
const LISTED: usize = 12;

struct Ran {
    path: PathBuf,
    instructions: u64,
    selected: bool,
}

#[derive(Default)]
pub struct Account {
    /// Whether the inputs are bare trace bytes.
    pub is_bare: bool,
    /// All that goes with the counts into a counts file.
    pub history: History,
    ran: BTreeMap<Identity, Ran>,
    /// Losses that concern only binaries that `--binary-filter` leaves out.
    passed_over: History,
    notes: BTreeSet<String>,
    /// Every recorded path, and whether the filter selects it.
    mapped: BTreeMap<PathBuf, bool>,
}

impl Account {
    pub fn add(
        &mut self,
        images: &Images<'_>,
        decoded: &Decoded,
        selected: impl Fn(&Path) -> bool,
    ) {
        let recording = images.recording();
        self.mapped.extend(
            recording.binaries().iter().map(|binary| (binary.path.clone(), selected(&binary.path))),
        );
        for (id, instructions) in decoded.weights() {
            let binary = recording.binary(id);
            self.add_ran(
                Identity::of(images, id),
                &binary.path,
                instructions,
                selected(&binary.path),
            );
            if let Some(image) = images
                .get(id)
                .ok()
                .filter(|_| binary.is_unverifiable() && recording.protocol().is_some())
            {
                let (recorded, used) = (OneLine(&binary.path), OneLine(&image.path));
                self.note(format!(
                    "no build id was recorded for {recorded}, so {used} was used unchecked"
                ));
            }
        }
        let suspects =
            decoded.suspects.iter().map(|(suspect, &count)| (suspect.to_string(), count));
        let mut history = History {
            is_sampled: recording.protocol().is_none(),
            is_wall_clock: recording.is_wall_clock(),
            commands: recording.command().map(|id| Identity::of(images, id)).into_iter().collect(),
            trace_bytes: decoded.trace_bytes,
            suspects: suspects.collect(),
            ..History::default()
        };
        for (cause, loss) in decoded.losses.iter() {
            let is_findable =
                |id: BinaryId| !matches!(images.get(id), Err(Missing::Kernel | Missing::Anonymous));
            let remedy = cause.remedy().filter(|_| cause.binary().is_none_or(is_findable));
            let missing = cause.binary().filter(|&id| cause == Cause::NoImage(id));
            let reason = Reason {
                text: describe(cause, images),
                remedy: remedy.map(String::from),
                missing: missing.map(|id| recording.binary(id).path.clone()),
            };
            history.add_loss(reason, loss);
        }
        self.add_history(history, selected);
    }

    /// Adds a counts file.
    pub fn add_stored(
        &mut self,
        counts: &Counts,
        history: History,
        selected: impl Fn(&Path) -> bool,
    ) {
        for profile in counts.profiles() {
            let is_selected = selected(&profile.path);
            self.mapped.insert(profile.path.clone(), is_selected);
            self.add_ran(profile.identity.clone(), &profile.path, profile.weight, is_selected);
        }
        self.add_history(history, selected);
    }

    fn add_ran(&mut self, identity: Identity, path: &Path, instructions: u64, selected: bool) {
        let new = || Ran { path: path.to_owned(), instructions: 0, selected: false };
        let ran = self.ran.entry(identity).or_insert_with(new);
        ran.instructions = ran.instructions.saturating_add(instructions);
        ran.selected |= selected;
    }

    fn add_history(&mut self, mut history: History, selected: impl Fn(&Path) -> bool) {
        let is_harmless = |reason: &Reason, _: &mut Loss| {
            reason.missing.as_ref().is_some_and(|path| !selected(path))
        };
        for (reason, loss) in history.losses.extract_if(.., is_harmless) {
            self.passed_over.add_loss(Reason { remedy: None, ..reason }, loss);
        }
        self.history.add(history);
    }

    pub fn note(&mut self, note: String) {
        self.notes.insert(note);
    }

    /// Whether anything is missing that could have been in the result.
    pub fn has_loss(&self) -> bool {
        !self.history.losses.is_empty()
    }

    /// Why a recorded command's own code could not be decoded, if it ran and could not.
    pub fn missing_command(&self) -> Option<&str> {
        self.history.losses.keys().find_map(|reason| {
            let path = reason.missing.as_ref()?;
            let is_named = |command: &Identity| match command {
                Identity::BuildId(id) => reason.text.contains(&format!(", build id {id}")),
                Identity::Path(command) => command == path,
            };
            self.history.commands.iter().any(is_named).then_some(reason.text.as_str())
        })
    }

    /// The cause of an empty result, and its remedy.
    pub fn why_empty(&self) -> String {
        let worst = self.history.losses.iter().max_by_key(|(_, loss)| loss.bytes);
        let is_filtered = self.mapped.values().any(|selected| !selected);
        let unselected = |paths: Vec<&PathBuf>| {
            paths
                .iter()
                .take(LISTED)
                .map(|path| format!("\n  {}", OneLine(path)))
                .collect::<String>()
        };
        match worst {
            Some(_) if self.mapped.is_empty() && self.is_bare => {
                "bare trace needs the code that ran; name it with --image FILE@ADDRESS".into()
            }
            _ if is_filtered && !self.mapped.values().any(|&selected| selected) => {
                let ran = self.ran.values().map(|ran| &ran.path);
                let paths = if self.ran.is_empty() { self.mapped.keys().collect() } else { ran.collect() };
                format!("--binary-filter matches no recorded path; change it to match one of:{}", unselected(paths))
            }
            Some((reason, _)) if self.ran.is_empty() || reason.missing.is_some() && reason.remedy.is_some() => {
                format!("nothing could be decoded: {}; {}", OneLine(reason.text.as_ref()), reason.remedy.as_deref().unwrap_or("see the losses above"))
            }
            _ if !self.ran.is_empty() => {
                let paths = self.ran.values().map(|ran| &ran.path).collect();
                format!("nothing ran in the binaries that --binary-filter matches; change it to match one of:{}", unselected(paths))
            }
            _ if self.history.trace_bytes == 0 => "the recording holds no trace data; check that the program ran while it was traced".into(),
            _ if is_filtered => "nothing ran in the binaries that --binary-filter matches; widen it".into(),
            _ => "the trace holds no instructions; check the recording's address filters and its user and kernel scope".into(),
        }
    }
}

/// A cause, with the binary that it concerns.
pub fn describe(cause: Cause, images: &Images<'_>) -> String {
    let mut text = cause.to_string();
    if let Some(id) = cause.binary() {
        let binary = images.recording().binary(id);
        let _ = write!(text, ": {}", OneLine(&binary.path));
        if let Some(build_id) = binary.build_id {
            let _ = write!(text, ", build id {build_id}");
        }
        if let Err(missing) = images.get(id) {
            let _ = write!(text, " ({})", OneLine(missing.to_string().as_ref()));
        }
    }
    text
}

/// A part of a whole as a percentage, never rounded to none or all of it.
pub fn share(part: u64, whole: u64) -> String {
    match 100.0 * part as f64 / whole.max(1) as f64 {
        percent if part > 0 && percent < 0.05 => "<0.1%".into(),
        percent if part < whole && percent >= 99.95 => ">99.9%".into(),
        percent => format!("{percent:.1}%"),
    }
}

fn list<T>(f: &mut fmt::Formatter<'_>, items: Vec<T>, line: impl Fn(&T) -> String) -> fmt::Result {
    items.iter().take(LISTED).try_for_each(|item| write!(f, "\n  {}", line(item)))?;
    match items.len().saturating_sub(LISTED) {
        0 => Ok(()),
        more => write!(f, "\n  and {more} more"),
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = self.ran.values().map(|ran| ran.instructions).fold(0, u64::saturating_add);
        if self.history.is_wall_clock {
            write!(
                f,
                "Counted {} wall-clock samples, sleep included; this profile is sampled, not traced",
                HumanCount(total)
            )?;
        } else if self.history.is_sampled {
            write!(
                f,
                "Counted {} samples; this profile is sampled, not traced",
                HumanCount(total)
            )?;
        } else {
            write!(
                f,
                "Decoded {} instructions from {} bytes of trace",
                HumanCount(total),
                HumanCount(self.history.trace_bytes)
            )?;
        }
        let mut ran: Vec<&Ran> = self.ran.values().collect();
        ran.sort_by_key(|ran| (!ran.selected, std::cmp::Reverse(ran.instructions)));
        list(f, ran, |ran| {
            let (count, remark) = (
                HumanCount(ran.instructions).to_string(),
                if ran.selected { "" } else { " (not selected)" },
            );
            format!(
                "{:>6} {count:>15}  {}{remark}",
                share(ran.instructions, total),
                OneLine(&ran.path)
            )
        })?;
        let lists = [
            (false, &self.history, "Lost"),
            (true, &self.passed_over, "Passed over, outside --binary-filter"),
        ];
        for (harmless, history, heading) in lists {
            let mut losses: Vec<(&Reason, &Loss)> = history.losses.iter().collect();
            losses.sort_by_key(|(_, loss)| std::cmp::Reverse(loss.bytes));
            if !losses.is_empty() {
                let bytes = losses.iter().map(|(_, loss)| loss.bytes).fold(0, u64::saturating_add);
                write!(f, "\n{heading}:")?;
                if bytes > 0 {
                    write!(
                        f,
                        " {} bytes, {} of the trace",
                        HumanCount(bytes),
                        share(bytes, self.history.trace_bytes)
                    )?;
                }
            } else if !harmless {
                write!(f, "\nLost: nothing")?;
            }
            list(f, losses, |(reason, loss)| {
                let share = if loss.bytes > 0 {
                    share(loss.bytes, self.history.trace_bytes)
                } else {
                    String::new()
                };
                let gaps = match loss.gaps {
                    0 => String::new(),
                    1 => "1 gap".into(),
                    gaps => format!("{} gaps", HumanCount(gaps)),
                };
                let remedy = reason.remedy.iter().map(|remedy| format!("; {remedy}"));
                let text = reason.text.clone() + &remedy.collect::<String>();
                format!("{share:>6} {gaps:>15}  {}", OneLine(text.as_ref()))
            })?;
        }
        self.history.suspects.iter().try_for_each(|(suspect, &count)| {
            write!(f, "\nSuspect: {} {}", HumanCount(count), OneLine(suspect.as_ref()))
        })?;
        self.notes.iter().try_for_each(|note| write!(f, "\nNote: {note}"))
    }
}
