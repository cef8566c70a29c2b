// Finds the input bag of each reordered one. A thread takes one ad of a few features, and searches the requests, which
// stay in cache. The latency of that search is the limit.
#include "segments/checks.cuh"
#include "numbers.cuh"
#include "scan.cuh"

STRUCT(Plan);
STRUCT(AdsParams);

// The whole grid calls this.
DEVICE void check_requests(const Checks& checks, const Ints& requests, const Plan& plan) {
    for (u64 at = grid_thread(THREADS); at < requests.len; at += grid_size(THREADS)) {
        checks.partition(requests, at, (i64)min<u64>(plan.ads, I64_MAX));
    }
}

// An ad's input bag of the first feature, and the step to that of the next.
struct AdBags {
    u64 first;
    u64 step;
};

DEVICE AdBags bags_of(const AdsParams& p, u64 ad) {
    const Plan& plan = p.plan;
    if (ad >= plan.ads || p.offsets.len == 1) {
        return {plan.given, 0};
    }
    u32 request = last_where(0, (u32)p.offsets.len - 2, [&](u32 request) { return (u64)p.offsets[request] <= ad; });
    if (plan.broadcast) {
        return {plan.features * request, 1};
    }
    u64 first_ad = p.offsets[request];
    return {plan.features * first_ad + ad - first_ad, p.offsets[request + 1] - first_ad};
}

KERNEL(reorder_ads, 4) {
    const Plan& plan = p.plan;
    u64 items = (plan.features + FEATURES - 1) / FEATURES * plan.padded_ads;
    for (u64 item = grid_thread(THREADS); item < items; item += grid_size(THREADS)) {
        u64 group = div_u64(item, plan.padded_ads);
        u64 ad = item - group * plan.padded_ads;
        AdBags bags = bags_of(p, ad);
        Vec128 elements[FEATURES] = {};
#pragma unroll
        for (u32 i = 0; i < FEATURES; ++i) {
            u64 bag = bags.first + (group * FEATURES + i) * bags.step;
            if (bag < plan.given) {
                elements[i] = plan.from ? load_vec128(plan.from + bag * plan.size, plan.size)
                                        : Vec128{{(u32)bag, (u32)(bag >> 32)}};
            }
        }
#pragma unroll
        for (u32 i = 0; i < FEATURES; ++i) {
            u64 feature = group * FEATURES + i;
            if (feature < plan.features) {
                store_vec128(plan.to + (feature * plan.padded_ads + ad) * plan.size, plan.size, elements[i]);
            }
        }
    }
    check_requests(p.checks, p.offsets, plan);
}

STRUCT(RunsParams);

// A thread takes a run. `runs.rs` has the same steps for the CPU.
KERNEL(locate_runs, 1) {
    const Plan& plan = p.plan;
    check_requests(p.checks, p.requests, plan);
    u64 requests = p.requests.len - 1;
    auto offset = [&](const Ints& list, u64 at, i64 low, i64 high) {
        return p.checks.within(list, at, list[at], low, high);
    };
    for (u64 run = grid_thread(THREADS); run < p.runs; run += grid_size(THREADS)) {
        u64 feature = div_u64(run, requests);
        u64 request = run - feature * requests;
        // Bad requests have their own report.
        u64 first_ad = clamp<i64>(p.requests[request], 0, plan.ads);
        u64 end_ad = clamp<i64>(p.requests[request + 1], first_ad, plan.ads);
        u64 bag = plan.features * first_ad + feature * (end_ad - first_ad);
        u64 new_bags = feature * plan.padded_ads;
        u64 new_end = request + 1 == requests ? plan.padded_ads : end_ad;

        i64 low = offset(p.to, new_bags + first_ad, 0, run == 0 ? 0 : I64_MAX);
        i64 high = offset(p.to, new_bags + new_end, low, I64_MAX);
        i64 start = offset(p.from, bag, 0, I64_MAX);
        offset(p.from, bag + (end_ad - first_ad), (i64)min<u64>((u64)start + (high - low), I64_MAX), I64_MAX);
        p.located[run] = start;
        p.located[p.runs + run] = low;
        if (run + 1 == p.runs) {
            p.located[2 * p.runs] = high;
        }
    }
}

STRUCT(PaddingParams);

// Where the values of a request start. Bad offsets give a start after those of all tensors.
DEVICE u64 first_value(const PaddingParams& p, u64 request) {
    if (request == 0) {
        return 0;
    }
    u64 bags_per_feature = p.plan.broadcast ? request : p.requests[request];
    u64 bag = min(bags_per_feature, p.plan.given + 1) * p.plan.features;
    return bag <= p.plan.given ? p.from[bag] : ~0ull;
}

// One block, in which a thread takes a request. `padding.rs` has the rule.
KERNEL(find_padding, 1) {
    SHARED u32 warp_totals[THREADS / WARP];
    u32 misfits = 0;
    for (u64 request = thread_id(); request + 1 < p.requests.len; request += THREADS) {
        u64 values = first_value(p, request + 1) - first_value(p, request);
        misfits += values > p.padded[request + 1] - p.padded[request];
    }
    misfits = sum_block<THREADS>(misfits, warp_totals).total;
    for (u64 request = thread_id(); request < p.requests.len; request += THREADS) {
        p.kept[request] = misfits ? p.padded[request] : first_value(p, request);
    }
}
