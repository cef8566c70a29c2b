// Copies segments, or numbers their rows. A block takes a tile of `tiles.cuh`, whose unit of work is the widest vector
// that the rows allow, so a warp's stores are always coalesced. Memory bandwidth is the limit, given 64 bytes in flight
// for each thread.
#include "tiles.cuh"
#include "vectors.cuh"

constexpr u32 BLOCKS_PER_SM = 6;

STRUCT(CopyParams);

struct CopyMemory {
    TileMemory tile;
    u64 shifts[CHUNK_SEGMENTS];  // from a unit of the result to that of the source
};

DEVICE i64 saturating_end(i64 start, u64 rows) { return (i64)min<u64>(start + rows, I64_MAX); }

// What the lists say about a segment's source, unchecked: `starts[at]`, and the next one if there are indices.
struct Start {
    u64 at;
    i64 row;
    i64 next;
};

DEVICE Start load_start(const CopyParams& p, u64 segment) {
    if (!p.indices) {
        return {segment, p.starts ? p.starts[segment] : 0, I64_MAX};
    }
    u64 at = p.indices[segment];
    return at < max(p.starts.len, 1ull) - 1 ? Start{at, p.starts[at], p.starts[at + 1]} : Start{at, -1, 0};
}

// The first row of a segment in the source. A bad segment may reach beyond the source.
DEVICE u64 checked_start(const CopyParams& p, u64 segment, u64 rows, Start start) {
    u64 end = start.row + rows;
    if (start.row >= 0 && start.next >= 0 && end <= (u64)start.next && end <= p.source_rows) {
        return start.row;
    }
    if (p.indices && !p.checks.is_index(p.indices, segment, start.at, max(p.starts.len, 1ull) - 1)) {
        return 0;
    }
    i64 row = p.checks.within(p.starts, start.at, start.row, 0, I64_MAX);
    if (start.next < saturating_end(row, rows)) {
        p.checks.report(Violation::AtLeast, p.starts.name, start.at + 1, start.next, saturating_end(row, rows));
    }
    if (rows > 0 && row + rows > p.source_rows) {
        p.checks.report(Violation::Rows, p.source_name, 0, saturating_end(row, rows), p.source_rows);
    }
    return row;
}

DEVICE void find_sources(const CopyParams& p, const SegmentTile& tile, CopyMemory& memory) {
    auto fetch = [&](u64 segment) { return load_start(p, segment); };
    p.tiles.mark<2>(tile, p.checks, fetch, [&](u32 slot, u64 row, u64 rows, Start start) {
        memory.shifts[slot] = (checked_start(p, tile.first + slot, rows, start) - row) * p.tiles.units_per_row;
    });
}

template <class Vector, u32 ITEMS>
DEVICE void copy_tile(const CopyParams& p, const SegmentTile& tile, const CopyMemory& memory) {
    u64 source_vectors = p.source_rows * p.tiles.units_per_row;
    u32 padding = p.tiles.padding_start(tile);
    for (u32 first = thread_id(); first < tile.end; first += ITEMS * TILE_THREADS) {
        Vector vectors[ITEMS];
        Vector* own = pin_in_registers((Vector*)p.to + tile.base + first);
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            // Without a branch, the items' chains of loads overlap.
            u32 position = first + i * TILE_THREADS;
            u64 at = tile.base + position + memory.shifts[tile.slot(min(position, tile.end - 1))];
            vectors[i] = position < padding && at < source_vectors ? ((const Vector*)p.from)[at] : Vector{};
        }
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            u32 position = first + i * TILE_THREADS;
            if (position >= tile.begin && position < tile.end) {
                own[i * TILE_THREADS] = vectors[i];
            }
        }
    }
}

template <class Vector, u32 ITEMS> DEVICE void copy(const CopyParams& p, CopyMemory& memory) {
    p.tiles.for_each(memory.tile, [&](const SegmentTile& tile) {
        find_sources(p, tile, memory);
        copy_tile<Vector, ITEMS>(p, tile, memory);
    });
}

KERNEL(copy_segments_16, BLOCKS_PER_SM) {
    SHARED CopyMemory memory;
    copy<FourWords, 4>(p, memory);
}

KERNEL(copy_segments_8, BLOCKS_PER_SM) {
    SHARED CopyMemory memory;
    copy<u64, 8>(p, memory);
}

KERNEL(copy_segments_4, BLOCKS_PER_SM) {
    SHARED CopyMemory memory;
    copy<u32, 8>(p, memory);
}

KERNEL(copy_segments_narrow, BLOCKS_PER_SM) {
    SHARED CopyMemory memory;
    p.tiles.for_each(memory.tile, [&](const SegmentTile& tile) {
        find_sources(p, tile, memory);
        if (p.vector_bytes == 2) {
            copy_tile<u16, 4>(p, tile, memory);
        } else {
            copy_tile<u8, 4>(p, tile, memory);
        }
    });
}

template <class Number>
DEVICE void number_tile(const CopyParams& p, const SegmentTile& tile, const CopyMemory& memory) {
    u32 padding = p.tiles.padding_start(tile);
    Number* to = (Number*)p.to + tile.base;
    u32 first = thread_id() + (thread_id() < tile.begin ? TILE_THREADS : 0);
#pragma unroll 4
    for (u32 position = first; position < tile.end; position += TILE_THREADS) {
        Number number = (Number)(tile.base + position + memory.shifts[tile.slot(position)]);
        to[position] = position < padding ? number : 0;
    }
}

// Each thread numbers its own segments from 0, which needs no barrier and is the faster if they are very short.
DEVICE void number_directly(const CopyParams& p, const SegmentTile& tile) {
    auto nothing = [](u64) { return 0; };
    p.tiles.each_segment<4>(tile, p.checks, nothing, [&](u32 slot, u64 row, u64 rows, int) {
        // Bad offsets at either end must leave no row out.
        u32 first = slot == 0 ? tile.begin : (u32)(row - tile.base);
        u32 end = slot + 1 == tile.slots ? tile.end : (u32)(row + rows - tile.base);
#pragma unroll 1
        for (u32 position = first; position < end; ++position) {
            store_key(p.to, p.vector_bytes == 8, tile.base + position, position - first);
        }
    });
}

KERNEL(number_segments, BLOCKS_PER_SM) {
    SHARED CopyMemory memory;
    // Unless a number can overflow, segments that start at 0 have nothing to load or to check.
    bool is_from_zero = !p.starts && p.tiles.rows <= p.source_rows;
    p.tiles.for_each(memory.tile, [&](const SegmentTile& tile) {
        if (is_from_zero && !p.tiles.is_padded && tile.is_whole_chunk && tile.end - tile.begin <= tile.slots) {
            number_directly(p, tile);
            return;
        }
        if (is_from_zero) {
            auto nothing = [](u64) { return 0; };
            p.tiles.mark<4>(tile, p.checks, nothing, [&](u32 slot, u64 row, u64, int) { memory.shifts[slot] = -row; });
        } else {
            find_sources(p, tile, memory);
        }
        if (p.vector_bytes == 8) {
            number_tile<u64>(p, tile, memory);
        } else {
            number_tile<u32>(p, tile, memory);
        }
    });
}
