// Unpooled lookups, as a flat gather that bag lengths cannot unbalance.
//
// Each lane finds the row of one lookup. The warp then copies those rows as one list of four-column vectors, so its
// stores are coalesced, with IN_FLIGHT loads outstanding per lane. Memory bandwidth is the limit.
#pragma once
#include "lookup.cuh"

template <u32 THREADS, u32 IN_FLIGHT>
DEVICE void gather(const ForwardParams& p, const BatchParams& batch, BoundsFlags& flags) {
    u32 dim = batch.output_width;
    u32 vectors_per_row = (dim + 3) / 4;
    for_each_lookup<THREADS, 1, false>(batch, [&](const Lookup& lookup) {
        flags.out_of_bounds |= lookup.out_of_bounds;
        u64 own_row = 0;
        float own_weight = 0;
        if (lookup.row >= 0) {
            const TableLayout& table = batch.features[lookup.feature].table;
            u64 start =
                bytes_of_rows(p.table_type(), table.first_row + lookup.row, table.start + (u64)lookup.row * dim);
            own_row = (u64)p.rows.row<ADDRESSED>(start, lookup.position);
            if (p.weighted()) {
                own_weight = batch.weights[lookup.position];
            }
        }
        u32 first = lookup.position - lane_id();
        u32 vectors = min(WARP, batch.lookups - first) * vectors_per_row;
        for (u32 done = 0; done < vectors; done += IN_FLIGHT * WARP) {
            Raw<4> loaded[IN_FLIGHT];
            Affine affines[IN_FLIGHT];
            float weights[IN_FLIGHT];
            u32 output_offsets[IN_FLIGHT];
            i32 counts[IN_FLIGHT];
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) {
                u32 vector = done + i * WARP + lane_id();
                u32 owner = min(vector / vectors_per_row, WARP - 1);
                u32 column = (vector - owner * vectors_per_row) * 4;
                u64 row = shuffle(own_row, owner);
                if (p.weighted()) {
                    weights[i] = as_float(shuffle(as_bits(own_weight), owner));
                }
                output_offsets[i] = owner * dim + column;
                counts[i] = vector < vectors ? (i32)(dim - column) : 0;
                const u8* from = (const u8*)row + column * element_size(p.table_type());
                loaded[i] = load_elements<4>(from, p.table_type(), p.aligned(), row ? counts[i] : 0);
                affines[i] = Affine::load((const u8*)row + dim, p.table_type(), p.aligned(), row != 0);
            }
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) {
                Floats<4> values;
#pragma unroll
                for (u32 c = 0; c < 4; ++c) {
                    float value = value_of(loaded[i], p.table_type(), affines[i], c);
                    values[c] = p.weighted() ? value * weights[i] : value;
                }
                u8* to = p.output + ((u64)first * dim + output_offsets[i]) * size_of(p.output_type());
                store_vector(to, p.output_type(), p.aligned(), counts[i], values);
            }
        }
    });
}
