// Pooled lookups.
//
// A lane sums one vector of 4, 8 or 16 columns, over its group's share of a run of bags: see `partition.cuh` in
// fbgemm-tbe-common. Features of all dims share one launch. Memory bandwidth is the limit, or issue rate where hot rows
// stay in cache.
#pragma once
#include "lookup.cuh"

constexpr u32 MAX_WIDTH = VECTOR_WIDTHS & 16 ? 16 : VECTOR_WIDTHS & 8 ? 8 : 4;

// A lane's sums of one vector of N columns, for `accumulate_bags`.
template <u32 IN_FLIGHT, u32 N, class Addresser> struct VectorAccumulator {
    static constexpr u32 SUMS = N;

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

    DEVICE u32 sum_count() const { return N; }
    DEVICE void settle() {}

    DEVICE void store() const {
#pragma unroll
        for (u32 c = 0; c < N; c += 4) {
            Floats<4> values = {{sum[c], sum[c + 1], sum[c + 2], sum[c + 3]}};
            store_vector(output + c * size_of(p.output_type()), p.output_type(), p.aligned(),
                         p.aligned() ? 4 : columns_left - (i32)c, values);
        }
    }

    DEVICE void next() {
        sum = {};
        output += output_stride;
    }
};

// Pools a share, in vectors of N columns.
template <u32 IN_FLIGHT, u32 N>
DEVICE void pool_share(const ForwardParams& p, const BatchParams& batch, const Share& share,
                       PoolStorage<MAX_WIDTH>& storage, BoundsFlags& flags) {
    TableLayout table = batch.features[share.feature].table;
    u32 type = p.table_type();
    u32 dim = (u32)table.dim;
    u32 column = share.vector * N;
    u64 table_start = bytes_of_rows(type, table.first_row, table.start);
    auto address = p.rows.row_addresser<ADDRESSED>(table_start, column * element_size(type));
    u32 stride = batch.output_stride(dim);
    u64 element = share.output + mul_wide(share.sample, stride) + column;

    VectorAccumulator<IN_FLIGHT, N, decltype(address)> accumulator = {p, address};
    accumulator.output_stride = (u64)stride * size_of(p.output_type());
    accumulator.row_bytes = bytes_of_rows(type, 1u, dim);
    accumulator.columns_left = (i32)(dim - column);
    accumulator.output = p.output + element * size_of(p.output_type());
    bool wide_indices = chosen(WIDE_INDICES, batch.wide_indices);
    if constexpr (EVEN) {
        accumulate_whole_bags<IN_FLIGHT>(batch, wide_indices, table.rows, share, flags, accumulator);
    } else {
        accumulate_bags<IN_FLIGHT>(batch, wide_indices, table.rows, share, storage, flags, accumulator);
    }
}

template <u32 THREADS, u32 IN_FLIGHT>
DEVICE void pool(const ForwardParams& p, const BatchParams& batch, PoolStorage<MAX_WIDTH>& storage,
                 BoundsFlags& flags) {
    auto shape_of = [&](u32 feature) {
        const RowTiling& tiling = p.tilings[feature];
        return RowShape{tiling.vectors, VECTOR_WIDTHS == 4 ? tiling.parts * tiling.vector_width / 4 : tiling.parts};
    };
    auto visit = [&](const Share& share) {
        u32 width = p.tilings[share.feature].vector_width;
        if (VECTOR_WIDTHS == 16 || (VECTOR_WIDTHS & 16 && width == 16)) {
            pool_share<IN_FLIGHT, MAX_WIDTH>(p, batch, share, storage, flags);
        } else if (!(VECTOR_WIDTHS & 4) || (VECTOR_WIDTHS & 8 && width == 8)) {
            pool_share<IN_FLIGHT, (MAX_WIDTH < 8 ? 4 : 8)>(p, batch, share, storage, flags);
        } else {
            pool_share<IN_FLIGHT, 4>(p, batch, share, storage, flags);
        }
    };
    if constexpr (EVEN) {
        for_each_even_share<THREADS>(batch, p.partition, flags, visit);
    } else {
        for_each_share<THREADS>(batch, p.partition, storage, flags, shape_of, visit);
    }
}
