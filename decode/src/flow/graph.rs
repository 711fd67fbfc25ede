//! The blocks of code that the trace has entered, read on first use.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::tally::{Branch, Range};
use crate::isa::{BranchKind, Exit, Isa};
use crate::{Cause, Images, Location};

/// Longer runs without a branch are cut at multiples of this, so that jumps into a large stretch
/// of data share their blocks.
const LONG_RUN: u64 = 16 << 10;

/// Instructions that run together. Every process that maps the binary shares it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub id: u32,
    pub start: Location,
    pub length: u32,
    pub instructions: u32,
    pub last_length: u8,
    pub exit: Exit,
    /// Whether the exit is a direct branch within the same segment of the binary.
    pub exits_locally: bool,
}

impl Block {
    /// The distance from the start to the last instruction.
    pub fn last(&self) -> u32 {
        self.length - u32::from(self.last_length)
    }

    pub fn range(&self) -> Range {
        Range {
            start: self.start,
            last: self.start.offset.plus(self.last()),
            instructions: self.instructions,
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
            Exit::Direct { kind, distance, .. } => Some((kind, i64::from(self.last()) + distance)),
            _ => None,
        }
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    start: Location,
    isa: Isa,
    /// Where an exception cut the block short, or 0.
    cut: u32,
}

pub(crate) struct Graph<'r> {
    pub images: &'r Images<'r>,
    blocks: Vec<Block>,
    ids: FxHashMap<Key, u32>,
}

impl<'r> Graph<'r> {
    pub fn new(images: &'r Images<'r>) -> Self {
        Self { images, blocks: Vec::new(), ids: FxHashMap::default() }
    }

    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// The block at `start`. With a `cut` above 0, only its instructions that begin before that
    /// distance.
    pub fn block(&mut self, start: Location, isa: Isa, cut: u32) -> Result<Block, Cause> {
        match self.ids.entry(Key { start, isa, cut }) {
            Entry::Occupied(known) => Ok(self.blocks[*known.get() as usize]),
            Entry::Vacant(vacant) => {
                let block = read(self.images, vacant.key(), self.blocks.len() as u32)?;
                vacant.insert(block.id);
                self.blocks.push(block);
                Ok(block)
            }
        }
    }
}

fn read(images: &Images<'_>, key: &Key, id: u32) -> Result<Block, Cause> {
    let Location { binary, offset } = key.start;
    let image = images.get(binary).map_err(|_| Cause::NoImage(binary))?;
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
        start: key.start,
        length: run.length,
        instructions: run.instructions,
        last_length: run.last_length,
        exit: run.exit,
        exits_locally: false,
    };
    if let Some((_, distance)) = block.direct_target() {
        let at_target = image.code(offset.plus(distance));
        block.exits_locally =
            at_target.is_some_and(|c| c.as_ptr_range().end == code.as_ptr_range().end);
    }
    Ok(block)
}
