// The unpooled lookup: a warp copies the rows of consecutive lookups, and memory bandwidth is the limit. `gather.cuh`
// has the details.
#include "gather.cuh"

constexpr u32 BLOCKS_PER_SM = 8;

constexpr u32 IN_FLIGHT = 4;

KERNEL(tbe_gather, BLOCKS_PER_SM) {
    launch_dependents();
    grid_dependency_wait();
    BoundsFlags flags = p.begin<THREADS>();
    check_offsets<THREADS>(p.batch);
    if (!is_left_to_recheck<ADDRESSED>(p.batch, p.rows)) {
        gather<THREADS, IN_FLIGHT>(p, p.batch, flags);
    }
    flags.publish(p.batch);
}
