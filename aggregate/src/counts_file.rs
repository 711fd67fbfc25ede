//! Our own file of exact counts. `docs/counts-format.md` has the layout.
//!
//! Users keep these files, so every release must read every earlier version.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use etmtrace_capture::BuildId;
use etmtrace_decode::{BranchKind, FileOffset, Loss};

use crate::text::path_from_bytes;
use crate::{Counts, Edge, End, History, Identity, Profile, Reason, Span, leb};

/// What a counts file starts with.
pub const MAGIC: &[u8; 8] = b"ETMCOUNT";
const VERSION: u32 = 1;

/// A kind is stored as its index here, so new ones go at the end.
const KINDS: [BranchKind; 9] = {
    use BranchKind::*;
    [
        Conditional,
        Jump,
        Call,
        IndirectJump,
        IndirectCall,
        Return,
        Exception,
        ExceptionReturn,
        Unspecified,
    ]
};
const FROM_OUTSIDE: u64 = 1;
const TO_OUTSIDE: u64 = 2;

/// Why a counts file cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The checksum or the layout is wrong.
    #[error("the counts file is cut off or damaged; copy it again, or decode its recordings again")]
    Damaged,
    /// A later release wrote it.
    #[error(
        "the counts file is of version {0}, and this release reads up to {VERSION}; update etmtrace"
    )]
    Newer(u32),
}

/// Writes the counts. Equal counts with an equal history give the same bytes.
pub fn write(counts: &Counts, history: &History, out: &mut impl Write) -> io::Result<()> {
    let mut file = Writer([&MAGIC[..], &VERSION.to_le_bytes()].concat());
    file.numbers([
        u64::from(history.is_sampled) + u64::from(history.is_wall_clock),
        history.trace_bytes,
    ]);
    file.list(&history.recordings, |file, fingerprint| file.0.extend(fingerprint.to_le_bytes()));
    file.list(&history.commands, Writer::identity);
    file.list(&history.losses, |file, (reason, loss)| {
        file.bytes(reason.text.as_bytes());
        file.list(&reason.remedy, |file, remedy| file.bytes(remedy.as_bytes()));
        file.list(&reason.missing, |file, path| file.path(path));
        file.numbers([loss.gaps, loss.bytes]);
    });
    file.list(&history.suspects, |file, (suspect, &count)| {
        file.bytes(suspect.as_bytes());
        file.numbers([count]);
    });
    file.list(counts.profiles(), Writer::profile);
    file.list(&history.checksums, |file, (path, &checksum)| {
        file.path(path);
        file.numbers([checksum.into()]);
    });
    out.write_all(&file.0)?;
    out.write_all(&crc32fast::hash(&file.0).to_le_bytes())
}

/// Reads a whole file.
pub fn read(bytes: &[u8]) -> Result<(Counts, History), Error> {
    let (content, checksum) = bytes.split_last_chunk().ok_or(Error::Damaged)?;
    let intact = Some(content).filter(|_| crc32fast::hash(content).to_le_bytes() == *checksum);
    let header = intact.and_then(|content| content.strip_prefix(MAGIC)?.split_first_chunk());
    let (version, body) = header.ok_or(Error::Damaged)?;
    match u32::from_le_bytes(*version) {
        0 => Err(Error::Damaged),
        VERSION => Reader(body).file().ok_or(Error::Damaged),
        newer => Err(Error::Newer(newer)),
    }
}

/// The step from one offset to another, zigzag-coded so that short steps back are short too.
fn step(from: FileOffset, to: FileOffset) -> u64 {
    let distance = to.0.wrapping_sub(from.0) as i64;
    (distance << 1 ^ distance >> 63) as u64
}

struct Writer(Vec<u8>);

impl Writer {
    fn numbers(&mut self, numbers: impl IntoIterator<Item = u64>) {
        leb::write(&mut self.0, numbers);
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.numbers([bytes.len() as u64]);
        self.0.extend(bytes);
    }

    fn path(&mut self, path: &Path) {
        self.bytes(path.as_os_str().as_encoded_bytes());
    }

    fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
        mut write: impl FnMut(&mut Self, T),
    ) {
        let items = items.into_iter();
        self.numbers([items.len() as u64]);
        items.for_each(|item| write(self, item));
    }

    fn identity(&mut self, identity: &Identity) {
        match identity {
            Identity::BuildId(id) => self.bytes(id.bytes()),
            Identity::Path(path) => {
                self.bytes(&[]);
                self.path(path);
            }
        }
    }

    fn profile(&mut self, profile: &Profile) {
        self.identity(&profile.identity);
        self.path(&profile.path);
        self.numbers([profile.weight]);
        let mut at = FileOffset(0);
        let mut step_to = |to: FileOffset| step(std::mem::replace(&mut at, to), to);
        self.list(&profile.samples, |file, &(offset, times)| {
            file.numbers([step_to(offset), times])
        });
        self.list(&profile.spans, |file, &(span, times)| {
            file.numbers([step_to(span.first), step(span.first, span.last), times]);
        });
        self.list(&profile.edges, |file, &(edge, times)| {
            let kind =
                KINDS.iter().position(|&kind| kind == edge.kind).expect("all kinds are listed");
            let flag = |end: End, flag: u64| if end == End::Outside { flag } else { 0 };
            file.numbers([(kind as u64) << 2
                | flag(edge.from, FROM_OUTSIDE)
                | flag(edge.to, TO_OUTSIDE)]);
            let mut inside = [edge.from, edge.to].into_iter().filter_map(End::offset);
            if let Some(first) = inside.next() {
                file.numbers([step_to(first)].into_iter().chain(inside.map(|to| step(first, to))));
            }
            file.numbers([times]);
        });
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn number(&mut self) -> Option<u64> {
        leb::read(&mut self.0)
    }

    fn offset_from(&mut self, from: FileOffset) -> Option<FileOffset> {
        let step = self.number()?;
        Some(from.plus((step >> 1) as i64 ^ -((step & 1) as i64)))
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.number()?.try_into().ok()?;
        self.0.split_off(..length)
    }

    fn text(&mut self) -> Option<String> {
        String::from_utf8(self.bytes()?.to_vec()).ok()
    }

    fn path(&mut self) -> Option<PathBuf> {
        self.bytes().map(path_from_bytes)
    }

    /// Every item takes a byte at least, so a false length ends with the file.
    fn list<T, C: FromIterator<T>>(
        &mut self,
        mut read: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<C> {
        (0..self.number()?).map(|_| read(self)).collect()
    }

    fn optional<T>(&mut self, read: impl FnMut(&mut Self) -> Option<T>) -> Option<Option<T>> {
        self.list(read).map(|mut items: Vec<T>| items.pop())
    }

    fn identity(&mut self) -> Option<Identity> {
        match self.bytes()? {
            [] => self.path().map(Identity::Path),
            id => BuildId::new(id).map(Identity::BuildId),
        }
    }

    fn file(mut self) -> Option<(Counts, History)> {
        let kind = self.number().filter(|&kind| kind < 3)?;
        let mut history = History {
            is_sampled: kind > 0,
            is_wall_clock: kind == 2,
            trace_bytes: self.number()?,
            recordings: self
                .list(|file| Some(u64::from_le_bytes(file.0.split_off(..8)?.try_into().ok()?)))?,
            commands: self.list(Self::identity)?,
            losses: self.list(|file| {
                let (text, remedy) = (file.text()?, file.optional(Self::text)?);
                let reason = Reason { text, remedy, missing: file.optional(Self::path)? };
                Some((reason, Loss { gaps: file.number()?, bytes: file.number()? }))
            })?,
            suspects: self.list(|file| Some((file.text()?, file.number()?)))?,
            ..History::default()
        };
        let counts = self.list(Self::profile)?;
        history.checksums =
            self.list(|file| Some((file.path()?, file.number()?.try_into().ok()?)))?;
        self.0.is_empty().then_some((counts, history))
    }

    fn profile(&mut self) -> Option<Profile> {
        let mut at = FileOffset(0);
        let mut next = |file: &mut Self| file.offset_from(at).inspect(|&next| at = next);
        Some(Profile {
            identity: self.identity()?,
            path: self.path()?,
            weight: self.number()?,
            samples: self.list(|file| Some((next(file)?, file.number()?)))?,
            spans: self.list(|file| {
                let first = next(file)?;
                Some((Span { first, last: file.offset_from(first)? }, file.number()?))
            })?,
            edges: self.list(|file| {
                let head = file.number()?;
                let from =
                    if head & FROM_OUTSIDE == 0 { End::Inside(next(file)?) } else { End::Outside };
                let to = match from {
                    _ if head & TO_OUTSIDE != 0 => End::Outside,
                    End::Inside(from) => End::Inside(file.offset_from(from)?),
                    End::Outside => End::Inside(next(file)?),
                };
                let kind = *KINDS.get(usize::try_from(head >> 2).ok()?)?;
                Some((Edge { from, to, kind }, file.number()?))
            })?,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn number() -> impl Strategy<Value = u64> {
        prop_oneof![0..4_u64, any::<u64>(), Just(u64::MAX)]
    }

    fn profile() -> impl Strategy<Value = Profile> {
        let offset = || number().prop_map(FileOffset);
        let end = || prop_oneof![Just(End::Outside), offset().prop_map(End::Inside)];
        let span = (offset(), offset()).prop_map(|(first, last)| Span { first, last });
        let edge = (end(), end(), 0..KINDS.len()).prop_map(|(from, to, k)| Edge {
            from,
            to,
            kind: KINDS[k],
        });
        let lists = (
            vec((offset(), number()), 0..5),
            vec((span, number()), 0..5),
            vec((edge, number()), 0..5),
        );
        (0..3_u8, "[ab\n]", number(), lists).prop_map(
            |(id, path, weight, (samples, spans, edges))| {
                let identity = BuildId::new(&[id; 16])
                    .map_or(Identity::Path(path.clone().into()), Identity::BuildId);
                Profile { identity, path: path.into(), weight, samples, spans, edges }
            },
        )
    }

    fn stored() -> impl Strategy<Value = (Counts, History)> {
        (vec(profile(), 0..3), number(), number(), "[xy]").prop_map(|(profiles, a, b, text)| {
            let reason =
                Reason { text: text.clone(), remedy: None, missing: Some(text.clone().into()) };
            let history = History {
                is_sampled: true,
                is_wall_clock: true,
                recordings: [a].into(),
                commands: profiles.iter().map(|profile| profile.identity.clone()).collect(),
                trace_bytes: b,
                losses: [(reason, Loss { gaps: a, bytes: b })].into(),
                checksums: [(text.clone().into(), crc32fast::hash(text.as_bytes()))].into(),
                suspects: [(text, a)].into(),
            };
            (profiles.into_iter().collect(), history)
        })
    }

    fn bytes((counts, history): &(Counts, History)) -> Vec<u8> {
        let mut bytes = Vec::new();
        write(counts, history, &mut bytes).unwrap();
        bytes
    }

    fn merged(a: &[u8], b: &[u8]) -> Vec<u8> {
        let (mut sum, (counts, history)) = (read(a).unwrap(), read(b).unwrap());
        sum.0.extend(counts);
        sum.1.add(history);
        bytes(&sum)
    }

    fn sealed(mut content: Vec<u8>) -> Vec<u8> {
        content.extend(crc32fast::hash(&content).to_le_bytes());
        content
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn files_read_back_and_merge_in_any_order(a in stored(), b in stored(), c in stored()) {
            prop_assert_eq!(&read(&bytes(&a)).unwrap(), &a);
            let [a, b, c] = [a, b, c].each_ref().map(bytes);
            prop_assert_eq!(merged(&merged(&a, &b), &c), merged(&b, &merged(&c, &a)));
        }

        #[test]
        fn damage_is_refused_and_never_panics(stored in stored(), at: prop::sample::Index, flip in 1..=255_u8) {
            let mut file = bytes(&stored);
            let at = at.index(file.len());
            prop_assert_eq!(read(&file[..at]), Err(Error::Damaged));
            file[at] ^= flip;
            prop_assert_eq!(read(&file), Err(Error::Damaged));
            let _ = read(&sealed(file[..file.len() - 4].to_vec()));
        }
    }

    #[test]
    fn a_later_version_asks_for_an_update() {
        assert_eq!(read(&sealed(b"ETMCOUNT\x02\0\0\0".to_vec())), Err(Error::Newer(2)));
    }
}
