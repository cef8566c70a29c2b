// The rows that a quantizer reads. `source.rs` is the other side.
#pragma once
#include "checks.cuh"
#include "formats.cuh"

constexpr u32 PLAIN = 0;
constexpr u32 GATED = 1;
constexpr u32 GATHERED = 2;

struct Rows {
    const u8* values;
    const u8* other;
    u64 pitch;
    u64 other_strides[2];
    u64 tokens;
    u64 experts;
    u64 rows;
    u64 width;
    u64 rows_per_count;
    u32 type;
    u32 other_type;
    u32 step;
};

struct Input {
    Rows rows;
    Checks checks;
    Ints valid;
    Ints tokens;
    Ints experts;
};

// A stretch of a row. One that does not count has no elements, and reads as zeros.
struct Stretch {
    const u8* values;
    const u8* gate;
    float score;
    i32 count;
    u32 type;
    u32 step;

    DEVICE Stretch(const Input& input, u64 row, u64 column, u32 length)
        : gate(nullptr), score(1), count(length), type(chosen(TYPE, input.rows.type)),
          step(chosen(STEP, input.rows.step)) {
        const Rows& rows = input.rows;
        if (count > 0 && input.valid && (i64)(row % rows.rows_per_count) >= input.valid[row / rows.rows_per_count]) {
            count = 0;
        }
        if (step == GATED) {
            gate = rows.other + (row * rows.other_strides[0] + column) * size_of(type);
        }
        if (step == GATHERED && count > 0) {
            i64 token = input.tokens[row];
            i64 expert = input.experts[row];
            if (!input.checks.is_index(input.tokens, row, token, rows.tokens) ||
                !input.checks.is_index(input.experts, row, expert, rows.experts)) {
                count = 0;
            } else {
                score = load_float(rows.other, rows.other_type,
                                   token * rows.other_strides[0] + expert * rows.other_strides[1]);
                row = token;
            }
        }
        values = rows.values + (row * rows.pitch + column) * size_of(type);
    }
};

// A lane's runs of eight as they were loaded, so that all loads start before the first is used.
template <u32 RUNS> struct Runs {
    Raw<8> values[RUNS];
    Raw<8> gates[RUNS];

    DEVICE void load(const Stretch& from, u32 first, u32 stride) {
#pragma unroll
        for (u32 r = 0; r < RUNS; ++r) {
            u32 at = first + r * stride;
            values[r] =
                load_vector<8>(from.values + (u64)at * size_of(from.type), from.type, ALIGNED, from.count - (i32)at);
            if (from.step == GATED) {
                gates[r] =
                    load_vector<8>(from.gate + (u64)at * size_of(from.type), from.type, ALIGNED, from.count - (i32)at);
            }
        }
    }

    DEVICE Floats<8> get(const Stretch& from, u32 r) const {
        Floats<8> run;
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            float value = values[r].get(from.type, i);
            if (from.step == GATED) {
                value = fast_div(value, 1 + fast_exp2(value * -1.44269504f)) * gates[r].get(from.type, i);
            }
            run[i] = from.step == GATHERED ? value * from.score : value;
        }
        return run;
    }

    // The largest magnitude that is not NaN.
    DEVICE float largest(const Stretch& from) const {
#if __CUDA_ARCH__ >= 860
        if (TYPE == BF16 && STEP == PLAIN) {
            u32 pair = 0;
#pragma unroll
            for (u32 i = 0; i < 4 * RUNS; ++i) {
                asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(values[i / 4].words[i % 4]));
            }
            return fmax(as_float(pair << 16 & 0x7FFFFFFF), as_float(pair & 0x7FFF0000));
        }
#endif
        float most = 0;
#pragma unroll
        for (u32 r = 0; r < RUNS; ++r) {
            Floats<8> run = get(from, r);
#pragma unroll
            for (u32 i = 0; i < 8; ++i) {
                most = fmax(most, as_float(as_bits(run[i]) & 0x7FFFFFFF));
            }
        }
        return most;
    }
};
