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
    u32 row_bytes = (u32)table.dim * size_of(p.table()), skipped = column * size_of(p.table());
    u64 table_start = table.start * size_of(p.table()), rows = table.rows;
    u64 output_step = (u64)batch.output_stride((u32)table.dim) * size_of(p.output_as());
    i32 count = (i32)table.dim - (i32)column;

    u32 at = findings.offset(batch, bag, 0, batch.lookups), start = at;
    u32 last = findings.offset(batch, stop, at, batch.lookups), end = findings.offset(batch, bag + 1, at, last);
    auto index_at = [&](u32 position) {
        return position < last ? load_index(batch.indices, chosen(WIDE_INDICES, batch.wide_indices), position) : -1;
    };
    i64 indices[IN_FLIGHT];
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) indices[i] = index_at(at + i);

    Floats<N> sum = {};
    for (;; at += IN_FLIGHT) {
        Raw<N> loaded[IN_FLIGHT];
        float weights[IN_FLIGHT];
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            i64 row = row_of(indices[i], rows, findings.faulty);
            loaded[i] = {}, weights[i] = 0;
            if (row < 0) continue;
            const u8* from = p.rows.row<ADDRESSED>(table_start + (u64)row * row_bytes, at + i) + skipped;
            loaded[i] = load_run<N>(from, p.table(), p.aligned(), p.aligned() ? N : count);
            if (p.weighted()) weights[i] = batch.weights[at + i];
        }
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) indices[i] = index_at(at + IN_FLIGHT + i);
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            while (at + i == end) {
                float scale = batch.pooling == POOL_MEAN ? quotient(1.0f, (float)greater(end - start, 1u)) : 1.0f;
#pragma unroll
                for (u32 q = 0; q < N; q += 4) {
                    Floats<4> quad = {{sum[q] * scale, sum[q + 1] * scale, sum[q + 2] * scale, sum[q + 3] * scale}};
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
    u64 per_slot = (u64)batch.ranks * p.stripes;
    for (u64 warp = grid_thread(THREADS) / WARP; warp < p.slots * per_slot; warp += grid_size(THREADS) / WARP) {
        u32 feature = p.slot_features[warp / per_slot];
        Split split = p.splits[feature];
        Table table = batch.features[feature].table;

        // A feature's warps are ordered by rank, bags and tile.
        u64 within = warp - split.first_slot * per_slot;
        u32 tile = 0, rank = 0;
        if (split.tiles > 1) tile = within % split.tiles, within /= split.tiles;
        if (batch.ranks > 1) rank = within / (p.stripes << split.lanes_log2), within %= p.stripes << split.lanes_log2;
        u32 group = (u32)within * (WARP >> split.lanes_log2) + (lane_id() >> split.lanes_log2);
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
