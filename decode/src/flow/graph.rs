//! The blocks of code that the trace has entered, read on first use.

use super::interner::Interner;
use super::tally::{Branch, Range};
use crate::isa::{BranchKind, Exit, Isa, Straight};
use crate::{BinaryId, Cause, FileOffset, Image, Images, Location};

/// Longer runs without a branch are cut at multiples of this, so that jumps into a large stretch
/// of data share their blocks.
const LONG_RUN: u64 = 16 << 10;

/// Instructions that run together. Every process that maps the binary shares it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub id: u32,
    pub start: Location,
    pub length: u16,
    pub instructions: u16,
    pub last_length: u8,
    pub exit: Exit,
    /// Whether the exit is a direct branch within the same segment of the binary.
    pub exits_locally: bool,
    /// Whether the instruction after it is in that segment.
    pub continues_locally: bool,
}

impl Block {
    /// The distance from the start to the last instruction.
    pub fn last(&self) -> u16 {
        self.length - u16::from(self.last_length)
    }

    pub fn range(&self) -> Range {
        Range {
            start: self.start,
            last: self.start.offset.plus(self.last()),
            instructions: self.instructions.into(),
        }
    }

    /// The branch that a block which [`exits_locally`](Self::exits_locally) takes.
    pub fn local_branch(&self) -> Option<Branch> {
        let (kind, distance) = self.direct_target()?;
        Some(Branch {
            from: self.start.plus(self.last()),
            to: Some(self.start.plus(distance)),
            kind,
        })
    }

    /// The kind of a direct exit, and the distance from the start to its target.
    pub fn direct_target(&self) -> Option<(BranchKind, i64)> {
        match self.exit {
            Exit::Direct { kind, distance, .. } => {
                Some((kind, i64::from(self.last()) + i64::from(distance)))
            }
            _ => None,
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    offset: FileOffset,
    binary: BinaryId,
    isa: Isa,
    /// Where an exception cut the block short, or 0.
    cut: u16,
}

/// One way out of a block that stays within its segment.
#[derive(Clone, Copy)]
pub(super) struct Link {
    pub block: u32,
    pub taken: bool,
}

const UNLINKED: u32 = u32::MAX;

struct Node {
    key: Key,
    /// `None` if there is no instruction to read there.
    shape: Option<Shape>,
    /// The blocks after falling through and after branching.
    successors: [u32; 2],
}

/// The part of a [`Block`] that its key does not have.
#[derive(Clone, Copy)]
struct Shape {
    run: Straight,
    exits_locally: bool,
    continues_locally: bool,
}

impl Node {
    #[inline(always)]
    fn block(&self, id: u32) -> Option<Block> {
        let Shape { run, exits_locally, continues_locally } = self.shape?;
        let Straight { length, instructions, last_length, exit } = run;
        let start = Location { binary: self.key.binary, offset: self.key.offset };
        Some(Block {
            id,
            start,
            length,
            instructions,
            last_length,
            exit,
            exits_locally,
            continues_locally,
        })
    }
}

pub(crate) struct Graph<'r> {
    pub images: &'r Images<'r>,
    nodes: Interner<Node>,
}

impl<'r> Graph<'r> {
    pub fn new(images: &'r Images<'r>) -> Self {
        Self { images, nodes: Interner::default() }
    }

    pub fn len(&self) -> usize {
        self.nodes.values().len()
    }

    pub fn get(&self, id: u32) -> Option<Block> {
        self.nodes.get(id).block(id)
    }

    /// The block at `start`. With a `cut` above 0, only its instructions that begin before that
    /// distance.
    pub fn block(&mut self, start: Location, isa: Isa, cut: u16) -> Result<Block, Cause> {
        let Location { binary, offset } = start;
        let image = self.images.get(binary).map_err(|_| Cause::NoImage(binary))?;
        let code = image.code(offset).ok_or(Cause::OutsideCode(binary))?;
        let key = Key { offset, binary, isa, cut };
        let new =
            || Node { shape: read(image, code, &key), key: key.clone(), successors: [UNLINKED; 2] };
        let id = self.nodes.id_by(&key, |node| &node.key, new);
        self.get(id).ok_or(match isa {
            Isa::X86 { .. } => Cause::UnknownInstruction(binary),
            _ => Cause::OutsideCode(binary),
        })
    }

    /// The block that `link` leads to, which is in `isa`.
    #[inline]
    pub(super) fn follow(&mut self, link: Link, isa: Isa) -> Result<Block, Cause> {
        let successor = self.nodes.get(link.block).successors[usize::from(link.taken)];
        if let Some(known) =
            self.nodes.values().get(successor as usize).and_then(|node| node.block(successor))
        {
            return Ok(known);
        }
        let from = self.get(link.block).expect("links start at blocks");
        let distance = from
            .direct_target()
            .filter(|_| link.taken)
            .map_or(from.length.into(), |(_, distance)| distance);
        let next = self.block(from.start.plus(distance), isa, 0)?;
        self.nodes.get_mut(link.block).successors[usize::from(link.taken)] = next.id;
        Ok(next)
    }
}

fn read(image: &Image, code: &[u8], key: &Key) -> Option<Shape> {
    let limit = match key.cut {
        0 => 2 * LONG_RUN - key.offset.0 % LONG_RUN,
        cut => cut.into(),
    };
    let run = key.isa.read_straight(code, key.offset.0, limit as usize)?;
    let at_target = match run.exit {
        Exit::Direct { distance, .. } => image.code(
            key.offset.plus(run.length).plus(i64::from(distance) - i64::from(run.last_length)),
        ),
        _ => None,
    };
    Some(Shape {
        run,
        exits_locally: at_target
            .is_some_and(|target| target.as_ptr_range().end == code.as_ptr_range().end),
        continues_locally: usize::from(run.length) < code.len(),
    })
}
