// From the range of a block to its scale, and from a value to what is rounded. `rule.rs` is the CPU's side.
#pragma once
#include "formats.cuh"

// The numbers of `Rule`.
constexpr u32 GIVEN = 0;
constexpr u32 FP8 = 1;
constexpr u32 FP8_RECIPROCAL = 2;
constexpr u32 INT8 = 3;
constexpr u32 SYMMETRIC = 4;
constexpr u32 WITH_ZEROS = 5;
constexpr u32 NVFP4 = 6;
constexpr u32 MX = 7;
constexpr u32 NVFP4_BY_LARGEST = 8;
constexpr u32 LARGEST = 9;

struct Scaler {
    float scale;
    float zero;
    float low;
    float factor;
    float divisor;
    float inverse;
    u32 rule;
    // Whether no quotient can be infinite, nor any divisor.
    bool is_tame;

    DEVICE Scaler(u32 rule, u32 type, float least, float high, float bound, float given, float constant, u32 carry)
        : zero(0), low(0), factor(1), rule(rule) {
        float most = min(fmax(fmax(high, -least), 0), bound);
        float top = minifloat(type).largest;
        if (rule == GIVEN) {
            scale = given;
            factor = constant;
        }
        if (rule == FP8) {
            scale = fmax(most / top, 1 / (top * 512));
        }
        if (rule == FP8_RECIPROCAL) {
            factor = top / fmax(most, 1e-12f);
            scale = 1 / factor;
        }
        if (rule == INT8) {
            scale = fmax(most, 1e-30f) / 127;
        }
        if (rule == SYMMETRIC) {
            scale = fmax(most, 1e-6f) / 8;
        }
        if (rule == WITH_ZEROS) {
            scale = fmax(high - least, 1e-6f) / 15;
            low = least;
            zero = least + 8 * scale;
        }
        if (rule == LARGEST) {
            scale = most;
        }
        if (rule == NVFP4_BY_LARGEST) {
            given = 448 * top / fmax(given, 1e-30f);
        }
        if (rule == NVFP4 || rule == NVFP4_BY_LARGEST) {
            scale = from_code(E4M3, to_code(E4M3, given * (most / top)));
            factor = scale == 0 ? 0 : given / scale;
        }
        if (rule == MX) {
            u32 exponent = min((as_bits(most / constant) + carry) >> 23, 253u);
            scale = as_float(exponent << 23);
            factor = as_float((254 - exponent) << 23);
        }
        divisor = scale;
        inverse = 1 / scale;
        is_tame = rule != GIVEN && rule != WITH_ZEROS && high * inverse < 1e30f && scale < 1e30f;
    }

    DEVICE float apply(float value, bool is_finite) const {
        if (rule == WITH_ZEROS) {
            value -= low;
        }
        if (rule == GIVEN || rule == FP8_RECIPROCAL || rule >= NVFP4) {
            value *= factor;
        }
        if (rule == FP8_RECIPROCAL || rule >= NVFP4) {
            return value;
        }
        // One correction of a product with the inverse gives the rounded quotient, unless something is infinite.
        float rough = value * inverse;
        float exact = fma(-fma(rough, divisor, -value), inverse, rough);
        value = is_finite || exact == exact ? exact : rough;
        if (rule == SYMMETRIC) {
            return clamp(value, -8.0f, 7.0f);
        }
        return rule == WITH_ZEROS ? clamp(value, 0.0f, 15.0f) + 12582912.0f - 12582920.0f : value;
    }
};

DEVICE float round_at_random(u32 type, float value, u64 noise) {
    Minifloat format = minifloat(type);
    u32 step = clamp(as_bits(value) & 0x7F800000, format.smallest, 200u << 23) - (format.mantissa_bits << 23);
    float steps =
        floor(as_float(as_bits(value) & 0x7FFFFFFF) * as_float(0x7F000000 - step) + (u32)(noise >> 48) / 65536.0f);
    return as_float(as_bits(steps * as_float(step)) | (as_bits(value) & 0x80000000));
}
