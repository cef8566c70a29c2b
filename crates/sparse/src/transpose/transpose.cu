// The passes before and after the sort of lookups by row, which takes most of the time. A thread takes one lookup, or
// one run. Neighbours make almost the same binary searches, so those stay in cache.
#include "checks.cuh"

constexpr u32 THREADS = 256;
constexpr u32 BAG = 0;
constexpr u32 POSITION = 1;

struct Transpose {
    Checks checks;
    Ints first_rows;
    Ints indices;
    Ints offsets;
    Ints map;
    void* keys;
    u32* order;
    u64* unsorted_origins;
    const u32* ranks;  // from `rank_runs`
    void* rows;
    void* sorted_rows;
    void* origins;
    void* distinct_rows;
    u32* run_lengths;
    u32* runs;
    u32* run_offsets;
    u64 room;
    u32 samples;
    u32 kind;
    u32 sample_bits;
    u32 bits;
    u32 runs_name;
    u32 features_name;
};

UNTYPED_KERNEL(linearize, THREADS, 1, Transpose) {
    u64 features = p.first_rows.len - 1;
    i64 highest = ~0ull >> (64 - p.bits);
    for (u64 at = grid_thread(THREADS); at < p.indices.len; at += grid_size(THREADS)) {
        u64 row = 0;
        u64 origin = 0;
        if (p.offsets.len > 1) {
            u32 bag = last_where(0, (u32)p.offsets.len - 2, [&](u32 bag) { return (u64)p.offsets[bag] <= at; });
            u64 feature = p.map ? (u64)(u32)p.map[bag] >> p.sample_bits : bag / p.samples;
            if (p.kind == BAG) {
                origin = p.map ? p.map[bag] : feature << p.sample_bits | bag % p.samples;
            } else {
                origin = (p.kind == POSITION ? at : at - p.offsets[bag]) * features + feature;
            }
            if (feature < features) {
                i64 first = p.checks.length(p.first_rows, feature, highest);
                row = first + p.checks.length(p.indices, at, highest - first);
            } else {
                p.checks.report(BELOW, p.features_name, bag, (i64)feature, (i64)features);
            }
        }
        store_key(p.rows, p.indices.wide, at, row);
        store_key(p.keys, p.bits > 32, at, row);
        p.order[at] = (u32)at;
        p.unsorted_origins[at] = origin;
    }
}

UNTYPED_KERNEL(write_results, THREADS, 1, Transpose) {
    for (u64 at = grid_thread(THREADS); at < p.indices.len; at += grid_size(THREADS)) {
        store_key(p.sorted_rows, p.indices.wide, at, load_key(p.keys, p.bits > 32, at));
        store_key(p.origins, p.kind != BAG, at, p.unsorted_origins[p.order[at]]);
    }
    u32 count = (u32)p.indices.len;
    u32 runs = p.ranks[count];
    auto start_of = [&](u64 run) {
        return run >= runs ? count : last_where(0, count, [&](u32 start) { return p.ranks[start] <= run; });
    };
    for (u64 run = grid_thread(THREADS); run <= p.room; run += grid_size(THREADS)) {
        u32 start = start_of(run);
        p.run_offsets[run] = start;
        if (run < p.room) {
            p.run_lengths[run] = start_of(run + 1) - start;
            store_key(p.distinct_rows, p.indices.wide, run, run < runs ? load_key(p.keys, p.bits > 32, start) : 0);
        } else {
            *p.runs = (u32)min<u64>(runs, p.room);
            if (runs > p.room) {
                p.checks.report(AT_MOST, p.runs_name, 0, runs, (i64)p.room);
            }
        }
    }
}
