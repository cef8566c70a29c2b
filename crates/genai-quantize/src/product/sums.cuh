// The consumers' loops along the sum, one for each way in which `w` reaches the tensor cores.
#pragma once
#include "loads.cuh"
#include "unpack.cuh"

// Gives a stage back to each block that fills it.
DEVICE void release(Mbarrier empty) { release_stage<SHARES ? CLUSTER : 1>(empty); }

template <u32 COUNT> DEVICE void start_stage(u32 (&sums)[COUNT], u32 stage, u32 half, bool keep) {
    u64 w = wgmma_descriptor(stage + half * W_BYTES / 2);
    u64 x = wgmma_descriptor(stage + W_BYTES);
    wgmma_fence();
#pragma unroll
    for (u32 k = 0; k < 4; ++k) {
        wgmma_ss<WGMMA_TYPES, W_ACROSS, FEED == BOTH_ACROSS>(sums, w + k * wgmma_k_step(W_ACROSS),
                                                             x + k * wgmma_k_step(FEED == BOTH_ACROSS), keep || k > 0);
    }
    wgmma_commit_group();
}

// A group's last stage goes on into the next group. This zeroes its rows from `places` on, in the warpgroup's half of
// `w` and in each piece of `x`. Both warpgroups write the same zeros to `x`, so neither waits for the other.
DEVICE void clear_next_group(u8* stage, u32 half, u32 pieces, u32 places) {
#pragma unroll 1
    for (u32 at = 128 * places + 16 * (thread_id() % 128); at < 128 * STEP; at += 16 * 128) {
        *(FourWords*)(stage + half * W_BYTES / 2 + at) = {};
        for (u32 piece = 0; piece < pieces; ++piece) {
            *(FourWords*)(stage + W_BYTES + piece * 128 * STEP + at) = {};
        }
    }
    fence_proxy_async();
    sync_named(1 + half, 128);
}

template <u32 COUNT> DEVICE void sum_directly(u32 (&sums)[COUNT], Ring& ring, u32 steps, u32 places) {
    u32 half = warpgroup_id();
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, ring.advance()) {
        ring.wait_until_full();
        if (FEED == BOTH_ACROSS && step == places / STEP) {
            clear_next_group(ring.data(), half, 2 * COUNT / PIECE, places % STEP);
        }
        start_stage(sums, ring.address(), half, step > 0);
        // The other warpgroup keeps the tensor cores busy meanwhile.
        wgmma_wait_group<0>();
        release(ring.empty());
    }
    pin_registers(sums);
}

// The tensor cores keep few bits in sums of FP8 products. This adds each stage's sums in F32, with their scales.
template <u32 COUNT> DEVICE void sum_promoted(const Launch& p, u32 (&totals)[COUNT], Ring& ring, u32 steps) {
    u32 half = warpgroup_id();
    u32 sums[COUNT] = {};
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, ring.advance()) {
        ring.wait_until_full();
        start_stage(sums, ring.address(), half, false);
        wgmma_wait_group<0>();
        pin_registers(sums);
        if (has_blocks(p)) {
            const float* scales = (const float*)(ring.data() + SCALES_AT);
            float of_w[2] = {scales[64 * half + wgmma_row()], scales[64 * half + wgmma_row() + 8]};
#pragma unroll
            for (u32 i = 0; i < COUNT; ++i) {
                TwoWords of_x = ((const TwoWords*)(scales + FEATURES))[i / 4 * 4 + lane_id() % 4];
                totals[i] = as_bits(
                    fma(as_float(sums[i]), as_float(i % 2 ? of_x.b : of_x.a) * of_w[i / 2 % 2], as_float(totals[i])));
            }
            sync_warp(ALL_LANES);
            release(ring.empty());
        } else {
            release(ring.empty());
#pragma unroll
            for (u32 i = 0; i < COUNT; ++i) {
                totals[i] = as_bits(as_float(totals[i]) + as_float(sums[i]));
            }
        }
    }
}

// Multiplies a slab while it unpacks the next. `steps` counts down the stages that are left.
template <u32 COUNT>
DEVICE void add_slab(u32 (&sums)[COUNT], Unpacker& unpacker, Ring& ring, u32& steps, u32 slab, const Fragments& now,
                     Fragments& next) {
    u64 x = wgmma_descriptor(ring.address() + W_BYTES + slab * X_SLAB);
    Mbarrier empty = ring.empty();
    if (slab + 1 == SLABS) {
        ring.advance();
        if (--steps > 0) {
            ring.wait_until_full();
        }
    }
    wgmma_fence();
#pragma unroll
    for (u32 k = 0; k < 4; ++k) {
        wgmma_rs<WGMMA_TYPES, false>(sums, now.words + 4 * k, x + k * wgmma_k_step(false), true);
    }
    wgmma_commit_group();
    // After the last step this unpacks whatever is there, and nothing uses it.
    next = unpacker.unpack(ring.data(), (slab + 1) % SLABS);
    pin_registers(next.words);
    wgmma_wait_group<0>();
    if (slab + 1 == SLABS) {
        release(empty);
    }
}

// The tensor cores read a slab's registers until they are done. The compiler respects that only if two sets take turns:
// it would drop a copy from one to the other, and overwrite them.
template <u32 COUNT> DEVICE void sum_unpacked(Unpacker unpacker, u32 (&sums)[COUNT], Ring& ring, u32 steps) {
    ring.wait_until_full();
    Fragments even = unpacker.unpack(ring.data(), 0);
    Fragments odd;
    do {
#pragma unroll
        for (u32 slab = 0; slab < SLABS; slab += 2) {
            add_slab(sums, unpacker, ring, steps, slab, even, odd);
            if (SLABS > 1 || steps > 0) {
                add_slab(sums, unpacker, ring, steps, (slab + 1) % SLABS, odd, even);
            }
        }
    } while (steps > 0);
    pin_registers(sums);
}

// Adds the other blocks' sums to those of the cluster's first, in the order of their ranks.
template <u32 COUNT> DEVICE void join_sums(u32 (&sums)[COUNT]) {
    FourWords* own = (FourWords*)shared_memory() + thread_id();
#pragma unroll
    for (u32 i = 0; i < COUNT; i += 4) {
        if (rank_in_cluster() > 0) {
            own[64 * i] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
        }
    }
    sync_cluster();
#pragma unroll
    for (u32 i = 0; i < (CLUSTER - 1) * COUNT; i += 4) {
        if (rank_in_cluster() > 0) {
            break;
        }
        u32 from = cluster_address(shared_address(own + 64 * (i % COUNT)), 1 + i / COUNT);
        u32* to = sums + i % COUNT;
        u32 terms[4];
        load_from_cluster(terms, from);
#pragma unroll
        for (u32 e = 0; e < 4; ++e) {
            to[e] = X_TYPE == I8 ? to[e] + terms[e] : as_bits(as_float(to[e]) + as_float(terms[e]));
        }
    }
}
