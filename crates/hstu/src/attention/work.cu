// Checks a batch and lists its tiles, so that no attention kernel meets bad data and the host never waits.
//
// Block 0 lists the tiles of queries, and in a backward pass block 1 those of keys. Sequences with the most keys come
// first, by a counting sort, and a sequence's tiles stay together, so that they share its keys in L2. The other blocks
// zero the results' rows that no sequence uses. Latency is the limit.
#include "pdl.cuh"
#include "rows.cuh"
#include "scan.cuh"
#include "segments/checks.cuh"
#include "work.cuh"

// Eight for each power of two.
constexpr u32 BUCKETS = 256;

STRUCT(Side);
STRUCT(WorkParams);

// Reads the lists as `sequences.rs` does, and remembers whether any value was bad.
struct Reader {
    const WorkParams& p;
    // The code that reports would slow every call, by its cache misses, so only a second reading does.
    bool reports;
    bool is_bad;

    DEVICE i32 within(const Ints& list, u32 at, i64 found, i64 low, i64 high) {
        i64 safe = reports ? p.checks.within(list, at, found, low, high) : clamp(found, low, high);
        is_bad |= safe != found;
        return (i32)safe;
    }

    DEVICE i32 element(const Ints& list, u32 at, i64 low, i64 high) { return within(list, at, list[at], low, high); }

    DEVICE void equals(const Ints& list, u32 at, i64 expected) {
        if (reports) {
            p.checks.equals(list, at, expected);
        }
        is_bad |= list[at] != expected;
    }

    // `first` and `second` are the offsets, which are loaded early so that no check delays a load.
    DEVICE Interval tokens(const Side& side, u32 at, i64 first, i64 second) {
        i32 begin = within(side.offsets, at, first, 0, side.tokens);
        i32 limit = side.used ? side.tokens : min(side.tokens, begin + p.longest);
        i32 end = within(side.offsets, at + 1, second, begin, limit);
        return {begin, side.used ? begin + element(side.used, at, 0, min(p.longest, end - begin)) : end};
    }

    DEVICE u32 first_page(u32 at, i32 history) {
        i32 begin = element(p.page_offsets, at, 0, p.page_ids.len);
        element(p.page_offsets, at + 1, begin, p.page_ids.len);
        i32 pages = (history + p.page_size - 1) / p.page_size;
        equals(p.page_offsets, at + 1, (i64)begin + pages);
        if (pages > 0) {
            equals(p.last_page_lengths, at, history - (pages - 1) * p.page_size);
        }
        return begin;
    }

    DEVICE Sequence sequence(u32 at) {
        const Side& query_side = p.sides[0];
        const Side& key_side = p.sides[1];
        i64 offsets[4] = {key_side.offsets[at], key_side.offsets[at + 1], query_side.offsets[at],
                          query_side.offsets[at + 1]};
        Interval keys = tokens(key_side, at, offsets[0], offsets[1]);
        Interval queries = tokens(query_side, at, offsets[2], offsets[3]);
        Sequence found;
        found.query_start = queries.begin;
        found.queries = queries.end - queries.begin;
        found.keys = keys.end - keys.begin;
        found.key_start = p.page_size ? queries.end - found.keys : keys.begin;
        i32 most_targets = p.page_size ? min(found.keys, found.queries) : found.keys;
        found.history = found.keys - (p.targets ? element(p.targets, at, 0, most_targets) : 0);
        found.contexts = p.contexts && found.keys > 0 ? element(p.contexts, at, 0, found.history)
                                                      : min(p.context_count, found.history);
        found.first_page = p.page_size ? first_page(at, found.history) : 0;
        found.index = at;
        return found;
    }

    // The whole block calls this.
    DEVICE void check_page_ids() {
        i64 begin = clamp<i64>(p.page_offsets[0], 0, p.page_ids.len);
        i64 end = clamp<i64>(p.page_offsets[p.sequences], 0, p.page_ids.len);
        for (i64 at = begin + thread_id(); at < end; at += WORK_THREADS) {
            i64 id = p.page_ids[at];
            is_bad |= reports ? !p.checks.is_index(p.page_ids, at, id, p.pages) : (u64)id >= p.pages;
        }
    }
};

DEVICE void report_bad_lists(const WorkParams& p) {
    Reader reader = {p, true, false};
    for (u32 at = thread_id(); at < p.sequences; at += WORK_THREADS) {
        reader.sequence(at);
    }
    if (p.page_size) {
        reader.check_page_ids();
    }
}

DEVICE u32 bucket_of(const Sequence& sequence) {
    return BUCKETS - 1 - ((as_bits((float)(sequence.keys + 1)) - as_bits(1.0f)) >> 20);
}

DEVICE void zero_results(const WorkParams& p, const Side& side, u32 begin, u32 end, u32 thread, u32 threads) {
#pragma unroll 1
    for (u32 i = 0; i < 2; ++i) {
        if (side.results[i].data) {
            side.results[i].zero(side.result_types[i], p.heads, begin, end, thread, threads);
        }
    }
}

// This block is number `block` of the `blocks` that call it.
DEVICE void zero_unused_rows(const WorkParams& p, const Side& side, u32 block, u32 blocks) {
    auto offset = [&](u32 at) { return (u32)clamp<i64>(side.offsets[at], 0, side.tokens); };
    u32 thread = block * WORK_THREADS + thread_id();
    u32 first = offset(0);
    u32 last = offset(p.sequences);
    zero_results(p, side, 0, first, thread, blocks * WORK_THREADS);
    zero_results(p, side, last, side.tokens, thread, blocks * WORK_THREADS);
    if (!side.used) {
        return;
    }
    for (u32 at = block; at < p.sequences; at += blocks) {
        u32 used_end = offset(at) + (u32)clamp<i64>(side.used[at], 0, side.tokens);
        zero_results(p, side, used_end, offset(at + 1), thread_id(), WORK_THREADS);
    }
}

KERNEL(list_work, 1) {
    SHARED u32 bucket_starts[BUCKETS];
    SHARED u32 warp_totals[WORK_THREADS / WARP];
    SHARED u32 is_bad;
    grid_dependency_wait();
    launch_dependents();
    if (block_id() >= p.lists) {
        for (u32 side = 0; side < p.lists; ++side) {
            zero_unused_rows(p, p.sides[side], block_id() - p.lists, block_count() - p.lists);
        }
        return;
    }
    bool of_keys = block_id() == 1;
    const Side& side = p.sides[block_id()];
    const WorkList& list = side.list;
    auto tiles_of = [&](const Sequence& sequence) {
        return ((u32)(of_keys ? sequence.keys : sequence.queries) + list.tile_rows - 1) / list.tile_rows;
    };
    p.sides[0].offsets.prefetch_range(0, p.sequences, thread_id());
    if (thread_id() < BUCKETS) {
        bucket_starts[thread_id()] = 0;
    }
    if (thread_id() < WORK_COUNTERS) {
        list.counters[thread_id()] = 0;
    }
    if (thread_id() == 0) {
        is_bad = 0;
    }
    sync_block();

    Reader reader = {p, false, false};
    Sequence last_read = {};
    for (u32 at = thread_id(); at < p.sequences; at += WORK_THREADS) {
        last_read = reader.sequence(at);
        list.sequences[at] = last_read;
        atomic_add(&bucket_starts[bucket_of(last_read)], tiles_of(last_read));
    }
    if (p.page_size) {
        reader.check_page_ids();
    }
    if (reader.is_bad) {
        atomic_or(&is_bad, 1);
    }
    sync_block();

    BlockScan<u32> tiles = sum_block<WORK_THREADS>(thread_id() < BUCKETS ? bucket_starts[thread_id()] : 0, warp_totals);
    if (thread_id() == 0) {
        *list.count = is_bad ? 0 : tiles.total;
    }
    if (is_bad) {
        report_bad_lists(p);
        return zero_results(p, side, 0, side.results[0].tokens, thread_id(), WORK_THREADS);
    }
    if (thread_id() < BUCKETS) {
        bucket_starts[thread_id()] = tiles.exclusive;
    }
    sync_block();

    // The order within a bucket differs between runs, but no result depends on it.
    for (u32 at = thread_id(); at < p.sequences; at += WORK_THREADS) {
        Sequence sequence = at == last_read.index ? last_read : list.sequences[at];
        u32 count = tiles_of(sequence);
        u32 start = atomic_add(&bucket_starts[bucket_of(sequence)], count);
        // Under a causal mask the last queries and the first keys have the most work.
        for (u32 i = 0; i < count; ++i) {
            list.tiles[start + i] = {at, (i32)((of_keys ? i : count - 1 - i) * list.tile_rows)};
        }
    }
}
