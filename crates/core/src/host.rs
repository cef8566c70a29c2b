//! Host memory.

use crate::internal::backend::{Allocation, Shared};
use crate::{Error, ErrorKind, Result, View};
use std::alloc::{self, Layout};

/// Rows that start on a cache line take the fewest lines.
const LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

struct Block(Shared<u8>, Layout);

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `allocate` got this pointer from the global allocator with this layout.
        unsafe { alloc::dealloc(self.0.0, self.1) }
    }
}

pub(crate) fn no_room(bytes: usize) -> Error {
    Error::new(ErrorKind::OutOfMemory, format_args!("cannot allocate {bytes} bytes on the cpu"))
}

/// Refuses more bytes than the process may use. A system that promises any amount kills the process as it writes them.
#[inline]
pub fn check_room(bytes: usize) -> Result<()> {
    if bytes > 1 << 28 && bytes as u64 > crate::limits::memory_and_swap() { Err(no_room(bytes)) } else { Ok(()) }
}

/// Aligns by hand: with a small alignment in the layout, zeroed memory comes as untouched pages and costs nothing.
pub(crate) fn allocate(bytes: usize, zeroed: bool) -> Result<Allocation> {
    // With debug assertions a small block has no spare bytes, so that valgrind sees an access just past its end.
    let exact = cfg!(debug_assertions) && bytes < 1 << 20;
    let size = if exact { bytes.max(1) } else { bytes.saturating_add(LINE) };
    let alignment = if exact { LINE } else { 1 };
    let layout = Layout::from_size_align(size, alignment).map_err(|_| no_room(bytes))?;
    // SAFETY: the layout's size is not zero.
    let block = unsafe { if zeroed { alloc::alloc_zeroed(layout) } else { alloc::alloc(layout) } };
    if block.is_null() {
        return Err(no_room(bytes));
    }
    let data = block.map_addr(|address| address.next_multiple_of(LINE));
    // SAFETY: the block is aligned or has `LINE` spare bytes, so `bytes` follow the aligned address, and `Block` owns them.
    Ok(unsafe { Allocation::new(data, Block(Shared(block), layout)) })
}

/// Asks for huge pages: the first write to a large output otherwise spends most of its time in page faults.
pub fn prefer_huge_pages(data: *mut u8, bytes: usize) {
    let start = data.addr().next_multiple_of(HUGE_PAGE);
    let len = (data.addr() + bytes).saturating_sub(start) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        #[cfg(target_os = "linux")]
        // SAFETY: the advice changes no contents, and a refusal only leaves the pages small.
        unsafe {
            libc::madvise(data.with_addr(start).cast(), len, libc::MADV_HUGEPAGE);
        }
    }
}

/// Copies a strided host view to row-major order.
///
/// # Safety
/// `from` must be on the CPU and not empty, and `to` must have room for it.
pub(crate) unsafe fn pack(from: View<'_>, to: *mut u8) {
    let shape = from.shape();
    let strides = from.strides();
    let size = from.dtype().size();
    let outer = shape.len() - 1;
    let width = shape[outer];
    let step = strides[outer];
    for line in 0..from.len() / width {
        let mut rest = line;
        let mut start = 0;
        for axis in (0..outer).rev() {
            start += rest % shape[axis] * strides[axis];
            rest /= shape[axis];
        }
        // SAFETY: `start` and `step` follow the view's own strides, and `line * width` stays below its length.
        unsafe {
            let from = from.as_ptr().add(start * size);
            let to = to.add(line * width * size);
            match size {
                _ if step == 1 => to.copy_from_nonoverlapping(from, width * size),
                1 => gather::<u8>(from, step, to, width),
                2 => gather::<u16>(from, step, to, width),
                4 => gather::<u32>(from, step, to, width),
                _ => gather::<u64>(from, step, to, width),
            }
        }
    }
}

/// # Safety
/// Both pointers must be aligned for `T` and valid for `count` elements, those of `from` being `step` apart.
unsafe fn gather<T>(from: *const u8, step: usize, to: *mut u8, count: usize) {
    for i in 0..count {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<T>().add(i).write(from.cast::<T>().add(i * step).read()) }
    }
}
