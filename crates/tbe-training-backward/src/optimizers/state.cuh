// An optimizer's settings and state, and what is the same for all rows of an update.
#pragma once
#include "tbe-common/rows.cuh"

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

struct Step {
    const Settings& settings;
    const StatePointers& state;
    u32 table_type;
    u32 element_states;
    bool has_row_state;
    bool aligned;
    bool plain;  // promises that none of the optimizer's options is in use
    i64 number;
    float lr;
    float bias_corrections[2];
};
