// Adds rows to a table in the order of their indices, with no atomics. Memory bandwidth limits it.
//
// The threads of a row's first index add up the terms of all its indices, a vector of eight columns to a thread. Many
// indices are sorted so that equal ones are neighbours. Few are searched instead, a warp's worth at a time, in the one
// launch.
#include "indexed.cuh"

STRUCT(Pairs);
STRUCT(ScatterParams);
STRUCT(PaddedParams);

DEVICE Floats<8> load_columns(const DeviceIndexedRows& rows, const u8* data, u64 row, u64 column) {
    return load_floats<8>(data + (row * rows.width + column) * size_of(rows.dtype), rows.dtype, false,
                          (i32)clamp<i64>(rows.width - column, 0, 8));
}

DEVICE void add_columns(Floats<8>& sums, const DeviceIndexedRows& rows, u64 at, u64 column) {
    Floats<8> terms = load_columns(rows, rows.gathered, rows.source(at), column);
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        sums[i] += terms[i];
    }
}

DEVICE void store_columns(const DeviceIndexedRows& rows, u64 row, u64 column, const Floats<8>& sums) {
    store_vector(rows.table + (row * rows.width + column) * size_of(rows.dtype), rows.dtype, false,
                 (i32)clamp<i64>(rows.width - column, 0, 8), sums);
}

KERNEL(add_by_search, 8) {
    const DeviceIndexedRows& rows = p.rows;
    u64 count = rows.count();
    u64 warps_per_row = max((rows.width + 8 * WARP - 1) / (8 * WARP), 1ull);
    for (u64 item = grid_thread(THREADS) / WARP; item < count * warps_per_row; item += grid_size(THREADS) / WARP) {
        u64 at = item / warps_per_row;
        u64 column = (item % warps_per_row * WARP + lane_id()) * 8;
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
KERNEL(write_sort_keys, 1) {
    for (u64 at = grid_thread(THREADS); at < p.rows.indices.len; at += grid_size(THREADS)) {
        store_key(p.pairs.keys, p.wide_keys, at,
                  min<u64>(at < p.rows.count() ? p.rows.row(at) : -1, p.rows.table_rows));
        p.pairs.values[at] = (u32)at;
    }
}

KERNEL(add_sorted, 8) {
    const DeviceIndexedRows& rows = p.rows;
    u64 count = rows.indices.len;
    u64 vectors_per_row = (rows.width + 7) / 8;
    for (u64 item = grid_thread(THREADS); item < count * vectors_per_row; item += grid_size(THREADS)) {
        u64 at = item / vectors_per_row;
        u64 column = item % vectors_per_row * 8;
        u64 row = load_key(p.pairs.keys, p.wide_keys, at);
        if (row == rows.table_rows || (at > 0 && load_key(p.pairs.keys, p.wide_keys, at - 1) == row)) {
            continue;
        }
        Floats<8> sums = load_columns(rows, rows.table, row, column);
        do {
            add_columns(sums, rows, p.pairs.values[at], column);
        } while (++at < count && load_key(p.pairs.keys, p.wide_keys, at) == row);
        store_columns(rows, row, column, sums);
    }
}

KERNEL(find_padded_sources, 1) {
    for (u64 at = grid_thread(THREADS); at <= p.rows; at += grid_size(THREADS)) {
        u64 total = 0;
        u64 expert = 0;
        while (expert < p.counts.len && total <= at) {
            ++expert;
            total += p.checks.length(p.counts, expert - 1, p.rows - total);
        }
        if (at == p.rows) {
            *p.total = total;
        } else {
            p.sources[at] = total > at ? (expert - 1) / p.experts_per_rank * p.rows + at : 0;
        }
    }
}
