// The step number, and the work that depends on it. The host never knows the number, so the periodic kernel is
// launched at every step and returns at once unless something is due. When it works, it streams through memory.
#include "adagrad.cuh"
#include "bounds.cuh"

constexpr u32 THREADS = 256;

struct Due {
    State state;
    i64* step;
    u64 ahead;  // 1 if the work is that of the next step, which an update will count; 0 if this call counts it
    u64 refresh_interval;
    u64 average_interval;
    i64 average_from;
    u64 rows;
    float coefficient;
    u32 table_type;
    const Table* tables;
    u32 table_count;

    DEVICE u64 number() const { return (u64)*step + ahead; }
    DEVICE bool is_due(u64 interval) const { return interval && number() % interval == 0; }
    DEVICE bool averages() const {
        return is_due(average_interval) && (i64)number() >= average_from &&
               !(ahead && state.progress.counter->marks & AVERAGED);
    }
};

UNTYPED_KERNEL(advance_step, THREADS, 1, Due) {
    if (thread_id() > 0) {
        return;
    }
    if (!p.ahead) {
        ++*(u64*)p.step;
    }
    if (p.is_due(p.refresh_interval)) {
        *p.state.max_counter = 1;
    }
}

// Moves the last dim / 2 columns of each row toward the first.
DEVICE void average(const Due& p, const Table& table) {
    u32 half = (u32)table.dim / 2;
    u32 runs = (half + 3) / 4;
    u32 size = size_of(p.table_type);
    for (u64 run = grid_thread(THREADS); run < table.rows * runs; run += grid_size(THREADS)) {
        u32 column = 4 * (u32)(run % runs);
        u8* from = p.state.rows.tables + (table.start + run / runs * table.dim + column) * size;
        u8* to = from + (table.dim - half) * size;
        i32 count = (i32)(half - column);
        Floats<4> values = load_floats<4>(from, p.table_type, false, count);
        Floats<4> averages = load_floats<4>(to, p.table_type, false, count);
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            averages[i] = fma(values[i] - averages[i], p.coefficient, averages[i]);
        }
        store_vector(to, p.table_type, false, count, averages);
    }
}

UNTYPED_KERNEL(do_due_work, THREADS, 1, Due) {
    SHARED u32 of_warp[THREADS / WARP];
    if (p.is_due(p.refresh_interval)) {
        const float* counts = (const float*)p.state.slots[ROW_COUNTER].tables;
        float largest = 0;
        for (u64 row = grid_thread(THREADS); row < p.rows; row += grid_size(THREADS)) {
            largest = max(largest, counts[row]);
        }
        // Floats that are not negative have the order of their bits.
        u32 bits = scan_block<THREADS>(as_bits(largest + 1), of_warp, [](u32 a, u32 b) { return max(a, b); }).all;
        if (thread_id() == 0) {
            atomic_max((u32*)p.state.max_counter, bits);
        }
    }
    if (p.averages()) {
        for (u32 t = 0; t < p.table_count; ++t) {
            average(p, p.tables[t]);
        }
    }
}

UNTYPED_KERNEL(mark_averaged, THREADS, 1, Due) {
    if (thread_id() == 0 && p.averages()) {
        p.state.progress.counter->marks |= AVERAGED;
    }
}

struct Decay {
    Batch batch;
    Settings settings;
    const float* prev_iter;
    const float* learning_rate;
    const Hyper* hyper;  // may be null
    const u64* step;
    u64 ahead;
    float* result;  // zeros
};

UNTYPED_KERNEL(decay_weights, THREADS, 1, Decay) {
    SHARED u32 of_warp[THREADS / WARP];
    Batch batch = in_order<THREADS>(p.batch, take_findings(p.batch), of_warp);
    Settings settings = p.settings.current(p.hyper);
    i64 number = (i64)(*p.step + p.ahead);
    for_each_lookup<THREADS, 4, false>(batch, [&](const Lookup& lookup) {
        if (lookup.row < 0) {
            return;
        }
        float last = p.prev_iter[batch.features[lookup.feature].table.first_row + lookup.row];
        p.result[lookup.position] = missed_decay(settings, *p.learning_rate, number, last) *
                                    (batch.weights ? batch.weights[lookup.position] : 1.0f);
    });
}
