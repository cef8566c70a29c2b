// How a group's range becomes its parameters, and its values their codes. `codec.rs` explains each function, and both
// give the same bits.
#pragma once
#include "minifloat.cuh"
#include "random.cuh"

constexpr u32 INT8 = 0;
constexpr u32 HALF8 = 1;
constexpr u32 HALF4 = 2;
constexpr u32 HALF2 = 3;
constexpr u32 SCALED_FP8 = 4;
constexpr u32 MX4 = 5;
constexpr u32 MSFP = 6;
constexpr u32 HFP8 = 7;
constexpr u32 ROUNDED_BF16 = 8;
constexpr float INTEGERS = 12582912.0f;

DEVICE i32 ordered(i32 bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); }

struct Scaling {
    float shrink;
    float origin;
    float factor;
    u32 extra;
    u64 parameters;
    bool is_nan;
    bool overflows;
};

struct Codec {
    u64 seed;
    Minifloat element;
    u32 given_kind;
    float epsilon;
    u32 nudge;
    u32 random_nudge;
    u32 stochastic;
    u32 records_padding;

    DEVICE u32 kind() const { return chosen(KIND, given_kind); }
    DEVICE bool is_half() const { return kind() >= HALF8 && kind() <= HALF2; }
    DEVICE bool is_elementwise() const { return kind() >= HFP8; }
    DEVICE u32 parameter_bytes() const { return kind() >= MSFP ? 0 : kind() == MX4 ? 1 : is_half() ? 4 : 8; }
    DEVICE u32 bits() const {
        return kind() == HALF2                    ? 2
               : kind() == HALF4 || kind() == MX4 ? 4
               : kind() == MSFP                   ? 32
               : kind() == ROUNDED_BF16           ? 16
                                                  : 8;
    }

    DEVICE Scaling scaling(float low, float high, u64 group) const {
        u32 largest = max(as_bits(low) & 0x7FFFFFFF, as_bits(high) & 0x7FFFFFFF);
        Scaling s = {1, 0, 0, max(largest >> 23, 1u), 0, kind() < MSFP && largest >= 0x7F800000, false};
        if (kind() == INT8) {
            s.shrink = is_finite(high - low) ? 1.0f : 0.5f;
            s.origin = low * s.shrink;
            float range = high * s.shrink - s.origin;
            s.factor = 255.0f / (range + epsilon);
            s.parameters =
                s.is_nan ? 0x7FC000007FC00000ull : as_bits(range / (255.0f * s.shrink)) | (u64)as_bits(low) << 32;
        } else if (is_half()) {
            s.origin = from_f16((u16)to_f16_pair(low, 0));
            float scale = from_f16((u16)to_f16_pair((high - s.origin) / (float)((1 << bits()) - 1), 0));
            if (scale == 0) {
                scale = 1;
            }
            s.overflows = !s.is_nan && !(is_finite(scale) && is_finite(s.origin));
            s.is_nan |= s.overflows;
            s.factor = 1.0f / scale;
            s.parameters = s.is_nan ? 0x7E007E00 : to_f16_pair(scale, s.origin);
        } else if (kind() == SCALED_FP8) {
            s.factor = element.largest / (epsilon + as_float(largest));
            s.parameters = s.is_nan ? 0x7FC00000 : as_bits(s.factor);
        } else if (kind() == MX4) {
            u64 noise = random_nudge | stochastic ? mix_bits(seed, group) : 0;
            i32 field = (largest + nudge + ((u32)noise & random_nudge)) >> 23;
            u32 exponent = clamp(field - (i32)(3 - element.mantissa_bits), 0, 252);
            s.factor = as_float((254 - exponent) << 23);
            s.extra = (u32)(noise >> 32);
            s.parameters = s.is_nan ? 255 : exponent;
        }
        return s;
    }

    DEVICE u32 encode(const Scaling& s, float value, u32 column) const {
        u32 own = as_bits(value);
        if (kind() == INT8) {
            return as_bits(fma(value, s.shrink, -s.origin) * s.factor + INTEGERS) & 255;
        }
        if (is_half()) {
            return as_bits(-fmax(-fmax((value - s.origin) * s.factor, 0), 1 - (1 << bits())) + INTEGERS) -
                   as_bits(INTEGERS);
        }
        if (kind() == SCALED_FP8 || kind() == HFP8) {
            return element.encode(kind() == HFP8 ? value : value * s.factor);
        }
        if (kind() == MX4) {
            return encode_mx(value * s.factor, s.extra + column * 0x9E3779B9u);
        }
        if (kind() == MSFP) {
            return value != value ? own : round_msfp(own & 0x7FFFFFFF, s.extra) | (own & 1u << 31);
        }
        return value != value ? own >> 16 | 0x40 : (own + 0x8000) >> 16;
    }

    DEVICE u32 encode_mx(float value, u32 key) const {
        u32 held = element.held(value);
        u32 magnitude = element.mantissa_bits == 0 && held < element.smallest ? 0 : held | 1;
        if (stochastic) {
            u32 step = element.binade(held) - (element.mantissa_bits << 23);
            float noise = (float)((key ^ key >> 15) * 0x85EBCA6Bu >> 16) * (1.0f / 65536);
            magnitude = as_bits(floor(as_float(held) * as_float(0x7F000000 - step) + noise) * as_float(step));
        }
        return element.code(magnitude, value);
    }

    DEVICE u32 round_msfp(u32 magnitude, u32 shared) const {
        u32 field = max(magnitude >> 23, 1u);
        u32 base = (field - 1) << 23;
        u32 below = max(element.smallest >> 23, field) - field;
        u32 dropped = min(23 - element.mantissa_bits + (shared - field) + below, 25u);
        u32 doubled = (magnitude - base) << 1;
        u32 rounded = (doubled + (1 << dropped) - 1 + (doubled >> (dropped + 1) & 1)) >> (dropped + 1) << dropped;
        return min(rounded ? rounded + base : 0, as_bits(element.largest));
    }

    DEVICE void unpack(u64 parameters, float& scale, float& bias) const {
        u32 first = (u32)parameters;
        scale = is_half() ? from_f16((u16)first)
                          : as_float(kind() != MX4  ? first
                                     : first == 255 ? 0x7FC00000
                                                    : max(first << 23, 1u << 22));
        bias = is_half() ? from_f16((u16)(first >> 16)) : as_float((u32)(parameters >> 32));
    }

    DEVICE float decode(float scale, float bias, u32 code) const {
        if (kind() <= HALF2) {
            return fma(as_float(as_bits(INTEGERS) | code) - INTEGERS, scale, bias);
        }
        if (kind() == ROUNDED_BF16) {
            return as_float(code << 16);
        }
        float value = element.decode(code);
        return kind() == SCALED_FP8 ? value / scale : kind() == MX4 ? value * scale : value;
    }
};
