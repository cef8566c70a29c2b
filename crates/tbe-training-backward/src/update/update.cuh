// What the two kernels of an update share.
//
// TABLE, GRADIENT_TYPE: the element types. RULE: the rule's number. PLAIN: none of its options is in use.
// ALIGNED: every run of four elements allows a wide access. ADDRESSED: how rows are reached.
// WIDTH: the width of all tables, or zero if they differ or it is not known.
#pragma once
#include "gradient.cuh"
#include "rules.cuh"
#include "saved.cuh"

struct Update {
    Saved saved;
    Gradient gradient;
    State state;
    Settings settings;
    const Table* tables;
    // For each tile, the sum so far of the row that it starts inside, and of the row that it starts and does not end.
    float *heads, *tails;
    u64* noise;  // this update's rounding key, handed from the first kernel to the second
    const u32* tile_order;  // see `order.rs`; may be null
    u32 table_count, tile, tiles, partial_stride, table_type, gradient_type, rule, is_aligned;

    DEVICE u32 own_rule() const { return chosen(RULE, rule); }

    DEVICE Step step() const {
        u32 own = own_rule();
        Step step = {settings, state, chosen(TABLE, table_type), element_states(own), has_row_state(own), (bool)chosen(ALIGNED, is_aligned), PLAIN};
        step.number = saved.header->step;
        step.rate = own == GRADIENT ? 0 : *state.learning_rate;
        if (own >= ADAM) step.corrections[0] = correction(settings.beta1, step.number), step.corrections[1] = correction(settings.beta2, step.number);
        return step;
    }

    // The row with this key, which the sorted lookup `at` has.
    DEVICE Place place(u64 key, u32 at, u64 noise_key) const {
        Table table = tables[last_where(0, table_count - 1, [&](u32 t) { return tables[t].first_row <= key; })];
        u64 element = table.start + (key - table.first_row) * table.dim;
        u8* weights = state.rows.row<ADDRESSED>(element * size_of(chosen(TABLE, table_type)), at);
        return {weights, key, element, (u32)table.dim, TABLE == F32 ? 0 : (u32)mix_bits(noise_key, !PLAIN && state.names ? state.names[key] : key)};
    }

    DEVICE float* partial(float* list, u32 of_tile, u32 column) const { return list + (u64)of_tile * partial_stride + column; }
};

DEVICE void add(Floats<4>& sum, const Floats<4>& term) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) sum[i] += term[i];
}

template <class GradientAt> DEVICE void apply_streamed(const Update& p, const Step& step, const Place& place, Group group, GradientAt gradient_at) {
    apply(p.own_rule(), step, place, group, load_squares(step, place), Streamed<GradientAt>{step, place, group, gradient_at});
}
