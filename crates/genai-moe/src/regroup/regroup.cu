// Moves tokens between the order by rank and the order by expert. Memory limits it.
//
// One block sums the counts in both orders. Then 32 lanes take 128 units of a row of the result, and search the sums
// for where that row comes from.
#include "checks.cuh"
#include "scan.cuh"
#include "units.cuh"

constexpr u32 THREADS = 256;
constexpr u32 TILE = 128;

struct Regroup {
    Checks checks;
    Ints counts;
    const u8* from;
    u8* to;
    void* totals;
    u64* starts;
    u64 pitch;
    u32 rows;
    u32 ranks;
    u32 experts;
    u32 first;
    u32 kept;
    u32 padded;
    u32 by_expert;
    u32 unit;

    // The running sums of all counts, rank by rank; and of those that move, expert by expert.
    DEVICE u64* by_rank() const { return starts; }
    DEVICE u64* of_experts() const { return starts + counts.len + 1; }
    DEVICE u32 room() const { return padded ? rows / ranks : rows; }
    // What to add to a sum by rank to get a row.
    DEVICE u64 shift(u32 rank) const { return padded ? (u64)rank * room() - by_rank()[rank * experts] : 0; }
};

template <class Term> DEVICE void write_sums(u64* sums, u32 count, u64 (&of_warp)[THREADS / WARP], Term term) {
    u64 total = 0;
    for (u32 at = thread_id(); at - thread_id() < count; at += THREADS) {
        Scanned<u64> scanned = sum_block<THREADS, u64>(at < count ? term(at) : 0, of_warp);
        if (at < count) {
            sums[at] = total + scanned.before;
        }
        total += scanned.all;
    }
    if (thread_id() == 0) {
        sums[count] = total;
    }
    sync_block();
}

UNTYPED_KERNEL(find_starts, THREADS, 1, Regroup) {
    SHARED u64 of_warp[THREADS / WARP];
    u64* by_rank = p.by_rank();
    u64* of_experts = p.of_experts();
    write_sums(by_rank, (u32)p.counts.len, of_warp, [&](u32 at) { return p.checks.length(p.counts, at, p.room()); });
    write_sums(of_experts, p.kept * p.ranks, of_warp, [&](u32 turn) -> u64 {
        u32 at = turn % p.ranks * p.experts + p.first + turn / p.ranks;
        return by_rank[at + 1] - by_rank[at];
    });
    for (u32 at = thread_id(); at < p.counts.len; at += THREADS) {
        u64 before = by_rank[at] - (p.padded ? by_rank[at / p.experts * p.experts] : 0);
        if (before <= p.room()) {
            p.checks.within(p.counts, at, by_rank[at + 1] - by_rank[at], 0, p.room() - before);
        }
    }
    for (u32 expert = thread_id(); expert <= p.kept; expert += THREADS) {
        u64 start = of_experts[expert * p.ranks];
        store_key(p.totals, p.counts.wide, expert,
                  expert < p.kept ? of_experts[(expert + 1) * p.ranks] - start : start);
    }
}

// The row that goes to `row`, or a number past the rows.
DEVICE u64 source_of(const Regroup& p, u32 row) {
    const u64* by_rank = p.by_rank();
    const u64* of_experts = p.of_experts();
    if (p.by_expert) {
        u32 turn = last_where(0, p.kept * p.ranks, [&](u32 turn) { return of_experts[turn] <= row; });
        if (turn == p.kept * p.ranks) {
            return p.rows;
        }
        u32 rank = turn % p.ranks;
        return by_rank[rank * p.experts + p.first + turn / p.ranks] + p.shift(rank) + (row - of_experts[turn]);
    }
    u32 rank = p.padded ? row / p.room() : 0;
    u32 end = p.padded ? (rank + 1) * p.experts : (u32)p.counts.len;
    u64 sum = row - p.shift(rank);
    u32 at = last_where(rank * p.experts, end, [&](u32 at) { return by_rank[at] <= sum; });
    if (at == end || at % p.experts - p.first >= p.kept) {
        return p.rows;
    }
    return of_experts[(at % p.experts - p.first) * p.ranks + at / p.experts] + (sum - by_rank[at]);
}

UNTYPED_KERNEL(regroup_rows, THREADS, 4, Regroup) {
    u64 across = (p.pitch / p.unit + TILE - 1) / TILE;
    for (u64 tile = grid_thread(THREADS) / 32; tile < p.rows * across; tile += grid_size(THREADS) / 32) {
        u64 row = tile / across;
        u64 source = source_of(p, (u32)row);
        u64 at = (tile % across * TILE + thread_id() % 32) * p.unit;
        Unit units[TILE / 32] = {};
#pragma unroll
        for (u32 i = 0; i < TILE / 32; ++i) {
            if (source < p.rows && at + 32 * i * p.unit < p.pitch) {
                units[i] = load_unit(p.from + source * p.pitch + at + 32 * i * p.unit, p.unit);
            }
        }
#pragma unroll
        for (u32 i = 0; i < TILE / 32; ++i) {
            if (at + 32 * i * p.unit < p.pitch) {
                store_unit(p.to + row * p.pitch + at + 32 * i * p.unit, p.unit, units[i]);
            }
        }
    }
}
