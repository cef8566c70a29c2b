// How a consumer's accumulators reach global memory. Each warp stores its own 16 rows.
#pragma once
#include "rings.cuh"

// A factor for each of the thread's two rows.
struct RowScales {
    float at[2];
};

// Two neighbouring columns of one row. The even words belong to the thread's first row.
template <u32 COUNT> DEVICE u32 scaled_word(const u32 (&acc)[COUNT], u32 word, RowScales scales) {
    float scale = scales.at[word % 2];
    return to_pair(DTYPE, as_float(acc[2 * word]) * scale, as_float(acc[2 * word + 1]) * scale);
}

// Through shared memory and TMA, so the warp need not wait. `at` locates its first row.
template <u32 COUNT>
DEVICE void store_with_tma(const u32 (&acc)[COUNT], RowScales scales, u32 consumer, const TensorMap& map,
                           Coordinates5 at) {
    constexpr u32 PANELS = panels_of(2 * COUNT);
    u32 boxes = shared_base() + STAGING_START + consumer * STAGING_PANELS * BOX_BYTES;
#pragma unroll
    for (u32 first = 0; first < PANELS; first += STAGING_PANELS) {
        tma_store_wait_group<0>();
        sync_warp(ALL_LANES);
#pragma unroll
        for (u32 k = 0; k < 4 * STAGING_PANELS; ++k) {
            u32 word = 16 * first + 4 * k;
            if (word < COUNT / 2) {
                stmatrix_x4(fragment_address(boxes, k),
                            {scaled_word(acc, word, scales), scaled_word(acc, word + 1, scales),
                             scaled_word(acc, word + 2, scales), scaled_word(acc, word + 3, scales)});
            }
        }
        fence_proxy_async();
        sync_warp(ALL_LANES);
        if (elect_one()) {
#pragma unroll
            for (u32 panel = first; panel < min(first + STAGING_PANELS, PANELS); ++panel) {
                u32 from = boxes + (panel - first) * BOX_BYTES + warp_row() * ROW_BYTES;
                tma_store(map, at.moved(panel * BOX, 0), from);
            }
            tma_store_commit_group();
        }
    }
}

// Half of a transpose among lanes: of each two lanes `distance` apart, the lower gets both `low`s.
DEVICE void exchange(u32& low, u32& high, u32 distance) {
    bool is_upper = lane_id() & distance;
    u32 received = shfl_xor(ALL_LANES, is_upper ? low : high, distance);
    low = is_upper ? received : low;
    high = is_upper ? high : received;
}

// Where no shared memory is left. The four lanes of a row trade words, so that each has 16 bytes in a row.
template <u32 COUNT>
DEVICE void store_from_registers(const u32 (&acc)[COUNT], RowScales scales, const Rows& result, Tokens tokens,
                                 i32 first_row, u32 head) {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
        i32 row = first_row + lane_id() / 4 + 8 * half;
        FourWords* to = (FourWords*)result.at(tokens.start + row, head) + lane_id() % 4;
        i32 chunks = row < tokens.count ? result.dim / 8 - lane_id() % 4 : 0;
#pragma unroll
        for (i32 chunk = 0; chunk < COUNT / 4; chunk += 4) {
            u32 word = 2 * chunk + half;
            FourWords words = {scaled_word(acc, word, scales), scaled_word(acc, word + 2, scales),
                               scaled_word(acc, word + 4, scales), scaled_word(acc, word + 6, scales)};
            exchange(words.a, words.b, 1);
            exchange(words.c, words.d, 1);
            exchange(words.a, words.c, 2);
            exchange(words.b, words.d, 2);
            if (chunk < chunks) {
                to[chunk] = words;
            }
        }
    }
}

// Stores those of the consumer's rows that are inside the sequence. Its first row must not be negative.
template <u32 COUNT>
DEVICE void store_result(const HopperParams& p, const Task& task, bool rows_are_keys, u32 consumer,
                         const u32 (&acc)[COUNT], RowScales scales, const Rows& result, const TensorMap& map) {
    Tokens tokens = tokens_of(task.sequence, rows_are_keys);
    i32 first_row = task.first_row_of(consumer) + warp_row();
    if (uniform(first_row >= tokens.count)) {
        return;
    }
    if constexpr (STAGING_PANELS > 0 && COUNT > 0) {
        store_with_tma(acc, scales, consumer, map, tokens.at(first_row, task.head));
    } else {
        store_from_registers(acc, scales, result, tokens, first_row, task.head);
    }
}
