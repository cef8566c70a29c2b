// Several steps in one launch. Blocks take their tasks in order, so one waits only for blocks that are already running.
#pragma once
#include "prelude.cuh"

// Takes the next task, where each step has `tasks`, and waits until the earlier steps are finished. `counts` are those
// of the started and of the finished tasks, and start as zeros. One thread calls this between two barriers, and says
// whether its block has finished a task that others wait for.
DEVICE u32 next_task(u64* counts, u32 steps, u32 tasks, bool has_finished_one) {
    u32 task = (u32)atomic_add(counts, 1ull);
    if (has_finished_one) {
        threadfence();
        atomic_add(counts + 1, 1ull);
    }
    if (task >= tasks && task < steps * tasks) {
        while (load_relaxed(counts + 1) < task - task % tasks) {
        }
        threadfence();
    }
    return task;
}
