// Brings a batch's rows to the GPU: each distinct row gets a line, or a spill row, or stays at home.
//
// After the sort, a thread per distinct key looks for its line, and chains a miss to its set. A warp per set with
// misses then gives the best of them the worst lines, a lane per way. Then the misses are listed in order, each block
// taking the share of the keys that it has counted. Latency limits all of those; `sweep.cuh` then does the moving.
#include "scan.cuh"
#include "sweep.cuh"

// A warp walks its set's chain serially, so a set that is flooded considers only its first misses.
constexpr u32 MAX_CHAIN = 256;

struct Chain {
    u32 length;
    u32 last;
};

struct Progress {
    u32 busy_sets;
    u32 spilled;
    u32 cache_misses;
    u32 finished;
};

struct Populate {
    // the second may have no keys
    Lease lease;
    Lease unwritten;
    Homes homes;
    Lines lines;
    Counters counters;
    u64* clock;   // the calls so far; null if `now` is given
    u32* demand;  // in host memory, for the most spill rows that recent calls wanted; may be null
    i64 now;
    Progress* progress;  // zeros, as are the chains
    Chain* chains;
    u32* busy;
    u32* before;
    u32* uses;
    u32* block_misses;
    i64* evicted;  // KEEP if the line has the row already, or else the key to write back first or -1

    DEVICE i64 time() const { return clock ? *clock + 1 : now; }

    // Calls `visit` with each place of this block's share of the keys, in whole blocks.
    template <class Visit> DEVICE void in_share(Visit visit) const {
        u64 share = (lease.keys.count + grid_size(THREADS) - 1) / grid_size(THREADS) * THREADS;
        for (u64 first = block_id() * share; first < min<u64>((block_id() + 1) * share, lease.keys.count);
             first += THREADS) {
            visit(first + thread_id());
        }
    }
};

constexpr i64 KEEP = -2;

struct Start {
    Keys given;
    Keys unsorted;
    u64* zeros;
    u64 zero_words;
    u64* sort_zeros;
    u64 sort_words;
};

// Prepares the sort, and touches no cache.
UNTYPED_KERNEL(cache_start, THREADS, 1, Start) {
    for (u64 at = grid_thread(THREADS); at < p.zero_words; at += grid_size(THREADS)) {
        p.zeros[at] = 0;
    }
    for (u64 at = grid_thread(THREADS); at < p.sort_words; at += grid_size(THREADS)) {
        p.sort_zeros[at] = 0;
    }
    for (u64 at = grid_thread(THREADS); at < p.given.count; at += grid_size(THREADS)) {
        store_key(p.unsorted.data, p.unsorted.kind, at, p.given[at]);
    }
}

// Adds a number from each thread of the block to a counter.
DEVICE u32 count(const Populate& p, u32 counter, u32 own, u32 (&of_warp)[THREADS / WARP]) {
    u32 all = sum_block<THREADS>(own, of_warp).all;
    if (thread_id() == 0) {
        p.counters.add(counter, all);
    }
    return all;
}

UNTYPED_KERNEL(cache_probe, THREADS, 1, Populate) {
    SHARED u32 of_warp[THREADS / WARP];
    const Lines& lines = p.lines;
    u32 distinct = 0;
    u32 misses = 0;
    u32 listed = 0;
    p.in_share([&](u64 at) {
        if (at >= p.lease.keys.count) {
            return;
        }
        u64 key = p.lease.keys[at];
        Home home = p.lease.keys.leads(at) ? p.homes.of(key) : Home{};
        u32 place = !home.bytes ? NOWHERE : home.location == ON_DEVICE ? AT_HOME : MISSED;
        if (home.location == CACHED) {
            u32 uses = p.uses[at] = p.lease.keys.run(at);
            u32 line = lines.find(key);
            ++distinct;
            if (lines.by_count) {
                lines.scores[key] += uses;
            }
            if (line != NOWHERE) {
                place = line;
                p.evicted[at] = KEEP;
                if (!lines.by_count) {
                    lines.scores[line] = p.time();
                }
                if (lines.pins) {
                    ++lines.pins[line];
                }
            } else {
                ++misses;
                p.counters.add(BY_TABLE + home.table, 1);
                u32 set = lines.set_of(key);
                u32 length = atomic_add(&p.chains[set].length, 1);
                if (length == 0) {
                    p.busy[atomic_add(&p.progress->busy_sets, 1)] = set;
                }
                if (length < MAX_CHAIN) {
                    p.before[at] = atomic_exchange(&p.chains[set].last, (u32)at + 1);
                }
            }
        }
        p.lease.places[at] = place;
        listed += place == MISSED;
    });
    listed = sum_block<THREADS>(listed, of_warp).all;
    if (thread_id() == 0) {
        p.block_misses[block_id()] = listed;
    }
    count(p, DISTINCT_ROWS, distinct, of_warp);
    if (count(p, MISSED_ROWS, misses, of_warp) && thread_id() == 0) {
        p.progress->cache_misses = 1;
    }
}

// What decides between rows: the score, and then the uses in this batch, where a row that is in place has the most.
// The low bits are left for a lane's number.
constexpr u32 IN_PLACE = (1 << 18) - 1;
DEVICE u64 worth(i64 score, u32 uses) { return ((u64)clamp<i64>(score, 0, (1ll << 40) - 2) << 18 | uses) << 6; }

DEVICE u64 least_in_warp(u64 value) {
#pragma unroll
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        value = min(value, shuffle(value, lane_id() ^ distance));
    }
    return value;
}

UNTYPED_KERNEL(cache_choose, THREADS, 1, Populate) {
    const Lines& lines = p.lines;
    for (u64 i = grid_thread(THREADS) / WARP; i < p.progress->busy_sets; i += grid_size(THREADS) / WARP) {
        u32 set = p.busy[i];
        u32 line = set * lines.ways + lane_id();
        u32 winner = NOWHERE;
        u64 own = ~0ull << 6;
        u64 tag = ~0ull;
        if (lane_id() < lines.ways && !(lines.pins && lines.pins[line])) {
            tag = lines.tags[line];
            own = tag < p.homes.no_row ? worth(lines.scores[lines.by_count ? tag : line], IN_PLACE) : 0;
        }
        u64 worst = least_in_warp(own | lane_id());
        for (u32 next = p.chains[set].last; next; next = p.before[next - 1]) {
            i64 score = lines.by_count ? lines.scores[p.lease.keys[next - 1]] : p.time();
            u64 offer = worth(score, min(p.uses[next - 1], IN_PLACE - 1));
            if (offer <= worst) {
                continue;
            }
            if (lane_id() == worst % 64) {
                own = offer;
                winner = next - 1;
            }
            worst = least_in_warp(own | lane_id());
        }
        if (winner == NOWHERE) {
            continue;
        }
        p.lease.places[winner] = line;
        p.evicted[winner] = tag < p.homes.no_row && lines.is_dirty(line) ? (i64)tag : -1;
        lines.tags[line] = p.lease.keys[winner];
        if (!lines.by_count) {
            lines.scores[line] = p.time();
        }
        if (lines.pins) {
            lines.pins[line] = 1;
        }
        if (lines.dirty) {
            lines.dirty[line] = 0;
        }
    }
}

UNTYPED_KERNEL(cache_list, THREADS, 1, Populate) {
    SHARED u32 of_warp[THREADS / WARP];
    u32 uncached = 0;
    u32 uncached_lookups = 0;
    u32 listed = 0;
    for (u32 block = thread_id(); block < block_id(); block += THREADS) {
        listed += p.block_misses[block];
    }
    listed = sum_block<THREADS>(listed, of_warp).all;
    p.in_share([&](u64 at) {
        u32 place = at < p.lease.keys.count ? p.lease.places[at] : NOWHERE;
        i64 evicted = place < SPILLED ? p.evicted[at] : place == MISSED ? -1 : KEEP;
        Home home = evicted != KEEP ? p.homes.of(p.lease.keys[at]) : Home{};
        Home old = p.homes.of(evicted);
        if (place == MISSED) {
            u32 ticket = atomic_add(&p.progress->spilled, 1);
            place = p.lease.places[at] = ticket < p.lease.spill_rows ? SPILLED + ticket : AT_HOME;
            if (home.location == CACHED) {
                ++uncached;
                uncached_lookups += p.uses[at];
            }
        }
        u8* row = home.bytes ? p.lease.row(p.lines, place, home.row) : nullptr;
        copy_rows(row, old.row, old.location == CACHED ? old.bytes : 0, p.lease.spill_bytes);

        // The home of a row that the last update has not written back yet is out of date.
        u32 found = home.bytes ? p.unwritten.keys.find(p.lease.keys[at]) : p.unwritten.keys.count;
        bool nearby = found < p.unwritten.keys.count;
        copy_rows(nearby ? p.unwritten.row(p.lines, p.unwritten.places[found], home.row) : row, row, home.bytes,
                  p.lease.spill_bytes);

        Scanned<u32> scanned = sum_block<THREADS>((u32)(home.bytes != 0), of_warp);
        if (home.bytes) {
            p.lease.misses[listed + scanned.before] = {home.row, place, home.bytes | (nearby ? NEARBY : 0)};
        }
        listed += scanned.all;
    });
    if (block_id() == block_count() - 1 && thread_id() == 0) {
        *p.lease.counts = {listed, 0, 0, 0};
    }
    count(p, UNCACHED_ROWS, uncached, of_warp);
    count(p, UNCACHED_LOOKUPS, uncached_lookups, of_warp);
    if (thread_id()) {
        return;
    }
    threadfence();
    if (atomic_add(&p.progress->finished, 1) != block_count() - 1) {
        return;
    }
    p.counters.add(CALLS, 1);
    p.counters.add(LOOKUPS, p.lease.keys.count);
    p.counters.add(CALLS_WITH_MISSES, p.progress->cache_misses);
    if (p.clock) {
        ++*p.clock;
    }
    if (p.lines.epoch) {
        p.lease.counts->epoch = ++*p.lines.epoch;
    }
    if (p.demand) {
        *p.demand = max(atomic_add(&p.progress->spilled, 0), *p.demand - (*p.demand + 15) / 16);
    }
}
