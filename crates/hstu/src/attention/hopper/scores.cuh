// What happens between a step's GEMMs: the bias, the mask and the score function, on wgmma's accumulators.
#pragma once
#include "results.cuh"
#include "softmax.cuh"

constexpr u32 MINUS_INFINITY_BITS = 0xFF800000;

// A thread has `STEP / 4` columns in each of two rows.
constexpr u32 THREAD_COLUMNS = STEP / 4;
typedef u32 Scores[2 * THREAD_COLUMNS];
DEVICE u32 row_of_score(u32 i) { return i / 2 % 2; }
DEVICE u32 score_index(u32 half, u32 column) { return column / 2 * 4 + 2 * half + column % 2; }

// For each of the thread's rows, a bit for each of its columns that the mask lets through.
struct Visibility {
    u32 bits[2];

    // Rows past the sequence get its last row's bits.
    template <bool BY_KEY> DEVICE void find(const HopperParams& p, const Task& task, u32 consumer, i32 step) {
        Mask mask = {p.problem.rule, task.sequence};
        ListedMask listed = {p.problem.rule, task.sequence.query_start, task.head};
        i32 first = task.walk[step] + lane_id() % 4 * 2;
        i32 last_row = tokens_of(task.sequence, BY_KEY).count - 1;
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            i32 row = min<i32>(task.first_row_of(consumer) + wgmma_row() + 8 * half, last_row);
            IntervalSet set = columns_of(mask, {row, row + 1}, BY_KEY);
            bits[half] = bits_of(set.parts[0], first) | bits_of(set.parts[1], first) | bits_of(set.parts[2], first);
            if (LISTED) {
                bits[half] &= BY_KEY ? listed_queries(listed, row, first, bits[half]) : listed_keys(listed, row, first);
            }
        }
    }

    // The compiler turns a plain selection into three instructions, and this into one.
    template <u32 FILLER> DEVICE void hide(Scores& scores) const {
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
#pragma unroll
            for (u32 column = 0; column < THREAD_COLUMNS; ++column) {
                asm("{ .reg .pred p; .reg .b32 t; and.b32 t, %1, %2; setp.ne.b32 p, t, 0; selp.b32 %0, %0, %3, p; }"
                    : "+r"(scores[score_index(half, column)])
                    : "r"(bits[half]), "r"(1u << column), "n"(FILLER));
            }
        }
    }

  private:
    // The thread has two of every eight columns, from `first` on.
    DEVICE static u32 bits_below(i32 limit, i32 first) {
        u32 distance = clamp<i32>(limit, first, first + STEP) - first;
        u32 bits;
        asm("bmsk.clamp.b32 %0, 0, %1;" : "=r"(bits) : "r"(distance / 8 * 2 + min(distance % 8, 2u)));
        return bits;
    }

    DEVICE static u32 bits_of(Interval columns, i32 first) {
        return bits_below(columns.end, first) & ~bits_below(columns.begin, first);
    }

    DEVICE static u32 listed_keys(const ListedMask& listed, i32 query, i32 first) {
        u32 found = 0;
        for (u32 number = 0; number < listed.rule.intervals; ++number) {
            found |= bits_of(listed.interval(query, number), first);
        }
        return found;
    }

    // Only the queries among `candidates` are sure to be inside the sequence.
    DEVICE static u32 listed_queries(const ListedMask& listed, i32 key, i32 first, u32 candidates) {
        u32 found = 0;
        for (u32 number = 0; number < listed.rule.intervals; ++number) {
#pragma unroll 8
            for (u32 column = 0; column < THREAD_COLUMNS; ++column) {
                i32 query = candidates >> column & 1 ? first + column / 2 * 8 + column % 2 : 0;
                found |= listed.interval(query, number).has(key) << column;
            }
        }
        return found;
    }
};

// The box's rows are queries, whichever the scores' are.
template <bool BY_KEY> DEVICE void add_bias(Scores& scores, u32 box) {
#pragma unroll
    for (u32 k = 0; k < STEP / 16; ++k) {
        Raw<8> bias;
        if (BY_KEY) {
            u32 query = 16 * k + lane_id() / 16 * 8 + lane_id() % 8;
            u32 chunk = warp_row() / 8 + lane_id() / 8 % 2;
            ldmatrix_x4_trans(bias.words, box + query * ROW_BYTES + (chunk ^ query % 8) * 16);
        } else {
            ldmatrix_x4(bias.words, fragment_address(box, k));
        }
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            scores[8 * k + i] = as_bits(as_float(scores[8 * k + i]) + bias.get(DTYPE, i));
        }
    }
}

// A score function turns `scores` into weights, and `gradients`, those of the weights, into those of the scores. It
// leaves constant factors to the end.
//
// With h = x / 2 and t = tanh(h), silu(x) = h + h t, and twice its derivative is 1 + t + h (1 - t^2).
template <Pass PASS> struct Silu {
    static constexpr u32 HIDDEN_SCORE = 0;
    static constexpr float GRADIENT_SCALE = 0.5f;

    DEVICE Silu(const HopperParams&, const Task&, i32) {}

    DEVICE void apply(const HopperParams& p, Scores& scores, Scores& gradients, FirstRing) {
        float half_alpha = 0.5f * p.problem.alpha;
#pragma unroll
        for (u32 i = 0; i < 2 * THREAD_COLUMNS; ++i) {
            float h = as_float(scores[i]) * half_alpha;
            float t;
            asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(h));
            if (sums_weights(PASS)) {
                scores[i] = as_bits(fma(h, t, h));
            }
            if (sums_gradients(PASS)) {
                float gradient = as_float(gradients[i]);
                gradients[i] = as_bits(fma(gradient, fma(h, fma(-t, t, 1.0f), t), gradient));
            }
        }
    }

    template <u32 COUNT> DEVICE void rescale(u32 (&)[COUNT]) const {}

    // The factors of the weights in the thread's rows, of which `row` is the first. In a pass by key, all queries have
    // the same.
    DEVICE RowScales finish(const HopperParams& p, const Task& task, i32 row) const {
        RowScales scales = {{p.problem.scale, p.problem.scale}};
        if (p.problem.query_scales) {
#pragma unroll
            for (u32 half = 0; half < 2; ++half) {
                i32 query = min<i32>(row + 8 * half, task.sequence.queries - 1);
                scales.at[half] *= p.problem.query_scale(by_key(PASS) ? 0 : task.sequence.query_start + query);
            }
        }
        return scales;
    }
};

// In base 2. It is finite even for a query that sees nothing, so that no difference from it is NaN.
DEVICE float finite_exponent(float value, float factor) { return fmax(value * factor, -3e38f); }

// The forward pass of a softmax, which keeps each row's largest score so far. `alpha` is positive.
struct OnlineSoftmax {
    static constexpr u32 HIDDEN_SCORE = MINUS_INFINITY_BITS;
    static constexpr float GRADIENT_SCALE = 1.0f;
    float largest[2] = {-3e38f, -3e38f};
    // Of this thread's columns.
    float sums[2] = {};
    float corrections[2];

    DEVICE OnlineSoftmax(const HopperParams&, const Task&, i32) {}

    DEVICE void apply(const HopperParams& p, Scores& scores, Scores&, FirstRing) {
        float factor = p.problem.alpha * LOG2_E;
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            float found = minus_infinity();
#pragma unroll
            for (u32 column = 0; column < THREAD_COLUMNS; ++column) {
                found = fmax(found, as_float(scores[score_index(half, column)]));
            }
            found = fmax(found, as_float(shfl_xor(ALL_LANES, as_bits(found), 1)));
            found = fmax(found, as_float(shfl_xor(ALL_LANES, as_bits(found), 2)));
            found = fmax(found * factor, largest[half]);
            corrections[half] = fast_exp2(largest[half] - found);
            largest[half] = found;
            sums[half] *= corrections[half];
        }
#pragma unroll
        for (u32 i = 0; i < 2 * THREAD_COLUMNS; ++i) {
            float weight = fast_exp2(fma(as_float(scores[i]), factor, -largest[row_of_score(i)]));
            sums[row_of_score(i)] += weight;
            scores[i] = as_bits(weight);
        }
    }

    // Brings the sum over the earlier steps to the scale of the last `apply`.
    template <u32 COUNT> DEVICE void rescale(u32 (&acc)[COUNT]) const {
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i) {
            acc[i] = as_bits(as_float(acc[i]) * corrections[row_of_score(i)]);
        }
    }

    DEVICE RowScales finish(const HopperParams& p, const Task& task, i32 row) const {
        RowScales scales;
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            float sum = Group::together(4).sum(sums[half]);
            scales.at[half] = sum == 0.0f ? 0.0f : fast_div(p.problem.scale, sum);
            i32 query = row + 8 * half;
            if (query < task.sequence.queries && lane_id() % 4 == 0) {
                u64 at = p.problem.statistic(task.sequence.query_start + query, task.head);
                p.problem.log_sums[at] = log_sum_of(largest[half], sum);
            }
        }
        return scales;
    }
};

// A backward pass of a softmax, which knows each query's sum.
template <Pass PASS> struct KnownSoftmax {
    static constexpr u32 HIDDEN_SCORE = MINUS_INFINITY_BITS;
    static constexpr float GRADIENT_SCALE = 1.0f;
    // Where the rows are queries.
    float log_sums[2];
    float deltas[2];

    DEVICE KnownSoftmax(const HopperParams& p, const Task& task, i32 row) {
#pragma unroll
        for (u32 half = 0; half < 2 && !by_key(PASS); ++half) {
            i32 query = clamp<i32>(row + 8 * half, 0, task.sequence.queries - 1);
            u64 at = p.problem.statistic(task.sequence.query_start + query, task.head);
            log_sums[half] = p.problem.log_sums[at];
            deltas[half] = p.problem.deltas[at];
        }
    }

    DEVICE void apply(const HopperParams& p, Scores& scores, Scores& gradients, FirstRing stage) {
        float factor = p.problem.alpha * LOG2_E;
        const ColumnStatistics& of_columns = statistics_in(stage);
#pragma unroll
        for (u32 i = 0; i < 2 * THREAD_COLUMNS; ++i) {
            u32 column = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
            float log_sum = by_key(PASS) ? of_columns.log_sums[column] : log_sums[row_of_score(i)];
            float weight = fast_exp2(fma(as_float(scores[i]), factor, -finite_exponent(log_sum, LOG2_E)));
            if (sums_weights(PASS)) {
                scores[i] = as_bits(weight);
            }
            if (sums_gradients(PASS)) {
                float delta = by_key(PASS) ? of_columns.deltas[column] : deltas[row_of_score(i)];
                gradients[i] = as_bits(weight * (as_float(gradients[i]) - delta));
            }
        }
    }

    template <u32 COUNT> DEVICE void rescale(u32 (&)[COUNT]) const {}

    DEVICE RowScales finish(const HopperParams& p, const Task&, i32) const {
        return {{p.problem.scale, p.problem.scale}};
    }
};

template <Pass PASS, bool IS_SOFTMAX = SOFTMAX> struct ScoreFunctionOf {
    using Type = Silu<PASS>;
};
template <Pass PASS> struct ScoreFunctionOf<PASS, true> {
    using Type = KnownSoftmax<PASS>;
};
template <> struct ScoreFunctionOf<Pass::Output, true> {
    using Type = OnlineSoftmax;
};
