// The small kernels of FBGEMM's cache operators. A thread takes an element, and memory latency is the limit.
#include "checks.cuh"
#include "lines.cuh"
#include "runs.cuh"

// How many elements of a list are in use: all, or as many as a word on the device says.
DEVICE u64 in_use(const Ints& count, u64 all) { return count ? (u64)clamp<i64>(count[0], 0, all) : all; }

struct Linearize {
    Checks checks;
    // either `offsets` or `tables` says which feature
    Ints first_keys;
    Ints indices;
    Ints offsets;
    Ints first_bags;
    Ints tables;
    void* keys;
    i64 base;
    u32 wide;
};

UNTYPED_KERNEL(lxu_linearize, THREADS, 1, Linearize) {
    u64 features = p.first_keys.len - 1;
    for (u64 at = grid_thread(THREADS); at < p.indices.len; at += grid_size(THREADS)) {
        u64 feature = features;
        if (p.tables && p.checks.is_index(p.tables, at, p.tables[at], features)) {
            feature = p.tables[at];
        }
        if (!p.tables) {
            u64 bags = p.offsets.len - 1;
            feature = last_where(0, features - 1, [&](u32 f) {
                u64 bag =
                    p.first_bags ? p.checks.within(p.first_bags, f, p.first_bags[f], 0, bags) : bags / features * f;
                return p.offsets[bag] <= (i64)((u64)p.base + at);
            });
        }
        i64 first = p.first_keys[feature];
        i64 index = p.indices[at];
        store_key(p.keys, p.wide, at,
                  feature < features && first >= 0 && index >= 0 ? (u64)first + index : p.first_keys[features]);
    }
}

struct Look {
    Lines lines;
    Ints keys;
    Ints count;
    Counters counters;
    i32* locations;
    i64 invalid;
};

UNTYPED_KERNEL(lxu_lookup, THREADS, 1, Look) {
    u64 count = in_use(p.count, p.keys.len);
    u64 misses = 0;
    for (u64 at = grid_thread(THREADS); at < count; at += grid_size(THREADS)) {
        i64 key = p.keys[at];
        u32 line = key == p.invalid || key < 0 ? NOWHERE : p.lines.find(key);
        p.locations[at] = line == NOWHERE ? -1 : (i32)line;
        misses += line == NOWHERE && key != p.invalid;
    }
    p.counters.add(UNCACHED_LOOKUPS, misses);
}

struct Unlock {
    Checks checks;
    Ints locations;
    i32* pins;
    u32* seen;  // zeros
    u64 lines;
};

UNTYPED_KERNEL(lxu_unlock, THREADS, 1, Unlock) {
    for (u64 at = grid_thread(THREADS); at < p.locations.len; at += grid_size(THREADS)) {
        i64 line = p.locations[at];
        if (line >= 0 && p.checks.is_index(p.locations, at, line, p.lines) && !atomic_exchange(p.seen + line, 1)) {
            --p.pins[line];
        }
    }
}

struct Merge {
    Ints newer;
    Ints count;
    i32* locations;
};

UNTYPED_KERNEL(lxu_merge, THREADS, 1, Merge) {
    for (u64 at = grid_thread(THREADS); at < in_use(p.count, p.newer.len); at += grid_size(THREADS)) {
        if (p.locations[at] == -1 && p.newer[at] >= 0) {
            p.locations[at] = (i32)p.newer[at];
        }
    }
}

// A buffer on the device and one in the host, with the start of each feature's table and which of the two has it.
struct Split {
    u8* buffers[2];
    u64 lengths[2];
    Ints placements;
    Ints starts;

    // The `width` elements of a row, or null after a report.
    DEVICE u8* row(const Checks& checks, const Ints& rows, u64 at, u64 feature, u64 width, u32 size) const {
        u32 side = placements[feature] == MAPPED || placements[feature] == CACHED;
        u64 length = side ? lengths[1] : lengths[0];
        u64 start = checks.within(starts, feature, starts[feature], 0, length);
        if (!width || !checks.is_index(rows, at, rows[at], (length - start) / width)) {
            return nullptr;
        }
        return (side ? buffers[1] : buffers[0]) + (start + rows[at] * width) * size;
    }
};

struct Reset {
    Checks checks;
    Split weights;
    Split momentum;
    Lines lines;
    Ints columns;
    Ints rows;
    Ints row_offsets;
    Ints features;
    Ints buffers;
    Ints first_keys;
    u32 element;
};

// A warp takes a row.
UNTYPED_KERNEL(lxu_reset, THREADS, 1, Reset) {
    for (u64 i = 0; i < p.features.len; ++i) {
        if (!p.checks.is_index(p.features, i, p.features[i], p.columns.len - 1)) {
            continue;
        }
        if (!p.checks.is_index(p.buffers, i, p.buffers[i], p.row_offsets.len - 1)) {
            continue;
        }
        u64 feature = p.features[i];
        u64 dim = p.checks.span(p.columns, feature, 1u << 31).size();
        u64 bytes = dim * p.element;
        Span span = p.checks.span(p.row_offsets, p.buffers[i], p.rows.len);
        for (u64 at = span.begin + grid_thread(THREADS) / WARP; at < span.end; at += grid_size(THREADS) / WARP) {
            u8* row = p.weights.row(p.checks, p.rows, at, feature, dim, p.element);
            u8* momentum = p.momentum.row(p.checks, p.rows, at, feature, 1, 4);
            if (!row || !momentum) {
                continue;
            }
            bool cached =
                p.weights.placements[feature] == CACHED && feature < p.first_keys.len && bytes <= p.lines.line_bytes;
            u32 line = cached ? p.lines.find((u64)p.first_keys[feature] + p.rows[at]) : NOWHERE;
            if (lane_id() == 0) {
                *(float*)momentum = 0;
            }
            for (u64 byte = lane_id(); byte < bytes; byte += WARP) {
                row[byte] = 0;
                if (line != NOWHERE) {
                    p.lines.row(line)[byte] = 0;
                }
            }
        }
    }
}

struct Unique {
    Checks checks;
    Ints given;
    Keys unsorted;
    SortedKeys sorted;
    u32* positions;
    const u32* ranks;  // from `rank_runs`
    void* keys;
    i32* length;
    i32* counts;
};

UNTYPED_KERNEL(unique_start, THREADS, 1, Unique) {
    for (u64 at = grid_thread(THREADS); at < p.given.len; at += grid_size(THREADS)) {
        store_key(p.unsorted.data, p.unsorted.kind, at,
                  p.checks.within(p.given, at, p.given[at], 0, p.unsorted.no_row - 1));
        p.positions[at] = at;
    }
}

UNTYPED_KERNEL(unique_gather, THREADS, 1, Unique) {
    for (u64 at = grid_thread(THREADS); at < p.given.len; at += grid_size(THREADS)) {
        if (at == p.given.len - 1) {
            *p.length = p.ranks[at + 1];
        }
        if (!p.sorted.starts_run(at)) {
            continue;
        }
        store_key(p.keys, p.given.wide, p.ranks[at], p.sorted[at]);
        p.counts[p.ranks[at]] = p.sorted.run_length(at);
    }
}

struct Pattern {
    const u8* bytes;
    u64 count;
};

UNTYPED_KERNEL(fill_shared, THREADS, 1, Pattern) {
    constexpr u32 BYTES = 32 << 10;
    SHARED volatile u8 memory[BYTES];
    for (u32 at = thread_id(); at < BYTES; at += THREADS) {
        memory[at] = p.bytes[at % p.count];
    }
}
