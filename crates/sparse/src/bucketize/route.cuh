// Where one feature's ids go. `route.rs` is the same for the CPU.
#pragma once
#include "segments/checks.cuh"
#include "numbers.cuh"

struct Routed {
    u32 bucket;
    u64 id;
};

// A route's fast path for the ids below `limit`, which is one division in 32 bits, by a reciprocal. An id's bucket is
// the quotient or, for cyclic sharding, the remainder.
struct FastRoute {
    u32 limit;
    u32 divisor;
    u32 reciprocal;
    bool cyclic;
    bool keep;

    DEVICE Routed of(u32 id) const {
        u32 quotient = (u32)((u64)id * reciprocal >> 32);
        u32 remainder = id - quotient * divisor;
        if (remainder >= divisor) {
            ++quotient;
            remainder -= divisor;
        }
        return {cyclic ? remainder : quotient, keep ? id : cyclic ? quotient : remainder};
    }
};

struct Route {
    u64 bucket_ids;  // the ids that a bucket has in blocks
    u64 blocks;
    u64 blocks_per_bucket;
    const Ints* borders;
    bool keep;

    // `bits` is `id` as an unsigned number of its own width.
    DEVICE Routed of(i64 id, u64 bits, u32 buckets) const {
        Routed routed = borders ? by_borders(id, bits, buckets) : in_blocks(bits, buckets);
        return {routed.bucket, keep ? bits : routed.id};
    }

    DEVICE FastRoute fast_route(u32 buckets) const {
        if (borders || bucket_ids >> 32 || (bucket_ids == 0 && blocks != buckets)) {
            return {};
        }
        u32 divisor = bucket_ids ? (u32)bucket_ids : buckets;
        FastRoute fast = {};
        fast.limit = bucket_ids ? (u32)min<u64>(bucket_ids * buckets, ~0u) : ~0u;
        fast.divisor = divisor;
        fast.reciprocal = ~0u / divisor;
        fast.cyclic = bucket_ids == 0;
        fast.keep = keep;
        return fast;
    }

    DEVICE Routed in_blocks(u64 bits, u32 buckets) const {
        if (bucket_ids > 0) {
            u64 bucket = div_u64(bits, bucket_ids);
            if (bucket < buckets) {
                return {(u32)bucket, bits - bucket * bucket_ids};
            }
        }
        u64 cycle = div_u64(bits, blocks);
        u64 block = bits - cycle * blocks;
        return {(u32)(blocks_per_bucket == 1 ? block : div_u64(block, blocks_per_bucket)), cycle};
    }

    DEVICE Routed by_borders(i64 id, u64 bits, u32 buckets) const {
        const Ints list = *borders;
        u64 cycle = 0;
        if (bucket_ids == 0) {
            cycle = div_u64(bits, blocks);
            u64 block = bits - cycle * blocks;
            u64 last = list[list.len - 1];
            u64 step = div_u64(last, blocks);
            bits = block * step + div_u64(block * (last - step * blocks), blocks);
            id = bits;
        }
        u32 lower = last_where(0, (u32)list.len, [&](u32 passed) { return list[passed - 1] <= id; }) - 1;
        if (lower < buckets) {
            return {lower, bucket_ids ? (u64)id - list[lower] : cycle};
        }
        return {(u32)(bits % buckets), bucket_ids ? bits / buckets : cycle};
    }
};

struct DeviceFeatures {
    FIELDS(DeviceFeatures);

    DEVICE u32 of_bag(u64 bag) const {
        if (first_bags) {
            return last_where(0, count - 1, [&](u32 feature) { return (u64)first_bags[feature] <= bag; });
        }
        return (u32)div_u64(bag, batch_size);
    }

    DEVICE u64 first_bag(u32 feature) const { return first_bags ? first_bags[feature] : feature * batch_size; }

    // Whatever the lists hold, the route ends in a bucket.
    DEVICE Route route(u32 feature) const {
        Route route;
        route.bucket_ids = block_sizes ? (u64)max<i64>(block_sizes[feature], 0) : 0;
        route.blocks = buckets;
        route.blocks_per_bucket = 1;
        route.borders = borders ? borders + feature : nullptr;
        route.keep = keep_ids_of ? keep_ids_of[feature] != 0 : keep_ids != 0;
        if (!blocks) {
            return route;
        }
        route.blocks = max<i64>(blocks[feature], 1);
        if (borders) {
            return route;
        }
        route.blocks_per_bucket = max(div_u64(route.blocks, buckets), 1ull);
        route.blocks = route.blocks_per_bucket * buckets;
        route.bucket_ids *= route.blocks_per_bucket;
        return route;
    }

    DEVICE void check(const Checks& checks, u32 feature, u64 bags) const {
        if (block_sizes) {
            checks.length(block_sizes, feature, blocks ? I64_MAX / route(feature).blocks_per_bucket : I64_MAX);
        }
        if (blocks && checks.within(blocks, feature, blocks[feature], 1, I64_MAX) % buckets && !borders) {
            checks.report(Violation::Multiple, blocks.name, feature, blocks[feature], buckets);
        }
        for (u64 at = 1; borders && at < borders[feature].len; ++at) {
            checks.within(borders[feature], at, borders[feature][at], borders[feature][at - 1], I64_MAX);
        }
        if (feature == 0 && first_bags && (u64)first_bags[count] != bags) {
            checks.report(Violation::Total, bags_name, 0, (i64)bags, first_bags[count]);
        }
    }
};
