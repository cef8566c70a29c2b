// Adds a bias to NCCL's sum, in a grid-stride loop with a vector of 8 elements to a thread. Memory bandwidth limits it.
#include "bias.cuh"

constexpr u32 THREADS = 256;

struct AddBias {
    u8* sums;
    u64 len;
    Bias bias;
    u32 dtype;
};

UNTYPED_KERNEL(add_bias, THREADS, 1, AddBias) {
    for (u64 at = grid_thread(THREADS) * 8; at < p.len; at += grid_size(THREADS) * 8) {
        u8* vector = p.sums + at * size_of(p.dtype);
        i32 count = (i32)min<u64>(8, p.len - at);
        Floats<8> sums = load_floats<8>(vector, p.dtype, false, count);
        p.bias.add_to(sums, p.dtype, at, count);
        store_vector(vector, p.dtype, false, count, sums);
    }
}
