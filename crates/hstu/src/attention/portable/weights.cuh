// What turns a tile's scores into the weights of its second product.
#pragma once
#include "products.cuh"
#include "softmax.cuh"

// `tanh(x)`, for weights of this type. NVIDIA's instruction has 11 bits, which is enough for 16-bit types.
DEVICE float tanh_for(u32 type, float x) {
#ifdef TENSOR_CORES
    if (type != F32) {
        asm("tanh.approx.f32 %0, %0;" : "+f"(x));
        return x;
    }
#endif
    return fast_div(2.0f, 1.0f + fast_exp2(-2.0f * LOG2_E * x)) - 1.0f;
}

// SiLU and its slope at twice `half`.
DEVICE float silu(u32 type, float half) { return fma(half, tanh_for(type, half), half); }
DEVICE float silu_slope(u32 type, float half) {
    float tanh = tanh_for(type, half);
    return fma(0.5f, fma(half, fma(-tanh, tanh, 1.0f), tanh), 0.5f);
}

// The online softmax of one of this lane's rows.
struct RunningSoftmax {
    // In log2 units.
    float maximum = minus_infinity();
    // Of this lane's columns only.
    float sum = 0.0f;

    // Replaces scores in log2 units by their exponentials, and rescales `output` to the new maximum.
    template <u32 N, u32 WIDTH> DEVICE void add(float (&scores)[N], float (&output)[WIDTH]) {
        float earlier = maximum;
#pragma unroll
        for (u32 c = 0; c < N; ++c) {
            maximum = fmax(maximum, scores[c]);
        }
        maximum = fmax(maximum, as_float(shfl_xor(Group::apart(32).among, as_bits(maximum), 1)));
        maximum = fmax(maximum, as_float(shfl_xor(Group::apart(32).among, as_bits(maximum), 2)));
        float shift = finite_or_zero(maximum);
        float factor = fast_exp2(earlier - shift);
        sum *= factor;
#pragma unroll
        for (u32 c = 0; c < N; ++c) {
            scores[c] = fast_exp2(scores[c] - shift);
            sum += scores[c];
        }
#pragma unroll
        for (u32 c = 0; c < WIDTH; ++c) {
            output[c] *= factor;
        }
    }

    // The sum over the whole row. The whole warp calls this.
    DEVICE float total() const { return Group{4, Group::apart(32).among}.sum(sum); }
};
