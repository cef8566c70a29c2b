// Dequantizing.
//
// A team of up to 32 lanes takes a piece of a group, with RUNS runs of four codes in flight per lane. The bandwidth of
// the writes is the limit.
#pragma once
#include "layout.cuh"

DEVICE u64 load_parameters(const Job& p, const u8* from) {
    u32 half = p.half_parameters();
    u64 parameters = 0;
    for (u32 at = 0; at < p.codec.parameter_bytes(); at += half) {
        parameters |= p.load_bytes(from + at, half, half) << 8 * at;
    }
    return parameters;
}

DEVICE void decode(const Job& p) {
    u32 shift = popc(p.team - 1);
    u32 step = 4 * p.team;
    u32 bits = p.codec.bits();
    if (p.codec.kind() == MSFP) {
        return;
    }
    for (u64 unit = grid_thread(THREADS) >> shift; unit < p.rows * p.groups * p.pieces;
         unit += grid_size(THREADS) >> shift) {
        u64 number = p.pieces == 1 ? unit : unit / p.pieces;
        Place place = p.place(number);
        u64 parameters = load_parameters(p, place.parameters);
        for (i64 first = (unit - number * p.pieces) * RUNS * step + 4 * p.rank(); first < place.count;
             first += p.pieces * RUNS * step) {
            u64 packed[RUNS];
#pragma unroll
            for (u32 r = 0; r < RUNS; ++r) {
                // Only after a bad border does a group have more values than codes.
                i64 column = first + r * step;
                i64 left = min(place.count, place.slots) - column;
                packed[r] = left > 0
                                ? p.load_bytes(place.codes + (u64)column / 4 * (bits / 2), bits / 2, p.run_bytes(left))
                                : 0;
            }
            float scale;
            float bias;
            p.codec.unpack(parameters, scale, bias);
#pragma unroll
            for (u32 r = 0; r < RUNS; ++r) {
                Floats<4> run;
#pragma unroll
                for (u32 i = 0; i < 4; ++i) {
                    run[i] = p.codec.decode(scale, bias, (u32)(packed[r] >> i * bits) & (~0u >> (32 - bits)));
                }
                i64 column = first + r * step;
                store_vector(place.values + column * size_of(p.type()), p.type(), ALIGNED,
                             (i32)clamp<i64>(place.count - column, 0, 4), run);
            }
        }
    }
}

// Writes how many values each padded FP8 record of the first row has.
DEVICE void count_values(const Job& p) {
    for (u64 k = grid_thread(THREADS); k < p.groups; k += grid_size(THREADS)) {
        i64 padding = (i32)(load_parameters(p, p.place(k).parameters) >> 32);
        if (padding > (i64)p.group) {
            p.sink.report(PADDING_FAULT, k, padding, p.group);
        }
        ((i32*)p.values)[k] = (i32)(p.group - clamp<i64>(padding, 0, p.group));
    }
}
