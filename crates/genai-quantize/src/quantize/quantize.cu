// Quantizes blocks of a matrix. Memory limits it.
//
// From 1 to 256 lanes take a stretch of a row. Each keeps 32 elements in registers between finding the range and
// writing the codes, so a stretch of up to 8192 is read once, and the rest of a longer one again from L2. Blocks of
// several stretches take two launches, with their largest magnitudes in memory between them.
#include "random.cuh"
#include "rule.cuh"
#include "source.cuh"

constexpr u32 THREADS = 256, RUNS = 4;
// The numbers of `Order` and `Pass`.
constexpr u32 TILED = 1, BY_GROUP = 2, WHOLE = 0, FIND_MAXIMA = 1, USE_MAXIMA = 2;

struct Layout {
    u8 *codes, *scales;
    float* zeros;
    u32* maxima;
    const float *bound, *given;
    const u64* seed;
    u64 length, stretches, block[2], across, scale_strides[2];
    float factor;
    u32 carry, code_type, stored_type, scale_type, rule, order, pass;
};

struct Quantize {
    Input input;
    Layout layout;
    Ints sizes;
    u32 lanes;
};

DEVICE u64 scale_index(const Quantize& p, u64 down, u64 across) {
    const Layout& to = p.layout;
    if (to.order == TILED) return micro_index(down, across, to.across);
    if (to.order != BY_GROUP) return down * to.scale_strides[0] + across * to.scale_strides[1];
    u64 first = 0, rest = p.input.rows.rows, size = rest;
    for (u64 group = 0; group < p.sizes.len; ++group, first += size, size = rest -= size)
        if (size = p.input.checks.length(p.sizes, group, rest); down < first + size) break;
    return first * to.across + across * size + down - first;
}

// The largest of a stretch's lanes' values. The whole block calls this.
DEVICE float largest_among(u32 lanes, float value, float (&of_eighth)[THREADS / 32]) {
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2)
        if (distance < lanes) value = maximum(value, as_float(shuffle_across(ALL_LANES, as_bits(value), distance)));
    if (lanes <= 32) return value;
    if (thread_id() % 32 == 0) of_eighth[thread_id() / 32] = value;
    sync_block();
    for (u32 i = 0; i < lanes / 32; ++i) value = maximum(value, of_eighth[(thread_id() & ~(lanes - 1)) / 32 + i]);
    sync_block();
    return value;
}

// Stores the first `count` of eight values, from element `at` on.
DEVICE void store_codes(const Layout& to, const Scaler& scaler, u64 at, i32 count, Floats<8> values) {
    u32 type = chosen(CODE_TYPE, to.code_type), stored = chosen(STORED_TYPE, to.stored_type), words[2] = {};
    if (count <= 0) return;
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        if (type > BF16) values[i] = scaler.apply(values[i]);
        if (type > BF16 && stored <= BF16) values[i] = from_code(type, to_code(type, values[i])) * (scaler.factor == 0 ? 0 : 1 / scaler.factor);
    }
    if (stored <= BF16) return store_run(to.codes + at * size_of(stored), stored, ALIGNED, count, values);
    if (chosen(RANDOM, to.seed != nullptr)) {
#pragma unroll
        for (u32 i = 0; i < 8; ++i) values[i] = round_at_random(type, values[i], mix_bits(*to.seed, at + i));
    }
    u32 bits = stored >= E2M1 ? 4 : 8;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        u32 pair = to_code_pair(type, values[2 * i], values[2 * i + 1]);
        if (bits == 4) words[0] |= ((pair | pair >> 4) & 255) << 8 * i;
        else words[i / 2] |= pair << i % 2 * 16;
    }
    u8* bytes = to.codes + at * bits / 8;
    if (!ALIGNED && (count < 8 || (u64)bytes % bits)) {
#pragma unroll
        for (u32 i = 0; i < 8; ++i)
            if (i < lesser(count, 8) * bits / 8) bytes[i] = (u8)(words[i / 4] >> i % 4 * 8);
    } else if (bits == 4) {
        *(u32*)bytes = words[0];
    } else {
        *(TwoWords*)bytes = {words[0], words[1]};
    }
}

KERNEL(quantize_stretches, THREADS, 3, Quantize) {
    SHARED float of_eighth[THREADS / 32];
    const Layout& to = p.layout;
    const Rows& rows = p.input.rows;
    u32 rule = chosen(RULE, to.rule), lanes = p.lanes, first = (thread_id() & (lanes - 1)) * 8, stride = 8 * lanes;
    u64 each = THREADS / lanes, all = rows.rows * to.stretches;
    for (u64 start = block_id() * each; start < all; start += block_count() * each) {
        u64 item = start + thread_id() / lanes, row = over(item, to.stretches), column = (item - row * to.stretches) * to.length;
        u32 length = item < all ? (u32)lesser(to.length, rows.width - column) : 0, rounds = (length + RUNS * stride - 1) / (RUNS * stride);
        Stretch stretch(p.input, row, column, length);

        // The first round is read last, and stays.
        Floats<8> runs[RUNS];
        float low = as_float(0x7F800000), high = -low;
        bool measures = rule != GIVEN && to.pass != USE_MAXIMA;
        for (u32 round = measures ? rounds : lesser(rounds, 1u); round-- > 0;) {
            u32 at = first + round * RUNS * stride;
            stretch.load(runs, at, stride);
#pragma unroll
            for (u32 i = 0; i < 8 * RUNS; ++i) {
                float value = runs[i / 8][i % 8];
                if (rule != WITH_ZEROS) high = maximum(high, as_float(as_bits(value) & 0x7FFFFFFF));
                else if (at + i / 8 * stride + i % 8 < length) high = maximum(high, value), low = -maximum(-low, -value);
            }
        }
        if (measures) high = largest_among(lanes, high, of_eighth);
        low = rule == WITH_ZEROS ? -largest_among(lanes, -low, of_eighth) : 0;
        if (item >= all) continue;

        u64 down = over(row, to.block[0]), across = over(column, to.block[1]);
        u32* most = to.maxima + down * to.across + across;
        if (to.pass == FIND_MAXIMA) {
            if (first == 0 && high > as_float(*(volatile u32*)most)) atomic_max(most, as_bits(high));
            continue;
        }
        if (to.pass == USE_MAXIMA) high = as_float(*most);
        Scaler scaler(rule, chosen(CODE_TYPE, to.code_type), low, high, to.bound ? *to.bound : as_float(0x7F800000), to.given ? *to.given : 1, to.factor, to.carry);
        if (first == 0 && to.scales && row == down * to.block[0] && column == across * to.block[1]) {
            u64 at = scale_index(p, down, across);
            if (to.scale_type <= BF16) store_float(to.scales, to.scale_type, at, scaler.scale);
            else to.scales[at] = (u8)(to.scale_type == E8M0 ? as_bits(scaler.scale) >> 23 : to_code(E4M3, scaler.scale));
            if (rule == WITH_ZEROS) to.zeros[at] = scaler.zero;
        }
        for (u32 round = 0; round < rounds && to.codes; ++round) {
            u32 at = first + round * RUNS * stride;
            if (round > 0) stretch.load(runs, at, stride);
#pragma unroll
            for (u32 r = 0; r < RUNS; ++r) store_codes(to, scaler, row * rows.width + column + at + r * stride, (i32)(length - at - r * stride), runs[r]);
        }
    }
}
