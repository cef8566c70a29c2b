// Both directions of every format. `encode.cuh` and `decode.cuh` describe them.
#include "decode.cuh"
#include "encode.cuh"

constexpr u32 BLOCKS_PER_SM = ALIGNED ? 4 : 1;

UNTYPED_KERNEL(quantize_groups, THREADS, BLOCKS_PER_SM, Job) {
    SHARED i32 of_warp[THREADS / 32][2];
    encode(p, of_warp);
}

UNTYPED_KERNEL(dequantize_groups, THREADS, BLOCKS_PER_SM, Job) { decode(p); }

UNTYPED_KERNEL(count_padded, THREADS, 1, Job) { count_values(p); }
