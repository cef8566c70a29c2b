//! Counter-based randomness, which no thread count or order of work can change. Internal to the fbgemm-rs crates.
//!
//! `random.cuh` in fbgemm-gpu is the same function, so that CPU and GPU draw the same numbers.

/// Mixes `value` into `key`. For a fixed key this is a bijection whose output bits all depend on all input bits.
#[inline]
pub fn mix(key: u64, value: u64) -> u64 {
    let mut bits = key ^ value.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    for _ in 0..2 {
        bits = (bits ^ (bits >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    }
    bits ^ (bits >> 32)
}
