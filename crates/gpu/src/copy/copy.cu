// Copies that the driver has no call for. Neither is on a hot path for dense input.
#include "prelude.cuh"

STRUCT(Pack);

// A thread per element of the dense result.
KERNEL(pack_strided, 1) {
    for (u64 i = grid_thread(THREADS); i < p.count; i += grid_size(THREADS)) {
        u64 rest = i;
        u64 at = 0;
#pragma unroll
        for (u32 axis = MAX_RANK - 1; axis > 0; --axis) {
            if (axis >= p.rank) {
                continue;
            }
            at += rest % p.shape[axis] * p.strides[axis];
            rest /= p.shape[axis];
        }
        at += rest * p.strides[0];
        if (p.size == 1) {
            p.to[i] = p.from[at];
        } else if (p.size == 2) {
            ((u16*)p.to)[i] = ((const u16*)p.from)[at];
        } else {
            store_key(p.to, p.size == 8, i, load_key(p.from, p.size == 8, at));
        }
    }
}

STRUCT(Write);

// Uploads through the parameters. Unlike a copy from host memory, this waits for nothing and a graph can replay it.
// A warp reads the parameters one word at a time, so a thread should have only one.
KERNEL(write_words, 1) {
    for (u64 i = grid_thread(THREADS); i < p.count; i += grid_size(THREADS)) {
        p.to[i] = p.words[i];
    }
}
