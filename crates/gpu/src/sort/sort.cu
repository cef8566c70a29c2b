// A stable radix sort of keys, with or without 32-bit values, least significant digit first, up to nine bits a pass.
//
// First the digits of all passes are counted. Each pass then reads and writes every pair once: a block ranks a tile in
// shared memory, and learns where its share of each digit goes by looking back over the counts that earlier tiles
// publish. All of that is one launch, since a launch costs the host as much as a small sort costs the GPU. The tasks
// of all phases are handed out in order of arrival, so a task only waits for running ones, whatever the grid is.
// Lists of a few million stay in L2, where ranking and the look-back's latency are the limit. Nine bits sort the 27
// bits of 134 million rows in three passes, and a tile of 4096 still writes a whole sector per digit.
#include "lanes.cuh"
#include "scan.cuh"

constexpr u32 WARPS = THREADS / WARP;
constexpr u32 ITEMS = TILE / THREADS;
constexpr u32 MAX_PASSES = WIDE_KEYS ? 8 : 4;
// Tiles that one step of the look-back reads at once.
constexpr u32 WINDOW = 8;

#if WIDE_KEYS
typedef u64 Key;
#else
typedef u32 Key;
#endif

STRUCT(Pairs);
STRUCT(SortParams);

struct Workspace {
    union {
        u32 totals[MAX_PASSES * DIGITS];
        Key staged[TILE];
    };
    u16 offsets[WARPS][DIGITS];  // a warp's count of a digit, and later where those pairs start in the tile
    u32 shifts[DIGITS];          // from a position in the tile to that in the result
    u64 warp_totals[WARPS];
    u32 task;
};

// A thread looks after two digits. Their status is one word: two counts of 31 bits, and these flags.
constexpr u64 PUBLISHED = 1ull << 31;
constexpr u64 INCLUSIVE = 1ull << 63;
constexpr u64 COUNTS = ~(PUBLISHED | INCLUSIVE);

DEVICE bool has_values(const SortParams& p) { return chosen(HAS_VALUES, p.even.values != nullptr); }

DEVICE u32 digit_of(const SortParams& p, Key key, u32 pass) {
    return (u32)(key >> pass * p.bits) & ((1 << p.bits) - 1);
}
DEVICE Key key_at(const SortParams& p, const void* keys, u32 at) {
    return at < p.count ? (Key)load_key(keys, WIDE_KEYS && p.wide, at) : ~(Key)0;
}

DEVICE void count_digits(const SortParams& p, Workspace& space, u32 counter) {
    auto& totals = space.totals;
    for (u32 i = thread_id(); i < p.passes * DIGITS; i += THREADS) {
        totals[i] = 0;
    }
    sync_block();
    for (u64 tile = (u64)counter * TILE; tile < p.count; tile += (u64)p.counters * TILE) {
        Key keys[ITEMS];
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            keys[i] = key_at(p, p.even.keys, (u32)tile + i * THREADS + thread_id());
        }
        for (u32 pass = 0; pass < p.passes; ++pass) {
#pragma unroll
            for (u32 i = 0; i < ITEMS; ++i) {
                if ((u32)tile + i * THREADS + thread_id() < p.count) {
                    atomic_add(&totals[pass * DIGITS + digit_of(p, keys[i], pass)], 1);
                }
            }
        }
    }
    sync_block();
    for (u32 i = thread_id(); i < p.passes * DIGITS; i += THREADS) {
        if (totals[i]) {
            atomic_add(&p.totals[i], totals[i]);
        }
    }
}

// This thread's two counts over all earlier tiles.
DEVICE u64 look_back(const u64* statuses, u32 tile) {
    u64 earlier = 0;
    for (u32 next = tile;;) {
        u64 window[WINDOW];
#pragma unroll
        for (u32 i = 0; i < WINDOW; ++i) {
            window[i] = i < next ? load_relaxed(statuses + (u64)(next - 1 - i) * THREADS) : PUBLISHED | INCLUSIVE;
        }
#pragma unroll
        for (u32 i = 0; i < WINDOW; ++i) {
            if (!(window[i] & PUBLISHED)) {
                break;
            }
            earlier += window[i] & COUNTS;
            if (window[i] & INCLUSIVE) {
                return earlier;
            }
            --next;
        }
    }
}

// Ranks each key among its warp's with the same digit, and adds those to the warp's `counts`.
DEVICE void rank_stably(const SortParams& p, const Key (&keys)[ITEMS], u32 pass, u16* counts, u32 (&ranks)[ITEMS]) {
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u32 digit = digit_of(p, keys[i], pass);
        Lanes same = lanes_with<DIGIT_BITS>(digit);
        u32 below = lanes_below(same);
        u32 seen = counts[digit];
        sync_warp(ALL_LANES);
        if (below == 0) {
            counts[digit] = (u16)(seen + popc(same));
        }
        sync_warp(ALL_LANES);
        ranks[i] = seen + below;
    }
}

// The same for the first pass, in a fifth of the instructions.
DEVICE void rank_in_any_order(const SortParams& p, const Key (&keys)[ITEMS], u16* counts, u32 (&ranks)[ITEMS]) {
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u32 digit = digit_of(p, keys[i], 0);
        u32 shift = digit % 2 * 16;
        ranks[i] = (u16)(atomic_add((u32*)counts + digit / 2, 1u << shift) >> shift);
    }
}

DEVICE void scatter_tile(const SortParams& p, Workspace& space, u32 pass, u32 tile) {
    auto& staged = space.staged;
    auto& offsets = space.offsets;
    Pairs from = pass % 2 ? p.odd : p.even;
    Pairs to = pass % 2 ? p.even : p.odd;
    u32 lane = lane_id();
    u32 warp = thread_id() / WARP;
    u32 own = 2 * thread_id();
#pragma unroll
    for (u32 w = 0; w < WARPS; ++w) {
        offsets[w][own] = offsets[w][own + 1] = 0;
    }
    sync_block();
    u32 first = tile * TILE + warp * ITEMS * WARP + lane;
    u32 size = min(TILE, p.count - tile * TILE);

    // Padding has the highest digit and comes last, so it ranks after every real pair.
    Key keys[ITEMS];
    u32 ranks[ITEMS];
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        keys[i] = key_at(p, from.keys, first + i * WARP);
    }
    // Keys without values have no order that the first pass must keep.
    if (HAS_VALUES == 0 && pass == 0 && size == TILE) {
        rank_in_any_order(p, keys, offsets[warp], ranks);
    } else {
        rank_stably(p, keys, pass, offsets[warp], ranks);
    }
    sync_block();

    u32 low = 0;
    u32 high = 0;
#pragma unroll
    for (u32 w = 0; w < WARPS; ++w) {
        low += offsets[w][own];
        high += offsets[w][own + 1];
    }
    u64 counts = (u64)high << 32 | low;
    u64* statuses = p.statuses + (u64)pass * p.tiles * THREADS + thread_id();
    store_relaxed(statuses + (u64)tile * THREADS, counts | PUBLISHED);

    // One scan finds where each digit starts in the tile (low half) and in the result (high half).
    const u32* totals = p.totals + pass * DIGITS + own;
    u32 total = totals[0];
    u64 starts = sum_block<THREADS>((u64)(total + totals[1]) << 32 | (low + high), space.warp_totals).exclusive;
    u32 in_tile = (u32)starts;
    u32 in_result = (u32)(starts >> 32);
    u32 next_low = in_tile;
    u32 next_high = in_tile + low;
#pragma unroll
    for (u32 w = 0; w < WARPS; ++w) {
        u32 of_low = offsets[w][own];
        u32 of_high = offsets[w][own + 1];
        offsets[w][own] = (u16)next_low;
        offsets[w][own + 1] = (u16)next_high;
        next_low += of_low;
        next_high += of_high;
    }
    sync_block();

    u32 values[ITEMS];
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        ranks[i] += offsets[warp][digit_of(p, keys[i], pass)];
        staged[ranks[i]] = keys[i];
        values[i] = has_values(p) && first + i * WARP < p.count ? from.values[first + i * WARP] : 0;
    }
    u64 earlier = look_back(statuses, tile);
    store_relaxed(statuses + (u64)tile * THREADS, (earlier + counts) | PUBLISHED | INCLUSIVE);
    space.shifts[own] = in_result + (u32)earlier - in_tile;
    space.shifts[own + 1] = in_result + total + (u32)(earlier >> 32) - (in_tile + low);
    sync_block();

    u32 targets[ITEMS];
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u32 at = i * THREADS + thread_id();
        Key key = staged[at];
        targets[i] = space.shifts[digit_of(p, key, pass)] + at;
        if (at < size) {
            store_key(to.keys, WIDE_KEYS && p.wide, targets[i], key);
        }
    }
    if (!has_values(p)) {
        return;
    }
    sync_block();
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        staged[ranks[i]] = values[i];
    }
    sync_block();
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u32 at = i * THREADS + thread_id();
        if (at < size) {
            to.values[targets[i]] = (u32)staged[at];
        }
    }
}

KERNEL(sort_pairs, BLOCKS_PER_SM) {
    SHARED Workspace space;
    u32 finished = 0;  // the tasks that this block knows to be finished
    for (bool first = true;; first = false) {
        if (thread_id() == 0) {
            // The next task is asked for first, so that the answer comes while the last one's writes are waited for.
            u32 task = (u32)atomic_add(p.tasks, 1ull);
            if (!first) {
                threadfence();
                atomic_add(p.tasks + 1, 1ull);
            }
            u32 earlier = task < p.counters ? 0 : task - (task - p.counters) % p.tiles;
            if (finished < earlier && task < p.counters + p.passes * p.tiles) {
                while (load_relaxed(p.tasks + 1) < earlier) {
                }
                threadfence();
                finished = earlier;
            }
            space.task = task;
        }
        sync_block();
        u32 task = space.task;
        if (task >= p.counters + p.passes * p.tiles) {
            return;
        }
        if (task < p.counters) {
            count_digits(p, space, task);
        } else {
            scatter_tile(p, space, (task - p.counters) / p.tiles, (task - p.counters) % p.tiles);
        }
        sync_block();
    }
}
