// The GEMM for any GPU, layout and format. Blocks take output tiles of 64 by 64 in turn.
//
// Both operands are decoded to 16-bit floats in shared memory, which loses nothing except under the scales of 4-bit
// integers, and each group of 32 lanes multiplies a quarter of the tile. Decoding is what limits it.
#include "mma.cuh"
#include "problem.cuh"

constexpr u32 TILE_K = 64;
constexpr u32 PITCH = 2 * TILE_K + 16;
// Unrolled, the general variant would take ten seconds to compile.
constexpr int UNROLLED = W_TYPE == AT_RUN_TIME ? 1 : 8;

DEVICE u32 code_at(const Operand& operand, u32 type, u64 group, u64 row, u64 k) {
    const Strided& codes = operand.codes;
    if (type == F16 || type == BF16) {
        return ((const u16*)codes.data)[codes.index(group, row, k)];
    }
    if (type < E2M1) {
        return codes.data[codes.index(group, row, k)];
    }
    if (type <= ElementType::Int4) {
        return codes.data[codes.index(group, row, k / 2)] >> k % 2 * 4 & 15;
    }
    u64 nibble = shuffled_index(type, operand.rows, row, k);
    return codes.data[group * codes.strides.group + nibble / 2] >> nibble % 2 * 4 & 15;
}

DEVICE float micro_scale(const GemmParams& p, const Operand& operand, const GroupCursor& group, bool is_x, u64 row,
                         u32 k) {
    u64 block_k = operand.block_k;
    u64 blocks = (group.k + block_k - 1) / block_k;
    u64 first = group.index * operand.scales.strides.group;
    if (p.problem.grouping == Grouping::AlongK) {
        first = group.padded_before * ((operand.rows + 127) / 128 * 128);
    }
    if (p.problem.grouping == Grouping::AlongM && is_x) {
        u64 first_row =
            p.scale_rows ? p.checks.length(p.scale_rows, group.index, operand.scale_count) : group.padded_before;
        first = first_row * ((blocks + 3) / 4 * 4);
        row -= group.first_m;
    }
    u64 at = first + micro_index(row, (k - (u32)group.first_k) / (u32)block_k, blocks);
    if (at < operand.scale_count) {
        return from_code(operand.scales.element_type, operand.scales.data[at]);
    }
    p.checks.report(Violation::Rows, operand.scales_name, 0, at + 1, operand.scale_count);
    return 0;
}

// `count` elements of a row from `k` on, at most eight, as 16-bit floats.
DEVICE FourWords decode_vector(const GemmParams& p, const Operand& operand, u32 type, const GroupCursor& group,
                               bool is_x, u64 row, u32 k, u32 count) {
    u32 bits = type <= BF16 ? 16 : type < E2M1 ? 8 : 4;
    u64 codes = 0;
    u64 high_codes = 0;
    const u8* from =
        operand.codes.data + operand.codes.index(group.index, row, bits == 4 ? k / 2 : k) * (bits == 16 ? 2 : 1);
    if (type <= ElementType::Int4 && count == 8 && operand.codes.strides.k == 1 && ((u64)from & (bits - 1)) == 0 &&
        (bits > 4 || k % 2 == 0)) {
        if (bits == 16) {
            return *(const FourWords*)from;
        }
        codes = bits == 8 ? *(const u64*)from : *(const u32*)from;
    } else {
#pragma unroll UNROLLED
        for (u32 i = 0; i < 8; ++i) {
            u64 code = i < count ? code_at(operand, type, group.index, row, k + i) : 0;
            if (i * bits < 64) {
                codes |= code << i * bits;
            } else {
                high_codes |= code << i * bits % 64;
            }
        }
        if (bits == 16) {
            return {(u32)codes, (u32)(codes >> 32), (u32)high_codes, (u32)(high_codes >> 32)};
        }
    }
    // The blocks of these scales are multiples of eight long, so a vector has one scale.
    float scale = 1;
    float zero = 0;
    float values[8];
    u64 table = 0;
    if (type >= ElementType::Int4) {
        u32 block = k / (u32)operand.block_k;
        if (type == ElementType::Int4ForFp8) {
            table = ((const u64*)operand.scales.data)[operand.scales.index(group.index, row, block)];
        } else {
            scale = operand.scales.get(group.index, row, block, 1);
            zero = operand.zeros.get(group.index, row, block, 0);
        }
    } else if (operand.scaling == Scaling::Micro) {
        scale = micro_scale(p, operand, group, is_x, row, k);
    }
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        u32 code = (u32)(codes >> i * bits % 64) & ((1 << bits) - 1);
        values[i] = type == ElementType::Int4ForFp8 ? from_table(table, code) : fma(from_code(type, code), scale, zero);
        if (i >= count) {
            values[i] = 0;
        }
    }
    return {to_bf16_pair(values[0], values[1]), to_bf16_pair(values[2], values[3]), to_bf16_pair(values[4], values[5]),
            to_bf16_pair(values[6], values[7])};
}

// Fills a tile with `rows` by `k_extent` elements from `first_row` and `first_k` on, and the rest of it with zeros.
DEVICE SharedTile load_tile(u8* tile, const GemmParams& p, const Operand& operand, u32 type, const GroupCursor& group,
                            bool is_x, u64 first_row, u32 rows, u32 first_k, u32 k_extent) {
    bool mn_major = type <= BF16 && operand.codes.strides.row == 1 && operand.codes.strides.k != 1;
#pragma unroll 1
    for (u32 vector = thread_id(); vector < TILE_MN * TILE_K / 8; vector += THREADS) {
        // Its position along the tile's strided and contiguous axes.
        u32 outer = vector / 8;
        u32 inner = vector % 8 * 8;
        FourWords words = {};
        if (mn_major && outer < k_extent) {
            Raw<8> raw = load_vector<8>(operand.codes.data +
                                            2 * operand.codes.index(group.index, first_row + inner, first_k + outer),
                                        BF16, false, (i32)(rows - inner));
            words = {raw.words[0], raw.words[1], raw.words[2], raw.words[3]};
        } else if (!mn_major && outer < rows && inner < k_extent) {
            words = decode_vector(p, operand, type, group, is_x, first_row + outer, first_k + inner,
                                  min(k_extent - inner, 8u));
        }
        *(FourWords*)(tile + outer * PITCH + 2 * inner) = words;
    }
    return {tile, PITCH, mn_major};
}

DEVICE float block_scale(const Operand& operand, const GroupCursor& group, u64 row, u32 k) {
    if (!operand.has_block_scales()) {
        return 1;
    }
    BlockScales scales = BlockScales::of(operand, group, row);
    return load_float(operand.scales.data, operand.scales.element_type,
                      scales.first + k / (u32)operand.block_k * scales.stride);
}

// A K-tile ends where a block scale does, so that each row has one scale in it.
DEVICE u32 k_until_next_scale(const Operand& operand, u32 k) {
    return operand.has_block_scales() ? (u32)operand.block_k - k % (u32)operand.block_k : TILE_K;
}

KERNEL(gemm, 2) {
    SHARED FourWords tiles[2][TILE_MN * PITCH / 16];
    SHARED float scales[2][TILE_MN];
    const Problem& problem = p.problem;
    const Operand& x = problem.x;
    const Operand& w = problem.w;
    u32 x_type = chosen(X_TYPE, x.codes.element_type);
    u32 w_type = chosen(W_TYPE, w.codes.element_type);
    u32 mma_type = x_type == F16 ? F16 : BF16;
    u32 warp_m = thread_id() / 64 * 32;
    u32 warp_n = thread_id() / 32 % 2 * 32;
    u64 tile = block_id();
    u64 n_tiles = (w.rows + TILE_MN - 1) / TILE_MN;
    GroupCursor group;
    while (group.advance(p)) {
        u64 m_tiles = (group.m + TILE_MN - 1) / TILE_MN;
        for (; tile < m_tiles * n_tiles; tile += block_count()) {
            u64 first_m = group.first_m + tile % m_tiles * TILE_MN;
            u64 first_n = tile / m_tiles * TILE_MN;
            u32 m = (u32)min<u64>(group.first_m + group.m - first_m, TILE_MN);
            u32 n = (u32)min<u64>(w.rows - first_n, TILE_MN);
            WarpTile total = {};
            u32 first_k = (u32)group.first_k;
            u32 end_k = first_k + (u32)group.k;
            while (first_k < end_k) {
                u32 k_extent = min(min(end_k - first_k, TILE_K),
                                   min(k_until_next_scale(x, first_k), k_until_next_scale(w, first_k)));
                SharedTile a = load_tile((u8*)tiles[0], p, x, x_type, group, true, first_m, m, first_k, k_extent);
                SharedTile b = load_tile((u8*)tiles[1], p, w, w_type, group, false, first_n, n, first_k, k_extent);
                u32 row = thread_id() % TILE_MN;
                if (thread_id() < TILE_MN) {
                    scales[0][row] = row < m ? block_scale(x, group, first_m + row, first_k) : 0;
                } else {
                    scales[1][row] = row < n ? block_scale(w, group, first_n + row, first_k) : 0;
                }
                sync_block();
                a.data = a.at(mma_type, warp_m, 0);
                b.data = b.at(mma_type, warp_n, 0);
                WarpTile partial = {};
                for (u32 k = 0; k < k_extent && warp_m < m; k += 16) {
                    partial.multiply_add_k16(mma_type, a, b, k, (i32)(m - warp_m));
                }
#pragma unroll
                for (u32 i = 0; i < 32; ++i) {
                    float scale = scales[0][warp_m + WarpTile::row(i / 8)] *
                                  scales[1][warp_n + WarpTile::column(i / 2 % 4) + i % 2];
                    total.at[i / 8][i / 2 % 4][i % 2] += partial.at[i / 8][i / 2 % 4][i % 2] * scale;
                }
                sync_block();
                first_k += k_extent;
            }
            // The epilogue goes through shared memory, so that its stores are coalesced.
            float* staged = (float*)tiles;
#pragma unroll
            for (u32 i = 0; i < 32; ++i) {
                staged[(warp_m + WarpTile::row(i / 8)) * (TILE_MN + 1) + warp_n + WarpTile::column(i / 2 % 4) + i % 2] =
                    total.at[i / 8][i / 2 % 4][i % 2];
            }
            sync_block();
            if (u32 column = thread_id() % TILE_MN; column < n) {
                float scale = w.row_scales.get(group.index, first_n + column, 0, 1) *
                              problem.group_scales.get(group.index, 0, 0, 1) * problem.factor;
                float bias = problem.bias.get(group.index, first_n + column, 0, 0);
                for (u32 row = thread_id() / TILE_MN; row < m; row += THREADS / TILE_MN) {
                    u64 at = (group.matrix(problem) * x.rows + first_m + row) * w.rows + first_n + column;
                    float value =
                        fma(staged[row * (TILE_MN + 1) + column] * x.row_scales.get(group.index, first_m + row, 0, 1),
                            scale, bias);
                    store_float(problem.out, problem.out_type, at,
                                problem.accumulate ? value + load_float(problem.out, problem.out_type, at) : value);
                }
            }
            sync_block();
        }
        tile -= m_tiles * n_tiles;
    }
    clear_unused_rows(p, group, grid_thread(THREADS), grid_size(THREADS));
}
