// The pooled lookup: a block sums a run of bags, and memory bandwidth is the limit. `pool.cuh` has the details.
#include "pool.cuh"

// Weights need more registers beside sixteen sums, or beside a second width.
constexpr u32 BLOCKS_PER_SM = !WEIGHTED ? 8 : VECTOR_WIDTHS & 16 ? 6 : VECTOR_WIDTHS == (4 | 8) ? 7 : 8;
constexpr u32 IN_FLIGHT = 4;

KERNEL(tbe_pool, BLOCKS_PER_SM) {
    SHARED PoolStorage<MAX_WIDTH> storage;
    launch_dependents();
    grid_dependency_wait();
    BoundsFlags flags = p.begin<THREADS>();
    if (!is_left_to_recheck<ADDRESSED>(p.batch, p.rows)) {
        pool<THREADS, IN_FLIGHT>(p, p.batch, storage, flags);
    }
    flags.publish(p.batch);
}
