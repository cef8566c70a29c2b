// A matrix product per segment and head, in which the segment's length is the number of rows or that of the terms.
//
// Four groups of 32 lanes make a tile of 64 by 64, from slices of 128 bytes along the sum, two of them in flight.
// Segments are short, so memory bandwidth is the limit and not arithmetic: small tiles waste little on ragged ends,
// and four blocks fit on a multiprocessor to cover each other's waits.
#include "mma.cuh"
#include "operands.cuh"

constexpr u32 THREADS = 128;
constexpr u32 SIDE = 64;
constexpr u32 SLICE = 128;
constexpr u32 TILE_BYTES = SIDE * (SLICE + 16);

// Rows are padded so that eight of them in a row lie in different banks.
DEVICE u32 tile_pitch(u32 type, bool across) { return (across ? SIDE * size_of(type) : SLICE) + 16; }

// Starts to fill a tile with `lines` by `places` elements from that line and place on, and with zeros around them.
DEVICE void fill(u8* tile, const Operand& operand, const u8* matrix, u32 type, bool across, u64 line, u32 lines,
                 u64 place, u32 places) {
    u32 size = size_of(type);
    u32 pitch = tile_pitch(type, across);
    u32 chunks = pitch / 16 - 1;
    u32 byte = thread_id() % chunks * 16;
    u32 row = thread_id() / chunks;
    u32 step = THREADS / chunks;
    u32 height = across ? places : lines;
    u32 bytes = clamp((i32)((across ? lines : places) * size - byte), 0, 16);
    const u8* from = matrix + ((across ? place : line) + row) * operand.pitch + (across ? line : place) * size + byte;
    u8* to = tile + row * pitch + byte;
    constexpr u32 EACH = SIDE * SLICE / 16 / THREADS;
    if (operand.aligned) {
#pragma unroll
        for (u32 i = 0; i < EACH; ++i) {
            bool inside = row + i * step < height && bytes;
            cp_async(to + i * step * pitch, inside ? from + i * step * operand.pitch : matrix, inside ? bytes : 0);
        }
        return;
    }
#pragma unroll
    for (u32 i = 0; i < EACH; ++i) {
        Raw<8> raw =
            load_vector<8>(from + i * step * operand.pitch, type, false, row + i * step < height ? bytes / size : 0);
        *(FourWords*)(to + i * step * pitch) = {raw.words[0], raw.words[1], raw.words[2], raw.words[3]};
    }
}

// Stores `height` by `width` elements by way of shared memory, so that rows go out whole. Those from `rows` on are
// zero.
DEVICE void store(u8* staging, const WarpTile& sums, const Operand& result, u8* corner, u32 type, u32 rows, u32 height,
                  u32 width) {
    u32 size = size_of(type);
    u32 pitch = (SIDE + 8) * size;
    u32 group = thread_id() / 32;
#pragma unroll
    for (u32 i = 0; i < 16; ++i) {
        u32 row = group / 2 * 32 + WarpTile::row(i / 4);
        float low = row < rows ? sums.at[i / 4][i % 4][0] : 0;
        float high = row < rows ? sums.at[i / 4][i % 4][1] : 0;
        u8* to = staging + row * pitch + (group % 2 * 32 + WarpTile::column(i % 4)) * size;
        if (type == F32) {
            *(TwoWords*)to = {as_bits(low), as_bits(high)};
        } else {
            *(u32*)to = type == F16 ? to_f16_pair(low, high) : to_bf16_pair(low, high);
        }
    }
    sync_block();
    u32 unit = result.aligned && width * size % 16 == 0 ? 16 : size;
    u32 units = SIDE * size / unit;
    u32 byte = thread_id() % units * unit;
    for (u32 row = thread_id() / units; row < height && byte < width * size; row += THREADS / units) {
        store_unit(corner + row * result.pitch + byte, unit, load_unit(staging + row * pitch + byte, unit));
    }
    sync_block();
}

UNTYPED_KERNEL(jagged_product, THREADS, 4, Product) {
    SHARED FourWords memory[4 * TILE_BYTES / 16];
    u8* tiles = (u8*)memory;
    u32 type = chosen(TYPE, p.type);
    u32 size = size_of(type);
    u32 depth = SLICE / size;
    u32 group = thread_id() / 32;
    bool left_across = chosen(LEFT_ACROSS, p.left.across);
    bool right_across = chosen(RIGHT_ACROSS, p.right.across);

    p.offsets.check(p.checks, THREADS);
    if (p.result.jagged) {
        p.offsets.zero_outside(p.result.data, p.result.pitch, size, THREADS);
    }

    u64 strips = (p.columns + SIDE - 1) / SIDE;
    for (u64 item = block_id(); item < p.offsets.segments * p.heads * p.shares * strips; item += block_count()) {
        u64 segment = item;
        u64 column = take(segment, strips) * SIDE;
        u64 share = take(segment, p.shares);
        u64 head = take(segment, p.heads);
        Range range = p.offsets[segment];
        u64 rows = p.jagged_terms ? p.rows : min(range.length, p.rows);
        u64 terms = p.jagged_terms ? min(range.length, p.terms) : p.terms;
        u64 height = p.result.jagged ? range.length : p.rows;
        const u8* left = p.left.of(segment, range.start, head);
        const u8* right = p.right.of(segment, range.start, head);
        u32 width = (u32)min(p.columns - column, (u64)SIDE);

        for (u64 row = share * SIDE; row < height; row += p.shares * SIDE) {
            u32 live = row < rows ? (u32)min(rows - row, (u64)SIDE) : 0;
            auto load = [&](u64 k, u32 stage) {
                u32 k_extent = (u32)min(terms - k, (u64)depth);
                fill(tiles + 2 * stage * TILE_BYTES, p.left, left, type, left_across, row, live, k, k_extent);
                fill(tiles + (2 * stage + 1) * TILE_BYTES, p.right, right, type, right_across, column, width, k,
                     k_extent);
            };
            WarpTile sums = {};
            auto multiply = [&](u64 k, u32 stage) {
                SharedTile a = {tiles + 2 * stage * TILE_BYTES, tile_pitch(type, left_across), left_across};
                SharedTile b = {a.data + TILE_BYTES, tile_pitch(type, right_across), right_across};
                a.data = a.at(type, group / 2 * 32, 0);
                b.data = b.at(type, group % 2 * 32, 0);
                u32 k_extent = group / 2 * 32 < live && group % 2 * 32 < width ? (u32)min(terms - k, (u64)depth) : 0;
                sums.multiply_add(type, a, b, k_extent, live - group / 2 * 32);
            };
            if (live) {
                double_buffered_mainloop(terms, depth, load, multiply);
            }
            u8* corner = p.result.of(segment, range.start, head) + row * p.result.pitch + column * size;
            store(tiles, sums, p.result, corner, type, live, (u32)min(height - row, (u64)SIDE), width);
        }
    }
}
