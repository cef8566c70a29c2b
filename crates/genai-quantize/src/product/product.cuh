// A product as its kernels get it. `layout.rs` is the other side, and explains each field.
#pragma once
#include "checks.cuh"
#include "formats.cuh"

struct Numbers {
    const u8* data;
    u64 group;
    u64 line;
    u64 place;
    u32 type;

    DEVICE u64 index(u64 g, u64 l, u64 k) const { return g * group + l * line + k * place; }
    DEVICE float get(u64 g, u64 l, u64 k, float absent) const {
        return data ? load_float(data, type, index(g, l, k)) : absent;
    }
};

// The numbers of `Scaling`.
constexpr u32 UNSCALED = 0;
constexpr u32 AFFINE = 1;
constexpr u32 TABLES = 2;
constexpr u32 BLOCKS = 3;
constexpr u32 BLOCKS_BY_GROUP = 4;
constexpr u32 MICRO = 5;

struct Operand {
    Numbers codes;
    Numbers scales;
    Numbers zeros;
    Numbers outer;
    u64 lines;
    u64 block_lines;
    u64 block_places;
    u64 scale_count;
    u32 scaling;
    u32 name;

    DEVICE bool has_blocks() const { return scaling == BLOCKS || scaling == BLOCKS_BY_GROUP; }
};

// The numbers of `Grouping`.
constexpr u32 BATCHED = 0;
constexpr u32 PADDED = 1;
constexpr u32 STACKED = 2;
constexpr u32 DEEP = 3;

struct Product {
    Operand x;
    Operand w;
    Numbers bias;
    Numbers overall;
    u8* out;
    u64 depth;
    u64 groups;
    float factor;
    u32 grouping;
    u32 ends;
    u32 out_type;
    u32 adds;
};

// What a launch adds to it.
struct Job {
    Product product;
    Checks checks;
    Ints sizes;
    Ints scale_rows;
};

// One group's share: rows of `x`, and places along the sum. It starts before the first group.
struct Part {
    u64 group = ~0ull;
    u64 row = 0;
    u64 rows = 0;
    u64 place = 0;
    u64 places = 0;
    // The rows, or blocks of places, that earlier groups have among padded micro scales.
    u64 padded = 0;

    DEVICE bool advance(const Job& job) {
        const Product& p = job.product;
        if (group + 1 >= p.groups) {
            return false;
        }
        ++group;
        if (p.grouping == DEEP) {
            padded += ((places + p.x.block_places - 1) / p.x.block_places + 3) / 4 * 4;
            place += places;
            places = size(job, place, p.depth);
            rows = p.x.lines;
        } else {
            if (p.grouping == STACKED) {
                row += rows;
                padded += (rows + 127) / 128 * 128;
            }
            rows = p.grouping == BATCHED ? p.x.lines : size(job, row, p.x.lines);
            places = p.depth;
        }
        return true;
    }

    DEVICE u64 size(const Job& job, u64 start, u64 total) const {
        i64 low = job.product.ends ? start : 0;
        return job.checks.within(job.sizes, group, job.sizes[group], low, low + (total - start)) - low;
    }

    // Which matrix of the result it is in.
    DEVICE u64 matrix(const Product& p) const { return p.grouping == STACKED ? 0 : group; }
};

// The scale of a line's first block, and the step to its next.
struct BlockScales {
    u64 first;
    u64 step;

    DEVICE static BlockScales of(const Operand& operand, const Part& part, u64 line) {
        if (operand.scaling == BLOCKS_BY_GROUP) {
            return {part.row * operand.scales.line + line - part.row, part.rows};
        }
        return {operand.scales.index(part.group, (u32)line / (u32)operand.block_lines, 0), operand.scales.place};
    }
};

// Zeroes the rows of the result that no group has. Each of `threads` threads calls this with its number.
DEVICE void clear_unused_rows(const Job& job, Part part, u64 thread, u64 threads) {
    const Product& p = job.product;
    if (p.adds || (p.grouping != PADDED && p.grouping != STACKED)) {
        return;
    }
    u64 pitch = p.w.lines * size_of(p.out_type);
    u64 unit = (pitch | (u64)p.out) % 16 ? 2 : 16;
    auto clear = [&] {
        u8* matrix = p.out + part.matrix(p) * p.x.lines * pitch;
#pragma unroll 1
        for (u64 at = (part.row + part.rows) * pitch + thread * unit; at < p.x.lines * pitch; at += threads * unit) {
            if (unit == 16)
                *(FourWords*)(matrix + at) = {};
            else
                *(u16*)(matrix + at) = 0;
        }
    };
    if (p.grouping == PADDED) {
        part = {};
    }
    while (part.advance(job)) {
        if (p.grouping == PADDED) {
            clear();
        }
    }
    if (p.grouping == STACKED) {
        clear();
    }
}
