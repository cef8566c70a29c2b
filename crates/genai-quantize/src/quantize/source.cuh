// The rows that a quantizer reads. `source.rs` explains each field.
#pragma once
#include "segments/checks.cuh"
#include "formats.cuh"

STRUCT(InputRows);
STRUCT(DeviceInput);

// A chunk of a row. One beyond the valid count has no elements, and reads as zeros.
struct Chunk {
    const u8* values;
    const u8* gate;
    // What a gathered row or a normalized chunk is multiplied by.
    float score;
    i32 count;
    u32 type;
    u32 prologue;

    DEVICE Chunk(const DeviceInput& input, u64 row, u64 column, u32 length)
        : gate(nullptr), score(1), count(length), type(chosen(INPUT_TYPE, input.rows.element_type)),
          prologue(chosen(PROLOGUE, input.rows.prologue)) {
        const InputRows& rows = input.rows;
        if (count > 0 && input.valid && (i64)(row % rows.rows_per_count) >= input.valid[row / rows.rows_per_count]) {
            count = 0;
        }
        if (has_gate()) {
            gate = rows.factors + (row * rows.factor_row_stride + column) * size_of(type);
        }
        if (prologue == Prologue::Gather && count > 0) {
            i64 token = input.tokens[row];
            i64 expert = input.experts[row];
            if (!input.checks.is_index(input.tokens, row, token, rows.tokens) ||
                !input.checks.is_index(input.experts, row, expert, rows.experts)) {
                count = 0;
            } else {
                score = load_float(rows.factors, rows.factor_type,
                                   token * rows.factor_row_stride + expert * rows.factor_column_stride);
                row = token;
            }
        }
        values = rows.values + (row * rows.pitch + column) * size_of(type);
    }

    DEVICE bool has_gate() const { return prologue == Prologue::SiluMul || prologue == Prologue::RmsNorm; }

    // Sets the score to the reciprocal of the root mean square. The whole warp calls this, with at most 32 `lanes`.
    DEVICE void normalize(u32 lanes, u32 columns, float epsilon) {
        Group group = Group::together(lanes);
        float squares = 0;
        for (i32 at = group.rank() * 8; at < count; at += lanes * 8) {
            Raw<8> vector = load_vector<8>(values + (u64)at * size_of(type), type, ALIGNED, count - at);
#pragma unroll
            for (u32 i = 0; i < 8; ++i) {
                squares += vector.get(type, i) * vector.get(type, i);
            }
        }
        score = 1 / fast_sqrt(group.sum(squares) / columns + epsilon);
    }
};

// A lane's vectors of eight as they were loaded, so that all loads start before the first is used.
template <u32 VECTORS> struct LaneVectors {
    Raw<8> values[VECTORS];
    Raw<8> gates[VECTORS];

    DEVICE void load(const Chunk& from, u32 first, u32 stride) {
#pragma unroll
        for (u32 v = 0; v < VECTORS; ++v) {
            u32 at = first + v * stride;
            values[v] =
                load_vector<8>(from.values + (u64)at * size_of(from.type), from.type, ALIGNED, from.count - (i32)at);
            if (from.has_gate()) {
                gates[v] =
                    load_vector<8>(from.gate + (u64)at * size_of(from.type), from.type, ALIGNED, from.count - (i32)at);
            }
        }
    }

    DEVICE Floats<8> get(const Chunk& from, u32 v) const {
        Floats<8> vector;
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            float value = values[v].get(from.type, i);
            if (from.prologue == Prologue::SiluMul) {
                value = fast_div(value, 1 + fast_exp2(value * -1.44269504f)) * gates[v].get(from.type, i);
            }
            if (from.prologue == Prologue::RmsNorm) {
                value = value * from.score * gates[v].get(from.type, i);
            }
            vector[i] = from.prologue == Prologue::Gather ? value * from.score : value;
        }
        return vector;
    }

    // The largest magnitude that is not NaN.
    DEVICE float find_amax(const Chunk& from) const {
#if __CUDA_ARCH__ >= 860
        if (INPUT_TYPE == BF16 && PROLOGUE == Prologue::None) {
            u32 pair = 0;
#pragma unroll
            for (u32 i = 0; i < 4 * VECTORS; ++i) {
                asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(values[i / 4].words[i % 4]));
            }
            return fmax(as_float(pair << 16 & 0x7FFFFFFF), as_float(pair & 0x7FFF0000));
        }
#endif
        float amax = 0;
#pragma unroll
        for (u32 v = 0; v < VECTORS; ++v) {
            Floats<8> vector = get(from, v);
#pragma unroll
            for (u32 i = 0; i < 8; ++i) {
                amax = fmax(amax, as_float(as_bits(vector[i]) & 0x7FFFFFFF));
            }
        }
        return amax;
    }
};
