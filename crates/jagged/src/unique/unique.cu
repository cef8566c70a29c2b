// The steps around the sort that finds each table's distinct ids. A thread takes an id or a bag, and memory bandwidth
// is the limit.
#include "segments/checks.cuh"
#include "scan.cuh"

constexpr u64 SIGN = 1ull << 63;

// The ids of some features: feature `f` has those from `offsets[f * batch]` on.
struct DeviceFeatures {
    FIELDS(DeviceFeatures);

    DEVICE u64 start(u64 feature) const { return clamp<i64>(offsets[feature * batch], 0, indices.len); }
};

STRUCT(IdRange);
STRUCT(IdRangesParams);

KERNEL(find_id_ranges, 1) {
    SHARED u64 warp_maxima[THREADS / WARP];
    i64* copies = (i64*)(p.id_ranges + p.features.count * p.splits);
    for (u64 at = grid_thread(THREADS); at < p.first_copied.len + p.second_copied.len; at += grid_size(THREADS)) {
        copies[at] = at < p.first_copied.len ? p.first_copied[at] : p.second_copied[at - p.first_copied.len];
    }
    for (u64 item = block_id(); item < p.features.count * p.splits; item += block_count()) {
        // Both are kept as maxima of unsigned numbers, for which zero is neutral.
        u64 feature = item / p.splits;
        u64 end = p.features.start(feature + 1);
        u64 lowest = 0;
        u64 highest = 0;
        for (u64 at = p.features.start(feature) + item % p.splits * THREADS + thread_id(); at < end;
             at += p.splits * THREADS) {
            u64 id = p.features.indices[at] ^ SIGN;
            lowest = max(lowest, ~id);
            highest = max(highest, id);
        }
        lowest = scan_block<THREADS>(lowest, warp_maxima, [](u64 a, u64 b) { return max(a, b); }).total;
        highest = scan_block<THREADS>(highest, warp_maxima, [](u64 a, u64 b) { return max(a, b); }).total;
        if (thread_id() == 0) {
            p.id_ranges[item].min = ~lowest ^ SIGN;
            p.id_ranges[item].max = highest ^ SIGN;
        }
    }
}

KERNEL(hash_sizes, 1) {
    for (u64 feature = grid_thread(THREADS); feature <= p.features.count; feature += grid_size(THREADS)) {
        store_key(p.table_offsets, p.features.indices.wide, feature, feature);
        if (feature == p.features.count) {
            continue;
        }
        i64 highest = -1;
        for (u64 split = 0; split < p.splits; ++split) {
            highest = max(highest, p.id_ranges[feature * p.splits + split].max);
        }
        store_key(p.sizes, p.features.indices.wide, feature, (u64)highest + 1);
    }
}

STRUCT(FeaturePlan);
STRUCT(Pairs);
STRUCT(UniqueParams);

KERNEL(make_keys, 1) {
    for (u64 at = grid_thread(THREADS); at < p.features.indices.len; at += grid_size(THREADS)) {
        u32 feature = last_where(0, (u32)p.features.count - 1, [&](u32 i) { return p.features.start(i) <= at; });
        store_key(p.pairs.keys, p.wide_keys, at, p.features.indices[at] + p.plans[feature].shift);
        p.pairs.values[at] = (u32)at;
    }
}

KERNEL(scatter_unique, 1) {
    const DeviceFeatures& f = p.features;
    for (u64 at = grid_thread(THREADS); at < f.indices.len; at += grid_size(THREADS)) {
        p.reverse[p.pairs.values[at]] = p.ranks[at + 1] - 1;
        if (p.ranks[at + 1] != p.ranks[at]) {
            store_key(p.unique, f.indices.wide, p.ranks[at], f.indices[p.pairs.values[at]]);
        }
    }
    // A table's keys are at the same positions after the sort as before.
    for (u64 bag = grid_thread(THREADS); bag < f.count * f.batch; bag += grid_size(THREADS)) {
        const FeaturePlan& plan = p.plans[bag / f.batch];
        u64 count = p.ranks[f.start(plan.end)] - p.ranks[f.start(plan.first)];
        u64 bags = (plan.end - plan.first) * f.batch;
        store_key(p.lengths, f.offsets.wide, bag, count / bags + (bag - plan.first * f.batch < count % bags));
    }
}
