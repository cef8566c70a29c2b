// Even work per block over segments of any lengths.
//
// Rows are cut into units of work, and a segment costs four units beside its own. A tile is an equal share of that
// cost, so it has a bounded number of units and of segments, be they huge or empty. Two warps find its ends by a search
// as wide as a warp. The block then keeps its segments' first units in shared memory, and also the segment at every
// 32nd unit, which leaves each unit a search among very few.
//
// Bad offsets are reported. Whatever they are, tiles cover every unit and no other, and give segments that exist.
#pragma once
#include "checks.cuh"

constexpr u32 TILE_THREADS = 256, LARGEST_TILE = 4096, SEGMENT_COST = 4;
constexpr u32 TILE_SEGMENTS = LARGEST_TILE / SEGMENT_COST + 2, TILE_GROUPS = LARGEST_TILE / 32 + 4;

// A kernel declares one as SHARED.
struct TileMemory {
    u64 segments[2], units[2];
    u16 begins[TILE_SEGMENTS];
    u16 at_group[TILE_GROUPS];
};

// The units from `base + begin` to `base + end`, where `base` is a multiple of 32. Slot 0 is segment `first`.
struct SegmentTile {
    const TileMemory& memory;
    u64 base, first;
    u32 begin, end, slots;

    // The slot of the segment that holds unit `base + place`, for a place below `end`.
    DEVICE u32 slot(u32 place) const {
        return last_where(memory.at_group[place / 32], memory.at_group[place / 32 + 1], [&](u32 slot) { return memory.begins[slot] <= place; });
    }
};

struct Tiles {
    Ints offsets;
    u64 segments, rows, scale, count;
    u32 size, rows_name;

    DEVICE u64 first_row(u64 segment) const {
        return segment == 0 ? 0 : segment >= segments ? rows : clamped<i64>(offsets[segment], 0, (i64)rows);
    }

    // The last segment that starts within `cost`, or `segments` at the very end. A whole warp calls this.
    DEVICE u64 segment_at(u64 cost) const {
        u64 low = 0, span = segments + 1;
        while (span > 1) {
            u64 step = (span + WARP - 1) / WARP, ahead = (lane_id() + 1) * step;
            Lanes votes = warp_ballot(ahead < span && first_row(low + ahead) * scale + (low + ahead) * SEGMENT_COST <= cost);
            u64 passed = count_lanes(votes & ~(votes + 1)) * step;
            low += passed, span = lesser(step, span - passed);
        }
        return low;
    }

    // Opens tile `number`, and calls `each(slot, segment, first row, rows)` once for each segment that it touches. What
    // `each` puts in shared arrays of TILE_SEGMENTS is visible on return. The whole block calls this.
    template <class Each> DEVICE SegmentTile open(u64 number, const Checks& checks, TileMemory& memory, Each each) const {
        u32 side = thread_id() / WARP;
        if (side < 2) {
            u64 cost = (number + side) * size, segment = segment_at(cost);
            if (lane_id() == 0) memory.segments[side] = segment, memory.units[side] = lesser(cost - segment * SEGMENT_COST, first_row(segment + 1) * scale);
        } else if (number == 0 && thread_id() == TILE_THREADS - 1) {
            checks.equals(offsets, 0, 0);
            if (offsets.len == segments) checks.within(offsets, segments - 1, offsets[segments - 1], 0, (i64)rows);
            else if (offsets[segments] != (i64)rows) checks.report(TOTAL, rows_name, 0, (i64)rows, offsets[segments]);
        }
        sync_block();
        u64 first = lesser(memory.segments[0], segments - 1), last = lesser(memory.segments[1], segments - 1);
        u64 begin = memory.units[0], end = greater(begin, memory.units[1]), base = begin & ~31ull;
        for (u64 segment = first + thread_id(); segment <= last; segment += TILE_THREADS) {
            i64 low = offsets[segment], high = segment + 1 < offsets.len ? offsets[segment + 1] : greater(low, (i64)rows);
            if (high < low) checks.report(AT_LEAST, offsets.name, segment + 1, high, low);
            if (segment - first >= TILE_SEGMENTS) continue;
            u32 slot = (u32)(segment - first);
            u64 row = clamped<i64>(low, 0, (i64)rows);
            memory.begins[slot] = (u16)(clamped(row * scale, base, end) - base);
            each(slot, segment, row, clamped<i64>(high, (i64)row, (i64)rows) - row);
        }
        sync_block();
        u32 top = (u32)lesser<u64>(last - first, TILE_SEGMENTS - 1);
        if (thread_id() < TILE_GROUPS) memory.at_group[thread_id()] = (u16)last_where(0, top, [&](u32 slot) { return memory.begins[slot] <= thread_id() * 32; });
        sync_block();
        return {memory, base, first, (u32)(begin - base), (u32)(end - base), top + 1};
    }
};
