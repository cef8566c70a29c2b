// The split-K reduction: merges the partial results of the blocks that have shared a sequence, and writes the output.
//
// It is a tree with a fan-in of 8 or 16. Each node is merged, in the order of its splits, by whichever block arrives
// there last. So nothing waits, and the result does not depend on timing.
#pragma once
#include "arrival.cuh"
#include "tiles.cuh"

constexpr float LOWEST = -0x1.FFFFFEp127f;
constexpr float LN_2 = 0.69314718f;

// The maximum score in log2 units, and the sum of `exp2(score - max)`.
struct alignas(8) SoftmaxStats {
    float max;
    float sum;
};

// Eight columns of one head's unnormalized output.
struct Partial {
    SoftmaxStats stats;
    Floats<8> acc;

    DEVICE static Partial empty() { return {{LOWEST, 0}, {}}; }

    // Merges `load(0)` to `load(count - 1)`.
    template <u32 IN_FLIGHT, class Load> DEVICE static Partial merge(u32 count, Load load) {
        Partial merged = empty();
#pragma unroll 1
        for (u32 first = 0; first < count; first += IN_FLIGHT) {
            Partial loaded[IN_FLIGHT + 1] = {merged};
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) {
                loaded[i + 1] = load(min(first + i, count - 1));
            }
            merged = empty();
#pragma unroll
            for (const Partial& one : loaded) {
                merged.stats.max = fmax(merged.stats.max, one.stats.max);
            }
#pragma unroll
            for (u32 j = 0; j <= IN_FLIGHT; ++j) {
                const Partial& one = loaded[j];
                float correction = first + j <= count ? fast_exp2(one.stats.max - merged.stats.max) : 0;
                merged.stats.sum = fma(correction, one.stats.sum, merged.stats.sum);
#pragma unroll
                for (u32 i = 0; i < 8; ++i) {
                    merged.acc[i] = fma(correction, one.acc[i], merged.acc[i]);
                }
            }
        }
        return merged;
    }
};

struct Results {
    FIELDS(Results);

    DEVICE void store_split(u32 sequence, u32 split, u32 head, u32 head_dim, u32 column, const Partial& partial) const {
        store_vector<8>(sums + ((mul_wide(sequence, splits) + split) * heads + head) * head_dim + column, F32, true, 8,
                        partial.acc);
        if (column) {
            return;
        }
        float* to = statistics + (2 * mul_wide(sequence, splits) + split) * heads + head;
        to[0] = partial.stats.sum == 0 ? LOWEST : partial.stats.max * LN_2;
        to[splits * heads] = partial.stats.sum;
    }

    DEVICE void store(u32 sequence, u32 head, u32 head_dim, u32 column, const Partial& partial) const {
        Floats<8> mean;
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            mean[i] = partial.stats.sum == 0 ? 0 : fast_div(partial.acc[i], partial.stats.sum);
        }
        store_vector<8>(output + mul_wide(sequence * heads + head, head_dim) + column, BF16, true, 8, mean);
        if (splits) {
            store_split(sequence, 0, head, head_dim, column, partial);
        }
    }

    // The whole grid calls this.
    DEVICE void clear_later_splits(u32 sequences, u32 head_dim) const {
        for (u32 row = block_id(); splits > 1 && row < sequences * (splits - 1); row += block_count()) {
#pragma unroll 1
            for (u32 at = 8 * thread_id(); at < heads * head_dim; at += 8 * THREADS) {
                store_split(row / (splits - 1), 1 + row % (splits - 1), at / head_dim, head_dim, at % head_dim,
                            Partial::empty());
            }
        }
    }
};

STRUCT(Workspace);

// One head group's work on a sequence that is split among blocks. Split `i` is that of block
// `first_block + i * block_stride`.
struct SplitSequence {
    u32 sequence;
    u32 first_head;
    u32 heads;
    u32 head_dim;
    u32 first_block;
    u32 block_stride;
    u32 splits;
    u32 own_split;

    // The whole block calls this. `own_partial(head, column)` is its own result, and `is_last` is in shared memory.
    template <class OwnPartial>
    DEVICE void finish(const Results& results, const Workspace& workspace, u32& is_last, OwnPartial own_partial) const {
        auto partial_of = [&](u32 split) {
            return workspace.partials + (2 * (first_block + split * block_stride) + (split == 0)) * PARTIAL_FLOATS;
        };
        auto store = [&](bool is_final, u32 split, u32 at, const Partial& partial) {
            if (is_final) {
                return results.store(sequence, first_head + at / head_dim, head_dim, at % head_dim, partial);
            }
            store_vector<8>(partial_of(split) + at, F32, true, 8, partial.acc);
            if (at % head_dim == 0) {
                ((SoftmaxStats*)(partial_of(split) + heads * head_dim))[at / head_dim] = partial.stats;
            }
        };
        for (u32 at = 8 * thread_id(); at < heads * head_dim; at += 8 * THREADS) {
            store(splits == 1, own_split, at, own_partial(at / head_dim, at % head_dim));
        }
        // Eight children are loaded at a time, so smaller nodes are faster where they add no level.
        u32 fan_in = FAN_IN < splits && splits <= FAN_IN * FAN_IN / 4 ? FAN_IN / 2 : FAN_IN;
        // A node's children are `span` splits apart, and its result replaces that of the first.
        for (u32 level = 0, span = 1; span < splits; ++level, span *= fan_in) {
            u32 first = own_split & -(span * fan_in);
            u32 children = min((splits - first + span - 1) / span, fan_in);
            if (children == 1) {
                continue;
            }
            u32* arrivals = workspace.arrivals + (first_block + first * block_stride) * MERGE_LEVELS + level;
            if (!arrives_last(is_last, arrivals, children)) {
                return;
            }
            // A pass takes whole heads, since a head's statistics are replaced once all its columns have read them.
            u32 per_pass = 8 * THREADS / head_dim * head_dim;
            for (u32 start = 0; start < heads * head_dim; start += per_pass) {
                u32 at = start + 8 * thread_id();
                bool is_active = at < min(start + per_pass, heads * head_dim);
                Partial partial = Partial::merge<8>(is_active ? children : 0, [&](u32 i) {
                    const float* child = partial_of(first + i * span);
                    return Partial{((const SoftmaxStats*)(child + heads * head_dim))[at / head_dim],
                                   load_floats<8>(child + at, F32, true, 8)};
                });
                if (span * fan_in < splits) {
                    sync_block();
                }
                if (is_active) {
                    store(span * fan_in >= splits, first, at, partial);
                }
            }
        }
    }
};
