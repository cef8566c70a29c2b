// The update rules by number: `Rule` in `mod.rs`.
#pragma once
#include "adagrad.cuh"
#include "adam.cuh"
#include "sgd.cuh"

enum : u32 {
    GRADIENT,
    SGD,
    LARS_SGD,
    ADAGRAD,
    ROWWISE_ADAGRAD,
    COUNTING_ADAGRAD,
    ADAM,
    PARTIAL_ADAM,
    LAMB,
    PARTIAL_LAMB
};

CONSTEXPR bool is_partial(u32 rule) { return rule == PARTIAL_ADAM || rule == PARTIAL_LAMB; }
CONSTEXPR bool has_row_state(u32 rule) {
    return rule == ROWWISE_ADAGRAD || rule == COUNTING_ADAGRAD || is_partial(rule);
}
CONSTEXPR u32 element_states(u32 rule) {
    return rule == ADAM || rule == LAMB ? 2 : rule == LARS_SGD || rule == ADAGRAD || is_partial(rule) ? 1 : 0;
}

// The whole group calls this.
template <class Runs>
DEVICE void apply(u32 rule, const Step& step, const Place& place, Group group, float squares, Runs runs) {
    Row<Runs> row = {step, place, group, squares, runs};
    switch (rule) {
    case GRADIENT:
        return store_gradient(row);
    case SGD:
        return sgd(step, row);
    case LARS_SGD:
        return lars(step, row);
    case ADAGRAD:
        return adagrad(step, row);
    case ROWWISE_ADAGRAD:
        return rowwise_adagrad(step, row);
    case COUNTING_ADAGRAD:
        return counting_adagrad(step, row);
    default:
        return adam(step, row, is_partial(rule), rule == LAMB || rule == PARTIAL_LAMB);
    }
}
