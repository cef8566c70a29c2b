// A GEMM per segment and head, in which the segment's length is M or K.
//
// Four warps compute a 64 x 64 tile of C, from double-buffered K-tiles of 128 bytes. Segments are short, so memory
// bandwidth is the limit and not arithmetic: small tiles waste little on ragged ends, and four blocks fit on an SM to
// hide each other's latency.
#include "gemm_tile.cuh"

KERNEL(tiled_bmm, 4) {
    SHARED FourWords memory[4 * TILE_BYTES / 16];
    u8* tiles = (u8*)memory;
    u32 dtype = chosen(DTYPE, p.dtype);
    u32 size = size_of(dtype);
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
            WarpTile accumulators = multiply_tile(tiles, dtype, p.a, a_matrix, a_mn_major, p.b, b_matrix, b_mn_major,
                                                  row, live, column, width, k_len);
            u8* corner = p.c.matrix(segment, range.start, head) + row * p.c.pitch + column * size;
            store_tile(tiles, accumulators, p.c, corner, dtype, live, (u32)min(height - row, (u64)TILE), width);
        }
    }
}
