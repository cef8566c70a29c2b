// The product on Hopper. Blocks stay resident and take tiles of 128 features by `TOKENS` rows.
//
// One thread has the copy engine fill a ring of stages, and two warpgroups multiply 64 features each. `w` is always the
// tensor cores' left operand: only that one can come from registers, as unpacked integers must, and the right one can
// be as narrow as the rows are few. Many rows are bound by the tensor cores and by power, so the blocks of a cluster
// share their loads of `x`. Few rows are bound by reading `w`; if the tiles are too few, a cluster splits the sum.
#include "sums.cuh"

// Narrow tiles leave room for a second block, which hides the first one's pauses.
constexpr u32 BLOCKS_PER_SM = TOKENS <= 32 || (TOKENS == 64 && FEED <= ACROSS) ? 2 : 1;
constexpr u32 THREADS = BLOCKS_PER_SM == 2 ? 320 : 384;

// Writes `rows` rows of a piece without the copy engine, which could not leave out the next group's.
DEVICE void store_plainly(const Product& p, const u8* piece, u64 row, u32 rows, u32 feature) {
#pragma unroll 1
    for (u32 at = thread_id() % 128; at < 8 * rows; at += 128) {
        u32 column = feature + at % 8 * 8;
        const u16* from = (const u16*)piece + 8 * (at ^ (at / 8 % 8));
        u16* to = (u16*)p.out + (row + at / 8) * p.w.lines + column;
        bool is_whole = column + 8 <= p.w.lines && (u64)to % 16 == 0;
        if (is_whole) {
            *(FourWords*)to = *(const FourWords*)from;
        }
#pragma unroll 1
        for (u32 i = 0; !is_whole && i < 8 && column + i < p.w.lines; ++i) {
            to[i] = from[i];
        }
    }
}

// What a thread needs to finish a tile. It is loaded first, and has come by the time that the sums have.
struct Finish {
    float of_row[2];
    float of_feature[2];
    float bias[2];
    float overall;

    DEVICE Finish(const Product& p, const Tiles& tile) : overall(p.overall.get(tile.part.group, 0, 0, 1)) {
#pragma unroll
        for (u32 h = 0; h < 2; ++h) {
            u32 line = min(tile.feature + thread_id() / 128 * 64 + wgmma_row() + 8 * h, (u32)p.w.lines - 1);
            of_row[h] =
                p.x.outer.get(tile.part.group, tile.row + min(thread_id() % 128 + 128 * h, tile.rows - 1), 0, 1);
            of_feature[h] = p.w.outer.get(tile.part.group, line, 0, 1);
            bias[h] = p.bias.get(tile.part.group, line, 0, 0);
        }
    }
};

// Writes sums as F32, straight from their registers, or adds them. Eight lanes have neighbouring features.
template <u32 COUNT>
DEVICE void store_sums(const Product& p, const Tiles& tile, const Finish& finish, const float* row_scales,
                       const u32 (&sums)[COUNT]) {
    u32 half = warpgroup_id();
    u32 feature = tile.feature + 64 * half + wgmma_row();
    u64 corner = (tile.part.group * p.x.lines + tile.row) * p.w.lines + feature;
    sync_named(1 + half, 128);
#pragma unroll
    for (u32 first = 0; first < COUNT; first += 16) {
        float before[16] = {};
        // All of a round's loads come before its stores, so that they overlap.
#pragma unroll
        for (u32 turn = 0; turn < 32; ++turn) {
            u32 i = first + turn % 16;
            u32 row = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
            u32 h = i / 2 % 2;
            float* to = (float*)p.out + corner + row * p.w.lines + 8 * h;
            if (row >= tile.rows || feature + 8 * h >= p.w.lines) {
                continue;
            }
            if (turn < 16 && p.adds) {
                before[i % 16] = *to;
            }
            if (turn >= 16) {
                *to = before[i % 16] + fma(as_float(sums[i]) * row_scales[row], finish.of_feature[h], finish.bias[h]);
            }
        }
    }
    sync_named(1 + half, 128);
}

// One tile of up to `WIDTH` rows. `turn` counts the pieces that this warpgroup has written.
template <u32 WIDTH>
DEVICE void multiply_tile(const Launch& p, const Tiles& tile, Finish finish, Ring& ring, u32& turn) {
    if constexpr (WIDTH > PIECE) {
        if (tile.rows <= WIDTH - PIECE) {
            return multiply_tile<WIDTH - PIECE>(p, tile, finish, ring, turn);
        }
    }
    const Product& product = p.job.product;
    u32 half = warpgroup_id();
    u32 thread = thread_id() % 128;
    u32 feature = tile.feature + 64 * half;
    u32 sums[WIDTH / 2] = {};
    if constexpr (UNPACKS) {
        sum_unpacked({product.w, tile.first_step}, sums, ring, tile.end_step - tile.first_step);
    } else if constexpr (FEED == PROMOTED) {
        sum_promoted(p, sums, ring, tile.end_step - tile.first_step);
    } else {
        sum_directly(sums, ring, tile.end_step - tile.first_step, (u32)tile.part.places);
    }
    if constexpr (SPLIT) {
        join_sums(sums);
        if (rank_in_cluster() > 0) {
            return;
        }
    }

    float* row_scales = (float*)(shared_memory() + p.shared_bytes - TAIL) + half * TOKENS;
#pragma unroll
    for (u32 h = 0; h < 2; ++h) {
        if (thread + 128 * h < WIDTH) {
            row_scales[thread + 128 * h] = finish.of_row[h];
        }
        finish.of_feature[h] = finish.of_feature[h] * finish.overall * product.factor;
    }
    if (FEED == BOTH_ACROSS && product.out_type == F32) {
        return store_sums(product, tile, finish, row_scales, sums);
    }
#pragma unroll
    for (u32 first = 0; first < WIDTH; first += PIECE, ++turn) {
        u8* piece = shared_memory() + (2 * half + turn % 2) * PIECE * 128;
        if (thread == 0) {
            tma_store_wait_group<1>();
        }
        sync_named(1 + half, 128);
#pragma unroll
        for (u32 line = 0; line < PIECE; line += 16) {
            u32 pairs[4];
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                TwoWords scales = ((const TwoWords*)(row_scales + first + line + i / 2 * 8))[lane_id() % 4];
                float values[2];
#pragma unroll
                for (u32 e = 0; e < 2; ++e) {
                    u32 sum = sums[(first + line) / 2 + 2 * i + e];
                    values[e] =
                        fma((X_TYPE == I8 ? (float)(i32)sum : as_float(sum)) * as_float(e ? scales.b : scales.a),
                            finish.of_feature[i % 2], finish.bias[i % 2]);
                }
                pairs[i] = OUT_TYPE == F16 ? to_f16_pair(values[0], values[1]) : to_bf16_pair(values[0], values[1]);
            }
            // Transposing makes rows of the result out of the sums' columns.
            u32 at = (line + lane_id() / 16 * 8 + lane_id() % 8) * 128 +
                     ((thread / 32 * 2 + lane_id() / 8 % 2) ^ lane_id() % 8) * 16;
            stmatrix_x4_trans(shared_address(piece) + at, pairs);
        }
        fence_proxy_async();
        sync_named(1 + half, 128);
        u32 row = tile.row + first;
        u32 rows = min(tile.rows - first, PIECE);
        u32 matrix = (u32)tile.part.matrix(product);
        if (!p.maps_out || (rows < PIECE && row + rows < product.x.lines)) {
            store_plainly(product, piece, matrix * product.x.lines + row, rows, feature);
        } else if (thread == 0) {
            tma_store(p.out, feature, row, matrix, shared_address(piece));
        }
        if (thread == 0) {
            tma_store_commit_group();
        }
    }
}

UNTYPED_KERNEL(multiply_on_hopper, THREADS, BLOCKS_PER_SM, Launch) {
    Ring ring(p);
    if (thread_id() < ring.stages) {
        ring.init_stage(thread_id(), has_blocks(p) ? 33 : 1, SHARES ? 8 * CLUSTER : 8);
    }
    if (thread_id() == 256) {
        prefetch_tensor_map(p.w);
        prefetch_tensor_map(p.x);
    }
    if (SHARES) {
        sync_cluster();
    } else {
        sync_block();
    }
    launch_dependents();
    grid_dependency_wait();
    if (warpgroup_id() == 2) {
        if (BLOCKS_PER_SM == 1) {
            setmaxnreg_dec<56>();
        }
        u32 warp = shuffle(thread_id() / 32, 0);
        if (warp == 8 && elect_one()) {
            load_tiles(p);
        }
        if (warp == 9 && has_blocks(p)) {
            load_block_scales(p);
        }
    } else {
        if (BLOCKS_PER_SM == 1) {
            setmaxnreg_inc<224>();
        }
        Tiles tile;
        for (u32 turn = 0; tile.advance(p.job);) {
            multiply_tile<TOKENS>(p, tile, {p.job.product, tile}, ring, turn);
        }
        clear_unused_rows(p.job, tile.part, block_id() * 256 + thread_id(), grid_size(256));
        if (thread_id() % 128 == 0) {
            tma_store_wait_group<0>();
        }
        // The other blocks may still use this one's shared memory.
        if (CLUSTER > 1) {
            sync_cluster();
        }
    }
}
