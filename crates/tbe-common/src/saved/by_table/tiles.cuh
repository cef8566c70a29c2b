// The tiles of the sort by table. `mod.rs` explains the parameters.
//
// In the first pass a tile is a piece of one feature's indices. Later the same number of tiles cover the table's pairs
// from their start, so the last ones may be empty.
#pragma once
#include "bounds.cuh"
#include "saved.cuh"
#include "vectors.cuh"

constexpr u32 WARPS = THREADS / WARP;
constexpr u32 TILE = ITEMS * THREADS;
constexpr u32 DIGITS = 1 << DIGIT_BITS;
constexpr u32 DIGITS_PER_THREAD = DIGITS / THREADS;
// A table's counts are scanned within groups of so many tiles, and then over the groups' last tiles.
constexpr u32 GROUP = 16;
// The key of a lookup that means no row, and of a tile's padding.
constexpr u32 NO_KEY = ~0u;

STRUCT(SortedFeature);
STRUCT(TileNotes);
STRUCT(Arrivals);

struct Range {
    u32 begin;
    u32 end;

    DEVICE u32 size() const { return end - begin; }
};

DEVICE Range group_of(Range table, u32 tile) {
    u32 begin = tile - (tile - table.begin) % GROUP;
    return {begin, min(begin + GROUP, table.end)};
}

DEVICE Range bags_of(const BatchParams& batch, u32 feature) {
    return {batch.first_bag(feature), feature + 1 < batch.feature_count ? batch.first_bag(feature + 1) : batch.bags};
}

DEVICE Range lookups_of(const BatchParams& batch, u32 feature) {
    Range bags = bags_of(batch, feature);
    return {batch.offset(bags.begin), batch.offset(bags.end)};
}

// A number for each of a thread's digits.
struct alignas(16) Counts {
    u32 at[DIGITS_PER_THREAD];

    DEVICE void add(Counts other) {
#pragma unroll
        for (u32 i = 0; i < DIGITS_PER_THREAD; ++i) {
            at[i] += other.at[i];
        }
    }

    DEVICE u32 sum() const {
        u32 total = 0;
#pragma unroll
        for (u32 i = 0; i < DIGITS_PER_THREAD; ++i) {
            total += at[i];
        }
        return total;
    }
};

struct Tile {
    u32 pass;
    u32 id;
    u32 place;
    SortedFeature table;
    u32 begin;
    u32 size;
    u32 shift;  // of this pass's digit

    DEVICE u32 digit(u32 key) const { return key >> shift & ((1 << table.digit_bits) - 1); }
    // Whether any of this thread's digits can occur.
    DEVICE bool has_digits() const { return thread_id() * DIGITS_PER_THREAD >> table.digit_bits == 0; }
};

// One of the `block_count()` parts of a pass's counting or scattering.
struct Task {
    u32 pass;
    u32 part;

    // This thread's first item, in a loop with the grid's stride.
    DEVICE u64 first_item() const { return (u64)part * THREADS + thread_id(); }
};

// Turns a feature's indices into keys within its table.
struct KeyMaker {
    u64 rows;
    u32 first_key;

    DEVICE static KeyMaker of(const BatchParams& batch, const SortedFeature& sorted) {
        const TableLayout& table = batch.features[sorted.feature].table;
        return {table.rows, (u32)table.first_row - sorted.first_row};
    }

    DEVICE u32 key(i64 index, bool& out_of_bounds) const {
        i64 row = row_of(index, rows, out_of_bounds);
        return row < 0 ? NO_KEY : first_key + (u32)row;
    }
};

struct PairLists {
    u32* keys;
    u32* positions;
};

struct TableSortParams {
    FIELDS(TableSortParams);

    DEVICE u32 tile_count() const { return first_tiles[batch.feature_count]; }

    DEVICE Range tiles_of(const SortedFeature& table) const {
        return {first_tiles[table.first_place], first_tiles[table.end_place]};
    }

    DEVICE BatchParams sorted_batch() const {
        BatchParams sorted = batch;
        if (*is_repaired) {
            sorted.offsets = batch.repaired_offsets;
            sorted.wide_offsets = false;
        }
        return sorted;
    }

    DEVICE Tile tile(const BatchParams& sorted, u32 pass, u32 id) const {
        u32 place = places[id];
        SortedFeature table = features[place];
        Range range =
            pass == 0 ? lookups_of(sorted, table.feature) : Range{starts[table.first_place], starts[table.end_place]};
        u64 before = (u64)(id - first_tiles[pass == 0 ? place : table.first_place]) * TILE;
        u32 begin = range.begin + (u32)min<u64>(before, range.size());
        return {pass, id, place, table, begin, min(range.end - begin, TILE), pass * table.digit_bits};
    }

    // Where a table's pairs are after this many passes, so that its last one ends in the result.
    DEVICE PairLists after(u32 passes, const SortedFeature& table) const {
        if ((table.passes - passes) % 2) {
            return {spare_keys, spare_positions};
        }
        return {(u32*)saved.keys, saved.positions};
    }

    DEVICE Counts* counts_of(u32 tile) const { return (Counts*)(counts + (u64)tile * DIGITS); }
};
