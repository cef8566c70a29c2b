// Clamps each element of a gradient. A thread takes four elements, and memory bandwidth is the limit.
#include "vectors.cuh"

STRUCT(ClipParams);

DEVICE float clip(float value, const ClipParams& p) {
    if (p.keeps_infinities && !is_finite(value)) {
        return value;
    }
    return value > p.limit ? p.limit : value < -p.limit ? -p.limit : value;
}

KERNEL(clip_gradient, 1) {
    for (u64 at = grid_thread(THREADS) * 4; at < p.count; at += grid_size(THREADS) * 4) {
        i32 count = (i32)min(p.count - at, 4ull);
        Floats<4> values = load_floats<4>(p.from + at * size_of(p.dtype), p.dtype, false, count);
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            values[i] = clip(values[i], p);
        }
        store_vector(p.to + at * size_of(p.dtype), p.dtype, false, count, values);
    }
}
