// The pooled lookup: a lane sums one fragment of the rows in its share of a run of bags, and memory bandwidth is the
// limit. `pool.cuh` has the details.
#include "pool.cuh"

constexpr u32 BLOCKS_PER_SM = ROW_TYPE <= BF16 || ROW_TYPE == Int2 ? 8 : ROW_TYPE == Int4 ? 7 : 6;
// A variant that knows little is unrolled less, to keep its code short.
constexpr u32 IN_FLIGHT = ALIGNMENT == AT_RUN_TIME                                  ? 1
                          : ROW_TYPE == AT_RUN_TIME || ALIGNMENT == Alignment::None ? 2
                                                                                    : 4;

KERNEL(quantized_pool, BLOCKS_PER_SM) {
    SHARED PoolStorage<MAX_SUMS> storage;
    launch_dependents();
    grid_dependency_wait();
    BoundsFlags flags = p.report.begin<THREADS>(p.batch);
    if (!is_left_to_recheck<ADDRESSED>(p.batch, p.rows)) {
        pool<THREADS, IN_FLIGHT>(p, p.batch, storage, flags);
    }
    flags.publish(p.batch);
}
