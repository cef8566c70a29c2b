// Bucketizes ids. The new order is a stable partition of all ids by bucket, whatever their bags, so it needs
// no scan over the new lengths, which are as large as the ids.
//
// In `count_buckets` a block takes a tile of `tiles.cuh`, and counts the ids of each bag by bucket, and those of each
// part: a fixed range of PART ids. After a scan of the parts' counts, a block of `fill_buckets` ranks a part by
// ballots, puts it in order in shared memory, and writes each bucket's ids together. Both read the ids once, and memory
// bandwidth is the bound. Counters live in shared memory if they fit there, and else in global memory.
#include "route.cuh"
#include "segments/tiles.cuh"

constexpr u32 WARPS = THREADS / WARP;
constexpr u32 ITEMS = PART / THREADS;
// The most parts that a tile touches.
constexpr u32 TILE_PARTS = LARGEST_TILE / PART + 1;

STRUCT(Outputs);
STRUCT(BucketizeParams);

// A warp takes ITEMS * WARP consecutive ids. This is where this thread's first one is among the block's.
DEVICE u32 first_position() { return thread_id() / WARP * ITEMS * WARP + lane_id(); }

struct FeatureRecord {
    u64 end;  // of its ids
    FastRoute route;
};

struct PartRecord {
    u64 first_bag;
    FastRoute route;  // no id is below its limit unless the part is of one feature
};

static_assert(sizeof(FeatureRecord) == 8 * RECORD_WORDS && sizeof(PartRecord) == 8 * RECORD_WORDS,
              "as the host has it");

DEVICE u64 first_id_of(const BucketizeParams& p, u32 feature) {
    return p.tiles.first_row(p.features.first_bag(feature));
}

// A route takes long to work out, so that is done once for each feature.
KERNEL(prepare_buckets, 1) {
    for (u64 at = grid_thread(THREADS); at < p.features.buckets * p.parts; at += grid_size(THREADS)) {
        p.counters[at] = 0;
    }
    for (u64 feature = grid_thread(THREADS); feature < p.features.count; feature += grid_size(THREADS)) {
        p.features.check(p.checks, (u32)feature, p.tiles.segments);
        FeatureRecord record = {feature + 1 < p.features.count ? first_id_of(p, (u32)feature + 1) : ~0ull};
        if (!p.expected) {
            record.route = p.features.route((u32)feature).fast_route(p.features.buckets);
        }
        ((FeatureRecord*)p.feature_records)[feature] = record;
    }
    if (grid_thread(THREADS) == 0) {
        *p.has_spills = 0;
    }
}

// The route of the ids from one of this bag to `end`, if they are of one feature.
DEVICE FastRoute common_route(const BucketizeParams& p, u64 bag, u64 end) {
    FeatureRecord record = ((const FeatureRecord*)p.feature_records)[p.features.of_bag(bag)];
    record.route.limit = end <= record.end ? record.route.limit : 0;
    return record.route;
}

// Where the id at `at` goes, whatever its route.
template <class Feature> DEVICE Routed route_any(const BucketizeParams& p, FastRoute fast, u64 at, Feature feature) {
    i64 id = p.ids[at];
    if ((u64)id < fast.limit) {
        return fast.of((u32)id);
    }
    if (p.expected) {
        p.checks.is_index(p.ids, at, id, p.features.buckets);
    }
    return p.features.route(feature()).of(id, p.ids.wide ? (u64)id : (u32)id, p.features.buckets);
}

// Loads the ids at `at` and every WARP positions on, as far as `count` positions go. Returns whether all of the warp's
// are below `limit`, and so fit.
DEVICE bool load_fast_ids(const BucketizeParams& p, u32 (&ids)[ITEMS], u64 at, i32 count, u32 limit) {
    i64 loaded[ITEMS];
    p.ids.load_strided<WARP>(loaded, at, count, 0);
    u32 high_bits = 0;
    u32 largest = 0;
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        ids[i] = (u32)loaded[i];
        high_bits |= (u32)(loaded[i] >> 32);
        largest = max(largest, ids[i]);
    }
    return !warp_ballot(high_bits != 0 || largest >= limit);
}

struct Counts {
    alignas(16) u32 lengths[SHARED_LENGTHS + SHARED_BUCKETS];  // `[bucket][slot]`, with `length_pitch`
    u32 of_parts[TILE_PARTS][SHARED_BUCKETS];
    TileMemory tile;
};

// It is odd, so that the buckets of a bag are in different banks.
DEVICE u32 length_pitch(const SegmentTile& tile) { return tile.slots | 1; }

DEVICE void add_length(const BucketizeParams& p, u64 at, u32 count) {
    if (p.wide_lengths) {
        atomic_add((u64*)p.lengths + at, (u64)count);
    } else {
        atomic_add((u32*)p.lengths + at, count);
    }
}

DEVICE void clear_counts(const BucketizeParams& p, const SegmentTile& tile, Counts& counts) {
#pragma unroll 1
    for (u32 cell = 4 * thread_id(); cell < p.features.buckets * length_pitch(tile); cell += 4 * THREADS) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            counts.lengths[cell + i] = 0;
        }
    }
    for (u32 part = 0; part < TILE_PARTS; ++part) {
        counts.of_parts[part][thread_id()] = 0;
    }
}

// Calls `body(count, its index among the new lengths)` for each bucket and bag of a tile.
template <class Body>
DEVICE void each_length(const BucketizeParams& p, const SegmentTile& tile, const Counts& counts, Body body) {
    // Enough warps take each bucket for all to have work.
    u32 lanes = max(WARP, p.features.buckets == 1 ? THREADS : p.features.buckets <= 3 ? THREADS / 2 : WARP);
    u32 shift = popc(lanes - 1);
#pragma unroll 1
    for (u32 bucket = thread_id() >> shift; bucket < p.features.buckets; bucket += THREADS >> shift) {
        u32 rank = thread_id() & (lanes - 1);
        const u32* lengths = counts.lengths + bucket * length_pitch(tile) + rank;
        u64 first = bucket * p.tiles.segments + tile.first + rank;
#pragma unroll 1
        for (i32 left = (i32)(tile.slots - rank); left > 0;
             left -= 4 * lanes, lengths += 4 * lanes, first += 4 * lanes) {
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                if ((i32)(i * lanes) < left) {
                    body(lengths[i * lanes], first + i * lanes);
                }
            }
        }
    }
}

// A chunk's first tile stores its lengths, and a later launch adds what the chunk spills.
DEVICE void write_counts(const BucketizeParams& p, const SegmentTile& tile, const Counts& counts) {
    for (u32 part = 0; thread_id() < p.features.buckets && part < TILE_PARTS; ++part) {
        if (u32 count = counts.of_parts[part][thread_id()]) {
            atomic_add(p.counters + thread_id() * p.parts + tile.base / PART + part, (u64)count);
        }
    }
    if (tile.is_spill) {
        each_length(p, tile, counts, [&](u32 count, u64 at) {
            if (count > 0) {
                add_length(p, at, count);
            }
        });
    } else if (p.wide_lengths) {
        each_length(p, tile, counts, [&](u32 count, u64 at) { ((u64*)p.lengths)[at] = count; });
    } else {
        each_length(p, tile, counts, [&](u32 count, u64 at) { ((u32*)p.lengths)[at] = count; });
    }
}

// Describes the part with this number among those that the tile touches, if it starts in the tile.
DEVICE void record_part(const BucketizeParams& p, const SegmentTile& tile, u32 number) {
    u32 start = number * PART - (u32)(tile.base % PART);
    if (start < tile.begin || start >= tile.end) {
        return;
    }
    u64 bag = tile.first + tile.slot(start);
    ((PartRecord*)p.part_records)[tile.base / PART + number] = {bag, common_route(p, bag, tile.base + start + PART)};
}

DEVICE void count_in_shared(const SegmentTile& tile, Counts& counts, u32 position, u32 slot, u32 bucket) {
    atomic_add(&counts.of_parts[((u32)(tile.base % PART) + position) / PART][bucket], 1);
    atomic_add(&counts.lengths[bucket * length_pitch(tile) + slot], 1);
}

// Counts the ids at `first` and every WARP positions on, whatever their routes and counters.
DEVICE void count_any(const BucketizeParams& p, const SegmentTile& tile, Counts& counts, FastRoute route, u32 first) {
#pragma unroll 1
    for (u32 position = first; position < min(first + ITEMS * WARP, tile.end); position += WARP) {
        u32 slot = tile.slot(position);
        auto feature = [&] { return p.features.of_bag(tile.first + slot); };
        u32 bucket = route_any(p, route, tile.base + position, feature).bucket;
        if (p.features.buckets <= SHARED_BUCKETS) {
            count_in_shared(tile, counts, position, slot, bucket);
        } else {
            atomic_add(p.counters + bucket * p.parts + (tile.base + position) / PART, 1ull);
            add_length(p, bucket * p.tiles.segments + tile.first + slot, 1);
        }
    }
}

DEVICE void count_tile(const BucketizeParams& p, const SegmentTile& tile, Counts& counts) {
    p.ids.prefetch_range(tile.base, tile.base + tile.end, thread_id());
    p.ids.prefetch_range(tile.base, tile.base + tile.end, thread_id() + THREADS);
    bool has_few_buckets = p.features.buckets <= SHARED_BUCKETS;
    if (has_few_buckets) {
        clear_counts(p, tile, counts);
    }
    if (!tile.is_spill && !tile.is_whole_chunk && thread_id() == 0) {
        *p.has_spills = 1;
    }
    FastRoute route = common_route(p, tile.first, tile.base + tile.end);
    p.tiles.mark<2>(tile, p.checks, [](u64) { return 0; }, [](u32, u64, u64, int) {});

    // The last warp has the fewest ids.
    if (thread_id() >= THREADS - TILE_PARTS) {
        record_part(p, tile, THREADS - 1 - thread_id());
    }
#pragma unroll 1
    for (u32 first = tile.begin + first_position(); first - lane_id() < tile.end; first += PART) {
        u32 ids[ITEMS];
        if (!has_few_buckets || !load_fast_ids(p, ids, tile.base + first, (i32)(tile.end - first), route.limit)) {
            count_any(p, tile, counts, route, first);
            continue;
        }
        u32 slots[ITEMS];
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            slots[i] = first + i * WARP < tile.end ? tile.slot(first + i * WARP) : 0;
        }
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            if (first + i * WARP < tile.end) {
                count_in_shared(tile, counts, first + i * WARP, slots[i], route.of(ids[i]).bucket);
            }
        }
    }
    if (has_few_buckets) {
        sync_block();
        write_counts(p, tile, counts);
    }
}

KERNEL(count_buckets, 4) {
    SHARED Counts counts;
    if (p.tiles.has_only_spills() && !*p.has_spills) {
        return;
    }
    p.tiles.for_each(counts.tile, [&](const SegmentTile& tile) { count_tile(p, tile, counts); });
}

// The `size` ids from `base` on.
struct Part {
    const BucketizeParams& p;
    u64 index;
    u64 base;
    u32 size;

    DEVICE const PartRecord& record() const { return ((const PartRecord*)p.part_records)[index]; }
    DEVICE u64 last_bag() const { return index + 1 < p.parts ? (&record() + 1)->first_bag : p.tiles.segments - 1; }
};

struct Staging {
    u64 ids[PART];
    u32 buckets[PART];
    u64 shifts[SHARED_BUCKETS];         // from a place here to that in the result
    u16 starts[WARPS][SHARED_BUCKETS];  // a warp's count of a bucket, and later the place of those ids
    u16 places[PART];                   // by position
};

// Narrows each mask down to the lanes whose bucket equals this lane's.
template <u32 N> DEVICE void match_buckets(Lanes (&same)[N], const u32 (&buckets)[N], u32 count) {
#pragma unroll 1
    for (u32 bit = 1; bit < count; bit *= 2) {
#pragma unroll
        for (u32 i = 0; i < N; ++i) {
            Lanes votes = warp_ballot(buckets[i] & bit);
            same[i] &= buckets[i] & bit ? votes : ~votes;
        }
    }
}

DEVICE u32 lanes_below(Lanes lanes) { return popc(lanes & (((Lanes)1 << lane_id()) - 1)); }

DEVICE u64 start_of_bag(const BucketizeParams& p, const Part& part, u64 at) {
    const i64* offsets = (const i64*)p.tiles.offsets.data;
    u64 bag = part.record().first_bag;
    for (u64 count = part.last_bag() - bag + 1; count > 1; count -= count / 2) {
        if ((u64)offsets[bag + count / 2] <= at) {
            bag += count / 2;
        }
    }
    return offsets[bag];
}

DEVICE bool has_extras(const Outputs& out) {
    return out.positions || out.permutation || out.mapping || out.weight_bytes;
}

DEVICE void write_extras(const BucketizeParams& p, const Part& part, u32 position, u64 to, u32 bucket) {
    const Outputs& out = p.outputs;
    u64 at = part.base + position;
#pragma unroll 1
    for (u64 byte = 0; byte < out.weight_bytes; byte += p.weight_vector_bytes) {
        store_vec128(out.weights + to * out.weight_bytes + byte, p.weight_vector_bytes,
                     load_vec128(out.input_weights + at * out.weight_bytes + byte, p.weight_vector_bytes));
    }
    if (out.positions) {
        store_key(out.positions, p.ids.wide, to, at - start_of_bag(p, part, at));
    }
    if (out.permutation) {
        store_key(out.permutation, p.ids.wide, at, to);
    }
    if (out.mapping) {
        store_key(out.mapping, p.ids.wide, at, bucket);
    }
}

// Routes this thread's ids, whatever their routes, and stages them at their positions.
DEVICE void stage_routed(const BucketizeParams& p, const Part& part, Staging& staging) {
    u32 first_feature = p.features.of_bag(part.record().first_bag);
    u32 last_feature = p.features.of_bag(part.last_bag());
#pragma unroll 1
    for (u32 position = first_position(), i = 0; i < ITEMS; ++i, position += WARP) {
        u64 at = part.base + position;
        auto feature = [&] {
            return last_where(first_feature, last_feature, [&](u32 f) { return first_id_of(p, f) <= at; });
        };
        // What a part lacks ranks after all its ids.
        Routed routed =
            position < part.size ? route_any(p, part.record().route, at, feature) : Routed{p.features.buckets - 1, 0};
        staging.ids[position] = routed.id;
        staging.buckets[position] = routed.bucket;
    }
}

// One warp turns the warps' counts into places, and the buckets' cursors into shifts.
DEVICE void place_buckets(u32 buckets, Staging& staging) {
    u32 before = 0;
#pragma unroll 1
    for (u32 bucket = lane_id(); bucket - lane_id() < buckets; bucket += WARP) {
        u32 counts[WARPS];
        u32 total = 0;
#pragma unroll
        for (u32 warp = 0; warp < WARPS; ++warp) {
            counts[warp] = bucket < buckets ? staging.starts[warp][bucket] : 0;
            total += counts[warp];
        }
        u32 inclusive = total;
#pragma unroll
        for (u32 distance = 1; distance < WARP; distance *= 2) {
            u32 below = shuffle(inclusive, (lane_id() - distance) % WARP);
            inclusive += lane_id() >= distance ? below : 0;
        }
        u32 start = before + inclusive - total;
        before += shuffle(inclusive, WARP - 1);
        staging.shifts[bucket] -= start;
#pragma unroll
        for (u32 warp = 0; warp < WARPS; ++warp) {
            staging.starts[warp][bucket] = (u16)start;
            start += counts[warp];
        }
    }
}

// Stages this thread's routed ids in their new order.
DEVICE void stage_in_order(const BucketizeParams& p, const u64 (&ids)[ITEMS], const u32 (&buckets)[ITEMS],
                           Staging& staging) {
    u16* starts = staging.starts[thread_id() / WARP];
#pragma unroll 1
    for (u32 bucket = lane_id(); bucket < p.features.buckets; bucket += WARP) {
        starts[bucket] = 0;
    }
    Lanes same[ITEMS];
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        same[i] = ALL_LANES;
    }
    match_buckets(same, buckets, p.features.buckets);
    u32 places[ITEMS];
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        sync_warp(ALL_LANES);
        places[i] = starts[buckets[i]] + lanes_below(same[i]);
        sync_warp(ALL_LANES);
        if (same[i] >> lane_id() == 1) {
            starts[buckets[i]] = (u16)(places[i] + 1);
        }
    }
    sync_block();
    if (thread_id() < WARP) {
        place_buckets(p.features.buckets, staging);
    }
    sync_block();
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        places[i] += starts[buckets[i]];
    }
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        staging.ids[places[i]] = ids[i];
        staging.buckets[places[i]] = buckets[i];
        staging.places[first_position() + i * WARP] = (u16)places[i];
    }
    sync_block();
}

template <class Id> DEVICE void write_ids(const BucketizeParams& p, const Part& part, const Staging& staging) {
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u32 place = i * THREADS + thread_id();
        u64 to = staging.shifts[staging.buckets[place]] + place;
        Id id = (Id)staging.ids[place];
        if (place < part.size && to < p.ids.len) {
            ((Id*)p.outputs.ids)[to] = id;
        }
    }
}

DEVICE void write_staged(const BucketizeParams& p, const Part& part, const Staging& staging) {
    if (p.outputs.ids && p.ids.wide) {
        write_ids<u64>(p, part, staging);
    } else if (p.outputs.ids) {
        write_ids<u32>(p, part, staging);
    }
#pragma unroll 1
    for (u32 position = thread_id(); has_extras(p.outputs) && position < part.size; position += THREADS) {
        u32 place = staging.places[position];
        u32 bucket = staging.buckets[place];
        u64 to = staging.shifts[bucket] + place;
        if (to < p.ids.len) {
            write_extras(p, part, position, to, bucket);
        }
    }
}

// With the cursors in global memory, one warp goes through the part in order.
DEVICE void write_in_turn(const BucketizeParams& p, const Part& part, Staging& staging) {
    sync_block();
#pragma unroll 1
    for (u32 position = thread_id(); thread_id() < WARP && position - lane_id() < part.size; position += WARP) {
        bool is_valid = position < part.size;
        u32 bucket[1] = {staging.buckets[position]};
        Lanes same[1] = {warp_ballot(is_valid)};
        match_buckets(same, bucket, p.features.buckets);
        u64* cursor = p.counters + bucket[0] * p.parts + part.index;
        u64 to = *cursor + lanes_below(same[0]);
        sync_warp(ALL_LANES);
        if (is_valid && lanes_below(same[0]) == 0) {
            *cursor = to + popc(same[0]);
        }
        sync_warp(ALL_LANES);
        if (!is_valid || to >= p.ids.len) {
            continue;
        }
        if (p.outputs.ids) {
            store_key(p.outputs.ids, p.ids.wide, to, staging.ids[position]);
        }
        write_extras(p, part, position, to, bucket[0]);
    }
}

DEVICE void fill_part(const BucketizeParams& p, u64 index, Staging& staging) {
    Part part = {p, index, index * PART, (u32)min<u64>(p.ids.len - index * PART, PART)};
    bool has_few_buckets = p.features.buckets <= SHARED_BUCKETS;
    u64 cursor = has_few_buckets && thread_id() < p.features.buckets ? p.counters[thread_id() * p.parts + index] : 0;
    if (thread_id() * 64 < part.size * p.outputs.weight_bytes) {
        prefetch(p.outputs.input_weights + part.base * p.outputs.weight_bytes + thread_id() * 64);
    }
    FastRoute route = part.record().route;
    u32 given[ITEMS];
    bool is_fast = has_few_buckets && part.size == PART &&
                   load_fast_ids(p, given, part.base + first_position(), PART, route.limit);
    staging.shifts[thread_id()] = cursor;
    u64 ids[ITEMS];
    u32 buckets[ITEMS];
    if (is_fast) {
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            Routed routed = route.of(given[i]);
            ids[i] = routed.id;
            buckets[i] = routed.bucket;
        }
    } else {
        stage_routed(p, part, staging);
        if (!has_few_buckets) {
            write_in_turn(p, part, staging);
            return;
        }
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            ids[i] = staging.ids[first_position() + i * WARP];
            buckets[i] = staging.buckets[first_position() + i * WARP];
        }
    }
    stage_in_order(p, ids, buckets, staging);
    write_staged(p, part, staging);
}

KERNEL(fill_buckets, 4) {
    SHARED Staging staging;
    for (u64 at = grid_thread(THREADS); at < p.expected.len; at += grid_size(THREADS)) {
        p.checks.equals(p.expected, at, load_index(p.lengths, p.wide_lengths, at));
    }
    for (u64 index = block_id(); index < p.parts; index += block_count()) {
        fill_part(p, index, staging);
        sync_block();
    }
}
