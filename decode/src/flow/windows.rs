//! The second cache: what the next eight raw bytes do in one state.
//!
//! A hit parses nothing. A slot covers the whole packets that start its window, and stands for
//! their transitions until its hits are folded back into them.

use bytemuck::{Pod, Zeroable};

use super::returns::{ReturnStack, StackChange, WINDOW_DEPTH};
use super::slots::{Slots, View};
use super::transitions::{Probe, Search, StateIds, Transition, Transitions};
use super::{Stepper, Token};

pub(super) const WINDOW: usize = 8;
const FOLDED_TOGETHER: usize = 16;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Head {
    pub bytes: u64,
    pub state: StateIds,
    pub next: StateIds,
    pub hits: u32,
    /// The low byte of `hits` when another window last wanted this slot.
    hits_when_challenged: u8,
    /// The bytes used, with the closing tick packet if there is one.
    pub length: u8,
    /// 1 if the window closes with a tick packet.
    pub ticks: u8,
    /// How many addresses it pops, and in the high four bits how many it pushes.
    depths: u8,
}

impl Head {
    fn pops(&self) -> usize {
        (self.depths & 0xf).into()
    }

    fn pushes(&self) -> usize {
        (self.depths >> 4).into()
    }
}

/// A window for any trace, on one cache line.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Window {
    pub head: Head,
    change: StackChange,
}

/// A table entry: a [`Window`], or just its [`Head`] for traces that never use a return stack.
pub(super) trait Slot: Pod + Send {
    const HAS_STACK: bool;

    fn head(&mut self) -> &mut Head;
    /// Changes the stack as the window does, unless the window popped other addresses.
    fn apply(&self, returns: &mut ReturnStack) -> bool;
    fn pack(window: Window) -> Self;
    fn unpack(self) -> Window;
}

impl Slot for Head {
    const HAS_STACK: bool = false;

    fn head(&mut self) -> &mut Head {
        self
    }

    fn apply(&self, _: &mut ReturnStack) -> bool {
        true
    }

    fn pack(window: Window) -> Self {
        debug_assert_eq!(window.head.depths, 0);
        window.head
    }

    fn unpack(self) -> Window {
        Window { head: self, change: StackChange::default() }
    }
}

impl Slot for Window {
    const HAS_STACK: bool = true;

    fn head(&mut self) -> &mut Head {
        &mut self.head
    }

    #[inline(always)]
    fn apply(&self, returns: &mut ReturnStack) -> bool {
        returns.apply(&self.change, self.head.pops(), self.head.pushes())
    }

    fn pack(window: Window) -> Self {
        window
    }

    fn unpack(self) -> Window {
        self
    }
}

impl Window {
    /// A window that covers no packet yet.
    pub fn new(state: StateIds, bytes: u64) -> Self {
        Self { head: Head { bytes, state, next: state, ..Head::default() }, ..Self::default() }
    }

    /// Adds a packet's transition, unless the stack change would no longer fit. `stack` gives the
    /// return addresses before that packet.
    #[inline(always)]
    pub fn extend(
        &mut self,
        length: usize,
        step: &Transition<'_>,
        stack: impl Fn(usize) -> u32,
    ) -> bool {
        if step.pops > 0 || !step.pushes.is_empty() {
            let (old_pops, old_pushes) = (self.head.pops(), self.head.pushes());
            let kept = old_pushes.saturating_sub(step.pops);
            let pops = old_pops + step.pops.saturating_sub(old_pushes);
            if pops.max(kept + step.pushes.len()) > WINDOW_DEPTH {
                return false;
            }
            for (count, depth) in (old_pops + 1..=pops).zip(old_pushes..) {
                self.change.popped[WINDOW_DEPTH - count] = stack(depth);
            }
            self.change.pushed[kept..].iter_mut().zip(step.pushes).for_each(|(to, &id)| *to = id);
            self.head.depths = (pops | (kept + step.pushes.len()) << 4) as u8;
        }
        self.head.length += length as u8;
        self.head.next.core = step.next;
        true
    }
}

/// Goes through a window's packets again, to hand its hits on to their transitions.
struct Replay<P: Stepper> {
    whole: Window,
    done: Window,
    scanner: P::Scanner,
    length: usize,
    search: Search,
}

impl<P: Stepper> Replay<P> {
    fn new(whole: Window, transitions: &mut Transitions<P>) -> Option<Self> {
        let done = Window::new(whole.head.state, whole.head.bytes);
        let mut scanner = transitions.scanners.get(whole.head.state.scanner).clone();
        let (length, search) = Self::next_search(&whole, &done, &mut scanner)?;
        transitions.prefetch(&search);
        Some(Self { whole, done, scanner, length, search })
    }

    #[inline(always)]
    fn next_search(
        whole: &Window,
        done: &Window,
        scanner: &mut P::Scanner,
    ) -> Option<(usize, Search)> {
        let packets =
            &whole.head.bytes.to_le_bytes()[..(whole.head.length - 2 * whole.head.ticks).into()];
        let mut scanned = None;
        let token = Token::next::<P>(scanner, &packets[done.head.length.into()..], &mut scanned)?;
        if let Some(scanned) = scanned {
            *scanner = scanned;
        }
        Some((token.length, Search::new(done.head.next.core, token)))
    }

    /// Makes one probe, and says whether there are more to make.
    fn advance(&mut self, transitions: &mut Transitions<P>) -> bool {
        let (Window { head, change }, popped) = (self.done, self.whole.change.popped);
        let stack = |depth: usize| match depth.checked_sub(head.pushes()) {
            None => change.pushed[head.pushes() - 1 - depth],
            Some(below) => popped[WINDOW_DEPTH - 1 - head.pops() - below],
        };
        match transitions.probe(&mut self.search, stack) {
            Probe::Found(step) => {
                *step.hits += self.whole.head.hits;
                self.done.extend(self.length, &step, stack);
                let Some(next) = Self::next_search(&self.whole, &self.done, &mut self.scanner)
                else {
                    return false;
                };
                (self.length, self.search) = next;
            }
            Probe::Pending => {}
            Probe::Unseen => unreachable!("a window's transitions outlive it"),
        }
        transitions.prefetch(&self.search);
        true
    }
}

/// Replays several windows side by side, so that their waits for memory overlap.
fn fold<P: Stepper>(mut windows: impl Iterator<Item = Window>, transitions: &mut Transitions<P>) {
    let mut replays: Vec<Replay<P>> = Vec::with_capacity(FOLDED_TOGETHER);
    loop {
        let new = windows.by_ref().filter_map(|window| Replay::new(window, transitions));
        replays.extend(new.take(FOLDED_TOGETHER));
        if replays.is_empty() {
            return;
        }
        while !replays.is_empty() {
            replays.retain_mut(|replay| replay.advance(transitions));
        }
    }
}

/// The bytes that key a window, and how many of them count. A tick packet's payload never
/// repeats, so the key ends at the first byte that could be a tick's header.
#[inline(always)]
pub(super) fn window_key<P: Stepper>(word: u64) -> (u64, usize) {
    const ONES: u64 = u64::MAX / 0xff;
    let Some(header) = P::TICK else { return (word, WINDOW) };
    let zeroed = word ^ (ONES * u64::from(header));
    let marks = zeroed.wrapping_sub(ONES) & !zeroed & (ONES << 7);
    (word & (marks ^ marks.wrapping_sub(1)), marks.trailing_zeros() as usize / 8)
}

/// A direct-mapped table.
pub(super) struct Windows<S> {
    slots: Slots<S>,
    /// Windows that lost their slot while they had hits.
    evicted: Vec<Window>,
    /// Memory is dear, so the table grows only after this many more contests for a slot.
    patience: usize,
    max_index_bits: u32,
}

impl<S: Slot> Windows<S> {
    pub fn new(max_index_bits: u32) -> Self {
        let slots = Slots::new(max_index_bits.min(14));
        Self {
            patience: Self::patience(&slots, max_index_bits),
            slots,
            evicted: Vec::new(),
            max_index_bits,
        }
    }

    fn patience(slots: &Slots<S>, max_index_bits: u32) -> usize {
        if slots.index_bits() < max_index_bits { 1 << slots.index_bits() >> 1 } else { usize::MAX }
    }

    #[inline(always)]
    pub fn table(&mut self) -> Table<'_, S> {
        Table { view: self.slots.view(), evicted: &mut self.evicted, patience: &mut self.patience }
    }

    /// A few contests are normal, so that a long trace does not grow the table by its length alone.
    pub fn forgive(&mut self, trace_bytes: usize) {
        const BYTES_PER_CONTEST: usize = 2048;
        let most = Self::patience(&self.slots, self.max_index_bits);
        self.patience = self.patience.saturating_add(trace_bytes / BYTES_PER_CONTEST).min(most);
    }

    /// Each slot's place in the larger table is next to its old one, so no window is lost.
    pub fn grow(&mut self) {
        let mut grown = Slots::new(self.max_index_bits.min(self.slots.index_bits() + 2));
        let view = grown.view();
        for &(mut slot) in &*self.slots.view().slots {
            let Head { state, bytes, .. } = *slot.head();
            if state.core != 0 {
                view.slots[index(&view, state, bytes)] = slot;
            }
        }
        (self.patience, self.slots) = (Self::patience(&grown, self.max_index_bits), grown);
    }

    /// Adds every hit to `transitions`. The windows must not be used again.
    pub fn fold_into<P: Stepper>(&mut self, transitions: &mut Transitions<P>) {
        let used = self
            .slots
            .view()
            .slots
            .iter()
            .map(|slot| slot.unpack())
            .filter(|window| window.head.hits > 0);
        fold(used.chain(self.evicted.drain(..)), transitions);
    }

    pub fn clear(&mut self) {
        self.slots.view().slots.fill(S::zeroed());
    }
}

#[inline(always)]
fn index<S>(view: &View<'_, S>, state: StateIds, bytes: u64) -> usize {
    view.index(bytes, bytemuck::cast(state))
}

/// The table while it is in use.
pub(super) struct Table<'a, S> {
    view: View<'a, S>,
    evicted: &'a mut Vec<Window>,
    patience: &'a mut usize,
}

impl<S: Slot> Table<'_, S> {
    /// Gives a window's slot, and starts to fetch it.
    #[inline(always)]
    pub fn prefetch(&self, state: StateIds, bytes: u64) -> usize {
        let index = index(&self.view, state, bytes);
        self.view.prefetch(index);
        index
    }

    #[inline(always)]
    pub fn get(&mut self, index: usize) -> Option<&mut S> {
        self.view.slots.get_mut(index)
    }

    pub fn is_crowded(&self) -> bool {
        *self.patience == 0
    }

    /// Stores `window`, unless the slot's holder has been used since the last such attempt.
    pub fn offer<P: Stepper>(&mut self, window: &Window, transitions: &mut Transitions<P>) {
        let slot = &mut self.view.slots[index(&self.view, window.head.state, window.head.bytes)];
        let holder = slot.head();
        *self.patience -= usize::from(holder.state.core != 0 && holder.state != window.head.state);
        if holder.hits as u8 != holder.hits_when_challenged {
            holder.hits_when_challenged = holder.hits as u8;
            return;
        }
        if holder.hits > 0 {
            self.evicted.push(slot.unpack());
        }
        *slot = S::pack(*window);
        if self.evicted.len() == FOLDED_TOGETHER {
            fold(self.evicted.drain(..), transitions);
        }
    }
}
