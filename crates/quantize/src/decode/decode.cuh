// Dequantizing.
//
// A team of up to 32 lanes takes a chunk of a group, with VECTORS_PER_LANE vectors of four codes in flight per lane.
// The bandwidth of the writes is the limit.
#pragma once
#include "layout.cuh"

DEVICE u64 load_parameters(const QuantizeParams& p, const u8* from) {
    u32 half = p.half_parameters();
    u64 parameters = 0;
    for (u32 at = 0; at < p.codec.parameter_bytes(); at += half) {
        parameters |= p.load_bytes(from + at, half, half) << 8 * at;
    }
    return parameters;
}

DEVICE void decode(const QuantizeParams& p) {
    u32 shift = popc(p.team - 1);
    u32 step = 4 * p.team;
    u32 bits = p.codec.bits();
    if (p.codec.chosen_kind() == Kind::Msfp) {
        return;
    }
    for (u64 item = grid_thread(THREADS) >> shift; item < p.layout.rows * p.layout.groups * p.chunks;
         item += grid_size(THREADS) >> shift) {
        u64 number = p.chunks == 1 ? item : item / p.chunks;
        GroupSpan span = p.locate(number);
        u64 parameters = load_parameters(p, span.parameters);
        for (i64 first = (item - number * p.chunks) * VECTORS_PER_LANE * step + 4 * p.rank(); first < span.count;
             first += p.chunks * VECTORS_PER_LANE * step) {
            u64 packed[VECTORS_PER_LANE];
#pragma unroll
            for (u32 v = 0; v < VECTORS_PER_LANE; ++v) {
                // Only after a bad offset does a group have more values than codes.
                i64 column = first + v * step;
                i64 left = min(span.count, span.slots) - column;
                packed[v] = left > 0 ? p.load_bytes(span.codes + (u64)column / 4 * (bits / 2), bits / 2,
                                                    p.vector_code_bytes(left))
                                     : 0;
            }
            float scale;
            float bias;
            p.codec.unpack(parameters, scale, bias);
#pragma unroll
            for (u32 v = 0; v < VECTORS_PER_LANE; ++v) {
                Floats<4> vector;
#pragma unroll
                for (u32 i = 0; i < 4; ++i) {
                    vector[i] = p.codec.decode(scale, bias, (u32)(packed[v] >> i * bits) & (~0u >> (32 - bits)));
                }
                i64 column = first + v * step;
                store_vector(span.values + column * size_of(p.chosen_dtype()), p.chosen_dtype(), ALIGNED,
                             (i32)clamp<i64>(span.count - column, 0, 4), vector);
            }
        }
    }
}

// Writes how many values each padded FP8 record of the first row has.
DEVICE void count_values(const QuantizeParams& p) {
    for (u64 k = grid_thread(THREADS); k < p.layout.groups; k += grid_size(THREADS)) {
        i64 padding = (i32)(load_parameters(p, p.locate(k).parameters) >> 32);
        if (padding > (i64)p.layout.group_size) {
            p.sink.report(PADDING_FAULT, k, padding, p.layout.group_size);
        }
        ((i32*)p.values)[k] = (i32)(p.layout.group_size - clamp<i64>(padding, 0, p.layout.group_size));
    }
}
