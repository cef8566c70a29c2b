// The producers of `product_hopper.cu`, which fill the stages.
#pragma once
#include "pipeline.cuh"

DEVICE void load_tiles(const Launch& p) {
    const Product& product = p.job.product;
    u64 for_x = cache_policy(false);
    u64 for_w = cache_policy(p.streams_w);
    u32 scale_bytes = !HAS_RUNS ? 0 : SLABS * FEATURES * (X_TYPE == E4M3 ? 8 : size_of(SCALE_TYPE));
    bool has_zeros = HAS_RUNS && product.w.zeros.data;
    Ring ring(p);
    for (Tiles tile; tile.advance(p.job);) {
        u32 group = (u32)tile.part.group;
        u32 matrix = (u32)tile.part.matrix(product);
        u32 pieces = (tile.rows + PIECE - 1) / PIECE;
#pragma unroll 1
        for (u32 step = tile.first_step; step < tile.end_step; ++step, ring.advance()) {
            u32 to = ring.address();
            u32 place = step * STEP;
            Mbarrier full = ring.full();
            ring.wait_until_empty();
            full.arrive_expect_tx(W_BYTES + SLABS * pieces * PIECE * 128 + (has_zeros ? 2 : 1) * scale_bytes);
            if (FEED == BOTH_ACROSS) {
                place += (u32)tile.part.place;
                group = 0;
            }
            if (W_ACROSS) {
                tma_load(to, p.w, tile.feature, place, group, full, for_w);
                tma_load(to + W_BYTES / 2, p.w, tile.feature + 64, place, group, full, for_w);
            } else if (FEED == SHUFFLED) {
                tma_load(to, p.w, 2 * tile.feature, step * SLABS * 4, group, full, for_w);
            } else {
                tma_load(to, p.w, HAS_RUNS ? place / 2 : place, tile.feature, group, full, for_w);
            }
            if (HAS_RUNS) {
                u32 block = place / (u32)product.w.block_places;
                tma_load(to + SCALES_AT, p.scales, tile.feature, block, group, full, for_x);
                if (has_zeros) {
                    tma_load(to + SCALES_AT + SLABS * 512, p.zeros, tile.feature, block, group, full, for_x);
                }
            }
#pragma unroll
            for (u32 slab = 0; slab < SLABS; ++slab) {
#pragma unroll 1
                for (u32 piece = SHARES ? rank_in_cluster() : 0; piece < pieces; piece += SHARES ? CLUSTER : 1) {
                    u32 at = to + W_BYTES + slab * X_SLAB + piece * PIECE * 128;
                    u32 row = tile.row + piece * PIECE;
                    u32 a = place + slab * SLAB;
                    u32 b = row;
                    u32 c = matrix;
                    if (FEED == BOTH_ACROSS) {
                        a = row;
                        b = place;
                        c = group;
                    }
                    if (SHARES) {
                        tma_load_multicast((1 << CLUSTER) - 1, at, p.x, a, b, c, full);
                    } else {
                        tma_load(at, p.x, a, b, c, full, for_x);
                    }
                }
            }
        }
    }
}

DEVICE bool has_blocks(const Launch& p) { return FEED == PROMOTED && p.job.product.x.has_blocks(); }

// A warp copies the scale of each feature and of each row to each stage, since they may lie at any strides.
DEVICE void load_block_scales(const Launch& p) {
    const Operand& x = p.job.product.x;
    const Operand& w = p.job.product.w;
    constexpr u32 EACH = (FEATURES + TOKENS + 31) / 32;
    Ring ring(p);
    for (Tiles tile; tile.advance(p.job);) {
        u64 firsts[EACH];
        u64 steps[2];
#pragma unroll
        for (u32 i = 0; i < EACH; ++i) {
            u32 line = 32 * i + lane_id();
            BlockScales scales = i < 4 ? BlockScales::of(w, tile.part, min(tile.feature + line, (u32)w.lines - 1))
                                       : BlockScales::of(x, tile.part, tile.row + min(line - FEATURES, tile.rows - 1));
            firsts[i] = scales.first;
            steps[i >= 4] = scales.step;
        }
#pragma unroll 1
        for (u32 step = tile.first_step; step < tile.end_step; ++step, ring.advance()) {
            u32 blocks[2] = {step * STEP / (u32)w.block_places, step * STEP / (u32)x.block_places};
            ring.wait_until_empty();
#pragma unroll
            for (u32 i = 0; i < EACH; ++i) {
                const float* from =
                    (const float*)(i < 4 ? w : x).scales.data + firsts[i] + blocks[i >= 4] * steps[i >= 4];
                cp_async_word(ring.address() + SCALES_AT + 128 * i + 4 * lane_id(), from);
            }
            ring.full().arrive_after_cp_async();
        }
    }
    cp_async_wait_all();
}
