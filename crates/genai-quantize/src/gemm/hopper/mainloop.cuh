// The consumers' loops along K, one for each way in which `w` reaches the tensor cores, and the split-K reduction.
#pragma once
#include "upcast.cuh"

// Starts the four wgmmas of a stage, with both operands in shared memory.
template <u32 COUNT> DEVICE void start_stage(u32 (&acc)[COUNT], u32 stage, u32 consumer, bool accumulate) {
    u64 w = wgmma_descriptor(stage + consumer * W_BYTES / 2);
    u64 x = wgmma_descriptor(stage + W_BYTES);
    wgmma_fence();
#pragma unroll
    for (u32 k = 0; k < 4; ++k) {
        wgmma_ss<WGMMA_TYPES, W_N_MAJOR, GROUPED_K>(acc, w + k * wgmma_k_step(W_N_MAJOR),
                                                    x + k * wgmma_k_step(GROUPED_K), accumulate || k > 0);
    }
    wgmma_commit_group();
}

// A group's last stage reaches into the next group. This zeroes it from `first_k` on, in the consumer's half of `w` and
// in each box of `x`. Both consumers write the same zeros to `x`, so neither waits for the other.
DEVICE void clear_next_group(u8* stage, u32 consumer, u32 boxes, u32 first_k) {
#pragma unroll 1
    for (u32 at = 128 * first_k + 16 * (thread_id() % WARPGROUP); at < 128 * STAGE_K; at += 16 * WARPGROUP) {
        *(FourWords*)(stage + consumer * W_BYTES / 2 + at) = {};
        for (u32 box = 0; box < boxes; ++box) {
            *(FourWords*)(stage + W_BYTES + box * 128 * STAGE_K + at) = {};
        }
    }
    fence_proxy_async();
    sync_consumer(consumer);
}

template <u32 COUNT> DEVICE void mainloop_direct(u32 (&acc)[COUNT], Stages& stages, u32 steps, u32 group_k) {
    u32 consumer = warpgroup_id();
    u32 step = 0;
#pragma unroll 1
    while (step < steps) {
        stages.wait_until_full();
        if (GROUPED_K && step == group_k / STAGE_K) {
            clear_next_group(stages.data(), consumer, 2 * COUNT / BOX_M, group_k % STAGE_K);
        }
        start_stage(acc, stages.address(), consumer, step > 0);
        // The other consumer keeps the tensor cores busy meanwhile.
        wgmma_wait_group<0>();
        release_stage<MULTICAST_BLOCKS>(stages.empty());
        ++step;
        stages.advance();
    }
    pin_registers(acc);
}

// The tensor cores keep few bits when they accumulate FP8. This adds up the stages in F32, with their block scales.
template <u32 COUNT>
DEVICE void mainloop_promoted(const HopperGemmParams& p, u32 (&acc)[COUNT], Stages& stages, u32 steps) {
    u32 consumer = warpgroup_id();
    u32 partial[COUNT] = {};
    u32 step = 0;
#pragma unroll 1
    while (step < steps) {
        stages.wait_until_full();
        start_stage(partial, stages.address(), consumer, false);
        wgmma_wait_group<0>();
        pin_registers(partial);
        if (has_block_scales(p)) {
            const float* scales = (const float*)(stages.data() + SCALES_OFFSET);
            float w_scales[2] = {scales[64 * consumer + wgmma_row()], scales[64 * consumer + wgmma_row() + 8]};
#pragma unroll
            for (u32 i = 0; i < COUNT; ++i) {
                TwoWords x_scales = ((const TwoWords*)(scales + TILE_N))[i / 4 * 4 + lane_id() % 4];
                acc[i] =
                    as_bits(fma(as_float(partial[i]), as_float(i % 2 ? x_scales.b : x_scales.a) * w_scales[i / 2 % 2],
                                as_float(acc[i])));
            }
            sync_warp(ALL_LANES);
            release_stage<MULTICAST_BLOCKS>(stages.empty());
        } else {
            release_stage<MULTICAST_BLOCKS>(stages.empty());
#pragma unroll
            for (u32 i = 0; i < COUNT; ++i) {
                acc[i] = as_bits(as_float(acc[i]) + as_float(partial[i]));
            }
        }
        ++step;
        stages.advance();
    }
}

// Multiplies a K-tile while it upcasts the next. `steps` counts down the stages that are left.
template <u32 COUNT>
DEVICE void multiply_k_tile(u32 (&acc)[COUNT], Upcaster& upcaster, Stages& stages, u32& steps, u32 k_tile,
                            const Fragments& now, Fragments& next) {
    u64 x = wgmma_descriptor(stages.address() + W_BYTES + k_tile * X_TILE_BYTES);
    Mbarrier empty = stages.empty();
    if (k_tile + 1 == K_TILES_PER_STAGE) {
        stages.advance();
        --steps;
    }
    wgmma_fence();
#pragma unroll
    for (u32 k = 0; k < 4; ++k) {
        wgmma_rs<WGMMA_TYPES, false>(acc, now.words + 4 * k, x + k * wgmma_k_step(false), true);
    }
    wgmma_commit_group();
    if (k_tile + 1 == K_TILES_PER_STAGE && steps > 0) {
        stages.wait_until_full();
    }
    // After the last step this upcasts whatever is there, and nothing uses it.
    next = upcaster.upcast(stages.data(), (k_tile + 1) % K_TILES_PER_STAGE);
    pin_registers(next.words);
    wgmma_wait_group<0>();
    if (k_tile + 1 == K_TILES_PER_STAGE) {
        release_stage<MULTICAST_BLOCKS>(empty);
    }
}

// The tensor cores read a K-tile's fragments until they are done. The compiler respects that only if two sets of
// registers take turns: it would drop a copy from one to the other, and overwrite them.
template <u32 COUNT> DEVICE void mainloop_upcast(Upcaster upcaster, u32 (&acc)[COUNT], Stages& stages, u32 steps) {
    stages.wait_until_full();
    Fragments even = upcaster.upcast(stages.data(), 0);
    Fragments odd;
    do {
#pragma unroll
        for (u32 k_tile = 0; k_tile < K_TILES_PER_STAGE; k_tile += 2) {
            multiply_k_tile(acc, upcaster, stages, steps, k_tile, even, odd);
            if (K_TILES_PER_STAGE > 1 || steps > 0) {
                multiply_k_tile(acc, upcaster, stages, steps, (k_tile + 1) % K_TILES_PER_STAGE, odd, even);
            }
        }
    } while (steps > 0);
    pin_registers(acc);
}

// For FP8 times shuffled 4-bit integers in a tall tile. A whole K-tile's lookups take longer than the other consumer's
// wgmmas, so half of them come after this consumer has started its own.
template <u32 COUNT> DEVICE void mainloop_tables(u32 (&acc)[COUNT], Stages& stages, u32 steps) {
    // The shuffles keep the compiler from working these out again in each step.
    u32 codes_offset = shuffle(8 * thread_id(), lane_id());
    u32 tables_offset = shuffle(SCALES_OFFSET + 8 * (warpgroup_id() * 64 + wgmma_row()), lane_id());
    TwoWords codes[4];
    TwoWords tables[2];
    auto load = [&] {
#pragma unroll
        for (u32 h = 0; h < 2; ++h) {
            tables[h] = ((const TwoWords*)(stages.data() + tables_offset))[8 * h];
        }
#pragma unroll
        for (u32 k = 0; k < 4; ++k) {
            codes[k] = ((const TwoWords*)(stages.data() + codes_offset))[k * CONSUMER_THREADS];
        }
    };
    stages.wait_until_full();
    load();
#pragma unroll 1
    do {
        u64 x = wgmma_descriptor(stages.address() + W_BYTES);
        Mbarrier empty = stages.empty();
#pragma unroll
        for (u32 k = 0; k < 4; k += 2) {
            u32 fragments[8];
#pragma unroll
            for (u32 i = 0; i < 8; ++i) {
                TwoWords two = codes[k + i / 4];
                fragments[i] =
                    look_up_four(i % 4 < 2 ? two.a : two.b, i % 2, tables[i % 2], positive_table(tables[i % 2]));
            }
            pin_registers(fragments);
            wgmma_fence();
            wgmma_rs<WGMMA_TYPES, false>(acc, fragments, x + k * wgmma_k_step(false), true);
            wgmma_rs<WGMMA_TYPES, false>(acc, fragments + 4, x + (k + 1) * wgmma_k_step(false), true);
        }
        wgmma_commit_group();
        stages.advance();
        if (--steps > 0) {
            stages.wait_until_full();
        }
        // After the last step this loads whatever is there, and nothing uses it.
        load();
        wgmma_wait_group<0>();
        release_stage<MULTICAST_BLOCKS>(empty);
    } while (steps > 0);
    pin_registers(acc);
}

DEVICE u32 add_accumulators(u32 a, u32 b) { return X_TYPE == I8 ? a + b : as_bits(as_float(a) + as_float(b)); }

// Each of two blocks adds the other's accumulators for the box that it stores, if there is one. They arrive in the
// consumer's buffers for output, which are still unused.
template <u32 COUNT> DEVICE void exchange_halves_of_k(u32 (&acc)[COUNT]) {
    constexpr u32 PER_BOX = BOX_M / 2;
    FourWords* inbox = (FourWords*)(shared_memory() + warpgroup_id() * OUT_BOXES * BOX_BYTES) + thread_id() % WARPGROUP;
    u32 other_inbox = cluster_address(shared_address(inbox), rank_in_cluster() ^ 1);
#pragma unroll
    for (u32 i = 0; i < COUNT; i += 4) {
        if (!stores_box(i / PER_BOX)) {
            store_to_cluster(other_inbox + i % PER_BOX * 4 * WARPGROUP, {acc[i], acc[i + 1], acc[i + 2], acc[i + 3]});
        }
    }
    sync_cluster();
#pragma unroll
    for (u32 i = 0; i < COUNT; i += 4) {
        if (stores_box(i / PER_BOX)) {
            FourWords four = inbox[i % PER_BOX / 4 * WARPGROUP];
            u32 terms[4] = {four.a, four.b, four.c, four.d};
#pragma unroll
            for (u32 e = 0; e < 4; ++e) {
                acc[i + e] = add_accumulators(acc[i + e], terms[e]);
            }
        }
    }
}

// Adds the other blocks' accumulators to those of the cluster's first, in the order of their ranks.
template <u32 COUNT> DEVICE void reduce_split_k(u32 (&acc)[COUNT]) {
    FourWords* own = (FourWords*)shared_memory() + thread_id();
#pragma unroll
    for (u32 i = 0; i < COUNT; i += 4) {
        if (rank_in_cluster() > 0) {
            own[CONSUMER_THREADS / 4 * i] = {acc[i], acc[i + 1], acc[i + 2], acc[i + 3]};
        }
    }
    sync_cluster();
#pragma unroll
    for (u32 i = 0; i < (CLUSTER_SIZE - 1) * COUNT; i += 4) {
        if (rank_in_cluster() > 0) {
            break;
        }
        u32 from = cluster_address(shared_address(own + CONSUMER_THREADS / 4 * (i % COUNT)), 1 + i / COUNT);
        u32* to = acc + i % COUNT;
        u32 terms[4];
        load_from_cluster(terms, from);
#pragma unroll
        for (u32 e = 0; e < 4; ++e) {
            to[e] = add_accumulators(to[e], terms[e]);
        }
    }
}
