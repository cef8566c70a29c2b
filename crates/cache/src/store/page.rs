//! The memory of records in RAM, which can be pinned so that a GPU reads and writes them where they are.

use fbgemm_core::internal::backend::prefer_huge_pages;
use memmap2::MmapRaw;

/// Pinned ranges end at multiples of this, so that they split no huge page.
const PIN_STEP: usize = 2 << 20;

/// Unpins its range when it is dropped.
pub type Pin = Box<dyn Send + Sync>;

/// What makes memory reachable for a GPU.
pub trait Pinner {
    /// Pins a range if it can.
    ///
    /// # Safety
    /// The memory must stay until the result is dropped.
    unsafe fn pin(&self, data: *mut u8, bytes: usize) -> Option<Pin>;
}

/// Zeros, which take memory only as they are written or pinned.
pub(super) struct Page {
    /// It is None only while the page is dropped.
    memory: Option<MmapRaw>,
    pins: Vec<Pin>,
    /// The bytes from the start that those cover.
    pinned: usize,
    /// The process that has kept the memory from its children.
    owner: Option<u32>,
}

impl Page {
    pub fn new(bytes: usize) -> Option<Self> {
        let memory = MmapRaw::from(memmap2::MmapMut::map_anon(bytes).ok()?);
        prefer_huge_pages(memory.as_mut_ptr(), bytes);
        Some(Self { memory: Some(memory), pins: Vec::new(), pinned: 0, owner: None })
    }

    pub fn data(&self) -> *mut u8 {
        self.memory.as_ref().map_or(std::ptr::null_mut(), MmapRaw::as_mut_ptr)
    }

    /// Whether this is a forked process, which lacks the memory.
    pub fn is_lost(&self) -> bool {
        self.owner.is_some_and(|owner| owner != std::process::id())
    }

    /// Makes sure that the first `bytes` are pinned, or all if there are fewer. Each new range is as large as all
    /// before it.
    pub fn pin(&mut self, bytes: usize, pinner: &dyn Pinner) -> Option<()> {
        let memory = self.memory.as_ref()?;
        if bytes.min(memory.len()) <= self.pinned {
            return Some(());
        }
        // A fork would copy pinned memory at once.
        #[cfg(target_os = "linux")]
        memory.advise(memmap2::Advice::DontFork).ok()?;
        self.owner = Some(std::process::id());
        let start = memory.as_mut_ptr();
        let end = (start.addr() + bytes.max(2 * self.pinned)).next_multiple_of(PIN_STEP) - start.addr();
        let end = end.min(memory.len());
        // The system would otherwise clear new memory on one thread, which takes longer than pinning it.
        #[cfg(target_os = "linux")]
        fbgemm_core::Context::cpu().parallel_ranges(end - self.pinned, PIN_STEP, &|range| {
            _ = memory.advise_range(memmap2::Advice::PopulateWrite, self.pinned + range.start, range.len());
        });
        // SAFETY: the range is inside the memory, and a page drops its pins first.
        self.pins.push(unsafe { pinner.pin(start.wrapping_add(self.pinned), end - self.pinned)? });
        self.pinned = end;
        Some(())
    }

    pub fn unpin(&mut self) {
        if self.owner.is_none() || self.is_lost() {
            return;
        }
        self.pins.clear();
        self.pinned = 0;
        #[cfg(target_os = "linux")]
        if self.memory.as_ref().is_some_and(|memory| memory.advise(memmap2::Advice::DoFork).is_ok()) {
            self.owner = None;
        }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        if self.is_lost() {
            // The addresses may have been given to other memory.
            std::mem::forget(self.memory.take());
            std::mem::forget(std::mem::take(&mut self.pins));
        }
        self.pins.clear();
    }
}
