// What comes before each pass of the sort by table: the counts of each tile's digits, and their prefix sums over a
// table's tiles. A block counts a tile, and memory bandwidth is the limit. The scans are too little work for a
// launch, so the block that arrives last does them.
#pragma once
#include "arrival.cuh"
#include "lanes.cuh"
#include "tiles.cuh"

constexpr u32 KEYS_IN_FLIGHT = 16;

struct CountStorage {
    Counts counts[THREADS];
    u64 scan_storage[WARPS];
    u32 is_last;
};

// Calls `visit` on each of this thread's items of the tile, in a list of all tiles.
template <class Item, class Visit> DEVICE void for_each_item(const Tile& tile, const Item* list, Visit visit) {
#pragma unroll 1
    for (u32 first = thread_id(); first < tile.size; first += KEYS_IN_FLIGHT * THREADS) {
        const Item* own = list + tile.begin + first;
        i32 left = (i32)(tile.size - first);
        Item items[KEYS_IN_FLIGHT];
#pragma unroll
        for (u32 i = 0; i < KEYS_IN_FLIGHT; ++i) {
            items[i] = (i32)(i * THREADS) < left ? own[i * THREADS] : 0;
        }
#pragma unroll
        for (u32 i = 0; i < KEYS_IN_FLIGHT; ++i) {
            if ((i32)(i * THREADS) < left) {
                visit(items[i]);
            }
        }
    }
}

DEVICE void count_tile(const TableSortParams& p, const BatchParams& batch, const Tile& tile, CountStorage& shared) {
    shared.counts[thread_id()] = {};
    sync_block();
    KeyMaker maker = KeyMaker::of(batch, tile.table);
    bool out_of_bounds = false;
    auto count_key = [&](u32 key) { atomic_add((u32*)shared.counts + tile.digit(key), 1u); };
    auto count_index = [&](i64 index) {
        u32 key = maker.key(index, out_of_bounds);
        if (key != NO_KEY) {
            count_key(key);
        }
    };
    if (tile.pass > 0) {
        for_each_item(tile, p.after(tile.pass, tile.table).keys, count_key);
    } else if (batch.wide_indices) {
        for_each_item(tile, (const i64*)batch.indices, count_index);
    } else {
        for_each_item(tile, (const i32*)batch.indices, count_index);
    }
    sync_block();
    Counts counts = shared.counts[thread_id()];
    if (tile.has_digits()) {
        p.counts_of(tile.id)[thread_id()] = counts;
    }
    if (tile.pass > 0) {
        return;
    }
    u64 sums = sum_block<THREADS>((u64)out_of_bounds << 32 | counts.sum(), shared.scan_storage).total;
    TileNotes& notes = p.notes[tile.id];
    if (thread_id() == 0) {
        atomic_add(p.starts + tile.place, (u32)sums);
        notes.has_bad_indices = sums >> 32 != 0;
    }
    if (out_of_bounds && p.fatal) {
        p.saved.header->refused = 1;
    }
    u32 warp = thread_id() / WARP;
    if (warp < 2) {
        Range bags = bags_of(batch, tile.table.feature);
        u32 position = tile.begin + warp * (tile.size - 1);
        u32 bag = last_where_in_warp(bags.begin, bags.end - 1, [&](u32 i) { return batch.offset(i) <= position; });
        if (lane_id() == 0) {
            notes.bags[warp] = bag;
        }
    }
}

// One block calls this.
DEVICE void scan_starts(const TableSortParams& p, CountStorage& shared) {
    u32 places = p.batch.feature_count;
    u32 earlier = 0;
    for (u32 first = 0; first <= places; first += THREADS) {
        u32 place = first + thread_id();
        BlockScan<u64> scan = sum_block<THREADS, u64>(place < places ? p.starts[place] : 0, shared.scan_storage);
        if (place <= places) {
            p.starts[place] = earlier + (u32)scan.exclusive;
        }
        earlier += (u32)scan.total;
    }
}

constexpr u32 TILES_IN_FLIGHT = 8;

DEVICE FourWords operator+(FourWords x, FourWords y) { return {x.a + y.a, x.b + y.b, x.c + y.c, x.d + y.d}; }

// Cuts `tiles` into runs of `run`, and makes the counts of the runs' last tiles their own inclusive prefix sums.
DEVICE void scan_counts(const TableSortParams& p, const SortedFeature& table, Range tiles, u32 run) {
    for (u32 column = thread_id(); 4 * column >> table.digit_bits == 0; column += THREADS) {
        FourWords sum = {};
        for (u32 first = tiles.begin; first < tiles.end; first += TILES_IN_FLIGHT * run) {
            auto exists = [&](u32 i) { return first + i * run < tiles.end; };
            auto cell = [&](u32 i) {
                return (FourWords*)p.counts_of(min(first + (i + 1) * run, tiles.end) - 1) + column;
            };
            FourWords counts[TILES_IN_FLIGHT];
#pragma unroll
            for (u32 i = 0; i < TILES_IN_FLIGHT; ++i) {
                counts[i] = exists(i) ? *cell(i) : FourWords{};
            }
#pragma unroll
            for (u32 i = 0; i < TILES_IN_FLIGHT; ++i) {
                sum = sum + counts[i];
                if (exists(i)) {
                    *cell(i) = sum;
                }
            }
        }
    }
}

// The last tile of a group to be counted scans the group, the last group its table, and the last table the starts.
DEVICE void scan_if_last(const TableSortParams& p, const Tile& tile, CountStorage& shared) {
    Range table = p.tiles_of(tile.table);
    Range group = group_of(table, tile.id);
    Arrivals* arrivals = p.arrivals;
    if (!arrives_last(shared.is_last, &arrivals[group.begin].of_group, group.size())) {
        return;
    }
    if (group.size() > 1) {
        scan_counts(p, tile.table, group, 1);
    }
    if (group.size() < table.size()) {
        if (!arrives_last(shared.is_last, &arrivals[table.begin].of_table, table.size(), group.size())) {
            return;
        }
        scan_counts(p, tile.table, table, GROUP);
    }
    if (tile.pass == 0 && arrives_last(shared.is_last, p.arrived_tiles, p.tile_count(), table.size())) {
        scan_starts(p, shared);
    }
}

DEVICE void count_part(const TableSortParams& p, Task task, CountStorage& shared) {
    BatchParams batch = p.sorted_batch();
    for (u32 id = task.part; id < p.tile_count(); id += block_count()) {
        Tile tile = p.tile(batch, task.pass, id);
        if (task.pass < tile.table.passes) {
            count_tile(p, batch, tile, shared);
            scan_if_last(p, tile, shared);
        }
    }
    for (u64 bag = task.first_item(); task.pass == 0 && !p.per_lookup && bag < batch.bags; bag += grid_size(THREADS)) {
        p.saved.gradient_rows[bag] = {batch.output_of((u32)bag), batch.scale_of((u32)bag)};
    }
}
