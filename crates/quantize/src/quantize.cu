// Both directions of every format. `encode.cuh` and `decode.cuh` describe them.
#include "decode.cuh"
#include "encode.cuh"

constexpr u32 RESIDENT = ALIGNED ? 4 : 1;

KERNEL(quantize_groups, THREADS, RESIDENT, Job) {
    SHARED i32 of_warp[THREADS / 32][2];
    encode(p, of_warp);
}

KERNEL(dequantize_groups, THREADS, RESIDENT, Job) { decode(p); }

KERNEL(count_padded, THREADS, 1, Job) { count_values(p); }
