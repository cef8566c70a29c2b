// Copies segments, or numbers their rows. A block takes a tile of `tiles.cuh`, and a unit is the widest access that the
// rows allow, so a warp always writes one contiguous run. Memory bandwidth is the limit, given 64 bytes in flight for
// each thread.
#include "tiles.cuh"
#include "vectors.cuh"

constexpr u32 THREADS = TILE_THREADS;

struct Copy {
    Checks checks;
    Tiles tiles;
    Ints starts;
    Ints indices;
    const void* from;
    void* to;
    u64 source_rows;
    u32 source_name;
    u32 unit;
};

DEVICE i64 capped_sum(i64 start, u64 rows) { return (i64)min<u64>(start + rows, ~0ull >> 1); }

// The first row of a segment in the source. A bad segment may reach beyond the source.
DEVICE u64 start_of(const Copy& p, u64 segment, u64 rows) {
    i64 start = 0;
    if (p.starts) {
        u64 at = p.indices ? p.indices[segment] : segment;
        if (p.indices && !p.checks.is_index(p.indices, segment, at, max(p.starts.len, 1ull) - 1)) {
            return 0;
        }
        i64 next = p.indices ? p.starts[at + 1] : 0;
        start = p.checks.within(p.starts, at, p.starts[at], 0, ~0ull >> 1);
        if (p.indices && next < capped_sum(start, rows)) {
            p.checks.report(AT_LEAST, p.starts.name, at + 1, next, capped_sum(start, rows));
        }
    }
    if (rows > 0 && start + rows > p.source_rows) {
        p.checks.report(ROWS, p.source_name, 0, capped_sum(start, rows), p.source_rows);
    }
    return start;
}

// Fills each unit of the result with `read(its unit in the source)`.
template <class Unit, u32 ITEMS, class Read>
DEVICE void fill(const Copy& p, TileMemory& memory, u64 (&shifts)[TILE_SEGMENTS], Read read) {
    auto locate = [&](u32 slot, u64 segment, u64 row, u64 rows) {
        shifts[slot] = (start_of(p, segment, rows) - row) * p.tiles.scale;
    };
    auto ahead = [&](u64 first, u64 last, u64, u64) {
        (p.indices ? p.indices : p.starts).prefetch_part(first, last + 1, thread_id());
    };
    for (u64 number = p.tiles.first_tile(); number < p.tiles.end_tile(); ++number) {
        SegmentTile tile = p.tiles.open(number, p.checks, memory, locate, ahead);
        Unit* to = (Unit*)p.to + tile.base;
        for (u32 first = thread_id(); first < tile.end; first += ITEMS * THREADS) {
            Unit units[ITEMS];
            Unit* own = kept_whole(to + first);
#pragma unroll
            for (u32 i = 0; i < ITEMS; ++i) {
                // Without a branch, the items' chains of loads overlap.
                u32 place = clamp(first + i * THREADS, tile.begin, tile.end - 1);
                units[i] = read(tile.base + place + shifts[tile.slot(place)]);
            }
#pragma unroll
            for (u32 i = 0; i < ITEMS; ++i) {
                u32 place = first + i * THREADS;
                if (place >= tile.begin && place < tile.end) {
                    own[i * THREADS] = units[i];
                }
            }
        }
        sync_block();
    }
}

template <class Unit, u32 ITEMS> DEVICE void copy(const Copy& p, TileMemory& memory, u64 (&shifts)[TILE_SEGMENTS]) {
    u64 units = p.source_rows * p.tiles.scale;
    fill<Unit, ITEMS>(p, memory, shifts, [&](u64 at) { return at < units ? ((const Unit*)p.from)[at] : Unit{}; });
}

#define FILLER(name, body)                   \
    UNTYPED_KERNEL(name, THREADS, 6, Copy) { \
        SHARED TileMemory memory;            \
        SHARED u64 shifts[TILE_SEGMENTS];    \
        body;                                \
    }

FILLER(copy_segments_16, (copy<FourWords, 4>(p, memory, shifts)))
FILLER(copy_segments_8, (copy<u64, 8>(p, memory, shifts)))
FILLER(copy_segments_4, (copy<u32, 8>(p, memory, shifts)))
FILLER(copy_segments_narrow, (p.unit == 2 ? copy<u16, 4>(p, memory, shifts) : copy<u8, 4>(p, memory, shifts)))
FILLER(number_segments, (p.unit == 8 ? fill<u64, 4>(p, memory, shifts, [](u64 at) { return at; })
                                     : fill<u32, 4>(p, memory, shifts, [](u64 at) { return (u32)at; })))
