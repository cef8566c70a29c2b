// Small floating-point types. `minifloat.rs` explains each function.
#pragma once
#include "prelude.cuh"

struct Minifloat {
    FIELDS(Minifloat);

    DEVICE u32 saturated(float value) const { return min(as_bits(value) & 0x7FFFFFFF, as_bits(largest)); }
    DEVICE u32 binade(u32 magnitude) const { return max(magnitude & 0x7F800000, smallest); }

    DEVICE u32 code(u32 magnitude, float value) const {
        u32 dropped = 23 - mantissa_bits;
        u32 magic = binade(magnitude) + (dropped << 23);
        u32 steps = as_bits(as_float(magnitude) + as_float(magic)) - magic;
        return (((binade(magnitude) - smallest) >> dropped) + steps) + (as_bits(value) >> 31) * (1 << sign_bit);
    }

    DEVICE u32 encode(float value) const { return code(saturated(value), value); }

    DEVICE float decode(u32 code) const {
        float normal = as_float(((code & ((1 << sign_bit) - 1)) << (23 - mantissa_bits)) + smallest - (1 << 23));
        float subnormal = fma(normal, 2.0f, -as_float(smallest));
        return as_float(min(as_bits(normal), as_bits(subnormal)) | code >> sign_bit << 31);
    }
};
