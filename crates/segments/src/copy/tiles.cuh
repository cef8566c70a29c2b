// Load balancing over segments of any lengths, in the manner of merge path.
//
// Rows are cut into units of work, and a segment costs four units beside its own. A tile is an equal share of that
// cost, so it has a bounded number of units and of segments, be they huge or empty. A warp finds an end of a tile by a
// search as wide as itself, and a block's warps do that for several of its tiles at once, since the search is all
// latency. Each segment then marks its last unit in shared memory, and the last unit of every group of 32 that it
// covers. A unit finds its segment at the next mark, with two loads and no loop.
//
// Bad offsets are reported. Whatever they are, tiles cover every unit and no other, and give segments that exist.
// Segments that overlap race for an entry of `slots`, where either one's will do.
#pragma once
#include "checks.cuh"

constexpr u32 TILE_SEGMENTS = LARGEST_TILE / SEGMENT_COST + 2;
constexpr u32 TILE_GROUPS = LARGEST_TILE / 32 + 1;
constexpr u32 TILES_AT_ONCE = TILE_THREADS / WARP - 1;

// A kernel declares one as SHARED.
struct TileMemory {
    u64 segments[TILES_AT_ONCE + 1];
    u64 units[TILES_AT_ONCE + 1];
    u32 end_bits[TILE_GROUPS];
    u16 slots[TILE_GROUPS * 32];  // at marked units
};

// The units from `base + begin` to `base + end`, where `base` is a multiple of 32. Slot 0 is segment `first`.
struct SegmentTile {
    const TileMemory& memory;
    u64 base;
    u64 first;
    u32 begin;
    u32 end;
    u32 slots;

    // The slot of the segment that holds unit `base + position`, for a position below `end`.
    DEVICE u32 slot(u32 position) const {
        u32 ahead = memory.end_bits[position / 32] >> position % 32;
        return memory.slots[position + popc(~ahead & (ahead - 1))];
    }
};

struct Tiles {
    FIELDS(Tiles);

    // A block takes consecutive tiles.
    DEVICE u64 first_tile() const { return (u64)block_id() * per_block; }
    DEVICE u64 end_tile() const { return min(first_tile() + per_block, count); }

    DEVICE u64 first_row(u64 segment) const {
        return segment == 0 ? 0 : segment >= segments ? rows : clamp<i64>(offsets[segment], 0, (i64)rows);
    }

    // The last segment that starts within `cost`, or `segments` at the very end. A whole warp calls this.
    DEVICE u64 segment_at(u64 cost) const {
        u64 low = 0;
        u64 span = segments + 1;
        while (span > 1) {
            u64 step = (span + WARP - 1) / WARP;
            u64 ahead = (lane_id() + 1) * step;
            Lanes votes = warp_ballot(ahead < span &&
                                      first_row(low + ahead) * units_per_row + (low + ahead) * SEGMENT_COST <= cost);
            u64 passed = popc(votes & ~(votes + 1)) * step;
            low += passed;
            span = min(step, span - passed);
        }
        return low;
    }

    // Opens tile `index`, and calls `visit(slot, segment, first row, rows)` once for each segment that it touches. What
    // `visit` puts in shared arrays of TILE_SEGMENTS is visible on return. The whole block calls this for each of its
    // tiles in order, with a barrier after each. `prefetch_next(first segment, last, first unit, end)` can prefetch for
    // the next.
    template <class Visit, class Prefetch>
    DEVICE SegmentTile open(u64 index, const Checks& checks, TileMemory& memory, Visit visit,
                            Prefetch prefetch_next) const {
        u32 warp = thread_id() / WARP;
        u32 in_batch = (u32)(index - first_tile()) % TILES_AT_ONCE;
        if (in_batch == 0 && index + warp <= end_tile()) {
            u64 cost = (index + warp) * size;
            u64 segment = segment_at(cost);
            if (lane_id() == 0) {
                memory.segments[warp] = segment;
                memory.units[warp] = min(cost - segment * SEGMENT_COST, first_row(segment + 1) * units_per_row);
            }
        }
        if (index == 0 && thread_id() == TILE_THREADS - 1) {
            checks.equals(offsets, 0, 0);
            if (offsets.len == segments) {
                checks.within(offsets, segments - 1, offsets[segments - 1], 0, (i64)rows);
            } else if (is_padded ? offsets[segments] > (i64)rows : offsets[segments] != (i64)rows) {
                checks.report(Violation::Total, rows_name, 0, (i64)rows, offsets[segments]);
            }
        }
        if (thread_id() < TILE_GROUPS) {
            memory.end_bits[thread_id()] = 1u << 31;
            memory.slots[thread_id() * 32 + 31] = 0;
        }
        sync_block();
        u64 first = min(memory.segments[in_batch], segments - 1);
        u64 last = min(memory.segments[in_batch + 1], segments - 1);
        u64 begin = memory.units[in_batch];
        u64 end = max(begin, memory.units[in_batch + 1]);
        u64 base = begin & ~31ull;
        // A tile can have more segments than threads, so this one's offsets are fetched too.
        bool has_next = in_batch + 1 < TILES_AT_ONCE && index + 1 < end_tile();
        offsets.prefetch_range(first + TILE_THREADS < last ? first + TILE_THREADS : last,
                               (has_next ? memory.segments[in_batch + 2] : last) + 2, thread_id());
        if (has_next) {
            prefetch_next(last, memory.segments[in_batch + 2], end, memory.units[in_batch + 2]);
        }
        for (u64 segment = first + thread_id(); segment <= last; segment += TILE_THREADS) {
            i64 low = offsets[segment];
            i64 high = segment + 1 < offsets.len ? offsets[segment + 1] : max(low, (i64)rows);
            if (high < low) {
                checks.report(Violation::AtLeast, offsets.name, segment + 1, high, low);
            }
            if (segment - first >= TILE_SEGMENTS) {
                continue;
            }
            u32 slot = (u32)(segment - first);
            u64 row = clamp<i64>(low, 0, (i64)rows);
            u64 next = clamp<i64>(high, (i64)row, (i64)rows);
            u32 from = (u32)(clamp(row * units_per_row, base, end) - base);
            u32 to = (u32)(clamp(next * units_per_row, base, end) - base);
            visit(slot, segment, row, next - row);
            if (from == to) {
                continue;
            }
            for (u32 position = from | 31; position < to; position += 32) {
                memory.slots[position] = (u16)slot;
            }
            memory.slots[to - 1] = (u16)slot;
            atomic_or(&memory.end_bits[(to - 1) / 32], 1u << (to - 1) % 32);
        }
        sync_block();
        SegmentTile tile = {memory};
        tile.base = base;
        tile.first = first;
        tile.begin = (u32)(begin - base);
        tile.end = (u32)(end - base);
        tile.slots = (u32)min<u64>(last - first, TILE_SEGMENTS - 1) + 1;
        return tile;
    }
};
