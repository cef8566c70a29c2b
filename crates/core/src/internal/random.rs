//! Counter-based randomness, which no thread count or order of work can change.
//!
//! `random.cuh` in fbgemm-gpu has the same functions, so that CPU and GPU draw the same numbers.

/// Mixes `value` into `key`. For a fixed key this is a bijection whose output bits all depend on all input bits.
#[inline]
pub fn mix(key: u64, value: u64) -> u64 {
    let mut bits = key ^ value.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    for _ in 0..2 {
        bits = (bits ^ (bits >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    }
    bits ^ (bits >> 32)
}

/// MurmurHash3's 64-bit finalizer. FBGEMM's hash maps and cache sets are laid out by it.
#[inline]
pub fn murmur_finish(mut bits: u64) -> u64 {
    for factor in [0xFF51_AFD7_ED55_8CCD, 0xC4CE_B9FE_1A85_EC53] {
        bits = (bits ^ (bits >> 33)).wrapping_mul(factor);
    }
    bits ^ (bits >> 33)
}
