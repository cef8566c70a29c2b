// The passes over lengths and permutations. Some lanes take a group of lengths, and a thread a few elements to copy or
// to invert. They are small beside the copy of the values, and bound by latency.
#include "segments/checks.cuh"
#include "numbers.cuh"
#include "pdl.cuh"
#include "random.cuh"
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

// Reports a repeated element: of two equal ones, only one finds its own position in the inverse. One block calls this.
DEVICE void find_repeat(const InvertParams& p) {
    for (u64 at = thread_id(); at < p.order.len; at += THREADS) {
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

// Adds a block's checksum to the grid's. The block that comes last gets the sum, and the others zero.
DEVICE u64 grid_checksum(const InvertParams& p, u64 own) {
    threadfence();
    u64 sum = atomic_add(p.checksum, own + 1) + own + 1;
    if (sum % INVERT_BLOCKS != block_count()) {
        return 0;
    }
    store_relaxed(p.checksum, 0);
    threadfence();
    return sum - block_count();
}

// Reading the inverse back would take as long as writing it. Instead the hashes of the elements must add up to those of
// their positions, which a list that is no permutation does with a chance of 2^-52.
KERNEL(invert, 4) {
    SHARED u64 warp_totals[THREADS / WARP];
    SHARED u64 checksum;
    grid_dependency_wait();
    u64 difference = 0;
    for (u64 first = (u64)block_id() * INVERT_ITEMS * THREADS + thread_id(); first < p.order.len;
         first += INVERT_ITEMS * grid_size(THREADS)) {
        i64 targets[INVERT_ITEMS];
        p.order.load_strided<THREADS>(targets, first, (i32)min<u64>(p.order.len - first, INVERT_ITEMS * THREADS), 0);
#pragma unroll
        for (u32 i = 0; i < INVERT_ITEMS; ++i) {
            u64 at = first + i * THREADS;
            if (at >= p.order.len) {
                break;
            }
            if (p.checks.is_index(p.order, at, targets[i], p.order.len)) {
                store_key(p.inverse, p.order.wide, targets[i], at);
            }
            difference += murmur_finish(targets[i]) - murmur_finish(at);
        }
    }
    u64 own = sum_block<THREADS>(difference, warp_totals).total * INVERT_BLOCKS;
    if (thread_id() == 0) {
        checksum = p.checksum ? grid_checksum(p, own) : own;
    }
    sync_block();
    if (checksum != 0) {
        find_repeat(p);
    }
}
