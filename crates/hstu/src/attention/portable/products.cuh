// A warp's two kinds of matrix product, on 16 rows. A "warp" here is an aligned group of 32 lanes.
//
// NVIDIA GPUs multiply F16 and BF16 on their tensor cores. F32, and every type elsewhere, takes FMAs that keep the same
// accumulators in the same lanes.
#pragma once
#include "mma.cuh"
#include "rows.cuh"

// 16 by `N` accumulators: `at[j][e]` is in row `lane_row(e / 2)` and column `lane_column(j, e % 2)`.
template <u32 N> struct Accumulators {
    float at[N / 8][4];
};

DEVICE u32 lane_row(u32 half) { return thread_id() % 32 / 4 + 8 * half; }
DEVICE u32 lane_column(u32 j, u32 odd) { return 8 * j + thread_id() % 4 * 2 + odd; }

// A tile in shared memory, whose rows have zeros after their `dim` elements.
struct ColumnTile {
    u8* data;
    u32 pitch;
    u32 dim;
};

// The warp's rows of one operand, which stay while tiles of columns pass.
template <u32 DIM> struct ResidentRows {
    // The addresses of this lane's two rows.
    const u8* rows[2];
#ifdef TENSOR_CORES
    FourWords fragments[DIM / 16];
#endif

    DEVICE void load(u32 type, bool aligned, u32 dim) {
#ifdef TENSOR_CORES
        if (type == F32) {
            return;
        }
        auto pair = [&](u32 half, u32 j) -> u32 {
            u32 column = lane_column(j, 0);
            const u16* from = (const u16*)rows[half] + column;
            if (column >= dim) {
                return 0;
            }
            return aligned ? *(const u32*)from : from[0] | (column + 1 < dim ? (u32)from[1] << 16 : 0);
        };
#pragma unroll
        for (u32 i = 0; i < DIM / 16; ++i) {
            fragments[i] = {pair(0, 2 * i), pair(1, 2 * i), pair(0, 2 * i + 1), pair(1, 2 * i + 1)};
        }
#endif
    }

    // These rows times the transpose of the tile's `N` rows.
    template <u32 N> DEVICE Accumulators<N> times_transposed(u32 type, bool aligned, const ColumnTile& tile) const {
        Accumulators<N> product = {};
#ifdef TENSOR_CORES
        if (type != F32) {
            SharedTile shared = {tile.data, tile.pitch, false};
#pragma unroll
            for (u32 i = 0; i < DIM / 16; ++i) {
#pragma unroll
                for (u32 j = 0; j < N / 8; j += 2) {
                    FourWords b =
                        shared.ldmatrix_x4(type, 8 * j + thread_id() / 16 % 2 * 8, 16 * i + (thread_id() & 8));
                    mma_m16n8k16(type, product.at[j], fragments[i], {b.a, b.b});
                    mma_m16n8k16(type, product.at[j + 1], fragments[i], {b.c, b.d});
                }
            }
            return product;
        }
#endif
#pragma unroll 1
        for (u32 k = 0; k < tile.dim; k += 4) {
            u32 byte = k * size_of(type);
            Floats<4> a[2] = {load_floats<4>(rows[0] + byte, type, aligned, tile.dim - k),
                              load_floats<4>(rows[1] + byte, type, aligned, tile.dim - k)};
#pragma unroll
            for (u32 column = 0; column < N / 4; ++column) {
                const u8* from = tile.data + lane_column(column / 2, column % 2) * tile.pitch + byte;
                Floats<4> b = load_floats<4>(from, type, true, 4);
#pragma unroll
                for (u32 i = 0; i < 8; ++i) {
                    float& sum = product.at[column / 2][i / 4 * 2 + column % 2];
                    sum = fma(a[i / 4][i % 4], b[i % 4], sum);
                }
            }
        }
        return product;
    }
};

// Adds `weights` times the tile's `N` rows, from their element `first` on.
template <u32 N, u32 WIDTH>
DEVICE void add_product(u32 type, Accumulators<WIDTH>& sums, const Accumulators<N>& weights, const ColumnTile& tile,
                        u32 first, u32 padded_dim) {
#ifdef TENSOR_CORES
    if (type != F32) {
        SharedTile shared = {tile.data, tile.pitch, true};
#pragma unroll
        for (u32 i = 0; i < N / 16; ++i) {
            const float(&low)[4] = weights.at[2 * i];
            const float(&high)[4] = weights.at[2 * i + 1];
            FourWords a = {to_pair(type, low[0], low[1]), to_pair(type, low[2], low[3]),
                           to_pair(type, high[0], high[1]), to_pair(type, high[2], high[3])};
#pragma unroll
            for (u32 j = 0; j < WIDTH / 8; j += 2) {
                if (padded_dim % WIDTH != 0 && first + 8 * j >= padded_dim) {
                    break;
                }
                u32 element = first + 8 * j + thread_id() / 16 % 2 * 8;
                FourWords b = shared.ldmatrix_x4(type, element, 16 * i + (thread_id() & 8));
                mma_m16n8k16(type, sums.at[j], a, {b.a, b.b});
                mma_m16n8k16(type, sums.at[j + 1], a, {b.c, b.d});
            }
        }
        return;
    }
#endif
    Lanes warp = Group::apart(32).among;
#pragma unroll 1
    for (u32 row = 0; row < N; ++row) {
        float own[2] = {};
#pragma unroll
        for (u32 column = 0; column < N / 4; ++column) {
            if (column == row / 8 * 2 + row % 2) {
                own[0] = weights.at[column / 2][column % 2];
                own[1] = weights.at[column / 2][2 + column % 2];
            }
        }
        u32 holder = lane_id() / 4 * 4 + row % 8 / 2;
        float upper = as_float(shfl_sync(warp, as_bits(own[0]), holder));
        float lower = as_float(shfl_sync(warp, as_bits(own[1]), holder));
        const u8* from = tile.data + row * tile.pitch + (first + lane_column(0, 0)) * size_of(type);
#pragma unroll
        for (u32 j = 0; j < WIDTH / 8; ++j) {
            if (first + 8 * j < tile.dim) {
#pragma unroll
                for (u32 odd = 0; odd < 2; ++odd) {
                    float b = load_element(type, from, 8 * j + odd);
                    sums.at[j][odd] = fma(upper, b, sums.at[j][odd]);
                    sums.at[j][2 + odd] = fma(lower, b, sums.at[j][2 + odd]);
                }
            }
        }
    }
}
