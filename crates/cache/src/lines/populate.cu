// Brings a batch's rows to the GPU: each distinct row gets a line, or a spill row, or stays in its table.
//
// After the sort, a thread per distinct key looks for its line, and links a miss into its set's list. A warp per set
// with misses then gives the best of them the worst lines, a lane per way. Then the misses are listed in order, each
// block taking the share of the keys that it has counted. Memory latency limits all three; `transfer.cuh` then moves
// the rows.
#include "scan.cuh"
#include "transfer.cuh"

// A warp walks its set's list serially, so a set that is flooded considers only its first misses.
constexpr u32 MAX_SET_MISSES = 256;
// In `evicted`: the line has the row already.
constexpr i64 HIT = -2;

STRUCT(SetMisses);

STRUCT(Progress);

struct Populate {
    FIELDS(Populate);

    DEVICE i64 time() const { return clock ? *clock + 1 : now; }

    // Calls `visit` with each position of this block's contiguous share of the keys. The whole block stays in the loop.
    template <class Visit> DEVICE void for_block_share(Visit visit) const {
        u64 share = (pinned.keys.count + grid_size(THREADS) - 1) / grid_size(THREADS) * THREADS;
        u64 end = min<u64>((block_id() + 1) * share, pinned.keys.count);
        for (u64 first = block_id() * share; first < end; first += THREADS) {
            visit(first + thread_id());
        }
    }
};

STRUCT(Start);

// Prepares the sort, and touches no cache.
KERNEL(cache_start, 1) {
    for (u64 i = grid_thread(THREADS); i < p.zero_words; i += grid_size(THREADS)) {
        p.zeros[i] = 0;
    }
    for (u64 i = grid_thread(THREADS); i < p.sort_words; i += grid_size(THREADS)) {
        p.sort_zeros[i] = 0;
    }
    for (u64 i = grid_thread(THREADS); i < p.given.count; i += grid_size(THREADS)) {
        p.unsorted.store(i, p.given[i]);
    }
}

// Adds the block's sum of `value` to a counter, and returns that sum.
DEVICE u32 add_block_sum(const Counters& counters, u32 counter, u32 value, u32 (&warp_totals)[THREADS / WARP]) {
    u32 sum = sum_block<THREADS>(value, warp_totals).total;
    if (thread_id() == 0) {
        counters.add(counter, sum);
    }
    return sum;
}

// Pins the hits, and links the misses to their sets.
KERNEL(cache_probe, 1) {
    SHARED u32 warp_totals[THREADS / WARP];
    const Lines& lines = p.lines;
    u32 distinct = 0;
    u32 misses = 0;
    u32 to_fetch = 0;  // also counts the rows of mapped tables, which have no lines
    p.for_block_share([&](u64 i) {
        if (i >= p.pinned.keys.count) {
            return;
        }
        u64 key = p.pinned.keys[i];
        BackingRow backing = p.pinned.keys.is_first(i) ? p.backing.row(key) : BackingRow{};
        u32 slot = NO_SLOT;
        if (backing.bytes) {
            slot = backing.location == Location::Device ? IN_BACKING : MISSED;
        }
        if (backing.location == Location::Cached) {
            u32 uses = p.pinned.keys.run_length(i);
            p.uses[i] = uses;
            u32 line = lines.find(key);
            ++distinct;
            if (lines.lfu) {
                lines.scores[key] += uses;
            }
            if (line != NO_SLOT) {
                slot = line;
                p.evicted[i] = HIT;
                if (!lines.lfu) {
                    lines.scores[line] = p.time();
                }
                if (lines.pins) {
                    ++lines.pins[line];
                }
            } else {
                ++misses;
                p.counters.add(CacheCounter::ByTable + backing.table, 1);
                u32 set = lines.set_of(key);
                u32 length = atomic_add(&p.set_misses[set].length, 1);
                if (length == 0) {
                    p.missed_sets[atomic_add(&p.progress->sets_with_misses, 1)] = set;
                }
                if (length < MAX_SET_MISSES) {
                    p.next_miss[i] = atomic_exchange(&p.set_misses[set].head, (u32)i + 1);
                }
            }
        }
        p.pinned.slots[i] = slot;
        to_fetch += slot == MISSED;
    });
    to_fetch = sum_block<THREADS>(to_fetch, warp_totals).total;
    if (thread_id() == 0) {
        p.block_misses[block_id()] = to_fetch;
    }
    add_block_sum(p.counters, CacheCounter::DistinctRows, distinct, warp_totals);
    misses = add_block_sum(p.counters, CacheCounter::MissedRows, misses, warp_totals);
    if (misses && thread_id() == 0) {
        p.progress->any_miss = 1;
    }
}

// A row's priority is its score and then its uses in this batch, where a row that has its line already has the most.
// The low bits are left for a lane's index, so that a warp's minimum also says which lane has it.
constexpr u32 LANE_BITS = 6;
constexpr u32 USE_BITS = 18;
constexpr u32 RESIDENT_USES = (1 << USE_BITS) - 1;
constexpr i64 MAX_SCORE = (1ll << (64 - USE_BITS - LANE_BITS)) - 2;
constexpr u64 NOT_EVICTABLE = ~0ull << LANE_BITS;

DEVICE u64 priority_of(i64 score, u32 uses) {
    return ((u64)clamp<i64>(score, 0, MAX_SCORE) << USE_BITS | uses) << LANE_BITS;
}

DEVICE u64 warp_min(u64 value) {
#pragma unroll
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        value = min(value, shuffle(value, lane_id() ^ distance));
    }
    return value;
}

// Chooses the victims, and gives their lines to misses.
KERNEL(cache_replace, 1) {
    const Lines& lines = p.lines;
    for (u64 i = grid_thread(THREADS) / WARP; i < p.progress->sets_with_misses; i += grid_size(THREADS) / WARP) {
        u32 set = p.missed_sets[i];
        u32 line = set * lines.ways + lane_id();
        u32 winner = NO_SLOT;  // the position of the key that gets this lane's line
        u64 priority = NOT_EVICTABLE;
        u64 tag = ~0ull;
        if (lane_id() < lines.ways && !(lines.pins && lines.pins[line])) {
            tag = lines.tags[line];
            priority =
                tag < p.backing.total_rows ? priority_of(lines.scores[lines.lfu ? tag : line], RESIDENT_USES) : 0;
        }
        u64 lowest = warp_min(priority | lane_id());
        for (u32 link = p.set_misses[set].head; link; link = p.next_miss[link - 1]) {
            u32 miss = link - 1;
            i64 score = lines.lfu ? lines.scores[p.pinned.keys[miss]] : p.time();
            u64 candidate = priority_of(score, min(p.uses[miss], RESIDENT_USES - 1));
            if (candidate <= lowest) {
                continue;
            }
            if (lane_id() == lowest % (1 << LANE_BITS)) {
                priority = candidate;
                winner = miss;
            }
            lowest = warp_min(priority | lane_id());
        }
        if (winner == NO_SLOT) {
            continue;
        }
        p.pinned.slots[winner] = line;
        p.evicted[winner] = tag < p.backing.total_rows && lines.is_dirty(line) ? (i64)tag : -1;
        lines.tags[line] = p.pinned.keys[winner];
        if (!lines.lfu) {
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

// Gives spill rows to the misses without a line, writes dirty victims back, and lists all misses by a prefix sum.
KERNEL(cache_list, 1) {
    SHARED u32 warp_totals[THREADS / WARP];
    const PinnedRows& pinned = p.pinned;
    u32 uncached = 0;
    u32 uncached_lookups = 0;
    u32 listed = 0;
    for (u32 block = thread_id(); block < block_id(); block += THREADS) {
        listed += p.block_misses[block];
    }
    listed = sum_block<THREADS>(listed, warp_totals).total;
    p.for_block_share([&](u64 i) {
        u32 slot = i < pinned.keys.count ? pinned.slots[i] : NO_SLOT;
        i64 evicted = slot == MISSED ? -1 : HIT;
        if (slot < SPILLED) {
            evicted = p.evicted[i];
        }
        BackingRow backing = evicted != HIT ? p.backing.row(pinned.keys[i]) : BackingRow{};
        BackingRow victim = p.backing.row(evicted);
        if (slot == MISSED) {
            u32 spill_row = atomic_add(&p.progress->spilled, 1);
            slot = spill_row < pinned.spill_rows ? SPILLED + spill_row : IN_BACKING;
            pinned.slots[i] = slot;
            if (backing.location == Location::Cached) {
                ++uncached;
                uncached_lookups += p.uses[i];
            }
        }
        u8* row = backing.bytes ? pinned.row(p.lines, slot, backing.data) : nullptr;
        copy_rows(row, victim.data, victim.location == Location::Cached ? victim.bytes : 0, pinned.spill_row_bytes);

        // A backing row is stale while its write-back is pending.
        u32 found = backing.bytes ? p.pending.keys.find(pinned.keys[i]) : p.pending.keys.count;
        bool forwarded = found < p.pending.keys.count;
        const u8* from = forwarded ? p.pending.row(p.lines, p.pending.slots[found], backing.data) : row;
        copy_rows(from, row, backing.bytes, pinned.spill_row_bytes);

        BlockScan<u32> scanned = sum_block<THREADS>((u32)(backing.bytes != 0), warp_totals);
        if (backing.bytes) {
            pinned.misses[listed + scanned.exclusive] = {backing.data, slot,
                                                         backing.bytes | (forwarded ? FORWARDED : 0)};
        }
        listed += scanned.total;
    });
    if (block_id() == block_count() - 1 && thread_id() == 0) {
        PinnedCounts counts = {};
        counts.misses = listed;
        *pinned.counts = counts;
    }
    add_block_sum(p.counters, CacheCounter::UncachedRows, uncached, warp_totals);
    add_block_sum(p.counters, CacheCounter::UncachedLookups, uncached_lookups, warp_totals);

    // One thread of the last block to finish does the rest.
    if (thread_id()) {
        return;
    }
    threadfence();
    if (atomic_add(&p.progress->finished_blocks, 1) != block_count() - 1) {
        return;
    }
    p.counters.add(CacheCounter::Calls, 1);
    p.counters.add(CacheCounter::Lookups, pinned.keys.count);
    p.counters.add(CacheCounter::CallsWithMisses, p.progress->any_miss);
    if (p.clock) {
        ++*p.clock;
    }
    if (p.lines.epoch) {
        pinned.counts->epoch = ++*p.lines.epoch;
    }
    if (p.spill_demand) {
        u32 spilled = atomic_add(&p.progress->spilled, 0);
        u32 decayed = *p.spill_demand - (*p.spill_demand + 15) / 16;
        *p.spill_demand = max(spilled, decayed);
    }
}
