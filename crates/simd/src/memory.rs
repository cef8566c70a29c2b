//! Loads and stores whose element type and length are values. Both fold away where they are constants.

use crate::{MAX_LANES, Vector};
use fbgemm_core::DType;

/// Loads `count.min(LANES)` elements of F32, F16 or BF16, and zeroes any other lanes.
///
/// # Safety
/// `from` must be valid for that many elements of `dtype`.
#[inline(always)]
pub unsafe fn load<V: Vector>(dtype: DType, from: *const u8, count: usize) -> V {
    // SAFETY: the caller's promise.
    unsafe { if count >= V::LANES { load_whole(dtype, from) } else { V::load_part(dtype, from, count) } }
}

/// As [`Vector::load_codes`], for `count.min(LANES)` codes that end on a byte. Any other codes are zero.
///
/// # Safety
/// As for that, with the codes up to the last of those.
#[inline(always)]
pub unsafe fn load_codes<V: Vector>(bits: usize, from: *const u8, first: usize, count: usize) -> V {
    let mut buffer = [0; 2 + MAX_LANES];
    // SAFETY: the caller's promise, and the buffer holds two bytes and a whole vector.
    unsafe {
        if count >= V::LANES || V::LANES == 1 {
            return V::load_codes(bits, from, first);
        }
        copy_short(from.add(first * bits / 8), buffer.as_mut_ptr().add(2), count * bits / 8, 1);
        V::load_codes(bits, buffer.as_ptr().add(2), 0)
    }
}

/// Stores `count.min(LANES)` lanes as F32, F16 or BF16, rounding to nearest.
///
/// # Safety
/// `to` must be valid for that many elements of `dtype`.
#[inline(always)]
pub unsafe fn store<V: Vector>(value: V, dtype: DType, to: *mut u8, count: usize) {
    // SAFETY: the caller's promise.
    unsafe { if count >= V::LANES { store_whole(value, dtype, to) } else { value.store_part(dtype, to, count) } }
}

/// Starts to fetch the cache line with this address. Any address is harmless.
#[inline(always)]
pub fn prefetch_line(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults and changes no register.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Starts to fetch the cache lines of a range that is not empty.
#[inline(always)]
pub fn prefetch(start: *const u8, bytes: usize) {
    (0..bytes).step_by(64).for_each(|byte| prefetch_line(start.wrapping_add(byte)));
    prefetch_line(start.wrapping_add(bytes - 1));
}

#[inline(always)]
unsafe fn load_whole<V: Vector>(dtype: DType, from: *const u8) -> V {
    // SAFETY: callers pass an address that is valid for `LANES` elements.
    unsafe {
        match dtype {
            DType::F16 => V::load_f16(from.cast()),
            DType::BF16 => V::load_bf16(from.cast()),
            _ => V::load_f32(from.cast()),
        }
    }
}

#[inline(always)]
unsafe fn store_whole<V: Vector>(value: V, dtype: DType, to: *mut u8) {
    // SAFETY: callers pass an address that is valid for `LANES` elements.
    unsafe {
        match dtype {
            DType::F16 => value.store_f16(to.cast()),
            DType::BF16 => value.store_bf16(to.cast()),
            _ => value.store_f32(to.cast()),
        }
    }
}

/// Copies fewer than 32 bytes, a multiple of `unit`, in fixed-size pieces. `memcpy` would spill every vector.
#[inline(always)]
unsafe fn copy_short(from: *const u8, to: *mut u8, bytes: usize, unit: usize) {
    let mut done = 0;
    for piece in [16, 8, 4, 2, 1] {
        if piece >= unit && bytes & piece != 0 {
            // SAFETY: the pieces add up to `bytes`, for which callers pass valid addresses.
            unsafe { to.add(done).copy_from_nonoverlapping(from.add(done), piece) };
            done += piece;
        }
    }
}

#[inline(always)]
pub(crate) unsafe fn load_through_buffer<V: Vector>(dtype: DType, from: *const u8, count: usize) -> V {
    let mut buffer = [0f32; MAX_LANES];
    // SAFETY: `from` is valid for `count < LANES` elements, and the buffer holds a whole vector.
    unsafe {
        copy_short(from, buffer.as_mut_ptr().cast(), count * dtype.size(), 2);
        load_whole(dtype, buffer.as_ptr().cast())
    }
}

#[inline(always)]
pub(crate) unsafe fn store_through_buffer<V: Vector>(value: V, dtype: DType, to: *mut u8, count: usize) {
    let mut buffer = [0f32; MAX_LANES];
    // SAFETY: `to` is valid for `count < LANES` elements, and the buffer holds a whole vector.
    unsafe {
        store_whole(value, dtype, buffer.as_mut_ptr().cast());
        copy_short(buffer.as_ptr().cast(), to, count * dtype.size(), 2);
    }
}

/// `LANES` entries from `MAX_LANES - count` on are a mask of the first `count` lanes.
static FIRST_LANES: [u32; 2 * MAX_LANES] = {
    let mut masks = [0; 2 * MAX_LANES];
    let mut lane = 0;
    while lane < MAX_LANES {
        masks[lane] = u32::MAX;
        lane += 1;
    }
    masks
};

/// All bits set in the first `count` lanes, and none in the others.
#[inline(always)]
pub(crate) fn first_lanes<V: Vector>(count: usize) -> V {
    // SAFETY: the load starts in the first half of the table, or at its middle, and is at most half as long.
    unsafe { V::load_f32(FIRST_LANES.as_ptr().add(MAX_LANES - count.min(MAX_LANES)).cast()) }
}
