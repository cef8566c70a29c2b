// The rows that a quantizer reads. `source.rs` is the other side.
#pragma once
#include "checks.cuh"
#include "formats.cuh"

constexpr u32 PLAIN = 0, GATED = 1, GATHERED = 2;

struct Rows {
    const u8 *values, *other;
    u64 pitch, other_strides[2], tokens, experts, rows, width, rows_per_count;
    u32 type, other_type, step;
};

struct Input {
    Rows rows;
    Checks checks;
    Ints valid, tokens, experts;
};

// A stretch of a row. One that does not count has no elements, and reads as zeros.
struct Stretch {
    const u8 *values, *gate;
    float score;
    i32 count;
    u32 type, step;

    DEVICE Stretch(const Input& input, u64 row, u64 column, u32 length)
        : gate(nullptr), score(1), count(length), type(chosen(TYPE, input.rows.type)), step(chosen(STEP, input.rows.step)) {
        const Rows& rows = input.rows;
        if (count > 0 && input.valid && (i64)(row % rows.rows_per_count) >= input.valid[row / rows.rows_per_count]) count = 0;
        if (step == GATED) gate = rows.other + (row * rows.other_strides[0] + column) * size_of(type);
        if (step == GATHERED && count > 0) {
            i64 token = input.tokens[row], expert = input.experts[row];
            if (!input.checks.is_index(input.tokens, row, token, rows.tokens) || !input.checks.is_index(input.experts, row, expert, rows.experts)) count = 0;
            else score = load_float(rows.other, rows.other_type, token * rows.other_strides[0] + expert * rows.other_strides[1]), row = token;
        }
        values = rows.values + (row * rows.pitch + column) * size_of(type);
    }

    // The runs of eight from `first`, `stride` apart. All loads start before the first is used.
    template <u32 RUNS> DEVICE void load(Floats<8> (&runs)[RUNS], u32 first, u32 stride) const {
        Raw<8> raw[RUNS], gates[RUNS];
#pragma unroll
        for (u32 r = 0; r < RUNS; ++r) {
            u32 at = first + r * stride;
            raw[r] = load_run<8>(values + (u64)at * size_of(type), type, ALIGNED, count - (i32)at);
            if (step == GATED) gates[r] = load_run<8>(gate + (u64)at * size_of(type), type, ALIGNED, count - (i32)at);
        }
#pragma unroll
        for (u32 i = 0; i < 8 * RUNS; ++i) {
            float value = raw[i / 8].get(type, i % 8);
            if (step == GATED) value = quotient(value, 1 + quick_power_of_two(value * -1.44269504f)) * gates[i / 8].get(type, i % 8);
            runs[i / 8][i % 8] = step == GATHERED ? value * score : value;
        }
    }
};
