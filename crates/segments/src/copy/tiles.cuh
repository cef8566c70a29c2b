// Load balancing over segments of any lengths.
//
// Rows are cut into units of work, and a tile has at most `size` units. Segments are taken in chunks of a fixed number,
// which usually fit a tile, so most blocks find their work without a search. What a chunk has beyond its first `size`
// units spills into windows, which cut all units evenly. A warp searches for the chunk in which a window starts, since
// only that one can spill into it.
//
// Each segment marks its last unit in shared memory, and the last unit of every group of 32 that it covers. A unit
// finds its segment at the next mark, with two loads and no loop.
//
// Bad offsets are reported. Whatever they are, tiles cover every unit and no other, and give segments that exist.
// Segments that overlap race for an entry of `slots`, where either one's will do.
#pragma once
#include "checks.cuh"
#include "pdl.cuh"

constexpr u32 TILE_GROUPS = LARGEST_TILE / 32 + 1;
constexpr u64 NO_CHUNK = ~0ull;

// A kernel declares one as SHARED.
struct TileMemory {
    u64 spilling_chunks[TILE_THREADS / WARP];
    u32 end_bits[TILE_GROUPS];
    u16 slots[TILE_GROUPS * 32];  // at marked units
};

// The units from `base + begin` to `base + end`, where `base` is a multiple of 32. Its chunk has `slots` segments from
// `first` on, and the rows from `first_row` to `end_row`.
struct SegmentTile {
    TileMemory& memory;
    u64 base;
    u64 first;
    u64 first_row;
    u64 end_row;
    u32 begin;
    u32 end;
    u32 slots;
    bool is_spill;
    bool is_whole_chunk;

    // After `Tiles::mark`: the slot of the segment that holds unit `base + position`, for a position below `end`.
    DEVICE u32 slot(u32 position) const {
        u32 ahead = memory.end_bits[position / 32] >> position % 32;
        return memory.slots[position + popc(~ahead & (ahead - 1))];
    }

    // The position of a unit, clamped to the tile.
    DEVICE u32 position_of(u64 unit) const { return (u32)(clamp(unit, base, base + end) - base); }
};

struct Tiles {
    FIELDS(Tiles);

    DEVICE u64 first_row(u64 segment) const {
        return segment == 0 ? 0 : segment >= segments ? rows : clamp<i64>(offsets[segment], 0, (i64)rows);
    }

    DEVICE u64 first_unit(u64 chunk) const { return first_row(chunk * chunk_segments) * units_per_row; }

    // The chunk that spills into a window, if any does. A whole warp calls this.
    DEVICE u64 spilling_chunk(u64 window) const {
        u64 unit = window * size;
        u64 chunk = 0;
        u64 span = chunks;
        while (span > 1) {
            u64 step = (span + WARP - 1) / WARP;
            u64 ahead = (lane_id() + 1) * step;
            Lanes votes = warp_ballot(ahead < span && first_unit(chunk + ahead) <= unit);
            u64 passed = popc(votes & ~(votes + 1)) * step;
            chunk += passed;
            span = min(step, span - passed);
        }
        return first_unit(chunk + 1) - first_unit(chunk) > size ? chunk : NO_CHUNK;
    }

    // What a chunk spills into a window, or its first units if that is 0.
    DEVICE SegmentTile locate(TileMemory& memory, u64 chunk, u64 window) const {
        SegmentTile tile = {memory};
        tile.first = chunk * chunk_segments;
        tile.slots = (u32)min<u64>(segments - tile.first, chunk_segments);
        tile.first_row = first_row(tile.first);
        tile.end_row = first_row(tile.first + tile.slots);
        // Where bad offsets descend, the search may miss a chunk that spills. This tile then covers those units.
        if (tile.end_row < tile.first_row) {
            tile.end_row = rows;
        }
        u64 begin = tile.first_row * units_per_row;
        u64 end = tile.end_row * units_per_row;
        tile.is_spill = window > 0;
        tile.is_whole_chunk = !tile.is_spill && end - begin <= size;
        end = min(end, (tile.is_spill ? window * size : begin) + size);
        if (tile.is_spill) {
            begin = min(max(begin + size, window * size), end);
        }
        tile.base = begin & ~31ull;
        tile.begin = (u32)(begin - tile.base);
        tile.end = (u32)(end - tile.base);
        return tile;
    }

    // Starts to fetch the offsets of this block's first chunk, which `locate` would hold up.
    DEVICE void prefetch_offsets() const {
        u64 chunk = block_id() - spill_tasks;
        if (chunk < chunks) {
            offsets.prefetch_range(chunk * chunk_segments, (chunk + 1) * chunk_segments, thread_id());
        }
    }

    // Calls `body(tile)` with the whole block for each of its tiles, with a barrier after each. It first waits for the
    // stream's previous kernel.
    template <class Body> DEVICE void for_each(TileMemory& memory, Body body) const {
        grid_dependency_wait();
        for (u64 task = block_id(); task < spill_tasks + chunks; task += block_count()) {
            bool is_spill = task < spill_tasks;
            if (is_spill) {
                u32 warp = thread_id() / WARP;
                u64 window = 1 + task + warp * spill_tasks;
                u64 chunk = warp < task_windows && window < windows ? spilling_chunk(window) : NO_CHUNK;
                sync_block();
                if (lane_id() == 0) {
                    memory.spilling_chunks[warp] = chunk;
                }
                sync_block();
            }
            for (u32 i = 0; i < (is_spill ? task_windows : 1); ++i) {
                u64 chunk = is_spill ? memory.spilling_chunks[i] : task - spill_tasks;
                if (chunk != NO_CHUNK) {
                    body(locate(memory, chunk, is_spill ? 1 + task + i * spill_tasks : 0));
                    sync_block();
                }
            }
        }
    }

    DEVICE void check_ends(const Checks& checks) const {
        checks.equals(offsets, 0, 0);
        if (offsets.len == segments) {
            checks.within(offsets, segments - 1, offsets[segments - 1], 0, (i64)rows);
        } else if (is_padded ? offsets[segments] > (i64)rows : offsets[segments] != (i64)rows) {
            checks.report(Violation::Total, rows_name, 0, (i64)rows, offsets[segments]);
        }
    }

    // Marks the units of a segment, whose rows are among those of the tile's chunk.
    DEVICE void mark_segment(const SegmentTile& tile, u32 slot, u64 row, u64 end_row) const {
        u32 from = (u32)row * (u32)units_per_row - (u32)tile.base;
        u32 to = (u32)end_row * (u32)units_per_row - (u32)tile.base;
        if (!tile.is_whole_chunk) {
            from = tile.position_of(row * units_per_row);
            to = tile.position_of(end_row * units_per_row);
        }
        if (from == to || tile.slots == 1) {
            return;
        }
#pragma unroll 1
        for (u32 position = from | 31; position < to; position += 32) {
            tile.memory.slots[position] = (u16)slot;
        }
        tile.memory.slots[to - 1] = (u16)slot;
        atomic_or(&tile.memory.end_bits[(to - 1) / 32], 1u << (to - 1) % 32);
    }

    // Checks the offsets of a tile's chunk, and calls `visit(slot, first row, rows, fetch(segment))` once for each
    // segment. `fetch` only loads, and is called for BATCH segments before any is visited. The whole block calls this.
    template <u32 BATCH, class Fetch, class Visit>
    DEVICE void each_segment(const SegmentTile& tile, const Checks& checks, Fetch fetch, Visit visit) const {
        if (tile.first == 0 && !tile.is_spill && thread_id() == TILE_THREADS - 1) {
            check_ends(checks);
        }
        i32 closed_slots = (i32)min<u64>(tile.slots, offsets.len - 1 - tile.first);
#pragma unroll 1
        for (u32 first = thread_id(); first < tile.slots; first += BATCH * TILE_THREADS) {
            i64 lows[BATCH];
            i64 highs[BATCH];
            decltype(fetch(0)) fetched[BATCH];
            offsets.load_strided<TILE_THREADS>(lows, tile.first + first, (i32)(tile.slots - first), 0);
            offsets.load_strided<TILE_THREADS>(highs, tile.first + first + 1, closed_slots - (i32)first, I64_MAX);
#pragma unroll
            for (u32 i = 0; i < BATCH; ++i) {
                fetched[i] = fetch(tile.first + min(first + i * TILE_THREADS, tile.slots - 1));
            }
#pragma unroll
            for (u32 i = 0; i < BATCH; ++i) {
                u32 slot = first + i * TILE_THREADS;
                if (slot >= tile.slots) {
                    break;
                }
                i64 low = lows[i];
                i64 high = highs[i];
                if (low < (i64)tile.first_row || high < low || high > (i64)tile.end_row) {
                    if (high < low) {
                        checks.report(Violation::AtLeast, offsets.name, tile.first + slot + 1, high, low);
                    }
                    low = clamp<i64>(low, tile.first_row, tile.end_row);
                    high = clamp<i64>(high, low, tile.end_row);
                }
                visit(slot, (u64)low, (u64)(high - low), fetched[i]);
            }
        }
    }

    // As `each_segment`, and prepares `SegmentTile::slot`. What `visit` puts in shared arrays of CHUNK_SEGMENTS is
    // visible on return.
    template <u32 BATCH, class Fetch, class Visit>
    DEVICE void mark(const SegmentTile& tile, const Checks& checks, Fetch fetch, Visit visit) const {
        if (thread_id() < TILE_GROUPS) {
            tile.memory.end_bits[thread_id()] = 1u << 31;
            tile.memory.slots[thread_id() * 32 + 31] = (u16)(tile.slots - 1);
        }
        sync_block();
        each_segment<BATCH>(tile, checks, fetch, [&](u32 slot, u64 row, u64 length, decltype(fetch(0)) fetched) {
            visit(slot, row, length, fetched);
            mark_segment(tile, slot, row, row + length);
        });
        sync_block();
    }

    // The position in a tile from which its units are padding, after the closing offset.
    DEVICE u32 padding_start(const SegmentTile& tile) const {
        if (!is_padded || tile.first + tile.slots < segments) {
            return tile.end;
        }
        return tile.position_of(clamp<i64>(offsets[segments], 0, (i64)rows) * units_per_row);
    }
};
