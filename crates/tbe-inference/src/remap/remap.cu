// Remapping the indices of pruned tables, a thread per index. Scattered loads are the limit. `cpu.rs` and `hash.rs`
// explain each function.
#include "random.cuh"
#include "segments/checks.cuh"
#include "tbe-common/bounds.cuh"

DEVICE u64 hash(i64 index, bool wide) {
    u32 n = (u32)index;
    n = (n ^ n >> 16) * 0x85EBCA6Bu;
    n = (n ^ n >> 13) * 0xC2B2AE35u;
    return wide ? murmur_finish(index) : n ^ n >> 16;
}

struct MapParams {
    FIELDS(MapParams);

    DEVICE Span entries_of(u64 table) const { return checks.span(offsets, table, count); }
    DEVICE u64 limit(Span span) const { return hashed || !span.size() ? ~0ull >> 1 : span.size(); }

    DEVICE i64 row(Span span, i64 index, bool wide) const {
        if (index == -1 || !span.size()) {
            return index;
        }
        if (!hashed) {
            return entries[span.begin + index];
        }
        // Linear probing, with the hash for each type of index.
        for (u32 attempt = 0; attempt < 2; ++attempt) {
            u64 slot = span.begin + hash(index, wide != attempt) % span.size();
            for (u64 left = span.size(); left > 0; --left) {
                i64 key = entries[2 * slot];
                if (key == index) {
                    return entries[2 * slot + 1];
                }
                if (key == -1) {
                    break;
                }
                slot = slot + 1 == span.end ? span.begin : slot + 1;
            }
        }
        return -1;
    }

    DEVICE void store(u64 at, bool wide, i64 row) const {
        store_key(rows, wide, at, wide || row == (i32)row ? row : 0x80000000);
    }
};

STRUCT(RemapLookupsParams);

KERNEL(remap_lookups, 1) {
    SHARED u32 scan_storage[THREADS / WARP];
    BoundsFlags flags = take_flags(p.batch);
    BatchParams repaired = repair_offsets<THREADS>(p.batch, flags, scan_storage);
    if (flags.out_of_bounds) {
        p.report.record_offsets<THREADS>(p.batch, repaired);
    }
    for_each_lookup<THREADS, LOOKUPS_PER_THREAD, false>(repaired, [&](const Lookup& lookup) {
        if (!lookup.exists) {
            return;
        }
        Span span = p.map.entries_of(repaired.features[lookup.feature].table.first_row);
        u64 limit = p.limits ? min(p.map.limit(span), (u64)max<i64>(p.limits[lookup.feature], 0)) : p.map.limit(span);
        bool out_of_bounds = false;
        i64 index = !lookup.is_in_bag ? -1 : row_of(lookup.index, limit, out_of_bounds);
        if (out_of_bounds) {
            p.report.record(lookup.feature, lookup.position, lookup.index, limit);
        }
        p.map.store(lookup.position, repaired.wide_indices, p.map.row(span, index, repaired.wide_indices));
    });
}

STRUCT(RemapRowsParams);

KERNEL(remap_rows, 1) {
    for (u64 at = grid_thread(THREADS); at < p.indices.len; at += grid_size(THREADS)) {
        i64 table = p.tables[at];
        i64 index = p.indices[at];
        i64 row = -1;
        if (p.map.checks.is_index(p.tables, at, table, p.map.offsets.len - 1)) {
            Span span = p.map.entries_of(table);
            if (index != -1 && p.map.checks.is_index(p.indices, at, index, p.map.limit(span))) {
                row = p.map.row(span, index, p.indices.wide);
            }
        }
        p.map.store(at, p.indices.wide, row);
    }
}
