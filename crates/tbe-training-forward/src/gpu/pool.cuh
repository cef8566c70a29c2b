// Pooled lookups.
//
// A group of lanes just wide enough for a row takes a few consecutive bags, each lane one run of 4 or 8 columns; a
// row wider than 32 runs is cut into tiles that go to different warps. The group streams through its lookups with
// IN_FLIGHT rows being loaded at once, across the borders of bags, so that short bags keep memory as busy as long
// ones. Lanes never talk to each other. Memory bandwidth is the limit, or issue rate where hot rows stay in cache.
//
// Features of all widths share one launch. A feature has a slot per lane and tile, and a slot is one warp for each
// stripe of WARP * bags_per_group bags, so a table lookup takes a warp to its feature whatever the batch size is.
//
// WIDE_INDICES: indices have 64 bits. RUN_LENGTHS: the run lengths that occur, or-ed together.
#pragma once
#include "lookup.cuh"

// Pools bags [bag, stop) into `output`, for the N columns from `column`.
template <u32 IN_FLIGHT, u32 N>
DEVICE void pool_bags(const Forward& p, const Batch& batch, const Table& table, u32 column, u32 bag, u32 stop, u8* output,
                      Findings& findings) {
    u32 row_bytes = (u32)table.dim * size_of(p.table());
    auto address = p.rows.from<ADDRESSED>(table.start * size_of(p.table()), column * size_of(p.table()));
    // An index below this needs no repair and only 32-bit arithmetic.
    u32 plain_rows = (u32)lesser(table.rows, 0xFFFFFFFFull);
    u64 output_step = (u64)batch.output_stride((u32)table.dim) * size_of(p.output_as());
    i32 count = (i32)table.dim - (i32)column;

    u32 at = findings.offset(batch, bag, 0, batch.lookups), start = at;
    u32 last = findings.offset(batch, stop, at, batch.lookups), end = findings.offset(batch, bag + 1, at, last);

    // Past the last lookup these keep their old values, which are added to a sum that is never stored.
    i64 indices[IN_FLIGHT] = {};
    Raw<N> loaded[IN_FLIGHT] = {};
    float weights[IN_FLIGHT] = {};
    auto load_indices = [&](u32 from) {
        bool wide = chosen(WIDE_INDICES, batch.wide_indices);
        const u8* list = kept_whole((const u8*)batch.indices + (u64)from * (wide ? 8 : 4));
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i)
            if ((i32)i < (i32)(last - from)) indices[i] = load_index(list, wide, i);
    };
    auto load_row = [&](u32 i, u64 row) {
        loaded[i] = load_run<N>(address(row * row_bytes, at + i), p.table(), p.aligned(), p.aligned() ? N : count);
        if (p.weighted()) weights[i] = (batch.weights + at)[i];
    };
    load_indices(at);

    Floats<N> sum = {};
    for (;; at += IN_FLIGHT) {
        bool plain = true;
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) plain &= (u64)indices[i] < plain_rows;
        if (plain) {
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i)
                if (i < last - at) load_row(i, (u32)indices[i]);
        } else {
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) {
                i64 row = i < last - at ? row_of(indices[i], table.rows, findings.faulty) : -1;
                loaded[i] = {}, weights[i] = 0;
                if (row >= 0) load_row(i, row);
            }
        }
        load_indices(at + IN_FLIGHT);
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            while (end - at == i) {
                if (batch.pooling == POOL_MEAN) {
                    float scale = quotient(1.0f, (float)greater(end - start, 1u));
#pragma unroll
                    for (u32 c = 0; c < N; ++c) sum[c] *= scale;
                }
#pragma unroll
                for (u32 q = 0; q < N; q += 4) {
                    Floats<4> quad = {{sum[q], sum[q + 1], sum[q + 2], sum[q + 3]}};
                    store_run(output + q * size_of(p.output_as()), p.output_as(), p.aligned(), p.aligned() ? 4 : count - (i32)q, quad);
                }
                if (++bag == stop) return;
                sum = {}, output += output_step, start = end;
                end = findings.offset(batch, bag + 1, start, last);
            }
#pragma unroll
            for (u32 c = 0; c < N; ++c) {
                float value = loaded[i].get(p.table(), c);
                sum[c] = p.weighted() ? mul_add(value, weights[i], sum[c]) : sum[c] + value;
            }
        }
    }
}

template <u32 THREADS, u32 IN_FLIGHT> DEVICE void pool(const Forward& p, const Batch& batch, Findings& findings) {
    u32 per_slot = batch.ranks * p.stripes;
    for (u32 warp = (u32)grid_thread(THREADS) / WARP; warp < p.slots * per_slot; warp += (u32)grid_size(THREADS) / WARP) {
        u32 feature = p.slot_features[warp / per_slot];
        Split split = p.splits[feature];
        Table table = batch.features[feature].table;

        // A feature's warps are ordered by rank, bags and tile.
        u32 within = warp - split.first_slot * per_slot;
        u32 tile = 0, rank = 0;
        if (split.tiles > 1) tile = within % split.tiles, within /= split.tiles;
        if (batch.ranks > 1) rank = within / (p.stripes << split.lanes_log2), within %= p.stripes << split.lanes_log2;
        u32 group = within * (WARP >> split.lanes_log2) + (lane_id() >> split.lanes_log2);
        u32 column = ((tile << split.lanes_log2) + (lane_id() & ((1 << split.lanes_log2) - 1))) * split.run_length;

        Segment segment = batch.segment(feature * batch.ranks + rank);
        u32 sample = group * p.bags_per_group;
        if (sample >= segment.bags || column >= table.dim) continue;
        u32 bag = segment.first_bag + sample, stop = bag + lesser(p.bags_per_group, segment.bags - sample);
        u8* output = p.output + (segment.output + (u64)sample * batch.output_stride((u32)table.dim) + column) * size_of(p.output_as());
        if (RUN_LENGTHS == 8 || (RUN_LENGTHS & 8 && split.run_length == 8)) pool_bags<IN_FLIGHT, 8>(p, batch, table, column, bag, stop, output, findings);
        else pool_bags<IN_FLIGHT, 4>(p, batch, table, column, bag, stop, output, findings);
    }
}
