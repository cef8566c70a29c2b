// Bucketizes ids. The new order is a stable partition of all ids by bucket, whatever their bags, so it needs
// no scan over the new lengths, which are as large as the ids.
//
// A block takes a tile of `tiles.cuh`, and each warp a contiguous part of it. The first kernel counts each part's ids
// by bucket, and each bag's. After a scan of the parts' counts, the second ranks 32 ids at a time by ballots and writes
// them. Both read the ids once. Counters live in shared memory if they fit there, and else in global memory.
// Beside memory bandwidth, which is the bound, each id costs a route and a ballot per bit of its bucket.
#include "route.cuh"
#include "segments/tiles.cuh"

constexpr u32 WARPS = THREADS / WARP;
constexpr u32 ITEMS = 6;
// The new lengths that have counters in shared memory, two to a word.
constexpr u32 SHARED_LENGTHS = 8192;

STRUCT(Outputs);
STRUCT(BucketizeParams);

struct Memory {
    TileMemory tile;
    u32 features[TILE_SEGMENTS];
};

DEVICE SegmentTile open(const BucketizeParams& p, u64 index, Memory& memory) {
    auto locate = [&](u32 slot, u64 bag, u64, u64) { memory.features[slot] = p.features.of_bag(bag); };
    auto prefetch_next = [&](u64, u64, u64 begin, u64 end) {
        p.ids.prefetch_range(begin, end, thread_id());
        p.ids.prefetch_range(begin, end, thread_id() + THREADS);
    };
    return p.tiles.open(index, p.checks, memory.tile, locate, prefetch_next);
}

// Replaces the ids at `first` and every WARP positions on by their new values, whatever their routes. The loop is not
// unrolled, since routes take much code: the arrays rotate instead.
DEVICE void route_any(const BucketizeParams& p, const SegmentTile& tile, const Memory& memory, u32 first, u32 end,
                      u64 (&ids)[ITEMS], u32 (&buckets)[ITEMS]) {
#pragma unroll 1
    for (u32 position = first; position < first + ITEMS * WARP; position += WARP) {
        Routed routed = {};
        if (position >= tile.begin && position < end) {
            if (p.expected) {
                p.checks.is_index(p.ids, tile.base + position, (i64)ids[0], p.features.buckets);
            }
            routed = p.features.route(memory.features[tile.slot(position)])
                         .of((i64)ids[0], p.ids.wide ? ids[0] : (u32)ids[0], p.features.buckets);
        }
#pragma unroll
        for (u32 i = 1; i < ITEMS; ++i) {
            ids[i - 1] = ids[i];
            buckets[i - 1] = buckets[i];
        }
        ids[ITEMS - 1] = routed.id;
        buckets[ITEMS - 1] = routed.bucket;
    }
}

// Calls `body(whether there is an id, its position in the tile, where it goes)` with the whole warp, in order.
template <class Body>
DEVICE void each_id(const BucketizeParams& p, const SegmentTile& tile, const Memory& memory, Body body) {
    u32 part = (tile.end + THREADS - 1) / THREADS * WARP;
    u32 begin = thread_id() / WARP * part;
    u32 end = min(begin + part, tile.end);
    bool one_feature = memory.features[0] == memory.features[tile.slots - 1];
    FastRoute fast_route =
        one_feature && !p.expected ? p.features.route(memory.features[0]).fast_route(p.features.buckets) : FastRoute{};
    for (u32 first = begin + lane_id(); first - lane_id() < end; first += ITEMS * WARP) {
        u64 ids[ITEMS];
        u32 buckets[ITEMS] = {};
        bool beyond = false;
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            ids[i] = first + i * WARP >= tile.begin && first + i * WARP < end ? p.ids[tile.base + first + i * WARP] : 0;
        }
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            beyond |= ids[i] >= fast_route.limit;
        }
        if (warp_ballot(beyond)) {
            route_any(p, tile, memory, first, end, ids, buckets);
        } else {
#pragma unroll
            for (u32 i = 0; i < ITEMS; ++i) {
                Routed routed = fast_route.of((u32)ids[i]);
                ids[i] = routed.id;
                buckets[i] = routed.bucket;
            }
        }
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            body(first + i * WARP >= tile.begin && first + i * WARP < end, first + i * WARP,
                 Routed{buckets[i], ids[i]});
        }
    }
}

DEVICE void add_length(const BucketizeParams& p, u32 bucket, u64 bag, u32 count) {
    if (p.wide_lengths) {
        atomic_add((u64*)p.lengths + bucket * p.tiles.segments + bag, (u64)count);
    } else {
        atomic_add((u32*)p.lengths + bucket * p.tiles.segments + bag, count);
    }
}

KERNEL(count_buckets, BLOCKS_PER_SM) {
    SHARED Memory memory;
    SHARED u32 counts[WARPS][SHARED_BUCKETS];
    SHARED u32 lengths[SHARED_LENGTHS / 2];

    u32 buckets = p.features.buckets;
    u32 warp = thread_id() / WARP;
    u64 parts = p.tiles.count * WARPS;
    for (u64 feature = grid_thread(THREADS); feature < p.features.count; feature += grid_size(THREADS)) {
        p.features.check(p.checks, (u32)feature, p.tiles.segments);
    }
    for (u64 index = p.tiles.first_tile(); index < p.tiles.end_tile(); ++index) {
        SegmentTile tile = open(p, index, memory);
        bool few_buckets = buckets <= SHARED_BUCKETS;
        bool few_lengths = (u64)buckets * tile.slots <= SHARED_LENGTHS;
        for (u32 bucket = lane_id(); few_buckets && bucket < buckets; bucket += WARP) {
            counts[warp][bucket] = 0;
        }
        for (u32 word = thread_id(); few_lengths && 2 * word < buckets * tile.slots; word += THREADS) {
            lengths[word] = 0;
        }
        sync_block();
        u64* counters = p.counters + index * WARPS + warp;
        each_id(p, tile, memory, [&](bool valid, u32 position, Routed routed) {
            if (!valid) {
                return;
            }
            u32 slot = tile.slot(position);
            u32 cell = routed.bucket * tile.slots + slot;
            if (few_buckets) {
                atomic_add(&counts[warp][routed.bucket], 1);
            } else {
                atomic_add(counters + routed.bucket * parts, 1ull);
            }
            if (few_lengths) {
                atomic_add(&lengths[cell / 2], 1u << cell % 2 * 16);
            } else {
                add_length(p, routed.bucket, tile.first + slot, 1);
            }
        });
        sync_block();
        for (u32 bucket = lane_id(); few_buckets && bucket < buckets; bucket += WARP) {
            counters[bucket * parts] = counts[warp][bucket];
        }
        for (u32 bucket = warp; few_lengths && bucket < buckets; bucket += WARPS) {
            for (u32 slot = lane_id(); slot < tile.slots; slot += WARP) {
                u32 cell = bucket * tile.slots + slot;
                // Only the outer bags are shared with other tiles.
                u32 count = lengths[cell / 2] >> cell % 2 * 16 & 0xFFFF;
                if (slot == 0 || slot + 1 == tile.slots) {
                    add_length(p, bucket, tile.first + slot, count);
                } else {
                    store_key(p.lengths, p.wide_lengths, bucket * p.tiles.segments + tile.first + slot, count);
                }
            }
        }
        sync_block();
    }
}

// The lanes with an id whose bucket equals this lane's.
DEVICE Lanes match_bucket(bool valid, u32 bucket, u32 buckets) {
    Lanes same = warp_ballot(valid);
#pragma unroll 1
    for (u32 bit = 1; bit < buckets; bit *= 2) {
        Lanes votes = warp_ballot(bucket & bit);
        same &= bucket & bit ? votes : ~votes;
    }
    return same;
}

DEVICE void write_extras(const BucketizeParams& p, const SegmentTile& tile, u32 position, u64 to, u32 bucket) {
    const Outputs& out = p.outputs;
    u64 at = tile.base + position;
    if (out.positions) {
        store_key(out.positions, p.ids.wide, to, at - p.tiles.first_row(tile.first + tile.slot(position)));
    }
    if (out.permutation) {
        store_key(out.permutation, p.ids.wide, at, to);
    }
    if (out.mapping) {
        store_key(out.mapping, p.ids.wide, at, bucket);
    }
#pragma unroll 1
    for (u64 byte = 0; byte < out.weight_bytes; byte += p.weight_vector_bytes) {
        store_vec128(out.weights + to * out.weight_bytes + byte, p.weight_vector_bytes,
                     load_vec128(out.input_weights + at * out.weight_bytes + byte, p.weight_vector_bytes));
    }
}

KERNEL(fill_buckets, BLOCKS_PER_SM) {
    SHARED Memory memory;
    SHARED u64 cursors[WARPS][SHARED_BUCKETS];

    u32 buckets = p.features.buckets;
    u32 warp = thread_id() / WARP;
    u64 parts = p.tiles.count * WARPS;
    bool few_buckets = buckets <= SHARED_BUCKETS;
    bool extras = p.outputs.positions || p.outputs.permutation || p.outputs.mapping || p.outputs.weight_bytes;
    for (u64 at = grid_thread(THREADS); at < p.expected.len; at += grid_size(THREADS)) {
        p.checks.equals(p.expected, at, load_index(p.lengths, p.wide_lengths, at));
    }
    for (u64 index = p.tiles.first_tile(); index < p.tiles.end_tile(); ++index) {
        u64* counters = p.counters + index * WARPS + warp;
        for (u32 bucket = lane_id(); few_buckets && bucket < buckets; bucket += WARP) {
            cursors[warp][bucket] = counters[bucket * parts];
        }
        SegmentTile tile = open(p, index, memory);
        each_id(p, tile, memory, [&](bool valid, u32 position, Routed routed) {
            Lanes same = match_bucket(valid, routed.bucket, buckets);
            u32 below = popc(same & (((Lanes)1 << lane_id()) - 1));
            u64 to = (few_buckets ? cursors[warp][routed.bucket] : counters[routed.bucket * parts]) + below;
            sync_warp(ALL_LANES);
            if (valid && below == 0) {
                if (few_buckets) {
                    cursors[warp][routed.bucket] = to + popc(same);
                } else {
                    counters[routed.bucket * parts] = to + popc(same);
                }
            }
            sync_warp(ALL_LANES);
            if (!valid || to >= p.ids.len) {
                return;
            }
            if (p.outputs.ids) {
                store_key(p.outputs.ids, p.ids.wide, to, routed.id);
            }
            if (extras) {
                write_extras(p, tile, position, to, routed.bucket);
            }
        });
        sync_block();
    }
}
