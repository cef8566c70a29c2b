// Clamps each element of a gradient. A thread takes four elements, and memory bandwidth is the limit.
#include "gradient.cuh"
#include "vectors.cuh"

constexpr u32 THREADS = 256;

struct Clip {
    const u8* from;
    u8* to;
    u64 count;
    float limit;
    u32 type;
    u32 keeps_infinities;
};

DEVICE float clip(float value, const Clip& p) {
    if (p.keeps_infinities && !is_finite(value)) {
        return value;
    }
    return value > p.limit ? p.limit : value < -p.limit ? -p.limit : value;
}

UNTYPED_KERNEL(clip_gradient, THREADS, 1, Clip) {
    for (u64 at = grid_thread(THREADS) * 4; at < p.count; at += grid_size(THREADS) * 4) {
        i32 count = (i32)min(p.count - at, 4ull);
        Floats<4> values = load_floats<4>(p.from + at * size_of(p.type), p.type, false, count);
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            values[i] = clip(values[i], p);
        }
        store_vector(p.to + at * size_of(p.type), p.type, false, count, values);
    }
}
