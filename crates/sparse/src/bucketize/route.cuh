// Where one feature's ids go. `route.rs` is the same for the CPU.
#pragma once
#include "checks.cuh"
#include "numbers.cuh"

constexpr i64 LARGEST = ~0ull >> 1;

struct Routed {
    u32 bucket;
    u64 id;
};

// A route's rule for the ids below `limit`, which is one division in 32 bits, by a reciprocal. An id's bucket is the
// quotient or, if ids are dealt in turn, the remainder.
struct Shortcut {
    u32 limit;
    u32 divisor;
    u32 reciprocal;
    bool in_turn;
    bool keep;

    DEVICE Routed of(u32 id) const {
        u32 whole = (u32)((u64)id * reciprocal >> 32);
        u32 rest = id - whole * divisor;
        if (rest >= divisor) {
            ++whole;
            rest -= divisor;
        }
        return {in_turn ? rest : whole, keep ? id : in_turn ? whole : rest};
    }
};

struct Route {
    u64 share;  // the ids that a bucket has in blocks
    u64 blocks;
    u64 blocks_each;
    const Ints* borders;
    bool keep;

    // `bits` is `id` as an unsigned number of its own width.
    DEVICE Routed of(i64 id, u64 bits, u32 buckets) const {
        Routed routed = borders ? between(id, bits, buckets) : in_blocks(bits, buckets);
        return {routed.bucket, keep ? bits : routed.id};
    }

    DEVICE Shortcut shortcut(u32 buckets) const {
        if (borders || share >> 32 || (share == 0 && blocks != buckets)) {
            return {};
        }
        u32 divisor = share ? (u32)share : buckets;
        return {share ? (u32)min<u64>(share * buckets, ~0u) : ~0u, divisor, ~0u / divisor, share == 0, keep};
    }

    DEVICE Routed in_blocks(u64 bits, u32 buckets) const {
        if (share > 0) {
            u64 bucket = div_u64(bits, share);
            if (bucket < buckets) {
                return {(u32)bucket, bits - bucket * share};
            }
        }
        u64 turn = div_u64(bits, blocks);
        u64 block = bits - turn * blocks;
        return {(u32)(blocks_each == 1 ? block : div_u64(block, blocks_each)), turn};
    }

    DEVICE Routed between(i64 id, u64 bits, u32 buckets) const {
        const Ints list = *borders;
        u64 turn = 0;
        if (share == 0) {
            turn = div_u64(bits, blocks);
            u64 block = bits - turn * blocks;
            u64 last = list[list.len - 1];
            u64 step = div_u64(last, blocks);
            id = bits = block * step + div_u64(block * (last - step * blocks), blocks);
        }
        u32 lower = last_where(0, (u32)list.len, [&](u32 passed) { return list[passed - 1] <= id; }) - 1;
        if (lower < buckets) {
            return {lower, share ? (u64)id - list[lower] : turn};
        }
        return {(u32)(bits % buckets), share ? bits / buckets : turn};
    }
};

struct Features {
    Ints block_sizes;
    Ints blocks;
    Ints first_bags;
    const Ints* borders;
    const u8* keep_ids_of;
    u64 batch_size;
    u32 count;
    u32 buckets;
    u32 keep_ids;
    u32 bags_name;

    DEVICE u32 of_bag(u64 bag) const {
        if (first_bags) {
            return last_where(0, count - 1, [&](u32 feature) { return (u64)first_bags[feature] <= bag; });
        }
        return (u32)div_u64(bag, batch_size);
    }

    // Whatever the lists hold, the route ends in a bucket.
    DEVICE Route route(u32 feature) const {
        Route route = {block_sizes ? (u64)max<i64>(block_sizes[feature], 0) : 0, buckets, 1,
                       borders ? borders + feature : nullptr, keep_ids_of ? keep_ids_of[feature] != 0 : keep_ids != 0};
        if (!blocks) {
            return route;
        }
        route.blocks = max<i64>(blocks[feature], 1);
        if (borders) {
            return route;
        }
        route.blocks_each = max(div_u64(route.blocks, buckets), 1ull);
        route.blocks = route.blocks_each * buckets;
        route.share *= route.blocks_each;
        return route;
    }

    DEVICE void check(const Checks& checks, u32 feature, u64 bags) const {
        if (block_sizes) {
            checks.length(block_sizes, feature, blocks ? LARGEST / route(feature).blocks_each : LARGEST);
        }
        if (blocks && checks.within(blocks, feature, blocks[feature], 1, LARGEST) % buckets && !borders) {
            checks.report(MULTIPLE, blocks.name, feature, blocks[feature], buckets);
        }
        for (u64 at = 1; borders && at < borders[feature].len; ++at) {
            checks.within(borders[feature], at, borders[feature][at], borders[feature][at - 1], LARGEST);
        }
        if (feature == 0 && first_bags && (u64)first_bags[count] != bags) {
            checks.report(TOTAL, bags_name, 0, (i64)bags, first_bags[count]);
        }
    }
};
