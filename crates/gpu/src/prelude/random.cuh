// Counter-based randomness and stochastic rounding: the same functions as in fbgemm-core and fbgemm-simd.
#pragma once
#include "prelude.cuh"

DEVICE u64 mix_bits(u64 key, u64 value) {
    u64 bits = key ^ value * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ bits >> 32) * 0xD6E8FEB86659FD93ull;
    bits = (bits ^ bits >> 32) * 0xD6E8FEB86659FD93ull;
    return bits ^ bits >> 32;
}

// MurmurHash3's 64-bit finalizer.
DEVICE u64 murmur_finish(u64 bits) {
    bits = (bits ^ bits >> 33) * 0xFF51AFD7ED558CCDull;
    bits = (bits ^ bits >> 33) * 0xC4CEB9FE1A85EC53ull;
    return bits ^ bits >> 33;
}

// One of the value's two neighbours in `type` (F16 or BF16), with the value as its expectation.
DEVICE float round_stochastically(float value, u32 type, u32 key, u32 column) {
    // The noise has as many bits as the type drops. The bound keeps the step and its inverse normal numbers.
    u32 noise_bits = type == F16 ? 13 : 16;
    u32 lowest = type == F16 ? 127 - 14 : 127 - 119;
    u32 bits = key + column * 0x9E3779B9u;
    bits = (bits ^ bits >> 15) * 0x85EBCA6Bu;
    // The last bits of this power of two are a fraction, and one instruction puts the noise there.
    u32 power = (127 + 23 - noise_bits) << 23;
    float noise = as_float(power + (bits >> (32 - noise_bits))) - as_float(power);
    u32 step = max(as_bits(value) & 0x7F800000, lowest << 23) - ((23 - noise_bits) << 23);
    return floor(fma(value, as_float(0x7F000000 - step), noise)) * as_float(step);
}
