// The parameters that the lookup's kernels share, and their loads. `gpu.rs` explains the parameters and the constants.
#pragma once
#include "pdl.cuh"
#include "quantize/minifloat.cuh"
#include "row_type.cuh"
#include "tbe-common/pooling.cuh"
#include "vectors.cuh"

STRUCT(FeatureRows);

struct InferenceParams {
    FIELDS(InferenceParams);

    DEVICE u32 output_type() const { return chosen(OUTPUT_TYPE, output_dtype); }
    DEVICE bool rows_aligned() const { return chosen(ALIGNMENT, alignment) & Alignment::Rows; }
    DEVICE bool output_aligned() const {
        return chosen(ALIGNMENT, alignment) & (Alignment::RowsAndOutput & ~Alignment::Rows);
    }
    DEVICE bool weighted() const { return chosen(WEIGHTED, batch.weights != nullptr); }

    // The word at `from`, of which only `bytes_left` bytes may exist. The others are zero.
    DEVICE u32 load_word(const u8* from, i32 bytes_left) const {
        if (rows_aligned() || (bytes_left >= 4 && (u64)from % 4 == 0)) {
            return *(const u32*)from;
        }
        u32 word = 0;
#pragma unroll 1
        for (i32 i = 0; i < min(bytes_left, 4); ++i) {
            word |= (u32)from[i] << 8 * i;
        }
        return word;
    }

    // The same for 1, 2 or 4 words.
    DEVICE void load_words(const u8* from, u32 count, i32 bytes_left, u32* words) const {
        if (rows_aligned() && count == 4) {
            FourWords four = *(const FourWords*)from;
            words[0] = four.a;
            words[1] = four.b;
            words[2] = four.c;
            words[3] = four.d;
        } else if (rows_aligned() && count == 2) {
            TwoWords two = *(const TwoWords*)from;
            words[0] = two.a;
            words[1] = two.b;
        } else {
#pragma unroll
            for (u32 w = 0; w < 4; ++w) {
                if (w < count) {
                    words[w] = load_word(from + 4 * w, bytes_left - 4 * (i32)w);
                }
            }
        }
    }
};

// Value `i` of a row of floats, whose first words these are.
DEVICE float float_at(const InferenceParams& p, u32 type, const u32* words, u32 i) {
    if (type == F32) {
        return as_float(words[i]);
    }
    if (type == FP8) {
        return p.fp8.decode(words[i / 4] >> i % 4 * 8 & 255);
    }
    return Raw<2>{{words[i / 2], 0}}.get(type, i % 2);
}

// A code needs no conversion: masked where it stands in its word, it is a subnormal float, `code * 2^(shift - 149)`.
// Scales are multiplied by PRESCALE to bring the products into range, and the sums by `postscale` to undo both.
constexpr float PRESCALE = 0x1p64f;

// Only the low 24 bits are linear, so the highest byte is moved down.
DEVICE u32 code_shift(u32 bits, u32 i) { return i * bits % 32 % 24; }
DEVICE float postscale(u32 bits, u32 i) { return as_float((127 + 149 - 64 - code_shift(bits, i)) << 23); }

DEVICE float code_at(u32 bits, const u32* words, u32 i) {
    u32 word = words[i * bits / 32];
    return as_float((i * bits % 32 < 24 ? word : word >> 24) & ((1u << bits) - 1) << code_shift(bits, i));
}
