// Unpooled lookups, as a flat gather that bag lengths cannot unbalance.
//
// Each lane finds the row of one lookup. The warp then copies those rows as one list of four-column runs, whose
// output is contiguous, with COPIES runs in flight per lane. Memory bandwidth is the limit.
#pragma once
#include "lookup.cuh"

constexpr u32 COPIES = 4;

template <u32 THREADS> DEVICE void gather(const Forward& p, const Batch& batch, Findings& findings) {
    u32 dim = batch.output_width;
    u32 runs = (dim + 3) / 4;
    for_each_lookup<THREADS, 1, false>(batch, [&](const Lookup& lookup) {
        findings.faulty |= lookup.bad;
        u64 own_row = 0;
        float own_weight = 0;
        if (lookup.row >= 0) {
            u64 element = batch.features[lookup.feature].table.start + (u64)lookup.row * dim;
            own_row = (u64)p.rows.row<ADDRESSED>(element * size_of(p.table()), lookup.position);
            if (p.weighted()) {
                own_weight = batch.weights[lookup.position];
            }
        }
        u32 first = lookup.position - lane_id();
        u32 total = min(WARP, batch.lookups - first) * runs;
        for (u32 done = 0; done < total; done += COPIES * WARP) {
            Raw<4> loaded[COPIES];
            float weights[COPIES];
            u32 places[COPIES];
            i32 counts[COPIES];
#pragma unroll
            for (u32 i = 0; i < COPIES; ++i) {
                u32 run = done + i * WARP + lane_id();
                u32 owner = min(run / runs, WARP - 1);
                u32 column = (run - owner * runs) * 4;
                u64 row = shuffle(own_row, owner);
                if (p.weighted())
                    weights[i] = as_float(shuffle(as_bits(own_weight), owner));
                places[i] = owner * dim + column;
                counts[i] = run < total ? (i32)(dim - column) : 0;
                loaded[i] = load_vector<4>((const u8*)row + column * size_of(p.table()), p.table(), p.aligned(),
                                           row ? counts[i] : 0);
            }
#pragma unroll
            for (u32 i = 0; i < COPIES; ++i) {
                Floats<4> values;
#pragma unroll
                for (u32 c = 0; c < 4; ++c)
                    values[c] = p.weighted() ? loaded[i].get(p.table(), c) * weights[i] : loaded[i].get(p.table(), c);
                store_vector(p.output + ((u64)first * dim + places[i]) * size_of(p.output_as()), p.output_as(),
                             p.aligned(), counts[i], values);
            }
        }
    });
}
