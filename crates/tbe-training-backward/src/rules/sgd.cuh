// Gradient descent: plain, and with LARS's rate per row.
#pragma once
#include "row.cuh"

template <class Row> DEVICE void store_gradient(Row& row) {
    row.update([](Cell& cell) { cell.w = cell.g; });
}

template <class Row> DEVICE void sgd(const Step& step, Row& row) {
    row.update([&](Cell& cell) { cell.w = fma(cell.g, -step.rate, cell.w); });
}

template <class Row> DEVICE void lars(const Step& step, Row& row) {
    const Settings& settings = step.settings;
    float weights = row.norm([](Cell cell) { return cell.w; });
    float divisor = row.norm([](Cell cell) { return cell.g; }) + settings.hyper.weight_decay * weights;
    float rate = divisor == 0 ? 0 : fast_div(step.rate * settings.eta * weights, divisor);
    row.update([&](Cell& cell) {
        cell.m[0] = fma(fma(cell.w, settings.hyper.weight_decay, cell.g), rate, cell.m[0] * settings.momentum);
        cell.w -= cell.m[0];
    });
}
