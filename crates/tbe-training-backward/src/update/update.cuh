// What the two kernels of an update share. `gpu.rs` explains the parameters and the constants.
#pragma once
#include "faults.cuh"
#include "gradient.cuh"
#include "optimizers.cuh"
#include "pdl.cuh"
#include "tbe-common/saved.cuh"

#if WIDE_KEYS
typedef u64 Key;
#else
typedef u32 Key;
#endif

STRUCT(UpdateTotals);

constexpr bool ALL_F32 = TABLE_TYPE == F32 && NARROW_SLOTS == 0;

// What an update's rounding noise depends on, beside the row and the column.
struct RoundingState {
    u64 users_seed;
    u64 updates;

    DEVICE u64 seed() const { return mix_bits(users_seed, updates); }
};

struct UpdateParams {
    FIELDS(UpdateParams);

    DEVICE u32 optimizer() const { return chosen(OPTIMIZER, optimizer_kind); }
    DEVICE u32 table_type() const { return chosen(TABLE_TYPE, table_dtype); }
    DEVICE u32 narrow_slots() const { return chosen(NARROW_SLOTS, state.narrow_slots); }
    DEVICE u32 gradient_type() const { return chosen(GRADIENT_TYPE, gradient_dtype); }
    DEVICE bool aligned() const { return chosen(ALIGNED, is_aligned); }

    // `current` is what `Settings::current` has made of the settings, in shared memory, where it takes no registers.
    DEVICE Step step(const Settings& current) const {
        u32 kind = optimizer();
        Step step = {current, state};
        step.table_type = {table_type()};
        step.narrow_slots = {narrow_slots()};
        step.element_states = {element_states(kind)};
        step.has_row_state = has_row_state(kind);
        step.aligned = {aligned()};
        step.number = state.progress.step ? (i64)((u64)*state.progress.step + 1) : saved.header->step;
        step.lr = kind == OptimizerKind::StoreGradient ? 0 : *state.learning_rate;
        if (kind >= OptimizerKind::Adam) {
            step.bias_corrections[0] = bias_correction(current.hyper.beta1, step.number);
            step.bias_corrections[1] = bias_correction(current.hyper.beta2, step.number);
        }
        return step;
    }

    DEVICE RoundingState rounding_state() const {
        bool rounds = !ALL_F32 && state.stochastic_rounding;
        return {rounds && state.progress.seed ? *state.progress.seed : 0, rounds ? state.progress.counter->updates : 0};
    }

    // The key of a sorted lookup, which may be outside the list. There is no branch, so that loads overlap.
    DEVICE Key key(u32 at) const {
        bool exists = at < saved.lookups;
        bool is_wide = WIDE_KEYS && saved.wide_keys;
        const u32* words = (const u32*)saved.keys + ((u64)at << is_wide);
        u32 low = exists ? words[0] : ~0u;
        u32 high = exists && is_wide ? words[1] : exists ? 0 : ~0u;
        return (Key)((u64)high << 32 | low);
    }
    DEVICE bool means_row(Key key) const { return key < (Key)saved.no_row; }

    DEVICE u32 table_of(Key key) const {
        return last_where(0, table_count - 1, [&](u32 t) { return (Key)tables[t].first_row <= key; });
    }

    // The row with this key in table `t`, which the sorted lookup `at` has.
    DEVICE RowRef row_ref(u32 t, Key key, u32 at, u64 seed) const {
        u32 kind = optimizer();
        TableLayout table = tables[t];
        table.dim = DIM ? DIM : (u32)table.dim;
        table.first_row = (Key)table.first_row;
        Key row = key - (Key)table.first_row;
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
