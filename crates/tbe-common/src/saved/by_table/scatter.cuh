// One pass of the sort by table. A block ranks a tile's lookups by their digit in shared memory, and writes each
// digit's together. Issue rate is the limit. A tile of 8,192 still writes half a sector for each of 2,048 digits.
#pragma once
#include "lanes.cuh"
#include "tiles.cuh"

// In the tile, that of this thread's first lookup. Its others follow a warp's width apart.
DEVICE u32 first_item() { return thread_id() / WARP * ITEMS * WARP + lane_id(); }

// A number of 16 bits for each of a thread's digits. No sum over a tile overflows, so whole words are added.
struct alignas(16) SmallCounts {
    u32 pairs[DIGITS_PER_THREAD / 2];

    DEVICE void add(const SmallCounts& other) {
#pragma unroll
        for (u32 i = 0; i < DIGITS_PER_THREAD / 2; ++i) {
            pairs[i] += other.pairs[i];
        }
    }
};

DEVICE u32 get_half(const u32* pairs, u32 i) { return pairs[i / 2] >> i % 2 * 16 & 0xFFFF; }
DEVICE void add_to_half(u32* pairs, u32 i, u32 value) { pairs[i / 2] += value << i % 2 * 16; }

struct ScatterStorage {
    union {
        // After the tile each thread has a word for its lookups that mean no row.
        u32 staged[TILE + THREADS];
        FourWords staged_vectors[TILE / 4];
        // A warp's count of a digit, and later where those lookups start in the tile.
        // One more digit ranks those that mean no row, from the end of `staged` on.
        u16 offsets[WARPS][DIGITS + DIGITS_PER_THREAD];
        SmallCounts offset_vectors[WARPS][THREADS + 1];
    };
    Counts shifts[THREADS];  // from a position in the tile to that in the result
    u64 scan_storage[WARPS];
};

// Leaves one more than a bag's number at its last lookup in each run of WARP, and zero elsewhere.
DEVICE void mark_bags(const BatchParams& batch, const Tile& tile, const TileNotes& notes, ScatterStorage& shared) {
    u32 first_bag = notes.bags[0];
    u32 last_bag = notes.bags[1];
    for (u32 i = thread_id(); i < TILE / 4; i += THREADS) {
        shared.staged_vectors[i] = {};
    }
    sync_block();
    constexpr u32 IN_FLIGHT = 4;
    for (u32 first = first_bag + thread_id(); first <= last_bag; first += IN_FLIGHT * THREADS) {
        Range lookups[IN_FLIGHT];
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            u32 bag = first + i * THREADS;
            lookups[i] = {batch.offset(min(bag, last_bag + 1)), batch.offset(min(bag, last_bag) + 1)};
        }
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            u32 end = min(lookups[i].end - tile.begin, tile.size);
#pragma unroll 1
            for (u32 at = max(lookups[i].begin, tile.begin) - tile.begin; at < end; at = (at | (WARP - 1)) + 1) {
                shared.staged[min(at | (WARP - 1), end - 1)] = first + i * THREADS + 1;
            }
        }
    }
    sync_block();
}

// The bag of lookup `at`, from the marks. The whole warp calls this.
DEVICE u32 marked_bag(const ScatterStorage& shared, u32 at) {
    u32 mark = shared.staged[at];
    Lanes later = warp_ballot(mark) & ALL_LANES << lane_id();
    return shuffle(mark, popc(~later & (later - 1)) % WARP) - 1;
}

DEVICE void store_gradient_rows(const TableSortParams& p, const BatchParams& batch, const Tile& tile,
                                const ScatterStorage& shared) {
#pragma unroll 1
    for (u32 first = 0; first < tile.size; first += THREADS) {
        u32 bag = marked_bag(shared, first + thread_id());
        u32 at = tile.begin + first + thread_id();
        if (first + thread_id() < tile.size) {
            float scale = batch.scale_of(bag) * (batch.weights ? batch.weights[at] : 1.0f);
            p.saved.gradient_rows[at] = {batch.output_of(bag, at), scale};
        }
    }
}

// Loads this thread's items of the tile from a list that has STRIDE words for each. Those beyond the tile are NO_KEY.
template <u32 STRIDE> DEVICE void load_items(const Tile& tile, const void* list, u32 (&items)[ITEMS]) {
    const u32* own = (const u32*)list + ((u64)tile.begin + first_item()) * STRIDE;
    // The shuffle keeps the compiler from saving the tests of one call for the next, which costs more than they do.
    i32 left = (i32)shuffle(tile.size - first_item(), lane_id());
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        items[i] = (i32)(i * WARP) < left ? own[i * WARP * STRIDE] : NO_KEY;
    }
}

// The pairs of the first pass. Unless an index is out of bounds, its low word is its row, or NO_KEY for -1.
DEVICE void make_pairs(const TableSortParams& p, const BatchParams& batch, const Tile& tile, ScatterStorage& shared,
                       u32 (&keys)[ITEMS], u32 (&positions)[ITEMS]) {
    TileNotes notes = p.notes[tile.id];
    KeyMaker maker = KeyMaker::of(batch, tile.table);
    if (notes.has_bad_indices || maker.first_key) {
        bool unused = false;
#pragma unroll 2
        for (u32 i = thread_id(); i < TILE; i += THREADS) {
            i64 index = i < tile.size ? load_index(batch.indices, batch.wide_indices, tile.begin + i) : -1;
            shared.staged[i] = maker.key(index, unused);
        }
        sync_block();
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            keys[i] = shared.staged[first_item() + i * WARP];
        }
        sync_block();
    } else if (batch.wide_indices) {
        load_items<2>(tile, batch.indices, keys);
    } else {
        load_items<1>(tile, batch.indices, keys);
    }
    if (batch.weights && thread_id() * ITEMS < tile.size) {
        prefetch(batch.weights + tile.begin + thread_id() * ITEMS);
    }
    mark_bags(batch, tile, notes, shared);
    if (p.per_lookup) {
        store_gradient_rows(p, batch, tile, shared);
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            positions[i] = tile.begin + first_item() + i * WARP;
        }
    } else {
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            positions[i] = marked_bag(shared, first_item() + i * WARP);
        }
    }
    sync_block();
}

// Whether any lane has. A vote shows the compiler that the warp stays together, which halves the code.
DEVICE bool has_items(const Tile& tile) { return warp_ballot(first_item() < tile.size); }

// Ranks each key among the warp's that have its digit, two to a word, and counts those.
DEVICE void rank_in_warp(const Tile& tile, const u32 (&keys)[ITEMS], ScatterStorage& shared, u32* ranks) {
    u32 warp = thread_id() / WARP;
    for (u32 i = lane_id(); i * DIGITS_PER_THREAD >> tile.table.digit_bits == 0; i += WARP) {
        shared.offset_vectors[warp][i] = {};
    }
    if (!has_items(tile)) {
        return;
    }
    shared.offsets[warp][DIGITS] = TILE + THREADS;
    sync_warp(ALL_LANES);
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u32 digit = keys[i] == NO_KEY ? DIGITS : tile.digit(keys[i]);
        Lanes same = lanes_with<DIGIT_BITS + 1>(digit);
        u32 below = lanes_below(same);
        u32 rank = shared.offsets[warp][digit] + below;
        sync_warp(ALL_LANES);
        if (same >> lane_id() == 1) {
            shared.offsets[warp][digit] = (u16)(rank + 1);
        }
        sync_warp(ALL_LANES);
        add_to_half(ranks, i, rank);
    }
}

// Turns the warps' counts into offsets, and fills the shifts. Returns the tile's lookups that mean a row.
DEVICE u32 place_digits(const TableSortParams& p, const Tile& tile, ScatterStorage& shared) {
    Counts totals = {};
    Counts shifts = {};
    u32 table_start = p.starts[tile.table.first_place];
    if (tile.has_digits()) {
        Range table = p.tiles_of(tile.table);
        Range group = group_of(table, tile.id);
        totals = p.counts_of(table.end - 1)[thread_id()];
        if (tile.id > table.begin) {
            shifts = p.counts_of(tile.id - 1)[thread_id()];
        }
        if (tile.id > group.begin && group.begin > table.begin) {
            shifts.add(p.counts_of(group.begin - 1)[thread_id()]);
        }
    }
    sync_block();
    SmallCounts counts = {};
    if (tile.has_digits()) {
#pragma unroll
        for (u32 warp = 0; warp < WARPS; ++warp) {
            counts.add(shared.offset_vectors[warp][thread_id()]);
        }
    }
    u32 own = 0;
#pragma unroll
    for (u32 i = 0; i < DIGITS_PER_THREAD; ++i) {
        own += get_half(counts.pairs, i);
    }
    // One scan finds where each digit starts in the tile (low half) and in the table (high half).
    BlockScan<u64> scan = sum_block<THREADS>((u64)totals.sum() << 32 | own, shared.scan_storage);
    if (tile.has_digits()) {
        u32 in_tile = (u32)scan.exclusive;
        u32 in_result = table_start + (u32)(scan.exclusive >> 32);
        SmallCounts offsets = {};
#pragma unroll
        for (u32 i = 0; i < DIGITS_PER_THREAD; ++i) {
            add_to_half(offsets.pairs, i, in_tile);
            shifts.at[i] += in_result - in_tile;
            in_tile += get_half(counts.pairs, i);
            in_result += totals.at[i];
        }
        shared.shifts[thread_id()] = shifts;
#pragma unroll
        for (u32 warp = 0; warp < WARPS; ++warp) {
            SmallCounts of_warp = shared.offset_vectors[warp][thread_id()];
            shared.offset_vectors[warp][thread_id()] = offsets;
            offsets.add(of_warp);
        }
    }
    sync_block();
    return (u32)scan.total;
}

DEVICE void stage(const Tile& tile, const u32 (&words)[ITEMS], const u32* ranks, ScatterStorage& shared) {
    if (has_items(tile)) {
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            shared.staged[min(get_half(ranks, i), TILE + thread_id())] = words[i];
        }
    }
    sync_block();
}

// Calls `visit(i, at)` on this thread's share of the staged words, and then frees them.
template <class Visit> DEVICE void for_each_staged(u32 size, Visit visit) {
    constexpr u32 BATCH = 8;
#pragma unroll
    for (u32 first = 0; first < ITEMS; first += BATCH) {
        if (first * THREADS >= size) {
            break;
        }
#pragma unroll
        for (u32 i = first; i < first + BATCH; ++i) {
            visit(i, min(i * THREADS + thread_id(), size - 1));
        }
    }
    sync_block();
}

DEVICE void scatter_tile(const TableSortParams& p, const BatchParams& batch, const Tile& tile, ScatterStorage& shared) {
    u32 keys[ITEMS];
    u32 positions[ITEMS];
    u32 ranks[ITEMS / 2] = {};
    if (tile.pass == 0) {
        make_pairs(p, batch, tile, shared, keys, positions);
    } else {
        PairLists from = p.after(tile.pass, tile.table);
        load_items<1>(tile, from.keys, keys);
        load_items<1>(tile, from.positions, positions);
    }
    rank_in_warp(tile, keys, shared, ranks);
    u32 size = place_digits(p, tile, shared);
    if (size == 0) {
        return;
    }
    if (has_items(tile)) {
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            add_to_half(ranks, i, shared.offsets[thread_id() / WARP][tile.digit(keys[i])]);
        }
    }
    sync_block();
    stage(tile, keys, ranks, shared);

    // Threads beyond the tile's end write its last pair again, which takes fewer instructions than a test.
    PairLists to = p.after(tile.pass + 1, tile.table);
    u32* to_keys = pin_in_registers(to.keys);
    u32* to_positions = pin_in_registers(to.positions);
    u32 first_row = tile.pass + 1 == tile.table.passes ? tile.table.first_row : 0;
    u32 targets[ITEMS];
    for_each_staged(size, [&](u32 i, u32 at) {
        u32 key = shared.staged[at];
        // The bound matters only if another stream has changed the indices since they were counted.
        targets[i] = min(((const u32*)shared.shifts)[tile.digit(key)] + at, batch.lookups - 1);
        to_keys[targets[i]] = first_row + key;
    });
    stage(tile, positions, ranks, shared);
    for_each_staged(size, [&](u32 i, u32 at) { to_positions[targets[i]] = shared.staged[at]; });
}

DEVICE void scatter_part(const TableSortParams& p, Task task, ScatterStorage& shared) {
    BatchParams batch = p.sorted_batch();
    for (u32 id = task.part; id < p.tile_count(); id += block_count()) {
        Tile tile = p.tile(batch, task.pass, id);
        if (task.pass < tile.table.passes && tile.size) {
            scatter_tile(p, batch, tile, shared);
        }
    }
    if (task.pass > 0) {
        return;
    }
    for (u64 at = p.starts[batch.feature_count] + task.first_item(); at < batch.lookups; at += grid_size(THREADS)) {
        store_key(p.saved.keys, false, at, p.saved.no_row);
        p.saved.positions[at] = 0;
    }
    if (!p.per_lookup) {
        return;
    }
    // No tile has the lookups before the first bag, or those after the last.
    for (u64 at = task.first_item(); at < batch.offset(0); at += grid_size(THREADS)) {
        p.saved.gradient_rows[at] = {};
    }
    for (u64 at = batch.offset(batch.bags) + task.first_item(); at < batch.lookups; at += grid_size(THREADS)) {
        p.saved.gradient_rows[at] = {};
    }
}
