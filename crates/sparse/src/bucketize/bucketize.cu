// Bucketizes ids. The new order is a stable partition of all ids by bucket, whatever their bags, so it needs
// no scan over the new lengths, which are as large as the ids.
//
// A block takes a part: a fixed range of PART ids. `rank_buckets` counts a part's ids by bucket, and keeps its ballots.
// After a scan of the counts, those give the ids of a bucket before any position, and so a thread of `write_lengths`
// gets a bag's new lengths from its two ends. Where the ballots would take too much memory, `count_buckets` adds up the
// lengths instead. `fill_buckets` puts a part in order in shared memory, and writes each bucket's ids together.
// The ids are read twice, and memory bandwidth is the bound.
#include "lanes.cuh"
#include "pdl.cuh"
#include "route.cuh"
#include "scan.cuh"

constexpr u32 WARPS = THREADS / WARP;
constexpr u32 ITEMS = PART / THREADS;
// A word of a ballot has a group of 32 ids.
constexpr u32 GROUPS = PART / 32;
constexpr u32 OCTET_BITS = 3;
static_assert(OCTET == 1 << OCTET_BITS, "an octet of buckets differs in the low bits");

STRUCT(Outputs);
STRUCT(BucketizeParams);

// A warp takes ITEMS * WARP consecutive ids. This is where this thread's first one is among the block's.
DEVICE u32 first_position() { return thread_id() / WARP * ITEMS * WARP + lane_id(); }

struct PartRecord {
    u64 first_bag;
    u32 split;            // the position of the first id that is not of the first feature
    FastRoute routes[2];  // before it and from there on. No id is below the limit of one that does not apply
};

// Of a group's ids: the low bits of their buckets, and which of them go to one of an octet of buckets.
struct alignas(16) Ballots {
    u32 low_bits[OCTET_BITS];
    u32 in_octet;

    DEVICE u32 count(u32 member) const {
        u32 ids = in_octet;
#pragma unroll
        for (u32 bit = 0; bit < OCTET_BITS; ++bit) {
            ids &= member >> bit & 1 ? low_bits[bit] : ~low_bits[bit];
        }
        return popc(ids);
    }
};

// A count for each bucket of an octet, two in a word.
struct alignas(16) OctetCounts {
    u32 pairs[OCTET / 2];

    DEVICE u32 operator[](u32 member) const { return (u16)(pairs[member / 2] >> member % 2 * 16); }
};

// Of one part and octet.
struct Ranks {
    Ballots ballots[GROUPS];
    OctetCounts before[GROUPS];  // the ids of the part's earlier groups
};

static_assert(sizeof(PartRecord) == 8 * RECORD_WORDS && sizeof(Ranks) == 8 * RANK_WORDS, "as the host has it");

DEVICE u64 first_id_of_bag(const BucketizeParams& p, u64 bag) { return min(p.offsets[min(bag, p.bags)], p.ids.len); }

DEVICE u64 first_id_of(const BucketizeParams& p, u32 feature) {
    return feature < p.features.count ? first_id_of_bag(p, p.features.first_bag(feature)) : p.ids.len;
}

// The bag of the id at `at`. The whole warp calls this.
DEVICE u64 find_bag(const BucketizeParams& p, u64 at) {
    u64 bag = 0;
    for (u64 span = p.bags; span > 1;) {
        u64 step = (span + WARP - 1) / WARP;
        u64 ahead = (lane_id() + 1) * step;
        u64 passed = popc(warp_ballot(ahead < span && p.offsets[bag + ahead] <= at)) * step;
        bag += passed;
        span = min(step, span - passed);
    }
    return bag;
}

// A route takes long to work out, so a warp does that once for each part.
KERNEL(prepare_buckets, 1) {
    grid_dependency_wait();
    for (u64 at = grid_thread(THREADS); !p.ranks && at < p.features.buckets * p.parts; at += grid_size(THREADS)) {
        p.counters[at] = 0;
    }
    for (u64 feature = grid_thread(THREADS); feature < p.features.count; feature += grid_size(THREADS)) {
        p.features.check(p.checks, (u32)feature, p.bags);
    }
    if (grid_thread(THREADS) == 0 && p.offsets[p.bags] != p.ids.len) {
        p.checks.report(Violation::Total, p.size_name, 0, (i64)p.ids.len, (i64)p.offsets[p.bags]);
    }
    for (u64 part = grid_thread(THREADS) / WARP; part < p.parts; part += grid_size(THREADS) / WARP) {
        u64 base = part * PART;
        u64 bag = find_bag(p, base);
        if (lane_id() >= 2) {
            continue;
        }
        PartRecord& record = ((PartRecord*)p.part_records)[part];
        u32 feature = min(p.features.of_bag(bag) + lane_id(), p.features.count - 1);
        u64 end = first_id_of(p, feature + 1);
        FastRoute route = p.features.route(feature).fast_route(p.features.buckets);
        bool applies = !p.expected && (lane_id() == 0 || end >= min(base + PART, p.ids.len));
        route.limit = applies ? route.limit : 0;
        record.routes[lane_id()] = route;
        if (lane_id() == 0) {
            record.first_bag = bag;
            record.split = (u32)(clamp(end, base, base + PART) - base);
        }
    }
}

// The `size` ids from `base` on.
struct Part {
    const BucketizeParams& p;
    u64 index;
    u64 base;
    u32 size;

    DEVICE static Part at(const BucketizeParams& p, u64 index) {
        return {p, index, index * PART, (u32)min<u64>(p.ids.len - index * PART, PART)};
    }

    DEVICE const PartRecord& record() const { return ((const PartRecord*)p.part_records)[index]; }
    DEVICE u64 last_bag() const {
        return index + 1 < p.parts ? max((&record() + 1)->first_bag, record().first_bag) : p.bags - 1;
    }

    DEVICE u64 bag_of(u32 position) const {
        u64 bag = record().first_bag;
        for (u64 count = last_bag() - bag + 1; count > 1; count -= count / 2) {
            if (p.offsets[bag + count / 2] <= base + position) {
                bag += count / 2;
            }
        }
        return bag;
    }
};

// Routes this thread's ids, whatever their routes, into shared lists by position. `ids` may be null.
DEVICE void route_any(const BucketizeParams& p, const Part& part, u32* buckets, u64* ids) {
    u32 first_feature = p.features.of_bag(part.record().first_bag);
    u32 last_feature = p.features.of_bag(part.last_bag());
#pragma unroll 1
    for (u32 position = first_position(), i = 0; i < ITEMS && position < part.size; ++i, position += WARP) {
        u64 at = part.base + position;
        i64 id = p.ids[at];
        if (p.expected) {
            p.checks.is_index(p.ids, at, id, p.features.buckets);
        }
        u32 feature = last_where(first_feature, last_feature, [&](u32 f) { return first_id_of(p, f) <= at; });
        Routed own = p.features.route(feature).of(id, p.ids.wide ? (u64)id : (u32)id, p.features.buckets);
        buckets[position] = own.bucket;
        if (ids) {
            ids[position] = own.id;
        }
    }
}

// Routes the ids at `first_position()` and every WARP positions on. What a part lacks goes to the last bucket, where
// it ranks after all ids. The shared lists are for `route_any`, which would otherwise crowd out the registers.
DEVICE void route_part(const BucketizeParams& p, const Part& part, Routed (&routed)[ITEMS], u32* shared_buckets,
                       u64* shared_ids = nullptr) {
    u32 first = first_position();
    i64 ids[ITEMS];
    p.ids.load_strided<WARP>(ids, part.base + first, (i32)(part.size - first), 0);
    u32 split = part.record().split;
    FastRoute route = part.record().routes[0];
    bool is_slow = false;
    if (split >= part.size) {
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            is_slow |= (u64)ids[i] >= route.limit;
            routed[i] = route.of((u32)ids[i]);
        }
    } else {
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            route = part.record().routes[first + i * WARP >= split];
            is_slow |= (u64)ids[i] >= route.limit;
            routed[i] = route.of((u32)ids[i]);
        }
    }
    if (is_slow) {
        route_any(p, part, shared_buckets, shared_ids);
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            routed[i] = {shared_buckets[first + i * WARP], shared_ids ? shared_ids[first + i * WARP] : 0};
        }
    }
    if (part.size < PART) {
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            routed[i].bucket = first + i * WARP < part.size ? routed[i].bucket : p.features.buckets - 1;
        }
    }
}

DEVICE Ranks& ranks_of(const BucketizeParams& p, u64 part, u32 octet) {
    return ((Ranks*)p.ranks)[part * p.octets + octet];
}

// A warp counts an octet's ids from `bits`, which is `[bit of the bucket][group]`. A lane takes a group.
DEVICE void rank_octet(const BucketizeParams& p, u64 part, u32 octet, const u32 (&bits)[32][GROUPS]) {
    Ranks& ranks = ranks_of(p, part, octet);
    OctetCounts totals = {};
#pragma unroll
    for (u32 first = 0; first < GROUPS; first += WARP) {
        u32 group = first + lane_id();
        Ballots ballots = {{bits[0][group], bits[1][group], bits[2][group]}, ~0u};
#pragma unroll 1
        for (u32 bit = OCTET_BITS; bit < p.bucket_bits; ++bit) {
            ballots.in_octet &= octet * OCTET >> bit & 1 ? bits[bit][group] : ~bits[bit][group];
        }
        OctetCounts before;
#pragma unroll
        for (u32 pair = 0; pair < OCTET / 2; ++pair) {
            u32 own = ballots.count(2 * pair) | ballots.count(2 * pair + 1) << 16;
            u32 inclusive = sum_lanes_up_to_own(own);
            before.pairs[pair] = totals.pairs[pair] + inclusive - own;
            totals.pairs[pair] += shuffle(inclusive, WARP - 1);
        }
        ranks.ballots[group] = ballots;
        ranks.before[group] = before;
    }
    u32 total = 0;
#pragma unroll
    for (u32 member = 0; member < OCTET; ++member) {
        total = member == lane_id() ? totals[member] : total;
    }
    u32 bucket = octet * OCTET + lane_id();
    if (lane_id() < OCTET && bucket < p.features.buckets) {
        p.counters[bucket * p.parts + part] = total;
    }
}

KERNEL(rank_buckets, 6) {
    SHARED u32 bits[32][GROUPS];
    SHARED u32 buckets[PART];
    grid_dependency_wait();
    Part part = Part::at(p, block_id());
    Routed routed[ITEMS];
    route_part(p, part, routed, buckets);
#pragma unroll 1
    for (u32 bit = 0; bit < p.bucket_bits; ++bit) {
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            Lanes votes = warp_ballot(routed[i].bucket & 1 << bit);
            if (lane_id() % 32 == 0) {
                bits[bit][first_position() / 32 + i * WARP / 32] = (u32)(votes >> (lane_id() & ~31));
            }
        }
    }
    sync_block();
    for (u32 octet = thread_id() / WARP; octet < p.octets; octet += WARPS) {
        rank_octet(p, part.index, octet, bits);
    }
}

// The ids of an octet's buckets that lie in one part, before some position.
struct Prefix {
    u64 part;
    Ballots ballots;
    OctetCounts before;

    DEVICE static Prefix up_to(const BucketizeParams& p, u32 octet, u64 end) {
        u64 last = max(end, 1ull) - 1;
        const Ranks& ranks = ranks_of(p, last / PART, octet);
        u32 group = (u32)last % PART / 32;
        Prefix prefix = {last / PART, ranks.ballots[group], ranks.before[group]};
        prefix.ballots.in_octet &= end == 0 ? 0 : ~0u >> (31 - (u32)last % 32);
        return prefix;
    }

    DEVICE i32 count(u32 member) const { return before[member] + ballots.count(member); }
};

template <class Length> DEVICE void write_octet_lengths(const BucketizeParams& p, u64 bag, u32 octet) {
    Prefix low = Prefix::up_to(p, octet, first_id_of_bag(p, bag));
    Prefix high = Prefix::up_to(p, octet, first_id_of_bag(p, bag + 1));
    u32 members = min(p.features.buckets - octet * OCTET, OCTET);
    Length lengths[OCTET];
#pragma unroll
    for (u32 member = 0; member < OCTET; ++member) {
        lengths[member] = high.count(member) - low.count(member);
    }
    if (low.part != high.part) {
#pragma unroll
        for (u32 member = 0; member < OCTET; ++member) {
            const u64* starts = p.counters + (octet * OCTET + min(member, members - 1)) * p.parts;
            lengths[member] += (Length)starts[high.part] - (Length)starts[low.part];
        }
    }
    Length* to = (Length*)p.lengths + octet * OCTET * p.bags + bag;
#pragma unroll
    for (u32 member = 0; member < OCTET; ++member, to += p.bags) {
        if (member < members) {
            *to = lengths[member];
        }
    }
}

// A block takes an octet of THREADS bags.
KERNEL(write_lengths, 6) {
    grid_dependency_wait();
    u64 tasks = (p.bags + THREADS - 1) / THREADS * p.octets;
    for (u64 task = block_id(); task < tasks; task += block_count()) {
        u64 tile = div_u64(task, p.octets);
        u32 octet = (u32)(task - tile * p.octets);
        u64 bag = tile * THREADS + thread_id();
        if (bag < p.bags && p.wide_lengths) {
            write_octet_lengths<u64>(p, bag, octet);
        } else if (bag < p.bags) {
            write_octet_lengths<u32>(p, bag, octet);
        }
    }
}

DEVICE void add_length(const BucketizeParams& p, u32 bucket, u64 bag, u32 count) {
    if (p.wide_lengths) {
        atomic_add((u64*)p.lengths + bucket * p.bags + bag, (u64)count);
    } else {
        atomic_add((u32*)p.lengths + bucket * p.bags + bag, count);
    }
}

// Adds to counters and lengths that start as zeros.
KERNEL(count_buckets, 4) {
    SHARED u32 counts[SHARED_BUCKETS];
    SHARED u32 buckets[PART];
    grid_dependency_wait();
    bool has_few_buckets = p.features.buckets <= SHARED_BUCKETS;
    Part part = Part::at(p, block_id());
    counts[thread_id()] = 0;
    Routed routed[ITEMS];
    route_part(p, part, routed, buckets);
    bool counts_are_lengths = has_few_buckets && part.record().first_bag == part.last_bag();
    sync_block();
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        u32 position = first_position() + i * WARP;
        if (position >= part.size) {
            break;
        }
        if (has_few_buckets) {
            atomic_add(&counts[routed[i].bucket], 1);
        } else {
            atomic_add(p.counters + routed[i].bucket * p.parts + part.index, 1ull);
        }
        if (!counts_are_lengths) {
            add_length(p, routed[i].bucket, part.bag_of(position), 1);
        }
    }
    sync_block();
    if (u32 count = counts[thread_id()]) {
        p.counters[thread_id() * p.parts + part.index] = count;
        if (counts_are_lengths) {
            add_length(p, thread_id(), part.record().first_bag, count);
        }
    }
}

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
            same[i] &= lanes_alike(buckets[i], bit);
        }
    }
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
        store_key(out.positions, p.ids.wide, to, at - p.offsets[part.bag_of(position)]);
    }
    if (out.permutation) {
        store_key(out.permutation, p.ids.wide, at, to);
    }
    if (out.mapping) {
        store_key(out.mapping, p.ids.wide, at, bucket);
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
        u32 inclusive = sum_lanes_up_to_own(total);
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
DEVICE void stage_in_order(const BucketizeParams& p, const Routed (&routed)[ITEMS], Staging& staging) {
    u16* starts = staging.starts[thread_id() / WARP];
#pragma unroll 1
    for (u32 bucket = lane_id(); bucket < p.features.buckets; bucket += WARP) {
        starts[bucket] = 0;
    }
    u32 buckets[ITEMS];
    Lanes same[ITEMS];
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        buckets[i] = routed[i].bucket;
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
        staging.ids[places[i]] = routed[i].id;
        staging.buckets[places[i]] = buckets[i];
        if (has_extras(p.outputs)) {
            staging.places[first_position() + i * WARP] = (u16)places[i];
        }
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
DEVICE void write_in_turn(const BucketizeParams& p, const Part& part, const Routed (&routed)[ITEMS], Staging& staging) {
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        staging.ids[first_position() + i * WARP] = routed[i].id;
        staging.buckets[first_position() + i * WARP] = routed[i].bucket;
    }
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

KERNEL(fill_buckets, 4) {
    SHARED Staging staging;
    grid_dependency_wait();
    for (u64 at = grid_thread(THREADS); at < p.expected.len; at += grid_size(THREADS)) {
        p.checks.equals(p.expected, at, load_index(p.lengths, p.wide_lengths, at));
    }
    if (p.parts == 0) {
        return;
    }
    // The last parts are still in L2.
    Part part = Part::at(p, p.parts - 1 - block_id());
    bool has_few_buckets = p.features.buckets <= SHARED_BUCKETS;
    u64 cursor =
        has_few_buckets && thread_id() < p.features.buckets ? p.counters[thread_id() * p.parts + part.index] : 0;
    if (thread_id() * 64 < part.size * p.outputs.weight_bytes) {
        prefetch(p.outputs.input_weights + part.base * p.outputs.weight_bytes + thread_id() * 64);
    }
    Routed routed[ITEMS];
    route_part(p, part, routed, staging.buckets, staging.ids);
    if (!has_few_buckets) {
        write_in_turn(p, part, routed, staging);
        return;
    }
    staging.shifts[thread_id()] = cursor;
    stage_in_order(p, routed, staging);
    write_staged(p, part, staging);
}
