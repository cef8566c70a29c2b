// The pooled lookup: a group of lanes sums a few bags, and memory bandwidth is the limit. `pool.cuh` has the details.
#include "pool.cuh"

constexpr u32 BLOCKS_PER_SM = 16;
constexpr u32 IN_FLIGHT = 4;

KERNEL(tbe_pool, BLOCKS_PER_SM) {
    BoundsFlags flags = p.begin<THREADS>();
    if (!is_left_to_recheck<ADDRESSED>(p.batch, p.rows)) {
        pool<THREADS, IN_FLIGHT>(p, p.batch, flags);
    }
    flags.publish(p.batch);
}
