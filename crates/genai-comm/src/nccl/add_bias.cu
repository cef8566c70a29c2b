// Adds a bias to NCCL's sum, in a grid-stride loop with a vector to a thread. Memory bandwidth limits it.
#include "bias.cuh"

STRUCT(AddBiasParams);

KERNEL(add_bias, 1) {
    for (u64 at = grid_thread(THREADS) * VECTOR_LEN; at < p.len; at += grid_size(THREADS) * VECTOR_LEN) {
        u8* vector = p.sums + at * size_of(p.dtype);
        i32 count = (i32)min<u64>(VECTOR_LEN, p.len - at);
        Floats<VECTOR_LEN> sums = load_floats<VECTOR_LEN>(vector, p.dtype, false, count);
        p.bias.add_to(sums, p.dtype, at, count);
        store_vector(vector, p.dtype, false, count, sums);
    }
}
