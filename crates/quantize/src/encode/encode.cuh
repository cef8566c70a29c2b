// Quantizing.
//
// A team of up to 32 lanes, or else the whole block, takes a group. Each lane holds RUNS runs of four values in
// registers while the team agrees on their range, so a group of up to 4096 is read once; the rest of a larger one is
// read again from the cache. Memory bandwidth is the limit.
#pragma once
#include "layout.cuh"

// One lane's values as integers: the least and the greatest with a sign, and the greatest without.
struct Extremes {
    i32 least = 0x7FFFFFFF;
    i32 greatest = -0x7FFFFFFF - 1;
    u32 top = 0;

    DEVICE void take(const Floats<4>& run, Count count) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            u32 bits = as_bits(run[i]);
            if ((ALIGNED ? 0 : (Count)i) < count) {
                least = min(least, (i32)bits);
                greatest = max(greatest, (i32)bits);
                top = max(top, bits);
            }
        }
    }
};

// The lowest and the highest value, as `ordered` has them.
struct Range {
    i32 low;
    i32 high;

    DEVICE Range(Extremes own)
        : low(own.top >> 31 ? ordered(own.top) : own.least),
          high(own.greatest >= 0 || !own.top ? own.greatest : ordered(own.least)) {}

    DEVICE void take(i32 other_low, i32 other_high) {
        low = min(low, other_low);
        high = max(high, other_high);
    }

    // The whole block calls this.
    DEVICE void agree(u32 team, i32 (&of_warp)[THREADS / 32][2]) {
#pragma unroll
        for (u32 distance = 1; distance < 32; distance *= 2) {
            if (distance >= team) {
                break;
            }
            take((i32)shfl_xor(ALL_LANES, low, distance), (i32)shfl_xor(ALL_LANES, high, distance));
        }
        if (team < THREADS) {
            return;
        }
        if (thread_id() % 32 == 0) {
            of_warp[thread_id() / 32][0] = low;
            of_warp[thread_id() / 32][1] = high;
        }
        sync_block();
        for (u32 w = 0; w < THREADS / 32; ++w) {
            take(of_warp[w][0], of_warp[w][1]);
        }
        sync_block();
    }
};

template <bool WHOLE> DEVICE Raw<4> load_values(const Job& p, const Place& place, Count column) {
    return load_vector<4>(place.values + (i64)column * size_of(p.type()), p.type(), ALIGNED,
                          WHOLE ? 4 : (i32)clamp<Count>(place.count - column, 0, 4));
}

DEVICE Floats<4> widened(const Job& p, const Raw<4>& raw) {
    return {{raw.get(p.type(), 0), raw.get(p.type(), 1), raw.get(p.type(), 2), raw.get(p.type(), 3)}};
}

template <bool WHOLE>
DEVICE void store_codes(const Job& p, const Place& place, const Scaling& scaling, Count column, const Floats<4>& run) {
    if (!WHOLE && column >= place.slots) {
        return;
    }
    Floats<4> whole;
    // Sums leave the multiprocessor a choice of units, where logic has one that runs at half the rate.
    u64 packed = 0;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        u32 code = p.codec.encode(scaling, run[i], (u32)column + i);
        whole[i] = as_float(code);
        if (p.codec.kind() != MSFP && (ALIGNED || column + (Count)i < place.count)) {
            packed += (u64)code << i * p.codec.bits();
        }
    }
    u8* to = place.codes + (u64)column / 4 * (p.codec.bits() / 2);
    if (p.codec.kind() == MSFP) {
        store_vector(to, F32, ALIGNED, (i32)min<Count>(place.slots - column, 4), whole);
    } else {
        p.store_bytes(to, p.codec.bits() / 2, p.run_bytes(place.slots - column),
                      scaling.is_nan || (!WHOLE && column >= place.count) ? 0 : packed);
    }
}

DEVICE void store_parameters(const Job& p, const Place& place, u64 parameters) {
    if (p.codec.kind() == SCALED_FP8 && p.codec.records_padding) {
        u64 rest = p.width - place.k * p.group;
        u64 ahead = p.rows == 1 ? p.groups - 1 - place.k : rest / p.group;
        parameters |= (rest <= p.group ? p.group - rest : -min(ahead, 0x7FFFFFFFull)) << 32;
    }
    u32 half = p.half_parameters();
    for (u32 at = 0; at < p.codec.parameter_bytes(); at += half) {
        p.store_bytes(place.parameters + at, half, half, parameters >> 8 * at);
    }
}

// WHOLE: the group exists, and fills its team's runs exactly, which spares all tests of their columns.
template <bool WHOLE> DEVICE void encode_group(const Job& p, u64 number, bool exists, i32 (&of_warp)[THREADS / 32][2]) {
    Count step = 4 * p.team;
    Count own = 4 * p.rank();
    Count later = own + (Count)RUNS * step;
    Place place = p.place(number);
    if (!exists) {
        place.count = place.slots = 0;
    }

    Raw<4> held[RUNS];
#pragma unroll
    for (u32 r = 0; r < RUNS; ++r) {
        held[r] = load_values<WHOLE>(p, place, own + (Count)r * step);
    }
    Scaling scaling = {};
    if (!p.codec.is_elementwise()) {
        Extremes extremes;
#pragma unroll
        for (u32 r = 0; r < RUNS; ++r) {
            extremes.take(widened(p, held[r]), WHOLE ? 4 : place.count - (own + (Count)r * step));
        }
#pragma unroll 1
        for (Count column = later; !WHOLE && column < place.count; column += step) {
            extremes.take(widened(p, load_values<false>(p, place, column)), place.count - column);
        }
        Range range(extremes);
        range.agree(p.team, of_warp);
        bool has_values = WHOLE || place.count;
        float low = has_values ? as_float(ordered(range.low)) : 0;
        float high = has_values ? as_float(ordered(range.high)) : 0;
        if (!ALIGNED && p.ranges && is_finite(low) && is_finite(high)) {
            Floats<4> given =
                load_floats<4>((const u8*)p.ranges + place.row * 2 * size_of(p.type()), p.type(), false, 2);
            low = given[0];
            high = given[1];
        }
        scaling = p.codec.scaling(low, high, number);
        if (exists && own == 0) {
            store_parameters(p, place, scaling.parameters);
        }
        if (exists && scaling.overflows) {
            p.sink.report(OVERFLOW_FAULT, place.row, as_bits(low), as_bits(high));
        }
    }
#pragma unroll
    for (u32 r = 0; r < RUNS; ++r) {
        store_codes<WHOLE>(p, place, scaling, own + (Count)r * step, widened(p, held[r]));
    }
#pragma unroll 1
    for (Count column = later; !WHOLE && column < place.slots; column += step) {
        store_codes<false>(p, place, scaling, column, widened(p, load_values<false>(p, place, column)));
    }
}

DEVICE void encode(const Job& p, i32 (&of_warp)[THREADS / 32][2]) {
    u32 shift = popc(p.team - 1);
    u64 count = p.rows * p.groups;
    bool fills = ALIGNED && p.group == 4 * RUNS * p.team && p.slots == p.group && p.width == p.groups * p.group;
    for (u64 first = (u64)block_id() * THREADS >> shift; first < count; first += grid_size(THREADS) >> shift) {
        u64 number = first + (thread_id() >> shift);
        if (fills && first + (THREADS >> shift) <= count) {
            encode_group<true>(p, number, true, of_warp);
        } else {
            encode_group<false>(p, number < count ? number : first, number < count, of_warp);
        }
    }
}
