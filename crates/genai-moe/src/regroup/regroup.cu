// Moves tokens between the order by rank and the order by expert. Memory bandwidth limits it.
//
// One block makes the prefix sums of the counts in both orders. Then 32 lanes take 128 vectors of a row of the result,
// and search the prefix sums for where that row comes from.
#include "scan.cuh"
#include "segments/checks.cuh"
#include "vec128.cuh"

struct RegroupParams {
    FIELDS(RegroupParams);

    // The prefix sums of all counts, rank by rank; and of those that move, expert by expert.
    DEVICE u64* by_rank() const { return prefix_sums; }
    DEVICE u64* by_expert() const { return prefix_sums + counts.len + 1; }
    // The rows that a rank may fill if the ranks are padded, and else that all may.
    DEVICE u32 capacity() const { return padded ? rows / ranks : rows; }
    // What to add to a prefix sum by rank to get a row.
    DEVICE u64 padding_before(u32 rank) const {
        return padded ? (u64)rank * capacity() - by_rank()[rank * experts] : 0;
    }
};

template <class Term> DEVICE void write_prefix_sums(u64* sums, u32 count, u64 (&warp_sums)[THREADS / WARP], Term term) {
    u64 total = 0;
    for (u32 at = thread_id(); at - thread_id() < count; at += THREADS) {
        BlockScan<u64> scanned = sum_block<THREADS, u64>(at < count ? term(at) : 0, warp_sums);
        if (at < count) {
            sums[at] = total + scanned.exclusive;
        }
        total += scanned.total;
    }
    if (thread_id() == 0) {
        sums[count] = total;
    }
    sync_block();
}

KERNEL(scan_counts, 1) {
    SHARED u64 warp_sums[THREADS / WARP];
    u64* by_rank = p.by_rank();
    u64* by_expert = p.by_expert();
    write_prefix_sums(by_rank, (u32)p.counts.len, warp_sums,
                      [&](u32 at) { return p.checks.length(p.counts, at, p.capacity()); });
    write_prefix_sums(by_expert, p.kept * p.ranks, warp_sums, [&](u32 slot) -> u64 {
        u32 at = slot % p.ranks * p.experts + p.first_kept + slot / p.ranks;
        return by_rank[at + 1] - by_rank[at];
    });
    for (u32 at = thread_id(); at < p.counts.len; at += THREADS) {
        u64 before = by_rank[at] - (p.padded ? by_rank[at / p.experts * p.experts] : 0);
        if (before <= p.capacity()) {
            p.checks.within(p.counts, at, by_rank[at + 1] - by_rank[at], 0, p.capacity() - before);
        }
    }
    for (u32 expert = thread_id(); expert <= p.kept; expert += THREADS) {
        u64 start = by_expert[expert * p.ranks];
        store_key(p.totals, p.counts.wide, expert, expert < p.kept ? by_expert[(expert + 1) * p.ranks] - start : start);
    }
}

// The row that goes to `row`, or a number past the rows.
DEVICE u64 source_of(const RegroupParams& p, u32 row) {
    const u64* by_rank = p.by_rank();
    const u64* by_expert = p.by_expert();
    if (p.to_expert_order) {
        u32 slot = last_where(0, p.kept * p.ranks, [&](u32 slot) { return by_expert[slot] <= row; });
        if (slot == p.kept * p.ranks) {
            return p.rows;
        }
        u32 rank = slot % p.ranks;
        return by_rank[rank * p.experts + p.first_kept + slot / p.ranks] + p.padding_before(rank) +
               (row - by_expert[slot]);
    }
    u32 rank = p.padded ? row / p.capacity() : 0;
    u32 end = p.padded ? (rank + 1) * p.experts : (u32)p.counts.len;
    u64 sum = row - p.padding_before(rank);
    u32 at = last_where(rank * p.experts, end, [&](u32 at) { return by_rank[at] <= sum; });
    if (at == end || at % p.experts - p.first_kept >= p.kept) {
        return p.rows;
    }
    return by_expert[(at % p.experts - p.first_kept) * p.ranks + at / p.experts] + (sum - by_rank[at]);
}

KERNEL(regroup_rows, 4) {
    u64 tiles_per_row = (p.row_bytes / p.vector_bytes + TILE_VECTORS - 1) / TILE_VECTORS;
    for (u64 tile = grid_thread(THREADS) / 32; tile < p.rows * tiles_per_row; tile += grid_size(THREADS) / 32) {
        u64 row = tile / tiles_per_row;
        u64 source = source_of(p, (u32)row);
        u64 at = (tile % tiles_per_row * TILE_VECTORS + thread_id() % 32) * p.vector_bytes;
        Vec128 vectors[TILE_VECTORS / 32] = {};
#pragma unroll
        for (u32 i = 0; i < TILE_VECTORS / 32; ++i) {
            if (source < p.rows && at + 32 * i * p.vector_bytes < p.row_bytes) {
                vectors[i] = load_vec128(p.from + source * p.row_bytes + at + 32 * i * p.vector_bytes, p.vector_bytes);
            }
        }
#pragma unroll
        for (u32 i = 0; i < TILE_VECTORS / 32; ++i) {
            if (at + 32 * i * p.vector_bytes < p.row_bytes) {
                store_vec128(p.to + row * p.row_bytes + at + 32 * i * p.vector_bytes, p.vector_bytes, vectors[i]);
            }
        }
    }
}
