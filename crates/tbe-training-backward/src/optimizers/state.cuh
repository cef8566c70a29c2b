// An optimizer's settings and state, and what is the same for all rows of an update.
#pragma once
#include "tbe-common/rows.cuh"
#include "tbe-common/table_types.cuh"

// The update's variants may fix the types and the optimizer, and say that all tables have one dim and that none of the
// optimizer's options is in use.
#ifndef OPTIMIZER
#define OPTIMIZER AT_RUN_TIME
#define TABLE_TYPE AT_RUN_TIME
#define NARROW_SLOTS AT_RUN_TIME
#define ALIGNED AT_RUN_TIME
#define DIM 0
#define PLAIN 0
#endif

STRUCT(Hyper);
STRUCT(UpdateCounter);
STRUCT(ProgressPointers);
STRUCT(StatePointers);

struct Settings {
    FIELDS(Settings);

    // These with the hyper-parameters in device memory, if there are any.
    DEVICE Settings current(const Hyper* changed) const {
        Settings settings = *this;
        if (changed) {
            settings.hyper = *changed;
        }
        return settings;
    }
};

// `base` to a whole power, where one below zero counts as zero. In double precision, since 1 - beta^n cancels.
DEVICE double power(double base, i64 exponent) {
    double result = 1;
    for (; exponent > 0; exponent /= 2) {
        if (exponent % 2) {
            result *= base;
        }
        base *= base;
    }
    return result;
}

// What Adam multiplies a moment by after this many updates.
DEVICE float bias_correction(float beta, i64 updates) {
    return fast_div(1, (float)(1 - power(beta, max<i64>(updates, 1))));
}

DEVICE u32 type_of_slot(u32 narrow_slots, u32 slot) {
    return slot <= Slot::Momentum2 && narrow_slots >> slot & 1 ? BF16 : F32;
}

// Row `row` of table `t` in the weights, or in a slot with a value per element. The lookup at `position` has it.
template <u32 ADDRESSING>
DEVICE u8* locate_row(const Resolver& rows, u32 t, const TableLayout& table, u64 row, u32 type, u32 position) {
    u64 start = table.start + table.first_row * parameter_bytes(type);
    return rows.locate<ADDRESSING>(t, start, row * (table.dim + parameter_bytes(type)), element_size(type), position);
}

// As `chosen`, for a field. The compiler then drops other values' code before it inlines and unrolls, which saves time.
template <u32 CONSTANT> struct Chosen {
    u32 parameter;

    DEVICE operator u32() const { return CONSTANT == AT_RUN_TIME ? parameter : CONSTANT; }
};

CONSTEXPR bool is_partial_rowwise(u32 kind) {
    return kind == OptimizerKind::PartialRowwiseAdam || kind == OptimizerKind::PartialRowwiseLamb;
}
CONSTEXPR bool has_row_state(u32 kind) {
    return kind == OptimizerKind::RowwiseAdagrad || kind == OptimizerKind::CountingAdagrad ||
           kind == OptimizerKind::RowwiseRmsprop || is_partial_rowwise(kind);
}
CONSTEXPR u32 element_states(u32 kind) {
    if (kind == OptimizerKind::Adam || kind == OptimizerKind::Lamb) {
        return 2;
    }
    return kind == OptimizerKind::LarsSgd || kind == OptimizerKind::Adagrad || is_partial_rowwise(kind) ? 1 : 0;
}

constexpr u32 ELEMENT_STATES = OPTIMIZER == AT_RUN_TIME ? AT_RUN_TIME : element_states(OPTIMIZER);

struct Step {
    const Settings& settings;
    const StatePointers& state;
    Chosen<TABLE_TYPE> table_type;
    Chosen<NARROW_SLOTS> narrow_slots;  // a bit for each that is BF16
    Chosen<ELEMENT_STATES> element_states;
    bool has_row_state;
    Chosen<ALIGNED> aligned;
    i64 number;
    float lr;
    float bias_corrections[2];

    DEVICE u32 slot_type(u32 slot) const { return type_of_slot(narrow_slots, slot); }

    // The steps from a row's last to this. A row without any has had its last just before.
    DEVICE float steps_since(float last_step) const { return last_step == 0 ? 1 : (float)(number - (i64)last_step); }
};
