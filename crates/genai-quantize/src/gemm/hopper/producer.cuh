// The producers of `gemm_hopper.cu`, which fill the stages.
#pragma once
#include "stages.cuh"

// One thread issues all TMA loads.
DEVICE void load_operands(const HopperGemmParams& p) {
    const Problem& problem = p.gemm.problem;
    u64 normal_policy = cache_policy(false);
    u64 w_policy = cache_policy(p.w_is_read_once);
    u32 scale_bytes = !W_IS_INT4 ? 0 : K_TILES_PER_STAGE * TILE_N * (X_TYPE == E4M3 ? 8 : size_of(SCALE_TYPE));
    bool has_zeros = W_IS_INT4 && problem.w.zeros.data;
    Stages stages(p);
    for (TileScheduler tile; tile.advance(p.gemm);) {
        u32 w_matrix = (u32)tile.group.index;
        u32 x_matrix = (u32)tile.group.matrix(problem);
        u32 boxes = (tile.m + BOX_M - 1) / BOX_M;
        u32 step = tile.first_step;
#pragma unroll 1
        while (step < tile.end_step) {
            u32 to = stages.address();
            u32 k = step * STAGE_K;
            Mbarrier full = stages.full();
            stages.wait_until_empty();
            full.arrive_expect_tx(W_BYTES + K_TILES_PER_STAGE * boxes * BOX_M * 128 +
                                  (has_zeros ? 2 : 1) * scale_bytes);
            if (GROUPED_K) {
                k += (u32)tile.group.first_k;
                w_matrix = 0;
            }
            if (W_N_MAJOR) {
                tma_load(to, p.w, tile.first_n, k, w_matrix, full, w_policy);
                tma_load(to + W_BYTES / 2, p.w, tile.first_n + 64, k, w_matrix, full, w_policy);
            } else if (MAINLOOP == Mainloop::ShuffledInt4) {
                tma_load(to, p.w, 2 * tile.first_n, step * K_TILES_PER_STAGE * 4, w_matrix, full, w_policy);
            } else {
                tma_load(to, p.w, W_IS_INT4 ? k / 2 : k, tile.first_n, w_matrix, full, w_policy);
            }
            if (W_IS_INT4) {
                u32 k_group = k / (u32)problem.w.block_k;
                tma_load(to + SCALES_OFFSET, p.scales, tile.first_n, k_group, w_matrix, full, normal_policy);
                if (has_zeros) {
                    tma_load(to + ZEROS_OFFSET, p.zeros, tile.first_n, k_group, w_matrix, full, normal_policy);
                }
            }
#pragma unroll
            for (u32 k_tile = 0; k_tile < K_TILES_PER_STAGE; ++k_tile) {
                // The blocks that multicast take the boxes of `x` in turn.
#pragma unroll 1
                for (u32 box = MULTICAST ? rank_in_cluster() : 0; box < boxes; box += MULTICAST_BLOCKS) {
                    u32 address = to + W_BYTES + k_tile * X_TILE_BYTES + box * BOX_M * 128;
                    u32 row = tile.first_m + box * BOX_M;
                    u32 inner = k + k_tile * TILE_K;
                    u32 outer = row;
                    u32 matrix = x_matrix;
                    if (GROUPED_K) {
                        inner = row;
                        outer = k;
                        matrix = 0;
                    }
                    if (MULTICAST) {
                        tma_load_multicast((1 << CLUSTER_SIZE) - 1, address, p.x, inner, outer, matrix, full);
                    } else {
                        tma_load(address, p.x, inner, outer, matrix, full, normal_policy);
                    }
                }
            }
            ++step;
            stages.advance();
        }
    }
}

// One warp copies the block scale of each row of `w` and of `x` to each stage, since they may lie at any strides.
DEVICE void load_block_scales(const HopperGemmParams& p) {
    const Operand& x = p.gemm.problem.x;
    const Operand& w = p.gemm.problem.w;
    // A lane's first rows are those of `w`.
    constexpr u32 LANE_ROWS = (TILE_N + TILE_M + 31) / 32;
    constexpr u32 LANE_W_ROWS = TILE_N / 32;
    Stages stages(p);
    for (TileScheduler tile; tile.advance(p.gemm);) {
        u64 first_scales[LANE_ROWS];
        // Of `w` and of `x`, as are `blocks`.
        u64 strides[2];
#pragma unroll
        for (u32 i = 0; i < LANE_ROWS; ++i) {
            u32 row = 32 * i + lane_id();
            bool is_w = i < LANE_W_ROWS;
            BlockScales scales = is_w ? BlockScales::of(w, tile.group, min(tile.first_n + row, (u32)w.rows - 1))
                                      : BlockScales::of(x, tile.group, tile.first_m + min(row - TILE_N, tile.m - 1));
            first_scales[i] = scales.first;
            strides[!is_w] = scales.stride;
        }
        u32 step = tile.first_step;
#pragma unroll 1
        while (step < tile.end_step) {
            u32 blocks[2] = {step * STAGE_K / (u32)w.block_k, step * STAGE_K / (u32)x.block_k};
            stages.wait_until_empty();
#pragma unroll
            for (u32 i = 0; i < LANE_ROWS; ++i) {
                bool is_w = i < LANE_W_ROWS;
                const float* from =
                    (const float*)(is_w ? w : x).scales.data + first_scales[i] + blocks[!is_w] * strides[!is_w];
                cp_async_word(stages.address() + SCALES_OFFSET + 128 * i + 4 * lane_id(), from);
            }
            stages.full().arrive_after_cp_async();
            ++step;
            stages.advance();
        }
    }
    cp_async_wait_all();
}
