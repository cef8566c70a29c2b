// The epilogue of an all-reduce: a bias that is broadcast over the leading axes.
#pragma once
#include "vectors.cuh"

struct Bias {
    FIELDS(Bias);

    // Adds to the first `count` of `sums`, which are the elements from `at`.
    template <u32 N> DEVICE void add_to(Floats<N>& sums, u32 dtype, u64 at, i32 count) const {
        if (len == 0 || count <= 0) {
            return;
        }
        if (at >= len) {
            at %= len;
        }
        if (at + count <= len) {
            Floats<N> values = load_floats<N>(data + at * size_of(dtype), dtype, false, count);
#pragma unroll
            for (u32 i = 0; i < N; ++i) {
                sums[i] += values[i];
            }
            return;
        }
#pragma unroll
        for (u32 i = 0; i < N; ++i) {
            sums[i] += load_floats<4>(data + at * size_of(dtype), dtype, false, 1)[0];
            at = at + 1 == len ? 0 : at + 1;
        }
    }
};
