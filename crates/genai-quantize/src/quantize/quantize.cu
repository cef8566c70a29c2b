// Quantizes blocks of a matrix. Memory limits it.
//
// From 1 to 256 lanes take a stretch of a row. Each keeps its part in registers between finding the range and
// writing the codes, so a stretch of up to 32 KB is read once, and the rest of a longer one again from L2. Blocks of
// several stretches take two launches, with their largest magnitudes in memory between them.
#include "random.cuh"
#include "rule.cuh"
#include "source.cuh"

constexpr u32 THREADS = 256;
constexpr u32 RUNS = TYPE == AT_RUN_TIME ? 1 : STEP == PLAIN && TYPE != F32 ? 8 : 4;
// The numbers of `Order` and `Pass`.
constexpr u32 TILED = 1;
constexpr u32 BY_GROUP = 2;
constexpr u32 WHOLE = 0;
constexpr u32 FIND_MAXIMA = 1;
constexpr u32 USE_MAXIMA = 2;

struct Layout {
    u8* codes;
    u8* scales;
    float* zeros;
    u32* maxima;
    const float* bound;
    const float* given;
    const u64* seed;
    u64 length;
    u64 stretches;
    u64 block[2];
    u64 across;
    u64 scale_strides[2];
    float factor;
    u32 carry;
    u32 code_type;
    u32 stored_type;
    u32 scale_type;
    u32 rule;
    u32 order;
    u32 pass;
};

struct Quantize {
    Input input;
    Layout layout;
    Ints sizes;
    u32 lanes;
};

DEVICE u64 scale_index(const Quantize& p, u64 down, u64 across) {
    const Layout& to = p.layout;
    if (to.order == TILED) {
        return micro_index(down, across, to.across);
    }
    if (to.order != BY_GROUP) {
        return down * to.scale_strides[0] + across * to.scale_strides[1];
    }
    u64 first = 0;
    u64 rest = p.input.rows.rows;
    u64 size = rest;
    for (u64 group = 0; group < p.sizes.len; ++group, first += size, size = rest -= size) {
        if (size = p.input.checks.length(p.sizes, group, rest); down < first + size) {
            break;
        }
    }
    return first * to.across + across * size + down - first;
}

// The largest of a stretch's lanes' values. The whole block calls this.
DEVICE float largest_among(u32 lanes, float value, float (&of_eighth)[THREADS / 32]) {
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
        if (distance < lanes) {
            value = fmax(value, as_float(shfl_xor(ALL_LANES, as_bits(value), distance)));
        }
    }
    if (lanes <= 32) {
        return value;
    }
    if (thread_id() % 32 == 0) {
        of_eighth[thread_id() / 32] = value;
    }
    sync_block();
#pragma unroll
    for (u32 i = 1; i < THREADS / 32; ++i) {
        if (i < lanes / 32) {
            value = fmax(value, of_eighth[thread_id() / 32 ^ i]);
        }
    }
    sync_block();
    return value;
}

// Stores the first `count` of eight values, from element `at` of the stretch on, which begins at element `start`.
template <bool TAME>
DEVICE void store_codes(const Layout& to, const Scaler& scaler, u64 start, u32 at, i32 count, Floats<8> values) {
    u32 type = chosen(CODE_TYPE, to.code_type);
    u32 stored = chosen(STORED_TYPE, to.stored_type);
    u32 words[2] = {};
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        if (type > BF16) {
            values[i] = scaler.apply(values[i], TAME);
        }
        if (type > BF16 && stored <= BF16) {
            values[i] = from_code(type, to_code(type, values[i])) * (scaler.factor == 0 ? 0 : 1 / scaler.factor);
        }
        if (chosen(RANDOM, to.seed != nullptr)) {
            values[i] = round_at_random(type, values[i], mix_bits(*to.seed, start + at + i));
        }
    }
    if (stored <= BF16) {
        return store_vector(to.codes + (start + at) * size_of(stored), stored, ALIGNED, count, values);
    }
    u32 bits = stored >= E2M1 ? 4 : 8;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        u32 pair = to_code_pair(type, values[2 * i], values[2 * i + 1]);
        if (bits == 4) {
            words[0] |= ((pair | pair >> 4) & 255) << 8 * i;
        } else {
            words[i / 2] |= pair << i % 2 * 16;
        }
    }
    u8* bytes = to.codes + start / (8 / bits) + at / (8 / bits);
    if (!ALIGNED && (count < 8 || (u64)bytes % bits)) {
#pragma unroll
        for (i32 i = 0; i < 8; ++i) {
            if (i < min(count, 8) / (i32)(8 / bits)) {
                bytes[i] = (u8)(words[i / 4] >> i % 4 * 8);
            }
        }
    } else if (count > 0 && bits == 4) {
        *(u32*)bytes = words[0];
    } else if (count > 0) {
        *(TwoWords*)bytes = {words[0], words[1]};
    }
}

// Quantizes the stretch `item`, if there is one. The whole block calls this.
DEVICE void quantize(const Quantize& p, u64 item, u32 shift, float (&of_eighth)[THREADS / 32]) {
    const Layout& to = p.layout;
    const Rows& rows = p.input.rows;
    u32 rule = chosen(RULE, to.rule);
    u32 pass = QUICK ? WHOLE : to.pass;
    u32 first = (thread_id() & (p.lanes - 1)) * 8;
    u32 stride = 8 * p.lanes;
    u64 row = !QUICK ? div_u64(item, to.stretches) : to.stretches == 1 ? item : (u32)item / (u32)to.stretches;
    u32 number = (u32)(item - row * to.stretches);
    u32 column = number * (u32)to.length;
    u32 length = row < rows.rows ? min((u32)to.length, (u32)rows.width - column) : 0;
    u32 rounds = QUICK ? 1 : (length + RUNS * stride - 1) / (8 * RUNS) >> shift;
    Stretch stretch(p.input, row, column, length);

    // The first round is read last, and stays.
    Runs<RUNS> runs;
    float low = as_float(0x7F800000);
    float high = -low;
    bool measures = rule != GIVEN && pass != USE_MAXIMA;
    for (u32 round = measures ? rounds : min(rounds, 1u); round-- > 0;) {
        u32 at = first + round * RUNS * stride;
        runs.load(stretch, at, stride);
        if (rule != WITH_ZEROS) {
            high = fmax(high, runs.largest(stretch));
        }
#pragma unroll
        for (u32 r = 0; r < RUNS; ++r) {
            Floats<8> run = runs.get(stretch, r);
#pragma unroll
            for (u32 i = 0; i < 8; ++i) {
                if (rule == WITH_ZEROS && at + r * stride + i < length) {
                    high = fmax(high, run[i]);
                    low = -fmax(-low, -run[i]);
                }
            }
        }
    }
    if (measures) {
        high = largest_among(p.lanes, high, of_eighth);
    }
    low = rule == WITH_ZEROS ? -largest_among(p.lanes, -low, of_eighth) : 0;
    if (length == 0) {
        return;
    }

    u64 down = QUICK ? row : div_u64(row, to.block[0]);
    u64 across = QUICK ? number : div_u64(column, to.block[1]);
    u32* most = to.maxima + down * to.across + across;
    if (pass == FIND_MAXIMA) {
        if (first == 0 && high > as_float(*(volatile u32*)most)) {
            atomic_max(most, as_bits(high));
        }
        return;
    }
    if (pass == USE_MAXIMA) {
        high = as_float(*most);
    }
    Scaler scaler(rule, chosen(CODE_TYPE, to.code_type), low, high, to.bound ? *to.bound : as_float(0x7F800000),
                  to.given ? *to.given : 1, to.factor, to.carry);
    for (u32 round = 0; round < rounds && to.codes; ++round) {
        u32 at = first + round * RUNS * stride;
        u64 start = row * rows.width + column;
        if (round > 0) {
            runs.load(stretch, at, stride);
        }
        if (QUICK && scaler.is_tame) {
#pragma unroll
            for (u32 r = 0; r < RUNS; ++r) {
                store_codes<true>(to, scaler, start, at + r * stride, (i32)(length - at - r * stride),
                                  runs.get(stretch, r));
            }
        } else {
#pragma unroll
            for (u32 r = 0; r < RUNS; ++r) {
                store_codes<false>(to, scaler, start, at + r * stride, (i32)(length - at - r * stride),
                                   runs.get(stretch, r));
            }
        }
    }
    if (first == 0 && to.scales && (QUICK || (row == down * to.block[0] && column == across * to.block[1]))) {
        u64 at = scale_index(p, down, across);
        if (to.scale_type <= BF16) {
            store_float(to.scales, to.scale_type, at, scaler.scale);
        } else {
            to.scales[at] = (u8)(to.scale_type == E8M0 ? as_bits(scaler.scale) >> 23 : to_code(E4M3, scaler.scale));
        }
        if (rule == WITH_ZEROS) {
            to.zeros[at] = scaler.zero;
        }
    }
}

// `QUICK` promises one pass, one round, and a grid with lanes for every stretch.
UNTYPED_KERNEL(quantize_stretches, THREADS, STEP == GATED ? 2 : STEP == PLAIN && QUICK ? 4 : 3, Quantize) {
    SHARED float of_eighth[THREADS / 32];
    u32 shift = popc(p.lanes - 1);
    u32 each = THREADS >> shift;
    if (QUICK) {
        quantize(p, block_id() * each + (thread_id() >> shift), shift, of_eighth);
    }
    for (u64 start = (u64)block_id() * each; !QUICK && start < p.input.rows.rows * p.layout.stretches;
         start += (u64)block_count() * each) {
        quantize(p, start + (thread_id() >> shift), shift, of_eighth);
    }
}
