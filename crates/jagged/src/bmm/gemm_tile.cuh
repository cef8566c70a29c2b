// One tile of a GEMM, for kernels of THREADS threads whose tiles have the side TILE.
#pragma once
#include "mma.cuh"
#include "operands.cuh"

constexpr u32 K_TILE_BYTES = 128;
constexpr u32 TILE_BYTES = TILE * (K_TILE_BYTES + 16);

// Rows are padded so that eight consecutive ones lie in different banks.
DEVICE u32 tile_pitch(u32 dtype, bool mn_major) { return (mn_major ? TILE * size_of(dtype) : K_TILE_BYTES) + 16; }

// Starts to load `mn_extent` by `k_extent` elements, from (`mn`, `k`) on, into a shared tile, with zeros around them.
DEVICE void load_tile(u8* tile, const DeviceOperand& operand, const u8* matrix, u32 dtype, bool mn_major, u64 mn,
                      u32 mn_extent, u64 k, u32 k_extent) {
    u32 size = size_of(dtype);
    u32 pitch = tile_pitch(dtype, mn_major);
    u32 chunks = pitch / 16 - 1;
    u32 byte = thread_id() % chunks * 16;
    u32 row = thread_id() / chunks;
    u32 step = THREADS / chunks;
    u32 height = mn_major ? k_extent : mn_extent;
    u32 bytes = clamp((i32)((mn_major ? mn_extent : k_extent) * size - byte), 0, 16);
    const u8* from = matrix + ((mn_major ? k : mn) + row) * operand.pitch + (mn_major ? mn : k) * size + byte;
    u8* to = tile + row * pitch + byte;
    constexpr u32 COPIES_PER_THREAD = TILE * K_TILE_BYTES / 16 / THREADS;
    if (operand.aligned) {
#pragma unroll
        for (u32 i = 0; i < COPIES_PER_THREAD; ++i) {
            bool inside = row + i * step < height && bytes;
            cp_async(to + i * step * pitch, inside ? from + i * step * operand.pitch : matrix, inside ? bytes : 0);
        }
        return;
    }
#pragma unroll
    for (u32 i = 0; i < COPIES_PER_THREAD; ++i) {
        Raw<8> raw =
            load_vector<8>(from + i * step * operand.pitch, dtype, false, row + i * step < height ? bytes / size : 0);
        *(FourWords*)(to + i * step * pitch) = {raw.words[0], raw.words[1], raw.words[2], raw.words[3]};
    }
}

// The epilogue. Stores `height` by `width` elements through shared memory, so that the stores coalesce. Rows from
// `rows` on are zero.
DEVICE void store_tile(u8* staging, const WarpTile& accumulators, const DeviceOperand& c, u8* corner, u32 dtype,
                       u32 rows, u32 height, u32 width) {
    u32 size = size_of(dtype);
    u32 pitch = (TILE + 8) * size;
    u32 warp = thread_id() / 32;
#pragma unroll
    for (u32 i = 0; i < 16; ++i) {
        u32 row = warp / 2 * 32 + WarpTile::row(i / 4);
        float low = row < rows ? accumulators.at[i / 4][i % 4][0] : 0;
        float high = row < rows ? accumulators.at[i / 4][i % 4][1] : 0;
        u8* to = staging + row * pitch + (warp % 2 * 32 + WarpTile::column(i % 4)) * size;
        if (dtype == F32) {
            *(TwoWords*)to = {as_bits(low), as_bits(high)};
        } else {
            *(u32*)to = dtype == F16 ? to_f16_pair(low, high) : to_bf16_pair(low, high);
        }
    }
    sync_block();
    u32 vector_bytes = c.aligned && width * size % 16 == 0 ? 16 : size;
    u32 row_vectors = TILE * size / vector_bytes;
    u32 byte = thread_id() % row_vectors * vector_bytes;
    for (u32 row = thread_id() / row_vectors; row < height && byte < width * size; row += THREADS / row_vectors) {
        store_vec128(corner + row * c.pitch + byte, vector_bytes,
                     load_vec128(staging + row * pitch + byte, vector_bytes));
    }
    sync_block();
}

// The product's `live` rows from `row` on, and its `width` columns from `column` on. `tiles` has 4 * TILE_BYTES.
DEVICE WarpTile multiply_tile(u8* tiles, u32 dtype, const DeviceOperand& a_operand, const u8* a_matrix, bool a_mn_major,
                              const DeviceOperand& b_operand, const u8* b_matrix, bool b_mn_major, u64 row, u32 live,
                              u64 column, u32 width, u64 k_len) {
    u32 k_tile = K_TILE_BYTES / size_of(dtype);
    u32 warp = thread_id() / 32;
    auto load = [&](u64 k, u32 stage) {
        u32 k_extent = (u32)min(k_len - k, (u64)k_tile);
        load_tile(tiles + 2 * stage * TILE_BYTES, a_operand, a_matrix, dtype, a_mn_major, row, live, k, k_extent);
        load_tile(tiles + (2 * stage + 1) * TILE_BYTES, b_operand, b_matrix, dtype, b_mn_major, column, width, k,
                  k_extent);
    };
    WarpTile accumulators = {};
    auto multiply = [&](u64 k, u32 stage) {
        SharedTile a = {tiles + 2 * stage * TILE_BYTES, tile_pitch(dtype, a_mn_major), a_mn_major};
        SharedTile b = {a.data + TILE_BYTES, tile_pitch(dtype, b_mn_major), b_mn_major};
        a.data = a.at(dtype, warp / 2 * 32, 0);
        b.data = b.at(dtype, warp % 2 * 32, 0);
        u32 k_extent = warp / 2 * 32 < live && warp % 2 * 32 < width ? (u32)min(k_len - k, (u64)k_tile) : 0;
        accumulators.multiply_add(dtype, a, b, k_extent, live - warp / 2 * 32);
    };
    if (live) {
        double_buffered_mainloop(k_len, k_tile, load, multiply);
    }
    return accumulators;
}
