//! The blocks of code that the trace has entered, read on first use.

use super::interner::Interner;
use super::tally::{Branch, Range};
use crate::isa::{BranchKind, Exit, Isa};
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
    block: Result<Block, Cause>,
    /// The blocks after falling through and after branching.
    successors: [u32; 2],
}

pub(crate) struct Graph<'r> {
    pub images: &'r Images<'r>,
    keys: Interner<Key>,
    nodes: Vec<Node>,
}

impl<'r> Graph<'r> {
    pub fn new(images: &'r Images<'r>) -> Self {
        Self { images, keys: Interner::default(), nodes: Vec::new() }
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.nodes.iter().flat_map(|node| &node.block)
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// The block at `start`. With a `cut` above 0, only its instructions that begin before that
    /// distance.
    pub fn block(&mut self, start: Location, isa: Isa, cut: u16) -> Result<Block, Cause> {
        let Location { binary, offset } = start;
        let image = self.images.get(binary).map_err(|_| Cause::NoImage(binary))?;
        let key = Key { offset, binary, isa, cut };
        let id = self.keys.id(&key);
        if id as usize == self.nodes.len() {
            self.nodes.push(Node { block: read(image, &key, id), successors: [UNLINKED; 2] });
        }
        self.nodes[id as usize].block
    }

    /// The block that `link` leads to, which is in `isa`.
    #[inline]
    pub(super) fn follow(&mut self, link: Link, isa: Isa) -> Result<Block, Cause> {
        let from = &self.nodes[link.block as usize];
        if let Some(known) = self.nodes.get(from.successors[usize::from(link.taken)] as usize) {
            return known.block;
        }
        let from = from.block?;
        let distance = from
            .direct_target()
            .filter(|_| link.taken)
            .map_or(from.length.into(), |(_, distance)| distance);
        let next = self.block(from.start.plus(distance), isa, 0)?;
        self.nodes[link.block as usize].successors[usize::from(link.taken)] = next.id;
        Ok(next)
    }
}

fn read(image: &Image, key: &Key, id: u32) -> Result<Block, Cause> {
    let &Key { binary, offset, .. } = key;
    let code = image.code(offset).ok_or(Cause::OutsideCode(binary))?;
    let limit = match key.cut {
        0 => 2 * LONG_RUN - offset.0 % LONG_RUN,
        cut => cut.into(),
    };
    let run = key.isa.read_straight(code, offset.0, limit as usize).ok_or(match key.isa {
        Isa::X86 { .. } => Cause::UnknownInstruction(binary),
        _ => Cause::OutsideCode(binary),
    })?;
    let mut block = Block {
        id,
        start: Location { binary, offset },
        length: run.length as u16,
        instructions: run.instructions as u16,
        last_length: run.last_length,
        exit: run.exit,
        exits_locally: false,
        continues_locally: (run.length as usize) < code.len(),
    };
    if let Some((_, distance)) = block.direct_target() {
        let at_target = image.code(offset.plus(distance));
        block.exits_locally =
            at_target.is_some_and(|c| c.as_ptr_range().end == code.as_ptr_range().end);
    }
    Ok(block)
}
