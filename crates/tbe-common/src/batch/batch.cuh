// A batch of lookups. `gpu.rs` is the host's side. Whatever the offsets hold, nothing here reads outside its lists.
#pragma once
#include "rows.cuh"

STRUCT(Feature);
STRUCT(Segment);
STRUCT(FlagBuffer);

struct BatchParams {
    FIELDS(BatchParams);

    DEVICE i64 given_offset(u32 bag) const { return load_index(offsets, wide_offsets, bag); }
    DEVICE u32 clamp_offset(u32 bag, i64 given) const {
        return bag == bags && !allows_padding ? lookups : (u32)clamp<i64>(given, 0, lookups);
    }
    DEVICE u32 offset(u32 bag) const { return clamp_offset(bag, given_offset(bag)); }

    DEVICE Segment segment(u32 index) const {
        return segments ? segments[index] : Segment{features[index].column, index * batch_size, batch_size};
    }
    // Its lookups, if the offsets are sorted.
    DEVICE u32 lookups_of(const Segment& own) const { return offset(own.first_bag + own.bags) - offset(own.first_bag); }
    DEVICE u32 segment_of(u32 bag) const {
        if (!segments) {
            return bag / batch_size;
        }
        return last_where(0, feature_count * ranks - 1, [&](u32 index) { return segments[index].first_bag <= bag; });
    }
    DEVICE u32 first_bag(u32 feature) const {
        return segments ? segments[feature * ranks].first_bag : feature * batch_size;
    }
    DEVICE u32 output_stride(u32 dim) const { return segments ? dim : output_width; }

    // Where a bag's pooled output starts, in elements.
    DEVICE u64 output_of(u32 bag) const {
        u32 index = segment_of(bag);
        Segment own = segment(index);
        u64 sample = bag - own.first_bag;
        return own.output + sample * output_stride(segments ? (u32)features[index / ranks].table.dim : 0);
    }

    // Where the output that a lookup goes into starts.
    DEVICE u64 output_of(u32 bag, u32 position) const {
        return pooling == Pooling::None ? (u64)position * output_width : output_of(bag);
    }

    // What pooling multiplies a bag's sum by.
    DEVICE float scale_of(u32 bag) const {
        return pooling == Pooling::Mean ? 1.0f / (float)max(offset(bag + 1) - offset(bag), 1u) : 1.0f;
    }
};

// The row that an index means, or -1 for none. An index that is out of bounds means row 0.
DEVICE i64 row_of(i64 index, u64 rows, bool& out_of_bounds) {
    if ((u64)index < rows || index == -1) {
        return index;
    }
    out_of_bounds = true;
    return rows ? 0 : -1;
}

struct Lookup {
    u32 position;  // in the indices
    u32 bag;
    u32 feature;
    i64 index;
    i64 row;  // -1 unless the lookup exists, is in a bag and means a row
    bool exists;
    bool is_in_bag;
    bool out_of_bounds;
};

// A grid-stride loop that calls `visit` on every lookup, with whole warps: past the end, lanes get one that does not
// exist. A warp takes PER_THREAD lookups per lane, and searches only among the bags that those can be in. Without
// FIND_BAGS it finds just features.
template <u32 THREADS, u32 PER_THREAD, bool FIND_BAGS, class Visit>
DEVICE void for_each_lookup(const BatchParams& batch, Visit visit) {
    u32 start_of_bags = batch.offset(0);
    u32 end_of_bags = batch.offset(batch.bags);
    auto search = [&](u32 low, u32 high, u32 position) {
        return last_where(low, high,
                          [&](u32 i) { return batch.offset(FIND_BAGS ? i : batch.first_bag(i)) <= position; });
    };
    for (u64 first = grid_thread(THREADS) / WARP * WARP * PER_THREAD; first < batch.lookups;
         first += grid_size(THREADS) * PER_THREAD) {
        u32 count = FIND_BAGS ? max(batch.bags, 1u) : batch.feature_count;
        // Lane 0 searches for the warp's first lookup, and the others for its last.
        u32 bound = search(0, count - 1, (u32)first + (lane_id() ? WARP * PER_THREAD - 1 : 0));
        u32 low = shuffle(bound, 0);
        u32 high = shuffle(bound, 1);
        i64 indices[PER_THREAD];
#pragma unroll
        for (u32 i = 0; i < PER_THREAD; ++i) {
            u32 position = (u32)first + i * WARP + lane_id();
            indices[i] = position < batch.lookups ? load_index(batch.indices, batch.wide_indices, position) : -1;
        }
#pragma unroll
        for (u32 i = 0; i < PER_THREAD; ++i) {
            Lookup lookup = {};
            lookup.position = (u32)first + i * WARP + lane_id();
            lookup.index = indices[i];
            lookup.row = -1;
            lookup.exists = lookup.position < batch.lookups;
            lookup.is_in_bag = lookup.position >= start_of_bags && lookup.position < end_of_bags;
            if (lookup.is_in_bag) {
                low = search(low, high, lookup.position);
                lookup.bag = low;
                lookup.feature = !FIND_BAGS       ? low
                                 : batch.segments ? batch.segment_of(low) / batch.ranks
                                                  : low / batch.batch_size;
                lookup.row = row_of(lookup.index, batch.features[lookup.feature].table.rows, lookup.out_of_bounds);
            }
            visit(lookup);
        }
    }
}
