// Unpooled lookups, as a flat gather that bag lengths cannot unbalance.
//
// Each lane finds the row of one lookup. The warp then decodes those rows as one list of eight-column runs, whose
// output is contiguous, with COPIES runs in flight per lane. Writing the output is the limit.
#pragma once
#include "lookup.cuh"

// Eight columns of a row as they were loaded. Without a row they are zeros.
struct Run {
    u32 words[8];
    u32 header;
    u32 type;
    u32 place;
    i32 count;
    float weight;

    DEVICE void load(const Inference& p, const u8* row, u32 column) {
        u32 bits = bits_of(type);
        const u8* from = row + header_of(type) + column / 8 * bits;
        i32 left = count * bits / 8;
        if (is_scaled(type)) {
            header = p.load_word(row, 4);
        }
        if (type == INT2 && p.aligned()) {
            words[0] = *(const u16*)from;
        } else if (!is_scaled(type)) {
            p.load_words(from, min(bits / 4, 4u), left, words);
        } else {
            words[0] = p.load_word(from, left);
        }
        if (type == INT8 && left > 4) {
            words[1] = p.load_word(from + 4, left - 4);
        }
        if (type == F32 && left > 16) {
            p.load_words(from + 16, 4, left - 16, words + 4);
        }
    }

    template <u32 OWN> DEVICE Floats<8> decode_as(const Inference& p) const {
        u32 bits = min(bits_of(OWN), 8u);
        float scale = from_f16((u16)header) * LIFT;
        float bias = from_f16((u16)(header >> 16));
        Floats<8> values;
#pragma unroll
        for (u32 c = 0; c < 8; ++c) {
            values[c] = is_scaled(OWN) ? fma(code_at(bits, words, c) * scale, code_unit(bits, c), bias)
                                       : float_at(p, OWN, words, c);
            if (p.weighted()) {
                values[c] *= weight;
            }
        }
        return values;
    }

    DEVICE Floats<8> decode(const Inference& p) const {
        if (is_scaled(type)) {
            return type == INT8 ? decode_as<INT8>(p) : type == INT4 ? decode_as<INT4>(p) : decode_as<INT2>(p);
        }
        return type == F16    ? decode_as<F16>(p)
               : type == BF16 ? decode_as<BF16>(p)
               : type == FP8  ? decode_as<FP8>(p)
                              : decode_as<F32>(p);
    }
};

template <u32 THREADS, u32 COPIES> DEVICE void gather(const Inference& p, const Batch& batch, Findings& findings) {
    u32 dim = batch.output_width;
    u32 per_row = (dim + 7) / 8;
    for_each_lookup<THREADS, 1, false>(batch, [&](const Lookup& lookup) {
        findings.faulty |= lookup.bad;
        u64 own_row = 0;
        u32 own_type = F16;
        float own_weight = 0;
        if (lookup.row >= 0) {
            Split split = p.splits[lookup.feature];
            own_row = (u64)p.rows.row<ADDRESSED>(split.start + lookup.row * split.row_bytes, lookup.position);
            own_type = split.type;
            if (p.weighted()) {
                own_weight = batch.weights[lookup.position];
            }
        }
        u32 first = lookup.position - lane_id();
        u32 total = min(WARP, batch.lookups - first) * per_row;
        for (u32 done = 0; done < total; done += COPIES * WARP) {
            Run runs[COPIES] = {};
#pragma unroll
            for (u32 i = 0; i < COPIES; ++i) {
                u32 number = done + i * WARP + lane_id();
                u32 owner = min(number / per_row, WARP - 1);
                u32 column = (number - owner * per_row) * 8;
                u64 row = shuffle(own_row, owner);
                runs[i].type = TYPE == AT_RUN_TIME ? shuffle(own_type, owner) : TYPE;
                if (p.weighted())
                    runs[i].weight = as_float(shuffle(as_bits(own_weight), owner));
                runs[i].place = owner * dim + column;
                runs[i].count = number < total ? (i32)(dim - column) : 0;
                if (row && number < total)
                    runs[i].load(p, in_global((const u8*)row), column);
            }
#pragma unroll
            for (u32 i = 0; i < COPIES; ++i) {
                u8* to = p.output + ((u64)first * dim + runs[i].place) * size_of(p.output_as());
                store_vector(to, p.output_as(), p.output_aligned(), runs[i].count, runs[i].decode(p));
            }
        }
    });
}
