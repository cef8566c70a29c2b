// Adds rows to a table in the order of their indices, with no atomics. Memory limits it.
//
// Of the indices that name a row, the first one's threads add up all, eight columns to a thread. Many indices are
// sorted so that equal ones are neighbours. Few are searched instead, a warp's worth at a time, in the one launch.
#include "paired.cuh"

constexpr u32 THREADS = 128;

struct Scatter {
    Rows rows;
    void* keys;
    u32* order;
    u32 wide_keys;
};

DEVICE Floats<8> load_columns(const Rows& rows, const u8* data, u64 row, u64 column) {
    return load_floats<8>(data + (row * rows.width + column) * size_of(rows.type), rows.type, false,
                          (i32)clamp<i64>(rows.width - column, 0, 8));
}

DEVICE void add_columns(Floats<8>& sums, const Rows& rows, u64 at, u64 column) {
    Floats<8> terms = load_columns(rows, rows.chosen, rows.source(at), column);
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        sums[i] += terms[i];
    }
}

DEVICE void store_columns(const Rows& rows, u64 row, u64 column, const Floats<8>& sums) {
    store_vector(rows.table + (row * rows.width + column) * size_of(rows.type), rows.type, false,
                 (i32)clamp<i64>(rows.width - column, 0, 8), sums);
}

UNTYPED_KERNEL(add_by_search, THREADS, 8, Scatter) {
    const Rows& rows = p.rows;
    u64 count = rows.count();
    u64 across = max((rows.width + 8 * WARP - 1) / (8 * WARP), 1ull);
    for (u64 item = grid_thread(THREADS) / WARP; item < count * across; item += grid_size(THREADS) / WARP) {
        u64 at = item / across;
        u64 column = (item % across * WARP + lane_id()) * 8;
        i64 row = rows.row(at);
        if (row < 0) {
            continue;
        }
        Floats<8> sums;
        bool is_first = true;
        for (u64 start = 0; start < count && is_first; start += WARP) {
            for (Lanes equal = warp_ballot(start + lane_id() < count && rows.indices[start + lane_id()] == row);
                 equal && is_first; equal &= equal - 1) {
                u64 other = start + popc(~equal & (equal - 1));
                is_first = other >= at;
                if (other == at) {
                    sums = load_columns(rows, rows.table, row, column);
                }
                if (is_first) {
                    add_columns(sums, rows, other, column);
                }
            }
        }
        if (is_first) {
            store_columns(rows, row, column, sums);
        }
    }
}

// Indices that are bad or do not count get the key after the last row's.
UNTYPED_KERNEL(key_indices, THREADS, 1, Scatter) {
    for (u64 at = grid_thread(THREADS); at < p.rows.indices.len; at += grid_size(THREADS)) {
        store_key(p.keys, p.wide_keys, at, min<u64>(at < p.rows.count() ? p.rows.row(at) : -1, p.rows.rows));
        p.order[at] = (u32)at;
    }
}

UNTYPED_KERNEL(add_sorted, THREADS, 8, Scatter) {
    const Rows& rows = p.rows;
    u64 count = rows.indices.len;
    u64 across = (rows.width + 7) / 8;
    for (u64 item = grid_thread(THREADS); item < count * across; item += grid_size(THREADS)) {
        u64 at = item / across;
        u64 column = item % across * 8;
        u64 row = load_key(p.keys, p.wide_keys, at);
        if (row == rows.rows || (at > 0 && load_key(p.keys, p.wide_keys, at - 1) == row)) {
            continue;
        }
        Floats<8> sums = load_columns(rows, rows.table, row, column);
        do {
            add_columns(sums, rows, p.order[at], column);
        } while (++at < count && load_key(p.keys, p.wide_keys, at) == row);
        store_columns(rows, row, column, sums);
    }
}

struct Padded {
    Checks checks;
    Ints counts;
    i64* total;
    i64* sources;
    u64 experts_per_rank;
    u64 rows;
};

UNTYPED_KERNEL(find_padded_sources, THREADS, 1, Padded) {
    for (u64 at = grid_thread(THREADS); at <= p.rows; at += grid_size(THREADS)) {
        u64 total = 0;
        u64 expert = 0;
        while (expert < p.counts.len && total <= at) {
            total += p.checks.length(p.counts, expert++, p.rows - total);
        }
        if (at == p.rows) {
            *p.total = total;
        } else {
            p.sources[at] = total > at ? (expert - 1) / p.experts_per_rank * p.rows + at : 0;
        }
    }
}
