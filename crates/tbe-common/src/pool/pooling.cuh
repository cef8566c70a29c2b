// The main loop of a pooled lookup, whatever its rows hold.
//
// A lane goes through the lookups of a few consecutive bags with IN_FLIGHT row loads outstanding, across the ends of
// bags, so that short bags keep memory as busy as long ones. An `Accumulator` has a stage for each such load, and the
// lane's sums:
//
// - `row_bytes` is the stride from one row of the table to the next.
// - `load(stage, byte_offset, position, exists)` starts to load the row at that offset of the table. If the lookup at
//   `position` does not exist, that is an earlier row, which costs less to load again than to leave out.
// - `clear(stage)` makes the stage add nothing.
// - `add(stage)` adds it. What is added past the last lookup is never stored.
// - `finish(length)` stores the sum of a bag with this many lookups, and starts the next.
#pragma once
#include "bounds.cuh"

// A group that has about this many lookups spends little of its time on starting and finishing.
constexpr u32 LOOKUPS_PER_GROUP = 64;

struct BagPartition {
    FIELDS(BagPartition);

    // The bags that each group of this segment takes. The grid has groups for `min_bags`, and spare ones return.
    DEVICE u32 bags_per_group(const Segment& segment, u32 lookups) const {
        u32 bags = min_bags;
        while (bags < max_bags && (u64)lookups * bags < (u64)LOOKUPS_PER_GROUP * segment.bags) {
            bags *= 2;
        }
        return bags;
    }
};

// Groups of lanes that share their bags: each takes every `groups`th lookup, and `finish` must add their sums up.
struct BagSharing {
    u32 groups = 1;
    u32 rank = 0;
};

// Pools the bags from `bag` up to `end_bag` of a table with this many rows.
template <u32 IN_FLIGHT, class Accumulator>
DEVICE void accumulate_bags(const BatchParams& batch, bool wide_indices, u64 rows, u32 bag, u32 end_bag,
                            BagSharing sharing, BoundsFlags& flags, Accumulator& accumulator) {
    // An index below this needs no repair and only 32-bit arithmetic.
    u32 fast_rows = (u32)min(rows, 0x80000000ull);
    u32 position = flags.checked_offset(batch, bag, 0, batch.lookups);
    u32 bag_start = position;
    u32 end = flags.checked_offset(batch, end_bag, position, batch.lookups);
    u32 bag_end = flags.checked_offset(batch, bag + 1, position, end);

    // The halves of each stage's index.
    u32 low[IN_FLIGHT] = {};
    u32 high[IN_FLIGHT] = {};
    auto exists = [&](u32 from, u32 stage) { return (i32)(stage * sharing.groups) < (i32)(end - sharing.rank - from); };
    auto load_indices = [&](u32 from) {
        const u8* list =
            pin_in_registers((const u8*)batch.indices + (u64)(from + sharing.rank) * (wide_indices ? 8 : 4));
#pragma unroll
        for (u32 stage = 0; stage < IN_FLIGHT; ++stage) {
            if (!exists(from, stage)) {
                continue;
            }
            u64 index = load_key(list, wide_indices, stage * sharing.groups);
            low[stage] = (u32)index;
            high[stage] = (u32)(index >> 32);
        }
    };
    load_indices(position);

    for (;;) {
        u32 max_low = 0;
        u32 any_high = 0;
        u32 own_position = position + sharing.rank;
#pragma unroll
        for (u32 stage = 0; stage < IN_FLIGHT; ++stage) {
            max_low = max(max_low, low[stage]);
            any_high |= high[stage];
        }
        if (max_low < fast_rows && !any_high) {
#pragma unroll
            for (u32 stage = 0; stage < IN_FLIGHT; ++stage) {
                accumulator.load(stage, mul_wide(low[stage], accumulator.row_bytes),
                                 own_position + stage * sharing.groups, exists(position, stage));
            }
        } else {
#pragma unroll
            for (u32 stage = 0; stage < IN_FLIGHT; ++stage) {
                i64 index = wide_indices ? (i64)((u64)high[stage] << 32 | low[stage]) : (i32)low[stage];
                i64 row = exists(position, stage) ? row_of(index, rows, flags.out_of_bounds) : -1;
                accumulator.clear(stage);
                if (row >= 0) {
                    accumulator.load(stage, (u64)row * accumulator.row_bytes, own_position + stage * sharing.groups,
                                     true);
                }
            }
        }
        load_indices(position + IN_FLIGHT * sharing.groups);
#pragma unroll
        for (u32 stage = 0; stage < IN_FLIGHT; ++stage) {
            bool added = false;
            // Finishes each bag that ends among the sharing groups' lookups of this stage.
            while (bag_end - position < sharing.groups) {
                if (!added && sharing.rank < bag_end - position) {
                    accumulator.add(stage);
                    added = true;
                }
                accumulator.finish(bag_end - bag_start);
                if (++bag == end_bag) {
                    return;
                }
                bag_start = bag_end;
                bag_end = flags.checked_offset(batch, bag + 1, bag_start, end);
            }
            if (!added) {
                accumulator.add(stage);
            }
            position += sharing.groups;
        }
    }
}
