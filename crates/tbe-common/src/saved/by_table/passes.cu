// All passes in one launch, for a batch whose step is bound by the host. Its blocks stay to the end and wait for each
// other, which leaves less of the GPU to the lookup.
#include "count.cuh"
#include "scatter.cuh"
#include "tasks.cuh"

union PassStorage {
    CountStorage counting;
    ScatterStorage scattering;
};

KERNEL(run_passes, 2) {
    SHARED PassStorage shared;
    SHARED u32 number;
    for (bool is_first = true;; is_first = false) {
        sync_block();
        if (thread_id() == 0) {
            number = next_task(p.tasks, 2 * p.passes, block_count(), !is_first);
        }
        sync_block();
        u32 step = number / block_count();
        Task task = {step / 2, number % block_count()};
        if (task.pass >= p.passes) {
            return;
        }
        if (step % 2 == 0) {
            count_part(p, task, shared.counting);
        } else {
            scatter_part(p, task, shared.scattering);
        }
    }
}
