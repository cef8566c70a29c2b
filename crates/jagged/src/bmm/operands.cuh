// The parameter of both kernels: `Params` of gpu.rs.
#pragma once
#include "offsets.cuh"

// Distances are in bytes.
struct Operand {
    u8* data;
    u64 pitch;
    u64 per_segment;
    u64 per_head;
    // Whether a segment's matrix begins at its first row, whether it lies `across` (is MN-major), and whether all
    // its rows start on multiples of 16.
    u32 jagged;
    u32 mn_major;
    u32 aligned;

    DEVICE u8* of(u64 segment, u64 start, u64 head) const {
        return data + (jagged ? start * pitch : segment * per_segment) + head * per_head;
    }
};

struct Bmm {
    Operand a;
    Operand b;
    Operand c;
    Offsets offsets;
    Checks checks;
    // Of `rows` and `terms`, the jagged one is the most that count.
    u64 m;
    u64 n;
    u64 k;
    // `shares` blocks or groups take turns at a segment's result. In `small_bmm.cu`, `ways` of a group's `lanes` share
    // a sum.
    u64 heads;
    u64 splits;
    u32 jagged_k;
    u32 type;
    u32 lanes;
    u32 k_lanes;
};
