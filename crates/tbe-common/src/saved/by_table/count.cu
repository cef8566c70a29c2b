// What comes before each pass of the sort by table: the counts of each tile's digits, and their prefix sums over a
// table's tiles. A block counts a tile, and memory bandwidth is the limit. That of the other two kernels is latency.
#include "lanes.cuh"
#include "tiles.cuh"

constexpr u32 KEYS_IN_FLIGHT = 16;

struct CountStorage {
    Counts counts[THREADS];
    u64 scan_storage[WARPS];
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
    if (p.pass > 0) {
        for_each_item(tile, p.after(p.pass, tile.table).keys, count_key);
    } else if (batch.wide_indices) {
        for_each_item(tile, (const i64*)batch.indices, count_index);
    } else {
        for_each_item(tile, (const i32*)batch.indices, count_index);
    }
    sync_block();
    Counts counts = shared.counts[thread_id()];
    if (tile.has_digits()) {
        p.row(p.counts, tile.id)[thread_id()] = counts;
    }
    if (p.pass > 0) {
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

struct ScanStorage {
    FourWords sums[THREADS];
    u32 scan_storage[WARPS];
};

// One block calls this.
DEVICE void scan_starts(const TableSortParams& p, ScanStorage& shared) {
    u32 places = p.batch.feature_count;
    u32 earlier = 0;
    for (u32 first = 0; first <= places; first += THREADS) {
        u32 place = first + thread_id();
        BlockScan<u32> scan = sum_block<THREADS>(place < places ? p.starts[place] : 0, shared.scan_storage);
        if (place <= places) {
            p.starts[place] = earlier + scan.exclusive;
        }
        earlier += scan.total;
    }
}

// A column of `counts` has four digits, and a block takes at least as many as fill two sectors.
constexpr u32 MIN_COLUMNS = 4;
constexpr u32 ROWS_IN_FLIGHT = 8;

DEVICE FourWords operator+(FourWords x, FourWords y) { return {x.a + y.a, x.b + y.b, x.c + y.c, x.d + y.d}; }

// Calls `visit(cell, value)` on a column's cells in these rows, in order.
template <class Visit> DEVICE void for_each_count(const TableSortParams& p, Range rows, u32 column, Visit visit) {
    for (u32 first = rows.begin; first < rows.end; first += ROWS_IN_FLIGHT) {
        auto cell = [&](u32 i) { return (FourWords*)p.row(p.counts, first + i) + column; };
        FourWords values[ROWS_IN_FLIGHT];
#pragma unroll
        for (u32 i = 0; i < ROWS_IN_FLIGHT; ++i) {
            values[i] = first + i < rows.end ? *cell(i) : FourWords{};
        }
#pragma unroll
        for (u32 i = 0; i < ROWS_IN_FLIGHT; ++i) {
            if (first + i < rows.end) {
                visit(cell(i), values[i]);
            }
        }
    }
}

// A table has a block for each of its tiles. The more there are, the fewer columns of `counts` each one scans, and the
// more of its threads share a column.
DEVICE void scan_columns(const TableSortParams& p, const SortedFeature& table, u32 id, ScanStorage& shared) {
    Range tiles = {p.first_tiles[table.first_place], p.first_tiles[table.end_place]};
    u32 all_columns = (1 << table.digit_bits) / 4;
    u32 columns = min(all_columns, THREADS);
    while (columns > MIN_COLUMNS && (u64)tiles.size() * columns > ROWS_IN_FLIGHT * THREADS) {
        columns /= 2;
    }
    u32 shares = THREADS / columns;
    u32 share_size = (tiles.size() + shares - 1) / shares;
    u32 begin = tiles.begin + min(thread_id() / columns * share_size, tiles.size());
    Range rows = {begin, min(begin + share_size, tiles.end)};
    for (u32 part = id - tiles.begin; part < all_columns / columns; part += tiles.size()) {
        u32 column = part * columns + thread_id() % columns;
        FourWords sum = {};
        for_each_count(p, rows, column, [&](FourWords*, FourWords count) { sum = sum + count; });
        FourWords earlier = {};
        for (u32 distance = columns; distance < THREADS; distance *= 2) {
            shared.sums[thread_id()] = earlier + sum;
            sync_block();
            if (thread_id() >= distance) {
                earlier = earlier + shared.sums[thread_id() - distance];
            }
            sync_block();
        }
        if (thread_id() >= THREADS - columns) {
            ((FourWords*)p.row(p.totals, table.first_place))[column] = earlier + sum;
        }
        for_each_count(p, rows, column, [&](FourWords* cell, FourWords count) {
            *cell = earlier;
            earlier = earlier + count;
        });
    }
}

// One block cuts each feature's lookups into tiles.
KERNEL(lay_out_tiles, 1) {
    SHARED u32 scan_storage[WARPS];
    BoundsFlags flags = take_flags(p.batch);
    BatchParams batch = repair_offsets<THREADS>(p.batch, flags, scan_storage);
    for (u32 bag = thread_id(); flags.out_of_bounds && p.fatal && bag <= batch.bags; bag += THREADS) {
        if (p.batch.given_offset(bag) != batch.offset(bag)) {
            p.saved.header->refused = 1;
        }
    }
    u32 earlier_tiles = 0;
    for (u32 first = 0; first < batch.feature_count; first += THREADS) {
        u32 place = first + thread_id();
        bool exists = place < batch.feature_count;
        u32 lookups = exists ? lookups_of(batch, p.features[place].feature).size() : 0;
        u32 tiles = (lookups + TILE - 1) / TILE;
        BlockScan<u32> scan = sum_block<THREADS>(tiles, scan_storage);
        u32 first_tile = earlier_tiles + scan.exclusive;
        if (exists) {
            p.first_tiles[place] = first_tile;
            p.starts[place] = 0;
        }
        for (u32 tile = first_tile; tile < first_tile + tiles; ++tile) {
            p.places[tile] = place;
        }
        earlier_tiles += scan.total;
    }
    if (thread_id() == 0) {
        p.first_tiles[batch.feature_count] = earlier_tiles;
        *p.is_repaired = flags.unsorted;
    }
}

KERNEL(count_digits, 4) {
    SHARED CountStorage shared;
    BatchParams batch = p.sorted_batch();
    for (u32 id = block_id(); id < p.tile_count(); id += block_count()) {
        Tile tile = p.tile(batch, id);
        if (p.pass < tile.table.passes) {
            count_tile(p, batch, tile, shared);
        }
    }
    for (u64 bag = grid_thread(THREADS); p.pass == 0 && !p.per_lookup && bag < batch.bags; bag += grid_size(THREADS)) {
        p.saved.gradient_rows[bag] = {batch.output_of((u32)bag), batch.scale_of((u32)bag)};
    }
}

KERNEL(scan_counts, 4) {
    SHARED ScanStorage shared;
    if (p.pass == 0 && block_id() == block_count() - 1) {
        scan_starts(p, shared);
    }
    for (u32 id = block_id(); id < p.tile_count(); id += block_count()) {
        SortedFeature table = p.features[p.places[id]];
        if (p.pass < table.passes) {
            scan_columns(p, table, id, shared);
        }
    }
}
