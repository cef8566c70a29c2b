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

KERNEL(number_segments, BLOCKS_PER_SM) {
    SHARED CopyMemory memory;
    p.tiles.for_each(memory.tile, [&](const SegmentTile& tile) {
        find_sources(p, tile, memory);
        if (p.vector_bytes == 8) {
            number_tile<u64>(p, tile, memory);
        } else {
            number_tile<u32>(p, tile, memory);
        }
    });
}

// Where all numbers start at 0, a row's is its distance from the last row that starts a segment. These are for each
// group of 32 rows.
struct StartMemory {
    TileMemory tile;
    u64 carries[TILE_GROUPS];     // the number of its first row
    u32 start_bits[TILE_GROUPS];  // from the highest bit down
};

DEVICE void mark_starts(const CopyParams& p, const SegmentTile& tile, StartMemory& memory) {
    if (thread_id() < TILE_GROUPS) {
        memory.start_bits[thread_id()] = 0;
        memory.carries[thread_id()] = tile.base + thread_id() * 32 - tile.first_row;
    }
    sync_block();
    auto nothing = [](u64) { return 0; };
    p.tiles.each_segment<2>(tile, p.checks, nothing, [&](u32 slot, u64 row, u64 rows, int) {
        u32 from = tile.is_whole_chunk ? (u32)(row - tile.base) : tile.position_of(row);
        u32 to = tile.is_whole_chunk ? from + (u32)rows : tile.position_of(row + rows);
        if (from == to) {
            return;
        }
        if (row >= tile.base) {
            atomic_or(&memory.start_bits[from / 32], 1u << 31 >> from % 32);
        }
#pragma unroll 1
        for (u32 position = (from + 31) & ~31; slot > 0 && position < to; position += 32) {
            memory.carries[position / 32] = tile.base + position - row;
        }
    });
    sync_block();
}

// A thread stores 16 bytes at a time.
template <class Number>
DEVICE void number_from_starts(const CopyParams& p, const SegmentTile& tile, const StartMemory& memory) {
    constexpr u32 ITEMS = 16 / sizeof(Number);
    struct alignas(16) Numbers {
        Number at[ITEMS];
    };
    Number* to = (Number*)p.to + tile.base;
    u32 in_group = ITEMS * thread_id() % 32;
#pragma unroll 2
    for (u32 first = ITEMS * thread_id(); first < tile.end; first += ITEMS * TILE_THREADS) {
        u32 starts = memory.start_bits[first / 32] >> (32 - ITEMS - in_group);
        u32 behind = starts >> (ITEMS - 1);
        Number carried = (Number)memory.carries[first / 32] + in_group;
        Numbers numbers = {{behind ? popc(~behind & (behind - 1)) : carried}};
#pragma unroll
        for (u32 i = 1; i < ITEMS; ++i) {
            numbers.at[i] = starts >> (ITEMS - 1 - i) & 1 ? 0 : numbers.at[i - 1] + 1;
        }
        if (first >= tile.begin && first + ITEMS <= tile.end) {
            *(Numbers*)(to + first) = numbers;
            continue;
        }
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            if (first + i >= tile.begin && first + i < tile.end) {
                to[first + i] = numbers.at[i];
            }
        }
    }
}

// Each thread numbers its own segments, which needs no barrier and is the faster if they are very short.
template <class Number> DEVICE void number_directly(const CopyParams& p, const SegmentTile& tile) {
    Number* to = (Number*)p.to + tile.base;
    auto nothing = [](u64) { return 0; };
    p.tiles.each_segment<2>(tile, p.checks, nothing, [&](u32 slot, u64 row, u64 rows, int) {
        // Bad offsets at either end must leave no row out.
        u32 first = slot == 0 ? tile.begin : (u32)(row - tile.base);
        u32 end = slot + 1 == tile.slots ? tile.end : (u32)(row + rows - tile.base);
        if (first < end) {
            to[first] = 0;
        }
#pragma unroll 1
        for (u32 position = first + 1; position < end; ++position) {
            to[position] = position - first;
        }
    });
}

KERNEL(number_from_zero, 8) {
    SHARED StartMemory memory;
    // Many stores push the offsets out of L2.
    if (p.tiles.rows > p.tiles.segments) {
        p.tiles.prefetch_offsets();
    }
    p.tiles.for_each(memory.tile, [&](const SegmentTile& tile) {
        if (tile.is_whole_chunk && tile.end - tile.begin <= tile.slots) {
            if (p.vector_bytes == 8) {
                number_directly<u64>(p, tile);
            } else {
                number_directly<u32>(p, tile);
            }
            return;
        }
        mark_starts(p, tile, memory);
        if (p.vector_bytes == 8) {
            number_from_starts<u64>(p, tile, memory);
        } else {
            number_from_starts<u32>(p, tile, memory);
        }
    });
}
