// A GEMM as its kernels get it. `problem.rs` explains each field.
#pragma once
#include "segments/checks.cuh"
#include "formats.cuh"

STRUCT(Strides);

struct Strided {
    FIELDS(Strided);

    DEVICE u64 index(u64 group, u64 row, u64 k) const {
        return group * strides.group + row * strides.row + k * strides.k;
    }
    DEVICE float get(u64 group, u64 row, u64 k, float absent) const {
        return data ? load_float(data, element_type, index(group, row, k)) : absent;
    }
};

struct Operand {
    FIELDS(Operand);

    DEVICE bool has_block_scales() const { return scaling == Scaling::Blocks || scaling == Scaling::BlocksByGroup; }
};

STRUCT(Problem);
STRUCT(GemmParams);

// Walks over the groups, whose sizes only the device knows. It starts before the first one.
struct GroupCursor {
    u64 index = ~0ull;
    // The group's rows of `x`, and its range of K.
    u64 first_m = 0;
    u64 m = 0;
    u64 first_k = 0;
    u64 k = 0;
    // The rows, or blocks along K, that earlier groups have among the padded micro scales.
    u64 padded_before = 0;

    DEVICE bool advance(const GemmParams& params) {
        const Problem& p = params.problem;
        if (index + 1 >= p.groups) {
            return false;
        }
        ++index;
        if (p.grouping == Grouping::AlongK) {
            padded_before += ((k + p.x.block_k - 1) / p.x.block_k + 3) / 4 * 4;
            first_k += k;
            k = checked_size(params, first_k, p.k);
            m = p.x.rows;
        } else {
            if (p.grouping == Grouping::AlongM) {
                first_m += m;
                padded_before += (m + 127) / 128 * 128;
            }
            m = p.grouping == Grouping::Batched ? p.x.rows : checked_size(params, first_m, p.x.rows);
            k = p.k;
        }
        return true;
    }

    // The group's size, clamped to what is left of `total` from `start` on.
    DEVICE u64 checked_size(const GemmParams& params, u64 start, u64 total) const {
        i64 low = params.problem.sizes_are_ends ? start : 0;
        return params.checks.within(params.sizes, index, params.sizes[index], low, low + (total - start)) - low;
    }

    // Which matrix of the output the group is in.
    DEVICE u64 matrix(const Problem& p) const { return p.grouping == Grouping::AlongM ? 0 : index; }
};

// The index of the scale of a row's first block, and the stride to that of its next.
struct BlockScales {
    u64 first;
    u64 stride;

    DEVICE static BlockScales of(const Operand& operand, const GroupCursor& group, u64 row) {
        if (operand.scaling == Scaling::BlocksByGroup) {
            return {group.first_m * operand.scales.strides.row + row - group.first_m, group.m};
        }
        return {operand.scales.index(group.index, (u32)row / (u32)operand.block_rows, 0), operand.scales.strides.k};
    }
};

// Zeroes the rows of the output that no group has. Each of `threads` threads calls this with its number.
DEVICE void clear_unused_rows(const GemmParams& params, GroupCursor group, u64 thread, u64 threads) {
    const Problem& p = params.problem;
    if (p.accumulate || (p.grouping != Grouping::Padded && p.grouping != Grouping::AlongM)) {
        return;
    }
    u64 pitch = p.w.rows * size_of(p.out_type);
    u64 vector_bytes = (pitch | (u64)p.out) % 16 ? 2 : 16;
    auto clear_after_group = [&] {
        u8* matrix = p.out + group.matrix(p) * p.x.rows * pitch;
#pragma unroll 1
        for (u64 at = (group.first_m + group.m) * pitch + thread * vector_bytes; at < p.x.rows * pitch;
             at += threads * vector_bytes) {
            if (vector_bytes == 16) {
                *(FourWords*)(matrix + at) = {};
            } else {
                *(u16*)(matrix + at) = 0;
            }
        }
    };
    if (p.grouping == Grouping::Padded) {
        group = {};
    }
    while (group.advance(params)) {
        if (p.grouping == Grouping::Padded) {
            clear_after_group();
        }
    }
    if (p.grouping == Grouping::AlongM) {
        clear_after_group();
    }
}
