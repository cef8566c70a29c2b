// Pooled lookups.
//
// A group of lanes just wide enough for a row takes a few consecutive bags, each lane one vector of 4, 8 or 16 columns;
// a row of more than 32 vectors is cut into tiles that go to different warps. Lanes never talk to each other. Memory
// bandwidth is the limit, or issue rate where hot rows stay in cache.
//
//   a row of 16 F32   | 0 1 2 3 | 4 5 6 7 | 8 9 10 11 | 12 13 14 15 |
//   bags 0 and 1        lane 0    lane 1    lane 2      lane 3
//   bags 2 and 3        lane 4    lane 5    lane 6      lane 7
//
// Features of all dims share one launch, with a slot for each lane and tile: see `partition.rs` in fbgemm-tbe-common.
#pragma once
#include "lookup.cuh"

// A lane's sums of one vector of N columns, for `accumulate_bags`.
template <u32 IN_FLIGHT, u32 N, class Addresser> struct VectorAccumulator {
    const ForwardParams& p;
    Addresser address;
    u32 row_bytes;
    i32 columns_left;  // of the row, from the vector's first on
    u8* output;
    u64 output_stride;
    Raw<N> loaded[IN_FLIGHT];
    float weights[IN_FLIGHT];
    Affine affines[IN_FLIGHT];
    Floats<N> sum;

    DEVICE u32 type() const { return N == 16 ? F8E4M3 : p.table_type(); }

    DEVICE void load(u32 stage, u64 byte_offset, u32 position, bool exists) {
        if (!exists && chosen(ADDRESSED, p.rows.addresses != nullptr)) {
            return;
        }
        const u8* from = address(byte_offset, position);
        loaded[stage] = load_elements<N>(from, type(), p.aligned(), p.aligned() ? N : columns_left);
        affines[stage] = Affine::load(from + columns_left, type(), p.aligned(), true);
        if (p.weighted() && exists) {
            weights[stage] = p.batch.weights[position];
        }
    }

    DEVICE void clear(u32 stage) {
        loaded[stage] = {};
        weights[stage] = 0;
        affines[stage] = {};
    }

    DEVICE void add(u32 stage) {
#pragma unroll
        for (u32 c = 0; c < N; ++c) {
            float value = value_of(loaded[stage], type(), affines[stage], c);
            sum[c] = p.weighted() ? fma(value, weights[stage], sum[c]) : sum[c] + value;
        }
    }

    DEVICE void finish(u32 length) {
        if (p.batch.pooling == Pooling::Mean) {
            float scale = fast_div(1.0f, (float)max(length, 1u));
#pragma unroll
            for (u32 c = 0; c < N; ++c) {
                sum[c] *= scale;
            }
        }
#pragma unroll
        for (u32 c = 0; c < N; c += 4) {
            Floats<4> values = {{sum[c], sum[c + 1], sum[c + 2], sum[c + 3]}};
            store_vector(output + c * size_of(p.output_type()), p.output_type(), p.aligned(),
                         p.aligned() ? 4 : columns_left - (i32)c, values);
        }
        sum = {};
        output += output_stride;
    }
};

// Pools bags [bag, end_bag) into `output`, for the N columns from `column`.
template <u32 IN_FLIGHT, u32 N>
DEVICE void pool_bags(const ForwardParams& p, const BatchParams& batch, const TableLayout& table, u32 column, u32 bag,
                      u32 end_bag, u8* output, BoundsFlags& flags) {
    u32 type = p.table_type();
    u32 dim = (u32)table.dim;
    u64 table_start = bytes_of_rows(type, table.first_row, table.start);
    auto address = p.rows.row_addresser<ADDRESSED>(table_start, column * element_size(type));
    VectorAccumulator<IN_FLIGHT, N, decltype(address)> accumulator = {p, address};
    accumulator.output_stride = (u64)batch.output_stride(dim) * size_of(p.output_type());
    accumulator.row_bytes = bytes_of_rows(type, 1u, dim);
    accumulator.columns_left = (i32)(dim - column);
    accumulator.output = output;
    bool wide_indices = chosen(WIDE_INDICES, batch.wide_indices);
    accumulate_bags<IN_FLIGHT>(batch, wide_indices, table.rows, bag, end_bag, BagSharing{}, flags, accumulator);
}

template <u32 THREADS, u32 IN_FLIGHT>
DEVICE void pool(const ForwardParams& p, const BatchParams& batch, BoundsFlags& flags) {
    u32 warps_per_slot = batch.ranks * p.partition.stripes;
    for (u32 warp = (u32)grid_thread(THREADS) / WARP; warp < p.partition.slots * warps_per_slot;
         warp += (u32)grid_size(THREADS) / WARP) {
        u32 feature = p.slot_features[warp / warps_per_slot];
        RowTiling tiling = p.tilings[feature];
        TableLayout table = batch.features[feature].table;

        // A feature's warps are ordered by rank, bags and tile.
        u32 local_warp = warp - tiling.first_slot * warps_per_slot;
        u32 tile = 0;
        u32 rank = 0;
        if (tiling.tiles > 1) {
            tile = local_warp % tiling.tiles;
            local_warp /= tiling.tiles;
        }
        if (batch.ranks > 1) {
            rank = local_warp / (p.partition.stripes << tiling.lanes_log2);
            local_warp %= p.partition.stripes << tiling.lanes_log2;
        }
        u32 group = local_warp * (WARP >> tiling.lanes_log2) + (lane_id() >> tiling.lanes_log2);
        u32 vector = (tile << tiling.lanes_log2) + (lane_id() & ((1 << tiling.lanes_log2) - 1));
        u32 column = vector * tiling.vector_width;

        Segment segment = batch.segment(feature * batch.ranks + rank);
        u32 bags = p.partition.bags_per_group(segment, batch.lookups_of(segment));
        u32 sample = group * bags;
        if ((u64)group * bags >= segment.bags || column >= table.dim) {
            continue;
        }
        u32 bag = segment.first_bag + sample;
        u32 end_bag = bag + min(bags, segment.bags - sample);
        u64 element = segment.output + (u64)sample * batch.output_stride((u32)table.dim) + column;
        u8* output = p.output + element * size_of(p.output_type());
        if (VECTOR_WIDTHS == 16 || (VECTOR_WIDTHS & 16 && tiling.vector_width == 16)) {
            pool_bags<IN_FLIGHT, 16>(p, batch, table, column, bag, end_bag, output, flags);
        } else if (!(VECTOR_WIDTHS & 4) || (VECTOR_WIDTHS & 8 && tiling.vector_width == 8)) {
            pool_bags<IN_FLIGHT, 8>(p, batch, table, column, bag, end_bag, output, flags);
        } else {
            pool_bags<IN_FLIGHT, 4>(p, batch, table, column, bag, end_bag, output, flags);
        }
    }
}
