// The distinct keys of a list. The keys become entries: they are sorted or, if their range is small, tallied in a table
// that stays in L2. A block then takes consecutive tiles of entries, first to count its distinct keys and then to write
// them. The sort, or the tallies' atomics, are the limit.
#include "segments/checks.cuh"
#include "segments/runs.cuh"
#include "lanes.cuh"
#include "pdl.cuh"
#include "scan.cuh"

constexpr u32 ITEMS = TILE / THREADS;

STRUCT(UniqueKeys);

// Loads every THREADS-th key of a tile.
DEVICE void load_given(const UniqueKeys& p, u64 first, i64 (&keys)[ITEMS]) {
    p.given.load_strided<THREADS>(keys, first, (i32)((i64)p.given.len - (i64)first), 0);
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        keys[i] = p.checks.within(p.given, first + i * THREADS, keys[i], 0, p.largest);
    }
}

// Writes the sort's input.
KERNEL(unique_start, 4) {
    grid_dependency_wait();
    for (u64 at = grid_thread(THREADS); at < p.sort_words; at += grid_size(THREADS)) {
        p.sort_zeros[at] = 0;
    }
    u64 first = (u64)block_id() * TILE + thread_id();
    i64 keys[ITEMS];
    load_given(p, first, keys);
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u64 at = first + i * THREADS;
        if (at >= p.given.len) {
            break;
        }
        store_key(p.sort_keys, p.sorted.wide, at, keys[i]);
        if (p.positions) {
            p.positions[at] = at;
        }
    }
}

// Atomics on one word take turns, so a block tallies some keys in shared memory. The first key to want a place gets it,
// which a frequent one is likely to be.
KERNEL(unique_tally, 4) {
    constexpr u32 PLACE_BITS = 10;
    constexpr u32 PLACES = 1 << PLACE_BITS;
    constexpr u32 FREE = ~0u;
    SHARED u32 owners[PLACES];
    SHARED u32 tallies[PLACES];
    for (u32 place = thread_id(); place < PLACES; place += THREADS) {
        owners[place] = FREE;
        tallies[place] = 0;
    }
    sync_block();
    for (u64 first = (u64)block_id() * TILE + thread_id(); first < p.given.len; first += ITEMS * grid_size(THREADS)) {
        i64 keys[ITEMS];
        load_given(p, first, keys);
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            if (first + i * THREADS >= p.given.len) {
                break;
            }
            u32 key = (u32)keys[i];
            u32 place = key * 0x9E3779B1 >> (32 - PLACE_BITS);
            u32 owner = atomic_compare_exchange(&owners[place], FREE, key);
            if (owner == FREE || owner == key) {
                atomic_add(&tallies[place], 1);
            } else {
                atomic_add(p.tallies + key, 1);
            }
        }
    }
    sync_block();
    for (u32 place = thread_id(); place < PLACES; place += THREADS) {
        if (owners[place] != FREE) {
            atomic_add(p.tallies + owners[place], tallies[place]);
        }
    }
}

// A warp takes consecutive entries of a tile. This is the position of one of this thread's.
DEVICE u32 entry_at(u32 tile, u32 item) { return tile * TILE + (thread_id() / WARP * ITEMS + item) * WARP + lane_id(); }

DEVICE u32 end_tile(const UniqueKeys& p) {
    return min((block_id() + 1) * p.block_tiles, (p.entries + TILE - 1) / TILE);
}

// Loads this thread's entries, and finds the lanes that have a key first. Returns the warp's number of those.
DEVICE u32 find_firsts(const UniqueKeys& p, u32 tile, u64 (&entries)[ITEMS], Lanes (&firsts)[ITEMS]) {
    u64 previous[ITEMS] = {};
    if (p.tallies) {
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            entries[i] = p.tallies[min(entry_at(tile, i), p.entries - 1)];
        }
    } else {
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            u32 at = min(entry_at(tile, i), p.entries - 1);
            entries[i] = p.sorted[at];
            previous[i] = p.sorted[max(at, 1u) - 1] - (at == 0);
        }
    }
    u32 count = 0;
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        firsts[i] = warp_ballot(entry_at(tile, i) < p.entries && entries[i] != previous[i]);
        count += popc(firsts[i]);
    }
    return count;
}

// Over the block's warps, of a number that all of a warp's lanes have.
DEVICE BlockScan<u32> sum_warps(u32 count, u32 (&warp_totals)[THREADS / WARP]) {
    return sum_block<THREADS>(lane_id() == WARP - 1 ? count : 0, warp_totals);
}

KERNEL(unique_count, BLOCKS_PER_SM) {
    SHARED u32 warp_totals[THREADS / WARP];
    grid_dependency_wait();
    u32 count = 0;
    for (u32 tile = block_id() * p.block_tiles; tile < end_tile(p); ++tile) {
        u64 entries[ITEMS];
        Lanes firsts[ITEMS];
        count += find_firsts(p, tile, entries, firsts);
    }
    count = sum_warps(count, warp_totals).total;
    if (thread_id() == 0) {
        p.block_counts[block_id()] = count;
    }
}

// Writes a tile's distinct keys from `rank` on, and returns the rank after them.
DEVICE u32 gather_tile(const UniqueKeys& p, u32 tile, u32 rank, u32 (&warp_totals)[THREADS / WARP]) {
    u64 entries[ITEMS];
    Lanes firsts[ITEMS];
    BlockScan<u32> found = sum_warps(find_firsts(p, tile, entries, firsts), warp_totals);
    u32 end = rank + found.total;
    rank += found.exclusive;
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u32 at = entry_at(tile, i);
        u32 own = rank + lanes_below(firsts[i]);
        rank += popc(firsts[i]);
        if (!(firsts[i] >> lane_id() & 1)) {
            continue;
        }
        store_key(p.keys, p.given.wide, own, p.tallies ? at : entries[i]);
        if (p.counts && p.tallies) {
            p.counts[own] = (i32)entries[i];
        } else if (p.counts) {
            // Most runs end among these lanes or the next.
            Lanes later = firsts[i] >> lane_id() >> 1;
            Lanes next = i + 1 < ITEMS ? firsts[(i + 1) % ITEMS] : 0;
            p.counts[own] = later  ? popc(later ^ (later - 1))
                            : next ? WARP - lane_id() + popc(~next & (next - 1))
                                   : p.sorted.run_length(at);
        }
    }
    return end;
}

DEVICE void gather(const UniqueKeys& p, u32 (&warp_totals)[THREADS / WARP]) {
    u32 rank = 0;
    u32 length = 0;
    if (block_count() > 1) {
        for (u32 block = thread_id(); block < block_count(); block += THREADS) {
            rank += block < block_id() ? p.block_counts[block] : 0;
            length += p.block_counts[block];
        }
        rank = sum_block<THREADS>(rank, warp_totals).total;
        length = sum_block<THREADS>(length, warp_totals).total;
    }
    for (u32 tile = block_id() * p.block_tiles; tile < end_tile(p); ++tile) {
        rank = gather_tile(p, tile, rank, warp_totals);
    }
    length = block_count() > 1 ? length : rank;
    if (grid_thread(THREADS) == 0) {
        *p.length = length;
    }
    for (u64 at = length / WARP * WARP + grid_thread(THREADS); at < p.given.len; at += grid_size(THREADS)) {
        if (at < length) {
            continue;
        }
        store_key(p.keys, p.given.wide, at, 0);
        if (p.counts) {
            p.counts[at] = 0;
        }
    }
}

KERNEL(unique_gather, BLOCKS_PER_SM) {
    SHARED u32 warp_totals[THREADS / WARP];
    grid_dependency_wait();
    gather(p, warp_totals);
}

// A bitonic sort by key and position, of a power of two of them.
DEVICE void sort_in_block(u64 (&keys)[TILE], u16 (&positions)[TILE], u32 count) {
    for (u32 run = 2; run <= count; run *= 2) {
        for (u32 distance = run / 2; distance > 0; distance /= 2) {
            for (u32 pair = thread_id(); pair < count / 2; pair += THREADS) {
                u32 low = 2 * pair - (pair & (distance - 1));
                u32 high = low + distance;
                u64 low_key = keys[low];
                u64 high_key = keys[high];
                u16 low_position = positions[low];
                u16 high_position = positions[high];
                bool descends = low_key > high_key || (low_key == high_key && low_position > high_position);
                if (descends == !(low & run)) {
                    keys[low] = high_key;
                    keys[high] = low_key;
                    positions[low] = high_position;
                    positions[high] = low_position;
                }
            }
            sync_block();
        }
    }
}

// One block does everything for one tile of keys, sooner than the host could launch the other kernels.
KERNEL(unique_few, 1) {
    SHARED u64 keys[TILE];
    SHARED u16 positions[TILE];
    SHARED u32 warp_totals[THREADS / WARP];
    grid_dependency_wait();
    i64 given[ITEMS];
    load_given(p, thread_id(), given);
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u32 at = i * THREADS + thread_id();
        keys[at] = at < p.entries ? given[i] : ~0ull;
        positions[at] = (u16)at;
    }
    sync_block();
    u32 padded = 1;
    while (padded < p.entries) {
        padded *= 2;
    }
    sort_in_block(keys, positions, padded);
    for (u32 at = thread_id(); at < p.entries; at += THREADS) {
        store_key(p.sort_keys, p.sorted.wide, at, keys[at]);
        if (p.positions) {
            p.positions[at] = positions[at];
        }
    }
    sync_block();
    gather(p, warp_totals);
}
