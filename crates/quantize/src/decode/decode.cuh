// Dequantizing.
//
// A team of up to 32 lanes takes a chunk of a group, with VECTORS_PER_LANE vectors of four codes in flight per lane.
// Those of a narrow group would leave gaps in each store, so there a lane's vectors are of as many groups. The
// bandwidth of the writes is the limit.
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

// Stores the first `count` values of a vector of codes.
DEVICE void store_decoded(const QuantizeParams& p, u8* to, i32 count, u64 parameters, u64 packed) {
    u32 bits = p.codec.bits();
    float scale;
    float bias;
    p.codec.unpack(parameters, scale, bias);
    Floats<4> vector;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        vector[i] = p.codec.decode(scale, bias, (u32)(packed >> i * bits) & (~0u >> (32 - bits)));
    }
    store_vector(to, p.chosen_dtype(), ALIGNED, count, vector);
}

// For ALIGNED groups that have at most one vector for each lane of a team.
DEVICE void decode_narrow(const QuantizeParams& p) {
    u32 shift = popc(p.team - 1);
    u32 teams = THREADS >> shift;
    u32 code_bytes = p.codec.bits() / 2;
    u64 count = p.layout.rows * p.layout.groups;
    for (u64 first = (u64)block_id() * teams * VECTORS_PER_LANE + (thread_id() >> shift); first < count;
         first += (u64)block_count() * teams * VECTORS_PER_LANE) {
        u8* to[VECTORS_PER_LANE];
        u64 parameters[VECTORS_PER_LANE];
        u64 packed[VECTORS_PER_LANE];
#pragma unroll
        for (u32 v = 0; v < VECTORS_PER_LANE; ++v) {
            GroupSpan span = p.locate(min(first + v * teams, count - 1));
            bool exists = first + v * teams < count && (Count)(4 * p.rank()) < span.count;
            to[v] = exists ? span.values + 4 * p.rank() * size_of(p.chosen_dtype()) : nullptr;
            parameters[v] = load_parameters(p, span.parameters);
            packed[v] = exists ? p.load_bytes(span.codes + p.rank() * code_bytes, code_bytes, code_bytes) : 0;
        }
#pragma unroll
        for (u32 v = 0; v < VECTORS_PER_LANE; ++v) {
            store_decoded(p, to[v], to[v] ? 4 : 0, parameters[v], packed[v]);
        }
    }
}

DEVICE void decode(const QuantizeParams& p) {
    u32 shift = popc(p.team - 1);
    u32 step = 4 * p.team;
    u32 bits = p.codec.bits();
    if (p.codec.chosen_kind() == Kind::Msfp) {
        return;
    }
    if (ALIGNED && p.is_narrow) {
        decode_narrow(p);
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
#pragma unroll
            for (u32 v = 0; v < VECTORS_PER_LANE; ++v) {
                i64 column = first + v * step;
                store_decoded(p, span.values + column * size_of(p.chosen_dtype()),
                              (i32)clamp<i64>(span.count - column, 0, 4), parameters, packed[v]);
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
