// The epilogue of `gemm_hopper.cu`: scales, bias and stores. The accumulators hold the transpose of the output.
#pragma once
#include "stages.cuh"

// A thread's share of the scales and the bias. They are loaded before the main loop, which hides their latency.
struct EpilogueInputs {
    // Of rows `thread` and `thread + 128` of the tile, for the whole warpgroup.
    float x_scales[2];
    // Of this thread's two columns of the output. If `UNSWAPPED`, of column `thread`, for the whole warpgroup.
    float w_scales[2];
    float bias[2];
    float group_scale;

    DEVICE EpilogueInputs(const Problem& p, const TileScheduler& tile)
        : group_scale(p.group_scales.get(tile.group.index, 0, 0, 1)) {
#pragma unroll
        for (u32 h = 0; h < 2; ++h) {
            u32 column = UNSWAPPED ? thread_id() % WARPGROUP : thread_id() / WARPGROUP * 64 + wgmma_row() + 8 * h;
            u32 n = min(tile.first_n + column, (u32)p.w.rows - 1);
            x_scales[h] = p.x.row_scales.get(
                tile.group.index, tile.first_m + min(thread_id() % WARPGROUP + WARPGROUP * h, tile.m - 1), 0, 1);
            w_scales[h] = p.w.row_scales.get(tile.group.index, n, 0, 1);
            bias[h] = p.bias.get(tile.group.index, n, 0, 0);
        }
    }
};

// Writes `rows` rows of a box without TMA, which could not leave out those of the next group.
DEVICE void store_box_without_tma(const Problem& p, const u8* box, u64 first_row, u32 rows, u32 first_n) {
#pragma unroll 1
    for (u32 vector = thread_id() % WARPGROUP; vector < 8 * rows; vector += WARPGROUP) {
        u32 n = first_n + vector % 8 * 8;
        const u16* from = (const u16*)box + 8 * (vector ^ (vector / 8 % 8));
        u16* to = (u16*)p.out + (first_row + vector / 8) * p.w.rows + n;
        bool is_whole = n + 8 <= p.w.rows && (u64)to % 16 == 0;
        if (is_whole) {
            *(FourWords*)to = *(const FourWords*)from;
        }
#pragma unroll 1
        for (u32 i = 0; !is_whole && i < 8 && n + i < p.w.rows; ++i) {
            to[i] = from[i];
        }
    }
}

// Writes or accumulates an output of F32, straight from the registers. Eight lanes have neighbouring columns.
template <u32 COUNT>
DEVICE void store_f32(const Problem& p, const TileScheduler& tile, const EpilogueInputs& inputs, const float* x_scales,
                      const u32 (&acc)[COUNT]) {
    u32 consumer = warpgroup_id();
    u32 n = tile.first_n + 64 * consumer + wgmma_row();
    u64 corner = (tile.group.index * p.x.rows + tile.first_m) * p.w.rows + n;
    sync_consumer(consumer);
#pragma unroll
    for (u32 first = 0; first < COUNT; first += 16) {
        float previous[16] = {};
        // Sixteen loads come before their sixteen stores, so that they overlap.
#pragma unroll
        for (u32 access = 0; access < 32; ++access) {
            u32 i = first + access % 16;
            u32 row = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
            u32 h = i / 2 % 2;
            float* to = (float*)p.out + corner + row * p.w.rows + 8 * h;
            if (row >= tile.m || n + 8 * h >= p.w.rows) {
                continue;
            }
            if (access < 16 && p.accumulate) {
                previous[i % 16] = *to;
            }
            if (access >= 16) {
                *to = previous[i % 16] + fma(as_float(acc[i]) * x_scales[row], inputs.w_scales[h], inputs.bias[h]);
            }
        }
    }
    sync_consumer(consumer);
}

// Rounds the `BOX_M` rows from `first_row` on to 16 bits, and writes them to a swizzled box in shared memory.
template <u32 COUNT>
DEVICE void stage_box(u8* box, u32 thread, u32 first_row, const EpilogueInputs& inputs, const float* x_scales,
                      const u32 (&acc)[COUNT]) {
#pragma unroll
    for (u32 row = 0; row < BOX_M; row += 16) {
        u32 fragments[4];
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            TwoWords scales = ((const TwoWords*)(x_scales + first_row + row + i / 2 * 8))[lane_id() % 4];
            float values[2];
#pragma unroll
            for (u32 e = 0; e < 2; ++e) {
                u32 sum = acc[(first_row + row) / 2 + 2 * i + e];
                values[e] = fma((X_TYPE == I8 ? (float)(i32)sum : as_float(sum)) * as_float(e ? scales.b : scales.a),
                                inputs.w_scales[i % 2], inputs.bias[i % 2]);
            }
            fragments[i] = OUT_TYPE == F16 ? to_f16_pair(values[0], values[1]) : to_bf16_pair(values[0], values[1]);
        }
        u32 offset = (row + lane_id() / 16 * 8 + lane_id() % 8) * 128 +
                     ((thread / 32 * 2 + lane_id() / 8 % 2) ^ lane_id() % 8) * 16;
        stmatrix_x4_trans(shared_address(box) + offset, fragments);
    }
}

// Puts the scales of the tile's first `ROWS` rows in the consumer's part of shared memory.
template <u32 ROWS>
DEVICE float* share_x_scales(const HopperGemmParams& p, const EpilogueInputs& inputs, u32 consumer) {
    float* x_scales = (float*)(shared_memory() + p.shared_bytes - TAIL_BYTES) + consumer * EPILOGUE_FLOATS;
#pragma unroll
    for (u32 h = 0; h < 2; ++h) {
        u32 row = thread_id() % WARPGROUP + WARPGROUP * h;
        if (row < ROWS) {
            x_scales[row] = inputs.x_scales[h];
        }
    }
    return x_scales;
}

// Stores the box of 64 columns that `fill` writes to shared memory. `boxes_stored` counts the consumer's boxes, which
// take turns in its buffers.
template <class Fill>
DEVICE void store_box(const HopperGemmParams& p, const TileScheduler& tile, u32 consumer, u32 first_row, u32 first_n,
                      u32& boxes_stored, Fill fill) {
    const Problem& problem = p.gemm.problem;
    u32 thread = thread_id() % WARPGROUP;
    u8* box = shared_memory() + (OUT_BOXES * consumer + boxes_stored % OUT_BOXES) * BOX_BYTES;
    if (thread == 0) {
        tma_store_wait_group<OUT_BOXES - 1>();
    }
    sync_consumer(consumer);
    fill(box);
    fence_proxy_async();
    sync_consumer(consumer);
    u32 first_m = tile.first_m + first_row;
    u32 rows = min(max(tile.m, first_row) - first_row, BOX_M);
    u32 matrix = (u32)tile.group.matrix(problem);
    if (!p.has_out_map || (rows < BOX_M && first_m + rows < problem.x.rows)) {
        store_box_without_tma(problem, box, matrix * problem.x.rows + first_m, rows, first_n);
    } else if (thread == 0) {
        tma_store(p.out, first_n, first_m, matrix, shared_address(box));
    }
    if (thread == 0) {
        tma_store_commit_group();
    }
    ++boxes_stored;
}

// Stores a consumer's 64 columns.
template <u32 COUNT>
DEVICE void epilogue(const HopperGemmParams& p, const TileScheduler& tile, EpilogueInputs inputs,
                     const u32 (&acc)[COUNT], u32 consumer, u32& boxes_stored) {
    constexpr u32 ROWS = 2 * COUNT;
    const Problem& problem = p.gemm.problem;
    const float* x_scales = share_x_scales<ROWS>(p, inputs, consumer);
#pragma unroll
    for (u32 h = 0; h < 2; ++h) {
        inputs.w_scales[h] = inputs.w_scales[h] * inputs.group_scale * problem.factor;
    }
    if (GROUPED_K && problem.out_type == F32) {
        return store_f32(problem, tile, inputs, x_scales, acc);
    }
#pragma unroll
    for (u32 first_row = 0; first_row < ROWS; first_row += BOX_M) {
        if (!stores_box(first_row / BOX_M)) {
            continue;
        }
        store_box(p, tile, consumer, first_row, tile.first_n + 64 * consumer, boxes_stored,
                  [&](u8* box) { stage_box(box, thread_id() % WARPGROUP, first_row, inputs, x_scales, acc); });
    }
}
