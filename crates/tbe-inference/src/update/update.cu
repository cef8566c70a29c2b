// Replacing rows: LANES lanes copy each, in words where its addresses allow. Memory bandwidth is the limit. `cpu.rs`
// has the same checks.
#include "row_type.cuh"
#include "segments/checks.cuh"

STRUCT(ByteBuffer);

DEVICE void copy_row(u8* to, const u8* from, u64 size) {
    u64 words = ((u64)to | (u64)from) % 4 ? 0 : size / 4;
    for (u64 at = thread_id() % LANES; at < words; at += LANES) {
        ((u32*)to)[at] = ((const u32*)from)[at];
    }
    for (u64 at = 4 * words + thread_id() % LANES; at < size; at += LANES) {
        to[at] = from[at];
    }
}

STRUCT(ScatterRowsParams);

KERNEL(scatter_rows, 1) {
    for (u64 at = grid_thread(THREADS) / LANES; at < p.count; at += grid_size(THREADS) / LANES) {
        i64 row = p.indices ? p.indices[at] : at;
        if (row != -1 && p.checks.is_index(p.indices, at, row, p.to.len / p.row_bytes)) {
            copy_row(p.to.data + row * p.row_bytes, p.from.data + at * p.used_bytes, p.used_bytes);
        }
    }
}

struct DescribedParams {
    FIELDS(DescribedParams);

    DEVICE bool is_managed(u64 table) const {
        return placements[table] == MANAGED || placements[table] == MANAGED_CACHING;
    }
    DEVICE bool is_within(const DeviceInts& list, u64 at, i64 low, i64 high) const {
        return checks.within(list, at, list[at], low, high) == list[at];
    }
};

KERNEL(update_described, 1) {
    for (u64 at = grid_thread(THREADS) / LANES; at < p.rows.len; at += grid_size(THREADS) / LANES) {
        i64 t = p.tables[at];
        i64 row = p.rows[at];
        i64 source = p.offsets[at];
        if (row == -1 || !p.checks.is_index(p.tables, at, t, p.starts.len)) {
            continue;
        }
        ByteBuffer buffer = p.is_managed(t) ? p.uvm_weights : p.dev_weights;
        u32 sparse_type = p.types.data[t];
        if (sparse_type >= SPARSE_TYPE_COUNT) {
            p.checks.report(Violation::Below, p.types_name, t, sparse_type, SPARSE_TYPE_COUNT);
            continue;
        }
        if (!p.is_within(p.columns, t, 0, 0x7FFFFFFE) || !p.is_within(p.columns, t + 1, p.columns[t] + 1, 0x7FFFFFFF) ||
            !p.is_within(p.starts, t, 0, buffer.len)) {
            continue;
        }
        u32 type = p.sparse_types[sparse_type];
        u64 size = header_bytes(type) + (p.columns[t + 1] - p.columns[t]) * bits_of(type) / 8;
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
        if (line != -1 && p.checks.is_index(p.lines, at, line, size <= p.line_bytes ? p.cache_lines : 0)) {
            copy_row(p.cache.data + line * p.line_bytes, p.from.data + source, size);
        }
    }
}
