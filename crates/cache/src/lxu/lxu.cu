// The small kernels of FBGEMM's cache operators. In grid-stride loops a thread takes an element, and memory
// latency is the limit.
#include "segments/checks.cuh"
#include "lines.cuh"

// How many elements of a list are in use: all, or as many as a word on the device says.
DEVICE u64 in_use(const DeviceInts& count, u64 all) { return count ? (u64)clamp<i64>(count[0], 0, all) : all; }

STRUCT(Linearize);

KERNEL(lxu_linearize, 1) {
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
        bool is_valid = feature < features && first >= 0 && index >= 0;
        store_key(p.keys, p.wide, at, is_valid ? (u64)first + index : p.first_keys[features]);
    }
}

STRUCT(Lookup);

KERNEL(lxu_lookup, 1) {
    u64 count = in_use(p.count, p.keys.len);
    u64 misses = 0;
    for (u64 at = grid_thread(THREADS); at < count; at += grid_size(THREADS)) {
        i64 key = p.keys[at];
        u32 line = key == p.invalid || key < 0 ? NO_SLOT : p.lines.find(key);
        p.locations[at] = line == NO_SLOT ? -1 : (i32)line;
        misses += line == NO_SLOT && key != p.invalid;
    }
    p.counters.add(CacheCounter::UncachedLookups, misses);
}

STRUCT(Unlock);

KERNEL(lxu_unlock, 1) {
    for (u64 at = grid_thread(THREADS); at < p.locations.len; at += grid_size(THREADS)) {
        i64 line = p.locations[at];
        if (line >= 0 && p.checks.is_index(p.locations, at, line, p.lines) && !atomic_exchange(p.seen + line, 1)) {
            --p.pins[line];
        }
    }
}

STRUCT(Merge);

KERNEL(lxu_merge, 1) {
    for (u64 at = grid_thread(THREADS); at < in_use(p.count, p.newer.len); at += grid_size(THREADS)) {
        if (p.locations[at] == -1 && p.newer[at] >= 0) {
            p.locations[at] = (i32)p.newer[at];
        }
    }
}

STRUCT(SplitBuffers);

// The `dim` elements of row `rows[at]` of a feature's table, or null after a report.
DEVICE u8* find_row(const SplitBuffers& split, const Checks& checks, const DeviceInts& rows, u64 at, u64 feature,
                    u64 dim, u32 element_bytes) {
    bool in_host = split.placements[feature] == Location::Mapped || split.placements[feature] == Location::Cached;
    u64 len = in_host ? split.host_len : split.device_len;
    u64 start = checks.within(split.starts, feature, split.starts[feature], 0, len);
    if (!dim || !checks.is_index(rows, at, rows[at], (len - start) / dim)) {
        return nullptr;
    }
    return (in_host ? split.host : split.device) + (start + rows[at] * dim) * element_bytes;
}

STRUCT(ResetRows);

// A warp takes a row.
KERNEL(lxu_reset, 1) {
    for (u64 i = 0; i < p.features.len; ++i) {
        if (!p.checks.is_index(p.features, i, p.features[i], p.columns.len - 1)) {
            continue;
        }
        if (!p.checks.is_index(p.buffers, i, p.buffers[i], p.row_offsets.len - 1)) {
            continue;
        }
        u64 feature = p.features[i];
        u64 dim = p.checks.span(p.columns, feature, 1u << 31).size();
        u64 bytes = dim * p.element_bytes;
        Span span = p.checks.span(p.row_offsets, p.buffers[i], p.rows.len);
        for (u64 at = span.begin + grid_thread(THREADS) / WARP; at < span.end; at += grid_size(THREADS) / WARP) {
            u8* row = find_row(p.weights, p.checks, p.rows, at, feature, dim, p.element_bytes);
            u8* momentum = find_row(p.momentum, p.checks, p.rows, at, feature, 1, sizeof(float));
            if (!row || !momentum) {
                continue;
            }
            bool cached = p.weights.placements[feature] == Location::Cached && feature < p.first_keys.len &&
                          bytes <= p.lines.line_bytes;
            u32 line = cached ? p.lines.find((u64)p.first_keys[feature] + p.rows[at]) : NO_SLOT;
            if (lane_id() == 0) {
                *(float*)momentum = 0;
            }
            for (u64 byte = lane_id(); byte < bytes; byte += WARP) {
                row[byte] = 0;
                if (line != NO_SLOT) {
                    p.lines.row(line)[byte] = 0;
                }
            }
        }
    }
}

STRUCT(FillShared);

KERNEL(fill_shared, 1) {
    constexpr u32 BYTES = 32 << 10;
    SHARED volatile u8 memory[BYTES];
    for (u32 at = thread_id(); at < BYTES; at += THREADS) {
        memory[at] = p.pattern[at % p.bytes];
    }
}
