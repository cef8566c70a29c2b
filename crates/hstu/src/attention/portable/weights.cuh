// What turns a tile's scores into the weights of its second product.
#pragma once
#include "products.cuh"
#include "softmax.cuh"

DEVICE float silu_slope(float x) {
    float s = sigmoid(x);
    return s * fma(x, 1.0f - s, 1.0f);
}

// The online softmax of this lane's two rows.
struct RunningSoftmax {
    // In log2 units.
    float maxima[2] = {minus_infinity(), minus_infinity()};
    // Of this lane's columns only.
    float sums[2] = {};

    // Replaces scores in log2 units by their exponentials, and rescales `output` to the new maxima.
    template <u32 N, u32 WIDTH> DEVICE void add(Accumulators<N>& scores, Accumulators<WIDTH>& output) {
        Lanes warp = Group::apart(32).among;
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            float maximum = maxima[half];
#pragma unroll
            for (u32 j = 0; j < N / 8; ++j) {
                maximum = fmax(maximum, fmax(scores.at[j][2 * half], scores.at[j][2 * half + 1]));
            }
            maximum = fmax(maximum, as_float(shfl_xor(warp, as_bits(maximum), 1)));
            maximum = fmax(maximum, as_float(shfl_xor(warp, as_bits(maximum), 2)));
            float shift = finite_or_zero(maximum);
            float factor = fast_exp2(maxima[half] - shift);
            maxima[half] = maximum;
            sums[half] *= factor;
#pragma unroll
            for (u32 i = 0; i < N / 4; ++i) {
                float& score = scores.at[i / 2][2 * half + i % 2];
                score = fast_exp2(score - shift);
                sums[half] += score;
            }
#pragma unroll
            for (u32 i = 0; i < WIDTH / 4; ++i) {
                output.at[i / 2][2 * half + i % 2] *= factor;
            }
        }
    }

    // The sum over a whole row. The whole warp calls this.
    DEVICE float total(u32 half) const { return Group{4, Group::apart(32).among}.sum(sums[half]); }
};
