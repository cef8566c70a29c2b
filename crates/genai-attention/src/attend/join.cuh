// Joins the parts of a sequence that several blocks have shared, and writes the results.
//
// Parts are joined sixteen at a time, in their order, by whichever block ends last among them. Nothing waits.
#pragma once
#include "tiles.cuh"

constexpr float LOWEST = -0x1.FFFFFEp127f;
// `gpu.rs` has the last two.
constexpr u32 FAN = 16;
constexpr u32 LEVELS = 3;
constexpr u32 PART_FLOATS = 2080;

// The highest score in units of log2, and the sum of the weights if that has weight one.
struct alignas(8) Tally {
    float highest;
    float total;
};

// Eight columns of one head's weighted values.
struct Joined {
    Tally tally;
    Floats<8> sums;

    DEVICE static Joined nothing() { return {{LOWEST, 0}, {}}; }

    // Of `load(0)` to `load(count - 1)`.
    template <u32 IN_FLIGHT, class Load> DEVICE static Joined of(u32 count, Load load) {
        Joined all = nothing();
#pragma unroll 1
        for (u32 first = 0; first < count; first += IN_FLIGHT) {
            Joined loaded[IN_FLIGHT + 1] = {all};
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) {
                loaded[i + 1] = load(min(first + i, count - 1));
            }
            all = nothing();
#pragma unroll
            for (const Joined& one : loaded) {
                all.tally.highest = fmax(all.tally.highest, one.tally.highest);
            }
#pragma unroll
            for (u32 j = 0; j <= IN_FLIGHT; ++j) {
                const Joined& one = loaded[j];
                float kept = first + j <= count ? fast_exp2(one.tally.highest - all.tally.highest) : 0;
                all.tally.total = fma(kept, one.tally.total, all.tally.total);
#pragma unroll
                for (u32 i = 0; i < 8; ++i) {
                    all.sums[i] = fma(kept, one.sums[i], all.sums[i]);
                }
            }
        }
        return all;
    }
};

struct Results {
    u16* output;
    // Those of `Splits`, if there are any splits.
    float* sums;
    float* statistics;
    u32 splits;
    u32 heads;

    DEVICE void store_split(u32 sequence, u32 split, u32 head, u32 width, u32 column, const Joined& joined) const {
        store_vector<8>(sums + ((mul_wide(sequence, splits) + split) * heads + head) * width + column, F32, true, 8,
                        joined.sums);
        if (column) {
            return;
        }
        float* to = statistics + (2 * mul_wide(sequence, splits) + split) * heads + head;
        to[0] = joined.tally.total == 0 ? LOWEST : joined.tally.highest * 0.69314718f;
        to[splits * heads] = joined.tally.total;
    }

    DEVICE void store(u32 sequence, u32 head, u32 width, u32 column, const Joined& joined) const {
        Floats<8> mean;
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            mean[i] = joined.tally.total == 0 ? 0 : fast_div(joined.sums[i], joined.tally.total);
        }
        store_vector<8>(output + mul_wide(sequence * heads + head, width) + column, BF16, true, 8, mean);
        if (splits) {
            store_split(sequence, 0, head, width, column, joined);
        }
    }

    // The whole grid calls this.
    DEVICE void clear_later_splits(u32 sequences, u32 width) const {
        for (u32 row = block_id(); splits > 1 && row < sequences * (splits - 1); row += block_count())
#pragma unroll 1
            for (u32 at = 8 * thread_id(); at < heads * width; at += 8 * THREADS) {
                store_split(row / (splits - 1), 1 + row % (splits - 1), at / width, width, at % width,
                            Joined::nothing());
            }
    }
};

// Each block has room for two parts: that of a sequence which began before its range, and that of one which goes on
// after it. A part is its sums and then its tallies. A block has a count for each level,
// which is zero between launches.
struct Board {
    float* parts;
    u32* arrivals;
};

// Whether this block is the last of `members`, which then sees what they all wrote before, and leaves the count at
// zero.
DEVICE bool arrive(u32* count, u32 members) {
    u32 before;
#ifdef TENSOR_CORES
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(count), "r"(members - 1)
                 : "memory");
#else
    threadfence();
    before = atomic_add(count, 1);
    if (before == members - 1) {
        *count = 0;
        threadfence();
    }
#endif
    return before == members - 1;
}

// One stream's share of a sequence. Part `i` is that of block `first_block + i * step`.
struct Share {
    u32 sequence;
    u32 first_head;
    u32 heads;
    u32 width;
    u32 first_block;
    u32 step;
    u32 parts;
    u32 own;

    // The whole block calls this. `of_block(head, column)` is its own part.
    template <class Own>
    DEVICE void finish(const Results& results, const Board& board, u32& is_last, Own of_block) const {
        auto room = [&](u32 part) {
            return board.parts + (2 * (first_block + part * step) + (part == 0)) * PART_FLOATS;
        };
        auto put = [&](bool whole, u32 part, u32 at, const Joined& joined) {
            if (whole) {
                return results.store(sequence, first_head + at / width, width, at % width, joined);
            }
            store_vector<8>(room(part) + at, F32, true, 8, joined.sums);
            if (at % width == 0) {
                ((Tally*)(room(part) + heads * width))[at / width] = joined.tally;
            }
        };
        for (u32 at = 8 * thread_id(); at < heads * width; at += 8 * THREADS) {
            put(parts == 1, own, at, of_block(at / width, at % width));
        }
        for (u32 level = 0, span = 1; span < parts; ++level, span *= FAN) {
            u32 first = own & -(span * FAN);
            u32 members = min((parts - first + span - 1) / span, FAN);
            if (members == 1) {
                continue;
            }
            sync_block();
            if (thread_id() == 0) {
                is_last = arrive(board.arrivals + (first_block + first * step) * LEVELS + level, members);
            }
            sync_block();
            if (!is_last) {
                return;
            }
            // A head's tally is replaced only when all its columns have read it.
            for (u32 start = 0, each = 8 * THREADS / width * width; start < heads * width; start += each) {
                u32 at = start + 8 * thread_id();
                bool mine = at < min(start + each, heads * width);
                Joined joined = Joined::of<8>(mine ? members : 0, [&](u32 i) {
                    const float* part = room(first + i * span);
                    return Joined{((const Tally*)(part + heads * width))[at / width],
                                  load_floats<8>(part + at, F32, true, 8)};
                });
                if (span * FAN < parts) {
                    sync_block();
                }
                if (mine) {
                    put(span * FAN >= parts, first, at, joined);
                }
            }
        }
    }
};
