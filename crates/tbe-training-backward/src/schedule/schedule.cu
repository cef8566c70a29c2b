// The step number, and the work that depends on it. The host never knows the number, so the periodic kernel is
// launched at every step and returns at once unless something is due. When it works, a thread takes a count, or a group
// of lanes a row, in a grid-stride loop, and memory bandwidth is the limit.
#include "adagrad.cuh"
#include "averages.cuh"
#include "tbe-common/bounds.cuh"

STRUCT(PeriodicParams);

KERNEL(advance_step, 1) {
    if (thread_id() > 0) {
        return;
    }
    if (!p.work.ahead) {
        ++*(u64*)p.work.step;
    }
    if (p.work.is_due(p.work.refresh_interval)) {
        *p.work.state.max_counter = 1;
    }
}

KERNEL(do_due_work, 1) {
    SHARED u32 scan_storage[THREADS / WARP];
    if (p.work.is_due(p.work.refresh_interval)) {
        const float* counts = (const float*)p.work.state.slots[Slot::RowCounter].tables;
        float largest = 0;
        for (u64 row = grid_thread(THREADS); row < p.work.rows; row += grid_size(THREADS)) {
            largest = max(largest, counts[row]);
        }
        // Floats that are not negative have the order of their bits.
        u32 bits =
            scan_block<THREADS>(as_bits(largest + 1), scan_storage, [](u32 a, u32 b) { return max(a, b); }).total;
        if (thread_id() == 0) {
            atomic_max((u32*)p.work.state.max_counter, bits);
        }
    }
    if (p.work.is_average_due()) {
        for (u32 t = 0; t < p.table_count; ++t) {
            average(p.work, t, p.tables[t]);
        }
    }
}

KERNEL(mark_averaged, 1) {
    if (thread_id() == 0 && p.work.is_average_due()) {
        p.work.state.progress.counter->flags |= AVERAGED;
    }
}

STRUCT(DueParams);

KERNEL(find_if_due, 1) {
    if (thread_id() == 0) {
        *p.result = p.work.is_average_due();
    }
}

STRUCT(DecayParams);

KERNEL(decay_weights, 1) {
    SHARED u32 scan_storage[THREADS / WARP];
    BatchParams batch = repair_offsets<THREADS>(p.batch, take_flags(p.batch), scan_storage);
    Settings settings = p.settings.current(p.hyper);
    i64 step = (i64)(*p.step + p.ahead);
    for_each_lookup<THREADS, LOOKUPS_PER_THREAD, false>(batch, [&](const Lookup& lookup) {
        if (lookup.row < 0) {
            return;
        }
        float last_step = p.prev_iter[batch.features[lookup.feature].table.first_row + lookup.row];
        p.result[lookup.position] = missed_decay(settings, *p.learning_rate, step, last_step) *
                                    (batch.weights ? batch.weights[lookup.position] : 1.0f);
    });
}
