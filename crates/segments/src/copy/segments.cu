// Copies segments, or numbers their rows. A block takes a tile of `tiles.cuh`, whose unit of work is the widest vector
// that the rows allow, so a warp's stores are always coalesced. Memory bandwidth is the limit, given 64 bytes in flight
// for each thread.
#include "tiles.cuh"
#include "vectors.cuh"

STRUCT(CopyParams);

DEVICE i64 saturating_end(i64 start, u64 rows) { return (i64)min<u64>(start + rows, ~0ull >> 1); }

// The first row of a segment in the source. A bad segment may reach beyond the source.
DEVICE u64 start_of(const CopyParams& p, u64 segment, u64 rows) {
    i64 start = 0;
    if (p.starts) {
        u64 at = p.indices ? p.indices[segment] : segment;
        if (p.indices && !p.checks.is_index(p.indices, segment, at, max(p.starts.len, 1ull) - 1)) {
            return 0;
        }
        i64 next = p.indices ? p.starts[at + 1] : 0;
        start = p.checks.within(p.starts, at, p.starts[at], 0, ~0ull >> 1);
        if (p.indices && next < saturating_end(start, rows)) {
            p.checks.report(Violation::AtLeast, p.starts.name, at + 1, next, saturating_end(start, rows));
        }
    }
    if (rows > 0 && start + rows > p.source_rows) {
        p.checks.report(Violation::Rows, p.source_name, 0, saturating_end(start, rows), p.source_rows);
    }
    return start;
}

// Zeroes a tile's vectors after the closing offset. A thread takes those that it has just written, so no barrier is
// due.
template <class Vector> DEVICE void zero_padding(const Tiles& tiles, const SegmentTile& tile, Vector* to) {
    u64 used = clamp<i64>(tiles.offsets[tiles.segments], 0, (i64)tiles.rows) * tiles.units_per_row;
    for (u32 position = thread_id(); position < tile.end; position += TILE_THREADS) {
        if (position >= tile.begin && tile.base + position >= used) {
            to[position] = Vector{};
        }
    }
}

// Fills each vector of the result with `read(its index in the source)`.
template <class Vector, u32 ITEMS, class Read>
DEVICE void fill(const CopyParams& p, TileMemory& memory, u64 (&shifts)[TILE_SEGMENTS], Read read) {
    auto locate = [&](u32 slot, u64 segment, u64 row, u64 rows) {
        shifts[slot] = (start_of(p, segment, rows) - row) * p.tiles.units_per_row;
    };
    auto prefetch_next = [&](u64 first, u64 last, u64, u64) {
        (p.indices ? p.indices : p.starts).prefetch_range(first, last + 1, thread_id());
    };
    for (u64 index = p.tiles.first_tile(); index < p.tiles.end_tile(); ++index) {
        SegmentTile tile = p.tiles.open(index, p.checks, memory, locate, prefetch_next);
        Vector* to = (Vector*)p.to + tile.base;
        bool may_have_padding = p.tiles.is_padded && tile.first + tile.slots >= p.tiles.segments;
        for (u32 first = thread_id(); first < tile.end; first += ITEMS * TILE_THREADS) {
            Vector vectors[ITEMS];
            Vector* own = pin_in_registers(to + first);
#pragma unroll
            for (u32 i = 0; i < ITEMS; ++i) {
                // Without a branch, the items' chains of loads overlap.
                u32 position = clamp(first + i * TILE_THREADS, tile.begin, tile.end - 1);
                vectors[i] = read(tile.base + position + shifts[tile.slot(position)]);
            }
#pragma unroll
            for (u32 i = 0; i < ITEMS; ++i) {
                u32 position = first + i * TILE_THREADS;
                if (position >= tile.begin && position < tile.end) {
                    own[i * TILE_THREADS] = vectors[i];
                }
            }
        }
        if (may_have_padding) {
            zero_padding(p.tiles, tile, to);
        }
        sync_block();
    }
}

template <class Vector, u32 ITEMS>
DEVICE void copy(const CopyParams& p, TileMemory& memory, u64 (&shifts)[TILE_SEGMENTS]) {
    u64 vectors = p.source_rows * p.tiles.units_per_row;
    fill<Vector, ITEMS>(p, memory, shifts,
                        [&](u64 at) { return at < vectors ? ((const Vector*)p.from)[at] : Vector{}; });
}

KERNEL(copy_segments_16, 6) {
    SHARED TileMemory memory;
    SHARED u64 shifts[TILE_SEGMENTS];
    copy<FourWords, 4>(p, memory, shifts);
}

KERNEL(copy_segments_8, 6) {
    SHARED TileMemory memory;
    SHARED u64 shifts[TILE_SEGMENTS];
    copy<u64, 8>(p, memory, shifts);
}

KERNEL(copy_segments_4, 6) {
    SHARED TileMemory memory;
    SHARED u64 shifts[TILE_SEGMENTS];
    copy<u32, 8>(p, memory, shifts);
}

KERNEL(copy_segments_narrow, 6) {
    SHARED TileMemory memory;
    SHARED u64 shifts[TILE_SEGMENTS];
    if (p.vector_bytes == 2) {
        copy<u16, 4>(p, memory, shifts);
    } else {
        copy<u8, 4>(p, memory, shifts);
    }
}

KERNEL(number_segments, 6) {
    SHARED TileMemory memory;
    SHARED u64 shifts[TILE_SEGMENTS];
    if (p.vector_bytes == 8) {
        fill<u64, 4>(p, memory, shifts, [](u64 at) { return at; });
    } else {
        fill<u32, 4>(p, memory, shifts, [](u64 at) { return (u32)at; });
    }
}
