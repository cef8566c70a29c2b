// Prefix sums and other scans over a block.
#pragma once
#include "prelude.cuh"

template <class T> struct BlockScan {
    T exclusive;  // over the threads below this one
    T total;
};

// Combines one u32 or u64 per thread with `combine`, for which zero is neutral. The whole block calls this, with a
// shared word per warp; the words are free again on return.
template <u32 THREADS, class T, class Combine>
DEVICE BlockScan<T> scan_block(T value, T (&warp_totals)[THREADS / WARP], Combine combine) {
    u32 lane = lane_id();
    u32 warp = thread_id() / WARP;
#pragma unroll
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        T below = shuffle(value, (lane - distance) % WARP);
        if (lane >= distance) {
            value = combine(below, value);
        }
    }
    if (lane == WARP - 1) {
        warp_totals[warp] = value;
    }
    T below = shuffle(value, (lane - 1) % WARP);
    sync_block();
    BlockScan<T> result = {0, 0};
#pragma unroll
    for (u32 w = 0; w < THREADS / WARP; ++w) {
        if (w == warp) {
            result.exclusive = result.total;
        }
        result.total = combine(result.total, warp_totals[w]);
    }
    if (lane > 0) {
        result.exclusive = combine(result.exclusive, below);
    }
    sync_block();
    return result;
}

// The inclusive prefix sum over a warp. The whole warp calls this.
DEVICE u32 sum_lanes_up_to_own(u32 value) {
#pragma unroll
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        u32 below = shuffle(value, (lane_id() - distance) % WARP);
        value += lane_id() >= distance ? below : 0;
    }
    return value;
}

template <u32 THREADS, class T> DEVICE BlockScan<T> sum_block(T value, T (&warp_totals)[THREADS / WARP]) {
    return scan_block<THREADS>(value, warp_totals, [](T a, T b) { return a + b; });
}
