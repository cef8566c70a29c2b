// The loop of a pooled lookup, whatever its rows hold.
//
// A lane streams through the lookups of a few consecutive bags with IN_FLIGHT rows being loaded at once, across the
// borders of bags, so that short bags keep memory as busy as long ones. A `Sum` holds the rows and the lane's sums:
//
//   load(i, row, first)   starts to load the row of lookup `first + i` into place `i`
//   skip(i)               makes place `i` add nothing
//   add(i)                adds place `i`. Past the last lookup it has an old row, and that sum is never stored
//   finish(length)        stores the sum of a bag with this many lookups, and starts the next
#pragma once
#include "bounds.cuh"

template <u32 IN_FLIGHT, class Sum>
DEVICE void stream_bags(const Batch& batch, bool wide_indices, u64 rows, u32 bag, u32 stop, Findings& findings, Sum& sum) {
    // An index below this needs no repair and only 32-bit arithmetic.
    u32 plain_rows = (u32)lesser(rows, 0xFFFFFFFFull);
    u32 at = findings.offset(batch, bag, 0, batch.lookups), start = at;
    u32 last = findings.offset(batch, stop, at, batch.lookups), end = findings.offset(batch, bag + 1, at, last);

    i64 indices[IN_FLIGHT] = {};
    auto load_indices = [&](u32 from) {
        const u8* list = kept_whole((const u8*)batch.indices + (u64)from * (wide_indices ? 8 : 4));
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i)
            if ((i32)i < (i32)(last - from)) indices[i] = load_index(list, wide_indices, i);
    };
    load_indices(at);

    for (;; at += IN_FLIGHT) {
        bool plain = true;
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) plain &= (u64)indices[i] < plain_rows;
        if (plain) {
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i)
                if (i < last - at) sum.load(i, (u32)indices[i], at);
        } else {
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) {
                i64 row = i < last - at ? row_of(indices[i], rows, findings.faulty) : -1;
                sum.skip(i);
                if (row >= 0) sum.load(i, row, at);
            }
        }
        load_indices(at + IN_FLIGHT);
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            while (end - at == i) {
                sum.finish(end - start);
                if (++bag == stop) return;
                start = end;
                end = findings.offset(batch, bag + 1, start, last);
            }
            sum.add(i);
        }
    }
}
