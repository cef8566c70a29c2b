// One team's running softmax over tiles, for `8 * BANDS` query heads. Scores are kept in units of log2.
//
// Scores are queries times keys, and sums are values times weights, so that a lane's scores are the very weights that
// the second product wants from it. The order of a row's elements is free in both, so lane `4 * g + t` decodes whole
// pieces: for scores, of rows g and g + 8; for sums, of rows 2t, 2t + 1 and those 8 further on.
#pragma once
#include "join.cuh"

// Weights are taken relative to a base, which moves only when a score passes it by more than SLACK. They are multiplied
// by WEIGHT_UNIT, so that small ones survive in F16.
constexpr float SLACK = 4;
constexpr float WEIGHT_UNIT = 0x1p11f;

// A block of a row is 8 pieces of 8 elements.
template <u32 BLOCKS, u32 BANDS> struct Softmax {
    Shape shape;
    // Of head `8 * band + g`.
    Piece queries[BANDS][2 * BLOCKS];
    float factor[BANDS];
    float shift_factor[BANDS];
    float base[BANDS];
    // Of that head, over this lane's positions.
    float highest[BANDS];
    float total[BANDS];
    TwoWords weights[BANDS];
    // Of heads `8 * band + 2t` and the next, and of the elements of piece `8 * block + g`.
    float sums[BANDS][BLOCKS][4][4];

    DEVICE static u32 g() { return thread_id() / 4 % 8; }
    DEVICE static u32 t() { return thread_id() % 4; }
    DEVICE static u32 key_piece(u32 i) { return i / 2 * 8 + 2 * t() + i % 2; }
    DEVICE static u32 position(u32 i) { return i / 2 * 8 + 2 * t() + i % 2; }
    DEVICE static Lanes team() { return Group::apart(TEAM).among; }
    DEVICE static float across(float value, u32 distance) {
        return as_float(shfl_xor(team(), as_bits(value), distance));
    }
    DEVICE static float highest_of_four(float value) {
        value = fmax(value, across(value, 1));
        return fmax(value, across(value, 2));
    }

    DEVICE static float sum_of_four(float value) {
        value += across(value, 1);
        return value + across(value, 2);
    }

    // Starts afresh, with `heads` rows of BF16 queries. For F16 they are scaled by a power of two that makes them fit.
    DEVICE void begin(const u16* from, u32 heads, float scale) {
#pragma unroll
        for (u32 band = 0; band < BANDS; ++band) {
            u32 head = 8 * band + g();
            Raw<8> raw[2 * BLOCKS];
            float largest = 0;
            float all = 0;
#pragma unroll
            for (u32 i = 0; i < 2 * BLOCKS; ++i) {
                u32 at = 8 * key_piece(i);
                raw[i] = load_vector<8>(from + head * shape.width + at, BF16, true,
                                        head < heads && at < shape.width ? 8 : 0);
#pragma unroll
                for (u32 e = 0; e < 8; ++e) {
                    float value = raw[i].get(BF16, e);
                    largest = fmax(largest, fmax(value, -value));
                    all += value;
                }
            }
            u32 exponent = shape.type() == BF16 ? 141 : clamp(as_bits(highest_of_four(largest)) >> 23, 64u, 254u);
            float up = as_float((268 - exponent) << 23);
            bool subnormal = shape.format == CACHE_INT4 && shape.scales_products();
#pragma unroll
            for (u32 i = 0; i < 8 * BLOCKS; ++i) {
                auto scaled = [&](u32 half) {
                    float value = shape.format == CACHE_INT4 ? raw[i / 4].get(BF16, i % 4 + 4 * half)
                                                             : raw[i / 4].get(BF16, i % 4 * 2 + half);
                    return value * (subnormal && i % 2 ? up * 0.0625f : up);
                };
                queries[band][i / 4].words[i % 4] =
                    shape.type() == BF16 ? raw[i / 4].words[i % 4] : to_f16_pair(scaled(0), scaled(1));
            }
            factor[band] = scale * as_float((exponent - 14) << 23) * (subnormal ? 0x1p24f : 1.0f);
            shift_factor[band] = shape.scales_products() ? scale * sum_of_four(all) : 0;
            base[band] = highest[band] = LOWEST;
            total[band] = 0;
#pragma unroll
            for (u32 i = 0; i < 16 * BLOCKS; ++i) {
                sums[band][i / 16][i / 4 % 4][i % 4] = 0;
            }
        }
    }

    DEVICE void weigh(const Slot& keys, u32 count) {
        // The upper rows of the left factor hold the second half of each piece, and each product uses one half.
        float products[BANDS][2][2][4] = {};
#pragma unroll
        for (u32 i = 0; i < 4 * BLOCKS; ++i) {
            if (i / 4 * 64 >= shape.width) {
                break;
            }
            Piece key = keys.along(8 * (i % 2) + g(), key_piece(i / 2));
#pragma unroll
            for (u32 j = 0; j < 2 * BANDS; ++j) {
                const u32(&q)[4] = queries[j / 2][i / 2].words;
                mma_m16n8k16(shape.type(), products[j / 2][i % 2][j % 2], {q[0], q[2], q[1], q[3]},
                             {key.words[j % 2 * 2], key.words[j % 2 * 2 + 1]});
            }
        }
#pragma unroll
        for (u32 band = 0; band < BANDS; ++band) {
            float scores[4];
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                scores[i] = factor[band] * (products[band][i / 2][0][i % 2] + products[band][i / 2][1][2 + i % 2]);
                if (!shape.scales_products()) {
                    continue;
                }
                u32 header = keys.header(position(i), 0);
                scores[i] = fma(scores[i], half_of(F16, header, 0), shift_factor[band] * half_of(F16, header, 1));
            }
            auto top = [&] {
                return fmax(fmax(fmax(scores[0], scores[1]), fmax(scores[2], scores[3])), highest[band]);
            };
            if (WARP != TEAM || warp_ballot(count < TILE || top() - base[band] > SLACK)) {
#pragma unroll
                for (u32 i = 0; i < 4; ++i) {
                    scores[i] = position(i) < count ? scores[i] : as_float(0xFF800000);
                }
                highest[band] = top();
                rebase(band);
            }
            highest[band] = top();
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                scores[i] = WEIGHT_UNIT * fast_exp2(scores[i] - base[band]);
            }
            total[band] += (scores[0] + scores[1]) + (scores[2] + scores[3]);
            weights[band] = shape.type() == BF16
                                ? TwoWords{to_bf16_pair(scores[0], scores[1]), to_bf16_pair(scores[2], scores[3])}
                                : TwoWords{to_f16_pair(scores[0], scores[1]), to_f16_pair(scores[2], scores[3])};
        }
    }

    // Moves the base to the highest score.
    DEVICE void rebase(u32 band) {
        float top = highest_of_four(highest[band]);
        float kept = fast_exp2(base[band] - top);
        base[band] = top;
        total[band] *= kept;
        u32 lane = lane_id() / TEAM * TEAM + 8 * t();
        float of_head[2] = {as_float(shfl_sync(team(), as_bits(kept), lane)),
                            as_float(shfl_sync(team(), as_bits(kept), lane + 4))};
#pragma unroll
        for (u32 i = 0; i < 16 * BLOCKS; ++i) {
            sums[band][i / 16][i / 4 % 4][i % 4] *= of_head[i % 2];
        }
    }

    DEVICE void add(const Slot& values) {
#pragma unroll
        for (u32 block = 0; block < BLOCKS; ++block) {
            if (64 * block >= shape.width) {
                break;
            }
            Raw<8> low = values.across(position(0), 8 * block + g());
            Raw<8> high = values.across(position(2), 8 * block + g());
#pragma unroll
            for (u32 word = 0; word < 4; ++word) {
                FourWords left = {low.words[2 * word], low.words[2 * word + 1], high.words[2 * word],
                                  high.words[2 * word + 1]};
#pragma unroll
                for (u32 band = 0; band < BANDS; ++band) {
                    mma_m16n8k16(shape.type(), sums[band][block][word], left, weights[band]);
                }
            }
        }
    }

    // The floats that `store` gives a head: its sums, its highest score and its total. The odd one spreads the banks.
    DEVICE u32 pitch() const { return shape.width + 3; }

    DEVICE void store(float* to, u32 heads) {
#pragma unroll
        for (u32 band = 0; band < BANDS; ++band) {
            rebase(band);
            float all = sum_of_four(total[band]);
            if (t() < 2 && 8 * band + g() < heads) {
                to[(8 * band + g()) * pitch() + shape.width + t()] = t() ? all : base[band];
            }
#pragma unroll
            for (u32 i = 0; i < 16 * BLOCKS; ++i) {
                u32 head = 8 * band + 2 * t() + i % 2;
                u32 at = i / 16 * 64 + 8 * g() + i / 2 % 8;
                if (head < heads && at < shape.width) {
                    to[head * pitch() + at] = sums[band][i / 16][i / 4 % 4][i % 4];
                }
            }
        }
    }
};
