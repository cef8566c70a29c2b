// Finds the input bag of each reordered one. A thread takes a bag and searches the requests, which stay in cache. The
// latency of that search is the limit.
#include "segments/checks.cuh"
#include "numbers.cuh"

STRUCT(Plan);
STRUCT(AdsParams);

KERNEL(reorder_ads, 1) {
    const Plan& plan = p.plan;
    for (u64 at = grid_thread(THREADS); at < plan.features * plan.padded_ads; at += grid_size(THREADS)) {
        u64 feature = div_u64(at, plan.padded_ads);
        u64 ad = at - feature * plan.padded_ads;
        u64 bag = plan.given;
        if (ad < plan.ads && p.offsets.len > 1) {
            u32 request =
                last_where(0, (u32)p.offsets.len - 2, [&](u32 request) { return (u64)p.offsets[request] <= ad; });
            u64 first = p.offsets[request];
            u64 ads = p.offsets[request + 1] - first;
            bag =
                plan.broadcast ? plan.features * request + feature : plan.features * first + feature * ads + ad - first;
        }
        if (plan.from) {
            store_vec128(plan.to + at * plan.size, plan.size,
                         bag < plan.given ? load_vec128(plan.from + bag * plan.size, plan.size) : Vec128{});
        } else {
            ((u64*)plan.to)[at] = bag < plan.given ? bag : 0;
        }
    }
}
