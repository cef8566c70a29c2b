// From the range of a block to its scale, and from a value to what is rounded. `rule.rs` is the CPU's side.
#pragma once
#include "formats.cuh"

// Rounds down, unless the mantissa is above 1.75.
DEVICE float power_of_two(float value) { return as_float((as_bits(value) + (1 << 21) - 1) & 0xFF800000); }

struct Scaler {
    float scale;
    float zero;
    float low;
    float factor;
    float divisor;
    float reciprocal;
    u32 rule;
    // Whether no quotient can be infinite, nor any divisor.
    bool stays_finite;

    DEVICE Scaler(u32 rule, u32 type, float lowest, float highest, float upper_bound, float given, float plan_factor,
                  u32 carry)
        : zero(0), low(0), factor(1), rule(rule) {
        float amax = min(fmax(fmax(highest, -lowest), 0), upper_bound);
        float max_code = minifloat(type).largest;
        if (rule == ScaleRule::Given) {
            scale = given;
            factor = plan_factor;
        }
        if (rule == ScaleRule::Fp8) {
            scale = fmax(amax, plan_factor) / max_code;
        }
        if (rule == ScaleRule::Fp8Reciprocal) {
            factor = max_code / fmax(amax, 1e-12f);
            scale = 1 / factor;
        }
        if (rule == ScaleRule::Int8) {
            scale = fmax(amax, 1e-30f) / 127;
        }
        if (rule == ScaleRule::Int4) {
            scale = fmax(amax, 1e-6f) / 8;
        }
        if (rule == ScaleRule::Int4Zeros) {
            scale = fmax(highest - lowest, 1e-6f) / 15;
            low = lowest;
            zero = lowest + 8 * scale;
        }
        if (rule == ScaleRule::Amax) {
            scale = amax;
        }
        if (rule == ScaleRule::Nvfp4ByAmax) {
            given = 448 * max_code / fmax(given, 1e-30f);
        }
        if (rule == ScaleRule::Nvfp4 || rule == ScaleRule::Nvfp4ByAmax || rule == ScaleRule::Nvfp4PowerOfTwo) {
            float wanted =
                rule == ScaleRule::Nvfp4PowerOfTwo ? power_of_two(given * (amax / 4)) : given * (amax / max_code);
            scale = from_code(E4M3, to_code(E4M3, wanted));
            factor = scale == 0 ? 0 : given / scale;
        }
        if (rule == ScaleRule::Mx) {
            u32 exponent = min((as_bits(amax / plan_factor) + carry) >> 23, 253u);
            scale = as_float(exponent << 23);
            factor = as_float((254 - exponent) << 23);
        }
        divisor = scale;
        reciprocal = 1 / scale;
        stays_finite =
            rule != ScaleRule::Given && rule != ScaleRule::Int4Zeros && highest * reciprocal < 1e30f && scale < 1e30f;
    }

    DEVICE float apply(float value, bool known_finite) const {
        if (rule == ScaleRule::Int4Zeros) {
            value -= low;
        }
        if (rule == ScaleRule::Given || rule == ScaleRule::Fp8Reciprocal || rule >= ScaleRule::Nvfp4) {
            value *= factor;
        }
        if (rule == ScaleRule::Fp8Reciprocal || rule >= ScaleRule::Nvfp4) {
            return value;
        }
        // One correction of a product with the reciprocal gives the rounded quotient, unless something is infinite.
        float rough = value * reciprocal;
        float exact = fma(-fma(rough, divisor, -value), reciprocal, rough);
        value = known_finite || exact == exact ? exact : rough;
        if (rule == ScaleRule::Int4) {
            return clamp(value, -8.0f, 7.0f);
        }
        // The first sum rounds to an integer.
        return rule == ScaleRule::Int4Zeros ? clamp(value, 0.0f, 15.0f) + 0x1.8p23f - (0x1.8p23f + 8) : value;
    }
};

DEVICE float round_stochastically(u32 type, float value, u64 noise) {
    Minifloat format = minifloat(type);
    u32 step = clamp(as_bits(value) & 0x7F800000, format.smallest, 200u << 23) - (format.mantissa_bits << 23);
    float steps =
        floor(as_float(as_bits(value) & 0x7FFFFFFF) * as_float(0x7F000000 - step) + (u32)(noise >> 48) / 65536.0f);
    return as_float(as_bits(steps * as_float(step)) | (as_bits(value) & 0x80000000));
}
