//! Holds elements back until the trace says whether they happened.

use std::collections::VecDeque;

use super::Packet;
use super::element::Element;

/// Between two counted elements come a few addresses and contexts, never this many.
const MAX_ELEMENTS_PER_DEPTH: usize = 8;

/// The trace resolved more elements than it gave.
pub(super) struct Overrun;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Speculation {
    /// Oldest first. It starts with a counted element, since only those can be cancelled.
    queue: VecDeque<Element>,
}

impl Speculation {
    /// Starts after `uncommitted` elements that were never seen.
    pub fn after_unseen(uncommitted: u32, max_depth: u16) -> Self {
        let unseen = uncommitted.min(max_depth.into()) as usize;
        Self { queue: std::iter::repeat_n(Element::Placeholder, unseen).collect() }
    }

    pub fn heap_bytes(&self) -> usize {
        size_of::<Self>() + self.queue.len() * size_of::<Element>()
    }

    pub fn push(&mut self, element: Element) {
        self.queue.push_back(element);
    }

    /// Applies what `packet` resolves, after its own elements were pushed, and gives the elements
    /// that are now certain to `emit`.
    pub fn resolve(
        &mut self,
        packet: Packet,
        max_depth: u16,
        mut emit: impl FnMut(Element),
    ) -> Result<(), Overrun> {
        let depth = self.queue.iter().filter(|element| element.is_counted()).count();
        let mut commits = match packet {
            Packet::Commit(count) | Packet::CycleCount { commits: count, .. } => count as usize,
            _ => depth.saturating_sub(max_depth.into()),
        };
        while let Some(element) = self.queue.pop_front_if(|next| commits > 0 || !next.is_counted())
        {
            commits -= usize::from(element.is_counted());
            emit(element);
        }
        if commits > 0 || self.queue.len() > MAX_ELEMENTS_PER_DEPTH * (usize::from(max_depth) + 1) {
            return Err(Overrun);
        }
        match packet {
            Packet::Cancel { count, mispredict, .. } => {
                self.cancel(count)?;
                if mispredict { self.mispredict() } else { Ok(()) }
            }
            Packet::Mispredict(_) => self.mispredict(),
            _ => Ok(()),
        }
    }

    fn cancel(&mut self, mut count: u32) -> Result<(), Overrun> {
        while count > 0 {
            count -= u32::from(self.queue.pop_back().ok_or(Overrun)?.is_counted());
        }
        Ok(())
    }

    /// Flips the newest atom. The addresses after it were targets on the wrong path.
    fn mispredict(&mut self) -> Result<(), Overrun> {
        for index in (0..self.queue.len()).rev() {
            match &mut self.queue[index] {
                Element::Atom(taken) => *taken = !*taken,
                Element::Placeholder => {}
                Element::Address(_) => {
                    self.queue.remove(index);
                    continue;
                }
                _ => continue,
            }
            return Ok(());
        }
        Err(Overrun)
    }
}
