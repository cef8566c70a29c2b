// The pooled lookup: a group of lanes sums a few bags, and memory bandwidth is the limit. `pool.cuh` has the details.
#include "pool.cuh"

// Sixteen sums and the weights need more registers.
constexpr u32 BLOCKS_PER_SM = TABLE_TYPE == F8E4M3 && WEIGHTED && VECTOR_WIDTHS & 16 ? 12 : 16;
constexpr u32 IN_FLIGHT = 4;

KERNEL(tbe_pool, BLOCKS_PER_SM) {
    BoundsFlags flags = p.begin<THREADS>();
    if (!is_left_to_recheck<ADDRESSED>(p.batch, p.rows)) {
        pool<THREADS, IN_FLIGHT>(p, p.batch, flags);
    }
    flags.publish(p.batch);
}
