// Adam and LAMB, with the second moment per element or, if `partial`, per row.
#pragma once
#include "row.cuh"

template <class Row> DEVICE void adam(const Step& step, Row& row, bool partial, bool lamb) {
    const Settings& settings = step.settings;
    float beta1 = settings.hyper.beta1;
    float beta2 = settings.hyper.beta2;
    float first = step.corrections[0];
    float second = step.corrections[1];
    if (!step.plain && step.state.slots[ROW_COUNTER].exists()) {
        float count = row.get(ROW_COUNTER) + 1;
        row.set(ROW_COUNTER, count);
        first = correction(beta1, (i64)count);
        second = correction(beta2, (i64)count);
    }
    float per_root = 0;
    if (partial) {
        float squares = beta2 * row.squares + (1 - beta2) * row.mean_square([](Cell cell) { return cell.g; });
        row.set(MOMENTUM2, squares);
        per_root = fast_div(first, fast_sqrt(squares * second) + settings.hyper.eps);
    }

    // Gives the cell its new moments, and returns the direction.
    auto advance = [&](Cell& cell) {
        cell.m[0] = fma(cell.g, 1 - beta1, cell.m[0] * beta1);
        cell.m[1] = fma(cell.g * cell.g, 1 - beta2, cell.m[1] * beta2);
        float ratio = partial ? cell.m[0] * per_root
                              : fast_div(cell.m[0] * first, fast_sqrt(cell.m[1] * second) + settings.hyper.eps);
        return fma(cell.w, settings.hyper.weight_decay, ratio);
    };
    float rate = step.rate;
    if (lamb) {
        float weights = row.norm([](Cell cell) { return cell.w; }),
              direction = row.norm([&](Cell cell) { return advance(cell); });
        if (weights != 0 && direction != 0) {
            rate *= fast_div(weights, direction);
        }
    }
    row.update([&](Cell& cell) { cell.w = fma(advance(cell), -rate, cell.w); });
}
