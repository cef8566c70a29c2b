// The passes over lengths and permutations. Some lanes take a group of lengths, and a thread a few elements to copy or
// one to invert. They are small beside the copy of the values, and bound by latency.
#include "segments/checks.cuh"
#include "numbers.cuh"
#include "scan.cuh"

STRUCT(GroupParams);

// Some lanes of a warp, or the block, add up each group of lengths.
DEVICE void sum_group(const GroupParams& p, u64 block, u64 (&warp_totals)[THREADS / WARP]) {
    u64 group = block * (THREADS / p.lanes) + thread_id() / p.lanes;
    u64 total = 0;
    u64 end = group < p.count ? (group + 1) * p.group_len : 0;
    for (u64 at = group * p.group_len + thread_id() % p.lanes; at < end; at += ITEMS * p.lanes) {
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
        total = sum_block<THREADS>(total, warp_totals).total;
    } else {
        for (u32 distance = 1; distance < p.lanes; distance *= 2) {
            total += shuffle(total, lane_id() ^ distance);
        }
    }
    if (group >= p.count || thread_id() % p.lanes) {
        return;
    }
    if (total > p.rows) {
        p.checks.report(Violation::SumAtMost, p.lengths.name, 0, (i64)total, (i64)p.rows);
    }
    p.totals[group] = (i64)min(total, p.rows);
}

// The scan that follows reports bad elements of `order`.
DEVICE void gather_groups(const GroupParams& p, u64 block) {
    u64 first = block * ITEMS * THREADS + thread_id();
    u64 size = p.order.len * p.group_len;
    i64 lengths[ITEMS];
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u64 at = min(first + i * THREADS, size - 1);
        u64 group = div_u64(at, p.group_len);
        u64 from = p.order[group];
        lengths[i] = from < p.count ? p.lengths[at + (from - group) * p.group_len] : 0;
    }
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        if (first + i * THREADS < size) {
            store_key(p.gathered, p.lengths.wide, first + i * THREADS, lengths[i]);
        }
    }
}

KERNEL(sum_groups, 1) {
    SHARED u64 warp_totals[THREADS / WARP];
    for (u64 block = block_id(); block < p.blocks; block += block_count()) {
        if (block < p.total_blocks) {
            sum_group(p, block, warp_totals);
        } else {
            gather_groups(p, block - p.total_blocks);
        }
    }
}

STRUCT(InvertParams);

// Of two equal elements, only one finds its own position in the inverse. One block can take both steps in a launch.
KERNEL(invert, 1) {
    for (u64 at = grid_thread(THREADS); p.write && at < p.order.len; at += grid_size(THREADS)) {
        i64 target = p.order[at];
        if (p.checks.is_index(p.order, at, target, p.order.len)) {
            store_key(p.inverse, p.order.wide, target, at);
        }
    }
    sync_block();
    for (u64 at = grid_thread(THREADS); p.verify && at < p.order.len; at += grid_size(THREADS)) {
        u64 target = p.order[at];
        if (target < p.order.len && load_key(p.inverse, p.order.wide, target) != at) {
            p.checks.report(Violation::Distinct, p.order.name, at, (i64)target, 0);
        }
        // Only a bad permutation leaves an element unwritten.
        if (load_key(p.inverse, p.order.wide, at) >= p.order.len) {
            store_key(p.inverse, p.order.wide, at, 0);
        }
    }
}
