// Adam and LAMB, with the second moment per element or per row.
#pragma once
#include "row.cuh"

template <class Row> DEVICE void adam(const Step& step, Row& row, bool partial_rowwise, bool lamb) {
    const Settings& settings = step.settings;
    float beta1 = settings.hyper.beta1;
    float beta2 = settings.hyper.beta2;
    float correction1 = step.bias_corrections[0];
    float correction2 = step.bias_corrections[1];
    if (!PLAIN && step.state.slots[Slot::RowCounter].exists()) {
        float count = row.get(Slot::RowCounter) + 1;
        row.set(Slot::RowCounter, count);
        correction1 = bias_correction(beta1, (i64)count);
        correction2 = bias_correction(beta2, (i64)count);
    }
    float row_scale = 0;
    if (partial_rowwise) {
        float squares = beta2 * row.squares + (1 - beta2) * row.mean_square([](Element e) { return e.grad; });
        row.set(Slot::Momentum2, squares);
        row_scale = fast_div(correction1, fast_sqrt(squares * correction2) + settings.hyper.eps);
    }

    // Gives the element its new moments, and returns the direction.
    auto advance = [&](Element& e) {
        e.moments[0] = fma(e.grad, 1 - beta1, e.moments[0] * beta1);
        e.moments[1] = fma(e.grad * e.grad, 1 - beta2, e.moments[1] * beta2);
        float ratio = partial_rowwise ? e.moments[0] * row_scale
                                      : fast_div(e.moments[0] * correction1,
                                                 fast_sqrt(e.moments[1] * correction2) + settings.hyper.eps);
        return fma(e.weight, settings.hyper.weight_decay, ratio);
    };
    float lr = step.lr;
    if (lamb) {
        float weight_norm = row.norm([](Element e) { return e.weight; });
        float direction_norm = row.norm([&](Element e) { return advance(e); });
        if (weight_norm != 0 && direction_norm != 0) {
            lr *= fast_div(weight_norm, direction_norm);
        }
    }
    row.update([&](Element& e) { e.weight = fma(advance(e), -lr, e.weight); });
}
