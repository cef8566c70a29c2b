// What the two kernels of an update share.
//
// TABLE, GRADIENT_TYPE: the element types. RULE: the rule's number. PLAIN: none of its options is in use.
// ALIGNED: every run of four elements allows a wide access. ADDRESSED: the weights or a slot are not in one buffer.
// WIDTH: the width of all tables, or zero if they differ or it is not known.
#pragma once
#include "faults.cuh"
#include "gradient.cuh"
#include "rules.cuh"
#include "saved.cuh"

// What the blocks of the second kernel add up. The first kernel clears it.
struct Totals {
    u32 finished_blocks;
    u32 skipped_rows;
};

struct Update {
    Saved saved;
    Gradient gradient;
    State state;
    Settings settings;
    const Table* tables;
    // For each tile, the sum so far of the row that it starts inside, and of the row that it starts and does not end.
    float* heads;
    float* tails;
    u32* skipped;  // for each tile, the rows that the first kernel has left as they were
    Totals* totals;
    FaultSink sink;
    const u32* tile_order;  // see `order.rs`; may be null
    u32 table_count;
    u32 tile;
    u32 tiles;
    u32 partial_stride;
    u32 table_type;
    u32 gradient_type;
    u32 rule;
    u32 is_aligned;

    DEVICE u32 own_rule() const { return chosen(RULE, rule); }

    // `current` is what `Settings::current` has made of the settings, in shared memory, where it takes no registers.
    DEVICE Step step(const Settings& current) const {
        u32 own = own_rule();
        Step step = {current,
                     state,
                     chosen(TABLE, table_type),
                     element_states(own),
                     has_row_state(own),
                     (bool)chosen(ALIGNED, is_aligned),
                     PLAIN};
        step.number = state.progress.step ? (i64)((u64)*state.progress.step + 1) : saved.header->step;
        step.rate = own == GRADIENT ? 0 : *state.learning_rate;
        if (own >= ADAM) {
            step.corrections[0] = correction(current.hyper.beta1, step.number);
            step.corrections[1] = correction(current.hyper.beta2, step.number);
        }
        return step;
    }

    // What this update's rounding noise depends on, beside the row and the column.
    DEVICE u64 noise_key() const {
        if (TABLE == F32 || !state.rounds) {
            return 0;
        }
        return mix_bits(state.progress.seed ? *state.progress.seed : 0, state.progress.counter->updates);
    }

    DEVICE u32 table_of(u64 key) const {
        return last_where(0, table_count - 1, [&](u32 t) { return tables[t].first_row <= key; });
    }

    // The row with this key, which the sorted lookup `at` has.
    DEVICE Place place(u64 key, u32 at, u64 noise_key) const {
        u32 t = table_of(key);
        u32 own = own_rule();
        Table table = tables[t];
        u64 row = key - table.first_row;
        Place place = {};
        place.weights =
            state.rows.locate<ADDRESSED>(t, table.start, row * table.dim, size_of(chosen(TABLE, table_type)), at);
#pragma unroll
        for (u32 slot = 0; slot < Place::SLOTS; ++slot) {
            const Rows& rows = state.slots[slot];
            if (slot < element_states(own)) {
                place.slots[slot] = (float*)rows.locate<ADDRESSED>(t, table.start, row * table.dim, 4, at);
            } else if (slot >= PREV_ITER || has_row_state(own)) {
                place.slots[slot] = (float*)rows.locate<ADDRESSED>(t, table.first_row, row, 4, at);
            }
        }
        place.dim = (u32)table.dim;
        place.noise = TABLE == F32 ? 0 : (u32)mix_bits(noise_key, !PLAIN && state.row_ids ? state.row_ids[key] : key);
        return place;
    }

    DEVICE float* partial(float* list, u32 of_tile, u32 column) const {
        return list + (u64)of_tile * partial_stride + column;
    }
};

DEVICE void add(Floats<4>& sum, const Floats<4>& term) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        sum[i] += term[i];
    }
}

// False if the row is skipped, because its gradient is not finite.
template <class GradientAt>
DEVICE bool apply_streamed(const Update& p, const Step& step, const Place& place, Group group, GradientAt gradient_at) {
    Streamed<GradientAt> runs = {step, place, group, gradient_at};
    if (p.own_rule() != GRADIENT && !is_finite(runs, group)) {
        return false;
    }
    apply(p.own_rule(), step, place, group, load_squares(step, place), runs);
    return true;
}
