// Pooled lookups.
//
// A group of lanes just wide enough for a row takes a few consecutive bags, each lane one run of 4 or 8 columns; a
// row wider than 32 runs is cut into tiles that go to different warps. Lanes never talk to each other. Memory
// bandwidth is the limit, or issue rate where hot rows stay in cache.
//
// Features of all widths share one launch, with a slot for each lane and tile: see `spread.rs` in fbgemm-tbe-common.
//
// WIDE_INDICES: indices have 64 bits. RUN_LENGTHS: the run lengths that occur, or-ed together.
#pragma once
#include "lookup.cuh"

// A lane's sum of the N columns from `column`, for `stream_bags`.
template <u32 IN_FLIGHT, u32 N, class Address> struct RunSum {
    const Forward& p;
    Address address;
    u32 row_bytes;
    i32 count;
    u8* output;
    u64 output_step;
    Raw<N> loaded[IN_FLIGHT];
    float weights[IN_FLIGHT];
    Floats<N> sum;

    DEVICE void load(u32 i, u64 byte, u32 at, bool exists) {
        if (!exists && chosen(ADDRESSED, p.rows.addresses != nullptr)) {
            return;
        }
        loaded[i] = load_vector<N>(address(byte, at), p.table(), p.aligned(), p.aligned() ? N : count);
        if (p.weighted() && exists) {
            weights[i] = p.batch.weights[at];
        }
    }
    DEVICE void skip(u32 i) {
        loaded[i] = {};
        weights[i] = 0;
    }

    DEVICE void add(u32 i) {
#pragma unroll
        for (u32 c = 0; c < N; ++c) {
            float value = loaded[i].get(p.table(), c);
            sum[c] = p.weighted() ? fma(value, weights[i], sum[c]) : sum[c] + value;
        }
    }

    DEVICE void finish(u32 length) {
        if (p.batch.pooling == POOL_MEAN) {
            float scale = fast_div(1.0f, (float)max(length, 1u));
#pragma unroll
            for (u32 c = 0; c < N; ++c) {
                sum[c] *= scale;
            }
        }
#pragma unroll
        for (u32 q = 0; q < N; q += 4) {
            Floats<4> quad = {{sum[q], sum[q + 1], sum[q + 2], sum[q + 3]}};
            store_vector(output + q * size_of(p.output_as()), p.output_as(), p.aligned(),
                         p.aligned() ? 4 : count - (i32)q, quad);
        }
        sum = {};
        output += output_step;
    }
};

// Pools bags [bag, stop) into `output`, for the N columns from `column`.
template <u32 IN_FLIGHT, u32 N>
DEVICE void pool_bags(const Forward& p, const Batch& batch, const Table& table, u32 column, u32 bag, u32 stop,
                      u8* output, Findings& findings) {
    u32 size = size_of(p.table());
    u32 dim = (u32)table.dim;
    auto address = p.rows.from<ADDRESSED>(table.start * size, column * size);
    u64 output_step = (u64)batch.output_stride(dim) * size_of(p.output_as());
    RunSum<IN_FLIGHT, N, decltype(address)> sum = {p,  address, dim * size, (i32)(dim - column), output, output_step,
                                                   {}, {},      {}};
    stream_bags<IN_FLIGHT>(batch, chosen(WIDE_INDICES, batch.wide_indices), table.rows, bag, stop, Ways{}, findings,
                           sum);
}

template <u32 THREADS, u32 IN_FLIGHT> DEVICE void pool(const Forward& p, const Batch& batch, Findings& findings) {
    u32 per_slot = batch.ranks * p.spread.stripes;
    for (u32 warp = (u32)grid_thread(THREADS) / WARP; warp < p.spread.slots * per_slot;
         warp += (u32)grid_size(THREADS) / WARP) {
        u32 feature = p.slot_features[warp / per_slot];
        Split split = p.splits[feature];
        Table table = batch.features[feature].table;

        // A feature's warps are ordered by rank, bags and tile.
        u32 within = warp - split.first_slot * per_slot;
        u32 tile = 0;
        u32 rank = 0;
        if (split.tiles > 1) {
            tile = within % split.tiles;
            within /= split.tiles;
        }
        if (batch.ranks > 1) {
            rank = within / (p.spread.stripes << split.lanes_log2);
            within %= p.spread.stripes << split.lanes_log2;
        }
        u32 group = within * (WARP >> split.lanes_log2) + (lane_id() >> split.lanes_log2);
        u32 column = ((tile << split.lanes_log2) + (lane_id() & ((1 << split.lanes_log2) - 1))) * split.run_length;

        Segment segment = batch.segment(feature * batch.ranks + rank);
        u32 bags = p.spread.bags_per_group(segment, batch.lookups_of(segment));
        u32 sample = group * bags;
        if ((u64)group * bags >= segment.bags || column >= table.dim) {
            continue;
        }
        u32 bag = segment.first_bag + sample;
        u32 stop = bag + min(bags, segment.bags - sample);
        u8* output = p.output + (segment.output + (u64)sample * batch.output_stride((u32)table.dim) + column) *
                                    size_of(p.output_as());
        if (RUN_LENGTHS == 8 || (RUN_LENGTHS & 8 && split.run_length == 8)) {
            pool_bags<IN_FLIGHT, 8>(p, batch, table, column, bag, stop, output, findings);
        } else {
            pool_bags<IN_FLIGHT, 4>(p, batch, table, column, bag, stop, output, findings);
        }
    }
}
