// The main loop of up to 16 rows of BF16 times 4-bit integers. The consumers' instructions limit it, so they do not
// dequantize: the tensor cores multiply `x` by the bare codes plus 136, and a quantization group's scale and zero point
// are applied to that sum and to the sum of `x`.
//
// A stage has two slices of 128 along K, each within one group. Before the consumers see it, a producer warp for each
// slice sums the rows of `x`, and puts its columns in the order in which packed codes unpack.
#pragma once
#include "mma.cuh"
#include "upcast.cuh"

constexpr u32 SLICE_K = STAGE_K / SLICES;
constexpr bool CODES_ARE_PACKED = MAINLOOP == Mainloop::PackedInt4;

// The offset of 16 bytes in a swizzled tile. The shuffle keeps the compiler from working it out again in each step.
DEVICE u32 chunk_offset(u32 row, u32 chunk) { return shuffle(row * 128 + (chunk ^ row % 8) * 16, lane_id()); }

// Takes eight rows of `x` in an order that keeps their loads free of bank conflicts.
DEVICE u32 staggered_row(u32 index) { return index / 2 + index % 2 * 4; }

// A quad's lane `t` unpacks the codes from `8 * t` on, as pairs that are four apart. This stores a lane's eight
// columns of `x` where wgmma looks for their partners.
DEVICE void store_in_unpacked_order(u32 address, FourWords eight) {
    u32 pairs[4] = {__byte_perm(eight.a, eight.c, 0x5410), __byte_perm(eight.a, eight.c, 0x7632),
                    __byte_perm(eight.b, eight.d, 0x5410), __byte_perm(eight.b, eight.d, 0x7632)};
    stmatrix_x4(address, pairs);
}

// One warp prepares this slice of each stage.
DEVICE void prepare_slices(const HopperGemmParams& p, Stages stages, u32 slice) {
    constexpr u32 ONES = 0x3F803F80;
    u32 row = staggered_row(lane_id() / 4);
    u32 from = chunk_offset(row, lane_id() % 4);
    u32 to = chunk_offset(staggered_row(lane_id() % 8), lane_id() / 8);
    for (TileScheduler tile; tile.advance(p.gemm);) {
#pragma unroll 1
        for (u32 step = tile.first_step; step < tile.end_step; ++step) {
            stages.wait_until_full();
#pragma unroll
            for (u32 first_row = 0; first_row < TILE_M; first_row += 8) {
                u32 corner = W_BYTES + 2 * slice * X_TILE_BYTES + first_row * 128;
                // Of a lane's part of the slice's 32 columns number `i`.
                auto offset = [&](u32 in_tile, u32 i) {
                    return corner + i / 2 * X_TILE_BYTES + (in_tile ^ i % 2 * 64);
                };
                FourWords columns[4];
#pragma unroll
                for (u32 i = 0; i < 4; ++i) {
                    columns[i] = *(const FourWords*)(stages.data() + offset(from, i));
                }
                float sums[4] = {};
#pragma unroll
                for (u32 i = 0; i < 4; ++i) {
                    mma_m16n8k16(BF16, sums, columns[i], {ONES, ONES});
                    if (CODES_ARE_PACKED) {
                        store_in_unpacked_order(stages.address() + offset(to, i), columns[i]);
                    }
                }
                if (lane_id() % 4 == 0) {
                    ((float*)(stages.data() + X_SUMS_OFFSET))[slice * TILE_M + first_row + row] = sums[0] + sums[2];
                }
            }
            // Absent zero points are zeros, which spares the consumers a test.
            if (!p.gemm.problem.w.zeros.data) {
                ((FourWords*)(stages.data() + ZEROS_OFFSET))[32 * slice + lane_id()] = {};
            }
            if (CODES_ARE_PACKED) {
                fence_proxy_async();
            }
            sync_warp(ALL_LANES);
            if (elect_one()) {
                stages.prepared(stages.stage).arrive();
            }
            stages.advance();
        }
    }
}

// A consumer thread's codes of one slice.
struct SliceCodes {
    u32 words[8];

    DEVICE static u32 offset_in_stage() {
        u32 row = thread_id() / 32 * 16 + lane_id() % 16;
        return CODES_ARE_PACKED ? chunk_offset(row, lane_id() / 16) : 4 * thread_id();
    }

    DEVICE void load(const Stages& stages, u32 offset, u32 slice) {
        if (CODES_ARE_PACKED) {
            ldmatrix_x4(words, stages.address() + (offset ^ 64 * slice));
            ldmatrix_x4(words + 4, stages.address() + (offset ^ (64 * slice + 32)));
            return;
        }
#pragma unroll
        for (u32 k = 0; k < 8; ++k) {
            words[k] = ((const u32*)(stages.data() + offset))[(8 * slice + k) * CONSUMER_THREADS];
        }
    }

    // Starts the slice's eight wgmmas.
    template <u32 COUNT> DEVICE void multiply(u32 (&partial)[COUNT], u64 x) const {
        u32 fragments[32];
#pragma unroll
        for (u32 i = 0; i < 32; ++i) {
            u32 k = i / 4;
            u32 codes = CODES_ARE_PACKED ? words[k / 2 * 2 + i % 2] >> i % 8 / 2 * 4 : words[k] >> i % 4 * 4;
            fragments[i] = biased_pair(codes);
        }
        pin_registers(fragments);
        wgmma_fence();
#pragma unroll
        for (u32 k = 0; k < 8; ++k) {
            u32 to_columns = k / 4 * X_TILE_BYTES / 16 + k % 4 * wgmma_k_step(false);
            wgmma_rs<WgmmaTypes::BF16, false>(partial, fragments + 4 * k, x + to_columns, k > 0);
        }
        wgmma_commit_group();
    }
};

// Adds what a slice's zero points give, less the bias of its codes, and returns the scales of this thread's two rows.
// `scales` and `x_sums` point to the first that this thread needs.
template <u32 COUNT> DEVICE Floats<2> apply_zero_points(u32 (&acc)[COUNT], const u8* scales, const TwoWords* x_sums) {
    Floats<2> row_scales;
    float zeros[2];
#pragma unroll
    for (u32 h = 0; h < 2; ++h) {
        row_scales[h] = load_float(scales, SCALE_TYPE, 8 * h);
        zeros[h] = fma(-CODE_BIAS, row_scales[h], load_float(scales + ZEROS_OFFSET - SCALES_OFFSET, SCALE_TYPE, 8 * h));
    }
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
        TwoWords sums = x_sums[i / 4 * 4];
        acc[i] = as_bits(fma(zeros[i / 2 % 2], as_float(i % 2 ? sums.b : sums.a), as_float(acc[i])));
    }
    return row_scales;
}

template <u32 COUNT>
DEVICE void mainloop_short_int4(const Operand& w, const TileScheduler& tile, u32 (&acc)[COUNT], Stages& stages) {
    // The slices in flight. Two blocks on an SM have registers for only one.
    constexpr u32 BATCH = SLICES / BLOCKS_PER_SM;
    u32 codes_offset = SliceCodes::offset_in_stage();
    u32 scales_offset = shuffle((thread_id() / 32 * 16 + lane_id() / 4) * size_of(SCALE_TYPE), lane_id());
    u32 sums_offset = shuffle(lane_id() % 4 * 8, lane_id());
    u32 slices_per_group = (u32)w.block_k / SLICE_K;
    u32 slices_left_in_group = shuffle(slices_per_group - SLICES * tile.first_step % slices_per_group, 0);
    u32 steps = tile.end_step - tile.first_step;
    SliceCodes codes[BATCH];
    auto load_codes = [&](u32 first_slice) {
#pragma unroll
        for (u32 i = 0; i < BATCH; ++i) {
            codes[i].load(stages, codes_offset, first_slice + i);
        }
    };
    stages.wait_until_prepared();
    load_codes(0);
#pragma unroll 1
    do {
        const u8* scales = stages.data() + SCALES_OFFSET + scales_offset;
        const TwoWords* x_sums = (const TwoWords*)(stages.data() + X_SUMS_OFFSET + sums_offset);
        u64 x = wgmma_descriptor(stages.address() + W_BYTES);
        Mbarrier empty = stages.empty();
        --steps;
#pragma unroll
        for (u32 first = 0; first < SLICES; first += BATCH) {
            u32 partial[BATCH][COUNT];
            Floats<2> row_scales[BATCH];
#pragma unroll
            for (u32 i = 0; i < BATCH; ++i) {
                row_scales[i] = apply_zero_points(acc, scales, x_sums + (first + i) * TILE_M / 2);
                codes[i].multiply(partial[i], x + 2 * (first + i) * X_TILE_BYTES / 16);
                bool ends_group = slices_left_in_group == 1;
                scales += ends_group ? TILE_N * size_of(SCALE_TYPE) : 0;
                slices_left_in_group = ends_group ? slices_per_group : slices_left_in_group - 1;
            }
            bool ends_stage = first + BATCH == SLICES;
            if (ends_stage) {
                stages.advance();
            }
            if (ends_stage && steps > 0) {
                stages.wait_until_prepared();
            }
            // After the last step this loads whatever is there, and nothing uses it.
            load_codes((first + BATCH) % SLICES);
            wgmma_wait_group<0>();
            if (ends_stage) {
                release_stage<MULTICAST_BLOCKS>(empty);
            }
#pragma unroll
            for (u32 i = 0; i < BATCH; ++i) {
                pin_registers(partial[i]);
#pragma unroll
                for (u32 j = 0; j < COUNT; ++j) {
                    acc[j] = as_bits(fma(row_scales[i][j / 2 % 2], as_float(partial[i][j]), as_float(acc[j])));
                }
            }
        }
    } while (steps > 0);
}
