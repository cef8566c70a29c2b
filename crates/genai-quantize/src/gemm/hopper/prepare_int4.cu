// Makes the operands of `promoted_int4.cuh`, in one pass over `x` and one over the scales and zero points of `w`.
// Memory bandwidth limits it.
//
//     a row of `x`      | K-tiles, reordered | for each further step: high parts of 16 sums, low parts, 64 unused bytes
//     | a row of `zeros`  | for each further step: high and low parts of 16 zero points, as the lanes of a quad take
//     them |
#include "pdl.cuh"
#include "problem.cuh"

STRUCT(PrepareInt4Params);

DEVICE float high_part(float value) { return as_float(to_bf16_pair(0, value)); }

DEVICE float sum_e4m3(u32 codes) {
    float sum = 0;
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
        u32 pair;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)(codes >> 16 * half)));
        sum += from_f16((u16)pair) + from_f16((u16)(pair >> 16));
    }
    return sum;
}

// The 32 columns of one wgmma. Its lane `t` has unpacked the even codes of a word from `32 * t` on, and then the odd.
// Returns their sum.
DEVICE float reorder_columns(const u8* from, u8* to) {
    u32 even[4];
    u32 odd[4];
    float sum = 0;
#pragma unroll
    for (u32 t = 0; t < 4; ++t) {
        TwoWords eight = *(const TwoWords*)(from + 32 * t);
        even[t] = __byte_perm(eight.a, eight.b, 0x6420);
        odd[t] = __byte_perm(eight.a, eight.b, 0x7531);
        sum += sum_e4m3(eight.a) + sum_e4m3(eight.b);
    }
    ((FourWords*)to)[0] = {even[0], even[1], even[2], even[3]};
    ((FourWords*)to)[1] = {odd[0], odd[1], odd[2], odd[3]};
    return sum;
}

// Four neighbouring lanes take a K-tile.
DEVICE void prepare_x(const PrepareInt4Params& p, u64 item) {
    u64 row = div_u64(item, 4 * SUMS_PER_STEP * p.further_steps);
    u32 k_tile = (u32)(item - row * 4 * SUMS_PER_STEP * p.further_steps) / 4;
    u32 quarter = (u32)item % 4;
    u64 matrix = div_u64(row, p.x.rows);
    u8* to = p.new_x + row * 128 * (p.k_tiles + p.further_steps);
    float sum = 0;
    if (k_tile < p.k_tiles) {
        const u8* from = p.x.codes.data + p.x.codes.index(matrix, row - matrix * p.x.rows, 128 * k_tile + 8 * quarter);
        sum = reorder_columns(from, to + 128 * k_tile + 32 * quarter);
    }
    sum += as_float(shfl_xor(ALL_LANES, as_bits(sum), 1));
    sum += as_float(shfl_xor(ALL_LANES, as_bits(sum), 2));
    float part = quarter == 0 ? sum : quarter == 1 ? sum - high_part(sum) : 0;
    u16* sums = (u16*)(to + 128 * (p.k_tiles + k_tile / SUMS_PER_STEP));
    sums[quarter * SUMS_PER_STEP + k_tile % SUMS_PER_STEP] = (u16)to_bf16_pair(part, 0);
}

// Zeros if the tensor is absent. No branch lies between the loads, so that they overlap.
DEVICE Floats<SUMS_PER_STEP> gather(const Strided& from, const u64 (&indices)[SUMS_PER_STEP]) {
    Floats<SUMS_PER_STEP> values = {};
    auto load_as = [&](u32 type) {
#pragma unroll
        for (u32 i = 0; i < SUMS_PER_STEP; ++i) {
            values[i] = load_float(from.data, type, indices[i]);
        }
    };
    if (!from.data) {
        return values;
    }
    if (from.element_type == F32) {
        load_as(F32);
    } else if (from.element_type == F16) {
        load_as(F16);
    } else {
        load_as(BF16);
    }
    return values;
}

// A thread takes one row's share of one further step.
DEVICE void prepare_zeros(const PrepareInt4Params& p, u64 item) {
    u64 steps_before = div_u64(item, p.w.rows);
    u64 row = item - steps_before * p.w.rows;
    u64 matrix = div_u64(steps_before, p.further_steps);
    u32 step = (u32)(steps_before - matrix * p.further_steps);
    // Scales and zero points have the same strides.
    u64 indices[SUMS_PER_STEP];
#pragma unroll
    for (u32 i = 0; i < SUMS_PER_STEP; ++i) {
        u32 group = min(step * SUMS_PER_STEP + i, p.k_tiles - 1) / ((u32)p.w.block_k / 128);
        indices[i] = p.w.scales.index(matrix, row, group);
    }
    Floats<SUMS_PER_STEP> scales = gather(p.w.scales, indices);
    Floats<SUMS_PER_STEP> zeros = gather(p.w.zeros, indices);
#pragma unroll
    for (u32 i = 0; i < SUMS_PER_STEP; ++i) {
        zeros[i] = step * SUMS_PER_STEP + i < p.k_tiles ? fma(-8, scales[i], zeros[i]) : 0;
    }
    FourWords* to = (FourWords*)p.new_zeros + 4 * ((matrix * p.w.rows + row) * p.further_steps + step);
    auto high = [&](u32 i) { return to_bf16_pair(zeros[i], zeros[i + 1]); };
    auto low = [&](u32 i) {
        return to_bf16_pair(zeros[i] - high_part(zeros[i]), zeros[i + 1] - high_part(zeros[i + 1]));
    };
#pragma unroll
    for (u32 t = 0; t < 4; ++t) {
        to[t] = {high(2 * t), high(2 * t + 8), low(2 * t), low(2 * t + 8)};
    }
}

KERNEL(prepare_int4, 3) {
    launch_dependents();
    grid_dependency_wait();
    // Whole warps take `x`, since a row has a multiple of 32 items.
    for (u64 item = grid_thread(THREADS); item < p.x_items + p.zero_items; item += grid_size(THREADS)) {
        if (item < p.x_items) {
            prepare_x(p, item);
        } else {
            prepare_zeros(p, item - p.x_items);
        }
    }
}
