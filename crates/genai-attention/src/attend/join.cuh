// Joins the parts of a sequence that several blocks have shared, and writes the results.
//
// Parts are joined sixteen at a time, in their order, by whichever block ends last among them. Nothing waits.
#pragma once
#include "tiles.cuh"

constexpr float LOWEST = -0x1.FFFFFEp127f;
// `gpu.rs` has the last two.
constexpr u32 FAN = 16, LEVELS = 3, PART_FLOATS = 2080;

// The highest score in units of log2, and the sum of the weights if that has weight one.
struct alignas(8) Tally {
    float highest, total;
};

// Four columns of one head's weighted values.
struct Joined {
    Tally tally;
    Floats<4> sums;

    DEVICE static Joined nothing() { return {{LOWEST, 0}, {}}; }

    // Of `load(0)` to `load(count - 1)`.
    template <u32 IN_FLIGHT, class Load> DEVICE static Joined of(u32 count, Load load) {
        Joined all = nothing();
#pragma unroll 1
        for (u32 first = 0; first < count; first += IN_FLIGHT) {
            Joined loaded[IN_FLIGHT + 1] = {all};
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) loaded[i + 1] = first + i < count ? load(first + i) : nothing();
            all = nothing();
#pragma unroll
            for (const Joined& one : loaded) all.tally.highest = maximum(all.tally.highest, one.tally.highest);
#pragma unroll
            for (const Joined& one : loaded) {
                float kept = quick_power_of_two(one.tally.highest - all.tally.highest);
                all.tally.total = mul_add(kept, one.tally.total, all.tally.total);
#pragma unroll
                for (u32 i = 0; i < 4; ++i) all.sums[i] = mul_add(kept, one.sums[i], all.sums[i]);
            }
        }
        return all;
    }
};

struct Results {
    u16* output;
    // Those of `Splits`, if there are any splits.
    float *sums, *statistics;
    u32 splits, heads;

    DEVICE void store_split(u32 sequence, u32 split, u32 head, u32 width, u32 column, const Joined& joined) const {
        store_run<4>(sums + ((wide_product(sequence, splits) + split) * heads + head) * width + column, F32, true, 4, joined.sums);
        if (column) return;
        float* to = statistics + (2 * wide_product(sequence, splits) + split) * heads + head;
        to[0] = joined.tally.total == 0 ? LOWEST : joined.tally.highest * 0.69314718f, to[splits * heads] = joined.tally.total;
    }

    DEVICE void store(u32 sequence, u32 head, u32 width, u32 column, const Joined& joined) const {
        Floats<4> mean;
#pragma unroll
        for (u32 i = 0; i < 4; ++i) mean[i] = joined.tally.total == 0 ? 0 : quotient(joined.sums[i], joined.tally.total);
        store_run<4>(output + wide_product(sequence * heads + head, width) + column, BF16, true, 4, mean);
        if (splits) store_split(sequence, 0, head, width, column, joined);
    }

    // The whole grid calls this.
    DEVICE void clear_later_splits(u32 sequences, u32 width) const {
        for (u32 row = block_id(); splits > 1 && row < sequences * (splits - 1); row += block_count())
#pragma unroll 1
            for (u32 at = 4 * thread_id(); at < heads * width; at += 4 * THREADS)
                store_split(row / (splits - 1), 1 + row % (splits - 1), at / width, width, at % width, Joined::nothing());
    }
};

// Each block has room for two parts: that of a sequence which began before its range, and that of one which goes on
// after it. It has a count for each level, which is zero between launches.
struct Board {
    float* parts;
    u32* arrivals;
};

// One stream's share of a sequence. Part `i` is that of block `first_block + i * step`.
struct Share {
    u32 sequence, first_head, heads, width, first_block, step, parts, own;

    // The whole block calls this. `of_block(head, column)` is its own part.
    template <class Own> DEVICE void finish(const Results& results, const Board& board, u32& is_last, Own of_block) const {
        auto room = [&](u32 part) { return board.parts + (2 * (first_block + part * step) + (part == 0)) * PART_FLOATS; };
        auto tallies = [&](u32 part) { return (Tally*)(room(part) + heads * width); };
        auto put = [&](bool whole, u32 part, u32 at, const Joined& joined) {
            if (whole) return results.store(sequence, first_head + at / width, width, at % width, joined);
            store_run<4>(room(part) + at, F32, true, 4, joined.sums);
            if (at % width == 0) tallies(part)[at / width] = joined.tally;
        };
        for (u32 at = 4 * thread_id(); at < heads * width; at += 4 * THREADS) put(parts == 1, own, at, of_block(at / width, at % width));
        for (u32 level = 0, span = 1; span < parts; ++level, span *= FAN) {
            u32 first = own & -(span * FAN), members = lesser((parts - first + span - 1) / span, FAN);
            if (members == 1) continue;
            sync_block();
            if (thread_id() == 0) {
                u32* arrived = board.arrivals + (first_block + first * step) * LEVELS + level;
                fence_for_blocks();
                is_last = atomic_add(arrived, 1) == members - 1;
                if (is_last) *arrived = 0, fence_for_blocks();
            }
            sync_block();
            if (!is_last) return;
            // A head's tally is replaced only when all its columns have read it.
            for (u32 start = 0, each = 4 * THREADS / width * width; start < heads * width; start += each) {
                u32 at = start + 4 * thread_id();
                bool mine = at < lesser(start + each, heads * width);
                Joined joined = Joined::of<8>(mine ? members : 0, [&](u32 i) {
                    return Joined{tallies(first + i * span)[at / width], load_floats<4>(room(first + i * span) + at, F32, true, 4)};
                });
                sync_block();
                if (mine) put(span * FAN >= parts, first, at, joined);
            }
        }
    }
};
