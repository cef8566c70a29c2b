// Unpooled lookups, as a flat gather that bag lengths cannot unbalance.
//
// Each lane finds the row of one lookup. The warp then dequantizes those rows as one list of eight-column vectors, so
// its stores are coalesced, with IN_FLIGHT vectors being loaded per lane. Writing the output is the limit.
#pragma once
#include "lookup.cuh"

// Eight columns of a row as they were loaded. Without a row they are zeros.
struct PackedVector {
    u32 words[8];
    u32 header;
    u32 type;
    u32 output_offset;
    i32 columns_left;  // of the row, from the vector's first on
    float weight;

    DEVICE void load(const InferenceParams& p, const u8* row, u32 column) {
        u32 bits = bits_of(type);
        const u8* from = row + header_bytes(type) + column / 8 * bits;
        i32 bytes_left = columns_left * bits / 8;
        if (is_scaled(type)) {
            header = p.load_word(row, 4);
        }
        if (type == Int2 && p.rows_aligned()) {
            words[0] = *(const u16*)from;
        } else if (!is_scaled(type)) {
            p.load_words(from, min(bits / 4, 4u), bytes_left, words);
        } else {
            words[0] = p.load_word(from, bytes_left);
        }
        if (type == Int8 && bytes_left > 4) {
            words[1] = p.load_word(from + 4, bytes_left - 4);
        }
        if (type == F32 && bytes_left > 16) {
            p.load_words(from + 16, 4, bytes_left - 16, words + 4);
        }
    }

    template <u32 TYPE> DEVICE Floats<8> dequantize_as(const InferenceParams& p) const {
        u32 bits = min(bits_of(TYPE), 8u);
        float scale = from_f16((u16)header) * PRESCALE;
        float bias = from_f16((u16)(header >> 16));
        Floats<8> values;
#pragma unroll
        for (u32 c = 0; c < 8; ++c) {
            values[c] = is_scaled(TYPE) ? fma(code_at(bits, words, c) * scale, postscale(bits, c), bias)
                                        : float_at(p, TYPE, words, c);
            if (p.weighted()) {
                values[c] *= weight;
            }
        }
        return values;
    }

    DEVICE Floats<8> dequantize(const InferenceParams& p) const {
        if (is_scaled(type)) {
            return type == Int8   ? dequantize_as<Int8>(p)
                   : type == Int4 ? dequantize_as<Int4>(p)
                                  : dequantize_as<Int2>(p);
        }
        return type == F16    ? dequantize_as<F16>(p)
               : type == BF16 ? dequantize_as<BF16>(p)
               : type == FP8  ? dequantize_as<FP8>(p)
                              : dequantize_as<F32>(p);
    }
};

template <u32 THREADS, u32 IN_FLIGHT>
DEVICE void gather(const InferenceParams& p, const BatchParams& batch, BoundsFlags& flags) {
    u32 dim = batch.output_width;
    u32 vectors_per_row = (dim + 7) / 8;
    for_each_lookup<THREADS, 1, false>(batch, [&](const Lookup& lookup) {
        flags.out_of_bounds |= lookup.out_of_bounds;
        u64 own_row = 0;
        u32 own_type = F16;
        float own_weight = 0;
        if (lookup.row >= 0) {
            FeatureRows table = p.feature_rows[lookup.feature];
            own_row = (u64)p.rows.row<ADDRESSED>(table.start + lookup.row * table.row_bytes, lookup.position);
            own_type = table.row_type;
            if (p.weighted()) {
                own_weight = batch.weights[lookup.position];
            }
        }
        u32 first = lookup.position - lane_id();
        u32 total = min(WARP, batch.lookups - first) * vectors_per_row;
        for (u32 done = 0; done < total; done += IN_FLIGHT * WARP) {
            PackedVector vectors[IN_FLIGHT] = {};
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) {
                u32 index = done + i * WARP + lane_id();
                u32 owner = min(index / vectors_per_row, WARP - 1);
                u32 column = (index - owner * vectors_per_row) * 8;
                u64 row = shuffle(own_row, owner);
                vectors[i].type = ROW_TYPE == AT_RUN_TIME ? shuffle(own_type, owner) : ROW_TYPE;
                if (p.weighted()) {
                    vectors[i].weight = as_float(shuffle(as_bits(own_weight), owner));
                }
                vectors[i].output_offset = owner * dim + column;
                vectors[i].columns_left = index < total ? (i32)(dim - column) : 0;
                if (row && index < total) {
                    vectors[i].load(p, in_global((const u8*)row), column);
                }
            }
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) {
                u8* to = p.output + ((u64)first * dim + vectors[i].output_offset) * size_of(p.output_type());
                store_vector(to, p.output_type(), p.output_aligned(), vectors[i].columns_left,
                             vectors[i].dequantize(p));
            }
        }
    });
}
