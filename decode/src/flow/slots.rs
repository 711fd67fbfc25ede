//! The memory of the two caches' tables.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use memmap2::MmapMut;

/// A power of two of zeroed slots, aligned to cache lines.
pub(super) struct Slots<T> {
    memory: MmapMut,
    bytes: Range<usize>,
    index_bits: u32,
    slot: PhantomData<T>,
}

impl<T: Pod> Slots<T> {
    pub fn new(index_bits: u32) -> Self {
        const HUGE_PAGE: usize = 2 << 20;
        let size = size_of::<T>() << index_bits;
        let alignment = if size >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let memory =
            MmapMut::map_anon(size + alignment - 1).expect("out of memory for the flow cache");
        // Lookups are scattered, so on small pages most would miss the TLB.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        let start = memory.as_ptr().align_offset(alignment);
        Self { memory, bytes: start..start + size, index_bits, slot: PhantomData }
    }

    pub fn index_bits(&self) -> u32 {
        self.index_bits
    }

    #[inline(always)]
    pub fn view(&mut self) -> View<'_, T> {
        View {
            slots: bytemuck::cast_slice_mut(&mut self.memory[self.bytes.clone()]),
            shift: 64 - self.index_bits,
        }
    }
}

pub(super) struct View<'a, T> {
    pub slots: &'a mut [T],
    shift: u32,
}

impl<T> View<'_, T> {
    /// The slot for a key of two words.
    #[inline(always)]
    pub fn index(&self, first: u64, second: u64) -> usize {
        let mixed =
            first.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ second.wrapping_mul(0xc2b2_ae3d_27d4_eb4f);
        (mixed >> self.shift) as usize
    }

    /// Asks the processor to fetch a slot while other lanes take their turn.
    #[inline(always)]
    pub fn prefetch(&self, index: usize) {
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
    }
}
