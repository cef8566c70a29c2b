// Remapping the indices of pruned tables, a thread per index. Scattered loads are the limit. `cpu.rs` and `hash.rs`
// explain each function.
#include "bounds.cuh"
#include "checks.cuh"
#include "random.cuh"

constexpr u32 THREADS = 256;

DEVICE u64 hash(i64 index, bool wide) {
    u32 n = (u32)index;
    n = (n ^ n >> 16) * 0x85EBCA6Bu;
    n = (n ^ n >> 13) * 0xC2B2AE35u;
    return wide ? murmur_finish(index) : n ^ n >> 16;
}

struct Map {
    Checks checks;
    Ints entries;
    Ints offsets;
    void* rows;
    u64 count;
    u32 hashed;

    DEVICE Span part(u64 table) const { return checks.span(offsets, table, count); }
    DEVICE u64 limit(Span own) const { return hashed || !own.size() ? ~0ull >> 1 : own.size(); }

    DEVICE i64 row(Span own, i64 index, bool wide) const {
        if (index == -1 || !own.size()) {
            return index;
        }
        if (!hashed) {
            return entries[own.begin + index];
        }
        for (u32 turn = 0; turn < 2; ++turn) {
            u64 slot = own.begin + hash(index, wide != turn) % own.size();
            for (u64 left = own.size(); left > 0; --left, slot = slot + 1 == own.end ? own.begin : slot + 1) {
                i64 key = entries[2 * slot];
                if (key == index) {
                    return entries[2 * slot + 1];
                }
                if (key == -1) {
                    break;
                }
            }
        }
        return -1;
    }

    DEVICE void store(u64 at, bool wide, i64 row) const {
        store_key(rows, wide, at, wide || row == (i32)row ? row : 0x80000000);
    }
};

struct Lookups {
    Map map;
    Batch batch;
    Audit audit;
    Ints limits;
};

UNTYPED_KERNEL(remap_lookups, THREADS, 1, Lookups) {
    SHARED u32 of_warp[THREADS / WARP];
    Findings findings = take_findings(p.batch);
    Batch ordered = in_order<THREADS>(p.batch, findings, of_warp);
    if (findings.faulty) {
        p.audit.note_offsets<THREADS>(p.batch, ordered);
    }
    for_each_lookup<THREADS, 4, false>(ordered, [&](const Lookup& lookup) {
        if (!lookup.exists) {
            return;
        }
        Span own = p.map.part(ordered.features[lookup.feature].table.first_row);
        u64 limit = p.limits ? min(p.map.limit(own), (u64)max<i64>(p.limits[lookup.feature], 0)) : p.map.limit(own);
        bool bad = false;
        i64 index = lookup.position < ordered.offset(0) ? -1 : row_of(lookup.index, limit, bad);
        if (bad) {
            p.audit.note(lookup.feature, lookup.position, lookup.index, limit);
        }
        p.map.store(lookup.position, ordered.wide_indices, p.map.row(own, index, ordered.wide_indices));
    });
}

struct OfRows {
    Map map;
    Ints tables;
    Ints indices;
};

UNTYPED_KERNEL(remap_rows, THREADS, 1, OfRows) {
    for (u64 at = grid_thread(THREADS); at < p.indices.len; at += grid_size(THREADS)) {
        i64 table = p.tables[at];
        i64 index = p.indices[at];
        i64 row = -1;
        if (p.map.checks.is_index(p.tables, at, table, p.map.offsets.len - 1)) {
            Span own = p.map.part(table);
            if (index != -1 && p.map.checks.is_index(p.indices, at, index, p.map.limit(own))) {
                row = p.map.row(own, index, p.indices.wide);
            }
        }
        p.map.store(at, p.indices.wide, row);
    }
}
