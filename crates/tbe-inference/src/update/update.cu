// Replacing rows: LANES lanes copy each, in words where its addresses allow. `cpu.rs` has the same checks.
#include "checks.cuh"
#include "row_type.cuh"

constexpr u32 THREADS = 256;
constexpr u32 LANES = 16;
constexpr i64 MANAGED = 1;
constexpr i64 MANAGED_CACHING = 2;

struct Bytes {
    u8* data;
    u64 len;
};

DEVICE void copy_row(u8* to, const u8* from, u64 size) {
    u64 words = ((u64)to | (u64)from) % 4 ? 0 : size / 4;
    for (u64 at = thread_id() % LANES; at < words; at += LANES) {
        ((u32*)to)[at] = ((const u32*)from)[at];
    }
    for (u64 at = 4 * words + thread_id() % LANES; at < size; at += LANES) {
        to[at] = from[at];
    }
}

struct Place {
    Checks checks;
    Ints indices;
    Bytes from;
    Bytes to;
    u64 count;
    u64 used;
    u64 row_bytes;
};

UNTYPED_KERNEL(place_rows, THREADS, 1, Place) {
    for (u64 at = grid_thread(THREADS) / LANES; at < p.count; at += grid_size(THREADS) / LANES) {
        i64 row = p.indices ? p.indices[at] : at;
        if (row != -1 && p.checks.is_index(p.indices, at, row, p.to.len / p.row_bytes)) {
            copy_row(p.to.data + row * p.row_bytes, p.from.data + at * p.used, p.used);
        }
    }
}

struct Described {
    Checks checks;
    Ints placements;
    Ints starts;
    Ints columns;
    Ints tables;
    Ints rows;
    Ints offsets;
    Ints lines;
    Bytes own;
    Bytes managed;
    Bytes cache;
    Bytes types;
    Bytes from;
    u64 cache_lines;
    u64 cache_width;
    u64 row_alignment;
    u32 types_name;

    DEVICE bool is_managed(u64 table) const {
        return placements[table] == MANAGED || placements[table] == MANAGED_CACHING;
    }
    DEVICE bool is_within(const Ints& list, u64 at, i64 low, i64 high) const {
        return checks.within(list, at, list[at], low, high) == list[at];
    }
};

UNTYPED_KERNEL(update_described, THREADS, 1, Described) {
    for (u64 at = grid_thread(THREADS) / LANES; at < p.rows.len; at += grid_size(THREADS) / LANES) {
        i64 t = p.tables[at];
        i64 row = p.rows[at];
        i64 source = p.offsets[at];
        if (row == -1 || !p.checks.is_index(p.tables, at, t, p.starts.len)) {
            continue;
        }
        Bytes buffer = p.is_managed(t) ? p.managed : p.own;
        u32 given = p.types.data[t];
        if (given > 6) {
            p.checks.report(Violation::Below, p.types_name, t, given, 7);
        }
        if (given > 6 || !p.is_within(p.columns, t, 0, 0x7FFFFFFE) ||
            !p.is_within(p.columns, t + 1, p.columns[t] + 1, 0x7FFFFFFF) || !p.is_within(p.starts, t, 0, buffer.len)) {
            continue;
        }
        // Python's `SparseType` has another order.
        u32 type = given < 2 ? given : given < 5 ? given + 2 : given - 3;
        u64 size = header_of(type) + (p.columns[t + 1] - p.columns[t]) * bits_of(type) / 8;
        u64 first = p.starts[t];
        u64 end = buffer.len;
        size = (size + p.row_alignment - 1) / p.row_alignment * p.row_alignment;
        for (u64 other = 0; other < p.starts.len; ++other) {
            if (p.is_managed(other) == p.is_managed(t) && p.starts[other] > (i64)first) {
                end = min(end, (u64)p.starts[other]);
            }
        }
        if (!p.checks.is_index(p.rows, at, row, (end - first) / size) ||
            !p.checks.is_index(p.offsets, at, source, max(p.from.len + 1, size) - size)) {
            continue;
        }
        copy_row(buffer.data + first + row * size, p.from.data + source, size);
        i64 line = p.lines && p.placements[t] == MANAGED_CACHING ? p.lines[at] : -1;
        if (line != -1 && p.checks.is_index(p.lines, at, line, size <= p.cache_width ? p.cache_lines : 0)) {
            copy_row(p.cache.data + line * p.cache_width, p.from.data + source, size);
        }
    }
}
