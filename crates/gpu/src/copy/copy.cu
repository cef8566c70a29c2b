// Copies that the driver has no call for. Neither is on a hot path for dense input.
#include "prelude.cuh"

constexpr u32 THREADS = 256;
constexpr u32 MAX_RANK = 8;

struct Pack {
    const u8* from;
    u8* to;
    u64 count;
    u64 shape[MAX_RANK];
    u64 strides[MAX_RANK];
    u32 rank;
    u32 size;
};

// A thread per element of the dense result.
UNTYPED_KERNEL(pack_strided, THREADS, 1, Pack) {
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

struct Write {
    u32* to;
    u32 count;
    u32 words[1020];
};

// Uploads through the parameters. Unlike a copy from host memory, this waits for nothing and a graph can replay it.
UNTYPED_KERNEL(write_words, THREADS, 1, Write) {
    for (u32 i = thread_id(); i < p.count; i += THREADS) {
        p.to[i] = p.words[i];
    }
}
