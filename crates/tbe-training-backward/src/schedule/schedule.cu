// The step number, and the work that depends on it. The host never knows the number, so the periodic kernel is
// launched at every step and returns at once unless something is due. When it works, a thread takes a count or a vector
// of a row in a grid-stride loop, and memory bandwidth is the limit.
#include "adagrad.cuh"
#include "tbe-common/bounds.cuh"

struct PeriodicWork {
    FIELDS(PeriodicWork);

    DEVICE u64 step_number() const { return (u64)*step + ahead; }
    DEVICE bool is_due(u64 interval) const { return interval && step_number() % interval == 0; }
    DEVICE bool is_average_due() const {
        return is_due(average_interval) && (i64)step_number() >= average_from &&
               !(ahead && state.progress.counter->flags & AVERAGED);
    }
};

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

// Moves the last dim / 2 columns of each row toward the first.
DEVICE void average(const PeriodicWork& work, const TableLayout& table) {
    u32 half = (u32)table.dim / 2;
    u32 vectors = (half + 3) / 4;
    u32 element_size = size_of(work.table_dtype);
    for (u64 vector = grid_thread(THREADS); vector < table.rows * vectors; vector += grid_size(THREADS)) {
        u32 column = 4 * (u32)(vector % vectors);
        u8* from = work.state.rows.tables + (table.start + vector / vectors * table.dim + column) * element_size;
        u8* to = from + (table.dim - half) * element_size;
        i32 count = (i32)(half - column);
        Floats<4> values = load_floats<4>(from, work.table_dtype, false, count);
        Floats<4> averages = load_floats<4>(to, work.table_dtype, false, count);
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            averages[i] = fma(values[i] - averages[i], work.coefficient, averages[i]);
        }
        store_vector(to, work.table_dtype, false, count, averages);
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
            average(p.work, p.tables[t]);
        }
    }
}

KERNEL(mark_averaged, 1) {
    if (thread_id() == 0 && p.work.is_average_due()) {
        p.work.state.progress.counter->flags |= AVERAGED;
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
