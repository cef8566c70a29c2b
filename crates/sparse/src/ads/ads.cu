// Finds the given bag of each reordered one. A thread takes a bag and searches the requests, which stay in cache.
#include "checks.cuh"
#include "numbers.cuh"

constexpr u32 THREADS = 256;

struct Reorder {
    Ints offsets;
    const u8* from;
    u8* to;
    u64 given;
    u64 features;
    u64 ads;
    u64 padded_ads;
    u32 broadcast;
    u32 size;
};

UNTYPED_KERNEL(reorder_ads, THREADS, 1, Reorder) {
    for (u64 at = grid_thread(THREADS); at < p.features * p.padded_ads; at += grid_size(THREADS)) {
        u64 feature = div_u64(at, p.padded_ads);
        u64 ad = at - feature * p.padded_ads;
        u64 bag = p.given;
        if (ad < p.ads && p.offsets.len > 1) {
            u32 request =
                last_where(0, (u32)p.offsets.len - 2, [&](u32 request) { return (u64)p.offsets[request] <= ad; });
            u64 first = p.offsets[request];
            u64 ads = p.offsets[request + 1] - first;
            bag = p.broadcast ? p.features * request + feature : p.features * first + feature * ads + ad - first;
        }
        if (p.from) {
            store_unit(p.to + at * p.size, p.size, bag < p.given ? load_unit(p.from + bag * p.size, p.size) : Unit{});
        } else {
            ((u64*)p.to)[at] = bag < p.given ? bag : 0;
        }
    }
}
