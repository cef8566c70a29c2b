// The loop of a pooled lookup, whatever its rows hold.
//
// A lane streams through the lookups of a few consecutive bags with IN_FLIGHT rows being loaded at once, across the
// borders of bags, so that short bags keep memory as busy as long ones. A `Sum` holds the rows and the lane's sums:
//
//   row_bytes                   the step from one row of the table to the next
//   load(i, byte, at, exists)   starts to load the row at this byte of the table into place `i`. If lookup `at` does
//   not
//                               exist, that is an old row, which costs less to load again than to leave out
//   skip(i)                     makes place `i` add nothing
//   add(i)                      adds place `i`. What is added past the last lookup is never stored
//   finish(length)              stores the sum of a bag with this many lookups, and starts the next
#pragma once
#include "bounds.cuh"

// A group that has about this many lookups spends little of its time on starting and finishing.
constexpr u32 LOOKUPS_PER_GROUP = 64;

// `spread.rs` is the host's side.
struct Spread {
    u32 slots;
    u32 stripes;
    u32 fewest_bags;
    u32 most_bags;

    // The bags that each group of this segment takes. The grid has groups for the fewest, and spare ones return.
    DEVICE u32 bags_per_group(const Segment& segment, u32 lookups) const {
        u32 bags = fewest_bags;
        while (bags < most_bags && (u64)lookups * bags < (u64)LOOKUPS_PER_GROUP * segment.bags) {
            bags *= 2;
        }
        return bags;
    }
};

// Groups that share their bags: each takes every `count`th lookup, and `finish` must add their sums up.
struct Ways {
    u32 count = 1;
    u32 own = 0;
};

template <u32 IN_FLIGHT, class Sum>
DEVICE void stream_bags(const Batch& batch, bool wide_indices, u64 rows, u32 bag, u32 stop, Ways ways,
                        Findings& findings, Sum& sum) {
    // An index below this needs no repair and only 32-bit arithmetic.
    u32 plain_rows = (u32)min(rows, 0x80000000ull);
    u32 at = findings.offset(batch, bag, 0, batch.lookups);
    u32 start = at;
    u32 last = findings.offset(batch, stop, at, batch.lookups);
    u32 end = findings.offset(batch, bag + 1, at, last);

    u32 low[IN_FLIGHT] = {};
    u32 high[IN_FLIGHT] = {};
    auto exists = [&](u32 from, u32 i) { return (i32)(i * ways.count) < (i32)(last - ways.own - from); };
    auto load_indices = [&](u32 from) {
        const u8* list = kept_whole((const u8*)batch.indices + (u64)(from + ways.own) * (wide_indices ? 8 : 4));
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            if (!exists(from, i))
                continue;
            u64 index = load_key(list, wide_indices, i * ways.count);
            low[i] = (u32)index;
            high[i] = (u32)(index >> 32);
        }
    };
    load_indices(at);

    for (;;) {
        u32 largest = 0;
        u32 upper = 0;
        u32 own = at + ways.own;
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            largest = max(largest, low[i]);
            upper |= high[i];
        }
        if (largest < plain_rows && !upper) {
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) {
                sum.load(i, mul_wide(low[i], sum.row_bytes), own + i * ways.count, exists(at, i));
            }
        } else {
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) {
                i64 index = wide_indices ? (i64)((u64)high[i] << 32 | low[i]) : (i32)low[i];
                i64 row = exists(at, i) ? row_of(index, rows, findings.faulty) : -1;
                sum.skip(i);
                if (row >= 0) {
                    sum.load(i, (u64)row * sum.row_bytes, own + i * ways.count, true);
                }
            }
        }
        load_indices(at + IN_FLIGHT * ways.count);
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i, at += ways.count) {
            bool added = false;
            while (end - at < ways.count) {
                if (!added && ways.own < end - at) {
                    sum.add(i);
                    added = true;
                }
                sum.finish(end - start);
                if (++bag == stop) {
                    return;
                }
                start = end;
                end = findings.offset(batch, bag + 1, start, last);
            }
            if (!added) {
                sum.add(i);
            }
        }
    }
}
