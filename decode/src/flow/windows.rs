//! The second cache: what the next eight raw bytes do in one state.
//!
//! A hit parses nothing. A slot covers the whole packets that start its window, and stands for
//! their transitions until its hits are folded back into them.

use bytemuck::{Pod, Zeroable};
use memmap2::MmapMut;

use super::Stepper;
use super::returns::{ReturnStack, StackChange, WINDOW_DEPTH};
use super::transitions::{StateIds, Transition, Transitions};

pub(super) const WINDOW: usize = 8;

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
    fn head(&mut self) -> &mut Head;
    /// Changes the stack as the window does, unless the window popped other addresses.
    fn apply(&self, returns: &mut ReturnStack) -> bool;
    fn pack(window: Window) -> Self;
    fn unpack(self) -> Window;
}

impl Slot for Head {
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

    /// Hands the hits on to the transitions that the window covers.
    fn fold<P: Stepper>(self, transitions: &mut Transitions<P>) {
        let Head { bytes, state, hits, length, ticks, .. } = self.head;
        let (mut replay, bytes) = (Self::new(state, bytes), bytes.to_le_bytes());
        let mut scanner = transitions.scanners.get(state.scanner).clone();
        while replay.head.length + 2 * ticks < length {
            let Self { head, change } = replay;
            let stack = |depth: usize| match depth.checked_sub(head.pushes()) {
                None => change.pushed[head.pushes() - 1 - depth],
                Some(below) => self.change.popped[WINDOW_DEPTH - 1 - head.pops() - below],
            };
            let token = P::token(&mut scanner, &bytes[head.length.into()..])
                .expect("the window was made of tokens");
            let step = transitions
                .find(head.next.core, token, stack)
                .expect("a window's transitions outlive it");
            *step.hits += hits;
            replay.extend(token.length, &step, stack);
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
    memory: MmapMut,
    /// The table's place in `memory`, aligned for huge pages.
    bytes: std::ops::Range<usize>,
    shift: u32,
    slot: std::marker::PhantomData<S>,
}

impl<S: Slot> Windows<S> {
    pub fn new(index_bits: u32) -> Self {
        const HUGE_PAGE: usize = 2 << 20;
        let size = size_of::<S>() << index_bits;
        let memory = MmapMut::map_anon(size + HUGE_PAGE).expect("out of memory for the flow cache");
        // Lookups are scattered over the table, so on small pages most would miss the TLB.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        let start = memory.as_ptr().align_offset(HUGE_PAGE);
        Self {
            memory,
            bytes: start..start + size,
            shift: 64 - index_bits,
            slot: std::marker::PhantomData,
        }
    }

    #[inline(always)]
    pub fn table(&mut self) -> Table<'_, S> {
        Table {
            slots: bytemuck::cast_slice_mut(&mut self.memory[self.bytes.clone()]),
            shift: self.shift,
        }
    }

    /// Adds every hit to `transitions`. The windows must not be used again.
    pub fn fold_into<P: Stepper>(&mut self, transitions: &mut Transitions<P>) {
        for slot in self.table().slots {
            if slot.head().hits > 0 {
                slot.unpack().fold(transitions);
            }
        }
    }

    pub fn clear(&mut self) {
        self.table().slots.fill(S::zeroed());
    }
}

pub(super) struct Table<'a, S> {
    slots: &'a mut [S],
    shift: u32,
}

impl<S: Slot> Table<'_, S> {
    #[inline(always)]
    fn index(&self, state: StateIds, bytes: u64) -> usize {
        let mixed = bytes.wrapping_mul(0x9e37_79b9_7f4a_7c15)
            ^ bytemuck::cast::<StateIds, u64>(state).wrapping_mul(0xc2b2_ae3d_27d4_eb4f);
        (mixed >> self.shift) as usize
    }

    /// Gives a window's slot, and asks the processor to fetch it.
    #[inline(always)]
    pub fn prefetch(&self, state: StateIds, bytes: u64) -> usize {
        let index = self.index(state, bytes);
        let _slot = self.slots.as_ptr().wrapping_add(index);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has SSE, and a prefetch neither reads nor faults.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_slot.cast());
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch neither reads nor faults.
        unsafe {
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _slot, options(nostack, readonly, preserves_flags));
        }
        index
    }

    #[inline(always)]
    pub fn get(&mut self, index: usize) -> Option<&mut S> {
        self.slots.get_mut(index)
    }

    /// Stores `window`, unless the slot's holder has been used since the last such attempt.
    pub fn offer<P: Stepper>(&mut self, window: Window, transitions: &mut Transitions<P>) {
        let slot = &mut self.slots[self.index(window.head.state, window.head.bytes)];
        let holder = slot.head();
        if holder.hits as u8 != holder.hits_when_challenged {
            holder.hits_when_challenged = holder.hits as u8;
            return;
        }
        if holder.hits > 0 {
            slot.unpack().fold(transitions);
        }
        *slot = S::pack(window);
    }
}
