// A GEMM per segment and head, in which the segment's length is M or K.
//
// Four warps compute a 64 x 64 tile of C, from double-buffered K-tiles of 128 bytes. Segments are short, so memory
// bandwidth is the limit and not arithmetic: small tiles waste little on ragged ends, and four blocks fit on an SM to
// hide each other's latency.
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

KERNEL(tiled_bmm, 4) {
    SHARED FourWords memory[4 * TILE_BYTES / 16];
    u8* tiles = (u8*)memory;
    u32 dtype = chosen(DTYPE, p.dtype);
    u32 size = size_of(dtype);
    u32 k_tile = K_TILE_BYTES / size;
    u32 warp = thread_id() / 32;
    bool a_mn_major = chosen(A_MN_MAJOR, p.a.mn_major);
    bool b_mn_major = chosen(B_MN_MAJOR, p.b.mn_major);

    p.offsets.check(p.checks, THREADS);
    if (p.c.jagged) {
        p.offsets.zero_outside(p.c.data, p.c.pitch, size, THREADS);
    }

    u64 strips = (p.n + TILE - 1) / TILE;
    for (u64 item = block_id(); item < p.offsets.segments * p.heads * p.splits * strips; item += block_count()) {
        u64 segment = item;
        u64 column = pop_digit(segment, strips) * TILE;
        u64 split = pop_digit(segment, p.splits);
        u64 head = pop_digit(segment, p.heads);
        Range range = p.offsets[segment];
        u64 rows = p.jagged_k ? p.m : min(range.length, p.m);
        u64 k_len = p.jagged_k ? min(range.length, p.k) : p.k;
        u64 height = p.c.jagged ? range.length : p.m;
        const u8* a_matrix = p.a.matrix(segment, range.start, head);
        const u8* b_matrix = p.b.matrix(segment, range.start, head);
        u32 width = (u32)min(p.n - column, (u64)TILE);

        for (u64 row = split * TILE; row < height; row += p.splits * TILE) {
            u32 live = row < rows ? (u32)min(rows - row, (u64)TILE) : 0;
            auto load = [&](u64 k, u32 stage) {
                u32 k_extent = (u32)min(k_len - k, (u64)k_tile);
                load_tile(tiles + 2 * stage * TILE_BYTES, p.a, a_matrix, dtype, a_mn_major, row, live, k, k_extent);
                load_tile(tiles + (2 * stage + 1) * TILE_BYTES, p.b, b_matrix, dtype, b_mn_major, column, width, k,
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
            u8* corner = p.c.matrix(segment, range.start, head) + row * p.c.pitch + column * size;
            store_tile(tiles, accumulators, p.c, corner, dtype, live, (u32)min(height - row, (u64)TILE), width);
        }
    }
}
