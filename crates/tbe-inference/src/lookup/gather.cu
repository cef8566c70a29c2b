// The unpooled lookup: a warp dequantizes the rows of consecutive lookups, and writing the output is the limit.
// `gather.cuh` has the details.
#include "gather.cuh"

constexpr u32 BLOCKS_PER_SM = 8;
constexpr u32 IN_FLIGHT = ROW_TYPE == AT_RUN_TIME || ALIGNMENT == Alignment::None ? 1 : ROW_TYPE == F32 ? 2 : 4;

KERNEL(quantized_gather, BLOCKS_PER_SM) {
    launch_dependents();
    grid_dependency_wait();
    BoundsFlags flags = p.report.begin<THREADS>(p.batch);
    check_offsets<THREADS>(p.batch);
    if (!is_left_to_recheck<ADDRESSED>(p.batch, p.rows)) {
        gather<THREADS, IN_FLIGHT>(p, p.batch, flags);
    }
    flags.publish(p.batch);
}
