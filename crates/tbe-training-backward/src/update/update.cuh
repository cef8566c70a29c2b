// What the two kernels of an update share. `gpu.rs` explains the parameters and the constants.
#pragma once
#include "faults.cuh"
#include "gradient.cuh"
#include "optimizers.cuh"
#include "tbe-common/saved.cuh"

STRUCT(UpdateTotals);

constexpr bool ALL_F32 = TABLE_TYPE == F32 && NARROW_SLOTS == 0;

struct UpdateParams {
    FIELDS(UpdateParams);

    DEVICE u32 optimizer() const { return chosen(OPTIMIZER, optimizer_kind); }
    DEVICE u32 table_type() const { return chosen(TABLE_TYPE, table_dtype); }
    DEVICE u32 narrow_slots() const { return chosen(NARROW_SLOTS, state.narrow_slots); }
    DEVICE u32 gradient_type() const { return chosen(GRADIENT_TYPE, gradient_dtype); }

    // `current` is what `Settings::current` has made of the settings, in shared memory, where it takes no registers.
    DEVICE Step step(const Settings& current) const {
        u32 kind = optimizer();
        Step step = {current, state};
        step.table_type = table_type();
        step.narrow_slots = narrow_slots();
        step.element_states = element_states(kind);
        step.has_row_state = has_row_state(kind);
        step.aligned = chosen(ALIGNED, is_aligned);
        step.plain = PLAIN;
        step.number = state.progress.step ? (i64)((u64)*state.progress.step + 1) : saved.header->step;
        step.lr = kind == OptimizerKind::StoreGradient ? 0 : *state.learning_rate;
        if (kind >= OptimizerKind::Adam) {
            step.bias_corrections[0] = bias_correction(current.hyper.beta1, step.number);
            step.bias_corrections[1] = bias_correction(current.hyper.beta2, step.number);
        }
        return step;
    }

    // What this update's rounding noise depends on, beside the row and the column.
    DEVICE u64 rounding_seed() const {
        if (ALL_F32 || !state.stochastic_rounding) {
            return 0;
        }
        return mix_bits(state.progress.seed ? *state.progress.seed : 0, state.progress.counter->updates);
    }

    DEVICE u32 table_of(u64 key) const {
        return last_where(0, table_count - 1, [&](u32 t) { return tables[t].first_row <= key; });
    }

    // The row with this key, which the sorted lookup `at` has.
    DEVICE RowRef row_ref(u64 key, u32 at, u64 seed) const {
        u32 t = table_of(key);
        u32 kind = optimizer();
        TableLayout table = tables[t];
        u64 row = key - table.first_row;
        RowRef ref = {};
        ref.weights = locate_row<ADDRESSED>(state.rows, t, table, row, table_type(), at);
#pragma unroll
        for (u32 slot = 0; slot < RowRef::SLOTS; ++slot) {
            const Resolver& rows = state.slots[slot];
            u32 type = type_of_slot(narrow_slots(), slot);
            if (slot < element_states(kind)) {
                ref.slots[slot] = (float*)locate_row<ADDRESSED>(rows, t, table, row, type, at);
            } else if (slot >= Slot::PrevIter || has_row_state(kind)) {
                ref.slots[slot] = (float*)rows.locate<ADDRESSED>(t, table.first_row, row, size_of(type), at);
            }
        }
        ref.dim = (u32)table.dim;
        ref.rounding_seed = ALL_F32 ? 0 : (u32)mix_bits(seed, !PLAIN && state.row_ids ? state.row_ids[key] : key);
        return ref;
    }

    // `partials` is `heads` or `tails`.
    DEVICE float* partial(float* partials, u32 tile, u32 column) const {
        return partials + (u64)tile * partial_stride + column;
    }
};

DEVICE void add(Floats<4>& sum, const Floats<4>& term) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        sum[i] += term[i];
    }
}

// Updates a row of any dim. False if it is skipped, because its gradient is not finite.
template <class GradAt>
DEVICE bool update_from_memory(const UpdateParams& p, const Step& step, const RowRef& row, Group group,
                               GradAt grad_at) {
    MemoryVectors<GradAt> vectors = {step, row, group, grad_at};
    if (p.optimizer() != OptimizerKind::StoreGradient && !is_finite(vectors, group)) {
        return false;
    }
    apply_optimizer(p.optimizer(), step, row, group, RowScalars::load(step, row), vectors);
    return true;
}
