//! Emulated device memory: each buffer ends at a guard page, with canaries in the slack on both sides.

use fbgemm_core::internal::backend::{ALIGNMENT, Shared};

const CANARY: u8 = 0xCA;
/// Not a number as any float, and -1 as any integer.
const POISON: u8 = 0xFF;
/// Bytes before the buffer that are checked. Farther back comes a guard page.
const FRONT: usize = 256;
/// A larger buffer is left untouched, so that tests of huge tables cost only the pages that they use.
pub(crate) const LAZY: usize = 1 << 28;

pub(crate) struct Buffer {
    mapping: Shared<u8>,
    mapped: usize,
    pub(crate) data: Shared<u8>,
    bytes: usize,
}

pub(crate) fn page() -> usize {
    // SAFETY: the call takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

impl Buffer {
    pub(crate) fn new(bytes: usize) -> Option<Self> {
        let page = page();
        let padded = bytes.checked_next_multiple_of(ALIGNMENT)?;
        let usable = padded.checked_add(FRONT)?.checked_next_multiple_of(page)?;
        let mapped = usable.checked_add(2 * page)?;
        // SAFETY: a fresh private mapping is made, and every access lies in its usable middle.
        unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            let mapping = libc::mmap(std::ptr::null_mut(), mapped, libc::PROT_NONE, flags, -1, 0);
            if mapping == libc::MAP_FAILED {
                return None;
            }
            let data = mapping.cast::<u8>().add(page + usable - padded);
            let buffer = Self { mapping: Shared(mapping.cast()), mapped, data: Shared(data), bytes };
            if libc::mprotect(mapping.add(page), usable, libc::PROT_READ | libc::PROT_WRITE) != 0 {
                return None;
            }
            data.sub(FRONT).write_bytes(CANARY, FRONT);
            data.add(bytes).write_bytes(CANARY, padded - bytes);
            data.write_bytes(POISON, if bytes < LAZY { bytes } else { 0 });
            Some(buffer)
        }
    }

    /// Says where a canary has died, and revives it.
    pub(crate) fn damage(&mut self) -> Option<String> {
        let slack = self.bytes.next_multiple_of(ALIGNMENT) - self.bytes;
        let sides = [("before", self.data.0.wrapping_sub(FRONT), FRONT), ("after", self.data.at(self.bytes), slack)];
        sides.into_iter().find_map(|(side, start, len)| {
            // SAFETY: `new` wrote these bytes, and only a faulty kernel, which has ended, touches them.
            let canaries = unsafe { std::slice::from_raw_parts_mut(start, len) };
            let dead = canaries != &[CANARY; FRONT][..len];
            canaries.fill(CANARY);
            dead.then(|| format!("a write {side} a buffer of {} bytes", self.bytes))
        })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made.
        unsafe { libc::munmap(self.mapping.0.cast(), self.mapped) };
    }
}
