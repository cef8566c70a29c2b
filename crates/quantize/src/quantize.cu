// Both directions of every format. `encode.cuh` and `decode.cuh` give the work split of each, and memory
// bandwidth limits both.
#include "decode.cuh"
#include "encode.cuh"

constexpr u32 BLOCKS_PER_SM = ALIGNED ? 4 : 1;

KERNEL(quantize_groups, BLOCKS_PER_SM) {
    SHARED i32 warp_ranges[THREADS / 32][2];
    encode(p, warp_ranges);
}

KERNEL(dequantize_groups, BLOCKS_PER_SM) { decode(p); }

KERNEL(count_padded, 1) { count_values(p); }
