// Warp-level matrix multiplication (`mma`, `ldmatrix`), and the main loop of a portable tiled GEMM.
//
// NVIDIA GPUs multiply F16 and BF16 on their tensor cores. F32, and every type elsewhere, takes a portable twin that
// keeps the same accumulators in the same lanes. A "warp" here is an aligned group of 32 lanes, also where WARP is 64.
#pragma once
#include "cp_async.cuh"

// `c += a * b` with M = 16, N = 8 and K = 16, in F16 or BF16. The whole warp calls this. Lane `4 * g + t` holds:
// - of `a`, rows g and g + 8 at k = 2t and 2t + 1, and then those rows at k + 8;
// - of `b`, column g at k = 2t and 2t + 1, and then at k + 8;
// - of `c`, columns 2t and 2t + 1 of row g, and then of row g + 8.
DEVICE void mma_m16n8k16(u32 type, float& c0, float& c1, float& c2, float& c3, FourWords a, TwoWords b) {
#ifdef TENSOR_CORES
#define MMA(TYPE)                                                    \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE       \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                     \
        : "r"(a.a), "r"(a.b), "r"(a.c), "r"(a.d), "r"(b.a), "r"(b.b))
    if (type == F16) {
        MMA("f16");
    } else {
        MMA("bf16");
    }
#undef MMA
#else
    float* c[4] = {&c0, &c1, &c2, &c3};
    Lanes warp = Group::apart(32).among;
    u32 first_lane = lane_id() / 32 * 32;
    u32 g = thread_id() / 4 % 8;
    u32 t = thread_id() % 4;
#pragma unroll 1
    for (u32 step = 0; step < 8; ++step) {
        u32 row_lane = first_lane + 4 * g + step % 4;
        u32 column_lane = first_lane + 8 * t + step % 4;
        u32 b_word = step < 4 ? b.a : b.b;
        Raw<4> rows = {
            {shfl_sync(warp, step < 4 ? a.a : a.c, row_lane), shfl_sync(warp, step < 4 ? a.b : a.d, row_lane)}};
        Raw<4> columns = {{shfl_sync(warp, b_word, column_lane), shfl_sync(warp, b_word, column_lane + 4)}};
        u32 half_type = type == F16 ? F16 : BF16;
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            *c[i / 2] = fma(rows.get(half_type, i / 4 * 2 + i % 2), columns.get(half_type, i % 4), *c[i / 2]);
        }
    }
#endif
}

DEVICE void mma_m16n8k16(u32 type, float (&c)[4], FourWords a, TwoWords b) {
    mma_m16n8k16(type, c[0], c[1], c[2], c[3], a, b);
}

// A tile of A or B in shared memory. An element has an index `k` along K, and an index `mn`: its row in A, or its
// column in B. The address and the pitch are multiples of 16 bytes.
struct SharedTile {
    const u8* data;
    u32 pitch;
    // Whether `mn` is the contiguous index. Otherwise `k` is.
    bool mn_major;

    DEVICE const u8* at(u32 type, u32 mn, u32 k) const {
        return data + (mn_major ? k * pitch + mn * size_of(type) : mn * pitch + k * size_of(type));
    }

    DEVICE float get(u32 type, u32 mn, u32 k) const {
        const u8* from = at(type, mn, k);
        return type == F32   ? *(const float*)from
               : type == F16 ? from_f16(*(const u16*)from)
                             : as_float((u32) * (const u16*)from << 16);
    }

#ifdef TENSOR_CORES
    // Loads four fragments of 8 by 8. Lanes `8 * i` to `8 * i + 7` all name the corner of fragment `i`.
    DEVICE FourWords ldmatrix_x4(u32 type, u32 mn, u32 k) const {
        u32 address = (u32)__cvta_generic_to_shared(at(type, mn, k) + thread_id() % 8 * pitch);
        FourWords w;
        if (mn_major) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                         : "=r"(w.a), "=r"(w.b), "=r"(w.c), "=r"(w.d)
                         : "r"(address)
                         : "memory");
        } else {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                         : "=r"(w.a), "=r"(w.b), "=r"(w.c), "=r"(w.d)
                         : "r"(address)
                         : "memory");
        }
        return w;
    }
#endif
};

// A warp's 32 by 32 accumulators: `at[i][j][e]` is in `row(i)` and `column(j) + e`.
struct WarpTile {
    float at[4][4][2];

    DEVICE static u32 row(u32 i) { return 8 * i + thread_id() % 32 / 4; }
    DEVICE static u32 column(u32 j) { return 8 * j + thread_id() % 4 * 2; }

    // Adds `a * b` over the first `k_extent` of K, rounded up to 16. Only the first `rows` rows need come out right.
    // The whole warp calls this.
    DEVICE void multiply_add(u32 type, const SharedTile& a, const SharedTile& b, u32 k_extent, i32 rows) {
        for (u32 k = 0; k < k_extent; k += 16) {
            multiply_add_k16(type, a, b, k, rows);
        }
    }

    // The same for the 16 of K from `k` on.
    DEVICE void multiply_add_k16(u32 type, const SharedTile& a, const SharedTile& b, u32 k, i32 rows) {
#ifdef TENSOR_CORES
        if (type != F32) {
            return step_with_mma(type, a, b, k, rows);
        }
#endif
        if (rows <= 8) {
            step_with_fma<1>(type, a, b, k);
        } else {
            step_with_fma<4>(type, a, b, k);
        }
    }

  private:
    template <u32 LANE_ROWS>
    DEVICE void step_with_fma(u32 type, const SharedTile& a, const SharedTile& b, u32 first_k) {
#pragma unroll 4
        for (u32 k = 0; k < 16; ++k) {
            float a_values[LANE_ROWS];
#pragma unroll
            for (u32 i = 0; i < LANE_ROWS; ++i) {
                a_values[i] = a.get(type, row(i), first_k + k);
            }
#pragma unroll
            for (u32 j = 0; j < 8; ++j) {
                float b_value = b.get(type, column(j / 2) + j % 2, first_k + k);
#pragma unroll
                for (u32 i = 0; i < LANE_ROWS; ++i) {
                    at[i][j / 2][j % 2] = fma(a_values[i], b_value, at[i][j / 2][j % 2]);
                }
            }
        }
    }

#ifdef TENSOR_CORES
    DEVICE void step_with_mma(u32 type, const SharedTile& a, const SharedTile& b, u32 k, i32 rows) {
        u32 odd = thread_id() / 8 % 2 * 8;
        u32 upper = thread_id() / 16 % 2 * 8;
        FourWords b_fragments[2] = {b.ldmatrix_x4(type, upper, k + odd), b.ldmatrix_x4(type, 16 + upper, k + odd)};
#pragma unroll
        for (u32 i = 0; i < 4; i += 2) {
            if ((i32)(8 * i) >= rows) {
                break;
            }
            FourWords a_fragment = a.ldmatrix_x4(type, 8 * i + odd, k + upper);
#pragma unroll
            for (u32 j = 0; j < 4; ++j) {
                const FourWords& both = b_fragments[j / 2];
                TwoWords b_fragment = j % 2 ? TwoWords{both.c, both.d} : TwoWords{both.a, both.b};
                mma_m16n8k16(type, at[i][j][0], at[i][j][1], at[i + 1][j][0], at[i + 1][j][1], a_fragment, b_fragment);
            }
        }
    }
#endif
};

// The main loop of a block's GEMM over `k_extent`, with two stages of shared memory: `load(k, stage)` starts the
// `cp_async` copies of the K-tile that begins at `k`, while `multiply(k, stage)` works on the one before. The whole
// block calls this, and afterwards both stages are free. `tile_k` is a power of two.
template <class Load, class Multiply>
DEVICE void double_buffered_mainloop(u64 k_extent, u32 tile_k, Load load, Multiply multiply) {
    auto start = [&](u64 k) {
        if (k < k_extent) {
            load(k, (u32)(k / tile_k % 2));
        }
        cp_async_commit_group();
    };
    start(0);
    for (u64 k = 0; k < k_extent; k += tile_k) {
        start(k + tile_k);
        cp_async_wait_group<1>();
        sync_block();
        multiply(k, (u32)(k / tile_k % 2));
        sync_block();
    }
}
