// The moving average and the ensemble. A group of lanes takes a row, each lane every `lanes`th vector of four columns.
// `averages.rs` is the CPU's side.
#pragma once
#include "state.cuh"

struct PeriodicWork {
    FIELDS(PeriodicWork);

    DEVICE u64 step_number() const { return (u64)*step + ahead; }
    DEVICE bool is_due(u64 interval) const { return interval && step_number() % interval == 0; }
    DEVICE bool is_average_due() const {
        bool has_started = swap_interval || (i64)step_number() >= start_step;
        return has_started && (is_due(average_interval) || is_due(swap_interval)) &&
               !(ahead && state.progress.counter->flags & AVERAGED);
    }
};

// Moves each average this share of the way toward its value.
DEVICE Floats<4> move_toward(Floats<4> averages, const Floats<4>& values, float share) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        averages[i] = fma(values[i] - averages[i], share, averages[i]);
    }
    return averages;
}

// Moves the last dim / 2 columns toward the first.
DEVICE void moving_average(const PeriodicWork& work, const WholeRow& row, u64 key, Group group) {
    const ProgressPointers& progress = work.state.progress;
    Rounding rounding = {is_byte(row.type) && work.state.stochastic_rounding};
    if (rounding.is_stochastic) {
        rounding.key = (u32)mix_bits(~mix_bits(progress.seed ? *progress.seed : 0, progress.counter->updates), key);
    }
    u32 second = (row.dim + 1) / 2;
    row.rewrite(group, rounding, [&](RowWriter& writer) {
        for (u32 column = 4 * group.rank(); column < second; column += 4 * group.lanes) {
            Floats<4> values = row.load(column, second);
            Floats<4> averages = row.load(second + column, row.dim);
            if (row.type == U8) {
                writer.put(column, second, values);
            }
            writer.put(second + column, row.dim, move_toward(averages, values, work.coefficient));
        }
    });
}

// What is due of an ensemble's work.
struct EnsembleStep {
    bool moves;
    bool swaps;
    bool resets;
    float kept;

    DEVICE static EnsembleStep of(const PeriodicWork& work) {
        bool moves = work.is_due(work.average_interval);
        float kept = (i64)work.step_number() <= work.start_step ? 0 : work.coefficient;
        return {moves, work.is_due(work.swap_interval), moves && work.resets, kept};
    }

    // A lane has the same columns in each pass.
    DEVICE void apply(const WholeRow& row, const WholeRow& average, Group group) const {
        u32 dim = row.dim;
        if (moves) {
            average.fill(group, [&](u32 at) { return move_toward(row.load(at, dim), average.load(at, dim), kept); });
        }
        if (swaps) {
            row.fill(group, [&](u32 at) { return average.load(at, dim); });
        }
        if (resets) {
            average.fill(group, [](u32) { return Floats<4>{}; });
        }
    }
};

// Does the work that is due on table `t`.
DEVICE void average(const PeriodicWork& work, u32 t, const TableLayout& table) {
    u32 dim = (u32)table.dim;
    u32 columns = work.swap_interval ? dim : (dim + 1) / 2;
    u32 lanes = 1;
    while (lanes < 32 && 4 * lanes < columns) {
        lanes *= 2;
    }
    Group group = Group::apart(lanes);
    EnsembleStep ensemble = EnsembleStep::of(work);
    // This says that the average is of floats, which spares the code for bytes.
    u32 average_type = min(work.average_dtype, BF16);
    for (u64 row = grid_thread(THREADS) / lanes; row < table.rows; row += grid_size(THREADS) / lanes) {
        auto row_in = [&](const Resolver& rows, u32 type) {
            return WholeRow::at(locate_row<1>(rows, t, table, row, type, 0), type, dim);
        };
        WholeRow weights = row_in(work.state.rows, work.table_dtype);
        if (work.swap_interval) {
            ensemble.apply(weights, row_in(work.state.slots[Slot::Momentum2], average_type), group);
        } else {
            moving_average(work, weights, table.first_row + row, group);
        }
    }
}
