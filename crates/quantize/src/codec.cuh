// How a group's range becomes its parameters, and its values their codes. `codec.rs` explains each function, and both
// give the same bits.
#pragma once
#include "minifloat.cuh"
#include "random.cuh"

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
    FIELDS(Codec);

    DEVICE u32 chosen_kind() const { return chosen(KIND, kind); }
    DEVICE bool is_half() const { return chosen_kind() >= Kind::Half8 && chosen_kind() <= Kind::Half2; }
    DEVICE bool is_elementwise() const { return chosen_kind() >= Kind::Hfp8; }
    DEVICE u32 parameter_bytes() const {
        return chosen_kind() >= Kind::Msfp ? 0 : chosen_kind() == Kind::Mx4 ? 1 : is_half() ? 4 : 8;
    }
    DEVICE u32 bits() const {
        return chosen_kind() == Kind::Half2                                 ? 2
               : chosen_kind() == Kind::Half4 || chosen_kind() == Kind::Mx4 ? 4
               : chosen_kind() == Kind::Msfp                                ? 32
               : chosen_kind() == Kind::Bf16                                ? 16
                                                                            : 8;
    }

    DEVICE Scaling scaling(float low, float high, u64 group) const {
        u32 largest = max(as_bits(low) & 0x7FFFFFFF, as_bits(high) & 0x7FFFFFFF);
        Scaling s = {};
        s.shrink = 1;
        s.extra = max(largest >> 23, 1u);
        s.is_nan = chosen_kind() < Kind::Msfp && largest >= 0x7F800000;
        if (chosen_kind() == Kind::Int8) {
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
        } else if (chosen_kind() == Kind::ScaledFp8) {
            s.factor = element.largest / (epsilon + as_float(largest));
            s.parameters = s.is_nan ? 0x7FC00000 : as_bits(s.factor);
        } else if (chosen_kind() == Kind::Mx4) {
            u64 noise = random_round_up | stochastic ? mix_bits(seed, group) : 0;
            i32 field = (largest + round_up + ((u32)noise & random_round_up)) >> 23;
            u32 exponent = clamp(field - (i32)(3 - element.mantissa_bits), 0, 252);
            s.factor = as_float((254 - exponent) << 23);
            s.extra = (u32)(noise >> 32);
            s.parameters = s.is_nan ? 255 : exponent;
        }
        return s;
    }

    DEVICE u32 encode(const Scaling& s, float value, u32 column) const {
        u32 value_bits = as_bits(value);
        if (chosen_kind() == Kind::Int8) {
            return as_bits(fma(value, s.shrink, -s.origin) * s.factor + ROUNDING_MAGIC) & 255;
        }
        if (is_half()) {
            return as_bits(-fmax(-fmax((value - s.origin) * s.factor, 0), 1 - (1 << bits())) + ROUNDING_MAGIC) -
                   as_bits(ROUNDING_MAGIC);
        }
        if (chosen_kind() == Kind::ScaledFp8 || chosen_kind() == Kind::Hfp8) {
            return element.encode(chosen_kind() == Kind::Hfp8 ? value : value * s.factor);
        }
        if (chosen_kind() == Kind::Mx4) {
            return encode_mx(value * s.factor, s.extra + column * 0x9E3779B9u);
        }
        if (chosen_kind() == Kind::Msfp) {
            return value != value ? value_bits : round_msfp(value_bits & 0x7FFFFFFF, s.extra) | (value_bits & 1u << 31);
        }
        return value != value ? value_bits >> 16 | 0x40 : (value_bits + 0x8000) >> 16;
    }

    DEVICE u32 encode_mx(float value, u32 key) const {
        u32 saturated = element.saturated(value);
        u32 magnitude = element.mantissa_bits == 0 && saturated < element.smallest ? 0 : saturated | 1;
        if (stochastic) {
            u32 step = element.binade(saturated) - (element.mantissa_bits << 23);
            float noise = (float)((key ^ key >> 15) * 0x85EBCA6Bu >> 16) * (1.0f / 65536);
            magnitude = as_bits(floor(as_float(saturated) * as_float(0x7F000000 - step) + noise) * as_float(step));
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
                          : as_float(chosen_kind() != Kind::Mx4 ? first
                                     : first == 255             ? 0x7FC00000
                                                                : max(first << 23, 1u << 22));
        bias = is_half() ? from_f16((u16)(first >> 16)) : as_float((u32)(parameters >> 32));
    }

    DEVICE float decode(float scale, float bias, u32 code) const {
        if (chosen_kind() <= Kind::Half2) {
            return fma(as_float(as_bits(ROUNDING_MAGIC) | code) - ROUNDING_MAGIC, scale, bias);
        }
        if (chosen_kind() == Kind::Bf16) {
            return as_float(code << 16);
        }
        float value = element.decode(code);
        return chosen_kind() == Kind::ScaledFp8 ? value / scale : chosen_kind() == Kind::Mx4 ? value * scale : value;
    }
};
