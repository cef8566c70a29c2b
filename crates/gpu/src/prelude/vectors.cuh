// Short vectors of F32, F16 or BF16 elements, moved with the widest access that their address allows.
//
// `type` and `aligned` are plain arguments: they fold away where they are constants, and a general variant passes
// them at run time. `aligned` promises that a vector is whole or empty, and starts on a multiple of its size or of 16
// bytes. Without that promise each access looks at its own address.
#pragma once
#include "prelude.cuh"

struct alignas(8) TwoWords {
    u32 a;
    u32 b;
};
struct alignas(16) FourWords {
    u32 a;
    u32 b;
    u32 c;
    u32 d;
};

template <u32 N> struct Floats {
    float at[N];

    DEVICE float& operator[](u32 i) { return at[i]; }
    DEVICE const float& operator[](u32 i) const { return at[i]; }
};

// N elements as they were loaded, so that converting them does not have to wait for the load. N is 4 or 8.
template <u32 N> struct Raw {
    u32 words[N];

    // Element `i` as a float.
    DEVICE float get(u32 type, u32 i) const {
        if (type == F32) {
            return as_float(words[i]);
        }
        u32 pair = words[i / 2];
        if (type == F16) {
            return from_f16((u16)(i % 2 ? pair >> 16 : pair));
        }
        return as_float(i % 2 ? pair & 0xFFFF0000 : pair << 16);
    }
};

template <u32 N> DEVICE bool is_wide(const void* at, u32 type, bool aligned, i32 count) {
    return aligned || (count >= (i32)N && ((u64)at & (min(N * size_of(type), 16u) - 1)) == 0);
}

// The first `count` elements at `from`, or N of them if there are more. The rest are zero.
template <u32 N> DEVICE Raw<N> load_vector(const void* from, u32 type, bool aligned, i32 count) {
    Raw<N> raw = {};
    if (!is_wide<N>(from, type, aligned, count)) {
#pragma unroll
        for (u32 i = 0; i < N; ++i) {
            if ((i32)i >= count) {
                continue;
            }
            if (type == F32) {
                raw.words[i] = ((const u32*)from)[i];
            } else {
                raw.words[i / 2] |= (u32)((const u16*)from)[i] << i % 2 * 16;
            }
        }
    } else if (count > 0 && N == 4 && type != F32) {
        TwoWords two = *(const TwoWords*)from;
        raw.words[0] = two.a;
        raw.words[1] = two.b;
    } else if (count > 0) {
#pragma unroll
        for (u32 i = 0; i < N; i += 4) {
            if (i > 0 && type != F32) {
                continue;
            }
            FourWords four = ((const FourWords*)from)[i / 4];
            raw.words[i] = four.a;
            raw.words[i + 1] = four.b;
            raw.words[i + 2] = four.c;
            raw.words[i + 3] = four.d;
        }
    }
    return raw;
}

template <u32 N> DEVICE Floats<N> load_floats(const void* from, u32 type, bool aligned, i32 count) {
    Raw<N> raw = load_vector<N>(from, type, aligned, count);
    Floats<N> values;
#pragma unroll
    for (u32 i = 0; i < N; ++i) {
        values[i] = raw.get(type, i);
    }
    return values;
}

// Stores the first `count` values, or all N if there are more, rounding to nearest.
template <u32 N> DEVICE void store_vector(void* to, u32 type, bool aligned, i32 count, const Floats<N>& values) {
    if (count <= 0) {
        return;
    }
    u32 words[N] = {};
#pragma unroll
    for (u32 i = 0; i < N; ++i) {
        if (type == F32) {
            words[i] = as_bits(values[i]);
        } else if (i < N / 2) {
            words[i] = type == F16 ? to_f16_pair(values[2 * i], values[2 * i + 1])
                                   : to_bf16_pair(values[2 * i], values[2 * i + 1]);
        }
    }
    if (!is_wide<N>(to, type, aligned, count)) {
#pragma unroll
        for (u32 i = 0; i < N; ++i) {
            if ((i32)i >= count) {
                continue;
            }
            if (type == F32) {
                ((u32*)to)[i] = words[i];
            } else {
                ((u16*)to)[i] = (u16)(words[i / 2] >> i % 2 * 16);
            }
        }
    } else if (N == 4 && type != F32) {
        *(TwoWords*)to = {words[0], words[1]};
    } else {
#pragma unroll
        for (u32 i = 0; i < N; i += 4) {
            if (i == 0 || type == F32) {
                ((FourWords*)to)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
            }
        }
    }
}
