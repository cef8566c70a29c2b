// The main loop of a pooled lookup, whatever its rows hold.
//
// A lane goes through its share of the lookups with IN_FLIGHT row loads outstanding, across the ends of bags, so that
// short bags keep memory as busy as long ones. The group that has the start of a split bag then adds the sums of the
// later groups, in their order. An `Accumulator` has a stage for each outstanding load, and the lane's sums:
//
// - `row_bytes` is the stride from one row of the table to the next.
// - `load(stage, byte_offset, position, exists)` starts to load the row at that offset of the table. If the lookup at
//   `position` does not exist, that is an earlier row, which costs less to load again than to leave out.
// - `clear(stage)` makes the stage add nothing, and `add(stage)` adds it.
// - `settle()` makes the first `sum_count()` of the `SUMS` entries of `sum` the true sums of what has been added.
// - `store()` writes them to the current bag's output, and `next()` starts the next bag.
#pragma once
#include "partition.cuh"

// A block's shared memory, for lanes with up to SUMS sums. An even variant uses none.
template <u32 SUMS> struct PoolStorage : RunStorage {
    // For each lane whose share starts inside a bag, its sums of that.
    float continued_sums[SUMS][POOL_THREADS];
};

// `length_of()` gives the bag's lookups.
template <class Accumulator, class LengthOf>
DEVICE void store_bag(const BatchParams& batch, Accumulator& accumulator, LengthOf length_of) {
    if (batch.pooling == Pooling::Mean) {
        float scale = fast_div(1.0f, (float)max(length_of(), 1u));
#pragma unroll
        for (u32 c = 0; c < Accumulator::SUMS; ++c) {
            accumulator.sum[c] *= scale;
        }
    }
    accumulator.store();
}

// Adds the share's lookups in a table with this many rows. Its first bag ends at `bag_end`, or else the share does.
// There, `finish` gets that bag and its end. It moves the latter to the next bag's, or returns false if all is done.
template <u32 IN_FLIGHT, class Accumulator, class Finish>
DEVICE void add_lookups(const BatchParams& batch, bool wide_indices, u64 rows, const Share& share, u32 bag_end,
                        BoundsFlags& flags, Accumulator& accumulator, Finish finish) {
    // An index below this needs no repair and only 32-bit arithmetic.
    u32 fast_rows = (u32)min(rows, 0x80000000ull);
    u32 position = share.from.position;
    u32 end = share.to.position;
    u32 bag = share.from.bag;

    // The halves of each stage's index.
    u32 low[IN_FLIGHT] = {};
    u32 high[IN_FLIGHT] = {};
    auto exists = [&](u32 from, u32 stage) { return (i32)stage < (i32)(end - from); };
    auto load_indices = [&](u32 from) {
        const u8* list = pin_in_registers((const u8*)batch.indices + (u64)from * (wide_indices ? 8 : 4));
#pragma unroll
        for (u32 stage = 0; stage < IN_FLIGHT; ++stage) {
            if (!exists(from, stage)) {
                continue;
            }
            u64 index = load_key(list, wide_indices, stage);
            low[stage] = (u32)index;
            high[stage] = (u32)(index >> 32);
        }
    };
    load_indices(position);

    for (;;) {
        u32 max_low = 0;
        u32 any_high = 0;
#pragma unroll
        for (u32 stage = 0; stage < IN_FLIGHT; ++stage) {
            max_low = max(max_low, low[stage]);
            any_high |= high[stage];
        }
        if (max_low < fast_rows && !any_high) {
#pragma unroll
            for (u32 stage = 0; stage < IN_FLIGHT; ++stage) {
                accumulator.load(stage, mul_wide(low[stage], accumulator.row_bytes), position + stage,
                                 exists(position, stage));
            }
        } else {
#pragma unroll
            for (u32 stage = 0; stage < IN_FLIGHT; ++stage) {
                i64 index = wide_indices ? (i64)((u64)high[stage] << 32 | low[stage]) : (i32)low[stage];
                i64 row = exists(position, stage) ? row_of(index, rows, flags.out_of_bounds) : -1;
                accumulator.clear(stage);
                if (row >= 0) {
                    accumulator.load(stage, (u64)row * accumulator.row_bytes, position + stage, true);
                }
            }
        }
        load_indices(position + IN_FLIGHT);
#pragma unroll
        for (u32 stage = 0; stage < IN_FLIGHT; ++stage) {
            while (position >= bag_end) {
                if (!finish(bag++, bag_end)) {
                    return;
                }
            }
            accumulator.add(stage);
            ++position;
        }
    }
}

// Pools a share of whole bags, in an even variant.
template <u32 IN_FLIGHT, class Accumulator>
DEVICE void accumulate_whole_bags(const BatchParams& batch, bool wide_indices, u64 rows, const Share& share,
                                  BoundsFlags& flags, Accumulator& accumulator) {
    u32 bag_start = share.from.position;
    u32 first_end = flags.checked_offset(batch, share.from.bag + 1, bag_start, share.to.position);
    add_lookups<IN_FLIGHT>(batch, wide_indices, rows, share, first_end, flags, accumulator, [&](u32 bag, u32& bag_end) {
        accumulator.settle();
        store_bag(batch, accumulator, [&] { return bag_end - bag_start; });
        if (bag + 1 == share.to.bag) {
            return false;
        }
        accumulator.next();
        bag_start = bag_end;
        bag_end = flags.checked_offset(batch, bag + 2, bag_start, share.to.position);
        return true;
    });
}

// Pools a share of the stored run. The whole block calls this.
template <u32 IN_FLIGHT, u32 MAX_SUMS, class Accumulator>
DEVICE void accumulate_bags(const BatchParams& batch, bool wide_indices, u64 rows, const Share& share,
                            PoolStorage<MAX_SUMS>& storage, BoundsFlags& flags, Accumulator& accumulator) {
    static_assert(Accumulator::SUMS <= MAX_SUMS, "the storage is too small");
    const u32* offsets = storage.offsets;
    bool continues = !share.is_idle && share.from.position > offsets[share.from.bag];
    auto hand_over = [&] {
#pragma unroll
        for (u32 c = 0; c < Accumulator::SUMS; ++c) {
            if (c < accumulator.sum_count()) {
                storage.continued_sums[c][thread_id()] = accumulator.sum[c];
            }
        }
    };
    auto store = [&](u32 bag) { store_bag(batch, accumulator, [&] { return offsets[bag + 1] - offsets[bag]; }); };
    auto end_of = [&](u32 bag) { return min(offsets[bag + 1], share.to.position); };
    auto finish = [&](u32 bag, u32& bag_end) {
        if (bag == share.to.bag) {
            return false;
        }
        accumulator.settle();
        if (continues) {
            hand_over();
        } else {
            store(bag);
        }
        continues = false;
        accumulator.next();
        bag_end = end_of(bag + 1);
        return true;
    };
    if (!share.is_idle && (share.from.bag < share.to.bag || share.from.position < share.to.position)) {
        add_lookups<IN_FLIGHT>(batch, wide_indices, rows, share, end_of(share.from.bag), flags, accumulator, finish);
    }
    accumulator.settle();
    if (continues) {
        hand_over();
    }
    sync_block();
    if (share.is_idle || continues || share.to.position <= offsets[share.to.bag]) {
        return;
    }
#pragma unroll 1
    for (u32 group = share.group + 1; group < storage.run.groups && storage.cuts[group].bag == share.to.bag; ++group) {
        u32 later = thread_id() + (group - share.group) * storage.run.lanes;
#pragma unroll
        for (u32 c = 0; c < Accumulator::SUMS; ++c) {
            if (c < accumulator.sum_count()) {
                accumulator.sum[c] += storage.continued_sums[c][later];
            }
        }
    }
    store(share.to.bag);
}
