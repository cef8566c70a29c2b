// Finds the distinct rows of a batch, and ranks them by table and id. The host never learns their number.
//
// A thread takes a lookup or a distinct key in a grid-stride loop, and L2's latency is the limit. Repeats meet in a
// hash set of positions, so no id is reserved and no thread waits for another. A radix sort of keys this long would
// take nine passes over all lookups, so the distinct keys go through a sample sort: sorted samples split them into
// buckets of a few hundred, interpolation splits each bucket into bins, and a key's rank is the start of its bin plus
// the smaller keys in it. The order in which threads arrive changes the lists in between, but never a rank.
#include "arrival.cuh"
#include "keys.cuh"
#include "tbe-common/bounds.cuh"
#include "tbe-common/saved.cuh"

constexpr u32 NO_TABLE = ~0u;
// A smaller bucket saves less than its splitter costs.
constexpr u32 MIN_BUCKET = 32;
// The buckets from which the density of ids is estimated.
constexpr u32 NEIGHBOURS = 4;
// The samples in shared memory at a time.
constexpr u32 SAMPLE_TILE = 1024;

STRUCT(Deduplication);
STRUCT(BatchKeysParams);

// Looks at every offset, and empties the list of distinct keys.
KERNEL(keys_start, 1) {
    if (grid_thread(THREADS) == 0) {
        init_flag_buffer(p.batch);
        *p.target.distinct.header = {};
    }
    check_offsets<THREADS>(p.batch);
}

// The key of each lookup and the offsets in order. It reports what is wrong with the batch, and clears the hash set.
KERNEL(keys_of_batch, 1) {
    SHARED u32 scan_storage[THREADS / WARP];
    BatchParams batch = repair_offsets<THREADS>(p.batch, take_flags(p.batch), scan_storage);
    for (u64 cell = grid_thread(THREADS); cell < p.target.cell_count; cell += grid_size(THREADS)) {
        p.target.cells[cell] = 0;
    }
    bool is_bad = false;
    for (u64 bag = grid_thread(THREADS); bag <= batch.bags; bag += grid_size(THREADS)) {
        i64 given = p.batch.given_offset((u32)bag);
        u32 offset = batch.offset((u32)bag);
        p.offsets[bag] = offset;
        if (given != offset) {
            p.report.record(-1, (u32)bag, given, offset);
            is_bad = true;
        }
    }
    for_each_lookup<THREADS, KEYS_PER_THREAD, false>(batch, [&](const Lookup& lookup) {
        if (!lookup.exists) {
            return;
        }
        if (lookup.out_of_bounds && !p.any_id) {
            p.report.record(lookup.feature, lookup.position, lookup.index, batch.features[lookup.feature].table.rows);
            is_bad = true;
        }
        bool is_row = p.any_id ? lookup.is_in_bag : lookup.row >= 0;
        u32 table = is_row ? p.feature_tables[lookup.feature] : NO_TABLE;
        write_key(p.target.all + lookup.position, {p.any_id ? lookup.index : lookup.row, table, 0});
    });
    if (is_bad && p.fatal) {
        p.target.distinct.header->refused = 1;
    }
}

STRUCT(AppendKeysParams);

// Copies one batch's distinct keys to its share of those of several. A refused batch has none.
KERNEL(keys_append, 1) {
    KeyCount part = *p.part.header;
    if (grid_thread(THREADS) == 0) {
        KeyCount& header = *p.target.distinct.header;
        header = {0, part.refused && (p.is_first || header.refused)};
    }
    for (u64 i = grid_thread(THREADS); i < p.capacity; i += grid_size(THREADS)) {
        Key key = {0, NO_TABLE, 0};
        if (i < part.count && !part.refused) {
            key = p.part.keys[i];
        }
        p.target.all[p.first + i] = key;
    }
}

// The position that stands for all with this key: the first to reach the hash set.
DEVICE u32 representative(const Deduplication& p, const Key& key, u32 position) {
    for (u32 cell = cell_of(hash_of(key.table, key.id), p.cell_count);; cell = cell + 1 < p.cell_count ? cell + 1 : 0) {
        // A cell is written once, so a stale read can only be zero. Reading first spares hot rows the atomic.
        u32 held = p.cells[cell];
        if (held == 0) {
            held = atomic_compare_exchange(p.cells + cell, 0u, position + 1);
        }
        if (held == 0) {
            return position;
        }
        Key other = read_key(p.all + (held - 1));
        if (other.id == key.id && other.table == key.table) {
            return held - 1;
        }
    }
}

// A block takes a tile of positions, so that one atomic finds room for all its new keys.
KERNEL(keys_deduplicate, 6) {
    SHARED u32 scan_storage[THREADS / WARP];
    SHARED u32 tile_start;
    constexpr u32 TILE = THREADS * KEYS_PER_THREAD;
    for (u64 first = (u64)block_id() * TILE; first < p.len; first += (u64)block_count() * TILE) {
        auto position_of = [&](u32 i) { return (u32)first + i * THREADS + thread_id(); };
        Key keys[KEYS_PER_THREAD];
#pragma unroll
        for (u32 i = 0; i < KEYS_PER_THREAD; ++i) {
            keys[i] = position_of(i) < p.len ? read_key(p.all + position_of(i)) : Key{0, NO_TABLE, 0};
        }
        u32 representatives = 0;
#pragma unroll
        for (u32 i = 0; i < KEYS_PER_THREAD; ++i) {
            keys[i].tag = keys[i].table == NO_TABLE ? ~0u : representative(p, keys[i], position_of(i));
            representatives += keys[i].tag == position_of(i);
            if (position_of(i) < p.len) {
                p.tags[position_of(i)] = (i32)keys[i].tag;
            }
        }
        BlockScan<u32> scan = sum_block<THREADS>(representatives, scan_storage);
        if (thread_id() == 0) {
            tile_start = atomic_add(&p.distinct.header->count, scan.total);
        }
        sync_block();
        u32 at = tile_start + scan.exclusive;
#pragma unroll
        for (u32 i = 0; i < KEYS_PER_THREAD; ++i) {
            if (keys[i].tag == position_of(i)) {
                write_key(p.distinct.keys + at++, keys[i]);
            }
        }
    }
}

DEVICE float distance(const Key& low, const Key& high) { return (float)((u64)high.id - (u64)low.id); }

struct Ranking {
    FIELDS(Ranking);

    DEVICE u32 count() const { return distinct.header->count; }
    DEVICE u32 splitter_count() const { return min(max_splitters, count() / MIN_BUCKET); }

    DEVICE u32 start_of(u32 bin) const { return (u32)chunk_starts[bin / THREADS] + starts[bin]; }

    // The ids that a bucket spans on average, from one splitter to another of its table. Else it is more than any does.
    DEVICE float span(u32 first, u32 last) const {
        if (first > last || last >= splitter_count() || splitters[first].table != splitters[last].table) {
            return 0x1p70f;
        }
        return distance(splitters[first], splitters[last]) / (float)(last - first);
    }

    // Any function that never falls as keys rise gives the right ranks. This one spreads ids that are locally even.
    DEVICE u32 bin_in(u32 bucket, const Key& key) const {
        Key low = bucket > 0 ? read_key(splitters + (bucket - 1)) : Key{0, NO_TABLE, 0};
        Key high = bucket < splitter_count() ? read_key(splitters + bucket) : Key{0, NO_TABLE, 0};
        auto steps = [](float distance, float span, u32 per_span, u32 most) {
            return (u32)min(distance * fast_div((float)per_span, span), (float)most);
        };
        if (low.table == key.table && high.table == key.table) {
            return steps(distance(low, key), distance(low, high), BINS, BINS - 1);
        }
        // Where a table ends or starts, its next buckets give the scale. Whole tables in between get the middle bins.
        constexpr u32 SIDE = BINS * 3 / 8;
        if (low.table == key.table) {
            return steps(distance(low, key), span(bucket - 1 - NEIGHBOURS, bucket - 1), BINS / 16, SIDE - 1);
        }
        if (high.table == key.table) {
            return BINS - 1 - steps(distance(key, high), span(bucket, bucket + NEIGHBOURS), BINS / 16, SIDE - 1);
        }
        return SIDE + min(key.table - (low.table + 1), BINS - 2 * SIDE - 1);
    }
};

// A block ranks SAMPLES_PER_BLOCK samples among all, and its threads share the comparisons.
KERNEL(keys_sort_samples, 4) {
    SHARED Key tile[SAMPLE_TILE];
    SHARED u32 ranks[SAMPLES_PER_BLOCK];
    u32 samples = p.splitter_count();
    for (u64 bin = grid_thread(THREADS); bin < (samples + 2) * BINS; bin += grid_size(THREADS)) {
        p.starts[bin] = 0;
    }
    if (grid_thread(THREADS) == 0) {
        *p.finished_blocks = 0;
    }
    // Each sample comes from a stretch of its own, so they are distinct.
    u32 stretch = samples ? p.count() / samples : 0;
    u32 longer = p.count() - samples * stretch;
    auto sample = [&](u32 i) {
        return p.distinct.keys[i * stretch + min(i, longer) + cell_of(hash_of(0, i), stretch)];
    };
    u32 column = thread_id() % SAMPLES_PER_BLOCK;
    for (u32 first = block_id() * SAMPLES_PER_BLOCK; first < samples; first += block_count() * SAMPLES_PER_BLOCK) {
        Key own = sample(min(first + column, samples - 1));
        if (thread_id() < SAMPLES_PER_BLOCK) {
            ranks[column] = 0;
        }
        u32 smaller = 0;
        for (u32 done = 0; done < samples; done += SAMPLE_TILE) {
            u32 size = min(SAMPLE_TILE, samples - done);
            for (u32 i = thread_id(); i < size; i += THREADS) {
                tile[i] = sample(done + i);
            }
            sync_block();
#pragma unroll 4
            for (u32 i = thread_id() / SAMPLES_PER_BLOCK; i < size; i += THREADS / SAMPLES_PER_BLOCK) {
                Key other = tile[i];
                smaller += other.is_before(own);
            }
            sync_block();
        }
        atomic_add(&ranks[column], smaller);
        sync_block();
        if (thread_id() < SAMPLES_PER_BLOCK && first + column < samples) {
            p.splitters[ranks[column]] = own;
        }
    }
}

// A key's bucket is the number of splitters before it.
KERNEL(keys_count_buckets, 8) {
    u32 splitters = p.splitter_count();
    u32 count = p.count();
    for (u64 i = grid_thread(THREADS); i < count; i += grid_size(THREADS)) {
        Key key = read_key(p.distinct.keys + i);
        u32 bucket = last_where(0, splitters,
                                [&](u32 candidate) { return read_key(p.splitters + (candidate - 1)).is_before(key); });
        u32 bin = bucket * BINS + p.bin_in(bucket, key);
        p.places[i] = (u64)bin << 32 | atomic_add(p.starts + bin, 1u);
    }
}

// A block scans a chunk of THREADS bins at a time, and the last to finish scans the chunks' sums.
KERNEL(keys_scan_bins, 4) {
    SHARED u32 scan_storage[THREADS / WARP];
    SHARED u32 is_last;
    u32 len = (p.splitter_count() + 2) * BINS;
    u32 chunks = (len + THREADS - 1) / THREADS;
    for (u32 chunk = block_id(); chunk < chunks; chunk += block_count()) {
        u32 bin = chunk * THREADS + thread_id();
        BlockScan<u32> scan = sum_block<THREADS>(bin < len ? p.starts[bin] : 0, scan_storage);
        if (bin < len) {
            p.starts[bin] = scan.exclusive;
        }
        if (thread_id() == 0) {
            p.chunk_starts[chunk] = scan.total;
        }
    }
    if (!arrives_last(is_last, p.finished_blocks, block_count())) {
        return;
    }
    u32 earlier = 0;
    for (u32 first = 0; first < chunks; first += THREADS) {
        u32 chunk = first + thread_id();
        u32 size = chunk < chunks ? (u32)load_relaxed(p.chunk_starts + chunk) : 0;
        BlockScan<u32> scan = sum_block<THREADS>(size, scan_storage);
        if (chunk < chunks) {
            p.chunk_starts[chunk] = earlier + scan.exclusive;
        }
        earlier += scan.total;
    }
}

KERNEL(keys_fill_bins, 8) {
    u32 count = p.count();
    for (u64 i = grid_thread(THREADS); i < count; i += grid_size(THREADS)) {
        u64 place = p.places[i];
        u32 bin = (u32)(place >> 32);
        u32 at = p.start_of(bin) + (u32)place;
        p.grouped[at] = p.distinct.keys[i];
        p.bins[at] = bin;
    }
}

// Puts the keys in order, with their ranks as tags. Neighbouring threads share their bin, so its keys are
// broadcast from L1.
KERNEL(keys_rank, 4) {
    u32 count = p.count();
    for (u64 i = grid_thread(THREADS); i < count; i += grid_size(THREADS)) {
        Key key = read_key(p.grouped + i);
        u32 bin = p.bins[i];
        u32 start = p.start_of(bin);
        u32 end = p.start_of(bin + 1);
        u32 rank = start;
#pragma unroll 8
        for (u32 at = start; at < end; ++at) {
            rank += read_key(p.grouped + at).is_before(key);
        }
        write_key(p.distinct.keys + rank, {key.id, key.table, rank});
        p.ranks[key.tag] = (i32)rank;
    }
}

STRUCT(Renumbering);

// Replaces each number by what the map has for it, or by -1 if it is beyond the map. It may work in place.
KERNEL(keys_renumber, 8) {
    if (p.header && grid_thread(THREADS) == 0) {
        *p.header = {1, *p.refused};
    }
    u64 stride = grid_size(THREADS);
    for (u64 first = grid_thread(THREADS); first < p.len; first += KEYS_PER_THREAD * stride) {
        u32 numbers[KEYS_PER_THREAD];
#pragma unroll
        for (u32 i = 0; i < KEYS_PER_THREAD; ++i) {
            numbers[i] = first + i * stride < p.len ? p.from[first + i * stride] : ~0u;
        }
#pragma unroll
        for (u32 i = 0; i < KEYS_PER_THREAD; ++i) {
            numbers[i] = numbers[i] < p.map_len ? (u32)p.map[numbers[i]] : ~0u;
        }
#pragma unroll
        for (u32 i = 0; i < KEYS_PER_THREAD; ++i) {
            if (first + i * stride < p.len) {
                p.to[first + i * stride] = (i32)numbers[i];
            }
        }
    }
}
