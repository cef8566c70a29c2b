// Attention on Hopper, forward or backward. Persistent, warp-specialised blocks draw tiles of 64 rows per consumer.
//
// Every pass is one loop: the rows stay, the columns stream past them, and the rows' result is summed in registers. So
// the backward pass takes the queries' gradient apart from that of the keys and values. That computes the scores twice,
// but needs no atomics and no sums in global memory, and gives the same bits on every run. The tensor cores and their
// power limit long sequences, and memory bandwidth short ones.
#include "consumer.cuh"
#include "scheduler.cuh"

constexpr u32 CONSUMER_WARPS = 4 * CONSUMERS;
constexpr u32 LOADER_WARPS = 3;

KERNEL(attention_hopper, 1) {
    RowRing::init(1, 4);
    FirstRing::init(HAS_STATISTICS ? 1 + WARP : 1, CONSUMER_WARPS);
    SecondRing::init(1, CONSUMER_WARPS);
    TaskRing::init(1, CONSUMER_WARPS + LOADER_WARPS);
    if (thread_id() == WARP) {
        next_task_is_due().init(1);
        prefetch_tensor_map(p.maps.queries);
        prefetch_tensor_map(p.maps.keys);
        prefetch_tensor_map(p.maps.values);
        prefetch_tensor_map(BACKWARD ? p.maps.output_gradient : p.maps.weight_sums);
    }
    sync_block();
    if (warpgroup_id() == CONSUMERS) {
        if (CONSUMERS > 1) {
            setmaxnreg_dec<CONSUMERS == 2 ? 24 : 32>();
        }
        u32 warp = uniform(thread_id() / WARP % 4);
        if (warp == 0) {
            schedule_tasks(p);
        } else if (warp == 1) {
            for_each_task([&](const Task& task, u32 turn) { load_rows(p, task, turn); });
        } else if (warp == 2) {
            load_first_operands(p);
        } else {
            load_second_operands(p);
        }
    } else {
        if (CONSUMERS > 1) {
            setmaxnreg_inc<CONSUMERS == 2 ? 240 : 160>();
        }
        consume_tasks(p, warpgroup_id());
    }
}
