// A warp's two kinds of matrix product, on `ROW_TILES` times 16 rows. A "warp" here is an aligned group of 32 lanes.
//
// NVIDIA GPUs multiply F16 and BF16 on their tensor cores. F32, and every type elsewhere, takes FMAs that keep the same
// accumulators in the same lanes.
#pragma once
#include "mma.cuh"
#include "rows.cuh"

constexpr u32 WARP_ROWS = 16 * ROW_TILES;
constexpr u32 LANE_ROWS = WARP_ROWS / 8;

// `WARP_ROWS` by `N` accumulators: `at[r][c]` is in row `lane_row(r)` and column `lane_column(c)`.
template <u32 N> struct Accumulators {
    float at[LANE_ROWS][N / 4];

    // Adds `a * b` to the rows of tile `t` and the 16 columns from `16 * j` on.
    DEVICE void add_mma(u32 type, u32 t, u32 j, FourWords a, FourWords b) {
        float* upper = at[2 * t] + 4 * j;
        float* lower = at[2 * t + 1] + 4 * j;
        mma_m16n8k16(type, upper[0], upper[1], lower[0], lower[1], a, {b.a, b.b});
        mma_m16n8k16(type, upper[2], upper[3], lower[2], lower[3], a, {b.c, b.d});
    }
};

DEVICE u32 lane_row(u32 r) { return thread_id() % 32 / 4 + 8 * r; }
// How far a lane's column `c` is from its first.
CONSTEXPR u32 column_step(u32 c) { return c / 2 * 8 + c % 2; }
DEVICE u32 lane_column(u32 c) { return thread_id() % 4 * 2 + column_step(c); }

// A tile in shared memory, whose rows have zeros after their `dim` elements.
struct ColumnTile {
    u8* data;
    u32 pitch;
    u32 dim;

#ifdef TENSOR_CORES
    // The B operands of 16 columns from `column` on, for the 16 of K from `k` on.
    DEVICE FourWords fragments(u32 type, bool k_is_row, u32 column, u32 k) const {
        SharedTile shared = {data, pitch, k_is_row};
        return shared.ldmatrix_x4(type, column + thread_id() / 16 % 2 * 8, k + (thread_id() & 8));
    }
#endif
};

// The warp's rows of one operand, which stay while tiles of columns pass.
template <u32 DIM> struct ResidentRows {
    // The addresses of this lane's rows.
    const u8* rows[LANE_ROWS];
#ifdef TENSOR_CORES
    FourWords fragments[ROW_TILES][DIM / 16];
#endif

    DEVICE void load(u32 type, bool aligned, u32 dim) {
#ifdef TENSOR_CORES
        if (type == F32) {
            return;
        }
        auto pair = [&](u32 r, u32 c) -> u32 {
            u32 column = lane_column(c);
            const u16* from = (const u16*)rows[r] + column;
            if (column >= dim) {
                return 0;
            }
            return aligned ? *(const u32*)from : from[0] | (column + 1 < dim ? (u32)from[1] << 16 : 0);
        };
#pragma unroll
        for (u32 r = 0; r < LANE_ROWS; r += 2) {
#pragma unroll
            for (u32 c = 0; c < DIM / 4; c += 4) {
                fragments[r / 2][c / 4] = {pair(r, c), pair(r + 1, c), pair(r, c + 2), pair(r + 1, c + 2)};
            }
        }
#endif
    }

    // These rows times the transpose of the tile's `N` rows.
    template <u32 N> DEVICE Accumulators<N> times_transposed(u32 type, bool aligned, const ColumnTile& tile) const {
        Accumulators<N> product = {};
#ifdef TENSOR_CORES
        if (type != F32) {
#pragma unroll
            for (u32 k = 0; k < DIM / 16; ++k) {
#pragma unroll
                for (u32 j = 0; j < N / 16; ++j) {
                    FourWords b = tile.fragments(type, false, 16 * j, 16 * k);
#pragma unroll
                    for (u32 t = 0; t < ROW_TILES; ++t) {
                        product.add_mma(type, t, j, fragments[t][k], b);
                    }
                }
            }
            return product;
        }
#endif
#pragma unroll 1
        for (u32 k = 0; k < tile.dim; k += 4) {
            u32 byte = k * size_of(type);
            Floats<4> a[LANE_ROWS];
#pragma unroll
            for (u32 r = 0; r < LANE_ROWS; ++r) {
                a[r] = load_floats<4>(rows[r] + byte, type, aligned, tile.dim - k);
            }
#pragma unroll
            for (u32 c = 0; c < N / 4; ++c) {
                Floats<4> b = load_floats<4>(tile.data + lane_column(c) * tile.pitch + byte, type, true, 4);
#pragma unroll
                for (u32 i = 0; i < 4 * LANE_ROWS; ++i) {
                    product.at[i / 4][c] = fma(a[i / 4][i % 4], b[i % 4], product.at[i / 4][c]);
                }
            }
        }
        return product;
    }
};

// Adds `weights` times the tile's `N` rows, from their element `first` on. Those have room for `padded_dim` elements.
template <u32 N, u32 WIDTH>
DEVICE void add_product(u32 type, Accumulators<WIDTH>& sums, const Accumulators<N>& weights, const ColumnTile& tile,
                        u32 first, u32 padded_dim) {
#ifdef TENSOR_CORES
    if (type != F32) {
        auto pair = [&](u32 r, u32 c) { return to_pair(type, weights.at[r][c], weights.at[r][c + 1]); };
#pragma unroll
        for (u32 k = 0; k < N / 16; ++k) {
#pragma unroll
            for (u32 j = 0; j < WIDTH / 16; ++j) {
                if (padded_dim % WIDTH != 0 && first + 16 * j >= padded_dim) {
                    break;
                }
                FourWords b = tile.fragments(type, true, first + 16 * j, 16 * k);
#pragma unroll
                for (u32 r = 0; r < LANE_ROWS; r += 2) {
                    FourWords a = {pair(r, 4 * k), pair(r + 1, 4 * k), pair(r, 4 * k + 2), pair(r + 1, 4 * k + 2)};
                    sums.add_mma(type, r / 2, j, a, b);
                }
            }
        }
        return;
    }
#endif
#pragma unroll 1
    for (u32 k = 0; k < N; ++k) {
        float a[LANE_ROWS] = {};
#pragma unroll
        for (u32 r = 0; r < LANE_ROWS; ++r) {
#pragma unroll
            for (u32 c = 0; c < N / 4; ++c) {
                a[r] = column_step(c) == (k & ~6u) ? weights.at[r][c] : a[r];
            }
            u32 holder = lane_id() / 4 * 4 + k % 8 / 2;
            a[r] = as_float(shfl_sync(Group::apart(32).among, as_bits(a[r]), holder));
        }
        const u8* from = tile.data + k * tile.pitch + (first + lane_column(0)) * size_of(type);
#pragma unroll
        for (u32 c = 0; c < WIDTH / 4; ++c) {
            // The tile has zeros up to a multiple of 32, so that eight columns share a branch.
            if (first + c / 8 * 32 >= tile.dim) {
                break;
            }
            float b = load_element(type, from, column_step(c));
#pragma unroll
            for (u32 r = 0; r < LANE_ROWS; ++r) {
                sums.at[r][c] = fma(a[r], b, sums.at[r][c]);
            }
        }
    }
}
