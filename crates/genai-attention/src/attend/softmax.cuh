// One warp's online softmax over tiles of keys and values, for `8 * HEAD_TILES` query heads. Scores are in log2 units.
//
// The first MMA is S^T = K Q^T and the second O^T = V^T P^T, so that eight heads fill both. The order of a row's
// elements is free in both, so lane `4 * g + t` dequantizes whole fragments: of keys g and g + 8, and of values 2t,
// 2t + 1 and those 8 further on.
#pragma once
#include "merge.cuh"

// Probabilities are taken relative to a base, which moves only when a score passes it by more than RESCALE_THRESHOLD.
// They enter the MMA multiplied by up to MAX_GAIN, so that small ones survive in F16.
constexpr float RESCALE_THRESHOLD = 4;
constexpr float MAX_GAIN = 0x1p11f;

DEVICE float inverse_of_power(float power_of_two) { return as_float(0x7F000000 - as_bits(power_of_two)); }
DEVICE float magnitude(float value) { return as_float(as_bits(value) & 0x7FFFFFFF); }

// A head tile is 8 query heads, and HEAD_TILES is a constant of the kernel's variant. A dim tile is 64 columns of a
// row: 8 fragments of 8 elements.
template <u32 DIM_TILES> struct OnlineSoftmax {
    struct Head {
        float score_scale;
        // What a key's shift adds to the score.
        float shift_scale;
        float base;
        // These three are over this lane's positions. The last is the weighted sum of the values' shifts.
        float max;
        float sum;
        float shift_sum;
    };

    RowFormat row_format;
    // Of head `8 * head_tile + g`.
    Fragment queries[HEAD_TILES][2 * DIM_TILES];
    // Head `8 * head_tile + 2t` and the next.
    Head heads[HEAD_TILES][2];
    // Of those two heads, at position g and then at g + 8.
    float probs[HEAD_TILES][4];
    // For bare codes: the power of two by which `acc` is too large. No scale so far, times this, is above MAX_GAIN.
    float gain;
    // The unnormalized output of heads `8 * head_tile + 2t` and the next, in fragment `8 * dim_tile + g`.
    float acc[HEAD_TILES][DIM_TILES][4][4];

    // The lane's quad, and its index in that: `groupID` and `threadID_in_group` of the PTX manual.
    DEVICE static u32 g() { return thread_id() / 4 % 8; }
    DEVICE static u32 t() { return thread_id() % 4; }
    DEVICE static u32 key_fragment(u32 i) { return i / 2 * 8 + 2 * t() + i % 2; }
    DEVICE static u32 position(u32 i) { return i / 2 * 8 + g(); }
    DEVICE static Lanes warp() { return Group::apart(MMA_WARP).among; }
    DEVICE static float shfl_xor_float(float value, u32 distance) {
        return as_float(shfl_xor(warp(), as_bits(value), distance));
    }
    DEVICE static float quad_max(float value) {
        value = fmax(value, shfl_xor_float(value, 1));
        return fmax(value, shfl_xor_float(value, 2));
    }

    DEVICE static float quad_sum(float value) {
        value += shfl_xor_float(value, 1);
        return value + shfl_xor_float(value, 2);
    }

    // Among the lanes that have the same heads.
    DEVICE static float max_over_positions(float value) {
        value = fmax(value, shfl_xor_float(value, 4));
        value = fmax(value, shfl_xor_float(value, 8));
        return fmax(value, shfl_xor_float(value, 16));
    }

    DEVICE static float sum_over_positions(float value) {
        value += shfl_xor_float(value, 4);
        value += shfl_xor_float(value, 8);
        return value + shfl_xor_float(value, 16);
    }

    // Where a vote would span two MMA warps, they both take the rare path.
    DEVICE static bool any(bool vote) { return WARP != MMA_WARP || warp_ballot(vote); }

    // From the quad that holds the query of head `2t + e`.
    DEVICE static float of_head(float value, u32 e) {
        return as_float(shfl_sync(warp(), as_bits(value), lane_id() / MMA_WARP * MMA_WARP + 8 * t() + 4 * e));
    }

    struct RawQueries {
        Raw<8> fragments[HEAD_TILES][2 * DIM_TILES];
    };

    // This lane's share of `count` rows of BF16.
    DEVICE RawQueries load_queries(const u16* from, u32 count) const {
        RawQueries raw;
#pragma unroll
        for (u32 i = 0; i < HEAD_TILES * 2 * DIM_TILES; ++i) {
            u32 head = i / (2 * DIM_TILES) * 8 + g();
            u32 at = 8 * key_fragment(i % (2 * DIM_TILES));
            raw.fragments[i / (2 * DIM_TILES)][i % (2 * DIM_TILES)] = load_vector<8>(
                from + head * row_format.head_dim + at, BF16, true, head < count && at < row_format.head_dim ? 8 : 0);
        }
        return raw;
    }

    // Starts afresh. For F16 the queries are scaled by a power of two that makes them fit.
    DEVICE void begin(const RawQueries& raw_queries, float scale) {
        // The least F16 is 2^-24.
        gain = MAX_GAIN * 0x1p24f;
#pragma unroll
        for (u32 head_tile = 0; head_tile < HEAD_TILES; ++head_tile) {
            const Raw<8>* raw = raw_queries.fragments[head_tile];
            float amax = 0;
            float query_sum = 0;
#pragma unroll
            for (u32 i = 0; i < 2 * DIM_TILES; ++i) {
#pragma unroll
                for (u32 e = 0; e < 8; ++e) {
                    float value = raw[i].get(BF16, e);
                    amax = fmax(amax, fmax(value, -value));
                    query_sum += value;
                }
            }
            // `query_scale` is 2^(141 - exponent), which brings the amax to below 2^15. `score_scale` undoes it.
            u32 exponent = row_format.mma_type() == BF16 ? 141 : clamp(as_bits(quad_max(amax)) >> 23, 64u, 254u);
            float query_scale = as_float((268 - exponent) << 23);
            bool subnormal = row_format.has_subnormal_codes();
#pragma unroll
            for (u32 i = 0; i < 8 * DIM_TILES; ++i) {
                auto scaled = [&](u32 half) {
                    float value = row_format.format == FormatKind::Int4 ? raw[i / 4].get(BF16, i % 4 + 4 * half)
                                                                        : raw[i / 4].get(BF16, i % 4 * 2 + half);
                    return value * (subnormal && i % 2 ? query_scale * 0.0625f : query_scale);
                };
                queries[head_tile][i / 4].words[i % 4] =
                    row_format.mma_type() == BF16 ? raw[i / 4].words[i % 4] : to_f16_pair(scaled(0), scaled(1));
            }
            float score_scale = scale * as_float((exponent - 14) << 23) * (subnormal ? 0x1p24f : 1.0f);
            float shift_scale = row_format.has_bare_codes() ? scale * quad_sum(query_sum) : 0;
#pragma unroll
            for (u32 e = 0; e < 2; ++e) {
                heads[head_tile][e] = {of_head(score_scale, e), of_head(shift_scale, e), LOWEST, LOWEST, 0, 0};
            }
#pragma unroll
            for (u32 i = 0; i < 16 * DIM_TILES; ++i) {
                acc[head_tile][i / 16][i / 4 % 4][i % 4] = 0;
            }
        }
    }

    // Turns the scores of a tile's first `count` keys into `probs`.
    DEVICE void score_keys(const StagedTile& keys, u32 count) {
        // Each fragment makes two MMAs, which have accumulators of their own so that they overlap.
        float dots[HEAD_TILES][2][4] = {};
#pragma unroll
        for (u32 i = 0; i < 2 * DIM_TILES; ++i) {
            if (i / 2 * 64 >= row_format.head_dim) {
                break;
            }
            Fragment low = keys.key_fragment(g(), key_fragment(i));
            Fragment high = keys.key_fragment(g() + 8, key_fragment(i));
#pragma unroll
            for (u32 j = 0; j < 2 * HEAD_TILES; ++j) {
                u32 word = j % 2 * 2;
                const u32(&q)[4] = queries[j / 2][i].words;
                mma_m16n8k16(row_format.mma_type(), dots[j / 2][j % 2],
                             {low.words[word], high.words[word], low.words[word + 1], high.words[word + 1]},
                             {q[word], q[word + 1]});
            }
        }
        bool has_grown = count < TILE;
#pragma unroll
        for (u32 i = 0; i < 4 * HEAD_TILES; ++i) {
            const Head& head = heads[i / 4][i % 2];
            float& score = probs[i / 4][i % 4];
            score = head.score_scale * (dots[i / 4][0][i % 4] + dots[i / 4][1][i % 4]);
            if (row_format.has_bare_codes()) {
                u32 header = keys.header(position(i % 4), 0);
                score = fma(score, half_of(F16, header, 0), head.shift_scale * half_of(F16, header, 1));
            }
        }
#pragma unroll
        for (u32 i = 0; i < 2 * HEAD_TILES; ++i) {
            has_grown |= max_score(i / 2, i % 2) - heads[i / 2][i % 2].base > RESCALE_THRESHOLD;
        }
        // Masks a partial tile with minus infinity, and rescales. Most tiles need neither.
        if (any(has_grown)) {
#pragma unroll
            for (u32 i = 0; i < 4 * HEAD_TILES; ++i) {
                probs[i / 4][i % 4] = position(i % 4) < count ? probs[i / 4][i % 4] : as_float(0xFF800000);
            }
#pragma unroll
            for (u32 i = 0; i < 2 * HEAD_TILES; ++i) {
                rescale(i / 2, i % 2, max_score(i / 2, i % 2));
            }
        }
#pragma unroll
        for (u32 i = 0; i < 2 * HEAD_TILES; ++i) {
            Head& head = heads[i / 2][i % 2];
            float* own = probs[i / 2] + i % 2;
            head.max = max_score(i / 2, i % 2);
            own[0] = fast_exp2(own[0] - head.base);
            own[2] = fast_exp2(own[2] - head.base);
            head.sum += own[0] + own[2];
        }
    }

    // Of this lane's positions so far, while `probs` still holds scores.
    DEVICE float max_score(u32 head_tile, u32 e) const {
        return fmax(fmax(probs[head_tile][e], probs[head_tile][2 + e]), heads[head_tile][e].max);
    }

    // Moves a head's base to its maximum score.
    DEVICE void rescale(u32 head_tile, u32 e, float lane_max) {
        Head& head = heads[head_tile][e];
        float new_base = max_over_positions(lane_max);
        float correction = fast_exp2(head.base - new_base);
        head.base = new_base;
        head.sum *= correction;
        head.shift_sum *= correction;
        scale_output(head_tile, e, correction);
    }

    DEVICE void scale_output(u32 head_tile, u32 e, float factor) {
#pragma unroll
        for (u32 i = 0; i < 8 * DIM_TILES; ++i) {
            acc[head_tile][i / 8][i / 2 % 4][i % 2 * 2 + e] *= factor;
        }
    }

    // Lowers the gain if a scale of this tile needs that, and leaves room for scales twice as large.
    DEVICE void fit_gain(float largest_scale) {
        if (!any(largest_scale * gain > MAX_GAIN)) {
            return;
        }
        // The bounds are those of finite F16 numbers.
        float largest = min(fmax(max_over_positions(largest_scale), 0x1p-24f), 0x1p15f);
        float new_gain = min(gain, MAX_GAIN / 4 * inverse_of_power(as_float(as_bits(largest) & 0x7F800000)));
#pragma unroll
        for (u32 i = 0; i < 2 * HEAD_TILES; ++i) {
            scale_output(i / 2, i % 2, new_gain * inverse_of_power(gain));
        }
        gain = new_gain;
    }

    // The probabilities as the second MMA's B. Those of bare codes take their rows' scales with them.
    DEVICE void weigh(const StagedTile& values, TwoWords (&weights)[HEAD_TILES]) {
        float factors[2] = {MAX_GAIN, MAX_GAIN};
        if (row_format.has_bare_codes()) {
            u32 headers[2] = {values.header(g(), 0), values.header(g() + 8, 0)};
            float scales[2] = {half_of(F16, headers[0], 0), half_of(F16, headers[1], 0)};
            fit_gain(fmax(magnitude(scales[0]), magnitude(scales[1])));
            factors[0] = scales[0] * gain;
            factors[1] = scales[1] * gain;
#pragma unroll
            for (u32 i = 0; i < 4 * HEAD_TILES; ++i) {
                float& shift_sum = heads[i / 4][i % 2].shift_sum;
                shift_sum = fma(probs[i / 4][i % 4], half_of(F16, headers[i / 2 % 2], 1), shift_sum);
            }
        }
#pragma unroll
        for (u32 head_tile = 0; head_tile < HEAD_TILES; ++head_tile) {
            auto eight_positions = [&](u32 h) {
                float first = probs[head_tile][2 * h] * factors[h];
                float second = probs[head_tile][2 * h + 1] * factors[h];
                return transpose_8x8(row_format.mma_type() == BF16 ? to_bf16_pair(first, second)
                                                                   : to_f16_pair(first, second));
            };
            weights[head_tile] = {eight_positions(0), eight_positions(1)};
        }
    }

    // Adds `probs` times a tile of values to the accumulators.
    DEVICE void accumulate_values(const StagedTile& values) {
        TwoWords weights[HEAD_TILES];
        weigh(values, weights);
#pragma unroll
        for (u32 dim_tile = 0; dim_tile < DIM_TILES; ++dim_tile) {
            if (64 * dim_tile >= row_format.head_dim) {
                break;
            }
            Raw<8> low = values.value_fragment(2 * t(), 8 * dim_tile + g());
            Raw<8> high = values.value_fragment(2 * t() + 8, 8 * dim_tile + g());
#pragma unroll
            for (u32 word = 0; word < 4; ++word) {
                FourWords a_fragment = {low.words[2 * word], low.words[2 * word + 1], high.words[2 * word],
                                        high.words[2 * word + 1]};
#pragma unroll
                for (u32 head_tile = 0; head_tile < HEAD_TILES; ++head_tile) {
                    mma_m16n8k16(row_format.mma_type(), acc[head_tile][dim_tile][word], a_fragment, weights[head_tile]);
                }
            }
        }
    }

    // The floats that `store` gives a head: its output, its maximum and its sum, up to a multiple of 16 bytes.
    DEVICE u32 pitch() const { return row_format.head_dim + 4; }

    DEVICE void store(float* to, u32 count) {
        float unit = inverse_of_power(row_format.has_bare_codes() ? gain : MAX_GAIN);
        float even_unit = row_format.has_subnormal_codes() ? unit * 0x1p24f : unit;
        float odd_unit = row_format.has_subnormal_codes() ? unit * 0x1p20f : unit;
#pragma unroll
        for (u32 i = 0; i < 2 * HEAD_TILES; ++i) {
            const Head& head = heads[i / 2][i % 2];
            u32 index = 8 * (i / 2) + 2 * t() + i % 2;
            float max = max_over_positions(head.max);
            float correction = fast_exp2(head.base - max);
            float sum = correction * sum_over_positions(head.sum);
            float shift_sum = row_format.has_bare_codes() ? correction * sum_over_positions(head.shift_sum) : 0;
            if (g() == 0 && index < count) {
                *(SoftmaxStats*)(to + index * pitch() + row_format.head_dim) = {max, sum};
            }
#pragma unroll
            for (u32 dim_tile = 0; dim_tile < DIM_TILES; ++dim_tile) {
                Floats<8> output;
#pragma unroll
                for (u32 j = 0; j < 8; ++j) {
                    output[j] = fma(acc[i / 2][dim_tile][j / 2][j % 2 * 2 + i % 2] * (j % 2 ? odd_unit : even_unit),
                                    correction, shift_sum);
                }
                u32 column = 64 * dim_tile + 8 * g();
                if (index < count && column < row_format.head_dim) {
                    store_vector<8>(to + index * pitch() + column, F32, true, 8, output);
                }
            }
        }
    }
};
