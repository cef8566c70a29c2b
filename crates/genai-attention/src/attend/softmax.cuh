// One warp's online softmax over tiles of keys and values, for `8 * HEAD_TILES` query heads. Scores are in log2 units.
//
// The first MMA is S = Q K^T and the second O^T = V^T P^T, so that a lane's scores become the very probabilities that
// the second wants from it, with no shuffle. The order of a row's elements is free in both, so lane `4 * g + t`
// dequantizes whole fragments: of keys g and g + 8, and of values 2t, 2t + 1 and those 8 further on.
#pragma once
#include "merge.cuh"

// Probabilities are taken relative to a base, which moves only when a score passes it by more than RESCALE_THRESHOLD.
// They are multiplied by PROB_SCALE, so that small ones survive in F16.
constexpr float RESCALE_THRESHOLD = 4;
constexpr float PROB_SCALE = 0x1p11f;

// A head tile is 8 query heads, and HEAD_TILES is a constant of the kernel's variant. A dim tile is 64 columns of a
// row: 8 fragments of 8 elements.
template <u32 DIM_TILES> struct OnlineSoftmax {
    RowFormat row_format;
    // Of head `8 * head_tile + g`.
    Fragment queries[HEAD_TILES][2 * DIM_TILES];
    float score_scale[HEAD_TILES];
    float shift_scale[HEAD_TILES];
    float base[HEAD_TILES];
    // Of that head, over this lane's positions.
    float row_max[HEAD_TILES];
    float row_sum[HEAD_TILES];
    TwoWords probs[HEAD_TILES];
    // The unnormalized output of heads `8 * head_tile + 2t` and the next, in fragment `8 * dim_tile + g`.
    float acc[HEAD_TILES][DIM_TILES][4][4];

    // The lane's quad, and its index in that: `groupID` and `threadID_in_group` of the PTX manual.
    DEVICE static u32 g() { return thread_id() / 4 % 8; }
    DEVICE static u32 t() { return thread_id() % 4; }
    DEVICE static u32 key_fragment(u32 i) { return i / 2 * 8 + 2 * t() + i % 2; }
    DEVICE static u32 position(u32 i) { return i / 2 * 8 + 2 * t() + i % 2; }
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

    // Starts afresh, with `heads` rows of BF16 queries. For F16 they are scaled by a power of two that makes them fit.
    DEVICE void begin(const u16* from, u32 heads, float scale) {
#pragma unroll
        for (u32 head_tile = 0; head_tile < HEAD_TILES; ++head_tile) {
            u32 head = 8 * head_tile + g();
            Raw<8> raw[2 * DIM_TILES];
            float amax = 0;
            float query_sum = 0;
#pragma unroll
            for (u32 i = 0; i < 2 * DIM_TILES; ++i) {
                u32 at = 8 * key_fragment(i);
                raw[i] = load_vector<8>(from + head * row_format.head_dim + at, BF16, true,
                                        head < heads && at < row_format.head_dim ? 8 : 0);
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
            bool subnormal = row_format.format == FormatKind::Int4 && row_format.scales_scores();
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
            score_scale[head_tile] = scale * as_float((exponent - 14) << 23) * (subnormal ? 0x1p24f : 1.0f);
            shift_scale[head_tile] = row_format.scales_scores() ? scale * quad_sum(query_sum) : 0;
            row_max[head_tile] = LOWEST;
            base[head_tile] = LOWEST;
            row_sum[head_tile] = 0;
#pragma unroll
            for (u32 i = 0; i < 16 * DIM_TILES; ++i) {
                acc[head_tile][i / 16][i / 4 % 4][i % 4] = 0;
            }
        }
    }

    // Turns the scores of a tile's first `count` keys into `probs`.
    DEVICE void score_keys(const StagedTile& keys, u32 count) {
        // Rows 8 to 15 of A hold the second half of each query fragment, and each MMA uses one half.
        float dots[HEAD_TILES][2][2][4] = {};
#pragma unroll
        for (u32 i = 0; i < 4 * DIM_TILES; ++i) {
            if (i / 4 * 64 >= row_format.head_dim) {
                break;
            }
            Fragment key = keys.key_fragment(8 * (i % 2) + g(), key_fragment(i / 2));
#pragma unroll
            for (u32 j = 0; j < 2 * HEAD_TILES; ++j) {
                const u32(&q)[4] = queries[j / 2][i / 2].words;
                mma_m16n8k16(row_format.mma_type(), dots[j / 2][i % 2][j % 2], {q[0], q[2], q[1], q[3]},
                             {key.words[j % 2 * 2], key.words[j % 2 * 2 + 1]});
            }
        }
#pragma unroll
        for (u32 head_tile = 0; head_tile < HEAD_TILES; ++head_tile) {
            float scores[4];
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                scores[i] =
                    score_scale[head_tile] * (dots[head_tile][i / 2][0][i % 2] + dots[head_tile][i / 2][1][2 + i % 2]);
                if (!row_format.scales_scores()) {
                    continue;
                }
                u32 header = keys.header(position(i), 0);
                scores[i] = fma(scores[i], half_of(F16, header, 0), shift_scale[head_tile] * half_of(F16, header, 1));
            }
            auto new_max = [&] {
                return fmax(fmax(fmax(scores[0], scores[1]), fmax(scores[2], scores[3])), row_max[head_tile]);
            };
            // Masks a partial tile with minus infinity, and rescales. Most tiles need neither.
            if (WARP != MMA_WARP || warp_ballot(count < TILE || new_max() - base[head_tile] > RESCALE_THRESHOLD)) {
#pragma unroll
                for (u32 i = 0; i < 4; ++i) {
                    scores[i] = position(i) < count ? scores[i] : as_float(0xFF800000);
                }
                row_max[head_tile] = new_max();
                rescale(head_tile);
            }
            row_max[head_tile] = new_max();
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                scores[i] = PROB_SCALE * fast_exp2(scores[i] - base[head_tile]);
            }
            row_sum[head_tile] += (scores[0] + scores[1]) + (scores[2] + scores[3]);
            probs[head_tile] = row_format.mma_type() == BF16
                                   ? TwoWords{to_bf16_pair(scores[0], scores[1]), to_bf16_pair(scores[2], scores[3])}
                                   : TwoWords{to_f16_pair(scores[0], scores[1]), to_f16_pair(scores[2], scores[3])};
        }
    }

    // Moves the base to the maximum score.
    DEVICE void rescale(u32 head_tile) {
        float new_max = quad_max(row_max[head_tile]);
        float correction = fast_exp2(base[head_tile] - new_max);
        base[head_tile] = new_max;
        row_sum[head_tile] *= correction;
        u32 lane = lane_id() / MMA_WARP * MMA_WARP + 8 * t();
        float head_correction[2] = {as_float(shfl_sync(warp(), as_bits(correction), lane)),
                                    as_float(shfl_sync(warp(), as_bits(correction), lane + 4))};
#pragma unroll
        for (u32 i = 0; i < 16 * DIM_TILES; ++i) {
            acc[head_tile][i / 16][i / 4 % 4][i % 4] *= head_correction[i % 2];
        }
    }

    // Adds `probs` times a tile of values to the accumulators.
    DEVICE void accumulate_values(const StagedTile& values) {
#pragma unroll
        for (u32 dim_tile = 0; dim_tile < DIM_TILES; ++dim_tile) {
            if (64 * dim_tile >= row_format.head_dim) {
                break;
            }
            Raw<8> low = values.value_fragment(position(0), 8 * dim_tile + g());
            Raw<8> high = values.value_fragment(position(2), 8 * dim_tile + g());
#pragma unroll
            for (u32 word = 0; word < 4; ++word) {
                FourWords a_fragment = {low.words[2 * word], low.words[2 * word + 1], high.words[2 * word],
                                        high.words[2 * word + 1]};
#pragma unroll
                for (u32 head_tile = 0; head_tile < HEAD_TILES; ++head_tile) {
                    mma_m16n8k16(row_format.mma_type(), acc[head_tile][dim_tile][word], a_fragment, probs[head_tile]);
                }
            }
        }
    }

    // The floats that `store` gives a head: its output, its maximum and its sum. One more avoids bank conflicts.
    DEVICE u32 pitch() const { return row_format.head_dim + 3; }

    DEVICE void store(float* to, u32 heads) {
#pragma unroll
        for (u32 head_tile = 0; head_tile < HEAD_TILES; ++head_tile) {
            rescale(head_tile);
            float sum = quad_sum(row_sum[head_tile]);
            if (t() < 2 && 8 * head_tile + g() < heads) {
                to[(8 * head_tile + g()) * pitch() + row_format.head_dim + t()] = t() ? sum : base[head_tile];
            }
#pragma unroll
            for (u32 i = 0; i < 16 * DIM_TILES; ++i) {
                u32 head = 8 * head_tile + 2 * t() + i % 2;
                u32 at = i / 16 * 64 + 8 * g() + i / 2 % 8;
                if (head < heads && at < row_format.head_dim) {
                    to[head * pitch() + at] = acc[head_tile][i / 16][i / 4 % 4][i % 4];
                }
            }
        }
    }
};
