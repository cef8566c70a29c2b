// The passes over lengths and permutations. They are small beside the copy of the values, and bound by latency.
#include "checks.cuh"
#include "numbers.cuh"
#include "scan.cuh"

constexpr u32 THREADS = 256;
constexpr u32 ITEMS = 8;

struct Totals {
    Checks checks;
    Ints lengths;
    Ints order;
    i64* totals;
    void* chosen;
    u64 count;
    u64 run;
    u64 rows;
    u64 total_blocks;
    u64 blocks;
    u32 lanes;
};

// A group of lanes, or the block, adds up each run.
DEVICE void add_runs(const Totals& p, u64 block, u64 (&of_warp)[THREADS / WARP]) {
    u64 run = block * (THREADS / p.lanes) + thread_id() / p.lanes;
    u64 total = 0;
    u64 end = run < p.count ? (run + 1) * p.run : 0;
    for (u64 at = run * p.run + thread_id() % p.lanes; at < end; at += ITEMS * p.lanes) {
        i64 lengths[ITEMS];
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            lengths[i] = at + i * p.lanes < end ? p.lengths[at + i * p.lanes] : 0;
        }
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            total += p.checks.within(p.lengths, at + i * p.lanes, lengths[i], 0, (i64)p.rows);
        }
    }
    if (p.lanes == THREADS) {
        total = sum_block<THREADS>(total, of_warp).all;
    } else {
        for (u32 distance = 1; distance < p.lanes; distance *= 2) {
            total += shuffle(total, lane_id() ^ distance);
        }
    }
    if (run >= p.count || thread_id() % p.lanes) {
        return;
    }
    if (total > p.rows) {
        p.checks.report(SUM_AT_MOST, p.lengths.name, 0, (i64)total, (i64)p.rows);
    }
    p.totals[run] = (i64)min(total, p.rows);
}

// The scan that follows reports bad elements of `order`.
DEVICE void copy_runs(const Totals& p, u64 block) {
    u64 first = block * ITEMS * THREADS + thread_id();
    u64 size = p.order.len * p.run;
    i64 lengths[ITEMS];
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u64 at = min(first + i * THREADS, size - 1);
        u64 run = div_u64(at, p.run);
        u64 from = p.order[run];
        lengths[i] = from < p.count ? p.lengths[at + (from - run) * p.run] : 0;
    }
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        if (first + i * THREADS < size) {
            store_key(p.chosen, p.lengths.wide, first + i * THREADS, lengths[i]);
        }
    }
}

UNTYPED_KERNEL(total_runs, THREADS, 1, Totals) {
    SHARED u64 of_warp[THREADS / WARP];
    for (u64 block = block_id(); block < p.blocks; block += block_count()) {
        if (block < p.total_blocks) {
            add_runs(p, block, of_warp);
        } else {
            copy_runs(p, block - p.total_blocks);
        }
    }
}

struct Invert {
    Checks checks;
    Ints order;
    void* inverse;
    u32 write;
    u32 verify;
};

// Of two equal elements, only one finds its own position in the inverse. One block can take both steps in a launch.
UNTYPED_KERNEL(invert, THREADS, 1, Invert) {
    for (u64 at = grid_thread(THREADS); p.write && at < p.order.len; at += grid_size(THREADS)) {
        i64 place = p.order[at];
        if (p.checks.is_index(p.order, at, place, p.order.len)) {
            store_key(p.inverse, p.order.wide, place, at);
        }
    }
    sync_block();
    for (u64 at = grid_thread(THREADS); p.verify && at < p.order.len; at += grid_size(THREADS)) {
        u64 place = p.order[at];
        if (place < p.order.len && load_key(p.inverse, p.order.wide, place) != at) {
            p.checks.report(DISTINCT, p.order.name, at, (i64)place, 0);
        }
        // Only a bad permutation leaves an element unwritten.
        if (load_key(p.inverse, p.order.wide, at) >= p.order.len) {
            store_key(p.inverse, p.order.wide, at, 0);
        }
    }
}
