// Adds a bias to the sum that NCCL has made. A thread takes 8 elements at a time, and memory limits it.
#include "bias.cuh"

constexpr u32 THREADS = 256;

struct AddBias {
    u8* sums;
    u64 len;
    Bias bias;
    u32 type;
};

UNTYPED_KERNEL(add_bias, THREADS, 1, AddBias) {
    for (u64 at = grid_thread(THREADS) * 8; at < p.len; at += grid_size(THREADS) * 8) {
        u8* run = p.sums + at * size_of(p.type);
        i32 count = (i32)min<u64>(8, p.len - at);
        Floats<8> sums = load_floats<8>(run, p.type, false, count);
        p.bias.add_to(sums, p.type, at, count);
        store_vector(run, p.type, false, count, sums);
    }
}
