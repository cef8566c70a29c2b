// A batch of lookups. `gpu.rs` is the host's side. Whatever the offsets hold, nothing here reads outside its lists.
#pragma once
#include "rows.cuh"

constexpr u32 POOL_MEAN = 1;
constexpr u32 POOL_NONE = 2;

struct Feature {
    Table table;
    u64 column;
};

// The bags of one feature from one rank.
struct Segment {
    u64 output;
    u32 first_bag;
    u32 bags;
};

// What one kernel tells the next about the batch's values: see `bounds.cuh`.
struct Guard {
    u64 faulty;
    u64 disordered;
    u32 arrived;
    u32 use_repaired;
    u32 unused[2];
};

struct Batch {
    const void* indices;
    const void* offsets;
    const float* weights;
    const Feature* features;
    const Segment* segments;  // null if all features have one batch size
    Guard* guard;
    u32* repaired;  // room for the offsets in order
    u32 lookups;
    u32 bags;
    u32 feature_count;
    u32 ranks;
    u32 batch_size;
    u32 output_width;
    u32 wide_indices;
    u32 wide_offsets;
    u32 pooling;

    DEVICE i64 given_offset(u32 bag) const { return load_index(offsets, wide_offsets, bag); }
    DEVICE u32 in_range(u32 bag, i64 given) const { return bag == bags ? lookups : (u32)clamp<i64>(given, 0, lookups); }
    DEVICE u32 offset(u32 bag) const { return in_range(bag, given_offset(bag)); }

    DEVICE Segment segment(u32 s) const {
        return segments ? segments[s] : Segment{features[s].column, s * batch_size, batch_size};
    }
    // Its lookups, if the offsets are in order.
    DEVICE u32 lookups_of(const Segment& own) const { return offset(own.first_bag + own.bags) - offset(own.first_bag); }
    DEVICE u32 segment_of(u32 bag) const {
        if (!segments) {
            return bag / batch_size;
        }
        return last_where(0, feature_count * ranks - 1, [&](u32 s) { return segments[s].first_bag <= bag; });
    }
    DEVICE u32 first_bag(u32 feature) const {
        return segments ? segments[feature * ranks].first_bag : feature * batch_size;
    }
    DEVICE u32 output_stride(u32 dim) const { return segments ? dim : output_width; }

    // Where a bag's pooled output starts, in elements.
    DEVICE u64 output_of(u32 bag) const {
        u32 s = segment_of(bag);
        Segment own = segment(s);
        return own.output +
               (u64)(bag - own.first_bag) * output_stride(segments ? (u32)features[s / ranks].table.dim : 0);
    }

    // Where the output that a lookup goes into starts.
    DEVICE u64 output_of(u32 bag, u32 position) const {
        return pooling == POOL_NONE ? (u64)position * output_width : output_of(bag);
    }

    // What pooling multiplies a bag's sum by.
    DEVICE float scale_of(u32 bag) const {
        return pooling == POOL_MEAN ? 1.0f / (float)max(offset(bag + 1) - offset(bag), 1u) : 1.0f;
    }
};

// The row that an index means, or -1 for none. A bad index means row 0, and sets `bad`.
DEVICE i64 row_of(i64 index, u64 rows, bool& bad) {
    if ((u64)index < rows || index == -1) {
        return index;
    }
    bad = true;
    return rows ? 0 : -1;
}

struct Lookup {
    u32 position;
    u32 bag;
    u32 feature;
    // `row` is -1 unless the lookup exists, is in a bag and means a row
    i64 index;
    i64 row;
    bool exists;
    bool bad;
};

// Calls `visit` on every lookup, with whole warps: past the end, lanes get one that does not exist. A warp takes
// ROUNDS lookups per lane, and searches only among the bags that those can be in. Without BAGS it finds just features.
template <u32 THREADS, u32 ROUNDS, bool BAGS, class Visit>
DEVICE void for_each_lookup(const Batch& batch, Visit visit) {
    u32 stray = batch.offset(0);
    auto search = [&](u32 low, u32 high, u32 position) {
        return last_where(low, high, [&](u32 i) { return batch.offset(BAGS ? i : batch.first_bag(i)) <= position; });
    };
    for (u64 first = grid_thread(THREADS) / WARP * WARP * ROUNDS; first < batch.lookups;
         first += grid_size(THREADS) * ROUNDS) {
        u32 count = BAGS ? max(batch.bags, 1u) : batch.feature_count;
        u32 bound = search(0, count - 1, (u32)first + (lane_id() ? WARP * ROUNDS - 1 : 0));
        u32 low = shuffle(bound, 0);
        u32 high = shuffle(bound, 1);
        i64 indices[ROUNDS];
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round) {
            u32 position = (u32)first + round * WARP + lane_id();
            indices[round] = position < batch.lookups ? load_index(batch.indices, batch.wide_indices, position) : -1;
        }
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round) {
            Lookup lookup = {(u32)first + round * WARP + lane_id(), 0, 0, indices[round], -1, false, false};
            lookup.exists = lookup.position < batch.lookups;
            if (lookup.exists && lookup.position >= stray) {
                lookup.bag = low = search(low, high, lookup.position);
                lookup.feature = !BAGS            ? low
                                 : batch.segments ? batch.segment_of(low) / batch.ranks
                                                  : low / batch.batch_size;
                lookup.row = row_of(lookup.index, batch.features[lookup.feature].table.rows, lookup.bad);
            }
            visit(lookup);
        }
    }
}
