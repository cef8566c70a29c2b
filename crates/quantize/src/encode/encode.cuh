// Quantizing.
//
// A team of up to 32 lanes, or else the whole block, takes a group. Each lane holds VECTORS_PER_LANE vectors of four
// values in registers while the team reduces their min and max, so a group of up to 4096 is read once; the rest of a
// larger one is read again from the cache. Memory bandwidth is the limit.
#pragma once
#include "layout.cuh"

// The min and max of one lane's values, compared as integers so that NaN is not lost.
struct MinMax {
    i32 min_signed = 0x7FFFFFFF;
    i32 max_signed = -0x7FFFFFFF - 1;
    u32 max_unsigned = 0;

    DEVICE void include(const Floats<4>& vector, Count count) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            u32 bits = as_bits(vector[i]);
            if ((ALIGNED ? 0 : (Count)i) < count) {
                min_signed = min(min_signed, (i32)bits);
                max_signed = max(max_signed, (i32)bits);
                max_unsigned = max(max_unsigned, bits);
            }
        }
    }
};

// The lowest and the highest value, as `ordered` has them.
struct Range {
    i32 low;
    i32 high;

    DEVICE Range(MinMax lane)
        : low(lane.max_unsigned >> 31 ? ordered(lane.max_unsigned) : lane.min_signed),
          high(lane.max_signed >= 0 || !lane.max_unsigned ? lane.max_signed : ordered(lane.min_signed)) {}

    DEVICE void include(i32 other_low, i32 other_high) {
        low = min(low, other_low);
        high = max(high, other_high);
    }

    // Gives each lane the range of its team. The whole block calls this.
    DEVICE void all_reduce(u32 team, i32 (&warp_ranges)[THREADS / 32][2]) {
#pragma unroll
        for (u32 distance = 1; distance < 32; distance *= 2) {
            if (distance >= team) {
                break;
            }
            include((i32)shfl_xor(ALL_LANES, low, distance), (i32)shfl_xor(ALL_LANES, high, distance));
        }
        if (team < THREADS) {
            return;
        }
        if (thread_id() % 32 == 0) {
            warp_ranges[thread_id() / 32][0] = low;
            warp_ranges[thread_id() / 32][1] = high;
        }
        sync_block();
        for (u32 w = 0; w < THREADS / 32; ++w) {
            include(warp_ranges[w][0], warp_ranges[w][1]);
        }
        sync_block();
    }
};

template <bool FULL> DEVICE Raw<4> load_values(const QuantizeParams& p, const GroupSpan& span, Count column) {
    return load_vector<4>(span.values + (i64)column * size_of(p.chosen_dtype()), p.chosen_dtype(), ALIGNED,
                          FULL ? 4 : (i32)clamp<Count>(span.count - column, 0, 4));
}

DEVICE Floats<4> to_f32(const QuantizeParams& p, const Raw<4>& raw) {
    return {{raw.get(p.chosen_dtype(), 0), raw.get(p.chosen_dtype(), 1), raw.get(p.chosen_dtype(), 2),
             raw.get(p.chosen_dtype(), 3)}};
}

template <bool FULL>
DEVICE void store_codes(const QuantizeParams& p, const GroupSpan& span, const Scaling& scaling, Count column,
                        const Floats<4>& vector) {
    if (!FULL && column >= span.slots) {
        return;
    }
    Floats<4> rounded;
    // Packed by adding: an add can issue on either of the SM's pipes, and a logical OR only on the half-rate ALU.
    u64 packed = 0;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        u32 code = p.codec.encode(scaling, vector[i], (u32)column + i);
        rounded[i] = as_float(code);
        if (p.codec.chosen_kind() != Kind::Msfp && (ALIGNED || column + (Count)i < span.count)) {
            packed += (u64)code << i * p.codec.bits();
        }
    }
    u8* to = span.codes + (u64)column / 4 * (p.codec.bits() / 2);
    if (p.codec.chosen_kind() == Kind::Msfp) {
        store_vector(to, F32, ALIGNED, (i32)min<Count>(span.slots - column, 4), rounded);
    } else {
        p.store_bytes(to, p.codec.bits() / 2, p.vector_code_bytes(span.slots - column),
                      scaling.is_nan || (!FULL && column >= span.count) ? 0 : packed);
    }
}

DEVICE void store_parameters(const QuantizeParams& p, const GroupSpan& span, u64 parameters) {
    if (p.codec.chosen_kind() == Kind::ScaledFp8 && p.codec.records_padding) {
        u64 rest = p.layout.width - span.k * p.layout.group_size;
        u64 ahead = p.layout.rows == 1 ? p.layout.groups - 1 - span.k : rest / p.layout.group_size;
        parameters |= (rest <= p.layout.group_size ? p.layout.group_size - rest : -min(ahead, 0x7FFFFFFFull)) << 32;
    }
    u32 half = p.half_parameters();
    for (u32 at = 0; at < p.codec.parameter_bytes(); at += half) {
        p.store_bytes(span.parameters + at, half, half, parameters >> 8 * at);
    }
}

// FULL: the group exists, and fills its team's vectors exactly, so no column needs a bounds check.
template <bool FULL>
DEVICE void encode_group(const QuantizeParams& p, u64 number, bool exists, i32 (&warp_ranges)[THREADS / 32][2]) {
    Count step = 4 * p.team;
    Count first_column = 4 * p.rank();
    Count spill_column = first_column + (Count)VECTORS_PER_LANE * step;
    GroupSpan span = p.locate(number);
    if (!exists) {
        span.slots = 0;
        span.count = 0;
    }

    Raw<4> loaded[VECTORS_PER_LANE];
#pragma unroll
    for (u32 v = 0; v < VECTORS_PER_LANE; ++v) {
        loaded[v] = load_values<FULL>(p, span, first_column + (Count)v * step);
    }
    Scaling scaling = {};
    if (!p.codec.is_elementwise()) {
        MinMax min_max;
#pragma unroll
        for (u32 v = 0; v < VECTORS_PER_LANE; ++v) {
            min_max.include(to_f32(p, loaded[v]), FULL ? 4 : span.count - (first_column + (Count)v * step));
        }
#pragma unroll 1
        for (Count column = spill_column; !FULL && column < span.count; column += step) {
            min_max.include(to_f32(p, load_values<false>(p, span, column)), span.count - column);
        }
        Range range(min_max);
        range.all_reduce(p.team, warp_ranges);
        bool has_values = FULL || span.count;
        float low = has_values ? as_float(ordered(range.low)) : 0;
        float high = has_values ? as_float(ordered(range.high)) : 0;
        if (!ALIGNED && p.ranges && is_finite(low) && is_finite(high)) {
            Floats<4> given = load_floats<4>((const u8*)p.ranges + span.row * 2 * size_of(p.chosen_dtype()),
                                             p.chosen_dtype(), false, 2);
            low = given[0];
            high = given[1];
        }
        scaling = p.codec.scaling(low, high, number);
        if (exists && first_column == 0) {
            store_parameters(p, span, scaling.parameters);
        }
        if (exists && scaling.overflows) {
            p.sink.report(OVERFLOW_FAULT, span.row, as_bits(low), as_bits(high));
        }
    }
#pragma unroll
    for (u32 v = 0; v < VECTORS_PER_LANE; ++v) {
        store_codes<FULL>(p, span, scaling, first_column + (Count)v * step, to_f32(p, loaded[v]));
    }
#pragma unroll 1
    for (Count column = spill_column; !FULL && column < span.slots; column += step) {
        store_codes<false>(p, span, scaling, column, to_f32(p, load_values<false>(p, span, column)));
    }
}

DEVICE void encode(const QuantizeParams& p, i32 (&warp_ranges)[THREADS / 32][2]) {
    u32 shift = popc(p.team - 1);
    u64 count = p.layout.rows * p.layout.groups;
    bool fills = ALIGNED && p.layout.group_size == 4 * VECTORS_PER_LANE * p.team &&
                 (p.layout.slots == 0 || p.layout.slots == p.layout.group_size);
    // Only the last group of a row can be short.
    bool are_rows_whole = p.layout.width == p.layout.groups * p.layout.group_size;
    u64 full_groups = !fills ? 0 : are_rows_whole ? count : p.layout.groups - 1;
    for (u64 first = (u64)block_id() * THREADS >> shift; first < count; first += grid_size(THREADS) >> shift) {
        u64 number = first + (thread_id() >> shift);
        if (ALIGNED && first + (THREADS >> shift) <= full_groups) {
            encode_group<true>(p, number, true, warp_ranges);
        } else {
            encode_group<false>(p, number < count ? number : first, number < count, warp_ranges);
        }
    }
}
